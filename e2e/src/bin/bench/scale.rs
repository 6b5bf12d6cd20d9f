//! What a node costs among many nodes, sets and objects, on simulated nodes.

use std::path::Path;
use std::time::{Duration, Instant};

use e2e::cluster::{Cluster, free_port, http_get};
use e2e::kube::RUNTIME;
use e2e::process::Process;
use e2e::scene::Scene;
use futures::StreamExt;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::figures::{
    Samples, children_cpu_milliseconds, cpu_milliseconds, finished_at, header, memory, row,
};
use crate::subject::{Mode, Subject, lasting_scene};
use crate::upkeep;

const COLUMNS: [&str; 7] = [
    "One change, for each node",
    "Requests",
    "Controller's CPU, ms",
    "Installer's CPU, ms",
    "API server's and etcd's CPU, ms",
    "Time, ms",
    "Controller's peak MiB",
];

/// One controller, whose resources are all at `revision` on the first `nodes` nodes.
pub struct Fleet {
    pub subjects: Vec<Subject>,
    pub controller: Process,
    /// Of its probes and metrics.
    address: String,
    pub nodes: usize,
    revision: i32,
}

/// Makes the first `count` nodes the control plane.
fn select(cluster: &Cluster, count: usize) {
    let label = |(index, node): (usize, &String)| {
        let (path, value) = (
            format!("/api/v1/nodes/{node}"),
            (index < count).then_some(""),
        );
        let labels = json!({ "node-role.kubernetes.io/control-plane": value, "node-role.kubernetes.io/master": value });
        async move {
            _ = cluster
                .kube
                .0
                .merge(&path, &json!({ "metadata": { "labels": labels } }))
                .await
                .unwrap()
        }
    };
    RUNTIME.block_on(
        futures::stream::iter(cluster.nodes.iter().enumerate()).for_each_concurrent(8, label),
    );
}

fn servers_cpu_milliseconds(cluster: &Cluster) -> f64 {
    ["kube-apiserver", "etcd"]
        .map(|binary| cpu_milliseconds(cluster.control_plane.id(binary)))
        .iter()
        .sum()
}

/// Waits out the work that setting up has left, which would make a small rollout look dear.
fn await_quiet(cluster: &Cluster) {
    e2e::wait_until("the API server to be idle", || {
        let before = servers_cpu_milliseconds(cluster);
        std::thread::sleep(Duration::from_millis(500));
        servers_cpu_milliseconds(cluster) - before < 50.0
    });
}

impl Fleet {
    pub fn start(
        cluster: &'static Cluster,
        name: &str,
        mode: Mode,
        [sets, nodes]: [usize; 2],
        spec: &Value,
    ) -> Self {
        select(cluster, nodes);
        let name = format!("{}-{name}-{nodes}", mode.name());
        let scene = lasting_scene(cluster, &name);
        let create = |index| Subject::create(scene, &format!("{name}-{index}"), mode, spec);
        let subjects: Vec<Subject> = (0..sets).map(create).collect();
        let (address, history) = (format!("127.0.0.1:{}", free_port()), subjects[0].record());
        // library-go would need hours for the first revision, so it takes over from ours.
        let mut ours = subjects[0].operator.as_ref().map_or_else(
            || subjects[0].command(),
            |own| own.command("1", e2e::image::WEB),
        );
        let controller = scene.spawn(ours.args(["--listen", &address]));
        for subject in subjects.iter() {
            subject.reached(&history, 1, nodes);
        }
        let mut this = Self {
            subjects,
            controller,
            address,
            nodes,
            revision: 1,
        };
        if let Mode::LibraryGo(_) = mode {
            this.stop();
            this.controller = this.subjects[0].start();
        }
        this
    }

    pub fn scene(&self) -> &'static Scene {
        self.subjects[0].web.scene
    }

    fn stop(&mut self) {
        self.controller.signal(Signal::TERM);
        self.controller.wait();
    }

    /// Gives the milliseconds until the new process is ready.
    pub fn restart(&mut self) -> f64 {
        self.stop();
        let began = Instant::now();
        self.controller = self
            .scene()
            .spawn(self.subjects[0].command().args(["--listen", &self.address]));
        while http_get(&self.address, "/readyz").is_none() {
            assert!(
                began.elapsed() < e2e::PATIENCE,
                "the controller never became ready"
            );
            std::thread::sleep(Duration::from_millis(2));
        }
        began.elapsed().as_secs_f64() * 1000.0
    }

    /// Changes every resource's ConfigMap, and gives the time that the rollouts took.
    pub fn roll(&mut self) -> Duration {
        self.revision += 1;
        let (history, began) = (self.subjects[0].record(), Instant::now());
        for subject in self.subjects.iter() {
            subject.web.publish(&self.revision.to_string());
        }
        let ends = self
            .subjects
            .iter()
            .map(|subject| subject.reached(&history, self.revision, self.nodes));
        ends.max().unwrap() - began
    }

    fn print_cost(&mut self, name: &str, rounds: i32) {
        let (cluster, steps) = (
            self.scene().cluster,
            (self.nodes * self.subjects.len()) as f64,
        );
        let mut columns: [Samples; 6] = Default::default();
        let installers = children_cpu_milliseconds();
        for _ in 0..rounds {
            let controller = self.controller.id();
            let cpu = || {
                [
                    cpu_milliseconds(controller),
                    servers_cpu_milliseconds(cluster),
                ]
            };
            await_quiet(cluster);
            let (mark, before) = (cluster.audit_mark(), cpu());
            let time = self.roll().as_secs_f64() * 1000.0;
            let after = cpu();
            let requests = cluster
                .requests_since(mark)
                .iter()
                .filter(|request| self.subjects[0].made(request))
                .count();
            let totals = [
                (0, requests as f64),
                (1, after[0] - before[0]),
                (3, after[1] - before[1]),
                (4, time),
            ];
            for (column, total) in totals {
                columns[column].0.push(total / steps);
            }
        }
        // The kernel gives this one in hundredths of a second, which is too coarse for one round.
        columns[2]
            .0
            .push((children_cpu_milliseconds() - installers) / steps / f64::from(rounds));
        columns[5].0.extend(memory(self.controller.id(), "VmHWM"));
        row(
            &format!("`{}`, {name}", self.subjects[0].mode.name()),
            &columns.each_ref(),
            None,
        );
    }

    /// The milliseconds and the requests from one node's being done to the next one's, among the first `nodes`.
    fn steps(&mut self, nodes: usize) -> Vec<[f64; 2]> {
        self.revision += 1;
        let (subject, cluster) = (&self.subjects[0], self.scene().cluster);
        await_quiet(cluster);
        let (history, mark) = (subject.record(), cluster.audit_mark());
        subject.web.publish(&self.revision.to_string());
        let done = (1..=nodes).map(|count| subject.reached(&history, self.revision, count));
        let done: Vec<_> = Vec::from_iter(done)
            .iter()
            .map(|at| chrono::Utc::now() - at.elapsed())
            .collect();
        let requests = cluster.requests_since(mark);
        let times: Vec<_> = requests
            .iter()
            .filter(|request| subject.made(request))
            .map(finished_at)
            .collect();
        let step = |span: &[installer_api::Time]| {
            let requests = times
                .iter()
                .filter(|at| (span[0]..span[1]).contains(at))
                .count();
            [
                (span[1] - span[0]).as_seconds_f64() * 1000.0,
                requests as f64,
            ]
        };
        done.windows(2).map(step).collect()
    }

    fn reconciles(&self) -> u64 {
        let metrics = http_get(&self.address, "/metrics").unwrap();
        metrics
            .lines()
            .find_map(|line| {
                line.strip_prefix("staticpod_reconciles_total ")?
                    .parse()
                    .ok()
            })
            .unwrap()
    }
}

pub fn run(cluster: &'static Cluster, library_go: Option<&'static Path>, rounds: i32) {
    let (tenth, mut notes) = (json!({ "maxUnavailable": "10%" }), Vec::new());
    header(&COLUMNS);
    for mode in [Mode::Run, Mode::OpenShift] {
        let mut few = Fleet::start(cluster, "few", mode, [1, 3], &tenth);
        few.print_cost("3 nodes", rounds);
        std::thread::sleep(Duration::from_secs(2));
        let before = few.reconciles();
        crowd(few.scene());
        let (reconciles, peak) = (
            few.reconciles() - before,
            memory(few.controller.id(), "VmHWM").unwrap(),
        );
        let start_up = few.restart();
        few.roll();
        few.print_cost("3 nodes beside 10,000 objects", rounds);
        notes.push(format!(
            "`{}`: 10,000 unrelated objects and a heartbeat from every node cost {reconciles} reconciles, in {peak:.1} MiB. \
             Beside them, the controller is ready in {start_up:.0} ms.",
            mode.name()
        ));
        drop(few);
        let pace = if mode == Mode::Run {
            ""
        } else {
            ", one at a time"
        };
        Fleet::start(cluster, "many", mode, [1, 100], &tenth)
            .print_cost(&format!("100 nodes{pace}"), rounds.min(5));
    }
    let mut all = Fleet::start(cluster, "all", Mode::Run, [1, cluster.nodes.len()], &tenth);
    all.print_cost(&format!("{} nodes", all.nodes), rounds.min(3));
    notes.push(upkeep::commands(all));
    Fleet::start(cluster, "sets", Mode::Run, [50, 3], &tenth)
        .print_cost("50 sets of 3 nodes", rounds.min(5));
    println!("\n{}", notes.join("\n"));
    print_steps(cluster, library_go, rounds);
}

/// One node at a time, as library-go goes.
fn print_steps(cluster: &'static Cluster, library_go: Option<&'static Path>, rounds: i32) {
    if let Some(binary) = library_go {
        std::os::unix::fs::symlink(binary, cluster.dir.join("bin/library-go")).unwrap();
    }
    header(&[
        "One node's step",
        "Among 3, ms",
        "Requests",
        "Among 100, ms",
        "Requests",
    ]);
    for mode in Mode::all(library_go) {
        let among = |nodes: usize| {
            let mut fleet = Fleet::start(cluster, "steps", mode, [1, nodes], &json!({}));
            let steps = match mode {
                Mode::LibraryGo(_) => fleet.steps(3),
                _ if nodes == 3 => (0..rounds).flat_map(|_| fleet.steps(3)).collect(),
                _ => fleet.steps(fleet.nodes),
            };
            [0, 1].map(|figure| steps.iter().map(|step| step[figure]).collect::<Samples>())
        };
        row(
            mode.name(),
            &Vec::from_iter([among(3), among(100)].as_flattened()),
            None,
        );
    }
}

fn crowd(scene: &Scene) {
    let api = &scene.kube.0;
    let create = |index: usize| async move {
        let pod = json!({ "nodeName": "node-0", "containers": [{ "name": "a", "image": "a" }] });
        let data = json!({ "key": "x".repeat(2000) });
        let (plural, field, content) = [
            ("pods", "spec", &pod),
            ("configmaps", "data", &data),
            ("secrets", "stringData", &data),
        ][index % 3];
        let object =
            json!({ "metadata": { "name": format!("unrelated-{index}") }, field: content });
        api.create(&scene.path(plural), &object).await.unwrap();
    };
    RUNTIME.block_on(futures::stream::iter(0..10_000).for_each_concurrent(8, create));
    let ready =
        json!({ "type": "Ready", "status": "True", "lastHeartbeatTime": chrono::Utc::now() });
    for node in &scene.cluster.nodes {
        scene.kube.merge(
            &format!("/api/v1/nodes/{node}/status"),
            &json!({ "status": { "conditions": [&ready] } }),
        );
    }
}
