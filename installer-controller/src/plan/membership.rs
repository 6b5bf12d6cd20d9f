//! Which nodes belong to the rollout.

use std::collections::BTreeMap;
use std::fmt;

use installer_api::resource::NodeStatus;

use super::context::Context;
use super::node_view::{NodeView, uninstaller_on};
use super::observe::is_skipped;
use super::{Pod, PodPhase};

#[derive(Default)]
pub struct Membership<'a> {
    /// The selected nodes in order of name, each with its stored entry.
    pub selected: Vec<(NodeView<'a>, Option<&'a NodeStatus>)>,
    /// Nodes that are no longer selected, and still have entries.
    pub leaving: Vec<(NodeView<'a>, &'a NodeStatus)>,
    /// Nodes whose entries are dropped from the status.
    pub departed: Vec<(&'a str, Departure)>,
    /// Uninstallers that have finished their job, or are no longer wanted.
    pub obsolete_uninstallers: Vec<&'a Pod>,
    pub selection: Selection,
}

/// What the selectors pick, beyond the nodes in [`Membership::selected`].
#[derive(Clone, Copy, Default)]
pub struct Selection {
    /// The selectors match no node.
    pub is_empty: bool,
    /// How many selected nodes can join only in a later plan. They count as unavailable.
    pub joining: usize,
}

/// Why a node's entry is dropped.
#[derive(Clone, Copy)]
pub enum Departure {
    Deleted,
    Rebuilt,
    Orphaned,
    Uninstalled,
}

impl fmt::Display for Departure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Deleted => "is gone",
            Self::Rebuilt => "was rebuilt",
            Self::Orphaned => "is no longer selected, and keeps its pod",
            Self::Uninstalled => "has had the set uninstalled",
        })
    }
}

impl<'a> Membership<'a> {
    pub fn of(context: &Context<'a>) -> Self {
        let observed = context.observed;
        let mut entries: BTreeMap<&str, &NodeStatus> = observed
            .status
            .node_statuses
            .iter()
            .map(|entry| (entry.node_name.as_str(), entry))
            .collect();
        let mut membership = Self::default();
        // A selector that matches nothing is far likelier a typo than a wish to leave every node, so
        // the nodes that have entries stay.
        let matches_nothing = !observed.deleting
            && !observed
                .nodes
                .values()
                .any(|node| observed.desired.selects(node));
        membership.selection.is_empty = matches_nothing;

        for (name, node) in observed.nodes {
            let entry = entries.remove(name.as_str());
            let is_selected = !observed.deleting
                && (observed.desired.selects(node) || (matches_nothing && entry.is_some()));
            if entry
                .is_some_and(|entry| entry.node_uid.as_ref().is_some_and(|uid| *uid != node.uid))
            {
                // The entry goes first and a new one follows, because OpenShift's CRDs refuse a
                // `currentRevision` that goes down.
                membership.departed.push((name, Departure::Rebuilt));
                membership.selection.joining += usize::from(is_selected);
            } else if let Some(entry) = entry
                && !is_selected
            {
                membership.add_unselected(NodeView::new(name, node, context), entry, context);
            } else if let Some(uninstaller) = uninstaller_on(name, context) {
                // A node that is selected again starts afresh once its uninstaller is gone.
                membership.obsolete_uninstallers.push(uninstaller);
                membership.selection.joining += usize::from(is_selected);
            } else if is_selected {
                membership
                    .selected
                    .push((NodeView::new(name, node, context), entry));
            }
        }
        for name in entries.into_keys() {
            membership.departed.push((name, Departure::Deleted));
        }
        membership
    }

    fn add_unselected(&mut self, node: NodeView<'a>, entry: &'a NodeStatus, context: &Context) {
        // Unselecting an unreachable node is how an admin goes on without it, so that must not wait.
        let is_given_up =
            is_skipped(&node, context) || (!context.uninstalls() && !node.is_reachable());
        let departure = if node.uninstaller.is_some_and(|pod| {
            pod.phase == PodPhase::Succeeded
                && (!context.restores_originals() || has_original_back(&node, pod))
        }) {
            Departure::Uninstalled
        } else if is_given_up {
            Departure::Orphaned
        } else {
            if !context.uninstalls() {
                self.obsolete_uninstallers.extend(node.uninstaller);
            }
            self.leaving.push((node, entry));
            return;
        };
        self.obsolete_uninstallers.extend(node.uninstaller);
        self.departed.push((node.name, departure));
    }
}

fn has_original_back(node: &NodeView, uninstaller: &Pod) -> bool {
    // An original that is an edit of one of our manifests has an install ID too.
    let is_original = node
        .mirror
        .is_some_and(|mirror| mirror.install.is_none() || mirror.created > uninstaller.created);
    node.is_available() && (is_original || uninstaller.kept_manifest().is_some())
}
