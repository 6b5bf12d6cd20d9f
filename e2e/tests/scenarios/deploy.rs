//! The controller as it is deployed: its manifests, its rights, its metrics and its logs.

use std::process::Command;

use e2e::cluster::{free_port, http_get};
use e2e::kube::name_of;
use e2e::process::{Run, shell};
use e2e::scene::Scene;
use e2e::web::Web;
use e2e::{image, wait_for, wait_until};
use installer_api::manifest::{documents, items};
use serde_json::{Value, json};

use crate::files::on_node;

crate::scenarios! {
    Any the_kustomization_equals_what_manifests_prints,
    Any the_docs_agree_with_the_programs,
    Any a_missing_right_is_named_in_a_condition,
    Any metrics_and_logs_tell_of_a_rollout,
    Alone deployed_it_survives_losing_its_leader_and_a_drain,
}

fn manifests(namespace: &str, image: &str) -> String {
    Command::new("installer-controller")
        .args(["manifests", "--namespace", namespace, "--image", image])
        .run()
        .ok()
}

fn the_kustomization_equals_what_manifests_prints(scene: &Scene) {
    // kustomize writes 1.0 as 1.
    let sorted = |text: String| {
        let mut objects = documents(text.replace(".0\n", "\n").as_bytes()).unwrap();
        objects.sort_by_key(|object| object["kind"].to_string());
        objects
    };
    let built = scene
        .cluster
        .command("kubectl")
        .arg("kustomize")
        .arg(e2e::tools::workspace().join("deploy"))
        .run()
        .ok();
    let printed = manifests(
        "staticpod-system",
        concat!("staticpod-installer:", env!("CARGO_PKG_VERSION")),
    );
    assert!(sorted(built) == sorted(printed), "run `make generate`");
}

fn the_docs_agree_with_the_programs(scene: &Scene) {
    for (path, text) in e2e::generated::files(&scene.cluster.dir.join("bin")) {
        assert!(
            std::fs::read_to_string(&path).unwrap() == text,
            "{} is out of date; run `make generate`",
            path.display()
        );
    }
    let root = e2e::tools::workspace().display();
    let causes = format!(
        r#"sed -n '/pub fn reason/,/^    }}/p' {root}/installer-controller/src/plan/degraded.rs | grep -oP '"\K\w+(?=")'"#
    );
    let failures = format!(
        r"sed -n '/^pub enum Reason/,/^}}/s/^    \(\w*\),$/\1/p' {root}/installer-api/src/resource/reason.rs"
    );
    let reasons = shell(&format!("{causes}; {failures}"));
    let guide = shell(&format!("cat {root}/docs/troubleshooting.md"));
    assert!(reasons.contains("NameTaken") && reasons.contains("Halted"));
    for reason in reasons.lines() {
        assert!(
            guide.contains(&format!("`{reason}`")),
            "docs/troubleshooting.md lacks {reason}"
        )
    }
}

fn a_missing_right_is_named_in_a_condition(scene: &Scene) {
    let role = format!(
        "/apis/rbac.authorization.k8s.io/v1/namespaces/{}/roles/installer-controller",
        scene.namespace
    );
    let rules = scene.kube.get(&role)["rules"].clone();
    let without = |rights: &[(&str, &str)]| {
        let mut rules = rules.clone();
        for rule in rules.as_array_mut().unwrap() {
            for (resource, verb) in rights {
                if rule["resources"][0] == *resource {
                    rule["verbs"]
                        .as_array_mut()
                        .unwrap()
                        .retain(|allowed| allowed != verb);
                }
            }
        }
        scene.kube.merge(&role, &json!({"rules": rules}));
    };
    without(&[("secrets", "list"), ("serviceaccounts", "patch")]);
    let _controller = scene.controller();
    let web = Web::new(scene, &scene.namespace);
    web.create(json!({"nodeSelector": on_node(0)}));
    web.await_degraded("Forbidden", "cannot list resource \"secrets\"");
    without(&[("serviceaccounts", "patch")]);
    web.await_degraded("Forbidden", "cannot patch resource \"serviceaccounts\"");
    // Without this one the kubelet is not woken, and the rollout is only slower.
    without(&[("pods", "patch")]);
    assert!(!web.await_revision(1).is_condition_true("Degraded"));
    let history = web.record();
    web.publish("two");
    web.await_revision(2);
    let names_it = |status: &installer_api::resource::Status| {
        status
            .condition("Progressing")
            .unwrap()
            .message
            .contains("cannot patch resource \"pods\"")
    };
    assert!(web.statuses(&history).iter().any(names_it) || !e2e::sandbox::has_real_nodes());

    let account = format!(
        "--as=system:serviceaccount:{0}:{0}-installer-sa",
        scene.namespace
    );
    let may = |what: &[&str]| {
        scene
            .kubectl(&[&["auth", "can-i", &account], what].concat())
            .status
            .success()
    };
    assert!(
        may(&["get", "secrets"])
            && !may(&["list", "secrets"])
            && !may(&["create", "pods"])
            && !may(&["get", "nodes"])
    );
}

fn metrics_and_logs_tell_of_a_rollout(scene: &Scene) {
    let address = format!("127.0.0.1:{}", free_port());
    let controller = scene.spawn(scene.controller_command(&scene.kubeconfig).args([
        "--listen",
        &address,
        "--log-format=json",
    ]));
    let web = Web::rolled_out(
        scene,
        json!({"nodeSelector": on_node(1), "backoff": {"initial": "1m"}}),
    );
    web.patch(json!({"unsupportedConfigOverrides": {"installerErrorInjection": {"failPropability": 1}}, "forceRedeploymentReason": "x"}));
    let set = format!("set=\"{0}/{0}\"", web.name);
    let metrics = || http_get(&address, "/metrics").unwrap();
    for line in [
        format!("staticpod_failures_total{{{set},reason=\"InstallerFailed\"}} 1"),
        format!("staticpod_backoff_seconds{{{set}}} 90"),
        format!("staticpod_nodes{{{set},revision=\"1\"}} 1"),
        "staticpod_rollout_duration_seconds_count 1".into(),
        "staticpod_install_duration_seconds_count 1".into(),
        "staticpod_api_requests_total{method=\"POST\"}".into(),
    ] {
        wait_until(&line, || metrics().contains(&line));
    }
    let alerts =
        std::fs::read_to_string(e2e::tools::workspace().join("deploy/alerts.yaml")).unwrap();
    let used = alerts
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("staticpod_"));
    for metric in used {
        assert!(metrics().contains(metric), "no {metric}");
    }

    let lines: Vec<Value> = controller
        .log()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let done = lines
        .iter()
        .find(|line| line["reason"] == "NodeCurrentRevisionChanged")
        .unwrap();
    assert_eq!(
        json!([done["span"]["set"], done["node"], done["span"]["revision"]]),
        json!([format!("{0}/{0}", web.name), "node-1", 1])
    );
    scene.kube.delete(&web.path());
    wait_until("the set's series to go", || !metrics().contains(&set));
}

fn deployed_it_survives_losing_its_leader_and_a_drain(scene: &Scene) {
    let taint = |suffix: &str| {
        scene
            .kubectl(&[
                "taint",
                "nodes",
                "--all",
                &format!("node-role.kubernetes.io/control-plane:NoSchedule{suffix}"),
            ])
            .ok()
    };
    taint("");
    scene
        .cluster
        .command("kubectl")
        .args(["apply", "-f", "-"])
        .run_with_input(manifests(&scene.namespace, image::INSTALLER).as_bytes())
        .ok();
    scene
        .kubectl(&[
            "rollout",
            "status",
            "deployment/installer-controller",
            "--timeout=120s",
        ])
        .ok();
    let controllers = || {
        scene
            .kube
            .list(&scene.path("pods?labelSelector=app.kubernetes.io/name"))
    };
    assert_ne!(
        controllers()[0]["spec"]["nodeName"],
        controllers()[1]["spec"]["nodeName"]
    );
    let leader = || {
        wait_for("a leader", || {
            let lease = scene.kube.get(&format!(
                "/apis/coordination.k8s.io/v1/namespaces/{}/leases/staticpodset-controller-lock",
                scene.namespace
            ));
            let uid = lease["spec"]["holderIdentity"]
                .as_str()?
                .split_once('_')?
                .0
                .to_owned();
            controllers().into_iter().find(|pod| {
                pod["metadata"]["uid"] == uid && pod["metadata"]["deletionTimestamp"].is_null()
            })
        })
    };
    let web = Web::rolled_out(scene, json!({}));
    let pods = scene.kube.record("v1", "Pod", Some(&scene.namespace));
    // The rollout cannot end before the drain has.
    let lock = web.hold_installers(2);
    web.publish("two");
    web.await_node(0, "its target", |node| {
        node.target() == Some(2) || node.current() == Some(2)
    });
    scene.kubectl(&["delete", "pod", name_of(&leader())]).ok();
    let node = leader()["spec"]["nodeName"].as_str().unwrap().to_owned();
    scene
        .kubectl(&[
            "drain",
            &node,
            "--force",
            "--delete-emptydir-data",
            "--timeout=120s",
        ])
        .ok();
    drop(lock);
    web.await_revision(2);
    assert_eq!(web.pages(), ["two"; 3]);
    assert!(
        controllers()
            .iter()
            .all(|pod| pod["spec"]["nodeName"] != node)
    );
    scene.kubectl(&["uncordon", &node]).ok();
    taint("-");

    let versions = pods.versions();
    let is_new_mirror = |pod: &&Value| pod["metadata"]["labels"]["revision"] == "2";
    let mirrors: std::collections::BTreeSet<_> = versions
        .iter()
        .filter(is_new_mirror)
        .map(|pod| pod["metadata"]["annotations"]["kubernetes.io/config.hash"].to_string())
        .collect();
    assert_eq!(mirrors.len(), 3, "a node was installed twice");
    let installer = versions
        .iter()
        .find(|pod| pod["metadata"]["labels"]["app"] == "installer")
        .unwrap();
    let host_paths: Vec<&Value> = items(&installer["spec"]["volumes"])
        .iter()
        .filter_map(|volume| volume.pointer("/hostPath/path"))
        .collect();
    assert_eq!(
        json!(host_paths),
        json!([
            format!("/etc/kubernetes/static-pod-resources/{0}_{0}", web.name),
            "/etc/kubernetes/manifests"
        ])
    );
}
