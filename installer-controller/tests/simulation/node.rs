//! A simulated node: its installers, its disk and its kubelet.

use std::collections::BTreeSet;
use std::time::Duration;

use installer_api::Revision;
use installer_api::protocol::{Attempt, InstallId, InstallMode};
use installer_controller::plan::{Fallback, Install, Pod, PodPhase, Termination};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::core::ObjectMeta;

use crate::api::Release;
use crate::guarantees::Seen;
use crate::history::{InstallerFault, Mode, NodeName, Quality, Second};
use crate::operator::GRACE_PERIOD;
use crate::world::{Safeguard, World, wall_time};

/// How long a dead node still shows Ready.
const NODE_GRACE_PERIOD: Second = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct Manifest {
    pub revision: Revision,
    pub release: Release,
    id: InstallId,
    pub fallback_for: Option<Revision>,
}

impl Manifest {
    /// It begins with the release's serial, for the checks to read.
    fn digest(&self) -> String {
        format!(
            "{} {} {:?}",
            self.release.serial, self.id, self.fallback_for
        )
    }
}

/// The static pod that the kubelet runs.
struct Running {
    manifest: Manifest,
    /// When its container last started, or next will.
    started_at: Second,
    /// When that container can be Ready.
    ready_at: Second,
    exits: u32,
}

impl Running {
    /// After this many exits it is not started again, so that a history can come to rest.
    const MAX_EXITS: u32 = 8;

    /// As the kubelet does, this waits longer before each restart.
    fn exit(&mut self, now: Second) {
        let start_up = self.ready_at - self.started_at;
        self.started_at = now + [1, 10, 20][self.exits.min(2) as usize];
        self.ready_at = self.started_at + start_up;
        self.exits += 1;
    }

    fn is_crashed(&self, now: Second) -> bool {
        now < self.started_at || self.has_given_up()
    }

    fn has_given_up(&self) -> bool {
        matches!(self.manifest.release.quality, Quality::CrashesAfter(_))
            && self.exits >= Self::MAX_EXITS
    }
}

/// What a pod of the controller's is to do.
#[derive(Clone)]
pub struct Job {
    pub kind: JobKind,
    pub planned_at: Second,
    /// The controller saw the node's pod as down.
    pub is_repair: bool,
    /// The node had finished with the revision.
    pub had_finished: bool,
}

#[derive(Clone)]
pub enum JobKind {
    Install(Box<Install>),
    Uninstall,
}

#[derive(Clone)]
enum Stage {
    Pending,
    /// It holds the lock, and was told at this time that it is wanted.
    Writing(Second),
    /// Its pod has yet to show how it ended, with this termination message.
    Ended(Option<String>),
}

struct Process {
    pod_name: String,
    pod_uid: String,
    job: Job,
    stage: Stage,
    faults: Vec<InstallerFault>,
    next_step: Second,
}

impl Process {
    fn delay(&self, of: fn(InstallerFault) -> Option<Second>) -> Second {
        self.faults.iter().copied().find_map(of).unwrap_or(0)
    }

    fn is_writing(&self) -> bool {
        matches!(self.stage, Stage::Writing(_))
    }
}

#[derive(Default)]
pub struct Machine {
    pub manifest: Option<Manifest>,
    pub last_good: Option<Manifest>,
    running: Option<Running>,
    /// Until then the pod exits as soon as it starts, through no fault of its own.
    pub exits_until: Second,
    has_lost_lease: bool,
    boots: u32,
    /// When the old pod will have stopped.
    stopped_at: Second,
    /// How long pods take to stop, and to become Ready.
    pub pod_times: (Second, Second),
    pub sick_until: Second,
    /// From when until when it has no power.
    off: Option<(Second, Second)>,
    processes: Vec<Process>,
    started_pods: BTreeSet<String>,
    pub installer_faults: Vec<InstallerFault>,
    pub seen: Seen,
}

impl Machine {
    pub fn new(now: Second) -> Self {
        Self {
            seen: Seen::new(now),
            ..Self::default()
        }
    }

    pub fn cut_power(&mut self, now: Second, until: Second) {
        self.off = Some((self.off.map_or(now, |(since, _)| since), until));
        self.boots += 1;
        self.exits_until = until + 12;
        self.stopped_at = now;
        if let Some(running) = &mut self.running {
            running.exit(until);
        }
        for process in self
            .processes
            .iter_mut()
            .filter(|process| process.is_writing())
        {
            process.stage = Stage::Ended(Some("killed".into()));
        }
    }

    pub fn lose_lease(&mut self, now: Second) {
        if let Some(running) = &mut self.running
            && !running.is_crashed(now)
            && !self.has_lost_lease
        {
            self.has_lost_lease = true;
            running.exit(now);
        }
    }

    /// A restore brings back pods that had ended, and the kubelet runs those again.
    pub fn forget_ended_pods(&mut self) {
        self.started_pods = self
            .processes
            .iter()
            .map(|process| process.pod_uid.clone())
            .collect();
    }

    pub fn exits(&self) -> u32 {
        self.running.as_ref().map_or(0, |running| running.exits)
    }

    pub fn is_healthy(&self, now: Second) -> bool {
        let Some(running) = &self.running else {
            return false;
        };
        running.manifest.release.quality != Quality::NeverReady
            && !running.is_crashed(now)
            && now >= running.ready_at.max(self.sick_until)
            && Some(&running.manifest) == self.manifest.as_ref()
    }

    /// Nothing more will happen here unless a controller acts.
    pub fn is_quiet(&self, now: Second) -> bool {
        let is_started =
            self.running.as_ref().map(|running| &running.manifest) == self.manifest.as_ref();
        let is_steady = |running: &Running| {
            let will_crash = matches!(running.manifest.release.quality, Quality::CrashesAfter(_));
            running.has_given_up() || (now > running.ready_at && !will_crash)
        };
        let has_reported = self.running.as_ref().is_none_or(is_steady)
            && now > self.sick_until.max(self.exits_until);
        self.processes.is_empty() && self.off.is_none() && is_started && has_reported
    }
}

impl World {
    pub fn run_node(&mut self, name: NodeName) {
        let mut machine = self.machines.remove(name).unwrap();
        machine.off.take_if(|(_, until)| self.now >= *until);
        let is_reachable = machine
            .off
            .is_none_or(|(since, _)| self.now < since + NODE_GRACE_PERIOD);
        let was_reachable = self.api.nodes.get()[name].ready;
        if was_reachable != is_reachable {
            self.api.nodes.change(self.now).get_mut(name).unwrap().ready = is_reachable;
        }
        if machine.off.is_none() {
            let boot_id = machine.boots.to_string();
            if self.has(Safeguard::Excuses) && self.api.nodes.get()[name].boot_id != boot_id {
                self.api
                    .nodes
                    .change(self.now)
                    .get_mut(name)
                    .unwrap()
                    .boot_id = boot_id;
            }
            self.start_pods(name, &mut machine);
            for index in (0..machine.processes.len()).rev() {
                self.run_process(name, &mut machine, index);
            }
            self.run_kubelet(name, &mut machine);
        }
        self.note_what_shows(name, &mut machine, was_reachable);
        self.machines.insert(name, machine);
    }

    fn start_pods(&mut self, node: &str, machine: &mut Machine) {
        for pod in self
            .pods_on(node)
            .iter()
            .filter(|pod| !pod.is_mirror && pod.phase == PodPhase::Pending)
        {
            if machine.started_pods.insert(pod.uid.clone()) {
                let mut process = Process {
                    pod_name: pod.name.clone(),
                    pod_uid: pod.uid.clone(),
                    job: self.jobs[&pod.uid].clone(),
                    stage: Stage::Pending,
                    faults: std::mem::take(&mut machine.installer_faults),
                    next_step: self.now,
                };
                process.next_step += process.delay(|fault| match fault {
                    InstallerFault::StartsLate(seconds) => Some(seconds),
                    _ => None,
                });
                machine.processes.push(process);
            }
        }
    }

    fn run_process(&mut self, node: NodeName, machine: &mut Machine, index: usize) {
        let is_locked =
            self.has(Safeguard::Lock) && machine.processes.iter().any(Process::is_writing);
        let process = &machine.processes[index];
        let pod = self
            .pods_on(node)
            .iter()
            .find(|pod| pod.uid == process.pod_uid);
        // The kubelet stops a deleted pod's process at once, and a force-deleted installer's only later.
        let is_stopped = pod.map_or(matches!(process.job.kind, JobKind::Uninstall), |pod| {
            pod.deleting
        });
        if is_stopped && !process.is_writing() {
            machine.processes.remove(index);
            return;
        }
        if self.now < process.next_step {
            return;
        }
        let has = |wanted: fn(&InstallerFault) -> bool| process.faults.iter().any(wanted);
        let (stage, delay) = match process.stage.clone() {
            Stage::Pending if is_locked => return,
            Stage::Pending if !self.is_wanted(node, process) => {
                (Stage::Ended(Some("Withdrawn: no longer wanted".into())), 0)
            }
            Stage::Pending if has(|fault| matches!(fault, InstallerFault::Fails)) => {
                (Stage::Ended(Some("disk full".into())), 0)
            }
            Stage::Pending => {
                let delay = process.delay(|fault| match fault {
                    InstallerFault::WritesSlowly(seconds) => Some(seconds),
                    _ => None,
                });
                (Stage::Writing(self.now), delay)
            }
            Stage::Writing(checked_at) => {
                let is_killed = has(|fault| matches!(fault, InstallerFault::KilledAfterWrite));
                let delay = process.delay(|fault| match fault {
                    InstallerFault::ReportsLate(seconds) => Some(seconds),
                    _ => None,
                });
                let job = process.job.clone();
                let failure = self.write(node, machine, &job, checked_at).err();
                (
                    Stage::Ended(failure.or(is_killed.then(|| "killed after the write".into()))),
                    delay,
                )
            }
            Stage::Ended(failure) => {
                let uid = machine.processes.remove(index).pod_uid;
                if let Some(pod) = self.change_pods(node).iter_mut().find(|pod| pod.uid == uid) {
                    pod.phase = if failure
                        .as_ref()
                        .is_some_and(|message| !message.starts_with("Unchanged"))
                    {
                        PodPhase::Failed
                    } else {
                        PodPhase::Succeeded
                    };
                    pod.termination = failure.map(|message| Termination {
                        container: "installer".into(),
                        message,
                    });
                }
                return;
            }
        };
        machine.processes[index].stage = stage;
        machine.processes[index].next_step = self.now + delay;
    }

    /// The installer's fourth step, by the code that the real installer runs.
    fn is_wanted(&self, node: &str, process: &Process) -> bool {
        let (JobKind::Install(install), true) =
            (&process.job.kind, self.has(Safeguard::StillWanted))
        else {
            return true;
        };
        let metadata = |pod: &Pod| ObjectMeta {
            name: Some(pod.name.clone()),
            uid: Some(pod.uid.clone()),
            deletion_timestamp: pod.deleting.then(|| Time(Default::default())),
            ..ObjectMeta::default()
        };
        let installers: Vec<ObjectMeta> = self
            .pods_on(node)
            .iter()
            .filter(|pod| !pod.is_mirror)
            .map(metadata)
            .collect();
        let attempt = Attempt {
            names: &self.layout.names,
            node,
            revision: install.revision,
            pod_name: Some(&process.pod_name),
            pod_uid: Some(&process.pod_uid),
        };
        let is_targeted = self.setup.mode == Mode::OpenShift
            || attempt
                .check_status(install.id.attempt, self.api.status())
                .is_ok();
        attempt.check_pods(&installers).is_ok() && is_targeted
    }

    /// The error is a termination message.
    fn write(
        &mut self,
        node: NodeName,
        machine: &mut Machine,
        job: &Job,
        checked_at: Second,
    ) -> Result<(), String> {
        if let (JobKind::Install(install), Some(live)) = (&job.kind, &machine.manifest)
            && matches!(install.mode, InstallMode::Restore { .. })
            && live.fallback_for == Some(install.revision)
            && install.id.previous().as_ref() == Some(&live.id)
        {
            return Ok(());
        }
        let manifest = match &job.kind {
            JobKind::Install(install) => Some(self.manifest_for(install, machine)?),
            JobKind::Uninstall => None,
        };
        if machine.manifest == manifest {
            return Ok(());
        }
        if let (JobKind::Install(install), Some(live), Some(new)) =
            (&job.kind, &machine.manifest, &manifest)
            && live.release == new.release
            && live.revision != new.revision
            && install.mode == InstallMode::Install
        {
            if install.may_keep_pod && self.has(Safeguard::Comparison) {
                return Err(format!("Unchanged: {}", live.digest()));
            }
            self.check_restart_is_needed(node, install, job);
        }
        self.log(|| format!("{node} writes {manifest:?}"));
        self.check_write(node, machine, job, checked_at);
        match &job.kind {
            JobKind::Install(install) if matches!(install.mode, InstallMode::Restore { .. }) => {}
            JobKind::Install(install) => {
                let is_proven = |live: &Manifest| {
                    Some(live.revision) == install.current
                        && live.revision != install.revision
                        && !(install.is_current_unproven && machine.last_good.is_some())
                };
                if let Some(live) = machine.manifest.clone().filter(is_proven) {
                    machine.last_good = Some(live);
                }
            }
            JobKind::Uninstall => machine.last_good = None,
        }
        machine.manifest = manifest;
        machine.stopped_at = self.now + machine.pod_times.0;
        Ok(())
    }

    fn manifest_for(&self, install: &Install, machine: &Machine) -> Result<Manifest, &'static str> {
        let (revision, id) = (install.revision, install.id.clone());
        match install.mode {
            InstallMode::Restore { .. } => {
                let good = machine
                    .last_good
                    .clone()
                    .filter(|good| {
                        machine
                            .manifest
                            .as_ref()
                            .is_none_or(|live| live.revision != revision || good.id != live.id)
                    })
                    .ok_or("Halted: nothing to go back to")?;
                Ok(Manifest {
                    id,
                    fallback_for: Some(revision),
                    ..good
                })
            }
            InstallMode::FirstInstall
                if machine.manifest.as_ref().is_some_and(|live| live.id != id) =>
            {
                Err("ManifestExists: it exists")
            }
            _ => Ok(Manifest {
                revision,
                release: self.release_of(revision).ok_or("its inputs are gone")?,
                id,
                fallback_for: None,
            }),
        }
    }

    fn run_kubelet(&mut self, node: &str, machine: &mut Machine) {
        let has_ended = |pod: &Pod| {
            pod.deleting
                && machine
                    .processes
                    .iter()
                    .all(|process| process.pod_uid != pod.uid)
        };
        if self.pods_on(node).iter().any(has_ended) {
            self.change_pods(node).retain(|pod| !has_ended(pod));
        }
        if machine.running.as_ref().map(|running| &running.manifest) != machine.manifest.as_ref() {
            // The old mirror pod goes on showing Ready until the old pod has stopped.
            if self.now < machine.stopped_at {
                return;
            }
            machine.running = machine.manifest.clone().map(|manifest| Running {
                manifest,
                started_at: self.now,
                ready_at: self.now + machine.pod_times.1,
                exits: 0,
            });
        }
        if let Some(running) = &mut machine.running
            && !running.is_crashed(self.now)
        {
            let is_due = matches!(running.manifest.release.quality, Quality::CrashesAfter(seconds) if self.now >= running.started_at + seconds);
            if is_due || self.now < machine.exits_until {
                running.exit(self.now);
            }
        }

        let node_uid = self.api.nodes.get()[node].uid.clone();
        let mirror = self
            .pods_on(node)
            .iter()
            .find(|pod| pod.is_mirror && pod.owner_uid.as_ref() == Some(&node_uid));
        let Some(running) = &machine.running else {
            if mirror.is_some() {
                self.change_pods(node).retain(|pod| !pod.is_mirror);
            }
            return;
        };
        let pod = &running.manifest;
        let is_crashed = running.is_crashed(self.now);
        let is_ready = machine.is_healthy(self.now);
        let mirror = mirror.filter(|mirror| mirror.install.as_ref() == Some(&pod.id));
        if mirror.is_some_and(|mirror| {
            (
                mirror.ready_since.is_some(),
                mirror.exits,
                mirror.is_crashed,
            ) == (is_ready, running.exits, is_crashed)
        }) {
            return;
        }
        let (uid, created) = mirror
            .map(|mirror| (mirror.uid.clone(), mirror.created))
            .unzip();
        let mirror = Pod {
            name: format!("web-{node}"),
            uid: uid.unwrap_or_else(|| self.new_uid()),
            created: created.unwrap_or(Some(wall_time(self.now))),
            is_mirror: true,
            owner_uid: Some(node_uid),
            install: Some(pod.id.clone()),
            digest: Some(pod.digest()),
            exits: running.exits,
            is_crashed,
            revision: Some(pod.revision),
            fallback: pod.fallback_for.map(|revision| Fallback {
                revision,
                message: "it failed".into(),
                is_by_hand: false,
            }),
            phase: PodPhase::Running,
            ready_since: is_ready.then(|| wall_time(self.now)),
            grace_period: Some(Duration::from_secs(GRACE_PERIOD)),
            ..Pod::default()
        };
        self.log(|| {
            format!(
                "{node} shows revision {}, ready: {is_ready}, exits: {}",
                pod.revision, running.exits
            )
        });
        let pods = self.change_pods(node);
        pods.retain(|pod| !pod.is_mirror);
        pods.push(mirror);
    }
}
