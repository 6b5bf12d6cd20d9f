//! The order of a rollout, its retries, its pruning and the size of its status.

use std::time::Duration;

use installer_api::Time;
use installer_api::protocol::InstallMode;
use installer_controller::plan::{Action, Budget, History, Pod, PodPhase, Timers};
use installer_controller::{Source, Status};

use crate::cluster::{Cluster, mirror, restored_mirror, revisions};

/// Red Hat bug 1993800's check, and S5.
#[test]
fn a_failing_installer_backs_off_to_ten_minutes_until_a_new_revision() {
    let mut cluster = Cluster::new(&["a", "b", "c"], 1, 2);
    let mut waits = Vec::new();
    for attempt in 0..60 {
        assert_eq!(cluster.started(), ["a"]);
        let expected = if attempt == 0 {
            "web-installer-2-a".into()
        } else {
            format!("web-installer-2-retry-{attempt}-a")
        };
        assert_eq!(cluster.pods["a"].last().unwrap().name, expected);
        cluster.end_installers(PodPhase::Failed, &format!("fault {attempt}"));
        cluster.step();
        let (entry, failed_at) = (
            cluster.status.node_statuses[0].clone(),
            Time::UNIX_EPOCH + cluster.elapsed,
        );
        assert_eq!(
            (entry.failed(), entry.last_failed_count, entry.current()),
            (Some(2), Some(attempt + 1), Some(1))
        );
        assert_eq!(
            entry.last_failed_revision_errors,
            [format!("installer: fault {attempt}")]
        );
        assert_eq!(
            entry.last_failed_time.unwrap().timestamp_millis(),
            failed_at.timestamp_millis()
        );
        let wait = (entry.next_retry_time.unwrap() - failed_at)
            .to_std()
            .unwrap();
        // A restart loses the timers, and not the delay.
        cluster.timers = Timers::default();
        cluster.elapsed += wait - Duration::from_millis(1);
        assert!(cluster.step().wake_after.unwrap() <= Duration::from_millis(2));
        assert_eq!(cluster.pods["a"].last().unwrap().name, expected);
        cluster.elapsed += Duration::from_millis(2);
        waits.push(wait.as_secs_f64().round());
        assert!(cluster.pods["a"].len() <= 7);
    }
    assert_eq!(
        waits[..11],
        [
            15.0, 23.0, 34.0, 51.0, 76.0, 114.0, 171.0, 256.0, 384.0, 577.0, 600.0
        ]
    );
    assert!(waits[10..].iter().all(|wait| *wait == 600.0));

    cluster.elapsed -= Duration::from_secs(599);
    cluster.revisions = revisions(3);
    assert_eq!(cluster.started(), ["a"]);
    assert_eq!(cluster.pods["a"].last().unwrap().name, "web-installer-3-a");
    assert!(!cluster.status.is_condition_true("Degraded"));
}

#[test]
fn the_worst_node_goes_first() {
    let first = |spoil: fn(&mut Cluster)| {
        let mut cluster = Cluster::new(&["a", "b", "c"], 2, 3);
        spoil(&mut cluster);
        cluster.started()
    };
    assert_eq!(first(|_| {}), ["a"]);
    assert_eq!(
        first(|cluster| cluster.mirror("c").ready_since = None),
        ["c"]
    );
    assert_eq!(
        first(|cluster| *cluster.mirror("b") = mirror("b", 1)),
        ["b"]
    );
    assert_eq!(
        first(|cluster| (cluster.mirror("b").ready_since, _) =
            (None, cluster.pods.insert("c".into(), Vec::new()))),
        ["c"]
    );
}

#[test]
fn first_installs_go_together_unless_the_resource_allows_one_target() {
    for (budget, expected) in [
        (Budget::Nodes(1), vec![InstallMode::FirstInstall; 3]),
        (Budget::Serial, vec![InstallMode::Install]),
    ] {
        let mut cluster = Cluster::new(&["a", "b", "c"], 1, 1);
        (cluster.status, cluster.desired.policy.budget) = (Status::default(), budget);
        cluster.pods.values_mut().for_each(Vec::clear);
        assert!(
            cluster.installs().is_empty(),
            "a new entry may not have a target"
        );
        assert_eq!(
            Vec::from_iter(cluster.installs().into_iter().map(|install| install.mode)),
            expected
        );
    }
}

#[test]
fn s10_the_next_node_waits_for_30_unbroken_seconds() {
    let mut cluster = Cluster::new(&["a", "b"], 1, 2);
    cluster.step();
    cluster.desired.policy.min_ready = Some(Duration::from_secs(30));
    cluster.end_installers(PodPhase::Succeeded, "");
    *cluster.mirror("a") = mirror("a", 2);
    cluster.step();
    // The break itself is missed, and shows only as a new transition time.
    cluster.elapsed += Duration::from_secs(20);
    cluster.mirror("a").ready_since = Some(Time::UNIX_EPOCH + cluster.elapsed);
    cluster.step();
    cluster.elapsed += Duration::from_secs(29);
    assert!(cluster.started().is_empty());
    cluster.elapsed += Duration::from_secs(1);
    assert_eq!(cluster.started(), ["b"]);
}

#[test]
fn s15_nodes_that_differ_only_after_63_characters_all_finish() {
    let names = ["a", "b"].map(|end| "n".repeat(200) + end);
    let mut cluster = Cluster::new(&names, 1, 2);
    for name in &names {
        assert_eq!(cluster.started(), [name.as_str()]);
        cluster.end_installers(PodPhase::Succeeded, "");
        *cluster.mirror(name) = mirror(name, 2);
    }
    assert!(cluster.step().health.settled);
    assert_ne!(
        cluster.pods[&names[0]][1].name,
        cluster.pods[&names[1]][1].name
    );
}

#[test]
fn s33_one_old_failure_does_not_keep_everything() {
    let mut cluster = Cluster::new(&["a"], 100, 100);
    cluster.desired.source = Source::ConfigMap {
        name: "web-pod".into(),
        inputs: Vec::new(),
    };
    cluster.desired.policy.history = History {
        succeeded: Some(5),
        failed: Some(5),
    };
    cluster.status.node_statuses[0].last_failed_revision = Some(5);
    assert_eq!(
        cluster.step().actions,
        Vec::from_iter((6..=95).map(Action::DeleteRevision))
    );
    cluster.desired.policy.history.succeeded = None;
    assert!(cluster.step().actions.is_empty());
}

#[test]
fn wakes_of_a_kubelet_are_bounded_and_cost_one_plan_each() {
    let mut cluster = Cluster::new(&["a"], 1, 2);
    cluster.step();
    cluster.end_installers(PodPhase::Succeeded, "");
    let (mut wakes, mut plans) = (0, 0);
    while cluster.elapsed < Duration::from_secs(200) {
        let plan = cluster.step();
        wakes += plan
            .actions
            .iter()
            .filter(|action| **action == Action::Wake("web-a".into()))
            .count();
        plans += 1;
        cluster.elapsed += plan.wake_after.unwrap();
    }
    assert!(
        (10..40).contains(&wakes) && plans < wakes + 6,
        "{wakes} wakes in {plans} plans"
    );
}

#[test]
fn a_kubelet_with_many_installers_to_start_is_woken_less() {
    let wakes_beside = |others: usize| {
        let mut cluster = Cluster::new(&["a"], 1, 2);
        let other = |index| Pod {
            name: format!("set-{index}-installer-1-a"),
            ..Pod::default()
        };
        cluster
            .pods
            .get_mut("a")
            .unwrap()
            .extend((0..others).map(other));
        cluster.step();
        let mut wakes = 0;
        while cluster.elapsed < Duration::from_secs(3) {
            let plan = cluster.step();
            wakes += plan.actions.len();
            cluster.elapsed += plan.wake_after.unwrap();
        }
        wakes
    };
    assert_eq!([0, 3, 50].map(wakes_beside), [10, 10, 1]);
}

#[test]
fn a_transient_cause_is_ignored_and_a_lasting_one_outlives_a_restart() {
    let mut cluster = Cluster::new(&["a", "b"], 1, 1);
    cluster.desired.version = Some("2".into());
    cluster.pods.get_mut("b").unwrap().clear();
    cluster.step();
    assert!(
        !cluster.status.is_condition_true("Degraded") && cluster.status.version.is_none(),
        "a missing pod is not done"
    );
    cluster.elapsed += Duration::from_secs(120);
    cluster.step();
    cluster.timers = Timers::default();
    cluster.step();
    assert_eq!(
        cluster.status.condition("Degraded").unwrap().message,
        "b: its pod is missing"
    );
    cluster.nodes.get_mut("b").unwrap().ready = false;
    cluster.step();
    assert_eq!(
        cluster.status.condition("Degraded").unwrap().reason,
        "NodeUnreachable"
    );
    cluster.nodes.get_mut("b").unwrap().ready = true;
    cluster.pods.insert("b".into(), vec![mirror("b", 1)]);
    cluster.step();
    assert!(!cluster.status.is_condition_true("Degraded") && cluster.status.version.is_some());
}

#[test]
fn the_status_of_5000_nodes_is_well_inside_etcds_limit_however_they_fail() {
    let names: Vec<String> = (0..5000)
        .map(|index| format!("ip-10-100-{index:04}.us-west-2.compute.internal"))
        .collect();
    let check = |cluster: &Cluster| {
        let stored = serde_json::to_vec(&cluster.status).unwrap();
        println!("{} bytes, of the 1,572,864 that etcd takes", stored.len());
        assert!(stored.len() < 900_000);
        assert!(serde_json::from_slice::<Status>(&stored).unwrap() == cluster.status);
    };
    let mut cluster = Cluster::new(&names, 1, 1);
    cluster.pods.values_mut().for_each(Vec::clear);
    cluster.step();
    assert!(
        cluster
            .status
            .node_statuses
            .iter()
            .all(|node| node.not_ready)
    );
    check(&cluster);

    let mut cluster = Cluster::new(&names, 1, 2);
    cluster.desired.policy.budget = Budget::Percent(100);
    assert_eq!(cluster.installs().len(), 5000);
    check(&cluster);
    cluster.end_installers(PodPhase::Failed, &"long ".repeat(800));
    cluster.elapsed += Duration::from_millis(1);
    cluster.step();
    assert!(
        cluster
            .status
            .node_statuses
            .iter()
            .all(|node| node.failed() == Some(2))
    );
    check(&cluster);

    cluster.elapsed += Duration::from_secs(15);
    assert_eq!(cluster.installs().len(), 5000);
    cluster.end_installers(PodPhase::Succeeded, "");
    for name in &names {
        *cluster.mirror(name) = Pod {
            ready_since: None,
            ..restored_mirror(name, 1, &"long ".repeat(800))
        };
    }
    cluster.step();
    assert!(
        cluster
            .status
            .node_statuses
            .iter()
            .all(|node| node.last_fallback_count == Some(1) && node.not_ready)
    );
    check(&cluster);
}
