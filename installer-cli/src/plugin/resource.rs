//! A StaticPodSet or one of OpenShift's resources.

use installer_api::Revision;
use installer_api::client::{Api, Collection};
use installer_api::manifest::InputKind;
use installer_api::protocol::Layout;
use installer_api::protocol::{UninstallMode, annotation};
use installer_api::resource::{OperatorKind, StaticPodSet, Status};
use installer_api::text::object_name;

use kube::core::{ApiResource, ObjectMeta};
use serde::Deserialize;
use serde_json::Value;

use super::{Connection, Result};

/// The name of each of OpenShift's resources.
const CLUSTER: &str = "cluster";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Set,
    OpenShift(OperatorKind),
}

impl Kind {
    pub fn api_resource(self) -> ApiResource {
        match self {
            Self::Set => ApiResource::erase::<StaticPodSet>(&()),
            Self::OpenShift(kind) => kind.resource(),
        }
    }

    /// The namespace to look in. OpenShift's resources have none.
    pub fn namespace(self, api: &Api, connection: &Connection) -> Option<String> {
        match self {
            Self::Set => Some(connection.namespace(api)),
            Self::OpenShift(_) => None,
        }
    }
}

/// What the user typed for NAME.
#[derive(Clone, Debug, PartialEq)]
pub struct Name {
    pub kind: Kind,
    pub name: String,
}

impl std::str::FromStr for Name {
    type Err = installer_api::BoxError;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let (kind, name) = text.split_once('/').unwrap_or(("sps", text));
        // kubectl accepts the plural, and a group after a dot.
        let kind = kind
            .split('.')
            .next()
            .unwrap_or(kind)
            .trim_end_matches('s')
            .to_lowercase();
        let kind = match <OperatorKind as clap::ValueEnum>::from_str(&kind, true) {
            Ok(kind) if name == CLUSTER => Kind::OpenShift(kind),
            _ if matches!(kind.as_str(), "staticpodset" | "sp") => Kind::Set,
            _ => {
                return Err(
                    "use a set's name, or kubeapiserver/cluster, kubescheduler/cluster, \
                            kubecontrollermanager/cluster or etcd/cluster"
                        .into(),
                );
            }
        };
        Ok(Self {
            kind,
            name: object_name(name)?,
        })
    }
}

/// The resource as the API server sends it.
#[derive(Clone, Debug, Deserialize)]
pub struct Object {
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: Value,
    #[serde(default)]
    pub status: Value,
}

pub struct Resource {
    pub kind: Kind,
    /// Where its pods and revisions are.
    pub namespace: String,
    /// For OpenShift's resources this knows no input, since only their controller has the list.
    pub layout: Layout,
    pub metadata: ObjectMeta,
    pub spec: Value,
    pub status: Status,
}

impl Resource {
    pub fn new(
        kind: Kind,
        Object {
            metadata,
            spec,
            status,
        }: Object,
        connection: &Connection,
    ) -> Result<Self> {
        let name = metadata.name.as_deref().unwrap_or_default();
        let (namespace, layout) = match kind {
            Kind::Set => {
                let namespace = metadata.namespace.clone().unwrap_or_default();
                let layout = Layout::set(&namespace, name);
                (namespace, layout)
            }
            Kind::OpenShift(kind) => {
                let namespace = connection
                    .namespace
                    .clone()
                    .unwrap_or_else(|| format!("openshift-{}", kind.operand()));
                (
                    namespace,
                    Layout::library_go(&format!("{}-pod", kind.operand()), Vec::new()),
                )
            }
        };
        let status: Option<Status> = serde_json::from_value(status).map_err(|error| {
            format!("the status of {name} in {namespace} cannot be read: {error}")
        })?;
        Ok(Self {
            kind,
            namespace,
            layout,
            metadata,
            spec,
            status: status.unwrap_or_default(),
        })
    }

    pub async fn get(
        api: &Api,
        connection: &Connection,
        Name { kind, name }: &Name,
    ) -> Result<Self> {
        let namespace = kind.namespace(api, connection);
        if let Some(object) = api
            .collection(&kind.api_resource(), namespace.as_deref())
            .get(name)
            .await?
        {
            return Self::new(*kind, object, connection);
        }
        let kind = kind.api_resource().kind;
        Err(match namespace {
            Some(namespace) => format!("there is no {kind} {name} in the namespace {namespace}; `kubectl staticpod status -A` lists them"),
            None => format!("this cluster has no {kind} resource"),
        }
        .into())
    }

    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    /// `namespace/name`, or `kind/name` for a resource with no namespace.
    pub fn display_name(&self) -> String {
        let scope = self
            .metadata
            .namespace
            .clone()
            .unwrap_or_else(|| self.kind.api_resource().kind.to_lowercase());
        format!("{scope}/{}", self.name())
    }

    /// What a `release` that has not finished is to do with the pods.
    pub fn release_mode(&self) -> Option<UninstallMode> {
        let mode = self
            .metadata
            .annotations
            .as_ref()?
            .get(annotation::RELEASE)?;
        serde_json::from_value(mode.as_str().into()).ok()
    }

    pub fn is_releasing(&self) -> bool {
        self.status
            .condition("Progressing")
            .is_some_and(|condition| condition.reason == "Releasing")
    }

    pub fn collection(&self, api: &Api) -> Collection<Value> {
        api.collection(
            &self.kind.api_resource(),
            self.metadata.namespace.as_deref(),
        )
    }

    pub fn latest(&self) -> Result<Revision> {
        Ok(self
            .status
            .latest()
            .ok_or_else(|| format!("{} has no revision yet", self.display_name()))?)
    }

    pub fn pinned_revision(&self) -> Option<Revision> {
        self.spec["pinnedRevision"].as_i64()?.try_into().ok()
    }

    /// Whether this input is the ConfigMap in which a set stores its template.
    pub fn is_template(&self, kind: InputKind, name: &str) -> bool {
        self.spec["template"].is_object()
            && kind == InputKind::ConfigMap
            && name == self.layout.pod_input.name
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_read_as_kubectl_would() {
        let kind = |text: &str| text.parse::<Name>().ok().map(|name| name.kind);
        for text in ["web", "sps/web", "StaticPodSets.staticpod.dev/web"] {
            assert_eq!(kind(text), Some(Kind::Set), "{text}");
        }
        assert_eq!(
            kind("etcds.operator.openshift.io/cluster"),
            Some(Kind::OpenShift(OperatorKind::Etcd))
        );
        assert_eq!(
            ["etcd/other", "pod/web", "../web", "Web"].map(kind),
            [None; 4]
        );
    }
}
