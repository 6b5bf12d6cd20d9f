//! The manifest that a set adopted on this node.

use std::path::{Path, PathBuf};

use installer_api::manifest::Manifest;
use installer_api::protocol::annotation;

use super::{PodPaths, disk, read_manifest};
use crate::Result;

/// `backup` is in the backup directory. One that names another pod, such as a former set's, is no original.
pub fn record(paths: &PodPaths, backup: &Path) -> Result<()> {
    if !read_manifest(backup)?.is_some_and(|pod| is_own_pod(paths, &pod)) {
        return Ok(());
    }
    // The reader that `release` starts has the directory mounted, and the link must hold there too.
    let target = backup.strip_prefix(&paths.resource_dir).unwrap_or(backup);
    paths.link(&paths.adopted_link(), target)
}

/// Whether the pod ran on this node before the set did.
pub fn exists(paths: &PodPaths) -> Result<bool> {
    Ok(!candidates(paths)?.is_empty())
}

/// `None` if the set adopted nothing here, if it is not known which file that was, or if it can no longer run.
pub fn read(paths: &PodPaths) -> Result<Option<Vec<u8>>> {
    match &candidates(paths)?[..] {
        [only] if read_manifest(only)?.is_some_and(|pod| has_its_files(paths, &pod)) => {
            disk::read(only)
        }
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

/// Without a link, as on a node in format 1, it may be any backup of the pod that no installer wrote.
fn candidates(paths: &PodPaths) -> Result<Vec<PathBuf>> {
    if paths.adopted_link().exists() {
        return Ok(vec![paths.adopted_link()]);
    }
    let mut found = Vec::new();
    for (name, _) in disk::list(&paths.backup_dir())? {
        let path = paths.backup_dir().join(&name);
        if !name.starts_with('.')
            && let Some(pod) = read_manifest(&path)?
            && is_own_pod(paths, &pod)
            && pod.annotation(annotation::DIGEST).is_none()
        {
            found.push(path);
        }
    }
    Ok(found)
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
        record(&node.paths, &back_up(pod("db")).0).unwrap();
        assert_eq!(read(&node.paths), Ok(Some(bytes)));

        std::fs::remove_dir_all(dir).unwrap();
        assert_eq!(
            (read(&node.paths), exists(&node.paths)),
            (Ok(None), Ok(true))
        );
    }

    #[test]
    fn with_no_link_it_is_known_only_if_there_is_one_backup() {
        let node = TestNode::set();
        let first = pod("web").value().to_string();
        node.paths.back_up("a", first.as_bytes()).unwrap();
        assert_eq!(read(&node.paths), Ok(Some(first.clone().into_bytes())));
        node.paths
            .back_up("a", format!("{first}\n").as_bytes())
            .unwrap();
        assert_eq!(
            (read(&node.paths), exists(&node.paths)),
            (Ok(None), Ok(true))
        );
    }
}
