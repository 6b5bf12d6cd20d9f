//! One node of a rollout, as one plan sees it.

use std::time::Duration;

use backoff_core::{Failures, Verdict};
use chrono::SubsecRound;
use installer_api::Revision;
use installer_api::event::Event;
use installer_api::names::{self, Names};
use installer_api::report::Reason;
use installer_api::status::NodeStatus;

use super::{Node, Pass, Phase, Pod};

/// Where a node stands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step<'a> {
    /// It needs nothing, or nothing can be done for it yet.
    Rest,
    /// It is unreachable, and the admin has said to go on without it.
    Skipped,
    /// It needs an installer.
    Due,
    /// Its new pod has failed, and it needs an installer that puts the last good one back.
    Undo,
    /// An installer that is no longer wanted has to end first.
    Clearing,
    /// This installer has not ended.
    Installing(&'a Pod),
    /// Its manifest is written, and its pod is not yet done.
    Starting,
    /// Its new pod has failed, and is left as it is.
    Halted,
}

pub struct Installer<'a> {
    pub revision: Revision,
    pub attempt: u32,
    pub pod: &'a Pod,
}

pub struct Member<'a> {
    pub name: &'a str,
    pub node: &'a Node,
    pub entry: NodeStatus,
    /// Its entry is not stored yet. OpenShift's resources refuse a new entry that has a target.
    pub is_new: bool,
    pub mirror: Option<&'a Pod>,
    pub monitor: Option<&'a Pod>,
    /// Oldest first.
    pub installers: Vec<Installer<'a>>,
    pub step: Step<'a>,
    /// Its pod has been Ready for the minimum time.
    pub is_steady: bool,
    /// An installer other than the present attempt's may still write.
    pub has_stray: bool,
}

pub fn installers<'a>(names: &Names, node: &str, pods: &'a [Pod]) -> Vec<Installer<'a>> {
    let parse = |pod: &'a Pod| {
        names.parse_installer(&pod.name, node).map(|(revision, attempt)| Installer { revision, attempt, pod })
    };
    let mut installers: Vec<_> = pods.iter().filter(|pod| !pod.is_mirror).filter_map(parse).collect();
    installers.sort_by_key(|installer| (installer.revision, installer.attempt));
    installers
}

impl<'a> Member<'a> {
    pub fn new(pass: &Pass<'a>, name: &'a str, node: &'a Node, entry: Option<&NodeStatus>) -> Self {
        let pods = pass.pods_on(name);
        let mirror_of = |static_pod: &str| {
            let is_named = |pod: &Pod| names::is_mirror(&pod.name, static_pod, name);
            // A rebuilt node inherits its predecessor's mirror pod until that is collected.
            pods.iter()
                .find(|pod| pod.is_mirror && is_named(pod) && pod.owner_uid.as_ref().is_none_or(|uid| *uid == node.uid))
        };
        let pod_name = &pass.observed.desired.pod_name;
        Self {
            name,
            node,
            entry: NodeStatus {
                node_name: name.into(),
                node_uid: Some(node.uid.clone()),
                next_retry_time: None,
                waiting_for: None,
                ..entry.cloned().unwrap_or_default()
            },
            is_new: entry.is_none(),
            mirror: mirror_of(pod_name),
            monitor: mirror_of(&names::monitor(pod_name)),
            installers: installers(&pass.names, name, pods),
            step: Step::Rest,
            is_steady: false,
            has_stray: false,
        }
    }

    /// Any Ready mirror pod on a reachable node serves, whoever installed it.
    pub fn is_serving(&self) -> bool {
        self.node.ready && self.mirror.is_some_and(|mirror| mirror.ready_since.is_some() && !mirror.deleting)
    }

    /// Whether the node has its turn.
    pub fn is_active(&self) -> bool {
        self.entry.target().is_some()
    }

    /// How the node last failed at `revision`, unless it has got past that.
    pub fn open_failure(&self, revision: Revision) -> Option<Reason> {
        self.entry.failure_at(revision).filter(|_| self.is_active() || self.entry.current() < Some(revision))
    }

    /// Whether its present attempt puts the last good manifest back.
    pub fn is_undoing(&self) -> bool {
        let failure = self.entry.target().and_then(|target| self.entry.failure_at(target));
        matches!(failure, Some(Reason::OperandFailed | Reason::FallbackFailed))
    }

    /// Whether an attempt was begun here that no success has followed.
    pub fn is_unsettled(&self) -> bool {
        self.entry.failed() > self.entry.current()
    }

    pub fn wait_for(&mut self, what: impl Into<String>) {
        self.entry.waiting_for = Some(what.into());
    }
}

impl<'a> Pass<'a> {
    pub(super) fn pods_on(&self, node: &str) -> &'a [Pod] {
        self.observed.pods.get(node).map_or(&[], Vec::as_slice)
    }

    /// Whether `mirror` runs `revision`, from any attempt. Only library-go's manifests go by their label.
    pub(super) fn runs(&self, mirror: &Pod, revision: Revision) -> bool {
        let is_that_revision = match &mirror.install {
            Some(install) => Some(&install.revision_uid) == self.observed.revisions.uids.get(&revision),
            None => !self.observed.desired.is_template() && mirror.revision == Some(revision),
        };
        is_that_revision && mirror.fallback.is_none() && mirror.phase != Phase::Failed
    }

    /// Records a failed attempt, which also gives the next one its number.
    pub(super) fn fail(&mut self, member: &mut Member, revision: Revision, reason: Reason, message: &str) {
        let (message, entry) = (self.quote(message), &mut member.entry);
        if entry.failed() != Some(revision) {
            (entry.last_failed_count, entry.last_fallback_count) = (None, None);
        }
        let count = if reason == Reason::OperandFailedFallback {
            &mut entry.last_fallback_count
        } else {
            &mut entry.last_failed_count
        };
        *count = Some(count.unwrap_or(0).max(0).saturating_add(1));
        entry.last_failed_revision = Some(revision);
        entry.last_failed_time = Some(self.clock.now.wall.trunc_subsecs(3));
        entry.last_failed_reason = Some(reason.to_string());
        let text = format!("revision {revision} on {}: {message}", member.name);
        let event = match reason {
            Reason::Withdrawn | Reason::ManifestExists => Event::normal(reason.to_string(), text),
            Reason::InstallerFailed => Event::warning("InstallerPodFailed", text),
            _ => Event::warning(reason.to_string(), text),
        };
        // Why the node is falling back outlives each attempt to do so.
        let cause = entry.last_failed_revision_errors.pop().filter(|_| reason == Reason::FallbackFailed);
        entry.last_failed_revision_errors = [message].into_iter().chain(cause).collect();
        self.events.push(event.on(member.name));
        self.failures.push(reason);
    }

    /// Whether the node's delay at `revision` is over. If not, its entry says until when it lasts.
    pub(super) fn is_due(&mut self, member: &mut Member, revision: Revision) -> bool {
        let entry = &member.entry;
        let (policy, count) = match entry.failure_at(revision) {
            None | Some(Reason::ManifestExists | Reason::OperandFailed) => return true,
            Some(Reason::OperandFailedFallback) => (&backoff_core::Policy::FALLBACK, entry.last_fallback_count),
            Some(_) => (&self.policy.backoff, entry.last_failed_count),
        };
        let Some(last_at) = entry.last_failed_time.filter(|_| !self.is_excused(member)) else { return true };
        let failures = Failures { revision, count: count.unwrap_or(0).max(0).unsigned_abs(), last_at };
        let Verdict::At(due) = failures.verdict(policy, revision, self.clock.now.wall) else { return true };
        self.clock.wake_in((due - self.clock.now.wall).to_std().unwrap_or(Duration::ZERO));
        member.entry.next_retry_time = Some(due.trunc_subsecs(3));
        member.wait_for("its next retry");
        false
    }

    /// Whether the admin has asked to retry since the node last failed.
    pub(super) fn is_excused(&self, member: &Member) -> bool {
        self.policy
            .retry_through
            .is_some_and(|through| member.entry.last_failed_time.is_some_and(|failed| failed <= through))
    }
}
