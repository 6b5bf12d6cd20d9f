//! Kubernetes Events.

use chrono::{SecondsFormat, Utc};
use k8s_openapi::api::core::v1::ObjectReference;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::client::{Api, core_path};
use crate::text::one_line;

/// Something that an admin would want to see in `kubectl describe`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// Whether it is trouble.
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
        Self { warning: false, reason: reason.into(), message: one_line(message.as_ref(), 1024), node: None }
    }

    /// Trouble.
    pub fn warning(reason: impl Into<String>, message: impl AsRef<str>) -> Self {
        Self { warning: true, ..Self::normal(reason, message) }
    }

    /// The same event, about `node`.
    pub fn on(self, node: &str) -> Self {
        Self { node: Some(node.into()), ..self }
    }

    /// Logs the event.
    pub fn log(&self) {
        if self.warning {
            tracing::warn!(node = self.node, reason = self.reason, "{}", self.message);
        } else {
            tracing::info!(node = self.node, reason = self.reason, "{}", self.message);
        }
    }

    /// Stores the event. Nothing depends on events, so a failure is only logged.
    pub async fn post(&self, api: &Api, about: &ObjectReference, component: &str) {
        let now = Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true);
        let event = json!({
            "metadata": { "generateName": format!("{component}-") },
            "involvedObject": about,
            "type": if self.warning { "Warning" } else { "Normal" },
            "reason": self.reason,
            "message": self.message,
            "source": { "component": component },
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        let path = core_path(about.namespace.as_deref().unwrap_or("default"), "events");
        if let Err(error) = api.create::<IgnoredAny>(&path, &event).await {
            tracing::warn!("cannot record the event {}: {error}", self.reason);
        }
    }
}

/// A reference to an object of the core group.
pub fn about(kind: &str, namespace: &str, name: &str, uid: Option<&str>) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".into()),
        kind: Some(kind.into()),
        namespace: Some(namespace.into()),
        name: Some(name.into()),
        uid: uid.map(str::to_owned),
        ..Default::default()
    }
}
