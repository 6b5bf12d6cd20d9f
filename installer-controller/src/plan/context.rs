//! What every step of a plan reads.

use std::time::Duration;

use installer_api::protocol::{InstallId, Layout, UninstallMode};
use installer_api::{Revision, Time};

use super::record::NodeRecord;
use super::timer::Clock;
use super::trust::Trust;
use super::{Latest, Next, Now, Observed, Pod, PodPhase, Policy, Timers};

pub struct Context<'a> {
    pub observed: Observed<'a>,
    pub policy: &'a Policy,
    pub layout: Layout,
    pub latest: Option<&'a Latest>,
    /// How long a pod must be Ready before it counts as available.
    pub min_ready: Duration,
    /// How long the canary's pod must stay Ready with no restart.
    pub soak: Duration,
    pub trust: Trust,
    pub clock: Clock<'a>,
}

impl<'a> Context<'a> {
    pub fn new(mut observed: Observed<'a>, timers: &'a Timers, now: Now) -> Self {
        // Every node leaves a resource that is released, just as one that is deleted.
        observed.deleting |= observed.desired.policy.release.is_some();
        let latest = observed.revisions.latest.as_ref();
        let clock = Clock { now, timers };
        Self {
            observed,
            policy: &observed.desired.policy,
            layout: observed.desired.layout(),
            latest,
            min_ready: latest.map_or(Duration::ZERO, |latest| {
                observed.desired.min_ready(&latest.pod)
            }),
            soak: latest.map_or(Duration::ZERO, |latest| observed.desired.soak(&latest.pod)),
            trust: latest
                .map(|latest| Trust::of(latest, &observed, clock))
                .unwrap_or_default(),
            clock,
        }
    }

    pub fn latest_number(&self) -> Option<Revision> {
        self.latest.map(|latest| latest.number)
    }

    /// Whether the latest revision is about to be replaced, or the spec that would replace it is invalid.
    pub fn is_latest_outdated(&self) -> bool {
        matches!(
            self.observed.revisions.next,
            Next::Create(_) | Next::Debouncing | Next::Refused(_)
        )
    }

    /// Whether the admin has asked for a retry since a failure at `failed_at`.
    pub fn is_retry_requested(&self, failed_at: Option<Time>) -> bool {
        self.policy
            .is_retry_requested(failed_at, self.clock.now.wall)
    }

    /// Whether a node that leaves gets an uninstaller.
    pub fn uninstalls(&self) -> bool {
        (self.policy.uninstall || self.policy.release.is_some())
            && self.layout.rules.is_owned_by_resource
    }

    /// Whether a node that leaves gets its original pod back, which is a restart like any other.
    pub fn restores_originals(&self) -> bool {
        self.policy.release == Some(UninstallMode::Restore)
    }

    /// The ID of an attempt, unless its revision has been deleted.
    pub fn install_id(&self, revision: Revision, attempt: u32) -> Option<InstallId> {
        let revision_uid = self.observed.revisions.uids.get(&revision)?.clone();
        Some(InstallId {
            revision_uid,
            attempt,
        })
    }

    /// Whether `install` was of a revision that still exists.
    pub fn is_known_revision(&self, install: &InstallId) -> bool {
        self.observed
            .revisions
            .uids
            .values()
            .any(|uid| *uid == install.revision_uid)
    }

    /// Whether `mirror` runs `revision`, from any attempt, or from an earlier install that the node kept for it.
    pub fn runs_revision(&self, mirror: &Pod, record: &NodeRecord, revision: Revision) -> bool {
        if mirror.phase == PodPhase::Failed {
            return false;
        }
        if record.current == Some(revision) && record.has_kept(mirror) {
            return true;
        }
        if mirror.fallback.is_some() {
            return false;
        }
        match &mirror.install {
            Some(install) => {
                Some(&install.revision_uid) == self.observed.revisions.uids.get(&revision)
            }
            None => {
                self.layout.rules.accepts_library_go_manifests && mirror.revision == Some(revision)
            }
        }
    }

    /// Whether an install of the latest revision also starts our startup monitor.
    pub fn installs_monitor(&self) -> bool {
        self.latest.is_some_and(|latest| {
            !latest.ships_monitor && self.observed.desired.wants_monitor(&latest.pod)
        })
    }
}
