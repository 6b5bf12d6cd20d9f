//! The cluster's nodes, and where each static pod runs.

use std::collections::BTreeMap;

use installer_api::client::Api;
use installer_api::protocol::{NodeMetadata, annotation};
use installer_api::resource::NodeField;
use k8s_openapi::api::core::v1::{self, NodeAddress};
use kube::api::ListParams;
use kube::core::{ApiResource, ObjectMeta};
use serde::Deserialize;

use crate::plugin::Result;

/// By name. Offline there are none.
pub type Nodes = BTreeMap<String, Node>;

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub addresses: BTreeMap<NodeField, String>,
}

impl Node {
    pub fn metadata(&self) -> NodeMetadata<'_> {
        NodeMetadata {
            labels: &self.labels,
            annotations: &self.annotations,
            addresses: &self.addresses,
        }
    }

    pub fn internal_ip(&self) -> Option<&str> {
        self.addresses
            .get(&NodeField::InternalIP)
            .map(String::as_str)
    }
}

#[derive(Deserialize)]
struct ApiNode {
    metadata: ObjectMeta,
    #[serde(default)]
    status: ApiNodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ApiNodeStatus {
    addresses: Vec<NodeAddress>,
}

pub async fn list(api: &Api) -> Result<Nodes> {
    let nodes = api.collection::<ApiNode>(&ApiResource::erase::<v1::Node>(&()), None);
    let mut by_name = Nodes::new();
    for ApiNode { metadata, status } in nodes.list(&ListParams::default()).await? {
        let listed = status.addresses.iter();
        let node = Node {
            labels: metadata.labels.unwrap_or_default(),
            annotations: metadata.annotations.unwrap_or_default(),
            addresses: NodeField::first_addresses(
                listed.map(|entry| (entry.type_.as_str(), entry.address.as_str())),
            ),
        };
        by_name.insert(metadata.name.unwrap_or_default(), node);
    }
    Ok(by_name)
}

/// The nodes that show a mirror of each static pod in `namespace`, by the pod's name.
pub async fn static_pods(api: &Api, namespace: &str) -> Result<BTreeMap<String, Vec<String>>> {
    let mut by_pod = BTreeMap::<String, Vec<String>>::new();
    for mirror in api
        .namespaced::<v1::Pod>(namespace)
        .list_metadata(&ListParams::default())
        .await?
    {
        let mut owners = mirror.owner_references.into_iter().flatten();
        if mirror
            .annotations
            .is_some_and(|annotations| annotations.contains_key(annotation::MIRROR))
            && let Some(node) = owners.find(|owner| owner.kind == "Node")
            && let Some(pod) = mirror
                .name
                .unwrap_or_default()
                .strip_suffix(&format!("-{}", node.name))
        {
            by_pod.entry(pod.into()).or_default().push(node.name);
        }
    }
    Ok(by_pod)
}
