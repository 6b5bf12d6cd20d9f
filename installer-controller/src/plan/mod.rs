//! Every rule of a rollout, as a pure function. Use it to test a policy with no cluster.
//!
//! [`plan`] runs these steps in order, one module each:
//!
//! 1. `members`: which nodes belong.
//! 2. `progress`: what has become of each node's attempt.
//! 3. `turns`: which nodes may go on, within the availability budget.
//! 4. `prune`: which revisions and installer pods are no longer needed.
//! 5. `health` and `troubles`: the conditions.
//! 6. `status`: the counts, the version and the nodes' entries.

mod clock;
mod cluster;
mod desired;
mod health;
mod member;
mod members;
mod progress;
mod prune;
pub(crate) mod revisions;
mod status;
mod troubles;
mod turns;
mod wake;

use std::collections::BTreeMap;
use std::time::Duration;

use installer_api::Revision;
use installer_api::event::Event;
use installer_api::order::{InstallId, Peers, Task};
use installer_api::report::Reason;
use installer_api::status::Status;
use installer_api::text::one_line;

use self::clock::Clock;
pub use self::clock::{Now, Timers};
pub use self::cluster::{Images, Node, Nodes, Phase, Pod, Pods};
pub use self::desired::{Budget, Certs, Desired, History, Policy, Source};
pub use self::health::Health;
pub use self::revisions::{Cut, Latest, Next, Revisions};
pub use self::troubles::Problem;

/// Everything that a plan is made from. Any of it may be stale.
#[derive(Clone, Copy, Debug)]
pub struct Observed<'a> {
    /// What the resource asks for.
    pub desired: &'a Desired,
    /// The resource's generation.
    pub generation: Option<i64>,
    /// Whether the resource is being deleted.
    pub deleting: bool,
    /// The resource's status.
    pub status: &'a Status,
    /// Its revisions.
    pub revisions: &'a Revisions,
    /// All nodes.
    pub nodes: &'a Nodes,
    /// The namespace's pods.
    pub pods: &'a Pods,
    /// The nodes that the operator's own check holds back, each with why.
    pub vetoes: &'a BTreeMap<String, String>,
    /// What went wrong in carrying out earlier plans.
    pub obstacles: &'a [Problem],
}

/// What to do. The status is written first, guarded by its resourceVersion, and the rest happens only
/// if that succeeds: a stale plan then loses a conflict instead of restarting a second node.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The new status, with the conditions as they were.
    pub status: Status,
    /// What the conditions should say.
    pub health: Health,
    /// The changes to make.
    pub actions: Vec<Action>,
    /// The events to record.
    pub events: Vec<Event>,
    /// The failures that this plan records.
    pub failures: Vec<Reason>,
    /// To be passed to the next plan.
    pub timers: Timers,
    /// When to plan again if nothing changes.
    pub wake_after: Option<Duration>,
}

/// One change in the API.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Cut a revision.
    Cut(Cut),
    /// Create an installer pod.
    Install(Install),
    /// Create a pod that removes the static pod from this node.
    Uninstall(String),
    /// Delete a pod.
    DeletePod {
        /// Its name.
        name: String,
        /// Its UID, so that a successor of that name stays.
        uid: String,
    },
    /// Delete a revision's status ConfigMap, and with it all that it owns.
    DeleteRevision(Revision),
    /// Touch the stale mirror pod of this name, so that its kubelet starts the successor now.
    Wake(String),
}

/// One attempt on one node.
#[derive(Clone, Debug, PartialEq)]
pub struct Install {
    /// The node.
    pub node: String,
    /// The revision.
    pub revision: Revision,
    /// The attempt's stamp.
    pub id: InstallId,
    /// What the installer is to do.
    pub task: Task,
    /// The node's current revision.
    pub current: Option<Revision>,
    /// The revisions that stay on the node's disk. `None` is all.
    pub keep: Option<Vec<Revision>>,
    /// The images to pull first, each with its pull policy.
    pub pull: Vec<(String, String)>,
    /// The other nodes' pods, to be tried before the manifest changes.
    pub peers: Option<Peers>,
    /// How long the startup monitor gives the pod, if one is to run.
    pub monitor: Option<Duration>,
}

/// What the steps of one plan share.
struct Pass<'a> {
    observed: Observed<'a>,
    policy: &'a Policy,
    latest: Option<&'a Latest>,
    names: installer_api::names::Names,
    min_ready: Duration,
    /// How long an old pod may take to stop.
    grace: Duration,
    clock: Clock<'a>,
    actions: Vec<Action>,
    events: Vec<Event>,
    failures: Vec<Reason>,
    /// What is wrong, each with how long it must last to count.
    troubles: Vec<(Problem, Duration)>,
    /// Whether the selectors pick no node.
    has_no_nodes: bool,
    /// Selected nodes that become members only with a later plan. They count as down.
    joining: usize,
}

/// Decides the next step of a rollout.
pub fn plan(observed: Observed, timers: &Timers, now: Now) -> Plan {
    let latest = observed.revisions.latest.as_ref();
    let mut pass = Pass {
        observed,
        policy: &observed.desired.policy,
        latest,
        names: observed.desired.names(),
        min_ready: latest.map_or(Duration::ZERO, |latest| observed.desired.min_ready(&latest.pod)),
        grace: latest.map_or(Duration::ZERO, |latest| latest.pod.grace()),
        clock: Clock::new(timers, now),
        actions: Vec::new(),
        events: Vec::new(),
        failures: Vec::new(),
        troubles: Vec::new(),
        has_no_nodes: false,
        joining: 0,
    };
    let (mut members, leaving) = pass.members();
    if let Next::Cut(cut) = &observed.revisions.next
        && !members.is_empty()
    {
        pass.actions.push(Action::Cut(cut.clone()));
    }
    if pass.policy.managed {
        members.iter_mut().for_each(|member| pass.advance(member));
        pass.give_turns(&mut members);
    }
    pass.prune(&members);
    let health = pass.health(&members);
    let status = pass.status(members, leaving, &health);
    let Pass { actions, events, failures, clock, .. } = pass;
    Plan { status, health, actions, events, failures, timers: clock.timers, wake_after: clock.wake_after }
}

impl Pass<'_> {
    /// Whether nodes may be started on the latest revision: it is what is wanted, or the best for now.
    fn may_start(&self) -> bool {
        !self.policy.paused && matches!(self.observed.revisions.next, Next::None | Next::Deferred(_))
    }

    fn delete(&mut self, pod: &Pod) {
        if !pod.deleting {
            self.actions.push(Action::DeletePod { name: pod.name.clone(), uid: pod.uid.clone() });
        }
    }

    /// A container's own words, made fit for status: one line, with no value of the revision's Secrets.
    fn quote(&self, words: &str) -> String {
        const SHORTEST_SECRET: usize = 4;
        let mut words = words.to_owned();
        for value in self.latest.iter().flat_map(|latest| &latest.secrets).flat_map(|secret| secret.binary.values()) {
            let (plain, encoded) = (String::from_utf8_lossy(&value.0), serde_json::json!(value));
            for part in
                plain.lines().map(str::trim).chain(encoded.as_str()).filter(|part| part.len() >= SHORTEST_SECRET)
            {
                words = words.replace(part, "[secret]");
            }
        }
        one_line(&words, 800)
    }
}
