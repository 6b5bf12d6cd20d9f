//! What a node can do about the kubelet's wait by itself, with no API server and so no mirror pod.

use std::time::{Duration, Instant};

use e2e::cluster::Cluster;
use e2e::web::Web;
use serde_json::{Value, json};

use crate::figures::{Samples, header};
use crate::floor;
use crate::phases::outage_during;
use crate::subject::lasting_scene;

/// Longer than the kubelet's wait and its next full reading of the directory.
const LIMIT: Duration = Duration::from_secs(40);
const NODES: [usize; 3] = [0, 1, 2];

/// One change of the pod's command.
struct Change {
    name: &'static str,
    has_fixed_uid: bool,
    /// How often an annotation in the file is rewritten, until the new pod serves.
    rewrite_every: Option<Duration>,
    /// How long the new pod takes to listen.
    start_seconds: u32,
}

const fn change(
    name: &'static str,
    has_fixed_uid: bool,
    rewrite_millis: u64,
    start_seconds: u32,
) -> Change {
    let rewrite_every = if rewrite_millis == 0 {
        None
    } else {
        Some(Duration::from_millis(rewrite_millis))
    };
    Change {
        name,
        has_fixed_uid,
        rewrite_every,
        start_seconds,
    }
}

/// Each follows on the one before.
const CHANGES: [Change; 7] = [
    change("A rename alone", false, 0, 0),
    change(
        "With a fixed UID, and an annotation rewritten every 0.25 s",
        true,
        250,
        0,
    ),
    change("Then an edit of the command, by hand", true, 0, 0),
    change("Then dropping that UID", false, 0, 0),
    change(
        "With no UID, and an annotation rewritten every 2 s",
        false,
        2000,
        0,
    ),
    change(
        "The same, for a pod that takes 3 s to listen",
        false,
        2000,
        3,
    ),
    change("A rename alone, for that pod", false, 0, 3),
];

/// The pod serves its `serial`.
fn manifest(web: &Web, node: usize, serial: usize, change: &Change) -> Value {
    let mut pod = floor::manifest(web, node, 0);
    let script = format!(
        "trap exit TERM; mkdir /own; echo -n {serial} > /own/index.html; (sleep {}; httpd -f -p {} -h /own) & wait",
        change.start_seconds, web.port
    );
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
    pod["metadata"]["uid"] = json!(change.has_fixed_uid.then(|| format!("fixed-{node}")));
    pod
}

/// Says whether the new pod came to serve.
fn apply(web: &Web, node: usize, serial: usize, change: &Change) -> bool {
    let (mut pod, began) = (manifest(web, node, serial, change), Instant::now());
    let mut next_write = Some(began);
    while began.elapsed() < LIMIT && web.page(node) != Some(serial.to_string()) {
        if next_write.is_some_and(|due| due <= Instant::now()) {
            pod["metadata"]["annotations"] = json!({ "written": chrono::Utc::now() });
            std::fs::rename(floor::stage(web, node, &pod), web.manifest(node)).unwrap();
            next_write = change
                .rewrite_every
                .map(|interval| Instant::now() + interval);
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    began.elapsed() < LIMIT
}

/// It stops the API server, so it comes last.
pub fn run(cluster: &'static Cluster) {
    let web = &Web::new(lasting_scene(cluster, "unwoken"), "unwoken");
    let everywhere = |serial: usize, change: &Change| {
        std::thread::scope(|scope| {
            NODES
                .map(|node| scope.spawn(move || apply(web, node, serial, change)))
                .map(|node| node.join().unwrap())
        })
    };
    assert_eq!(everywhere(0, &CHANGES[0]), [true; 3]);
    cluster.control_plane.stop("kube-apiserver");
    header(&[
        "With no API server",
        &format!("Nodes of 3 that ran the new pod within {LIMIT:?}"),
        "Their outage, s",
    ]);
    for (index, change) in CHANGES.iter().enumerate() {
        std::thread::sleep(Duration::from_secs(5));
        let (served, outages) = outage_during(web, &NODES, || {
            let served = everywhere(index + 1, change);
            std::thread::sleep(Duration::from_millis(100));
            served
        });
        let ended = outages
            .iter()
            .zip(served)
            .filter(|(_, has_served)| *has_served);
        let seconds: Samples = ended
            .map(|([down, up], _)| (*up - *down).as_secs_f64())
            .collect();
        println!("|{}|{}|{seconds}|", change.name, seconds.0.len());
    }
}
