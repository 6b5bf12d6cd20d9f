//! What follows when a revision's pod fails.

use std::time::Duration;

use installer_api::protocol::InstallMode;
use installer_controller::plan::{Action, PodPhase};
use installer_controller::{OnFailure, Status};

use crate::cluster::{Cluster, mirror, restored_mirror, revisions};

const HELD_BACK: &str = "a fix; revision 2 failed on a";

/// Revision 2 has failed on `a`, which is back on revision 1.
fn after_a_fallback() -> Cluster {
    let mut cluster = Cluster::new(&["a", "b"], 1, 2);
    let actions = cluster.fail_first_node().actions;
    assert!(
        matches!(&actions[..], [Action::Install(install)] if matches!(install.mode, InstallMode::Restore { .. }))
    );
    cluster.end_installers(PodPhase::Succeeded, "");
    *cluster.mirror("a") = restored_mirror("a", 1, "it crashed");
    cluster.step();
    assert_eq!(cluster.degraded(), Some("OperandFailedFallback"));
    cluster
}

/// OpenShift's CRDs have no field for a revision's own status.
fn drop_revision_statuses(cluster: &mut Cluster) {
    cluster.status = Status {
        revision_statuses: Vec::new(),
        ..cluster.status.clone()
    };
}

#[test]
fn a_later_installer_failure_does_not_erase_a_fallback() {
    let mut cluster = after_a_fallback();
    cluster.after(1200);
    cluster.end_installers(PodPhase::Failed, "disk full");
    cluster.step();
    assert_eq!(
        cluster.entry("a").last_failed_reason.as_deref(),
        Some("InstallerFailed")
    );
    // The node is now skipped, so nothing but the failure holds the next one back.
    cluster.node("a").ready = false;
    cluster.desired.policy.skip_unreachable = vec!["a".into()];
    for _ in 0..2 {
        drop_revision_statuses(&mut cluster);
        assert!(cluster.started().is_empty());
        assert_eq!(cluster.waiting_for("b"), HELD_BACK);
    }
}

#[test]
fn skipping_a_halted_node_does_not_erase_its_failure() {
    let mut cluster = Cluster::new(&["a", "b"], 1, 2);
    cluster.desired.policy.on_failure = OnFailure::Halt;
    cluster.fail_first_node();
    cluster.node("a").ready = false;
    cluster.desired.policy.skip_unreachable = vec!["a".into()];
    for _ in 0..2 {
        drop_revision_statuses(&mut cluster);
        assert!(cluster.started().is_empty());
        assert_eq!(cluster.waiting_for("b"), HELD_BACK);
    }
    assert_eq!(
        cluster.entry("a").last_failed_reason.as_deref(),
        Some("Halted")
    );
}

#[test]
fn a_failure_outlives_its_node_until_the_admin_retries() {
    let mut cluster = after_a_fallback();
    cluster.nodes.remove("a");
    cluster.step();
    assert!(cluster.after(86_400).actions.is_empty());
    assert_eq!(
        (cluster.waiting_for("b"), cluster.degraded()),
        (HELD_BACK, Some("RevisionFailed"))
    );
    cluster.desired.policy.retry_through = Some(cluster.status.revision_failure(2).unwrap().since);
    assert_eq!(cluster.started(), ["b"]);
    assert_eq!(cluster.degraded(), None);
}

#[test]
fn a_success_on_the_failed_node_or_a_new_revision_lets_the_rollout_go_on() {
    let mut cluster = Cluster::new(&["a", "b"], 1, 2);
    cluster.desired.policy.on_failure = OnFailure::Halt;
    cluster.fail_first_node();
    assert_eq!(cluster.degraded(), Some("Halted"));
    *cluster.mirror("a") = mirror("a", 2);
    assert_eq!(cluster.started(), ["b"]);

    let mut cluster = after_a_fallback();
    cluster.revisions = revisions(3);
    assert_eq!(cluster.started(), ["a"]);
    assert_eq!(cluster.degraded(), None);
}

#[test]
fn a_broken_node_is_held_back_only_until_the_failed_one_is_due_again() {
    let mut cluster = after_a_fallback();
    cluster.mirror("b").ready_since = None;
    assert!(cluster.started().is_empty());
    assert_eq!(cluster.waiting_for("b"), HELD_BACK);
    // `a` cannot be retried while `b` is down, so `b` must not wait for it.
    cluster.elapsed += std::time::Duration::from_secs(1200);
    assert_eq!(cluster.started(), ["b"]);
}

#[test]
fn a_failed_rollback_is_repeated_with_its_cause() {
    let mut cluster = Cluster::new(&["a"], 1, 2);
    cluster.fail_first_node();
    cluster.end_installers(PodPhase::Failed, "disk full");
    cluster.step();
    assert_eq!(cluster.degraded(), Some("FallbackFailed"));
    cluster.elapsed += std::time::Duration::from_secs(23);
    let cause = "waited 305s for its new pod to become Ready".to_owned();
    assert_eq!(cluster.installs()[0].mode, InstallMode::Restore { cause });
}

#[test]
fn a_node_that_loses_its_pod_is_installed_again_after_the_deadline_and_a_backoff() {
    let mut cluster = Cluster::new(&["a"], 1, 1);
    cluster.pods.get_mut("a").unwrap().clear();
    cluster.step();
    assert_eq!(cluster.after(329).status.node_statuses[0].target(), None);
    assert!(cluster.after(1).actions.is_empty());
    assert_eq!(cluster.degraded(), Some("OperandMissing"));
    assert!(cluster.after(14).actions.is_empty());
    assert!(matches!(cluster.after(1).actions[..], [Action::Install(_)]));
}

#[test]
fn a_retry_of_a_halted_pod_outlasts_an_installer_failure() {
    let mut cluster = Cluster::new(&["a", "b"], 1, 2);
    cluster.desired.policy.on_failure = OnFailure::Halt;
    cluster.fail_first_node();
    cluster.desired.policy.retry_through = cluster.entry("a").last_failed_time;
    assert_eq!(cluster.started(), ["a"]);
    cluster.after(1);
    cluster.end_installers(PodPhase::Failed, "disk full");
    assert!(cluster.started().is_empty());
    cluster.elapsed += Duration::from_secs(60);
    assert_eq!(cluster.started(), ["a"]);
}

#[test]
fn a_new_controller_keeps_only_its_own_causes_degraded() {
    let mut cluster = Cluster::new(&["a", "b"], 1, 1);
    let other = installer_controller::Condition::new("ConfigDegraded", true, "Error", "bad config");
    cluster.status.conditions.push(other);
    cluster.node("a").ready = false;
    cluster.step();
    assert_eq!(cluster.degraded(), None);
    cluster.after(120);
    cluster.timers = Default::default();
    cluster.step();
    assert_eq!(cluster.degraded(), Some("NodeUnreachable"));
}

#[test]
fn a_fallback_shows_while_its_node_is_unreachable() {
    let mut cluster = after_a_fallback();
    cluster.node("a").ready = false;
    cluster.step();
    assert_eq!(cluster.degraded(), Some("OperandFailedFallback"));
}
