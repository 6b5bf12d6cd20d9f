//! Following the exits of each node's pod, and excusing those that something else explains.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use installer_api::protocol::{Exits, InstallId, names};

use super::{Node, Pod};

/// What one plan tells the next about a node's pod. A status shows only how many exits there have been,
/// and by the node's clock when the last one was.
#[derive(Clone, Debug, Default)]
pub struct PodHistory {
    /// Which static pod this is. Its mirror pod's UID would not do, since anyone can delete that.
    pod: Option<(Option<InstallId>, Option<String>)>,
    /// A hash of the node's boot and of its other critical static pods, which this one may depend on.
    pub surroundings: u64,
    /// Whether the controller has lost touch with the API server since the last plan.
    pub has_gap: bool,
    /// When something last happened that could make any pod on the node exit.
    disturbed_at: Option<Duration>,
    exits: Exits,
}

impl PodHistory {
    /// `earlier` is `None` when the controller has just started.
    pub fn update(
        earlier: Option<&Self>,
        node: &Node,
        mirror: Option<&Pod>,
        all_pods: &[Pod],
        now: Duration,
    ) -> Self {
        let mut history = earlier.cloned().unwrap_or_default();
        if let Some(mirror) = mirror {
            let pod = (mirror.install.clone(), mirror.digest.clone());
            if history
                .pod
                .replace(pod.clone())
                .is_some_and(|old| old != pod)
            {
                history.exits = history.exits.of_successor();
                // The controller's start does not excuse a later pod, but a node that is still recovering does.
                if let Some(time) = history.disturbed_at {
                    history.exits.excuse(time);
                }
            }
        }

        let surroundings = surroundings(node, mirror, all_pods);
        let is_disturbed = match earlier {
            _ if !node.ready => true,
            Some(earlier) => earlier.has_gap || earlier.surroundings != surroundings,
            // A reboot may be why the controller has just started.
            None => mirror.is_some_and(|mirror| mirror.ready_since.is_none()),
        };
        history.surroundings = surroundings;
        history.has_gap = false;
        if is_disturbed {
            history.disturbed_at = Some(now);
        }
        if is_disturbed || earlier.is_none() {
            history.exits.excuse(now);
        }
        history
            .exits
            .record(mirror.map_or(0, |mirror| mirror.exits), now);
        history
    }

    /// How long until `mirror` counts as crash-looping, if nothing changes. Zero means that it does.
    pub fn time_to_crash_loop(&self, mirror: &Pod, now: Duration) -> Option<Duration> {
        let from = self.exits.crash_loop_from().filter(|_| mirror.is_crashed)?;
        Some(from.saturating_sub(now))
    }
}

fn surroundings(node: &Node, mirror: Option<&Pod>, all_pods: &[Pod]) -> u64 {
    let is_neighbour = |pod: &&Pod| {
        pod.is_mirror
            && pod.is_critical
            && mirror.is_none_or(|mirror| mirror.uid != pod.uid)
            && !names::is_monitor_mirror(&pod.name)
    };
    let mut neighbours: Vec<&str> = all_pods
        .iter()
        .filter(is_neighbour)
        .map(|pod| pod.uid.as_str())
        .collect();
    neighbours.sort_unstable();
    let mut hasher = DefaultHasher::new();
    (&node.boot_id, neighbours).hash(&mut hasher);
    hasher.finish()
}
