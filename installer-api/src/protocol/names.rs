//! The names of objects, labels and annotations. Those outside `staticpod.dev/` are library-go's.

use crate::Revision;
use crate::text::{canonical_number, short_hash};

/// The kubelet's manifest directory, unless told otherwise.
pub const MANIFEST_DIR: &str = "/etc/kubernetes/manifests";
/// Where revisions are kept on a node, unless told otherwise.
pub const RESOURCE_DIR: &str = "/etc/kubernetes/static-pod-resources";
/// Where the kubelet keeps containers' output, unless told otherwise.
pub const POD_LOG_DIR: &str = "/var/log/pods";
/// The binary that runs on nodes. The installer's image has it on its PATH.
pub const INSTALLER_BINARY: &str = "installer-cli";
/// The key of the pod's manifest in its ConfigMap.
pub const POD_KEY: &str = "pod.yaml";
/// The key of the pod's ConfigMap whose change restarts the pod.
pub const REDEPLOY_KEY: &str = "forceRedeploymentReason";
/// The key of a set's pod ConfigMap that holds its [`Variables`](super::Variables).
pub const VARIABLES_KEY: &str = "variables.json";
/// The static pod's label that holds its revision.
pub const REVISION_LABEL: &str = "revision";
/// On a set's objects and static pod: the set's name.
pub const SET_LABEL: &str = "staticpod.dev/set";
/// On a revision's objects: library-go's name for the controller that made them.
pub const INSTANCE_LABEL: &str = "operator.openshift.io/controller-instance-name";
/// Holds a set back from deletion until its pod has been removed from the nodes.
pub const FINALIZER: &str = "staticpod.dev/uninstall";

const REVISION_STATUS: &str = "revision-status-";
/// The kubelet's log directory for a pod, `<namespace>_<name>_<uid>`, must fit a file name of 255 bytes.
const MAX_POD_NAME: usize = 255 - 63 - 36 - 2;

/// Names the objects of one static pod: library-go's names, behind a prefix.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Names {
    prefix: String,
}

impl Names {
    /// The names for the set called `set`. The default has no prefix, as in library-go.
    pub fn of_set(set: &str) -> Self {
        Self {
            prefix: format!("{set}-"),
        }
    }

    /// `name` behind the prefix.
    pub fn prefixed(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// The copy of the input `name` in a revision.
    pub fn copy(&self, name: &str, revision: Revision) -> String {
        format!("{}{name}-{revision}", self.prefix)
    }

    /// The ConfigMap that stands for a revision and owns its objects.
    pub fn revision_status(&self, revision: Revision) -> String {
        format!("{}{revision}", self.revision_status_prefix())
    }

    /// What the name of every revision's status ConfigMap begins with.
    pub fn revision_status_prefix(&self) -> String {
        self.prefixed(REVISION_STATUS)
    }

    /// The revision whose status ConfigMap has this name.
    pub fn parse_revision_status(&self, name: &str) -> Option<Revision> {
        canonical_number(
            name.strip_prefix(&self.prefix)?
                .strip_prefix(REVISION_STATUS)?,
        )
        .filter(|revision| *revision > 0)
    }

    /// The installer pod of one node, revision and attempt. The first attempt is 0.
    pub fn installer(&self, revision: Revision, attempt: u32, node: &str) -> String {
        match attempt {
            0 => self.pod_on_node(&format!("installer-{revision}"), node),
            _ => self.pod_on_node(&format!("installer-{revision}-retry-{attempt}"), node),
        }
    }

    /// The revision and attempt of `node`'s installer pod with this name.
    pub fn parse_installer(&self, name: &str, node: &str) -> Option<(Revision, u32)> {
        let (revision, rest) = name
            .strip_prefix(&self.prefix)?
            .strip_prefix("installer-")?
            .split_once('-')?;
        let revision = canonical_number(revision)?;
        let retry = rest
            .strip_prefix("retry-")
            .and_then(|rest| rest.split('-').next()?.parse().ok());
        // A node can itself be called `retry-1-x`, so each reading is checked by building the name from it.
        let attempt = retry
            .into_iter()
            .chain([0])
            .find(|attempt| self.installer(revision, *attempt, node) == name)?;
        Some((revision, attempt))
    }

    /// Whether a pod's name begins as those of this static pod's installers and uninstallers do.
    pub fn is_installer_or_uninstaller(&self, pod: &str) -> bool {
        pod.strip_prefix(&self.prefix)
            .is_some_and(|rest| rest.starts_with("installer-") || rest.starts_with("uninstaller-"))
    }

    /// The pod that removes the static pod from `node`.
    pub fn uninstaller(&self, node: &str) -> String {
        self.pod_on_node("uninstaller", node)
    }

    /// A name that would be too long ends in a hash of the node's name.
    fn pod_on_node(&self, role: &str, node: &str) -> String {
        let name = format!("{}{role}-{node}", self.prefix);
        if name.len() <= MAX_POD_NAME {
            return name;
        }
        let hash = short_hash(node.as_bytes());
        let head = &name[..name.floor_char_boundary(MAX_POD_NAME - hash.len() - 1)];
        format!("{}-{hash}", head.trim_end_matches(['.', '-']))
    }
}

/// The name of the static pod that watches `pod` start.
pub fn monitor(pod: &str) -> String {
    format!("{pod}-startup-monitor")
}

/// Whether a mirror pod's name is that of a startup monitor.
pub fn is_monitor_mirror(name: &str) -> bool {
    name.contains("-startup-monitor-")
}

/// The file name of that monitor's manifest, which is also its key in the pod's ConfigMap.
pub fn monitor_manifest(pod: &str) -> String {
    format!("{}-pod.yaml", monitor(pod))
}

/// Whether the reason for which a container waits is that its image cannot be had.
pub fn is_image_error(reason: &str) -> bool {
    matches!(
        reason,
        "ErrImagePull"
            | "ImagePullBackOff"
            | "ErrImageNeverPull"
            | "ImageInspectError"
            | "InvalidImageName"
    )
}

/// Whether a key of the pod's ConfigMap, or a file, is named as library-go names a manifest.
pub fn is_pod_file(name: &str) -> bool {
    name.ends_with("-pod.yaml")
}

/// Whether a ConfigMap's name may be that of a revision's status, behind any prefix.
pub fn may_be_revision_status(name: &str) -> bool {
    name.contains(REVISION_STATUS)
}

/// Whether `name` is that of the mirror of the static pod `pod` on `node`.
pub fn is_mirror(name: &str, pod: &str, node: &str) -> bool {
    name.strip_prefix(pod)
        .and_then(|rest| rest.strip_prefix('-'))
        == Some(node)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::object_name;

    #[test]
    fn installers_have_library_gos_names_behind_the_prefix() {
        assert_eq!(
            Names::default().installer(8, 0, "node-0"),
            "installer-8-node-0"
        );
        assert_eq!(
            Names::of_set("web").installer(8, 2, "node-0"),
            "web-installer-8-retry-2-node-0"
        );
    }

    #[test]
    fn an_installers_name_reads_back_whatever_its_node_is_called() {
        let names = Names::of_set("web");
        for node in ["a", "retry-1-a", "retry-1", &"n.".repeat(126)] {
            for attempt in [0, 1, 12] {
                assert_eq!(
                    names.parse_installer(&names.installer(3, attempt, node), node),
                    Some((3, attempt))
                );
            }
        }
        assert_eq!(names.parse_installer("web-2-installer-3-a", "a"), None);
    }

    #[test]
    fn s15_long_node_names_give_valid_and_distinct_pod_names() {
        let [a, b] =
            ["a", "b"].map(|end| Names::of_set("web").installer(1, 0, &("x.".repeat(120) + end)));
        assert_ne!(a, b);
        assert!(object_name(&a).is_ok() && a.len() <= MAX_POD_NAME, "{a}");
    }
}
