//! What the kubelet itself needs for one node's step, with no controller.

use std::time::Duration;

use e2e::scene::Scene;
use e2e::wait_until;
use e2e::web::Web;
use installer_api::manifest::items;
use serde_json::json;

use crate::figures::{Samples, milliseconds};

/// Milliseconds to start a one-shot pod, and from a manifest's rename to its mirror pod being Ready.
pub fn measure(scene: &Scene, rounds: i32) -> (Samples, Samples) {
    let web = Web::new(scene, "floor");
    let folder = scene.cluster.on_node("node-0", "/var/lib/floor");
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join("index.html"), "floor").unwrap();
    let volumes = json!([{ "name": "config", "hostPath": { "path": "/var/lib/floor" } }]);
    let start = |round: i32| {
        let mut container = web.container(0);
        (container["command"], container["readinessProbe"]) =
            (json!(["sh", "-c", format!("echo > /config/{round}")]), json!(null));
        let spec = json!({ "nodeName": "node-0", "hostNetwork": true, "restartPolicy": "Never", "containers": [container], "volumes": volumes });
        milliseconds(|| {
            scene.put("Pod", &format!("one-shot-{round}"), json!({ "spec": spec }));
            while !folder.join(round.to_string()).exists() {
                std::thread::sleep(Duration::from_millis(2));
            }
        })
    };
    let pods = scene.kube.record("v1", "Pod", Some(&scene.namespace));
    let replace = |round: i32| {
        let metadata =
            json!({ "name": "floor", "namespace": scene.namespace, "labels": { "round": round.to_string() } });
        let spec = json!({ "hostNetwork": true, "containers": [web.container(0)], "volumes": volumes });
        let staged = web.manifest(0).with_file_name(".floor");
        std::fs::write(
            &staged,
            json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec }).to_string(),
        )
        .unwrap();
        let (began, is_new) =
            (std::time::Instant::now(), |pod: &serde_json::Value| pod["metadata"]["labels"] == metadata["labels"]);
        std::fs::rename(staged, web.manifest(0)).unwrap();
        while !is_new(&web.mirror(0)) {
            let touch = json!({ "metadata": { "annotations": { "touch": format!("{:?}", began.elapsed()) } } });
            scene.kube.try_merge(&scene.path("pods/floor-node-0"), &touch).ok();
            std::thread::sleep(Duration::from_millis(100));
        }
        let is_ready = |pod: &serde_json::Value| {
            items(&pod["status"]["conditions"])
                .iter()
                .any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
        };
        let ready_at = || pods.timed().into_iter().find(|(_, pod)| is_new(pod) && is_ready(pod)).map(|(at, _)| at);
        wait_until("the mirror pod", || ready_at().is_some());
        (ready_at().unwrap() - began).as_secs_f64() * 1000.0
    };
    // The kubelet works in ticks of one and two seconds, so the rounds are spread over those.
    let step = |round: i32| {
        std::thread::sleep(Duration::from_millis(u64::from(round.unsigned_abs()) * 770 % 2000));
        (start(round), replace(round))
    };
    replace(0);
    let samples: (Vec<f64>, Vec<f64>) = (1..=rounds).map(step).unzip();
    std::fs::remove_file(web.manifest(0)).unwrap();
    (Samples(samples.0), Samples(samples.1))
}
