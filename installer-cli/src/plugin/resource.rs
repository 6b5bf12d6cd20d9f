//! A StaticPodSet or one of OpenShift's resources, and its revisions.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use installer_api::Revision;
use installer_api::client::{Api, ApiError, Collection};
use installer_api::manifest::{Content, Input, InputKind};
use installer_api::protocol::names::{POD_KEY, REDEPLOY_KEY};
use installer_api::protocol::{Layout, Lookup, RevisionMarker, Snapshot};
use installer_api::resource::{OperatorKind, StaticPodSet, Status};
use installer_api::text::{canonical_number, object_name};
use kube::api::ListParams;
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

pub struct StoredRevision {
    /// Its status ConfigMap.
    pub marker: Content,
    /// Its copies, by their inputs' kinds and names.
    pub copies: BTreeMap<(InputKind, String), Content>,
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

    pub fn pinned_revision(&self) -> Option<i64> {
        self.spec["pinnedRevision"].as_i64()
    }

    /// Whether this input is the ConfigMap in which a set stores its template.
    pub fn is_template(&self, kind: InputKind, name: &str) -> bool {
        self.spec["template"].is_object()
            && kind == InputKind::ConfigMap
            && name == self.layout.pod_input.name
    }

    /// The complete revisions, with their copies of these kinds. Reading Secrets needs more rights.
    pub async fn revisions(
        &self,
        api: &Api,
        kinds: &[InputKind],
    ) -> Result<BTreeMap<Revision, StoredRevision>> {
        let params = &ListParams::default().labels(&self.layout.revision_selector());
        let lists = try_join_all(
            kinds
                .iter()
                .map(|kind| api.list_contents(&self.namespace, *kind, params)),
        )
        .await?;
        let names = &self.layout.names;
        let mut revisions = BTreeMap::new();
        let mut copies = Vec::new();
        for (kind, list) in kinds.iter().zip(lists) {
            for content in list {
                let name = content.metadata.name.clone().unwrap_or_default();
                match (kind, names.parse_revision_status(&name)) {
                    (InputKind::ConfigMap, Some(_))
                        if !RevisionMarker::from(&content.metadata).ready => {}
                    (InputKind::ConfigMap, Some(number)) => {
                        revisions.insert(
                            number,
                            StoredRevision {
                                marker: content,
                                copies: BTreeMap::new(),
                            },
                        );
                    }
                    _ => copies.push((*kind, name, content)),
                }
            }
        }
        for (kind, name, content) in copies {
            if let Some((input, number)) = name
                .strip_prefix(&names.prefixed(""))
                .and_then(|name| name.rsplit_once('-'))
                && let Some(revision) =
                    canonical_number(number).and_then(|number| revisions.get_mut(&number))
            {
                revision.copies.insert((kind, input.into()), content);
            }
        }
        Ok(revisions)
    }

    /// Whether the latest revision holds what the inputs hold now. Just after an edit, the status cannot say.
    pub async fn has_latest_inputs(&self, api: &Api) -> Result<bool> {
        let Some(latest) = self.status.latest() else {
            return Ok(false);
        };
        if self.pinned_revision().is_some() {
            return Ok(true);
        }
        let template = self.spec["template"].as_object();
        let layout = match template {
            Some(_) => self.layout.clone(),
            None => self.layout_of(api, latest).await?,
        };
        // Reading the pod reveals its inputs, so this takes more than one round of requests.
        let mut objects = BTreeMap::<(InputKind, String), Lookup>::new();
        loop {
            let mut unread = BTreeSet::new();
            let read = &mut |kind, name: &str| {
                let key = (kind, name.to_owned());
                objects.get(&key).cloned().unwrap_or_else(|| {
                    unread.insert(key);
                    Lookup::Absent
                })
            };
            let stored = Snapshot::stored(&layout, latest, read);
            let wanted = match template {
                Some(template) => {
                    Snapshot::from_template(&layout, template, &self.namespace, self.name(), read)
                }
                None => Snapshot::from_configmap(&layout, read),
            };
            if unread.is_empty() {
                let (Ok(stored), Ok(mut wanted)) = (stored, wanted) else {
                    return Ok(false);
                };
                wanted.set_redeploy_reason(
                    &layout,
                    self.spec[REDEPLOY_KEY].as_str().unwrap_or_default(),
                );
                return Ok(wanted.changes_since(Some(&stored)).is_empty());
            }
            let reads = unread.into_iter().map(|key| async move {
                let content = api.get_content(&self.namespace, key.0, &key.1).await?;
                Ok::<_, ApiError>((key, Lookup::from(content)))
            });
            objects.extend(try_join_all(reads).await?);
        }
    }

    /// library-go's layout, with the inputs that `revision` has copies of.
    async fn layout_of(&self, api: &Api, revision: Revision) -> Result<Layout> {
        let mut revisions = self
            .revisions(api, &[InputKind::ConfigMap, InputKind::Secret])
            .await?;
        let copies = revisions
            .remove(&revision)
            .map(|revision| revision.copies)
            .unwrap_or_default();
        let mut pod_configmap = self.layout.pod_input.name.clone();
        if !copies.contains_key(&(InputKind::ConfigMap, pod_configmap.clone()))
            && let Some(((_, name), _)) = copies
                .iter()
                .find(|(_, content)| content.text.contains_key(POD_KEY))
        {
            pod_configmap = name.clone();
        }
        let mut inputs: Vec<Input> = copies
            .into_keys()
            .map(|(kind, name)| Input {
                kind,
                name,
                optional: true,
            })
            .collect();
        inputs.retain(|input| !input.is_same_object(&Input::config_map(&pod_configmap)));
        Ok(Layout::library_go(&pod_configmap, inputs))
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
