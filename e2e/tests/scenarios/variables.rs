//! Values that differ from node to node.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use e2e::cluster::http_get;
use e2e::process::shell;
use e2e::scene::Scene;
use e2e::web::Web;
use e2e::{stays, wait_for, wait_until};
use serde_json::{Value, json};

use crate::operands::{apply_example, image_of, while_repeating};

crate::scenarios! {
    Alone keepalived_keeps_its_vip_through_a_rollout,
    Any one_nodes_value_restarts_that_node_alone,
    Any a_missing_value_blocks_its_node_and_a_bad_one_stops_nothing,
}

fn mirror_uids(web: &Web) -> [Value; 3] {
    [0, 1, 2].map(|index| web.mirror(index)["metadata"]["uid"].clone())
}

fn annotate(web: &Web, node: &str, value: Value) {
    let annotations = json!({format!("example.com/{}", web.name): value});
    web.scene.kube.merge(
        &format!("/api/v1/nodes/{node}"),
        &json!({"metadata": {"annotations": annotations}}),
    );
}

fn one_nodes_value_restarts_that_node_alone(scene: &Scene) {
    let (_controller, web) = (scene.controller(), Web::new(scene, &scene.namespace));
    let variables = json!([
        {"name": "NODE", "fromNode": {"field": "Name"}},
        {"name": "WORD", "byNode": {"node-0": "listed"}, "fromNode": {"annotation": format!("example.com/{}", web.name)}, "default": "default"},
    ]);
    web.publish("$(NODE) $(WORD) $(OTHER)");
    scene
        .kube
        .apply(&web.set(json!({"variables": variables, "renderedVolumes": ["config"]})));
    web.await_revision(1);
    let pages = |word: &str| {
        [
            "node-0 listed $(OTHER)".to_owned(),
            "node-1 default $(OTHER)".into(),
            format!("node-2 {word} $(OTHER)"),
        ]
    };
    assert_eq!(web.pages(), pages("default"));

    let before = mirror_uids(&web);
    annotate(&web, "node-2", "$(NODE): \"".into());
    web.await_revision(2);
    assert_eq!(web.pages(), pages("$(NODE): \""));
    assert_eq!(mirror_uids(&web)[..2], before[..2]);
    assert_eq!(web.installers().len(), 4);
    scene
        .kubectl(&["staticpod", "status", &web.name, "--watch"])
        .ok();
    assert!(
        scene
            .kubectl(&["staticpod", "diff", &web.name])
            .ok()
            .contains("variables.json")
    );

    // The revision has the value that the node had then.
    scene.kubectl(&["staticpod", "undo", &web.name]).ok();
    web.await_revision(3);
    assert_eq!(web.pages(), pages("default"));
    assert_eq!(mirror_uids(&web)[..2], before[..2]);
}

fn a_missing_value_blocks_its_node_and_a_bad_one_stops_nothing(scene: &Scene) {
    let _controller = scene.controller();
    let web = Web::rolled_out(scene, json!({}));
    let set_values = |values: Value| {
        let volumes = json!([{"name": "config", "configMap": {"name": web.config_name()}}, {"name": "data", "hostPath": {"path": "/var/lib/$(X)"}}]);
        let template = json!({"metadata": {"labels": {"x": "$(X)"}}, "spec": {"volumes": volumes}});
        web.patch(json!({"variables": [{"name": "X", "byNode": values}], "template": template}));
    };
    set_values(json!({"node-0": "a", "node-1": "b", "node-2": "../etc"}));
    web.await_degraded("InvalidTemplate", "with the values of node-2, spec.template.spec.volumes[1].hostPath.path: a value may not add '..'");
    set_values(json!({"node-0": "a", "node-1": "b", "node-2": "no label"}));
    web.await_degraded(
        "InvalidTemplate",
        "the API server refuses the pod with the values of node-2",
    );
    assert_eq!(
        (web.status().latest(), web.installers().len()),
        (Some(1), 3)
    );

    set_values(json!({"node-1": "b", "node-2": "c"}));
    web.await_degraded("MissingValue", "node-0: the variable X has no value");
    web.await_node(2, "the others to go on", |node| node.current() == Some(2));
    assert_eq!(web.node(0).waiting_for.as_deref(), Some("a value for X"));
    assert_eq!(web.node(0).current(), Some(1));
    set_values(json!({"node-0": "a", "node-1": "b", "node-2": "c"}));
    web.await_revision(3);
    assert_eq!(
        [0, 1, 2].map(|index| web.mirror(index)["metadata"]["labels"]["x"].clone()),
        ["a", "b", "c"]
    );
}

fn keepalived_keeps_its_vip_through_a_rollout(scene: &Scene) {
    const VIP: &str = "10.77.0.100";
    let (cluster, _controller) = (scene.cluster, scene.controller());
    cluster.load(&image_of("keepalived", "localhost/keepalived:2"));
    let web = Web::new(scene, "web");
    web.publish("$(NODE)");
    scene.kube.apply(&web.set(json!({"variables": [{"name": "NODE", "fromNode": {"field": "Name"}}], "renderedVolumes": ["config"]})));
    // One node reaches the same network through an interface of another name.
    shell(
        "ip -n node-1 link add link eth0 name vip0 type macvlan mode bridge; ip -n node-1 addr add 10.77.0.21/32 dev vip0; ip -n node-1 link set vip0 up",
    );
    scene.kube.merge(
        "/api/v1/nodes/node-1",
        &json!({"metadata": {"labels": {"example.com/vip-interface": "vip0"}}}),
    );
    apply_example(scene, "keepalived.yaml");
    let keepalived = Web::new(scene, "keepalived");
    web.await_revision(1);
    keepalived.await_revision(1);
    let holder = || http_get(&format!("{VIP}:{}", web.port), "/");
    wait_until("the node with the highest priority", || {
        holder().as_deref() == Some("node-0")
    });

    // When the VIP last answered, the longest time for which it did not, and the nodes that answered.
    let seen = Mutex::new((Instant::now(), Duration::ZERO, BTreeSet::new()));
    let ask = || {
        if let Some(node) = holder() {
            let (answered_at, longest_gap, holders) = &mut *seen.lock().unwrap();
            *longest_gap = std::mem::replace(answered_at, Instant::now())
                .elapsed()
                .max(*longest_gap);
            holders.insert(node);
        }
    };
    while_repeating(ask, || {
        keepalived.patch(json!({"canary": {"soakSeconds": 0}, "forceRedeploymentReason": "again"}));
        keepalived.await_revision(2);
        wait_until("the VIP to return", || {
            holder().as_deref() == Some("node-0")
        });
    });
    let (_, longest_gap, holders) = seen.into_inner().unwrap();
    eprintln!("The VIP was silent for at most {longest_gap:?}.");
    assert!(holders.contains("node-1"), "{holders:?} held the VIP");

    let before = mirror_uids(&keepalived);
    let mut variables = scene.kube.get(&keepalived.path())["spec"]["variables"].clone();
    variables[0]["byNode"]["node-2"] = "200".into();
    keepalived.patch(json!({"variables": variables}));
    keepalived.await_revision(3);
    wait_for("the new priority to win", || {
        holder().filter(|node| node == "node-2")
    });
    stays("the others run on", 2, || {
        mirror_uids(&keepalived)[..2] == before[..2]
    });

    // No kube-vip image is at hand, so its example gets as far as the API server's validation.
    apply_example(scene, "kube-vip.yaml");
    Web::new(scene, "kube-vip").await_latest(1);
}
