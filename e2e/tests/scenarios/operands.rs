//! Real etcd, kube-apiserver and kube-scheduler as operands.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use e2e::cluster::{http, http_get};
use e2e::image::Image;
use e2e::nodes::real::{API_ADDRESS, address_of};
use e2e::process::{Run, shell};
use e2e::scene::Scene;
use e2e::web::Web;
use e2e::{stays, tools, wait_for, wait_until};
use installer_api::manifest::items;
use installer_api::protocol::names::MANIFEST_DIR;
use k8s_openapi::ByteString;
use serde_json::{Value, json};

crate::scenarios! {
    Alone the_only_api_server_is_rolled_and_undoes_a_bad_flag_alone,
    Alone etcd_keeps_quorum_and_every_write,
    Alone kubeadms_scheduler_is_adopted_changed_broken_and_undone,
}

pub fn image_of(binary: &str, name: &str) -> Vec<u8> {
    Image::busybox()
        .with(&tools::find(binary).unwrap())
        .archive(&[name], &[])
}

pub fn apply_example(scene: &Scene, name: &str) {
    let text = std::fs::read_to_string(tools::workspace().join("examples").join(name)).unwrap();
    scene.apply(
        &text
            .replace("image: example.com/", "image: localhost/")
            .replace("192.0.2.", "10.77.0."),
    );
}

/// Runs `work` while `beside` runs again and again.
pub fn while_repeating(beside: impl Fn() + Sync, work: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop = Stop(&is_over);
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                beside();
                std::thread::sleep(Duration::from_millis(100));
            }
        });
        work();
    });
}

/// Adds one flag to the set's first container, or replaces the flag that was added last.
fn set_extra_flag(set: &Web, flag: &str) {
    let mut containers =
        set.scene.kube.get(&set.path())["spec"]["template"]["spec"]["containers"].clone();
    containers[0]["args"] = json!([flag]);
    set.patch_pod(json!({"containers": containers}));
}

fn etcd_keeps_quorum_and_every_write(scene: &Scene) {
    let (cluster, _controller) = (scene.cluster, scene.controller());
    cluster.load(&image_of("etcd", "localhost/etcd:3"));
    apply_example(scene, "etcd.yaml");
    apply_example(scene, "node-proxy.yaml");
    let etcd = Web::new(scene, "etcd");
    etcd.await_revision(1);
    Web::new(scene, "node-proxy").await_revision(1);
    let through_proxy = cluster
        .kubelets()
        .command("node-0", "busybox")
        .args(["wget", "-qO-", "http://127.0.0.1:23790/version"])
        .run()
        .ok();
    assert!(through_proxy.contains("etcdserver"));

    let member = |index: usize| format!("{}:2379", address_of(index % 3));
    let call = |index: usize, verb: &str, body: Value| {
        http(
            &member(index),
            &format!(
                "POST /v3/kv/{verb} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}",
                body.to_string().len()
            ),
        )
    };
    let encoded = |text: String| json!(ByteString(text.into_bytes()));
    let (serial, acknowledged) = (AtomicUsize::new(0), std::sync::Mutex::new(Vec::new()));
    let write = || {
        let serial = serial.fetch_add(1, Ordering::Relaxed);
        let key = encoded(format!("key-{serial}"));
        acknowledged
            .lock()
            .unwrap()
            .extend(call(serial, "put", json!({"key": key, "value": key})).map(|_| key));
    };
    let is_cut = AtomicBool::new(false);
    // Two that are seen down one after the other may have been down in turn, so the first is asked again.
    let is_down = |index: usize| {
        (index == 2 && is_cut.load(Ordering::Relaxed))
            || std::net::TcpStream::connect_timeout(
                &member(index).parse().unwrap(),
                Duration::from_secs(2),
            )
            .is_err()
    };
    let check_quorum = || {
        let down: Vec<usize> = (0..3).filter(|index| is_down(*index)).collect();
        assert!(
            down.len() < 2 || !is_down(down[0]),
            "quorum was lost: {down:?} are down"
        );
    };
    let roll = || {
        let lock = etcd.hold_installers(1);
        set_extra_flag(&etcd, "--snapshot-count=5000");
        wait_until("the second node's installer", || {
            scene.get("pods/etcd-installer-2-node-1")["status"]["phase"] == "Running"
        });
        is_cut.store(true, Ordering::Relaxed);
        cluster.kubelets().power_off("node-2");
        drop(lock);
        let gave_way = etcd.await_node(1, "it to give way", |node| node.failed() == Some(2));
        assert!(
            gave_way.last_failed_revision_errors[0].contains("does not answer"),
            "{gave_way:?}"
        );
        let before = acknowledged.lock().unwrap().len();
        wait_until("writes to go on with two members", || {
            acknowledged.lock().unwrap().len() > before + 2
        });
        cluster.kubelets().power_on("node-2");
        is_cut.store(false, Ordering::Relaxed);
        etcd.await_revision(2);

        set_extra_flag(&etcd, "--no-such-flag");
        wait_until("the crash", || {
            etcd.mirror(0)["status"]["containerStatuses"][0]["restartCount"].as_i64() > Some(0)
                && etcd.mirror(0)["metadata"]["labels"]["revision"] == "3"
        });
        stays("no other member is tried", 3, || {
            etcd.node(1).target().is_none()
        });
        set_extra_flag(&etcd, "--snapshot-count=6000");
        etcd.await_revision(4);
    };
    while_repeating(write, || while_repeating(check_quorum, roll));

    let all = json!({"key": encoded("key-".into()), "range_end": encoded("key.".into())});
    let stored: Value =
        serde_json::from_str(&wait_for("a read", || call(0, "range", all.clone()))).unwrap();
    let acknowledged = acknowledged.into_inner().unwrap();
    assert!(
        acknowledged.len() > 20
            && acknowledged
                .iter()
                .all(|key| items(&stored["kvs"]).iter().any(|pair| pair["key"] == *key))
    );
    assert!((0..3).all(|index| http_get(&member(index), "/health").is_some()));
}

fn the_only_api_server_is_rolled_and_undoes_a_bad_flag_alone(scene: &Scene) {
    let cluster = scene.cluster;
    let _controller = scene.spawn(
        scene
            .controller_command(&scene.kubeconfig)
            .arg("--lease-timings=single-node"),
    );
    for node in ["node-1", "node-2"] {
        cluster.kubelets().power_off(node);
    }
    cluster.kubelets().load(
        "node-0",
        &image_of("kube-apiserver", "localhost/kube-apiserver:1"),
    );
    let files = [
        "serving.crt",
        "serving.key",
        "tokens.csv",
        "accounts.pub",
        "accounts.key",
    ]
    .map(|name| (name, std::fs::read(cluster.dir.join(name)).unwrap()));
    scene.secret(
        "pki",
        &files
            .each_ref()
            .map(|(name, bytes)| (*name, bytes.as_slice())),
    );
    let command = [
        vec![
            "kube-apiserver".into(),
            "--secure-port=443".into(),
            format!("--advertise-address={}", address_of(0)),
        ],
        cluster.control_plane.api_flags("/pki"),
    ]
    .concat();
    let container = json!({
        "name": "kube-apiserver", "image": "localhost/kube-apiserver:1", "command": command,
        "readinessProbe": {"httpGet": {"scheme": "HTTPS", "port": 443, "path": "/readyz"}, "periodSeconds": 1, "timeoutSeconds": 5},
        "volumeMounts": [{"name": "pki", "mountPath": "/pki"}],
    });
    let pod = json!({"priorityClassName": "system-node-critical", "terminationGracePeriodSeconds": 2, "containers": [container], "volumes": [{"name": "pki", "secret": {"secretName": "pki"}}]});
    let server = Web::new(scene, "kube-apiserver");
    server.create(json!({"nodeSelector": crate::files::on_node(0), "template": {"spec": pod}}));
    server.await_revision(1);

    // From here on, the kubelet, the installer and the controller all talk to the operand.
    cluster.control_plane.stop("kube-apiserver");
    shell(&format!(
        "ip addr del {API_ADDRESS}/32 dev hub; ip route add {API_ADDRESS} via {}; ip -n node-0 addr add {API_ADDRESS}/32 dev lo",
        address_of(0)
    ));
    server.status();
    set_extra_flag(&server, "--request-timeout=50s");
    assert_eq!(server.await_revision(2).node_statuses[0].failed(), None);

    server.patch(json!({"progressDeadlineSeconds": 3000}));
    set_extra_flag(&server, "--no-such-flag");
    let live = || server.live(0);
    wait_until("the outage", || scene.kube.try_get("/version").is_err());
    wait_until("the fallback", || live().revision() == Some(2));
    let degraded = server.await_degraded("OperandFailedFallback", "node-0: revision 3");
    assert!(
        degraded.message.contains("the pod keeps exiting"),
        "{degraded:?}"
    );
    wait_until("the status to catch up", || {
        server.status().is_condition_true("Available")
    });
    assert_eq!(
        (server.node(0).current(), server.node(0).last_fallback_count),
        (Some(2), Some(1))
    );
}

/// The guide in docs/kubeadm.md.
fn kubeadms_scheduler_is_adopted_changed_broken_and_undone(scene: &Scene) {
    let (cluster, system) = (scene.cluster, Scene::new(scene.cluster, "kube-system"));
    let version = cluster
        .command("kubeadm")
        .args(["version", "-o", "short"])
        .run()
        .ok();
    cluster.load(&image_of(
        "kube-scheduler",
        &format!("localhost/kube-scheduler:{}", version.trim()),
    ));
    cluster.control_plane.stop("kube-scheduler");
    let manifest = |node: &str| {
        cluster
            .on_node(node, MANIFEST_DIR)
            .join("kube-scheduler.yaml")
    };
    for node in &cluster.nodes {
        std::fs::copy(
            cluster.admin_config(),
            cluster.on_node(node, "/etc/kubernetes/scheduler.conf"),
        )
        .unwrap();
        let flags = [
            "init",
            "phase",
            "control-plane",
            "scheduler",
            "--config=/dev/stdin",
        ];
        let config = json!({"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration", "imageRepository": "localhost", "kubernetesVersion": version.trim()});
        cluster
            .kubelets()
            .command(node, "kubeadm")
            .args(flags)
            .run_with_input(config.to_string().as_bytes())
            .ok();
    }
    let (scheduler, original) = (
        Web::new(&system, "kube-scheduler"),
        std::fs::read(manifest("node-0")).unwrap(),
    );
    for index in 0..3 {
        wait_until("kubeadm's pod", || {
            scheduler.mirror(index)["status"]["containerStatuses"][0]["ready"] == true
        })
    }

    let (scheduled, _controller) = (AtomicUsize::new(0), system.controller());
    let schedule_a_pod = || {
        let name = format!("p{}", scheduled.load(Ordering::Relaxed));
        scene.put("Pod", &name, json!({"spec": {"terminationGracePeriodSeconds": 0, "containers": [{"name": "a", "image": e2e::image::MISSING}]}}));
        wait_until("a pod to be scheduled", || {
            scene.get(&format!("pods/{name}"))["spec"]["nodeName"].is_string()
        });
        scene.kube.delete(&scene.path(&format!("pods/{name}")));
        scheduled.fetch_add(1, Ordering::Relaxed);
        std::thread::sleep(Duration::from_secs(1));
    };
    let watch = || {
        system
            .kubectl(&[
                "staticpod",
                "status",
                "kube-scheduler",
                "--watch",
                "--timeout=150s",
            ])
            .ok()
    };
    while_repeating(schedule_a_pod, || {
        let image = format!("--image={}", e2e::image::INSTALLER);
        system.apply(
            &system
                .kubectl(&["staticpod", "adopt", "kube-scheduler", &image])
                .ok(),
        );
        // The default for kubeadm's liveness probe would be 165 s.
        scheduler.patch(json!({"canary": {"soakSeconds": 10}}));
        watch();
        let kept = scheduler.directory(0).join("replaced-manifests");
        assert_eq!(
            std::fs::read(kept.join(&crate::node_root::visible(&kept)[0])).unwrap(),
            original
        );
        assert_eq!(std::fs::read(manifest("node-0")).unwrap(), original);
        // Two at a time from here on, which keeps the test short.
        scheduler.patch(json!({"maxUnavailable": 2}));
        set_extra_flag(&scheduler, "--v=3");
        watch();
        scheduler.patch(json!({"maxUnavailable": 1}));
        set_extra_flag(&scheduler, "--no-such-flag");
        wait_until("the crash", || {
            scheduler.mirror(0)["status"]
                .to_string()
                .contains("unknown flag")
        });
        let before = scheduled.load(Ordering::Relaxed);
        wait_until("scheduling while it is broken", || {
            scheduled.load(Ordering::Relaxed) > before + 1
        });
        assert!(
            system
                .kubectl(&["staticpod", "undo", "kube-scheduler"])
                .ok()
                .contains("revision 2")
        );
        scheduler.patch(json!({"maxUnavailable": 2}));
        scheduler.await_revision(4);
    });
    for (index, node) in cluster.nodes.iter().enumerate() {
        assert_eq!(
            scheduler.mirror(index)["spec"]["containers"][0]["args"],
            json!(["--v=3"])
        );
        assert_eq!(
            crate::node_root::visible(&cluster.on_node(node, MANIFEST_DIR)),
            [
                "kube-scheduler-startup-monitor-pod.yaml",
                "kube-scheduler.yaml"
            ]
        );
    }
}
