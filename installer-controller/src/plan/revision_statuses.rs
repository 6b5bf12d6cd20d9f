//! What the status records about each revision, and which version the nodes run.

use chrono::SubsecRound;
use installer_api::Revision;
use installer_api::resource::{RevisionPhase, RevisionStatus};

use super::Next;
use super::context::Context;
use super::gates::Gates;
use super::health::stored_progressing;
use super::phase::NodeRollout;
use super::trust::probation_left;

/// An earlier revision keeps the phase in which it was replaced, unless it fails during its probation.
pub fn revision_statuses(nodes: &[NodeRollout], gates: &Gates) -> Vec<RevisionStatus> {
    let observed = gates.context.observed;
    let mut entries = observed.status.revision_statuses.clone();
    let Some(latest) = gates.context.latest_number() else {
        return entries;
    };
    let first_seen = |revision, phase, version| RevisionStatus {
        revision,
        phase,
        since: gates.context.clock.now.wall.trunc_subsecs(0),
        node_name: None,
        version,
        same_as: None,
        original_revision: None,
    };
    if entries.is_empty()
        && let Some(stable) = observed.status.stable()
    {
        entries.push(first_seen(
            stable,
            RevisionPhase::Stable,
            observed.status.version.clone(),
        ));
    }
    // A revision can be replaced before any status has named it.
    for revision in observed.revisions.uids.keys() {
        let is_running = nodes
            .iter()
            .any(|node| node.record.current >= Some(*revision));
        if Some(*revision) > observed.status.latest() && !is_running {
            entries.push(first_seen(*revision, RevisionPhase::Pending, None));
        }
    }
    entries.retain(|entry| {
        entry.revision != latest && observed.revisions.uids.contains_key(&entry.revision)
    });
    for node in nodes
        .iter()
        .filter(|node| node.is_selected && node.view.is_crash_looping())
    {
        let running = node
            .view
            .mirror
            .filter(|mirror| mirror.install.is_some())
            .and_then(|mirror| mirror.revision);
        if let Some(entry) = entries
            .iter_mut()
            .find(|entry| Some(entry.revision) == running)
            && may_yet_fail(entry, gates.context)
        {
            entry.phase = RevisionPhase::Failed;
            entry.since = gates.context.clock.now.wall.trunc_subsecs(0);
            entry.node_name = Some(node.name().into());
        }
    }
    entries.push(latest_entry(latest, nodes, gates));
    entries
}

fn may_yet_fail(entry: &RevisionStatus, context: &Context) -> bool {
    match entry.phase {
        RevisionPhase::Failed => false,
        RevisionPhase::Stable => {
            entry.same_as.is_none()
                && !probation_left(entry, context.policy, context.clock).is_zero()
        }
        RevisionPhase::Pending | RevisionPhase::Canary | RevisionPhase::Promoted => true,
    }
}

fn latest_entry(latest: Revision, nodes: &[NodeRollout], gates: &Gates) -> RevisionStatus {
    let context = gates.context;
    let status = context.observed.status;
    let stored = status.revision(latest);
    let was = |phase| stored.is_some_and(|entry| entry.phase == phase);
    let has_it = |node: &NodeRollout| node.record.current == Some(latest);
    let mut selected = nodes
        .iter()
        .filter(|node| node.is_selected && !node.is_skipped());
    let has_run = nodes
        .iter()
        .any(|node| has_it(node) || node.view.runs(latest, &node.record, context));
    let is_everywhere = has_run && selected.all(has_it);
    // A status with no entries shows in its conditions alone that a rollout has ended.
    let ended = stored_progressing(status).filter(|progressing| {
        status.revision_statuses.is_empty() && is_everywhere && !progressing.is_true()
    });

    let mut entry = RevisionStatus {
        revision: latest,
        phase: RevisionPhase::Pending,
        since: context.clock.now.wall.trunc_subsecs(0),
        node_name: None,
        version: version_of_latest(stored, gates),
        same_as: context.trust.same_as,
        original_revision: stored
            .and_then(|entry| entry.original_revision)
            .or_else(|| Some(status.original(context.latest?.repeats?))),
    };
    let is_past_probation = was(RevisionPhase::Stable) && !context.trust.is_on_probation;
    if let Some(failure) = &gates.revision_failure
        && !is_past_probation
    {
        entry.phase = RevisionPhase::Failed;
        entry.since = failure.time;
        entry.node_name = Some(failure.node.clone());
        return entry;
    }

    if was(RevisionPhase::Stable) || ended.is_some() || (gates.canary.has_passed && is_everywhere) {
        entry.phase = RevisionPhase::Stable;
    } else if was(RevisionPhase::Promoted) || (gates.canary.has_passed && has_run) {
        entry.phase = RevisionPhase::Promoted;
    } else if was(RevisionPhase::Canary) || has_run {
        entry.phase = RevisionPhase::Canary;
    }
    let unchanged_since = stored
        .filter(|_| was(entry.phase))
        .map(|stored| stored.since);
    let ended_at = ended.and_then(|progressing| progressing.last_transition_time);
    entry.since = unchanged_since.or(ended_at).unwrap_or(entry.since);
    entry
}

fn version_of_latest(stored: Option<&RevisionStatus>, gates: &Gates) -> Option<String> {
    let observed = gates.context.observed;
    let recorded = stored.and_then(|entry| entry.version.clone());
    // One apply may change the version a moment before the inputs, so a stable revision keeps its own.
    let is_final =
        recorded.is_some() && stored.is_some_and(|entry| entry.phase == RevisionPhase::Stable);
    if is_final || !matches!(observed.revisions.next, Next::None) {
        return recorded;
    }
    match observed.desired.policy.pinned {
        Some(pinned) if observed.revisions.is_spec_hidden => {
            observed.status.revision(pinned)?.version.clone()
        }
        _ => observed
            .desired
            .version
            .clone()
            .filter(|version| !version.is_empty()),
    }
}

/// `status.version`: that of the last revision that every node ran. `entries` are the new ones.
pub fn version(
    nodes: &[NodeRollout],
    entries: &[RevisionStatus],
    is_settled: bool,
    gates: &Gates,
) -> Option<String> {
    let observed = gates.context.observed;
    let stored = observed.status.version.clone();
    let version_of = |revision: Option<Revision>| {
        entries
            .iter()
            .find(|entry| Some(entry.revision) == revision)?
            .version
            .clone()
    };
    let latest = gates.context.latest_number();
    if is_settled && observed.revisions.is_spec_hidden {
        return version_of(latest);
    }
    if is_settled {
        return observed
            .desired
            .version
            .clone()
            .filter(|version| !version.is_empty())
            .or(stored);
    }

    let mut currents = nodes
        .iter()
        .filter(|node| node.is_selected)
        .map(|node| node.record.current);
    let first = currents.next().flatten();
    let is_rolled_back = gates.revision_failure.is_some()
        && first < latest
        && nodes
            .iter()
            .all(|node| node.is_queued() || !node.holds_slot())
        && currents.all(|current| current == first);
    if is_rolled_back && stored.is_some() && stored == version_of(latest) {
        return version_of(first).or(stored);
    }
    stored
}
