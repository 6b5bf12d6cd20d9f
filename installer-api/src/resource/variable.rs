//! A value that differs from node to node.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A value that differs from node to node. It comes from byNode, or else fromNode, or else the default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Variable {
    /// $(NAME) stands for its value.
    #[schemars(length(max = 63), regex(pattern = r"^[A-Za-z_][A-Za-z0-9_]*$"))]
    pub name: String,
    /// The values, by the names of their nodes.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub by_node: BTreeMap<String, String>,
    /// Where in the Node object the value is: in one field, label or annotation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_node: Option<FromNode>,
    /// The value for any other node. Without one, such a node gets no revision.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default: Option<String>,
}

/// Where in the Node object a value is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum FromNode {
    /// The node's name, or its first address of this type.
    Field(NodeField),
    /// The label with this key.
    Label(String),
    /// The annotation with this key.
    Annotation(String),
}

/// The node's name, or its first address of this type.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[allow(
    missing_docs,
    reason = "docs on variants would replace the field's description in the CRD"
)]
pub enum NodeField {
    Name,
    InternalIP,
    ExternalIP,
    Hostname,
    InternalDNS,
    ExternalDNS,
}

impl NodeField {
    /// The first address of each type, from the `type` and `address` of each that a node lists.
    pub fn first_addresses<'a>(
        listed: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> BTreeMap<Self, String> {
        let mut addresses = BTreeMap::new();
        for (kind, address) in listed {
            if let Ok(field) = serde_json::from_value(kind.into()) {
                addresses.entry(field).or_insert_with(|| address.into());
            }
        }
        addresses
    }
}
