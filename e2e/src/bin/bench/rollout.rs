//! One ConfigMap change over three nodes, under each controller.

use std::path::Path;
use std::time::{Duration, Instant};

use e2e::cluster::Cluster;
use e2e::image::Image;
use e2e::kube::History;
use e2e::process::Process;
use e2e::web::Web;
use e2e::{sandbox, tools, wait_for};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::figures::{Samples, finished_at, header, memory, row};
use crate::floor;
use crate::phases::{self, Timings};
use crate::subject::{Mode, PEER_IMAGE, Subject, lasting_scene};

const PEER_ROUNDS: i32 = 3;
const REST: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Figures {
    timings: Timings,
    requests: Samples,
    to_installer: Samples,
    at_rest: Samples,
    memory: Samples,
    anonymous: Samples,
    hand_over: Samples,
    size: Samples,
}

/// A controller that has rolled out its first revision.
struct Trial {
    subject: Subject,
    leader: Process,
    rounds: i32,
    figures: Figures,
}

/// The kubelet stops a pod up to 1.5 s late if that started in the last 3 s. It also works in ticks of one
/// and two seconds, so the rounds are spread over those.
pub fn settle(revision: i32) {
    std::thread::sleep(Duration::from_millis(
        1000 + u64::from(revision.unsigned_abs()) * 770 % 2000,
    ));
}

impl Trial {
    fn start(cluster: &'static Cluster, mode: Mode, rounds: i32) -> Self {
        let subject = Subject::create(
            lasting_scene(cluster, mode.name()),
            mode.name(),
            mode,
            &json!({}),
        );
        let leader = subject.start();
        subject.reached(&subject.record(), 1, 3);
        Self {
            subject,
            leader,
            rounds,
            figures: Figures::default(),
        }
    }

    fn roll(&mut self, revision: i32) {
        let Self {
            subject, figures, ..
        } = self;
        let (cluster, history) = (subject.web.scene.cluster, subject.record());
        eprintln!("{}: revision {revision}", subject.mode.name());
        settle(revision);
        let mark = cluster.audit_mark();
        figures.timings.add(&subject.web, revision, |_| {
            subject.web.publish(&revision.to_string());
            subject.reached(&history, revision, 3)
        });
        // Events and pruning trail the last node.
        std::thread::sleep(Duration::from_secs(1));
        let mut requests = cluster.requests_since(mark);
        requests.retain(|request| subject.made(request));
        figures.requests.0.push(requests.len() as f64);
        figures.to_installer.0.extend(to_installer(&requests));
    }

    fn finish(mut self, at_rest: &[Value]) -> Figures {
        let is_renewal = |request: &Value| {
            request["verb"] == "watch" || request["objectRef"]["resource"] == "leases"
        };
        let others = at_rest
            .iter()
            .filter(|request| self.subject.made(request) && !is_renewal(request));
        self.figures.at_rest.0.push(others.count() as f64);
        self.figures
            .memory
            .0
            .extend(memory(self.leader.id(), "VmHWM"));
        self.figures
            .anonymous
            .0
            .extend(memory(self.leader.id(), "RssAnon"));
        let binaries = match self.subject.mode {
            Mode::LibraryGo(binary) => vec![binary.to_owned()],
            _ => ["installer-cli", "installer-controller"]
                .map(|name| tools::find(name).unwrap())
                .into(),
        };
        self.figures.size.0.push(
            binaries
                .iter()
                .map(|path| path.metadata().unwrap().len() as f64 / 1e6)
                .sum(),
        );
        for round in 0..self.rounds.unsigned_abs() {
            self.hand_over(round);
        }
        self.figures
    }

    fn hand_over(&mut self, round: u32) {
        let (scene, standby) = (self.subject.web.scene, self.subject.start());
        // library-go's standby asks at intervals of 26 s or more, so the signals are spread over one.
        let spread = if matches!(self.subject.mode, Mode::LibraryGo(_)) {
            Duration::from_secs(15)
        } else {
            Duration::ZERO
        };
        std::thread::sleep(Duration::from_secs(2) + spread * round);
        let leases = scene
            .kube
            .record("coordination.k8s.io/v1", "Lease", Some(&scene.namespace));
        let (old, began) = (
            leases.versions()[0]["spec"]["holderIdentity"].clone(),
            Instant::now(),
        );
        self.leader.signal(Signal::TERM);
        let is_taken = |lease: &Value| {
            lease["spec"]["holderIdentity"]
                .as_str()
                .is_some_and(|holder| !holder.is_empty() && old != holder)
        };
        let at = wait_for("the hand-over", || leases.first(is_taken));
        self.figures
            .hand_over
            .0
            .push((at - began).as_secs_f64() * 1000.0);
        self.leader = standby;
    }
}

/// Milliseconds from a revision's ready mark to its first installer pod.
fn to_installer(requests: &[Value]) -> Option<f64> {
    let find = |verbs: &[&str], name: &str| {
        let is_named = |request: &Value| {
            request["objectRef"]["name"]
                .as_str()
                .is_some_and(|own| own.contains(name))
        };
        requests
            .iter()
            .find(|request| verbs.iter().any(|verb| request["verb"] == *verb) && is_named(request))
    };
    let (ready, created) = (
        find(&["patch", "update"], "revision-status-")?,
        find(&["create"], "installer-")?,
    );
    Some((finished_at(created) - finished_at(ready)).as_seconds_f64() * 1000.0)
}

pub fn run(cluster: &'static Cluster, library_go: Option<&'static Path>, rounds: i32) {
    let bare =
        sandbox::has_real_nodes().then(|| Web::new(lasting_scene(cluster, "floor"), "floor"));
    if let Some(web) = &bare {
        floor::roll(
            web,
            &web.scene
                .kube
                .record("v1", "Pod", Some(&web.scene.namespace)),
            1,
        );
    }
    let mut trials =
        Vec::from([Mode::Run, Mode::OpenShift].map(|mode| Trial::start(cluster, mode, rounds)));
    // In turns, so that whatever drifts does so for all three.
    let mut floor = Timings::default();
    for revision in 2..2 + rounds {
        if let Some(web) = &bare {
            settle(revision);
            floor.add(web, revision, |pods: &History| {
                floor::roll(web, pods, revision)
            });
        }
        for trial in trials.iter_mut() {
            trial.roll(revision);
        }
    }
    if let Some(binary) = library_go {
        cluster.load(&Image::busybox().with(binary).archive(&[PEER_IMAGE], &[]));
        let mut trial = Trial::start(cluster, Mode::LibraryGo(binary), rounds.min(PEER_ROUNDS));
        for revision in 2..2 + trial.rounds {
            trial.roll(revision);
        }
        trials.push(trial);
    }
    // What trails the last rollout is not rest.
    std::thread::sleep(REST / 2);
    let mark = cluster.audit_mark();
    std::thread::sleep(REST);
    let at_rest = cluster.requests_since(mark);
    let all: Vec<Figures> = trials
        .into_iter()
        .map(|trial| trial.finish(&at_rest))
        .collect();
    print(&all);
    if bare.is_some() {
        let names = Mode::all(library_go).into_iter().map(Mode::name);
        let others = names.zip(all.iter().map(|figures| &figures.timings));
        phases::print(&Vec::from_iter(
            [("The kubelet alone", &floor)].into_iter().chain(others),
        ));
    } else {
        println!("\nThe floor and the phases are skipped: they need real kubelets.");
    }
}

fn print(all: &[Figures]) {
    let (ours, peer) = (&all[..2], all.get(2));
    header(
        &["Three nodes", "run", "openshift", "library-go", "Ratios"]
            [..if peer.is_some() { 5 } else { 3 }],
    );
    let line = |name: &str, pick: fn(&Figures) -> &Samples| {
        row(
            name,
            &ours.iter().map(pick).collect::<Vec<_>>(),
            peer.map(pick),
        )
    };
    line("One ConfigMap change, s", |figures| {
        &figures.timings.rollouts
    });
    if let Some(peer) = peer {
        let awake: Samples = peer
            .timings
            .rollouts
            .0
            .iter()
            .map(|seconds| seconds - 3.0 * 30.0)
            .collect();
        let ours = [&ours[0].timings.rollouts, &ours[1].timings.rollouts];
        row(
            "The same, less library-go's three 30 s sleeps",
            &ours,
            Some(&awake),
        );
    }
    line("Each pod's outage, s", |figures| &figures.timings.outages);
    line("Requests", |figures| &figures.requests);
    line("From a new revision to its installer pod, ms", |figures| {
        &figures.to_installer
    });
    line("Controller's peak resident memory, MiB", |figures| {
        &figures.memory
    });
    line("Its anonymous memory at the end, MiB", |figures| {
        &figures.anonymous
    });
    line(
        "Requests in a minute at rest, beside lease and watch renewals",
        |figures| &figures.at_rest,
    );
    line("Lease hand-over, ms", |figures| &figures.hand_over);
    line("Binaries in the image, MB", |figures| &figures.size);
}
