//! Recording Kubernetes Events.
//!
//! kube's `Recorder` is not used. For six minutes it folds events with one reason into the first of
//! them, which would lose every later node's message.

use std::time::Duration;

use k8s_openapi::api::core::v1::{self, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::core::ObjectMeta;

use super::Api;
use crate::resource::Event;

/// An event is not worth delaying an installer's exit or a certificate for.
const TIMEOUT: Duration = Duration::from_secs(5);

impl Api {
    /// Stores an event. Nothing depends on events, so a failure is only logged.
    pub async fn record_event(&self, event: &Event, object: &ObjectReference, component: &str) {
        let now = Time(Timestamp::now());
        let stored = v1::Event {
            metadata: ObjectMeta {
                generate_name: Some(format!("{component}-")),
                ..ObjectMeta::default()
            },
            involved_object: object.clone(),
            type_: Some(if event.warning { "Warning" } else { "Normal" }.into()),
            reason: Some(event.reason.clone()),
            message: Some(event.message.clone()),
            source: Some(EventSource {
                component: Some(component.into()),
                host: None,
            }),
            first_timestamp: Some(now.clone()),
            last_timestamp: Some(now),
            count: Some(1),
            ..v1::Event::default()
        };
        let namespace = object.namespace.as_deref().unwrap_or("default");
        let events = self.with_strict_timeout(TIMEOUT).namespaced(namespace);
        if let Err(error) = events.create(&stored).await {
            tracing::warn!("cannot record the event {}: {error}", event.reason);
        }
    }
}

/// A reference to an object of the core group.
pub fn object_reference(
    kind: &str,
    namespace: &str,
    name: &str,
    uid: Option<&str>,
) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".into()),
        kind: Some(kind.into()),
        namespace: Some(namespace.into()),
        name: Some(name.into()),
        uid: uid.map(str::to_owned),
        ..Default::default()
    }
}
