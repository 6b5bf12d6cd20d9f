//! Folds several nodes' manifests into one pod, with the downward API for a node's name and address.

use std::collections::BTreeSet;
use std::net::IpAddr;

use installer_api::manifest::{Manifest, differences, items};
use installer_api::text::join_first_few;
use serde_json::{Value, json};

/// Flags whose value is, by convention, the node's name.
const NAME_FLAGS: [&str; 4] = [
    "--name=",
    "--node-name=",
    "--hostname-override=",
    "--hostname=",
];
const MEMBERS_FLAG: &str = "--initial-cluster=";

/// A node of the cluster.
pub struct Node {
    pub name: String,
    pub address: Option<IpAddr>,
}

/// What one manifest calls its own node.
#[derive(Debug, Default)]
pub struct Identity {
    pub name: Option<String>,
    pub address: Option<IpAddr>,
}

fn is_word_part(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '.' || c == '-'
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    // An IPv6 address stands in brackets, or alone after the `=`.
    let whole = text
        .split(['[', ']', '='])
        .filter(|part| part.parse::<std::net::Ipv6Addr>().is_ok());
    whole.chain(text.split(|c| !is_word_part(c)))
}

/// The texts in which the kubelet expands `$(NAME)`, each with its JSON pointer.
fn texts(pod: &Value) -> Vec<(String, &str)> {
    let mut texts = Vec::new();
    for list in ["initContainers", "containers"] {
        for (index, container) in items(&pod["spec"][list]).iter().enumerate() {
            for (field, below) in [("command", ""), ("args", ""), ("env", "/value")] {
                let text = |(position, item): (usize, _)| {
                    Some((
                        format!("/spec/{list}/{index}/{field}/{position}{below}"),
                        Value::pointer(item, below)?.as_str()?,
                    ))
                };
                texts.extend(items(&container[field]).iter().enumerate().filter_map(text));
            }
        }
    }
    texts
}

/// The texts of `pod` that not all the `others` share. With no others, that is all of them.
fn own_texts<'a>(pod: &'a Value, others: &[&Value]) -> Vec<(String, &'a str)> {
    let is_shared = |text: &str| {
        !others.is_empty()
            && others
                .iter()
                .all(|other| texts(other).iter().any(|(_, theirs)| *theirs == text))
    };
    texts(pod)
        .into_iter()
        .filter(|(_, text)| !is_shared(text))
        .collect()
}

fn identify(manifest: &Manifest, others: &[&Value], nodes: Option<&[Node]>) -> Identity {
    let own: Vec<&str> = own_texts(manifest.value(), others)
        .into_iter()
        .map(|(_, text)| text)
        .filter(|text| !text.starts_with(MEMBERS_FLAG))
        .collect();
    let own_words = || own.iter().flat_map(|text| words(text));
    let annotations = manifest.value()["metadata"]["annotations"]
        .as_object()
        .into_iter()
        .flatten();
    let advertised = annotations
        .filter(|(key, _)| key.starts_with("kubeadm.kubernetes.io/"))
        .filter_map(|(_, value)| value.as_str());
    let advertised = advertised
        .flat_map(words)
        .find_map(|word| word.parse::<IpAddr>().ok());
    let is_a_nodes = |address: &IpAddr| {
        nodes.is_some_and(|nodes| nodes.iter().any(|node| node.address == Some(*address)))
    };
    // In a lone manifest, an address may as well be a peer's, unless the cluster says whose it is.
    let address = advertised.or_else(|| {
        own_words()
            .filter_map(|word| word.parse().ok())
            .find(|address| !others.is_empty() || is_a_nodes(address))
    });
    let flagged = || {
        own.iter()
            .find_map(|text| NAME_FLAGS.iter().find_map(|flag| text.strip_prefix(flag)))
            .filter(|name| !name.contains('$'))
    };
    let name = match nodes {
        Some(nodes) => own_words().find(|word| nodes.iter().any(|node| node.name == *word)),
        None => flagged().filter(|_| !others.is_empty() || advertised.is_some()),
    };
    Identity {
        name: name.map(str::to_owned),
        address,
    }
}

fn replace_word(text: &str, word: &str, with: &str) -> String {
    let (mut replaced, mut rest) = (String::new(), 0);
    for (at, _) in text.match_indices(word) {
        if !text[..at].ends_with(is_word_part) && !text[at + word.len()..].starts_with(is_word_part)
        {
            replaced += &text[rest..at];
            replaced += with;
            rest = at + word.len();
        }
    }
    replaced + &text[rest..]
}

fn generalize(pod: &Value, others: &[&Value], identity: &Identity) -> Value {
    let address = identity.address.map(|address| address.to_string());
    let variables = [
        ("NODE_NAME", "spec.nodeName", &identity.name),
        ("HOST_IP", "status.hostIP", &address),
    ];
    let mut general = pod.clone();
    for (pointer, text) in own_texts(pod, others) {
        // kubeadm lists the members that existed when each joined. etcd reads the list only when its data
        // directory is empty, and then it must not found a cluster, so the node's own entry is enough.
        let is_own = |member: &&str| {
            identity
                .name
                .as_ref()
                .is_some_and(|name| member.split('=').next() == Some(name))
        };
        let own_entry = text
            .strip_prefix(MEMBERS_FLAG)
            .and_then(|members| members.split(',').find(is_own));
        let mut text =
            own_entry.map_or_else(|| text.to_owned(), |entry| format!("{MEMBERS_FLAG}{entry}"));
        // A list of several nodes' addresses means the same on each of them.
        let addresses: BTreeSet<IpAddr> = words(&text)
            .filter_map(|word| word.parse().ok())
            .filter(|address: &IpAddr| !address.is_loopback())
            .collect();
        if others.is_empty() && addresses.len() > 1 {
            continue;
        }
        for (variable, value) in variables
            .iter()
            .filter_map(|(variable, _, value)| Some((variable, value.as_ref()?)))
        {
            text = replace_word(&text, value, &format!("$({variable})"));
        }
        if let Some(field) = general.pointer_mut(&pointer) {
            *field = text.into();
        }
    }
    for list in ["initContainers", "containers"] {
        for container in general["spec"]
            .get_mut(list)
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten()
        {
            // With no host, a probe goes to the pod's address, which on the host network is the node's.
            for probe in ["startupProbe", "livenessProbe", "readinessProbe"]
                .into_iter()
                .flat_map(|probe| ["httpGet", "tcpSocket"].map(|how| format!("/{probe}/{how}")))
            {
                let probe = container
                    .pointer_mut(&probe)
                    .and_then(Value::as_object_mut)
                    .filter(|_| pod["spec"]["hostNetwork"] == true);
                if let Some(probe) = probe {
                    probe.retain(|key, host| key != "host" || host.as_str() != address.as_deref());
                }
            }
            for (variable, field, _) in variables {
                let is_declared = items(&container["env"])
                    .iter()
                    .any(|declared| declared["name"] == variable);
                if !is_declared && container.to_string().contains(&format!("$({variable})")) {
                    // First, since a variable can refer only to those before it.
                    let declaration = json!({ "name": variable, "valueFrom": { "fieldRef": { "fieldPath": field } } });
                    container["env"] = [declaration]
                        .iter()
                        .chain(items(&container["env"]))
                        .cloned()
                        .collect();
                }
            }
        }
    }
    general
}

/// One pod that gives each node what its own file gave it, and what each file called its node.
/// `clean` drops what need not agree. `nodes` is `None` when there is no cluster to ask.
pub fn fold(
    files: &[(String, Manifest)],
    clean: impl Fn(&mut Value),
    nodes: Option<&[Node]>,
) -> Result<(Value, Vec<Identity>), String> {
    let (mut folded, mut identities) = (None::<(&String, Value)>, Vec::new());
    for (index, (file, manifest)) in files.iter().enumerate() {
        let others: Vec<&Value> = files
            .iter()
            .enumerate()
            .filter(|(other, _)| *other != index)
            .map(|(_, (_, pod))| pod.value())
            .collect();
        let identity = identify(manifest, &others, nodes);
        if let Some((nodes, address)) = nodes.zip(identity.address)
            && !nodes.iter().any(|node| {
                node.address == Some(address)
                    && identity.name.as_ref().is_none_or(|name| *name == node.name)
            })
        {
            return Err(format!(
                "{file}: {address} is not its node's InternalIP, so the downward API cannot supply it; use one set for each node"
            ));
        }
        let mut pod = generalize(manifest.value(), &others, &identity);
        clean(&mut pod);
        let (first_file, first) = folded.get_or_insert_with(|| (file, pod.clone()));
        let differing = differences(first, &pod);
        if !differing.is_empty() {
            let paths = join_first_few(&differing, ", ");
            return Err(format!(
                "{first_file} and {file} differ by more than their node's name and address, at {paths}; make them agree, or use one set for each"
            ));
        }
        identities.push(identity);
    }
    Ok((folded.map(|(_, pod)| pod).unwrap_or_default(), identities))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(index: u8, extra_flag: &str) -> (String, Manifest) {
        let command = json!([
            "etcd",
            format!("--name=node-{index}"),
            format!("--listen=https://192.0.2.{index}:2380"),
            extra_flag
        ]);
        let spec = json!({"containers": [{"name": "etcd", "image": "etcd:3", "command": command}]});
        let pod =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "etcd"}, "spec": spec});
        (format!("{index}.yaml"), Manifest::new(pod).unwrap())
    }

    #[test]
    fn a_nodes_name_and_address_become_variables_and_any_other_difference_is_named() {
        let (pod, _) = fold(&[member(1, "-v"), member(2, "-v")], |_| {}, None).unwrap();
        assert_eq!(
            pod["spec"]["containers"][0]["command"],
            json!([
                "etcd",
                "--name=$(NODE_NAME)",
                "--listen=https://$(HOST_IP):2380",
                "-v"
            ])
        );
        let error = fold(&[member(1, "-v"), member(2, "-q")], |_| {}, None).unwrap_err();
        assert!(
            error.contains("at spec.containers[0].command[3]"),
            "{error}"
        );
    }
}
