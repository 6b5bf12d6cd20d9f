//! One node, with the pods on it that belong to this static pod.

use std::time::Duration;

use installer_api::Revision;
use installer_api::manifest::DEFAULT_GRACE_PERIOD;
use installer_api::protocol::names;

use super::context::Context;
use super::crash_loop::PodHistory;
use super::record::NodeRecord;
use super::timer::{Deadline, Timer};
use super::trust::is_unproven;
use super::{Budget, Node, Pod};

pub struct NodeView<'a> {
    pub name: &'a str,
    pub node: &'a Node,
    /// Every mirror pod and installer on the node, other static pods' included.
    pub all_pods: &'a [Pod],
    pub mirror: Option<&'a Pod>,
    /// The mirror pod of the startup monitor.
    pub monitor: Option<&'a Pod>,
    /// Oldest first.
    pub installers: Vec<InstallerPod<'a>>,
    pub uninstaller: Option<&'a Pod>,
    pub readiness: Readiness,
    pub history: PodHistory,
    /// How long until the pod counts as crash-looping, if it stays down. Zero means that it does.
    pub time_to_crash_loop: Option<Duration>,
}

#[derive(Clone, Copy)]
pub struct InstallerPod<'a> {
    pub revision: Revision,
    pub attempt: u32,
    pub pod: &'a Pod,
}

/// The state of the static pod, whoever installed it.
pub enum Readiness {
    /// The node is unreachable, or has no Ready pod.
    NotReady,
    /// The pod is Ready, and counts as available once it has been so until this deadline.
    Ready { min_ready: Option<Deadline> },
}

impl<'a> NodeView<'a> {
    pub fn new(name: &'a str, node: &'a Node, context: &Context<'a>) -> Self {
        let all_pods = pods_on(name, context);
        let mirror_of = |static_pod: &str| {
            all_pods.iter().find(|pod| {
                // A rebuilt node's old mirror pod stays until the garbage collector deletes it.
                let is_of_this_node = pod.owner_uid.as_ref().is_none_or(|uid| *uid == node.uid);
                pod.is_mirror && is_of_this_node && names::is_mirror(&pod.name, static_pod, name)
            })
        };
        let pod_name = &context.observed.desired.pod_name;
        let mirror = mirror_of(pod_name);
        let now = context.clock.now.monotonic;
        let history =
            PodHistory::update(context.clock.pod_history(name), node, mirror, all_pods, now);
        Self {
            name,
            node,
            all_pods,
            mirror,
            monitor: mirror_of(&names::monitor(pod_name)),
            installers: installers_on(name, context),
            uninstaller: uninstaller_on(name, context),
            readiness: readiness(node, mirror, context),
            time_to_crash_loop: mirror.and_then(|mirror| history.time_to_crash_loop(mirror, now)),
            history,
        }
    }

    pub fn is_reachable(&self) -> bool {
        self.node.ready
    }

    /// Whether the node is reachable and has a Ready pod.
    pub fn is_ready(&self) -> bool {
        matches!(self.readiness, Readiness::Ready { .. })
    }

    /// Whether it has been so for `minReadySeconds`.
    pub fn is_available(&self) -> bool {
        match &self.readiness {
            Readiness::NotReady => false,
            Readiness::Ready { min_ready } => min_ready.as_ref().is_none_or(Deadline::has_passed),
        }
    }

    /// How long a Ready pod has been so with no break and no exit, against `limit`.
    pub fn unbroken(&self, limit: Duration, context: &Context) -> Option<Deadline> {
        let mirror = self.mirror.filter(|_| self.is_ready())?;
        let timer = Timer::Unbroken {
            pod_uid: mirror.uid.clone(),
            ready_since: mirror.ready_since?,
            exits: mirror.exits,
        };
        Some(context.clock.deadline(timer, limit))
    }

    pub fn is_crash_looping(&self) -> bool {
        self.time_to_crash_loop == Some(Duration::ZERO)
    }

    /// Whether it has a pod that runs `revision`, Ready or not.
    pub fn runs(&self, revision: Revision, record: &NodeRecord, context: &Context) -> bool {
        self.mirror
            .is_some_and(|mirror| context.runs_revision(mirror, record, revision))
    }

    /// Whether its current revision left it a pod that had proved itself before. That pod says nothing about
    /// the revision, so it is no canary, and is not rolled back with the revision.
    pub fn has_kept_proven_pod(&self, record: &NodeRecord, context: &Context) -> bool {
        self.mirror.is_some_and(|mirror| {
            record.has_kept(mirror)
                && (!self.has_pod_of_ours(context)
                    || mirror.revision <= context.observed.status.stable())
        })
    }

    /// Whether its pod is from one of this resource's revisions.
    pub fn has_pod_of_ours(&self, context: &Context) -> bool {
        let install = self.mirror.and_then(|mirror| mirror.install.as_ref());
        install.is_some_and(|id| context.is_known_revision(id))
    }

    /// Whether the pod that it runs has failed elsewhere, or was replaced before it had passed its soak.
    pub fn has_unproven_pod(&self, record: &NodeRecord, context: &Context) -> bool {
        !self.has_kept_proven_pod(record, context)
            && record
                .current
                .is_some_and(|current| is_unproven(context.observed.status, current))
    }

    /// Whether its next installer only has to confirm that it runs an adopted pod already. That stops nothing,
    /// so all nodes do it at once. If the pod turns out to differ, the node queues like any other.
    pub fn awaits_adoption(&self, record: &NodeRecord, context: &Context) -> bool {
        context.policy.replace_only
            && context.policy.budget != Budget::Serial
            && record.current.is_none()
            && record.failed.is_none()
            && self.mirror.is_some()
    }

    /// Whether its pod was put back because `revision` failed, other than by an admin.
    pub fn has_fallen_back_from(&self, revision: Revision) -> bool {
        let fallback = self.mirror.and_then(|mirror| mirror.fallback.as_ref());
        fallback.is_some_and(|fallback| fallback.revision == revision && !fallback.is_by_hand)
    }

    /// `problem`, followed by what the pod's status says about it.
    pub fn explain(&self, problem: &str) -> String {
        match self.mirror.and_then(Pod::failure_message) {
            Some(cause) => format!("{problem}; {cause}"),
            None => problem.into(),
        }
    }

    /// How long the pod that runs now may take to stop.
    pub fn grace_period(&self) -> Duration {
        self.mirror
            .and_then(|mirror| mirror.grace_period)
            .unwrap_or(DEFAULT_GRACE_PERIOD)
    }

    /// The installer of the attempt that `record` names.
    ///
    /// A pod of the right name may have been created for an earlier node or an earlier revision that
    /// had the same name or number. That one does not count.
    pub fn current_installer(&self, record: &NodeRecord, context: &Context) -> Option<&'a Pod> {
        let target = record.target?;
        let attempt = record.attempt_at(target);
        let pod = self
            .installers
            .iter()
            .find(|installer| (installer.revision, installer.attempt) == (target, attempt))?
            .pod;
        let is_for_this_node = match &pod.node_uid {
            Some(uid) => *uid == self.node.uid,
            None => pod.created >= self.node.created,
        };
        let revision_uid = context.observed.revisions.uids.get(&target);
        let is_for_this_revision = pod
            .owner_uid
            .as_ref()
            .is_none_or(|uid| Some(uid) == revision_uid);
        (is_for_this_node && is_for_this_revision).then_some(pod)
    }
}

fn readiness(node: &Node, mirror: Option<&Pod>, context: &Context) -> Readiness {
    let Some(Pod {
        uid,
        ready_since: Some(ready_since),
        deleting: false,
        ..
    }) = mirror
    else {
        return Readiness::NotReady;
    };
    if !node.ready {
        return Readiness::NotReady;
    }
    if context.min_ready.is_zero() {
        return Readiness::Ready { min_ready: None };
    }
    let timer = Timer::MinReady {
        pod_uid: uid.clone(),
        ready_since: *ready_since,
    };
    Readiness::Ready {
        min_ready: Some(context.clock.deadline(timer, context.min_ready)),
    }
}

fn pods_on<'a>(node: &str, context: &Context<'a>) -> &'a [Pod] {
    context.observed.pods.get(node).map_or(&[], Vec::as_slice)
}

/// This static pod's installers on `node`, oldest first.
pub fn installers_on<'a>(node: &str, context: &Context<'a>) -> Vec<InstallerPod<'a>> {
    let mut installers = Vec::new();
    for pod in pods_on(node, context).iter().filter(|pod| !pod.is_mirror) {
        if let Some((revision, attempt)) = context.layout.names.parse_installer(&pod.name, node) {
            installers.push(InstallerPod {
                revision,
                attempt,
                pod,
            });
        }
    }
    installers.sort_by_key(|installer| (installer.revision, installer.attempt));
    installers
}

pub fn uninstaller_on<'a>(node: &str, context: &Context<'a>) -> Option<&'a Pod> {
    // The cheap test comes first, since this runs for every node of the cluster.
    let mut candidates = pods_on(node, context)
        .iter()
        .filter(|pod| !pod.is_mirror && pod.name.contains("uninstaller-"));
    candidates.find(|pod| pod.name == context.layout.names.uninstaller(node))
}
