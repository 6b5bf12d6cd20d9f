//! Writing a revision: its status ConfigMap, then its copies, and last the annotation that it is complete.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};
use installer_api::client::{Api, ApiError, CONCURRENCY, Collection};
use installer_api::manifest::{Content, Input, InputKind};
use installer_api::protocol::{Layout, Lookup, RevisionMarker, Snapshot, Summary, annotation};
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::core::params::ValidationDirective;
use kube::core::{ApiResource, ObjectMeta};
use serde_json::{Value, json};

use super::cache::version;
use crate::plan::{DegradedCause, Desired, NewRevision};

const TOKEN_SECRET: &str = "kubernetes.io/service-account-token";

pub struct RevisionWriter<'a> {
    pub api: &'a Api,
    pub desired: &'a Desired,
    pub layout: &'a Layout,
    pub revision: &'a NewRevision,
    /// The owners of the status ConfigMap.
    pub owners: Vec<OwnerReference>,
}

pub struct WrittenRevision {
    pub marker: ObjectMeta,
    /// Each copy by kind and name. There are none if the revision was complete already.
    pub copies: Vec<((InputKind, String), Lookup)>,
}

#[derive(Debug, PartialEq)]
pub enum WriteError {
    /// This object has changed since it was read, so the revision is no longer the one that is wanted.
    Outdated((InputKind, String)),
    Refused(DegradedCause),
}

impl<Cause: Into<DegradedCause>> From<Cause> for WriteError {
    fn from(cause: Cause) -> Self {
        Self::Refused(cause.into())
    }
}

impl RevisionWriter<'_> {
    /// Has the API server validate each distinct rendering of the pod, as the mirror pod that it would become.
    pub async fn dry_run(&self) -> Result<(), DegradedCause> {
        let runs: Vec<_> = self
            .revision
            .distinct_nodes
            .iter()
            .map(|node| self.dry_run_for(node))
            .collect();
        stream::iter(runs).buffered(CONCURRENCY).try_collect().await
    }

    async fn dry_run_for(&self, node: &str) -> Result<(), DegradedCause> {
        let Snapshot { pod, variables, .. } = &self.revision.snapshot;
        let invalid = |cause: String| {
            let whose = if variables.definitions.is_empty() {
                String::new()
            } else {
                format!(" with the values of {node}")
            };
            DegradedCause::InvalidTemplate(format!(
                "the API server refuses the pod{whose}: {cause}"
            ))
        };
        let pod = variables
            .render(pod, node)
            .map_err(|error| invalid(error.to_string()))?;
        let pod = self
            .layout
            .example_manifest(&pod)
            .map_err(|error| invalid(error.to_string()))?
            .to_dry_run(node);
        let validation = if self.layout.rules.rejects_unknown_fields {
            ValidationDirective::Strict
        } else {
            ValidationDirective::Ignore
        };
        let pods: Collection<Value> = self.api.collection(
            &ApiResource::erase::<Pod>(&()),
            Some(&self.desired.namespace),
        );
        match pods.dry_run(&pod, validation).await {
            Ok(()) => Ok(()),
            Err(error) if matches!(error.code(), Some(400 | 422)) => {
                Err(invalid(error.source.to_string()))
            }
            Err(error) => Err(error.into()),
        }
    }

    pub async fn write(&self) -> Result<WrittenRevision, WriteError> {
        let configmaps = self.api.namespaced::<ConfigMap>(&self.desired.namespace);
        let name = self.layout.names.revision_status(self.revision.number);
        let mut status_configmap = self.status_configmap(&name);
        // An earlier try may have been interrupted, and have left some copies.
        let mut is_repeat = false;
        let marker = match configmaps.create(&status_configmap).await {
            Err(error) if error.is_conflict() => {
                let existing = configmaps.get_metadata(&name).await?.ok_or(error)?;
                if RevisionMarker::from(&existing).ready {
                    return Ok(WrittenRevision {
                        marker: existing,
                        copies: Vec::new(),
                    });
                }
                is_repeat = true;
                status_configmap.metadata.resource_version = existing.resource_version;
                configmaps.replace(&name, &status_configmap).await?
            }
            created => created?,
        };

        let owner = OwnerReference {
            api_version: "v1".into(),
            kind: "ConfigMap".into(),
            name: name.clone(),
            uid: marker.uid.unwrap_or_default(),
            ..OwnerReference::default()
        };
        let snapshot = &self.revision.snapshot;
        let mut writes = Vec::new();
        let mut inputs = Vec::from_iter(&snapshot.inputs);
        inputs
            .sort_by_key(|(_, lookup)| lookup.summary().map(|summary| version(&summary.metadata)));
        for (input, lookup) in inputs {
            if snapshot.shared.stored_by(input).is_none() {
                writes.push(self.write_copy(input, lookup.summary(), &owner, is_repeat));
            } else if is_repeat {
                self.delete_leftover(input.kind, &self.copy_name(input), &owner)
                    .await?;
            }
        }
        // The input that changed last may be busy. If it has changed again, the other copies would be wasted.
        let mut copies = Vec::new();
        if let Some(newest) = writes.pop() {
            copies.push(newest.await?);
        }
        let others = stream::iter(writes.into_iter().rev()).buffer_unordered(CONCURRENCY);
        copies.extend(others.try_collect::<Vec<_>>().await?);

        let ready = json!({
            "metadata": { "resourceVersion": marker.resource_version, "annotations": { annotation::READY: "true" } },
        });
        Ok(WrittenRevision {
            marker: configmaps.merge(&name, &ready).await?,
            copies,
        })
    }

    fn labels(&self) -> BTreeMap<String, String> {
        self.layout
            .revision_labels(&self.desired.namespace, &self.desired.pod_name)
    }

    fn status_configmap(&self, name: &str) -> ConfigMap {
        ConfigMap {
            metadata: ObjectMeta {
                name: Some(name.into()),
                labels: Some(self.labels()),
                annotations: Some(BTreeMap::from([(annotation::READY.into(), "false".into())])),
                owner_references: Some(self.owners.clone()),
                ..ObjectMeta::default()
            },
            data: Some(BTreeMap::from([
                ("revision".into(), self.revision.number.to_string()),
                ("reason".into(), self.revision.reason.clone()),
            ])),
            ..ConfigMap::default()
        }
    }

    fn copy_name(&self, input: &Input) -> String {
        self.layout.names.copy(&input.name, self.revision.number)
    }

    /// Reads the object that `summary` was made of. A template's pod is in the summary alone.
    async fn read_source(&self, kind: InputKind, summary: &Summary) -> Result<Content, WriteError> {
        let name = summary.metadata.name.clone();
        let source = match &name {
            Some(name) => {
                self.api
                    .get_content(&self.desired.namespace, kind, name)
                    .await?
            }
            None => Some(Content::default()),
        };
        source
            .and_then(|source| summary.content_from(source))
            .ok_or_else(|| WriteError::Outdated((kind, name.unwrap_or_default())))
    }

    /// `None` for `summary` is an optional input that is absent.
    async fn write_copy(
        &self,
        input: &Input,
        summary: Option<&Summary>,
        owner: &OwnerReference,
        is_repeat: bool,
    ) -> Result<((InputKind, String), Lookup), WriteError> {
        let name = self.copy_name(input);
        let Some(summary) = summary else {
            if is_repeat {
                self.delete_leftover(input.kind, &name, owner).await?;
            }
            return Ok(((input.kind, name), Lookup::Absent));
        };
        let source = self.read_source(input.kind, summary).await?;
        let mut copy = copy_of(source, &name, self.layout)?;
        let shared = &self.revision.snapshot.shared;
        if *input == self.layout.pod_input && !shared.is_empty() {
            let annotations = copy.metadata.annotations.get_or_insert_default();
            annotations.insert(annotation::SHARED_COPIES.into(), shared.to_string());
        }
        copy.metadata
            .labels
            .get_or_insert_default()
            .extend(self.labels());
        copy.metadata.owner_references = Some(vec![owner.clone()]);
        copy.metadata = match self.create(input.kind, &copy).await {
            Err(error) if error.is_conflict() => {
                self.delete_leftover(input.kind, &name, owner).await?;
                self.create(input.kind, &copy).await?
            }
            created => created?,
        };
        Ok(((input.kind, name), Lookup::from(Some(copy))))
    }

    async fn create(&self, kind: InputKind, copy: &Content) -> Result<ObjectMeta, ApiError> {
        let Content {
            metadata,
            secret_type,
            text,
            binary,
        } = copy.clone();
        let immutable = if self.layout.rules.copies_metadata {
            None
        } else {
            Some(true)
        };
        let namespace = &self.desired.namespace;
        match kind {
            InputKind::ConfigMap => {
                let object = ConfigMap {
                    metadata,
                    immutable,
                    data: Some(text),
                    binary_data: Some(binary),
                };
                self.api.namespaced(namespace).create(&object).await
            }
            InputKind::Secret => {
                let object = Secret {
                    metadata,
                    immutable,
                    data: Some(binary),
                    type_: secret_type,
                    string_data: None,
                };
                self.api.namespaced(namespace).create(&object).await
            }
        }
    }

    /// Deletes a copy that an interrupted try left. An object that is anyone else's stays.
    async fn delete_leftover(
        &self,
        kind: InputKind,
        name: &str,
        owner: &OwnerReference,
    ) -> Result<(), DegradedCause> {
        let objects = self.api.inputs(&self.desired.namespace, kind);
        let Some(found) = objects.get_metadata(name).await? else {
            return Ok(());
        };
        if !found
            .owner_references
            .iter()
            .flatten()
            .any(|reference| reference.name == owner.name)
        {
            return Err(DegradedCause::NameTaken {
                object: kind.describe(name),
            });
        }
        objects.delete(name, found.uid.as_deref()).await?;
        Ok(())
    }
}

/// What a revision's copy of `source` holds.
fn copy_of(source: Content, name: &str, layout: &Layout) -> Result<Content, DegradedCause> {
    let mut copy = Content {
        metadata: ObjectMeta {
            name: Some(name.into()),
            ..ObjectMeta::default()
        },
        secret_type: None,
        text: source.text,
        binary: source.binary,
    };
    if !layout.rules.copies_metadata {
        return Ok(copy);
    }
    copy.metadata.labels = source.metadata.labels;
    copy.metadata.annotations = source.metadata.annotations;
    if source.secret_type.as_deref() != Some(TOKEN_SECRET) {
        copy.secret_type = source.secret_type;
        return Ok(copy);
    }
    // The token controller would manage a copy of this type, so the copy is a plain Secret.
    if copy
        .binary
        .get("token")
        .is_none_or(|token| token.0.is_empty())
    {
        return Err(DegradedCause::MissingToken { copy: name.into() });
    }
    if let Some(annotations) = &mut copy.metadata.annotations {
        annotations.retain(|key, _| !key.starts_with("kubernetes.io/service-account."));
    }
    Ok(copy)
}

#[cfg(test)]
mod tests {

    use k8s_openapi::ByteString;

    use super::*;

    fn token_secret(token: &str) -> Content {
        let annotations = [
            ("kubernetes.io/service-account.name".into(), "a".into()),
            ("team".into(), "b".into()),
        ];
        Content {
            metadata: ObjectMeta {
                annotations: Some(annotations.into()),
                ..ObjectMeta::default()
            },
            secret_type: Some(TOKEN_SECRET.into()),
            binary: [("token".into(), ByteString(token.into()))].into(),
            ..Content::default()
        }
    }

    #[test]
    fn a_sets_copy_takes_only_the_data() {
        let copy = copy_of(token_secret("t"), "copy", &Layout::set("demo", "web")).unwrap();
        assert_eq!(
            (
                copy.files()["token"],
                &copy.secret_type,
                &copy.metadata.annotations
            ),
            (&b"t"[..], &None, &None)
        );
    }

    #[test]
    fn library_gos_copy_of_a_token_is_a_plain_secret_and_waits_for_the_token() {
        let layout = Layout::library_go("web-pod", Vec::new());
        let copy = copy_of(token_secret("t"), "copy", &layout).unwrap();
        assert_eq!(
            (
                copy.secret_type,
                Vec::from_iter(copy.metadata.annotations.unwrap().into_keys())
            ),
            (None, vec!["team".to_owned()])
        );
        assert_eq!(
            copy_of(token_secret(""), "copy", &layout),
            Err(DegradedCause::MissingToken {
                copy: "copy".into()
            })
        );
    }
}
