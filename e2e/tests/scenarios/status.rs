//! A set's status never lies: rules checked over every version of it. Also the example operator.

use std::process::Command;

use e2e::openshift::rendered_pod;
use e2e::process::Run;
use e2e::scene::Scene;
use e2e::web::{Web, status_of};
use e2e::{image, stays, wait_for, wait_until};
use installer_api::resource::{NodeStatus, Status};
use serde_json::json;

crate::scenarios! {
    Any the_version_moves_last_through_restarts_and_failures,
    Any the_restart_of_an_only_pod_is_not_an_outage_but_its_failure_is,
    Any the_status_of_5000_failing_nodes_is_stored_whole_and_cleared,
    Any the_example_operator_runs_with_every_hook,
}

/// A condition's time moves only with its status.
#[track_caller]
pub fn assert_times_follow_status(history: &[Status]) {
    for pair in history.windows(2) {
        for (before, after) in pair[0]
            .conditions
            .iter()
            .filter_map(|before| Some((before, pair[1].condition(&before.kind)?)))
        {
            assert!(
                before.status != after.status
                    || before.last_transition_time == after.last_transition_time,
                "{before:?} {after:?}"
            );
        }
    }
}

/// The values in order, each run of one value counted once.
pub fn phases<T: PartialEq>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut values = Vec::from_iter(values);
    values.dedup();
    values
}

fn the_version_moves_last_through_restarts_and_failures(scene: &Scene) {
    let controller = scene.controller();
    let web = Web::rolled_out(
        scene,
        json!({"version": "1", "backoff": {"initial": "10m"}}),
    );
    let history = web.record();
    let failing = json!({"installerErrorInjection": {"failPropability": 1}});
    web.patch(json!({"version": "2", "forceRedeploymentReason": "2", "unsupportedConfigOverrides": failing}));
    web.await_node(0, "one failure", |node| node.failed() == Some(2));
    let wait = |seconds: &str| {
        scene.kubectl(&[
            "wait",
            "sps",
            &web.name,
            "--for=condition=Progressing=false",
            &format!("--timeout={seconds}"),
        ])
    };
    assert!(!wait("1s").status.success());
    web.patch(json!({"unsupportedConfigOverrides": null, "backoff": {"initial": "1s"}}));
    web.await_node(0, "the retry", |node| node.current() == Some(2));
    drop(controller);
    let controller = scene.controller();
    wait("120s").ok();
    assert_eq!(web.pages(), ["one"; 3]);

    let statuses = web.statuses(&history);
    assert_times_follow_status(&statuses);
    assert_eq!(
        phases(statuses.iter().map(|status| status.version.as_deref())),
        [Some("1"), Some("2")]
    );
    assert_eq!(
        phases(
            statuses
                .iter()
                .map(|status| status.is_condition_true("Progressing"))
        ),
        [false, true, false]
    );
    for status in &statuses {
        assert!(
            status.is_condition_true("Available")
                && !status.is_condition_true("Degraded")
                && !status.is_condition_true("Stalled"),
            "{status:#?}"
        );
        assert_eq!(
            status.is_condition_true("Reconciling"),
            status.is_condition_true("Progressing")
        );
        assert!(
            status.version.as_deref() == Some("1")
                || status
                    .node_statuses
                    .iter()
                    .all(|node| node.current() == Some(2) && !node.not_ready)
        );
    }

    // With no version set it keeps the one that it had. At rest, even a restart writes nothing.
    web.patch(json!({"version": null}));
    wait_until("the new generation", || {
        web.status().observed_generation == Some(4)
    });
    let at_rest = scene.kube.get(&web.path());
    drop(controller);
    let mark = scene.cluster.audit_mark();
    let controller = scene.controller();
    controller.await_log("took the lease");
    stays("nothing changes", 3, || {
        scene.kube.get(&web.path()) == at_rest
    });
    let ours = scene
        .cluster
        .requests_since(mark)
        .into_iter()
        .filter(|request| {
            request["objectRef"]["namespace"] == scene.namespace
                && request["userAgent"]
                    .as_str()
                    .unwrap()
                    .starts_with("installer-controller/")
        });
    let writes: Vec<_> = ours
        .filter(|request| !["get", "list", "watch"].contains(&request["verb"].as_str().unwrap()))
        .map(|request| request["objectRef"]["resource"].clone())
        .collect();
    assert_eq!(
        (phases(writes), &at_rest["status"]["version"]),
        (vec![json!("leases")], &json!("2"))
    );
}

fn the_restart_of_an_only_pod_is_not_an_outage_but_its_failure_is(scene: &Scene) {
    let _controller = scene.controller();
    let pod = json!({"spec": {"terminationGracePeriodSeconds": 1}});
    let web = Web::rolled_out(
        scene,
        json!({"nodeSelector": crate::files::on_node(2), "onFailure": "Halt", "template": pod}),
    );
    let history = web.record();
    web.publish_broken();
    web.await_node(2, "an unready pod", |node| {
        node.not_ready
            && node
                .waiting_for
                .as_ref()
                .is_some_and(|what| what.contains("new pod"))
    });
    assert!(
        web.statuses(&history)
            .iter()
            .all(|status| status.is_condition_true("Available"))
    );
    web.patch(json!({"progressDeadlineSeconds": 1}));
    web.await_degraded("Halted", "node-2");
    let status = web.status();
    assert!(
        !status.is_condition_true("Available")
            && status.is_condition_true("Stalled")
            && !status.is_condition_true("Reconciling")
    );
}

fn the_example_operator_runs_with_every_hook(scene: &Scene) {
    scene.kube.install_crd(
        &serde_json::from_str(&Command::new("proxy_operator").arg("--print-crd").run().ok())
            .unwrap(),
    );
    let _operator = scene.spawn(scene.cluster.command("proxy_operator").args([
        "-n",
        &scene.namespace,
        "--installer-image",
        image::INSTALLER,
    ]));
    let web = Web::new(scene, "proxy");
    let render =
        |image: &str| scene.config_map("proxy-pod", json!({"pod.yaml": rendered_pod(&web, image)}));
    render(image::WEB);
    web.publish("on NODE_NAME");
    scene.secret("proxy-tls", &[("tls.key", b"k")]);
    let spec = json!({"version": "1", "image": image::WEB});
    let proxy = json!({"apiVersion": "example.com/v1", "kind": "NodeProxy", "metadata": {"name": "main", "namespace": scene.namespace}, "spec": spec});
    scene.kube.apply(&proxy);
    let path = e2e::kube::path_of(&proxy);
    let until = |what: &str, holds: &dyn Fn(&Status) -> bool| {
        wait_for(what, || {
            Some(status_of(&scene.kube.get(&path))).filter(holds)
        })
    };
    let progress = |reason: &str| {
        until(reason, &|status| {
            status
                .condition("Progressing")
                .is_some_and(|condition| condition.reason == reason)
        })
    };
    until("the first version", &|status| status.version.is_some());
    assert_eq!(web.page(1).as_deref(), Some("on node-1"));
    assert!(
        scene
            .cluster
            .on_node(
                "node-0",
                "/etc/kubernetes/static-pod-resources/proxy-certs/secrets/proxy-tls/tls.key"
            )
            .exists()
    );
    assert_eq!(
        scene.get("pods/installer-1-node-0")["metadata"]["labels"]["example.com/team"],
        "network"
    );

    scene.kube.merge(
        &path,
        &json!({"spec": {"version": "2", "image": image::WEB_2, "frozen": true}}),
    );
    assert_eq!(progress("AwaitingRelease").version.as_deref(), Some("1"));
    render(image::WEB_2);
    let deferred = progress("Deferred");
    assert!(deferred.is_condition_true("Frozen") && deferred.latest() == Some(1));
    scene.config_map("maintenance", json!({"node-1": "new disk"}));
    scene.kube.merge(&path, &json!({"spec": {"frozen": false}}));
    let held = until("the hook to refuse", &|status| {
        status.node_statuses[1]
            .waiting_for
            .as_ref()
            .is_some_and(|what| what.contains("in maintenance: new disk"))
    });
    assert_eq!(
        (held.version.as_deref(), held.node_statuses[1].current()),
        (Some("1"), Some(1))
    );
    scene.kube.delete(&scene.path("configmaps/maintenance"));
    until("the second version", &|status| {
        status.version.as_deref() == Some("2")
    });
}

fn the_status_of_5000_failing_nodes_is_stored_whole_and_cleared(scene: &Scene) {
    let web = Web::new(scene, "large");
    web.create(json!({"nodeSelector": {"matchLabels": {"no-such": "node"}}}));
    let entry = |index: usize| NodeStatus {
        node_name: format!("ip-10-100-{index:04}.us-west-2.compute.internal"),
        node_uid: Some(format!("{index:036}")),
        current_revision: Some(1000),
        target_revision: Some(1001),
        last_failed_revision: Some(1001),
        last_failed_time: Some("2027-01-02T03:04:05.678Z".parse().unwrap()),
        last_failed_reason: Some("OperandFailedFallback".into()),
        last_failed_count: Some(12),
        last_fallback_count: Some(10),
        last_failed_revision_errors: Vec::from_iter(
            index.is_multiple_of(50).then(|| "x".repeat(800)),
        ),
        not_ready: true,
        ..NodeStatus::default()
    };
    let status = Status {
        node_statuses: (0..5000).map(entry).collect(),
        ..Status::default()
    };
    let stored = scene.kube.merge(
        &format!("{}/status", web.path()),
        &json!({"status": status}),
    );
    assert!(
        stored.to_string().len() < 900_000 && web.status().node_statuses == status.node_statuses
    );
    let table = scene.kubectl(&["staticpod", "status", "large"]).ok();
    assert_eq!(
        table
            .lines()
            .filter(|line| line.contains("1000 -> 1001"))
            .count(),
        5000
    );

    // None of those nodes exists, so a controller drops their entries.
    let _controller = scene.controller();
    wait_until("the entries to go", || {
        web.status().node_statuses.is_empty()
    });
}
