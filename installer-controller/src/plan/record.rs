//! What the status remembers about one node.

use backoff_core::{Failures, Verdict};
use installer_api::resource::{NodeStatus, Reason};
use installer_api::{Revision, Time};

use super::{Pod, Policy};

/// The part of a node's [`NodeStatus`] that decisions depend on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeRecord {
    /// The last revision that became available on the node.
    pub current: Option<Revision>,
    /// If that needed no restart, the digest of the earlier manifest that the node still runs.
    pub kept_manifest: Option<String>,
    /// The revision that the node is moving to. A node with a target holds a slot of the budget.
    pub target: Option<Revision>,
    /// Whether the node holds a slot for the removal of its pod.
    pub is_removing: bool,
    /// What went wrong with the last revision that failed here. It stays after a later success.
    pub failed: Option<FailedRevision>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct FailedRevision {
    pub revision: Revision,
    /// When the last attempt failed.
    pub time: Option<Time>,
    /// How many attempts failed without a fallback.
    failures: u32,
    fallbacks: u32,
    /// How the revision's own pod failed. A later installer failure does not erase this.
    pub pod: Option<PodFailure>,
    /// How the last attempt failed, if it was not by the pod's fault.
    pub installer: Option<InstallerFailure>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PodFailure {
    pub outcome: PodOutcome,
    pub message: Option<String>,
}

/// What a node did about a pod that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodOutcome {
    /// It has yet to put its last good manifest back.
    FallingBack,
    /// The same for a node that had finished with the revision. Its pod may be healthy, so it needs a slot first.
    RollbackPending,
    FellBack,
    /// It left the failed pod in place.
    Halted,
}

#[derive(Clone, Debug, PartialEq)]
pub struct InstallerFailure {
    pub reason: Reason,
    pub messages: Vec<String>,
}

impl NodeRecord {
    /// What went wrong with `revision` here, if it is the last revision that failed.
    pub fn failure_at(&self, revision: Revision) -> Option<&FailedRevision> {
        self.failed
            .as_ref()
            .filter(|failed| failed.revision == revision)
    }

    /// The same, unless the node has since succeeded at `revision`.
    pub fn unresolved_failure(&self, revision: Revision) -> Option<&FailedRevision> {
        let failed = self.failure_at(revision)?;
        let has_succeeded = self.target.is_none() && self.current >= Some(revision);
        (failed.reason().awaits_rollback() || !has_succeeded).then_some(failed)
    }

    /// Whether the node has been told to fall back from `revision` although its pod may be healthy.
    pub fn awaits_rollback_of(&self, revision: Revision) -> bool {
        match self.failure_at(revision).map(FailedRevision::reason) {
            Some(Reason::RollbackPending) => true,
            Some(Reason::FallbackFailed) => self.current >= Some(revision),
            _ => false,
        }
    }

    /// How the pod of `revision` last failed here, whether or not it has succeeded since.
    pub fn pod_outcome(&self, revision: Revision) -> Option<PodOutcome> {
        Some(self.failure_at(revision)?.pod.as_ref()?.outcome)
    }

    /// Whether `mirror` is the earlier pod that the node kept for its current revision.
    pub fn has_kept(&self, mirror: &Pod) -> bool {
        self.kept_manifest.is_some() && self.kept_manifest == mirror.digest
    }

    /// The number of the node's current attempt at `revision`. The first is 0.
    pub fn attempt_at(&self, revision: Revision) -> u32 {
        self.failure_at(revision)
            .map_or(0, |failed| failed.failures.wrapping_add(failed.fallbacks))
    }

    /// How the target revision's pod has failed here.
    pub fn pod_failure(&self) -> Option<&PodFailure> {
        self.failure_at(self.target?)?.pod.as_ref()
    }

    /// Whether the current attempt is to put the last good manifest back.
    pub fn is_falling_back(&self) -> bool {
        self.pod_failure().is_some_and(|pod| {
            matches!(
                pod.outcome,
                PodOutcome::FallingBack | PodOutcome::RollbackPending
            )
        })
    }

    /// Whether an attempt failed here, and no success has followed it.
    pub fn has_unfinished_attempt(&self) -> bool {
        let failed = self
            .failed
            .as_ref()
            .filter(|failed| !failed.has_only_found_a_manifest());
        failed.map(|failed| failed.revision) > self.current
    }

    /// Records a failed attempt, which also gives the next attempt its number.
    pub fn add_failure(&mut self, revision: Revision, reason: Reason, message: String, time: Time) {
        let earlier = self
            .failed
            .take()
            .filter(|failed| failed.revision == revision);
        let mut failed = earlier.unwrap_or(FailedRevision {
            revision,
            time: None,
            failures: 0,
            fallbacks: 0,
            pod: None,
            installer: None,
        });
        failed.time = Some(time);
        if reason == Reason::OperandFailedFallback {
            failed.fallbacks = failed.fallbacks.wrapping_add(1);
        } else {
            failed.failures = failed.failures.wrapping_add(1);
        }
        match PodOutcome::of(reason) {
            Some(outcome) => {
                failed.pod = Some(PodFailure {
                    outcome,
                    message: Some(message),
                });
                failed.installer = None;
            }
            None => {
                failed.installer = Some(InstallerFailure {
                    reason,
                    messages: vec![message],
                })
            }
        }
        // Only a node that has succeeded at a revision can lose its pod, so earlier failures are over.
        if reason == Reason::OperandMissing {
            failed.pod = None;
        }
        self.failed = Some(failed);
    }

    /// Stores the record. Fields that have not changed keep their exact form, because OpenShift's CRDs
    /// refuse a status that drops an explicit 0.
    pub fn write_to(&self, entry: &mut NodeStatus) {
        let stored = Self::from(&*entry);
        if self.current != stored.current {
            entry.current_revision = self.current;
        }
        if self.target != stored.target {
            entry.target_revision = self.target;
        }
        entry.removing = self.is_removing;
        entry.kept_manifest.clone_from(&self.kept_manifest);
        if let Some(failed) = &self.failed
            && self.failed != stored.failed
        {
            let count = |count: u32| (count > 0).then(|| i32::try_from(count).unwrap_or(i32::MAX));
            entry.last_failed_revision = Some(failed.revision);
            entry.last_failed_time = failed.time;
            entry.last_failed_reason = Some(failed.reason().to_string());
            entry.last_failed_count = count(failed.failures);
            entry.last_fallback_count = count(failed.fallbacks);
            entry.last_failed_revision_errors = failed.messages();
        }
    }
}

impl PodOutcome {
    fn of(reason: Reason) -> Option<Self> {
        match reason {
            Reason::OperandFailed => Some(Self::FallingBack),
            Reason::RollbackPending => Some(Self::RollbackPending),
            Reason::OperandFailedFallback => Some(Self::FellBack),
            Reason::Halted => Some(Self::Halted),
            _ => None,
        }
    }
}

impl FailedRevision {
    /// The one reason that the status has room for. A pod failure can always be read back: from this
    /// or, after a fallback, from the count of fallbacks.
    pub fn reason(&self) -> Reason {
        let outcome = self.pod.as_ref().map(|pod| pod.outcome);
        match (outcome, &self.installer) {
            (Some(PodOutcome::Halted), _) => Reason::Halted,
            (Some(PodOutcome::FallingBack), None) => Reason::OperandFailed,
            (Some(PodOutcome::RollbackPending), None) => Reason::RollbackPending,
            (Some(PodOutcome::FallingBack | PodOutcome::RollbackPending), Some(_)) => {
                Reason::FallbackFailed
            }
            (Some(PodOutcome::FellBack), None) => Reason::OperandFailedFallback,
            (Some(PodOutcome::FellBack) | None, Some(installer)) => installer.reason,
            (None, None) => Reason::InstallerFailed,
        }
    }

    /// Whether the only attempt so far was a first install that found a manifest, and so wrote nothing.
    pub fn has_only_found_a_manifest(&self) -> bool {
        self.reason() == Reason::ManifestExists && self.failures == 1
    }

    /// The messages that belong to [`Self::reason`]: the installer's first, and the pod's last.
    pub fn messages(&self) -> Vec<String> {
        let mut messages = self
            .installer
            .as_ref()
            .map(|installer| installer.messages.clone())
            .unwrap_or_default();
        if let Some(pod) = &self.pod
            && self.reason().is_pod_failure()
        {
            messages.extend(pod.message.clone());
        }
        messages
    }

    /// When the next attempt may start. `None` is now.
    pub fn retry_time(&self, policy: &Policy, now: Time) -> Option<Time> {
        let (backoff, count) = match self.reason() {
            // The next attempt is a different one: a fallback, or an install that holds a slot.
            Reason::OperandFailed | Reason::RollbackPending | Reason::ManifestExists => {
                return None;
            }
            Reason::OperandFailedFallback => (&backoff_core::Policy::FALLBACK, self.fallbacks),
            _ => (&policy.backoff, self.failures),
        };
        if policy.is_retry_requested(self.time, now) {
            return None;
        }
        let failures = Failures {
            revision: self.revision,
            count,
            last_at: self.time?,
        };
        match failures.verdict(backoff, self.revision, now) {
            Verdict::Now => None,
            Verdict::At(time) => Some(time),
        }
    }

    fn read(entry: &NodeStatus) -> Option<Self> {
        let revision = entry.failed()?;
        let reason = entry.failure_at(revision)?;
        let count = |count: Option<i32>| count.unwrap_or(0).max(0).unsigned_abs();
        let fallbacks = count(entry.last_fallback_count);
        let mut messages = entry.last_failed_revision_errors.clone();

        let mut pod = None;
        if reason.is_pod_failure() {
            let outcome = PodOutcome::of(reason).unwrap_or(PodOutcome::FallingBack);
            pod = Some(PodFailure {
                outcome,
                message: messages.pop(),
            });
        } else if fallbacks > 0 && entry.current() < Some(revision) {
            pod = Some(PodFailure {
                outcome: PodOutcome::FellBack,
                message: None,
            });
        }
        let has_installer_failed = match reason {
            Reason::OperandFailed | Reason::RollbackPending | Reason::OperandFailedFallback => {
                false
            }
            Reason::Halted => !messages.is_empty(),
            _ => true,
        };
        Some(Self {
            revision,
            time: entry.last_failed_time,
            failures: count(entry.last_failed_count),
            fallbacks,
            pod,
            installer: has_installer_failed.then_some(InstallerFailure { reason, messages }),
        })
    }
}

impl From<&NodeStatus> for NodeRecord {
    fn from(entry: &NodeStatus) -> Self {
        Self {
            current: entry.current(),
            kept_manifest: entry.kept_manifest.clone(),
            target: entry.target(),
            is_removing: entry.removing,
            failed: FailedRevision::read(entry),
        }
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    const REASONS: [Reason; 7] = [
        Reason::InstallerFailed,
        Reason::Withdrawn,
        Reason::ManifestChanged,
        Reason::OperandFailed,
        Reason::FallbackFailed,
        Reason::OperandFailedFallback,
        Reason::Halted,
    ];

    #[test]
    fn a_pod_failure_survives_any_later_failure_and_being_stored() {
        for first in [
            Reason::OperandFailed,
            Reason::RollbackPending,
            Reason::OperandFailedFallback,
            Reason::Halted,
        ] {
            for second in REASONS {
                let mut entry = NodeStatus {
                    current_revision: Some(1),
                    target_revision: Some(2),
                    ..NodeStatus::default()
                };
                for reason in [first, second] {
                    let mut record = NodeRecord::from(&entry);
                    record.add_failure(2, reason, reason.to_string(), Time::UNIX_EPOCH);
                    record.write_to(&mut entry);
                }
                let record = NodeRecord::from(&entry);
                assert!(
                    record.pod_failure().is_some() && record.attempt_at(2) == 2,
                    "{first} and then {second}: {entry:?}"
                );
                assert_eq!(entry.last_failed_revision_errors[0], second.to_string());
            }
        }
    }

    #[test]
    fn an_entry_that_has_not_changed_keeps_its_exact_form() {
        let stored = NodeStatus {
            current_revision: Some(0),
            target_revision: Some(0),
            last_failed_revision: Some(3),
            last_failed_reason: Some("SomethingNew".into()),
            last_failed_revision_errors: vec!["one".into(), "two".into(), "three".into()],
            ..NodeStatus::default()
        };
        let mut entry = stored.clone();
        NodeRecord::from(&stored).write_to(&mut entry);
        assert_eq!(entry, stored);
    }
}
