//! A static pod's manifest, read as the kubelet reads it.
//!
//! It stays a JSON value, because a typed Pod drops the fields that it does not know.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::{Map, Value, json};
use serde_saphyr::DuplicateKeyPolicy;

use crate::names::{self, annotation};
use crate::text::{one_line, short_hash};

/// The most that a manifest may hold. The kubelet reads no more.
pub const MAX_BYTES: usize = 10 << 20;
/// How deeply YAML may nest. JSON may nest twice as deep.
const MAX_DEPTH: usize = 64;
/// How many values YAML may hold, counting those that aliases stand for.
const MAX_VALUES: usize = 250_000;

/// Why a manifest cannot be run. No message quotes a value, which may be private.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ManifestError {
    /// It passes [`MAX_BYTES`].
    #[error("it is larger than 10 MiB, the most that the kubelet reads")]
    TooLarge,
    /// It is not YAML or JSON, or passes a limit.
    #[error("it cannot be read as YAML or JSON: {0}")]
    Syntax(String),
    /// It holds no document, or several.
    #[error("it holds {0} documents; a manifest holds exactly one Pod")]
    Documents(usize),
    /// A field is missing or wrong.
    #[error("{path}: {problem}")]
    Field {
        /// The field.
        path: String,
        /// What is wrong, and what to do.
        problem: String,
    },
}

impl ManifestError {
    /// An error in the field at `path`.
    pub fn field(path: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Field { path: path.into(), problem: problem.into() }
    }
}

/// Reads every document of a YAML or JSON file by YAML 1.1's rules, as Kubernetes does.
pub fn documents(bytes: &[u8]) -> Result<Vec<Value>, ManifestError> {
    read(bytes, DuplicateKeyPolicy::Error)
}

/// The same for a file that the kubelet may already be running: of a key that appears twice, the last counts.
pub fn lenient_documents(bytes: &[u8]) -> Result<Vec<Value>, ManifestError> {
    read(bytes, DuplicateKeyPolicy::LastWins)
}

fn read(bytes: &[u8], duplicates: DuplicateKeyPolicy) -> Result<Vec<Value>, ManifestError> {
    if bytes.len() > MAX_BYTES {
        return Err(ManifestError::TooLarge);
    }
    // The kubelet reads JSON as JSON, which allows characters that YAML does not.
    if let Ok(document @ Value::Object(_)) = serde_json::from_slice(bytes) {
        return Ok(vec![document]);
    }
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        with_snippet: false,
        duplicate_keys: duplicates,
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_nodes: MAX_VALUES,
            max_total_scalar_bytes: MAX_BYTES,
            enforce_alias_anchor_ratio: false,
        },
    };
    let documents: Vec<Value> = serde_saphyr::from_slice_multiple_with_options(bytes, options)
        .map_err(|error| ManifestError::Syntax(one_line(&error.to_string(), 200)))?;
    Ok(documents.into_iter().filter(|document| !document.is_null()).collect())
}

/// A value as YAML.
pub fn to_yaml(value: &Value) -> String {
    // JSON is YAML too.
    serde_saphyr::to_string(value).unwrap_or_else(|_| value.to_string())
}

/// The items of a list, or none if it is anything else.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The paths at which two values differ. It gives no value, which may be private.
pub fn differences(left: &Value, right: &Value) -> Vec<String> {
    fn below(left: &Value, right: &Value, path: &str) -> Vec<String> {
        match (left, right) {
            (Value::Object(left_fields), Value::Object(right_fields)) => {
                let keys: BTreeSet<&String> = left_fields.keys().chain(right_fields.keys()).collect();
                keys.into_iter()
                    .flat_map(|key| below(&left[key], &right[key], format!("{path}.{key}").trim_start_matches('.')))
                    .collect()
            }
            (Value::Array(left), Value::Array(right)) if left.len() == right.len() => left
                .iter()
                .zip(right)
                .enumerate()
                .flat_map(|(index, (left, right))| below(left, right, &format!("{path}[{index}]")))
                .collect(),
            _ => Vec::from_iter((left != right).then(|| path.into())),
        }
    }
    below(left, right, "")
}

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
            return Err(ManifestError::field("kind", "must be Pod, with apiVersion v1"));
        }
        let name =
            pod["metadata"]["name"].as_str().ok_or_else(|| ManifestError::field("metadata.name", "is required"))?;
        names::object_name(name).map_err(|problem| ManifestError::field("metadata.name", problem))?;
        for map in ["labels", "annotations"] {
            if !matches!(pod["metadata"][map], Value::Null | Value::Object(_)) {
                return Err(ManifestError::field(format!("metadata.{map}"), "must be a map"));
            }
        }
        if items(&pod["spec"]["containers"]).is_empty() {
            return Err(ManifestError::field("spec.containers", "needs at least one container"));
        }
        let manifest = Self(pod);
        for (path, container) in manifest.containers() {
            for field in ["name", "image"] {
                if container[field].as_str().is_none_or(str::is_empty) {
                    return Err(ManifestError::field(format!("{path}.{field}"), "is required, as text"));
                }
            }
        }
        Ok(manifest)
    }

    /// Checks the types of its fields, and the slips that most often fail the kubelet's validation.
    ///
    /// The kubelet only logs such an error, and then stops the pod that was running.
    pub fn check(&self) -> Result<(), ManifestError> {
        crate::validation::check(self)?;
        crate::template::refuse_references(self)
    }

    /// The whole Pod.
    pub fn value(&self) -> &Value {
        &self.0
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

    /// `namespace/name`, by which the kubelet tells static pods apart.
    pub fn full_name(&self) -> String {
        full_name(&self.0)
    }

    /// Its init containers and containers, each with its field path.
    pub fn containers(&self) -> impl Iterator<Item = (String, &Value)> {
        ["initContainers", "containers"].into_iter().flat_map(|list| {
            items(&self.spec()[list])
                .iter()
                .enumerate()
                .map(move |(index, item)| (format!("spec.{list}[{index}]"), item))
        })
    }

    /// The images that it runs, each once.
    pub fn images(&self) -> BTreeSet<&str> {
        self.containers().filter_map(|(_, container)| container["image"].as_str()).collect()
    }

    /// How long it may take to stop.
    pub fn grace(&self) -> Duration {
        Duration::from_secs(self.spec()["terminationGracePeriodSeconds"].as_u64().unwrap_or(30).min(u32::MAX.into()))
    }

    /// The number in its `revision` label.
    pub fn revision(&self) -> Option<crate::Revision> {
        names::number(self.0["metadata"]["labels"][names::REVISION_LABEL].as_str()?)
    }

    /// One annotation.
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.0["metadata"]["annotations"][key].as_str()
    }

    /// Sets one annotation.
    pub fn annotate(&mut self, key: &str, value: impl ToString) {
        self.0["metadata"]["annotations"][key] = value.to_string().into();
    }

    /// Drops the annotations whose keys `unwanted` picks.
    pub fn drop_annotations(&mut self, unwanted: impl Fn(&str) -> bool) {
        if let Some(annotations) = self.0.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut) {
            annotations.retain(|key, _| !unwanted(key));
        }
    }

    /// Sets one label.
    pub fn label(&mut self, key: &str, value: impl ToString) {
        self.0["metadata"]["labels"][key] = value.to_string().into();
    }

    /// A hash of all but its own digest annotation. Formatting and key order do not change it.
    pub fn digest(&self) -> String {
        let mut rest = self.clone();
        rest.annotate(annotation::DIGEST, "");
        rest.0.sort_all_objects();
        short_hash(rest.0.to_string().as_bytes())
    }

    /// Whether an installer of ours wrote it, and nobody has changed it since.
    pub fn is_sealed(&self) -> bool {
        self.annotation(annotation::DIGEST) == Some(&self.digest())
    }

    /// Stamps it as the work of one install, and gives the bytes to write.
    ///
    /// Its UID is dropped: under a fixed one, the kubelet ignores most changes to a pod.
    pub fn seal(mut self, install: &str) -> Vec<u8> {
        self.0["metadata"].as_object_mut().map(|metadata| metadata.remove("uid"));
        self.annotate(annotation::INSTALL, install);
        self.annotate(annotation::DIGEST, self.digest());
        format!("{:#}\n", self.0).into_bytes()
    }

    /// The manifest of a set's static pod, from its template.
    pub fn from_template(template: &Map<String, Value>, namespace: &str, name: &str) -> Result<Self, ManifestError> {
        if let Some(unknown) = template.keys().find(|key| !matches!(key.as_str(), "metadata" | "spec")) {
            return Err(ManifestError::field(unknown, "is not a field of a pod template; use metadata and spec"));
        }
        let mut metadata = json!({ "name": name, "namespace": namespace });
        for map in ["labels", "annotations"] {
            if let Some(entries) = template.get("metadata").and_then(|metadata| metadata.get(map)) {
                metadata[map] = entries.clone();
            }
        }
        Self::new(json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template.get("spec") }))
    }
}

/// `namespace/name` of any document that claims to be a Pod.
pub fn full_name(pod: &Value) -> String {
    let field = |name: &str| pod["metadata"][name].as_str().filter(|text| !text.is_empty());
    format!("{}/{}", field("namespace").unwrap_or("default"), field("name").unwrap_or_default())
}

impl std::fmt::Debug for Manifest {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Manifest({})", self.full_name())
    }
}
