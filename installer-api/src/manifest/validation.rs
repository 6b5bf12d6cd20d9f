//! The part of Kubernetes' pod validation that can be done with no API server.
//!
//! Our controller has the API server check the rest. Under library-go's, this is the only guard.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use serde_path_to_error::{Path, Segment};

use super::{Manifest, ManifestError, items};
use crate::text::object_name;

pub fn validate(pod: &Manifest) -> Result<(), ManifestError> {
    if let Some(path) = first_mistyped_field(pod.value()) {
        return Err(ManifestError::field(
            path.to_string(),
            expected_type(pod.value(), &path),
        ));
    }
    one_of(
        pod.spec(),
        "spec",
        "restartPolicy",
        &["Always", "OnFailure", "Never"],
    )?;
    let (mut volumes, mut containers) = (BTreeSet::new(), BTreeSet::new());
    for (index, volume) in items(&pod.spec()["volumes"]).iter().enumerate() {
        unique_name(volume, &format!("spec.volumes[{index}]"), &mut volumes)?;
    }
    for (path, container) in pod.containers() {
        unique_name(container, &path, &mut containers)?;
        one_of(
            container,
            &path,
            "imagePullPolicy",
            &["Always", "IfNotPresent", "Never"],
        )?;
        let is_unknown =
            |mount: &Value| !volumes.contains(mount["name"].as_str().unwrap_or_default());
        if let Some(index) = items(&container["volumeMounts"])
            .iter()
            .position(is_unknown)
        {
            return Err(ManifestError::field(
                format!("{path}.volumeMounts[{index}].name"),
                "names no volume of the pod",
            ));
        }
        let is_no_port = |port: &Value| !matches!(port["containerPort"].as_i64(), Some(1..=65535));
        if let Some(index) = items(&container["ports"]).iter().position(is_no_port) {
            return Err(ManifestError::field(
                format!("{path}.ports[{index}].containerPort"),
                "must be between 1 and 65535",
            ));
        }
        for list in ["requests", "limits"] {
            let mut amounts = container["resources"][list]
                .as_object()
                .into_iter()
                .flatten();
            if let Some((name, _)) =
                amounts.find(|(_, amount)| amount.as_str().is_some_and(|text| !is_quantity(text)))
            {
                return Err(ManifestError::field(
                    format!("{path}.resources.{list}.{name}"),
                    "must be a quantity, such as 100m or 512Mi",
                ));
            }
        }
    }
    Ok(())
}

fn first_mistyped_field(pod: &Value) -> Option<Path> {
    match serde_path_to_error::deserialize::<_, Pod>(pod) {
        Ok(_) => None,
        Err(error) => Some(error.path().clone()),
    }
}

/// serde's own message quotes the value, which may be private. So this tries a value of each type at
/// `path`, and names the one that is accepted.
fn expected_type(pod: &Value, path: &Path) -> &'static str {
    let mut pointer = String::new();
    for segment in path {
        match segment {
            Segment::Map { key } => {
                pointer += &format!("/{}", key.replace('~', "~0").replace('/', "~1"))
            }
            other => pointer += &format!("/{}", other.to_string().trim_matches(['[', ']'])),
        }
    }
    let mut trial = pod.clone();
    for (sample, message) in [
        (json!("text"), "expected a string; put the value in quotes"),
        (json!(1), "expected a whole number"),
        (json!(true), "expected true or false"),
        (json!([]), "expected a list"),
        (json!({}), "expected a map"),
    ] {
        if let Some(field) = trial.pointer_mut(&pointer) {
            *field = sample;
        }
        if first_mistyped_field(&trial).is_none_or(|other| other.to_string() != path.to_string()) {
            return message;
        }
    }
    "expected another type"
}

fn one_of(parent: &Value, path: &str, field: &str, choices: &[&str]) -> Result<(), ManifestError> {
    match parent[field].as_str() {
        Some(given) if !given.is_empty() && !choices.contains(&given) => Err(ManifestError::field(
            format!("{path}.{field}"),
            format!("must be one of {}", choices.join(", ")),
        )),
        _ => Ok(()),
    }
}

fn unique_name<'a>(
    entry: &'a Value,
    path: &str,
    seen: &mut BTreeSet<&'a str>,
) -> Result<(), ManifestError> {
    let name = entry["name"].as_str().unwrap_or_default();
    let problem = if name.len() > 63 || name.contains('.') || object_name(name).is_err() {
        "must be up to 63 lower-case letters, digits and '-'"
    } else if !seen.insert(name) {
        "is used twice"
    } else {
        return Ok(());
    };
    Err(ManifestError::field(format!("{path}.name"), problem))
}

fn is_quantity(text: &str) -> bool {
    const SUFFIXES: [&str; 16] = [
        "", "n", "u", "m", "k", "M", "G", "T", "P", "E", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei",
    ];
    let text = text.trim();
    let (number, suffix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let is_exponent = suffix
        .strip_prefix(['e', 'E'])
        .is_some_and(|power| power.parse::<i32>().is_ok());
    number.parse::<f64>().is_ok_and(|number| number >= 0.0)
        && (SUFFIXES.contains(&suffix) || is_exponent)
}
