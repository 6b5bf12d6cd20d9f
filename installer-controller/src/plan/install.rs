//! The details of an install that has been admitted.

use std::net::SocketAddr;

use installer_api::Revision;
use installer_api::manifest::Manifest;
use installer_api::protocol::{InstallMode, Peers};
use serde_json::Value;

use super::context::Context;
use super::gates::Gates;
use super::node_view::NodeView;
use super::phase::NodeRollout;
use super::prune::kept_revisions;
use super::{Budget, Install};

/// The attempt at `node`'s target. `selected` is every selected node, this one included.
pub fn describe(node: &NodeRollout, selected: &[NodeRollout], gates: &Gates) -> Option<Install> {
    let context = gates.context;
    let revision = node.record.target?;
    let kept = kept_revisions(std::slice::from_ref(node), context);
    let mut install = Install {
        node: node.name().into(),
        revision,
        id: context.install_id(revision, node.record.attempt_at(revision))?,
        mode: InstallMode::Install,
        current: last_available(node),
        is_current_unproven: is_current_unproven(node, context),
        may_keep_pod: false,
        may_quote_output: context
            .latest
            .is_some_and(|latest| latest.number == revision && !latest.reads_secret),
        keep: kept.map(Vec::from_iter),
        pull: Vec::new(),
        peers: None,
        monitor: false,
        old_grace_period: node.view.grace_period(),
    };
    // A pod that never became available is not worth keeping, whatever has become of its peers.
    let is_worth_keeping =
        !node.record.is_falling_back() || node.record.awaits_rollback_of(revision);
    if let Some(port) = context.policy.peer_port
        && node.view.is_ready()
        && is_worth_keeping
    {
        install.peers = Some(peers(node, selected, port, context.policy.budget));
    }
    if node.record.is_falling_back() {
        let cause = node
            .record
            .pod_failure()
            .and_then(|pod| pod.message.clone());
        install.mode = InstallMode::Restore {
            cause: cause.unwrap_or_default(),
        };
        return Some(install);
    }

    let may_overlap = context.policy.budget != Budget::Serial && node.view.mirror.is_none();
    let is_adoption = node.view.awaits_adoption(&node.record, context);
    if is_adoption || (may_overlap && gates.is_first_install(node)) {
        install.mode = InstallMode::FirstInstall;
    }
    let latest = context.latest?;
    if !is_adoption {
        install.pull = images_to_pull(
            &node.view,
            &latest.variables.render(&latest.pod, node.name()).ok()?,
        );
    }
    install.monitor = context.installs_monitor();
    install.may_keep_pod =
        context.layout.rules.keeps_unchanged_pods && (is_adoption || node.view.is_ready());
    Some(install)
}

/// The revision in the label of the last pod that was seen to work. That is not the node's current one
/// if it kept an earlier pod, or if it has none and runs the pod of a set that was deleted.
fn last_available(node: &NodeRollout) -> Option<Revision> {
    match node.view.mirror {
        Some(mirror) if node.record.has_kept(mirror) => mirror.revision,
        Some(mirror) if node.record.current.is_none() && node.view.is_ready() => mirror.revision,
        _ => node.record.current,
    }
}

fn is_current_unproven(node: &NodeRollout, context: &Context) -> bool {
    let NodeRollout { view, record, .. } = node;
    view.has_unproven_pod(record, context)
        || record
            .current
            .is_some_and(|current| record.awaits_rollback_of(current))
}

fn peers(node: &NodeRollout, selected: &[NodeRollout], port: u16, budget: Budget) -> Peers {
    let mut peers = Peers {
        addresses: Vec::new(),
        unknown: Vec::new(),
        max_down: budget.of(selected.len()) - 1,
    };
    for other in selected
        .iter()
        .filter(|other| other.name() != node.name() && !other.is_skipped())
    {
        match other.view.node.address {
            Some(address) => peers.addresses.push(SocketAddr::new(address, port)),
            None => peers.unknown.push(other.name().into()),
        }
    }
    peers
}

/// The images whose pull could fail after the old pod has stopped, each with its pull policy.
fn images_to_pull(node: &NodeView, pod: &Manifest) -> Vec<(String, String)> {
    let mut pull = Vec::new();
    for (_, container) in pod.containers() {
        let image = container["image"].as_str().unwrap_or_default();
        let policy = pull_policy(container, image);
        let is_present = node.node.images.contains(image)
            || node
                .mirror
                .is_some_and(|mirror| mirror.images.contains(image));
        if policy == "Always" || !is_present {
            pull.push((image.to_owned(), policy.to_owned()));
        }
    }
    pull.sort();
    pull.dedup();
    pull
}

/// Kubernetes defaults to `Always` for the tag `latest`, and for an image with no tag and no digest.
fn pull_policy<'a>(container: &'a Value, image: &str) -> &'a str {
    if let Some(policy) = container["imagePullPolicy"].as_str() {
        return policy;
    }
    let name = image.rsplit('/').next().unwrap_or(image);
    let name_and_tag = name.split('@').next().unwrap_or(name);
    let is_latest = match name_and_tag.split_once(':') {
        Some((_, tag)) => tag == "latest",
        None => !image.contains('@'),
    };
    if is_latest { "Always" } else { "IfNotPresent" }
}
