//! What this controller tells an installer beyond library-go's flags.
//!
//! It travels as JSON in one environment variable, which library-go's installer ignores.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::Revision;
use crate::set::OnFailure;

/// The environment variable that holds an [`Order`].
pub const ORDER_VARIABLE: &str = "INSTALL_ORDER";

/// Names one attempt at one revision. Its manifest, and so its mirror pod, is stamped with it.
///
/// The number alone is no proof: an etcd restore reuses numbers, and a retry repeats one. Unlike
/// the installer pod's UID, it outlives that pod, so making the pod again restarts nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InstallId {
    /// The UID of the revision's status ConfigMap.
    pub revision_uid: String,
    /// How many attempts at that revision came before on this node.
    pub attempt: u32,
}

impl InstallId {
    /// Reads a stamp. One made without this controller has another form, and gives `None`.
    pub fn parse(stamp: &str) -> Option<Self> {
        let (uid, attempt) = stamp.rsplit_once('.')?;
        Some(Self { revision_uid: uid.into(), attempt: attempt.parse().ok()? })
    }
}

impl fmt::Display for InstallId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.revision_uid, self.attempt)
    }
}

/// What an installer is to do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Task {
    /// Install the revision, over whatever runs.
    Install,
    /// Install the revision, unless there is a manifest. It does not wait for the node's turn.
    FirstInstall,
    /// The revision failed, for this cause: put the last good manifest back.
    Restore(String),
}

/// The other nodes' pods, to be tried just before the manifest changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Peers {
    /// Where they listen.
    pub addresses: Vec<SocketAddr>,
    /// How many may fail to answer.
    pub may_be_down: usize,
}

/// How to run the startup monitor beside the new pod.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Monitor {
    /// The image that holds `installer-cli`.
    pub image: String,
    /// How long the new pod has, the old one's grace period included.
    pub timeout_seconds: u64,
    /// The node's address, for a probe that names no host.
    pub address: Option<IpAddr>,
}

/// One attempt's instructions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Order {
    /// The stamp for the manifest.
    pub id: InstallId,
    /// What to do.
    pub task: Task,
    /// The API path of the resource whose status must still target this attempt.
    pub owner: Option<String>,
    /// The node's current revision. A live manifest of that revision becomes the last good one.
    pub current: Option<Revision>,
    /// The revisions whose folders stay on the node. `None` keeps them all.
    pub keep: Option<Vec<Revision>>,
    /// Whether going back is allowed.
    pub on_failure: OnFailure,
    /// Set when the pod has a peer port.
    pub peers: Option<Peers>,
    /// Set when the node judges the new pod itself.
    pub monitor: Option<Monitor>,
    /// Replace the live manifest even if someone else has changed it.
    pub overwrite: bool,
    /// Digests of changed manifests that the admin has adopted.
    pub adopted: Vec<String>,
}

impl Order {
    /// The variable's value. The kubelet would expand `$(NAME)` in it, so `$` is written as an escape.
    pub fn encode(&self) -> String {
        serde_json::json!(self).to_string().replace('$', "\\u0024")
    }

    /// Reads the variable's value.
    pub(crate) fn decode(text: &str) -> Result<Self, String> {
        serde_json::from_str(text).map_err(|error| format!("{error}; run the same release as controller and installer"))
    }
}

/// What a container needs to change a node's manifests: root, and on SELinux the right to touch host
/// files. The one capability lets it read a manifest that another user owns.
pub fn node_security_context() -> serde_json::Value {
    serde_json::json!({
        "runAsUser": 0,
        "runAsGroup": 0,
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": { "drop": ["ALL"], "add": ["DAC_OVERRIDE"] },
        "seLinuxOptions": { "type": "spc_t" },
    })
}
