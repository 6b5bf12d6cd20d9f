//! A directory's whole content, held back until it is written.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use installer_api::Revision;
use installer_api::manifest::{Content, Input, InputKind};
use installer_api::protocol::{Layout, Report};
use installer_api::resource::Reason;
use installer_api::text::file_name;
use tempfile::SpooledTempFile;

use super::disk::{self, Context};
use crate::Result;

/// A tree keeps this much in memory, and the rest in a file.
const MAX_IN_MEMORY: usize = 1 << 20;
/// Syncs that overlap share the file system's journal commits.
const SYNC_THREADS: usize = 16;
/// Fewer syncs than this gain nothing from threads.
const MIN_PARALLEL_SYNCS: usize = 32;

/// An object's directory, below a revision's directory or the certificate directory.
pub fn input_dir(input: &Input) -> PathBuf {
    Path::new(input.kind.plural()).join(&input.name)
}

/// How an object's keys become files. library-go's two writers differ in this.
pub enum FileFormat<'a> {
    Installer {
        layout: &'a Layout,
        revision: Revision,
        node: &'a str,
    },
    CertSyncer,
}

impl FileFormat<'_> {
    /// One key's bytes. Placeholders are replaced only in a ConfigMap's text.
    pub fn bytes<'c>(&self, content: &'c Content, key: &str) -> Option<Cow<'c, [u8]>> {
        let Some(text) = content.text.get(key) else {
            return Some(content.binary.get(key)?.0.as_slice().into());
        };
        let text = match self {
            Self::Installer {
                layout,
                revision,
                node,
            } => layout.substitute(text, *revision, node),
            Self::CertSyncer => text.into(),
        };
        Some(match text {
            Cow::Borrowed(text) => text.as_bytes().into(),
            Cow::Owned(text) => text.into_bytes().into(),
        })
    }

    fn mode(&self, kind: InputKind, key: &str) -> u32 {
        match (self, kind) {
            (Self::Installer { .. }, InputKind::ConfigMap) if key.ends_with(".sh") => 0o755,
            (Self::Installer { .. }, InputKind::Secret) if key.ends_with(".sh") => 0o700,
            (Self::CertSyncer, InputKind::ConfigMap) => 0o644,
            _ => 0o600,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileChange {
    Added,
    Modified,
    Removed,
}

pub struct Tree {
    dirs: BTreeSet<PathBuf>,
    files: BTreeMap<PathBuf, SpooledFile>,
    /// The bytes of every file, one after another.
    spool: Mutex<SpooledTempFile>,
    spool_dir: PathBuf,
    /// The group that owns the files, for a pod with an `fsGroup`.
    pub group: Option<u32>,
}

struct SpooledFile {
    offset: u64,
    length: usize,
    mode: u32,
}

impl Tree {
    /// An empty tree that will be written below `dir`. A large one waits on that disk, in a file that has
    /// no name, so that a crash leaves nothing behind.
    pub fn new(dir: &Path) -> Self {
        let spool_dir = dir
            .ancestors()
            .find(|dir| dir.is_dir())
            .unwrap_or(Path::new("."));
        Self {
            dirs: BTreeSet::new(),
            files: BTreeMap::new(),
            spool: Mutex::new(tempfile::spooled_tempfile_in(MAX_IN_MEMORY, spool_dir)),
            spool_dir: spool_dir.into(),
            group: None,
        }
    }

    pub fn add_dir(&mut self, path: &Path) {
        self.dirs.extend(
            path.ancestors()
                .filter(|dir| !dir.as_os_str().is_empty())
                .map(PathBuf::from),
        );
    }

    pub fn add_file(&mut self, path: PathBuf, bytes: &[u8], mode: u32) -> Result<()> {
        self.add_dir(path.parent().unwrap_or(Path::new("")));
        let spool = self.spool.get_mut().unwrap_or_else(PoisonError::into_inner);
        let offset = spool
            .seek(SeekFrom::End(0))
            .and_then(|end| spool.write_all(bytes).map(|()| end));
        let offset = offset.context("write in", &self.spool_dir)?;
        self.files.insert(
            path,
            SpooledFile {
                offset,
                length: bytes.len(),
                mode,
            },
        );
        Ok(())
    }

    fn bytes_of(&self, file: &SpooledFile) -> Result<Vec<u8>> {
        let mut spool = self.spool.lock().unwrap_or_else(PoisonError::into_inner);
        let mut bytes = vec![0; file.length];
        spool
            .seek(SeekFrom::Start(file.offset))
            .and_then(|_| spool.read_exact(&mut bytes))
            .context("read in", &self.spool_dir)?;
        Ok(bytes)
    }

    /// Adds each key of a ConfigMap or Secret as a file in `dir`.
    pub fn add_object(
        &mut self,
        dir: &Path,
        kind: InputKind,
        content: &Content,
        format: &FileFormat,
    ) -> Result<()> {
        self.add_dir(dir);
        for key in content.files().into_keys() {
            let name = file_name(key).map_err(|error| {
                Report::new(
                    Reason::InvalidManifest,
                    format!("a key of {}: {error}", dir.display()),
                )
                .with_source(error)
            })?;
            self.add_file(
                dir.join(name),
                &format.bytes(content, key).unwrap_or_default(),
                format.mode(kind, key),
            )?;
        }
        Ok(())
    }

    /// Writes the tree as the new directory `root`, and gives the paths that must be synced.
    pub fn write(&self, root: &Path, mode: u32) -> Result<Vec<PathBuf>> {
        disk::create_dir(root, mode)?;
        for dir in &self.dirs {
            disk::create_dir(&root.join(dir), 0o755)?;
        }
        for (name, spooled) in &self.files {
            let path = root.join(name);
            let file = disk::create_file(&path, &self.bytes_of(spooled)?, spooled.mode)?;
            if self.group.is_some() {
                std::os::unix::fs::fchown(file, None, self.group)
                    .context("set the group of", &path)?;
            }
        }
        Ok(self
            .files
            .keys()
            .chain(&self.dirs)
            .map(|name| root.join(name))
            .chain([root.into()])
            .collect())
    }

    /// What would change if the tree replaced `root`.
    /// Entries at the top that `ignored` picks are left out.
    pub fn changes(
        &self,
        root: &Path,
        ignored: impl Fn(&str) -> bool,
    ) -> Result<Vec<(FileChange, PathBuf)>> {
        let mut present = BTreeMap::new();
        let mut pending = vec![PathBuf::new()];
        while let Some(dir) = pending.pop() {
            for (name, kind) in disk::list(&root.join(&dir))? {
                if dir.as_os_str().is_empty() && ignored(&name) {
                    continue;
                }
                if kind.is_dir() {
                    pending.push(dir.join(&name));
                }
                present.insert(dir.join(name), kind);
            }
        }
        let mut changes = Vec::new();
        for dir in &self.dirs {
            if !present.remove(dir).is_some_and(|kind| kind.is_dir()) {
                changes.push((FileChange::Added, dir.clone()));
            }
        }
        for (name, file) in &self.files {
            match present.remove(name) {
                None => changes.push((FileChange::Added, name.clone())),
                Some(kind) if kind.is_file() && self.is_file_at(&root.join(name), file)? => {}
                Some(_) => changes.push((FileChange::Modified, name.clone())),
            }
        }
        changes.extend(present.into_keys().map(|name| (FileChange::Removed, name)));
        changes.sort_by(|left, right| left.1.cmp(&right.1));
        Ok(changes)
    }

    pub fn is_empty(&self) -> bool {
        self.dirs.is_empty() && self.files.is_empty()
    }

    /// Whether `root` is a real directory that holds exactly this tree.
    pub fn is_at(&self, root: &Path, ignored: impl Fn(&str) -> bool) -> Result<bool> {
        let is_dir = fs::symlink_metadata(root)
            .if_present("read", root)?
            .is_some_and(|found| found.is_dir());
        Ok(is_dir && self.changes(root, ignored)?.is_empty())
    }

    fn is_file_at(&self, path: &Path, file: &SpooledFile) -> Result<bool> {
        let bytes = self.bytes_of(file)?;
        let fits = |found: fs::Metadata| {
            found.permissions().mode() & 0o7777 == file.mode
                && self.group.is_none_or(|group| group == found.gid())
        };
        Ok(fs::metadata(path).is_ok_and(fits) && fs::read(path).is_ok_and(|found| found == bytes))
    }
}

/// Makes every one of `paths` durable.
pub fn sync_all(paths: &[PathBuf]) -> Result<()> {
    let sync_each = |paths: &[PathBuf]| paths.iter().try_for_each(|path| disk::sync(path));
    if paths.len() < MIN_PARALLEL_SYNCS {
        return sync_each(paths);
    }
    std::thread::scope(|scope| {
        let start =
            |chunk| std::thread::Builder::new().spawn_scoped(scope, move || sync_each(chunk));
        let threads: Vec<_> = paths
            .chunks(paths.len().div_ceil(SYNC_THREADS))
            .map(start)
            .collect();
        for thread in threads {
            let thread = thread.map_err(|error| {
                Report::installer_failed(format!("cannot sync: {error}")).with_source(error)
            })?;
            thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        }
        Ok(())
    })
}
