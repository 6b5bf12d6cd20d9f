//! Single rules, each on a cluster that the test moves by hand.

use std::collections::BTreeMap;
use std::time::Duration;

use installer_api::order::{InstallId, Task};
use installer_api::{Revision, Time};
use installer_controller::plan::{
    Action, Budget, History, Install, Node, Nodes, Now, Observed, Phase, Plan, Pod, Pods, Revisions, Timers, plan,
};
use installer_controller::{Desired, NodeStatus, Source, Status};

use crate::controller::{installer_pod, revisions, web_pod, web_set};

struct Cluster {
    desired: Desired,
    status: Status,
    revisions: Revisions,
    nodes: Nodes,
    pods: Pods,
    timers: Timers,
    elapsed: Duration,
}

fn mirror(node: &str, revision: Revision) -> Pod {
    Pod {
        name: format!("web-{node}"),
        uid: format!("{node}-{revision}"),
        is_mirror: true,
        install: Some(InstallId { revision_uid: format!("r{revision}"), attempt: 0 }),
        revision: Some(revision),
        phase: Phase::Running,
        ready_since: Some(Time::UNIX_EPOCH),
        ..Pod::default()
    }
}

impl Cluster {
    /// These nodes run `current`, and `latest` has been cut.
    fn new(nodes: &[impl AsRef<str>], current: Revision, latest: Revision) -> Self {
        let names = || nodes.iter().map(|name| name.as_ref().to_owned());
        let uid = "0".repeat(36);
        let entry = |node_name| NodeStatus {
            node_name,
            node_uid: Some(uid.clone()),
            current_revision: Some(current),
            ..NodeStatus::default()
        };
        Self {
            desired: web_set(),
            status: Status { node_statuses: names().map(entry).collect(), ..Status::default() },
            revisions: revisions(1..=latest, web_pod()),
            nodes: names().map(|name| (name, Node { uid: uid.clone(), ready: true, ..Node::default() })).collect(),
            pods: names().map(|name| (name.clone(), vec![mirror(&name, current)])).collect(),
            timers: Timers::default(),
            elapsed: Duration::ZERO,
        }
    }

    /// Plans, stores the status, and creates and deletes pods.
    fn step(&mut self) -> Plan {
        let Self { desired, status, revisions, nodes, pods, .. } = &*self;
        let observed = Observed {
            desired,
            generation: Some(1),
            deleting: false,
            status,
            revisions,
            nodes,
            pods,
            vetoes: &BTreeMap::new(),
            obstacles: &[],
        };
        let now = Now { wall: Time::UNIX_EPOCH + self.elapsed, monotonic: self.elapsed };
        let mut plan = plan(observed, &self.timers, now);
        plan.health.write(&mut plan.status, now);
        (self.status, self.timers) = (plan.status.clone(), plan.timers.clone());
        for action in &plan.actions {
            match action {
                Action::Install(install) => {
                    let pod = installer_pod(
                        install,
                        format!("{}-{}", install.node, install.id),
                        &self.nodes[&install.node].uid,
                    );
                    self.pods.get_mut(&install.node).unwrap().push(pod);
                }
                Action::DeletePod { uid, .. } => {
                    self.pods.values_mut().for_each(|pods| pods.retain(|pod| pod.uid != *uid))
                }
                _ => {}
            }
        }
        plan
    }

    fn installs(&mut self) -> Vec<Install> {
        self.step()
            .actions
            .into_iter()
            .filter_map(|action| if let Action::Install(install) = action { Some(install) } else { None })
            .collect()
    }

    fn started(&mut self) -> Vec<String> {
        self.installs().into_iter().map(|install| install.node).collect()
    }

    fn end_installers(&mut self, phase: Phase, words: &str) {
        for pod in self.pods.values_mut().flatten().filter(|pod| pod.phase == Phase::Pending) {
            (pod.phase, pod.last_words) = (phase, Some(("installer".into(), words.into())));
        }
    }

    fn mirror(&mut self, node: &str) -> &mut Pod {
        &mut self.pods.get_mut(node).unwrap()[0]
    }
}

/// Red Hat bug 1993800's check, and S5.
#[test]
fn a_failing_installer_backs_off_to_ten_minutes_until_a_new_revision() {
    let mut cluster = Cluster::new(&["a", "b", "c"], 1, 2);
    let mut waits = Vec::new();
    for attempt in 0..60 {
        assert_eq!(cluster.started(), ["a"]);
        let expected =
            if attempt == 0 { "web-installer-2-a".into() } else { format!("web-installer-2-retry-{attempt}-a") };
        assert_eq!(cluster.pods["a"].last().unwrap().name, expected);
        cluster.end_installers(Phase::Failed, &format!("fault {attempt}"));
        cluster.step();
        let (entry, failed_at) = (cluster.status.node_statuses[0].clone(), Time::UNIX_EPOCH + cluster.elapsed);
        assert_eq!((entry.failed(), entry.last_failed_count, entry.current()), (Some(2), Some(attempt + 1), Some(1)));
        assert_eq!(entry.last_failed_revision_errors, [format!("installer: fault {attempt}")]);
        assert_eq!(entry.last_failed_time.unwrap().timestamp_millis(), failed_at.timestamp_millis());
        let wait = (entry.next_retry_time.unwrap() - failed_at).to_std().unwrap();
        // A restart loses the timers, and not the delay.
        cluster.timers = Timers::default();
        cluster.elapsed += wait - Duration::from_millis(1);
        assert!(
            cluster.step().wake_after <= Some(Duration::from_millis(2))
                && cluster.pods["a"].last().unwrap().name == expected
        );
        cluster.elapsed += Duration::from_millis(2);
        waits.push(wait.as_secs_f64().round());
        assert!(cluster.pods["a"].len() <= 7);
    }
    assert_eq!(waits[..11], [15.0, 23.0, 34.0, 51.0, 76.0, 114.0, 171.0, 256.0, 384.0, 577.0, 600.0]);
    assert!(waits[10..].iter().all(|wait| *wait == 600.0));

    cluster.elapsed -= Duration::from_secs(599);
    cluster.revisions = revisions(1..=3, web_pod());
    assert_eq!(cluster.started(), ["a"]);
    assert_eq!(cluster.pods["a"].last().unwrap().name, "web-installer-3-a");
    assert!(!cluster.status.holds("Degraded"));
}

#[test]
fn the_worst_node_goes_first() {
    let first = |spoil: fn(&mut Cluster)| {
        let mut cluster = Cluster::new(&["a", "b", "c"], 2, 3);
        spoil(&mut cluster);
        cluster.started()
    };
    assert_eq!(first(|_| {}), ["a"]);
    assert_eq!(first(|cluster| cluster.mirror("c").ready_since = None), ["c"]);
    assert_eq!(first(|cluster| *cluster.mirror("b") = mirror("b", 1)), ["b"]);
    assert_eq!(
        first(|cluster| (cluster.mirror("b").ready_since, _) = (None, cluster.pods.insert("c".into(), Vec::new()))),
        ["c"]
    );
}

#[test]
fn first_installs_go_together_unless_the_resource_allows_one_target() {
    for (budget, expected) in [(Budget::Nodes(1), vec![Task::FirstInstall; 3]), (Budget::Serial, vec![Task::Install])] {
        let mut cluster = Cluster::new(&["a", "b", "c"], 1, 1);
        (cluster.status, cluster.desired.policy.budget) = (Status::default(), budget);
        cluster.pods.values_mut().for_each(Vec::clear);
        assert!(cluster.installs().is_empty(), "a new entry may not have a target");
        assert_eq!(Vec::from_iter(cluster.installs().into_iter().map(|install| install.task)), expected);
    }
}

#[test]
fn s10_the_next_node_waits_for_30_unbroken_seconds() {
    let mut cluster = Cluster::new(&["a", "b"], 1, 2);
    cluster.step();
    cluster.desired.policy.min_ready = Some(Duration::from_secs(30));
    cluster.end_installers(Phase::Succeeded, "");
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
        cluster.end_installers(Phase::Succeeded, "");
        *cluster.mirror(name) = mirror(name, 2);
    }
    assert!(cluster.step().health.settled);
    assert_ne!(cluster.pods[&names[0]][1].name, cluster.pods[&names[1]][1].name);
}

#[test]
fn s33_one_old_failure_does_not_keep_everything() {
    let mut cluster = Cluster::new(&["a"], 100, 100);
    cluster.desired.source = Source::ConfigMap { name: "web-pod".into(), inputs: Vec::new() };
    cluster.desired.policy.history = History { succeeded: Some(5), failed: Some(5) };
    cluster.status.node_statuses[0].last_failed_revision = Some(5);
    assert_eq!(cluster.step().actions, Vec::from_iter((6..=95).map(Action::DeleteRevision)));
    cluster.desired.policy.history.succeeded = None;
    assert!(cluster.step().actions.is_empty());
}

#[test]
fn touches_of_a_stale_mirror_pod_are_bounded_and_cost_one_plan_each() {
    let mut cluster = Cluster::new(&["a"], 1, 2);
    cluster.step();
    cluster.end_installers(Phase::Succeeded, "");
    let (mut touches, mut plans) = (0, 0);
    while cluster.elapsed < Duration::from_secs(200) {
        let plan = cluster.step();
        touches += plan.actions.iter().filter(|action| **action == Action::Wake("web-a".into())).count();
        plans += 1;
        cluster.elapsed += plan.wake_after.unwrap();
    }
    assert!((10..40).contains(&touches) && plans < touches + 6, "{touches} touches in {plans} plans");
}

#[test]
fn a_kubelet_with_many_installers_to_start_is_touched_less() {
    let touches_beside = |others: usize| {
        let mut cluster = Cluster::new(&["a"], 1, 2);
        let other = |index| Pod { name: format!("set-{index}-installer-1-a"), ..Pod::default() };
        cluster.pods.get_mut("a").unwrap().extend((0..others).map(other));
        cluster.step();
        let mut touches = 0;
        while cluster.elapsed < Duration::from_secs(3) {
            let plan = cluster.step();
            touches += plan.actions.len();
            cluster.elapsed += plan.wake_after.unwrap();
        }
        touches
    };
    assert_eq!([0, 3, 50].map(touches_beside), [10, 10, 1]);
}

#[test]
fn passing_trouble_is_ignored_and_lasting_trouble_outlives_a_restart() {
    let mut cluster = Cluster::new(&["a", "b"], 1, 1);
    cluster.desired.version = Some("2".into());
    cluster.pods.get_mut("b").unwrap().clear();
    cluster.step();
    assert!(!cluster.status.holds("Degraded") && cluster.status.version.is_none(), "a missing pod is not done");
    cluster.elapsed += Duration::from_secs(120);
    cluster.step();
    cluster.timers = Timers::default();
    cluster.step();
    assert_eq!(cluster.status.condition("Degraded").unwrap().message, "b: its pod is missing");
    cluster.nodes.get_mut("b").unwrap().ready = false;
    cluster.step();
    assert_eq!(cluster.status.condition("Degraded").unwrap().reason, "NodeUnreachable");
    cluster.nodes.get_mut("b").unwrap().ready = true;
    cluster.pods.insert("b".into(), vec![mirror("b", 1)]);
    cluster.step();
    assert!(!cluster.status.holds("Degraded") && cluster.status.version.is_some());
}

#[test]
fn the_status_of_5000_nodes_is_well_inside_etcds_limit_however_they_fail() {
    let names: Vec<String> =
        (0..5000).map(|index| format!("ip-10-100-{index:04}.us-west-2.compute.internal")).collect();
    let check = |cluster: &Cluster| {
        let stored = serde_json::to_vec(&cluster.status).unwrap();
        println!("{} bytes, of the 1,572,864 that etcd takes", stored.len());
        assert!(stored.len() < 900_000);
        assert!(serde_json::from_slice::<Status>(&stored).unwrap() == cluster.status);
    };
    let mut cluster = Cluster::new(&names, 1, 1);
    cluster.pods.values_mut().for_each(Vec::clear);
    cluster.step();
    assert!(cluster.status.node_statuses.iter().all(|node| node.not_ready));
    check(&cluster);

    let mut cluster = Cluster::new(&names, 1, 2);
    cluster.desired.policy.budget = Budget::Percent(100);
    assert_eq!(cluster.installs().len(), 5000);
    check(&cluster);
    cluster.end_installers(Phase::Failed, &"long ".repeat(800));
    cluster.elapsed += Duration::from_millis(1);
    cluster.step();
    assert!(cluster.status.node_statuses.iter().all(|node| node.failed() == Some(2)));
    check(&cluster);

    cluster.elapsed += Duration::from_secs(15);
    assert_eq!(cluster.installs().len(), 5000);
    cluster.end_installers(Phase::Succeeded, "");
    for name in &names {
        let install = Some(InstallId { revision_uid: "r2".into(), attempt: 1 });
        let fallback = Some((2, "long ".repeat(800)));
        *cluster.mirror(name) = Pod { install, fallback, ready_since: None, ..mirror(name, 1) };
    }
    cluster.step();
    assert!(cluster.status.node_statuses.iter().all(|node| node.last_fallback_count == Some(1) && node.not_ready));
    check(&cluster);
}
