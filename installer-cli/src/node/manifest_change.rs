//! Replacing a static pod's files in the manifest directory.

use std::path::PathBuf;

use installer_api::manifest::Manifest;
use installer_api::protocol::Report;
use installer_api::resource::Reason;

use super::disk::{self, Staged};
use super::{Author, ManifestDir, ManifestFile, PodPaths};
use crate::Result;

pub struct ManifestChange {
    /// By file name, with the main manifest last.
    pub write: Vec<(String, Manifest)>,
    pub remove: Vec<String>,
}

impl ManifestChange {
    /// The change after which `write` is all of this static pod's manifests.
    pub fn new(write: Vec<(String, Manifest)>, current: &ManifestDir) -> Self {
        let is_dropped = |name: &&str| write.iter().all(|(written, _)| written != name);
        Self {
            remove: current
                .ours()
                .filter(is_dropped)
                .map(str::to_owned)
                .collect(),
            write,
        }
    }

    fn file_names(&self) -> impl Iterator<Item = &String> {
        self.write.iter().map(|(name, _)| name).chain(&self.remove)
    }

    /// Refuses to replace another set's file, or to leave two files that name one pod.
    pub fn check(&self, paths: &PodPaths, current: &ManifestDir) -> Result<()> {
        for (name, pod) in &self.write {
            if let Some(ManifestFile {
                author: Author::OtherSet(other),
                ..
            }) = current.get(name)
            {
                let message = format!(
                    "{} belongs to the set {other}, not to {}; take the node out of that set's selector, \
                     or if that set is gone, run `{}`",
                    paths.manifest_dir.join(name).display(),
                    paths.display_name(),
                    paths.layout.plugin_command("retry --overwrite"),
                );
                return Err(Report::new(Reason::ManifestConflict, message));
            }
            let full_name = pod.full_name();
            if let Some(duplicate) = current
                .naming(&full_name)
                .find(|name| self.file_names().all(|changed| changed != name))
            {
                let message = format!(
                    "{} names the pod {full_name}, as {name} does, and the kubelet would run \
                     either; move it out of the directory",
                    paths.manifest_dir.join(duplicate).display(),
                );
                return Err(Report::new(Reason::ManifestConflict, message));
            }
        }
        Ok(())
    }

    /// Writes each manifest under a name that begins with a dot, so the kubelet sees no change yet.
    pub fn stage<'a>(
        self,
        paths: &'a PodPaths,
        current: &'a ManifestDir,
        install_id: &str,
    ) -> Result<StagedChange<'a>> {
        disk::ensure_dir(&paths.manifest_dir, 0o755)?;
        let file_names = self.file_names().cloned().collect();
        let mut writes = Vec::new();
        for (name, pod) in self.write {
            let path = paths.manifest_dir.join(&name);
            let replaced_pod = current.get(&name).and_then(|file| file.full_name.as_ref());
            let replaces = match replaced_pod {
                Some(other) if *other != pod.full_name() => Replaced::OtherPod(path.clone()),
                _ if path.symlink_metadata().is_ok() => Replaced::File,
                _ => Replaced::Nothing,
            };
            let staged = paths.stage(&path, &pod.seal(install_id))?;
            writes.push(StagedManifest { staged, replaces });
        }
        Ok(StagedChange {
            paths,
            current,
            file_names,
            writes,
            remove: self.remove,
        })
    }
}

struct StagedManifest {
    staged: Staged,
    replaces: Replaced,
}

/// What is at a manifest's path now.
enum Replaced {
    Nothing,
    File,
    /// A file that names another pod. Were it renamed over, the kubelet would keep that pod until it next
    /// lists the directory, and refuse the new one if they declare the same port.
    OtherPod(PathBuf),
}

pub struct StagedChange<'a> {
    paths: &'a PodPaths,
    /// The directory as it was read before staging.
    current: &'a ManifestDir,
    /// Every file that is written or removed.
    file_names: Vec<String>,
    writes: Vec<StagedManifest>,
    remove: Vec<String>,
}

impl StagedChange<'_> {
    /// Fails if a file that would be replaced or removed has changed since it was read.
    pub fn check_unchanged(&self) -> Result<()> {
        for name in &self.file_names {
            let path = self.paths.manifest_dir.join(name);
            if disk::read(&path)?.as_ref() != self.current.get(name).map(|file| &file.bytes) {
                let message = format!(
                    "{} changed during the install, so nothing was replaced",
                    path.display()
                );
                return Err(Report::installer_failed(message));
            }
        }
        Ok(())
    }

    /// Backs up each file that will be lost and that someone else wrote or edited. Returns their names
    /// and the backups' paths.
    pub fn back_up_unmanaged(&self) -> Result<Vec<(String, PathBuf)>> {
        let mut backups = Vec::new();
        for name in &self.file_names {
            if let Some(file) = self.current.get(name)
                && file.author != Author::Installer
            {
                backups.push((name.clone(), self.paths.back_up(name, &file.bytes)?));
            }
        }
        Ok(backups)
    }

    pub fn publish(self) -> Result<()> {
        for StagedManifest { staged, replaces } in self.writes {
            match replaces {
                Replaced::Nothing => staged.publish_new()?,
                Replaced::File => staged.publish()?,
                Replaced::OtherPod(path) => {
                    disk::remove(&path)?;
                    staged.publish_new()?;
                }
            }
        }
        for name in &self.remove {
            disk::remove(&self.paths.manifest_dir.join(name))?;
            disk::sync(&self.paths.manifest_dir)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::test_node::{TestNode, pod};

    fn change(manifests: &ManifestDir) -> ManifestChange {
        ManifestChange::new(vec![("web-pod.yaml".into(), pod("web"))], manifests)
    }

    #[test]
    fn a_second_file_for_the_pod_is_a_conflict_unless_the_kubelet_ignores_it() {
        let node = TestNode::set();
        node.write(".web.swp", &pod("web"));
        node.write("db.yaml", &pod("db"));
        assert_eq!(
            change(&node.manifests()).check(&node.paths, &node.manifests()),
            Ok(())
        );
        node.write("web.bak", &pod("web"));
        let report = change(&node.manifests())
            .check(&node.paths, &node.manifests())
            .unwrap_err();
        assert!(
            report.reason == Reason::ManifestConflict && report.message.contains("web.bak"),
            "{report}"
        );
    }

    #[test]
    fn an_edit_is_backed_up_and_one_made_after_staging_is_noticed() {
        let node = TestNode::set();
        node.install(1, pod("web"));
        node.edit_live_manifest();
        let manifests = node.manifests();
        let staged = change(&manifests)
            .stage(&node.paths, &manifests, "id")
            .unwrap();
        assert_eq!(staged.check_unchanged(), Ok(()));
        assert_eq!(
            std::fs::read(&staged.back_up_unmanaged().unwrap()[0].1).unwrap(),
            manifests.main_file().unwrap().bytes
        );
        node.write("web-pod.yaml", &pod("web"));
        assert!(
            staged
                .check_unchanged()
                .unwrap_err()
                .message
                .contains("changed during the install")
        );
    }
}
