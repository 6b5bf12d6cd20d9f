//! Whether an install is still wanted. An installer asks this just before it replaces the manifest.

use kube::core::ObjectMeta;

use super::Names;
use crate::Revision;
use crate::resource::Status;

/// One installer, as it knows itself.
#[derive(Clone, Copy, Debug)]
pub struct Attempt<'a> {
    /// The names of the static pod's objects.
    pub names: &'a Names,
    /// The node.
    pub node: &'a str,
    /// The revision to install.
    pub revision: Revision,
    /// The name of the installer's pod. A run by hand has none.
    pub pod_name: Option<&'a str>,
    /// That pod's UID.
    pub pod_uid: Option<&'a str>,
}

/// Why an installer must not write.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotWanted {
    /// Its own pod is gone, or is being deleted.
    #[error("the pod {pod} was deleted, or is not an installer on {node}")]
    PodDeleted {
        /// The pod's name.
        pod: String,
        /// The node.
        node: String,
    },
    /// The node has an installer for a later revision or attempt.
    #[error("{node} has a later installer, {pod}")]
    Superseded {
        /// That installer's name.
        pod: String,
        /// The node.
        node: String,
    },
    /// The resource's status no longer targets it.
    #[error("{node} no longer waits for this attempt at revision {revision}")]
    NotTargeted {
        /// The node.
        node: String,
        /// The revision.
        revision: Revision,
    },
}

impl Attempt<'_> {
    /// Checks the attempt against the installer pods on its node.
    pub fn check_pods(&self, installers: &[ObjectMeta]) -> Result<(), NotWanted> {
        // A run by hand counts as later than every attempt at its revision.
        let mut number = u32::MAX;
        if let Some(name) = self.pod_name {
            let own = installers.iter().find(|pod| {
                pod.name.as_deref() == Some(name) && pod.uid.as_deref() == self.pod_uid
            });
            if own.is_none_or(|own| own.deletion_timestamp.is_some()) {
                return Err(NotWanted::PodDeleted {
                    pod: name.into(),
                    node: self.node.into(),
                });
            }
            if let Some((_, attempt)) = self.names.parse_installer(name, self.node) {
                number = attempt;
            }
        }
        for name in installers.iter().filter_map(|pod| pod.name.as_deref()) {
            if self.names.parse_installer(name, self.node) > Some((self.revision, number)) {
                return Err(NotWanted::Superseded {
                    pod: name.into(),
                    node: self.node.into(),
                });
            }
        }
        Ok(())
    }

    /// Checks that the resource's status still targets attempt `number`.
    pub fn check_status(&self, number: u32, status: &Status) -> Result<(), NotWanted> {
        match status.node(self.node) {
            Some(node)
                if node.target() == Some(self.revision)
                    && node.attempt_at(self.revision) == number =>
            {
                Ok(())
            }
            _ => Err(NotWanted::NotTargeted {
                node: self.node.into(),
                revision: self.revision,
            }),
        }
    }
}
