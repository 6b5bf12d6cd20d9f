//! Watching the nodes that have finished with the latest revision, while it is on probation.

use installer_api::resource::Reason;
use installer_api::{Revision, Time};

use super::context::Context;
use super::node_view::NodeView;
use super::phase::{Disruption, Failure, NodePhase, NodeRollout};
use super::record::{NodeRecord, PodOutcome};
use super::timer::{Deadline, Timer};

/// How the pod of `latest` has failed on a node that has no target, if it has.
pub fn failure(
    node: &NodeView,
    record: &NodeRecord,
    latest: Revision,
    context: &Context,
) -> Option<Failure> {
    let mirror = node.mirror?;
    if !context.trust.is_on_probation
        || !node.is_reachable()
        || node.has_kept_proven_pod(record, context)
    {
        return None;
    }

    // The startup monitor goes on watching after the node is done, and keeps the install's ID when it falls back.
    let is_last_install = mirror.install == context.install_id(latest, record.attempt_at(latest));
    if is_last_install && node.has_fallen_back_from(latest) {
        return Some(Failure::new(
            Reason::OperandFailedFallback,
            &mirror.fallback.as_ref()?.message,
        ));
    }

    let deadline = deadline(node, record, context);
    let problem = if node.is_crash_looping() && node.runs(latest, record, context) {
        "the pod keeps exiting".into()
    } else if let Some(deadline) = deadline
        && deadline.has_passed()
        && !node.is_ready()
    {
        format!("the pod did not stay Ready within {:?}", deadline.limit)
    } else {
        return None;
    };
    Some(Failure::new(
        Reason::RollbackPending,
        node.explain(&problem),
    ))
}

/// The time that a finished node's pod has to pass its soak or, after that, to become Ready again.
pub fn deadline(node: &NodeView, record: &NodeRecord, context: &Context) -> Option<Deadline> {
    let latest = context.latest_number()?;
    let is_watched = context.trust.is_on_probation
        && record.current == Some(latest)
        && record.target.is_none()
        && !node.has_kept_proven_pod(record, context)
        && node.is_reachable()
        && node.runs(latest, record, context);
    let has_soaked = context.trust.is_promoted
        || node
            .unbroken(context.soak, context)
            .is_some_and(|soak| soak.has_passed());
    if !is_watched || (has_soaked && node.is_ready()) {
        return None;
    }
    let timer = Timer::Unproven {
        pod_uid: node.mirror?.uid.clone(),
        surroundings: node.history.surroundings,
    };
    Some(
        context
            .clock
            .deadline(timer, context.policy.deadline + context.soak),
    )
}

/// The fallbacks that take the latest revision off the other nodes.
///
/// Those wait for one, because a node that cannot fall back shows that the others should not either:
/// `onFailure` forbids it, or the revision may have migrated their data.
pub struct Fallbacks<'a> {
    pub first_node: &'a str,
    /// When the newest of the restored pods appeared.
    newest: Option<Time>,
}

pub fn fallbacks<'a>(nodes: &[NodeRollout<'a>], context: &Context) -> Option<Fallbacks<'a>> {
    let latest = context.latest_number()?;
    if !context.trust.is_on_probation || !context.policy.managed {
        return None;
    }
    let fallen_back = nodes.iter().filter(|node| {
        let is_standing = node
            .record
            .unresolved_failure(latest)
            .is_some_and(|failed| !context.is_retry_requested(failed.time));
        node.is_selected
            && is_standing
            && node.record.pod_outcome(latest) == Some(PodOutcome::FellBack)
            && node.view.has_fallen_back_from(latest)
    });
    Some(Fallbacks {
        newest: fallen_back
            .clone()
            .filter_map(|node| node.view.mirror?.created)
            .max(),
        first_node: fallen_back.clone().next()?.view.name,
    })
}

/// Whether `node` has the latest revision, and has yet to be told to follow such a fallback.
pub fn must_follow(
    node: &NodeRollout,
    latest: Revision,
    fallbacks: &Fallbacks,
    context: &Context,
) -> bool {
    // An installer may have written the revision just before it was withdrawn, or killed.
    let is_at_rest = matches!(
        node.phase,
        NodePhase::Idle
            | NodePhase::Pending {
                disruption: Disruption::Install,
                ..
            }
    );
    let has_had_its_turn = match node.record.pod_outcome(latest) {
        // It has tried, and could not.
        Some(PodOutcome::Halted) => true,
        // Its older pod was broken too, so it has been given the revision again since.
        Some(PodOutcome::FellBack) => {
            node.view.mirror.and_then(|mirror| mirror.created) > fallbacks.newest
        }
        _ => false,
    };
    node.is_selected
        && is_at_rest
        && !has_had_its_turn
        && !node.view.has_kept_proven_pod(&node.record, context)
        && node.view.runs(latest, &node.record, context)
}
