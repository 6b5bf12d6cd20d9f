//! Carrying out a plan's actions.

use std::time::Duration;

use futures::{StreamExt, stream};

use installer_api::client::{ApiError, CONCURRENCY, Collection};

use installer_api::protocol::annotation;
use installer_api::protocol::names::FINALIZER;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Resource as _;
use kube::core::{ApiResource, DynamicObject, ObjectMeta};
use serde_json::{Value, json};

use super::{Reconciler, Rollout};
use crate::plan::{Action, DegradedCause, Install, Latest, Plan, Revisions};
use crate::runtime::Operator;
use crate::runtime::cache::{Watch, version};
use crate::runtime::node_pods::NodePods;
use crate::runtime::rbac::InstallerAccess;
use crate::runtime::refusal;

/// An optional action is soon repeated, so a slow one is not worth waiting for.
const OPTIONAL_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
enum ActionError {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("cannot write the flags of a pod for the node: {0}")]
    Flags(#[from] serde_json::Error),
}

impl<O: Operator> Reconciler<O> {
    /// The owners of the revisions, and of the installer's account.
    pub(super) fn owners(&self, rollout: &Rollout<O::Spec>) -> Vec<OwnerReference> {
        if !rollout.layout.rules.is_owned_by_resource {
            return Vec::new();
        }
        let metadata = &rollout.resource.metadata;
        vec![OwnerReference {
            api_version: self.shared.kind.api_version.clone(),
            kind: self.shared.kind.kind.clone(),
            name: metadata.name.clone().unwrap_or_default(),
            uid: metadata.uid.clone().unwrap_or_default(),
            ..OwnerReference::default()
        }]
    }

    /// Holds the resource back from deletion for as long as it has pods to remove. Returns whether it wrote.
    pub(super) async fn update_finalizer(
        &self,
        rollout: &Rollout<O::Spec>,
        plan: &Plan,
    ) -> Result<bool, ApiError> {
        let metadata = &rollout.resource.metadata;
        let mut finalizers = metadata.finalizers.clone().unwrap_or_default();
        let has_finalizer = finalizers.iter().any(|finalizer| finalizer == FINALIZER);
        let needs_finalizer = match metadata.deletion_timestamp {
            None => rollout.desired.policy.uninstall,
            Some(_) => {
                has_finalizer && !(plan.status.node_statuses.is_empty() && plan.actions.is_empty())
            }
        };
        if has_finalizer == needs_finalizer {
            return Ok(false);
        }
        finalizers.retain(|finalizer| finalizer != FINALIZER);
        if needs_finalizer {
            finalizers.push(FINALIZER.into());
        }
        let patch = json!({ "metadata": { "resourceVersion": metadata.resource_version, "finalizers": finalizers } });
        self.resources(metadata)
            .merge(metadata.name.as_deref().unwrap_or_default(), &patch)
            .await?;
        Ok(true)
    }

    /// Returns the first thing that went wrong. The next plan asks again for whatever is still needed.
    pub(super) async fn act(
        &mut self,
        rollout: &Rollout<O::Spec>,
        actions: &[Action],
        revisions: &Revisions,
    ) -> Option<DegradedCause> {
        let latest = revisions.latest.as_ref();
        let mut first_error = None;
        let is_install = |action: &Action| matches!(action, Action::Install(_));
        if !self.has_applied_rbac && actions.iter().any(is_install) {
            match self.installer_access(rollout).apply(&self.shared.api).await {
                Ok(()) => self.has_applied_rbac = true,
                Err(error) => first_error = Some(error.into()),
            }
        }

        let this = &*self;
        let possible = actions
            .iter()
            .filter(|action| this.has_applied_rbac || !is_install(action));
        let requests: Vec<_> = possible
            .map(|action| async move { (action, this.perform(rollout, action, latest).await) })
            .collect();
        let outcomes: Vec<_> = stream::iter(requests).buffered(CONCURRENCY).collect().await;
        for (action, outcome) in outcomes {
            match (action, outcome) {
                (Action::Wake(_), Err(ActionError::Api(error)))
                    if !error.is_transient() && !error.is_not_found() =>
                {
                    self.wake_error = Some(error);
                }
                (Action::Wake(_), _) => self.wake_error = None,
                (Action::FindRefusal { .. }, Err(error)) => {
                    tracing::warn!("a refused pod may be noticed only at its deadline: {error}");
                }
                (_, Ok(Some(pod))) => self.unseen_writes.push((
                    Watch::Pods(rollout.desired.namespace.clone()),
                    version(&pod),
                )),
                (_, Ok(None)) => {}
                // The pod exists already, and the watch will show it.
                (_, Err(ActionError::Api(error))) if error.is_conflict() => {}
                (_, Err(error)) => {
                    tracing::warn!("{error}");
                    self.has_applied_rbac = false;
                    first_error.get_or_insert(match error {
                        ActionError::Api(error) => error.into(),
                        ActionError::Flags(_) => DegradedCause::InvalidSpec(error.to_string()),
                    });
                }
            }
        }
        if let Err(error) = self.delete_revisions(rollout, actions, revisions).await {
            tracing::warn!("{error}");
            first_error.get_or_insert(error.into());
        }
        first_error
    }

    /// Returns the metadata of the pod that it wrote, if it wrote one.
    async fn perform(
        &self,
        rollout: &Rollout<O::Spec>,
        action: &Action,
        latest: Option<&Latest>,
    ) -> Result<Option<ObjectMeta>, ActionError> {
        let namespace = &rollout.desired.namespace;
        let pods = self.shared.api.namespaced::<Pod>(namespace);
        match action {
            Action::Install(install) => self.create_installer(rollout, install, latest).await,
            Action::Uninstall(node) => Ok(Some(
                pods.create(&self.node_pods(rollout).uninstaller(node)?)
                    .await?,
            )),
            Action::DeletePod { name, uid } => {
                tracing::info!("deleting the pod {name}");
                Ok(pods.delete(name, Some(uid)).await?)
            }

            Action::Wake(mirror) => {
                let pods = self
                    .shared
                    .api
                    .with_strict_timeout(OPTIONAL_TIMEOUT)
                    .namespaced::<Pod>(namespace);
                let patch = json!({ "metadata": { "annotations": { annotation::WAKE: chrono::Utc::now() } } });
                Ok(Some(pods.merge(mirror, &patch).await?))
            }
            Action::FindRefusal {
                mirror,
                installer,
                since,
            } => {
                let api = self.shared.api.with_strict_timeout(OPTIONAL_TIMEOUT);
                let Some(refusal) = refusal::find(&api, namespace, mirror, *since).await? else {
                    return Ok(None);
                };
                let patch =
                    json!({ "metadata": { "annotations": { annotation::REFUSAL: refusal } } });
                Ok(Some(pods.merge(installer, &patch).await?))
            }
            Action::CreateRevision(_) | Action::DeleteRevision(_) => Ok(None),
        }
    }

    async fn create_installer(
        &self,
        rollout: &Rollout<O::Spec>,
        install: &Install,
        latest: Option<&Latest>,
    ) -> Result<Option<ObjectMeta>, ActionError> {
        let Some(node) = self.shared.cache.lock().nodes.get(&install.node).cloned() else {
            return Ok(None);
        };
        let mut node_pods = self.node_pods(rollout);
        if install.current.is_none() {
            node_pods.former_owners = self
                .shared
                .cache
                .lock()
                .resources_without(&rollout.desired.namespace, &install.node);
        }
        // The hook gets JSON, so that it can set fields that our version of the Pod type lacks.
        let mut pod = serde_json::to_value(node_pods.installer(install, &node, latest)?)?;
        (self.shared.hooks.edit_installer)(&rollout.resource, &mut pod);
        tracing::debug!(
            node = install.node,
            "creating the installer of attempt {}",
            install.id.attempt
        );
        let pods: Collection<Value> = self.shared.api.collection(
            &ApiResource::erase::<Pod>(&()),
            Some(&rollout.desired.namespace),
        );
        Ok(Some(pods.create(&pod).await?))
    }

    /// The resource's name, if the installer may read the resource. A Role cannot allow that for a
    /// cluster-scoped one.
    fn readable_name(rollout: &Rollout<O::Spec>) -> Option<&str> {
        let metadata = &rollout.resource.metadata;
        metadata.namespace.as_ref().and(metadata.name.as_deref())
    }

    fn installer_access(&self, rollout: &Rollout<O::Spec>) -> InstallerAccess {
        let resource = Self::readable_name(rollout).map(|name| (&self.shared.kind, name));
        InstallerAccess::new(
            &rollout.desired.namespace,
            &rollout.layout,
            self.owners(rollout),
            resource,
        )
    }

    fn node_pods<'a>(&'a self, rollout: &'a Rollout<O::Spec>) -> NodePods<'a> {
        let collection = DynamicObject::url_path(
            &self.shared.kind,
            rollout.resource.metadata.namespace.as_deref(),
        );
        NodePods {
            former_owners: Vec::new(),
            options: &self.shared.options,
            desired: &rollout.desired,
            layout: &rollout.layout,
            owner_path: Self::readable_name(rollout).map(|name| format!("{collection}/{name}")),
        }
    }
}
