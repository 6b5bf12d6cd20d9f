//! How far the latest revision is trusted, according to the stored status.
//!
//! A revision starts on one node, the *canary*, whose pod must stay Ready for the *soak* time. It is
//! *stable* once it has then reached every node. Until its *probation* ends, some time after that, a
//! failure of its pod on any node takes it off all of them.

use std::time::Duration;

use installer_api::Revision;
use installer_api::resource::{NodeStatus, RevisionPhase, RevisionStatus, Status};

use super::timer::{Clock, Deadline, Timer};
use super::{Latest, Observed, Policy};

#[derive(Default)]
pub struct Trust {
    /// The earlier revision that has the same pod and files.
    pub same_as: Option<Revision>,
    /// Whether it needs no soak, or has passed it.
    pub is_promoted: bool,
    pub is_on_probation: bool,
    /// How much of a stable revision's probation is left.
    pub probation_left: Option<Duration>,
    /// Times the probation where the status records no revision's phase, as OpenShift's does not.
    pub probation_timer: Option<Deadline>,
}

impl Trust {
    pub fn of(latest: &Latest, observed: &Observed, clock: Clock) -> Self {
        let status = observed.status;
        let stored = status.revision(latest.number);
        let same_as = stored.and_then(|entry| entry.same_as).or(latest.same_as);
        // Going back must never be slow, and there is nothing better to roll back to.
        if same_as.is_some_and(|earlier| may_be_stable(observed, earlier)) {
            return Self {
                same_as,
                is_promoted: true,
                ..Self::default()
            };
        }

        let has_passed_soak = stored.is_some_and(|entry| {
            matches!(entry.phase, RevisionPhase::Promoted | RevisionPhase::Stable)
        });
        let mut trust = Self {
            same_as,
            is_promoted: has_passed_soak || observed.desired.soak(&latest.pod).is_zero(),
            is_on_probation: true,
            ..Self::default()
        };
        if status.revision_statuses.is_empty() {
            trust.probation_timer = probation_timer(latest.number, observed, clock);
            trust.is_on_probation = trust.probation_timer.is_some();
        } else if let Some(entry) = stored
            && entry.phase == RevisionPhase::Stable
        {
            let left = probation_left(entry, &observed.desired.policy, clock);
            trust.is_on_probation = !left.is_zero();
            trust.probation_left = trust.is_on_probation.then_some(left);
        }
        trust
    }
}

/// How much is left of the probation of a stable revision.
pub fn probation_left(entry: &RevisionStatus, policy: &Policy, clock: Clock) -> Duration {
    let stable_for = (clock.now.wall - entry.since).abs().to_std();
    policy
        .probation
        .saturating_sub(stable_for.unwrap_or_default())
}

/// Whether `revision` has failed, or was replaced before it had passed its soak.
pub fn is_unproven(status: &Status, revision: Revision) -> bool {
    status.revision(revision).is_some_and(|entry| {
        !matches!(entry.phase, RevisionPhase::Promoted | RevisionPhase::Stable)
    })
}

/// A revision from before any phase was recorded gets the benefit of the doubt.
pub fn may_be_stable(observed: &Observed, revision: Revision) -> bool {
    let entries = observed.status.revision_statuses.iter();
    match entries.rev().find(|entry| entry.revision <= revision) {
        Some(entry) => entry.revision == revision && entry.phase == RevisionPhase::Stable,
        // An entry goes when its revision is pruned.
        None => observed.revisions.uids.contains_key(&revision),
    }
}

/// It stays at zero during the rollout. A controller that has not seen the rollout has no such timer.
fn probation_timer(latest: Revision, observed: &Observed, clock: Clock) -> Option<Deadline> {
    let timer = Timer::Probation {
        revision_uid: observed.revisions.uids.get(&latest)?.clone(),
    };
    let is_running = clock.is_running(&timer);
    let deadline = clock.deadline(timer, observed.desired.policy.probation);
    let mut currents = observed
        .status
        .node_statuses
        .iter()
        .filter_map(NodeStatus::current);
    if currents.any(|current| current < latest) {
        return Some(deadline.restarted());
    }
    (is_running && !deadline.has_passed()).then_some(deadline)
}
