//! Handing pods back to their nodes, or to another set.

use e2e::process::Run;
use e2e::scene::Scene;
use e2e::web::Web;
use e2e::{image, stays, wait_until};
use installer_api::protocol::names::{MANIFEST_DIR, RESOURCE_DIR};
use serde_json::json;

use crate::adoption::{ByHand, with_image};
use crate::files::on_node;
use crate::node_root::visible;

crate::scenarios! {
    Alone a_complete_uninstall_leaves_the_pods_running_and_nothing_else,
    Kubelets the_originals_are_restored_one_at_a_time_after_a_warning,
    Kubelets a_node_moves_from_one_set_to_another,
    Kubelets a_released_pod_is_adopted_again_with_no_restart,
}

/// The steps in docs/leaving.md.
fn a_complete_uninstall_leaves_the_pods_running_and_nothing_else(scene: &Scene) {
    let (cluster, system) = (scene.cluster, Scene::new(scene.cluster, "kube-system"));
    let mut manifests = cluster.command("installer-controller");
    let manifests = manifests
        .args([
            "manifests",
            "-n",
            "kube-system",
            "--image",
            image::INSTALLER,
        ])
        .run()
        .ok();
    system.apply(&manifests);

    let adopted = ByHand::on(&system, "adopted", &[0, 1, 2]);
    adopted.containers(&[0, 1, 2]);
    system.apply(&system.kubectl(&["staticpod", "adopt", "adopted"]).ok());
    let written = ByHand(Web::new(&system, "written"));
    written
        .0
        .create(json!({"startupMonitor": true, "deletionPolicy": "Remove"}));
    for ByHand(web) in [&adopted, &written] {
        web.await_revision(1);
    }
    let containers = || [&adopted, &written].map(|pod| pod.containers(&[0, 1, 2]));
    let before = containers();

    for name in ["adopted", "written"] {
        system.kubectl(&["staticpod", "release", name]).ok();
    }
    cluster
        .command("kubectl")
        .args(["delete", "-f", "-"])
        .run_with_input(manifests.as_bytes())
        .ok();
    wait_until("nothing but the six mirror pods", || {
        system.names("pods").len() == 6
    });
    stays("the same containers", 3, || {
        containers() == before && written.0.pages() == ["one"; 3]
    });
    assert!(
        system.kube.get("/api/v1/namespaces/kube-system")["metadata"]["deletionTimestamp"]
            .is_null()
    );
    for node in &cluster.nodes {
        assert_eq!(
            visible(&cluster.on_node(node, MANIFEST_DIR)),
            ["kube-system-adopted.manifest", "written-pod.yaml"]
        );
        assert_eq!(
            visible(&cluster.on_node(node, RESOURCE_DIR)),
            ["kube-system_written"]
        );
    }
    assert_eq!(
        std::fs::read_dir(written.0.directory(0)).unwrap().count(),
        1
    );
}

fn the_originals_are_restored_one_at_a_time_after_a_warning(scene: &Scene) {
    let _controller = scene.controller();
    let pod = ByHand::on(scene, &scene.namespace, &[0, 1]);
    let web = &pod.0;
    pod.containers(&[0, 1]);
    pod.adopt();
    web.await_revision(1);
    pod.set_image(image::WEB_2);
    web.await_revision(2);

    let warning = with_image(scene, &["release", &web.name, "--restore"]).fails_with("add --yes");
    assert!(
        warning.contains("node-1: restoring drops the changes to spec.containers[0].image"),
        "{warning}"
    );
    assert_ne!(pod.text(0), pod.manifest(0));

    std::thread::scope(|scope| {
        let release =
            scope.spawn(|| with_image(scene, &["release", &web.name, "--restore", "--yes"]).ok());
        wait_until("the second node's turn", || pod.text(1) == pod.manifest(1));
        let first = web.mirror(0);
        assert!(
            first["spec"]["containers"][0]["image"] == image::WEB
                && first["status"]["containerStatuses"][0]["ready"] == true
        );
        release.join().unwrap();
    });
    for index in [0, 1] {
        assert!(
            pod.text(index) == pod.manifest(index)
                && web.page(index).is_some()
                && !web.directory(index).exists()
        );
    }
    wait_until("the set to go", || scene.kube.get(&web.path()).is_null());
}

fn a_node_moves_from_one_set_to_another(scene: &Scene) {
    let _controller = scene.controller();
    let shared = |mut spec: serde_json::Value| {
        spec["manifestName"] = format!("{}.yaml", scene.namespace).into();
        spec["backoff"] = json!({"initial": "2s", "factor": 1});
        spec
    };
    let both = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["node-0", "node-1"]}]});
    let old = Web::new(scene, &scene.namespace);
    let with_port = |web: &Web| {
        let mut container = web.container(0);
        container["ports"] = json!([{"containerPort": web.port}]);
        json!({"spec": {"containers": [container]}})
    };
    old.create(shared(
        json!({"startupMonitor": true, "template": with_port(&old)}),
    ));
    old.await_revision(1);
    let new = Web {
        name: format!("{}-new", scene.namespace),
        ..old.clone()
    };
    new.publish("two");
    scene.kube.apply(&new.set(shared(
        json!({"nodeSelector": on_node(2), "template": with_port(&new)}),
    )));
    new.await_degraded(
        "ManifestConflict",
        "take the node out of that set's selector",
    );

    old.patch(json!({"nodeSelector": both}));
    new.await_revision(1);
    assert_eq!(old.pages(), ["one", "one", "two"]);
    let monitor = Web {
        name: format!("{}-startup-monitor", old.name),
        ..old.clone()
    };
    assert!(monitor.manifest(0).exists() && !monitor.manifest(2).exists());

    old.patch(
        json!({"nodeSelector": {"matchExpressions": null, "matchLabels": {"absent": "label"}}}),
    );
    new.patch(json!({"nodeSelector": {"matchLabels": null, "matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}}));
    wait_until("the old set's last nodes to move", || {
        new.pages() == ["two"; 3]
    });
}

fn a_released_pod_is_adopted_again_with_no_restart(scene: &Scene) {
    let _controller = scene.controller();
    let pod = ByHand::on(scene, &scene.namespace, &[0]);
    let web = &pod.0;
    pod.containers(&[0]);
    pod.adopt();
    web.await_revision(1);
    pod.set_image(image::WEB_2);
    web.await_revision(2);
    let before = (pod.containers(&[0]), pod.text(0));

    scene.kubectl(&["staticpod", "release", &web.name]).ok();
    wait_until("the set to go", || scene.kube.get(&web.path()).is_null());
    pod.adopt();
    web.await_revision(1);
    assert_eq!((pod.containers(&[0]), pod.text(0)), before);

    pod.set_image(image::WEB);
    web.await_revision(2);
    with_image(scene, &["release", &web.name, "--restore", "--yes"]).ok();
    assert_eq!(pod.text(0), before.1);
    assert_eq!(
        web.mirror(0)["spec"]["containers"][0]["image"],
        image::WEB_2
    );
}
