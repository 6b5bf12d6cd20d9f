//! Everything that can make a resource Degraded. `docs/troubleshooting.md` explains each reason.

use std::fmt;
use std::time::Duration;

use installer_api::Revision;
use installer_api::manifest::Input;
use installer_api::protocol::RenderError;
use installer_api::resource::Reason;

use super::Policy;

/// How long a cause that often passes by itself is ignored.
const TRANSIENT: Duration = Duration::from_secs(120);
/// After an API outage, the watches come back within this time of each other.
const WATCH_RECOVERY: Duration = Duration::from_secs(30);
const UNINSTALL: Duration = Duration::from_secs(60);

/// Something that is wrong. The variants that hold only text hold the whole message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(
    missing_docs,
    reason = "the messages below describe the variants and their fields"
)]
pub enum DegradedCause {
    InvalidSpec(String),
    InvalidTemplate(String),
    PinnedRevisionMissing(Revision),
    MissingInput {
        input: Input,
        namespace: String,
    },
    MissingCopy(Revision),
    MissingToken {
        copy: String,
    },
    UnreadableInput {
        object: String,
        cause: String,
    },
    NameTaken {
        object: String,
    },
    NoNodesSelected {
        selector: String,
    },
    RevisionDeferred(String),
    RevisionFailed {
        revision: Revision,
        node: String,
    },
    Forbidden(String),
    Rejected(String),
    ApiError(String),
    WatchFailed(String),
    NodeUnreachable {
        node: String,
    },
    MissingValue {
        node: String,
        variable: String,
    },
    ManifestMissing {
        node: String,
    },
    AttemptFailed {
        node: String,
        revision: Revision,
        reason: Reason,
        attempts: u32,
        messages: Vec<String>,
    },
    ImagePullFailed {
        node: String,
        revision: Revision,
        cause: String,
    },
    InstallerStuck {
        node: String,
        installer: String,
    },
    PodMissing {
        node: String,
    },
    PodNotReady {
        node: String,
        cause: Option<String>,
    },
    PodReplaced {
        node: String,
        revision: Revision,
    },
    NodeCheckFailed {
        node: String,
        denial: String,
    },
    UninstallPending {
        node: String,
        cause: String,
    },
    OriginalNotReady {
        node: String,
        cause: String,
    },
    UninstallFailed {
        node: String,
        cause: String,
    },
}

/// What a cause's delay is timed for. A node's goes on counting when its cause takes another form.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum DegradedKey {
    Node(String),
    Removal(String),
    Resource { reason: String },
}

impl DegradedCause {
    /// The condition's reason.
    pub fn reason(&self) -> String {
        let reason = match self {
            Self::AttemptFailed { reason, .. } => return reason.to_string(),
            Self::InvalidSpec(_) | Self::PinnedRevisionMissing(_) => "InvalidSpec",
            Self::InvalidTemplate(_) => "InvalidTemplate",
            Self::MissingInput { .. } | Self::MissingCopy(_) | Self::MissingToken { .. } => {
                "MissingInput"
            }
            Self::UnreadableInput { .. } => "UnreadableInput",
            Self::NameTaken { .. } => "NameTaken",
            Self::NoNodesSelected { .. } => "NoNodesSelected",
            Self::RevisionDeferred(_) => "RevisionDeferred",
            Self::RevisionFailed { .. } => "RevisionFailed",
            Self::Forbidden(_) => "Forbidden",
            Self::Rejected(_) => "Rejected",
            Self::ApiError(_) => "ApiError",
            Self::WatchFailed(_) => "WatchFailed",
            Self::NodeUnreachable { .. } => "NodeUnreachable",
            Self::MissingValue { .. } => "MissingValue",
            Self::ManifestMissing { .. } => "ManifestMissing",
            Self::ImagePullFailed { .. } => "ImagePullFailed",
            Self::InstallerStuck { .. } => "InstallerStuck",
            Self::PodMissing { .. } | Self::PodNotReady { .. } | Self::PodReplaced { .. } => {
                "PodUnavailable"
            }
            Self::NodeCheckFailed { .. } => "NodeCheckFailed",
            Self::OriginalNotReady { .. }
            | Self::UninstallPending { .. }
            | Self::UninstallFailed { .. } => "UninstallPending",
        };
        reason.into()
    }

    /// The node that it concerns.
    pub fn node(&self) -> Option<&str> {
        match self {
            Self::NodeUnreachable { node }
            | Self::MissingValue { node, .. }
            | Self::ManifestMissing { node }
            | Self::AttemptFailed { node, .. }
            | Self::ImagePullFailed { node, .. }
            | Self::InstallerStuck { node, .. }
            | Self::PodMissing { node }
            | Self::PodNotReady { node, .. }
            | Self::PodReplaced { node, .. }
            | Self::NodeCheckFailed { node, .. }
            | Self::OriginalNotReady { node, .. }
            | Self::UninstallPending { node, .. }
            | Self::UninstallFailed { node, .. } => Some(node),
            _ => None,
        }
    }

    /// How long it must last before it makes the resource Degraded.
    pub(crate) fn delay(&self, policy: &Policy) -> Duration {
        match self {
            Self::ApiError(_)
            | Self::NodeUnreachable { .. }
            | Self::ManifestMissing { .. }
            | Self::PodMissing { .. }
            | Self::PodNotReady { .. }
            | Self::PodReplaced { .. }
            | Self::AttemptFailed {
                reason: Reason::Withdrawn | Reason::ManifestExists,
                ..
            }
            | Self::AttemptFailed {
                reason: Reason::InstallerFailed,
                attempts: ..2,
                ..
            } => TRANSIENT,
            Self::WatchFailed(_) | Self::UnreadableInput { .. } => WATCH_RECOVERY,
            Self::RevisionDeferred(_)
            | Self::InstallerStuck { .. }
            | Self::NodeCheckFailed { .. } => policy.deadline,
            Self::OriginalNotReady { .. } => policy.deadline / 2,
            Self::UninstallPending { .. } => policy.deadline.min(UNINSTALL),
            _ => Duration::ZERO,
        }
    }

    pub(super) fn key(&self) -> DegradedKey {
        match self.node() {
            Some(node)
                if matches!(
                    self,
                    Self::OriginalNotReady { .. }
                        | Self::UninstallPending { .. }
                        | Self::UninstallFailed { .. }
                ) =>
            {
                DegradedKey::Removal(node.into())
            }
            Some(node) => DegradedKey::Node(node.into()),
            None => DegradedKey::Resource {
                reason: self.reason(),
            },
        }
    }
}

impl fmt::Display for DegradedCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(node) = self.node() {
            write!(f, "{node}: ")?;
        }
        match self {
            Self::InvalidSpec(message)
            | Self::InvalidTemplate(message)
            | Self::RevisionDeferred(message)
            | Self::Forbidden(message)
            | Self::Rejected(message)
            | Self::ApiError(message)
            | Self::WatchFailed(message)
            | Self::NodeCheckFailed {
                denial: message, ..
            } => f.write_str(message),
            Self::PinnedRevisionMissing(revision) => write!(
                f,
                "spec.pinnedRevision: revision {revision} does not exist; pin one that \
                 `kubectl staticpod history NAME` lists"
            ),
            Self::MissingInput { input, namespace } => {
                write!(
                    f,
                    "{input} does not exist in {namespace}; create it, or mark it optional"
                )
            }
            Self::MissingCopy(revision) => {
                write!(
                    f,
                    "revision {revision} has lost one of its copies; use another revision"
                )
            }
            Self::MissingToken { copy } => {
                write!(f, "the Secret to be copied to {copy} has no token yet")
            }
            Self::UnreadableInput { object, cause } => {
                write!(
                    f,
                    "{object} cannot be read, so its changes are not seen: {cause}"
                )
            }
            Self::NameTaken { object } => write!(
                f,
                "{object} exists and is not a copy of ours; if it is another set's, rename this \
                 set or its input"
            ),
            Self::NoNodesSelected { selector } => {
                write!(
                    f,
                    "the node selector {selector:?} matches no node; label a node, or change it"
                )
            }
            Self::RevisionFailed { revision, node } => write!(
                f,
                "revision {revision} failed on {node}, so no other healthy node gets it; publish a fix, \
                 or run `kubectl staticpod retry NAME`"
            ),
            Self::NodeUnreachable { .. } => f.write_str("the node is not Ready"),
            Self::AttemptFailed {
                revision, messages, ..
            } => write!(f, "revision {revision}: {}", messages.join("; ")),
            Self::ImagePullFailed {
                revision, cause, ..
            } => write!(f, "revision {revision}: {cause}"),
            Self::InstallerStuck { installer, .. } => write!(
                f,
                "the installer {installer} is no longer wanted but has not ended; check the \
                 node's kubelet"
            ),
            Self::MissingValue { variable, .. } => RenderError::NoValue(variable.clone()).fmt(f),
            Self::ManifestMissing { .. } => f.write_str(
                "it runs no such pod, and installPolicy is ReplaceOnly; give it its manifest as you did the other nodes, or take it out of the selector",
            ),
            Self::PodMissing { .. } => f.write_str("its pod is missing"),
            Self::PodNotReady { cause: None, .. } => f.write_str("its pod is not Ready"),
            Self::PodNotReady {
                cause: Some(cause), ..
            } => write!(f, "its pod is not Ready; {cause}"),
            Self::PodReplaced { revision, .. } => write!(
                f,
                "its pod is not the one that revision {revision} installed"
            ),
            Self::OriginalNotReady { cause, .. } | Self::UninstallPending { cause, .. } | Self::UninstallFailed { cause, .. } => write!(
                f,
                "the set is not yet uninstalled ({cause}); to give that up, set deletionPolicy: Orphan, or end a release with `kubectl staticpod resume NAME`"
            ),
        }
    }
}
