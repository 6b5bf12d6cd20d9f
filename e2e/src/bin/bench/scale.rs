//! Many nodes, sets, objects and revisions, on simulated nodes.

use std::time::{Duration, Instant};

use e2e::cluster::{Cluster, free_port, http_get};
use e2e::kube::RUNTIME;
use e2e::process::{Process, shell};
use e2e::scene::Scene;
use e2e::web::Web;
use futures::StreamExt;
use serde_json::{Value, json};

use crate::figures::{Samples, cpu_milliseconds, header, is_from, measure, memory, milliseconds, row};

fn first_nodes(cluster: &Cluster, count: usize) -> Value {
    let label = format!("first-{count}");
    cluster.nodes[..count].iter().for_each(|node| {
        drop(cluster.kube.merge(&format!("/api/v1/nodes/{node}"), &json!({ "metadata": { "labels": { &label: "" } } })))
    });
    json!({ "nodeSelector": { "matchLabels": { label: "" } }, "maxUnavailable": "10%" })
}

fn await_revision(web: &Web, revision: i32) {
    let began = Instant::now();
    while !Some(web.status()).is_some_and(|status| {
        status.latest() == Some(revision) && status.updated_nodes == status.nodes && !status.holds("Progressing")
    }) {
        assert!(began.elapsed() < Duration::from_secs(1800), "revision {revision} is stuck");
        std::thread::sleep((began.elapsed() / 50).clamp(Duration::from_millis(10), Duration::from_secs(1)));
    }
}

/// Changes every set's ConfigMap, and prints what each node's step cost.
fn roll(name: &str, sets: &[Web], controller: &Process, revision: i32) {
    let cluster = sets[0].scene.cluster;
    let (mark, cpu) = (cluster.audit_mark(), cpu_milliseconds(controller.id()));
    let time = milliseconds(|| {
        sets.iter().for_each(|web| web.publish(&revision.to_string()));
        sets.iter().for_each(|web| await_revision(web, revision));
    });
    let steps = f64::from(sets.iter().filter_map(|web| web.status().nodes).sum::<i32>());
    let requests = cluster.requests_since(mark).iter().filter(|request| is_from(request, "installer-")).count() as f64;
    let figures = [
        time / 1000.0,
        requests / steps,
        (cpu_milliseconds(controller.id()) - cpu) / steps,
        memory(controller.id(), "VmHWM").unwrap(),
    ];
    row(name, &figures.map(|figure| Samples(vec![figure])).each_ref(), None);
}

pub fn run(cluster: &'static Cluster) {
    header(&["One change", "s", "Requests per node", "Controller CPU per node, ms", "Controller's peak MiB"]);
    let mut notes = Vec::new();
    let few = first_nodes(cluster, 3);
    let start = |scene: &'static Scene, sets: usize, spec: &Value| {
        let address = format!("127.0.0.1:{}", free_port());
        let controller = scene.spawn(scene.controller_command(&scene.kubeconfig).args(["--listen", &address]));
        let sets: Vec<Web> = (0..sets).map(|index| Web::new(scene, &format!("{}-{index}", scene.namespace))).collect();
        sets.iter().for_each(|web| web.create(spec.clone()));
        sets.iter().for_each(|web| await_revision(web, 1));
        (controller, sets, address)
    };
    let scene = |name: &str| &*Box::leak(Box::new(Scene::new(cluster, name)));

    let (controller, sets, _) = start(scene("three"), 1, &few);
    roll("3 nodes", &sets, &controller, 2);
    drop(controller);
    let (controller, sets, _) = start(scene("history"), 1, &first_nodes(cluster, 1));
    notes.push(many_revisions(&sets[0], &controller));
    drop(controller);
    let (controller, sets, _) = start(scene("sets"), 50, &few);
    roll("50 sets of 3 nodes", &sets, &controller, 2);
    drop(controller);
    for count in [100, cluster.nodes.len()].into_iter().filter(|count| *count <= cluster.nodes.len()) {
        let (controller, sets, _) = start(scene(&format!("nodes-{count}")), 1, &first_nodes(cluster, count));
        roll(&format!("{count} nodes"), &sets, &controller, 2);
        drop(controller);
        notes.push(commands(&sets[0], count));
    }
    let crowded = scene("crowded");
    let (controller, sets, address) = start(crowded, 1, &few);
    let reconciles = || {
        http_get(&address, "/metrics")
            .unwrap()
            .lines()
            .find_map(|line| line.strip_prefix("staticpod_reconciles_total ")?.parse::<u64>().ok())
            .unwrap()
    };
    std::thread::sleep(Duration::from_secs(2));
    let before = reconciles();
    crowd(crowded);
    notes.push(format!(
        "10,000 unrelated objects and a heartbeat from every node cost {} reconciles.",
        reconciles() - before
    ));
    drop(controller);
    let restarted = crowded.controller();
    roll("3 nodes beside 10,000 objects, start-up included", &sets, &restarted, 2);
    roll("The same, once it has started", &sets, &restarted, 3);
    println!("\n{}", notes.join("\n"));
}

fn crowd(scene: &Scene) {
    let api = &scene.kube.0;
    let create = |index: usize| async move {
        let metadata = json!({ "name": format!("unrelated-{index}") });
        let (plural, object) = match index % 3 {
            0 => (
                "pods",
                json!({ "metadata": metadata, "spec": { "nodeName": "node-0", "containers": [{ "name": "a", "image": "a" }] } }),
            ),
            1 => ("configmaps", json!({ "metadata": metadata, "data": { "key": "x".repeat(2000) } })),
            _ => ("secrets", json!({ "metadata": metadata, "stringData": { "key": "x".repeat(2000) } })),
        };
        api.create::<Value>(&scene.path(plural), &object).await.unwrap();
    };
    RUNTIME.block_on(futures::stream::iter(0..10_000).for_each_concurrent(8, create));
    let heartbeat = json!({ "status": { "conditions": [{ "type": "Ready", "status": "True", "lastHeartbeatTime": "2030-01-01T00:00:00Z" }] } });
    scene
        .cluster
        .nodes
        .iter()
        .for_each(|node| drop(scene.kube.merge(&format!("/api/v1/nodes/{node}/status"), &heartbeat)));
}

fn many_revisions(web: &Web, controller: &Process) -> String {
    let sizes = |through: std::ops::RangeInclusive<i32>| {
        for revision in through {
            web.publish(&revision.to_string());
            await_revision(web, revision);
        }
        std::thread::sleep(Duration::from_secs(3));
        let objects = web.scene.names("configmaps").len() + web.scene.names("pods").len();
        let files = shell(&format!("find {} | wc -l", web.folder(0).display()));
        format!(
            "{:.1} MiB, {objects} API objects and {} paths on the node",
            memory(controller.id(), "VmRSS").unwrap(),
            files.trim()
        )
    };
    format!("After 20 revisions: {}. After 500: {}.", sizes(2..=20), sizes(21..=500))
}

fn commands(web: &Web, count: usize) -> String {
    let scene = web.scene;
    let start_up = milliseconds(|| {
        let address = format!("127.0.0.1:{}", free_port());
        let _controller = scene.spawn(scene.controller_command(&scene.kubeconfig).args(["--listen", &address]));
        e2e::wait_until("the controller", || http_get(&address, "/readyz").is_some());
    });
    let time = |verb: &str| {
        let target = if verb == "adopt" { web.manifest(0).display().to_string() } else { web.name.clone() };
        let once = |_| {
            measure(scene.cluster.command("kubectl-staticpod").args(verb.split(' ')).args([
                &target,
                "-n",
                &scene.namespace,
            ]))
            .0
        };
        format!("{verb} {:.0}", (0..5).map(once).collect::<Samples>().median())
    };
    let times =
        ["status", "history", "diff", "adopt", "pause", "undo --to-revision=1", "restart", "retry", "resume"].map(time);
    format!(
        "With {count} nodes the controller is ready in {start_up:.0} ms, and the plugin takes, in ms: {}.",
        times.join(", ")
    )
}
