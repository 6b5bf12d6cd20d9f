//! `adopt`: StaticPodSets for static pods that already run.

mod control_plane;
mod fold;
mod nodes;
mod selector;
mod set;
mod source;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use installer_api::client::Api;
use installer_api::manifest::to_yaml;
use installer_api::text::{self, join_first_few};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::ApiResource;
use kube::core::params::ValidationDirective;
use serde::Deserialize;
use serde_json::{Value, json};

use self::nodes::Nodes;
use self::set::Adoption;
use self::source::Source;
use crate::plugin::node_files::{Reader, Request};
use crate::plugin::output::{escape_controls, print};
use crate::plugin::resource::Kind;
use crate::plugin::{Connection, Format, Result};

#[derive(clap::Args)]
pub struct Args {
    /// Static pods, to be read from their nodes; or one pod's manifests, each as FILE or NODE=FILE
    #[arg(required_unless_present = "control_plane", value_name = "POD|FILE")]
    targets: Vec<String>,
    /// Adopt those of etcd, kube-apiserver, kube-controller-manager and kube-scheduler that run
    #[arg(long, conflicts_with = "offline")]
    control_plane: bool,
    /// The nodes that run it, in kubectl's syntax [default: one that matches just those]
    #[arg(short = 'l', long, value_parser = selector::parse)]
    selector: Vec<LabelSelector>,
    /// The files' name on the nodes [default: that of FILE]
    #[arg(long, value_parser = text::manifest_name, value_name = "NAME")]
    manifest_name: Option<String>,
    /// Ask no cluster; this works only with files
    #[arg(long)]
    offline: bool,
    /// The form of the sets
    #[arg(short, long, value_name = "FORMAT", default_value = "yaml")]
    output: Format,
    #[command(flatten)]
    reader: Reader,
}

/// What the cluster knows about the static pods of one namespace.
struct Cluster {
    api: Api,
    nodes: Nodes,
    /// The nodes that run each pod.
    static_pods: BTreeMap<String, Vec<String>>,
}

impl Cluster {
    async fn read(connection: &Connection, namespace: &str) -> Result<Self> {
        let api = connection.connect().await?;
        let impatient = api.with_timeout(Duration::from_secs(5));
        let (nodes, static_pods) = futures::try_join!(
            nodes::list(&impatient),
            nodes::static_pods(&impatient, namespace)
        )?;
        Ok(Self {
            api,
            nodes,
            static_pods,
        })
    }
}

fn note(text: &str) {
    eprintln!("note: {}", escape_controls(text));
}

fn is_file(target: &str) -> bool {
    target.contains(['/', '='])
        || Path::new(target).is_file()
        || text::object_name(target).is_err()
        || [".yaml", ".yml", ".json"]
            .iter()
            .any(|suffix| target.ends_with(suffix))
}

impl Args {
    pub async fn run(self, connection: &Connection) -> Result<()> {
        let (cluster, pods) = match self.targets.iter().filter(|target| is_file(target)).count() {
            0 if !self.offline => self.read_nodes(connection).await?,
            files if files == self.targets.len() && !self.control_plane => {
                self.read_files(connection).await?
            }
            0 => {
                return Err(format!(
                    "there is no file {}, and --offline reads no node",
                    self.targets.join(" or ")
                )
                .into());
            }
            _ => return Err("pass either the names of pods or files, and not both".into()),
        };
        let mut sets = Vec::new();
        for sources in &pods {
            sets.push(self.adopt(sources, cluster.as_ref()).await?);
        }
        match (self.output, &sets[..]) {
            (format, [only]) => format.print(only),
            (Format::Yaml, _) => print(&Vec::from_iter(sets.iter().map(to_yaml)).join("---\n")),
            (Format::Json, _) => {
                Format::Json.print(&json!({"apiVersion": "v1", "kind": "List", "items": sets}))
            }
        }
    }

    async fn read_nodes(
        &self,
        connection: &Connection,
    ) -> Result<(Option<Cluster>, Vec<Vec<Source>>)> {
        let namespace = connection.namespace.as_deref().unwrap_or("kube-system");
        let cluster = Cluster::read(connection, namespace).await?;
        let mut pods: Vec<&str> = self.targets.iter().map(String::as_str).collect();
        if self.control_plane {
            // etcd may be outside the cluster.
            pods.extend(
                control_plane::PODS
                    .into_iter()
                    .filter(|pod| *pod != "etcd" || cluster.static_pods.contains_key(*pod)),
            );
        }
        let pods = BTreeSet::from_iter(pods);

        let mut by_node = BTreeMap::<&String, Vec<String>>::new();
        for pod in &pods {
            let Some(nodes) = cluster.static_pods.get(*pod) else {
                let known = join_first_few(&Vec::from_iter(cluster.static_pods.keys()), ", ");
                let advice = if known.is_empty() {
                    "it has none, so check --namespace".into()
                } else {
                    format!("it has {known}")
                };
                return Err(format!(
                    "no static pod {pod} runs in the namespace {namespace}; {advice}"
                )
                .into());
            };
            for node in nodes {
                by_node.entry(node).or_default().push((*pod).into());
            }
        }
        let requests: Vec<Request> = by_node
            .into_iter()
            .map(|(node, pods)| Request {
                node: node.clone(),
                pods,
            })
            .collect();
        let found = self
            .reader
            .read(&cluster.api, namespace, &requests, None)
            .await?;

        let mut by_pod = BTreeMap::<&String, Vec<Source>>::new();
        for (Request { node, pods }, found) in requests.iter().zip(found) {
            for pod in pods {
                let files: Vec<_> = found.iter().filter(|file| file.pod == *pod).collect();
                let [file] = files[..] else {
                    let names = Vec::from_iter(files.iter().map(|file| file.file_name.as_str()));
                    return Err(describe_missing_file(node, pod, &names).into());
                };
                let label = format!("{} on {node}", file.file_name);
                let source = Source::parse(
                    label,
                    (&file.file_name).into(),
                    Some(node.clone()),
                    &file.bytes.0,
                )?;
                by_pod.entry(pod).or_default().push(source);
            }
        }
        for sources in by_pod.values() {
            if let [first, rest @ ..] = &sources[..]
                && let Some(other) = rest.iter().find(|other| other.path != first.path)
            {
                return Err(format!(
                    "the pod is in {} but in {}, and a set has one manifestName; rename one",
                    first.label, other.label
                )
                .into());
            }
        }
        Ok((Some(cluster), by_pod.into_values().collect()))
    }

    async fn read_files(
        &self,
        connection: &Connection,
    ) -> Result<(Option<Cluster>, Vec<Vec<Source>>)> {
        let mut sources = self
            .targets
            .iter()
            .map(|target| Source::read(target))
            .collect::<Result<Vec<_>>>()?;
        let first = sources.first().ok_or("no file was given")?;
        if let Some(other) = sources
            .iter()
            .find(|other| other.pod.full_name() != first.pod.full_name())
        {
            return Err(format!(
                "{} and {} are different pods; adopt each pod's files on their own",
                first.label, other.label
            )
            .into());
        }
        let namespace = first.pod.namespace();
        if connection
            .namespace
            .as_ref()
            .is_some_and(|asked| asked != namespace)
        {
            return Err(format!("{} runs in the namespace {namespace}, and its set must be there too; drop --namespace", first.label).into());
        }
        let mut cluster = None;
        if !self.offline {
            match Cluster::read(connection, namespace).await {
                Ok(read) => cluster = Some(read),
                Err(error) => note(&format!("going on without a cluster ({error})")),
            }
        }
        source::identify_nodes(
            &mut sources,
            cluster
                .as_ref()
                .map_or(&Nodes::new(), |cluster| &cluster.nodes),
        )?;
        if cluster.is_none() {
            for Source { label, node, .. } in &sources {
                node.iter()
                    .for_each(|node| note(&format!("{label} is taken to be from the node {node}")));
            }
        }
        Ok((cluster, vec![sources]))
    }

    async fn adopt(&self, sources: &[Source], cluster: Option<&Cluster>) -> Result<Value> {
        let first = &sources.first().ok_or("no manifest was found")?.pod;
        let (namespace, name) = (first.namespace(), first.name());
        for source in sources {
            check_fields(source, cluster).await?;
        }
        let mut existing: Option<Value> = None;
        if let Some(Cluster { api, .. }) = cluster {
            existing = api
                .collection(&Kind::Set.api_resource(), Some(namespace))
                .get(name)
                .await?;
        }
        if existing
            .as_ref()
            .is_some_and(|set| !set["spec"]["pinnedRevision"].is_null())
        {
            let unpin = format!(
                r#"kubectl patch sps {name} -n {namespace} --type=merge -p '{{"spec":{{"paused":true,"pinnedRevision":null}}}}'"#
            );
            return Err(format!("the set is pinned, and would ignore these files; run `{unpin}`, adopt and apply them, and then resume").into());
        }

        let no_nodes = Nodes::new();
        let adoption = Adoption {
            sources,
            nodes: cluster.map_or(&no_nodes, |cluster| &cluster.nodes),
            selector: self.selector(name, sources, cluster, existing.as_ref())?,
            manifest_name: self.manifest_name(name, sources)?,
            existing,
        };
        let (set, notes) = adoption.build()?;
        for text in notes {
            note(&format!("{name}: {text}"));
        }
        Ok(set)
    }

    fn selector(
        &self,
        pod: &str,
        sources: &[Source],
        cluster: Option<&Cluster>,
        existing: Option<&Value>,
    ) -> Result<LabelSelector> {
        let given = selector::all_of(&self.selector);
        let stored =
            existing.and_then(|set| LabelSelector::deserialize(&set["spec"]["nodeSelector"]).ok());
        let named: BTreeSet<&str> = sources
            .iter()
            .filter_map(|source| source.node.as_deref())
            .collect();
        let mut running = named.clone();
        running.extend(
            cluster
                .and_then(|cluster| cluster.static_pods.get(pod))
                .into_iter()
                .flatten()
                .map(String::as_str),
        );

        let (Some(Cluster { nodes, .. }), false) = (cluster, running.is_empty()) else {
            if let Some(selector) = given.or(stored) {
                return Ok(selector);
            }
            note(&format!(
                "{pod}: nothing shows where it runs, so check nodeSelector, or pass --selector"
            ));
            return Ok(if named.len() == sources.len() {
                selector::by_hostname(named)
            } else {
                selector::control_plane()
            });
        };
        if running.len() > sources.len() {
            note(&format!(
                "{pod} runs on more nodes than you gave files for; one whose manifest differs will be left alone"
            ));
        }
        if let Some(given) = given {
            selector::check(&given, &running, nodes)?;
            return Ok(given);
        }
        match stored.filter(|stored| selector::check(stored, &running, nodes).is_ok()) {
            Some(stored) => Ok(stored),
            None => selector::find(&running, nodes),
        }
    }

    /// Copies from several nodes may have been renamed to tell them apart.
    fn manifest_name(&self, pod: &str, sources: &[Source]) -> Result<String> {
        if let Some(name) = &self.manifest_name {
            return Ok(name.clone());
        }
        let names = BTreeSet::from_iter(
            sources
                .iter()
                .map(|source| source.path.file_name().and_then(|name| name.to_str())),
        );
        match Vec::from_iter(names)[..] {
            // A pipe's name, such as `stdin`, says nothing about the nodes.
            [Some(name)]
                if sources.iter().all(|source| {
                    !source.path.starts_with("/dev") && !source.path.starts_with("/proc")
                }) =>
            {
                Ok(text::manifest_name(name).map_err(|problem| {
                    format!("the file name {name:?} {problem}; rename it, or pass --manifest-name")
                })?)
            }
            _ => Ok(format!("{pod}.yaml")),
        }
    }
}

fn describe_missing_file(node: &str, pod: &str, file_names: &[&str]) -> String {
    if file_names.is_empty() {
        return format!(
            "no manifest on {node} names the pod {pod}; check --pod-manifest-dir, and replace a link that leads out of \
             that directory by a copy"
        );
    }
    format!(
        "{} on {node} all name the pod {pod}, and the kubelet would run any of them; keep one",
        file_names.join(" and ")
    )
}

/// A set refuses a field that Kubernetes does not know. The cluster may know more of them than this binary does.
async fn check_fields(
    Source {
        label, node, pod, ..
    }: &Source,
    cluster: Option<&Cluster>,
) -> Result<()> {
    let Some(field) = pod.unknown_field() else {
        return Ok(());
    };
    if let Some(Cluster { api, .. }) = cluster {
        let pods = api.collection::<Value>(&ApiResource::erase::<Pod>(&()), Some(pod.namespace()));
        if pods
            .dry_run(
                &pod.to_dry_run(node.as_deref().unwrap_or("node")),
                ValidationDirective::Strict,
            )
            .await
            .is_ok()
        {
            return Ok(());
        }
    }
    Err(format!("{label}: {field} is no field of a Pod, so the kubelet ignores it; delete it, which restarts nothing, or move it to where it belongs").into())
}
