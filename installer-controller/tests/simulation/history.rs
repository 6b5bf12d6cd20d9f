//! A history: a cluster, and everything that happens to it. A run depends on nothing else.

use std::fmt;

use fastrand::Rng;
use installer_controller::plan::Budget;

/// Seconds of virtual time.
pub type Second = u64;
pub type NodeName = &'static str;

pub const NODES: [NodeName; 5] = ["a", "b", "c", "d", "e"];
/// The most that a controller's cache lags.
pub const MAX_LAG: Second = 10;
pub const FIRST_FAULT: Second = 8;
pub const LAST_FAULT: Second = 128;
/// It outlasts any history's faults, and their rollbacks.
pub const LONG_PROBATION: Second = 40_000;

#[derive(Clone, Debug)]
pub struct History {
    pub setup: Setup,
    pub faults: Vec<(Second, Fault)>,
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub nodes: usize,
    pub budget: Budget,
    pub min_ready: Second,
    pub soak: Second,
    pub probation: Second,
    pub debounce: Second,
    pub mode: Mode,
    /// Whether the operator has a `before_node` hook.
    pub has_hook: bool,
    /// `deletionPolicy: Remove`.
    pub removes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Set,
    /// A namespaced resource in library-go's layout.
    Library,
    /// library-go's layout, with a status that has only library-go's fields and that installers cannot read.
    OpenShift,
}

/// How a release's pod behaves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quality {
    Good,
    NeverReady,
    /// It becomes Ready, and exits this long after each start.
    CrashesAfter(Second),
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Publish(Quality),
    /// Pins the revision that is this many before the latest.
    Pin(i32),
    Unpin,
    Pause(bool),
    Retry,
    SkipUnreachable(bool),
    Select(NodeName, bool),
    /// The node's pod is not Ready for this long.
    Sick(NodeName, Second),
    /// When the power is back, the pod exits a few times before it works.
    PowerCut(NodeName, Second),
    /// The pod exits and works again at once, as a scheduler does that has lost its lease. Only the first counts.
    LosesLease(NodeName),
    /// For this long no controller acts, and every pod keeps exiting.
    ApiOutage(Second),
    /// A node with an empty disk joins, or replaces the one of this name.
    Build(NodeName),
    Delete(NodeName),
    ForceDeleteInstallers(NodeName),
    NextInstaller(NodeName, InstallerFault),
    /// From now on, pods on the node take this long to stop, and this long to become Ready.
    PodTimes(NodeName, Second, Second),
    SecondLeader,
    /// How far one controller's watches of the resource, the nodes, the pods and the ConfigMaps lag.
    Lag(usize, [Second; 4]),
    ClockJump(i64),
    NextWrite(usize, WriteFault),
    /// From now on the hook approves or not, and takes this long to answer.
    Hook(bool, Second),
    SnapshotEtcd,
    RestoreEtcd,
}

#[derive(Clone, Copy, Debug)]
pub enum InstallerFault {
    StartsLate(Second),
    Fails,
    /// It takes this long between its last check and its write.
    WritesSlowly(Second),
    KilledAfterWrite,
    ReportsLate(Second),
}

/// What happens to a controller after its next write of the status.
#[derive(Clone, Copy, Debug)]
pub enum WriteFault {
    LosesReply,
    /// It stalls this long, and then carries its actions out.
    Freezes(Second),
    /// It crashes after this many actions, and is back this much later.
    Crashes(usize, Second),
}

impl Setup {
    pub const fn set(nodes: usize) -> Self {
        Self {
            nodes,
            budget: Budget::Nodes(1),
            min_ready: 0,
            soak: 0,
            probation: LONG_PROBATION,
            debounce: 0,
            mode: Mode::Set,
            has_hook: false,
            removes: false,
        }
    }

    fn random(rng: &mut Rng) -> Self {
        let mode = pick(
            rng,
            &[
                Mode::Set,
                Mode::Set,
                Mode::Set,
                Mode::Library,
                Mode::OpenShift,
            ],
        );
        let budgets = [
            Budget::Nodes(1),
            Budget::Nodes(1),
            Budget::Nodes(1),
            Budget::Nodes(2),
            Budget::Percent(50),
            Budget::Serial,
        ];
        Self {
            nodes: pick(rng, &[1, 2, 3, 3, 3, 4]),
            budget: if mode == Mode::OpenShift {
                Budget::Serial
            } else {
                pick(rng, &budgets)
            },
            min_ready: pick(rng, &[0, 0, 0, 4]),
            soak: pick(rng, &[0, 0, 15]),
            probation: pick(rng, &[LONG_PROBATION, LONG_PROBATION, 20]),
            debounce: pick(rng, &[0, 0, 2]),
            mode,
            has_hook: rng.u8(..5) == 0,
            removes: mode == Mode::Set && rng.bool(),
        }
    }
}

impl Fault {
    fn random(rng: &mut Rng, setup: Setup) -> Option<Self> {
        let node = NODES[rng.usize(..setup.nodes + 1)];
        let controller = pick(rng, &[0, 0, 1]);
        let lag = |rng: &mut Rng| if rng.bool() { rng.u64(..=MAX_LAG) } else { 0 };
        // OpenShift's resources have no field for these.
        let has_admin = setup.mode != Mode::OpenShift;
        Some(match rng.u16(..320) {
            0..10 => Self::Publish(Quality::Good),
            10..14 => Self::Publish(Quality::NeverReady),
            14 if has_admin => Self::Pin(rng.i32(0..3)),
            15 if has_admin => Self::Unpin,
            16..18 if has_admin => Self::Pause(rng.u8(..3) == 0),
            18 if has_admin => Self::Retry,
            19..21 if has_admin => Self::SkipUnreachable(rng.bool()),
            21..25 => Self::Select(node, rng.u8(..3) == 0),
            25..30 => Self::Sick(node, rng.u64(1..60)),
            30..33 => Self::PowerCut(node, rng.u64(1..80)),
            33..36 => Self::Build(node),
            36 => Self::Delete(node),
            37..50 => Self::ForceDeleteInstallers(node),
            50..58 => Self::NextInstaller(node, InstallerFault::StartsLate(rng.u64(..50))),
            58..62 => Self::NextInstaller(node, InstallerFault::Fails),
            62..68 => Self::NextInstaller(node, InstallerFault::WritesSlowly(rng.u64(..20))),
            68..71 => Self::NextInstaller(node, InstallerFault::KilledAfterWrite),
            71..77 => Self::NextInstaller(node, InstallerFault::ReportsLate(rng.u64(..3))),
            77..97 => Self::PodTimes(node, rng.u64(..5), rng.u64(..3)),
            97..100 => Self::SecondLeader,
            100..125 => Self::Lag(controller, [lag(rng), lag(rng), lag(rng), lag(rng)]),
            125..127 => Self::ClockJump(rng.i64(-7200..7200)),
            127..132 => Self::NextWrite(controller, WriteFault::LosesReply),
            132..137 => Self::NextWrite(controller, WriteFault::Freezes(rng.u64(..MAX_LAG))),
            137..142 => Self::NextWrite(
                controller,
                WriteFault::Crashes(rng.usize(..2), rng.u64(..5)),
            ),
            142..150 if setup.has_hook => Self::Hook(rng.u8(..3) > 0, pick(rng, &[0, 0, 2, 20])),
            150..152 => Self::SnapshotEtcd,
            152 => Self::RestoreEtcd,
            153..158 => Self::Publish(Quality::CrashesAfter(pick(rng, &[0, 8, 30]))),
            158..161 => Self::LosesLease(node),
            161 => Self::ApiOutage(rng.u64(5..40)),
            _ => return None,
        })
    }
}

impl History {
    pub fn random(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let setup = Setup::random(rng);
        let mut faults = Vec::new();
        for second in FIRST_FAULT..=LAST_FAULT {
            faults.extend(Fault::random(rng, setup).map(|fault| (second, fault)));
        }
        Self { setup, faults }
    }

    /// Drops every fault without which the history `still_fails`.
    pub fn shrink(mut self, still_fails: impl Fn(&Self) -> bool) -> Self {
        loop {
            let before = self.faults.len();
            for index in (0..before).rev() {
                let mut shorter = self.clone();
                shorter.faults.remove(index);
                if still_fails(&shorter) {
                    self = shorter;
                }
            }
            if self.faults.len() == before {
                return self;
            }
        }
    }
}

/// Close to the form that `regressions.rs` takes.
impl fmt::Display for History {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?},\n&{:?}", self.setup, self.faults)
    }
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}
