//! Which revision `undo` goes back to.

use installer_api::Revision;
use installer_api::resource::RevisionPhase;

use super::Result;
use super::resource::Resource;

/// The revision to pin, of those that are `kept`.
pub fn target(set: &Resource, kept: &[Revision], has_latest_inputs: bool) -> Result<Revision> {
    let status = &set.status;
    if let Some(pinned) = set.pinned_revision() {
        // A release that came after the pinned one has been undone already.
        let is_older = |number: &Revision| status.original(*number) < status.original(pinned);
        return previous(
            set,
            &Vec::from_iter(kept.iter().copied().filter(is_older)),
            pinned,
        );
    }
    // An edit that was refused, or is still being debounced, has made no revision yet.
    let latest = set.latest()?;
    if !has_latest_inputs && status.stable() == Some(latest) {
        return Ok(latest);
    }
    previous(set, kept, latest)
}

/// The newest revision before `than` that is known to work, and has another pod or other files.
pub fn previous(resource: &Resource, kept: &[Revision], than: Revision) -> Result<Revision> {
    let status = &resource.status;
    let nodes = || status.node_statuses.iter();
    let phase = |number: &Revision| status.revision(*number).map(|entry| entry.phase);
    let is_running = |number: &Revision| nodes().any(|node| node.current() == Some(*number));
    let has_failed = |number: &Revision| match phase(number) {
        Some(phase) => phase == RevisionPhase::Failed,
        None => nodes().any(|node| node.failed() == Some(*number)) && !is_running(number),
    };
    let earlier = || {
        kept.iter().rev().copied().filter(|number| {
            *number < than
                && status.original(*number) != status.original(than)
                && !has_failed(number)
        })
    };

    // Where the status records no phases, or no revision has had time to become stable, the best guess is
    // one that a node runs, or else one that did not fail.
    let found = earlier()
        .find(|number| phase(number) == Some(RevisionPhase::Stable))
        .or_else(|| earlier().find(is_running))
        .or_else(|| earlier().find(|number| phase(number) != Some(RevisionPhase::Pending)));
    found.ok_or_else(|| {
        format!(
            "{} has no revision before {than} that ran and did not fail; name one",
            resource.display_name()
        )
        .into()
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::plugin::test_resource::set;

    /// The revisions have these phases. `Stable=2` is one that is the same as revision 2.
    fn undo(phases: &str, pinned: Option<Revision>) -> Option<Revision> {
        let entry = |(number, text): (Revision, &str)| {
            let (phase, same_as) = text.split_once('=').unwrap_or((text, ""));
            json!({"revision": number, "phase": phase, "since": "2027-01-01T00:00:00Z", "originalRevision": same_as.parse::<Revision>().ok()})
        };
        let entries: Vec<Value> = (1..).zip(phases.split(' ')).map(entry).collect();
        let kept: Vec<Revision> = (1..).take(entries.len()).collect();
        let mut set =
            set(json!({"latestAvailableRevision": entries.len(), "revisionStatuses": entries}));
        set.spec["pinnedRevision"] = json!(pinned);
        target(&set, &kept, true).ok()
    }

    #[test]
    fn undo_passes_over_revisions_that_failed_or_never_became_stable() {
        assert_eq!(undo("Stable Failed Stable", None), Some(1));
        assert_eq!(
            undo("Stable Stable Pending Canary Promoted Failed", None),
            Some(2)
        );
        assert_eq!(undo("Canary Pending Failed", None), Some(1));
        assert_eq!(undo("Pending Failed Stable", None), None);
    }

    #[test]
    fn a_second_undo_goes_to_the_release_before_and_never_to_the_same_content() {
        assert_eq!(undo("Stable Stable Stable Stable=2", Some(2)), Some(1));
        assert_eq!(undo("Stable Stable Failed Stable=2", None), Some(1));
        assert_eq!(undo("Stable Stable Stable=1", Some(1)), None);
        let undone_and_fixed = "Stable Stable Stable Stable=2 Stable";
        assert_eq!(undo(undone_and_fixed, None), Some(4));
        assert_eq!(undo(undone_and_fixed, Some(4)), Some(1));
    }

    #[test]
    fn an_edit_that_has_no_revision_yet_is_undone_by_staying() {
        let set = set(
            json!({"latestAvailableRevision": 2, "nodeStatuses": [{"nodeName": "a", "currentRevision": 2}]}),
        );
        assert_eq!(target(&set, &[1, 2], false).unwrap(), 2);
        assert_eq!(target(&set, &[1, 2], true).unwrap(), 1);
    }

    #[test]
    fn with_no_phases_it_is_one_that_runs_or_else_one_that_did_not_fail() {
        let before_4 =
            |node| previous(&set(json!({"nodeStatuses": [node]})), &[1, 2, 3, 4], 4).unwrap();
        assert_eq!(before_4(json!({"nodeName": "a", "currentRevision": 1})), 1);
        assert_eq!(
            before_4(json!({"nodeName": "a", "currentRevision": 4, "lastFailedRevision": 3})),
            2
        );
    }
}
