//! A simulated node: its installers, its disk and its kubelet.

use installer_api::order::{InstallId, Task};
use installer_api::{Revision, Time};
use installer_controller::plan::{Install, Phase, Pod};

use crate::world::{Content, LAG, Safeguard, Second, World};

/// How long a dead node still shows Ready.
const NODE_GRACE: Second = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct Manifest {
    pub revision: Revision,
    pub content: Content,
    id: InstallId,
    pub fallback_for: Option<Revision>,
}

enum Stage {
    Pending,
    /// It holds the lock, and has been told that it is wanted.
    Writing {
        since: Second,
    },
    /// Its pod has yet to show how it ended. A message is a failure.
    Ended(Option<&'static str>),
}

pub struct Process {
    pod_uid: String,
    install: Install,
    /// When the controller decided on it.
    created: Second,
    stage: Stage,
    next_step: Second,
}

#[derive(Default)]
pub struct Machine {
    pub built: Second,
    pub manifest: Option<Manifest>,
    last_good: Option<Manifest>,
    highest_written: Revision,
    /// The pod that has started, and when it can be Ready.
    running: Option<(Manifest, Second)>,
    swap_at: Second,
    pub sick_until: Second,
    off: Option<(Second, Second)>,
    processes: Vec<Process>,
    /// An installer stopped its healthy pod, and none has been Ready since.
    is_down_by_us: bool,
    /// Since when the API has shown it to be unavailable.
    shown_down: Option<Second>,
    last_shown_down: Second,
    last_unreachable: Option<Second>,
    /// When a controller could last have taken it for skipped.
    last_skippable: Option<Second>,
}

impl Machine {
    pub fn new(now: Second) -> Self {
        Self { built: now, shown_down: Some(now), ..Self::default() }
    }

    pub fn start(&mut self, pod_uid: String, install: Install, created: Second, next_step: Second) {
        self.processes.push(Process { pod_uid, install, created, stage: Stage::Pending, next_step });
    }

    pub fn cut_power(&mut self, now: Second, until: Second) {
        (self.off, self.running) = (Some((self.off.map_or(now, |(since, _)| since), until)), None);
        for process in self.processes.iter_mut().filter(|process| matches!(process.stage, Stage::Writing { .. })) {
            process.stage = Stage::Ended(Some("killed"));
        }
    }

    pub fn is_healthy(&self, now: Second) -> bool {
        let is_up = |(pod, ready_at): &(Manifest, Second)| {
            pod.content.works && now >= *ready_at && Some(pod) == self.manifest.as_ref()
        };
        now >= self.sick_until && self.running.as_ref().is_some_and(is_up)
    }

    /// Nothing more will happen here unless a controller acts.
    pub fn is_quiet(&self, now: Second) -> bool {
        let is_started = self.running.as_ref().map(|(pod, _)| pod) == self.manifest.as_ref();
        let has_reported = self.running.as_ref().is_none_or(|(_, ready_at)| now > *ready_at) && now > self.sick_until;
        self.processes.is_empty() && self.off.is_none() && is_started && has_reported
    }
}

impl World {
    pub fn run_node(&mut self, name: &str) {
        let mut machine = self.machines.remove(name).unwrap();
        machine.off.take_if(|(_, until)| self.now >= *until);
        let is_reachable = machine.off.is_none_or(|(since, _)| self.now < since + NODE_GRACE);
        if self.nodes.now()[name].ready != is_reachable {
            self.nodes.change(self.now).get_mut(name).unwrap().ready = is_reachable;
            // From now on only the watch of pods can show it down, and that may lag the watch of nodes.
            machine.shown_down.take_if(|_| is_reachable);
        }
        machine.last_unreachable = if is_reachable { machine.last_unreachable } else { Some(self.now) };
        if self.set.now().skips_unreachable && machine.last_unreachable.is_some_and(|at| at + LAG >= self.now) {
            machine.last_skippable = Some(self.now);
        }
        if machine.off.is_none() {
            for index in (0..machine.processes.len()).rev() {
                self.run_installer(name, &mut machine, index);
            }
            self.run_kubelet(name, &mut machine);
        }
        let is_ready = self.pods_on(name).iter().any(|pod| {
            pod.is_mirror && pod.ready_since.is_some() && pod.owner_uid.as_ref() == Some(&self.nodes.now()[name].uid)
        });
        machine.shown_down = (!is_reachable || !is_ready).then(|| machine.shown_down.unwrap_or(self.now));
        machine.last_shown_down = machine.shown_down.map_or(machine.last_shown_down, |_| self.now);
        self.machines.insert(name.into(), machine);
    }

    fn run_installer(&mut self, node: &str, machine: &mut Machine, index: usize) {
        let is_locked = self.has(Safeguard::Lock)
            && machine.processes.iter().any(|process| matches!(process.stage, Stage::Writing { .. }));
        let process = &machine.processes[index];
        let pod = self.pods_on(node).iter().find(|pod| pod.uid == process.pod_uid);
        // The kubelet stops a deleted pod's process at once, and a force-deleted one's only later.
        if pod.is_some_and(|pod| pod.deleting) && !matches!(process.stage, Stage::Writing { .. }) {
            machine.processes.remove(index);
            return;
        }
        let (stage, delay) = match process.stage {
            _ if self.now < process.next_step => return,
            Stage::Pending if is_locked => return,
            Stage::Pending
                if self.has(Safeguard::StillWanted) && (pod.is_none() || !self.is_wanted(node, &process.install)) =>
            {
                (Stage::Ended(Some("Withdrawn: no longer wanted")), 0)
            }
            Stage::Pending if self.strikes(8) => (Stage::Ended(Some("disk full")), 0),
            Stage::Pending => {
                (Stage::Writing { since: self.now }, if self.strikes(6) { self.rng.u64(..20) } else { 0 })
            }
            Stage::Writing { since } => {
                let (install, created) = (process.install.clone(), process.created);
                let failure = self.write(node, machine, &install, created, since);
                (Stage::Ended(failure.or(self.strikes(12).then_some("killed after the rename"))), self.rng.u64(..3))
            }
            Stage::Ended(failure) => {
                let uid = machine.processes.remove(index).pod_uid;
                if let Some(pod) = self.change_pods(node).iter_mut().find(|pod| pod.uid == uid) {
                    pod.phase = if failure.is_some() { Phase::Failed } else { Phase::Succeeded };
                    pod.last_words = failure.map(|words| ("installer".into(), words.into()));
                }
                return;
            }
        };
        let process = &mut machine.processes[index];
        (process.stage, process.next_step) = (stage, self.now + delay);
    }

    /// The installer's fourth step.
    fn is_wanted(&self, node: &str, install: &Install) -> bool {
        let own = (install.revision, install.id.attempt);
        let names = installer_api::names::Names::of_set("web");
        let has_later = self.pods_on(node).iter().any(|pod| names.parse_installer(&pod.name, node) > Some(own));
        let entry = self.set.now().status.node(node);
        !has_later && entry.is_some_and(|entry| entry.target() == Some(own.0) && entry.attempt_at(own.0) == own.1)
    }

    fn write(
        &mut self,
        node: &str,
        machine: &mut Machine,
        install: &Install,
        created: Second,
        checked: Second,
    ) -> Option<&'static str> {
        let (revision, id) = (install.revision, install.id.clone());
        let manifest = match (&install.task, &machine.last_good) {
            (Task::Restore(_), None) => return Some("Halted: nothing to go back to"),
            (Task::Restore(_), Some(good)) => Manifest { id, fallback_for: Some(revision), ..good.clone() },
            (Task::FirstInstall, _) if machine.manifest.as_ref().is_some_and(|live| live.id != id) => {
                return Some("ManifestExists: it exists");
            }
            _ => match self.revisions.now().get(&revision) {
                Some(content) => Manifest { revision, content: *content, id, fallback_for: None },
                None => return Some("its inputs are gone"),
            },
        };
        if machine.manifest.as_ref() == Some(&manifest) {
            return None;
        }
        self.note(|| format!("{node} writes {manifest:?}"));
        let highest = machine.highest_written;
        self.check(revision >= highest, || format!("went back: {node} wrote revision {revision} after {highest}"));
        if machine.is_healthy(self.now) && manifest.fallback_for.is_none() {
            self.check_budget(node, machine, created, checked);
        }
        machine.is_down_by_us |= machine.is_healthy(self.now) && machine.last_shown_down + LAG + 2 < created;
        if manifest.fallback_for.is_none() {
            let proven = machine
                .manifest
                .clone()
                .filter(|live| Some(live.revision) == install.current && live.revision != revision);
            machine.last_good = proven.or(machine.last_good.take());
        }
        (machine.manifest, machine.highest_written, machine.swap_at) =
            (Some(manifest), revision, self.now + self.rng.u64(..5));
        None
    }

    /// A node that we took down always counts. One that failed by itself counts once a controller could
    /// have known: before it made this installer, or in time to withdraw it.
    fn check_budget(&mut self, node: &str, stopped: &Machine, created: Second, checked: Second) {
        let could_withdraw = self.last_outage + 2 * LAG < checked;
        let known_by = if could_withdraw { checked } else { created };
        // A repair, of a node that has only just recovered by itself.
        if stopped.last_shown_down + LAG + 2 >= known_by {
            return;
        }
        let counts = |(_, machine): &(&String, &Machine)| {
            let is_known = machine.shown_down.is_some_and(|since| since + LAG + 2 < known_by);
            !machine.is_healthy(self.now)
                && (machine.is_down_by_us || is_known)
                && machine.last_skippable.is_none_or(|at| at + 2 * LAG < created)
        };
        let down: Vec<String> = self.machines.iter().filter(counts).map(|(name, _)| name.clone()).collect();
        self.check(down.len() < self.budget, || format!("budget: {node} was stopped while {down:?} were down"));
    }

    fn run_kubelet(&mut self, node: &str, machine: &mut Machine) {
        // The old mirror pod goes on showing Ready until the new pod starts.
        if machine.running.as_ref().map(|(pod, _)| pod) != machine.manifest.as_ref() && self.now >= machine.swap_at {
            machine.running = machine.manifest.clone().map(|pod| (pod, self.now + self.rng.u64(..3)));
        }
        let is_ready = machine.is_healthy(self.now);
        machine.is_down_by_us &= !is_ready;
        let is_ended = |pod: &Pod| pod.deleting && machine.processes.iter().all(|process| process.pod_uid != pod.uid);
        if self.pods_on(node).iter().any(is_ended) {
            self.change_pods(node).retain(|pod| !is_ended(pod));
        }
        let Some((pod, _)) = machine.running.as_ref().filter(|(pod, _)| Some(pod) == machine.manifest.as_ref()) else {
            return;
        };
        let node_uid = &self.nodes.now()[node].uid;
        let shown = self.pods_on(node).iter().find(|shown| {
            shown.is_mirror && shown.install.as_ref() == Some(&pod.id) && shown.owner_uid.as_ref() == Some(node_uid)
        });
        if shown.is_some_and(|shown| shown.ready_since.is_some() == is_ready) {
            return;
        }
        let (uid, owner_uid) = (shown.map(|shown| shown.uid.clone()), Some(node_uid.clone()));
        let mirror = Pod {
            name: format!("web-{node}"),
            uid: uid.unwrap_or_else(|| self.uid()),
            is_mirror: true,
            owner_uid,
            install: Some(pod.id.clone()),
            revision: Some(pod.revision),
            fallback: pod.fallback_for.map(|failed| (failed, "it failed".into())),
            phase: Phase::Running,
            ready_since: Time::from_timestamp(self.now.cast_signed(), 0).filter(|_| is_ready),
            ..Pod::default()
        };
        self.note(|| format!("{node} shows revision {}, ready: {is_ready}", pod.revision));
        let pods = self.change_pods(node);
        pods.retain(|pod| !pod.is_mirror);
        pods.push(mirror);
    }
}
