//! Building the set for one pod, and proving that it gives each node its own pod back.

use std::collections::BTreeSet;

use installer_api::manifest::{Manifest, differences, documents, to_yaml};
use installer_api::protocol::{Variables, annotation};
use installer_api::resource::{FromNode, NodeField, StaticPodSetSpec, Variable};
use installer_api::text::join_first_few;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::Deserialize;
use serde_json::{Value, json};

use super::control_plane;
use super::fold::{Folded, fold};
use super::nodes::Nodes;
use super::source::Source;
use crate::plugin::Result;

/// Everything that one pod's set is made from.
pub struct Adoption<'a> {
    /// There is at least one.
    pub sources: &'a [Source],
    pub nodes: &'a Nodes,
    pub selector: LabelSelector,
    pub manifest_name: String,
    /// The set, when its pod is adopted again.
    pub existing: Option<Value>,
}

impl Adoption<'_> {
    /// The set, and a note on each variable that it gains or loses.
    pub fn build(&self) -> Result<(Value, Vec<String>)> {
        let first = self.sources.first().ok_or("no manifest was given")?;
        let mut pods = Vec::new();
        for source in self.sources {
            pods.push(source.to_express(self.existing.as_ref())?);
        }
        let mut spec = self
            .existing
            .as_ref()
            .map_or(json!({}), |set| set["spec"].clone());
        let mut notes = Vec::new();
        if self
            .existing
            .as_ref()
            .is_none_or(|set| self.prove(set, &pods).is_err())
        {
            notes = self.replace_template(&mut spec, &pods)?;
        }

        if self.existing.is_none() {
            spec["manifestName"] = self.manifest_name.as_str().into();
        }
        spec["nodeSelector"] = json!(self.selector);
        spec["installPolicy"] = "ReplaceOnly".into();
        // The reason for a forced restart would restart a pod that someone else has written since.
        let was_restarted =
            |source: &Source| source.pod.annotation(annotation::REDEPLOYED).is_some();
        if spec["forceRedeploymentReason"].is_string() && !self.sources.iter().any(was_restarted) {
            spec["forceRedeploymentReason"] = "".into();
        }
        control_plane::add_settings(&mut spec, self.sources, self.nodes)?;

        let digests = BTreeSet::from_iter(self.sources.iter().map(|source| source.pod.digest()));
        let annotations = json!({ annotation::ADOPT: Vec::from_iter(digests).join(",") });
        let metadata = json!({"name": first.pod.name(), "namespace": first.pod.namespace(), "annotations": annotations});
        let set = json!({"apiVersion": "staticpod.dev/v1alpha1", "kind": "StaticPodSet", "metadata": metadata, "spec": spec});
        self.prove(&set, &pods)?;
        Ok((set, notes))
    }

    /// Gives `spec` a template and variables for `pods`, and returns the notes.
    fn replace_template(&self, spec: &mut Value, pods: &[Value]) -> Result<Vec<String>> {
        let mut variables: Vec<Variable> =
            Option::deserialize(&spec["variables"])?.unwrap_or_default();
        let mut notes = Vec::new();
        // The files of rendered volumes may need any of them.
        if spec["renderedVolumes"].is_null() && !variables.is_empty() {
            let text = self.fold(pods, &variables)?.pod.to_string();
            let is_unused =
                |variable: &mut Variable| !text.contains(&format!("$({})", variable.name));
            for Variable { name, .. } in variables.extract_if(.., is_unused) {
                notes.push(format!("the variable {name} is dropped, since the nodes' pods no longer need it as it is"));
            }
        }
        let Folded {
            pod,
            variables: made,
        } = self.fold(pods, &variables)?;
        for map in ["labels", "annotations"] {
            if !pod["metadata"][map].is_null() {
                spec["template"]["metadata"][map] = pod["metadata"][map].clone();
            } else if let Some(metadata) = spec
                .pointer_mut("/template/metadata")
                .and_then(Value::as_object_mut)
            {
                metadata.remove(map);
            }
        }
        spec["template"]["spec"] = pod["spec"].clone();

        notes.extend(made.iter().map(describe));
        variables.extend(made);
        if !variables.is_empty() || !spec["variables"].is_null() {
            spec["variables"] = json!(variables);
        }
        Ok(notes)
    }

    /// One value for each source, or none at all.
    fn values_of(&self, variable: &Variable) -> Vec<String> {
        let variables = self.read_nodes(Variables::new(std::slice::from_ref(variable), &[]));
        let value = |source: &Source| {
            variables
                .values(source.node.as_deref()?)
                .ok()?
                .remove(&variable.name)
        };
        Option::from_iter(self.sources.iter().map(value)).unwrap_or_default()
    }

    fn read_nodes(&self, mut variables: Variables) -> Variables {
        for (name, node) in self.nodes {
            variables.read_node(name, node.metadata());
        }
        variables
    }

    fn fold(&self, pods: &[Value], existing: &[Variable]) -> Result<Folded> {
        let existing = existing
            .iter()
            .map(|variable| (variable.name.clone(), self.values_of(variable)))
            .collect();
        let names: Vec<&str> = self
            .sources
            .iter()
            .map(|source| source.node.as_deref().unwrap_or_default())
            .collect();
        let old_template = self
            .existing
            .as_ref()
            .map_or(&Value::Null, |set| &set["spec"]["template"]);
        let folded = fold(pods, &names, self.nodes, existing, old_template).map_err(|fields| {
            format!(
                "{} differ at {}. A variable can stand only for text or for an item of a list of text, so make \
                 these the same on every node first",
                join_first_few(&Vec::from_iter(self.sources.iter().map(|source| &source.label)), ", "),
                fields.join(", ")
            )
        })?;
        if !folded.variables.is_empty()
            && let Some(Source { label, .. }) =
                self.sources.iter().find(|source| source.node.is_none())
        {
            return Err(format!(
                "the files differ, and nothing says whose {label} is; write it as NODE={label}"
            )
            .into());
        }
        Ok(folded)
    }

    /// Reads the set back from the text that will be printed, and renders it as the installers will.
    fn prove(&self, set: &Value, pods: &[Value]) -> Result<()> {
        let printed = documents(to_yaml(set).as_bytes())?
            .pop()
            .unwrap_or_default();
        let spec = StaticPodSetSpec::deserialize(&printed["spec"])?;
        let metadata = |field: &str| printed["metadata"][field].as_str().unwrap_or_default();
        let template =
            Manifest::from_template(&spec.template, metadata("namespace"), metadata("name"))?;
        let variables = self.read_nodes(Variables::new(&spec.variables, &spec.rendered_volumes));
        for (source, pod) in self.sources.iter().zip(pods) {
            let node = source.node.as_deref().unwrap_or_default();
            let rendered = variables
                .render(&template, node)
                .map_err(|error| format!("{}: {error}", source.label))?;
            let lost = differences(&rendered.normalized(), pod);
            if !lost.is_empty() {
                return Err(format!(
                    "{}: a set cannot express {}; change or remove that in the file first",
                    source.label,
                    lost.join(", ")
                )
                .into());
            }
        }
        Ok(())
    }
}

/// Where a variable's values come from. The values themselves are in the set.
fn describe(variable: &Variable) -> String {
    let origin = match (&variable.from_node, &variable.default) {
        (Some(FromNode::Field(NodeField::Name)), _) => "is each node's name".into(),
        (Some(FromNode::Field(field)), _) => format!("is each node's {field:?}"),
        (_, Some(_)) => format!(
            "differs on {}",
            join_first_few(&Vec::from_iter(variable.by_node.keys()), ", ")
        ),
        (_, None) => "is listed for each node; one that joins needs a value too".into(),
    };
    format!("the variable {} {origin}", variable.name)
}
