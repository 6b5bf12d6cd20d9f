//! One resource's reconciler, and the only writer of its status: observe, plan, write, act.

mod actions;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use installer_api::client::{Api, ApiError};
use installer_api::event::{self, Event};
use installer_api::retry::Retry;
use installer_api::status::Status;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::core::ApiResource;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{Notify, mpsc, watch};
use tracing::{Instrument, Span};

use super::cache::{Cache, Feed, State, version};
use super::cut::Written;
use super::metrics::{Metrics, Recorder};
use super::process::feeds_of;
use super::store::Store;
use super::{Hooks, Operator, Options, Outlook, Outlooks, Resource};
use crate::election::monotonic;
use crate::plan::{self, Action, Cut, Desired, Health, Next, Now, Observed, Plan, Problem, Revisions, Timers};

/// How long the operator's answer about a node stands, and how long it may take to give one.
const ASK_AGAIN: Duration = Duration::from_secs(3);
const ASK_LIMIT: Duration = Duration::from_secs(30);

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

/// A cut that failed, and what to plan with until it is tried again.
struct FailedCut {
    cut: Cut,
    instead: Next,
    until: Duration,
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
    cut_retry: Retry,
    failed_cut: Option<FailedCut>,
    vetoes: BTreeMap<String, String>,
    vetoes_until: Duration,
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
            cut_retry: Retry::up_to(Duration::from_secs(30)),
            failed_cut: None,
            vetoes: BTreeMap::new(),
            vetoes_until: Duration::ZERO,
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
            Ok(()) => {}
            Err(Some(problem)) => return self.report_blind(&stored, Some(&subject), problem).await,
            Err(None) => return Ok(None),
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
        let asks = self
            .failed_cut
            .iter()
            .map(|failed| failed.until)
            .chain((!self.vetoes.is_empty()).then_some(self.vetoes_until));
        asks.map(|until| until.saturating_sub(monotonic())).chain(retry).min()
    }

    /// Says what to be woken for, and checks that the watches are live. The error is what an admin must fix, if anything.
    fn look(&mut self, Subject { resource, desired }: &Subject<O::Spec>) -> Result<(), Option<Problem>> {
        let world = &mut *self.engine.cache.lock();
        let interest = world.interests.entry(self.key.clone()).or_default();
        (interest.namespace, interest.pod_name, interest.names) =
            (desired.namespace.clone(), desired.pod_name.clone(), desired.names());
        interest.selectors.clone_from(&desired.selectors);
        let has_left = |name: &String| world.nodes.get(name).is_some_and(|node| !desired.selects(node));
        interest.has_leavers = resource.status.node_statuses.iter().any(|entry| has_left(&entry.node_name));
        for feed in
            feeds_of(&desired.namespace).into_iter().chain([Feed::Resources(resource.metadata.namespace.clone())])
        {
            match world.feeds.get(&feed) {
                Some(State::Live(_)) => {}
                Some(State::Failed(error)) if error.code == Some(403) => return Err(Some(error.clone().into())),
                Some(_) => return Err(None),
                None => {
                    return Err(Some(Problem::new(
                        "InvalidSpec",
                        format!("this controller does not serve the namespace {}", desired.namespace),
                    )));
                }
            }
        }
        // Time in which nothing could be seen counts towards no deadline.
        if std::mem::replace(&mut self.epoch, world.epoch) != world.epoch {
            self.timers = Timers::default();
        }
        Ok(())
    }

    /// Plans, and puts the plan's questions to the API server and the operator until none is left.
    /// `None` means that a revision was cut, so everything must be looked at again.
    async fn decide(&mut self, subject: &Subject<O::Spec>, revisions: &mut Revisions) -> Option<Plan> {
        match self.failed_cut.take().filter(|failed| matches!(&revisions.next, Next::Cut(cut) if *cut == failed.cut)) {
            Some(failed) if monotonic() < failed.until => {
                revisions.next = self.failed_cut.insert(failed).instead.clone()
            }
            Some(_) => {}
            None => self.cut_retry.reset(),
        }
        if monotonic() >= self.vetoes_until {
            self.vetoes.clear();
        }
        let mut approved = Vec::new();
        loop {
            let plan = self.plan(subject, revisions);
            let mut is_final = true;
            for action in &plan.actions {
                match action {
                    Action::Cut(cut) => {
                        let node = plan.status.node_statuses.first().map_or("node", |entry| &entry.node_name);
                        revisions.next = self.cut(subject, cut, node).await.err()?;
                        let until = monotonic() + self.cut_retry.delay();
                        self.failed_cut = Some(FailedCut { cut: cut.clone(), instead: revisions.next.clone(), until });
                        is_final = false;
                    }
                    Action::Install(install)
                        if !matches!(install.task, installer_api::order::Task::Restore(_))
                            && !approved.contains(&install.node) =>
                    {
                        let check = (self.engine.hooks.before_node)(
                            self.engine.api.clone(),
                            subject.resource.clone(),
                            install.node.clone(),
                        );
                        match ask(check).await {
                            Ok(()) => approved.push(install.node.clone()),
                            Err(why) => {
                                self.vetoes.insert(install.node.clone(), why);
                                self.vetoes_until = monotonic() + ASK_AGAIN;
                            }
                        }
                        // The answer took time, in which another node may have gone down.
                        is_final = false;
                    }
                    _ => {}
                }
            }
            if is_final {
                return Some(plan);
            }
        }
    }

    fn plan(&self, Subject { resource, desired }: &Subject<O::Spec>, revisions: &Revisions) -> Plan {
        let world = self.engine.cache.lock();
        let no_pods = plan::Pods::new();
        let observed = Observed {
            desired,
            generation: resource.metadata.generation,
            deleting: resource.metadata.deletion_timestamp.is_some(),
            status: &resource.status,
            revisions,
            nodes: &world.nodes,
            pods: world.namespaces.get(&desired.namespace).map_or(&no_pods, |scope| &scope.pods),
            vetoes: &self.vetoes,
            obstacles: &self.obstacles,
        };
        plan::plan(observed, &self.timers, now())
    }

    /// Reports a problem that leaves nothing to plan from.
    async fn report_blind(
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

    fn path(&self, metadata: &kube::core::ObjectMeta) -> String {
        let collection =
            <kube::core::DynamicObject as kube::Resource>::url_path(&self.engine.kind, metadata.namespace.as_deref());
        format!("{collection}/{}", metadata.name.as_deref().unwrap_or_default())
    }

    /// A merge patch leaves other writers' fields alone, and the resourceVersion guards their conditions.
    async fn write_status(&mut self, stored: &Resource<Value>, status: &Status) -> Result<(), ApiError> {
        let patch = json!({ "metadata": { "resourceVersion": stored.metadata.resource_version }, "status": status });
        let written: Written =
            self.engine.api.merge(&format!("{}/status", self.path(&stored.metadata)), &patch).await?;
        self.unseen.push((Feed::Resources(stored.metadata.namespace.clone()), version(&written.metadata)));
        Ok(())
    }

    fn record(&self, Subject { resource, desired }: &Subject<O::Spec>, mut event: Event) {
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

    fn publish(&self, Subject { resource, desired }: &Subject<O::Spec>, status: Status, health: Health) {
        let Some(outlooks) = &self.engine.outlooks else { return };
        let world = self.engine.cache.lock();
        let member = |name: &String| {
            let pods = world.namespaces.get(&desired.namespace).and_then(|scope| scope.pods.get(name));
            let mirror = pods
                .into_iter()
                .flatten()
                .find(|pod| pod.is_mirror && pod.name == format!("{}-{name}", desired.pod_name));
            Some((name.clone(), (world.nodes.get(name)?.clone(), mirror.cloned())))
        };
        let nodes = status.node_statuses.iter().filter_map(|entry| member(&entry.node_name)).collect();
        let outlook = Arc::new(Outlook { resource: resource.clone(), status, health, nodes });
        outlooks.send_modify(|outlooks| drop(outlooks.insert(self.key.clone(), Some(outlook))));
    }
}

async fn ask(check: impl Future<Output = Result<(), String>>) -> Result<(), String> {
    let answer =
        tokio::time::timeout(ASK_LIMIT, check).await.unwrap_or_else(|_| Err(format!("no answer in {ASK_LIMIT:?}")));
    answer.map_err(|why| installer_api::text::one_line(&why, 300))
}
