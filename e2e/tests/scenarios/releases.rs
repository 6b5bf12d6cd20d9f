//! A bad release costs one node, and going back is quick.

use std::time::Duration;

use e2e::image;
use e2e::process::Run;
use e2e::scene::Scene;
use e2e::web::Web;
use e2e::{stays, wait_for, wait_until};
use installer_api::protocol::annotation;
use installer_api::resource::RevisionPhase;
use serde_json::{Value, json};

crate::scenarios! {
    Alone a_reboot_an_api_outage_and_a_lost_lease_roll_nothing_back,
    Kubelets a_pod_that_crashes_late_or_fails_only_liveness_reaches_one_node,
    Kubelets a_pod_that_fails_after_its_rollout_is_rolled_back_everywhere,
    Kubelets a_bad_flag_is_named_and_a_revert_restarts_nothing,
    Kubelets a_pod_that_the_kubelet_refuses_is_rolled_back,
    Kubelets the_monitor_alone_undoes_a_late_crash_and_a_refusal,
    Kubelets no_output_of_a_pod_with_a_secret_leaves_its_node,
    Kubelets a_set_that_is_created_again_falls_back_to_what_was_running,
}

/// A container that exits while the file `crash` is beside its page.
fn crashable(web: &Web) -> Value {
    web.container_running("until [ -e /config/crash ]; do sleep 0.2; done; exit 1")
}

fn crash_file(web: &Web, index: usize) -> std::path::PathBuf {
    web.config_dir(index).join("crash")
}

fn container_status(web: &Web, index: usize) -> Value {
    web.mirror(index)["status"]["containerStatuses"][0].clone()
}

fn containers(web: &Web) -> [Value; 3] {
    [0, 1, 2].map(|index| container_status(web, index)["containerID"].clone())
}

fn on_node(index: usize) -> Value {
    json!({"matchLabels": {"kubernetes.io/hostname": format!("node-{index}")}})
}

fn a_pod_that_crashes_late_or_fails_only_liveness_reaches_one_node(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::rolled_out(
        scene,
        json!({"template": {"spec": {"terminationGracePeriodSeconds": 1}}}),
    );
    let untouched = containers(&web);
    let mut never_live = web.container(0);
    never_live["livenessProbe"] =
        json!({"httpGet": {"path": "/absent", "port": web.port}, "periodSeconds": 4});

    for (revision, container, cause) in [
        (2, web.container_running("sleep 20; exit 7"), "exit code 7"),
        (3, never_live, "keeps exiting"),
    ] {
        web.patch(json!({"canary": null, "template": {"spec": {"containers": [container]}}}));
        web.await_latest(revision);
        web.await_node(1, "the canary", |node| {
            node.waiting_for.as_deref() == Some("the canary on node-0 to stay Ready for 30s")
        });
        let watch = scene.kubectl(&["staticpod", "status", &web.name, "--watch"]);
        assert!(!watch.status.success(), "{}", watch.stdout);
        web.await_degraded("OperandFailedFallback", cause);
        wait_until("the old pod", || {
            web.pages() == ["one"; 3] && web.status().available_nodes == Some(3)
        });
        let status = web.status();
        assert_eq!(
            (status.stable_revision, status.updated_nodes),
            (Some(1), Some(0))
        );
        assert_eq!(containers(&web)[1..], untouched[1..]);
    }
}

fn a_pod_that_fails_after_its_rollout_is_rolled_back_everywhere(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::rolled_out(scene, json!({"version": "1"}));
    web.patch(json!({"version": "2", "template": {"spec": {"containers": [crashable(&web)]}}}));
    let status = web.await_revision(2);
    assert_eq!(
        (status.stable_revision, status.version.as_deref()),
        (Some(2), Some("2"))
    );

    let history = web.record();
    let crash = crash_file(&web, 1);
    std::fs::write(&crash, "").unwrap();
    let status = wait_for("every node to be back", || {
        Some(web.status())
            .filter(|status| status.updated_nodes == Some(0) && status.available_nodes == Some(3))
    });
    assert_eq!(
        (status.stable_revision, status.version.as_deref()),
        (Some(1), Some("1"))
    );
    assert!(
        status.is_condition_true("Stalled")
            && (0..3).all(|index| web.live(index).revision() == Some(1))
    );
    for status in web.statuses(&history) {
        assert!(status.available_nodes >= Some(2), "{status:?}");
        assert_eq!(
            status.revision_failure(2).is_some(),
            status.is_condition_true("Degraded")
        );
    }
    let history = scene.kubectl(&["staticpod", "history", &web.name]).ok();
    assert!(
        history.contains("failed on node-1") && history.contains("stable"),
        "{history}"
    );

    std::fs::remove_file(crash).unwrap();
    scene.kubectl(&["staticpod", "retry", &web.name]).ok();
    assert_eq!(web.await_revision(2).stable_revision, Some(2));
}

fn a_reboot_an_api_outage_and_a_lost_lease_roll_nothing_back(scene: &Scene) {
    let (cluster, _controller) = (scene.cluster, scene.controller());
    let web = Web::rolled_out(scene, json!({}));
    web.patch_pod(json!({"containers": [crashable(&web)]}));
    web.await_revision(2);
    let await_restarts = |index, count| {
        wait_until("the restarts", || {
            container_status(&web, index)["restartCount"].as_u64() >= Some(count)
        });
    };
    let await_health = || {
        wait_until("every pod", || {
            web.pages() == ["one"; 3] && web.status().available_nodes == Some(3)
        })
    };

    // A scheduler that loses its lease exits once.
    let container = container_status(&web, 0)["containerID"]
        .as_str()
        .unwrap()
        .replace("containerd://", "");
    cluster
        .kubelets()
        .command("node-0", "ctr")
        .args(["-n", "k8s.io", "tasks", "kill", "-s", "KILL", &container])
        .run()
        .ok();
    await_restarts(0, 1);
    await_health();

    // After a reboot, a pod exits until what it needs is back.
    cluster.kubelets().power_off("node-1");
    std::fs::write(crash_file(&web, 1), "").unwrap();
    cluster.kubelets().power_on("node-1");
    await_restarts(1, 2);
    std::fs::remove_file(crash_file(&web, 1)).unwrap();
    await_health();

    cluster.control_plane.stop("kube-apiserver");
    std::fs::write(crash_file(&web, 2), "").unwrap();
    std::thread::sleep(Duration::from_secs(20));
    std::fs::remove_file(crash_file(&web, 2)).unwrap();
    cluster.start_api();
    await_restarts(2, 2);
    await_health();

    stays("revision 2 is stable", 5, || {
        web.status().stable_revision == Some(2)
    });
    assert!(
        web.status()
            .node_statuses
            .iter()
            .all(|node| node.failed().is_none())
    );

    // The same exits with nothing to explain them do count, so it was on probation all along.
    std::fs::write(crash_file(&web, 0), "").unwrap();
    wait_until("the rollback", || {
        web.status().revision_failure(2).is_some()
    });
}

fn a_bad_flag_is_named_and_a_revert_restarts_nothing(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::rolled_out(scene, json!({}));
    let mut bad = web.container(0);
    let script = "echo Error: unknown flag: --x; echo Usage:; for n in $(seq 200); do echo \"  --flag-$n\"; done; exit 2";
    bad["command"] = json!(["sh", "-c", script]);
    web.patch(json!({"canary": null, "template": {"spec": {"containers": [bad]}}}));
    web.await_degraded(
        "OperandFailedFallback",
        "web: Error with exit code 2; it printed: Error: unknown flag: --x;",
    );
    wait_until("the old pod", || web.status().available_nodes == Some(3));

    let (before, history) = (containers(&web), web.record());
    web.patch_pod(json!({"containers": [web.container(0)]}));
    let status = web.await_revision(3);
    assert!(containers(&web) == before && !status.is_condition_true("Degraded"));
    assert_eq!(status.stable_revision, Some(3));
    let has_soaked = |status: &installer_api::resource::Status| {
        status
            .revision(3)
            .is_some_and(|entry| entry.phase == RevisionPhase::Canary)
    };
    assert!(!web.statuses(&history).iter().any(has_soaked));

    web.patch(json!({"canary": {"soakSeconds": 0}}));
    scene.kubectl(&["staticpod", "restart", &web.name]).ok();
    web.await_revision(4);
    assert!(
        containers(&web)
            .iter()
            .zip(&before)
            .all(|(now, before)| now != before)
    );
}

fn needs_app_armor(web: &Web) -> Value {
    let mut container = web.container(0);
    container["securityContext"] =
        json!({"appArmorProfile": {"type": "Localhost", "localhostProfile": "absent"}});
    container
}

fn a_pod_that_the_kubelet_refuses_is_rolled_back(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::rolled_out(scene, json!({"progressDeadlineSeconds": 3000}));
    // This changes the pod's QoS class, so that the refusal shows only in an event.
    let mut too_large = web.container(0);
    too_large["resources"] = json!({"requests": {"memory": "1000Ti"}});
    for (container, cause) in [(too_large, "memory"), (needs_app_armor(&web), "AppArmor")] {
        web.patch_pod(json!({"containers": [container]}));
        let degraded = web.await_degraded("OperandFailedFallback", cause);
        assert!(degraded.message.contains("the kubelet refused the pod"));
        wait_until("the old pod", || web.pages() == ["one"; 3]);
    }
}

fn the_monitor_alone_undoes_a_late_crash_and_a_refusal(scene: &Scene) {
    let mut controller = scene.controller();
    let pod =
        json!({"priorityClassName": "system-node-critical", "terminationGracePeriodSeconds": 1});
    let web = Web::rolled_out(
        scene,
        json!({"nodeSelector": on_node(2), "progressDeadlineSeconds": 3000, "template": {"spec": pod}}),
    );
    for (revision, container, cause) in [
        (
            "2",
            web.container_running("sleep 15; exit 1"),
            "keeps exiting",
        ),
        ("3", needs_app_armor(&web), "has not started the pod"),
    ] {
        let lock = web.hold_installers(2);
        web.patch_pod(json!({"containers": [container]}));
        wait_until("the installer", || {
            web.installers()
                .contains(&format!("installer-{revision}-node-2"))
        });
        drop((controller, lock));
        wait_until("the node to fall back alone", || {
            web.live(2).annotation(annotation::FALLBACK_FOR) == Some(revision)
        });
        wait_until("the old pod", || web.page(2).as_deref() == Some("one"));
        controller = scene.controller();
        web.await_degraded("OperandFailedFallback", cause);
    }
}

fn no_output_of_a_pod_with_a_secret_leaves_its_node(scene: &Scene) {
    let _controller = scene.controller();
    scene.secret("key", &[("env", b"PASSWORD=sesame")]);
    let mut leaking = Web::new(scene, "unused").container(0);
    leaking["command"] = json!([
        "sh",
        "-c",
        ". /key/env; echo error: $PASSWORD | tee /dev/stderr; exit 3"
    ]);
    leaking["volumeMounts"] = json!([{"name": "key", "mountPath": "/key"}]);
    let sets = [false, true].map(|is_monitored| {
        let web = Web::new(scene, &format!("{}-{is_monitored}", scene.namespace));
        web.create(json!({"nodeSelector": on_node(1), "startupMonitor": is_monitored}));
        web
    });
    let records =
        ["Pod", "Event"].map(|kind| scene.kube.record("v1", kind, Some(&scene.namespace)));
    let statuses = sets[0].record();
    for web in sets.iter() {
        web.await_revision(1);
        leaking["readinessProbe"] = web.container(0)["readinessProbe"].clone();
        web.patch_pod(json!({"containers": [leaking], "volumes": [{"name": "key", "secret": {"secretName": "key"}}]}));
    }
    for web in sets.iter() {
        let name = format!("{}-failed.log", web.name);
        web.await_degraded("OperandFailedFallback", &name);
        let kept = web.directory(1).join(name);
        assert!(
            std::fs::read_to_string(&kept)
                .unwrap()
                .contains("error: sesame")
        );
        assert_eq!(
            std::os::unix::fs::MetadataExt::mode(&kept.metadata().unwrap()) & 0o777,
            0o600
        );
    }

    let mut seen = std::fs::read_to_string(scene.dir.join("0.log")).unwrap();
    for history in records.iter().chain([&statuses]) {
        seen += &json!(history.versions()).to_string();
    }
    assert!(seen.contains("exit code 3") && !seen.contains("sesame"));
}

fn a_set_that_is_created_again_falls_back_to_what_was_running(scene: &Scene) {
    let _controller = scene.controller();
    let spec = json!({"nodeSelector": on_node(0), "revisionHistoryLimit": 1});
    let web = Web::rolled_out(scene, spec.clone());
    for (revision, page) in [(2, "two"), (3, "three")] {
        web.publish(page);
        web.await_revision(revision);
    }
    scene.kube.delete(&web.path());
    wait_until("the revisions to go", || {
        !scene
            .names("configmaps")
            .iter()
            .any(|name| name.contains("revision-status"))
    });

    let mut set = web.set(spec);
    set["spec"]["template"]["spec"]["containers"] =
        json!([{"name": "web", "image": image::WEB, "command": ["false"]}]);
    set["spec"]["minReadySeconds"] = 10.into();
    scene.kube.apply(&set);
    web.await_degraded("OperandFailedFallback", "exit code 1");
    wait_until("what was running", || {
        web.page(0).as_deref() == Some("three")
    });
}
