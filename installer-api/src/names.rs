//! The names of objects, labels and annotations. Those outside `staticpod.dev/` are library-go's.

use crate::Revision;
use crate::text::short_hash;

/// The kubelet's manifest folder, unless told otherwise.
pub const MANIFEST_DIR: &str = "/etc/kubernetes/manifests";
/// Where revisions are kept on a node, unless told otherwise.
pub const RESOURCE_DIR: &str = "/etc/kubernetes/static-pod-resources";
/// The node's program, which the installer's image has on its PATH.
pub const NODE_PROGRAM: &str = "installer-cli";
/// The key of the pod's manifest in its ConfigMap.
pub const POD_KEY: &str = "pod.yaml";
/// The key of the pod's ConfigMap whose change restarts the pod.
pub const REDEPLOY_KEY: &str = "forceRedeploymentReason";
/// The static pod's label that holds its revision.
pub const REVISION_LABEL: &str = "revision";
/// On a set's objects and static pod: the set's name.
pub const SET_LABEL: &str = "staticpod.dev/set";
/// On a revision's objects: library-go's name for the controller that made them.
pub const INSTANCE_LABEL: &str = "operator.openshift.io/controller-instance-name";
/// Holds a set back from deletion until its pod has been removed from the nodes.
pub const FINALIZER: &str = "staticpod.dev/uninstall";

/// Annotation keys.
pub mod annotation {
    /// On a manifest and on its installer pod: the [`InstallId`](crate::order::InstallId).
    pub const INSTALL: &str = "staticpod.dev/install";
    /// On a manifest: `namespace/name` of its set.
    pub const OWNER: &str = "staticpod.dev/owner";
    /// On a manifest: the name of its revision's folder.
    pub const FOLDER: &str = "staticpod.dev/folder";
    /// On a manifest: the hash of all the rest of it, which shows an edit.
    pub const DIGEST: &str = "staticpod.dev/digest";
    /// On a manifest: a startup monitor judges it.
    pub const MONITORED: &str = "staticpod.dev/monitored";
    /// On an installer pod: the UID of the node that it was made for.
    pub const NODE_UID: &str = "staticpod.dev/node-uid";
    /// On a set: a time. Failures recorded up to then are retried at once.
    pub const RETRY: &str = "staticpod.dev/retry";
    /// On a set: a revision, whose installers may replace a manifest that was changed on the node.
    pub const OVERWRITE: &str = "staticpod.dev/overwrite";
    /// On a set: a comma list of the [digests](crate::manifest::Manifest::digest) of manifests that it may replace.
    pub const ADOPT: &str = "staticpod.dev/adopt";
    /// On a revision's status ConfigMap: `"false"` until all its copies exist.
    pub const READY: &str = "operator.openshift.io/revision-ready";
    /// On a restored manifest: the revision that failed.
    pub const FALLBACK_FOR: &str = "startup-monitor.static-pods.openshift.io/fallback-for-revision";
    /// On a restored manifest: one word for how that revision failed.
    pub const FALLBACK_REASON: &str = "startup-monitor.static-pods.openshift.io/fallback-reason";
    /// On a restored manifest: the same in a sentence.
    pub const FALLBACK_MESSAGE: &str = "startup-monitor.static-pods.openshift.io/fallback-message";
    /// On a manifest: what kubeadm notes about that one node.
    pub const KUBEADM_PREFIX: &str = "kubeadm.kubernetes.io/";
    /// On a mirror pod: the UID that the kubelet gave its static pod.
    pub const MIRROR: &str = "kubernetes.io/config.mirror";
    /// On a stale mirror pod: changed to wake the kubelet.
    pub const WAKE: &str = "staticpod.dev/wake";
}

const REVISION_STATUS: &str = "revision-status-";
/// The kubelet's log folder for a pod, `<namespace>_<name>_<uid>`, must fit a file name of 255 bytes.
const MAX_POD_NAME: usize = 255 - 63 - 36 - 2;

/// Names the objects of one static pod: library-go's names, behind a prefix.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Names {
    prefix: String,
}

impl Names {
    /// The names for the set called `set`. The default has no prefix, as in library-go.
    pub fn of_set(set: &str) -> Self {
        Self { prefix: format!("{set}-") }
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

    /// What the names of those begin with.
    pub fn revision_status_prefix(&self) -> String {
        self.prefixed(REVISION_STATUS)
    }

    /// The revision whose status ConfigMap has this name.
    pub fn parse_revision_status(&self, name: &str) -> Option<Revision> {
        number(name.strip_prefix(&self.prefix)?.strip_prefix(REVISION_STATUS)?).filter(|revision| *revision > 0)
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
        let (revision, rest) = name.strip_prefix(&self.prefix)?.strip_prefix("installer-")?.split_once('-')?;
        let revision = number(revision)?;
        let retry = rest.strip_prefix("retry-").and_then(|rest| rest.split('-').next()?.parse().ok());
        // Building the name again settles a node that is itself called `retry-1-x`.
        let attempt = retry.into_iter().chain([0]).find(|attempt| self.installer(revision, *attempt, node) == name)?;
        Some((revision, attempt))
    }

    /// Whether a pod's name begins as those of this static pod's installers and uninstallers do.
    pub fn is_worker(&self, pod: &str) -> bool {
        pod.strip_prefix(&self.prefix)
            .is_some_and(|rest| rest.starts_with("installer-") || rest.starts_with("uninstaller-"))
    }

    /// A pod called `stem` on `node`. A name that would be too long ends in a hash of the node's.
    pub fn pod_on_node(&self, stem: &str, node: &str) -> String {
        let name = format!("{}{stem}-{node}", self.prefix);
        if name.len() <= MAX_POD_NAME {
            return name;
        }
        let hash = short_hash(node.as_bytes());
        let head = &name[..name.floor_char_boundary(MAX_POD_NAME - hash.len() - 1)];
        format!("{}-{hash}", head.trim_end_matches(['.', '-']))
    }
}

/// A set's own folder below the resource folder. No object's name holds `_`, so sets never share one.
pub fn set_folder(namespace: &str, set: &str) -> String {
    format!("{namespace}_{set}")
}

/// Whether a label or annotation is one that an install or a fallback puts on a manifest.
pub fn is_mark(key: &str) -> bool {
    key.starts_with("staticpod.dev/") || key.starts_with("startup-monitor.static-pods.openshift.io/")
}

/// The name of the static pod that watches `pod` start.
pub fn monitor(pod: &str) -> String {
    format!("{pod}-startup-monitor")
}

/// The file name of that monitor's manifest, which is also its key in the pod's ConfigMap.
pub fn monitor_manifest(pod: &str) -> String {
    format!("{}-pod.yaml", monitor(pod))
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
    name.strip_prefix(pod).and_then(|rest| rest.strip_prefix('-')) == Some(node)
}

/// Reads a number only as it would be written: no sign and no leading zero.
pub fn number(text: &str) -> Option<Revision> {
    text.parse().ok().filter(|parsed: &Revision| *parsed >= 0 && parsed.to_string() == text)
}

/// Checks that `name` can be an object's name, and so is safe in a URL and as a file name.
pub fn object_name(name: &str) -> Result<String, String> {
    let is_label = |label: &str| {
        !label.is_empty()
            && !label.starts_with('-')
            && !label.ends_with('-')
            && label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    };
    if name.len() <= 253 && name.split('.').all(is_label) {
        Ok(name.into())
    } else {
        Err(format!("{name:?} is not a valid name; use up to 253 lower-case letters, digits, '-' and '.'"))
    }
}

/// Checks that `name` is one path component.
pub fn file_name(name: &str) -> Result<String, String> {
    if matches!(name, "" | "." | "..") || name.len() > 255 || name.contains(['/', '\0']) {
        return Err(format!("{name:?} is not a plain file name"));
    }
    Ok(name.into())
}

/// Checks that the kubelet would read a manifest with this file name.
pub fn manifest_name(name: &str) -> Result<String, String> {
    if name.starts_with('.') {
        return Err(format!("the kubelet would ignore {name:?}; use a name with no leading dot"));
    }
    file_name(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn installers_have_library_gos_names_behind_the_prefix() {
        assert_eq!(Names::default().installer(8, 0, "node-0"), "installer-8-node-0");
        assert_eq!(Names::of_set("web").installer(8, 2, "node-0"), "web-installer-8-retry-2-node-0");
    }

    #[test]
    fn an_installers_name_reads_back_whatever_its_node_is_called() {
        let names = Names::of_set("web");
        for node in ["a", "retry-1-a", "retry-1", &"n.".repeat(126)] {
            for attempt in [0, 1, 12] {
                assert_eq!(names.parse_installer(&names.installer(3, attempt, node), node), Some((3, attempt)));
            }
        }
        assert_eq!(names.parse_installer("web-2-installer-3-a", "a"), None);
    }

    #[test]
    fn s15_long_node_names_give_valid_and_distinct_pod_names() {
        let [a, b] = ["a", "b"].map(|end| Names::of_set("web").installer(1, 0, &("x.".repeat(120) + end)));
        assert_ne!(a, b);
        assert!(object_name(&a).is_ok() && a.len() <= MAX_POD_NAME, "{a}");
    }
}
