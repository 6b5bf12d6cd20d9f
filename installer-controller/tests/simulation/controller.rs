//! A simulated controller: the real `assess` and `plan`, behind caches that lag and writes that go wrong.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use chrono::TimeDelta;
use installer_api::manifest::Content;
use installer_api::protocol::{InstallId, Lookup, RevisionMarker, SharedCopies, annotation};
use installer_api::{Revision, Time};
use installer_controller::Desired;
use installer_controller::plan::{
    Action, Budget, CheckAnswer, Debounce, NewRevision, NodeCheck, NodeChecks, Nodes, Now,
    Observed, Plan, Pod, Pods, Revisions, Timers, WatchGap, assess, plan,
};
use kube::core::ObjectMeta;

use crate::api::{ConfigMaps, Resource, Spec};
use crate::history::{Mode, Second, WriteFault};
use crate::node::{Job, JobKind};
use crate::operator;
use crate::world::{Safeguard, World, wall_time};

/// What the watches show.
pub struct Cache {
    versions: [u64; 4],
    pub resource: Rc<Resource>,
    pub nodes: Rc<Nodes>,
    pub pods: Rc<Pods>,
    configmaps: Rc<ConfigMaps>,
}

impl Cache {
    pub fn mirror(&self, node: &str) -> Option<&Pod> {
        let node_uid = &self.nodes.get(node)?.uid;
        self.pods
            .get(node)?
            .iter()
            .find(|pod| pod.is_mirror && pod.owner_uid.as_ref() == Some(node_uid))
    }

    pub fn shows_ready(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|node| node.ready)
            && self
                .mirror(node)
                .is_some_and(|mirror| mirror.ready_since.is_some())
    }
}

/// An action with what was known when it was planned.
enum Step {
    CreatePod(String, Box<Pod>, Job),
    Other(Action),
}

/// What revisions are assessed from: the spec, the stored latest and stable revisions, and the watch position.
type AssessedFrom = (Spec, (Option<Revision>, Vec<Revision>), u64);

#[derive(Default)]
pub struct Controller {
    pub clock_skew: i64,
    pub lags: [Second; 4],
    pub write_fault: Option<WriteFault>,
    pub wake_at: Option<Second>,
    cache: Option<Cache>,
    /// The last assessment, and the spec, announced revision and ConfigMaps that it was made from.
    revisions: Option<(AssessedFrom, Revisions)>,
    timers: Timers,
    debounce: Debounce,
    answers: NodeChecks,
    /// The hook's calls that are running, each with when it will answer.
    running_checks: BTreeMap<NodeCheck, Second>,
    /// It is frozen or restarting until then, and still means to take these steps.
    stalled: Option<(Second, Vec<Step>)>,
}

impl Controller {
    pub fn is_current(&self, world: &World) -> bool {
        self.stalled.is_none()
            && self.running_checks.is_empty()
            && self
                .cache
                .as_ref()
                .is_some_and(|cache| cache.versions == world.api.versions())
    }

    /// A leader that has been replaced writes nothing more, because of the lease. Only OpenShift's
    /// installers rely on that, since they cannot read the status.
    pub fn fence(&mut self) {
        if let Some((until, steps)) = &mut self.stalled {
            steps.clear();
            self.wake_at = Some(*until);
        }
    }

    /// The API server is down during a restore, so requests that were on their way are lost.
    pub fn relist(&mut self) {
        self.stalled = None;
        self.timers.restart_after(WatchGap::Nodes);
        self.timers.restart_after(WatchGap::Pods);
    }

    pub fn run(&mut self, world: &mut World) {
        if world.now < world.outage_until {
            world.knowledge.last_outage = world.now;
            return;
        }
        if world.now == world.outage_until && world.has(Safeguard::Excuses) {
            self.relist();
            self.wake_at = Some(world.now);
        }
        if let Some((_, steps)) = self.stalled.take_if(|(until, _)| world.now >= *until) {
            take_steps(world, steps);
        }
        if self.stalled.is_some() {
            world.knowledge.last_outage = world.now;
            return;
        }
        let has_changes = self.refresh_cache(world);
        let has_answers = self.collect_answers(world);
        if has_changes || has_answers || self.wake_at.is_some_and(|at| world.now >= at) {
            let plan = self.plan(world);
            self.commit(world, plan);
        }
    }

    /// Returns whether anything changed. A watch never goes back, even when its lag grows.
    fn refresh_cache(&mut self, world: &World) -> bool {
        fn update<T>(version: &mut u64, cached: &mut Rc<T>, seen: (u64, Rc<T>)) {
            if seen.0 > *version {
                (*version, *cached) = seen;
            }
        }
        let api = &world.api;
        let times = self.lags.map(|lag| world.now.saturating_sub(lag));
        let cache = self.cache.get_or_insert_with(|| Cache {
            versions: [0; 4],
            resource: Rc::default(),
            nodes: Rc::default(),
            pods: Rc::default(),
            configmaps: Rc::default(),
        });
        let before = cache.versions;
        update(
            &mut cache.versions[0],
            &mut cache.resource,
            api.resource.at(times[0]),
        );
        update(
            &mut cache.versions[1],
            &mut cache.nodes,
            api.nodes.at(times[1]),
        );
        update(
            &mut cache.versions[2],
            &mut cache.pods,
            api.pods.at(times[2]),
        );
        update(
            &mut cache.versions[3],
            &mut cache.configmaps,
            api.configmaps.at(times[3]),
        );
        cache.versions != before
    }

    fn collect_answers(&mut self, world: &mut World) -> bool {
        let answered: Vec<_> = self
            .running_checks
            .extract_if(.., |_, due| world.now >= *due)
            .collect();
        for (check, _) in &answered {
            let approves = world.hook.0;
            if approves {
                world
                    .knowledge
                    .approvals
                    .insert(check.node.clone(), world.now);
            }
            let answer = CheckAnswer {
                denial: (!approves).then(|| "no quorum".into()),
                answered_at: Duration::from_secs(world.now),
            };
            self.answers.insert(check.clone(), answer);
        }
        !answered.is_empty()
    }

    fn wall(&self, world: &World) -> Time {
        wall_time(world.now) + TimeDelta::seconds(self.clock_skew)
    }

    /// As in the runtime, the markers come from a watch, and content is read from the API server.
    fn assess(&mut self, world: &World, desired: &Desired) {
        let cache = self.cache.as_ref().unwrap();
        let Resource { spec, status } = &*cache.resource;
        let inputs = (
            spec.clone(),
            (status.latest(), status.stable_revisions()),
            cache.versions[3],
        );
        if self
            .revisions
            .as_ref()
            .is_some_and(|(earlier, _)| *earlier == inputs)
        {
            return;
        }
        let mut markers = BTreeMap::new();
        for (name, configmap) in cache.configmaps.iter() {
            if let Some(revision) = world.layout.names.parse_revision_status(name) {
                markers.insert(revision, RevisionMarker::from(&configmap.metadata));
            }
        }
        let mut read = |_, name: &str| {
            let found = world
                .api
                .configmaps
                .get()
                .get(name)
                .cloned()
                .or_else(|| operator::source_configmap(name, spec));
            Lookup::from(found.as_deref().cloned())
        };
        self.revisions = Some((
            inputs,
            assess(desired, "owner", status, &cache.nodes, &markers, &mut read),
        ));
    }

    fn plan(&mut self, world: &World) -> Plan {
        let resource = self.cache.as_ref().unwrap().resource.clone();
        let mut desired = operator::desired(world.setup, &resource.spec);
        self.assess(world, &desired);
        let cache = self.cache.as_ref().unwrap();
        let revisions = &mut self.revisions.as_ref().unwrap().1.clone();
        let (mut nodes, mut pods) = (cache.nodes.clone(), cache.pods.clone());
        if resource.spec.skips_unreachable {
            desired.policy.skip_unreachable = nodes.keys().cloned().collect();
        }
        let now = Now {
            wall: self.wall(world),
            monotonic: Duration::from_secs(world.now),
        };

        if !world.has(Safeguard::MinReady) {
            desired.policy.min_ready = Some(Duration::ZERO);
        }
        if !world.has(Safeguard::Soak) {
            desired.policy.soak = Some(Duration::ZERO);
        }
        if !world.has(Safeguard::Probation) {
            desired.policy.probation = Duration::ZERO;
        }
        if !world.has(Safeguard::Debounce) {
            desired.policy.debounce = Duration::ZERO;
        }
        if !world.has(Safeguard::Pause) {
            desired.policy.paused = false;
        }
        if !world.has(Safeguard::Serial) && desired.policy.budget == Budget::Serial {
            desired.policy.budget = Budget::Nodes(1);
        }
        if !world.has(Safeguard::Reachability) {
            for node in Rc::make_mut(&mut nodes).values_mut() {
                node.ready = true;
            }
        }
        if !world.has(Safeguard::InstallId) {
            credit_mirrors_to_installers(&resource, revisions, Rc::make_mut(&mut pods));
        }
        if !world.has(Safeguard::ApprovalExpiry) {
            for answer in self.answers.values_mut() {
                answer.answered_at = now.monotonic;
            }
        }

        let debounce = self.debounce.hold_back(
            &mut revisions.next,
            &desired.policy,
            &resource.status,
            now.monotonic,
        );
        let mut observed = Observed::new(&desired, &resource.status, revisions, &nodes, &pods);
        observed.node_checks = world.setup.has_hook.then_some(&self.answers);
        let mut plan = plan(observed, &self.timers, now);
        plan.health.write(&mut plan.status, now);
        plan.wake_after = plan.wake_after.into_iter().chain(debounce).min();
        if world.setup.mode == Mode::OpenShift {
            for entry in plan.status.node_statuses.iter_mut() {
                let stored = resource.status.node(&entry.node_name);
                entry.current_revision = entry
                    .current_revision
                    .max(stored.and_then(|stored| stored.current_revision));
            }
        }

        if world.setup.mode == Mode::OpenShift || !world.has(Safeguard::RevisionStatus) {
            plan.status.revision_statuses.clear();
            plan.status.stable_revision = None;
        }
        if !world.has(Safeguard::VersionLast) && plan.status.updated_nodes > Some(0) {
            plan.status.version = desired.version.clone().or(plan.status.version);
        }
        if !world.has(Safeguard::RevisionsInUse) {
            plan.actions.extend(
                revisions
                    .uids
                    .keys()
                    .rev()
                    .skip(2)
                    .copied()
                    .map(Action::DeleteRevision),
            );
        }
        if !world.has(Safeguard::RemovalBudget)
            && desired.policy.uninstall
            && !desired.policy.paused
        {
            let entries = plan
                .status
                .node_statuses
                .iter()
                .map(|entry| &entry.node_name);
            let leaving = entries
                .filter(|name| nodes[*name].labels.is_empty())
                .cloned();
            plan.actions.extend(leaving.map(Action::Uninstall));
        }
        plan
    }

    /// As in the runtime, a revision is created on its own, and any other action follows a guarded write of
    /// the status.
    fn commit(&mut self, world: &mut World, mut plan: Plan) {
        let cache = self.cache.as_ref().unwrap();
        self.wake_at = plan
            .wake_after
            .map(|delay| world.now + delay.as_secs_f64().ceil() as Second);
        plan.actions.retain(|action| !action.is_optional());
        for action in &plan.actions {
            if let Action::CreateRevision(revision) = action {
                // The runtime plans again at once, but here the next plan is at least a second away.
                world.knowledge.last_outage = world.now;
                create_revision(world, revision);
                self.wake_at = Some(world.now);
                return;
            }
        }
        self.timers = std::mem::take(&mut plan.timers);
        if plan.status == cache.resource.status && plan.actions.is_empty() {
            self.ask_hook(world, &plan.node_checks);
            return;
        }
        world.writes += 1;
        if cache.versions[0] != world.api.resource.version()
            && world.has(Safeguard::ResourceVersion)
        {
            world.knowledge.last_outage = world.now;
            return;
        }
        world.check_plan(&plan, cache, self.wall(world));
        if plan.status != *world.api.status() {
            for event in &plan.events {
                world.log(|| format!("{}: {}", event.reason, event.message));
            }
            if !world.has(Safeguard::FailureTime) {
                for entry in plan.status.node_statuses.iter_mut() {
                    entry.last_failed_time = None;
                }
            }
            world.api.resource.change(world.now).status = plan.status;
        }

        let mut steps: Vec<Step> = plan
            .actions
            .into_iter()
            .map(|action| prepare(world, cache, action))
            .collect();
        match self.write_fault.take() {
            None => {
                self.ask_hook(world, &plan.node_checks);
                take_steps(world, steps);
            }
            Some(WriteFault::LosesReply) => {
                self.stalled = Some((world.now + 1, Vec::new()));
                self.wake_at = Some(world.now);
            }
            Some(WriteFault::Freezes(seconds)) => {
                self.ask_hook(world, &plan.node_checks);
                self.stalled = Some((world.now + seconds, steps));
            }
            Some(WriteFault::Crashes(after, downtime)) => {
                steps.truncate(after);
                take_steps(world, steps);
                let stalled = Some((world.now + downtime, Vec::new()));
                *self = Self {
                    clock_skew: self.clock_skew,
                    lags: self.lags,
                    stalled,
                    ..Self::default()
                };
            }
        }
    }

    fn ask_hook(&mut self, world: &World, wanted: &[NodeCheck]) {
        if world.has(Safeguard::ApprovalExpiry) {
            self.answers.retain(|check, _| wanted.contains(check));
        }
        self.running_checks
            .retain(|check, _| wanted.contains(check));
        for check in wanted {
            if self
                .answers
                .get(check)
                .is_none_or(|answer| answer.time_left(Duration::from_secs(world.now)).is_none())
            {
                self.running_checks
                    .entry(check.clone())
                    .or_insert(world.now + world.hook.1);
            }
        }
    }
}

/// What a controller would believe if it took any mirror pod for the work of the current installer.
fn credit_mirrors_to_installers(resource: &Resource, revisions: &Revisions, pods: &mut Pods) {
    for entry in &resource.status.node_statuses {
        let Some((target, uid)) = entry
            .target()
            .and_then(|target| revisions.uids.get_key_value(&target))
        else {
            continue;
        };
        let id = Some(InstallId {
            revision_uid: uid.clone(),
            attempt: entry.attempt_at(*target),
        });
        let pods = pods.entry(entry.node_name.clone()).or_default();
        if pods.iter().any(|pod| !pod.is_mirror && pod.install == id) {
            for mirror in pods.iter_mut().filter(|pod| pod.is_mirror) {
                mirror.install = id.clone();
            }
        }
    }
}

fn create_revision(world: &mut World, revision: &NewRevision) {
    let names = world.layout.names.clone();
    if world
        .api
        .configmaps
        .get()
        .contains_key(&names.revision_status(revision.number))
    {
        return;
    }
    world.writes += 1;
    let metadata = ObjectMeta {
        uid: Some(world.new_uid()),
        ..ObjectMeta::default()
    };
    let spec = world.api.spec();
    let mut copies = Vec::new();
    for (input, lookup) in &revision.snapshot.inputs {
        if revision.snapshot.shared.stored_by(input).is_some() {
            continue;
        }
        let summary = lookup.summary().unwrap();
        let source = summary
            .metadata
            .name
            .as_ref()
            .map_or(Some(Arc::default()), |name| {
                world
                    .api
                    .configmaps
                    .get()
                    .get(name)
                    .cloned()
                    .or_else(|| operator::source_configmap(name, spec))
            });
        // As in the runtime, an input that has changed since it was read stops the revision.
        let Some(mut copy) = source.and_then(|source| summary.content_from((*source).clone()))
        else {
            return;
        };
        copy.metadata.name = Some(names.copy(&input.name, revision.number));
        let shared = (
            annotation::SHARED_COPIES.into(),
            revision.snapshot.shared.to_string(),
        );
        copy.metadata.annotations = Some([shared].into());
        copies.push(copy);
    }
    let configmaps = world.api.configmaps.change(world.now);
    configmaps.insert(
        names.revision_status(revision.number),
        Arc::new(Content {
            metadata,
            ..Content::default()
        }),
    );
    for copy in copies {
        configmaps.insert(copy.metadata.name.clone().unwrap(), Arc::new(copy));
    }
    world.check_debounce(revision);
    let release = world.release_of(revision.number);
    world.log(|| format!("create revision {} of {release:?}", revision.number));
}

fn prepare(world: &mut World, cache: &Cache, action: Action) -> Step {
    let (node, pod, kind) = match action {
        Action::Install(install) => {
            let pod = Pod {
                name: world.layout.names.installer(
                    install.revision,
                    install.id.attempt,
                    &install.node,
                ),
                owner_uid: Some(install.id.revision_uid.clone()),
                node_uid: Some(cache.nodes[&install.node].uid.clone()),
                install: Some(install.id.clone()),
                old_grace_period: Some(install.old_grace_period),
                ..Pod::default()
            };
            (
                install.node.clone(),
                pod,
                JobKind::Install(Box::new(install)),
            )
        }
        Action::Uninstall(node) => {
            let pod = Pod {
                name: world.layout.names.uninstaller(&node),
                ..Pod::default()
            };
            (node, pod, JobKind::Uninstall)
        }
        other => return Step::Other(other),
    };
    let current = cache
        .resource
        .status
        .node(&node)
        .and_then(|entry| entry.current());
    let job = Job {
        had_finished: matches!(&kind, JobKind::Install(install) if current >= Some(install.revision)),
        kind,
        planned_at: world.now,
        is_repair: !cache.shows_ready(&node),
    };
    Step::CreatePod(
        node,
        Box::new(Pod {
            uid: world.new_uid(),
            ..pod
        }),
        job,
    )
}

fn take_steps(world: &mut World, steps: Vec<Step>) {
    for step in steps {
        match step {
            Step::CreatePod(node, pod, job) => {
                if world.machines.contains_key(node.as_str())
                    && world
                        .pods_on(&node)
                        .iter()
                        .all(|other| other.name != pod.name)
                {
                    world.log(|| format!("create {}", pod.name));
                    let created = wall_time(world.now);
                    world.jobs.insert(pod.uid.clone(), job);
                    world.change_pods(&node).push(Pod {
                        created: Some(created),
                        ..*pod
                    });
                }
            }
            Step::Other(Action::DeletePod { name, uid }) => delete_pod(world, &name, &uid),
            Step::Other(Action::DeleteRevision(revision)) => delete_revision(world, revision),
            Step::Other(_) => {}
        }
    }
}

fn delete_pod(world: &mut World, name: &str, uid: &str) {
    let node = name.rsplit('-').next().unwrap();
    let current_installer = world.api.status().node(node).and_then(|entry| {
        let target = entry.target()?;
        Some(
            world
                .layout
                .names
                .installer(target, entry.attempt_at(target), node),
        )
    });
    if !world.has(Safeguard::Withdrawal) && current_installer.as_deref() == Some(name) {
        return;
    }
    if world
        .pods_on(node)
        .iter()
        .any(|pod| pod.uid == uid && !pod.deleting)
    {
        world.log(|| format!("delete {name}"));
        for pod in world
            .change_pods(node)
            .iter_mut()
            .filter(|pod| pod.uid == uid)
        {
            pod.deleting = true;
        }
    }
}

/// The garbage collector then deletes the revision's installers, and the copies that no other revision shares.
fn delete_revision(world: &mut World, revision: Revision) {
    let names = world.layout.names.clone();
    let Some(marker) = world
        .api
        .configmaps
        .get()
        .get(&names.revision_status(revision))
        .cloned()
    else {
        return;
    };
    world.check_unused(revision);
    world.log(|| format!("delete revision {revision}"));
    let configmaps = world.api.configmaps.change(world.now);
    configmaps.remove(&names.revision_status(revision));
    configmaps.remove(&names.copy(&world.layout.pod_input.name, revision));
    let is_shared = configmaps.values().any(|other| {
        SharedCopies::of(&other.metadata)
            .iter()
            .any(|(.., stored_by)| stored_by == revision)
    });
    if !is_shared {
        configmaps.remove(&names.copy(operator::INPUT, revision));
    }
    for pod in world.api.pods.change(world.now).values_mut().flatten() {
        pod.deleting |= !pod.is_mirror && pod.owner_uid == marker.metadata.uid;
    }
}
