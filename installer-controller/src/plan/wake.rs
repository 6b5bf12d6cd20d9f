//! Waking the kubelet.
//!
//! A replaced static pod waits for the old one to stop, and the kubelet checks that only every 10 to
//! 15 s. Any change of the old mirror pod makes it check at once. Nothing shows when the old pod has
//! stopped, so the mirror pod is annotated again and again, ever less often, until it is replaced.

use std::time::Duration;

use super::context::Context;
use super::phase::{NodePhase, NodeRollout};
use super::timer::{Schedule, Timer};
use super::{Action, PodPhase};

/// No installer has written, and no pod has stopped, sooner than this after the installer's creation.
const FIRST_DELAY: Duration = Duration::from_millis(700);
/// The kubelet reports a running installer a second late, so one that shows as Pending may have written.
/// After this long it has not even started.
const WHILE_UNFINISHED: Duration = Duration::from_secs(3);
/// This long after the old pod has stopped, the kubelet has checked by itself.
const KUBELET_RETRY: Duration = Duration::from_secs(15);
/// The interval for each installer that the kubelet has yet to start. Annotations would only slow it down.
const PER_QUEUED_INSTALLER: Duration = Duration::from_millis(50);
const MIN_INTERVAL: Duration = Duration::from_millis(200);
const MAX_INTERVAL: Duration = Duration::from_secs(2);

/// Returns the annotations that are due on `node`, and schedules the next ones.
pub fn schedule_wakes(
    node: &NodeRollout,
    context: &Context,
    schedule: &mut Schedule,
) -> Vec<Action> {
    let (id, installer, window) = match &node.phase {
        NodePhase::Installing { installer, id, .. } => (id, installer.phase, WHILE_UNFINISHED),
        NodePhase::Starting {
            id,
            old_grace_period,
            ..
        } => (id, PodPhase::Succeeded, *old_grace_period + KUBELET_RETRY),
        _ => return Vec::new(),
    };
    let clock = context.clock;
    let window = clock.deadline(
        Timer::WakeWindow {
            node: node.name().into(),
            install: id.clone(),
            installer,
        },
        window,
    );
    schedule.keep_running(&window);
    let mut is_too_early = false;
    if installer != PodPhase::Succeeded {
        let delay = clock.deadline(
            Timer::WakeDelay {
                node: node.name().into(),
                install: id.clone(),
            },
            FIRST_DELAY,
        );
        is_too_early = !delay.has_passed();
        schedule.add(&delay);
    }
    if window.has_passed() {
        return Vec::new();
    }

    let mut queue_time = Duration::ZERO;
    if installer == PodPhase::Pending {
        let queued = node
            .view
            .all_pods
            .iter()
            .filter(|pod| !pod.is_mirror && pod.phase == PodPhase::Pending);
        queue_time = queued.map(|_| PER_QUEUED_INSTALLER).sum();
    }
    let interval_after = |annotated_at: Duration| {
        (annotated_at / 7)
            .max(queue_time)
            .clamp(MIN_INTERVAL, MAX_INTERVAL)
    };

    let mut actions = Vec::new();
    let monitor = node.view.monitor.filter(|_| context.installs_monitor());
    for mirror in [node.view.mirror, monitor].into_iter().flatten() {
        if mirror.install.as_ref() == Some(id) || mirror.deleting {
            continue;
        }
        let timer = Timer::WakeInterval {
            mirror_uid: mirror.uid.clone(),
        };
        let annotated_at = window.elapsed.saturating_sub(clock.elapsed(&timer));
        let interval = clock.deadline(timer, interval_after(annotated_at));
        if is_too_early {
            schedule.keep_running(&interval);
        } else if interval.has_passed() {
            actions.push(Action::Wake(mirror.name.clone()));
            schedule.restart(interval, interval_after(window.elapsed));
        } else {
            schedule.add(&interval);
        }
    }
    actions
}
