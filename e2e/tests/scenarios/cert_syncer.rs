//! `cert-syncer`, beside an installer that writes the same directory.

use std::process::Command;

use e2e::scene::Scene;
use e2e::wait_until;
use serde_json::json;

use crate::node_root::{NodeRoot, tree};

crate::scenarios! {
    Any s18_the_syncer_and_the_installer_share_one_directory,
}

fn s18_the_syncer_and_the_installer_share_one_directory(scene: &Scene) {
    let node = NodeRoot::new(scene);
    node.publish_plain(1);
    node.rotate_pair("0");
    scene.config_map("roots", json!({"kept": "REVISION", "dropped": "x"}));
    scene.config_map("spare", json!({"a": "b"}));
    let kubeconfig = scene.dir.join("syncer.conf");
    std::fs::copy(&scene.kubeconfig, &kubeconfig).unwrap();
    let mut command = Command::new("installer-cli");
    command.args([
        "cert-syncer",
        "-n",
        &scene.namespace,
        "--secrets=pair",
        "--configmaps=roots",
        "--optional-configmaps=spare",
    ]);
    let mut syncer = scene.spawn(
        command
            .arg("--kubeconfig")
            .arg(&kubeconfig)
            .arg("--destination-dir")
            .arg(node.root.join("certs")),
    );
    wait_until("the first sync", || {
        node.list("certs/configmaps") == ["roots", "spare"]
            && node.list("certs/secrets") == ["pair"]
    });
    assert_eq!(
        tree(&node.root)["certs/configmaps/roots/kept"],
        (0o644, Some(b"REVISION".to_vec()))
    );

    // Both files are opened through one handle on the directory, as a bind mount of it would.
    let pair = || {
        let directory = std::fs::File::open(node.root.join("certs/secrets/pair")).unwrap();
        let open = |name| {
            rustix::fs::openat(
                &directory,
                name,
                rustix::fs::OFlags::RDONLY,
                rustix::fs::Mode::empty(),
            )
            .ok()
        };
        let read = |name| std::io::read_to_string(std::fs::File::from(open(name)?)).ok();
        read("tls.crt").zip(read("tls.key"))
    };
    std::thread::scope(|scope| {
        let installs = scope.spawn(|| (0..15).for_each(|_| drop(node.install(1).ok())));
        let rotations =
            scope.spawn(|| (1..=60).for_each(|serial| node.rotate_pair(&serial.to_string())));
        while !installs.is_finished() || !rotations.is_finished() {
            assert!(pair().is_none_or(|(certificate, key)| certificate == key && !key.is_empty()));
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    });
    wait_until("the newest pair", || {
        pair() == Some(("60".into(), "60".into()))
    });

    scene.config_map("roots", json!({"kept": "REVISION"}));
    scene.kube.delete(&scene.path("configmaps/spare"));
    scene.kube.delete(&scene.path("secrets/pair"));
    wait_until("keys and objects to go", || {
        node.list("certs/configmaps/roots") == ["kept"]
            && node.list("certs/configmaps") == ["roots"]
    });
    syncer.await_log("secret/pair is gone; its files stay");
    assert_eq!(pair(), Some(("60".into(), "60".into())));
    std::fs::write(&kubeconfig, "changed").unwrap();
    assert!(syncer.wait().success());
}
