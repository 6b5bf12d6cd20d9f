//! Learning that the kubelet has refused a new pod.
//!
//! A refused pod gets no mirror pod, and the kubelet reports the refusal on the old pod's. The API server
//! rejects that report if the two differ in their QoS class, and the old mirror then shows Ready for good.
//! Only an event tells of such a refusal, so events are read for a node whose old mirror stays.

use std::time::Duration;

use super::Action;
use super::context::Context;
use super::phase::{NodePhase, NodeRollout, StartStep};
use super::timer::{Schedule, Timer};

/// Most old pods are gone by then, and cost no request.
const INTERVAL: Duration = Duration::from_secs(15);

/// Returns the search for such an event if one is due on `node`, and schedules the next.
pub fn schedule_search(
    node: &NodeRollout,
    context: &Context,
    schedule: &mut Schedule,
) -> Option<Action> {
    let NodePhase::Starting {
        step: StartStep::OldPodToStop,
        ..
    } = node.phase
    else {
        return None;
    };
    let installer = node.view.current_installer(&node.record, context)?;
    let action = Action::FindRefusal {
        mirror: node.view.mirror?.name.clone(),
        installer: installer.name.clone(),
        since: installer.created?,
    };
    let timer = Timer::RefusalSearch {
        pod_uid: installer.uid.clone(),
    };
    let interval = context.clock.deadline(timer, INTERVAL);
    if !interval.has_passed() {
        schedule.add(&interval);
        return None;
    }
    schedule.restart(interval, INTERVAL);
    installer.refusal.is_none().then_some(action)
}
