//! The manifest that a set adopted on this node.

use installer_api::protocol::annotation;

use super::{PodPaths, disk, pod_logs, read_manifest};
use crate::Result;

/// The newest backup that has the set's pod, and that no installer wrote.
pub fn read(paths: &PodPaths) -> Result<Option<Vec<u8>>> {
    let dir = paths.backup_dir();
    let mut backups: Vec<_> = disk::list(&dir)?
        .into_iter()
        .filter(|(name, _)| !name.starts_with('.'))
        .map(|(name, _)| dir.join(name))
        .collect();
    backups.sort_by_cached_key(|path| pod_logs::modified(path));
    for path in backups.iter().rev() {
        if let Some(pod) = read_manifest(path)?
            && Some(pod.full_name()) == paths.layout.owner()
            && pod.annotation(annotation::DIGEST).is_none()
        {
            return disk::read(path);
        }
    }
    Ok(None)
}
