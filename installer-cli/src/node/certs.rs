//! The certificate directory, which both the installer and the certificate syncer write.

use std::path::{Path, PathBuf};

use installer_api::manifest::{Content, Input, InputKind};

use super::Lock;
use super::disk::{self, Context, Scratch};
use super::tree::{self, FileFormat, Tree};
use crate::Result;

/// Read the objects only while this is held, so that the last writer has the newest content.
pub async fn lock(dir: &Path) -> Result<Lock> {
    Lock::take(&dir.join(".lock")).await
}

/// The objects whose directories differ from what they should hold.
pub struct CertChanges<'a> {
    pub dir: &'a Path,
    /// Each object with its files. `None` is an optional object that is gone.
    pub outdated: Vec<(&'a Input, Option<Tree>)>,
}

impl<'a> CertChanges<'a> {
    /// Compares `dir` with `objects`. A required object that is gone keeps its files.
    pub fn new(
        dir: &'a Path,
        objects: &'a [(Input, Option<Content>)],
        format: &FileFormat,
    ) -> Result<Self> {
        let mut outdated = Vec::new();
        for (input, content) in objects {
            let path = dir.join(tree::input_dir(input));
            if let Some(content) = content {
                let mut files = Tree::new(dir);
                files.add_object(Path::new(""), input.kind, content, format)?;
                if !files.is_at(&path, |_| false)? {
                    outdated.push((input, Some(files)));
                }
            } else if input.optional
                && std::fs::symlink_metadata(&path)
                    .if_present("read", &path)?
                    .is_some()
            {
                outdated.push((input, None));
            }
        }
        Ok(Self { dir, outdated })
    }

    pub fn stage(&self) -> Result<StagedCerts> {
        let staging = Scratch::dir(self.dir.join(".staging"))?;
        let mut unsynced = Vec::new();
        let mut changes = Vec::new();
        for (index, (input, files)) in self.outdated.iter().enumerate() {
            let staged = staging.path().join(index.to_string());
            if let Some(files) = files {
                unsynced.extend(files.write(&staged, 0o755)?);
            }
            changes.push(StagedObject {
                input: (*input).clone(),
                staged,
                is_removal: files.is_none(),
            });
        }
        tree::sync_all(&unsynced)?;
        Ok(StagedCerts {
            dir: self.dir.into(),
            _staging: staging,
            changes,
        })
    }
}

struct StagedObject {
    input: Input,
    /// Where its new directory is, and where its old one will be moved to.
    staged: PathBuf,
    is_removal: bool,
}

/// New directories that are durable, and not yet in place.
pub struct StagedCerts {
    dir: PathBuf,
    _staging: Scratch,
    changes: Vec<StagedObject>,
}

impl StagedCerts {
    /// Swaps each directory in whole, so that a key is never beside a certificate other than its own.
    pub fn publish(self) -> Result<()> {
        for StagedObject {
            input,
            staged,
            is_removal,
        } in &self.changes
        {
            disk::ensure_dir(&self.dir.join(input.kind.plural()), 0o755)?;
            let path = self.dir.join(tree::input_dir(input));
            if *is_removal {
                std::fs::rename(&path, staged).context("remove", &path)?;
            } else {
                disk::swap_in(staged, &path)?;
            }
        }
        // This runs even with no change, because the run that made the last one may have died before it.
        for kind in [InputKind::ConfigMap, InputKind::Secret] {
            let parent = self.dir.join(kind.plural());
            if parent.exists() {
                disk::sync(&parent)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn only_what_differs_is_written_and_a_missing_required_object_keeps_its_files() {
        let dir = tempfile::tempdir().unwrap();
        let sync = |objects: &[(Input, Option<Content>)]| {
            let changes = CertChanges::new(dir.path(), objects, &FileFormat::CertSyncer).unwrap();
            changes.stage().unwrap().publish().unwrap();
            changes.outdated.len()
        };
        let content = Content {
            text: [("ca.crt".into(), "REVISION".into())].into(),
            ..Content::default()
        };
        let present = [(Input::config_map("ca"), Some(content))];
        let file = dir.path().join("configmaps/ca/ca.crt");
        assert_eq!(
            [
                sync(&present),
                sync(&present),
                sync(&[(Input::config_map("ca"), None)])
            ],
            [1, 0, 0]
        );
        assert_eq!(std::fs::read_to_string(&file).unwrap(), "REVISION");
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o644);
        sync(&[(Input::config_map("ca").optional(), None)]);
        assert!(!file.exists());
    }
}
