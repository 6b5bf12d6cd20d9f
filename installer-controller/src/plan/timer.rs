//! How long each wait has lasted, and when to plan again.
//!
//! Waits are timed on the controller's monotonic clock from when it first saw them, because a node's
//! clock may be wrong. Losing a timer starts its wait again, which delays a rollout and never hurries it.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use installer_api::Time;
use installer_api::protocol::InstallId;

use super::PodPhase;
use super::crash_loop::PodHistory;
use super::degraded::DegradedKey;

/// The time of one plan.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// For the times in status, which outlive the process.
    pub wall: Time,
    /// For everything else. It counts from any fixed point, and never jumps.
    pub monotonic: Duration,
}

/// Something that is being timed. When any of its fields changes, it is a new timer and starts at zero.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Timer {
    /// A pod has been Ready without a break. At `minReadySeconds` it counts as available.
    MinReady { pod_uid: String, ready_since: Time },
    /// A pod has been Ready with no break and no exit. At the soak time it has proven its revision, and
    /// a halted pod that had been crashing has recovered at the deadline.
    Unbroken {
        pod_uid: String,
        ready_since: Time,
        exits: u32,
    },
    /// A node that was done has a pod that has not passed its soak, or is not Ready. At the deadline the
    /// pod has failed.
    Unproven { pod_uid: String, surroundings: u64 },
    /// A rollout has ended, and the status has no place for when. At the deadline its probation ends.
    Probation { revision_uid: String },
    /// An installer has not finished. At the deadline its attempt fails.
    Installer { pod_uid: String },
    /// An installer that is no longer wanted has not finished. At the deadline even library-go's is deleted.
    StaleInstaller { pod_uid: String },
    /// A manifest has been written, and its pod is not yet available. At the deadline the pod has failed.
    PodStart {
        node: String,
        install: InstallId,
        old_grace_period: Duration,
    },
    /// A node that was up to date has lost its pod. At the deadline it is installed again.
    PodMissing { node: String },
    /// An attempt was abandoned, and may have written its manifest. At the deadline that would have shown.
    AbandonedAttempt {
        node: String,
        failed_at: Option<Time>,
    },
    /// An uninstaller has failed, or has not finished. At the deadline it is replaced.
    Uninstaller { pod_uid: String, has_failed: bool },
    /// Something is wrong. At the deadline it makes the resource Degraded.
    Degraded(DegradedKey),
    /// An installer was created. Until the deadline it is too early to wake the kubelet.
    WakeDelay { node: String, install: InstallId },
    /// An installer is in one phase. After the deadline, waking the kubelet gains nothing.
    WakeWindow {
        node: String,
        install: InstallId,
        installer: PodPhase,
    },
    /// A mirror pod was annotated. At the deadline it is annotated again.
    WakeInterval { mirror_uid: String },
    /// An installer's manifest has not shown yet. At the deadline, the events are searched for its refusal.
    RefusalSearch { pod_uid: String },
}

/// A watch that has missed events, and has listed its objects again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WatchGap {
    /// The watch of nodes.
    Nodes,
    /// The watch of the pods in the static pod's namespace.
    Pods,
}

impl Timer {
    /// Whether what this timer measures could have ended and begun again during `gap`.
    fn depends_on(&self, gap: WatchGap) -> bool {
        match self {
            // When a node stops reporting, Kubernetes marks its pods as not Ready.
            Self::MinReady { .. } | Self::Uninstaller { .. } => gap == WatchGap::Pods,
            Self::Probation { .. } => false,
            _ => true,
        }
    }
}

/// What one plan passes to the next. The default is a controller that has just started.
#[derive(Clone, Debug, Default)]
pub struct Timers {
    started: HashMap<Timer, Duration>,
    /// What the last plan reported as Degraded. `None` means that there was no such plan.
    degraded: Option<HashSet<DegradedKey>>,
    /// By the name of the node.
    pods: HashMap<String, PodHistory>,
}

impl Timers {
    /// Starts again the timers that depend on a watch, so that unobserved time counts towards no deadline.
    pub fn restart_after(&mut self, gap: WatchGap) {
        self.started.retain(|timer, _| !timer.depends_on(gap));
        for history in self.pods.values_mut() {
            history.has_gap = true;
        }
    }
}

/// Reads the timers at the time of one plan.
#[derive(Clone, Copy)]
pub(super) struct Clock<'a> {
    pub now: Now,
    pub timers: &'a Timers,
}

impl Clock<'_> {
    /// How `timer` stands against `limit`. A timer that is not running reads zero.
    pub fn deadline(&self, timer: Timer, limit: Duration) -> Deadline {
        let elapsed = self.elapsed(&timer);
        Deadline {
            timer,
            elapsed,
            limit,
        }
    }

    pub fn elapsed(&self, timer: &Timer) -> Duration {
        match self.timers.started.get(timer) {
            Some(started) => self.now.monotonic.saturating_sub(*started),
            None => Duration::ZERO,
        }
    }

    pub fn is_running(&self, timer: &Timer) -> bool {
        self.timers.started.contains_key(timer)
    }

    pub fn pod_history(&self, node: &str) -> Option<&PodHistory> {
        self.timers.pods.get(node)
    }

    /// Whether the last plan reported `key` as Degraded. `None` means that there was no such plan.
    pub fn was_degraded(&self, key: &DegradedKey) -> Option<bool> {
        self.timers.degraded.as_ref().map(|keys| keys.contains(key))
    }
}

/// One reading of a timer. The timer keeps running only if the plan puts this in its [`Schedule`].
#[derive(Clone, Debug)]
pub(super) struct Deadline {
    timer: Timer,
    pub elapsed: Duration,
    pub limit: Duration,
}

impl Deadline {
    pub fn has_passed(&self) -> bool {
        self.elapsed >= self.limit
    }

    /// The same timer, started again from zero.
    pub fn restarted(self) -> Self {
        Self {
            elapsed: Duration::ZERO,
            ..self
        }
    }
}

/// The timers that run on after a plan, and when the next plan is due.
pub(super) struct Schedule {
    now: Now,
    pub timers: Timers,
    pub wake_after: Option<Duration>,
}

impl Schedule {
    pub fn new(now: Now) -> Self {
        let timers = Timers {
            degraded: Some(HashSet::new()),
            ..Timers::default()
        };
        Self {
            now,
            timers,
            wake_after: None,
        }
    }

    /// Keeps the timer running, and plans again when the deadline passes.
    pub fn add(&mut self, deadline: &Deadline) {
        self.keep_running(deadline);
        if !deadline.has_passed() {
            self.wake_in(deadline.limit - deadline.elapsed);
        }
    }

    /// Keeps the timer running, with no plan at its deadline.
    pub fn keep_running(&mut self, deadline: &Deadline) {
        let started = self.now.monotonic.saturating_sub(deadline.elapsed);
        self.timers.started.insert(deadline.timer.clone(), started);
    }

    /// Starts the timer again from zero, and plans again after `limit`.
    pub fn restart(&mut self, deadline: Deadline, limit: Duration) {
        self.add(&Deadline {
            limit,
            ..deadline.restarted()
        });
    }

    pub fn wake_in(&mut self, delay: Duration) {
        self.wake_after = Some(self.wake_after.map_or(delay, |earlier| earlier.min(delay)));
    }

    pub fn wake_at(&mut self, time: Time) {
        self.wake_in((time - self.now.wall).to_std().unwrap_or(Duration::ZERO));
    }

    pub fn remember_pod(&mut self, node: &str, history: PodHistory) {
        self.timers.pods.insert(node.into(), history);
    }

    pub fn remember_degraded(&mut self, key: DegradedKey) {
        self.timers.degraded.get_or_insert_default().insert(key);
    }
}
