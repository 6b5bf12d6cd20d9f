//! A simulated controller: the real planner, behind caches that lag and writes that go wrong.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use installer_api::order::InstallId;
use installer_api::report::Reason;
use installer_api::{Revision, Time};
use installer_controller::plan::{
    Action, Budget, Cut, History, Install, Latest, Next, Nodes, Now, Observed, Plan, Pod, Pods, Revisions, Timers, plan,
};
use installer_controller::{Desired, Manifest, Source, Status};
use serde_json::json;

use crate::world::{Content, LAG, Safeguard, Second, Set, World};

pub fn web_pod() -> Manifest {
    let spec = json!({"terminationGracePeriodSeconds": 5, "containers": [{"name": "web", "image": "web:1", "readinessProbe": {}}]});
    Manifest::new(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}, "spec": spec})).unwrap()
}

pub fn web_set() -> Desired {
    Desired::new(
        "demo",
        "web",
        Source::Template { template: Default::default(), manifest_name: None },
        Default::default(),
    )
}

pub fn revisions(numbers: impl IntoIterator<Item = Revision>, pod: Manifest) -> Revisions {
    let uids: BTreeMap<Revision, String> = numbers.into_iter().map(|number| (number, format!("r{number}"))).collect();
    let latest = uids.keys().next_back().map(|&number| Latest {
        number,
        pod,
        ships_monitor: false,
        is_release: true,
        secrets: Vec::new(),
    });
    Revisions { uids, latest, next: Next::None }
}

pub fn installer_pod(install: &Install, uid: String, node_uid: &str) -> Pod {
    Pod {
        name: web_set().names().installer(install.revision, install.id.attempt, &install.node),
        uid,
        owner_uid: Some(install.id.revision_uid.clone()),
        node_uid: Some(node_uid.into()),
        install: Some(install.id.clone()),
        ..Pod::default()
    }
}

type Cached<T> = Option<(u64, Rc<T>)>;

#[derive(Default)]
pub struct Controller {
    /// How far its wall clock is off.
    pub skew: i64,
    /// How late each of its four watches is.
    lags: [Second; 4],
    set: Cached<Set>,
    nodes: Cached<Nodes>,
    pods: Cached<Pods>,
    stored_revisions: Cached<BTreeMap<Revision, Content>>,
    revisions: Revisions,
    timers: Timers,
    planned_at: Second,
    pub wake_at: Option<Second>,
    /// It is frozen, or restarting, until then. It still means to carry these out.
    pub stalled: Option<(Second, Vec<Action>)>,
}

fn refresh<T>(cache: &mut Cached<T>, seen: (u64, Rc<T>)) -> bool {
    let is_newer = cache.as_ref().is_none_or(|(version, _)| *version < seen.0);
    if is_newer {
        *cache = Some(seen);
    }
    is_newer
}

impl Controller {
    pub fn is_current(&self, world: &World) -> bool {
        let versions = [
            self.set.as_ref().map(|seen| seen.0),
            self.nodes.as_ref().map(|seen| seen.0),
            self.pods.as_ref().map(|seen| seen.0),
            self.stored_revisions.as_ref().map(|seen| seen.0),
        ];
        self.stalled.is_none()
            && versions
                == [world.set.version(), world.nodes.version(), world.pods.version(), world.revisions.version()]
                    .map(Some)
    }

    pub fn run(&mut self, world: &mut World) {
        if let Some((_, actions)) = self.stalled.take_if(|(until, _)| world.now >= *until) {
            self.act(world, actions);
        }
        if self.stalled.is_some() {
            world.last_outage = world.now;
            return;
        }
        if world.strikes(15) || !world.is_stormy {
            self.lags = [(); 4].map(|()| if world.strikes(2) { world.rng.u64(..=LAG) } else { 0 });
        }
        let [set, nodes, pods, stored] = self.lags.map(|lag| world.now.saturating_sub(lag));
        let has_new_inputs =
            refresh(&mut self.set, world.set.at(set)) | refresh(&mut self.stored_revisions, world.revisions.at(stored));
        let has_news = has_new_inputs
            | refresh(&mut self.nodes, world.nodes.at(nodes))
            | refresh(&mut self.pods, world.pods.at(pods));
        if has_new_inputs {
            self.assess(world);
        }
        if has_news || self.wake_at.is_some_and(|at| world.now >= at) {
            self.planned_at = world.now;
            let plan = self.plan(world);
            self.commit(world, plan);
        }
    }

    fn assess(&mut self, world: &World) {
        let (set, mut stored) = (&self.set.as_ref().unwrap().1, (*self.stored_revisions.as_ref().unwrap().1).clone());
        // The revision that the status announces is read directly.
        stored.extend(set.status.latest().and_then(|latest| Some((latest, *world.revisions.now().get(&latest)?))));
        let pod = self.revisions.latest.take().map_or_else(web_pod, |latest| latest.pod);
        self.revisions = revisions(stored.keys().copied(), pod);
        let newest = stored.last_key_value();
        if newest.map(|(_, content)| *content) != Some(set.content) {
            let number = newest.map(|(number, _)| *number).max(set.status.latest()).unwrap_or(0) + 1;
            self.revisions.next =
                Next::Cut(Cut { number, reason: String::new(), pod: web_pod(), copies: BTreeMap::new() });
        }
    }

    fn wall(&self, world: &World) -> Time {
        Time::from_timestamp(1_000_000 + world.now.cast_signed() + self.skew, 0).unwrap()
    }

    fn plan(&mut self, world: &World) -> Plan {
        let (set, mut nodes, mut pods) =
            (&self.set.as_ref().unwrap().1, self.nodes.clone().unwrap().1, self.pods.clone().unwrap().1);
        let mut desired = web_set();
        desired.version = Some(set.content.serial.to_string());
        desired.policy.budget = Budget::Nodes(world.budget);
        desired.policy.deadline = Duration::from_secs(40);
        desired.policy.history = History { succeeded: Some(1), failed: Some(1) };
        desired.policy.skip_unreachable = nodes.keys().filter(|_| set.skips_unreachable).cloned().collect();
        if !world.has(Safeguard::Reachability) {
            Rc::make_mut(&mut nodes).values_mut().for_each(|node| node.ready = true);
        }
        if !world.has(Safeguard::Stamp) {
            for (entry, target) in set.status.node_statuses.iter().filter_map(|entry| Some((entry, entry.target()?))) {
                let pods = Rc::make_mut(&mut pods).entry(entry.node_name.clone()).or_default();
                let id = InstallId { revision_uid: format!("r{target}"), attempt: entry.attempt_at(target) };
                let has_ended = pods.iter().any(|pod| !pod.is_mirror && pod.install.as_ref() == Some(&id));
                pods.iter_mut()
                    .filter(|pod| pod.is_mirror && has_ended)
                    .for_each(|mirror| mirror.install = Some(id.clone()));
            }
        }
        let vetoes = BTreeMap::new();
        let observed = Observed {
            desired: &desired,
            generation: None,
            deleting: false,
            status: &set.status,
            revisions: &self.revisions,
            nodes: &nodes,
            pods: &pods,
            vetoes: &vetoes,
            obstacles: &[],
        };
        let now = Now { wall: self.wall(world), monotonic: Duration::from_secs(world.now) };
        let mut plan = plan(observed, &self.timers, now);
        plan.health.write(&mut plan.status, now);
        if !world.has(Safeguard::VersionLast) && plan.status.updated_nodes > Some(0) {
            plan.status.version = desired.version;
        }
        if !world.has(Safeguard::RevisionsInUse) {
            plan.actions.extend(self.revisions.uids.keys().rev().skip(2).copied().map(Action::DeleteRevision));
        }
        plan
    }

    /// As the real worker does: a cut comes alone, and any other action follows a guarded write of the status.
    fn commit(&mut self, world: &mut World, mut plan: Plan) {
        let (version, set) = self.set.clone().unwrap();
        self.wake_at = plan.wake_after.map(|delay| world.now + delay.as_secs_f64().ceil() as Second);
        self.timers = std::mem::take(&mut plan.timers);
        plan.actions.retain(|action| !matches!(action, Action::Wake(_)));
        if let Some(Action::Cut(cut)) = plan.actions.iter().find(|action| matches!(action, Action::Cut(_))) {
            // The real one plans again at once, so no withdrawal waits for a cut.
            world.last_outage = world.now;
            if !world.revisions.now().contains_key(&cut.number) {
                world.writes += 1;
                world.revisions.change(world.now).insert(cut.number, set.content);
                world.note(|| format!("cut revision {} from {:?}", cut.number, set.content));
            }
            return;
        }
        if plan.status == set.status && plan.actions.is_empty() {
            return;
        }
        world.writes += 1;
        if version != world.set.version() && world.has(Safeguard::ResourceVersion) {
            world.last_outage = world.now;
            return;
        }
        self.check_retries(world, &plan);
        if plan.status != world.set.now().status {
            check_version(world, &plan.status);
            plan.events.iter().for_each(|event| world.note(|| format!("{}: {}", event.reason, event.message)));
            if !world.has(Safeguard::FailureTime) {
                plan.status.node_statuses.iter_mut().for_each(|entry| entry.last_failed_time = None);
            }
            world.set.change(world.now).status = plan.status;
        }
        if world.strikes(25) {
            world.note(|| "the reply to a status write is lost".into());
            self.stalled = Some((world.now + 1, Vec::new()));
            self.wake_at = Some(world.now);
        } else if world.strikes(25) {
            world.note(|| "a leader freezes between its status write and its actions".into());
            self.stalled = Some((world.now + world.rng.u64(..LAG), plan.actions));
        } else {
            self.act(world, plan.actions);
        }
    }

    fn act(&mut self, world: &mut World, actions: Vec<Action>) {
        for action in actions {
            if world.strikes(25) {
                world.note(|| "a leader crashes between two writes".into());
                *self = Self {
                    skew: self.skew,
                    stalled: Some((world.now + world.rng.u64(..5), Vec::new())),
                    ..Self::default()
                };
                return;
            }
            match action {
                Action::Install(install) => self.create(world, install),
                Action::DeletePod { name, uid } => {
                    let node = name.rsplit('-').next().unwrap();
                    let is_present = |pod: &Pod| {
                        pod.install.as_ref().is_some_and(|id| {
                            world.set.now().status.node(node).and_then(|entry| {
                                entry.target().map(|target| (format!("r{target}"), entry.attempt_at(target)))
                            }) == Some((id.revision_uid.clone(), id.attempt))
                        })
                    };
                    if world.has(Safeguard::Withdrawal)
                        || !world.pods_on(node).iter().any(|pod| pod.uid == uid && is_present(pod))
                    {
                        world.note(|| format!("delete {name}"));
                        world
                            .change_pods(node)
                            .iter_mut()
                            .filter(|pod| pod.uid == uid)
                            .for_each(|pod| pod.deleting = true);
                    }
                }
                Action::DeleteRevision(revision) => {
                    let status = &world.set.now().status;
                    let is_used = status
                        .node_statuses
                        .iter()
                        .any(|entry| [entry.current(), entry.target(), status.latest()].contains(&Some(revision)));
                    world.check(!is_used, || format!("pruning: revision {revision} was in use"));
                    world.revisions.change(world.now).remove(&revision);
                    for node in world.machines.keys().cloned().collect::<Vec<_>>() {
                        let pods = world.change_pods(&node).iter_mut();
                        pods.filter(|pod| pod.owner_uid == Some(format!("r{revision}")))
                            .for_each(|pod| pod.deleting = true);
                    }
                }
                Action::Cut(_) | Action::Wake(_) | Action::Uninstall(_) => {}
            }
        }
    }

    fn create(&self, world: &mut World, install: Install) {
        let Some(node) =
            self.nodes.as_ref().unwrap().1.get(&install.node).filter(|_| world.machines.contains_key(&install.node))
        else {
            return;
        };
        let pod = installer_pod(&install, world.uid(), &node.uid);
        if world.pods_on(&install.node).iter().any(|other| other.name == pod.name) {
            return;
        }
        world.note(|| format!("create {} to {:?}", pod.name, install.task));
        let (uid, delay) = (pod.uid.clone(), if world.strikes(4) { world.rng.u64(..50) } else { 0 });
        world.change_pods(&install.node).push(pod);
        world.machines.get_mut(&install.node).unwrap().start(uid, install, self.planned_at, world.now + delay);
    }

    fn check_retries(&self, world: &mut World, plan: &Plan) {
        let now = self.wall(world);
        for entry in &plan.status.node_statuses {
            let reason = entry.target().or(entry.failed()).and_then(|revision| entry.failure_at(revision));
            let cap = if reason == Some(Reason::OperandFailedFallback) { 7200 } else { 600 };
            let is_in_time = |due: Time| {
                (due - now).num_seconds() <= cap
                    && plan.wake_after.is_some_and(|delay| now + delay <= due + Duration::from_secs(1))
            };
            world.check(entry.next_retry_time.is_none_or(is_in_time), || format!("late retry: {entry:?}"));

            let delay = match reason {
                Some(Reason::InstallerFailed) => (10.0 * 1.5_f64.powi(entry.last_failed_count.unwrap())).min(600.0),
                Some(Reason::OperandFailedFallback) => 1200.0,
                _ => continue,
            };
            let starts = plan
                .actions
                .iter()
                .any(|action| matches!(action, Action::Install(install) if install.node == entry.node_name));
            let has_waited = entry.last_failed_time.is_some_and(|failed| (now - failed).as_seconds_f64() >= delay);
            world.check(!starts || has_waited || world.last_clock_jump.is_some(), || format!("early retry: {entry:?}"));
        }
    }
}

/// A node that was built within the caches' lag cannot be known of.
fn check_version(world: &mut World, status: &Status) {
    if status.version != world.set.now().status.version {
        let runs_it = |machine: &crate::node::Machine| {
            machine.manifest.as_ref().is_some_and(|pod| {
                Some(pod.content.serial.to_string()) == status.version
                    && pod.content.works
                    && pod.fallback_for.is_none()
            })
        };
        let is_true = world.machines.values().all(|machine| runs_it(machine) || machine.built + LAG >= world.now);
        world.check(is_true, || format!("version: {:?} was claimed too early", status.version));
    }
}
