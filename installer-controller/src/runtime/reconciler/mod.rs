//! One resource's reconciler, which is the only writer of its status.
//!
//! Each reconcile reads the cache, plans, writes the status, and only then carries out the actions.

mod actions;
mod checks;
mod report;
mod revisions;
mod watch_health;

use std::sync::Arc;
use std::time::Duration;

use installer_api::client::{Api, ApiError, Retry};
use installer_api::protocol::{Layout, names};
use installer_api::resource::{Event, Status};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::core::ApiResource;
use serde::Deserialize;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::Instant;
use tracing::{Instrument, Span};

use self::checks::Checks;
use self::revisions::CreationRetry;
use self::watch_health::{CacheState, WatchHealth};
use super::cache::{Cache, StoredResource, Watch};
use super::contents::ContentCache;
use super::hooks::Hooks;
use super::leading::Snapshots;
use super::metrics::{Metrics, ResourceMetrics};
use super::{Error, Operator, Options, Resource};
use crate::election::monotonic;
use crate::plan::{
    self, Action, Debounce, DegradedCause, Desired, Now, Observed, Plan, Problem, Revisions, Timers,
};

/// An event, and the object that it is about.
pub type QueuedEvent = (ObjectReference, Event);

/// What all reconcilers share.
pub struct Shared<O: Operator> {
    pub operator: O,
    pub options: Options,
    pub kind: ApiResource,
    /// For a cluster-scoped kind, the namespace of its one static pod.
    pub operand_namespace: Option<String>,
    /// `namespace/name` of the Lease.
    pub lease: String,
    pub hooks: Hooks<O::Spec>,
    pub api: Api,
    pub cache: Cache,
    pub metrics: Metrics,
    pub events: mpsc::Sender<QueuedEvent>,
    /// Kept only if a task reads them.
    pub snapshots: Option<watch::Sender<Snapshots<O::Spec>>>,
}

/// None of this state is needed to resume a rollout. A new reconciler only starts its waits again.
pub struct Reconciler<O: Operator> {
    shared: Arc<Shared<O>>,
    key: String,
    contents: ContentCache,
    metrics: ResourceMetrics,
    timers: Timers,
    watch_health: WatchHealth,
    checks: Checks,
    debounce: Debounce,
    creation_retry: CreationRetry,
    retry: Retry,
    /// Why the last plan's actions failed.
    action_error: Option<DegradedCause>,
    /// Why the kubelet cannot be woken. That makes the rollout slower, and nothing worse.
    wake_error: Option<ApiError>,
    /// The problems in the status that was last stored. Each has had its event.
    reported_problems: Vec<Problem>,
    has_applied_rbac: bool,
    /// Our writes that the watches have yet to show, each with its resourceVersion.
    unseen_writes: Vec<(Watch, u64)>,
}

/// The resource of one reconcile, and what it asks for.
struct Rollout<Spec> {
    resource: Arc<Resource<Spec>>,
    desired: Desired,
    layout: Layout,
}

/// How long until the next reconcile, if nothing changes before then.
type Requeue = Option<Duration>;

fn now() -> Now {
    Now {
        wall: chrono::Utc::now(),
        monotonic: monotonic(),
    }
}

fn earliest<const N: usize>(delays: [Requeue; N]) -> Requeue {
    delays.into_iter().flatten().min()
}

impl<O: Operator> Reconciler<O> {
    pub fn new(shared: Arc<Shared<O>>, key: String) -> Self {
        Self {
            metrics: ResourceMetrics::new(shared.metrics.clone(), &key),
            shared,
            key,
            contents: ContentCache::default(),
            timers: Timers::default(),
            watch_health: WatchHealth::default(),
            checks: Checks::default(),
            debounce: Debounce::default(),
            creation_retry: CreationRetry::default(),
            retry: Retry::up_to(Duration::from_secs(30)),
            action_error: None,
            wake_error: None,
            reported_problems: Vec::new(),
            has_applied_rbac: false,
            unseen_writes: Vec::new(),
        }
    }

    pub async fn run(mut self, wake: Arc<Notify>) -> Result<(), Error> {
        loop {
            self.shared.metrics.reconciles.inc();
            let span = tracing::info_span!(
                "reconcile",
                set = self.key,
                revision = tracing::field::Empty
            );
            let requeue = match self.reconcile().instrument(span.clone()).await {
                Ok(requeue) => requeue,
                Err(error) => {
                    if error.is_conflict() {
                        tracing::debug!(parent: &span, "{error}");
                    } else {
                        tracing::warn!(parent: &span, "{error}");
                    }
                    Some(self.retry.delay())
                }
            };
            let due = Instant::now() + requeue.unwrap_or_default();
            self.shared
                .cache
                .catch_up(&std::mem::take(&mut self.unseen_writes))
                .await;
            tokio::select! {
                () = wake.notified() => {}
                () = tokio::time::sleep_until(due), if requeue.is_some() => {}
                answered = self.checks.next_answer() => answered?,
            }
        }
    }

    async fn reconcile(&mut self) -> Result<Requeue, ApiError> {
        let Some(stored) = self.shared.cache.lock().resources.get(&self.key).cloned() else {
            return Ok(None);
        };
        let StoredResource {
            metadata,
            spec,
            status,
        } = &*stored;
        let status: &Status = match status {
            Ok(status) => status,
            Err(error) => {
                self.report_unreadable_status(metadata, error);
                return Ok(None);
            }
        };
        let resource = match O::Spec::deserialize(spec) {
            Ok(spec) => Arc::new(Resource {
                metadata: metadata.clone(),
                spec,
                status: status.clone(),
            }),
            Err(error) => {
                self.report_invalid_spec(metadata, status, &error).await?;
                return Ok(None);
            }
        };
        let desired = self.shared.operator.desired(&resource);
        let rollout = Rollout {
            layout: desired.layout(),
            desired,
            resource,
        };
        self.subscribe(&rollout);

        let namespaces = (
            rollout.desired.namespace.as_str(),
            metadata.namespace.as_deref(),
        );
        let state = self.watch_health.check(
            &self.shared.cache.lock(),
            namespaces,
            &mut self.timers,
            monotonic(),
        );
        let watch_errors = match state {
            CacheState::Usable { errors } => errors,
            CacheState::Waiting { recheck_after } => return Ok(recheck_after),
            CacheState::Unusable(cause) => {
                self.report_without_plan(&rollout, &cause).await?;
                return Ok(None);
            }
        };
        let outcome = self.plan_and_act(&rollout, watch_errors).await;
        if let Some(cause) = self
            .watch_health
            .lasting_error(outcome.as_ref().err(), monotonic())
        {
            self.report_without_plan(&rollout, &cause).await?;
        }
        outcome
    }

    async fn plan_and_act(
        &mut self,
        rollout: &Rollout<O::Spec>,
        mut errors: Vec<DegradedCause>,
    ) -> Result<Requeue, ApiError> {
        let shared = self.shared.clone();
        let Rollout {
            resource, desired, ..
        } = rollout;
        let mut revisions = self
            .contents
            .revisions(&shared.api, &shared.cache, desired, resource)
            .await?;
        if let Some(latest) = &mut revisions.latest {
            latest.is_release = (shared.hooks.is_release)(resource, &latest.pod);
            Span::current().record("revision", latest.number);
        }
        errors.extend(self.action_error.clone());

        let debounce = self.debounce.hold_back(
            &mut revisions.next,
            &desired.policy,
            &resource.status,
            monotonic(),
        );
        let may_create = self.prepare_creation(rollout, &mut revisions.next);
        let mut plan = self.plan(rollout, &revisions, &errors);
        if may_create && self.create_revision(rollout, &plan).await {
            // Whether that worked or not, the revisions have to be assessed again.
            return Ok(Some(Duration::ZERO));
        }
        plan.actions
            .retain(|action| !matches!(action, Action::CreateRevision(_)));
        if self.update_finalizer(rollout, &plan).await? {
            return Ok(None);
        }

        self.timers = std::mem::take(&mut plan.timers);
        self.store_status(rollout, &mut plan).await?;
        self.ask_about_nodes(rollout, &plan.node_checks);
        // A failed installer may mean that its account or its role has been deleted.
        if !plan.failures.is_empty() {
            self.has_applied_rbac = false;
        }
        let action_error = self.act(rollout, &plan.actions, &revisions).await;
        let retry = self.retry_after(action_error);
        let poll = self
            .contents
            .next_poll(&shared.cache.lock(), &desired.namespace);
        let requeue = earliest([
            plan.wake_after,
            debounce,
            retry,
            poll,
            self.creation_retry.time_left(monotonic()),
        ]);
        self.report(rollout, plan);
        Ok(requeue)
    }

    fn plan(
        &self,
        rollout: &Rollout<O::Spec>,
        revisions: &Revisions,
        errors: &[DegradedCause],
    ) -> Plan {
        let Rollout {
            resource, desired, ..
        } = rollout;
        let store = self.shared.cache.lock();
        let no_pods = plan::Pods::new();
        let observed = Observed {
            desired,
            status: &resource.status,
            revisions,
            nodes: &store.nodes,
            pods: store
                .namespaces
                .get(&desired.namespace)
                .map_or(&no_pods, |namespace| &namespace.pods),
            generation: resource.metadata.generation,
            deleting: resource.metadata.deletion_timestamp.is_some(),
            node_checks: self
                .shared
                .hooks
                .before_node
                .as_ref()
                .map(|_| self.checks.node_answers()),
            installer_image: Some(&self.shared.options.installer_image),
            errors,
        };
        plan::plan(observed, &self.timers, now())
    }

    /// When to repeat actions that failed. An error that has just gone also needs one more plan, to clear
    /// its condition.
    fn retry_after(&mut self, action_error: Option<DegradedCause>) -> Requeue {
        let had_error = self.action_error.is_some();
        self.action_error = action_error;
        if self.action_error.is_none() {
            self.retry.reset();
        }
        if had_error || self.action_error.is_some() {
            return Some(self.retry.delay());
        }
        None
    }

    /// Tells the cache which changes to wake this reconciler for.
    fn subscribe(
        &self,
        Rollout {
            resource,
            desired,
            layout,
        }: &Rollout<O::Spec>,
    ) {
        let store = &mut *self.shared.cache.lock();
        let subscription = store.subscriptions.entry(self.key.clone()).or_default();
        subscription.namespace.clone_from(&desired.namespace);
        subscription.names.clone_from(&layout.names);
        subscription.static_pods = [desired.pod_name.clone(), names::monitor(&desired.pod_name)];
        subscription.selectors.clone_from(&desired.selectors);
        let is_unselected = |name: &String| {
            store
                .nodes
                .get(name)
                .is_some_and(|node| !desired.selects(node))
        };
        subscription.has_unselected_nodes = resource
            .status
            .node_statuses
            .iter()
            .any(|entry| is_unselected(&entry.node_name));
    }
}
