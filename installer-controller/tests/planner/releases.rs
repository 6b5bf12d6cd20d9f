//! The canary, crash loops and probation.

use std::time::Duration;

use installer_api::protocol::InstallMode;
use installer_api::resource::RevisionPhase;
use installer_api::{Revision, Time};
use installer_controller::plan::{Action, Budget, CheckAnswer, Plan, PodPhase, WatchGap};

use crate::cluster::{Cluster, POD_DEADLINE, mirror, restored_mirror, revisions};

const SOAKING: &str = "the canary on a to stay Ready for 30s";

/// Three nodes at revision 1, which has long been stable. Revision 2 has just been created.
fn with_canary() -> Cluster {
    let mut cluster = Cluster::new(&["a", "b", "c"], 1, 1);
    cluster.step();
    cluster.after(1000);
    cluster.desired.policy.soak = None;
    cluster.revisions = revisions(2);
    cluster
}

#[track_caller]
fn install_on(cluster: &mut Cluster, node: &str, revision: Revision) {
    assert_eq!(cluster.started(), [node]);
    cluster.end_installers(PodPhase::Succeeded, "");
    *cluster.mirror(node) = mirror(node, revision);
}

/// Revision 2 has been on every node for a minute.
fn on_probation() -> Cluster {
    let mut cluster = with_canary();
    cluster.desired.policy.soak = Some(Duration::ZERO);
    for node in ["a", "b", "c"] {
        install_on(&mut cluster, node, 2);
    }
    cluster.step();
    cluster.after(60);
    assert_eq!(cluster.status.stable_revision, Some(2));
    cluster
}

fn exit(cluster: &mut Cluster, node: &str) {
    let pod = cluster.mirror(node);
    pod.exits += 1;
    pod.is_crashed = true;
    pod.ready_since = None;
    cluster.step();
}

/// Two exits, and the time that a pod gets to recover from them.
fn crash_loop(cluster: &mut Cluster, node: &str) -> Plan {
    exit(cluster, node);
    exit(cluster, node);
    assert!(rolled_back(&cluster.after(14)).is_empty());
    cluster.after(1)
}

fn rolled_back(plan: &Plan) -> Vec<&str> {
    let mut nodes = Vec::new();
    for action in &plan.actions {
        if let Action::Install(install) = action
            && matches!(install.mode, InstallMode::Restore { .. })
        {
            nodes.push(install.node.as_str());
        }
    }
    nodes
}

fn phase(cluster: &Cluster, revision: Revision) -> RevisionPhase {
    cluster.status.revision(revision).unwrap().phase
}

#[test]
fn one_node_soaks_whatever_the_budget_and_then_the_rest_go_together() {
    let mut cluster = with_canary();
    cluster.desired.policy.budget = Budget::Nodes(3);
    install_on(&mut cluster, "a", 2);
    let plan = cluster.step();
    assert_eq!(plan.wake_after, Some(Duration::from_secs(30)));
    cluster.after(29);
    assert_eq!(cluster.waiting_for("b"), SOAKING);
    assert_eq!(phase(&cluster, 2), RevisionPhase::Canary);

    cluster.elapsed += Duration::from_secs(1);
    assert_eq!(cluster.started(), ["b", "c"]);
    assert_eq!(phase(&cluster, 2), RevisionPhase::Promoted);
    assert_eq!(cluster.status.stable_revision, Some(1));
}

#[test]
fn a_restart_or_a_break_in_readiness_starts_the_soak_again() {
    let breaks: [fn(&mut Cluster); 2] = [
        |cluster| cluster.mirror("a").exits += 1,
        |cluster| cluster.mirror("a").ready_since = Some(Time::UNIX_EPOCH + cluster.elapsed),
    ];
    for make_break in breaks {
        let mut cluster = with_canary();
        install_on(&mut cluster, "a", 2);
        cluster.step();
        cluster.after(20);
        make_break(&mut cluster);
        cluster.step();
        cluster.after(29);
        assert_eq!(cluster.waiting_for("b"), SOAKING);
        cluster.elapsed += Duration::from_secs(1);
        assert_eq!(cluster.started(), ["b"]);
    }
}

#[test]
fn a_new_controller_does_not_soak_a_promoted_revision_again() {
    let mut cluster = with_canary();
    install_on(&mut cluster, "a", 2);
    cluster.step();
    cluster.elapsed += Duration::from_secs(30);
    install_on(&mut cluster, "b", 2);
    cluster.timers = Default::default();
    assert_eq!(cluster.started(), ["c"]);
}

#[test]
fn a_return_to_the_stable_revision_has_no_canary() {
    let mut cluster = with_canary();
    cluster.revisions.latest.as_mut().unwrap().same_as = Some(1);
    install_on(&mut cluster, "a", 2);
    assert_eq!(cluster.started(), ["b"]);
}

#[test]
fn a_crash_loop_is_rolled_back_early_and_a_slow_pod_at_its_deadline() {
    let starting = || {
        let mut cluster = with_canary();
        install_on(&mut cluster, "a", 2);
        cluster.mirror("a").ready_since = None;
        cluster.step();
        cluster
    };
    assert_eq!(rolled_back(&crash_loop(&mut starting(), "a")), ["a"]);

    let mut slow = starting();
    assert!(rolled_back(&slow.after(POD_DEADLINE - 1)).is_empty());
    assert_eq!(rolled_back(&slow.after(1)), ["a"]);
}

#[test]
fn a_failure_on_probation_is_undone_on_the_broken_node_and_then_within_the_budget() {
    let mut cluster = on_probation();
    assert_eq!(rolled_back(&crash_loop(&mut cluster, "b")), ["b"]);
    assert_eq!(cluster.degraded(), Some("RollbackPending"));
    assert!(cluster.status.is_condition_true("Stalled"));
    assert_eq!(phase(&cluster, 2), RevisionPhase::Failed);

    for (done, next) in [("b", vec!["a"]), ("a", vec!["c"]), ("c", vec![])] {
        cluster.end_installers(PodPhase::Succeeded, "");
        *cluster.mirror(done) = restored_mirror(done, 1, "it crashed");
        let plans = [cluster.step(), cluster.step()];
        assert_eq!(Vec::from_iter(plans.iter().flat_map(rolled_back)), next);
    }
    assert_eq!(cluster.status.stable_revision, Some(1));
    assert_eq!(cluster.status.updated_nodes, Some(0));
    assert!(cluster.after(86_400).actions.is_empty());
}

#[test]
fn a_node_that_may_not_fall_back_keeps_the_others_from_it() {
    let mut cluster = on_probation();
    crash_loop(&mut cluster, "b");
    cluster.end_installers(PodPhase::Failed, "Halted: its data may have been migrated");
    assert!(rolled_back(&cluster.step()).is_empty());
    assert!(rolled_back(&cluster.after(1000)).is_empty());
    assert_eq!(cluster.degraded(), Some("Halted"));
}

#[test]
fn nothing_is_rolled_back_once_probation_has_ended() {
    let mut cluster = on_probation();
    cluster.after(540);
    assert!(rolled_back(&crash_loop(&mut cluster, "b")).is_empty());
    assert_eq!(phase(&cluster, 2), RevisionPhase::Stable);
}

#[test]
fn exits_that_a_reboot_or_an_api_outage_explains_do_not_count() {
    let disturbances: [fn(&mut Cluster); 2] = [
        |cluster| cluster.node("b").boot_id = "another".into(),
        |cluster| cluster.timers.restart_after(WatchGap::Pods),
    ];
    for disturb in disturbances {
        let mut cluster = on_probation();
        disturb(&mut cluster);
        assert!(rolled_back(&crash_loop(&mut cluster, "b")).is_empty());
        // A pod that goes on exiting has no such excuse.
        cluster.after(15);
        assert_eq!(rolled_back(&crash_loop(&mut cluster, "b")), ["b"]);
    }
}

#[test]
fn one_exit_is_no_crash_loop() {
    let mut cluster = on_probation();
    exit(&mut cluster, "b");
    assert!(rolled_back(&cluster.after(60)).is_empty());
}

#[test]
fn revisions_that_never_ran_are_pruned_before_releases() {
    let mut cluster = on_probation();
    cluster.desired.policy.history.succeeded = Some(3);
    cluster.desired.policy.paused = true;
    cluster.revisions = revisions(6);
    let deleted = [3, 4, 5].map(Action::DeleteRevision);
    cluster.step();
    assert_eq!(cluster.step().actions, deleted);
}

#[test]
fn a_quick_second_change_goes_to_the_same_canary() {
    let mut cluster = with_canary();
    install_on(&mut cluster, "a", 2);
    cluster.step();
    cluster.after(5);
    cluster.revisions = revisions(3);
    assert_eq!(cluster.started(), ["a"]);
}

#[test]
fn a_revision_that_fails_on_probation_after_it_was_replaced_is_not_stable() {
    let mut cluster = on_probation();
    cluster.desired.policy.paused = true;
    cluster.revisions = revisions(3);
    crash_loop(&mut cluster, "b");
    assert_eq!(phase(&cluster, 2), RevisionPhase::Failed);
    assert_eq!(cluster.status.stable_revision, Some(1));
}

#[test]
fn a_healthy_node_asks_its_peers_and_the_operator_before_it_follows_a_rollback() {
    let mut cluster = on_probation();
    cluster.desired.policy.peer_port = Some(2380);
    cluster.node_checks = Some(Default::default());
    assert_eq!(rolled_back(&crash_loop(&mut cluster, "b")), ["b"]);
    cluster.end_installers(PodPhase::Succeeded, "");
    *cluster.mirror("b") = restored_mirror("b", 1, "it crashed");
    cluster.step();
    let check = cluster.step().node_checks.remove(0);
    assert_eq!(cluster.waiting_for("a"), "the operator's check");

    let approval = CheckAnswer {
        denial: None,
        answered_at: cluster.elapsed,
    };
    cluster.node_checks = Some([(check, approval)].into());
    assert!(cluster.installs().remove(0).peers.is_some());
}

#[test]
fn forced_restarts_do_not_push_releases_out_of_the_history() {
    let mut cluster = on_probation();
    cluster.desired.policy.history.succeeded = Some(2);
    cluster.revisions = revisions(3);
    cluster.revisions.latest.as_mut().unwrap().repeats = Some(2);
    for node in ["a", "b", "c"] {
        install_on(&mut cluster, node, 3);
    }
    cluster.step();
    assert_eq!(cluster.status.original(3), 2);
    assert_eq!(cluster.after(600).actions, [Action::DeleteRevision(2)]);
}
