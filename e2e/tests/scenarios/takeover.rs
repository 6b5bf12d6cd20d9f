//! Taking over from library-go.

use e2e::openshift::OpenShift;
use e2e::scene::Scene;
use e2e::web::Web;
use e2e::{image, wait_until};
use installer_api::manifest::items;
use installer_api::resource::OperatorKind;
use serde_json::{Value, json};

crate::scenarios! {
    Any what_library_go_left_mid_backoff_is_carried_on,
}

/// The fixture is what the real library-go left with node-0 at revision 2, and node-1 failing at it.
fn what_library_go_left_mid_backoff_is_carried_on(shared: &Scene) {
    let left: Value =
        serde_json::from_str(include_str!("../../fixtures/library-go-mid-backoff.json")).unwrap();
    let (cluster, scene) = (shared.cluster, Scene::new(shared.cluster, "takeover"));
    let operator = OpenShift::create(
        Web {
            scene: &scene,
            name: "takeover".into(),
            port: 19_999,
        },
        OperatorKind::KubeScheduler,
    );
    for object in items(&left["configMaps"]).iter() {
        scene.kube.apply(object);
    }
    for (path, text) in left["files"].as_object().unwrap().iter().rev() {
        std::fs::create_dir_all(cluster.dir.join(path).parent().unwrap()).unwrap();
        std::fs::write(cluster.dir.join(path), text.as_str().unwrap()).unwrap();
    }
    wait_until("library-go's pods", || {
        operator.web.pages() == ["two", "one", "one"]
            && (0..3).all(|index| !operator.web.mirror(index).is_null())
    });

    // The CRD refuses new entries that have revisions, so they are stored in two steps.
    let (mut status, failed_at) = (left["status"].clone(), chrono::Utc::now());
    let names: Vec<Value> = cluster
        .nodes
        .iter()
        .map(|node| json!({"nodeName": node}))
        .collect();
    for (entry, node) in status["nodeStatuses"]
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .zip(&cluster.nodes)
    {
        entry["nodeUID"] =
            scene.kube.get(&format!("/api/v1/nodes/{node}"))["metadata"]["uid"].clone();
    }
    status["nodeStatuses"][1]["lastFailedTime"] = json!(failed_at);
    for status in [json!({"nodeStatuses": names}), status] {
        scene.kube.merge(
            &format!("{}/status", operator.path()),
            &json!({"status": status}),
        );
    }
    let finished = operator.web.mirror(0)["metadata"]["uid"].clone();

    let _controller = scene.spawn(&mut operator.command("1", image::WEB));
    wait_until("the retry", || {
        !scene.get("pods/installer-2-retry-1-node-1").is_null()
    });
    assert!(
        (chrono::Utc::now() - failed_at).num_seconds() >= 15,
        "the backoff was cut short"
    );
    assert_eq!(operator.await_revision(2).latest(), Some(2));
    assert_eq!(operator.web.mirror(0)["metadata"]["uid"], finished);
    assert_eq!(
        scene.names("pods?labelSelector=app%3Dinstaller"),
        ["installer-2-node-2", "installer-2-retry-1-node-1"]
    );
    assert!(
        !operator.status().is_condition_true("NodeInstallerDegraded")
            && scene
                .events()
                .iter()
                .all(|event| !event.starts_with("ManifestOverwritten"))
    );
}
