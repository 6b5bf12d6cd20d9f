//! File operations that survive a power cut.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use installer_api::manifest::MAX_BYTES;
use installer_api::protocol::Report;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::Result;

pub trait Context<T> {
    /// Names the action and the path in an error.
    fn context(self, action: &str, path: &Path) -> Result<T>;
    /// The same, where a path that does not exist is no error.
    fn if_present(self, action: &str, path: &Path) -> Result<Option<T>>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: &str, path: &Path) -> Result<T> {
        self.map_err(|error| {
            let error: io::Error = error.into();
            let advice = match error.kind() {
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                    "; free some space on the node"
                }
                ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
                    "; check its owner, mode and mount"
                }
                _ => "",
            };
            Report::installer_failed(format!(
                "cannot {action} {}: {error}{advice}",
                path.display()
            ))
            .with_source(error)
        })
    }

    fn if_present(self, action: &str, path: &Path) -> Result<Option<T>> {
        match self.map_err(Into::<io::Error>::into) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            other => other.map(Some).context(action, path),
        }
    }
}

pub fn parent(path: &Path) -> &Path {
    path.parent()
        .filter(|parent| !parent.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}

/// Makes a file's content, or a directory's entries, durable.
pub fn sync(path: &Path) -> Result<()> {
    File::open(path)
        .and_then(|file| file.sync_all())
        .context("sync", path)
}

/// Makes one new directory, whatever the umask.
pub fn create_dir(path: &Path, mode: u32) -> Result<()> {
    DirBuilder::new()
        .mode(mode)
        .create(path)
        .context("create", path)?;
    fs::set_permissions(path, Permissions::from_mode(mode)).context("set the mode of", path)
}

/// Makes a directory and its parents, durably, unless they exist.
pub fn ensure_dir(path: &Path, mode: u32) -> Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    ensure_dir(parent(path), 0o755)?;
    // Another writer may have created it in the meantime.
    if let Err(error) = create_dir(path, mode)
        && !path.is_dir()
    {
        return Err(error);
    }
    sync(parent(path))
}

/// Writes one new file, whatever the umask. It is not yet durable.
pub fn create_file(path: &Path, bytes: &[u8], mode: u32) -> Result<File> {
    let mut file = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
        .context("create", path)?;
    file.write_all(bytes).context("write", path)?;
    file.set_permissions(Permissions::from_mode(mode))
        .context("set the mode of", path)?;
    Ok(file)
}

/// Reads a regular file, up to one byte past the limit for a manifest.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    if !fs::metadata(path)
        .if_present("read", path)?
        .is_some_and(|metadata| metadata.is_file())
    {
        return Ok(None);
    }
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
    Ok(read.if_present("read", path)?.map(|_| bytes))
}

/// A directory's entries in order, each with its own type: a symlink is not followed.
pub fn list(dir: &Path) -> Result<Vec<(String, fs::FileType)>> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(dir)
        .if_present("list", dir)?
        .into_iter()
        .flatten()
    {
        let entry = entry.context("list", dir)?;
        entries.push((
            entry.file_name().to_string_lossy().into_owned(),
            entry.file_type().context("list", dir)?,
        ));
    }
    entries.sort_by(|left, right| left.0.cmp(&right.0));
    Ok(entries)
}

/// Removes a file, a symlink or a whole directory, if it is there. No symlink is followed.
pub fn remove(path: &Path) -> Result<()> {
    match fs::symlink_metadata(path).if_present("remove", path)? {
        Some(metadata) if metadata.is_dir() => fs::remove_dir_all(path).context("remove", path),
        Some(_) => fs::remove_file(path).context("remove", path),
        None => Ok(()),
    }
}

/// Puts the directory `staged` at `path` in one step. What was there is left at `staged`.
pub fn swap_in(staged: &Path, path: &Path) -> Result<()> {
    match fs::symlink_metadata(path).if_present("replace", path)? {
        Some(_) => {
            renameat_with(CWD, staged, CWD, path, RenameFlags::EXCHANGE).context("replace", path)
        }
        None => fs::rename(staged, path).context("create", path),
    }
}

/// A path for unfinished work, which only the holder of a lock uses. It is removed on drop.
pub struct Scratch(PathBuf);

impl Scratch {
    /// Claims `path`, clearing whatever a killed run left there.
    pub fn claim(path: PathBuf) -> Result<Self> {
        remove(&path)?;
        Ok(Self(path))
    }

    /// The same, as an empty private directory.
    pub fn dir(path: PathBuf) -> Result<Self> {
        let scratch = Self::claim(path)?;
        create_dir(&scratch.0, 0o700)?;
        Ok(scratch)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Err(error) = remove(&self.0) {
            tracing::warn!("{}", error.message);
        }
    }
}

/// A file or symlink that is durable, and not yet in place. Its name begins with a dot, so the kubelet
/// ignores it.
pub struct Staged {
    scratch: Scratch,
    path: PathBuf,
}

impl Staged {
    /// `writer` tells apart writers of one directory that hold different locks.
    fn claim(path: &Path, writer: &str) -> Result<Self> {
        let name = installer_api::text::short_hash(path.as_os_str().as_encoded_bytes());
        let scratch = Scratch::claim(parent(path).join(format!(".staged-{writer}-{name}")))?;
        Ok(Self {
            scratch,
            path: path.into(),
        })
    }

    pub fn file(path: &Path, bytes: &[u8], writer: &str) -> Result<Self> {
        let staged = Self::claim(path, writer)?;
        create_file(staged.scratch.path(), bytes, 0o600)?
            .sync_all()
            .context("sync", staged.scratch.path())?;
        Ok(staged)
    }

    pub fn symlink(path: &Path, target: &Path, writer: &str) -> Result<Self> {
        let staged = Self::claim(path, writer)?;
        std::os::unix::fs::symlink(target, staged.scratch.path()).context("create", path)?;
        sync(parent(path))?;
        Ok(staged)
    }

    /// Renames it into place, durably.
    pub fn publish(self) -> Result<()> {
        self.rename(RenameFlags::empty())
    }

    /// The same, unless something has appeared there meanwhile.
    pub fn publish_new(self) -> Result<()> {
        self.rename(RenameFlags::NOREPLACE)
    }

    fn rename(self, flags: RenameFlags) -> Result<()> {
        renameat_with(CWD, self.scratch.path(), CWD, &self.path, flags)
            .context("put in place", &self.path)?;
        sync(parent(&self.path))
    }
}
