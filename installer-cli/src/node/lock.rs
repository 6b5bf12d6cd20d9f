//! The locks between the writers of a node's files.

use std::fs::{File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use super::disk::{Context, ensure_dir, parent};
use crate::Result;

/// An exclusive flock, held until it is dropped or the process ends.
pub struct Lock {
    _file: File,
}

impl Lock {
    pub async fn take(path: &Path) -> Result<Self> {
        ensure_dir(parent(path), 0o755)?;
        // Reading a file is enough to flock it, so nobody else may read this one.
        let file = OpenOptions::new()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(path)
            .context("open the lock", path)?;
        match file.try_lock() {
            Ok(()) => return Ok(Self { _file: file }),
            Err(TryLockError::WouldBlock) => {
                tracing::info!("waiting for the lock {}", path.display())
            }
            Err(TryLockError::Error(error)) => return Err(error).context("lock", path),
        }
        // This is a plain thread, because tokio waits for its blocking tasks before it lets the process exit.
        let (sender, receiver) = tokio::sync::oneshot::channel();
        std::thread::Builder::new()
            .spawn(move || sender.send(file.lock().map(|()| file)))
            .context("lock", path)?;
        let file = receiver
            .await
            .map_err(io::Error::other)
            .flatten()
            .context("lock", path)?;
        Ok(Self { _file: file })
    }
}
