//! What a pod on the node tells the controller, through its termination message.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::text::one_line;

/// Why a node's step failed. These are the values of `lastFailedReason`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    /// The installer failed.
    InstallerFailed,
    /// The installer missed its deadline.
    InstallerTimedOut,
    /// A manifest of the revision cannot be run.
    InvalidManifest,
    /// Someone else changed the live manifest.
    ManifestChanged,
    /// The live manifest is another set's, or another file names the same pod.
    ManifestConflict,
    /// A first install found a manifest, so the node has to wait for its turn.
    ManifestExists,
    /// The install was no longer wanted, or gave way to another node that is down.
    Withdrawn,
    /// The new pod failed or missed its deadline, and the node is to fall back.
    OperandFailed,
    /// The node has gone back to its last good revision.
    OperandFailedFallback,
    /// The attempt to go back failed, and will be repeated.
    FallbackFailed,
    /// The new pod failed, and is left as it is.
    Halted,
    /// The pod of a node that was done is gone, or is not the one that was installed.
    OperandMissing,
}

impl Reason {
    /// Whether the revision's own pod was at fault, rather than its installer.
    pub fn is_operand_failure(self) -> bool {
        matches!(self, Self::OperandFailed | Self::OperandFailedFallback | Self::FallbackFailed | Self::Halted)
    }

    /// The reason with this name.
    pub fn parse(name: &str) -> Option<Self> {
        serde_json::from_value(name.into()).ok()
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

/// A failure, written as `Reason: message`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}: {message}")]
pub struct Report {
    /// What kind of failure.
    pub reason: Reason,
    /// The object, the cause and what to do, on one line.
    pub message: String,
}

impl Report {
    /// A report whose message is made one short line.
    pub fn new(reason: Reason, message: impl fmt::Display) -> Self {
        Self { reason, message: one_line(&message.to_string(), 800) }
    }

    /// Reads a termination message. Text in any other form is a plain installer failure.
    pub fn parse(text: &str) -> Self {
        match text.split_once(": ").and_then(|(name, message)| Some((Reason::parse(name)?, message))) {
            Some((reason, message)) => Self::new(reason, message),
            None => Self::new(Reason::InstallerFailed, text),
        }
    }
}

impl From<crate::client::ApiError> for Report {
    fn from(error: crate::client::ApiError) -> Self {
        Self::new(Reason::InstallerFailed, error)
    }
}

impl From<crate::client::ConnectError> for Report {
    fn from(error: crate::client::ConnectError) -> Self {
        Self::new(Reason::InstallerFailed, error)
    }
}
