//! Objects that the API server or the controller cannot read.

use e2e::openshift::OpenShift;
use e2e::scene::Scene;
use e2e::web::Web;
use e2e::{image, stays, wait_until};
use installer_api::resource::OperatorKind;
use serde_json::json;

crate::scenarios! {
    Alone a_secret_that_cannot_be_decrypted_stops_no_rollout,
    Alone a_status_that_cannot_be_read_is_reported_and_left_alone,
}

fn a_secret_that_cannot_be_decrypted_stops_no_rollout(scene: &Scene) {
    let cluster = scene.cluster;
    let controller = scene.controller();
    let web = Web::new(scene, &scene.namespace);
    let volumes = json!([{"name": "config", "secret": {"secretName": "page"}}]);
    scene.secret("page", &[("index.html", b"one")]);
    web.create(
        json!({"template": {"spec": {"volumes": volumes, "terminationGracePeriodSeconds": 1}}}),
    );
    web.await_revision(1);
    drop(controller);
    let key = format!("/registry/secrets/{}/lost", scene.namespace);
    cluster.put_in_etcd(&key, b"k8s:enc:aescbc:v1:retired-key:0123456789abcdef");
    wait_until("listing Secrets to fail", || {
        scene
            .kube
            .try_get(&scene.path("secrets?limit=200"))
            .is_err()
    });

    let _controller = scene.controller();
    scene.secret("page", &[("index.html", b"two")]);
    web.await_revision(2);
    assert_eq!(web.pages(), ["two"; 3]);
    web.await_degraded("WatchFailed", "/secrets");

    scene.secret("page", &[("other.html", b"")]);
    web.await_node(0, "the broken pod", |node| {
        node.target() == Some(3) && node.not_ready
    });
    web.patch(json!({"progressDeadlineSeconds": 20}));
    web.await_node(0, "the fallback", |node| {
        node.last_fallback_count == Some(1) && !node.not_ready
    });
    web.patch(json!({"progressDeadlineSeconds": 300}));
    scene
        .kubectl(&["staticpod", "undo", &web.name, "--to-revision=1"])
        .ok();
    web.await_revision(4);
    assert_eq!(web.pages(), ["one"; 3]);

    cluster.delete_from_etcd(&key);
    wait_until("Degraded to clear", || {
        !web.status().is_condition_true("Degraded")
    });
}

fn a_status_that_cannot_be_read_is_reported_and_left_alone(scene: &Scene) {
    let operator = OpenShift::create(
        Web::new(scene, &scene.namespace),
        OperatorKind::KubeScheduler,
    );
    let _controller = scene.spawn(&mut operator.command("1", image::WEB));
    operator.await_revision(1);
    wait_until("the ClusterOperator", || {
        !operator.cluster_operator()["status"].is_null()
    });
    let uid = operator.cluster_operator()["metadata"]["uid"].clone();
    let set_count = |count: i64| {
        let patch = json!([{"op": "add", "path": "/status/nodeStatuses/0/lastFailedCount", "value": count}]).to_string();
        scene
            .kubectl(&[
                "patch",
                "kubescheduler/cluster",
                "--subresource=status",
                "--type=json",
                "-p",
                &patch,
            ])
            .ok();
    };

    set_count(1 << 40);
    scene.await_event("UnreadableStatus", "cluster is left alone");
    let stored = scene.kube.get(&operator.path());
    operator.web.publish("two");
    stays("nothing is deleted or written", 3, || {
        operator.cluster_operator()["metadata"]["uid"] == uid
            && scene.kube.get(&operator.path()) == stored
    });
    set_count(0);
    operator.await_revision(2);
}
