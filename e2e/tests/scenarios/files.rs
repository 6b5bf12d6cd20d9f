//! A set's files on its nodes: edits, conflicts, pruning, and what a real kubelet makes of them.

use e2e::cluster::free_port;
use e2e::process::{Run, shell};
use e2e::scene::Scene;
use e2e::web::Web;
use e2e::{image, wait_for, wait_until};
use installer_api::protocol::names::{MANIFEST_DIR, RESOURCE_DIR};
use serde_json::{Value, json};

use crate::node_root::visible;

crate::scenarios! {
    Any s20_another_file_for_the_same_pod_stops_the_install,
    Any s21_a_hand_edit_stops_the_install_until_it_is_overwritten,
    Any another_sets_manifest_stops_the_install,
    Any history_is_pruned_in_the_api_and_on_disk,
    Kubelets s19_the_kubelet_never_reads_half_a_manifest,
    Kubelets yaml_is_read_as_the_kubelet_reads_it,
    Kubelets a_pod_that_is_not_root_reads_its_files_through_fs_group,
    Alone s34_after_an_etcd_restore_every_node_runs_the_new_content,
}

pub fn on_node(index: usize) -> Value {
    json!({"matchLabels": {"kubernetes.io/hostname": format!("node-{index}")}})
}

pub fn revision_directories(web: &Web, index: usize) -> Vec<String> {
    let number = |name: &String| Some(name.split_once("-pod-")?.1.split_once('-')?.0.to_owned());
    visible(&web.directory(index))
        .iter()
        .filter_map(number)
        .collect()
}

fn s20_another_file_for_the_same_pod_stops_the_install(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::rolled_out(
        scene,
        json!({"nodeSelector": on_node(0), "backoff": {"initial": "1s", "factor": 1}}),
    );
    let backup = web.manifest(0).with_extension("yaml.bak");
    std::fs::copy(web.manifest(0), &backup).unwrap();
    web.publish("two");
    web.await_degraded(
        "ManifestConflict",
        &format!(
            "{0}-pod.yaml.bak names the pod {0}/{0}, as {0}-pod.yaml does",
            web.name
        ),
    );
    assert_eq!(web.node(0).current(), Some(1));
    std::fs::remove_file(backup).unwrap();
    web.await_revision(2);
}

fn s21_a_hand_edit_stops_the_install_until_it_is_overwritten(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::rolled_out(
        scene,
        json!({"nodeSelector": on_node(0), "backoff": {"initial": "10m"}}),
    );
    let edited = std::fs::read_to_string(web.manifest(0))
        .unwrap()
        .replace("\"timeoutSeconds\": 10", "\"timeoutSeconds\": 11");
    std::fs::write(web.manifest(0), &edited).unwrap();
    web.publish("two");
    web.await_degraded("ManifestChanged", "was changed on the node");
    assert_eq!(std::fs::read_to_string(web.manifest(0)).unwrap(), edited);
    let root = scene.cluster.on_node("node-0", RESOURCE_DIR);
    let mut inspect = scene.cluster.command("installer-cli");
    inspect
        .args(["inspect", &web.name, "--resource-dir"])
        .arg(root)
        .arg("--pod-manifest-dir")
        .arg(web.manifest(0).parent().unwrap());
    assert!(
        inspect
            .run()
            .ok()
            .contains("at spec.containers[0].readinessProbe.timeoutSeconds")
    );

    scene
        .kubectl(&["staticpod", "retry", &web.name, "--overwrite"])
        .ok();
    web.await_revision(2);
    let kept = web.directory(0).join("replaced-manifests");
    assert_eq!(
        std::fs::read_to_string(kept.join(&visible(&kept)[0])).unwrap(),
        edited
    );
}

fn another_sets_manifest_stops_the_install(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::rolled_out(scene, json!({"nodeSelector": on_node(0)}));
    let rival = Web::new(scene, "rival");
    rival.create(
        json!({"nodeSelector": on_node(0), "manifestName": format!("{}-pod.yaml", web.name)}),
    );
    rival.await_degraded(
        "ManifestConflict",
        &format!("belongs to the set {0}/{0}, not to {0}/rival", web.name),
    );
    assert_eq!(web.page(0).as_deref(), Some("one"));
}

fn history_is_pruned_in_the_api_and_on_disk(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::rolled_out(
        scene,
        json!({"nodeSelector": on_node(2), "revisionHistoryLimit": 1}),
    );
    for revision in 2..=4 {
        web.publish(&revision.to_string());
        web.await_revision(revision);
    }
    wait_until("all to go but the one that probation may need", || {
        web.installers() == ["installer-3-node-2", "installer-4-node-2"]
    });
    web.patch(json!({"probationSeconds": 0}));
    wait_until("old revisions and their pods to go", || {
        scene
            .names(&format!(
                "configmaps?labelSelector=staticpod.dev/set%3D{}",
                web.name
            ))
            .len()
            == 3
            && web.installers() == ["installer-4-node-2"]
    });
    // The one before is what the node would have fallen back to.
    assert_eq!(revision_directories(&web, 2), ["3", "4"]);
}

/// Runs the installer by hand into a real node's directories.
fn install_on(scene: &Scene, node: &str, name: &str, revision: i32, manifest: &str) {
    scene.config_map(
        &format!("{name}-pod-{revision}"),
        json!({"pod.yaml": manifest}),
    );
    let mut command = scene.cluster.command("installer-cli");
    command
        .args([
            "installer",
            "--namespace",
            &scene.namespace,
            "--node-name",
            node,
        ])
        .arg(format!("--revision={revision}"))
        .arg(format!("--pod={name}-pod"));
    command
        .arg("--resource-dir")
        .arg(&scene.dir)
        .arg("--pod-manifest-dir")
        .arg(scene.cluster.on_node(node, MANIFEST_DIR))
        .run()
        .ok();
}

fn s19_the_kubelet_never_reads_half_a_manifest(scene: &Scene) {
    let name = &scene.namespace;
    let container = json!({"name": "a", "image": image::WEB, "env": [{"name": "PAD", "value": "x".repeat(60_000)}]});
    let spec =
        json!({"hostNetwork": true, "terminationGracePeriodSeconds": 1, "containers": [container]});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": name, "labels": {"revision": "REVISION"}}, "spec": spec});
    for revision in 1..=100 {
        install_on(scene, "node-1", name, revision, &pod.to_string());
    }
    wait_until("the last revision", || {
        scene.get(&format!("pods/{name}-node-1"))["metadata"]["labels"]["revision"] == "100"
    });

    let errors = |file: &str| {
        let log = std::fs::read_to_string(scene.cluster.dir.join("node-1.log")).unwrap();
        log.lines()
            .filter(|line| line.starts_with('E') && line.contains(&format!("manifests/{file}")))
            .count()
    };
    assert_eq!(errors(&format!("{name}-pod.yaml")) + errors(".staged"), 0);
    // Half a manifest does make it complain.
    let torn = scene
        .cluster
        .on_node("node-1", MANIFEST_DIR)
        .join("torn.yaml");
    std::fs::write(&torn, &pod.to_string()[..100]).unwrap();
    wait_until("an error from the kubelet", || errors("torn.yaml") > 0);
    std::fs::remove_file(torn).unwrap();
}

fn yaml_is_read_as_the_kubelet_reads_it(scene: &Scene) {
    let text = |name: &str| {
        let yaml = format!(
            "\u{feff}---\n# As saved on Windows.\napiVersion: v1\nkind: Pod\nmetadata: {{name: {name}, namespace: {}}}\nspec:\n  hostNetwork: yes\n  \
             enableServiceLinks: off\n  terminationGracePeriodSeconds: 0x1\n  volumes:\n  - name: labels\n    downwardAPI: {{defaultMode: 0644}}\n  containers:\n  \
             - &first\n    name: a\n    image: {}\n    stdin: On\n    tty: n\n    command: [sleep, '1000']  # A comment.\n    env:\n    - name: TEXT\n      value: |\n        two\n        lines\n    \
             - {{name: DAY, value: 2024-01-01}}\n    - {{name: TIME, value: 12:30}}\n    resources: {{requests: {{cpu: 0.001, memory: 1_000}}}}\n  - <<: *first\n    name: b\n---\n",
            scene.namespace,
            image::WEB
        );
        yaml.replace('\n', "\r\n")
    };
    std::fs::write(
        scene
            .cluster
            .on_node("node-2", MANIFEST_DIR)
            .join("direct.yaml"),
        text("direct"),
    )
    .unwrap();
    install_on(scene, "node-2", "installed", 1, &text("installed"));
    let [direct, installed] = ["direct", "installed"].map(|name| {
        wait_for("the mirror pod", || {
            scene
                .get(&format!("pods/{name}-node-2"))
                .get("spec")
                .cloned()
        })
    });
    assert_eq!(installed, direct);
    assert_eq!(installed["volumes"][0]["downwardAPI"]["defaultMode"], 0o644);
}

fn a_pod_that_is_not_root_reads_its_files_through_fs_group(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web {
        scene,
        name: scene.namespace.clone(),
        port: free_port(),
    };
    let volume =
        json!({"name": "config", "configMap": {"name": web.config_name(), "defaultMode": 0o400}});
    let pod = json!({"securityContext": {"runAsUser": 1000, "runAsGroup": 1000, "fsGroup": 2000}, "volumes": [volume]});
    web.create(json!({"nodeSelector": on_node(1), "template": {"spec": pod}}));
    web.await_revision(1);
    assert_eq!(web.page(1).as_deref(), Some("one"));
}

fn s34_after_an_etcd_restore_every_node_runs_the_new_content(scene: &Scene) {
    let (cluster, _controller) = (scene.cluster, scene.controller());
    let web = Web::rolled_out(scene, json!({"maxUnavailable": 3}));
    let roll = |revision: i32, page: &str| {
        web.publish(page);
        web.await_revision(revision);
    };
    let with_etcd_stopped = |script: &str| {
        [
            "kube-controller-manager",
            "kube-scheduler",
            "kube-apiserver",
            "etcd",
        ]
        .into_iter()
        .for_each(|binary| cluster.control_plane.stop(binary));
        shell(&format!("cd {}; {script}", cluster.dir.display()));
        cluster.control_plane.start("etcd");
        cluster.start_api();
        for binary in ["kube-controller-manager", "kube-scheduler"] {
            cluster.control_plane.start(binary);
        }
    };
    roll(2, "two");
    with_etcd_stopped("cp -a etcd snapshot");
    roll(3, "lost three");
    roll(4, "lost four");
    // As after any restore, the kubelets are restarted. The controller is not.
    for node in cluster.nodes.iter() {
        cluster.kubelets().set_kubelet(node, false);
    }
    with_etcd_stopped("rm -r etcd; mv snapshot etcd");
    for node in cluster.nodes.iter() {
        cluster.kubelets().set_kubelet(node, true);
    }
    assert_eq!(web.status().latest(), Some(2));
    roll(3, "new three");
    assert_eq!(web.pages(), ["new three"; 3]);
    // Until the next install, the directories of the pod that was running and of the last good one stay.
    roll(4, "new four");
    assert_eq!(revision_directories(&web, 0), ["1", "2", "3", "4"]);
    assert!(
        !shell(&format!(
            "cat {}/*/volumes/config/index.html",
            web.directory(0).display()
        ))
        .contains("lost")
    );
}
