//! Each node's step in a rollout, timed from outside, and so in the same way whoever makes it.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use e2e::kube::{History, name_of};
use e2e::web::Web;
use installer_api::manifest::items;
use serde_json::Value;

use crate::figures::{Samples, header, row};

const PHASES: [&str; 5] = [
    "The installer pod starts, and replaces the manifest",
    "The old pod stops serving",
    "The new pod starts serving",
    "Its mirror pod shows Ready",
    "The controller's work, revision included",
];

#[derive(Default)]
pub struct Timings {
    /// In seconds.
    pub rollouts: Samples,
    /// In seconds.
    pub outages: Samples,
    /// In milliseconds for each node.
    phases: [Samples; PHASES.len()],
}

/// Whether `pod` is the node's mirror pod, Ready at `revision`.
pub fn is_ready_at(pod: &Value, node: usize, revision: i32) -> bool {
    let is_ready =
        |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
    pod["spec"]["nodeName"] == format!("node-{node}")
        && pod["metadata"]["labels"]["revision"]
            .as_str()
            .and_then(installer_api::text::canonical_number)
            == Some(revision)
        && items(&pod["status"]["conditions"]).iter().any(is_ready)
}

/// The longest time for which the node served nothing while `work` ran, as its start and end.
pub fn outage_during<T>(
    web: &Web,
    nodes: &[usize],
    work: impl FnOnce() -> T,
) -> (T, Vec<[Instant; 2]>) {
    let is_over = &AtomicBool::new(false);
    let probe = move |node: usize| {
        let (mut last_served, mut longest) = (Instant::now(), [Instant::now(); 2]);
        while !is_over.load(Ordering::Relaxed) {
            std::thread::sleep(Duration::from_millis(20));
            if web.page(node).is_some() {
                let gap = [
                    std::mem::replace(&mut last_served, Instant::now()),
                    last_served,
                ];
                longest = std::cmp::max_by_key(longest, gap, |[from, to]| *to - *from);
            }
        }
        longest
    };
    std::thread::scope(|scope| {
        let probes: Vec<_> = nodes
            .iter()
            .map(|node| scope.spawn(move || probe(*node)))
            .collect();
        let outcome = work();
        is_over.store(true, Ordering::Relaxed);
        (
            outcome,
            probes
                .into_iter()
                .map(|probe| probe.join().unwrap())
                .collect(),
        )
    })
}

/// A rename changes a file's ctime.
fn written_at(web: &Web, node: usize) -> Instant {
    let file = web.manifest(node).metadata().unwrap();
    let changed =
        SystemTime::UNIX_EPOCH + Duration::new(file.ctime() as u64, file.ctime_nsec() as u32);
    Instant::now() - changed.elapsed().unwrap_or_default()
}

impl Timings {
    /// Times `roll`, which is given the namespace's pods and says when it ended.
    pub fn add(&mut self, web: &Web, revision: i32, roll: impl FnOnce(&History) -> Instant) {
        let pods = web
            .scene
            .kube
            .record("v1", "Pod", Some(&web.scene.namespace));
        let began = Instant::now();
        let (ended, outages) = outage_during(web, &[0, 1, 2], || roll(&pods));
        self.rollouts.0.push((ended - began).as_secs_f64());
        let mut rest = ended - began;
        for (node, [down, up]) in outages.into_iter().enumerate() {
            let installer = format!("installer-{revision}-node-{node}");
            let created = pods
                .first(|pod| name_of(pod).ends_with(&installer))
                .unwrap();
            let ready = e2e::wait_for("the mirror pod", || {
                pods.first(|pod| is_ready_at(pod, node, revision))
            });
            let marks = [created, written_at(web, node), down, up, ready]
                .map(|at| (at - began).as_secs_f64());
            for (phase, span) in self.phases.iter_mut().zip(marks.windows(2)) {
                phase.0.push((span[1] - span[0]) * 1000.0);
            }
            self.outages.0.push((up - down).as_secs_f64());
            rest = rest.saturating_sub(ready - created);
        }
        self.phases[PHASES.len() - 1]
            .0
            .push(rest.as_secs_f64() * 1000.0 / 3.0);
    }
}

/// Means, since those add up. The first column is the floor.
pub fn print(columns: &[(&str, &Timings)]) {
    header(&Vec::from_iter(
        ["One node's step, mean ms"]
            .into_iter()
            .chain(columns.iter().map(|(name, _)| *name)),
    ));
    let line = |name: &str, figure: &dyn Fn(&Timings) -> f64| {
        let cells: Vec<Samples> = columns
            .iter()
            .map(|(_, timings)| Samples(vec![figure(timings)]))
            .collect();
        row(name, &Vec::from_iter(&cells), None);
    };
    for (index, name) in PHASES.into_iter().enumerate() {
        line(name, &|timings| timings.phases[index].mean());
    }
    line("The whole step", &|timings| {
        timings.rollouts.mean() * 1000.0 / 3.0
    });
    line("Its standard error", &|timings| {
        timings.rollouts.standard_error() * 1000.0 / 3.0
    });
    line("Over the floor, %", &|timings| {
        (timings.rollouts.mean() / columns[0].1.rollouts.mean() - 1.0) * 100.0
    });
}
