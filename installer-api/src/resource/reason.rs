//! The ways in which an attempt on a node can fail.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Why an attempt on a node failed. These are the values of `lastFailedReason`.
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
    /// A first install found a manifest, so the node has to wait for a slot.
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
    /// The node had finished with a revision that has since failed, here or on another node, and is to fall back.
    RollbackPending,
    /// The set may only replace a manifest, and the node has none.
    ManifestMissing,
    /// Not a failure: the node already runs the revision's pod and files. The installer's message is the
    /// digest of the manifest that it left in place.
    Unchanged,
}

impl Reason {
    /// Whether the revision's own pod was at fault, rather than its installer.
    pub fn is_pod_failure(self) -> bool {
        matches!(
            self,
            Self::OperandFailed
                | Self::OperandFailedFallback
                | Self::FallbackFailed
                | Self::Halted
                | Self::RollbackPending
        )
    }

    /// Whether the node has yet to go back, even if its `currentRevision` is the revision that failed.
    pub fn awaits_rollback(self) -> bool {
        matches!(self, Self::RollbackPending | Self::FallbackFailed)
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
