//! Crash safety of the real installer, with faults injected at its system calls.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use e2e::process::{Ran, Run, shell};
use e2e::scene::Scene;
use installer_api::manifest::Manifest;
use serde_json::json;

use crate::node_root::{NodeRoot, pod};

crate::scenarios! {
    Strace s16_s17_a_kill_at_any_file_operation_leaves_a_whole_node,
    Strace a_full_disk_at_any_file_operation_leaves_a_whole_node,
    Strace an_io_error_at_any_file_operation_leaves_a_whole_node,
    Strace s16_data_is_synced_before_the_rename_that_publishes_it,
}

const FILE_CALLS: &str = "?open,openat,?mkdir,mkdirat,write,fsync,?chmod,fchmod,fchmodat,?rename,?renameat,renameat2,?unlink,unlinkat,?rmdir,?symlink,symlinkat,flock";

/// Revisions 1 and 2 are installed. Revision 3 rotates the key pair, swaps an extra pod, and prunes 1.
fn prepare(scene: &Scene) -> NodeRoot<'_> {
    let node = NodeRoot::new(scene);
    node.rotate_pair("old");
    for revision in [1, 2] {
        node.publish(
            revision,
            json!({"pod.yaml": pod("web"), "dropped-pod.yaml": pod("dropped")}),
        );
        node.install(revision).ok();
    }
    node.publish(
        3,
        json!({"pod.yaml": pod("web"), "added-pod.yaml": pod("added")}),
    );
    node.rotate_pair("new");
    node
}

fn install(node: &NodeRoot, strace: &[String]) -> Ran {
    let request = json!({
        "id": {"revisionUid": "u", "attempt": 0}, "mode": "install", "current": 2, "keep": [2, 3],
        "onFailure": "Auto", "overwrite": false, "adopted": [],
    });
    let mut command = node.scene.cluster.command(if strace.is_empty() {
        "installer-cli"
    } else {
        "strace"
    });
    command
        .args(strace)
        .args(strace.first().map(|_| "installer-cli"))
        .args(node.args(3));
    command
        .env(
            "INSTALL_ORDER",
            json!({"version": 2, "request": request}).to_string(),
        )
        .run()
}

/// Each file call of a clean install that touches the node, with its ordinal among calls of its name.
fn trace(node: &NodeRoot) -> Vec<(String, usize, String)> {
    let log = node.scene.dir.join("trace");
    install(
        node,
        &[
            "-y".into(),
            format!("--trace={FILE_CALLS}"),
            format!("--output={}", log.display()),
        ],
    )
    .ok();
    let mut counts = BTreeMap::<String, usize>::new();
    let number = |line: &str| {
        let call = line.split_once('(')?.0.to_owned();
        let count = counts.entry(call.clone()).or_default();
        *count += 1;
        (line.contains(node.root.to_str()?) && !line.starts_with("write(2"))
            .then(|| (call, *count, line.to_owned()))
    };
    std::fs::read_to_string(log)
        .unwrap()
        .lines()
        .filter_map(number)
        .collect()
}

fn assert_whole(node: &NodeRoot, after: &str) {
    assert!(
        node.list("manifests").contains(&"web-pod.yaml".into()),
        "no manifest after {after}"
    );
    for name in node.list("manifests") {
        let pod = Manifest::parse(node.read(&format!("manifests/{name}")).unwrap().as_bytes());
        let revision = pod
            .ok()
            .filter(Manifest::is_sealed)
            .and_then(|pod| pod.revision());
        let revision = revision
            .unwrap_or_else(|| panic!("{name} is broken after {after}"))
            .to_string();
        for file in [
            "configmaps/settings/a",
            "configmaps/settings/b",
            "secrets/login/word",
        ] {
            assert_eq!(
                node.read(&format!("resources/web-pod-{revision}/{file}")),
                Some(revision.clone()),
                "{file} after {after}"
            );
        }
    }
    let [certificate, key] =
        ["tls.crt", "tls.key"].map(|file| node.read(&format!("certs/secrets/pair/{file}")));
    assert!(
        certificate.is_some() && certificate == key,
        "{certificate:?} beside {key:?} after {after}"
    );
}

fn sweep(scene: &Scene, fault: &str) {
    let node = prepare(scene);
    let (root, start) = (
        node.root.display(),
        scene.dir.join("start").display().to_string(),
    );
    shell(&format!("cp -a {root} {start}"));
    let calls = trace(&node);
    let (finished, mut outcomes) = (node.snapshot(), BTreeSet::new());
    assert!(calls.len() > 100, "{}", calls.len());
    for (call, ordinal, line) in calls {
        shell(&format!("rm -rf {root}; cp -a {start} {root}"));
        let mut strace = vec![format!("--trace={call}"), "--output=/dev/null".into()];
        // The runtime makes writes of its own, as many as the network's timing asks, so a file's is picked by its path.
        strace.extend(
            match line.split(['<', '>']).nth(1).filter(|_| call == "write") {
                Some(path) => vec![
                    format!("--trace-path={path}"),
                    format!("--inject=write:{fault}"),
                ],
                None => vec![format!("--inject={call}:{fault}:when={ordinal}")],
            },
        );
        let ran = install(&node, &strace);
        assert!(
            call != "write" || !ran.status.success(),
            "no fault at {line}"
        );
        assert!(!ran.stderr.contains("panicked"), "{}", ran.stderr);
        assert_whole(&node, &line);
        assert!(
            !ran.status.success() || node.live().revision() == Some(3),
            "success was claimed after {line}"
        );
        outcomes.insert((ran.status.success(), node.live().revision()));
        install(&node, &[]).ok();
        assert!(
            node.snapshot() == finished,
            "a rerun left another tree after {line}"
        );
    }
    assert!(
        outcomes.is_superset(&[(false, Some(2)), (false, Some(3))].into()),
        "the faults did not bite: {outcomes:?}"
    );
}

fn s16_s17_a_kill_at_any_file_operation_leaves_a_whole_node(scene: &Scene) {
    sweep(scene, "signal=KILL");
}

fn a_full_disk_at_any_file_operation_leaves_a_whole_node(scene: &Scene) {
    sweep(scene, "error=ENOSPC");
}

fn an_io_error_at_any_file_operation_leaves_a_whole_node(scene: &Scene) {
    sweep(scene, "error=EIO");
}

/// Replays the trace, keeping the set of paths whose latest change a power cut could lose.
fn s16_data_is_synced_before_the_rename_that_publishes_it(scene: &Scene) {
    let node = prepare(scene);
    let parent = |path: &str| Path::new(path).parent().unwrap().display().to_string();
    let (mut unsynced, mut unsynced_renames, mut published) =
        (BTreeSet::new(), BTreeSet::new(), Vec::new());
    for (call, _, line) in trace(&node)
        .into_iter()
        .filter(|(_, _, line)| !line.contains(" = -1 "))
    {
        let quoted: Vec<&str> = line.split('"').skip(1).step_by(2).collect();
        let descriptor = line.split(['<', '>']).nth(1).unwrap_or_default().to_owned();
        match call.as_str() {
            "write" | "fchmod" => _ = unsynced.insert(descriptor),
            "mkdir" | "mkdirat" => unsynced.extend([quoted[0].to_owned(), parent(quoted[0])]),
            "open" | "openat" if line.contains("O_EXCL") => {
                unsynced.extend([quoted[0].to_owned(), parent(quoted[0])])
            }
            "fsync" => {
                _ = (
                    unsynced.remove(&descriptor),
                    unsynced_renames.remove(&descriptor),
                )
            }
            "rename" | "renameat" | "renameat2" if !quoted[1].contains(".staging") => {
                assert!(
                    !unsynced
                        .iter()
                        .any(|path| Path::new(path).starts_with(quoted[0])),
                    "{line} with {unsynced:?} unsynced"
                );
                assert!(
                    !quoted[1].contains("/manifests/") || unsynced_renames.is_empty(),
                    "{line} before {unsynced_renames:?} is synced"
                );
                unsynced_renames.insert(parent(quoted[1]));
                published.push(
                    quoted[1]
                        .strip_prefix(node.root.to_str().unwrap())
                        .unwrap()
                        .to_owned(),
                );
            }
            _ => {}
        }
    }
    assert!(unsynced_renames.is_empty(), "{unsynced_renames:?}");
    let in_order = [
        "/resources/web-last-known-good",
        "/resources/web-pod-3",
        "/certs/secrets/pair",
        "/manifests/added-pod.yaml",
        "/manifests/web-pod.yaml",
    ];
    assert_eq!(published, in_order);
    assert!(!node.root.join("resources/web-pod-1").exists());
}
