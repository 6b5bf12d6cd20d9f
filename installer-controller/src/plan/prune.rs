//! Which revisions and installer pods are no longer needed.

use std::collections::BTreeSet;

use installer_api::Revision;
use installer_api::resource::{NodeStatus, RevisionPhase};

use super::Action;
use super::context::Context;
use super::phase::NodeRollout;
use super::trust::may_be_stable;

/// How many installers are kept for each node and revision. The rest go with their revision.
const KEPT_ATTEMPTS: usize = 5;

pub fn prune(nodes: &[NodeRollout], context: &Context) -> Vec<Action> {
    let mut actions = Vec::new();
    for node in nodes {
        for attempts in node
            .view
            .installers
            .chunk_by(|left, right| left.revision == right.revision)
        {
            for installer in attempts.iter().rev().skip(KEPT_ATTEMPTS) {
                if installer.pod.is_finished() {
                    actions.extend(Action::delete(installer.pod));
                }
            }
        }
    }
    if let Some(kept) = kept_revisions(nodes, context)
        && nodes.iter().any(|node| node.is_selected)
    {
        for revision in context.observed.revisions.uids.keys() {
            if Some(*revision) < context.latest_number() && !kept.contains(revision) {
                actions.push(Action::DeleteRevision(*revision));
            }
        }
    }
    actions
}

/// The history, and every revision that one of `nodes` runs, is moving to or could fall back to.
/// `None` keeps them all.
pub fn kept_revisions(nodes: &[NodeRollout], context: &Context) -> Option<BTreeSet<Revision>> {
    let latest = context.latest_number()?;
    let history = context.policy.history;
    let succeeded = history.succeeded?;
    // Until every node has the latest revision, it may yet turn out to be a failed one.
    let is_rolling_out = nodes.iter().any(|node| node.record.current != Some(latest));
    let longest = if is_rolling_out {
        succeeded.max(history.failed?)
    } else {
        succeeded
    };
    let per_node = |limit: i32| {
        if context.layout.rules.keeps_history_per_node {
            limit
        } else {
            1
        }
    };

    // Each entry keeps a revision, and that many numbers counting back from it.
    let mut ranges = BTreeSet::from([(latest, per_node(longest))]);
    if !context.layout.rules.keeps_history_per_node {
        ranges.extend(
            history_before(latest, longest - 1, context)
                .into_iter()
                .map(|revision| (revision, 1)),
        );
    }
    ranges.extend(rollback_target(latest, context).map(|stable| (stable, 1)));
    ranges.extend(context.policy.pinned.map(|pinned| (pinned, 1)));
    for NodeRollout {
        record,
        view,
        stored,
        ..
    } in nodes
    {
        // OpenShift's status goes on naming a revision that the node has fallen back from.
        ranges.extend(
            stored
                .and_then(NodeStatus::current)
                .filter(|stored| Some(*stored) > record.current)
                .map(|stored| (stored, 1)),
        );
        ranges.extend(record.current.map(|current| (current, per_node(succeeded))));
        ranges.extend(record.target.map(|target| (target, per_node(longest))));
        if let Some(failed) = &record.failed {
            ranges.insert((
                failed.revision,
                per_node(history.failed.unwrap_or(i32::MAX)),
            ));
        }
        if let Some(running) = view.mirror.and_then(|mirror| mirror.revision) {
            ranges.insert((running, 1));
        }
        for installer in view
            .installers
            .iter()
            .filter(|installer| !installer.pod.is_finished())
        {
            ranges.insert((installer.revision, 1));
        }
    }
    let is_kept = |revision: &Revision| {
        ranges
            .range((*revision, 0)..)
            .any(|(last, count)| last - revision < (*count).max(1))
    };
    Some(
        context
            .observed
            .revisions
            .uids
            .keys()
            .copied()
            .filter(is_kept)
            .collect(),
    )
}

/// The `count` earlier revisions that are most worth keeping: one of each stable release, then others that
/// ran, and then those that never did.
fn history_before(latest: Revision, count: i32, context: &Context) -> Vec<Revision> {
    let observed = context.observed;
    let mut releases = BTreeSet::from([observed.status.original(latest)]);
    let mut ranked = Vec::new();
    for (&revision, _) in observed.revisions.uids.range(..latest).rev() {
        let worth = match observed.status.revision(revision).map(|entry| entry.phase) {
            _ if may_be_stable(&observed, revision)
                && releases.insert(observed.status.original(revision)) =>
            {
                2
            }
            Some(RevisionPhase::Pending) => 0,
            _ => 1,
        };
        ranked.push((worth, revision));
    }
    ranked.sort_unstable();
    let best = ranked.into_iter().rev().take(count.try_into().unwrap_or(0));
    best.map(|(_, revision)| revision).collect()
}

/// The stable revision before the latest, for as long as the nodes may be rolled back to it.
fn rollback_target(latest: Revision, context: &Context) -> Option<Revision> {
    let entries = context.observed.status.revision_statuses.iter();
    let stable = entries
        .rev()
        .find(|entry| entry.revision < latest && entry.phase == RevisionPhase::Stable)?;
    context.trust.is_on_probation.then_some(stable.revision)
}
