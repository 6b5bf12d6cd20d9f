//! Where one static pod's files are on a node. `docs/node.md` shows the layout.

use std::path::{Path, PathBuf};

use installer_api::Revision;
use installer_api::manifest::Manifest;
use installer_api::protocol::{Layout, annotation, names, non_empty_path};
use installer_api::text::{canonical_number, short_hash};

use super::Lock;
use super::disk::{self, Context, Scratch, Staged};
use crate::Result;

#[derive(Clone, Debug)]
pub struct PodPaths {
    pub layout: Layout,
    /// The directory that holds this pod's revisions.
    pub resource_dir: PathBuf,
    pub manifest_dir: PathBuf,
    /// The name of the pod's ConfigMap, such as `web-pod`. Each revision's directory is named after it.
    pub configmap_name: String,
}

/// A revision's directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RevisionDir {
    pub revision: Revision,
    pub name: String,
}

impl PodPaths {
    pub fn new(layout: Layout, resource_dir: &Path, manifest_dir: &Path) -> Result<Self> {
        Ok(Self {
            // These paths end up in manifests and symlinks, so they must be absolute.
            resource_dir: std::path::absolute(resource_dir).context("resolve", resource_dir)?,
            manifest_dir: std::path::absolute(manifest_dir).context("resolve", manifest_dir)?,
            configmap_name: layout.configmap_name(),
            layout,
        })
    }

    /// The static pod's name. By library-go's convention, its ConfigMap's name adds `-pod` to that.
    pub fn pod_name(&self) -> &str {
        self.configmap_name
            .strip_suffix("-pod")
            .unwrap_or(&self.configmap_name)
    }

    /// What an admin calls the static pod.
    pub fn display_name(&self) -> String {
        self.layout
            .owner()
            .unwrap_or_else(|| self.pod_name().into())
    }

    /// Every writer of the pod's manifests or revision directories takes this lock first.
    pub async fn lock(&self) -> Result<Lock> {
        Lock::take(&self.lock_file()).await
    }

    pub fn lock_file(&self) -> PathBuf {
        self.dot_file("lock")
    }

    /// Takes that lock, and then the one that library-go's binaries share, if a flag names it.
    pub async fn lock_with(&self, shared: Option<&Path>) -> Result<Vec<Lock>> {
        let mut locks = vec![self.lock().await?];
        if let Some(path) = non_empty_path(shared) {
            locks.push(Lock::take(path).await?);
        }
        Ok(locks)
    }

    pub fn staging_dir(&self) -> Result<Scratch> {
        Scratch::dir(self.dot_file("staging"))
    }

    /// Exists once a set has been installed, and holds its manifest's name. From then on, a manifest
    /// that someone else wrote is a change to report, and not a pod to adopt.
    pub fn installed_marker(&self) -> PathBuf {
        self.dot_file("installed")
    }

    /// Lists the sockets that the old pod listened on, for the startup monitor.
    pub fn old_listeners(&self) -> PathBuf {
        self.dot_file("old-listeners")
    }

    /// Records how far the startup monitor has got with an install, so that it can go on after a reboot.
    pub fn monitor_record(&self) -> PathBuf {
        self.dot_file("monitor")
    }

    /// The output of the last pod that failed. The kubelet deletes its own copy with the pod.
    pub fn failed_output(&self) -> PathBuf {
        self.resource_dir
            .join(format!("{}-failed.log", self.pod_name()))
    }

    fn dot_file(&self, suffix: &str) -> PathBuf {
        self.resource_dir
            .join(format!(".{}.{suffix}", self.configmap_name))
    }

    /// The file name of the manifest that the kubelet runs.
    pub fn manifest_name(&self) -> &str {
        &self.layout.manifest_name
    }

    pub fn live_manifest(&self) -> PathBuf {
        self.manifest_dir.join(self.manifest_name())
    }

    /// The file name of the main manifest's copy in a revision's directory.
    pub fn manifest_copy_name(&self) -> String {
        format!("{}.yaml", self.configmap_name)
    }

    pub fn manifest_copy(&self, dir: &RevisionDir) -> PathBuf {
        self.resource_dir
            .join(&dir.name)
            .join(self.manifest_copy_name())
    }

    pub fn monitor_manifest_name(&self) -> String {
        names::monitor_manifest(self.pod_name())
    }

    pub fn stage(&self, path: &Path, bytes: &[u8]) -> Result<Staged> {
        Staged::file(path, bytes, &self.writer_id())
    }

    /// Identifies the holder of this pod's lock among the writers of the manifest directory.
    fn writer_id(&self) -> String {
        short_hash(self.lock_file().as_os_str().as_encoded_bytes())
    }

    /// The directory for a revision whose content has this hash.
    pub fn new_revision_dir(&self, revision: Revision, hash: &str) -> RevisionDir {
        let mut name = format!("{}-{revision}", self.configmap_name);
        if self.layout.rules.hashes_directory_names {
            name = format!("{name}-{hash}");
        }
        RevisionDir { revision, name }
    }

    /// Reads a name that [`Self::new_revision_dir`] could have given. Anything else is not ours.
    fn parse_revision_dir(&self, name: &str) -> Option<RevisionDir> {
        let mut number = name.strip_prefix(&self.configmap_name)?.strip_prefix('-')?;
        if let Some((before_hash, hash)) = number.split_once('-')
            && self.layout.rules.hashes_directory_names
            && hash.len() == 16
            && hash.bytes().all(|byte| byte.is_ascii_hexdigit())
        {
            number = before_hash;
        }
        Some(RevisionDir {
            revision: canonical_number(number)?,
            name: name.into(),
        })
    }

    /// The revision directories on disk, oldest first. A symlink is never one.
    pub fn revision_dirs(&self) -> Result<Vec<RevisionDir>> {
        let mut dirs = Vec::new();
        for (name, file_type) in disk::list(&self.resource_dir)? {
            if file_type.is_dir() {
                dirs.extend(self.parse_revision_dir(&name));
            }
        }
        dirs.sort();
        Ok(dirs)
    }

    /// The directory that `pod` was installed from.
    pub fn revision_dir_of(&self, pod: &Manifest) -> Option<RevisionDir> {
        if let Some(name) = pod.annotation(annotation::DIRECTORY) {
            return self.parse_revision_dir(name);
        }
        if !self.layout.rules.accepts_library_go_manifests {
            return None;
        }
        self.parse_revision_dir(&format!("{}-{}", self.configmap_name, pod.revision()?))
    }

    pub fn last_good_link(&self) -> PathBuf {
        self.resource_dir
            .join(format!("{}-last-known-good", self.pod_name()))
    }

    /// Where the link to the last good manifest points.
    pub fn last_good(&self) -> Result<Option<PathBuf>> {
        let link = self.last_good_link();
        let target = std::fs::read_link(&link).if_present("read", &link)?;
        Ok(target.map(|target| self.resource_dir.join(target)))
    }

    /// Whether the last good manifest has these bytes.
    pub fn is_last_good(&self, bytes: &[u8]) -> Result<bool> {
        match self.last_good()? {
            Some(path) => Ok(disk::read(&path)?.as_deref() == Some(bytes)),
            None => Ok(false),
        }
    }

    pub fn set_last_good(&self, manifest: &Path) -> Result<()> {
        if self.last_good()?.as_deref() == Some(manifest) {
            return Ok(());
        }
        self.link(&self.last_good_link(), manifest)
    }

    /// Points to the backup of the manifest that the set last adopted.
    pub fn adopted_link(&self) -> PathBuf {
        self.dot_file("adopted")
    }

    /// Makes or replaces a symlink in one step.
    pub fn link(&self, link: &Path, target: &Path) -> Result<()> {
        Staged::symlink(link, target, &self.writer_id())?.publish()
    }

    /// Holds the manifests that we replaced and had not written. Its name must not begin with the
    /// ConfigMap's, because library-go's pruner fails on such a directory.
    pub fn backup_dir(&self) -> PathBuf {
        self.resource_dir.join("replaced-manifests")
    }

    /// Keeps a copy of a manifest that is about to be replaced, and returns the copy's path.
    pub fn back_up(&self, name: &str, bytes: &[u8]) -> Result<PathBuf> {
        disk::ensure_dir(&self.backup_dir(), 0o700)?;
        let short_name = &name[..name.floor_char_boundary(200)];
        let path = self
            .backup_dir()
            .join(format!("{}-{short_name}", short_hash(bytes)));
        self.stage(&path, bytes)?.publish()?;
        Ok(path)
    }
}

#[cfg(test)]
mod tests {
    use crate::node::test_node::TestNode;

    #[test]
    fn only_an_exact_name_is_a_revisions_directory() {
        let (set, library_go) = (TestNode::set(), TestNode::library_go());
        let revision =
            |node: &TestNode, name| node.paths.parse_revision_dir(name).map(|dir| dir.revision);
        assert_eq!(revision(&set, "web-pod-12-0123456789abcdef"), Some(12));
        assert_eq!(revision(&library_go, "web-pod-12"), Some(12));
        assert_eq!(revision(&library_go, "web-pod-12-0123456789abcdef"), None);
        for name in [
            "web-pod-012",
            "web-pod-12-backup",
            "web-pod--1",
            "web-pod-2-pod-3",
            "web-pod",
        ] {
            assert_eq!(revision(&set, name), None, "{name}");
        }
    }
}
