//! The simulated API server, and the faults that strike.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use installer_api::Revision;
use installer_controller::Status;
use installer_controller::plan::{Node, Nodes, Pod, Pods};

use crate::controller::Controller;
use crate::node::Machine;

/// Seconds of virtual time.
pub type Second = u64;

/// The most that a controller's cache lags.
pub const LAG: Second = 10;

/// Something that keeps a rollout safe, and that a run can switch off.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Safeguard {
    /// Status is written with its resourceVersion.
    ResourceVersion,
    /// An installer asks whether it is still wanted.
    StillWanted,
    /// Installers on one node take a lock.
    Lock,
    /// A mirror pod counts only if this very attempt stamped it.
    Stamp,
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
}

/// A value with its recent past, for caches that lag.
pub struct Past<T>(VecDeque<(Second, u64, Rc<T>)>);

impl<T: Clone> Past<T> {
    fn new(value: T) -> Self {
        Self([(0, 1, Rc::new(value))].into())
    }

    pub fn now(&self) -> &T {
        &self.0.back().unwrap().2
    }

    pub fn version(&self) -> u64 {
        self.0.back().unwrap().1
    }

    pub fn change(&mut self, now: Second) -> &mut T {
        while self.0.get(1).is_some_and(|(since, ..)| since + LAG < now) {
            self.0.pop_front();
        }
        let (since, version, value) = self.0.pop_back().unwrap();
        if since < now {
            self.0.push_back((since, version, value.clone()));
        }
        self.0.push_back((now, version + 1, value));
        Rc::make_mut(&mut self.0.back_mut().unwrap().2)
    }

    /// The value at `time`, and its version. The changes in between are events that were missed.
    pub fn at(&self, time: Second) -> (u64, Rc<T>) {
        let (_, version, value) = self.0.iter().rfind(|(since, ..)| *since <= time).or(self.0.front()).unwrap();
        (*version, value.clone())
    }
}

/// What a spec asks for. It is also the version to claim.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Content {
    pub serial: u32,
    pub works: bool,
}

#[derive(Clone)]
pub struct Set {
    pub content: Content,
    pub skips_unreachable: bool,
    pub status: Status,
}

pub struct World {
    pub rng: fastrand::Rng,
    pub now: Second,
    pub off: Option<Safeguard>,
    pub budget: usize,
    pub is_stormy: bool,
    pub set: Past<Set>,
    pub nodes: Past<Nodes>,
    pub pods: Past<Pods>,
    pub revisions: Past<BTreeMap<Revision, Content>>,
    pub machines: BTreeMap<String, Machine>,
    /// When no controller was last able to act.
    pub last_outage: Second,
    pub last_clock_jump: Option<Second>,
    pub writes: u64,
    pub trace: Option<Vec<String>>,
    pub violation: Option<String>,
    uids: u32,
}

impl World {
    pub fn new(seed: u64, off: Option<Safeguard>, traced: bool) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let size = [1, 2, 3, 3, 3, 4][rng.usize(..6)];
        let mut world = Self {
            budget: if size > 2 && rng.u8(..4) == 0 { 2 } else { 1 },
            rng,
            now: 0,
            off,
            is_stormy: false,
            set: Past::new(Set {
                content: Content { serial: 1, works: true },
                skips_unreachable: false,
                status: Status::default(),
            }),
            nodes: Past::new(Nodes::new()),
            pods: Past::new(Pods::new()),
            revisions: Past::new(BTreeMap::new()),
            machines: BTreeMap::new(),
            last_outage: 0,
            last_clock_jump: None,
            writes: 0,
            trace: traced.then(Vec::new),
            violation: None,
            uids: 0,
        };
        ["a", "b", "c", "d"][..size].iter().for_each(|name| world.build_node(name));
        world
    }

    pub fn has(&self, safeguard: Safeguard) -> bool {
        self.off != Some(safeguard)
    }

    /// True once in `times` during the storm, and never after it.
    pub fn strikes(&mut self, times: u32) -> bool {
        self.is_stormy && self.rng.u32(..times) == 0
    }

    pub fn note(&mut self, what: impl FnOnce() -> String) {
        if let Some(trace) = &mut self.trace {
            trace.push(format!("{:>6} s  {}", self.now, what()));
        }
    }

    pub fn check(&mut self, holds: bool, rule: impl FnOnce() -> String) {
        if !holds && self.violation.is_none() {
            self.violation = Some(rule());
        }
    }

    pub fn uid(&mut self) -> String {
        self.uids += 1;
        self.uids.to_string()
    }

    pub fn pods_on(&self, node: &str) -> &[Pod] {
        self.pods.now().get(node).map_or(&[], Vec::as_slice)
    }

    pub fn change_pods(&mut self, node: &str) -> &mut Vec<Pod> {
        self.pods.change(self.now).entry(node.into()).or_default()
    }

    fn build_node(&mut self, name: &str) {
        let node = Node { uid: self.uid(), ready: true, ..Node::default() };
        self.machines.insert(name.into(), Machine::new(self.now));
        self.nodes.change(self.now).insert(name.into(), node);
    }

    pub fn publish(&mut self, works: bool) {
        let set = self.set.change(self.now);
        set.content = Content { serial: set.content.serial + 1, works };
        self.note(|| format!("the spec changes to one that {}", if works { "works" } else { "crashes" }));
    }

    /// One second's faults.
    pub fn strike(&mut self, controllers: &mut Vec<Controller>) {
        let name = self.machines.keys().nth(self.rng.usize(..self.machines.len())).unwrap().clone();
        let fault = match self.rng.u8(..160) {
            0..=5 => {
                let works = self.rng.u8(..5) > 0;
                return self.publish(works);
            }
            6..=7 => {
                self.machines.get_mut(&name).unwrap().sick_until = self.now + self.rng.u64(1..60);
                "falls sick"
            }
            8 => {
                self.machines.get_mut(&name).unwrap().cut_power(self.now, self.now + self.rng.u64(1..80));
                "loses power"
            }
            9 if self.rng.bool() => {
                self.build_node(&name);
                "is rebuilt"
            }
            10 if !self.machines.contains_key("e") => {
                self.build_node("e");
                "gains the neighbour e"
            }
            11 if self.machines.len() > 1 && self.rng.bool() => {
                self.machines.remove(&name);
                self.nodes.change(self.now).remove(&name);
                self.pods.change(self.now).remove(&name);
                "is lost"
            }
            12..=17 => {
                self.change_pods(&name).retain(|pod| pod.is_mirror);
                "has its installers force-deleted"
            }
            18 => {
                self.set.change(self.now).skips_unreachable ^= true;
                "and the others are skipped while unreachable, or no longer"
            }
            19..=20 if controllers.len() < 2 => {
                controllers.push(Controller::default());
                "sees a second leader start"
            }
            21 => {
                controllers[0].skew += self.rng.i64(-7200..7200);
                self.last_clock_jump = Some(self.now);
                "sees a leader's clock jump"
            }
            _ => return,
        };
        self.note(|| format!("{name} {fault}"));
    }
}
