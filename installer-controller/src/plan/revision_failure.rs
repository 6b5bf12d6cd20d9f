//! Whether the latest revision has failed.
//!
//! A node's record says that the revision's pod failed there, but that record goes when the node is
//! deleted or rebuilt. So the failure is also stored for the revision itself.

use installer_api::{Revision, Time};

use super::context::Context;
use super::phase::NodeRollout;

pub struct RevisionFailure {
    pub revision: Revision,
    /// A node on which its pod failed.
    pub node: String,
    pub time: Time,
    pub is_on_one_node: bool,
    /// Every node on which it failed is due for another attempt.
    pub is_retry_due: bool,
    /// No selected node's record shows the failure any more.
    pub is_node_gone: bool,
}

impl RevisionFailure {
    pub fn of_latest(nodes: &[NodeRollout], context: &Context) -> Option<Self> {
        let revision = context.latest_number()?;
        let stored = context.observed.status.revision_failure(revision);
        let selected = || nodes.iter().filter(|node| node.is_selected);
        let failed: Vec<&NodeRollout> = selected()
            .filter(|node| node.has_pod_failure(revision))
            .collect();
        // A node that has fallen back, or has yet to, may only be following the one that was named first.
        let named = stored.and_then(|entry| entry.node_name.as_deref());
        let still_named = failed.iter().find(|node| Some(node.name()) == named);
        let fallen_back = failed
            .iter()
            .find(|node| !node.record.awaits_rollback_of(revision));
        if let Some(first) = still_named.or(fallen_back).or(failed.first()) {
            let is_due = |node: &&NodeRollout| {
                // A healthy node's rollback may be waiting for a broken node, and so must not hold up its repair.
                let must_fall_back =
                    node.record.awaits_rollback_of(revision) && !node.view.is_ready();
                let is_queued = node.is_queued() && !must_fall_back;
                node.is_skipped() || (is_queued && node.retry_time().is_none())
            };
            let time = first.record.failed.as_ref().and_then(|failed| failed.time);
            return Some(Self {
                revision,
                node: first.name().into(),
                time: time
                    .or(stored.map(|entry| entry.since))
                    .unwrap_or(context.clock.now.wall),
                is_on_one_node: failed.len() == 1,
                is_retry_due: failed.iter().all(is_due),
                is_node_gone: false,
            });
        }

        let stored = stored?;
        let node = stored.node_name.clone().unwrap_or_default();
        let has_since_succeeded = selected().any(|other| {
            other.name() == node && !other.holds_slot() && other.record.current == Some(revision)
        });
        if has_since_succeeded || context.is_retry_requested(Some(stored.since)) {
            return None;
        }
        Some(Self {
            revision,
            node,
            time: stored.since,
            is_on_one_node: true,
            is_retry_due: false,
            is_node_gone: true,
        })
    }
}
