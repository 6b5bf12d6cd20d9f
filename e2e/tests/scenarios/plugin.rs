//! `kubectl staticpod`.

use std::path::PathBuf;

use e2e::nodes::real::address_of;
use e2e::process::{Ran, Run};
use e2e::scene::Scene;
use e2e::wait_until;
use e2e::web::Web;
use installer_api::manifest::{Manifest, documents, items, to_yaml};
use serde_json::{Value, json};

use crate::files::on_node;

crate::scenarios! {
    Any an_admins_day,
    Any status_does_not_take_an_unseen_edit_for_success,
    Any a_manifest_is_adopted_in_place_and_adopted_again,
    Any all_four_of_kubeadms_manifests_are_adopted,
}

fn plugin(scene: &Scene, args: &[&str]) -> Ran {
    scene.kubectl(&[&["staticpod"], args].concat())
}

fn an_admins_day(scene: &Scene) {
    let _controller = scene.controller();
    scene.secret("key", &[("kept", b"same"), ("word", b"hush-1")]);
    let web = Web::new(scene, &scene.namespace);
    let volumes = json!([{"name": "config", "configMap": {"name": web.config_name()}}, {"name": "key", "secret": {"secretName": "key"}}]);
    web.create(
        json!({"nodeSelector": on_node(0), "backoff": {"initial": "5m"}, "template": {"spec": {"volumes": volumes}}}),
    );
    let run = |verb: &str, rest: &[&str]| plugin(scene, &[&[verb, &web.name], rest].concat());
    let watch = || run("status", &["--watch", "--timeout=150s"]).ok();
    assert!(watch().ends_with("done; revision 1 is on 1 of 1 nodes\n"));

    run("pause", &[]).ok();
    web.publish("two \u{1b}[2J");
    web.await_latest(2);
    scene.secret("key", &[("kept", b"same"), ("word", b"hush-2")]);
    web.await_latest(3);
    run("status", &["--watch", "--timeout=1s"]).fails_with("did not end within 1s");
    let diff = run("diff", &[]).ok();
    assert!(
        diff.contains("-one")
            && diff.contains("+two \\u{1b}[2J")
            && diff.contains("secret/key/word: changed"),
        "{diff}"
    );
    assert!(
        !diff.contains("hush") && !diff.contains("kept") && !diff.contains('\u{1b}'),
        "{diff}"
    );
    run("diff", &["9"]).fails_with("has no revision 9; it keeps 1, 2, 3");

    web.patch(
        json!({"unsupportedConfigOverrides": {"installerErrorInjection": {"failPropability": 1}}}),
    );
    run("resume", &[]).ok();
    web.await_node(0, "a failure", |node| node.next_retry_time.is_some());
    let table = run("status", &[]).ok();
    let row: Vec<&str> = table
        .lines()
        .nth(2)
        .unwrap()
        .split("  ")
        .map(str::trim)
        .filter(|cell| !cell.is_empty())
        .collect();
    assert_eq!(
        [row[0], row[1], row[2], row[3], &row[4][..2], row[5]],
        ["node-0", "1 -> 3", "yes", "1", "7m", "its next retry"],
        "{table}"
    );
    run("retry", &[]).ok();
    run("status", &["--watch"]).fails_with("is degraded");
    web.patch(json!({"unsupportedConfigOverrides": null}));
    run("retry", &[]).ok();
    web.await_revision(3);

    assert!(
        run("undo", &["--to-revision=1"])
            .ok()
            .contains("--follow-inputs")
    );
    let pinned = run("status", &["--watch", "--timeout=150s"]);
    assert_eq!(pinned.status.code(), Some(3));
    assert!(
        pinned.stdout.contains("pinned to the content of 1")
            && web.page(0).as_deref() == Some("one")
    );
    run("undo", &[]).fails_with("no revision before 1");
    plugin(scene, &["adopt", web.manifest(0).to_str().unwrap()]).fails_with("the set is pinned");
    run("resume", &["--follow-inputs"]).ok();
    watch();
    assert!(web.page(0).unwrap().starts_with("two"));
    run("restart", &[]).ok();
    watch();
    let history: Value = serde_json::from_str(&run("history", &["-o", "json"]).ok()).unwrap();
    assert_eq!(
        items(&history)
            .last()
            .map(|last| json!([last["revision"], last["nodes"]])),
        Some(json!([6, ["node-0"]]))
    );
    assert!(
        run("history", &[])
            .ok()
            .contains("pinned to revision 1, secret/key changed")
    );
    assert_eq!(
        documents(run("status", &["-o", "yaml"]).ok().as_bytes()).unwrap()[0]["state"],
        "Done"
    );
    assert!(
        plugin(scene, &["status", "-A", "--context=e2e"])
            .ok()
            .contains(&format!("{0}/{0}: done", web.name))
    );
    plugin(scene, &["status", "absent"]).fails_with("there is no StaticPodSet absent");

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let closed = scene
        .cluster
        .command("kubectl-staticpod")
        .args(["completion", "bash"])
        .stdout(writer)
        .output()
        .unwrap();
    assert!(closed.status.success() && closed.stderr.is_empty());
}

fn status_does_not_take_an_unseen_edit_for_success(scene: &Scene) {
    let controller = scene.controller();
    let web = Web::rolled_out(scene, json!({"nodeSelector": on_node(1)}));
    drop(controller);
    web.publish("two");
    let ran = plugin(scene, &["status", &web.name, "--watch", "--timeout=2s"]);
    assert!(
        !ran.status.success() && ran.stdout.contains("waiting for the controller"),
        "{}",
        ran.stdout
    );
}

fn adopt_and_apply(scene: &Scene, files: &[PathBuf], flags: &[&str]) -> Value {
    let set = scene
        .cluster
        .command("kubectl-staticpod")
        .arg("adopt")
        .args(files)
        .args(flags)
        .run()
        .ok();
    scene
        .cluster
        .command("kubectl")
        .args(["apply", "-f", "-"])
        .run_with_input(set.as_bytes())
        .ok();
    documents(set.as_bytes()).unwrap().remove(0)
}

fn a_manifest_is_adopted_in_place_and_adopted_again(scene: &Scene) {
    let (_controller, web) = (scene.controller(), Web::new(scene, &scene.namespace));
    let page = scene
        .cluster
        .on_node("node-2", &format!("/var/lib/{}", web.name));
    std::fs::create_dir_all(&page).unwrap();
    std::fs::write(page.join("index.html"), "by hand").unwrap();
    let metadata = json!({"name": web.name, "namespace": scene.namespace, "annotations": {"kubeadm.kubernetes.io/note": "this node's"}});
    let spec = json!({"hostNetwork": true, "containers": [web.container(0)], "volumes": [{"name": "config", "hostPath": {"path": format!("/var/lib/{}", web.name)}}]});
    let original =
        to_yaml(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}));
    let file = web.manifest(2).with_file_name(format!("{}.yml", web.name));
    std::fs::write(&file, &original).unwrap();
    wait_until("the pod", || web.page(2).is_some());

    let live = || Manifest::parse(&std::fs::read(&file).unwrap()).unwrap();
    let set = adopt_and_apply(
        scene,
        std::slice::from_ref(&file),
        &["-l", "kubernetes.io/hostname=node-2"],
    );
    web.await_revision(1);
    assert!(!web.manifest(2).exists() && !set.to_string().contains("kubeadm"));
    assert_eq!(
        (
            live().revision(),
            live().annotation("kubeadm.kubernetes.io/note")
        ),
        (Some(1), Some("this node's"))
    );
    let last_good = std::fs::read_link(
        web.directory(2)
            .join(format!("{}-last-known-good", web.name)),
    )
    .unwrap();
    assert_eq!(
        std::fs::read_to_string(
            web.directory(2)
                .join("replaced-manifests")
                .join(last_good.file_name().unwrap())
        )
        .unwrap(),
        original
    );

    // As `kubeadm upgrade` does: the file is written afresh.
    std::fs::write(
        &file,
        original.replace("timeoutSeconds: 10", "timeoutSeconds: 12"),
    )
    .unwrap();
    plugin(scene, &["restart", &web.name]).ok();
    web.await_degraded("ManifestChanged", "kubectl staticpod adopt");
    adopt_and_apply(scene, std::slice::from_ref(&file), &[]);
    web.await_revision(3);
    assert_eq!(
        live().spec()["containers"][0]["readinessProbe"]["timeoutSeconds"],
        12
    );
}

fn all_four_of_kubeadms_manifests_are_adopted(scene: &Scene) {
    let version = scene
        .cluster
        .command("kubeadm")
        .args(["version", "-o", "short"])
        .run()
        .ok();
    for (index, node) in scene.cluster.nodes.iter().enumerate() {
        let config = |kind: &str, mut rest: Value| {
            (rest["apiVersion"], rest["kind"]) = ("kubeadm.k8s.io/v1beta4".into(), kind.into());
            to_yaml(&rest)
        };
        let init = json!({"localAPIEndpoint": {"advertiseAddress": address_of(index)}, "nodeRegistration": {"name": node, "criSocket": "unix:///none"}});
        let config = [
            config("InitConfiguration", init),
            config(
                "ClusterConfiguration",
                json!({"kubernetesVersion": version.trim(), "imageRepository": "localhost"}),
            ),
        ];
        for phase in [["control-plane", "all"], ["etcd", "local"]] {
            let mut kubeadm = scene.cluster.command("kubeadm");
            kubeadm
                .args(["init", "phase"])
                .args(phase)
                .args(["--dry-run", "--config=/dev/stdin"])
                .env("KUBEADM_INIT_DRYRUN_DIR", scene.dir.join(node));
            kubeadm.run_with_input(config.join("---\n").as_bytes()).ok();
        }
    }
    let (_controller, offline) = (
        scene.controller(),
        Vec::from_iter((!e2e::sandbox::has_real_nodes()).then_some("--offline")),
    );
    for name in [
        "etcd",
        "kube-apiserver",
        "kube-controller-manager",
        "kube-scheduler",
    ] {
        let files: Vec<PathBuf> = scene
            .cluster
            .nodes
            .iter()
            .map(|node| scene.dir.join(node).join(format!("{name}.yaml")))
            .collect();
        let adopt = |files: &[PathBuf]| {
            scene
                .cluster
                .command("kubectl-staticpod")
                .args(["adopt", "-o", "json"])
                .args(files)
                .args(&offline)
                .run()
        };
        let mut set: Value = serde_json::from_str(&adopt(&files).ok()).unwrap();
        assert_eq!(
            serde_json::from_str::<Value>(&adopt(&files[..1]).ok()).unwrap()["spec"],
            set["spec"],
            "one file of {name} gives another set"
        );
        let command = |pod: &Value| pod["spec"]["containers"][0]["command"].to_string();
        for (index, file) in files.iter().enumerate() {
            let expanded = command(&set["spec"]["template"])
                .replace("$(HOST_IP)", &address_of(index))
                .replace("$(NODE_NAME)", &scene.cluster.nodes[index]);
            let original = documents(&std::fs::read(file).unwrap()).unwrap().remove(0);
            assert_eq!(
                expanded.replace(",\"--initial-cluster-state=existing\"", ""),
                command(&original)
            );
        }
        let spec = &set["spec"];
        assert!(
            !spec.to_string().contains("10.77.") && spec["manifestName"] == format!("{name}.yaml")
        );
        let expected = match name {
            "etcd" => json!([30, 2380, true]),
            "kube-apiserver" => json!([30, null, false]),
            _ => json!([null, null, false]),
        };
        assert_eq!(
            json!([
                spec["minReadySeconds"],
                spec["peerPort"],
                spec.to_string().contains("state=existing")
            ]),
            expected
        );

        // A revision is created only from a pod that the API server accepts.
        (set["metadata"]["namespace"], set["spec"]["paused"]) =
            (scene.namespace.clone().into(), true.into());
        scene.kube.apply(&set);
        Web::new(scene, name).await_latest(1);
        std::fs::write(
            &files[1],
            std::fs::read_to_string(&files[1])
                .unwrap()
                .replace("hostNetwork: true", "hostNetwork: true\n  hostPID: true"),
        )
        .unwrap();
        adopt(&files).fails_with("at spec.hostPID");
        if name == "etcd" {
            std::fs::write(
                &files[0],
                std::fs::read_to_string(&files[0])
                    .unwrap()
                    .replace("- etcd\n", "- etcd\n    - --force-new-cluster\n"),
            )
            .unwrap();
            adopt(&files[..1]).fails_with("would found its own cluster");
        }
    }
}
