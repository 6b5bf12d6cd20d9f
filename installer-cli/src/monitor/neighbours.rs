//! The node's other critical static pods. A pod may exit while one of them is away, as an API server does
//! without its etcd.

use std::time::Duration;

use installer_api::manifest::Manifest;
use installer_api::protocol::names;

use crate::node::{PodPaths, disk, pod_logs, read_manifest};

/// The kubelet starts a replaced pod within this time.
const RECENT: Duration = Duration::from_secs(15);

/// Whether the manifest of such a pod in `pod`'s namespace has just been written.
pub fn has_new_neighbour(paths: &PodPaths, pod: &Manifest) -> bool {
    let is_neighbour = |other: Manifest| {
        other.is_critical()
            && other.namespace() == pod.namespace()
            && other.name() != pod.name()
            && !names::is_monitor_mirror(&format!("{}-", other.name()))
    };
    let files = disk::list(&paths.manifest_dir).unwrap_or_default();
    files.into_iter().any(|(name, _)| {
        let path = paths.manifest_dir.join(name);
        let age = pod_logs::modified(&path).and_then(|time| time.elapsed().ok());
        age.is_some_and(|age| age < RECENT)
            && read_manifest(&path)
                .ok()
                .flatten()
                .is_some_and(is_neighbour)
    })
}
