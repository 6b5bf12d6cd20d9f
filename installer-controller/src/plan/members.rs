//! Which nodes belong to the rollout, and what happens to those that leave.

use std::collections::BTreeMap;
use std::time::Duration;

use installer_api::event::Event;
use installer_api::status::NodeStatus;

use super::member::{Member, installers};
use super::{Action, Pass, Phase, Pod, Problem};

impl<'a> Pass<'a> {
    /// The members by name, and the entries of nodes that have left and are still being cleared.
    pub(super) fn members(&mut self) -> (Vec<Member<'a>>, Vec<NodeStatus>) {
        let super::Observed { desired, status, nodes, deleting, .. } = self.observed;
        let mut entries: BTreeMap<&str, &NodeStatus> =
            status.node_statuses.iter().map(|entry| (entry.node_name.as_str(), entry)).collect();
        // A selector that matches nothing is far likelier a slip than a wish to leave every node.
        self.has_no_nodes = !deleting && !nodes.values().any(|node| desired.selects(node));
        let (mut members, mut leaving, mut selected) = (Vec::new(), Vec::new(), 0);
        for (name, node) in nodes {
            let entry = entries.remove(name.as_str());
            let belongs = !deleting && (desired.selects(node) || (self.has_no_nodes && entry.is_some()));
            let uninstaller = self.uninstaller(name);
            selected += usize::from(belongs);
            match (entry, uninstaller) {
                // Its successor joins with the next plan, since a stored revision may never go down.
                (Some(entry), _) if entry.node_uid.as_ref().is_some_and(|uid| *uid != node.uid) => {
                    self.left(name, "was rebuilt")
                }
                (Some(entry), _) if !belongs => leaving.extend(self.leave(entry, node.ready, uninstaller)),
                (_, Some(uninstaller)) => self.delete(uninstaller),
                (entry, None) if belongs => {
                    if entry.is_none() {
                        self.events.push(Event::normal("MasterNodeObserved", format!("{name} is selected")).on(name));
                    }
                    members.push(Member::new(self, name, node, entry));
                }
                (_, None) => {}
            }
        }
        entries.into_keys().for_each(|name| self.left(name, "is gone"));
        self.joining = selected - members.len();
        (members, leaving)
    }

    fn uninstaller(&self, node: &str) -> Option<&'a Pod> {
        let mut candidates =
            self.pods_on(node).iter().filter(|pod| !pod.is_mirror && pod.name.contains("uninstaller-"));
        candidates.find(|pod| pod.name == self.names.pod_on_node("uninstaller", node))
    }

    fn left(&mut self, node: &str, how: &str) {
        self.events.push(Event::warning("MasterNodeRemoved", format!("{node} {how}")).on(node));
        self.stop_installers(node);
    }

    /// Whether any was unfinished.
    fn stop_installers(&mut self, node: &str) -> bool {
        let mut unfinished = installers(&self.names, node, self.pods_on(node));
        unfinished.retain(|installer| !installer.pod.is_finished());
        unfinished.iter().for_each(|installer| self.delete(installer.pod));
        !unfinished.is_empty()
    }

    /// Gives the node's entry for as long as its pod is still to be removed.
    fn leave(&mut self, entry: &NodeStatus, is_reachable: bool, uninstaller: Option<&Pod>) -> Option<NodeStatus> {
        let name = &entry.node_name;
        let is_given_up = !is_reachable && self.policy.skip_unreachable.contains(name);
        let is_removed = uninstaller.is_some_and(|pod| pod.phase == Phase::Succeeded);
        if !self.policy.uninstall || !self.observed.desired.is_template() || is_given_up || is_removed {
            uninstaller.into_iter().for_each(|pod| self.delete(pod));
            self.left(
                name,
                if is_removed { "has had its pod removed" } else { "is no longer selected, and keeps its pod" },
            );
            return None;
        }
        let is_installing = self.stop_installers(name);
        match uninstaller {
            None if !is_installing => self.actions.push(Action::Uninstall(name.clone())),
            Some(pod)
                if pod.phase == Phase::Failed
                    && self.clock.has_lasted(("failed", &pod.uid), self.policy.backoff.delay(1)) =>
            {
                self.delete(pod);
            }
            _ => {}
        }
        let cause = uninstaller
            .and_then(Pod::complaint)
            .unwrap_or_else(|| if is_reachable { "it has not run" } else { "the node is unreachable" }.into());
        let message = format!(
            "{name}: the pod is not yet removed ({}); set deletionPolicy: Orphan to leave it",
            self.quote(&cause)
        );
        self.troubles.push((
            Problem::new("UninstallPending", message).on(name),
            self.policy.deadline.min(Duration::from_secs(60)),
        ));
        Some(NodeStatus {
            target_revision: None,
            next_retry_time: None,
            waiting_for: Some("its pod to be removed".into()),
            ..entry.clone()
        })
    }
}
