//! What an operator's resource asks for, in terms that every kind of resource shares.

use std::time::Duration;

use installer_api::manifest::{Input, Manifest, Probe, items};
use installer_api::protocol::{Layout, UninstallMode};
use installer_api::resource::{OnFailure, Variable};
use installer_api::{Revision, Time};
use kube::core::{Selector, SelectorExt};
use serde_json::{Map, Value};

use super::Node;

/// One static pod, where it runs, and how it rolls out.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Desired {
    /// The namespace of the pod and its inputs.
    pub namespace: String,
    /// The static pod's name, without its node's.
    pub pod_name: String,
    /// Where the pod comes from.
    pub source: Source,
    /// Values that differ from node to node. Only for a [`Source::Template`].
    pub variables: Vec<Variable>,
    /// The template's `configMap` volumes in whose files they are replaced too.
    pub rendered_volumes: Vec<String>,
    /// A node runs the pod if any of these matches it.
    pub selectors: Vec<Selector>,
    /// Inputs that belong to no revision.
    pub certs: Option<Certs>,
    /// A change of this creates a revision.
    pub redeploy_reason: String,
    /// Copied to `status.version` once every node runs the latest inputs.
    pub version: Option<String>,
    /// How the rollout behaves.
    pub policy: Policy,
    /// What is wrong with the spec. While this is set, no revision is created and no node is started.
    pub invalid: Option<String>,
}

/// Where a pod comes from.
#[derive(Clone, Debug)]
pub enum Source {
    /// A pod template, as in a StaticPodSet. Its `configMap` and `secret` volumes are the inputs,
    /// and objects are named behind the pod's name.
    Template {
        /// `metadata` and `spec`.
        template: Map<String, Value>,
        /// The file in the manifest directory, if not `<pod name>-pod.yaml`.
        manifest_name: Option<String>,
    },
    /// The key `pod.yaml` of a ConfigMap, with library-go's names, placeholders and layout.
    ConfigMap {
        /// That ConfigMap.
        name: String,
        /// The other ConfigMaps and Secrets that are copied with each revision.
        inputs: Vec<Input>,
    },
}

/// Inputs that each install writes in place, and whose change creates no revision.
#[derive(Clone, Debug)]
pub struct Certs {
    /// Their directory on the node. A relative one is below the resource directory.
    pub dir: String,
    /// The objects.
    pub inputs: Vec<Input>,
}

/// How many nodes may be unavailable at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Budget {
    /// This many.
    Nodes(usize),
    /// This share of them, rounded down to no less than one.
    Percent(usize),
    /// One, and not even first installs overlap. OpenShift's resources allow one target at a time.
    Serial,
}

/// How many revisions to keep. `None` is no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct History {
    /// Up to the latest, and up to each node's current one.
    pub succeeded: Option<i32>,
    /// Up to each node's failed one.
    pub failed: Option<i32>,
}

/// How a rollout behaves. The defaults are a StaticPodSet's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Policy {
    /// How many nodes may be unavailable at once.
    pub budget: Budget,
    /// How long the pod and its inputs must stay unchanged before a revision is created. 0 also turns
    /// off the rate limit for a busy input.
    pub debounce: Duration,
    /// How long the first node's pod must stay Ready with no restart before the others get a revision.
    /// `None` is 30 s, or as long as a liveness probe needs to stop the pod. 0 turns the canary off.
    pub soak: Option<Duration>,
    /// How long after its rollout a revision that starts to fail is still rolled back on every node.
    pub probation: Duration,
    /// Unbroken readiness before a node counts. `None` is 0, or 10 s if a container has no readiness probe.
    pub min_ready: Option<Duration>,
    /// For the installer, and for the new pod after the old one's grace period.
    pub deadline: Duration,
    /// What a node does when its new pod misses that.
    pub on_failure: OnFailure,
    /// Whether a startup monitor on the node watches a new pod. `None` is on for critical pods.
    pub startup_monitor: Option<bool>,
    /// The port at which an installer tries the other nodes' pods.
    pub peer_port: Option<u16>,
    /// Nodes to go on without while they are unreachable.
    pub skip_unreachable: Vec<String>,
    /// The delay after a failed installer.
    pub backoff: backoff_core::Policy,
    /// Start no further node.
    pub paused: bool,
    /// When false, no revision is created, installed or rolled back. Nodes are still tracked and revisions pruned.
    pub managed: bool,
    /// Run this revision's content instead of the source's.
    pub pinned: Option<Revision>,
    /// How many revisions to keep.
    pub history: History,
    /// Remove the pod from nodes that leave. Only for a [`Source::Template`].
    pub uninstall: bool,
    /// Failures recorded up to this time are retried at once.
    pub retry_through: Option<Time>,
    /// This revision may replace manifests that were changed on their nodes.
    pub overwrite: Option<Revision>,
    /// Digests of changed manifests that any revision may replace.
    pub adopted: Vec<String>,
    /// When the pod was adopted. From then on, a manifest that nobody has adopted is replaced only on a
    /// node that joined later, and only if it has the same images.
    pub adopted_at: Option<Time>,
    /// Never put the pod on a node that has no manifest for it.
    pub replace_only: bool,
    /// Hand the pod back on every node, in this way. Only for a [`Source::Template`].
    pub release: Option<UninstallMode>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            budget: Budget::Nodes(1),
            debounce: Duration::from_secs(1),
            soak: None,
            probation: Duration::from_secs(600),
            min_ready: None,
            deadline: Duration::from_secs(300),
            on_failure: OnFailure::Auto,
            startup_monitor: None,
            peer_port: None,
            skip_unreachable: Vec::new(),
            backoff: backoff_core::Policy::INSTALLER,
            paused: false,
            managed: true,
            pinned: None,
            history: History {
                succeeded: Some(5),
                failed: Some(1),
            },
            uninstall: false,
            retry_through: None,
            overwrite: None,
            adopted: Vec::new(),
            adopted_at: None,
            replace_only: false,
            release: None,
        }
    }
}

impl Policy {
    /// Whether the admin has asked for a retry since a failure at `failed_at`.
    pub(crate) fn is_retry_requested(&self, failed_at: Option<Time>, now: Time) -> bool {
        match (failed_at, self.retry_through) {
            // After the clock has been set back, new failures would all seem to come before the request.
            (Some(failed_at), Some(through)) if failed_at <= now && now < through => false,
            (Some(failed_at), Some(through)) => failed_at <= through,
            _ => false,
        }
    }
}

impl Desired {
    /// A pod on the nodes that `selector` matches, under the default policy.
    pub fn new(
        namespace: impl Into<String>,
        pod_name: impl Into<String>,
        source: Source,
        selector: Selector,
    ) -> Self {
        Self {
            namespace: namespace.into(),
            pod_name: pod_name.into(),
            source,
            variables: Vec::new(),
            rendered_volumes: Vec::new(),
            selectors: vec![selector],
            certs: None,
            redeploy_reason: String::new(),
            version: None,
            policy: Policy::default(),
            invalid: None,
        }
    }

    /// How this pod's revisions are stored.
    pub fn layout(&self) -> Layout {
        match &self.source {
            Source::Template { manifest_name, .. } => Layout::set(&self.namespace, &self.pod_name)
                .with_manifest_name(manifest_name.as_deref()),
            Source::ConfigMap { name, inputs } => Layout::library_go(name, inputs.clone()),
        }
    }

    pub(crate) fn selects(&self, node: &Node) -> bool {
        self.selectors
            .iter()
            .any(|selector| selector.matches(&node.labels))
    }

    pub(crate) fn min_ready(&self, pod: &Manifest) -> Duration {
        let containers = items(&pod.spec()["containers"]);
        // With no probe, a container that is about to crash counts as Ready.
        let is_unprobed = containers
            .iter()
            .any(|container| container["readinessProbe"].is_null());
        self.policy
            .min_ready
            .unwrap_or(Duration::from_secs(if is_unprobed { 10 } else { 0 }))
    }

    pub(crate) fn soak(&self, pod: &Manifest) -> Duration {
        const DEFAULT: Duration = Duration::from_secs(30);
        /// For the kubelet to report a container that it has stopped.
        const MARGIN: Duration = Duration::from_secs(5);
        let liveness = pod.time_to_fail_liveness().unwrap_or_default() + MARGIN;
        self.policy.soak.unwrap_or(DEFAULT.max(liveness))
    }

    pub(crate) fn wants_monitor(&self, pod: &Manifest) -> bool {
        // The monitor sees the containers of a sandboxed runtime only through a probe.
        let can_be_watched =
            pod.spec()["runtimeClassName"].is_null() || !Probe::all_of(pod).is_empty();
        self.policy.startup_monitor.unwrap_or(pod.is_critical()) && can_be_watched
    }
}

impl Budget {
    pub(crate) fn of(self, nodes: usize) -> usize {
        match self {
            Self::Nodes(count) => count,
            Self::Percent(percent) => nodes * percent / 100,
            Self::Serial => 1,
        }
        .max(1)
    }
}
