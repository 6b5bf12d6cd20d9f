//! Creating revisions and rolling them out.

use std::time::Duration;

use e2e::kube::name_of;
use e2e::openshift::{OpenShift, rendered_pod};
use e2e::proxy::Proxy;
use e2e::scene::Scene;
use e2e::web::Web;
use e2e::{image, stays, wait_for, wait_until};
use installer_api::manifest::{documents, items};
use installer_api::resource::{OperatorKind, Status};
use serde_json::json;

crate::scenarios! {
    Any s07_late_watch_events_never_start_two_nodes,
    Any a_change_reaches_every_node_one_at_a_time,
    Any a_failing_installer_backs_off_to_the_cap_until_a_new_revision,
    Any s02_s35_an_installer_that_cannot_start_is_superseded,
    Any s03_a_force_deleted_installer_is_made_again,
    Any s04_a_passing_fault_is_retried_across_a_restart,
    Any s11_s12_an_unready_pod_holds_the_next_node_and_no_other_set,
    Kubelets s22_a_burst_of_revisions_starts_only_the_last,
    Kubelets s25_s26_an_argument_restarts_the_pod_and_a_spelled_out_default_completes,
    Alone s26_a_change_of_key_order_completes,
    Any s28_s31_a_broken_set_is_named_and_touches_nothing,
    Any s32_only_whole_revisions_are_installed_and_old_numbers_are_adopted,
    Any s36_a_secret_arrives_whole_and_shows_nowhere,
    Any the_crd_defaults_validates_and_explains,
}

/// No two nodes have a target at once, and no number goes down.
#[track_caller]
pub fn assert_orderly(statuses: &[Status]) {
    for status in statuses {
        assert!(
            status
                .node_statuses
                .iter()
                .filter(|node| node.target().is_some())
                .count()
                <= 1,
            "{status:#?}"
        );
    }
    for pair in statuses.windows(2) {
        assert!(pair[0].latest() <= pair[1].latest());
        assert!(
            pair[0]
                .node_statuses
                .iter()
                .zip(&pair[1].node_statuses)
                .all(|(before, after)| before.current() <= after.current())
        );
    }
}

fn a_change_reaches_every_node_one_at_a_time(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::rolled_out(scene, json!({}));
    assert_eq!(web.pages(), ["one"; 3]);
    let history = web.record();
    web.publish("two");
    web.await_revision(2);
    assert_eq!(web.pages(), ["two"; 3]);
    let statuses = web.statuses(&history);
    assert_orderly(&statuses);
    let mut order: Vec<&str> = statuses
        .iter()
        .flat_map(|status| &status.node_statuses)
        .filter(|node| node.target().is_some())
        .map(|node| node.node_name.as_str())
        .collect();
    order.dedup();
    assert_eq!(order, ["node-0", "node-1", "node-2"]);
    assert!(
        statuses
            .iter()
            .all(|status| status.available_nodes >= Some(2))
    );
    scene.await_event(
        "RevisionTriggered",
        &format!("required configmap/{} has changed", web.config_name()),
    );
    scene.await_event("NodeCurrentRevisionChanged", "node-2 runs revision 2");
    let table = scene.kubectl(&["get", "sps"]).ok();
    assert_eq!(
        table
            .lines()
            .nth(1)
            .unwrap()
            .split_whitespace()
            .take(7)
            .collect::<Vec<_>>(),
        [&web.name, "2", "3", "3", "3", "False", "False"]
    );

    web.patch(json!({"paused": true}));
    let path = scene.path(&format!("configmaps/{}", web.config_name()));
    scene.kube.merge(
        &path,
        &json!({"metadata": {"labels": {"only": "metadata"}}}),
    );
    scene
        .kube
        .merge(&path, &json!({"binaryData": {"logo": "AP8="}}));
    web.await_latest(3);
    assert_eq!(
        scene.get(&format!("configmaps/{}-{}-3", web.name, web.config_name()))["binaryData"]["logo"],
        "AP8="
    );
    web.patch(json!({"forceRedeploymentReason": "again"}));
    web.await_latest(4);
    stays("a paused set starts no node", 2, || {
        web.installers().len() == 6
    });
}

/// Red Hat bug 1993800's check, and S5.
fn a_failing_installer_backs_off_to_the_cap_until_a_new_revision(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::rolled_out(
        scene,
        json!({"backoff": {"initial": "250ms", "factor": 2, "max": "2s"}}),
    );
    let (history, pods) = (
        web.record(),
        scene.kube.record("v1", "Pod", Some(&scene.namespace)),
    );
    web.patch(json!({"unsupportedConfigOverrides": {"installerErrorInjection": {"failPropability": 1.0}}, "forceRedeploymentReason": "fail"}));
    let node = web.await_node(0, "seven failures", |node| {
        node.last_failed_count >= Some(7)
    });
    assert_eq!(
        (node.failed(), node.current(), node.target()),
        (Some(2), Some(1), Some(2))
    );
    assert!(
        node.last_failed_revision_errors[0].starts_with("installer: "),
        "{node:?}"
    );
    assert_eq!(web.pages(), ["one"; 3]);
    assert!(
        web.installers()
            .iter()
            .filter(|name| name.starts_with("installer-2"))
            .count()
            <= 6
    );
    web.await_degraded("InstallerFailed", "node-0: revision 2: installer: ");

    let mut waits: Vec<_> = web
        .statuses(&history)
        .iter()
        .map(|status| status.node_statuses[0].clone())
        .filter(|node| node.next_retry_time.is_some())
        .collect();
    waits.dedup_by_key(|node| node.last_failed_count);
    let delays: Vec<i64> = waits
        .iter()
        .map(|node| {
            (node.next_retry_time.unwrap() - node.last_failed_time.unwrap()).num_milliseconds()
        })
        .collect();
    assert_eq!(delays[..5], [500, 1000, 2000, 2000, 2000]);
    assert!(
        waits
            .windows(2)
            .all(|pair| pair[1].last_failed_time > pair[0].next_retry_time)
    );
    let mut names: Vec<String> = Vec::new();
    for name in pods
        .versions()
        .iter()
        .filter_map(|pod| Some(name_of(pod).split_once("-installer-2")?.1.to_owned()))
    {
        names.extend((!names.contains(&name)).then_some(name));
    }
    assert_eq!(
        names[..3],
        ["-node-0", "-retry-1-node-0", "-retry-2-node-0"]
    );

    // With ten minutes to wait, only the new revision can be what starts the next installer.
    web.patch(json!({"backoff": {"initial": "10m", "max": "10m"}}));
    web.await_node(0, "the long wait", |node| {
        node.next_retry_time > Some(chrono::Utc::now() + Duration::from_secs(500))
    });
    web.patch(json!({"unsupportedConfigOverrides": null, "forceRedeploymentReason": "fixed"}));
    assert!(!web.await_revision(3).is_condition_true("Degraded"));
    assert!(web.installers().contains(&"installer-3-node-0".into()));
}

fn s02_s35_an_installer_that_cannot_start_is_superseded(scene: &Scene) {
    let controller = scene.controller();
    let web = Web::rolled_out(scene, json!({}));
    drop(controller);
    let controller = scene.spawn(
        scene
            .controller_command(&scene.kubeconfig)
            .env("OPERATOR_IMAGE", image::MISSING),
    );
    web.publish("two");
    web.await_degraded("ImagePullFailed", image::MISSING);
    drop(controller);
    web.publish("three");
    let _controller = scene.controller();
    assert!(!web.await_revision(3).is_condition_true("Degraded"));
    assert_eq!(web.pages(), ["three"; 3]);
    wait_until("the Pending installer to go", || {
        !web.installers().contains(&"installer-2-node-0".into())
    });
    assert!(!std::fs::read_dir(web.directory(0)).unwrap().any(|entry| {
        entry
            .unwrap()
            .file_name()
            .to_string_lossy()
            .contains("-pod-2-")
    }));
}

fn s03_a_force_deleted_installer_is_made_again(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::rolled_out(scene, json!({}));
    let lock = web.hold_installers(0);
    web.publish("two");
    let name = format!("{}-installer-2-node-0", web.name);
    let uid = || {
        scene.get(&format!("pods/{name}"))["metadata"]["uid"]
            .as_str()
            .map(str::to_owned)
    };
    let first = wait_for("the installer", uid);
    if e2e::sandbox::has_real_nodes() {
        wait_until("it to run", || {
            scene.get(&format!("pods/{name}"))["status"]["phase"] == "Running"
        });
    }
    scene
        .kubectl(&["delete", "pod", &name, "--force", "--wait=false"])
        .ok();
    wait_until("another", || uid().is_some_and(|second| second != first));
    drop(lock);
    web.await_revision(2);
    assert_eq!(web.pages(), ["two"; 3]);
}

fn s04_a_passing_fault_is_retried_across_a_restart(scene: &Scene) {
    let controller = scene.controller();
    let web = Web::rolled_out(scene, json!({"backoff": {"initial": "1s", "factor": 3}}));
    // Root writes to a directory whatever its mode, so it is the lock that is made impossible to open.
    let lock = web.directory(0).join(format!(".{}-pod.lock", web.name));
    std::fs::remove_file(&lock).unwrap();
    std::fs::create_dir(&lock).unwrap();
    web.publish("two");
    let failed = web.await_node(0, "two failures", |node| node.last_failed_count == Some(2));
    assert!(
        failed.last_failed_revision_errors[0].starts_with("installer: cannot open the lock"),
        "{failed:?}"
    );
    let due = failed.next_retry_time.unwrap();
    assert_eq!((due - failed.last_failed_time.unwrap()).num_seconds(), 9);
    drop(controller);
    std::fs::remove_dir(&lock).unwrap();
    let _controller = scene.controller();
    wait_until("the retry", || {
        web.installers()
            .contains(&"installer-2-retry-2-node-0".into())
    });
    assert!(chrono::Utc::now() >= due, "the restart cut the delay short");
    web.await_revision(2);
}

fn s07_late_watch_events_never_start_two_nodes(scene: &Scene) {
    let proxy = Proxy::start(scene.cluster, &scene.kubeconfig);
    let _controller = scene.spawn(&mut scene.controller_command(&proxy.kubeconfig));
    let web = Web::rolled_out(scene, json!({}));
    let history = web.record();
    proxy.faults().watch_delay = Duration::from_secs(10);
    web.publish("two");
    web.await_node(1, "its target", |node| node.target() == Some(2));
    proxy.faults().watch_delay = Duration::ZERO;
    web.await_revision(2);
    assert_orderly(&web.statuses(&history));
    assert_eq!(web.installers().len(), 6);
}

fn s11_s12_an_unready_pod_holds_the_next_node_and_no_other_set(scene: &Scene) {
    let _controller = scene.controller();
    let other = Web::new(scene, &format!("{}-other", scene.namespace));
    other.create(json!({}));
    let web = Web::rolled_out(scene, json!({}));
    other.await_revision(1);
    let untouched = || {
        (0..3)
            .map(|index| {
                (
                    std::fs::read(other.manifest(index)).unwrap(),
                    other.mirror(index)["status"]["containerStatuses"][0]["containerID"].clone(),
                )
            })
            .collect::<Vec<_>>()
    };
    let before = untouched();
    web.publish_broken();
    wait_until("the new pod", || {
        web.mirror(0)["metadata"]["labels"]["revision"] == "2"
    });
    stays("the next node is untouched", 5, || {
        web.node(1).target().is_none() && web.page(1).as_deref() == Some("one")
    });
    web.publish("three");
    web.await_revision(3);
    assert_eq!(untouched(), before);
}

fn s22_a_burst_of_revisions_starts_only_the_last(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::new(scene, &scene.namespace);
    let selector = json!({"matchLabels": {"kubernetes.io/hostname": "node-1"}});
    web.create(json!({"nodeSelector": selector, "template": {"spec": {"containers": [web.container(20)]}}}));
    web.await_revision(1);
    let pods = scene.kube.record("v1", "Pod", Some(&scene.namespace));
    // Each is written before the next is published, all while the old pod is stopping.
    for revision in 2..=4 {
        web.publish(&revision.to_string());
        wait_until("the write", || web.live(1).revision() == Some(revision));
    }
    assert_eq!(
        web.page(1).as_deref(),
        Some("one"),
        "the old pod stopped before the burst was over"
    );
    web.await_revision(4);
    assert_eq!(web.page(1).as_deref(), Some("4"));
    let started = |revision: &str| {
        pods.versions()
            .iter()
            .any(|pod| pod["metadata"]["labels"]["revision"] == revision)
    };
    assert!(!started("2") && !started("3"));
    // Beside the old pod, it would have found its port taken and been restarted.
    assert_eq!(
        web.mirror(1)["status"]["containerStatuses"][0]["restartCount"],
        0
    );
}

fn s25_s26_an_argument_restarts_the_pod_and_a_spelled_out_default_completes(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::new(scene, &scene.namespace);
    let template = |word: &str| {
        let mut container = web.container(0);
        let script = container["command"][2]
            .as_str()
            .unwrap()
            .replace("-h /config", "-h /");
        container["command"] = json!([
            "sh",
            "-c",
            format!("echo -n $0 $NODE_NAME > /index.html; {script}"),
            word
        ]);
        container["env"] = json!([{"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}]);
        json!({"template": {"metadata": {"uid": "fixed"}, "spec": {"containers": [container]}}})
    };
    web.create(template("old"));
    web.await_revision(1);
    web.patch(template("REVISION"));
    web.await_revision(2);
    assert_eq!(
        web.pages(),
        ["REVISION node-0", "REVISION node-1", "REVISION node-2"]
    );

    // The kubelet fills defaults in before it hashes a pod, so to it this is the same pod.
    web.patch_pod(json!({"dnsPolicy": "ClusterFirst", "restartPolicy": "Always"}));
    web.await_revision(3);
}

/// The API server sorts a set's keys. In library-go's layout the pod is text, which keeps its order.
fn s26_a_change_of_key_order_completes(scene: &Scene) {
    let operator = OpenShift::create(
        Web::new(scene, &scene.namespace),
        OperatorKind::KubeControllerManager,
    );
    let _controller = scene.spawn(&mut operator.command("1", image::WEB));
    operator.await_revision(1);
    let text = rendered_pod(&operator.web, image::WEB);
    let pod = documents(text.as_bytes()).unwrap().remove(0);
    let fields: Vec<String> = pod
        .as_object()
        .unwrap()
        .iter()
        .rev()
        .map(|(key, value)| format!("\"{key}\":{value}"))
        .collect();
    scene.config_map(
        &format!("{}-pod", operator.web.name),
        json!({"pod.yaml": format!("{{{}}}", fields.join(","))}),
    );
    operator.await_revision(2);
    assert_eq!(operator.web.pages(), ["one"; 3]);
}

fn s28_s31_a_broken_set_is_named_and_touches_nothing(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::rolled_out(scene, json!({"deletionPolicy": "Remove"}));
    let good = web.set(json!({"deletionPolicy": "Remove"}))["spec"].clone();
    let with = |field: &str, value| {
        let mut container = web.container(0);
        container[field] = value;
        json!({"template": {"spec": {"containers": [container]}}})
    };
    for (spec, reason, text) in [
        (
            with("envFrom", json!([{"secretRef": {"name": "s"}}])),
            "InvalidTemplate",
            "spec.template.spec.containers[0].envFrom: a static pod may not",
        ),
        (
            with("ports", json!([{"containerPort": 80, "protocol": "HTTP"}])),
            "InvalidTemplate",
            "the API server refuses the pod",
        ),
        (
            with("comand", json!(["sh"])),
            "InvalidTemplate",
            "unknown field \"spec.containers[0].comand\"",
        ),
        (
            with("env", json!([{"name": "A", "value": 1}])),
            "InvalidTemplate",
            "env[0].value: expected a string",
        ),
        (
            json!({"template": {"spec": {"containers": "none"}}}),
            "InvalidTemplate",
            "needs at least one container",
        ),
        (
            json!({"nodeSelector": {"matchExpressions": [{"key": "a", "operator": "Near"}]}}),
            "InvalidSpec",
            "spec.nodeSelector",
        ),
        (
            json!({"nodeSelector": {"matchExpressions": [{"key": "absent", "operator": "Exists"}]}}),
            "NoNodesSelected",
            "matches no node",
        ),
    ] {
        web.patch(spec);
        web.await_degraded(reason, text);
        scene.await_event(reason, text);
        web.patch(
            json!({"nodeSelector": {"matchExpressions": null}, "template": good["template"]}),
        );
        wait_until("Degraded to clear", || {
            !web.status().is_condition_true("Degraded")
        });
    }
    scene
        .kube
        .delete(&scene.path(&format!("configmaps/{}", web.config_name())));
    web.await_degraded(
        "MissingInput",
        &format!("configmap/{} does not exist", web.config_name()),
    );
    scene.await_event("MissingInput", &web.config_name());

    let nowhere = Web::new(scene, &format!("{}-nowhere", scene.namespace));
    nowhere.create(json!({"nodeSelector": {"matchLabels": {"absent": "label"}}}));
    let other = Web::new(scene, &format!("{}-other", scene.namespace));
    other.create(json!({}));
    other.await_revision(1);
    nowhere.await_degraded("NoNodesSelected", "absent=label");
    assert_eq!(
        (web.status().latest(), nowhere.status().latest()),
        (Some(1), None)
    );
    assert_eq!(
        web.installers()
            .iter()
            .filter(|name| name.starts_with("installer"))
            .count(),
        3
    );
    assert_eq!(web.pages(), ["one"; 3]);
}

fn s32_only_whole_revisions_are_installed_and_old_numbers_are_adopted(scene: &Scene) {
    let proxy = Proxy::start(scene.cluster, &scene.kubeconfig);
    let controller = scene.spawn(&mut scene.controller_command(&proxy.kubeconfig));
    let web = Web::rolled_out(scene, json!({}));
    let marker = |revision: i32| format!("configmaps/{}-revision-status-{revision}", web.name);
    scene.secret("key", &[("k", b"v")]);
    proxy.faults().stall_matching = Some(format!("PATCH {}", scene.path(&marker(3))));
    web.publish_broken();
    web.await_latest(2);
    web.patch_pod(json!({"volumes": [{"name": "config", "configMap": {"name": web.config_name()}}, {"name": "key", "secret": {"secretName": "key"}}]}));
    wait_until("half a revision", || {
        !scene
            .get(&format!("configmaps/{}-pod-3", web.name))
            .is_null()
    });
    drop(controller);
    assert_eq!(
        scene.get(&marker(3))["metadata"]["annotations"]["operator.openshift.io/revision-ready"],
        "false"
    );
    assert_eq!(web.status().latest(), Some(2));
    web.publish("three");
    let controller = scene.controller();
    web.await_revision(3);
    assert_eq!(web.pages(), ["three"; 3]);

    drop(controller);
    for revision in 1..=3 {
        scene.kube.merge(
            &scene.path(&marker(revision)),
            &json!({"metadata": {"annotations": null}}),
        );
    }
    let installers = web.installers();
    scene.kube.merge(
        &format!("{}/status", web.path()),
        &json!({"status": {"latestAvailableRevision": null}}),
    );
    let _controller = scene.controller();
    web.await_revision(3);
    assert!(scene.get(&marker(4)).is_null());
    assert_eq!(web.installers(), installers);
}

fn s36_a_secret_arrives_whole_and_shows_nowhere(scene: &Scene) {
    use std::os::unix::fs::PermissionsExt;
    const SECRET: &str = "hush-REVISION-NODE_NAME-hush";
    let controller = scene.spawn(scene.controller_command(&scene.kubeconfig).arg("-v=10"));
    scene.secret("page", &[("word", b"first"), ("unused", b"")]);
    let volume = json!({"name": "config", "secret": {"secretName": "page", "items": [{"key": "word", "path": "index.html", "mode": 0o400}]}});
    let optional = json!({"name": "spare", "configMap": {"name": "absent", "optional": true}});
    let web = Web::rolled_out(
        scene,
        json!({"template": {"spec": {"volumes": [volume, optional]}}}),
    );
    let history = web.record();
    scene.secret("page", &[("word", SECRET.as_bytes())]);
    web.await_revision(2);
    assert_eq!(web.pages(), [SECRET; 3]);

    let mut entries = std::fs::read_dir(web.directory(0))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let directory = entries
        .find(|path| path.to_string_lossy().contains("-pod-2-"))
        .unwrap();
    let mode = |path: &str| {
        directory
            .join(path)
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o777
    };
    assert_eq!(
        [
            mode(""),
            mode("volumes/config/index.html"),
            mode("volumes/spare")
        ],
        [0o700, 0o400, 0o755]
    );
    assert_eq!(
        items(&web.mirror(0)["spec"]["containers"][0]["volumeMounts"])[0]["readOnly"],
        true
    );

    let mut public = format!(
        "{}{:?}{}",
        controller.log(),
        history.versions(),
        scene
            .kubectl(&["get", "events,pods,configmaps", "-o", "json"])
            .ok()
    );
    if e2e::sandbox::has_real_nodes() {
        public += &scene.kubectl(&["logs", "-l", "app=installer"]).ok();
    }
    assert!(public.contains("required secret/page has changed"));
    let encoded = json!(k8s_openapi::ByteString(SECRET.into()));
    assert!(!public.contains("hush") && !public.contains(encoded.as_str().unwrap()));
}

fn the_crd_defaults_validates_and_explains(scene: &Scene) {
    let web = Web::new(scene, &scene.namespace);
    web.create(json!({}));
    let stored = scene.kube.get(&web.path());
    assert_eq!(
        stored["spec"]["backoff"],
        json!({"initial": "10s", "factor": 1.5, "max": "10m"})
    );
    let defaults = [
        "maxUnavailable",
        "progressDeadlineSeconds",
        "onFailure",
        "revisionHistoryLimit",
        "deletionPolicy",
    ]
    .map(|field| &stored["spec"][field]);
    assert_eq!(json!(defaults), json!([1, 300, "Auto", 5, "Orphan"]));
    assert_eq!(stored["status"]["observedGeneration"], -1);
    for bad in [
        json!({"backoff": {"max": "11m"}}),
        json!({"backoff": {"initial": "soon"}}),
        json!({"backoff": {"factor": 0.5}}),
        json!({"maxUnavailable": 0}),
        json!({"maxUnavailable": "101%"}),
        json!({"onFailure": "Retry"}),
        json!({"manifestName": "other.yaml"}),
        json!({"nodeSelector": null}),
    ] {
        assert_eq!(
            scene
                .kube
                .try_merge(&web.path(), &json!({"spec": bad}))
                .err()
                .and_then(|error| error.code()),
            Some(422),
            "{bad}"
        );
    }
    let mut escaping = Web::new(scene, "escaping").set(json!({"manifestName": "../x"}));
    assert!(scene.kube.try_apply(&escaping).is_err());
    escaping["spec"]["manifestName"] = "x.yaml".into();
    scene.kube.apply(&escaping);
    wait_until("kubectl explain", || {
        scene
            .kubectl(&["explain", "sps.spec.peerPort"])
            .stdout
            .contains("gives way")
    });
}
