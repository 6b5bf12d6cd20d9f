//! The first step of a plan: what has become of each node's attempt.

use installer_api::resource::Reason;

use super::PodPhase;
use super::attempt::{Attempt, pending};
use super::context::Context;
use super::node_view::NodeView;
use super::phase::{Disruption, Failure, NodePhase};
use super::probation;
use super::record::{NodeRecord, PodOutcome};
use super::timer::Timer;
use super::transition::{Observation, Transition};

/// Finds the phase of a selected node.
pub fn observe<'a>(node: &NodeView<'a>, record: &NodeRecord, context: &Context) -> Observation<'a> {
    if !context.policy.managed {
        return NodePhase::Idle.into();
    }
    if let Some(current) = record.current
        && record.pod_outcome(current) == Some(PodOutcome::FellBack)
        && node.has_fallen_back_from(current)
        && let Some(mirror) = node.mirror.filter(|mirror| !record.has_kept(mirror))
    {
        return Transition::Reverted(mirror.revision.filter(|revision| *revision < current)).into();
    }
    let Some(target) = record.target else {
        return without_target(node, record, context);
    };
    if let Some(latest) = context.latest_number()
        && target < latest
        && !context.policy.paused
        && !context.is_latest_outdated()
    {
        return Transition::Target(latest).into();
    }
    if is_skipped(node, context) {
        let failure = Failure::new(
            Reason::Withdrawn,
            "the node was skipped while it was unreachable",
        );
        return Transition::Released(Some((target, failure))).into();
    }
    match context.install_id(target, record.attempt_at(target)) {
        Some(id) => Attempt {
            node,
            record,
            context,
            target,
            id,
        }
        .observe(),
        None => NodePhase::RevisionMissing(target).into(),
    }
}

/// Finds the phase of a node that is no longer selected.
pub fn observe_leaving<'a>(
    node: &NodeView<'a>,
    record: &NodeRecord,
    context: &Context,
) -> Observation<'a> {
    if let Some(target) = record.target {
        let failure = Failure::new(Reason::Withdrawn, "the node is no longer selected");
        return Transition::Released(Some((target, failure))).into();
    }
    if !context.uninstalls() {
        return NodePhase::Orphaning.into();
    }
    if let Some(uninstaller) = node.uninstaller {
        let has_failed = uninstaller.phase == PodPhase::Failed;
        let limit = if has_failed {
            context.policy.backoff.delay(1)
        } else {
            context.policy.deadline
        };
        let timer = Timer::Uninstaller {
            pod_uid: uninstaller.uid.clone(),
            has_failed,
        };
        let deadline = context.clock.deadline(timer, limit);
        return NodePhase::Uninstalling {
            uninstaller,
            deadline,
        }
        .into();
    }
    if node
        .installers
        .iter()
        .any(|installer| !installer.pod.is_finished())
    {
        return NodePhase::AwaitingStaleInstaller { pod_missing: None }.into();
    }
    NodePhase::Pending {
        disruption: Disruption::Removal,
        retry_time: None,
    }
    .into()
}

pub fn is_skipped(node: &NodeView, context: &Context) -> bool {
    !node.is_reachable()
        && context
            .policy
            .skip_unreachable
            .iter()
            .any(|name| name == node.name)
}

fn without_target<'a>(node: &NodeView, record: &NodeRecord, context: &Context) -> Observation<'a> {
    if is_skipped(node, context) {
        return NodePhase::Skipped.into();
    }
    let Some(latest) = context.latest_number() else {
        return NodePhase::Idle.into();
    };
    if record.awaits_rollback_of(latest) {
        return pending(Disruption::ProbationRollback, latest, record, context).into();
    }
    // A node whose installer failed after its write runs the revision too, though it never finished.
    let is_outdated = record.current < Some(latest);
    let has_pod_failed = is_outdated && record.pod_outcome(latest).is_some();
    if !has_pod_failed && let Some(failure) = probation::failure(node, record, latest, context) {
        return Transition::Failed(latest, failure).into();
    }
    if is_outdated {
        if let Some(digest) = unchanged_manifest(node, record, context) {
            return Transition::Succeeded {
                revision: latest,
                kept_manifest: Some(digest),
            }
            .into();
        }
        return pending(Disruption::Install, latest, record, context).into();
    }
    if !node.is_reachable() || node.runs(latest, record, context) {
        return NodePhase::Idle.into();
    }
    without_pod(node, context).into()
}

/// The digest of the node's manifest, if the latest revision changes only other nodes' values. That needs no installer.
fn unchanged_manifest(node: &NodeView, record: &NodeRecord, context: &Context) -> Option<String> {
    let current = record.current?;
    let is_unchanged = context.latest?.leaves_unchanged(node.name, current)
        && node.is_ready()
        && node.runs(current, record, context)
        && !record.has_unfinished_attempt();
    node.mirror.filter(|_| is_unchanged)?.digest.clone()
}

/// The node was up to date. A wiped disk, a restore by hand or an etcd restore leads here.
fn without_pod<'a>(node: &NodeView, context: &Context) -> NodePhase<'a> {
    let timer = Timer::PodMissing {
        node: node.name.into(),
    };
    let deadline = context
        .clock
        .deadline(timer, node.grace_period() + context.policy.deadline);
    if !deadline.has_passed() {
        return NodePhase::PodMissing { deadline };
    }
    let loss = match node.mirror.and_then(|mirror| mirror.fallback.as_ref()) {
        Some(fallback) => Failure::new(Reason::OperandFailedFallback, &fallback.message),
        None => Failure::new(
            Reason::OperandMissing,
            "its pod is gone, or is not the one that was installed",
        ),
    };
    NodePhase::Pending {
        disruption: Disruption::Reinstall { loss, deadline },
        retry_time: None,
    }
}
