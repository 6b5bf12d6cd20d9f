//! The rules that every run must keep. `docs/guarantees.md` states them and their limits.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use installer_api::protocol::InstallMode;
use installer_api::resource::{NodeStatus, Reason};
use installer_api::{Revision, Time};
use installer_controller::Status;
use installer_controller::plan::{Action, Budget, Install, Plan};

use crate::controller::{Cache, Controller};
use crate::history::{MAX_LAG, Mode, Quality, Second};
use crate::node::{Job, JobKind, Machine};
use crate::world::{World, wall_time};

/// By this long after the API shows something, every controller has seen it.
const SEEN_AFTER: Second = MAX_LAG + 2;
const APPROVAL_LIFETIME: Second = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Guarantee {
    /// No healthy pod is stopped while the budget is spent.
    Budget,
    /// No node goes back, except by a fallback.
    NoGoingBack,
    /// A revision that has failed does not spread.
    FailureDoesNotSpread,
    NoEarlyRetry,
    NoLateRetry,
    NothingInUseIsPruned,
    /// A version is claimed only when every node runs it.
    Version,
    /// A node is done only once its pod has been Ready for the minimum time.
    MinReady,
    /// A paused rollout starts nothing but fallbacks.
    Pause,
    /// Each install follows a recent approval by the hook.
    Approval,
    /// A serial rollout has one target at a time.
    OneTarget,
    /// One working pod at most is replaced by a release that has not passed its soak.
    Canary,
    /// A crash loop on probation is rolled back on every node that has something to go back to.
    CrashLoopIsUndone,
    /// A reboot, an API outage or a lost lease is never taken for a crash loop.
    NoFalseCrashLoop,
    /// A Ready pod is not replaced by the same one.
    NoNeedlessRestart,
    /// No revision is created until the inputs have been quiet.
    Debounce,
    /// Once faults end, the rollout ends and writing stops.
    Convergence,
}

/// What the checks remember about the cluster.
#[derive(Default)]
pub struct Knowledge {
    /// When a controller was last unable to act.
    pub last_outage: Second,
    pub last_deletion: Option<Second>,
    pub last_restore: Option<Second>,
    /// The serials of the releases that a controller could have seen pass their soak.
    pub soaked: BTreeSet<u32>,
    /// When the hook last approved each node.
    pub approvals: BTreeMap<String, Second>,
    /// The revision whose pod has failed, according to any status that was ever stored.
    failure: Option<Failure>,
}

struct Failure {
    revision: Revision,
    nodes: BTreeSet<String>,
    /// The earliest time that was stored for it. A later `retry` lifts it.
    time: Option<Time>,
}

/// What the checks remember about one node.
#[derive(Default)]
pub struct Seen {
    pub selection_changed: Option<Second>,
    highest_written: Revision,
    /// When an installer stopped its healthy pod, if none has been Ready since.
    stopped_by_us: Option<Second>,
    /// Since when the API has shown it as unavailable.
    shown_down_since: Option<Second>,
    last_shown_down: Second,
    last_unreachable: Option<Second>,
    /// When a controller could last have taken it for skipped.
    last_skippable: Option<Second>,
}

impl Seen {
    pub fn new(now: Second) -> Self {
        Self {
            selection_changed: Some(now),
            shown_down_since: Some(now),
            ..Self::default()
        }
    }

    /// Whether the node joined or left so shortly before `time` that a controller may not have known.
    fn was_changing(&self, time: Second) -> bool {
        self.selection_changed
            .is_some_and(|changed| changed + SEEN_AFTER >= time)
    }
}

impl World {
    pub fn check(&mut self, holds: bool, guarantee: Guarantee, details: impl FnOnce() -> String) {
        if !holds && self.violation.is_none() {
            self.violation = Some((guarantee, details()));
        }
    }

    /// A restore erases the record of what was under way, and reuses revision numbers.
    pub fn forget_before_restore(&mut self) {
        self.knowledge.last_restore = Some(self.now);
        self.knowledge.last_outage = self.now;
        self.knowledge.failure = None;
        for machine in self.machines.values_mut() {
            machine.forget_ended_pods();
            machine.seen.highest_written = 0;
            machine.seen.stopped_by_us = None;
            machine.seen.shown_down_since = None;
            machine.seen.last_shown_down = self.now;
        }
    }

    pub fn note_what_shows(&self, node: &str, machine: &mut Machine, was_reachable: bool) {
        let stored = &self.api.nodes.get()[node];
        if machine.is_healthy(self.now) {
            machine.seen.stopped_by_us = None;
        }
        let seen = &mut machine.seen;
        if !stored.ready {
            seen.last_unreachable = Some(self.now);
        } else if !was_reachable {
            // From now on only the watch of pods can show it down, and that may lag behind the watch of nodes.
            seen.shown_down_since = None;
        }
        if self.api.spec().skips_unreachable
            && seen
                .last_unreachable
                .is_some_and(|at| at + MAX_LAG >= self.now)
        {
            seen.last_skippable = Some(self.now);
        }
        let mut pods = self.pods_on(node).iter();
        let has_ready_mirror = pods.any(|pod| {
            pod.is_mirror
                && pod.ready_since.is_some()
                && pod.owner_uid.as_ref() == Some(&stored.uid)
        });
        if stored.ready && has_ready_mirror {
            seen.shown_down_since = None;
        } else {
            seen.shown_down_since.get_or_insert(self.now);
            seen.last_shown_down = self.now;
        }
    }

    /// Checks a change of `node`'s manifest, just before it is made.
    pub fn check_write(
        &mut self,
        node: &str,
        machine: &mut Machine,
        job: &Job,
        checked_at: Second,
    ) {
        // A pod from before a restore was planned from a state that the cluster no longer knows.
        if self
            .knowledge
            .last_restore
            .is_some_and(|restored| job.planned_at < restored)
        {
            return;
        }
        let mut is_fallback = false;
        if let JobKind::Install(install) = &job.kind {
            let highest = machine.seen.highest_written;
            self.check(install.revision >= highest, Guarantee::NoGoingBack, || {
                format!("{node} wrote revision {} after {highest}", install.revision)
            });
            machine.seen.highest_written = install.revision;
            is_fallback = matches!(install.mode, InstallMode::Restore { .. }) && !job.had_finished;
        } else {
            // The node may have been selected again meanwhile, and then joins afresh.
            machine.seen.selection_changed = Some(self.now);
        }
        if !machine.is_healthy(self.now) {
            return;
        }
        if !is_fallback {
            self.check_budget(node, machine, job, checked_at);
        }
        if !job.is_repair && matches!(job.kind, JobKind::Install(_)) {
            machine.seen.stopped_by_us = Some(self.now);
        }
    }

    /// A node that we took down always counts. One that failed by itself counts once a controller could have
    /// known: before it planned this pod, or in time to withdraw it.
    fn check_budget(&mut self, node: &str, stopped: &Machine, job: &Job, checked_at: Second) {
        let is_install = matches!(job.kind, JobKind::Install(_));
        // The installer was meant for the node as it was before it was rebuilt, or left, or came back.
        if is_install
            && stopped.seen.was_changing(job.planned_at)
            && stopped.seen.selection_changed <= Some(job.planned_at)
        {
            return;
        }
        let could_withdraw = is_install
            && self.knowledge.last_outage + 2 * MAX_LAG < checked_at
            && stopped.seen.last_shown_down + SEEN_AFTER < checked_at
            && !stopped.seen.was_changing(checked_at);
        // A repair of a pod that has recovered by itself, too late for the installer to be withdrawn.
        if job.is_repair && !could_withdraw {
            return;
        }
        let known_by = if could_withdraw {
            checked_at
        } else {
            job.planned_at
        };
        let mut down = Vec::new();
        let mut selected =
            usize::from(self.is_selected(node) || stopped.seen.was_changing(job.planned_at));
        for (name, other) in &self.machines {
            let seen = &other.seen;
            let is_changing = seen.was_changing(job.planned_at);
            selected += usize::from(self.is_selected(name) || is_changing);
            let is_known_down = seen
                .shown_down_since
                .is_some_and(|since| since + SEEN_AFTER < known_by);
            // An uninstaller makes no last check, so it answers only for what came before it.
            let is_down_by_us = seen
                .stopped_by_us
                .is_some_and(|at| is_install || at < job.planned_at);
            let may_be_skipped = seen
                .last_skippable
                .is_some_and(|at| at + 2 * MAX_LAG >= job.planned_at);
            if self.is_selected(name)
                && !is_changing
                && !may_be_skipped
                && !other.is_healthy(self.now)
                && (is_down_by_us || is_known_down)
            {
                down.push(*name);
            }
        }
        // A percentage may have been taken of nodes that have since been deleted.
        if selected == 0
            || self
                .knowledge
                .last_deletion
                .is_some_and(|deleted| deleted + SEEN_AFTER >= job.planned_at)
        {
            selected = crate::history::NODES.len();
        }
        let budget = match self.setup.budget {
            Budget::Nodes(count) => count,
            Budget::Percent(percent) => (selected * percent / 100).max(1),
            Budget::Serial => 1,
        };
        self.check(down.len() < budget, Guarantee::Budget, || {
            format!("{node} was stopped while {down:?} were down")
        });
    }

    /// Checks a plan whose status is about to be stored. `now` is by its controller's clock.
    pub fn check_plan(&mut self, plan: &Plan, cache: &Cache, now: Time) {
        self.note_failure(&plan.status);
        self.check_release(plan, cache);
        for action in &plan.actions {
            let paused = self.api.spec().paused;
            match action {
                Action::Install(Install {
                    mode: InstallMode::Restore { .. },
                    ..
                }) => {}
                Action::Install(install) => {
                    self.check(!paused, Guarantee::Pause, || {
                        format!("{} was started", install.node)
                    });
                    self.check_approval(&install.node);
                    self.check_spread(install, cache);
                    self.check_early_retry(
                        plan.status.node(&install.node).unwrap(),
                        install.revision,
                        now,
                    );
                }
                Action::Uninstall(node) => {
                    self.check(!paused, Guarantee::Pause, || format!("{node} was removed"))
                }
                _ => {}
            }
        }
        for entry in &plan.status.node_statuses {
            self.check_late_retry(entry, plan, now);
            self.check_min_ready(entry, cache);
        }
        if self.setup.budget == Budget::Serial {
            let targets = plan
                .status
                .node_statuses
                .iter()
                .filter(|entry| entry.target().is_some() || entry.removing)
                .count();
            self.check(targets <= 1, Guarantee::OneTarget, || {
                format!("{targets} nodes have a target")
            });
        }
        self.check_version(&plan.status);
    }

    fn note_failure(&mut self, status: &Status) {
        let Some(latest) = status.latest() else {
            return;
        };
        let known = &mut self.knowledge.failure;
        known.take_if(|failure| failure.revision != latest);
        for entry in &status.node_statuses {
            if entry
                .unresolved_failure(latest)
                .is_some_and(Reason::is_pod_failure)
            {
                let failure = known.get_or_insert(Failure {
                    revision: latest,
                    nodes: BTreeSet::new(),
                    time: entry.last_failed_time,
                });
                failure.nodes.insert(entry.node_name.clone());
                failure.time = failure.time.min(entry.last_failed_time);
            }
        }
        let Some(failure) = known else { return };
        let has_recovered = |node: &String| {
            status
                .node(node)
                .is_some_and(|entry| entry.current() == Some(latest) && entry.target().is_none())
        };
        // OpenShift's status has no place for a failure but its node's entry.
        let is_forgotten = self.setup.mode == Mode::OpenShift
            && failure.nodes.iter().all(|node| status.node(node).is_none());
        if failure.nodes.iter().any(has_recovered) || is_forgotten {
            *known = None;
        }
    }

    fn check_spread(&mut self, install: &Install, cache: &Cache) {
        let Some(failure) = &self.knowledge.failure else {
            return;
        };
        let is_retried = self
            .api
            .spec()
            .retry_through
            .is_some_and(|through| failure.time <= Some(through));
        let may_have_it = is_retried
            || failure.nodes.contains(&install.node)
            || !cache.shows_ready(&install.node);
        let details = format!(
            "{} got revision {}, which failed on {:?}",
            install.node, install.revision, failure.nodes
        );
        self.check(may_have_it, Guarantee::FailureDoesNotSpread, || details);
    }

    fn check_approval(&mut self, node: &str) {
        let is_approved = self
            .knowledge
            .approvals
            .get(node)
            .is_some_and(|at| self.now < at + APPROVAL_LIFETIME);
        self.check(
            is_approved || !self.setup.has_hook,
            Guarantee::Approval,
            || format!("{node} has no recent approval"),
        );
    }

    fn check_early_retry(&mut self, entry: &NodeStatus, revision: Revision, now: Time) {
        let (delay, cap) = match entry.failure_at(revision) {
            None | Some(Reason::ManifestExists | Reason::RollbackPending) => return,
            Some(Reason::OperandFailedFallback) => (
                600.0 * 2_f64.powi(entry.last_fallback_count.unwrap()),
                7200.0,
            ),
            Some(_) => (10.0 * 1.5_f64.powi(entry.last_failed_count.unwrap()), 600.0),
        };
        let may_start = entry.last_failed_time.is_some_and(|failed| {
            let wait_left = delay.min(cap) - (now - failed).as_seconds_f64();
            // A wait beyond the cap can only come from a wrong clock, and is not kept.
            wait_left <= 0.0 || wait_left > cap || Some(failed) <= self.api.spec().retry_through
        });
        self.check(may_start, Guarantee::NoEarlyRetry, || format!("{entry:?}"));
    }

    fn check_late_retry(&mut self, entry: &NodeStatus, plan: &Plan, now: Time) {
        let Some(due) = entry.next_retry_time else {
            return;
        };
        let cap = if entry.last_failed_reason.as_deref() == Some("OperandFailedFallback") {
            7200
        } else {
            600
        };
        let wakes_in_time = plan
            .wake_after
            .is_some_and(|delay| now + delay <= due + Duration::from_secs(1));
        self.check(
            (due - now).num_seconds() <= cap && wakes_in_time,
            Guarantee::NoLateRetry,
            || format!("{entry:?}"),
        );
    }

    fn check_min_ready(&mut self, entry: &NodeStatus, cache: &Cache) {
        let node = &entry.node_name;
        if entry.current() <= self.api.status().node(node).and_then(NodeStatus::current) {
            return;
        }
        let ready_since = cache.mirror(node).and_then(|mirror| mirror.ready_since);
        let has_lasted = ready_since.is_some_and(|since| {
            since + Duration::from_secs(self.setup.min_ready) <= wall_time(self.now)
        });
        self.check(has_lasted, Guarantee::MinReady, || {
            format!("{node} was done, and Ready since {ready_since:?}")
        });
    }

    /// No controller can know of a node that joined within the caches' lag, or of a write that a restore hid.
    fn check_version(&mut self, status: &Status) {
        if status.version.is_none()
            || status.version == self.api.status().version
            || self.knowledge.last_restore.is_some()
        {
            return;
        }
        let runs_it = |machine: &Machine| {
            machine.manifest.as_ref().is_some_and(|pod| {
                Some(pod.release.serial.to_string()) == status.version
                    && pod.release.quality != Quality::NeverReady
            })
        };
        let is_true = self.machines.iter().all(|(name, machine)| {
            runs_it(machine) || !self.is_selected(name) || machine.seen.was_changing(self.now)
        });
        self.check(is_true, Guarantee::Version, || {
            format!("{:?} was claimed too early", status.version)
        });
    }

    pub fn check_unused(&mut self, revision: Revision) {
        let status = self.api.status();
        let mut entries = status.node_statuses.iter();
        let is_used = status.latest() == Some(revision)
            || entries.any(|entry| [entry.current(), entry.target()].contains(&Some(revision)));
        self.check(!is_used, Guarantee::NothingInUseIsPruned, || {
            format!("revision {revision} was in use")
        });
    }

    /// Every selected node runs the spec, the status says so, and a new controller finds nothing to write.
    pub fn check_at_rest(&mut self, clock_skew: i64) {
        let status = self.api.status().clone();
        let wanted = self.wanted_release();
        let is_done = self.machines.iter().all(|(name, machine)| {
            let runs_wanted = machine.is_healthy(self.now)
                && machine.manifest.as_ref().map(|pod| pod.release) == wanted;
            if self.is_selected(name) {
                runs_wanted
            } else {
                status.node(name).is_none()
            }
        });
        let spec = self.api.spec();
        let has_version = status.version == wanted.map(|release| release.serial.to_string())
            || (spec.pinned.is_some() && status.version.is_none());
        let says_so = has_version
            && !status.is_condition_true("Progressing")
            && !status.is_condition_true("Degraded");
        self.check(is_done && says_so, Guarantee::Convergence, || {
            format!("it came to rest at {status:?}")
        });
        let writes = self.writes;
        let mut successor = Controller::default();
        successor.clock_skew = clock_skew;
        successor.run(self);
        // A new controller waits out `minReadySeconds` again, which changes no status.
        self.check(self.writes == writes, Guarantee::Convergence, || {
            "it wrote at rest".into()
        });
    }
}
