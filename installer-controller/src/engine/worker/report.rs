//! Telling others what a plan found: the status, events, and the operator's own tasks.

use std::sync::Arc;
use std::time::Duration;

use installer_api::client::ApiError;
use installer_api::event::{self, Event};
use installer_api::names;
use installer_api::status::Status;
use k8s_openapi::api::core::v1::ObjectReference;
use serde_json::{Value, json};

use super::{Subject, Worker, now};
use crate::engine::cache::{Feed, version};
use crate::engine::wire::Written;
use crate::engine::{Operator, Outlook, Resource};
use crate::plan::{Health, Problem};

impl<O: Operator> Worker<O> {
    /// Reports a problem that leaves nothing to plan from.
    pub(super) async fn report_blind(
        &mut self,
        stored: &Resource<Value>,
        subject: Option<&Subject<O::Spec>>,
        problem: Problem,
    ) -> Result<Option<Duration>, ApiError> {
        let mut status = Status { observed_generation: stored.metadata.generation, ..stored.status.clone() };
        let health = Health::blind(&stored.status, stored.metadata.generation, problem.clone());
        match subject {
            Some(Subject { resource, .. }) => (self.engine.hooks.conditions)(resource, &health, &mut status, now()),
            None => health.write(&mut status, now()),
        }
        if status != stored.status {
            self.write_status(stored, &status).await?;
            Event::warning(problem.reason, problem.message).log();
        }
        self.recorder.set_degraded(true);
        subject.into_iter().for_each(|subject| self.publish(subject, status.clone(), health.clone()));
        Ok(None)
    }

    pub(super) fn path(&self, metadata: &kube::core::ObjectMeta) -> String {
        let collection =
            <kube::core::DynamicObject as kube::Resource>::url_path(&self.engine.kind, metadata.namespace.as_deref());
        format!("{collection}/{}", metadata.name.as_deref().unwrap_or_default())
    }

    /// A merge patch leaves other writers' fields alone, and the resourceVersion guards their conditions.
    pub(super) async fn write_status(&mut self, stored: &Resource<Value>, status: &Status) -> Result<(), ApiError> {
        let patch =
            json!({ "metadata": { "resourceVersion": stored.metadata.resource_version }, "status": status.to_patch() });
        // A CRD that lacks the field for packed entries must refuse the write, and not drop them.
        let validation = if status.node_statuses.len() > Status::LARGE { "?fieldValidation=Strict" } else { "" };
        let path = format!("{}/status{validation}", self.path(&stored.metadata));
        let written: Written = self.engine.api.merge(&path, &patch).await?;
        self.unseen.push((Feed::Resources(stored.metadata.namespace.clone()), version(&written.metadata)));
        Ok(())
    }

    pub(super) fn record(&self, Subject { resource, desired }: &Subject<O::Spec>, mut event: Event) {
        (self.engine.hooks.edit_event)(&mut event);
        event.log();
        let kube::core::ObjectMeta { namespace, name, uid, .. } = &resource.metadata;
        let about = match namespace {
            Some(namespace) => ObjectReference {
                api_version: Some(self.engine.kind.api_version.clone()),
                ..event::about(&self.engine.kind.kind, namespace, name.as_deref().unwrap_or_default(), uid.as_deref())
            },
            // An event about a cluster-scoped object could only go in the namespace `default`.
            None => event::about("Namespace", &desired.namespace, &desired.namespace, None),
        };
        self.engine.events.try_send((about, event)).ok();
    }

    pub(super) fn publish(&self, Subject { resource, desired }: &Subject<O::Spec>, status: Status, health: Health) {
        let Some(outlooks) = &self.engine.outlooks else { return };
        let world = self.engine.cache.lock();
        let member = |name: &String| {
            let pods = world.namespaces.get(&desired.namespace).and_then(|scope| scope.pods.get(name));
            let mirror = pods
                .into_iter()
                .flatten()
                .find(|pod| pod.is_mirror && names::is_mirror(&pod.name, &desired.pod_name, name));
            Some((name.clone(), (world.nodes.get(name)?.clone(), mirror.cloned())))
        };
        let nodes = status.node_statuses.iter().filter_map(|entry| member(&entry.node_name)).collect();
        let outlook = Arc::new(Outlook { resource: resource.clone(), status, health, nodes });
        outlooks.send_modify(|outlooks| drop(outlooks.insert(self.key.clone(), Some(outlook))));
    }
}
