//! Following one attempt, from its installer to its pod's being available.

use std::time::Duration;

use installer_api::Revision;
use installer_api::protocol::{InstallId, Report, UNMANAGED};
use installer_api::resource::{OnFailure, Reason};

use super::context::Context;
use super::node_view::NodeView;
use super::phase::{Disruption, Failure, NodePhase, StartStep};
use super::record::{NodeRecord, PodOutcome};
use super::timer::{Deadline, Timer};
use super::transition::{Observation, Transition};
use super::{Pod, PodPhase};

/// Added to the deadline when a monitor decides: time for it to start, fall back and be heard from.
const MONITOR_MARGIN: Duration = Duration::from_secs(120);

/// The kubelet reports a pod that it refuses on the old pod's mirror. That mirror may still show an earlier
/// refusal, but a pod that was admitted has replaced it by this time.
const REFUSAL_DELAY: Duration = Duration::from_secs(20);

/// The attempt that a node's record names.
pub struct Attempt<'v, 'a> {
    pub node: &'v NodeView<'a>,
    pub record: &'v NodeRecord,
    pub context: &'v Context<'v>,
    pub target: Revision,
    pub id: InstallId,
}

impl<'a> Attempt<'_, 'a> {
    pub fn observe(self) -> Observation<'a> {
        let installer = self.node.current_installer(self.record, self.context);
        let new_pod = self
            .node
            .mirror
            .filter(|mirror| self.has_installed(mirror, installer));
        if let Some(digest) = installer.and_then(Pod::kept_manifest) {
            let is_kept = |mirror: &&Pod| {
                // Only the kubelet has a digest of a manifest that no installer wrote.
                mirror.digest.as_ref() == Some(&digest)
                    || (digest == UNMANAGED && mirror.install.is_none())
            };
            let kept_pod = self.node.mirror.filter(is_kept);
            let digest = kept_pod
                .and_then(|pod| pod.digest.clone())
                .unwrap_or(digest);
            return self.starting(installer, kept_pod, Some(digest));
        }

        match installer {
            // This comes before the next arm, because the kubelet marks a deleted pod as Failed.
            Some(installer) if installer.deleting && installer.phase != PodPhase::Succeeded => {
                NodePhase::InstallerTerminating { installer }.into()
            }
            Some(installer) if installer.phase == PodPhase::Failed => {
                self.installer_failed(installer)
            }
            Some(installer) if !installer.is_finished() => self.installing(installer),
            None if new_pod.is_none() => self.not_started(),
            _ => self.starting(installer, new_pod, None),
        }
    }

    /// Whether `mirror` shows the manifest that this attempt wrote.
    fn has_installed(&self, mirror: &Pod, installer: Option<&Pod>) -> bool {
        if mirror.install.as_ref() == Some(&self.id) {
            return true;
        }
        // If the startup monitor has fallen back first, a rollback leaves its manifest as it is.
        if self.record.is_falling_back()
            && installer.is_some_and(|installer| installer.phase == PodPhase::Succeeded)
            && self.node.has_fallen_back_from(self.target)
            && mirror.install == self.id.previous()
        {
            return true;
        }
        // library-go's installer and startup monitor put no install ID on a manifest.
        let Some(installer) =
            installer.filter(|_| self.context.layout.rules.accepts_library_go_manifests)
        else {
            return false;
        };
        match &mirror.fallback {
            Some(fallback) => {
                fallback.revision == self.target && mirror.created > installer.created
            }
            None => {
                installer.install.is_none()
                    && mirror.install.is_none()
                    && mirror.revision == Some(self.target)
            }
        }
    }

    /// The attempt has no installer yet, so the node needs one, unless it has halted.
    fn not_started(&self) -> Observation<'a> {
        let disruption = match self.record.pod_failure().map(|pod| pod.outcome) {
            _ if self.record.awaits_rollback_of(self.target) => Disruption::ProbationRollback,
            Some(PodOutcome::FallingBack) => Disruption::Rollback,
            Some(PodOutcome::Halted) if self.has_recovered() || !self.may_retry_halted() => {
                return self.halted();
            }
            _ => Disruption::Install,
        };
        pending(disruption, self.target, self.record, self.context).into()
    }

    /// The kubelet never looks again at a pod that it has refused, and another attempt stops nothing.
    /// A refused pod usually has no mirror pod at all.
    fn may_retry_halted(&self) -> bool {
        let policy = self.context.policy;
        let was_refused = match self.node.mirror {
            Some(mirror) => mirror.phase == PodPhase::Failed,
            None => policy.on_failure != OnFailure::Halt,
        };
        // A retry whose installer has failed is still owed.
        let is_requested = self.record.failure_at(self.target).is_some_and(|failed| {
            self.context.is_retry_requested(failed.time) || failed.installer.is_some()
        });
        was_refused || is_requested
    }

    fn has_recovered(&self) -> bool {
        self.node.is_available()
            && self.node.runs(self.target, self.record, self.context)
            && self.recovery().is_none_or(|deadline| deadline.has_passed())
    }

    /// A pod that keeps exiting is Ready between its exits, so that alone is no recovery.
    fn recovery(&self) -> Option<Deadline> {
        self.node.mirror.filter(|mirror| mirror.exits > 0)?;
        // A first pod often exits until the pods that it needs have been installed too.
        let limit = match self.record.current {
            Some(_) => self.context.policy.deadline,
            None => self.context.soak,
        };
        self.node.unbroken(limit, self.context)
    }

    /// A halted pod can still recover, or be replaced on the node by a fallback.
    fn halted(&self) -> Observation<'a> {
        let halted = NodePhase::Halted {
            recovery: self.recovery(),
        };
        let Some(mirror) = self.node.mirror else {
            return halted.into();
        };
        if self.has_recovered() {
            let kept_manifest = mirror
                .digest
                .clone()
                .filter(|_| self.record.has_kept(mirror));
            return Transition::Succeeded {
                revision: self.target,
                kept_manifest,
            }
            .into();
        }
        // The halted pod's own attempt is one or two before this one, since a refused rollback counts too.
        let is_recent = mirror
            .install
            .as_ref()
            .is_some_and(|id| id.attempt.saturating_add(2) >= self.id.attempt);
        match &mirror.fallback {
            Some(fallback) if fallback.revision == self.target && is_recent => {
                self.failed(Reason::OperandFailedFallback, &fallback.message)
            }
            _ => halted.into(),
        }
    }

    fn installer_failed(&self, installer: &Pod) -> Observation<'a> {
        let Some(termination) = &installer.termination else {
            let message = format!(
                "the pod {} failed and left no message; see its log",
                installer.name
            );
            return self.failed(Reason::InstallerFailed, message);
        };
        let report = Report::parse(&termination.message);
        match report.reason {
            Reason::Halted => self.failed(Reason::Halted, report.message),
            reason => self.failed(
                reason,
                format!("{}: {}", termination.container, report.message),
            ),
        }
    }

    fn installing(self, installer: &'a Pod) -> Observation<'a> {
        if !self.node.is_reachable() {
            return NodePhase::Unreachable.into();
        }
        let timer = Timer::Installer {
            pod_uid: installer.uid.clone(),
        };
        let deadline = self
            .context
            .clock
            .deadline(timer, self.context.policy.deadline);
        if !deadline.has_passed() {
            return NodePhase::Installing {
                installer,
                id: self.id,
                deadline,
            }
            .into();
        }
        let state = match &installer.waiting {
            Some(waiting) => waiting.to_string(),
            None => format!("it is {:?}", installer.phase),
        };
        let message = format!(
            "the pod {} did not finish within {:?}: {state}",
            installer.name, deadline.limit
        );
        self.failed(Reason::InstallerTimedOut, message)
    }

    /// The manifest is written, or an earlier one was kept. `new_pod` is its mirror pod, once that has appeared.
    fn starting(
        self,
        installer: Option<&Pod>,
        new_pod: Option<&Pod>,
        kept_manifest: Option<String>,
    ) -> Observation<'a> {
        let is_kept = kept_manifest.is_some();
        if !is_kept && let Some(fallback) = new_pod.and_then(|pod| pod.fallback.as_ref()) {
            return self.failed(Reason::OperandFailedFallback, &fallback.message);
        }
        if !self.node.is_reachable() {
            return NodePhase::Unreachable.into();
        }
        let finished_monitor = self
            .node
            .monitor
            .filter(|monitor| monitor.install.as_ref() == Some(&self.id) && monitor.initialized);
        if let Some(termination) = finished_monitor.and_then(|monitor| monitor.termination.as_ref())
        {
            let report = Report::parse(&termination.message);
            if matches!(
                report.reason,
                Reason::Halted | Reason::OperandFailedFallback
            ) {
                return self.failed(report.reason, report.message);
            }
        }

        let is_monitored = !is_kept
            && !self.record.is_falling_back()
            && new_pod.map_or_else(|| self.context.installs_monitor(), |pod| pod.monitored);
        // Such a pod proved itself long before the set existed.
        let is_adopted = is_kept && new_pod.is_some_and(|pod| pod.install.is_none());
        // Adoption changes nothing, so it is done whatever state the pod is in.
        let is_adoption = is_kept && self.node.awaits_adoption(self.record, self.context);
        let step = match new_pod {
            None if self.node.mirror.is_some() => StartStep::OldPodToStop,
            None => StartStep::NewPodToAppear,
            Some(_) if !self.node.is_ready() && !is_adoption => StartStep::Readiness,
            Some(_) if is_monitored && finished_monitor.is_none() => StartStep::MonitorResult,
            Some(_) if !self.node.is_available() && !is_adopted && !is_adoption => {
                StartStep::MinReady
            }
            Some(_) => {
                return Transition::Succeeded {
                    revision: self.target,
                    kept_manifest,
                }
                .into();
            }
        };

        // The installer's pod remembers the old grace period after the old mirror pod has gone.
        let old_grace_period = installer
            .and_then(|pod| pod.old_grace_period)
            .unwrap_or(self.node.grace_period());
        let ships_monitor = self
            .context
            .latest
            .is_some_and(|latest| latest.ships_monitor);
        let monitor_decides = is_monitored || ships_monitor;
        // library-go's monitor takes no lock of ours, so a rollback would race with it.
        let may_fail_early = !ships_monitor && !self.record.is_falling_back();
        let refusal = [installer, self.node.mirror]
            .into_iter()
            .find_map(|pod| pod?.refusal.as_deref())
            .filter(|_| may_fail_early && new_pod.is_none());
        let mut limit = old_grace_period + self.context.policy.deadline;
        if refusal.is_some() {
            limit = REFUSAL_DELAY;
        } else if monitor_decides {
            limit += MONITOR_MARGIN;
        }
        let timer = Timer::PodStart {
            node: self.node.name.into(),
            install: self.id.clone(),
            old_grace_period,
        };
        let deadline = self.context.clock.deadline(timer, limit);

        if may_fail_early && new_pod.is_some() && self.node.is_crash_looping() {
            // Even a node that is to halt gets a rollback's installer, which alone can read the pod's output.
            return self.failed(
                Reason::OperandFailed,
                self.node.explain("the pod keeps exiting"),
            );
        }
        if may_fail_early && new_pod.is_some_and(|pod| pod.phase == PodPhase::Failed) {
            return self.pod_failed("the kubelet refused the pod".into(), new_pod, false);
        }
        if let Some(refusal) = refusal
            && deadline.has_passed()
        {
            return self.pod_failed(
                format!("the kubelet refused the pod: {refusal}"),
                None,
                false,
            );
        }
        if deadline.has_passed()
            && step == StartStep::OldPodToStop
            && self.was_overwritten(installer)
        {
            return self.failed(
                Reason::OperandMissing,
                "its pod is from a revision that no longer exists",
            );
        }
        if deadline.has_passed() && step != StartStep::MinReady {
            return self.pod_failed(
                format!("waited {limit:?} for {step}"),
                new_pod,
                monitor_decides,
            );
        }
        NodePhase::Starting {
            id: self.id,
            step,
            deadline,
            old_grace_period,
        }
        .into()
    }

    /// After an etcd restore, the status can wait for an install that a later one has since replaced. The
    /// node's pod is then newer than that installer, and from a revision that the restore has erased.
    fn was_overwritten(&self, installer: Option<&Pod>) -> bool {
        let (
            Some(installer),
            Some(Pod {
                install: Some(install),
                created,
                ..
            }),
        ) = (installer, self.node.mirror)
        else {
            return false;
        };
        *created > installer.created && !self.context.is_known_revision(install)
    }

    /// A monitor that decides has had the whole deadline to fall back, so the controller does not.
    fn pod_failed(
        &self,
        mut message: String,
        new_pod: Option<&Pod>,
        monitor_decides: bool,
    ) -> Observation<'a> {
        if let Some(cause) = new_pod.and_then(Pod::failure_message) {
            message = format!("{message}; {cause}");
        }
        let halts = monitor_decides || self.context.policy.on_failure == OnFailure::Halt;
        if halts && !self.record.is_falling_back() {
            return self.failed(Reason::Halted, message);
        }
        self.failed(Reason::OperandFailed, message)
    }

    fn failed(&self, mut reason: Reason, message: impl Into<String>) -> Observation<'a> {
        if self.record.is_falling_back()
            && !matches!(reason, Reason::Halted | Reason::OperandFailedFallback)
        {
            reason = Reason::FallbackFailed;
        }
        Transition::Failed(self.target, Failure::new(reason, message)).into()
    }
}

/// The phase of a node that needs an attempt at `revision`, with any backoff that it is in.
pub fn pending<'a>(
    disruption: Disruption,
    revision: Revision,
    record: &NodeRecord,
    context: &Context,
) -> NodePhase<'a> {
    let failed = record.failure_at(revision);
    let retry_time =
        failed.and_then(|failed| failed.retry_time(context.policy, context.clock.now.wall));
    NodePhase::Pending {
        disruption,
        retry_time,
    }
}
