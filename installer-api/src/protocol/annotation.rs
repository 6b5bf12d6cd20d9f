//! Annotation keys.

/// On a manifest and on its installer pod: the [`InstallId`](super::InstallId).
pub const INSTALL: &str = "staticpod.dev/install";
/// On a manifest: `namespace/name` of its set.
pub const OWNER: &str = "staticpod.dev/owner";
/// On a manifest: the name of its revision's directory.
pub const DIRECTORY: &str = "staticpod.dev/folder";
/// On a manifest: the hash of the rest of the manifest, which reveals an edit.
pub const DIGEST: &str = "staticpod.dev/digest";
/// On a manifest: a startup monitor watches this pod.
pub const MONITORED: &str = "staticpod.dev/monitored";
/// On a set's manifest: a hash of `forceRedeploymentReason`, so that a forced restart changes the pod.
pub const REDEPLOYED: &str = "staticpod.dev/redeployed";
/// On an installer pod: the image that the controller was told to use, whatever a hook made of it.
pub const INSTALLER_IMAGE: &str = "staticpod.dev/installer-image";
/// On a revision's copy of the pod's ConfigMap: its [`SharedCopies`](super::SharedCopies).
pub const SHARED_COPIES: &str = "staticpod.dev/shared-copies";
/// On an installer pod: the UID of the node that it was created for.
pub const NODE_UID: &str = "staticpod.dev/node-uid";
/// On an installer pod: the grace period of the pod that it replaces, in seconds.
pub const OLD_GRACE_PERIOD: &str = "staticpod.dev/old-grace-period";
/// On a set: a time. Failures recorded up to then are retried at once.
pub const RETRY: &str = "staticpod.dev/retry";
/// On a set: a revision, whose installers may replace a manifest that was changed on the node.
pub const OVERWRITE: &str = "staticpod.dev/overwrite";
/// On a set: a comma-separated list of the digests of manifests that it may replace.
pub const ADOPT: &str = "staticpod.dev/adopt";
/// On a set: an [`UninstallMode`](super::UninstallMode), in which it is to hand its pods back to their nodes.
pub const RELEASE: &str = "staticpod.dev/release";
/// On a revision's status ConfigMap: `"false"` until all its copies exist.
pub const READY: &str = "operator.openshift.io/revision-ready";
/// On a restored manifest: the revision that failed.
pub const FALLBACK_FOR: &str = "startup-monitor.static-pods.openshift.io/fallback-for-revision";
/// On a restored manifest: one word for how that revision failed.
pub const FALLBACK_REASON: &str = "startup-monitor.static-pods.openshift.io/fallback-reason";
/// The value of [`FALLBACK_REASON`] after `installer-cli restore`.
pub const RESTORED_BY_HAND: &str = "RestoredByHand";
/// On a restored manifest: the same in a sentence.
pub const FALLBACK_MESSAGE: &str = "startup-monitor.static-pods.openshift.io/fallback-message";
/// On a manifest: the prefix of what kubeadm records about that one node.
pub const KUBEADM_PREFIX: &str = "kubeadm.kubernetes.io/";
/// On a mirror pod: the UID that the kubelet gave its static pod.
pub const MIRROR: &str = "kubernetes.io/config.mirror";
/// On an outdated mirror pod: changed to make the kubelet sync the pod.
pub const WAKE: &str = "staticpod.dev/wake";
/// On an installer: why the kubelet refused the pod that it installed.
pub const REFUSAL: &str = "staticpod.dev/refusal";

/// Whether a label or annotation is one that an install or a fallback adds to a manifest.
pub fn is_added_by_installer(key: &str) -> bool {
    key.starts_with("staticpod.dev/")
        || key.starts_with("startup-monitor.static-pods.openshift.io/")
}
