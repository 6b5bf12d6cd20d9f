//! The second step of a plan: which nodes may be disrupted now.
//!
//! Everything that can stop a pod passes through [`admit`]: installs, rollbacks and removals. The
//! rules are in `gates.rs`. This file puts the nodes to them in order, and keeps the budget.

use std::cmp::Reverse;

use installer_api::{Revision, Time};

use super::budget::{Availability, DisruptionBudget};
use super::context::Context;
use super::gates::{Admission, Blocker, Candidate, Gates, Slot};
use super::phase::{Disruption, NodePhase, NodeRollout};

/// Decides for each of `nodes`, and returns the decisions in the same order.
pub fn admit(nodes: &[NodeRollout], gates: &Gates) -> Vec<Admission> {
    let mut budget = DisruptionBudget::new(gates.context, nodes, gates.selection.joining);
    let mut admissions = vec![Admission::NotRequested; nodes.len()];

    for (index, node) in nodes.iter().enumerate() {
        if !matches!(node.phase, NodePhase::Installing { .. }) {
            continue;
        }
        let is_unselected = gates.selection.is_empty && !node.record.is_falling_back();
        let stops_nothing = node.view.awaits_adoption(&node.record, gates.context);
        if can_withdraw(node) && !stops_nothing && (is_unselected || !budget.has_room_for(index)) {
            admissions[index] = Admission::Withdrawn;
        } else {
            budget.count_as(index, Availability::Unavailable);
        }
    }
    // A withdrawn installer that has passed its last check will still write.
    for (index, admission) in admissions.iter().enumerate() {
        if *admission == Admission::Withdrawn {
            budget.count_as(index, Availability::Unavailable);
        }
    }

    let mut queue = Vec::new();
    for (index, node) in nodes.iter().enumerate() {
        if let NodePhase::Pending { disruption, .. } = &node.phase {
            queue.push((index, node, disruption));
        }
    }
    queue.sort_by_key(|(_, node, _)| Priority::of(node, gates.context));
    let mut canary = gates.canary.node.as_deref();
    for (index, node, disruption) in queue {
        let outcome = Candidate {
            node,
            index,
            disruption,
            budget: &budget,
            canary,
            gates,
        }
        .pass_gates();
        let slot = outcome
            .as_ref()
            .err()
            .map_or(Slot::Hold, |blocker| blocker.slot(node));
        if slot == Slot::Hold && matches!(disruption, Disruption::Install) {
            canary.get_or_insert(node.name());
        }
        if !matches!(disruption, Disruption::Rollback) {
            update_budget(&mut budget, index, node, outcome.as_ref().err());
        }
        admissions[index] = match outcome {
            Ok(()) => Admission::Granted,
            Err(blocker) => Admission::Blocked(blocker),
        };
    }
    admissions
}

/// Whether deleting the node's installer could still save a Ready pod.
fn can_withdraw(node: &NodeRollout) -> bool {
    let (NodePhase::Installing { installer, .. }, Some(mirror)) = (&node.phase, node.view.mirror)
    else {
        return false;
    };
    // A mirror pod can show an install before the installer's own status does.
    let has_written = mirror.install == installer.install;
    // library-go's installer has no install ID, and killing it could leave half a manifest.
    let is_ours = installer.install.is_some();
    let has_never_worked =
        node.record.is_falling_back() && node.record.current < node.record.target;
    is_ours && !has_written && node.view.is_ready() && !has_never_worked
}

fn update_budget(
    budget: &mut DisruptionBudget,
    index: usize,
    node: &NodeRollout,
    blocker: Option<&Blocker>,
) {
    match blocker.map_or(Slot::Hold, |blocker| blocker.slot(node)) {
        Slot::Hold => budget.take_slot(index, node),
        Slot::Release => {
            budget.release_slot(node);
            // A node that had to give way goes first when there is room again.
            let waits_for_room = !matches!(
                blocker,
                Some(Blocker::RevisionFailed { .. } | Blocker::NoValue { .. })
            );
            if waits_for_room && node.is_selected && node.record.has_unfinished_attempt() {
                budget.count_as(index, Availability::Unconfirmed);
            }
        }
        Slot::Unchanged => {}
    }
}

/// The order in which pending nodes are considered, which is library-go's: the worst first. Fields are
/// compared from the top, and `false` comes before `true`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Priority {
    lacks_slot: bool,
    is_leaving: bool,
    is_ready: bool,
    /// The node whose attempt failed most recently comes first.
    unfinished_attempt: Reverse<Option<Time>>,
    /// The last revision's canary is the next one's too, or quick changes would each risk another node.
    is_proven: bool,
    has_pod: bool,
    runs_recorded_revision: bool,
    pod_revision: Option<Revision>,
    recorded_revision: Option<Revision>,
}

impl Priority {
    fn of(node: &NodeRollout, context: &Context) -> Self {
        let NodeRollout { view, record, .. } = node;
        let pod_revision = view.mirror.and_then(|mirror| mirror.revision);
        let mut unfinished_attempt = None;
        if record.has_unfinished_attempt() {
            unfinished_attempt = record.failed.as_ref().and_then(|failed| failed.time);
        }
        Self {
            lacks_slot: !node.holds_slot(),
            is_leaving: !node.is_selected,
            is_ready: view.is_ready(),
            unfinished_attempt: Reverse(unfinished_attempt),
            is_proven: !view.has_unproven_pod(record, context),
            has_pod: view.mirror.is_some(),
            runs_recorded_revision: pod_revision == record.current,
            pod_revision,
            recorded_revision: record.current,
        }
    }
}
