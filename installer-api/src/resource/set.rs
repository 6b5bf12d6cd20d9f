//! The `StaticPodSet` resource.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::{CustomResource, CustomResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Status, Variable};
use crate::Revision;
use crate::text::{DurationError, duration};

/// Runs one static pod on each selected node, and rolls changes out in numbered revisions.
#[derive(Clone, Debug, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "staticpod.dev",
    version = "v1alpha1",
    kind = "StaticPodSet",
    namespaced,
    shortname = "sps"
)]
#[kube(
    status = "Status",
    doc = "A static pod, rolled out over nodes in numbered revisions."
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.manifestName) == has(oldSelf.manifestName) && (!has(self.manifestName) || self.manifestName == oldSelf.manifestName)",
    "message": "manifestName cannot change, since two files would then name one pod",
}]))]
pub struct StaticPodSetSpec {
    /// The nodes that run the pod, by their labels.
    pub node_selector: LabelSelector,
    /// The pod, as in a DaemonSet. Its configMap and secret volumes are copied with each revision and mounted from the node's disk. It may refer to no other API object.
    #[schemars(schema_with = "free_form")]
    pub template: Map<String, Value>,
    /// Values that differ from node to node. $(NAME) is replaced by the node's value in any string of the template.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 200), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub variables: Vec<Variable>,
    /// The names of the template's configMap volumes in whose files the variables are replaced too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rendered_volumes: Vec<String>,
    /// How many nodes may be unavailable at once: a number, or a percentage, which rounds down to no less than 1.
    #[serde(default = "one")]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "type(self) == int ? self >= 1 : self.matches('^([1-9][0-9]?|100)%$')",
        "message": "must be at least 1, or a percentage from 1% to 100%",
    }]))]
    pub max_unavailable: IntOrString,
    /// How long the template and its inputs must stay unchanged before a revision is created from them. 0 creates one for each change, and also turns off the rate limit for a busy input.
    #[serde(default = "default_debounce")]
    #[schemars(range(min = 0, max = 3600))]
    pub debounce_seconds: i32,
    /// How the first node proves a revision before the others get it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub canary: Option<Canary>,
    /// How long after its rollout a revision that starts to fail is still rolled back on every node.
    #[serde(default = "default_probation")]
    #[schemars(range(min = 0))]
    pub probation_seconds: i32,
    /// How long a new pod must stay Ready before its node is done. The default is 0, or 10 if a container has no readiness probe.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub min_ready_seconds: Option<i32>,
    /// How long the installer may take, and how long the new pod may take after the old one's grace period.
    #[serde(default = "default_deadline")]
    #[schemars(range(min = 1))]
    pub progress_deadline_seconds: i32,
    /// What a node does when its new pod crashes again and again, is refused by the kubelet or misses the deadline. Fallback returns to the last good revision, and Halt leaves the pod. Auto falls back, unless an image changed and the pod has a writable hostPath.
    #[serde(default)]
    pub on_failure: OnFailure,
    /// Whether the node checks a new pod and falls back by itself, with no API server. The default is true for a system-node-critical or system-cluster-critical pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub startup_monitor: Option<bool>,
    /// A port of the pod on each node's address. Just before it replaces a pod, the installer connects to the others, and gives way if too many are down.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 65535))]
    pub peer_port: Option<i32>,
    /// Nodes that the rollout goes on without while they are unreachable. Each catches up when it returns.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skip_unreachable_nodes: Vec<String>,
    /// The delay after a failed installer: min(initial × factor^failures, max).
    #[serde(default)]
    pub backoff: Backoff,
    /// Start no further node.
    #[serde(default)]
    pub paused: bool,
    /// Run this earlier revision's pod and files, under a new number, instead of following the template and its inputs.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub pinned_revision: Option<Revision>,
    /// Change this to restart the pod on every node.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub force_redeployment_reason: Option<String>,
    /// Copied to status.version once every node runs this spec.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256))]
    pub version: Option<String>,
    /// How many revisions to keep, beside those that nodes still need. Revisions that never ran are dropped first, and stable ones last.
    #[serde(default = "default_history")]
    #[schemars(range(min = 1, max = 1000))]
    pub revision_history_limit: i32,
    /// The file in the manifest directory, for taking over an existing pod. The default is the set's name followed by -pod.yaml. It cannot change.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 200), regex(pattern = r"^[A-Za-z0-9_][A-Za-z0-9._-]*$"))]
    pub manifest_name: Option<String>,
    /// Always puts the pod on every selected node. ReplaceOnly never puts it on a node that has no manifest for it.
    #[serde(default)]
    pub install_policy: InstallPolicy,
    /// What happens on a node when the set is deleted or the node stops matching. Orphan leaves the pod running, and Remove uninstalls it.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
    /// For tests. installerErrorInjection takes failPropability and oomPropability, each from 0 to 1.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "free_form")]
    pub unsupported_config_overrides: Map<String, Value>,
}

/// How the first node proves a revision before the others get it.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Canary {
    /// How long the first node's pod must stay Ready with no restart. The default is 30, or as long as a liveness probe needs to stop the pod if that is longer. 0 turns the canary off.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub soak_seconds: Option<i32>,
}

/// What a node does when its new pod fails.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::ValueEnum,
)]
#[value(rename_all = "verbatim")]
#[allow(
    missing_docs,
    reason = "docs on variants would replace the field's description in the CRD"
)]
pub enum OnFailure {
    #[default]
    Auto,
    Fallback,
    Halt,
}

/// Whether a node that has no manifest for the pod gets one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[allow(
    missing_docs,
    reason = "docs on variants would replace the field's description in the CRD"
)]
pub enum InstallPolicy {
    #[default]
    Always,
    ReplaceOnly,
}

/// What happens on a node that leaves its set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[allow(
    missing_docs,
    reason = "docs on variants would replace the field's description in the CRD"
)]
pub enum DeletionPolicy {
    #[default]
    Orphan,
    Remove,
}

/// The delay after a failed installer.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "duration(self.initial) > duration('0s') && duration(self.initial) <= duration(self.max) && duration(self.max) <= duration('10m')",
    "message": "needs 0 < initial <= max <= 10m",
}]))]
pub struct Backoff {
    /// The delay that the factor multiplies, such as 10s.
    #[schemars(length(max = 32))]
    pub initial: String,
    /// How much the delay grows with each failure.
    #[schemars(range(min = 1))]
    pub factor: f64,
    /// The longest delay, up to 10m.
    #[schemars(length(max = 32))]
    pub max: String,
}

impl Default for Backoff {
    fn default() -> Self {
        Self {
            initial: "10s".into(),
            factor: 1.5,
            max: "10m".into(),
        }
    }
}

/// Why `spec.backoff` cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
pub enum BackoffError {
    /// `initial` or `max` is not a duration.
    #[error(transparent)]
    Duration(#[from] DurationError),
    /// `max` is above the cap.
    #[error("max may not exceed 10m")]
    MaxTooLong,
    /// The three fields do not describe a growing delay.
    #[error(transparent)]
    Policy(#[from] backoff_core::PolicyError),
}

impl Backoff {
    /// The policy that these fields describe.
    pub fn policy(&self) -> Result<backoff_core::Policy, BackoffError> {
        let initial = duration(&self.initial)?;
        let max = duration(&self.max)?;
        if max > backoff_core::Policy::INSTALLER.max() {
            return Err(BackoffError::MaxTooLong);
        }
        Ok(backoff_core::Policy::new(initial, self.factor, max)?)
    }
}

fn one() -> IntOrString {
    IntOrString::Int(1)
}

fn default_debounce() -> i32 {
    1
}

fn default_probation() -> i32 {
    600
}

fn default_deadline() -> i32 {
    300
}

fn default_history() -> i32 {
    5
}

fn free_form(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true })
}

/// The CustomResourceDefinition.
pub fn crd() -> Value {
    let column = |name: &str, kind: &str, path: &str| json!({ "name": name, "type": kind, "jsonPath": path });
    let condition = |name: &str| {
        column(
            name,
            "string",
            &format!(".status.conditions[?(@.type==\"{name}\")].status"),
        )
    };
    let mut crd = json!(StaticPodSet::crd());
    let version = &mut crd["spec"]["versions"][0];
    version["additionalPrinterColumns"] = json!([
        column("Revision", "integer", ".status.latestAvailableRevision"),
        column("Nodes", "integer", ".status.nodes"),
        column("Updated", "integer", ".status.updatedNodes"),
        column("Ready", "integer", ".status.availableNodes"),
        condition("Progressing"),
        condition("Degraded"),
        condition("Pinned"),
        column("Age", "date", ".metadata.creationTimestamp"),
    ]);
    let schema = &mut version["schema"]["openAPIV3Schema"];
    schema["x-kubernetes-validations"] = json!([{
        "rule": "size(self.metadata.name) <= 63",
        "message": "a set's name is used as a label, so it may have at most 63 characters",
    }]);
    // Without this, kstatus takes a set that no controller has seen for one that is done.
    schema["properties"]["status"]["default"] = json!({ "observedGeneration": -1 });
    crd
}
