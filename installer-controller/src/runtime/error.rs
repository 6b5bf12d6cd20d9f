//! How the controller and its requests can fail.

use std::io;
use std::net::SocketAddr;

use installer_api::BoxError;
use installer_api::client::{ApiError, ConnectError};
use tokio::task::JoinError;

use crate::plan::DegradedCause;

/// Why a controller stopped, other than by a signal.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No API client could be made.
    #[error(transparent)]
    Connect(#[from] ConnectError),
    /// The `--listen` address cannot be used.
    #[error(
        "cannot listen on {0}: {1}; stop what uses that port, or pass another --listen address"
    )]
    Listen(SocketAddr, #[source] io::Error),
    /// The server for probes and metrics has failed.
    #[error("the probe server failed: {0}")]
    Serve(#[source] io::Error),
    /// The signal handlers cannot be set up.
    #[error("cannot handle signals: {0}")]
    Signals(#[source] io::Error),
    /// The lock file cannot be opened.
    #[error("cannot use --lock-dir: {0}")]
    LockDir(#[source] io::Error),
    /// Another process holds the lease, or it could not be renewed in time.
    #[error("lost the lease: another process took it, or the API server was away for too long")]
    LeaseLost,
    /// A task given to `while_leading` has failed.
    #[error("a task failed: {0}")]
    TaskFailed(#[source] BoxError),
    /// A task or a hook has panicked.
    #[error("a task failed: {0}")]
    TaskPanicked(#[source] JoinError),
}

impl From<ApiError> for DegradedCause {
    fn from(error: ApiError) -> Self {
        match error.code() {
            Some(401 | 403) => Self::Forbidden(error.to_string()),
            Some(400 | 413 | 422) => Self::Rejected(error.to_string()),
            _ => Self::ApiError(error.to_string()),
        }
    }
}
