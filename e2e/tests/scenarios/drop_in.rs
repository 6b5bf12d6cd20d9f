//! The node's binary under library-go's flags, and the faults of library-go's that it must not share.

use std::process::Command;

use clap::Parser;
use e2e::kube::RUNTIME;
use e2e::process::Run;
use e2e::proxy::Proxy;
use e2e::scene::Scene;
use e2e::web::Web;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::node_root::{NodeRoot, pod};

crate::scenarios! {
    Any flags_are_taken_in_every_spelling,
    Any bytes_and_unknown_fields_arrive_unchanged_and_unlogged,
    Any a_bad_revision_changes_nothing,
    Any dropped_pods_and_certificates_go,
    Any s01_a_late_or_deleted_installer_changes_nothing,
    Any s01_a_sets_installer_asks_its_pod_its_node_and_its_set,
    Any s06_stalls_and_outages_are_ridden_out_and_sigterm_is_obeyed,
    Any s21_a_hand_edit_is_overwritten_kept_and_reported,
    Any other_peoples_files_are_neither_missed_nor_lost,
    Any prune_removes_only_old_revisions,
    Any inspect_restore_and_dry_run,
    Any an_operator_can_embed_the_install_with_a_hook,
}

fn flags_are_taken_in_every_spelling(scene: &Scene) {
    let node = NodeRoot::new(scene);
    node.publish_plain(1);
    let lock = format!("--pod-manifests-lock-file={}/lock", scene.dir.display());
    for extra in [
        &["-v", "4", "--v=3", "--v", "2", "-v=6"][..],
        &[
            "--timeout-duration",
            "1m30s",
            "--timeout-duration=1.5h",
            "--revision",
            "1",
        ],
        &[
            "--optional-configmaps",
            "a,b",
            "--optional-configmaps=c",
            "--optional-secrets=",
            "--optional-cert-configmaps=d,e",
        ],
        &["--kubeconfig=", "--pod-manifests-lock-file=", &lock],
    ] {
        node.command(1).args(extra).run().ok();
    }
    assert!(scene.dir.join("lock").exists());
    for (extra, cause) in [
        ("--timeout-duration=0", "may not be zero"),
        ("--timeout-duration=5", "missing a unit"),
        ("--revision=x", "--revision"),
        ("--secrets=../../etc", "not a valid name"),
        ("--manifest-name=../x", "--manifest-name"),
        ("--secrets=absent", "secret/absent-1 does not exist"),
    ] {
        node.command(1).arg(extra).run().fails_with(cause);
    }
}

fn bytes_and_unknown_fields_arrive_unchanged_and_unlogged(scene: &Scene) {
    let node = NodeRoot::new(scene);
    node.publish(1, json!({"pod.yaml": pod("web") + "    env: [{name: PIN, value: private-value}]\n    fieldOfTheFuture: {a: 1}\n"}));
    scene.put(
        "ConfigMap",
        "settings-1",
        json!({"data": {"a": "NODE_NAME"}, "binaryData": {"logo": "AP9SRVZJU0lPTg=="}}),
    );
    scene.secret("login-1", &[("word", b"REVISION NODE_NAME \xff")]);
    let ran = node.command(1).arg("-v=10").run();
    assert!(
        ran.status.success()
            && !ran.stderr.contains("private-value")
            && !ran.stderr.contains("NODE_NAME"),
        "{}",
        ran.stderr
    );
    let bytes =
        |path: &str| std::fs::read(node.root.join("resources/web-pod-1").join(path)).unwrap();
    assert_eq!(bytes("configmaps/settings/a"), b"n");
    assert_eq!(bytes("configmaps/settings/logo"), b"\0\xffREVISION");
    assert_eq!(bytes("secrets/login/word"), b"REVISION NODE_NAME \xff");
    assert_eq!(
        node.live().spec()["containers"][0]["fieldOfTheFuture"]["a"],
        1
    );
}

fn a_bad_revision_changes_nothing(scene: &Scene) {
    let node = NodeRoot::new(scene);
    node.rotate_pair("old");
    node.publish_plain(1);
    node.install(1).ok();
    node.rotate_pair("new");
    let (before, good) = (node.snapshot(), pod("web"));
    for (data, cause) in [
        (
            json!({"pod.yaml": good.replace("  name: web\n", "")}),
            "pod.yaml of configmap/web-pod-2: metadata.name: is required",
        ),
        (
            json!({"pod.yaml": good.replace("containers", "ephemeralContainers")}),
            "needs at least one container",
        ),
        (
            json!({"pod.yaml": good.replace("kind: Pod", "kind: Service")}),
            "must be Pod",
        ),
        (
            json!({"pod.yaml": format!("{good}---\n{}", pod("second"))}),
            "holds 2 documents",
        ),
        (
            json!({"pod.yaml": good.clone() + "    args: [yes]\n"}),
            "args[0]: expected a string",
        ),
        (
            json!({"pod.yaml": good.replace("hostPath: {path", "secret: {secretName")}),
            "spec.volumes[0].secret: a static pod may not refer",
        ),
        (json!({"other.yaml": good}), "has no such key"),
        (
            json!({"pod.yaml": good, "web-pod.yaml": pod("twin")}),
            "is written to the same file",
        ),
        (
            json!({"pod.yaml": good, "twin-pod.yaml": good}),
            "names the same pod",
        ),
        (
            json!({"pod.yaml": good, "a-pod.yaml": pod("a"), "b-pod.yaml": "{"}),
            "b-pod.yaml of configmap/web-pod-2",
        ),
    ] {
        node.publish(2, data);
        node.install(2).fails_with(cause);
        assert!(node.snapshot() == before, "{cause}");
    }
}

fn dropped_pods_and_certificates_go(scene: &Scene) {
    let node = NodeRoot::new(scene);
    node.rotate_pair("old");
    node.publish(
        1,
        json!({"pod.yaml": pod("web"), "side-pod.yaml": pod("side")}),
    );
    node.install(1).ok();
    // As library-go leaves an extra pod: with no install ID, with a copy in the revision's directory.
    for directory in ["manifests", "resources/web-pod-1"] {
        std::fs::write(
            node.root.join(directory).join("theirs-pod.yaml"),
            pod("theirs"),
        )
        .unwrap();
    }
    std::fs::write(
        node.root.join("manifests/unmanaged-pod.yaml"),
        pod("unmanaged"),
    )
    .unwrap();
    scene.kube.delete(&scene.path("secrets/pair"));
    node.publish_plain(2);
    node.install(2).ok();
    assert_eq!(
        node.list("manifests"),
        ["unmanaged-pod.yaml", "web-pod.yaml"]
    );
    assert!(node.list("certs/secrets").is_empty());
}

fn s01_a_late_or_deleted_installer_changes_nothing(scene: &Scene) {
    let node = NodeRoot::new(scene);
    node.rotate_pair("old");
    for revision in 6..=8 {
        node.publish_plain(revision);
    }
    for name in ["installer-6-n", "installer-7-n", "installer-7-retry-1-n"] {
        node.installer_pod(name);
    }
    node.command(7)
        .env("POD_NAME", "installer-7-retry-1-n")
        .run()
        .ok();
    scene.await_event("StaticPodInstallerCompleted", "revision 7");
    node.rotate_pair("new");
    let before = node.snapshot();
    node.command(6)
        .env("POD_NAME", "installer-6-n")
        .run()
        .fails_with("n has a later installer, installer-7-n");
    node.command(7)
        .env("POD_NAME", "installer-7-n")
        .run()
        .fails_with("installer-7-retry-1-n");
    node.install(6).fails_with("has a later installer");
    scene.await_event("StaticPodInstallerFailed", "later installer");

    node.installer_pod("installer-8-n");
    let lock = std::fs::File::open(node.root.join("resources/.web-pod.lock")).unwrap();
    lock.lock().unwrap();
    let mut waiting = scene.spawn(node.command(8).env("POD_NAME", "installer-8-n"));
    waiting.await_log("waiting for the lock");
    scene.kube.delete(&scene.path("pods/installer-8-n"));
    lock.unlock().unwrap();
    assert_eq!(waiting.wait().code(), Some(1));
    assert!(
        waiting.log().contains("was deleted") && node.snapshot() == before,
        "{}",
        waiting.log()
    );
}

/// The installer is run by hand, with the order that a set's controller would give it.
fn s01_a_sets_installer_asks_its_pod_its_node_and_its_set(scene: &Scene) {
    let (node, set) = (NodeRoot::new(scene), Web::new(scene, "owner"));
    node.publish_plain(7);
    set.create(json!({}));
    let target = |revision: i32| {
        let status = json!({"nodeStatuses": [{"nodeName": "n", "targetRevision": revision}]});
        scene.kube.merge(
            &format!("{}/status", set.path()),
            &json!({"status": status}),
        );
    };
    let request = json!({
        "id": {"revisionUid": "r", "attempt": 0}, "mode": "install", "owner": set.path(),
        "onFailure": "Auto", "overwrite": false, "adopted": [],
    });
    let encode = |request: &Value| json!({"version": 2, "request": request}).to_string();
    let install = || {
        node.command(7)
            .env("POD_NAME", "installer-7-n")
            .env("INSTALL_ORDER", encode(&request))
            .run()
    };
    target(7);
    for name in ["installer-8-n", "installer-7-n"] {
        node.installer_pod(name);
    }
    install().fails_with("n has a later installer, installer-8-n");

    let own = scene.path("pods/installer-7-n");
    scene.kube.merge(
        &own,
        &json!({"metadata": {"finalizers": ["example.com/hold"]}}),
    );
    scene.kube.delete(&own);
    install().fails_with("was deleted");
    scene
        .kube
        .merge(&own, &json!({"metadata": {"finalizers": null}}));
    scene.kubectl(&["delete", "pods", "--all", "--force"]).ok();

    node.installer_pod("installer-7-n");
    target(8);
    install().fails_with("n no longer waits for this attempt");
    assert!(node.list("manifests").is_empty());
    target(7);
    install().ok();

    let mut undo = request.clone();
    undo["mode"] = json!({"restore": {"cause": "it failed"}});
    let mut command = node.command(7);
    command
        .arg("--dry-run")
        .env("INSTALL_ORDER", encode(&undo))
        .run()
        .fails_with("a fallback has no dry run");
}

fn s06_stalls_and_outages_are_ridden_out_and_sigterm_is_obeyed(scene: &Scene) {
    let (node, proxy) = (
        NodeRoot::new(scene),
        Proxy::start(scene.cluster, &scene.cluster.admin_config()),
    );
    for revision in 1..=3 {
        node.publish_plain(revision);
    }
    proxy.faults().stall = 2;
    node.command(1)
        .env("KUBECONFIG", &proxy.kubeconfig)
        .run()
        .ok();

    proxy.faults().down = true;
    let mut patient = scene.spawn(node.command(2).env("KUBECONFIG", &proxy.kubeconfig));
    patient.await_log("trying again");
    e2e::stays("the installer waits", 3, || patient.exited().is_none());
    proxy.faults().down = false;
    assert!(patient.wait().success());

    proxy.faults().down = true;
    let mut stopped = scene.spawn(node.command(3).env("KUBECONFIG", &proxy.kubeconfig));
    stopped.await_log("trying again");
    stopped.signal(Signal::TERM);
    assert!(stopped.wait().code() == Some(1) && stopped.log().contains("stopped by a signal"));
    node.command(3)
        .env("KUBECONFIG", &proxy.kubeconfig)
        .arg("--timeout-duration=1s")
        .run()
        .fails_with("nothing was changed");
    assert_eq!(node.live().revision(), Some(2));
}

fn s21_a_hand_edit_is_overwritten_kept_and_reported(scene: &Scene) {
    let node = NodeRoot::new(scene);
    for revision in 1..=2 {
        node.publish_plain(revision);
    }
    node.install(1).ok();
    let edited = node
        .read("manifests/web-pod.yaml")
        .unwrap()
        .replace("web:1", "web:patched");
    std::fs::write(node.root.join("manifests/web-pod.yaml"), &edited).unwrap();
    node.installer_pod("installer-2-n");
    node.command(2).env("POD_NAME", "installer-2-n").run().ok();
    scene.await_event("ManifestOverwritten", "replaced-manifests");
    let kept = node.list("resources/replaced-manifests");
    assert_eq!(
        node.read(&format!("resources/replaced-manifests/{}", kept[0])),
        Some(edited)
    );
    assert_eq!(
        (
            kept.len(),
            node.list("manifests").len(),
            node.live().revision()
        ),
        (1, 1, Some(2))
    );
}

fn other_peoples_files_are_neither_missed_nor_lost(scene: &Scene) {
    let (node, proxy) = (
        NodeRoot::new(scene),
        Proxy::start(scene.cluster, &scene.cluster.admin_config()),
    );
    for revision in 1..=2 {
        node.publish_plain(revision);
    }
    node.install(1).ok();
    let write = |path: &str, text: &str| std::fs::write(node.root.join(path), text).unwrap();
    write("resources/web-pod-1/notes.txt", "mine");
    std::os::unix::fs::symlink("loop", node.root.join("manifests/loop")).unwrap();
    node.install(1).ok();
    assert!(node.read("resources/web-pod-1/notes.txt").is_some());

    write("manifests/web.bak", &(pod("web") + "kind: Pod\n"));
    node.install(2)
        .fails_with("web.bak names the pod default/web");
    std::fs::remove_file(node.root.join("manifests/web.bak")).unwrap();

    proxy.faults().stall_matching = Some("labelSelector=app".into());
    let mut waiting = scene.spawn(node.command(2).env("KUBECONFIG", &proxy.kubeconfig));
    waiting.await_log("trying again");
    write("manifests/web-pod.yaml", &pod("fixed"));
    proxy.faults().stall_matching = None;
    assert!(!waiting.wait().success() && waiting.log().contains("changed during the install"));
    assert_eq!(node.live().name(), "fixed");
}

fn prune_removes_only_old_revisions(scene: &Scene) {
    let node = NodeRoot::new(scene);
    node.publish_plain(3);
    node.install(3).ok();
    let (resources, outside) = (node.root.join("resources"), scene.dir.join("outside"));
    for directory in [
        "web-pod-1",
        "web-pod-1-2027010210050000",
        "web-pod-1.bak",
        "web-pod-2",
        "web-pod-4",
        "web-pod-5",
        "web-pod-9",
        "web-pod-x",
        "other-pod-1",
    ] {
        std::fs::create_dir(resources.join(directory)).unwrap();
    }
    std::fs::create_dir_all(outside.join("precious")).unwrap();
    std::os::unix::fs::symlink(&outside, resources.join("web-pod-6")).unwrap();
    std::os::unix::fs::symlink(&outside, resources.join("web-pod-1/link")).unwrap();
    std::os::unix::fs::symlink(
        resources.join("web-pod-2/web-pod.yaml"),
        resources.join("web-last-known-good"),
    )
    .unwrap();
    let mut command = Command::new("installer-cli");
    command.args([
        "prune",
        "-v=4",
        "--max-eligible-revision=8",
        "--protected-revisions=5,7",
        "--static-pod-name",
        "web-pod",
    ]);
    command.arg("--resource-dir").arg(&resources).run().ok();
    let left = [
        "other-pod-1",
        "web-last-known-good",
        "web-pod-1-2027010210050000",
        "web-pod-1.bak",
        "web-pod-2",
        "web-pod-3",
        "web-pod-5",
        "web-pod-6",
        "web-pod-9",
        "web-pod-x",
    ];
    assert_eq!(node.list("resources"), left);
    assert!(outside.join("precious").exists());
}

fn inspect_restore_and_dry_run(scene: &Scene) {
    let node = NodeRoot::new(scene);
    node.publish(
        1,
        json!({"pod.yaml": pod("web"), "side-pod.yaml": pod("side")}),
    );
    node.publish_plain(2);
    node.install(1).ok();
    let before = node.snapshot();
    let changes = node
        .command(2)
        .arg("--dry-run")
        .run()
        .ok()
        .replace(node.root.to_str().unwrap(), "");
    for line in [
        "~ /resources/web-pod-2/secrets/login/word",
        "~ /manifests/web-pod.yaml",
        "- /manifests/side-pod.yaml",
    ] {
        assert!(changes.lines().any(|found| found == line), "{changes}");
    }
    assert!(node.snapshot() == before);

    node.install(2).ok();
    let edited = node
        .read("manifests/web-pod.yaml")
        .unwrap()
        .replace("web:1", "web:patched");
    for name in ["web-pod.yaml", "web-pod.yaml.bak"] {
        std::fs::write(node.root.join("manifests").join(name), &edited).unwrap();
    }
    let report = node.offline(&["inspect"]).ok();
    for text in [
        "Live:      revision 2",
        "revision 1 in web-pod-1",
        "at spec.containers[0].image",
        "web-pod.yaml.bak names the same pod",
    ] {
        assert!(report.contains(text), "{report}");
    }
    node.offline(&["restore", "web"])
        .fails_with("web-pod.yaml.bak");
    std::fs::remove_file(node.root.join("manifests/web-pod.yaml.bak")).unwrap();
    node.offline(&["restore", "web", "--revision=7"])
        .fails_with("has no revision 7");
    node.offline(&["restore", "web"]).ok();
    assert_eq!(
        (node.live().revision(), node.list("manifests").len()),
        (Some(1), 2)
    );
    assert!(
        node.offline(&["inspect", "web"])
            .ok()
            .contains("from revision 2: restored by hand")
    );
    assert_eq!(node.list("resources/replaced-manifests").len(), 1);
}

fn an_operator_can_embed_the_install_with_a_hook(scene: &Scene) {
    use installer_cli::{InstallArgs, Installer, Reason};
    let node = NodeRoot::new(scene);
    node.publish_plain(1);
    let flags = node
        .args(1)
        .into_iter()
        .filter(|flag| flag != "-v=2")
        .chain([format!("--kubeconfig={}", scene.kubeconfig.display())]);
    let args = InstallArgs::parse_from(flags);
    let run = |edit: fn(&mut Value) -> Result<(), String>| {
        RUNTIME.block_on(Installer::new(args.clone()).edit_pod(edit).run())
    };
    assert!(
        run(|_| Err("no zone".into()))
            .unwrap_err()
            .message
            .contains("no zone")
    );
    let emptied = run(|pod| {
        pod["spec"]["containers"] = json!([]);
        Ok(())
    });
    assert!(
        emptied.unwrap_err().reason == Reason::InvalidManifest && node.list("manifests").is_empty()
    );
    let edited = run(|pod| {
        pod["spec"]["hostname"] = "edited".into();
        Ok(())
    });
    assert!(edited.is_ok() && node.live().spec()["hostname"] == "edited");
}
