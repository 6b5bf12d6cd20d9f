//! The certificate folder, which the installer and the syncer both write.

use std::path::{Path, PathBuf};

use installer_api::input::{Input, Kind};

use crate::disk::{self, Context, Lock, Result, Scratch};
use crate::tree::{self, Tree};

/// Objects are read only while this is held, so that the last writer has the newest content.
pub async fn lock(dir: &Path) -> Result<Lock> {
    Lock::take(&dir.join(".lock")).await
}

/// An object's folder, below a revision's folder or the certificate folder.
pub fn folder_of(input: &Input) -> PathBuf {
    Path::new(input.kind.plural()).join(&input.name)
}

/// The objects whose folders differ from what they should hold.
pub struct Changes<'a> {
    pub dir: &'a Path,
    /// `None` is an object that is gone.
    pub outdated: Vec<(&'a Input, Option<Tree<'a>>)>,
}

impl<'a> Changes<'a> {
    pub fn to(dir: &'a Path, wanted: Vec<(&'a Input, Option<Tree<'a>>)>) -> Result<Self> {
        let mut outdated = Vec::new();
        for (input, tree) in wanted {
            let path = dir.join(folder_of(input));
            let is_current = match &tree {
                Some(tree) => tree.is_at(&path, |_| false)?,
                None => std::fs::symlink_metadata(&path).if_present("read", &path)?.is_none(),
            };
            if !is_current {
                outdated.push((input, tree));
            }
        }
        Ok(Self { dir, outdated })
    }

    pub fn stage(&self) -> Result<StagedCerts> {
        let staging = Scratch::folder(self.dir.join(".staging"))?;
        let mut unsynced = Vec::new();
        for (index, (_, tree)) in self.outdated.iter().enumerate() {
            if let Some(tree) = tree {
                unsynced.extend(tree.write(&staging.path().join(index.to_string()), 0o755)?);
            }
        }
        tree::sync_all(&unsynced)?;
        let changes = self.outdated.iter().map(|(input, tree)| (folder_of(input), tree.is_some())).collect();
        Ok(StagedCerts { dir: self.dir.into(), staging, changes })
    }
}

/// New folders that are durable, and not yet in place.
pub struct StagedCerts {
    dir: PathBuf,
    staging: Scratch,
    /// Each object's folder, and whether it is to exist.
    changes: Vec<(PathBuf, bool)>,
}

impl StagedCerts {
    /// Swaps each folder in whole, so that a key is never beside another certificate than its own.
    pub fn publish(self) -> Result<()> {
        for (index, (folder, exists)) in self.changes.iter().enumerate() {
            disk::ensure_folder(&self.dir.join(folder.parent().unwrap_or(folder)), 0o755)?;
            let (staged, path) = (self.staging.path().join(index.to_string()), self.dir.join(folder));
            if *exists {
                disk::swap_in(&staged, &path)
            } else {
                std::fs::rename(&path, staged).doing("remove", &path)
            }?;
        }
        // Even with no change: the run that made the last one may have died before this.
        let parents = [Kind::ConfigMap, Kind::Secret].map(|kind| self.dir.join(kind.plural()));
        parents.iter().filter(|parent| parent.exists()).try_for_each(|parent| disk::sync(parent))
    }
}
