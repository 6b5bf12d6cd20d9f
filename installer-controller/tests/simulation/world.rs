//! The whole simulated cluster, and what each fault does to it.

use std::collections::BTreeMap;

use installer_api::manifest::Input;
use installer_api::protocol::{Layout, SharedCopies};
use installer_api::{Revision, Time};
use installer_controller::plan::{Node, Pod};

use crate::api::{Api, Release};
use crate::controller::Controller;
use crate::guarantees::{Guarantee, Knowledge};
use crate::history::{Fault, NODES, NodeName, Quality, Second, Setup};
use crate::node::{Job, Machine};
use crate::operator;

/// Something that keeps a rollout safe, and that a run can switch off.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Safeguard {
    /// The status is written with its resourceVersion.
    ResourceVersion,
    /// An installer asks whether it is still wanted.
    StillWanted,
    /// Installers on one node take a lock.
    Lock,
    /// A mirror pod counts only if it has this very attempt's install ID.
    InstallId,
    /// A pod on an unreachable node is unavailable.
    Reachability,
    /// An installer is deleted when another node fails.
    Withdrawal,
    /// A failure's time is stored.
    FailureTime,
    /// Revisions that nodes use are not pruned.
    RevisionsInUse,
    /// The version waits for the nodes.
    VersionLast,
    /// A failure is stored for the revision, and not only for its node.
    RevisionStatus,
    /// The planner is told `minReadySeconds`.
    MinReady,
    /// The planner is told that the rollout is paused.
    Pause,
    /// The hook's approval expires.
    ApprovalExpiry,
    /// A removal waits for a slot.
    RemovalBudget,
    /// The planner is told that the resource allows one target.
    Serial,
    /// The planner is told the soak time.
    Soak,
    /// The planner is told how long probation lasts.
    Probation,
    /// The planner is told of reboots and of gaps in its watches.
    Excuses,
    /// An installer compares the revision with what the node runs.
    Comparison,
    /// A revision waits until the inputs are quiet.
    Debounce,
}

pub struct World {
    pub setup: Setup,
    pub layout: Layout,
    pub now: Second,
    pub api: Api,
    pub machines: BTreeMap<NodeName, Machine>,
    /// Every release so far, by serial.
    pub releases: Vec<Release>,
    pub published_at: Vec<Second>,
    /// The API server is away until then.
    pub outage_until: Second,
    /// What each installer or uninstaller pod was created to do, by its UID.
    pub jobs: BTreeMap<String, Job>,
    /// Whether the hook approves, and how long it takes.
    pub hook: (bool, Second),
    pub knowledge: Knowledge,
    pub writes: u64,
    pub trace: Option<Vec<String>>,
    pub violation: Option<(Guarantee, String)>,
    disabled: Option<Safeguard>,
    uids: u32,
}

pub fn wall_time(second: Second) -> Time {
    Time::from_timestamp(1_000_000 + second.cast_signed(), 0).unwrap()
}

impl World {
    pub fn new(setup: Setup, disabled: Option<Safeguard>, is_traced: bool) -> Self {
        let mut world = Self {
            setup,
            layout: operator::desired(setup, &Default::default()).layout(),
            now: 0,
            api: Api::new(),
            machines: BTreeMap::new(),
            releases: Vec::new(),
            published_at: Vec::new(),
            outage_until: 0,
            jobs: BTreeMap::new(),
            hook: (true, 0),
            knowledge: Knowledge::default(),
            writes: 0,
            trace: is_traced.then(Vec::new),
            violation: None,
            disabled,
            uids: 0,
        };
        for name in &NODES[..setup.nodes] {
            world.build_node(name);
        }
        world.publish(Quality::Good);
        world
    }

    pub fn has(&self, safeguard: Safeguard) -> bool {
        self.disabled != Some(safeguard)
    }

    pub fn log(&mut self, line: impl FnOnce() -> String) {
        if let Some(trace) = &mut self.trace {
            trace.push(format!("{:>6} s  {}", self.now, line()));
        }
    }

    pub fn new_uid(&mut self) -> String {
        self.uids += 1;
        self.uids.to_string()
    }

    pub fn pods_on(&self, node: &str) -> &[Pod] {
        self.api.pods.get().get(node).map_or(&[], Vec::as_slice)
    }

    pub fn change_pods(&mut self, node: &str) -> &mut Vec<Pod> {
        self.api
            .pods
            .change(self.now)
            .entry(node.into())
            .or_default()
    }

    pub fn is_selected(&self, node: &str) -> bool {
        self.api
            .nodes
            .get()
            .get(node)
            .is_some_and(|node| node.labels.contains_key(operator::NODE_LABEL))
    }

    /// The release that a stored revision holds.
    pub fn release_of(&self, revision: Revision) -> Option<Release> {
        let (configmaps, names) = (self.api.configmaps.get(), &self.layout.names);
        let pod = configmaps.get(&names.copy(&self.layout.pod_input.name, revision))?;
        let input = Input::config_map(operator::INPUT);
        let copy =
            configmaps.get(&SharedCopies::of(&pod.metadata).copy_name(names, &input, revision))?;
        Some(self.releases[operator::serial_in(copy)])
    }

    fn build_node(&mut self, name: NodeName) {
        let labels = BTreeMap::from([(operator::NODE_LABEL.into(), String::new())]);
        let node = Node {
            uid: self.new_uid(),
            ready: true,
            labels,
            ..Node::default()
        };
        self.machines.insert(name, Machine::new(self.now));
        self.api.nodes.change(self.now).insert(name.into(), node);
    }

    fn publish(&mut self, quality: Quality) {
        let serial = self.releases.len() as u32;
        self.published_at.push(self.now);
        self.releases.push(Release { serial, quality });
        self.api.resource.change(self.now).spec.release = serial;
    }

    /// As `kubectl staticpod retry` does.
    fn retry(&mut self) {
        let status = self.api.status();
        let Some(latest) = status.latest() else {
            return;
        };
        let failing = status
            .node_statuses
            .iter()
            .filter(|node| node.unresolved_failure(latest).is_some());
        let through = failing
            .filter_map(|node| node.last_failed_time)
            .max()
            .max(status.revision_failure(latest).map(|failure| failure.since));
        if through.is_some() {
            self.api.resource.change(self.now).spec.retry_through = through;
        }
    }

    pub fn apply(&mut self, fault: Fault, controllers: &mut Vec<Controller>) {
        self.log(|| format!("FAULT {fault:?}"));
        let now = self.now;
        let machine = match fault {
            Fault::Select(name, _)
            | Fault::Sick(name, _)
            | Fault::PowerCut(name, _)
            | Fault::LosesLease(name)
            | Fault::Delete(name)
            | Fault::ForceDeleteInstallers(name)
            | Fault::NextInstaller(name, _)
            | Fault::PodTimes(name, ..) => match self.machines.get_mut(name) {
                None => return,
                machine => machine,
            },
            _ => None,
        };
        match fault {
            Fault::Publish(quality) => self.publish(quality),
            Fault::Pin(back) => {
                let pinned = self.api.status().latest().map(|latest| latest - back);
                self.api.resource.change(now).spec.pinned = pinned.filter(|pinned| *pinned > 0);
            }
            Fault::Unpin => self.api.resource.change(now).spec.pinned = None,
            Fault::Pause(paused) => self.api.resource.change(now).spec.paused = paused,
            Fault::Retry => self.retry(),
            Fault::SkipUnreachable(skips) => {
                self.api.resource.change(now).spec.skips_unreachable = skips
            }
            Fault::Select(name, is_selected) => {
                machine.unwrap().seen.selection_changed = Some(now);
                let labels = &mut self.api.nodes.change(now).get_mut(name).unwrap().labels;
                labels.clear();
                if is_selected {
                    labels.insert(operator::NODE_LABEL.into(), String::new());
                }
            }
            Fault::Sick(_, seconds) => machine.unwrap().sick_until = now + seconds,
            Fault::PowerCut(_, seconds) => machine.unwrap().cut_power(now, now + seconds),
            Fault::LosesLease(_) => machine.unwrap().lose_lease(now),
            Fault::ApiOutage(seconds) => {
                self.outage_until = self.outage_until.max(now + seconds);
                for machine in self.machines.values_mut() {
                    machine.exits_until = machine.exits_until.max(now + seconds);
                }
            }
            Fault::Build(name) => self.build_node(name),
            Fault::Delete(name) => {
                if self.machines.len() > 1 {
                    self.machines.remove(name);
                    self.api.nodes.change(now).remove(name);
                    self.api.pods.change(now).remove(name);
                    self.knowledge.last_deletion = Some(now);
                }
            }
            Fault::ForceDeleteInstallers(name) => {
                self.change_pods(name).retain(|pod| pod.is_mirror)
            }
            Fault::NextInstaller(_, fault) => machine.unwrap().installer_faults.push(fault),
            Fault::PodTimes(_, stop, start) => machine.unwrap().pod_times = (stop, start),
            Fault::SecondLeader => controllers.resize_with(2, Controller::default),
            Fault::Lag(index, lags) => {
                if let Some(controller) = controllers.get_mut(index) {
                    controller.lags = lags;
                }
            }
            Fault::ClockJump(seconds) => controllers[0].clock_skew += seconds,
            Fault::NextWrite(index, fault) => {
                if let Some(controller) = controllers.get_mut(index) {
                    controller.write_fault = Some(fault);
                }
            }
            Fault::Hook(approves, latency) => self.hook = (approves, latency),
            Fault::SnapshotEtcd => self.api.back_up(),
            Fault::RestoreEtcd => {
                if self.api.restore(now) {
                    self.forget_before_restore();
                    controllers.iter_mut().for_each(Controller::relist);
                }
            }
        }
    }

    /// What an admin would do once the faults have ended, and without which the rollout cannot end.
    pub fn end_faults(&mut self, controllers: &mut Vec<Controller>) {
        controllers.truncate(1);
        controllers[0].lags = [0; 4];
        controllers[0].write_fault = None;
        self.hook = (true, 0);
        for machine in self.machines.values_mut() {
            machine.installer_faults.clear();
        }
        if !self.machines.keys().any(|name| self.is_selected(name)) {
            let first = *self.machines.keys().next().unwrap();
            self.apply(Fault::Select(first, true), controllers);
        }
        if self.api.spec().paused {
            self.apply(Fault::Pause(false), controllers);
        }
    }

    /// What an admin does about a bad release in the end.
    pub fn publish_fix(&mut self, controllers: &mut Vec<Controller>) {
        if self.api.spec().pinned.is_some()
            && self
                .wanted_release()
                .is_none_or(|release| release.quality != Quality::Good)
        {
            self.apply(Fault::Unpin, controllers);
        }
        if self
            .wanted_release()
            .is_none_or(|release| release.quality != Quality::Good)
        {
            self.apply(Fault::Publish(Quality::Good), controllers);
        }
    }

    pub fn wanted_release(&self) -> Option<Release> {
        match self.api.spec().pinned {
            Some(pinned) => self.release_of(pinned),
            None => Some(self.releases[self.api.spec().release as usize]),
        }
    }
}
