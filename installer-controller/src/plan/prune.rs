//! Which revisions and installer pods are no longer needed.

use std::collections::BTreeSet;

use installer_api::Revision;

use super::member::Member;
use super::{Action, Pass};

/// Finished installers kept for each node and revision. The rest go with their revision.
const KEPT_ATTEMPTS: usize = 5;

impl Pass<'_> {
    pub(super) fn prune(&mut self, members: &[Member]) {
        for member in members {
            for attempts in member.installers.chunk_by(|left, right| left.revision == right.revision) {
                let old = attempts.iter().rev().skip(KEPT_ATTEMPTS).filter(|installer| installer.pod.is_finished());
                old.for_each(|installer| self.delete(installer.pod));
            }
        }
        if let Some((kept, latest)) = self.kept_for(members).zip(self.latest).filter(|_| !members.is_empty()) {
            let unwanted = self
                .observed
                .revisions
                .uids
                .keys()
                .filter(|revision| **revision < latest.number && !kept.contains(revision));
            self.actions.extend(unwanted.copied().map(Action::DeleteRevision));
        }
    }

    /// The history, and every revision that one of `members` runs, is moving to or could fall back to.
    /// `None` keeps them all.
    pub(super) fn kept_for(&self, members: &[Member]) -> Option<BTreeSet<Revision>> {
        let (latest, history) = (self.latest?.number, self.policy.history);
        let succeeded = history.succeeded?;
        let is_any_behind = members.iter().any(|member| member.entry.current() != Some(latest));
        let longest = if is_any_behind { succeeded.max(history.failed?) } else { succeeded };
        // A set counts from the latest alone. library-go also counts back from each node's own revisions.
        let per_node = |limit: i32| if self.observed.desired.is_template() { 1 } else { limit };
        let mut spans = BTreeSet::from([(latest, longest)]);
        spans.extend(self.policy.pinned.map(|pinned| (pinned, 1)));
        for Member { entry, mirror, installers, .. } in members {
            spans.extend(entry.current().map(|current| (current, per_node(succeeded))));
            spans.extend(entry.target().map(|target| (target, per_node(longest))));
            spans.extend(entry.failed().map(|failed| (failed, per_node(history.failed.unwrap_or(i32::MAX)))));
            spans.extend(mirror.and_then(|mirror| mirror.revision).map(|running| (running, 1)));
            spans.extend(
                installers
                    .iter()
                    .filter(|installer| !installer.pod.is_finished())
                    .map(|installer| (installer.revision, 1)),
            );
        }
        let is_kept =
            |revision: &Revision| spans.range((*revision, 0)..).any(|(last, count)| last - revision < (*count).max(1));
        Some(self.observed.revisions.uids.keys().copied().filter(is_kept).collect())
    }
}
