//! The node's binary alone, against the real API server, with every fsync.

use std::path::Path;
use std::process::Command;

use e2e::cluster::Cluster;
use e2e::scene::Scene;
use installer_api::manifest::items;
use serde_json::{Value, json};

use crate::figures::{Samples, header, measure, milliseconds, row};

/// Stores a conformance case's inputs `times` over, and gives the installer's flags for them.
fn prepare(scene: &Scene, case: &str, times: usize, drop_flag: &str) -> Vec<String> {
    let read = |name: &str| {
        std::fs::read_to_string(
            e2e::tools::workspace()
                .join("e2e/fixtures/conformance")
                .join(case)
                .join(name),
        )
        .unwrap()
    };
    let objects: Value = serde_json::from_str(&read("objects.json")).unwrap();
    let prefix = |copy: usize| {
        if copy == 0 {
            String::new()
        } else {
            format!("x{copy}-")
        }
    };
    for object in items(&objects["items"])
        .iter()
        .filter(|object| object["kind"] == "ConfigMap" || object["kind"] == "Secret")
    {
        for copy in 0..times {
            scene.put(
                object["kind"].as_str().unwrap(),
                &(prefix(copy) + e2e::kube::name_of(object)),
                object.clone(),
            )
        }
    }
    let mut flags = vec![
        format!("--namespace={}", scene.namespace),
        format!("--kubeconfig={}", scene.cluster.admin_config().display()),
    ];
    for (flag, value) in read("args")
        .lines()
        .filter(|line| {
            !line.starts_with("--namespace")
                && !drop_flag.split(' ').any(|dropped| dropped == *line)
        })
        .filter_map(|line| line.split_once('='))
    {
        let copies = if flag.ends_with("configmaps") || flag.ends_with("secrets") {
            times
        } else {
            1
        };
        flags.extend((0..copies).map(|copy| format!("{flag}={}{value}", prefix(copy))));
    }
    let revision = flags
        .iter()
        .find_map(|flag| flag.strip_prefix("--revision="))
        .unwrap();
    let spec = json!({ "nodeName": "node-0", "containers": [{ "name": "installer", "image": e2e::image::WEB }], "terminationGracePeriodSeconds": 0 });
    scene.put(
        "Pod",
        &format!("installer-{revision}-node-0"),
        json!({ "metadata": { "labels": { "app": "installer" } }, "spec": spec }),
    );
    flags
}

pub fn run(cluster: &'static Cluster, library_go: Option<&Path>) {
    header(
        &["Install", "Ours", "library-go without its sleep", "Ratio"]
            [..if library_go.is_some() { 4 } else { 2 }],
    );
    let cases = [
        (
            "Two inputs",
            "plain",
            1,
            "--configmaps=nothing --secrets=login",
            9,
        ),
        ("kube-apiserver's size", "apiserver-sized", 1, "", 3),
        ("Ten times that", "apiserver-sized", 10, "", 1),
    ];
    for (index, (name, case, times, dropped, peer_runs)) in cases.into_iter().enumerate() {
        let scene = Scene::new(cluster, &format!("install-{index}"));
        let flags = prepare(&scene, case, times, dropped);
        let pod = scene.names("pods").remove(0);
        let time = |binary: &Path, verb: &str, runs: usize| {
            let once = |run| {
                let root = scene.dir.join(format!("{verb}-{run}"));
                let flags = flags
                    .iter()
                    .map(|flag| flag.replace("@ROOT@", root.to_str().unwrap()));
                measure(
                    Command::new(binary)
                        .arg(verb)
                        .args(flags)
                        .env("NODE_NAME", "node-0")
                        .env("POD_NAME", &pod),
                )
            };
            let (times, peaks) = (0..runs).map(once).unzip();
            (Samples(times), Samples(peaks))
        };
        let (ours, theirs) = (
            time("installer-cli".as_ref(), "installer", 9),
            library_go.map(|binary| time(binary, "installer-nosleep", peer_runs)),
        );
        row(
            &format!("{name}, ms"),
            &[&ours.0],
            theirs.as_ref().map(|theirs| &theirs.0),
        );
        row(
            &format!("{name}, peak MiB"),
            &[&ours.1],
            theirs.as_ref().map(|theirs| &theirs.1),
        );
        if times == 10 {
            others(&scene);
        }
    }
}

/// The other verbs, on the nine large installs that were just made.
fn others(scene: &Scene) {
    header(&["On ten times kube-apiserver's files", "ms"]);
    let each = |verb: &str| -> Samples {
        let once = |run| {
            let root = scene.dir.join(format!("installer-{run}"));
            let mut command = Command::new("installer-cli");
            command
                .args(verb.split(' '))
                .arg("--resource-dir")
                .arg(root.join("resources"));
            measure(
                command
                    .arg("--pod-manifest-dir")
                    .arg(root.join(if verb == "inspect" {
                        "manifests"
                    } else {
                        "none"
                    })),
            )
            .0
        };
        (0..9).map(once).collect()
    };
    row("inspect", &[&each("inspect")], None);
    row(
        "prune, one revision",
        &[&each(
            "prune --max-eligible-revision=9 --static-pod-name=hub-pod",
        )],
        None,
    );

    let (directory, mut command) = (scene.dir.join("synced"), Command::new("installer-cli"));
    command.args([
        "cert-syncer",
        "-n",
        &scene.namespace,
        &format!("--secrets={}", scene.names("secrets").join(",")),
        "--optional-secrets=pair",
    ]);
    let _syncer = scene.spawn(
        command
            .arg("--kubeconfig")
            .arg(&scene.kubeconfig)
            .arg("--destination-dir")
            .arg(&directory),
    );
    let rotate = |serial: u8| {
        milliseconds(|| {
            scene.secret("pair", &[("key", &[serial])]);
            while std::fs::read(directory.join("secrets/pair/key")).ok() != Some(vec![serial]) {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        })
    };
    row(
        "cert-syncer, from its start to a full directory",
        &[&Samples(vec![rotate(0)])],
        None,
    );
    std::thread::sleep(std::time::Duration::from_secs(1));
    row(
        "cert-syncer, from a Secret's change to its file",
        &[&(1..10).map(rotate).collect()],
        None,
    );
}
