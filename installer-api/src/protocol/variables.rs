//! A revision's variables, and its pod as one node gets it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::manifest::{Manifest, ManifestError, Values};
use crate::resource::{FromNode, NodeField, Variable};

/// What a revision stores about its variables. Rendering needs nothing else, so it always gives the same pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Variables {
    /// The set's `variables`.
    pub definitions: Vec<Variable>,
    /// The set's `renderedVolumes`.
    pub rendered_volumes: Vec<String>,
    /// What was read from each Node object.
    pub from_nodes: BTreeMap<String, Values>,
}

/// The parts of a Node object that values can come from.
#[derive(Clone, Copy, Debug)]
pub struct NodeMetadata<'a> {
    /// Its labels.
    pub labels: &'a BTreeMap<String, String>,
    /// Its annotations.
    pub annotations: &'a BTreeMap<String, String>,
    /// Its first address of each type.
    pub addresses: &'a BTreeMap<NodeField, String>,
}

/// Why a node cannot be given a revision's pod.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum RenderError {
    /// The variable of this name has no value for the node.
    #[error(
        "the variable {0} has no value for this node; add one under byNode, or give it a default"
    )]
    NoValue(String),
    /// The node's values make the pod invalid.
    #[error(transparent)]
    InvalidPod(#[from] ManifestError),
}

impl Variables {
    /// Variables for which no node has been read yet.
    pub fn new(definitions: &[Variable], rendered_volumes: &[String]) -> Self {
        Self {
            definitions: definitions.into(),
            rendered_volumes: rendered_volumes.into(),
            from_nodes: BTreeMap::new(),
        }
    }

    /// Stores the values that come from the Node object `name`, unless it has been read before.
    pub fn read_node(&mut self, name: &str, node: NodeMetadata) {
        let mut values = None;
        for variable in self
            .definitions
            .iter()
            .filter(|variable| !variable.by_node.contains_key(name))
        {
            let value = match &variable.from_node {
                None | Some(FromNode::Field(NodeField::Name)) => continue,
                Some(FromNode::Field(field)) => node.addresses.get(field),
                Some(FromNode::Label(key)) => node.labels.get(key),
                Some(FromNode::Annotation(key)) => node.annotations.get(key),
            };
            let values: &mut Values = values.get_or_insert_default();
            values.extend(value.map(|value| (variable.name.clone(), value.clone())));
        }
        if let Some(values) = values {
            self.from_nodes.entry(name.into()).or_insert(values);
        }
    }

    /// Every variable's value for `node`.
    pub fn values(&self, node: &str) -> Result<Values, RenderError> {
        let entry = |variable: &Variable| match self.value(variable, node) {
            Some(value) => Ok((variable.name.clone(), value.to_owned())),
            None => Err(RenderError::NoValue(variable.name.clone())),
        };
        self.definitions.iter().map(entry).collect()
    }

    fn value<'a>(&'a self, variable: &'a Variable, node: &'a str) -> Option<&'a str> {
        if let Some(value) = variable.by_node.get(node) {
            return Some(value);
        }
        let from_node = match &variable.from_node {
            None => None,
            Some(FromNode::Field(NodeField::Name)) => Some(node),
            // A node that has not been read may well have a value, so it does not get the default.
            Some(_) => self
                .from_nodes
                .get(node)?
                .get(&variable.name)
                .map(String::as_str),
        };
        from_node.or(variable.default.as_deref())
    }

    /// The revision's `pod` as `node` gets it.
    pub fn render(&self, pod: &Manifest, node: &str) -> Result<Manifest, RenderError> {
        Ok(pod.with_values(&self.values(node)?)?)
    }

    /// Whether the two differ at most in which nodes they have read.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let is_same_there = |(node, values): (&String, &Values)| {
            other
                .from_nodes
                .get(node)
                .is_none_or(|others| others == values)
        };
        self.definitions == other.definitions
            && self.rendered_volumes == other.rendered_volumes
            && self.from_nodes.iter().all(is_same_there)
    }

    /// Whether these agree with `other`, and have read every node that it has.
    pub fn covers(&self, other: &Self) -> bool {
        self.agrees_with(other)
            && other
                .from_nodes
                .keys()
                .all(|node| self.from_nodes.contains_key(node))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_value_comes_by_node_then_from_the_node_then_by_default() {
        let definition = json!([{"name": "X", "byNode": {"a": "listed"}, "fromNode": {"label": "x"}, "default": "default"}]);
        let mut variables = Variables::new(&Vec::deserialize(definition).unwrap(), &[]);
        let (labelled, none) = ([("x".into(), "label".into())].into(), BTreeMap::new());
        for (name, labels) in [("a", &labelled), ("b", &labelled), ("c", &none)] {
            variables.read_node(
                name,
                NodeMetadata {
                    labels,
                    annotations: &none,
                    addresses: &BTreeMap::new(),
                },
            );
        }
        let values = ["a", "b", "c"].map(|node| variables.values(node).unwrap()["X"].clone());
        assert_eq!(values, ["listed", "label", "default"]);
        assert_eq!(
            variables.values("unread"),
            Err(RenderError::NoValue("X".into()))
        );
    }
}
