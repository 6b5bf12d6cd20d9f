//! Telling others what a reconcile found: the status, events, metrics, and the operator's own tasks.

use std::collections::BTreeMap;
use std::sync::Arc;

use installer_api::client::{ApiError, Collection, object_reference};
use installer_api::protocol::names;
use installer_api::resource::{Event, Reason, Status};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::api::PatchParams;
use kube::core::{DynamicObject, ObjectMeta};
use serde_json::json;

use super::{Reconciler, Rollout, now};
use crate::election::monotonic;
use crate::plan::{DegradedCause, Health, Plan, Problem};
use crate::runtime::cache::{Watch, version};
use crate::runtime::{Operator, RolloutSnapshot};

/// A condition shows only this many problems, so the others get no event either.
const PROBLEM_EVENTS: usize = 5;

impl<O: Operator> Reconciler<O> {
    pub(super) fn resources(&self, metadata: &ObjectMeta) -> Collection<DynamicObject> {
        self.shared
            .api
            .collection(&self.shared.kind, metadata.namespace.as_deref())
    }

    /// Adds the conditions to the plan's status, and writes it if that is needed.
    pub(super) async fn store_status(
        &mut self,
        rollout: &Rollout<O::Spec>,
        plan: &mut Plan,
    ) -> Result<(), ApiError> {
        let resource = &rollout.resource;
        if let Some(error) = &self.wake_error
            && plan.health.progressing.is_true()
        {
            plan.health.progressing.message += &format!(
                "; pods restart late, since the kubelet cannot be woken: {}",
                error.source
            );
        }
        plan.status.controller_lease = Some(self.shared.lease.clone());
        (self.shared.hooks.conditions)(resource, &plan.health, &mut plan.status, now());
        // Writing even an unchanged status proves that the plan was made from the current one.
        let has_guarded_action = plan.actions.iter().any(|action| !action.is_optional());
        if plan.status != resource.status || has_guarded_action {
            self.write_status(&resource.metadata, &plan.status).await?;
        }
        Ok(())
    }

    /// A merge patch leaves other writers' fields alone, and the resourceVersion guards their conditions.
    async fn write_status(
        &mut self,
        metadata: &ObjectMeta,
        status: &Status,
    ) -> Result<(), ApiError> {
        let patch = json!({ "metadata": { "resourceVersion": metadata.resource_version }, "status": status.to_patch() });
        let mut params = PatchParams::default();
        // A CRD that lacks the field for packed entries must refuse the write, and not drop them.
        if status.node_statuses.len() > Status::LARGE {
            params = params.validation_strict();
        }
        let name = metadata.name.as_deref().unwrap_or_default();
        let written = self
            .resources(metadata)
            .merge_status(name, &params, &patch)
            .await?;
        self.unseen_writes.push((
            Watch::Resources(metadata.namespace.clone()),
            version(&written),
        ));
        Ok(())
    }

    /// Reports a plan whose status has been stored.
    pub(super) fn report(&mut self, rollout: &Rollout<O::Spec>, plan: Plan) {
        self.metrics.record(&plan, monotonic());
        for event in plan.events {
            self.record_event(rollout, event);
        }
        if plan.status.conditions != rollout.resource.status.conditions {
            for problem in plan.health.problems.iter().take(PROBLEM_EVENTS) {
                // A failed attempt has had an event of its own.
                if !self.reported_problems.contains(problem)
                    && Reason::parse(&problem.reason).is_none()
                {
                    let event = Event::warning(&problem.reason, &problem.message);
                    self.record_event(
                        rollout,
                        Event {
                            node: problem.node.clone(),
                            ..event
                        },
                    );
                }
            }
        }
        self.reported_problems = plan
            .health
            .problems
            .iter()
            .take(PROBLEM_EVENTS)
            .cloned()
            .collect();
        self.publish_snapshot(rollout, plan.status, plan.health);
    }

    /// Reports a cause that leaves nothing to plan from.
    pub(super) async fn report_without_plan(
        &mut self,
        rollout: &Rollout<O::Spec>,
        cause: &DegradedCause,
    ) -> Result<(), ApiError> {
        let resource = &rollout.resource;
        let health = Health::without_plan(&resource.status, resource.metadata.generation, cause);
        let mut status = Status {
            observed_generation: resource.metadata.generation,
            ..resource.status.clone()
        };
        (self.shared.hooks.conditions)(resource, &health, &mut status, now());
        self.store_degraded(&resource.metadata, &resource.status, &status, cause)
            .await?;
        self.publish_snapshot(rollout, status, health);
        Ok(())
    }

    /// The operator's `conditions` hook needs the spec, so this writes the default conditions.
    pub(super) async fn report_invalid_spec(
        &mut self,
        metadata: &ObjectMeta,
        stored: &Status,
        error: &serde_json::Error,
    ) -> Result<(), ApiError> {
        let cause = DegradedCause::InvalidSpec(format!("spec: {error}"));
        let mut status = Status {
            observed_generation: metadata.generation,
            ..stored.clone()
        };
        Health::without_plan(stored, metadata.generation, &cause).write(&mut status, now());
        self.store_degraded(metadata, stored, &status, &cause).await
    }

    async fn store_degraded(
        &mut self,
        metadata: &ObjectMeta,
        stored: &Status,
        status: &Status,
        cause: &DegradedCause,
    ) -> Result<(), ApiError> {
        self.metrics.set_degraded(true);
        if status != stored {
            self.write_status(metadata, status).await?;
            Event::warning(cause.reason(), cause.to_string()).log();
        }
        Ok(())
    }

    /// Writing a condition would overwrite a status that we do not understand, so this is only an event.
    pub(super) fn report_unreadable_status(
        &mut self,
        metadata: &ObjectMeta,
        error: &serde_json::Error,
    ) {
        self.metrics.set_degraded(true);
        let advice = "fix that field with `kubectl edit --subresource=status`";
        let problem = Problem::new(
            "UnreadableStatus",
            format!(
                "{} is left alone, since its status cannot be read: {error}; {advice}",
                self.key
            ),
        );
        if self.reported_problems.contains(&problem) {
            return;
        }
        let event = Event::warning(&problem.reason, &problem.message);
        event.log();
        self.shared
            .events
            .try_send((self.reference_to(metadata), event))
            .ok();
        self.reported_problems = vec![problem];
    }

    pub(super) fn record_event(&self, rollout: &Rollout<O::Spec>, mut event: Event) {
        (self.shared.hooks.edit_event)(&mut event);
        event.log();
        self.shared
            .events
            .try_send((self.reference_to(&rollout.resource.metadata), event))
            .ok();
    }

    fn reference_to(&self, metadata: &ObjectMeta) -> ObjectReference {
        if let Some(namespace) = &self.shared.operand_namespace {
            // An event about a cluster-scoped object could only go in the namespace `default`.
            return object_reference("Namespace", namespace, namespace, None);
        }
        ObjectReference {
            api_version: Some(self.shared.kind.api_version.clone()),
            kind: Some(self.shared.kind.kind.clone()),
            namespace: metadata.namespace.clone(),
            name: metadata.name.clone(),
            uid: metadata.uid.clone(),
            ..ObjectReference::default()
        }
    }

    fn publish_snapshot(&self, rollout: &Rollout<O::Spec>, status: Status, health: Health) {
        let Some(snapshots) = &self.shared.snapshots else {
            return;
        };
        let desired = &rollout.desired;
        let store = self.shared.cache.lock();
        let namespace = store.namespaces.get(&desired.namespace);
        let mut nodes = BTreeMap::new();
        for name in status.node_statuses.iter().map(|entry| &entry.node_name) {
            let Some(node) = store.nodes.get(name) else {
                continue;
            };
            let mut pods = namespace
                .and_then(|namespace| namespace.pods.get(name))
                .into_iter()
                .flatten();
            let mirror = pods
                .find(|pod| pod.is_mirror && names::is_mirror(&pod.name, &desired.pod_name, name));
            nodes.insert(name.clone(), (node.clone(), mirror.cloned()));
        }
        let snapshot = Arc::new(RolloutSnapshot {
            resource: rollout.resource.clone(),
            status,
            health,
            nodes,
        });
        snapshots.send_modify(|snapshots| drop(snapshots.insert(self.key.clone(), Some(snapshot))));
    }
}
