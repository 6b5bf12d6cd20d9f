//! One resource's reconciler, and the only writer of its status: observe, plan, write, act.

mod actions;
mod decide;
mod report;

use std::sync::Arc;
use std::time::Duration;

use installer_api::client::{Api, ApiError};
use installer_api::event::Event;
use installer_api::names;
use installer_api::retry::Retry;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::core::ApiResource;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::{Notify, mpsc, watch};
use tracing::{Instrument, Span};

use self::decide::Refusals;
use super::cache::{Cache, Feed, State};
use super::metrics::{Metrics, Recorder};
use super::store::Store;
use super::{Hooks, Operator, Options, Outlooks, Resource};
use crate::election::monotonic;
use crate::plan::{Action, Desired, Now, Problem, Timers};

pub type Posting = (ObjectReference, Event);

/// What all workers share.
pub struct Engine<O: Operator> {
    pub operator: O,
    pub options: Options,
    pub kind: ApiResource,
    pub hooks: Hooks<O::Spec>,
    pub api: Api,
    pub cache: Cache,
    pub metrics: Metrics,
    pub events: mpsc::Sender<Posting>,
    /// Kept only if a task reads them.
    pub outlooks: Option<watch::Sender<Outlooks<O::Spec>>>,
}

/// None of this is needed to resume: a new worker only starts its waits again.
pub struct Worker<O: Operator> {
    engine: Arc<Engine<O>>,
    key: String,
    store: Store,
    recorder: Recorder,
    timers: Timers,
    epoch: u64,
    retry: Retry,
    refusals: Refusals,
    obstacles: Vec<Problem>,
    /// Why the kubelet cannot be woken. The rollout is slower for it, and still right.
    wake_refusal: Option<String>,
    has_granted_access: bool,
    /// Our writes that the watches have yet to show.
    unseen: Vec<(Feed, u64)>,
}

/// One pass's resource, and what it asks for.
struct Subject<Spec> {
    resource: Arc<Resource<Spec>>,
    desired: Desired,
}

/// Whether the cache can be planned from.
enum Sight {
    Clear,
    /// A watch is listing, or has failed in a way that will pass.
    Waiting,
    /// An admin has to fix this.
    Blind(Problem),
}

fn now() -> Now {
    Now { wall: chrono::Utc::now(), monotonic: monotonic() }
}

impl<O: Operator> Worker<O> {
    pub fn new(engine: Arc<Engine<O>>, key: String) -> Self {
        Self {
            recorder: Recorder::new(engine.metrics.clone(), &key),
            engine,
            key,
            store: Store::default(),
            timers: Timers::default(),
            epoch: 0,
            retry: Retry::up_to(Duration::from_secs(30)),
            refusals: Refusals::new(),
            obstacles: Vec::new(),
            wake_refusal: None,
            has_granted_access: false,
            unseen: Vec::new(),
        }
    }

    pub async fn run(mut self, wake: Arc<Notify>) -> Result<(), String> {
        loop {
            self.engine.metrics.reconciles.inc();
            let span = tracing::info_span!("reconcile", set = self.key, revision = tracing::field::Empty);
            let wake_at = match self.reconcile().instrument(span.clone()).await {
                Ok(wake_after) => wake_after.map(|delay| tokio::time::Instant::now() + delay),
                Err(error) => {
                    span.in_scope(|| {
                        if error.is_conflict() { tracing::debug!("{error}") } else { tracing::warn!("{error}") }
                    });
                    Some(tokio::time::Instant::now() + self.retry.delay())
                }
            };
            self.engine.cache.catch_up(&std::mem::take(&mut self.unseen)).await;
            match wake_at {
                Some(wake_at) => tokio::time::timeout_at(wake_at, wake.notified()).await.unwrap_or_default(),
                None => wake.notified().await,
            }
        }
    }

    /// Gives the time after which to run again if nothing changes.
    async fn reconcile(&mut self) -> Result<Option<Duration>, ApiError> {
        let Some(stored) = self.engine.cache.lock().resources.get(&self.key).cloned() else { return Ok(None) };
        let resource = match O::Spec::deserialize(&stored.spec) {
            Ok(spec) => Arc::new(Resource { metadata: stored.metadata.clone(), spec, status: stored.status.clone() }),
            Err(error) => {
                return self.report_blind(&stored, None, Problem::new("InvalidSpec", format!("spec: {error}"))).await;
            }
        };
        let subject = Subject { desired: self.engine.operator.desired(&resource), resource };
        match self.look(&subject) {
            Sight::Clear => {}
            Sight::Waiting => return Ok(None),
            Sight::Blind(problem) => return self.report_blind(&stored, Some(&subject), problem).await,
        }
        match self.step(&stored, &subject).await {
            Err(error) if error.code == Some(403) => {
                self.report_blind(&stored, Some(&subject), error.clone().into()).await.and(Err(error))
            }
            outcome => outcome,
        }
    }

    async fn step(
        &mut self,
        stored: &Resource<Value>,
        subject: &Subject<O::Spec>,
    ) -> Result<Option<Duration>, ApiError> {
        let Subject { resource, desired } = subject;
        let mut revisions = self.store.revisions(&self.engine.api, &self.engine.cache, desired, resource).await?;
        if let Some(latest) = &mut revisions.latest {
            latest.is_release = (self.engine.hooks.is_release)(resource, &latest.pod);
            Span::current().record("revision", latest.number);
        }
        let Some(mut plan) = self.decide(subject, &mut revisions).await else { return Ok(Some(Duration::ZERO)) };
        if self.update_finalizer(subject, &plan).await? {
            return Ok(None);
        }

        if let Some(refusal) = self.wake_refusal.as_ref().filter(|_| plan.health.progressing.is_true()) {
            plan.health.progressing.message +=
                &format!("; pods restart late, since the kubelet cannot be woken: {refusal}");
        }
        (self.engine.hooks.conditions)(resource, &plan.health, &mut plan.status, now());
        self.timers = std::mem::take(&mut plan.timers);
        // An unchanged status is written too before any action that needs it to be current.
        if plan.status != resource.status || plan.actions.iter().any(|action| !matches!(action, Action::Wake(_))) {
            self.write_status(stored, &plan.status).await?;
        }
        self.has_granted_access &= plan.failures.is_empty();
        let obstacles = self.act(subject, &plan.actions, revisions.latest.as_ref()).await;
        self.recorder.record(&plan, monotonic());
        plan.events.into_iter().for_each(|event| self.record(subject, event));
        self.publish(subject, plan.status, plan.health);
        Ok(self.next_try(obstacles).into_iter().chain(plan.wake_after).min())
    }

    /// When to repeat what failed or was refused. Obstacles that have gone need one more plan, to clear their condition.
    fn next_try(&mut self, obstacles: Vec<Problem>) -> Option<Duration> {
        if obstacles.is_empty() {
            self.retry.reset();
        }
        let retry = (!obstacles.is_empty() || !self.obstacles.is_empty()).then(|| self.retry.delay());
        self.obstacles = obstacles;
        self.refusals.next_due().into_iter().chain(retry).min()
    }

    /// Says what to be woken for, and checks that the watches are live.
    fn look(&mut self, Subject { resource, desired }: &Subject<O::Spec>) -> Sight {
        let world = &mut *self.engine.cache.lock();
        let interest = world.interests.entry(self.key.clone()).or_default();
        (interest.namespace, interest.names) = (desired.namespace.clone(), desired.names());
        interest.static_pods = [desired.pod_name.clone(), names::monitor(&desired.pod_name)];
        interest.selectors.clone_from(&desired.selectors);
        let has_left = |name: &String| world.nodes.get(name).is_some_and(|node| !desired.selects(node));
        interest.has_leavers = resource.status.node_statuses.iter().any(|entry| has_left(&entry.node_name));
        for feed in Feed::for_pod_in(&desired.namespace)
            .into_iter()
            .chain([Feed::Resources(resource.metadata.namespace.clone())])
        {
            match world.feeds.get(&feed) {
                Some(State::Live(_)) => {}
                Some(State::Failed(error)) if error.code == Some(403) => return Sight::Blind(error.clone().into()),
                Some(_) => return Sight::Waiting,
                None => {
                    let message = format!("this controller does not serve the namespace {}", desired.namespace);
                    return Sight::Blind(Problem::new("InvalidSpec", message));
                }
            }
        }
        // Time in which nothing could be seen counts towards no deadline.
        if std::mem::replace(&mut self.epoch, world.epoch) != world.epoch {
            self.timers = Timers::default();
        }
        Sight::Clear
    }
}
