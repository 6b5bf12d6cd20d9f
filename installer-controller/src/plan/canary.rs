//! The first node to get a revision, and whether its pod has stayed up long enough for the others to follow.

use super::context::Context;
use super::phase::NodeRollout;
use super::timer::Deadline;

#[derive(Default)]
pub struct Canary {
    /// Whether every node may have the latest revision.
    pub has_passed: bool,
    /// A node that has the revision, or is getting it.
    pub node: Option<String>,
    /// The soak of each pod that runs the revision. Broken nodes do not wait, so there may be several.
    pub soaks: Vec<Deadline>,
}

impl Canary {
    pub fn of_latest(nodes: &[NodeRollout], context: &Context) -> Self {
        let mut canary = Self {
            has_passed: context.trust.is_promoted,
            ..Self::default()
        };
        let (Some(latest), false) = (context.latest_number(), canary.has_passed) else {
            return canary;
        };
        let needs_proof = |node: &&NodeRollout| {
            let is_spared = node.record.current == Some(latest)
                && node.view.has_kept_proven_pod(&node.record, context);
            node.is_selected && !node.is_skipped() && !is_spared
        };
        if nodes.iter().any(|node| node.record.current == Some(latest))
            && !nodes.iter().any(|node| needs_proof(&node))
        {
            canary.has_passed = true;
            return canary;
        }
        for node in nodes.iter().filter(needs_proof) {
            let runs_it = node.view.runs(latest, &node.record, context);
            let is_getting_it = node.record.target == Some(latest) && !node.is_queued();
            if runs_it || is_getting_it {
                canary.node.get_or_insert_with(|| node.name().into());
            }
            if runs_it {
                canary
                    .soaks
                    .extend(node.view.unbroken(context.soak, context));
            }
        }
        canary.has_passed = canary.soaks.iter().any(Deadline::has_passed);
        canary
    }
}
