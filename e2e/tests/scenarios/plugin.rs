//! `kubectl staticpod`.

use e2e::process::Ran;
use e2e::scene::Scene;
use e2e::web::Web;
use installer_api::manifest::{documents, items};
use serde_json::{Value, json};

use crate::files::on_node;

crate::scenarios! {
    Any an_admins_day,
    Any status_does_not_take_an_unseen_edit_for_success,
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
