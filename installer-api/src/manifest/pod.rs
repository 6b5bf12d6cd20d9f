//! A static pod's manifest, read as the kubelet reads it.
//!
//! It stays a JSON value, because a typed Pod drops the fields that it does not know.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use serde_json::{Map, Value, json};

use super::{ManifestError, documents, items, items_mut, references, validation};
use crate::text::object_name;

/// How long a pod may take to stop, unless it says otherwise.
pub const DEFAULT_GRACE_PERIOD: Duration = Duration::from_secs(30);

/// A Pod with a name and containers, whose metadata is well formed.
#[derive(Clone, PartialEq)]
pub struct Manifest(Value);

impl Manifest {
    /// Reads a file that holds one Pod.
    pub fn parse(bytes: &[u8]) -> Result<Self, ManifestError> {
        match <[Value; 1]>::try_from(documents(bytes)?) {
            Ok([pod]) => Self::new(pod),
            Err(documents) => Err(ManifestError::Documents(documents.len())),
        }
    }

    /// Checks the outline of a Pod.
    pub fn new(pod: Value) -> Result<Self, ManifestError> {
        if pod["kind"] != "Pod" || pod["apiVersion"] != "v1" {
            return Err(ManifestError::field(
                "kind",
                "must be Pod, with apiVersion v1",
            ));
        }
        let name = pod["metadata"]["name"]
            .as_str()
            .ok_or_else(|| ManifestError::field("metadata.name", "is required"))?;
        object_name(name).map_err(|problem| ManifestError::field("metadata.name", problem))?;
        for map in ["labels", "annotations"] {
            if !matches!(pod["metadata"][map], Value::Null | Value::Object(_)) {
                return Err(ManifestError::field(
                    format!("metadata.{map}"),
                    "must be a map",
                ));
            }
        }
        if items(&pod["spec"]["containers"]).is_empty() {
            return Err(ManifestError::field(
                "spec.containers",
                "needs at least one container",
            ));
        }
        let manifest = Self(pod);
        for (path, container) in manifest.containers() {
            for field in ["name", "image"] {
                if container[field].as_str().is_none_or(str::is_empty) {
                    return Err(ManifestError::field(
                        format!("{path}.{field}"),
                        "is required, as text",
                    ));
                }
            }
        }
        Ok(manifest)
    }

    /// Checks the types of its fields, and the mistakes that most often fail the kubelet's validation.
    ///
    /// The kubelet only logs such an error, and then stops the pod that was running.
    pub fn validate(&self) -> Result<(), ManifestError> {
        validation::validate(self)?;
        references::refuse_all(self)
    }

    /// The whole Pod.
    pub fn value(&self) -> &Value {
        &self.0
    }

    /// The whole Pod, by value.
    pub fn into_value(self) -> Value {
        self.0
    }

    /// The Pod's spec.
    pub fn spec(&self) -> &Value {
        &self.0["spec"]
    }

    /// Changes the Pod, and checks it again.
    pub fn edit(mut self, change: impl FnOnce(&mut Value)) -> Result<Self, ManifestError> {
        change(&mut self.0);
        Self::new(self.0)
    }

    /// The pod's name, without its node's.
    pub fn name(&self) -> &str {
        self.0["metadata"]["name"].as_str().unwrap_or_default()
    }

    /// The pod's namespace.
    pub fn namespace(&self) -> &str {
        let namespace = self.0["metadata"]["namespace"].as_str();
        namespace
            .filter(|name| !name.is_empty())
            .unwrap_or("default")
    }

    /// Whether its priority class is one of Kubernetes' two critical ones.
    pub fn is_critical(&self) -> bool {
        matches!(
            self.spec()["priorityClassName"].as_str(),
            Some("system-node-critical" | "system-cluster-critical")
        )
    }

    /// `namespace/name`, by which the kubelet tells static pods apart.
    pub fn full_name(&self) -> String {
        full_name(&self.0)
    }

    /// Its init containers and containers, each with its field path.
    pub fn containers(&self) -> impl Iterator<Item = (String, &Value)> {
        ["initContainers", "containers"]
            .into_iter()
            .flat_map(|list| {
                items(&self.spec()[list])
                    .iter()
                    .enumerate()
                    .map(move |(index, item)| (format!("spec.{list}[{index}]"), item))
            })
    }

    /// The images that it runs, each once.
    pub fn images(&self) -> BTreeSet<&str> {
        self.containers()
            .filter_map(|(_, container)| container["image"].as_str())
            .collect()
    }

    /// How long it may take to stop.
    pub fn grace_period(&self) -> Duration {
        match self.spec()["terminationGracePeriodSeconds"].as_u64() {
            Some(seconds) => Duration::from_secs(seconds.min(u32::MAX.into())),
            None => DEFAULT_GRACE_PERIOD,
        }
    }

    /// The longest that a container can go on running, once Ready, with a liveness probe that never passes.
    pub fn time_to_fail_liveness(&self) -> Option<Duration> {
        let time_to_fail = |(_, container): (String, &Value)| {
            let probe = container["livenessProbe"].as_object()?;
            // Kubernetes gives a field that is 0 its default.
            let field = |name: &str, default: u32| {
                let given = probe
                    .get(name)
                    .and_then(Value::as_u64)
                    .filter(|given| *given > 0);
                given.map_or(default, |given| u32::try_from(given).unwrap_or(u32::MAX))
            };
            let interval = field("periodSeconds", 10).max(field("timeoutSeconds", 1));
            let until_killed = interval
                .saturating_mul(field("failureThreshold", 3))
                .saturating_add(field("initialDelaySeconds", 0));
            let grace_period = match field("terminationGracePeriodSeconds", 0) {
                0 => self.grace_period(),
                seconds => Duration::from_secs(seconds.into()),
            };
            Some(Duration::from_secs(until_killed.into()) + grace_period)
        };
        self.containers().filter_map(time_to_fail).max()
    }

    /// One label.
    pub fn label(&self, key: &str) -> Option<&str> {
        self.0["metadata"]["labels"][key].as_str()
    }

    /// One annotation.
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.0["metadata"]["annotations"][key].as_str()
    }

    /// Sets one annotation.
    pub fn set_annotation(&mut self, key: &str, value: impl ToString) {
        self.0["metadata"]["annotations"][key] = value.to_string().into();
    }

    /// Drops the annotations whose keys `unwanted` picks.
    pub fn drop_annotations(&mut self, unwanted: impl Fn(&str) -> bool) {
        if let Some(annotations) = self
            .0
            .pointer_mut("/metadata/annotations")
            .and_then(Value::as_object_mut)
        {
            annotations.retain(|key, _| !unwanted(key));
        }
    }

    /// Sets one label.
    pub fn set_label(&mut self, key: &str, value: impl ToString) {
        self.0["metadata"]["labels"][key] = value.to_string().into();
    }

    /// Drops `metadata.uid`.
    pub fn remove_uid(&mut self) {
        if let Some(metadata) = self.0["metadata"].as_object_mut() {
            metadata.remove("uid");
        }
    }

    /// The pod with `address` in `HOST_IP`, where that would come from the kubelet, as in a set that 0.1.0 adopted.
    ///
    /// A kubelet with an external cloud provider learns that address from the API server. After a power cut
    /// it would never start a pod that the API server needs.
    pub fn with_literal_address(mut self, address: IpAddr) -> Self {
        let spec = &mut self.0["spec"];
        for list in ["initContainers", "containers"] {
            for container in items_mut(spec, list) {
                for variable in items_mut(container, "env") {
                    let field = &variable["valueFrom"]["fieldRef"]["fieldPath"];
                    if variable["name"] == "HOST_IP" && field == "status.hostIP" {
                        *variable = json!({"name": variable["name"], "value": address});
                    }
                }
            }
        }
        self
    }

    /// The manifest of a set's static pod, from its template.
    pub fn from_template(
        template: &Map<String, Value>,
        namespace: &str,
        name: &str,
    ) -> Result<Self, ManifestError> {
        if let Some(unknown) = template
            .keys()
            .find(|key| !matches!(key.as_str(), "metadata" | "spec"))
        {
            return Err(ManifestError::field(
                unknown,
                "is not a field of a pod template; use metadata and spec",
            ));
        }
        let mut metadata = json!({ "name": name, "namespace": namespace });
        for map in ["labels", "annotations"] {
            if let Some(entries) = template
                .get("metadata")
                .and_then(|metadata| metadata.get(map))
            {
                metadata[map] = entries.clone();
            }
        }
        Self::new(
            json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template.get("spec") }),
        )
    }
}

/// `namespace/name` of any document that claims to be a Pod.
pub fn full_name(pod: &Value) -> String {
    let field = |name: &str| {
        pod["metadata"][name]
            .as_str()
            .filter(|text| !text.is_empty())
    };
    format!(
        "{}/{}",
        field("namespace").unwrap_or("default"),
        field("name").unwrap_or_default()
    )
}

impl std::fmt::Debug for Manifest {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Manifest({})", self.full_name())
    }
}
