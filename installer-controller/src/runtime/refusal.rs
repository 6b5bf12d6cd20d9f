//! Finding the event in which a kubelet says that it lacks the resources for a static pod.

use installer_api::Time;
use installer_api::client::{Api, ApiError};
use installer_api::text::one_line;
use k8s_openapi::api::core::v1::Event;
use kube::api::ListParams;

/// The kubelet's reasons for that begin with one of these.
const REASONS: [&str; 4] = [
    "OutOf",
    "UnexpectedAdmissionError",
    "TopologyAffinityError",
    "SMTAlignmentError",
];

/// The message of a refusal of the pod `name`, if the API server has stored one at or after `since`.
pub async fn find(
    api: &Api,
    namespace: &str,
    name: &str,
    since: Time,
) -> Result<Option<String>, ApiError> {
    let fields = format!("involvedObject.name={name},source=kubelet,type=Warning");
    let params = ListParams::default().fields(&fields);
    let events = api.namespaced::<Event>(namespace).list(&params).await?;
    let is_refusal = |event: &Event| {
        let reason = event.reason.as_deref().unwrap_or_default();
        let created = event.metadata.creation_timestamp.as_ref();
        REASONS.iter().any(|prefix| reason.starts_with(prefix))
            && created.is_some_and(|created| created.0.as_second() >= since.timestamp())
    };
    let refusal = events.into_iter().find(is_refusal);
    Ok(refusal.map(|event| one_line(&event.message.unwrap_or_default(), 500)))
}
