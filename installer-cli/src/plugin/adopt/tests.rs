//! Adoption of pods in the shapes that installers leave, and of random ones.

use std::collections::BTreeSet;

use fastrand::Rng;
use installer_api::manifest::items;
use installer_api::resource::NodeField;
use serde_json::{Value, json};

use super::nodes::{Node, Nodes};
use super::selector;
use super::set::Adoption;
use super::source::{Source, identify_nodes};

fn nodes(prefix: &str) -> Nodes {
    let node = |index: usize| {
        let addresses = [(NodeField::InternalIP, format!("{prefix}{index}"))].into();
        (
            format!("node-{index}"),
            Node {
                addresses,
                ..Node::default()
            },
        )
    };
    (0..4).map(node).collect()
}

fn sources(texts: &[String]) -> Vec<Source> {
    let source = |(index, text): (usize, &String)| {
        let label = format!("node-{index}/pod.yaml");
        Source::parse(
            label.clone(),
            label.into(),
            Some(format!("node-{index}")),
            text.as_bytes(),
        )
        .unwrap()
    };
    texts.iter().enumerate().map(source).collect()
}

fn adopt(texts: &[String], nodes: &Nodes) -> Result<Value, String> {
    let adoption = Adoption {
        sources: &sources(texts),
        nodes,
        selector: selector::control_plane(),
        manifest_name: "pod.yaml".into(),
        existing: None,
    };
    let (set, _) = adoption.build().map_err(|error| error.to_string())?;
    Ok(set["spec"].clone())
}

/// In a shape, `<N>` is the node's number, and a line that ends in `# only 1 2` is on those nodes alone.
fn shape(name: &str) -> Vec<String> {
    let text = std::fs::read_to_string(format!(
        "{}/tests/shapes/{name}.yaml",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap();
    let for_node = |index: usize| {
        let is_kept = |line: &&str| {
            line.split_once("# only")
                .is_none_or(|(_, nodes)| nodes.contains(&index.to_string()))
        };
        Vec::from_iter(text.lines().filter(is_kept))
            .join("\n")
            .replace("<N>", &index.to_string())
    };
    (0..3).map(for_node).collect()
}

fn variable_names(spec: &Value) -> Vec<&str> {
    items(&spec["variables"])
        .iter()
        .map(|variable| variable["name"].as_str().unwrap())
        .collect()
}

#[test]
fn each_installers_pod_gets_a_variable_for_what_differs_and_for_nothing_else() {
    for (name, expected) in [
        (
            "kubeadm-etcd",
            &[
                "NODE_IP",
                "INITIAL_CLUSTER",
                "INITIAL_CLUSTER_STATE",
                "NODE_NAME",
            ][..],
        ),
        ("kubespray-haproxy", &[]),
        ("kops-apiserver", &["NODE_IP"]),
        ("rke2-etcd", &["NODE_IP", "INITIAL", "FILE_HASH"]),
        ("cluster-api-apiserver", &["ADDRESS"]),
        ("kube-vip", &["VIP_INTERFACE", "NODE_NAME", "KUBECONFIG"]),
    ] {
        let spec = adopt(&shape(name), &nodes("10.0.0.1")).unwrap();
        assert_eq!(
            BTreeSet::from_iter(variable_names(&spec)),
            BTreeSet::from_iter(expected.iter().copied()),
            "{name}"
        );
    }
}

#[test]
fn an_address_that_all_nodes_share_stays_and_the_odd_node_is_an_exception() {
    let spec = adopt(&shape("kube-vip"), &nodes("10.0.0.1")).unwrap();
    assert!(spec["template"].to_string().contains(r#""10.0.0.10""#));
    let kubeconfig = json!({"name": "KUBECONFIG", "byNode": {"node-0": "super-admin.conf"}, "default": "admin.conf"});
    assert!(items(&spec["variables"]).contains(&kubeconfig));
}

#[test]
fn etcd_gets_a_peer_port_only_where_its_peers_can_be_reached() {
    let settings = |prefix| {
        let spec = adopt(&shape("kubeadm-etcd"), &nodes(prefix)).unwrap();
        json!([
            spec["minReadySeconds"],
            spec["peerPort"],
            spec["installPolicy"]
        ])
    };
    assert_eq!(settings("10.0.0.1"), json!([30, 2380, "ReplaceOnly"]));
    assert_eq!(settings("192.0.2.1"), json!([30, null, "ReplaceOnly"]));

    let mut forced = shape("kubeadm-etcd");
    forced[1] = forced[1].replace("--client-cert-auth=true", "--force-new-cluster");
    assert!(
        adopt(&forced, &nodes("10.0.0.1"))
            .unwrap_err()
            .starts_with("node-1/pod.yaml: with --force-new-cluster")
    );
}

#[test]
fn an_ipv6_address_is_one_variable() {
    let pods: Vec<String> = shape("kops-apiserver")
        .iter()
        .map(|pod| pod.replace("10.0.0.1", "fd00::1"))
        .collect();
    let spec = adopt(&pods, &nodes("fd00::1")).unwrap();
    assert_eq!(
        spec["variables"],
        json!([{"name": "NODE_IP", "fromNode": {"field": "InternalIP"}}])
    );
}

#[test]
fn every_difference_that_cannot_be_expressed_is_named() {
    let mut pods = shape("kubespray-haproxy");
    pods[1] = pods[1]
        .replace("hostNetwork: true", "hostPID: true")
        .replace("port: 8081", "port: 8082");
    let error = adopt(&pods, &Nodes::new()).unwrap_err();
    for field in [
        "spec.hostNetwork",
        "spec.hostPID",
        "spec.containers[0].readinessProbe.httpGet.port",
    ] {
        assert!(error.contains(field), "{error}");
    }
    let owned =
        shape("kubespray-haproxy")[0].replace("  namespace:", "  finalizers: [a]\n  namespace:");
    assert!(
        adopt(&[owned], &Nodes::new())
            .unwrap_err()
            .contains("cannot express metadata.finalizers")
    );
}

#[test]
fn a_file_that_is_no_clean_manifest_is_refused_with_its_place() {
    let clean = &shape("kubespray-haproxy")[0];
    let parse =
        |text: String| Source::parse("a.yaml".into(), "a.yaml".into(), None, text.as_bytes());
    let mirror = parse(clean.replace("haproxy-cfg-checksum", "kubernetes.io/config.mirror"));
    assert!(
        mirror
            .unwrap_err()
            .to_string()
            .starts_with("a.yaml is a mirror pod")
    );
    let repeated = parse(clean.replace(
        "  hostNetwork: true",
        "  hostNetwork: false\n  hostNetwork: true",
    ))
    .unwrap_err()
    .to_string();
    assert!(
        repeated.contains(r#"the key "hostNetwork" at line"#),
        "{repeated}"
    );
    let stray = parse(clean.replace(
        "    imagePullPolicy:",
        "    readOnly: true\n    imagePullPolicy:",
    ))
    .unwrap();
    assert_eq!(
        stray.pod.unknown_field().as_deref(),
        Some("spec.containers[0].readOnly")
    );
    assert_eq!(parse(clean.clone()).unwrap().pod.unknown_field(), None);
}

#[test]
fn a_files_node_is_known_by_its_directory_or_by_an_address_that_only_it_has() {
    let identified = |paths: [&str; 3], nodes: &Nodes| {
        let mut sources = sources(&shape("kops-apiserver"));
        for (source, path) in sources.iter_mut().zip(paths) {
            (source.path, source.node) = (path.into(), None);
        }
        identify_nodes(&mut sources, nodes).unwrap();
        Vec::from_iter(
            sources
                .into_iter()
                .map(|source| source.node.unwrap_or("-".into())),
        )
    };
    assert_eq!(
        identified(["a/pod", "b/pod", "c/pod"], &Nodes::new()),
        ["a", "b", "c"]
    );
    assert_eq!(
        identified(["all/a", "all/b", "all/c"], &Nodes::new()),
        ["-"; 3]
    );
    assert_eq!(
        identified(["all/a", "all/b", "all/c"], &nodes("10.0.0.1")),
        ["node-0", "node-1", "node-2"]
    );
}

fn random_text(rng: &mut Rng, node: usize) -> String {
    let (name, address) = (format!("node-{node}"), format!("10.0.0.1{node}"));
    let pieces = [
        &name,
        &address,
        "10.0.0.10",
        "--a",
        "--b=",
        "=",
        ",",
        "/",
        "..",
        ":",
        " ",
        "$",
        "$(",
        ")",
        "$(NODE_IP)",
        "$(ARGS)",
        "yes",
        "0644",
        "1e3",
        "~",
        "#",
        "\"",
        "\n",
        "é",
    ];
    (0..rng.usize(..4))
        .map(|_| pieces[rng.usize(..pieces.len())])
        .collect()
}

/// Pods that come from the same draws, but for a few that are each node's own.
fn similar_pods(seed: u64) -> Vec<Value> {
    let pod = |node: usize| {
        let (shared, own) = (
            &mut Rng::with_seed(seed),
            &mut Rng::with_seed(seed * 7 + node as u64),
        );
        let mut text = || {
            let common = random_text(shared, node);
            if own.u8(..8) == 0 {
                random_text(own, node)
            } else {
                common
            }
        };
        let mut args: Vec<String> = (0..5).map(|_| text()).collect();
        let container =
            json!({"name": "a", "image": "a", "env": [{"name": "NODE_NAME", "value": text()}]});
        let metadata = json!({"name": "a", "namespace": "b", "annotations": {"note": text()}});
        let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}});
        match own.u8(..12) {
            0 => _ = args.remove(own.usize(..5)),
            1 => args.swap(0, own.usize(..5)),
            2 if own.bool() => pod["spec"]["hostPID"] = true.into(),
            _ => {}
        }
        pod["spec"]["containers"][0]["args"] = args.into();
        pod
    };
    (0..2 + seed as usize % 3).map(pod).collect()
}

/// Renders by plain replacement, and so checks `adopt`'s own proof as well.
fn render(template: &Value, spec: &Value, node: usize) -> Value {
    match template {
        Value::String(text) => {
            let mut text = text.replace("$$", "\u{1}");
            for variable in items(&spec["variables"]) {
                let value = match variable["fromNode"]["field"].as_str() {
                    Some("Name") => format!("node-{node}"),
                    Some(_) => format!("10.0.0.1{node}"),
                    None => variable["byNode"][format!("node-{node}")]
                        .as_str()
                        .or(variable["default"].as_str())
                        .unwrap()
                        .into(),
                };
                text = text.replace(
                    &format!("$({})", variable["name"].as_str().unwrap()),
                    &value.replace('$', "\u{2}"),
                );
            }
            text.replace('\u{1}', "$$").replace('\u{2}', "$").into()
        }
        Value::Array(list) => {
            let rendered = list.iter().map(|item| (item, render(item, spec, node)));
            rendered
                .filter(|(item, rendered)| *item == "" || rendered != "")
                .map(|(_, rendered)| rendered)
                .collect()
        }
        Value::Object(map) => map
            .iter()
            .map(|(key, field)| (key.clone(), render(field, spec, node)))
            .collect(),
        other => other.clone(),
    }
}

#[test]
fn any_group_of_similar_pods_is_refused_or_rendered_back() {
    const SEEDS: u64 = 1500;
    let mut adopted = 0;
    for seed in 0..SEEDS {
        let pods = similar_pods(seed);
        let Ok(spec) = adopt(
            &Vec::from_iter(pods.iter().map(Value::to_string)),
            &nodes("10.0.0.1"),
        ) else {
            continue;
        };
        adopted += 1;
        for (node, pod) in pods.iter().enumerate() {
            let rendered = render(&spec["template"], &spec, node);
            assert_eq!(
                [&rendered["spec"], &rendered["metadata"]["annotations"]],
                [&pod["spec"], &pod["metadata"]["annotations"]],
                "seed {seed}"
            );
        }
    }
    assert!(
        (SEEDS / 3..SEEDS).contains(&adopted),
        "{adopted} were adopted"
    );
}

#[test]
fn adopting_again_keeps_the_variables_that_still_fit() {
    let container =
        |args: Value| json!({"containers": [{"name": "web", "image": "web:1", "args": args}]});
    let variables = json!([
        {"name": "NIC", "byNode": {"node-1": "eth1"}, "default": "eth0"},
        {"name": "ZONE", "default": "a"},
        {"name": "LEVEL", "default": "2"},
    ]);
    let template =
        json!({"spec": container(json!(["--interface=$(NIC)", "--zone=$(ZONE)", "--v=$(LEVEL)"]))});
    let metadata = json!({"name": "web", "namespace": "demo"});
    let spec = json!({"nodeSelector": {}, "template": template, "variables": variables});
    let adopt_at_level = |level: u32| {
        let texts = [0, 1].map(|index| {
            let args = json!([format!("--interface=eth{index}"), "--zone=a", format!("--v={level}")]);
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": container(args)}).to_string()
        });
        let adoption = Adoption {
            sources: &sources(&texts),
            nodes: &nodes("10.0.0."),
            selector: selector::control_plane(),
            manifest_name: "pod.yaml".into(),
            existing: Some(json!({"metadata": metadata, "spec": spec})),
        };
        adoption.build().unwrap()
    };

    let (set, notes) = adopt_at_level(2);
    assert!(
        set["spec"]["template"] == template
            && set["spec"]["variables"] == variables
            && notes.is_empty()
    );

    let (set, notes) = adopt_at_level(5);
    assert_eq!(
        set["spec"]["template"]["spec"],
        container(json!(["--interface=$(NIC)", "--zone=$(ZONE)", "--v=5"]))
    );
    assert_eq!(
        set["spec"]["variables"],
        json!([variables[0], variables[1]])
    );
    assert!(matches!(&notes[..], [note] if note.contains("LEVEL is dropped")));
}
