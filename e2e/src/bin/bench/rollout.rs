//! One ConfigMap change over three nodes, under each controller.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use e2e::cluster::Cluster;
use e2e::image::{self, Image};
use e2e::openshift::OpenShift;
use e2e::process::Process;
use e2e::scene::Scene;
use e2e::web::{Web, status_of};
use e2e::{sandbox, tools, wait_for};
use installer_api::openshift::OperatorKind;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::figures::{Samples, finished_at, header, is_from, memory, row};

const PEER_IMAGE: &str = "localhost/library-go:1";
const PEER_ROUNDS: i32 = 3;
const REST: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Figures {
    rollout: Samples,
    outage: Samples,
    requests: Samples,
    to_installer: Samples,
    to_write: Samples,
    to_done: Samples,
    at_rest: Samples,
    memory: Samples,
    anonymous: Samples,
    hand_over: Samples,
    size: Samples,
}

/// A controller under test.
struct Subject<'a> {
    web: &'a Web<'a>,
    /// The resource's API version and kind.
    resource: (&'a str, &'a str),
    /// How its programs' User-Agents begin.
    agent: &'a str,
    rounds: i32,
    start: Box<dyn Fn() -> Process + 'a>,
}

impl Subject<'_> {
    /// When every node had `revision`.
    fn roll(&self, revision: i32) -> Instant {
        let (scene, (version, kind)) = (self.web.scene, self.resource);
        let history = scene.kube.record(version, kind, (kind == "StaticPodSet").then_some(&scene.namespace));
        self.web.publish(&revision.to_string());
        let is_done = |resource: &Value| {
            status_of(resource).node_statuses.iter().filter(|node| node.current() >= Some(revision)).count() == 3
        };
        let began = Instant::now();
        loop {
            if let Some((at, _)) = history.timed().into_iter().find(|(_, resource)| is_done(resource)) {
                return at;
            }
            assert!(began.elapsed() < Duration::from_secs(600), "revision {revision} is stuck");
            std::thread::sleep(Duration::from_millis(250));
        }
    }

    fn time_rollouts(&self, figures: &mut Figures) {
        let cluster = self.web.scene.cluster;
        self.roll(1);
        for revision in 2..2 + self.rounds {
            std::thread::sleep(Duration::from_secs(2));
            let (mark, began, is_over, web) = (cluster.audit_mark(), Instant::now(), &AtomicBool::new(false), self.web);
            std::thread::scope(|scope| {
                let probes = [0, 1, 2].map(|node| scope.spawn(move || longest_outage(web, node, is_over)));
                figures.rollout.0.push((self.roll(revision) - began).as_secs_f64());
                is_over.store(true, Ordering::Relaxed);
                figures.outage.0.extend(probes.map(|probe| probe.join().unwrap()));
            });
            // Events and pruning trail the last node.
            std::thread::sleep(Duration::from_secs(1));
            let mut requests = cluster.requests_since(mark);
            requests.retain(|request| self.made(request));
            figures.requests.0.push(requests.len() as f64);
            phases(&requests, figures);
        }
    }

    /// Controllers that were measured earlier still renew their leases.
    fn made(&self, request: &Value) -> bool {
        let namespace = request["objectRef"]["namespace"].as_str();
        let is_set =
            request["user"]["username"].as_str().is_some_and(|user| user.starts_with("system:serviceaccount:run:"));
        is_from(request, self.agent)
            && namespace.map_or(is_set == (self.resource.1 == "StaticPodSet"), |namespace| {
                namespace == self.web.scene.namespace
            })
    }

    fn time_hand_overs(&self, mut leader: Process, figures: &mut Figures) {
        let scene = self.web.scene;
        for _ in 0..self.rounds {
            let standby = (self.start)();
            std::thread::sleep(Duration::from_secs(2));
            let leases = scene.kube.record("coordination.k8s.io/v1", "Lease", Some(&scene.namespace));
            let (old, began) = (leases.versions()[0]["spec"]["holderIdentity"].clone(), Instant::now());
            leader.signal(Signal::TERM);
            let is_taken = |lease: &Value| {
                lease["spec"]["holderIdentity"].as_str().is_some_and(|holder| !holder.is_empty() && old != holder)
            };
            let (at, _) = wait_for("the hand-over", || leases.timed().into_iter().find(|(_, lease)| is_taken(lease)));
            figures.hand_over.0.push((at - began).as_secs_f64() * 1000.0);
            leader = standby;
        }
    }
}

fn longest_outage(web: &Web, node: usize, is_over: &AtomicBool) -> f64 {
    let (mut last_served, mut longest) = (Instant::now(), Duration::ZERO);
    while !is_over.load(Ordering::Relaxed) {
        if web.page(node).is_some() {
            longest = longest.max(std::mem::replace(&mut last_served, Instant::now()).elapsed());
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    longest.as_secs_f64()
}

/// Splits each node's step by the audit log. An installer's last read comes just before its rename.
fn phases(requests: &[Value], figures: &mut Figures) {
    let is = |request: &Value, verb: &str, resource: &str| {
        request["verb"] == verb && request["objectRef"]["resource"] == resource
    };
    let name = |request: &Value| request["objectRef"]["name"].as_str().unwrap_or_default().to_owned();
    let between = |from: &Value, to: &Value| (finished_at(to) - finished_at(from)).as_seconds_f64() * 1000.0;
    let created: Vec<&Value> = requests
        .iter()
        .filter(|request| is(request, "create", "pods") && name(request).contains("installer-"))
        .collect();
    let is_announcement = |request: &&Value| {
        (is(request, "patch", "configmaps") || is(request, "update", "configmaps"))
            && name(request).contains("revision-status")
    };
    figures
        .to_installer
        .0
        .extend(requests.iter().find(is_announcement).zip(created.first()).map(|(ready, first)| between(ready, first)));
    let checks: Vec<&Value> =
        requests.iter().filter(|request| is(request, "list", "pods") && is_from(request, "installer-cli")).collect();
    figures.to_write.0.extend(created.iter().zip(&checks).map(|(created, check)| between(created, check)));
    figures.to_done.0.extend(checks.iter().zip(created.iter().skip(1)).map(|(check, next)| between(check, next)));
}

pub fn run(cluster: &'static Cluster, library_go: Option<&Path>, rounds: i32) {
    let scenes = ["run", "openshift", "peer"].map(|name| Scene::new(cluster, name));
    let floor = sandbox::has_real_nodes().then(|| crate::floor::measure(&scenes[0], rounds * 2));
    let set = Web::new(&scenes[0], "run");
    set.create(json!({}));
    let ours = OpenShift::create(Web::new(&scenes[1], "openshift"), OperatorKind::KubeControllerManager);
    let theirs = OpenShift::create(Web::new(&scenes[2], "peer"), OperatorKind::KubeScheduler);
    let operators = "operator.openshift.io/v1";
    let mut subjects = vec![
        Subject {
            web: &set,
            resource: ("staticpod.dev/v1alpha1", "StaticPodSet"),
            agent: "installer-",
            rounds,
            start: Box::new(|| scenes[0].controller()),
        },
        Subject {
            web: &ours.web,
            resource: (operators, "KubeControllerManager"),
            agent: "installer-",
            rounds,
            start: Box::new(|| scenes[1].spawn(&mut ours.command("1", image::WEB))),
        },
    ];
    if let Some(program) = library_go {
        cluster.load(&Image::busybox().with(program).archive(&[PEER_IMAGE], &[]));
        let (scene, theirs) = (&scenes[2], &theirs);
        let start = move || {
            scene.spawn(
                theirs
                    .configure(Command::new(program).arg("operator"), "1", image::WEB)
                    .env("OPERATOR_IMAGE", PEER_IMAGE)
                    .env("TMPDIR", &scene.dir),
            )
        };
        subjects.push(Subject {
            web: &theirs.web,
            resource: (operators, "KubeScheduler"),
            agent: "library-go",
            rounds: rounds.min(PEER_ROUNDS),
            start: Box::new(start),
        });
    }

    let mut measured = Vec::new();
    for subject in &subjects {
        let mut figures = Figures::default();
        // Revision 1 is the page that `roll` publishes.
        subject.web.publish("1");
        let process = (subject.start)();
        subject.time_rollouts(&mut figures);
        measured.push((process, figures));
    }
    let mark = cluster.audit_mark();
    std::thread::sleep(REST);
    let at_rest = cluster.requests_since(mark);
    let size = |path: &Path| path.metadata().unwrap().len() as f64 / 1e6;
    let finish = |(subject, (process, mut figures)): (&Subject, (Process, Figures))| {
        let made: Vec<&Value> = at_rest.iter().filter(|request| subject.made(request)).collect();
        let others =
            made.iter().filter(|request| request["verb"] != "watch" && request["objectRef"]["resource"] != "leases");
        figures.at_rest.0.push(others.count() as f64);
        figures.memory.0.extend(memory(process.id(), "VmHWM"));
        figures.anonymous.0.extend(memory(process.id(), "RssAnon"));
        let own_size =
            || ["installer-cli", "installer-controller"].map(|name| size(&tools::find(name).unwrap())).iter().sum();
        figures.size.0.push(library_go.filter(|_| subject.agent == "library-go").map_or_else(own_size, size));
        subject.time_hand_overs(process, &mut figures);
        figures
    };
    print(&subjects.iter().zip(measured).map(finish).collect::<Vec<_>>(), floor);
}

fn print(all: &[Figures], floor: Option<(Samples, Samples)>) {
    let (ours, peer) = (&all[..2], all.get(2));
    header(&["Three nodes", "run", "openshift", "library-go", "Ratios"][..if peer.is_some() { 5 } else { 3 }]);
    let line = |name: &str, pick: fn(&Figures) -> &Samples| {
        row(name, &ours.iter().map(pick).collect::<Vec<_>>(), peer.map(pick))
    };
    line("One ConfigMap change, s", |figures| &figures.rollout);
    if let Some(peer) = peer {
        let awake: Samples = peer.rollout.0.iter().map(|seconds| seconds - 3.0 * 30.0).collect();
        row("The same, less library-go's three 30 s sleeps", &[&ours[0].rollout, &ours[1].rollout], Some(&awake));
    }
    line("Each pod's outage, s", |figures| &figures.outage);
    line("Requests", |figures| &figures.requests);
    line("From a new revision to its installer pod, ms", |figures| &figures.to_installer);
    line("Controller's peak resident memory, MiB", |figures| &figures.memory);
    line("Its anonymous memory at the end, MiB", |figures| &figures.anonymous);
    line("Requests in a minute at rest, beside lease and watch renewals", |figures| &figures.at_rest);
    line("Lease hand-over, ms", |figures| &figures.hand_over);
    line("Programs in the image, MB", |figures| &figures.size);
    if let Some((start, replace)) = floor {
        header(&["One node's step, ms", "The kubelet alone", "run", "openshift"]);
        row("From the installer's creation to its write", &[&start, &ours[0].to_write, &ours[1].to_write], None);
        row("From the write to the node being done", &[&replace, &ours[0].to_done, &ours[1].to_done], None);
        let mean = |samples: &Samples| samples.0.iter().sum::<f64>() / samples.0.len() as f64;
        let means = [
            mean(&start) + mean(&replace),
            mean(&ours[0].rollout) * 1000.0 / 3.0,
            mean(&ours[1].rollout) * 1000.0 / 3.0,
        ]
        .map(|mean| Samples(vec![mean]));
        row("The whole step, mean", &means.each_ref(), None);
    }
}
