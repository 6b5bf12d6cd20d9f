//! What the canary and the debounce cost, and what a bad release costs with them. Sets have their defaults.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use chrono::Utc;
use e2e::cluster::Cluster;
use e2e::kube::{History, name_of};
use e2e::process::Run;
use e2e::web::Web;
use e2e::{wait_for, wait_until};
use installer_api::Time;
use serde_json::{Value, json};

use crate::figures::{Samples, header, row};
use crate::rollout::settle;
use crate::subject::{Mode, Subject, lasting_scene};

/// How often each of the slow cases is run.
const SLOW_ROUNDS: i32 = 3;

pub fn run(cluster: &'static Cluster, rounds: i32) {
    header(&["Releases on three nodes", "Figure"]);
    let line = |name: &str, samples: Samples| row(name, &[&samples], None);
    line(
        "One ConfigMap change with the soak at 0, s",
        rollouts(cluster, "no-soak", json!({"soakSeconds": 0}), rounds),
    );
    line(
        "The same by default, s",
        rollouts(cluster, "soak", Value::Null, SLOW_ROUNDS),
    );
    line(
        "Revisions from one apply of six ConfigMaps",
        revisions_per_apply(cluster, rounds),
    );
    line(
        "Nodes that get a pod which crashes at 20 s",
        nodes_with_late_crash(cluster),
    );
    line(
        "From a bad flag's first exit to the old pod serving, s",
        rollbacks(cluster, false),
    );
    line(
        "The same by the startup monitor, with no controller, s",
        rollbacks(cluster, true),
    );
}

/// `null` takes out what the scenarios' usual set has in place of a default.
fn create(cluster: &'static Cluster, name: &str, mut spec: Value) -> Subject {
    spec["debounceSeconds"] = Value::Null;
    spec["canary"] = spec["canary"].take();
    Subject::create(lasting_scene(cluster, name), name, Mode::Run, &spec)
}

fn rollouts(cluster: &'static Cluster, name: &str, canary: Value, rounds: i32) -> Samples {
    let subject = create(cluster, name, json!({"canary": canary}));
    let (_controller, history) = (subject.start(), subject.record());
    subject.reached(&history, 1, 3);
    let roll = |revision: i32| {
        // A longer series of changes would make the input busy, and time the rate limit instead.
        if revision % 4 == 1 {
            std::thread::sleep(Duration::from_secs(16));
        }
        settle(revision);
        let began = Instant::now();
        subject.web.publish(&revision.to_string());
        (subject.reached(&history, revision, 3) - began).as_secs_f64()
    };
    (2..2 + rounds).map(roll).collect()
}

fn revisions_per_apply(cluster: &'static Cluster, rounds: i32) -> Samples {
    let names = ["a", "b", "c", "d", "e", "f"];
    let subject = create(cluster, "apply", json!({"paused": true}));
    let web = &subject.web;
    web.patch_pod(json!({"volumes": web.volumes(&names, &[])}));
    let _controller = subject.start();
    let apply = |round: i32| {
        let items = names.map(|name| {
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"key": round.to_string()}})
        });
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
        let before = web.status().latest();
        cluster
            .command("kubectl")
            .args(["apply", "-f", "-", "-n", &web.scene.namespace])
            .run_with_input(list.to_string().as_bytes())
            .ok();
        wait_until("a revision", || web.status().latest() > before);
        std::thread::sleep(Duration::from_secs(3));
        f64::from(web.status().latest().unwrap() - before.unwrap_or(0))
    };
    // Any more in a row would make the inputs busy.
    (0..rounds.min(4)).map(apply).collect()
}

fn record_pods(web: &Web) -> History {
    web.scene
        .kube
        .record("v1", "Pod", Some(&web.scene.namespace))
}

fn is_mirror_at(pod: &Value, revision: i32) -> bool {
    pod["metadata"]["annotations"]["kubernetes.io/config.mirror"].is_string()
        && pod["metadata"]["labels"]["revision"] == revision.to_string().as_str()
        && !name_of(pod).contains("startup-monitor")
}

fn nodes_with_late_crash(cluster: &'static Cluster) -> Samples {
    let subject = create(cluster, "late-crash", json!({}));
    let (web, _controller) = (&subject.web, subject.start());
    web.await_revision(1);
    let pods = record_pods(web);
    web.patch_pod(json!({"containers": [web.container_running("sleep 20; exit 1")]}));
    web.await_degraded("OperandFailedFallback", "exit code 1");
    let versions = pods.versions();
    let mirrors = versions.iter().filter(|pod| is_mirror_at(pod, 2));
    let names: BTreeSet<&str> = mirrors.map(name_of).collect();
    Samples(vec![names.len() as f64])
}

fn rollbacks(cluster: &'static Cluster, is_monitor_alone: bool) -> Samples {
    let name = format!("bad-flag-{is_monitor_alone}");
    let selector = json!({"matchLabels": {"kubernetes.io/hostname": "node-0"}});
    let spec = json!({"nodeSelector": selector, "startupMonitor": is_monitor_alone});
    let subject = create(cluster, &name, spec);
    let web = &subject.web;
    let mut controller = Some(subject.start());
    web.await_revision(1);

    let roll_back = |revision: i32| {
        let pods = record_pods(web);
        let mut container = web.container(0);
        container["command"] = json!(["httpd", format!("--no-such-flag-{revision}")]);
        web.patch_pod(json!({"containers": [container]}));
        let exited = wait_for("the first exit", || first_exit(&pods, revision));
        if is_monitor_alone {
            controller = None;
        }
        wait_until("the old pod", || web.page(0).is_some());
        let seconds = (Utc::now() - exited).as_seconds_f64();
        controller.get_or_insert_with(|| subject.start());
        web.await_degraded("OperandFailedFallback", &format!("revision {revision}"));
        seconds
    };
    (2..2 + SLOW_ROUNDS).map(roll_back).collect()
}

/// The kubelet rounds this time down to a second, so a figure that starts from it is never too low.
fn first_exit(pods: &History, revision: i32) -> Option<Time> {
    let versions = pods.versions();
    let mirrors = versions.iter().filter(|pod| is_mirror_at(pod, revision));
    let states = mirrors.flat_map(|pod| {
        ["state", "lastState"].map(|state| &pod["status"]["containerStatuses"][0][state])
    });
    states
        .filter_map(|state| state["terminated"]["finishedAt"].as_str()?.parse().ok())
        .min()
}
