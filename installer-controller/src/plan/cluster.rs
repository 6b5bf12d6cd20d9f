//! Nodes and pods, reduced to what decisions need. A heartbeat changes none of it.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;
use std::time::Duration;

use installer_api::protocol::{InstallId, NodeMetadata, Report, names};
use installer_api::resource::{NodeField, Reason};
use installer_api::{Revision, Time};

/// Nodes by name.
pub type Nodes = BTreeMap<String, Node>;

/// One namespace's mirror pods and installer pods, by the name of their node.
pub type Pods = BTreeMap<String, Vec<Pod>>;

/// A node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    /// Its UID.
    pub uid: String,
    /// When it was created.
    pub created: Option<Time>,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// Its annotations.
    pub annotations: BTreeMap<String, String>,
    /// Its first address of each type.
    pub addresses: BTreeMap<NodeField, String>,
    /// Whether its Ready condition is True.
    pub ready: bool,
    /// The ID of its current boot.
    pub boot_id: String,
    /// Whether it is cordoned.
    pub unschedulable: bool,
    /// Its first internal address.
    pub address: Option<IpAddr>,
    /// The images that it reports.
    pub images: Images,
}

impl Node {
    pub(crate) fn metadata(&self) -> NodeMetadata<'_> {
        NodeMetadata {
            labels: &self.labels,
            annotations: &self.annotations,
            addresses: &self.addresses,
        }
    }
}

/// A set of images. It holds hashes, since a thousand nodes report fifty long names each.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Images(Vec<u64>);

impl Images {
    /// Whether `image` is among them, however its registry is abbreviated.
    pub fn contains(&self, image: &str) -> bool {
        self.0.binary_search(&Self::hash(image)).is_ok()
    }

    fn hash(image: &str) -> u64 {
        let short = image
            .strip_prefix("docker.io/")
            .map(|rest| rest.strip_prefix("library/").unwrap_or(rest));
        let mut hasher = DefaultHasher::new();
        short.unwrap_or(image).hash(&mut hasher);
        hasher.finish()
    }
}

impl<'a> FromIterator<&'a str> for Images {
    fn from_iter<Names: IntoIterator<Item = &'a str>>(names: Names) -> Self {
        let mut hashes: Vec<u64> = names.into_iter().map(Self::hash).collect();
        hashes.sort_unstable();
        Self(hashes)
    }
}

/// A pod's phase.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Deserialize)]
pub enum PodPhase {
    /// A container is running, or will be restarted.
    Running,
    /// Every container has ended well.
    Succeeded,
    /// It has ended badly, or the kubelet refused it.
    Failed,
    /// It has not started, or nothing is known.
    #[default]
    #[serde(other)]
    Pending,
}

/// A mirror pod, or a pod that the controller runs on a node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    /// Its name.
    pub name: String,
    /// Its UID.
    pub uid: String,
    /// When it was created.
    pub created: Option<Time>,
    /// Whether it is the mirror of a static pod.
    pub is_mirror: bool,
    /// Whether it is being deleted.
    pub deleting: bool,
    /// Its owner's UID: a mirror pod's node, or an installer's revision.
    pub owner_uid: Option<String>,
    /// For an installer, the UID of the node that it was made for.
    pub node_uid: Option<String>,
    /// Its install ID. A pod that library-go created has none.
    pub install: Option<InstallId>,
    /// The digest of a mirror pod's manifest: our installer's, or else the kubelet's own.
    pub digest: Option<String>,
    /// For an installer, the image that the controller was told to use when it created the pod.
    pub installer_image: Option<String>,
    /// Its `revision` label.
    pub revision: Option<Revision>,
    /// Set on a pod that was restored because another revision failed.
    pub fallback: Option<Fallback>,
    /// Whether a startup monitor watches it.
    pub monitored: bool,
    /// Whether its priority class is one of Kubernetes' two critical ones.
    pub is_critical: bool,
    /// Its phase.
    pub phase: PodPhase,
    /// Why the kubelet has refused to run it, or the static pod that it installed or that was to replace it.
    pub refusal: Option<String>,
    /// The most times that any one of its containers has exited.
    pub exits: u32,
    /// Whether a container has exited, and has not been started again.
    pub is_crashed: bool,
    /// While it is Ready: since when. This is by its node's clock, so only a change of it means anything.
    pub ready_since: Option<Time>,
    /// Whether its init containers have all ended well.
    pub initialized: bool,
    /// Why a container cannot start.
    pub waiting: Option<Waiting>,
    /// How a container last ended, or why the kubelet refused the pod.
    pub termination: Option<Termination>,
    /// How long it may take to stop.
    pub grace_period: Option<Duration>,
    /// For an installer, the grace period of the static pod that it replaces.
    pub old_grace_period: Option<Duration>,
    /// The images of its containers that are running.
    pub images: Images,
    /// Its address.
    pub address: Option<IpAddr>,
}

impl Pod {
    pub(crate) fn is_finished(&self) -> bool {
        matches!(self.phase, PodPhase::Succeeded | PodPhase::Failed)
    }

    /// For an installer or an uninstaller that found nothing to change: the digest of the manifest that it left.
    pub(crate) fn kept_manifest(&self) -> Option<String> {
        let report = Report::parse(&self.termination.as_ref()?.message);
        (self.phase == PodPhase::Succeeded && report.reason == Reason::Unchanged)
            .then_some(report.message)
    }

    /// Why it is not running, if it says.
    pub(crate) fn failure_message(&self) -> Option<String> {
        match &self.termination {
            Some(Termination { container, message }) => Some(format!("{container}: {message}")),
            None => self.waiting.as_ref().map(Waiting::to_string),
        }
    }
}

/// Why a node put an earlier manifest back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fallback {
    /// The revision that failed.
    pub revision: Revision,
    /// How it failed.
    pub message: String,
    /// Whether an admin did it, with `installer-cli restore`.
    pub is_by_hand: bool,
}

/// How a container ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Termination {
    /// The container's name, or `kubelet` for a pod that was refused.
    pub container: String,
    /// Its termination message if it is one of our containers, and otherwise its exit code.
    pub message: String,
}

/// Why a container cannot start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Waiting {
    /// The kubelet's reason, such as `ImagePullBackOff`.
    pub reason: String,
    /// The kubelet's message.
    pub message: String,
}

impl Waiting {
    pub(crate) fn is_image_error(&self) -> bool {
        names::is_image_error(&self.reason)
    }
}

impl fmt::Display for Waiting {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}", self.reason, self.message)
    }
}
