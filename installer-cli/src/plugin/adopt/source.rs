//! One copy of the pod's manifest, and whose it is.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};

use installer_api::manifest::{MAX_BYTES, Manifest, items, items_mut};
use installer_api::protocol::{annotation, names};
use installer_api::text::object_name;
use serde_json::Value;

use super::nodes::Nodes;
use crate::plugin::Result;

#[derive(Clone, Debug)]
pub struct Source {
    /// What to call it in a message.
    pub label: String,
    /// Its path on this machine, or its name on the node.
    pub path: PathBuf,
    pub node: Option<String>,
    pub pod: Manifest,
}

impl Source {
    /// Reads `FILE` or `NODE=FILE`.
    pub fn read(argument: &str) -> Result<Self> {
        let named = argument
            .split_once('=')
            .filter(|_| !Path::new(argument).exists());
        let (node, path) = named.map_or((None, argument), |(node, path)| (Some(node), path));
        let node = node
            .map(object_name)
            .transpose()
            .map_err(|problem| format!("{argument}: the node's name {problem}"))?;
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| format!("cannot read {path}: {error}"))?;
        Self::parse(path.into(), path.into(), node, &bytes)
    }

    pub fn parse(label: String, path: PathBuf, node: Option<String>, bytes: &[u8]) -> Result<Self> {
        let pod = Manifest::parse(bytes).map_err(|error| format!("{label}: {error}"))?;
        if pod.annotation(annotation::MIRROR).is_some() {
            return Err(format!(
                "{label} is a mirror pod as the API server shows it, and no manifest; pass the static pod's \
                 name to have the manifests read from the nodes"
            )
            .into());
        }
        pod.validate()
            .map_err(|error| format!("{label}: {error}"))?;
        object_name(pod.namespace())
            .map_err(|problem| format!("{label}: metadata.namespace: {problem}"))?;
        Ok(Self {
            label,
            path,
            node,
            pod,
        })
    }

    /// The pod that a template must give back: this one, without what an installer of `set` added.
    pub fn to_express(&self, set: Option<&Value>) -> Result<Value> {
        let mut pod = self.pod.clone();
        pod.drop_annotations(annotation::is_added_by_installer);
        let Some(dir) = self.pod.annotation(annotation::DIRECTORY) else {
            return Ok(pod.normalized());
        };
        let mut pod = pod.into_value();
        if let Some(labels) = pod["metadata"]["labels"].as_object_mut() {
            labels.retain(|key, _| key != names::REVISION_LABEL && key != names::SET_LABEL);
        }
        let originals = set.map_or(&[][..], |set| {
            items(&set["spec"]["template"]["spec"]["volumes"])
        });
        for volume in items_mut(&mut pod["spec"], "volumes") {
            if volume["hostPath"]["path"]
                .as_str()
                .is_some_and(|path| path.contains(dir))
            {
                let original = originals
                    .iter()
                    .find(|original| original["name"] == volume["name"]);
                *volume = original.cloned().ok_or_else(|| {
                    format!(
                        "{}: the volume {} holds files from a set that was not found; adopt it with the cluster at hand, \
                         or if the set is gone, apply that set and its ConfigMaps and Secrets again",
                        self.label, volume["name"]
                    )
                })?;
            }
        }
        Ok(Manifest::new(pod)?.normalized())
    }
}

/// Finds the node of each source that was given none, where that is beyond doubt.
pub fn identify_nodes(sources: &mut [Source], nodes: &Nodes) -> Result<()> {
    let has_several = sources.len() > 1;
    let guesses: Vec<Option<String>> = sources
        .iter()
        .map(|source| guess_node(source, sources, nodes, has_several))
        .collect();
    let are_distinct = BTreeSet::from_iter(guesses.iter()).len() == guesses.len();
    for (source, guess) in sources.iter_mut().zip(guesses) {
        if source.node.is_none() && are_distinct {
            source.node = guess;
        }
    }

    let mut seen = BTreeSet::new();
    for Source { label, node, .. } in sources.iter() {
        let Some(node) = node else { continue };
        if !nodes.is_empty() && !nodes.contains_key(node) {
            return Err(format!(
                "{label}: the cluster has no node {node}; check the name, or pass --offline"
            )
            .into());
        }
        if !seen.insert(node) {
            return Err(
                format!("{label}: {node} has another file too; pass one for each node").into(),
            );
        }
    }
    Ok(())
}

/// A file is often copied to a directory that is named after its node, or is itself named so.
fn guess_node(source: &Source, all: &[Source], nodes: &Nodes, has_several: bool) -> Option<String> {
    if source.node.is_some() {
        return source.node.clone();
    }
    let dir = source
        .path
        .parent()
        .and_then(Path::file_name)
        .and_then(|name| name.to_str());
    if nodes.is_empty() {
        return object_name(dir?).ok().filter(|_| has_several);
    }
    let stem = source.path.file_stem().and_then(|stem| stem.to_str());
    if let Some(name) = [dir, stem]
        .into_iter()
        .flatten()
        .find(|name| nodes.contains_key(*name))
    {
        return Some(name.into());
    }

    // Failing that, it is the one node whose address or name is in this file and in no other.
    let words_of = |source: &Source| -> BTreeSet<String> {
        let text = source.pod.value().to_string();
        text.split(|c: char| !c.is_ascii_alphanumeric() && !matches!(c, '.' | '-'))
            .map(str::to_owned)
            .collect()
    };
    let mut words = words_of(source);
    for other in all.iter().filter(|other| other.label != source.label) {
        words = &words - &words_of(other);
    }
    let mut named = nodes.iter().filter(|(name, node)| {
        words.contains(*name)
            || node
                .internal_ip()
                .is_some_and(|address| words.contains(address))
    });
    match (named.next(), named.next()) {
        (Some((name, _)), None) if has_several => Some(name.clone()),
        _ => None,
    }
}
