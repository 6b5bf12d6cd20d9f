//! When to create a revision that is needed: once the inputs are quiet, and not too often.

use std::collections::BTreeMap;
use std::time::Duration;

use installer_api::Revision;
use installer_api::manifest::Input;
use installer_api::protocol::Snapshot;
use installer_api::resource::{NodeStatus, Status};

use super::{NewRevision, Next, Policy};

/// An input is busy from this many changes in a row.
const BUSY_CHANGES: u32 = 5;
/// A change after this much quiet, with no rollout under way, starts a new count.
const QUIET: Duration = Duration::from_secs(15);
/// The time between revisions for an input that never goes quiet. It bounds how stale a node gets.
const BUSY_INTERVAL: Duration = Duration::from_secs(300);

/// What has been seen of the inputs' changes. Times are on the monotonic clock.
#[derive(Debug, Default)]
pub struct Debounce {
    /// What was wanted at the last call, unless the latest revision held it.
    wanted: Option<Snapshot>,
    /// Since when the latest revision has not held it.
    wanted_since: Duration,
    inputs: BTreeMap<Input, Changes>,
    /// The last revision that was let through, and when.
    last_revision: Option<(Revision, Duration)>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Changes {
    in_a_row: u32,
    last_at: Duration,
}

impl Debounce {
    /// Replaces a [`Next::Create`] that has to wait, and returns how long until that should be asked again.
    pub fn hold_back(
        &mut self,
        next: &mut Next,
        policy: &Policy,
        status: &Status,
        now: Duration,
    ) -> Option<Duration> {
        let Next::Create(revision) = &*next else {
            self.wanted = None;
            return None;
        };
        if self.wanted.is_none() {
            self.wanted_since = now;
        }
        let is_rolling_out = !policy.paused && is_rolling_out(status);
        let quiet = if is_rolling_out { BUSY_INTERVAL } else { QUIET };
        self.record_changes(revision, quiet.max(policy.debounce), now);

        if !policy.debounce.is_zero() && !revision.is_return {
            let (due, instead) = self.due(revision, policy.debounce, is_rolling_out);
            if now < due {
                *next = instead;
                return Some(due - now);
            }
        }
        self.last_revision = Some((revision.number, now));
        None
    }

    fn record_changes(&mut self, revision: &NewRevision, quiet: Duration, now: Duration) {
        let changed = match &self.wanted {
            Some(earlier) => {
                let changes = revision.snapshot.changes_since(Some(earlier));
                changes.into_iter().map(|change| change.input).collect()
            }
            None => revision.changed.clone(),
        };
        self.inputs
            .retain(|input, _| revision.snapshot.inputs.contains_key(input));
        for input in changed {
            let changes = self.inputs.entry(input).or_default();
            if now >= changes.last_at + quiet {
                changes.in_a_row = 0;
            }
            changes.in_a_row = changes.in_a_row.saturating_add(1);
            changes.last_at = now;
        }
        self.wanted = Some(revision.snapshot.clone());
    }

    /// When `revision` may be created, and what to plan with until then.
    fn due(
        &self,
        revision: &NewRevision,
        debounce: Duration,
        is_rolling_out: bool,
    ) -> (Duration, Next) {
        let changes_of = |input: &Input| self.inputs.get(input).copied().unwrap_or_default();
        let last_change =
            |inputs: &[Input]| inputs.iter().map(|input| changes_of(input).last_at).max();
        let (busy, calm): (Vec<Input>, Vec<Input>) = revision
            .changed
            .iter()
            .cloned()
            .partition(|input| changes_of(input).in_a_row >= BUSY_CHANGES);

        // Any other change is an admin's, and does not wait for a busy input.
        if let Some(changed_at) = last_change(&calm) {
            return (changed_at + debounce, Next::Debouncing);
        }
        let mut due = match self.last_revision {
            Some((number, at)) if number != revision.number => at + BUSY_INTERVAL,
            _ => Duration::ZERO,
        };
        if !is_rolling_out && let Some(changed_at) = last_change(&busy) {
            due = due.min(changed_at + QUIET.max(debounce));
        }
        // The other objects of the same apply may be on their way.
        (
            due.max(self.wanted_since + debounce),
            Next::RateLimited(busy),
        )
    }
}

/// Whether a new revision would overtake the latest before that has reached every node.
fn is_rolling_out(status: &Status) -> bool {
    let Some(latest) = status.latest() else {
        return false;
    };
    let nodes = || status.node_statuses.iter();
    let has_failed = |node: &NodeStatus| node.unresolved_failure(latest).is_some();
    nodes().any(|node| node.current() != Some(latest)) && !nodes().any(has_failed)
}
