//! The files that library-go's installer was recorded to leave, case by case.

use std::collections::BTreeMap;
use std::path::Path;

use e2e::kube::path_of;
use e2e::process::Run;
use e2e::scene::Scene;
use installer_api::manifest::items;
use serde_json::{Value, json};

use crate::node_root::tree;

crate::scenarios! {
    Any every_conformance_case_leaves_library_gos_tree,
}

/// Drops what does not count in a manifest: empty objects, and our own annotations.
fn essence(value: &Value) -> Value {
    match value {
        Value::Object(fields) => {
            let kept = fields
                .iter()
                .filter(|(key, _)| !key.starts_with("staticpod.dev/"))
                .map(|(key, value)| (key.clone(), essence(value)));
            kept.filter(|(_, value)| *value != json!({})).collect()
        }
        Value::Array(items) => items.iter().map(essence).collect(),
        other => other.clone(),
    }
}

fn run_case(scene: &Scene, case: &Path, root: &Path) {
    let read = |name: &str| std::fs::read_to_string(case.join(name)).unwrap();
    let objects: Value = serde_json::from_str(&read("objects.json")).unwrap();
    // A Node of theirs would show up in other scenarios, and only library-go reads it.
    let objects: Vec<&Value> = items(&objects["items"])
        .iter()
        .filter(|object| object["kind"] != "Node")
        .collect();
    for object in objects.iter() {
        scene.kube.apply(object);
    }
    let mut command = scene.cluster.command("installer-cli");
    command.arg("installer").args(
        read("args")
            .lines()
            .map(|arg| arg.replace("@ROOT@", root.to_str().unwrap())),
    );
    command
        .envs(read("env").lines().filter_map(|line| line.split_once('=')))
        .arg("--kubeconfig")
        .arg(scene.cluster.admin_config())
        .run()
        .ok();
    for pod in objects.iter().filter(|object| object["kind"] == "Pod") {
        scene.kube.delete(&path_of(pod));
    }

    let counts =
        |path: &str| !path.split('/').any(|part| part == "staging") && !path.ends_with(".lock");
    let recorded: Vec<Value> = serde_json::from_str(&read("tree.json")).unwrap();
    let recorded: BTreeMap<&str, &Value> = recorded
        .iter()
        .map(|entry| (entry["path"].as_str().unwrap(), entry))
        .filter(|(path, _)| counts(path))
        .collect();
    let mut found = tree(root);
    found.retain(|path, _| counts(path));
    assert_eq!(
        Vec::from_iter(found.keys()),
        Vec::from_iter(recorded.keys()),
        "{}",
        case.display()
    );
    for (path, (mode, bytes)) in found {
        let entry = recorded[path.as_str()];
        assert_eq!(
            (format!("{mode:04o}"), bytes.is_none()),
            (
                entry["mode"].as_str().unwrap().into(),
                entry["type"] == "dir"
            ),
            "{path}"
        );
        match bytes {
            Some(bytes) if entry["pod"].is_null() => {
                assert_eq!(e2e::image::sha256(&bytes), entry["sha256"], "{path}")
            }
            Some(bytes) => {
                assert_eq!(
                    essence(&serde_json::from_slice(&bytes).unwrap()),
                    essence(&entry["pod"]),
                    "{path}"
                )
            }
            None => {}
        }
    }
}

fn every_conformance_case_leaves_library_gos_tree(scene: &Scene) {
    let cases = e2e::tools::workspace().join("e2e/fixtures/conformance");
    let names: Vec<String> = crate::node_root::visible(&cases)
        .into_iter()
        .filter(|name| name != "README.md")
        .collect();
    assert_eq!(names.len(), 7);
    for name in names {
        for case in [cases.join(&name).join("pre"), cases.join(&name)]
            .into_iter()
            .filter(|case| case.exists())
        {
            run_case(scene, &case, &scene.dir.join(&name));
        }
    }
}
