//! The settings that etcd and kube-apiserver need to roll safely. Their flags are read, and never edited.

use installer_api::manifest::{Manifest, items};
use serde_json::Value;

use super::nodes::Nodes;
use super::source::Source;
use crate::plugin::Result;

/// The pods that `--control-plane` stands for.
pub const PODS: [&str; 4] = [
    "etcd",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
];

/// Time for a load balancer to readmit a server, and for a member to catch up.
const MIN_READY_SECONDS: u32 = 30;

/// Sets what `spec` does not have yet.
pub fn add_settings(spec: &mut Value, sources: &[Source], nodes: &Nodes) -> Result<()> {
    let runs = |binary| sources.iter().any(|source| runs(&source.pod, binary));
    if (runs("etcd") || runs("kube-apiserver")) && spec["minReadySeconds"].is_null() {
        spec["minReadySeconds"] = MIN_READY_SECONDS.into();
    }
    if !runs("etcd") {
        return Ok(());
    }
    for Source { label, pod, .. } in sources {
        if etcd_setting(pod, "force-new-cluster").is_some_and(|value| value != "false") {
            return Err(format!("{label}: with --force-new-cluster, a member that restarts would found its own cluster; remove it").into());
        }
    }
    let mut ports = sources.iter().map(|source| peer_port(source, nodes));
    if let Some(Some(port)) = ports.next()
        && ports.all(|other| other == Some(port))
        && spec["peerPort"].is_null()
    {
        spec["peerPort"] = port.into();
    }
    Ok(())
}

fn words(pod: &Manifest) -> impl Iterator<Item = &str> {
    let container = &pod.spec()["containers"][0];
    items(&container["command"])
        .iter()
        .chain(items(&container["args"]))
        .filter_map(Value::as_str)
}

fn runs(pod: &Manifest, binary: &str) -> bool {
    pod.name() == binary
        || words(pod).next().and_then(|path| path.rsplit('/').next()) == Some(binary)
}

/// etcd takes `--some-flag` from `ETCD_SOME_FLAG` too. A flag with no value is true.
fn etcd_setting<'a>(pod: &'a Manifest, flag: &str) -> Option<&'a str> {
    let from_flag = words(pod).flat_map(str::split_whitespace).find_map(|word| {
        match word.strip_prefix("--")?.strip_prefix(flag)? {
            "" => Some("true"),
            rest => rest.strip_prefix('='),
        }
    });
    let name = format!("ETCD_{}", flag.to_uppercase().replace('-', "_"));
    let mut variables = items(&pod.spec()["containers"][0]["env"]).iter();
    from_flag.or_else(|| variables.find(|variable| variable["name"] == name)?["value"].as_str())
}

/// `peerPort` is tried at the node's InternalIP, so it fits only a member that listens there.
fn peer_port(source: &Source, nodes: &Nodes) -> Option<u16> {
    let address = source
        .node
        .as_ref()
        .and_then(|name| nodes.get(name)?.internal_ip());
    etcd_setting(&source.pod, "listen-peer-urls")?
        .split(',')
        .find_map(|url| {
            let url: http::Uri = url.parse().ok()?;
            let host = url.host()?.trim_matches(['[', ']']);
            url.port_u16()
                .filter(|_| matches!(host, "0.0.0.0" | "::") || Some(host) == address)
        })
}
