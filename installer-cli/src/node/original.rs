//! The manifest that a set adopted on this node.

use std::path::Path;

use installer_api::manifest::Manifest;
use installer_api::protocol::annotation;

use super::{PodPaths, disk, pod_logs, read_manifest};
use crate::Result;

/// `backup` is in the backup directory.
pub fn record(paths: &PodPaths, backup: &Path) -> Result<()> {
    // The reader that `release` starts has the directory mounted, and the link must hold there too.
    let target = backup.strip_prefix(&paths.resource_dir).unwrap_or(backup);
    paths.link(&paths.adopted_link(), target)
}

/// `None` if the set adopted nothing here, or nothing that could run as its pod again.
pub fn read(paths: &PodPaths) -> Result<Option<Vec<u8>>> {
    let link = paths.adopted_link();
    if !link.is_symlink() {
        return first_backup(paths);
    }
    match read_manifest(&link)? {
        Some(pod) if is_own_pod(paths, &pod) && has_its_files(paths, &pod) => disk::read(&link),
        _ => Ok(None),
    }
}

fn is_own_pod(paths: &PodPaths, pod: &Manifest) -> bool {
    Some(pod.full_name()) == paths.layout.owner()
}

/// An edited manifest of ours may mount a revision that has been pruned since.
fn has_its_files(paths: &PodPaths, pod: &Manifest) -> bool {
    paths.revision_dir_of(pod).is_none_or(|dir| {
        paths.resource_dir.join(&dir.name).is_dir() || !pod.spec().to_string().contains(&dir.name)
    })
}

/// Without a link, as on a node in format 1, it is the oldest backup that no installer wrote.
fn first_backup(paths: &PodPaths) -> Result<Option<Vec<u8>>> {
    let dir = paths.backup_dir();
    let mut backups: Vec<_> = disk::list(&dir)?
        .into_iter()
        .filter(|(name, _)| !name.starts_with('.'))
        .map(|(name, _)| dir.join(name))
        .collect();
    backups.sort_by_cached_key(|path| pod_logs::modified(path));
    for path in &backups {
        if let Some(pod) = read_manifest(path)?
            && is_own_pod(paths, &pod)
            && pod.annotation(annotation::DIGEST).is_none()
        {
            return disk::read(path);
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::node::test_node::{TestNode, pod};

    #[test]
    fn it_is_what_was_last_adopted_for_as_long_as_its_files_exist() {
        let node = TestNode::set();
        let back_up = |pod: Manifest| {
            let bytes = pod.value().to_string().into_bytes();
            (node.paths.back_up("web-pod.yaml", &bytes).unwrap(), bytes)
        };
        let dir = node.install(1, pod("web")).parent().unwrap().to_owned();
        let mounting = node.live().edit(|pod| {
            pod["spec"]["volumes"] =
                json!([{"name": "v", "hostPath": {"path": dir.join("volumes/v")}}]);
        });
        let (adopted, bytes) = back_up(mounting.unwrap());
        record(&node.paths, &adopted).unwrap();
        back_up(pod("web"));
        assert_eq!(read(&node.paths), Ok(Some(bytes)));

        std::fs::remove_dir_all(dir).unwrap();
        assert_eq!(read(&node.paths), Ok(None));
    }
}
