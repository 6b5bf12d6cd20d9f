//! Counting nodes against `maxUnavailable`.
//!
//! It limits two things. At most that many nodes hold a *slot*, which is the right to be changed. And
//! no Ready pod is stopped while that many other nodes are unavailable, for whatever reason.

use super::context::Context;
use super::phase::{Disruption, NodePhase, NodeRollout};
use super::{Budget, PodPhase};

/// What one node counts as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Availability {
    /// It is available, or it does not count.
    Available,
    /// It is Ready, but may not stay so: it has only just become Ready, or a manifest may be about to change.
    Unconfirmed,
    /// It is down, or an installer may be taking it down.
    Unavailable,
}

/// Nodes are known by their index in the slice that the budget was made from.
pub struct DisruptionBudget {
    pub max_unavailable: usize,
    is_serial: bool,
    nodes: Vec<Availability>,
    unavailable: usize,
    unconfirmed: usize,
    /// Slots whose nodes are being changed, or have been admitted in this plan.
    slots_in_use: usize,
    /// Nodes that have a target in the status. Queued ones may yet have to give it up.
    targets: usize,
}

impl DisruptionBudget {
    /// `joining` is the number of selected nodes that are not in `nodes` yet.
    pub fn new(context: &Context, nodes: &[NodeRollout], joining: usize) -> Self {
        let budget = context.policy.budget;
        // While a set is being deleted, it selects no node.
        let selected = nodes.iter().filter(|node| node.is_selected).count();
        let mut this = Self {
            max_unavailable: budget.of(if selected == 0 { nodes.len() } else { selected }),
            is_serial: budget == Budget::Serial,
            nodes: vec![Availability::Available; nodes.len()],
            unavailable: joining,
            unconfirmed: 0,
            slots_in_use: 0,
            targets: 0,
        };
        for (index, node) in nodes.iter().enumerate() {
            this.count_as(index, availability(node));
            if context.restores_originals() && !node.view.is_ready() {
                this.count_as(index, Availability::Unavailable);
            }
            this.targets += usize::from(node.holds_slot());
            this.slots_in_use += usize::from(uses_slot(node));
        }
        this
    }

    /// Counts a node as no better than `availability`.
    pub fn count_as(&mut self, index: usize, availability: Availability) {
        let earlier = self.nodes[index];
        if availability <= earlier {
            return;
        }
        if earlier == Availability::Unconfirmed {
            self.unconfirmed -= 1;
        }
        match availability {
            Availability::Unconfirmed => self.unconfirmed += 1,
            Availability::Unavailable => self.unavailable += 1,
            Availability::Available => {}
        }
        self.nodes[index] = availability;
    }

    /// Whether the other nodes that are unavailable leave room for this one to go down.
    pub fn has_room_for(&self, index: usize) -> bool {
        let own = usize::from(self.nodes[index] == Availability::Unavailable);
        self.unavailable - own < self.max_unavailable
    }

    /// The same, if the unconfirmed nodes were to go down too.
    pub fn has_confirmed_room_for(&self, index: usize) -> bool {
        let own = usize::from(self.nodes[index] != Availability::Available);
        self.unavailable + self.unconfirmed - own < self.max_unavailable
    }

    /// Whether there is a slot for `node`. A change that stops no working pod and must not wait needs
    /// none, except in a serial rollout.
    pub fn has_slot_for(&self, node: &NodeRollout, needs_none: bool) -> bool {
        if self.is_serial {
            return self.slots_in_use == 0 && (node.holds_slot() || self.targets == 0);
        }
        needs_none || self.slots_in_use < self.max_unavailable
    }

    pub fn take_slot(&mut self, index: usize, node: &NodeRollout) {
        self.count_as(index, Availability::Unavailable);
        self.slots_in_use += 1;
        self.targets += usize::from(!node.holds_slot());
    }

    pub fn release_slot(&mut self, node: &NodeRollout) {
        self.targets -= usize::from(node.holds_slot());
    }
}

/// A queued node competes for its slot again in each plan, so that a broken node can take it.
fn uses_slot(node: &NodeRollout) -> bool {
    if !node.is_selected {
        return availability(node) == Availability::Unavailable;
    }
    node.holds_slot() && (!node.is_queued() || !node.view.is_reachable())
}

fn availability(node: &NodeRollout) -> Availability {
    if !node.is_selected {
        // The pod of a node that is leaving counts only while we may be stopping it.
        return match node.phase {
            _ if !node.view.is_reachable() => Availability::Available,
            NodePhase::Uninstalling { uninstaller, .. }
                if uninstaller.phase != PodPhase::Failed =>
            {
                Availability::Unavailable
            }
            _ if !node.stale_installers.may_write.is_empty() => Availability::Unavailable,
            _ if node.holds_slot() || node.may_be_rewritten() => Availability::Unconfirmed,
            _ => Availability::Available,
        };
    }
    if node.is_skipped() {
        return Availability::Available;
    }
    if !node.view.is_ready() || !node.stale_installers.may_write.is_empty() {
        return Availability::Unavailable;
    }
    match node.phase {
        // `admit` counts it as unavailable once it has decided not to withdraw the installer.
        NodePhase::Installing { .. } => Availability::Unconfirmed,
        NodePhase::AwaitingStaleInstaller { .. } if !node.holds_slot() => Availability::Unconfirmed,
        NodePhase::Pending {
            disruption: Disruption::Rollback,
            ..
        }
        | NodePhase::AwaitingStaleInstaller { .. }
        | NodePhase::InstallerTerminating { .. }
        | NodePhase::Starting { .. }
        | NodePhase::Unreachable
        | NodePhase::Halted { .. }
        | NodePhase::RevisionMissing(_)
        | NodePhase::Orphaning
        | NodePhase::Uninstalling { .. } => Availability::Unavailable,
        NodePhase::Idle
        | NodePhase::Skipped
        | NodePhase::PodMissing { .. }
        | NodePhase::Pending { .. } => {
            if node.holds_slot() || node.may_be_rewritten() || !node.view.is_available() {
                Availability::Unconfirmed
            } else {
                Availability::Available
            }
        }
    }
}
