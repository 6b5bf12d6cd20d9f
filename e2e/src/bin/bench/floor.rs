//! The least that the kubelet needs for a rollout: a client that knows everything, and does no work.

use std::time::{Duration, Instant};

use e2e::kube::History;
use e2e::web::Web;
use serde_json::{Value, json};

use crate::phases::is_ready_at;

const PAGES: &str = "/var/lib/floor";
const TOUCH_INTERVAL: Duration = Duration::from_millis(50);

/// The web server as a static pod with no controller.
pub fn manifest(web: &Web, node: usize, revision: i32) -> Value {
    let directory = web
        .scene
        .cluster
        .on_node(&web.scene.cluster.nodes[node], PAGES);
    std::fs::create_dir_all(&directory).unwrap();
    std::fs::write(directory.join("index.html"), "floor").unwrap();
    let labels = json!({ "revision": revision.to_string() });
    let volumes = json!([{ "name": "config", "hostPath": { "path": PAGES } }]);
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": { "name": web.name, "namespace": web.scene.namespace, "labels": labels },
        "spec": { "hostNetwork": true, "containers": [web.container(0)], "volumes": volumes },
    })
}

/// Writes `pod` beside the node's manifest, under a name that the kubelet ignores.
pub fn stage(web: &Web, node: usize, pod: &Value) -> std::path::PathBuf {
    let staged = web.manifest(node).with_file_name(format!(".{}", web.name));
    std::fs::write(&staged, pod.to_string()).unwrap();
    staged
}

/// On each node in turn, a one-shot pod renames the manifest, and the stale mirror pod is annotated until
/// it is replaced. Gives the time when the last is Ready.
pub fn roll(web: &Web, pods: &History, revision: i32) -> Instant {
    let step = |node: usize| {
        let (stale, staged) = (
            web.mirror(node),
            stage(web, node, &manifest(web, node, revision)),
        );
        web.scene.put(
            "Pod",
            &format!("installer-{revision}-node-{node}"),
            one_shot(web, node),
        );
        let annotate = || {
            let metadata = json!({ "uid": stale["metadata"]["uid"], "annotations": { "wake": chrono::Utc::now() } });
            let path = web.scene.path(&format!("pods/{}-node-{node}", web.name));
            let refusal = (!staged.exists()).then(|| {
                web.scene
                    .kube
                    .try_merge(&path, &json!({ "metadata": metadata }))
                    .err()
            });
            // Any refusal but for a pod that is gone or new would end the annotations early, and raise the floor.
            refusal
                .flatten()
                .inspect(|error| assert!(matches!(error.code(), Some(404 | 409 | 422)), "{error}"))
                .is_none()
        };
        let began = Instant::now();
        while !stale.is_null() && began.elapsed() < e2e::PATIENCE && annotate() {
            std::thread::sleep(TOUCH_INTERVAL);
        }
        loop {
            if let Some(at) = pods.first(|pod| is_ready_at(pod, node, revision)) {
                return at;
            }
            assert!(
                began.elapsed() < e2e::PATIENCE,
                "the pod never became Ready"
            );
            std::thread::sleep(Duration::from_millis(2));
        }
    };
    [0, 1, 2].map(step)[2]
}

fn one_shot(web: &Web, node: usize) -> Value {
    let (directory, name) = (installer_api::protocol::names::MANIFEST_DIR, &web.name);
    let container = json!({
        "name": "installer", "image": e2e::image::WEB,
        "command": ["busybox", "mv", format!("{directory}/.{name}"), format!("{directory}/{name}-pod.yaml")],
        "volumeMounts": [{ "name": "manifests", "mountPath": directory }],
    });
    json!({ "spec": {
        "nodeName": web.scene.cluster.nodes[node], "hostNetwork": true, "restartPolicy": "Never",
        "containers": [container], "volumes": [{ "name": "manifests", "hostPath": { "path": directory } }],
    } })
}
