//! `adopt`: a StaticPodSet for manifests that already run.

use std::path::PathBuf;
use std::time::Duration;

use installer_api::client::Api;
use installer_api::manifest::{MAX_BYTES, Manifest, items};
use installer_api::protocol::{annotation, names};
use installer_api::text;
use k8s_openapi::api::core::v1;
use kube::core::ApiResource;
use serde_json::{Value, json};

use crate::plugin::per_node::{self, Node};
use crate::plugin::resource::Kind;
use crate::plugin::{Connection, Format, Result};

const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane=";

#[derive(clap::Args)]
pub struct Args {
    /// The manifest, or each node's copy of it
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The labels of the nodes that run it [default: node-role.kubernetes.io/control-plane=]
    #[arg(short = 'l', long, value_delimiter = ',', value_name = "KEY=VALUE")]
    selector: Vec<String>,
    /// Its file name on the nodes [default: that of FILE]
    #[arg(long, value_parser = text::manifest_name, value_name = "NAME")]
    manifest_name: Option<String>,
    /// Ask no cluster: check no name or address against its nodes
    #[arg(long)]
    offline: bool,
    /// The form of the set
    #[arg(short, long, value_name = "FORMAT", default_value = "yaml")]
    output: Format,
}

/// What the cluster knows.
struct ClusterFacts {
    nodes: Vec<Node>,
    /// The set, when a manifest is adopted again.
    set: Option<Value>,
}

fn read(path: &PathBuf) -> Result<(String, Manifest)> {
    let (name, mut bytes) = (path.display().to_string(), Vec::new());
    let file =
        std::fs::File::open(path).map(|file| std::io::Read::take(file, MAX_BYTES as u64 + 1));
    file.and_then(|mut file| std::io::Read::read_to_end(&mut file, &mut bytes))
        .map_err(|error| format!("cannot read {name}: {error}"))?;
    let pod = Manifest::parse(&bytes)
        .and_then(|pod| pod.validate().map(|()| pod))
        .map_err(|error| format!("{name}: {error}"))?;
    Ok((name, pod))
}

impl Args {
    pub async fn run(self, connection: &Connection) -> Result<()> {
        let files = self.files.iter().map(read).collect::<Result<Vec<_>>>()?;
        let (file, first) = files.first().ok_or("no file was given")?;
        let full_name = first.full_name();
        let (namespace, name) = full_name.split_once('/').unwrap_or_default();
        text::object_name(namespace)
            .map_err(|problem| format!("{file}: metadata.namespace: {problem}"))?;
        if connection
            .namespace
            .as_ref()
            .is_some_and(|asked| asked != namespace)
        {
            return Err(format!(
                "{file} runs in the namespace {namespace}, and its set must be there too; drop --namespace"
            )
            .into());
        }
        let mut known = None;
        if !self.offline {
            match self.read_cluster(connection, namespace, name).await {
                Ok(cluster) => known = Some(cluster),
                Err(error) => eprintln!("note: going on without a cluster ({error})"),
            }
        }
        let (mut pod, identities) = per_node::fold(
            &files,
            drop_node_metadata,
            known.as_ref().map(|known| &known.nodes[..]),
        )?;
        for ((file, _), identity) in files.iter().zip(&identities).filter(|_| known.is_none()) {
            if let Some(address) = identity.address {
                eprintln!("note: {file}: check that {address} is its node's InternalIP");
            }
            if let Some(name) = &identity.name {
                eprintln!("note: {file}: check that {name:?} is its node's name");
            }
        }

        let existing = known.and_then(|known| known.set);
        if existing
            .as_ref()
            .is_some_and(|set| !set["spec"]["pinnedRevision"].is_null())
        {
            let unpin = format!(
                r#"kubectl patch sps {name} -n {namespace} --type=merge -p '{{"spec":{{"paused":true,"pinnedRevision":null}}}}'"#
            );
            return Err(format!(
                "the set is pinned, and would ignore these files; run `{unpin}`, adopt and apply them, and then resume"
            )
            .into());
        }
        if let [(file, _)] = &files[..] {
            eprintln!(
                "note: every selected node gets the pod of {file}; pass each node's copy to have them compared"
            );
        }
        remount_inputs(&mut pod, first, existing.as_ref())?;
        let mut spec = existing.map_or_else(
            || json!({ "manifestName": self.manifest_name(name) }),
            |set| set["spec"].clone(),
        );
        if spec["nodeSelector"].is_null() || !self.selector.is_empty() {
            let label = |label: &str| {
                label
                    .split_once('=')
                    .map(|(key, value)| (key.to_owned(), value.to_owned()))
                    .ok_or(format!("--selector {label}: write KEY=VALUE"))
            };
            spec["nodeSelector"] = json!({ "matchLabels": self.labels().into_iter().map(label).collect::<std::result::Result<Value, _>>()? });
        }
        make_safe_to_roll(&mut pod, &mut spec).map_err(|problem| format!("{file}: {problem}"))?;
        let kept = ["labels", "annotations"]
            .into_iter()
            .map(|map| (map, pod["metadata"][map].clone()));
        let metadata: Value = kept
            .filter(|(_, map)| map.as_object().is_some_and(|map| !map.is_empty()))
            .collect();
        spec["template"] = json!({ "metadata": metadata, "spec": pod["spec"] });
        let digests: std::collections::BTreeSet<String> =
            files.iter().map(|(_, pod)| pod.digest()).collect();
        let metadata = json!({ "name": name, "namespace": namespace, "annotations": { annotation::ADOPT: Vec::from_iter(digests).join(",") } });
        self.output.print(&json!({ "apiVersion": "staticpod.dev/v1alpha1", "kind": "StaticPodSet", "metadata": metadata, "spec": spec }))
    }

    fn labels(&self) -> Vec<&str> {
        if self.selector.is_empty() {
            vec![CONTROL_PLANE]
        } else {
            self.selector.iter().map(String::as_str).collect()
        }
    }

    /// Copies from several nodes may have been renamed to tell them apart.
    fn manifest_name(&self, pod: &str) -> String {
        let mut file_names = self.files.iter().map(|path| {
            path.file_name()
                .and_then(|name| name.to_str())
                .filter(|name| name.contains('.'))
        });
        let shared = file_names
            .next()
            .flatten()
            .filter(|first| file_names.all(|name| name == Some(first)));
        self.manifest_name
            .clone()
            .unwrap_or_else(|| shared.map_or_else(|| format!("{pod}.yaml"), str::to_owned))
    }

    async fn read_cluster(
        &self,
        connection: &Connection,
        namespace: &str,
        name: &str,
    ) -> Result<ClusterFacts> {
        #[derive(serde::Deserialize)]
        struct Row {
            cells: Vec<Value>,
        }
        #[derive(serde::Deserialize)]
        struct Table {
            #[serde(rename = "columnDefinitions")]
            columns: Vec<Value>,
            rows: Vec<Row>,
        }
        let api: Api = connection
            .connect()
            .await?
            .with_timeout(Duration::from_secs(5));
        // kubectl's table of nodes is a small fraction of the nodes themselves.
        let nodes = api.collection::<v1::Node>(&ApiResource::erase::<v1::Node>(&()), None);
        let sets = api.collection(&Kind::Set.api_resource(), Some(namespace));
        let (table, set) = futures::try_join!(nodes.table::<Table>(), sets.get(name))?;
        let column = table
            .columns
            .iter()
            .position(|column| column["name"] == "Internal-IP");
        let node = |Row { cells }: &Row| {
            let address = column.and_then(|column| cells.get(column)?.as_str()?.parse().ok());
            Some(Node {
                name: cells.first()?.as_str()?.into(),
                address,
            })
        };
        Ok(ClusterFacts {
            nodes: table.rows.iter().filter_map(node).collect(),
            set,
        })
    }
}

/// Drops what an installer or kubeadm put on one node's copy. Each node keeps its own kubeadm annotations.
fn drop_node_metadata(pod: &mut Value) {
    let was_installed = !pod["metadata"]["annotations"][annotation::DIRECTORY].is_null();
    let mut metadata =
        json!({ "name": pod["metadata"]["name"], "namespace": pod["metadata"]["namespace"] });
    for map in ["labels", "annotations"] {
        let is_node_specific = |key: &str| {
            annotation::is_added_by_installer(key)
                || key.starts_with(annotation::KUBEADM_PREFIX)
                || (was_installed && key == names::REVISION_LABEL)
        };
        let entries = pod["metadata"][map].as_object().into_iter().flatten();
        metadata[map] = entries
            .filter(|(key, _)| !is_node_specific(key))
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect();
    }
    *pod = json!({ "metadata": metadata, "spec": pod["spec"] });
    // kubeadm gives this flag only to the members that joined later.
    for list in ["command", "args"].into_iter() {
        let words = pod
            .pointer_mut(&format!("/spec/containers/0/{list}"))
            .and_then(Value::as_array_mut);
        if let Some(words) = words {
            words.retain(|word| !is_cluster_state(word));
        }
    }
}

/// A set's own manifest mounts its inputs from a revision's directory. They go back to being volumes of the set.
fn remount_inputs(pod: &mut Value, manifest: &Manifest, set: Option<&Value>) -> Result<()> {
    let Some(dir) = manifest.annotation(annotation::DIRECTORY) else {
        return Ok(());
    };
    let is_input = |volume: &&mut Value| {
        volume["hostPath"]["path"]
            .as_str()
            .is_some_and(|path| path.contains(dir))
    };
    for volume in pod["spec"]
        .get_mut("volumes")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
        .filter(is_input)
    {
        let original = set.and_then(|set| {
            items(&set["spec"]["template"]["spec"]["volumes"])
                .iter()
                .find(|original| original["name"] == volume["name"])
        });
        *volume = original.cloned().ok_or_else(|| {
            format!(
                "the volume {} holds a revision's files, and its set was not found; adopt it with the cluster at hand",
                volume["name"]
            )
        })?;
    }
    Ok(())
}

fn make_safe_to_roll(pod: &mut Value, spec: &mut Value) -> std::result::Result<(), &'static str> {
    let container = &pod["spec"]["containers"][0];
    let words: Vec<&str> = items(&container["command"])
        .iter()
        .chain(items(&container["args"]))
        .filter_map(Value::as_str)
        .collect();
    let runs = |binary: &str| {
        pod["metadata"]["name"] == binary
            || words.first().and_then(|path| path.rsplit('/').next()) == Some(binary)
    };
    let flag = |name: &str| words.iter().find_map(|word| word.strip_prefix(name));
    if words
        .iter()
        .any(|word| word.contains(" --listen-peer-urls") || word.contains(" --initial-cluster"))
    {
        return Err(
            "etcd's flags are inside a shell command, so they cannot be made safe; list them one by one under command",
        );
    }
    if (runs("etcd") || runs("kube-apiserver")) && spec["minReadySeconds"].is_null() {
        spec["minReadySeconds"] = 30.into();
    }
    if !runs("etcd") {
        return Ok(());
    }
    if flag("--force-new-cluster").is_some_and(|value| value != "=false") {
        return Err("with --force-new-cluster, each member would found its own cluster; remove it");
    }
    if flag("--name").is_some_and(|name| !name.contains("$("))
        || words.contains(&"--initial-cluster-state")
    {
        return Err(
            "etcd needs --name=<its node's name>, and each flag written as --flag=value; or use one set for each member",
        );
    }
    spec["peerPort"] = flag("--listen-peer-urls=")
        .and_then(|urls| urls.rsplit(':').next()?.parse::<u16>().ok())
        .unwrap_or(2380)
        .into();
    // An empty node must join the cluster, and never found a second one.
    let list = if container["args"].is_array() {
        "args"
    } else {
        "command"
    };
    let words = pod["spec"]["containers"][0][list]
        .as_array_mut()
        .ok_or("etcd has no command or args to make safe")?;
    words.push("--initial-cluster-state=existing".into());
    Ok(())
}

fn is_cluster_state(word: &Value) -> bool {
    word.as_str()
        .is_some_and(|word| word.starts_with("--initial-cluster-state="))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn etcd_gets_a_peer_port_and_a_gap_and_may_not_found_a_cluster() {
        let adopt = |flag: &str| {
            let command = json!(["etcd", "--listen-peer-urls=https://$(HOST_IP):2390", flag]);
            let mut pod = json!({"metadata": {"name": "etcd"}, "spec": {"containers": [{"command": command}]}});
            let mut spec = json!({});
            make_safe_to_roll(&mut pod, &mut spec).map(|()| spec)
        };
        assert_eq!(
            adopt("--name=$(NODE_NAME)"),
            Ok(json!({"minReadySeconds": 30, "peerPort": 2390}))
        );
        assert!(adopt("--force-new-cluster").is_err() && adopt("--name=fixed").is_err());
    }
}
