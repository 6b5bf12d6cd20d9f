//! Planning, and putting the plan's questions to the API server and the operator until none is left.

use std::collections::BTreeMap;
use std::time::Duration;

use installer_api::order::Task;
use installer_api::retry::Retry;
use installer_api::text::one_line;

use super::{Subject, Worker, now};
use crate::election::monotonic;
use crate::engine::{Check, Operator};
use crate::plan::{self, Action, Cut, Next, Observed, Plan, Revisions};

/// How long the operator's answer about a node stands, and how long it may take to give one.
const ASK_AGAIN: Duration = Duration::from_secs(3);
const ASK_LIMIT: Duration = Duration::from_secs(30);

/// A cut that failed, and what to plan with until it is tried again.
struct FailedCut {
    cut: Cut,
    instead: Next,
    until: Duration,
}

/// The questions that were lately answered with no.
pub struct Refusals {
    cut: Option<FailedCut>,
    cut_retry: Retry,
    /// By node.
    vetoes: BTreeMap<String, String>,
    vetoes_until: Duration,
}

impl Refusals {
    pub fn new() -> Self {
        let cut_retry = Retry::up_to(Duration::from_secs(30));
        Self { cut: None, cut_retry, vetoes: BTreeMap::new(), vetoes_until: Duration::ZERO }
    }

    /// How long until one of them is to be put again.
    pub fn next_due(&self) -> Option<Duration> {
        let times =
            self.cut.iter().map(|failed| failed.until).chain((!self.vetoes.is_empty()).then_some(self.vetoes_until));
        times.min().map(|until| until.saturating_sub(monotonic()))
    }

    /// Forgets those that have run out, and holds back a cut that is not yet due again.
    fn apply(&mut self, next: &mut Next) {
        match self.cut.take().filter(|failed| matches!(next, Next::Cut(cut) if *cut == failed.cut)) {
            Some(failed) if monotonic() < failed.until => *next = self.cut.insert(failed).instead.clone(),
            Some(_) => {}
            None => self.cut_retry.reset(),
        }
        if monotonic() >= self.vetoes_until {
            self.vetoes.clear();
        }
    }
}

impl<O: Operator> Worker<O> {
    /// `None` means that a revision was cut, so everything must be looked at again.
    pub(super) async fn decide(&mut self, subject: &Subject<O::Spec>, revisions: &mut Revisions) -> Option<Plan> {
        self.refusals.apply(&mut revisions.next);
        let mut approved = Vec::new();
        loop {
            let plan = self.plan(subject, revisions);
            let mut is_final = true;
            for action in &plan.actions {
                match action {
                    Action::Cut(cut) => {
                        let node = plan.status.node_statuses.first().map_or("node", |entry| &entry.node_name);
                        revisions.next = self.cut(subject, cut, node).await.err()?;
                        let until = monotonic() + self.refusals.cut_retry.delay();
                        self.refusals.cut =
                            Some(FailedCut { cut: cut.clone(), instead: revisions.next.clone(), until });
                        is_final = false;
                    }
                    Action::Install(install) if !matches!(install.task, Task::Restore(_)) => {
                        let check = self.engine.hooks.before_node.as_ref();
                        if check.is_none() || approved.contains(&install.node) {
                            continue;
                        }
                        match self.ask(check, subject, install.node.clone()).await {
                            Ok(()) => approved.push(install.node.clone()),
                            Err(why) => {
                                self.refusals.vetoes.insert(install.node.clone(), why);
                                self.refusals.vetoes_until = monotonic() + ASK_AGAIN;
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
            vetoes: &self.refusals.vetoes,
            obstacles: &self.obstacles,
        };
        plan::plan(observed, &self.timers, now())
    }

    /// An operator that has no such check agrees.
    pub(super) async fn ask<About>(
        &self,
        check: Option<&Check<O::Spec, About>>,
        subject: &Subject<O::Spec>,
        about: About,
    ) -> Result<(), String> {
        let Some(check) = check else { return Ok(()) };
        let answer = tokio::time::timeout(ASK_LIMIT, check(self.engine.api.clone(), subject.resource.clone(), about));
        answer.await.unwrap_or_else(|_| Err(format!("no answer in {ASK_LIMIT:?}"))).map_err(|why| one_line(&why, 300))
    }
}
