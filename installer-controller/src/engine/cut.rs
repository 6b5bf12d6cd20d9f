//! Writing a revision: its status ConfigMap, its copies, and last the mark that it is complete.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};
use installer_api::client::{Api, ApiError, CONCURRENCY, core_path};
use installer_api::input::{Content, Input, Kind};
use installer_api::names::{self, annotation};
use kube::core::ObjectMeta;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::wire::Written;
use crate::plan::revisions::{Marker, as_on_a_node};
use crate::plan::{Cut, Desired, Problem};

impl From<ApiError> for Problem {
    fn from(error: ApiError) -> Self {
        match error.code {
            Some(401 | 403) => Self::new("Forbidden", error.to_string()),
            Some(400 | 413 | 422) => Self::new("Rejected", error.to_string()),
            _ => Self::new("ApiError", error.to_string()),
        }
    }
}

/// Has the API server check the pod as the mirror pod that it will become.
pub async fn dry_run(api: &Api, desired: &Desired, cut: &Cut, node: &str) -> Result<(), Problem> {
    let invalid = |cause: String| Problem::new("InvalidTemplate", format!("the API server refuses the pod: {cause}"));
    let mut pod = as_on_a_node(desired, &cut.pod).map_err(|error| invalid(error.to_string()))?;
    pod.annotate(annotation::MIRROR, "dry-run");
    let mut pod = pod.value().clone();
    let metadata = &pod["metadata"];
    let name = format!("{}-dry-run", desired.pod_name);
    pod["metadata"] = json!({ "name": name, "labels": metadata["labels"], "annotations": metadata["annotations"] });
    pod["spec"]["nodeName"] = node.into();
    // The kubelet would drop a mistyped field in silence. library-go's users rely on that.
    let validation = if desired.is_template() { "Strict" } else { "Ignore" };
    let path = format!("{}?dryRun=All&fieldValidation={validation}", core_path(&desired.namespace, "pods"));
    match api.create::<IgnoredAny>(&path, &pod).await {
        Err(error) if matches!(error.code, Some(400 | 422)) => Err(invalid(error.cause)),
        // A name is checked last.
        Err(error) if !error.is_conflict() => Err(error.into()),
        _ => Ok(()),
    }
}

/// A revision that has been written.
pub struct Done {
    pub marker: ObjectMeta,
    /// Each copy by kind and name. `None` is an optional input that is absent.
    pub copies: Vec<((Kind, String), Option<Content>)>,
}

pub struct Cutter<'a> {
    pub api: &'a Api,
    pub desired: &'a Desired,
    pub cut: &'a Cut,
    /// The owner references of the status ConfigMap.
    pub owners: Value,
}

impl Cutter<'_> {
    pub async fn write(&self) -> Result<Done, Problem> {
        let name = self.desired.names().revision_status(self.cut.number);
        let (collection, namespace) = (self.path(Kind::ConfigMap), &self.desired.namespace);
        let mut marker = json!({
            "metadata": { "name": name, "labels": self.labels(), "annotations": { annotation::READY: "false" }, "ownerReferences": self.owners },
            "data": { "revision": self.cut.number.to_string(), "reason": self.cut.reason },
        });
        let (claimed, is_leftover) = match self.api.create::<Written>(&collection, &marker).await {
            Err(error) if error.is_conflict() => {
                let found = Content::fetch(self.api, namespace, Kind::ConfigMap, &name).await?.ok_or(error)?;
                if Marker::of(&found.metadata).ready {
                    return Ok(Done { marker: found.metadata, copies: Vec::new() });
                }
                marker["metadata"]["resourceVersion"] = found.metadata.resource_version.into();
                (self.api.replace::<Written>(&format!("{collection}/{name}"), &marker).await?, true)
            }
            created => (created?, false),
        };
        let owner = json!({ "apiVersion": "v1", "kind": "ConfigMap", "name": name, "uid": claimed.metadata.uid });
        let writes: Vec<_> = self
            .cut
            .copies
            .iter()
            .map(|(input, content)| self.copy(input, content.as_deref(), &owner, is_leftover))
            .collect();
        let copies = stream::iter(writes).buffer_unordered(CONCURRENCY).try_collect().await?;
        let ready = json!({ "metadata": { "resourceVersion": claimed.metadata.resource_version, "annotations": { annotation::READY: "true" } } });
        let marker = self.api.merge::<Written>(&format!("{collection}/{name}"), &ready).await?.metadata;
        Ok(Done { marker, copies })
    }

    fn path(&self, kind: Kind) -> String {
        core_path(&self.desired.namespace, kind.plural())
    }

    fn labels(&self) -> BTreeMap<String, String> {
        let Desired { pod_name, namespace, .. } = self.desired;
        let operand = if self.desired.is_template() {
            pod_name
        } else {
            namespace.strip_prefix("openshift-").unwrap_or(pod_name)
        };
        let instance = Some(format!("{operand}-RevisionController")).filter(|label| label.len() <= 63);
        let instance = instance.map(|label| (names::INSTANCE_LABEL.to_owned(), label));
        instance
            .into_iter()
            .chain(self.desired.is_template().then(|| (names::SET_LABEL.to_owned(), pod_name.clone())))
            .collect()
    }

    async fn copy(
        &self,
        input: &Input,
        content: Option<&Content>,
        owner: &Value,
        is_leftover: bool,
    ) -> Result<((Kind, String), Option<Content>), Problem> {
        let name = self.desired.names().copy(&input.name, self.cut.number);
        let Some(content) = content else {
            if is_leftover {
                self.remove_leftover(input.kind, &name, owner).await?;
            }
            return Ok(((input.kind, name), None));
        };
        let (path, object) = (self.path(input.kind), self.object(input.kind, &name, content, owner)?);
        let written: Written = match self.api.create(&path, &object).await {
            Err(error) if error.is_conflict() => {
                self.remove_leftover(input.kind, &name, owner).await?;
                self.api.create(&path, &object).await?
            }
            created => created?,
        };
        Ok(((input.kind, name), Some(Content { metadata: written.metadata, ..content.clone() })))
    }

    /// Removes a copy that an interrupted cut left. An object that is anyone else's stays.
    async fn remove_leftover(&self, kind: Kind, name: &str, owner: &Value) -> Result<(), Problem> {
        let Some(found) = Content::fetch(self.api, &self.desired.namespace, kind, name).await? else { return Ok(()) };
        if !found.metadata.owner_references.iter().flatten().any(|reference| owner["name"] == reference.name) {
            let message = format!(
                "{} exists and is not a copy of ours; if it is another set's, rename this set or its input",
                kind.describe(name)
            );
            return Err(Problem::new("NameTaken", message));
        }
        self.api.delete::<IgnoredAny>(&format!("{}/{name}", self.path(kind)), found.metadata.uid.as_deref()).await?;
        Ok(())
    }

    fn object(&self, kind: Kind, name: &str, content: &Content, owner: &Value) -> Result<Value, Problem> {
        // A set's copies take nothing but content: a GitOps tool would prune whatever bore its labels.
        let source = Some(content).filter(|_| !self.desired.is_template());
        let mut labels = source.and_then(|source| source.metadata.labels.clone()).unwrap_or_default();
        labels.extend(self.labels());
        let mut annotations = source.and_then(|source| source.metadata.annotations.clone()).unwrap_or_default();
        let mut secret_type = source.and_then(|source| source.secret_type.as_deref());
        if secret_type.take_if(|secret_type| *secret_type == "kubernetes.io/service-account-token").is_some() {
            if content.binary.get("token").is_none_or(|token| token.0.is_empty()) {
                return Err(Problem::new(
                    "MissingInput",
                    format!("the Secret to be copied to {name} has no token yet"),
                ));
            }
            annotations.retain(|key, _| !key.starts_with("kubernetes.io/service-account."));
        }
        let metadata =
            json!({ "name": name, "labels": labels, "annotations": annotations, "ownerReferences": [owner] });
        let immutable = self.desired.is_template().then_some(true);
        Ok(match kind {
            Kind::ConfigMap => {
                json!({ "metadata": metadata, "immutable": immutable, "data": content.text, "binaryData": content.binary })
            }
            Kind::Secret => {
                json!({ "metadata": metadata, "immutable": immutable, "data": content.binary, "type": secret_type })
            }
        })
    }
}
