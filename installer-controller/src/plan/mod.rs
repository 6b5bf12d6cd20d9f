//! Every rule of a rollout, as a pure function. Use it to test a policy with no cluster.
//!
//! [`plan`] has three steps, each of which returns a value:
//!
//! 1. `observe` finds the phase of each node.
//! 2. `admit` decides which of the waiting nodes may be disrupted. Its rules are in `gates.rs`.
//! 3. `summarize` turns the result into the resource's health.
//!
//! `planner.rs` calls them, and collects the actions and events.

mod action;
mod admit;
mod attempt;
mod budget;
mod canary;
mod check;
mod cluster;
mod context;
mod crash_loop;
mod debounce;
mod degraded;
mod desired;
mod gates;
mod health;
mod install;
mod membership;
mod node_view;
mod observe;
mod phase;
mod planner;
mod probation;
mod prune;
mod record;
mod refusal;
mod rendering;
mod revision_failure;
mod revision_statuses;
mod revisions;
mod stale_installers;
mod status;
mod summarize;
mod timer;
mod transition;
mod trust;
mod wake;

use std::time::Duration;

use installer_api::resource::{Event, Reason, Status};

pub use self::action::{Action, Install};
pub use self::check::{CheckAnswer, NodeCheck, NodeChecks};
pub use self::cluster::{Fallback, Images, Node, Nodes, Pod, PodPhase, Pods, Termination, Waiting};
pub use self::debounce::Debounce;
pub use self::degraded::DegradedCause;
pub use self::desired::{Budget, Certs, Desired, History, Policy, Source};
pub use self::health::{Health, Problem, RevisionCounts};
pub use self::planner::plan;
pub use self::revisions::{Latest, NewRevision, Next, Revisions, assess};
pub use self::timer::{Now, Timers, WatchGap};

/// Everything that a plan is made from. Any of it may be stale.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Observed<'a> {
    /// What the resource asks for.
    pub desired: &'a Desired,
    /// The resource's status.
    pub status: &'a Status,
    /// Its revisions.
    pub revisions: &'a Revisions,
    /// All nodes.
    pub nodes: &'a Nodes,
    /// The namespace's pods.
    pub pods: &'a Pods,
    /// The resource's generation.
    pub generation: Option<i64>,
    /// Whether the resource is being deleted.
    pub deleting: bool,
    /// The answers of the operator's `before_node` hook. `None` means that it has no such hook.
    pub node_checks: Option<&'a NodeChecks>,
    /// The image that new installers get.
    pub installer_image: Option<&'a str>,
    /// What is failing outside the planner: watches, and the actions of earlier plans.
    pub errors: &'a [DegradedCause],
}

impl<'a> Observed<'a> {
    /// A resource that is not being deleted, whose operator has no hook and has met no error.
    pub fn new(
        desired: &'a Desired,
        status: &'a Status,
        revisions: &'a Revisions,
        nodes: &'a Nodes,
        pods: &'a Pods,
    ) -> Self {
        Self {
            desired,
            status,
            revisions,
            nodes,
            pods,
            generation: None,
            deleting: false,
            node_checks: None,
            installer_image: None,
            errors: &[],
        }
    }
}

/// What to do.
///
/// The status is written first, guarded by its resourceVersion, and the actions follow only if that
/// succeeds. A plan that was made from a stale status then loses a conflict, instead of restarting a
/// second node.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The new status, with the conditions as they were.
    pub status: Status,
    /// What the conditions should say.
    pub health: Health,
    /// The changes to make.
    pub actions: Vec<Action>,
    /// The installs that wait for the `before_node` hook. Ask it about each that has no fresh answer.
    pub node_checks: Vec<NodeCheck>,
    /// The events to record.
    pub events: Vec<Event>,
    /// The failures that this plan records.
    pub failures: Vec<Reason>,
    /// To be passed to the next plan.
    pub timers: Timers,
    /// When to plan again if nothing changes.
    pub wake_after: Option<Duration>,
}
