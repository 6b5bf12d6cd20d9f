//! How a request can fail.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use crate::BoxError;
use crate::protocol::Report;
use crate::resource::Reason;

/// A request that did not succeed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{request}: {source}")]
pub struct ApiError {
    /// The method and path.
    pub request: String,
    /// What went wrong.
    pub source: ApiFailure,
}

/// What went wrong with a request.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ApiFailure {
    /// The API server answered with an error.
    #[error("{}", .0.message)]
    Status(#[source] Arc<kube::core::Status>),
    /// The request could not be built, for example from a name that is not valid in a URL.
    #[error("{0}")]
    InvalidRequest(#[source] Arc<kube::core::request::Error>),
    /// No reply arrived.
    #[error("{}", root_cause(.0.as_ref()))]
    Transport(#[source] Arc<dyn Error + Send + Sync>),
    /// The reply cannot be parsed. The parser's error is dropped, because it can quote a Secret.
    #[error("the reply has an unexpected form at column {column}")]
    UnexpectedReply {
        /// Where parsing stopped.
        column: usize,
    },
}

impl From<kube::Error> for ApiFailure {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Status(status.into()),
            kube::Error::SerdeError(error) => Self::UnexpectedReply {
                column: error.column(),
            },
            other => Self::Transport(Arc::new(other)),
        }
    }
}

impl ApiError {
    /// The HTTP status, if the server answered with an error.
    pub fn code(&self) -> Option<u16> {
        match &self.source {
            ApiFailure::Status(status) => Some(status.code),
            _ => None,
        }
    }

    /// The object had changed, or already existed.
    pub fn is_conflict(&self) -> bool {
        self.code() == Some(409)
    }

    /// The object does not exist.
    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    /// The client lacks a right, or admission refused the object.
    pub fn is_forbidden(&self) -> bool {
        self.code() == Some(403)
    }

    /// The same request may well succeed in a moment.
    pub fn is_transient(&self) -> bool {
        match &self.source {
            ApiFailure::Status(status) => matches!(status.code, 408 | 429 | 500..),
            ApiFailure::Transport(_) => true,
            ApiFailure::InvalidRequest(_) | ApiFailure::UnexpectedReply { .. } => false,
        }
    }
}

/// The outer errors of a failed connection only name the libraries that it passed through.
fn root_cause(error: &dyn Error) -> String {
    match error.source() {
        Some(source) => root_cause(source),
        None => error.to_string(),
    }
}

/// A request passed its deadline.
#[derive(Debug, thiserror::Error)]
#[error("no reply in {0:?}")]
pub(super) struct TimedOut(pub Duration);

/// No client could be made.
#[derive(Debug, thiserror::Error)]
#[error(
    "cannot configure the API client: {0}; pass --kubeconfig, or run in a pod with a service account"
)]
pub struct ConnectError(#[from] BoxError);

impl From<ApiError> for Report {
    fn from(error: ApiError) -> Self {
        Self::from_error(Reason::InstallerFailed, error)
    }
}

impl From<ConnectError> for Report {
    fn from(error: ConnectError) -> Self {
        Self::from_error(Reason::InstallerFailed, error)
    }
}
