//! Nodes and pods, cut down to what decisions need. A heartbeat changes none of it.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;

use installer_api::order::InstallId;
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
    /// Whether its Ready condition is True.
    pub ready: bool,
    /// Whether it is cordoned.
    pub unschedulable: bool,
    /// Its first internal address.
    pub address: Option<IpAddr>,
    /// The images that it reports.
    pub images: Images,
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
        let short = image.strip_prefix("docker.io/").map(|rest| rest.strip_prefix("library/").unwrap_or(rest));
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
pub enum Phase {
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
    /// Its stamp. What library-go made has none.
    pub install: Option<InstallId>,
    /// Its `revision` label.
    pub revision: Option<Revision>,
    /// For a restored pod, the revision that failed, and how.
    pub fallback: Option<(Revision, String)>,
    /// Whether a startup monitor judges it.
    pub monitored: bool,
    /// Its phase.
    pub phase: Phase,
    /// While it is Ready: since when, by its node's clock. It is only compared with itself.
    pub ready_since: Option<Time>,
    /// Whether its init containers have all ended well.
    pub initialized: bool,
    /// Why a container cannot start: the kubelet's reason and message.
    pub stuck: Option<(String, String)>,
    /// The name and termination message of the container that ended last, or the kubelet's refusal.
    pub last_words: Option<(String, String)>,
    /// The images of its containers that are running.
    pub images: Images,
    /// Its address.
    pub address: Option<IpAddr>,
}

impl Pod {
    pub(crate) fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Succeeded | Phase::Failed)
    }

    /// What it has to say about not running.
    pub(crate) fn complaint(&self) -> Option<String> {
        let words = self.last_words.as_ref().map(|(container, words)| format!("{container}: {words}"));
        words.or_else(|| self.stuck.as_ref().map(|(reason, message)| format!("{reason}: {message}")))
    }
}
