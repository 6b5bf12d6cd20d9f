//! What counts when two manifests are compared.

use k8s_openapi::api::core::v1::Pod;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Manifest;

impl Manifest {
    /// The pod without what makes no difference to how it runs: its status, its UID, and fields that are null.
    pub fn normalized(&self) -> Value {
        let mut metadata = self.value()["metadata"].clone();
        metadata["namespace"] = self.namespace().into();
        metadata["uid"] = Value::Null;
        for map in ["labels", "annotations"] {
            if metadata[map] == json!({}) {
                metadata[map] = Value::Null;
            }
        }
        let mut pod =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": self.spec()});
        drop_nulls(&mut pod);
        pod
    }

    /// The path of a field that no Pod has, as far as this binary knows. The kubelet would ignore it.
    pub fn unknown_field(&self) -> Option<String> {
        let pod = self.normalized();
        let known = json!(Pod::deserialize(&pod).ok()?);
        Some(first_missing(&pod, &known)?.trim_start_matches('.').into())
    }
}

fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// The path of the first field of `given` that `known` lacks.
fn first_missing(given: &Value, known: &Value) -> Option<String> {
    match given {
        _ if known.is_null() => Some(String::new()),
        Value::Object(fields) => fields
            .iter()
            .find_map(|(key, field)| Some(format!(".{key}{}", first_missing(field, &known[key])?))),
        Value::Array(items) => items.iter().enumerate().find_map(|(index, item)| {
            Some(format!("[{index}]{}", first_missing(item, &known[index])?))
        }),
        _ => None,
    }
}
