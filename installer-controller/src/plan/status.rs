//! The status that a plan leaves: its counts, its version, and its entries for revisions and nodes.

use std::cmp::Reverse;

use chrono::SubsecRound;
use installer_api::resource::{NodeStatus, RevisionPhase, Status};

use super::Health;
use super::gates::{Admission, Blocker, Gates, waiting_for};
use super::phase::NodeRollout;
use super::revision_statuses::{revision_statuses, version};

/// How many nodes keep their messages. With more, the status could outgrow etcd's limit.
const DETAILED_NODES: usize = 100;

pub fn status(
    nodes: &[NodeRollout],
    admissions: &[Admission],
    health: &Health,
    gates: &Gates,
) -> Status {
    let observed = gates.context.observed;
    let latest = gates.context.latest_number();
    let count = |matches: &dyn Fn(&NodeRollout) -> bool| {
        i32::try_from(
            nodes
                .iter()
                .filter(|node| node.is_selected && matches(node))
                .count(),
        )
        .ok()
    };
    let revision_statuses = revision_statuses(nodes, gates);
    let stable = revision_statuses
        .iter()
        .rfind(|entry| entry.phase == RevisionPhase::Stable);

    let is_brief = nodes.len() > DETAILED_NODES;
    let mut entries: Vec<NodeStatus> = nodes
        .iter()
        .zip(admissions)
        .map(|(node, admission)| node_status(node, admission, is_brief))
        .collect();
    entries.sort_by(|left, right| left.node_name.cmp(&right.node_name));
    shorten(&mut entries);
    Status {
        observed_generation: observed.generation,
        latest_available_revision: observed.status.latest_available_revision.max(latest),
        stable_revision: stable.map(|entry| entry.revision),
        version: version(nodes, &revision_statuses, health.settled, gates),
        nodes: count(&|_| true),
        updated_nodes: count(&|node| latest.is_some() && node.record.current == latest),
        available_nodes: count(&|node| node.view.is_ready()),
        controller_lease: observed.status.controller_lease.clone(),
        conditions: observed.status.conditions.clone(),
        revision_statuses,
        node_statuses: entries,
    }
}

fn node_status(node: &NodeRollout, admission: &Admission, is_brief: bool) -> NodeStatus {
    let mut entry = node.stored.cloned().unwrap_or_else(|| NodeStatus {
        node_name: node.name().into(),
        ..NodeStatus::default()
    });
    node.record.write_to(&mut entry);
    entry.node_uid = Some(node.view.node.uid.clone());
    entry.not_ready = !node.view.is_ready();
    let waits_for_admin = matches!(
        admission,
        Admission::Blocked(Blocker::RevisionFailed { .. })
    );
    entry.next_retry_time = node
        .retry_time()
        .filter(|_| !waits_for_admin)
        .map(|time| time.trunc_subsecs(3));
    entry.waiting_for = waiting_for(node, admission, is_brief);
    entry
}

/// Drops what no decision needs. The most recent failures keep it, and so do the nodes that have not
/// failed, unless the set is large.
fn shorten(entries: &mut [NodeStatus]) {
    let is_large = entries.len() > Status::LARGE;
    let (mut failed, mut others): (Vec<_>, Vec<_>) = entries
        .iter_mut()
        .partition(|entry| entry.failed().is_some());
    failed.sort_by_key(|entry| Reverse(entry.last_failed_time));
    for entry in failed.into_iter().skip(DETAILED_NODES) {
        entry.next_retry_time = None;
        entry.waiting_for = None;
        entry.last_failed_revision_errors.clear();
    }
    if is_large {
        others.sort_by_key(|entry| (entry.target().is_none(), entry.waiting_for.is_none()));
        for entry in others.into_iter().skip(DETAILED_NODES) {
            entry.waiting_for = None;
        }
    }
}
