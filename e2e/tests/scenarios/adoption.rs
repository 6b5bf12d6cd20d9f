//! Taking over static pods that already run.

use std::path::PathBuf;
use std::time::Instant;

use e2e::nodes::real::address_of;
use e2e::process::{Ran, Run};
use e2e::scene::Scene;
use e2e::web::Web;
use e2e::{image, stays, wait_until};
use installer_api::manifest::{documents, items, to_yaml};
use installer_api::protocol::annotation;
use serde_json::{Value, json};

use crate::files::on_node;

crate::scenarios! {
    Alone a_joining_node_gets_the_sets_pod_only_if_it_has_the_same_images,
    Kubelets a_whole_control_plane_is_adopted_with_no_restart,
    Kubelets an_adopted_pod_falls_back_to_its_original_and_is_adopted_again,
    Kubelets a_manifest_that_was_not_adopted_is_left_alone,
    Kubelets a_critical_pod_with_no_network_probe_falls_back_on_its_node,
    Any a_set_from_the_first_adopt_gets_the_literal_address,
    Any all_four_of_kubeadms_manifests_are_adopted,
}

const CONTROL_PLANE: [&str; 4] = [
    "etcd",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
];

/// A pod that no set has written. It serves its node's address, which is literal in its command.
pub struct ByHand<'a>(pub Web<'a>);

impl<'a> ByHand<'a> {
    pub fn on(scene: &'a Scene, name: &str, nodes: &[usize]) -> Self {
        let this = Self(Web::new(scene, name));
        for index in nodes {
            std::fs::write(this.file(*index), this.manifest(*index)).unwrap();
        }
        this
    }

    pub fn file(&self, index: usize) -> PathBuf {
        let web = &self.0;
        web.manifest(index)
            .with_file_name(format!("{}-{}.manifest", web.scene.namespace, web.name))
    }

    pub fn manifest(&self, index: usize) -> String {
        let web = &self.0;
        let script = format!(
            "echo -n $0 > /index.html; trap exit TERM; httpd -f -p {} -h / & wait",
            web.port
        );
        let container = json!({
            "name": "web", "image": image::WEB, "command": ["sh", "-c", script, address_of(index)],
            "readinessProbe": web.container(0)["readinessProbe"],
        });
        let metadata =
            json!({"name": web.name, "namespace": web.scene.namespace, "creationTimestamp": null});
        let spec = json!({"hostNetwork": true, "containers": [container]});
        format!(
            "# Written by hand.\n{}",
            to_yaml(
                &json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": {}})
            )
        )
    }

    pub fn text(&self, index: usize) -> String {
        std::fs::read_to_string(self.file(index)).unwrap()
    }

    /// Waits until each of these nodes' pods is Ready, and returns its container's ID.
    pub fn containers(&self, nodes: &[usize]) -> Vec<Value> {
        let container = |index: &usize| {
            e2e::wait_for("a Ready pod", || {
                let status = self.0.mirror(*index)["status"]["containerStatuses"][0].clone();
                (status["ready"] == true).then(|| status["containerID"].clone())
            })
        };
        nodes.iter().map(container).collect()
    }

    /// Adopts it, and turns off the waits that only make a scenario longer.
    pub fn adopt(&self) {
        let web = &self.0;
        web.scene
            .apply(&with_image(web.scene, &["adopt", &web.name]).ok());
        web.patch(json!({"canary": {"soakSeconds": 0}, "backoff": {"initial": "2s", "factor": 1}}));
    }

    pub fn set_image(&self, image: &str) {
        let web = &self.0;
        let mut containers =
            web.scene.kube.get(&web.path())["spec"]["template"]["spec"]["containers"].clone();
        containers[0]["image"] = image.into();
        web.patch_pod(json!({"containers": containers}));
    }
}

/// The plugin would take the image from the controller's Deployment, which a scene does not have.
pub fn with_image(scene: &Scene, args: &[&str]) -> Ran {
    scene.kubectl(&[&["staticpod"], args, &["--image", image::INSTALLER]].concat())
}

fn a_whole_control_plane_is_adopted_with_no_restart(scene: &Scene) {
    let _controller = scene.controller();
    let pods = CONTROL_PLANE.map(|name| ByHand::on(scene, name, &[0, 1, 2]));
    let state = || {
        pods.each_ref().map(|pod| {
            (
                pod.containers(&[0, 1, 2]),
                [0, 1, 2].map(|index| pod.text(index)),
            )
        })
    };
    let before = state();

    let began = Instant::now();
    let adopted = with_image(scene, &["adopt", "--control-plane"]);
    assert!(
        adopted
            .stderr
            .contains("etcd: the variable NODE_IP is each node's InternalIP"),
        "{}",
        adopted.stderr
    );
    scene.apply(&adopted.ok());
    scene.kubectl(&["staticpod", "status", "--watch"]).ok();
    eprintln!("Adopting took {:?}.", began.elapsed());
    stays("the same containers and files", 3, || state() == before);
    for ByHand(web) in &pods {
        assert_eq!(web.status().stable_revision, Some(1));
    }
    assert!(
        !scene
            .names("pods")
            .iter()
            .any(|name| name.starts_with("read-"))
    );
    with_image(scene, &["adopt", "etdc"]).fails_with("it has etcd, kube-apiserver");
}

fn an_adopted_pod_falls_back_to_its_original_and_is_adopted_again(scene: &Scene) {
    let _controller = scene.controller();
    let pod = ByHand::on(scene, &scene.namespace, &[1, 2]);
    let web = &pod.0;
    pod.containers(&[1, 2]);
    with_image(
        scene,
        &["adopt", &web.name, "-l", "kubernetes.io/hostname!=node-1"],
    )
    .fails_with("matches nodes that do not run the pod: node-0");
    let mirror = scene.dir.join("mirror.yaml");
    std::fs::write(
        &mirror,
        scene
            .kubectl(&["get", "pod", &format!("{}-node-1", web.name), "-oyaml"])
            .ok(),
    )
    .unwrap();
    with_image(scene, &["adopt", mirror.to_str().unwrap()]).fails_with("is a mirror pod");
    pod.adopt();
    assert_eq!(web.await_revision(1).nodes, Some(2));

    web.patch_pod(json!({"initContainers": [{"name": "broken", "image": image::WEB, "command": ["sh", "-c", "exit 3"]}]}));
    web.await_degraded("OperandFailedFallback", "node-1: revision 2");
    wait_until("the original pod", || web.page(1) == Some(address_of(1)));
    let before = pod.containers(&[1, 2]);
    web.patch_pod(json!({"initContainers": null}));
    web.await_revision(3);
    assert_eq!(pod.containers(&[1, 2]), before);
    pod.set_image(image::WEB_2);
    web.await_revision(4);
    assert_eq!(web.pages(), ["-".into(), address_of(1), address_of(2)]);

    // As `kubeadm upgrade` does: each file is written afresh.
    for index in [1, 2] {
        std::fs::write(
            pod.file(index),
            pod.manifest(index)
                .replace("timeoutSeconds: 10", "timeoutSeconds: 12"),
        )
        .unwrap();
        wait_until("the new pod", || {
            web.mirror(index)["spec"]["containers"][0]["readinessProbe"]["timeoutSeconds"] == 12
        });
    }
    scene.kubectl(&["staticpod", "restart", &web.name]).ok();
    web.await_degraded("ManifestChanged", "kubectl staticpod adopt");
    let before = pod.containers(&[1, 2]);
    pod.adopt();
    web.await_revision(6);
    assert_eq!(pod.containers(&[1, 2]), before);
}

fn a_manifest_that_was_not_adopted_is_left_alone(scene: &Scene) {
    let _controller = scene.controller();
    let pod = ByHand::on(scene, &scene.namespace, &[0, 1]);
    let web = &pod.0;
    pod.containers(&[0, 1]);
    // One file says nothing of what differs, so the other node's address counts as an edit.
    let file = format!("node-0={}", pod.file(0).display());
    scene.apply(&scene.kubectl(&["staticpod", "adopt", &file]).ok());
    web.await_degraded(
        "ManifestChanged",
        "differs from the set's pod at containers[0].command[3]",
    );
    assert_eq!(
        [pod.text(0), pod.text(1)],
        [pod.manifest(0), pod.manifest(1)]
    );

    scene
        .kubectl(&["staticpod", "retry", &web.name, "--overwrite"])
        .ok();
    web.await_revision(1);
    assert_eq!(web.page(1), Some(address_of(0)));
    let last_good = std::fs::read_link(
        web.directory(1)
            .join(format!("{}-last-known-good", web.name)),
    )
    .unwrap();
    let backup = web
        .directory(1)
        .join("replaced-manifests")
        .join(last_good.file_name().unwrap());
    assert_eq!(std::fs::read_to_string(backup).unwrap(), pod.manifest(1));
}

fn a_joining_node_gets_the_sets_pod_only_if_it_has_the_same_images(scene: &Scene) {
    let (cluster, _controller) = (scene.cluster, scene.controller());
    cluster.kubelets().power_off("node-2");
    scene.kube.delete("/api/v1/nodes/node-2");
    let pod = ByHand::on(scene, "web", &[0, 1]);
    let web = &pod.0;
    let before = pod.containers(&[0, 1]);
    pod.adopt();
    web.await_revision(1);

    cluster.kubelets().power_on("node-2");
    cluster.await_node("node-2", true);
    cluster.label_nodes();
    web.await_node(2, "it to wait", |node| {
        node.waiting_for.as_deref() == Some("a manifest to replace")
    });
    stays("an empty node gets no pod", 2, || !pod.file(2).exists());

    let differing = pod
        .manifest(2)
        .replace("timeoutSeconds: 10", "timeoutSeconds: 12");
    let newer = differing.replace(image::WEB, image::WEB_2);
    std::fs::write(pod.file(2), &newer).unwrap();
    web.await_degraded(
        "ManifestChanged",
        &format!("runs {} where the set has {}", image::WEB_2, image::WEB),
    );
    assert_eq!(pod.text(2), newer);

    std::fs::write(pod.file(2), differing).unwrap();
    web.await_revision(2);
    assert_eq!(
        web.mirror(2)["spec"]["containers"][0]["readinessProbe"]["timeoutSeconds"],
        10
    );
    assert_eq!(
        (web.page(2), pod.containers(&[0, 1])),
        (Some(address_of(2)), before)
    );
    scene.await_event("ManifestAdopted", "it is kept as");
}

fn a_critical_pod_with_no_network_probe_falls_back_on_its_node(scene: &Scene) {
    let controller = scene.controller();
    let web = Web::new(scene, &scene.namespace);
    let mut container = web.container(0);
    container["readinessProbe"] =
        json!({"exec": {"command": ["cat", "/config/index.html"]}, "periodSeconds": 1});
    let pod = json!({"priorityClassName": "system-cluster-critical", "containers": [container]});
    web.create(json!({"nodeSelector": on_node(0), "progressDeadlineSeconds": 3000, "template": {"spec": pod}}));
    web.await_revision(1);

    let lock = web.hold_installers(0);
    container["command"] = json!(["sh", "-c", "echo error: bad upstream; exit 1"]);
    web.patch_pod(json!({"containers": [container]}));
    wait_until("the installer", || {
        web.installers().contains(&"installer-2-node-0".into())
    });
    drop((controller, lock));
    let live = || web.live(0);
    wait_until("the node to fall back alone", || {
        live().annotation(annotation::FALLBACK_FOR).is_some()
    });
    wait_until("the old pod", || web.page(0).as_deref() == Some("one"));
    let _controller = scene.controller();
    web.await_degraded("OperandFailedFallback", "it printed: error: bad upstream");
}

/// 0.1.0's `adopt` left its annotation, and had the kubelet supply the node's address.
fn a_set_from_the_first_adopt_gets_the_literal_address(scene: &Scene) {
    let (_controller, web) = (scene.controller(), Web::new(scene, &scene.namespace));
    let mut container = web.container(0);
    container["env"] =
        json!([{"name": "HOST_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}}]);
    web.create(
        json!({"nodeSelector": on_node(1), "template": {"spec": {"containers": [container]}}}),
    );
    web.await_revision(1);
    let variable = || {
        documents(&std::fs::read(web.manifest(1)).unwrap()).unwrap()[0]["spec"]["containers"][0]["env"][0].clone()
    };
    assert_eq!(variable(), container["env"][0]);

    scene.kube.merge(
        &web.path(),
        &json!({"metadata": {"annotations": {annotation::ADOPT: "0123456789abcdef"}}}),
    );
    web.publish("two");
    web.await_revision(2);
    let address = &scene.kube.get("/api/v1/nodes/node-1")["status"]["addresses"][0]["address"];
    assert_eq!(variable(), json!({"name": "HOST_IP", "value": address}));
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
    let _controller = scene.controller();
    for name in CONTROL_PLANE {
        let nodes = scene.cluster.nodes.iter();
        let files: Vec<PathBuf> = nodes
            .map(|node| scene.dir.join(node).join(format!("{name}.yaml")))
            .collect();
        let adopt = || {
            scene
                .cluster
                .command("kubectl-staticpod")
                .args(["adopt", "-o", "json"])
                .args(&files)
                .run()
        };
        let mut set: Value = serde_json::from_str(&adopt().ok()).unwrap();
        let spec = &set["spec"];
        assert!(
            !spec["template"].to_string().contains("10.77.")
                && spec["manifestName"] == format!("{name}.yaml")
        );
        let (variables, min_ready) = match name {
            "etcd" => (2, json!(30)),
            "kube-apiserver" => (1, json!(30)),
            _ => (0, Value::Null),
        };
        assert_eq!(
            (items(&spec["variables"]).len(), &spec["minReadySeconds"]),
            (variables, &min_ready)
        );

        // A revision is created only from pods that the API server accepts.
        (set["metadata"]["namespace"], set["spec"]["paused"]) =
            (scene.namespace.clone().into(), true.into());
        scene.kube.apply(&set);
        Web::new(scene, name).await_latest(1);
        let edited = std::fs::read_to_string(&files[1])
            .unwrap()
            .replace("hostNetwork: true", "hostNetwork: true\n  hostPID: true");
        std::fs::write(&files[1], edited).unwrap();
        let refused = adopt();
        assert!(refused.stdout.is_empty());
        refused.fails_with("at spec.hostPID");
    }
}
