//! A StaticPodSet or one of OpenShift's resources, and its revisions.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use installer_api::Revision;
use installer_api::client::{Api, core_path};
use installer_api::input::{Content, Kind};
use installer_api::manifest::Manifest;
use installer_api::names::{self, Names, REDEPLOY_KEY, annotation};
use installer_api::openshift::OperatorKind;
use installer_api::set::StaticPodSet;
use installer_api::status::Status;
use installer_api::template;
use kube::core::{ApiResource, DynamicObject, ObjectMeta};
use serde::Deserialize;
use serde_json::Value;

use crate::{Result, Target};

/// What the user typed for NAME.
#[derive(Clone)]
pub enum Name {
    Set(String),
    OpenShift(OperatorKind),
}

impl std::str::FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let Some((kind, name)) = text.split_once('/') else { return names::object_name(text).map(Self::Set) };
        let kind = kind.split('.').next().unwrap_or(kind).trim_end_matches('s').to_lowercase();
        match <OperatorKind as clap::ValueEnum>::from_str(&kind, true) {
            Ok(kind) if name == "cluster" => Ok(Self::OpenShift(kind)),
            _ if matches!(kind.as_str(), "staticpodset" | "sp") => names::object_name(name).map(Self::Set),
            _ => Err("use a set's name, or kubeapiserver/cluster, kubescheduler/cluster, kubecontrollermanager/cluster or etcd/cluster".into()),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct Stored {
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: Value,
    #[serde(default)]
    pub status: Status,
}

pub struct Subject {
    /// `None` is a set.
    pub kind: Option<OperatorKind>,
    /// Where its pods and revisions are.
    pub namespace: String,
    pub stored: Stored,
}

/// A revision's status ConfigMap, and its copies by their inputs' names.
pub struct Snapshot {
    pub marker: Content,
    pub copies: BTreeMap<(Kind, String), Content>,
}

pub fn resource_of(kind: Option<OperatorKind>) -> ApiResource {
    kind.map_or_else(|| ApiResource::erase::<StaticPodSet>(&()), OperatorKind::resource)
}

pub fn collection(kind: Option<OperatorKind>, namespace: Option<&str>) -> String {
    <DynamicObject as kube::Resource>::url_path(&resource_of(kind), namespace)
}

impl Subject {
    pub fn new(kind: Option<OperatorKind>, stored: Stored, target: &Target) -> Self {
        let by_convention = || kind.map(|kind| format!("openshift-{}", kind.operand()));
        let namespace = stored.metadata.namespace.clone().or_else(|| target.namespace.clone()).or_else(by_convention);
        Self { kind, namespace: namespace.unwrap_or_default(), stored }
    }

    pub async fn get(api: &Api, target: &Target, name: &Name) -> Result<Self> {
        let namespace = target.namespace(api);
        let (kind, path, missing) = match name {
            Name::Set(name) => {
                let missing = format!(
                    "there is no StaticPodSet {name} in the namespace {namespace}; `kubectl staticpod status -A` lists them"
                );
                (None, format!("{}/{name}", collection(None, Some(&namespace))), missing)
            }
            Name::OpenShift(kind) => (
                Some(*kind),
                collection(Some(*kind), None) + "/cluster",
                format!("this cluster has no {kind:?} resource"),
            ),
        };
        Ok(Self::new(kind, api.get(&path).await?.ok_or(missing)?, target))
    }

    pub fn name(&self) -> &str {
        self.stored.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn title(&self) -> String {
        let scope = self.kind.map_or_else(|| self.namespace.clone(), |kind| format!("{kind:?}").to_lowercase());
        format!("{scope}/{}", self.name())
    }

    pub fn path(&self) -> String {
        format!("{}/{}", collection(self.kind, self.stored.metadata.namespace.as_deref()), self.name())
    }

    fn names(&self) -> Names {
        if self.kind.is_none() { Names::of_set(self.name()) } else { Names::default() }
    }

    /// The complete revisions. Secrets are read only when asked for, since that needs more rights.
    pub async fn revisions(&self, api: &Api, with_secrets: bool) -> Result<BTreeMap<Revision, Snapshot>> {
        let selector = if self.kind.is_none() {
            format!("{}%3D{}", names::SET_LABEL, self.name())
        } else {
            names::INSTANCE_LABEL.into()
        };
        let list = |kind: Kind| {
            let path = format!("{}?labelSelector={selector}", core_path(&self.namespace, kind.plural()));
            async move {
                Content::list(api, &path, kind).await.map(|all| all.into_iter().map(move |content| (kind, content)))
            }
        };
        let kinds = [Kind::ConfigMap].into_iter().chain(with_secrets.then_some(Kind::Secret));
        let objects = try_join_all(kinds.map(list)).await?.into_iter().flatten();
        let names = self.names();
        let (mut revisions, mut copies) = (BTreeMap::new(), Vec::new());
        for (kind, content) in objects {
            let name = content.metadata.name.clone().unwrap_or_default();
            let is_unready = content
                .metadata
                .annotations
                .iter()
                .flatten()
                .any(|(key, value)| key == annotation::READY && value != "true");
            match names.parse_revision_status(&name).filter(|_| kind == Kind::ConfigMap) {
                Some(_) if is_unready => {}
                Some(number) => _ = revisions.insert(number, Snapshot { marker: content, copies: BTreeMap::new() }),
                None => copies.push((kind, name, content)),
            }
        }
        for (kind, name, content) in copies {
            let parts = name.strip_prefix(&names.prefixed("")).and_then(|name| name.rsplit_once('-'));
            if let Some((input, revision)) =
                parts.and_then(|(input, number)| Some((input, revisions.get_mut(&names::number(number)?)?)))
            {
                revision.copies.insert((kind, input.into()), content);
            }
        }
        Ok(revisions)
    }

    /// Whether the latest revision holds what the inputs hold now. Status alone cannot say, just after an edit.
    pub async fn has_latest_inputs(&self, api: &Api) -> Result<bool> {
        let (Stored { spec, status, .. }, names) = (&self.stored, self.names());
        let Some(latest) = status.latest() else { return Ok(false) };
        let inputs: Vec<(Kind, String)> = match spec["template"].as_object() {
            Some(_) if !spec["pinnedRevision"].is_null() => return Ok(true),
            Some(pod) => match Manifest::from_template(pod, &self.namespace, self.name())
                .and_then(|pod| template::volumes(&pod))
            {
                Ok(volumes) => template::inputs(&volumes).into_iter().map(|input| (input.kind, input.name)).collect(),
                Err(_) => return Ok(false),
            },
            None => self
                .revisions(api, true)
                .await?
                .remove(&latest)
                .into_iter()
                .flat_map(|revision| revision.copies.into_keys())
                .collect(),
        };
        let compare = |(kind, name): (Kind, String)| {
            let copy = names.copy(&name, latest);
            async move {
                let read = |name| Content::fetch(api, &self.namespace, kind, name);
                let (mut live, copy) = futures::try_join!(read(&name), read(&copy))?;
                // OpenShift's resources hold this key in their spec, and only the copy need have it.
                let reason = spec[REDEPLOY_KEY].as_str().filter(|reason| !reason.is_empty() && self.kind.is_some());
                if let Some((live, reason)) =
                    live.as_mut().filter(|live| live.text.contains_key(names::POD_KEY)).zip(reason)
                {
                    live.text.insert(REDEPLOY_KEY.into(), reason.into());
                }
                Ok::<_, installer_api::client::ApiError>(Content::same(live.as_ref(), copy.as_ref()))
            }
        };
        Ok(try_join_all(inputs.into_iter().map(compare)).await?.into_iter().all(|is_same| is_same))
    }
}
