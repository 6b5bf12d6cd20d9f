//! The few fields of the API server's replies that are read. The rest is skipped while parsing.

use installer_api::Time;
use installer_api::names::{self, annotation};
use installer_api::order::InstallId;
use kube::core::{Object, ObjectMeta};
use serde::Deserialize;

use crate::plan::{Node, Phase, Pod};

pub type WireNode = Object<NodeSpec, NodeStatus>;
pub type WirePod = Object<PodSpec, PodStatus>;

/// The reply to a write.
#[derive(Default, Deserialize)]
pub struct Written {
    #[serde(default)]
    pub metadata: ObjectMeta,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    unschedulable: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    conditions: Vec<Condition>,
    addresses: Vec<Address>,
    images: Vec<Image>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    r#type: String,
    status: String,
    last_transition_time: Option<Time>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Address {
    r#type: String,
    address: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Image {
    names: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    node_name: String,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Container {
    image: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    phase: Phase,
    message: String,
    #[serde(rename = "podIP")]
    pod_ip: String,
    conditions: Vec<Condition>,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    name: String,
    state: State,
    last_state: State,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct State {
    waiting: Option<Detail>,
    terminated: Option<Detail>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Detail {
    reason: String,
    message: String,
    exit_code: i32,
}

fn holds<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.r#type == kind && condition.status == "True")
}

/// k8s-openapi tells time with jiff, and the rest of this project with chrono.
fn to_chrono(time: &k8s_openapi::apimachinery::pkg::apis::meta::v1::Time) -> Option<Time> {
    Time::from_timestamp_millis(time.0.as_millisecond())
}

pub fn node(WireNode { metadata, spec, status, .. }: WireNode) -> Node {
    let status = status.unwrap_or_default();
    let internal = status.addresses.iter().find(|address| address.r#type == "InternalIP");
    Node {
        uid: metadata.uid.unwrap_or_default(),
        created: metadata.creation_timestamp.as_ref().and_then(to_chrono),
        labels: metadata.labels.unwrap_or_default(),
        ready: holds(&status.conditions, "Ready").is_some(),
        unschedulable: spec.unschedulable,
        address: internal.and_then(|address| address.address.parse().ok()),
        images: status.images.iter().flat_map(|image| image.names.iter().flatten()).map(String::as_str).collect(),
    }
}

/// The pod with its node's name, if it is a mirror pod or may be one of ours.
pub fn pod(WirePod { metadata, spec, status, .. }: WirePod) -> Option<(String, Pod)> {
    let (labels, mut annotations) = (metadata.labels.unwrap_or_default(), metadata.annotations.unwrap_or_default());
    let is_mirror = annotations.contains_key(annotation::MIRROR);
    if !is_mirror && !labels.get("app").is_some_and(|app| app == "installer" || app == "uninstaller") {
        return None;
    }
    let status = status.unwrap_or_default();
    let ready_since = holds(&status.conditions, "Ready").map(|ready| ready.last_transition_time.unwrap_or_default());
    let containers = || status.init_container_statuses.iter().chain(&status.container_statuses);
    let is_routine =
        |waiting: &&Detail| matches!(waiting.reason.as_str(), "" | "ContainerCreating" | "PodInitializing");
    let stuck =
        containers().filter_map(|container| container.state.waiting.as_ref()).find(|waiting| !is_routine(waiting));
    let refusal = (!status.message.is_empty()).then(|| ("kubelet".to_owned(), status.message.clone()));
    let fallback_for = annotations.get(annotation::FALLBACK_FOR).and_then(|revision| names::number(revision));
    let pod = Pod {
        name: metadata.name?,
        uid: metadata.uid?,
        created: metadata.creation_timestamp.as_ref().and_then(to_chrono),
        is_mirror,
        deleting: metadata.deletion_timestamp.is_some(),
        owner_uid: metadata.owner_references.into_iter().flatten().next().map(|owner| owner.uid),
        node_uid: annotations.remove(annotation::NODE_UID),
        install: annotations.get(annotation::INSTALL).and_then(|stamp| InstallId::parse(stamp)),
        revision: labels.get(names::REVISION_LABEL).and_then(|label| names::number(label)),
        fallback: fallback_for
            .map(|failed| (failed, annotations.remove(annotation::FALLBACK_MESSAGE).unwrap_or_default())),
        monitored: annotations.contains_key(annotation::MONITORED),
        phase: status.phase,
        ready_since,
        initialized: !status.init_container_statuses.is_empty() && holds(&status.conditions, "Initialized").is_some(),
        stuck: stuck.map(|waiting| (waiting.reason.clone(), waiting.message.clone())),
        last_words: containers().find_map(last_words).or(refusal),
        images: spec
            .containers
            .iter()
            .chain(&spec.init_containers)
            .filter(|_| is_mirror && ready_since.is_some())
            .map(|container| container.image.as_str())
            .collect(),
        address: status.pod_ip.parse().ok(),
    };
    Some((spec.node_name, pod))
}

fn last_words(container: &ContainerStatus) -> Option<(String, String)> {
    let ended = container.state.terminated.as_ref().or(container.last_state.terminated.as_ref())?;
    // A log's end says more than its start.
    let message = ended.message.trim();
    let words = match &message[message.ceil_char_boundary(message.len().saturating_sub(900))..] {
        "" if ended.exit_code == 0 => return None,
        "" => format!("{} with exit code {}", ended.reason, ended.exit_code),
        end => end.to_owned(),
    };
    Some((container.name.clone(), words))
}
