//! Bad revisions and bad days: the budget, deadlines, fallback and the startup monitor.

use std::time::{Duration, Instant};

use e2e::process::Run;
use e2e::scene::Scene;
use e2e::web::Web;
use e2e::{image, stays, wait_until};
use installer_api::protocol::annotation;
use serde_json::{Value, json};

use crate::files::{on_node, revision_directories};

crate::scenarios! {
    Kubelets the_monitor_decides_on_the_node_and_falls_back,
    Kubelets a_crashing_pod_falls_back_and_no_other_node_is_tried,
    Any halt_leaves_the_pod_and_auto_halts_when_data_is_at_risk,
    Any s09_an_installer_is_withdrawn_when_another_node_fails,
    Any s10_the_next_node_waits_for_unbroken_readiness,
    Any s13_a_missing_image_stops_no_pod,
    Kubelets s24_an_old_pod_that_will_not_stop_is_named,
    Kubelets lowering_the_grace_period_does_not_fail_the_old_pod,
    Kubelets s27_a_refused_pod_is_retried,
    Kubelets an_installer_gives_way_when_a_peer_does_not_answer,
    Any a_percentage_pinning_and_removal,
    Alone s08_s14_a_dead_node_blocks_is_skipped_and_comes_back_empty,
    Alone s23_s29_an_api_outage_causes_no_fallback_and_no_early_success,
    Alone the_monitor_survives_a_reboot,
}

/// A set whose new pod has `seconds`, beyond one second of grace.
fn hurried(seconds: u32, mut spec: Value) -> Value {
    spec["progressDeadlineSeconds"] = seconds.into();
    spec["template"]["spec"]["terminationGracePeriodSeconds"] = 1.into();
    spec
}

/// The page of the node's running pod. Removing it makes the pod unready.
fn index_page(web: &Web, index: usize) -> std::path::PathBuf {
    web.config_dir(index).join("index.html")
}

fn a_crashing_pod_falls_back_and_no_other_node_is_tried(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::rolled_out(scene, hurried(300, json!({"maxUnavailable": 1})));
    let mut crashing = web.container(0);
    crashing["command"] = json!(["sh", "-c", "echo bad flag; exit 3"]);
    web.patch_pod(json!({"containers": [crashing]}));
    web.await_node(0, "the failure", |node| node.last_failed_count.is_some());
    web.patch(json!({"maxUnavailable": 3}));
    web.await_degraded("OperandFailedFallback", "exit code 3; it printed: bad flag");
    wait_until("the old pod", || web.pages() == ["one"; 3]);
    let node = web.node(0);
    assert_eq!(
        (
            node.current(),
            node.last_fallback_count,
            web.live(0).annotation(annotation::FALLBACK_FOR)
        ),
        (Some(1), Some(1), Some("2"))
    );
    assert_eq!(
        (node.next_retry_time.unwrap() - node.last_failed_time.unwrap()).num_minutes(),
        20
    );
    stays("no other node is tried, whatever the budget", 3, || {
        web.installers()
            .iter()
            .all(|name| name.starts_with("installer-1") || name.ends_with("node-0"))
    });

    web.patch(json!({"template": web.set(json!({}))["spec"]["template"]}));
    assert!(!web.await_revision(3).is_condition_true("Degraded"));
}

fn halt_leaves_the_pod_and_auto_halts_when_data_is_at_risk(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::rolled_out(
        scene,
        hurried(
            300,
            json!({"nodeSelector": on_node(0), "onFailure": "Halt"}),
        ),
    );
    let miss_deadline = |revision: i32| {
        wait_until("the new pod", || {
            web.mirror(0)["metadata"]["labels"]["revision"].as_str() == Some(&revision.to_string())
                && web
                    .node(0)
                    .waiting_for
                    .is_some_and(|what| what.contains("new pod"))
        });
        web.patch(json!({"progressDeadlineSeconds": 1}));
        web.await_node(0, "the deadline", |node| node.failed() == Some(revision));
        web.patch(json!({"progressDeadlineSeconds": 300}));
    };
    web.publish_broken();
    miss_deadline(2);
    web.await_degraded("Halted", "its new pod to become Ready");
    stays("the pod is left as it is", 2, || {
        web.live(0).revision() == Some(2)
    });
    // A halted pod that recovers by itself is done.
    std::fs::write(index_page(&web, 0), "late").unwrap();
    assert!(!web.await_revision(2).is_condition_true("Degraded"));

    let mut container = web.container(0);
    container["image"] = image::WEB_2.into();
    container["volumeMounts"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "data", "mountPath": "/data"}));
    let data =
        json!({"name": "data", "hostPath": {"path": "/var/lib/data", "type": "DirectoryOrCreate"}});
    let volumes = json!([{"name": "config", "configMap": {"name": web.config_name()}}, data]);
    web.patch(json!({"onFailure": "Auto", "template": {"spec": {"containers": [container], "volumes": volumes}}}));
    miss_deadline(3);
    web.await_degraded("Halted", "going back could harm its data");
    assert_eq!(web.live(0).revision(), Some(3));
}

fn s09_an_installer_is_withdrawn_when_another_node_fails(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::rolled_out(scene, json!({"backoff": {"initial": "1s"}}));
    let lock = web.hold_installers(1);
    web.publish("two");
    wait_until("the second node's installer", || {
        web.installers().contains(&"installer-2-node-1".into())
    });
    let page = index_page(&web, 0);
    std::fs::remove_file(&page).unwrap();
    web.await_node(1, "the withdrawal", |node| {
        node.last_failed_reason.as_deref() == Some("Withdrawn")
    });
    drop(lock);
    stays("it is not restarted", 4, || {
        web.live(1).revision() == Some(1) && web.live(2).revision() == Some(1)
    });
    assert_eq!(web.node(1).waiting_for.unwrap(), "node-0 to be available");
    std::fs::write(page, "two").unwrap();
    web.await_revision(2);
}

fn s10_the_next_node_waits_for_unbroken_readiness(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::rolled_out(scene, json!({}));
    let lock = web.hold_installers(0);
    web.publish("two");
    web.await_node(0, "its target", |node| node.target() == Some(2));
    web.patch(json!({"minReadySeconds": 600}));
    drop(lock);
    web.await_node(0, "its new pod", |node| {
        node.waiting_for
            .as_ref()
            .is_some_and(|what| what.contains("minimum time"))
    });
    stays("the next node waits", 4, || web.node(1).target().is_none());
    let page = index_page(&web, 0);
    std::fs::remove_file(&page).unwrap();
    web.await_node(0, "the break", |node| node.not_ready);
    web.patch(json!({"minReadySeconds": 6}));
    let recovered = Instant::now();
    std::fs::write(page, "two").unwrap();
    web.await_node(1, "its target", |node| {
        node.target() == Some(2) || node.current() == Some(2)
    });
    assert!(recovered.elapsed() >= Duration::from_secs(6));
}

fn s13_a_missing_image_stops_no_pod(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::rolled_out(scene, json!({}));
    let (before, mut container) = (web.mirror(0)["metadata"]["uid"].clone(), web.container(0));
    container["image"] = image::MISSING.into();
    web.patch_pod(json!({"containers": [container]}));
    web.await_degraded("ImagePullFailed", image::MISSING);
    web.patch(json!({"progressDeadlineSeconds": 1}));
    web.await_degraded("InstallerTimedOut", image::MISSING);
    assert_eq!(
        (web.pages(), &web.mirror(0)["metadata"]["uid"]),
        (vec!["one".to_owned(); 3], &before)
    );

    web.patch(json!({"progressDeadlineSeconds": 300, "template": {"spec": {"containers": [web.container(0)]}}}));
    web.await_revision(3);
    let installer = scene.get(&format!("pods/{}-installer-3-node-0", web.name));
    assert!(
        installer["spec"]["containers"].is_array() && installer["spec"]["initContainers"].is_null(),
        "an image that is there was pulled"
    );
}

fn s24_an_old_pod_that_will_not_stop_is_named(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::new(scene, &scene.namespace);
    let volumes = json!([{"name": "config", "configMap": {"name": web.config_name()}}, {"name": "scratch", "emptyDir": {}}]);
    let mut container = web.container(0);
    container["volumeMounts"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "scratch", "mountPath": "/scratch"}));
    let pod =
        json!({"terminationGracePeriodSeconds": 1, "containers": [container], "volumes": volumes});
    web.create(json!({"template": {"spec": pod}, "onFailure": "Halt"}));
    web.await_revision(1);
    // A mount below its volume keeps the kubelet from tearing the old pod down.
    let uid = web.mirror(0)["metadata"]["annotations"][annotation::MIRROR]
        .as_str()
        .unwrap()
        .to_owned();
    let busy = format!("/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~empty-dir/scratch/busy");
    let on_node = |script: String| {
        scene
            .cluster
            .kubelets()
            .command("node-0", "sh")
            .args(["-ec", &script])
            .run()
            .ok()
    };
    on_node(format!("mkdir {busy}; mount -t tmpfs none {busy}"));

    web.publish("two");
    web.await_node(0, "the write", |node| {
        node.waiting_for.as_deref() == Some("its old pod to stop")
    });
    web.patch(json!({"progressDeadlineSeconds": 1}));
    web.await_degraded(
        "Halted",
        "node-0: revision 2: waited 2s for its old pod to stop",
    );
    assert_eq!(
        (web.node(1).target(), web.live(1).revision()),
        (None, Some(1))
    );
    on_node(format!("umount {busy}"));
}

fn lowering_the_grace_period_does_not_fail_the_old_pod(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::new(scene, &scene.namespace);
    let pod = |grace: u32, stop: u32| json!({"spec": {"terminationGracePeriodSeconds": grace, "containers": [web.container(stop)]}});
    web.create(json!({"template": pod(200, 15), "nodeSelector": on_node(1)}));
    web.await_revision(1);
    web.patch(json!({"template": pod(1, 0)}));
    wait_until("the write", || {
        web.node(1).waiting_for.as_deref() == Some("its old pod to stop")
            || web.node(1).current() == Some(2)
    });
    web.patch(json!({"progressDeadlineSeconds": 1}));
    web.await_revision(2);
    assert_eq!(web.node(1).failed(), None);
}

fn s27_a_refused_pod_is_retried(scene: &Scene) {
    let _controller = scene.controller();
    let (holder, web) = (
        Web::new(scene, &format!("{}-holder", scene.namespace)),
        Web::new(scene, &scene.namespace),
    );
    let claiming = |server: &Web| {
        let mut container = server.container(0);
        container["ports"] = json!([{"containerPort": 9, "hostPort": 9}]);
        json!({"nodeSelector": on_node(2), "deletionPolicy": "Remove", "backoff": {"initial": "2s", "factor": 1}, "template": {"spec": {"containers": [container]}}})
    };
    holder.create(claiming(&holder));
    holder.await_revision(1);
    web.create(hurried(20, claiming(&web)));
    web.await_degraded("Halted", "its new pod to appear");
    scene.kube.delete(&holder.path());
    web.await_revision(1);
    assert_eq!(web.page(2).as_deref(), Some("one"));
}

fn an_installer_gives_way_when_a_peer_does_not_answer(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::rolled_out(
        scene,
        json!({"peerPort": 1, "backoff": {"initial": "1s", "factor": 1}}),
    );
    web.publish("two");
    let node = web.await_node(0, "it to give way", |node| node.failed() == Some(2));
    assert!(
        node.last_failed_revision_errors[0].contains(&format!(
            "the peer at {}:1",
            scene.cluster.address("node-1")
        )),
        "{node:?}"
    );
    assert_eq!(web.pages(), ["one"; 3]);
    web.patch(json!({"peerPort": web.port}));
    web.await_revision(2);
}

fn a_percentage_pinning_and_removal(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::rolled_out(
        scene,
        json!({"maxUnavailable": "67%", "deletionPolicy": "Remove"}),
    );
    let history = web.record();
    web.publish("two");
    web.await_revision(2);
    web.patch(json!({"pinnedRevision": 1}));
    web.await_revision(3);
    assert_eq!(web.pages(), ["one"; 3]);
    let at_once = web
        .statuses(&history)
        .iter()
        .map(|status| {
            status
                .node_statuses
                .iter()
                .filter(|node| node.target().is_some())
                .count()
        })
        .max();
    assert_eq!(at_once, Some(2));

    let without = |node: &str| json!({"nodeSelector": {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "NotIn", "values": [node]}]}});
    web.patch(without("node-2"));
    wait_until("the node that left to be cleared", || {
        web.status().node_statuses.len() == 2 && web.page(2).is_none()
    });
    assert!(!web.manifest(2).exists() && revision_directories(&web, 2).is_empty());
    web.patch(json!({"deletionPolicy": "Orphan", "nodeSelector": on_node(0)}));
    wait_until("the orphan's entry to go", || {
        web.status().node_statuses.len() == 1
    });
    web.patch(json!({"deletionPolicy": "Remove"}));
    wait_until("the finalizer", || {
        scene.kube.get(&web.path())["metadata"]["finalizers"].is_array()
    });
    scene
        .kubectl(&["delete", "sps", &web.name, "--timeout=120s"])
        .ok();
    assert!(!web.manifest(0).exists() && web.manifest(1).exists());
}

fn monitored(seconds: u32, node: usize) -> Value {
    hurried(
        seconds,
        json!({"nodeSelector": on_node(node), "template": {"spec": {"priorityClassName": "system-node-critical"}}}),
    )
}

fn the_monitor_decides_on_the_node_and_falls_back(scene: &Scene) {
    let controller = scene.controller();
    let began = Instant::now();
    let web = Web::rolled_out(scene, monitored(300, 1));
    assert!(
        began.elapsed() >= Duration::from_secs(10),
        "done came before the monitor had decided"
    );
    let lock = web.hold_installers(1);
    let mut crashing = web.container(0);
    crashing["command"] = json!(["sh", "-c", "echo unknown flag; exit 3"]);
    web.patch(hurried(
        25,
        json!({"template": {"spec": {"containers": [crashing]}}}),
    ));
    wait_until("the installer", || {
        web.installers().contains(&"installer-2-node-1".into())
    });
    drop((controller, lock));
    wait_until("the node to fall back alone", || {
        web.live(1).annotation(annotation::FALLBACK_FOR).is_some()
    });
    let _controller = scene.controller();
    web.await_degraded("OperandFailedFallback", "it printed: unknown flag");
    wait_until("the old pod", || web.page(1).as_deref() == Some("one"));
    assert_eq!(web.installers().len(), 2);
}

fn the_monitor_survives_a_reboot(scene: &Scene) {
    let (kubelets, controller) = (scene.cluster.kubelets(), scene.controller());
    let web = Web::rolled_out(scene, monitored(300, 2));
    let mut crashing = web.container(0);
    crashing["command"] = json!(["sh", "-c", "exit 3"]);
    web.patch(hurried(
        20,
        json!({"template": {"spec": {"containers": [crashing]}}}),
    ));
    wait_until("the write", || web.live(2).revision() == Some(2));
    drop(controller);
    wait_until("the installer to end", || {
        scene.get(&format!("pods/{}-installer-2-node-2", web.name))["status"]["phase"]
            == "Succeeded"
    });
    kubelets.power_off("node-2");
    scene.cluster.control_plane.stop("kube-apiserver");
    kubelets.power_on("node-2");
    wait_until("the fallback, with no API server", || {
        web.live(2).annotation(annotation::FALLBACK_FOR).is_some()
    });
    // A kubelet that has not heard from the API server since it started acts on no changed manifest.
    stays("the kubelet ignores it", 3, || web.page(2).is_none());
    for is_on in [false, true] {
        kubelets.set_kubelet("node-2", is_on);
    }
    wait_until("the old pod, after a restart of the kubelet", || {
        web.page(2).as_deref() == Some("one")
    });
    scene.cluster.start_api();
    let _controller = scene.controller();
    web.await_degraded("OperandFailedFallback", "the startup monitor gave up");
}

fn s08_s14_a_dead_node_blocks_is_skipped_and_comes_back_empty(scene: &Scene) {
    let (cluster, controller) = (scene.cluster, scene.controller());
    let web = Web::rolled_out(scene, json!({}));
    cluster.kubelets().set_kubelet("node-0", false);
    cluster.await_node("node-0", false);
    web.publish("two");
    web.await_node(1, "the blocker", |node| {
        node.waiting_for.as_deref() == Some("node-0 to be available")
    });
    assert!(
        web.status()
            .condition("Progressing")
            .unwrap()
            .message
            .contains("waiting for node-0 to be reachable")
    );
    stays("nothing moves", 2, || web.installers().len() == 3);
    web.patch(json!({"skipUnreachableNodes": ["node-0"]}));
    web.await_node(2, "the rest to go on", |node| node.current() == Some(2));
    cluster.kubelets().set_kubelet("node-0", true);
    web.await_revision(2);

    drop(controller);
    cluster.kubelets().power_off("node-0");
    scene.kube.delete("/api/v1/nodes/node-0");
    std::fs::remove_file(web.manifest(0)).unwrap();
    std::fs::remove_dir_all(web.directory(0)).unwrap();
    cluster.kubelets().power_on("node-0");
    cluster.await_node("node-0", true);
    cluster.label_nodes();
    let _controller = scene.controller();
    wait_until("the rebuilt node's pod", || {
        web.page(0).as_deref() == Some("two")
    });
    web.await_revision(2);
}

fn s23_s29_an_api_outage_causes_no_fallback_and_no_early_success(scene: &Scene) {
    let cluster = scene.cluster;
    let _controller = scene.spawn(
        scene
            .controller_command(&scene.kubeconfig)
            .arg("--lease-timings=single-node"),
    );
    let web = Web::rolled_out(scene, monitored(60, 1));
    let other = Web::new(scene, &format!("{}-plain", scene.namespace));
    // Its new pod will fight the old one for the port, and then sit out the kubelet's crash backoff.
    other.create(hurried(
        300,
        json!({"nodeSelector": on_node(0), "template": {"spec": {"containers": [other.container(1)]}}}),
    ));
    // Like kube-scheduler, this one will run but not be ready until the API server is back.
    let client = Web::new(scene, &format!("{}-client", scene.namespace));
    let (mut spec, mut container) = (monitored(60, 2), client.container(0));
    container["args"] = json!(["--kubeconfig=/none"]);
    spec["template"]["spec"]["containers"] = json!([container]);
    client.create(spec);
    for web in [&other, &client] {
        drop(web.await_revision(1));
    }
    client.publish_broken();
    wait_until("its unready pod", || {
        client.mirror(2)["metadata"]["labels"]["revision"] == "2"
            && client.mirror(2)["status"]["phase"] == "Running"
    });
    let locks = (web.hold_installers(1), other.hold_installers(0));
    for web in [&web, &other] {
        web.publish("two");
    }
    let is_running =
        |pod: String| scene.get(&format!("pods/{pod}"))["status"]["phase"] == "Running";
    wait_until("both installers", || {
        is_running(format!("{}-installer-2-node-1", web.name))
            && is_running(format!("{}-installer-2-node-0", other.name))
    });
    // One manifest changes under a kubelet that is down, and then starts with no API server.
    cluster.kubelets().set_kubelet("node-0", false);
    drop(locks);
    wait_until("both writes", || {
        web.live(1).revision() == Some(2) && other.live(0).revision() == Some(2)
    });
    assert_eq!(other.node(0).current(), Some(1));
    cluster.control_plane.stop("kube-apiserver");
    cluster.kubelets().set_kubelet("node-0", true);
    stays(
        "no fallback, though the outage outlasts the monitors' deadlines",
        90,
        || {
            [web.live(1), other.live(0), client.live(2)]
                .iter()
                .all(|pod| pod.revision() == Some(2))
        },
    );
    cluster.start_api();
    std::fs::write(index_page(&client, 2), "two").unwrap();
    for (web, index) in [(&other, 0), (&web, 1), (&client, 2)] {
        assert_eq!(web.await_revision(2).node_statuses[0].failed(), None);
        assert_eq!(web.page(index).as_deref(), Some("two"));
    }
    let running = e2e::process::Run::run(cluster.kubelets().command("node-0", "grep").args([
        "-rlsa",
        "--include=cmdline",
        "--exclude-dir=sys",
        "--exclude-dir=task",
        "-Pe",
        &format!("^httpd.-f.-p.{}", other.port),
        "/proc",
    ]));
    assert_eq!(running.stdout.lines().count(), 1);
}
