//! When revisions are created, what they store, and which one `undo` goes back to.

use std::time::Duration;

use e2e::image;
use e2e::scene::Scene;
use e2e::web::Web;
use e2e::{stays, wait_for, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

crate::scenarios! {
    Any one_apply_is_one_revision_and_a_busy_input_is_named,
    Any an_unchanged_input_is_stored_once_and_outlives_its_revision,
    Any undo_walks_back_through_stable_revisions_and_the_version_follows,
    Any a_node_that_is_no_longer_selected_gets_nothing,
    Any a_stuck_installer_is_replaced_by_a_new_image_or_a_retry,
    Any the_plugin_says_when_no_controller_is_running,
}

fn one_node() -> Value {
    json!({"matchLabels": {"kubernetes.io/hostname": "node-2"}})
}

fn plugin(web: &Web, args: &[&str]) -> e2e::process::Ran {
    web.scene
        .kubectl(&[&["staticpod", args[0], &web.name], &args[1..]].concat())
}

fn one_apply_is_one_revision_and_a_busy_input_is_named(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::new(scene, &scene.namespace);
    let names = ["a", "b", "c", "d", "e", "f"];
    let apply = |value: &str| {
        names
            .iter()
            .for_each(|name| scene.config_map(name, json!({"key": value})))
    };
    apply("1");
    // Longer than the default, so that a busy machine cannot split the apply.
    web.create(json!({"nodeSelector": one_node(), "debounceSeconds": 8, "template": {"spec": {"volumes": web.volumes(&names, &[])}}}));
    web.await_revision(1);
    apply("2");
    web.await_revision(2);
    assert!(plugin(&web, &["history"]).ok().contains("and 1 more"));

    let mut count = 0;
    let progressing = wait_for("the busy input", || {
        count += 1;
        scene.config_map("c", json!({"key": format!("busy {count}")}));
        std::thread::sleep(Duration::from_millis(300));
        web.status()
            .condition("Progressing")
            .cloned()
            .filter(|condition| condition.reason == "BusyInput")
    });
    assert!(
        progressing.message.contains("configmap/c keeps changing"),
        "{progressing:?}"
    );
    assert_eq!(web.status().latest(), Some(2));
    web.await_revision(3);
}

fn an_unchanged_input_is_stored_once_and_outlives_its_revision(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::new(scene, &scene.namespace);
    scene.config_map("constant", json!({"key": "value"}));
    scene.secret("key", &[("key", b"value")]);
    let template = json!({"spec": {"volumes": web.volumes(&["constant"], &["key"])}});
    web.create(
        json!({"nodeSelector": one_node(), "revisionHistoryLimit": 2, "template": template}),
    );
    web.await_revision(1);
    for revision in 2..=6 {
        web.publish(&revision.to_string());
        web.await_revision(revision);
    }
    let copies = |kind: &str, input: &str| {
        let prefix = format!("{}-{input}-", web.name);
        Vec::from_iter(
            scene
                .names(kind)
                .iter()
                .filter_map(|name| Some(name.strip_prefix(&prefix)?.to_owned())),
        )
    };
    wait_until("the garbage collector", || {
        copies("configmaps", "pod") == ["5", "6"]
    });
    assert_eq!(
        [copies("configmaps", "constant"), copies("secrets", "key")],
        [["1"], ["1"]]
    );
    let diff = plugin(&web, &["diff"]).ok();
    assert!(
        diff.contains("+6") && !diff.contains("constant") && !diff.contains("secret"),
        "{diff}"
    );

    scene.secret("key", &[("key", b"rotated")]);
    web.await_revision(7);
    assert!(
        plugin(&web, &["diff"])
            .ok()
            .contains("secret/key/key: changed")
    );
    web.publish("8");
    web.await_revision(8);
    wait_until("the old Secret to go with its last revision", || {
        copies("secrets", "key") == ["7"]
    });
}

fn undo_walks_back_through_stable_revisions_and_the_version_follows(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::rolled_out(
        scene,
        json!({"nodeSelector": one_node(), "version": "v1", "revisionHistoryLimit": 9}),
    );
    let release = |revision: i32, page: Option<&str>| {
        web.patch(json!({"paused": true}));
        wait_until("the pause", || {
            web.status().observed_generation
                == scene.kube.get(&web.path())["metadata"]["generation"].as_i64()
        });
        page.map_or_else(|| web.publish_broken(), |page| web.publish(page));
        web.await_latest(revision);
        web.patch(json!({"paused": false, "version": format!("v{revision}")}));
    };
    release(2, Some("two"));
    web.await_revision(2);
    release(3, None);
    web.await_node(2, "the broken pod", |node| node.not_ready);
    release(4, Some("four"));
    web.await_revision(4);

    for (revision, page, version) in [(5, "two", "v2"), (6, "one", "v1")] {
        plugin(&web, &["undo"]).ok();
        let status = web.await_revision(revision);
        assert_eq!(
            (web.page(2).as_deref(), status.version.as_deref()),
            (Some(page), Some(version))
        );
        assert!(status.is_condition_true("Pinned") && status.is_condition_true("Stalled"));
        assert_eq!(plugin(&web, &["status", "--watch"]).status.code(), Some(3));
    }
    let table = scene.kubectl(&["get", "sps"]).ok();
    assert!(
        table.contains("PINNED") && table.contains("True"),
        "{table}"
    );
    assert!(
        plugin(&web, &["undo"])
            .stderr
            .contains("no revision before 1")
    );

    plugin(&web, &["resume", "--follow-inputs"]).ok();
    let status = web.await_revision(7);
    assert!(status.version.as_deref() == Some("v4") && status.condition("Pinned").is_none());
}

fn a_node_that_is_no_longer_selected_gets_nothing(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::rolled_out(scene, json!({"nodeSelector": one_node()}));
    web.patch(json!({"nodeSelector": {"matchLabels": {"kubernetes.io/hostname": "absent"}}}));
    web.await_degraded("NoNodesSelected", "absent");
    web.publish("two");
    stays("no revision and no installer", 3, || {
        web.status().latest() == Some(1) && web.installers().len() == 1
    });
    web.patch(json!({"nodeSelector": one_node()}));
    web.await_revision(2);
}

fn a_stuck_installer_is_replaced_by_a_new_image_or_a_retry(scene: &Scene) {
    let wrong = scene.spawn(
        scene
            .controller_command(&scene.kubeconfig)
            .env("OPERATOR_IMAGE", image::MISSING),
    );
    let web = Web::new(scene, &scene.namespace);
    web.create(json!({"nodeSelector": one_node(), "progressDeadlineSeconds": 3000}));
    web.await_degraded("ImagePullFailed", "node-2");
    let installer =
        || scene.get(&format!("pods/{}-installer-1-node-2", web.name))["metadata"]["uid"].clone();
    let first = installer();
    assert!(
        plugin(&web, &["retry"])
            .ok()
            .contains("pulling the images again")
    );
    wait_until("a new installer", || {
        installer().is_string() && installer() != first
    });

    drop(wrong);
    let _controller = scene.controller();
    web.await_revision(1);
}

fn the_plugin_says_when_no_controller_is_running(scene: &Scene) {
    let mut command = scene.controller_command(&scene.kubeconfig);
    let controller = scene.spawn(command.arg("--lease-name=other"));
    let web = Web::rolled_out(scene, json!({"nodeSelector": one_node()}));
    web.publish("two");
    web.await_revision(2);
    controller.signal(Signal::TERM);
    wait_until("the status to say so", || {
        plugin(&web, &["status"])
            .ok()
            .contains("no controller has been running since 20")
    });
    let undo = plugin(&web, &["undo"]);
    assert!(
        !undo.status.success() && undo.stderr.contains("was changed, but no controller"),
        "{}",
        undo.stderr
    );
}
