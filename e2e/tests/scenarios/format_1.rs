//! What version 0.1.0 stored opens whole, with no new revision and no restart.

use std::os::unix::fs::PermissionsExt;

use e2e::process::Run;
use e2e::scene::Scene;
use e2e::web::{Web, status_of};
use e2e::{stays, wait_until};
use installer_api::manifest::items;
use installer_api::resource::Status;
use serde_json::{Value, json};

crate::scenarios! {
    Kubelets a_set_at_rest_stays_so_and_its_history_works,
    Kubelets a_rollout_goes_on_where_it_was,
    Kubelets a_backoff_is_kept,
    Kubelets a_fallback_is_kept_and_still_stops_the_rollout,
    Any a_packed_status_reads_back_whole,
}

fn fixture(name: &str) -> Value {
    let path = e2e::tools::workspace().join(format!("e2e/fixtures/format-1/{name}.json"));
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// Puts back the objects and the nodes' files of the fixture that `scene` is named after, and waits for
/// their pods. Only the nodes' UIDs and the time of a failure are changed. Returns the stored status.
fn load(scene: &Scene) -> (Web<'_>, Status) {
    let cluster = scene.cluster;
    let stored = fixture(&scene.namespace);
    let mut objects = stored["objects"].to_string();
    for (node, old_uid) in stored["nodeUIDs"].as_object().unwrap() {
        let node = scene.kube.get(&format!("/api/v1/nodes/{node}"));
        objects = objects.replace(
            old_uid.as_str().unwrap(),
            node["metadata"]["uid"].as_str().unwrap(),
        );
    }
    let mut objects: Value = serde_json::from_str(&objects).unwrap();
    for entry in objects[0]["status"]["nodeStatuses"].as_array_mut().unwrap() {
        if let Some(time) = entry.get_mut("lastFailedTime") {
            *time = json!(chrono::Utc::now());
        }
    }
    // The garbage collector would delete an object whose owner it cannot find.
    let mut ordered = items(&objects).to_vec();
    ordered.sort_by_key(
        |object| match object["metadata"]["ownerReferences"][0]["kind"].as_str() {
            None => 0,
            Some("StaticPodSet") => 1,
            Some(_) => 2,
        },
    );
    for object in ordered.iter() {
        cluster.store_verbatim(object);
    }

    let mut files = Vec::from_iter(stored["files"].as_object().unwrap());
    files.sort_by_key(|(path, _)| path.contains("/manifests/"));
    for (path, file) in files {
        let path = cluster.dir.join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        if let Some(target) = file["link"].as_str() {
            std::os::unix::fs::symlink(target, &path).unwrap();
            continue;
        }
        let staged = path.with_file_name(format!(".{}", scene.namespace));
        match file["text"].as_str() {
            Some(text) => std::fs::write(&staged, text).unwrap(),
            None => std::fs::create_dir(&staged).unwrap(),
        }
        let mode = u32::from_str_radix(file["mode"].as_str().unwrap(), 8).unwrap();
        std::fs::set_permissions(&staged, PermissionsExt::from_mode(mode)).unwrap();
        std::fs::rename(staged, path).unwrap();
    }
    let web = Web {
        scene,
        name: scene.namespace.clone(),
        port: stored["port"].as_u64().unwrap() as u16,
    };
    let is_ready = |index| web.mirror(index)["status"]["containerStatuses"][0]["ready"] == true;
    wait_until("the stored pods", || (0..3).all(is_ready));
    (web, status_of(&objects[0]))
}

/// What would show a restart of the pod on one node.
fn running(web: &Web, index: usize) -> (Vec<u8>, Value) {
    (
        std::fs::read(web.manifest(index)).unwrap(),
        web.mirror(index)["status"]["containerStatuses"][0]["containerID"].clone(),
    )
}

/// Has the controller write the status once, which shows that it has planned.
fn await_plan(web: &Web) -> Status {
    web.patch(json!({"skipUnreachableNodes": ["no-such-node"]}));
    let generation = web.scene.kube.get(&web.path())["metadata"]["generation"].as_i64();
    e2e::wait_for("a plan", || {
        Some(web.status()).filter(|status| status.observed_generation == generation)
    })
}

/// Starts a controller, and checks that it changes no node's record, and creates and restarts nothing.
fn open_unchanged(web: &Web, stored: &Status) -> e2e::process::Process {
    let state = || {
        (
            web.scene.names("configmaps"),
            web.installers(),
            [0, 1, 2].map(|index| running(web, index)),
        )
    };
    let before = state();
    let controller = web.scene.controller();
    let mut status = await_plan(web);
    for (entry, stored) in status.node_statuses.iter_mut().zip(&stored.node_statuses) {
        assert_eq!(
            entry.next_retry_time.is_some(),
            stored.next_retry_time.is_some()
        );
        entry.next_retry_time = stored.next_retry_time;
        entry.waiting_for.clone_from(&stored.waiting_for);
    }
    assert_eq!(
        (&status.node_statuses, status.latest(), &status.version),
        (&stored.node_statuses, stored.latest(), &stored.version)
    );
    stays("nothing is created or restarted", 3, || state() == before);
    controller
}

fn plugin(web: &Web, args: &[&str]) -> String {
    web.scene
        .kubectl(&[&["staticpod", args[0], &web.name], &args[1..]].concat())
        .ok()
}

fn a_set_at_rest_stays_so_and_its_history_works(shared: &Scene) {
    let scene = Scene::new(shared.cluster, "at-rest");
    let (web, stored) = load(&scene);
    let _controller = open_unchanged(&web, &stored);
    assert!(plugin(&web, &["status"]).contains(": done; revision 3 is on 3 of 3 nodes"));
    assert_eq!(plugin(&web, &["history"]).lines().count(), 4);
    let diff = plugin(&web, &["diff", "1", "3"]);
    assert!(
        diff.contains("secret/login/password: changed") && diff.contains("+two"),
        "{diff}"
    );
    let inspected = scene
        .cluster
        .kubelets()
        .command("node-0", "installer-cli")
        .args(["inspect", &web.name])
        .run()
        .ok();
    assert!(
        inspected.contains("Live:      revision 3") && !inspected.contains("Edited:"),
        "{inspected}"
    );

    web.patch(json!({"startupMonitor": false}));
    plugin(&web, &["undo", "--to-revision=1"]);
    web.await_revision(4);
    assert_eq!(web.pages(), ["one"; 3]);
    scene.kube.delete(&web.path());
    wait_until("the pods to be removed", || {
        (0..3).all(|index| !web.manifest(index).exists())
    });
}

fn a_rollout_goes_on_where_it_was(shared: &Scene) {
    let scene = Scene::new(shared.cluster, "mid-rollout");
    let (web, _) = load(&scene);
    let before = [running(&web, 0), running(&web, 1)];
    let _controller = scene.controller();
    web.await_revision(2);
    assert_eq!(web.pages(), ["two"; 3]);
    assert!([running(&web, 0), running(&web, 1)] == before);
    assert_eq!(web.installers().len(), 6);
}

fn a_backoff_is_kept(shared: &Scene) {
    let scene = Scene::new(shared.cluster, "mid-backoff");
    let (web, stored) = load(&scene);
    let done = running(&web, 0);
    let _controller = open_unchanged(&web, &stored);
    plugin(&web, &["retry"]);
    web.await_revision(2);
    assert!(
        web.installers()
            .contains(&"installer-2-retry-1-node-1".into())
            && running(&web, 0) == done
    );
}

fn a_fallback_is_kept_and_still_stops_the_rollout(shared: &Scene) {
    let scene = Scene::new(shared.cluster, "after-fallback");
    let (web, stored) = load(&scene);
    let _controller = open_unchanged(&web, &stored);
    web.await_degraded("OperandFailedFallback", "node-0: revision 2");
    assert_eq!(
        web.node(1).waiting_for.as_deref(),
        Some("a fix; revision 2 failed on node-0")
    );
    web.patch(json!({"progressDeadlineSeconds": 300}));
    web.publish("three");
    web.await_revision(3);
    assert_eq!(web.pages(), ["three"; 3]);
}

fn a_packed_status_reads_back_whole(scene: &Scene) {
    let stored = fixture("packed-status");
    let web = Web::new(scene, "packed");
    web.create(json!({}));
    scene.kube.merge(
        &format!("{}/status?fieldValidation=Strict", web.path()),
        &json!({"status": stored}),
    );
    let status = web.status();
    assert_eq!(
        status
            .node_statuses
            .iter()
            .filter(|node| node.failed() == Some(2))
            .count(),
        2001
    );
    assert!(json!(status) == stored);
}
