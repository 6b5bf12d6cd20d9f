//! A folder's whole content, held in memory until it is written.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use installer_api::names;
use installer_api::report::{Reason, Report};

use crate::disk::{self, Context, Result};

/// Syncs that overlap share the file system's journal commits.
const SYNC_THREADS: usize = 16;
/// Fewer syncs than this gain nothing from threads.
const FEW: usize = 32;

#[derive(Default)]
pub struct Tree<'a> {
    folders: BTreeSet<PathBuf>,
    files: BTreeMap<PathBuf, (Cow<'a, [u8]>, u32)>,
    /// The group that owns the files, for a pod with an `fsGroup`.
    pub group: Option<u32>,
}

impl<'a> Tree<'a> {
    pub fn add_folder(&mut self, path: &Path) {
        self.folders.extend(path.ancestors().filter(|folder| !folder.as_os_str().is_empty()).map(PathBuf::from));
    }

    pub fn add_file(&mut self, path: PathBuf, bytes: impl Into<Cow<'a, [u8]>>, mode: u32) {
        self.add_folder(path.parent().unwrap_or(Path::new("")));
        self.files.insert(path, (bytes.into(), mode));
    }

    /// Adds one key of an API object as a file in `folder`.
    pub fn add_key(&mut self, folder: &Path, key: &str, bytes: impl Into<Cow<'a, [u8]>>, mode: u32) -> Result<()> {
        let name = names::file_name(key).map_err(|problem| {
            Report::new(Reason::InvalidManifest, format!("a key of {}: {problem}", folder.display()))
        })?;
        self.add_file(folder.join(name), bytes, mode);
        Ok(())
    }

    /// Writes the tree as the new folder `root`, and gives the paths that must be synced.
    pub fn write(&self, root: &Path, mode: u32) -> Result<Vec<PathBuf>> {
        disk::new_folder(root, mode)?;
        for folder in &self.folders {
            disk::new_folder(&root.join(folder), 0o755)?;
        }
        for (name, (bytes, mode)) in &self.files {
            let path = root.join(name);
            let file = disk::new_file(&path, bytes, *mode)?;
            if self.group.is_some() {
                std::os::unix::fs::fchown(file, None, self.group).doing("set the group of", &path)?;
            }
        }
        Ok(self.files.keys().chain(&self.folders).map(|name| root.join(name)).chain([root.into()]).collect())
    }

    /// What would change if the tree replaced `root`: `+`, `~` or `-`, and a path.
    /// Entries at the top that `ignored` picks are left out.
    pub fn changes(&self, root: &Path, ignored: impl Fn(&str) -> bool) -> Result<Vec<(char, PathBuf)>> {
        let mut present = BTreeMap::new();
        let mut pending = vec![PathBuf::new()];
        while let Some(folder) = pending.pop() {
            for (name, kind) in disk::list(&root.join(&folder))? {
                if folder.as_os_str().is_empty() && ignored(&name) {
                    continue;
                }
                pending.extend(kind.is_dir().then(|| folder.join(&name)));
                present.insert(folder.join(name), kind);
            }
        }
        let mut changes = Vec::new();
        for folder in &self.folders {
            if !present.remove(folder).is_some_and(|kind| kind.is_dir()) {
                changes.push(('+', folder.clone()));
            }
        }
        for (name, (bytes, mode)) in &self.files {
            match present.remove(name) {
                None => changes.push(('+', name.clone())),
                Some(kind) if kind.is_file() && self.holds(&root.join(name), bytes, *mode) => {}
                Some(_) => changes.push(('~', name.clone())),
            }
        }
        changes.extend(present.into_keys().map(|name| ('-', name)));
        changes.sort_by(|left, right| left.1.cmp(&right.1));
        Ok(changes)
    }

    /// Whether `root` is a real folder that holds exactly this tree.
    pub fn is_at(&self, root: &Path, ignored: impl Fn(&str) -> bool) -> Result<bool> {
        let is_folder = fs::symlink_metadata(root).if_present("read", root)?.is_some_and(|found| found.is_dir());
        Ok(is_folder && self.changes(root, ignored)?.is_empty())
    }

    fn holds(&self, path: &Path, bytes: &[u8], mode: u32) -> bool {
        let fits = |found: fs::Metadata| {
            found.permissions().mode() & 0o7777 == mode && self.group.is_none_or(|group| group == found.gid())
        };
        fs::metadata(path).is_ok_and(fits) && fs::read(path).is_ok_and(|found| found == bytes)
    }
}

/// Makes every one of `paths` durable.
pub fn sync_all(paths: &[PathBuf]) -> Result<()> {
    let sync_each = |paths: &[PathBuf]| paths.iter().try_for_each(|path| disk::sync(path));
    if paths.len() < FEW {
        return sync_each(paths);
    }
    std::thread::scope(|scope| {
        let start = |chunk| std::thread::Builder::new().spawn_scoped(scope, move || sync_each(chunk));
        let threads: Vec<_> = paths.chunks(paths.len().div_ceil(SYNC_THREADS)).map(start).collect();
        threads.into_iter().try_for_each(|thread| {
            let thread =
                thread.map_err(|error| Report::new(Reason::InstallerFailed, format!("cannot sync: {error}")))?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })
}
