//! What this controller tells an installer beyond library-go's flags.
//!
//! It travels as JSON in one environment variable, which library-go's installer ignores.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Revision;
use crate::resource::OnFailure;

/// The environment variable that holds an [`InstallRequest`]. Never rename it: an installer of another
/// release would then run with no request, where it now refuses one that it cannot read.
pub const REQUEST_VARIABLE: &str = "INSTALL_ORDER";

/// Raise this when a field changes its meaning. A new field needs no new version, since it is refused.
const VERSION: u32 = 2;

/// Identifies one attempt at one revision. The manifest carries it, and so its mirror pod does too.
///
/// A revision's number would not do, because an etcd restore reuses numbers and a retry repeats one.
/// The installer pod's UID would not do either: a drain deletes that pod, and creating it again must
/// not restart the static pod.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct InstallId {
    /// The UID of the revision's status ConfigMap.
    pub revision_uid: String,
    /// How many attempts at that revision came before on this node.
    pub attempt: u32,
}

impl InstallId {
    /// The ID of the attempt before this one.
    pub fn previous(&self) -> Option<Self> {
        Some(Self {
            revision_uid: self.revision_uid.clone(),
            attempt: self.attempt.checked_sub(1)?,
        })
    }

    /// Reads the annotation. An install that this controller did not request has another form.
    pub fn parse(annotation: &str) -> Option<Self> {
        let (uid, attempt) = annotation.rsplit_once('.')?;
        Some(Self {
            revision_uid: uid.into(),
            attempt: attempt.parse().ok()?,
        })
    }
}

impl fmt::Display for InstallId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.revision_uid, self.attempt)
    }
}

/// What an installer is to do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub enum InstallMode {
    /// Install the revision, over whatever runs.
    Install,
    /// Install the revision, unless the node has a manifest. One that has the same pod is kept. This stops no pod, so it needs no slot.
    FirstInstall,
    /// The revision has failed: put the last good manifest back.
    Restore {
        /// How the revision failed.
        cause: String,
    },
}

/// What to do, before a set's first install on a node, with a manifest for its pod that was never adopted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum UnknownManifest {
    /// The set was written by hand, to replace whatever is there.
    #[default]
    Replace,
    /// The node has joined since the set was adopted.
    ReplaceIfSameImages,
    /// The node was there when the set was adopted, so its manifest has changed since, or was left out.
    Leave,
}

/// The other nodes' pods, which the installer connects to just before it replaces the manifest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Peers {
    /// Where they listen.
    pub addresses: Vec<SocketAddr>,
    /// The nodes that have no InternalIP. Nothing shows that their pods are up, so they count as down.
    pub unknown: Vec<String>,
    /// How many may be down.
    pub max_down: usize,
}

/// How to run the startup monitor beside the new pod.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct MonitorRequest {
    /// The image that holds `installer-cli`.
    pub image: String,
    /// How long the pod must then run with no restart, before the monitor stops watching it.
    pub soak_seconds: u64,
    /// How long the new pod has. The installer adds the grace period of the pod that it replaces.
    pub deadline_seconds: u64,
    /// The node's address, for a probe that names no host.
    pub address: Option<IpAddr>,
}

/// One attempt's instructions.
///
/// An installer refuses a request with a field that it does not know, since that field may be a
/// safety check.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct InstallRequest {
    /// The ID to put on the manifest.
    pub id: InstallId,
    /// What to do.
    pub mode: InstallMode,
    /// The API path of the resource whose status must still target this attempt.
    pub owner: Option<String>,
    /// The revision of the pod that last became available here. A live manifest of that revision becomes
    /// the last good one.
    pub current: Option<Revision>,
    /// That revision has failed, or has not passed its soak. It then replaces no other last good manifest.
    #[serde(default)]
    pub is_current_unproven: bool,
    /// The running pod is Ready, so it may stay if it already has this revision's pod and files.
    #[serde(default)]
    pub may_keep_pod: bool,
    /// The pod reads no Secret, so a report may quote its output.
    #[serde(default)]
    pub may_quote_output: bool,
    /// The revisions whose directories stay on the node. `None` keeps them all.
    pub keep: Option<Vec<Revision>>,
    /// Whether falling back is allowed.
    pub on_failure: OnFailure,
    /// Set when the pod has a peer port.
    pub peers: Option<Peers>,
    /// Set when a startup monitor is to watch the new pod.
    pub monitor: Option<MonitorRequest>,
    /// Replace the live manifest even if someone else has changed it.
    pub overwrite: bool,
    /// Digests of changed manifests that the admin has adopted.
    pub adopted: Vec<String>,
    /// What to do with any other manifest for the pod.
    #[serde(default)]
    pub unknown_manifest: UnknownManifest,
    /// Write no manifest where there is none.
    #[serde(default)]
    pub replace_only: bool,
    /// The sets that are known to have left this node, each as `namespace/name`. Their manifest may be replaced.
    #[serde(default)]
    pub former_owners: Vec<String>,
    /// The node's address, to be written in place of the downward API's.
    pub literal_address: Option<IpAddr>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Versioned<Request> {
    version: u32,
    request: Request,
}

/// A request that this installer does not fully understand.
#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    /// It is of another version.
    #[error(
        "it has version {0}, and this installer reads version {VERSION}; run the same release as controller and installer"
    )]
    Version(u32),
    /// A field is unknown, missing or of the wrong type.
    #[error("{0}; run the same release as controller and installer")]
    Fields(#[from] serde_json::Error),
}

impl InstallRequest {
    /// The variable's value. The kubelet would expand `$(NAME)` in it, so `$` is written as an escape.
    pub fn encode(&self) -> String {
        let versioned = Versioned {
            version: VERSION,
            request: self,
        };
        serde_json::json!(versioned)
            .to_string()
            .replace('$', "\\u0024")
    }
}

impl FromStr for InstallRequest {
    type Err = RequestError;

    fn from_str(text: &str) -> Result<Self, RequestError> {
        let Versioned { version, request } = serde_json::from_str(text)?;
        if version != VERSION {
            return Err(RequestError::Version(version));
        }
        Ok(serde_json::from_value(request)?)
    }
}
