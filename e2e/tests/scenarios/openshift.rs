//! `installer-controller openshift`. Each scenario has a kind of its own, since there is one resource of each.

use e2e::openshift::OpenShift;
use e2e::process::Process;
use e2e::scene::Scene;
use e2e::web::{Web, status_of};
use e2e::{image, stays, wait_until};
use installer_api::manifest::items;
use installer_api::resource::OperatorKind;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::status::{assert_times_follow_status, phases};

crate::scenarios! {
    Any the_cluster_operator_claims_a_version_last_and_never_flaps,
    Any the_spec_is_obeyed_and_other_controllers_are_left_alone,
    Alone a_single_node_has_a_longer_lease_and_no_guards,
    Any guards_follow_the_nodes_and_etcd_keeps_a_gap,
}

fn version(cluster_operator: &Value, name: &str) -> Option<String> {
    Some(
        items(&cluster_operator["status"]["versions"])
            .iter()
            .find(|entry| entry["name"] == name)?["version"]
            .as_str()?
            .into(),
    )
}

fn hand_over(mut old: Process, new: &Process) {
    new.await_log("waiting for the lease");
    old.signal(Signal::TERM);
    assert!(old.wait().success());
    new.await_log("took the lease");
}

fn the_cluster_operator_claims_a_version_last_and_never_flaps(scene: &Scene) {
    let operator = OpenShift::create(
        Web::new(scene, &scene.namespace),
        OperatorKind::KubeControllerManager,
    );
    let start = |version: &str, image: &str| scene.spawn(&mut operator.command(version, image));
    let claimed = || version(&operator.cluster_operator(), "operator");
    let old = start("1", image::WEB);
    wait_until("the first version", || claimed().is_some());
    let history = scene
        .kube
        .record("config.openshift.io/v1", "ClusterOperator", None);

    // The new release starts before the pod has been rendered again.
    let new = start("2", image::WEB_2);
    hand_over(old, &new);
    wait_until("Progressing", || {
        status_of(&operator.cluster_operator()).is_condition_true("Progressing")
    });
    stays("the version waits", 2, || claimed().as_deref() == Some("1"));
    let old = start("1", image::WEB);
    hand_over(new, &old);
    stays("the old release does not call the update over", 2, || {
        status_of(&operator.cluster_operator()).is_condition_true("Progressing")
    });
    let new = start("2", image::WEB_2);
    hand_over(old, &new);
    operator.render(image::WEB_2);
    wait_until("the first node", || {
        operator.status().node_statuses[0].current() == Some(2)
    });
    let restarted = start("2", image::WEB_2);
    hand_over(new, &restarted);
    wait_until("the second version", || claimed().as_deref() == Some("2"));
    assert!(
        operator.is_at(2)
            && (0..3).all(
                |index| operator.web.mirror(index)["spec"]["containers"][0]["image"]
                    == image::WEB_2
            )
    );

    // A release that changes no image; then the release before it again; then no version at all.
    let configuration_only = start("3", image::WEB_2);
    hand_over(restarted, &configuration_only);
    wait_until("the third version", || claimed().as_deref() == Some("3"));
    let straggler = start("2", image::WEB_2);
    hand_over(configuration_only, &straggler);
    stays("an older release does not take the version back", 2, || {
        claimed().as_deref() == Some("3")
    });
    let unversioned = start("", "");
    hand_over(straggler, &unversioned);
    stays("no version blanks none", 2, || {
        claimed().as_deref() == Some("3")
    });

    let versions: Vec<Value> = history
        .versions()
        .into_iter()
        .filter(|object| object["metadata"]["name"] == scene.namespace)
        .collect();
    let statuses: Vec<_> = versions.iter().map(status_of).collect();
    assert_times_follow_status(&statuses);
    assert!(
        statuses
            .iter()
            .all(|status| status.is_condition_true("Available")
                && !status.is_condition_true("Degraded")),
        "{statuses:#?}"
    );
    let story = versions.iter().zip(&statuses).map(|(object, status)| {
        (
            version(object, "operator").unwrap(),
            status.is_condition_true("Progressing"),
            status.is_condition_true("Upgradeable"),
        )
    });
    let expected = [
        ("1", false, true),
        ("1", true, false),
        ("2", false, true),
        ("3", false, true),
    ];
    assert_eq!(
        phases(story),
        expected.map(|(version, progressing, upgradeable)| (
            version.to_owned(),
            progressing,
            upgradeable
        ))
    );
    assert_eq!(
        version(&operator.cluster_operator(), &scene.namespace).as_deref(),
        Some("3")
    );
    scene.kube.delete(&operator.path());
    wait_until("the ClusterOperator to go with its resource", || {
        operator.cluster_operator().is_null()
    });
}

fn the_spec_is_obeyed_and_other_controllers_are_left_alone(scene: &Scene) {
    let operator = OpenShift::create(
        Web::new(scene, &scene.namespace),
        OperatorKind::KubeAPIServer,
    );
    let theirs = json!({"type": "OtherAvailable", "status": "True", "reason": "R", "message": "m", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    scene.kube.merge(
        &format!("{}/status", operator.path()),
        &json!({"status": {"conditions": [theirs], "readyReplicas": 7, "version": "theirs"}}),
    );
    scene.secret("serving", &[("tls.key", b"k")]);
    let _controller = scene.spawn(
        operator
            .command("1", image::WEB)
            .args(["--min-ready-duration=0", "--cert-secrets=serving"]),
    );
    operator.await_revision(1);
    let patch = |spec: Value| scene.kube.merge(&operator.path(), &json!({"spec": spec}));
    let failing = json!({"installerErrorInjection": {"failPropability": 1.0}});
    patch(
        json!({"logLevel": "Trace", "forceRedeploymentReason": "a", "unsupportedConfigOverrides": failing, "succeededRevisionLimit": 1, "failedRevisionLimit": 1}),
    );
    wait_until("NodeInstallerDegraded", || {
        status_of(&operator.cluster_operator())
            .condition("Degraded")
            .is_some_and(|degraded| degraded.reason == "NodeInstaller_InstallerPodFailed")
    });
    assert!(!status_of(&operator.cluster_operator()).is_condition_true("Upgradeable"));
    let (name, installer) = (
        &scene.namespace,
        scene.get("pods/installer-2-retry-1-node-0"),
    );
    for flag in [
        "-v=6",
        "--revision=2",
        &format!("--pod={name}-pod"),
        "--optional-configmaps=spare",
        "--cert-secrets=serving",
    ] {
        assert!(
            items(&installer["spec"]["containers"][0]["args"]).contains(&flag.into()),
            "{flag}"
        );
    }
    assert_eq!(
        installer["metadata"]["ownerReferences"][0]["name"],
        "revision-status-2"
    );
    scene.await_event("InstallerPodFailed", "node-0");

    patch(json!({"forceRedeploymentReason": "b", "unsupportedConfigOverrides": null}));
    scene
        .kubectl(&[
            "staticpod",
            "status",
            "kubeapiserver/cluster",
            "--watch",
            "--timeout=120s",
        ])
        .ok();
    assert!(
        operator.is_at(3)
            && scene
                .kubectl(&["staticpod", "history", "kubeapiserver/cluster"])
                .ok()
                .contains("node-0, node-1, node-2")
    );
    assert!(
        scene
            .kubectl(&["staticpod", "diff", "kubeapiserver/cluster", "2"])
            .ok()
            .contains("+b")
    );
    wait_until("pruning", || {
        scene.get("configmaps/revision-status-1").is_null()
    });
    let stored = &scene.kube.get(&operator.path())["status"];
    assert_eq!(
        json!([
            stored["conditions"][0],
            stored["readyReplicas"],
            stored["version"]
        ]),
        json!([theirs, 7, "theirs"])
    );
    let available = operator
        .status()
        .condition("StaticPodsAvailable")
        .unwrap()
        .message
        .clone();
    assert_eq!(available, "3 nodes are active; 3 nodes are at revision 3");
}

fn a_single_node_has_a_longer_lease_and_no_guards(scene: &Scene) {
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}});
    let spec = json!({"group": "config.openshift.io", "scope": "Cluster", "names": {"kind": "Infrastructure", "plural": "infrastructures"}, "versions": [version]});
    scene.kube.install_crd(&json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": "infrastructures.config.openshift.io"}, "spec": spec}));
    scene.kube.apply(&json!({"apiVersion": "config.openshift.io/v1", "kind": "Infrastructure", "metadata": {"name": "cluster"}, "status": {"controlPlaneTopology": "SingleReplica"}}));
    let operator = OpenShift::create(
        Web::new(scene, &scene.namespace),
        OperatorKind::KubeScheduler,
    );
    let controller = scene.spawn(&mut operator.command("1", image::WEB));
    operator.await_revision(1);
    let leases = scene.kube.list(&format!(
        "/apis/coordination.k8s.io/v1/namespaces/{}/leases",
        scene.namespace
    ));
    assert_eq!(leases[0]["spec"]["leaseDurationSeconds"], 270);
    assert!(
        scene.names("pods?labelSelector=app%3Dguard").is_empty()
            && !controller.log().contains("TRACE")
    );
    scene.kube.merge(
        &operator.path(),
        &json!({"spec": {"operatorLogLevel": "Trace", "forceRedeploymentReason": "a"}}),
    );
    controller.await_log("TRACE");
}

fn guards_follow_the_nodes_and_etcd_keeps_a_gap(scene: &Scene) {
    let operator = OpenShift::create(Web::new(scene, &scene.namespace), OperatorKind::Etcd);
    let name = &scene.namespace;
    let _controller = scene.spawn(&mut operator.command("1", image::WEB));
    let guard = || scene.get(&format!("pods/{name}-guard-node-0"));
    wait_until("a guard", || !guard().is_null());
    let probe = &guard()["spec"]["containers"][0]["readinessProbe"]["httpGet"];
    assert_eq!(
        (&probe["host"], &probe["port"]),
        (&operator.web.mirror(0)["status"]["podIP"], &json!(9980))
    );
    let budget = scene.kube.get(&format!(
        "/apis/policy/v1/namespaces/{name}/poddisruptionbudgets/{name}-guard-pdb"
    ));
    assert_eq!(
        budget["spec"],
        json!({"minAvailable": 2, "selector": {"matchLabels": {"app": "guard"}}})
    );
    let first = guard()["metadata"]["uid"].clone();
    scene
        .kubectl(&["delete", "pod", &format!("{name}-guard-node-0"), "--force"])
        .ok();
    wait_until("another guard", || {
        guard()["metadata"]["uid"]
            .as_str()
            .is_some_and(|uid| first != uid)
    });
    stays("the node is not done before its 30 s", 8, || {
        operator.status().node_statuses[0].current().is_none()
    });

    scene.kube.merge(
        &operator.path(),
        &json!({"spec": {"managementState": "Unmanaged"}}),
    );
    wait_until("Unknown", || {
        status_of(&operator.cluster_operator())
            .conditions
            .iter()
            .filter(|condition| condition.reason == "Unmanaged")
            .count()
            == 5
    });
    operator.web.publish("two");
    stays("no revision is created", 2, || {
        operator.status().latest() == Some(1)
    });
    scene.kube.merge(
        &operator.path(),
        &json!({"spec": {"managementState": "Managed"}}),
    );
    wait_until("the revision", || operator.status().latest() == Some(2));
}
