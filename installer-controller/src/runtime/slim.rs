//! Nodes and pods as the API server sends them, with only the fields that plans need. The rest is
//! skipped while parsing.

use std::time::Duration;

use installer_api::Time;
use installer_api::protocol::{InstallId, annotation, names};
use installer_api::resource::NodeField;
use installer_api::text::{canonical_number, one_line};
use kube::core::Object;
use serde::Deserialize;

use crate::plan::{Fallback, Images, Node, Pod, PodPhase, Termination, Waiting};

pub type ApiNode = Object<NodeSpec, NodeStatus>;
pub type ApiPod = Object<PodSpec, PodStatus>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    unschedulable: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    node_info: NodeInfo,
    conditions: Vec<Condition>,
    addresses: Vec<Address>,
    images: Vec<Image>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct NodeInfo {
    #[serde(rename = "bootID")]
    boot_id: String,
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
    priority_class_name: String,
    termination_grace_period_seconds: Option<i64>,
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
    phase: PodPhase,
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
    restart_count: u32,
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

fn true_condition<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions
        .iter()
        .find(|condition| condition.r#type == kind && condition.status == "True")
}

/// k8s-openapi tells time with jiff, and the rest of this project with chrono.
fn to_chrono(time: &k8s_openapi::apimachinery::pkg::apis::meta::v1::Time) -> Option<Time> {
    Time::from_timestamp_millis(time.0.as_millisecond())
}

pub fn node(
    ApiNode {
        metadata,
        spec,
        status,
        ..
    }: ApiNode,
) -> Node {
    let status = status.unwrap_or_default();
    let listed = status.addresses.iter();
    let addresses = NodeField::first_addresses(
        listed.map(|entry| (entry.r#type.as_str(), entry.address.as_str())),
    );
    Node {
        uid: metadata.uid.unwrap_or_default(),
        created: metadata.creation_timestamp.as_ref().and_then(to_chrono),
        labels: metadata.labels.unwrap_or_default(),
        ready: true_condition(&status.conditions, "Ready").is_some(),
        boot_id: status.node_info.boot_id,
        unschedulable: spec.unschedulable,
        address: addresses
            .get(&NodeField::InternalIP)
            .and_then(|address| address.parse().ok()),
        addresses,
        annotations: metadata.annotations.unwrap_or_default(),
        images: status
            .images
            .iter()
            .flat_map(|image| image.names.iter().flatten())
            .map(String::as_str)
            .collect(),
    }
}

/// The pod with its node's name, if it is a mirror pod or may be one of ours.
pub fn pod(
    ApiPod {
        metadata,
        spec,
        status,
        ..
    }: ApiPod,
) -> Option<(String, Pod)> {
    let labels = metadata.labels.unwrap_or_default();
    let mut annotations = metadata.annotations.unwrap_or_default();
    let is_mirror = annotations.contains_key(annotation::MIRROR);
    if !is_mirror
        && !labels
            .get("app")
            .is_some_and(|app| app == "installer" || app == "uninstaller")
    {
        return None;
    }
    let status = status.unwrap_or_default();
    let ready_since = true_condition(&status.conditions, "Ready")
        .map(|ready| ready.last_transition_time.unwrap_or_default());
    let containers = || {
        status
            .init_container_statuses
            .iter()
            .chain(&status.container_statuses)
    };
    let is_routine = |waiting: &&Detail| {
        matches!(
            waiting.reason.as_str(),
            "" | "ContainerCreating" | "PodInitializing"
        )
    };
    let waiting = containers()
        .filter_map(|container| container.state.waiting.as_ref())
        .find(|waiting| !is_routine(waiting));
    let name = metadata.name?;
    let is_ours = !is_mirror || names::is_monitor_mirror(&name);
    let init_containers = status
        .init_container_statuses
        .iter()
        .map(|container| (container, true));
    let main_containers = status
        .container_statuses
        .iter()
        .map(|container| (container, false));
    let all_containers = init_containers.chain(main_containers);
    let mut exits = 0;
    let mut is_crashed = false;
    let mut termination = None;
    for (container, is_init) in all_containers {
        let is_down = container.is_down(is_init);
        exits = exits.max(container.restart_count.saturating_add(is_down.into()));
        if termination.is_none() || (is_down && !is_crashed) {
            let is_report = is_ours && (!is_mirror || container.name == "startup-monitor");
            termination = container.termination(is_down, is_report).or(termination);
        }
        is_crashed |= is_down;
    }
    let is_refused =
        status.phase == PodPhase::Failed && status.message.starts_with("Pod was rejected");
    if is_refused || (termination.is_none() && !status.message.is_empty()) {
        termination = Some(Termination {
            container: "kubelet".into(),
            message: status.message.clone(),
        });
    }
    let refusal = if is_refused {
        Some(status.message.clone())
    } else {
        annotations.remove(annotation::REFUSAL)
    };
    // Only a Ready pod proves that the node has its images.
    let mut images = Images::default();
    if is_mirror && ready_since.is_some() {
        images = spec
            .containers
            .iter()
            .chain(&spec.init_containers)
            .map(|container| container.image.as_str())
            .collect();
    }
    let seconds = |count: i64| {
        u32::try_from(count)
            .ok()
            .map(|count| Duration::from_secs(count.into()))
    };
    let old_grace_period = annotations
        .get(annotation::OLD_GRACE_PERIOD)
        .and_then(|text| seconds(text.parse().ok()?));
    let fallback_for = annotations
        .get(annotation::FALLBACK_FOR)
        .and_then(|revision| canonical_number(revision));
    let pod = Pod {
        name,
        uid: metadata.uid?,
        created: metadata.creation_timestamp.as_ref().and_then(to_chrono),
        is_mirror,
        deleting: metadata.deletion_timestamp.is_some(),
        owner_uid: metadata
            .owner_references
            .into_iter()
            .flatten()
            .next()
            .map(|owner| owner.uid),
        node_uid: annotations.remove(annotation::NODE_UID),
        install: annotations
            .get(annotation::INSTALL)
            .and_then(|id| InstallId::parse(id)),
        digest: annotations
            .remove(annotation::DIGEST)
            .or_else(|| annotations.remove(annotation::MIRROR)),
        installer_image: annotations.remove(annotation::INSTALLER_IMAGE),
        revision: labels
            .get(names::REVISION_LABEL)
            .and_then(|label| canonical_number(label)),
        fallback: fallback_for.map(|revision| Fallback {
            revision,
            message: annotations
                .remove(annotation::FALLBACK_MESSAGE)
                .unwrap_or_default(),
            is_by_hand: annotations
                .get(annotation::FALLBACK_REASON)
                .is_some_and(|reason| reason == annotation::RESTORED_BY_HAND),
        }),
        monitored: annotations.contains_key(annotation::MONITORED),
        is_critical: matches!(
            spec.priority_class_name.as_str(),
            "system-node-critical" | "system-cluster-critical"
        ),
        phase: status.phase,
        refusal,
        exits,
        is_crashed,
        ready_since,
        initialized: !status.init_container_statuses.is_empty()
            && true_condition(&status.conditions, "Initialized").is_some(),
        waiting: waiting.map(|waiting| Waiting {
            reason: waiting.reason.clone(),
            message: waiting.message.clone(),
        }),
        termination,
        grace_period: spec.termination_grace_period_seconds.and_then(seconds),
        old_grace_period,
        images,
        address: status.pod_ip.parse().ok(),
    };
    Some((spec.node_name, pod))
}

impl ContainerStatus {
    /// Whether it has exited and has not been started again. An init container is meant to end, if it ends well.
    fn is_down(&self, is_init: bool) -> bool {
        let ended = match &self.state {
            State {
                terminated: Some(ended),
                ..
            } => Some(ended),
            State {
                waiting: Some(_), ..
            } => self.last_state.terminated.as_ref(),
            _ => None,
        };
        ended.is_some_and(|ended| !is_init || ended.exit_code != 0)
    }

    /// How it last ended. Its message is read only if it `is_report` of one of our own containers,
    /// since a static pod's may hold a Secret.
    fn termination(&self, is_down: bool, is_report: bool) -> Option<Termination> {
        let ended = self
            .state
            .terminated
            .as_ref()
            .or(self.last_state.terminated.as_ref())?;
        let text = ended.message.trim();
        let exit = format!("{} with exit code {}", ended.reason, ended.exit_code);
        let message = if is_report && !text.is_empty() {
            // It may be the tail of a log, whose end says the most.
            text[text.ceil_char_boundary(text.len().saturating_sub(900))..].to_owned()
        } else if ended.exit_code == 0 && (is_report || !is_down) {
            return None;
        } else if ended.reason == "StartError" {
            // The container never ran, so this is the runtime's message.
            format!("{exit}: {}", one_line(text, 400))
        } else {
            exit
        };
        Some(Termination {
            container: self.name.clone(),
            message,
        })
    }
}

#[cfg(test)]
mod tests {

    use serde_json::{Value, json};

    use super::*;

    fn slim(metadata: Value, status: Value) -> Option<Pod> {
        let spec = json!({"nodeName": "a", "terminationGracePeriodSeconds": 600, "containers": [{"image": "web:1"}]});
        let mut object = json!({"metadata": metadata, "spec": spec, "status": status});
        object["metadata"]["name"] = "web-a".into();
        object["metadata"]["uid"] = "u".into();
        Some(pod(serde_json::from_value(object).unwrap())?.1)
    }

    fn mirror(status: Value) -> Pod {
        slim(
            json!({"annotations": {annotation::MIRROR: "x", annotation::INSTALL: "r.2"}}),
            status,
        )
        .unwrap()
    }

    #[test]
    fn only_mirror_pods_and_our_own_are_kept() {
        assert!(slim(json!({"labels": {"app": "shop"}}), json!({})).is_none());
        let installer = json!({"labels": {"app": "installer"}, "annotations": {annotation::OLD_GRACE_PERIOD: "45"}});
        assert_eq!(
            slim(installer, json!({})).unwrap().old_grace_period,
            Some(Duration::from_secs(45))
        );
    }

    #[test]
    fn a_ready_mirror_pod_proves_its_images() {
        let ready = mirror(
            json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}),
        );
        assert!(ready.ready_since.is_some() && ready.images.contains("web:1"));
        assert_eq!(
            (ready.install.unwrap().attempt, ready.grace_period),
            (2, Some(Duration::from_secs(600)))
        );
        let unready = mirror(
            json!({"phase": "Unknown", "conditions": [{"type": "Ready", "status": "False"}]}),
        );
        assert!(
            unready.ready_since.is_none()
                && !unready.images.contains("web:1")
                && unready.phase == PodPhase::Pending
        );
    }

    #[test]
    fn a_pod_that_does_not_run_says_why() {
        let cause =
            |container: Value| mirror(json!({"containerStatuses": [container]})).failure_message();
        assert_eq!(
            cause(json!({"name": "web", "state": {"waiting": {"reason": "ContainerCreating"}}})),
            None
        );
        let pull = json!({"name": "web", "state": {"waiting": {"reason": "ErrImagePull", "message": "not found"}}});
        assert_eq!(cause(pull).unwrap(), "ErrImagePull: not found");
        let killed = json!({"name": "web", "lastState": {"terminated": {"reason": "OOMKilled", "exitCode": 137}}});
        assert_eq!(cause(killed).unwrap(), "web: OOMKilled with exit code 137");
        assert_eq!(
            mirror(json!({"phase": "Failed", "message": "no cpu"}))
                .failure_message()
                .unwrap(),
            "kubelet: no cpu"
        );
    }

    #[test]
    fn a_static_pods_exits_are_counted_and_its_output_is_never_read() {
        let ended =
            json!({"terminated": {"reason": "Error", "exitCode": 2, "message": "PASSWORD=x"}});
        let seen = |list: &str, state: &Value| {
            let pod = mirror(
                json!({list: [{"name": "web", "restartCount": 1, "state": state, "lastState": ended}]}),
            );
            (pod.exits, pod.is_crashed, pod.failure_message())
        };
        let cause = Some("web: Error with exit code 2".to_owned());
        assert_eq!(seen("containerStatuses", &ended), (2, true, cause.clone()));
        assert_eq!(
            seen(
                "containerStatuses",
                &json!({"waiting": {"reason": "CrashLoopBackOff"}})
            ),
            (2, true, cause.clone())
        );
        assert_eq!(
            seen("containerStatuses", &json!({"running": {}})),
            (1, false, cause)
        );
        assert_eq!(
            seen(
                "initContainerStatuses",
                &json!({"terminated": {"exitCode": 0}})
            ),
            (1, false, None)
        );
    }
}
