//! Nodes' own values, adoption in place, and handing pods back.

use std::sync::Arc;
use std::time::Duration;

use installer_api::protocol::{InstallMode, UninstallMode, Variables};
use installer_controller::Variable;
use installer_controller::plan::{Action, Pod, PodPhase};

use crate::cluster::{Cluster, mirror, restored_mirror, revisions};

const NODES: [&str; 3] = ["a", "b", "c"];

fn values(by_node: &[(&str, &str)]) -> Arc<Variables> {
    let by_node = by_node
        .iter()
        .map(|(node, value)| (node.to_string(), value.to_string()))
        .collect();
    Variables::new(
        &[Variable {
            name: "X".into(),
            by_node,
            ..Variable::default()
        }],
        &[],
    )
    .into()
}

/// Revision 1 has long been stable, and revision 2 changes the values of `b` and `c`.
fn with_new_values() -> Cluster {
    let mut cluster = Cluster::new(&NODES, 1, 1);
    for node in NODES {
        cluster.mirror(node).digest = Some(format!("{node}-1"));
    }
    cluster.step();
    cluster.after(1000);
    cluster.revisions = revisions(2);
    let latest = cluster.revisions.latest.as_mut().unwrap();
    latest.other_values = Some((1, values(&[("a", "1"), ("b", "1"), ("c", "1")])));
    latest.variables = values(&[("a", "1"), ("b", "2"), ("c", "2")]);
    cluster
}

#[test]
fn a_node_whose_values_stay_needs_no_installer_and_is_no_canary() {
    let mut cluster = with_new_values();
    cluster.desired.policy.soak = None;
    assert_eq!(cluster.started(), ["b"]);
    assert_eq!(cluster.entry("a").current(), Some(2));
    cluster.end_installers(PodPhase::Succeeded, "");
    *cluster.mirror("b") = mirror("b", 2);
    cluster.step();
    assert_eq!(
        cluster.waiting_for("c"),
        "the canary on b to stay Ready for 30s"
    );
}

#[test]
fn a_node_whose_values_stay_follows_no_rollback() {
    let mut cluster = with_new_values();
    assert_eq!(cluster.started(), ["b"]);
    cluster.end_installers(PodPhase::Succeeded, "");
    *cluster.mirror("b") = restored_mirror("b", 0, "it crashed");
    for _ in 0..3 {
        assert!(cluster.started().is_empty());
    }
    assert_eq!(cluster.degraded(), Some("OperandFailedFallback"));
    assert_eq!(cluster.entry("a").failed(), None);
}

#[test]
fn a_node_with_no_value_waits_and_the_others_go_on() {
    let mut cluster = Cluster::new(&NODES, 1, 2);
    cluster.revisions.latest.as_mut().unwrap().variables = values(&[("b", "2")]);
    assert_eq!(cluster.started(), ["b"]);
    assert_eq!(
        (cluster.waiting_for("a"), cluster.degraded()),
        ("a value for X", Some("MissingValue"))
    );
}

fn by_hand(node: &str) -> Pod {
    Pod {
        install: None,
        revision: None,
        digest: Some(format!("{node}-by-hand")),
        ..mirror(node, 0)
    }
}

/// A new set over pods that run already, with the waits of an adopted etcd.
fn adopting() -> Cluster {
    let mut cluster = Cluster::new(&NODES, 0, 1);
    cluster.status = Default::default();
    cluster.desired.policy.replace_only = true;
    cluster.desired.policy.soak = None;
    cluster.desired.policy.min_ready = Some(Duration::from_secs(30));
    for node in NODES {
        *cluster.mirror(node) = by_hand(node);
    }
    cluster.step();
    cluster
}

#[test]
fn all_nodes_confirm_an_adopted_pod_at_once_and_with_no_wait() {
    let mut cluster = adopting();
    let installs = cluster.installs();
    assert!(
        installs.len() == 3
            && installs
                .iter()
                .all(|install| install.mode == InstallMode::FirstInstall && install.may_keep_pod)
    );
    assert!(cluster.step().actions.iter().all(Action::is_optional));
    cluster.end_installers(PodPhase::Succeeded, "Unchanged: unmanaged");
    assert!(cluster.step().health.settled);
    assert_eq!(cluster.status.stable_revision, Some(1));
}

#[test]
fn a_pod_that_is_not_ready_is_adopted_as_it_is() {
    let mut cluster = adopting();
    cluster.mirror("b").ready_since = None;
    let installs = cluster.installs();
    assert!(installs.len() == 3 && installs.iter().all(|install| install.may_keep_pod));
    cluster.step();
    cluster.end_installers(PodPhase::Succeeded, "Unchanged: unmanaged");
    for _ in 0..20 {
        assert!(cluster.started().is_empty());
        cluster.elapsed += Duration::from_secs(100);
    }
    assert_eq!(cluster.status.node("b").unwrap().current(), Some(1));
}

#[test]
fn pods_that_differ_from_an_adopted_set_are_replaced_one_at_a_time() {
    let mut cluster = adopting();
    cluster.step();
    cluster.end_installers(PodPhase::Failed, "ManifestExists: it exists");
    assert!(cluster.started().is_empty());
    cluster.elapsed += Duration::from_secs(30);
    let installs = cluster.installs();
    assert!(matches!(&installs[..], [install] if install.mode == InstallMode::Install));
}

#[test]
fn a_node_with_no_pod_gets_none_from_a_set_that_only_replaces() {
    let mut cluster = adopting();
    cluster.pods.get_mut("c").unwrap().clear();
    assert_eq!(cluster.started(), ["a", "b"]);
    cluster.after(120);
    assert_eq!(cluster.degraded(), Some("ManifestMissing"));
}

#[test]
fn the_next_original_is_restored_only_once_the_last_is_available() {
    let mut cluster = Cluster::new(&NODES, 1, 1);
    cluster.desired.policy.release = Some(UninstallMode::Restore);
    assert_eq!(cluster.started(), ["a"]);
    cluster.end_installers(PodPhase::Succeeded, "");
    assert!(cluster.started().is_empty());
    *cluster.mirror("a") = Pod {
        ready_since: None,
        ..by_hand("a")
    };
    for _ in 0..10 {
        cluster.elapsed += Duration::from_secs(100);
        assert!(cluster.started().iter().all(|node| node == "a"));
        cluster.end_installers(PodPhase::Succeeded, "Unchanged: unmanaged");
    }
    assert_eq!(cluster.degraded(), Some("UninstallPending"));

    *cluster.mirror("a") = by_hand("a");
    let started: Vec<String> = (0..3)
        .flat_map(|_| {
            let started = cluster.started();
            cluster.end_installers(PodPhase::Succeeded, "");
            started
        })
        .collect();
    assert_eq!(started.last().map(String::as_str), Some("b"));
}
