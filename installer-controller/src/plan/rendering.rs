//! Giving a revision each node's values, and checking what they make of its pod.

use std::collections::BTreeMap;
use std::sync::Arc;

use installer_api::manifest::{InputKind, Manifest, ManifestError};
use installer_api::protocol::{Layout, Snapshot, Summary, Variables};

use super::{DegradedCause, Desired, Nodes};

/// Reads the selected nodes' values into `variables`. Those of a pinned revision keep what they have.
pub fn read_nodes(mut variables: Variables, desired: &Desired, nodes: &Nodes) -> Arc<Variables> {
    if !variables.definitions.is_empty() {
        for (name, node) in nodes.iter().filter(|(_, node)| desired.selects(node)) {
            variables.read_node(name, node.metadata());
        }
    }
    Arc::new(variables)
}

/// One selected node for each distinct set of values. A node that lacks a value gets no revision.
pub fn distinct_nodes(variables: &Variables, desired: &Desired, nodes: &Nodes) -> Vec<String> {
    let mut by_values = BTreeMap::new();
    for (name, _) in nodes.iter().filter(|(_, node)| desired.selects(node)) {
        if let Ok(values) = variables.values(name) {
            by_values.entry(values).or_insert(name);
        }
    }
    by_values.into_values().cloned().collect()
}

/// Makes the installer's own checks for each of `nodes`, so that no revision is created that would fail them.
pub fn validate(
    desired: &Desired,
    layout: &Layout,
    snapshot: &Snapshot,
    nodes: &[String],
) -> Result<(), DegradedCause> {
    let variables = &snapshot.variables;
    if !variables.definitions.is_empty() && !layout.rules.has_variables {
        return Err(DegradedCause::InvalidSpec(
            "variables need a pod that comes from a template".into(),
        ));
    }
    let invalid =
        |error: &ManifestError| DegradedCause::InvalidTemplate(layout.describe_invalid_pod(error));
    let volumes = layout
        .volumes(&snapshot.pod)
        .map_err(|error| invalid(&error))?;
    for name in &variables.rendered_volumes {
        if !volumes
            .iter()
            .any(|volume| volume.name == *name && volume.input.kind == InputKind::ConfigMap)
        {
            return Err(DegradedCause::InvalidSpec(format!(
                "spec.renderedVolumes: the template has no configMap volume called {name:?}"
            )));
        }
    }
    if variables.definitions.is_empty() {
        return validate_pod(desired, layout, snapshot, &snapshot.pod)
            .map_err(|error| invalid(&error));
    }

    for node in nodes {
        let Ok(values) = variables.values(node) else {
            continue;
        };
        let checked = snapshot
            .pod
            .with_values(&values)
            .and_then(|pod| validate_pod(desired, layout, snapshot, &pod));
        if let Err(error) = checked {
            let problem = layout.describe_invalid_pod(&error);
            return Err(DegradedCause::InvalidTemplate(format!(
                "with the values of {node}, {problem}"
            )));
        }
    }
    Ok(())
}

fn validate_pod(
    desired: &Desired,
    layout: &Layout,
    snapshot: &Snapshot,
    pod: &Manifest,
) -> Result<(), ManifestError> {
    let expected_name = format!("{}/{}", desired.namespace, desired.pod_name);
    if pod.full_name() != expected_name {
        let problem = format!(
            "names the pod {}, but it is looked for as {expected_name}",
            pod.full_name()
        );
        return Err(ManifestError::field("metadata", problem));
    }
    if desired.policy.startup_monitor == Some(true) && !desired.wants_monitor(pod) {
        return Err(ManifestError::field(
            "spec.runtimeClassName",
            "a startup monitor can watch such a pod only on the host network, through an httpGet, tcpSocket or grpc probe",
        ));
    }
    for volume in layout.volumes(pod)? {
        let keys = snapshot.summary_of(&volume.input).map(Summary::keys);
        volume.files(&keys.unwrap_or_default())?;
    }
    layout.example_manifest(pod)?.validate()
}
