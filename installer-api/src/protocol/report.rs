//! What a pod on the node tells the controller, through its termination message.

use std::error::Error;
use std::fmt;
use std::sync::Arc;

use crate::resource::Reason;
use crate::text::one_line;

/// What a report with [`Reason::Unchanged`] has in place of a digest, if no installer wrote the manifest.
pub const UNMANAGED: &str = "unmanaged";

/// A failure on a node, written as `Reason: message`.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason}: {message}")]
pub struct Report {
    /// What kind of failure it is.
    pub reason: Reason,
    /// The object, the cause and what to do, on one line.
    pub message: String,
    #[source]
    source: Option<Arc<dyn Error + Send + Sync>>,
}

impl Report {
    /// A report whose message is made one short line.
    pub fn new(reason: Reason, message: impl fmt::Display) -> Self {
        Self {
            reason,
            message: one_line(&message.to_string(), 800),
            source: None,
        }
    }

    /// A failure of the installer itself.
    pub fn installer_failed(message: impl fmt::Display) -> Self {
        Self::new(Reason::InstallerFailed, message)
    }

    /// A report whose message is that of `error`, which it keeps as its source.
    pub fn from_error(reason: Reason, error: impl Error + Send + Sync + 'static) -> Self {
        Self::new(reason, &error).with_source(error)
    }

    /// The same report, with the error that caused it.
    pub fn with_source(self, source: impl Error + Send + Sync + 'static) -> Self {
        Self {
            source: Some(Arc::new(source)),
            ..self
        }
    }

    /// Reads a termination message. Text in any other form is a plain installer failure.
    pub fn parse(text: &str) -> Self {
        if let Some((name, message)) = text.split_once(": ")
            && let Some(reason) = Reason::parse(name)
        {
            return Self::new(reason, message);
        }
        Self::installer_failed(text)
    }
}

/// The source does not travel in a termination message, so it is not compared.
impl PartialEq for Report {
    fn eq(&self, other: &Self) -> bool {
        (self.reason, &self.message) == (other.reason, &other.message)
    }
}

impl Eq for Report {}
