//! Each reason for which a node waits.

use std::net::SocketAddr;
use std::time::Duration;

use installer_api::protocol::Peers;
use installer_controller::plan::{
    Action, Budget, CheckAnswer, DegradedCause, Next, NodeCheck, NodeChecks, PodPhase,
};

use crate::cluster::{Cluster, mirror};

#[test]
fn each_gate_holds_a_node_and_says_why() {
    let waits = |change: fn(&mut Cluster)| {
        let mut cluster = Cluster::new(&["a", "b"], 1, 2);
        change(&mut cluster);
        assert!(!cluster.started().contains(&"b".into()));
        cluster.waiting_for("b").to_owned()
    };
    assert_eq!(waits(|_| {}), "a free slot");
    assert_eq!(
        waits(|cluster| cluster.desired.policy.paused = true),
        "the rollout to be resumed"
    );
    assert_eq!(
        waits(|cluster| cluster.node("b").ready = false),
        "the node to be reachable"
    );
    assert_eq!(
        waits(|cluster| cluster.node("a").ready = false),
        "a to be available"
    );
    assert_eq!(
        waits(|cluster| cluster.revisions.next = Next::Refused(DegradedCause::MissingCopy(1))),
        "the next revision"
    );
    assert_eq!(
        waits(|cluster| cluster.desired.policy.min_ready = Some(Duration::from_secs(1))),
        "the other nodes to stay Ready"
    );
}

#[test]
fn a_percentage_rounds_down_to_no_less_than_one() {
    for (percent, expected) in [(1, 1), (39, 1), (40, 2), (100, 5)] {
        let mut cluster = Cluster::new(&["a", "b", "c", "d", "e"], 1, 2);
        cluster.desired.policy.budget = Budget::Percent(percent);
        assert_eq!(cluster.started().len(), expected, "{percent}%");
    }
}

#[test]
fn an_installer_is_withdrawn_when_another_node_fails_and_counts_until_it_has_ended() {
    let mut cluster = Cluster::new(&["a", "b", "c"], 1, 2);
    assert_eq!(cluster.started(), ["a"]);
    let installer = cluster.pods["a"][1].clone();
    cluster.mirror("b").ready_since = None;
    assert!(
        matches!(&cluster.step().actions[..], [Action::DeletePod { name, .. }] if *name == installer.name)
    );

    // It is still terminating, so even the broken node gets no slot.
    cluster.pods.get_mut("a").unwrap().push(installer);
    cluster.pods.get_mut("a").unwrap()[1].deleting = true;
    assert!(cluster.started().is_empty());
    assert_eq!(cluster.waiting_for("a"), "its withdrawn installer to end");
    cluster.pods.get_mut("a").unwrap().pop();
    assert_eq!(cluster.started(), ["b"]);
}

#[test]
fn planning_goes_on_while_the_hook_is_asked_and_an_approval_expires() {
    let mut cluster = Cluster::new(&["a", "b"], 1, 2);
    cluster.node_checks = Some(NodeChecks::new());
    let check = NodeCheck {
        node: "a".into(),
        revision: 2,
    };
    let plan = cluster.step();
    assert_eq!(
        (plan.actions.len(), &plan.node_checks[..]),
        (0, std::slice::from_ref(&check))
    );
    let answer = |cluster: &mut Cluster, denial: Option<&str>| {
        let answer = CheckAnswer {
            denial: denial.map(str::to_owned),
            answered_at: cluster.elapsed,
        };
        cluster.node_checks = Some(NodeChecks::from([(check.clone(), answer)]));
    };

    answer(&mut cluster, Some("no quorum"));
    assert_eq!(cluster.step().wake_after, Some(Duration::from_secs(3)));
    assert_eq!(cluster.waiting_for("a"), "the operator's check: no quorum");
    answer(&mut cluster, None);
    assert!(cluster.after(3).actions.is_empty());
    answer(&mut cluster, None);
    assert_eq!(cluster.started(), ["a"]);
}

#[test]
fn removal_obeys_a_pause_and_the_budget() {
    let mut cluster = Cluster::new(&["a", "b", "c"], 1, 1);
    cluster.desired.policy.uninstall = true;
    cluster.desired.policy.paused = true;
    cluster.node("a").labels.clear();
    cluster.node("b").labels.clear();
    assert!(cluster.started().is_empty());

    cluster.desired.policy.paused = false;
    cluster.mirror("c").ready_since = None;
    assert!(cluster.started().is_empty());
    assert_eq!(cluster.waiting_for("a"), "c to be available");

    *cluster.mirror("c") = mirror("c", 1);
    assert_eq!(cluster.started(), ["a"]);
    assert!(cluster.started().is_empty());
    cluster.end_installers(PodPhase::Succeeded, "");
    assert_eq!(cluster.started(), ["b"]);
    assert!(cluster.status.node("a").is_none());
}

#[test]
fn a_peer_with_no_address_is_unknown() {
    let mut cluster = Cluster::new(&["a", "b", "c"], 1, 2);
    cluster.desired.policy.peer_port = Some(2380);
    let address: SocketAddr = "192.0.2.2:2380".parse().unwrap();
    cluster.node("b").address = Some(address.ip());
    assert_eq!(
        cluster.installs()[0].peers,
        Some(Peers {
            addresses: vec![address],
            unknown: vec!["c".into()],
            max_down: 0
        })
    );
}

#[test]
fn an_image_is_pulled_first_unless_the_node_has_it() {
    let mut cluster = Cluster::new(&["a", "b"], 1, 2);
    cluster.desired.policy.budget = Budget::Nodes(2);
    cluster.node("b").images = ["docker.io/library/web:1"].into_iter().collect();
    let pulls: Vec<_> = cluster
        .installs()
        .into_iter()
        .map(|install| install.pull)
        .collect();
    assert_eq!(
        pulls,
        [vec![("web:1".into(), "IfNotPresent".into())], vec![]]
    );
}

#[test]
fn a_removal_that_fails_or_never_starts_is_reported_and_holds_up_no_other_node() {
    for fails in [true, false] {
        let mut cluster = Cluster::new(&["a", "b"], 1, 1);
        cluster.desired.policy.uninstall = true;
        cluster.node("a").labels.clear();
        assert_eq!(cluster.started(), ["a"]);
        cluster.step();
        if fails {
            cluster.end_installers(PodPhase::Failed, "read-only file system");
        } else {
            cluster.after(300);
        }
        cluster.revisions = crate::cluster::revisions(2);
        assert_eq!(cluster.started(), ["b"]);
        for _ in 0..3 {
            assert_eq!(cluster.degraded(), Some("UninstallPending"));
            cluster.after(15);
        }
    }
}
