//! What is reported as a Kubernetes Event.

use crate::text::one_line;

/// Something that an admin would want to see in `kubectl describe`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// Whether its type is Warning.
    pub warning: bool,
    /// What happened, in one word.
    pub reason: String,
    /// The same for people.
    pub message: String,
    /// The node that it concerns.
    pub node: Option<String>,
}

impl Event {
    /// An ordinary step.
    pub fn normal(reason: impl Into<String>, message: impl AsRef<str>) -> Self {
        Self {
            warning: false,
            reason: reason.into(),
            message: one_line(message.as_ref(), 1024),
            node: None,
        }
    }

    /// Something that went wrong.
    pub fn warning(reason: impl Into<String>, message: impl AsRef<str>) -> Self {
        Self {
            warning: true,
            ..Self::normal(reason, message)
        }
    }

    /// The same event, about `node`.
    pub fn on(self, node: &str) -> Self {
        Self {
            node: Some(node.into()),
            ..self
        }
    }

    /// Logs the event.
    pub fn log(&self) {
        if self.warning {
            tracing::warn!(node = self.node, reason = self.reason, "{}", self.message);
        } else {
            tracing::info!(node = self.node, reason = self.reason, "{}", self.message);
        }
    }
}
