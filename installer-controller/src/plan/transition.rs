//! What observing a node can find.

use installer_api::Revision;

use super::phase::{Failure, NodePhase};

pub enum Observation<'a> {
    /// The record is up to date, and the node is in this phase.
    Phase(NodePhase<'a>),
    /// The record is out of date. Apply this to it, and observe the node again.
    Transition(Transition),
}

/// A change of a node's record.
pub enum Transition {
    /// The node takes a slot for this revision, or moves its slot to it.
    Target(Revision),
    /// The target's pod is available.
    Succeeded {
        revision: Revision,
        /// The digest of its manifest, if that is an earlier one which the installer left in place.
        kept_manifest: Option<String>,
    },
    /// The node has fallen back from the revision that it had finished with, to this one if it is known.
    Reverted(Option<Revision>),
    /// The current attempt at this revision has failed.
    Failed(Revision, Failure),
    /// The node gives up its slot. If an installer may have run, this records why it was abandoned.
    Released(Option<(Revision, Failure)>),
}

impl<'a> From<NodePhase<'a>> for Observation<'a> {
    fn from(phase: NodePhase<'a>) -> Self {
        Self::Phase(phase)
    }
}

impl From<Transition> for Observation<'_> {
    fn from(transition: Transition) -> Self {
        Self::Transition(transition)
    }
}
