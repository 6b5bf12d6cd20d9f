//! The changes that a plan can ask for.

use std::time::Duration;

use installer_api::protocol::{InstallId, InstallMode, Peers};
use installer_api::{Revision, Time};

use super::{NewRevision, Pod};

/// One change in the API.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Create a revision.
    CreateRevision(NewRevision),
    /// Create an installer pod.
    Install(Install),
    /// Create a pod that removes the static pod from this node.
    Uninstall(String),
    /// Delete a pod.
    DeletePod {
        /// Its name.
        name: String,
        /// Its UID, so that a newer pod of the same name is not deleted.
        uid: String,
    },
    /// Delete a revision's status ConfigMap, and with it everything that it owns.
    DeleteRevision(Revision),
    /// Annotate the outdated mirror pod of this name, so that its kubelet starts the new pod now.
    Wake(String),
    /// Look for an event that the kubelet has refused a new pod, and note it on the pod's installer.
    FindRefusal {
        /// The name that the new pod shares with the outdated mirror pod.
        mirror: String,
        /// The installer's name.
        installer: String,
        /// When the installer was created. An earlier event is about another pod.
        since: Time,
    },
}

impl Action {
    /// Whether it only makes a rollout faster. Such an action may be lost, or be taken by a deposed leader.
    pub fn is_optional(&self) -> bool {
        matches!(self, Self::Wake(_) | Self::FindRefusal { .. })
    }

    /// The action that deletes `pod`, unless it is already being deleted.
    pub(super) fn delete(pod: &Pod) -> Option<Self> {
        if pod.deleting {
            return None;
        }
        Some(Self::DeletePod {
            name: pod.name.clone(),
            uid: pod.uid.clone(),
        })
    }
}

/// One attempt on one node.
#[derive(Clone, Debug, PartialEq)]
pub struct Install {
    /// The node.
    pub node: String,
    /// The revision.
    pub revision: Revision,
    /// The attempt's ID.
    pub id: InstallId,
    /// What the installer is to do.
    pub mode: InstallMode,
    /// The revision of the pod that last became available on the node.
    pub current: Option<Revision>,
    /// Whether that revision has failed, or has not passed its soak.
    pub is_current_unproven: bool,
    /// Whether the running pod may stay if it already has the revision's pod and files.
    pub may_keep_pod: bool,
    /// Whether a report may quote the pod's output.
    pub may_quote_output: bool,
    /// The revisions that stay on the node's disk. `None` keeps them all.
    pub keep: Option<Vec<Revision>>,
    /// The images to pull first, each with its pull policy.
    pub pull: Vec<(String, String)>,
    /// The other nodes' pods, which must answer before the manifest changes.
    pub peers: Option<Peers>,
    /// Whether a startup monitor is to watch the new pod.
    pub monitor: bool,
    /// How long the pod that is being replaced may take to stop.
    pub old_grace_period: Duration,
}
