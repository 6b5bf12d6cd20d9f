//! Installers that are no longer wanted. Until such a pod has ended, it may still write a manifest.

use super::context::Context;
use super::node_view::{InstallerPod, NodeView};
use super::record::NodeRecord;
use super::timer::{Deadline, Timer};
use super::{Pod, PodPhase};

#[derive(Default)]
pub struct StaleInstallers<'a> {
    pub to_delete: Vec<&'a Pod>,
    /// Those that must be gone before the node's next installer is created.
    pub blocking: Vec<&'a Pod>,
    /// Those that could still replace the manifest.
    pub may_write: Vec<&'a Pod>,
    pub deadlines: Vec<Deadline>,
}

impl<'a> StaleInstallers<'a> {
    /// Sorts out every installer on the node except the current attempt's.
    pub fn find(
        node: &NodeView<'a>,
        record: &NodeRecord,
        needs_installer: bool,
        context: &Context,
    ) -> Self {
        let mut stale = Self::default();
        if !context.policy.managed {
            return stale;
        }
        let current = node.current_installer(record, context);
        let next_revision = record
            .target
            .or(context.latest_number())
            .filter(|_| needs_installer);
        let next_attempt = next_revision.map(|revision| (revision, record.attempt_at(revision)));
        // Our installer refuses to write once a later one exists, and a later one that has succeeded
        // shows that none is in the middle of a write, since they share a lock.
        let mut later_has_succeeded = false;
        for InstallerPod {
            revision,
            attempt,
            pod,
        } in node.installers.iter().rev().copied()
        {
            // An earlier node or set of the same name can leave a pod that has the next installer's name,
            // or that the next installer would take for a later one.
            let is_in_the_way = next_attempt.is_some_and(|next| (revision, attempt) >= next);
            let is_current = current.is_some_and(|current| current.uid == pod.uid);
            if !is_current && (is_in_the_way || !pod.is_finished()) {
                stale.add(pod, is_in_the_way, later_has_succeeded, context);
            }
            later_has_succeeded |= pod.phase == PodPhase::Succeeded;
        }
        stale
    }

    /// For a node that is leaving, which needs none of its installers.
    pub fn all_unfinished(node: &NodeView<'a>) -> Self {
        let pods = node.installers.iter().map(|installer| installer.pod);
        let unfinished: Vec<&Pod> = pods.filter(|pod| !pod.is_finished()).collect();
        Self {
            to_delete: unfinished.clone(),
            may_write: unfinished,
            ..Self::default()
        }
    }

    fn add(
        &mut self,
        pod: &'a Pod,
        is_in_the_way: bool,
        later_has_succeeded: bool,
        context: &Context,
    ) {
        // library-go's installer takes no lock, and killing it could leave half a manifest.
        let is_library_gos = pod.install.is_none();
        let mut must_run_on = false;
        if is_library_gos && pod.phase == PodPhase::Running {
            let timer = Timer::StaleInstaller {
                pod_uid: pod.uid.clone(),
            };
            let deadline = context.clock.deadline(timer, context.policy.deadline);
            must_run_on = !deadline.has_passed();
            self.deadlines.push(deadline);
        }
        if !must_run_on {
            self.to_delete.push(pod);
        }
        if is_library_gos || is_in_the_way {
            self.blocking.push(pod);
        }
        if !pod.is_finished() && (is_library_gos || !later_has_succeeded) {
            self.may_write.push(pod);
        }
    }

    /// One that holds the rollout up, if any does.
    pub fn first_awaited(&self) -> Option<&'a Pod> {
        self.blocking.first().or(self.may_write.first()).copied()
    }
}
