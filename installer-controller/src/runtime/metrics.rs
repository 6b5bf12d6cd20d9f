//! What `/metrics` shows. `docs/operations.md` lists it.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use installer_api::Revision;
use installer_api::resource::Reason;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::plan::{Action, Plan};

type Labels = Vec<(&'static str, String)>;
type Gauges = Family<Labels, Gauge<f64, AtomicU64>>;

#[derive(Clone)]
pub struct Metrics {
    pub leader: Gauge,
    pub requests: Family<Labels, Counter>,
    pub reconciles: Counter,
    rollouts: Histogram,
    installs: Histogram,
    failures: Family<Labels, Counter>,
    backoff: Gauges,
    degraded: Gauges,
    nodes: Gauges,
}

impl Metrics {
    pub fn new() -> (Self, Registry) {
        let seconds = || Histogram::new(exponential_buckets(1.0, 2.0, 13));
        let metrics = Self {
            leader: Gauge::default(),
            requests: Family::default(),
            reconciles: Counter::default(),
            rollouts: seconds(),
            installs: seconds(),
            failures: Family::default(),
            backoff: Family::default(),
            degraded: Family::default(),
            nodes: Family::default(),
        };
        let mut registry = Registry::with_prefix("staticpod");
        registry.register(
            "leader",
            "Whether this process holds the lease",
            metrics.leader.clone(),
        );
        registry.register(
            "api_requests",
            "Requests to the API server",
            metrics.requests.clone(),
        );
        registry.register(
            "reconciles",
            "Times that a resource was reconciled",
            metrics.reconciles.clone(),
        );
        registry.register(
            "rollout_duration_seconds",
            "From a change to its last node",
            metrics.rollouts.clone(),
        );
        registry.register(
            "install_duration_seconds",
            "From a node's installer to its pod being done",
            metrics.installs.clone(),
        );
        registry.register(
            "failures",
            "Failed attempts on nodes",
            metrics.failures.clone(),
        );
        registry.register(
            "backoff_seconds",
            "The longest retry delay now in force",
            metrics.backoff.clone(),
        );
        registry.register(
            "degraded",
            "Whether the resource is degraded",
            metrics.degraded.clone(),
        );
        registry.register(
            "nodes",
            "Nodes by their current revision",
            metrics.nodes.clone(),
        );
        (metrics, registry)
    }
}

/// One resource's series. They go when it does, so that labels stay bounded.
pub struct ResourceMetrics {
    metrics: Metrics,
    labels: Labels,
    revisions: BTreeMap<Revision, u32>,
    reasons: Vec<Reason>,
    rollout_began: Option<Duration>,
    installs_began: HashMap<String, Duration>,
}

impl ResourceMetrics {
    pub fn new(metrics: Metrics, key: &str) -> Self {
        let labels = vec![("set", key.to_owned())];
        Self {
            metrics,
            labels,
            revisions: BTreeMap::new(),
            reasons: Vec::new(),
            rollout_began: None,
            installs_began: HashMap::new(),
        }
    }

    fn with(&self, label: &'static str, value: impl ToString) -> Labels {
        self.labels
            .iter()
            .cloned()
            .chain([(label, value.to_string())])
            .collect()
    }

    /// Takes in a plan whose status has been stored.
    pub fn record(&mut self, plan: &Plan, now: Duration) {
        for reason in &plan.failures {
            self.metrics
                .failures
                .get_or_create(&self.with("reason", reason))
                .inc();
            if !self.reasons.contains(reason) {
                self.reasons.push(*reason);
            }
        }
        let nodes = &plan.status.node_statuses;
        let delays = nodes.iter().filter_map(|node| {
            Some((node.next_retry_time? - node.last_failed_time?).as_seconds_f64())
        });
        self.metrics
            .backoff
            .get_or_create(&self.labels)
            .set(delays.fold(0.0, f64::max));
        self.set_degraded(!plan.health.problems.is_empty());
        self.forget_revisions();
        for node in nodes {
            *self
                .revisions
                .entry(node.current().unwrap_or(0))
                .or_default() += 1;
        }
        for (revision, count) in &self.revisions {
            self.metrics
                .nodes
                .get_or_create(&self.with("revision", revision))
                .set((*count).into());
        }

        if plan.health.progressing.is_true() {
            self.rollout_began.get_or_insert(now);
        } else if let Some(began) = self.rollout_began.take() {
            self.metrics
                .rollouts
                .observe(now.saturating_sub(began).as_secs_f64());
        }
        let mut under_way = HashMap::new();
        for node in nodes {
            match self.installs_began.remove_entry(&node.node_name) {
                Some((name, began)) if node.target().is_some() => {
                    under_way.insert(name, began);
                }
                Some((_, began)) if node.current() == plan.status.latest() => self
                    .metrics
                    .installs
                    .observe(now.saturating_sub(began).as_secs_f64()),
                _ => {}
            }
        }
        for action in &plan.actions {
            if let Action::Install(install) = action {
                under_way.insert(install.node.clone(), now);
            }
        }
        self.installs_began = under_way;
    }

    pub fn set_degraded(&self, is_degraded: bool) {
        self.metrics
            .degraded
            .get_or_create(&self.labels)
            .set(u8::from(is_degraded).into());
    }

    fn forget_revisions(&mut self) {
        for revision in std::mem::take(&mut self.revisions).into_keys() {
            self.metrics.nodes.remove(&self.with("revision", revision));
        }
    }
}

impl Drop for ResourceMetrics {
    fn drop(&mut self) {
        self.forget_revisions();
        self.metrics.backoff.remove(&self.labels);
        self.metrics.degraded.remove(&self.labels);
        for reason in &self.reasons {
            self.metrics.failures.remove(&self.with("reason", reason));
        }
    }
}
