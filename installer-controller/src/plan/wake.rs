//! Waking the kubelet.
//!
//! A replaced static pod waits for the old one to stop, and the kubelet looks again only after 10 to
//! 15 s. Any change of the stale mirror pod makes it look at once. Nothing shows when the old pod has
//! stopped, so touches repeat, ever less often, until the mirror pod is replaced.

use std::time::Duration;

use installer_api::order::InstallId;

use super::member::Member;
use super::{Action, Pass, Phase, Pod};

/// No installer has written, and no pod has stopped, sooner than this after the installer's creation.
const HEAD_START: Duration = Duration::from_millis(700);
/// The kubelet reports a running installer a second late. One that is Pending for longer has not started.
const WHILE_PENDING: Duration = Duration::from_secs(3);
/// By then the kubelet has looked by itself.
const KUBELET_RETRY: Duration = Duration::from_secs(15);
/// A kubelet with many installers to start has mostly not got to this one, and touches would only slow it.
const PER_QUEUED: Duration = Duration::from_millis(50);
const SHORTEST: Duration = Duration::from_millis(200);
const LONGEST: Duration = Duration::from_secs(2);

impl Pass<'_> {
    pub(super) fn wake_kubelet(&mut self, member: &Member, id: &InstallId, installer: Phase) {
        let attempt = (member.name, &id.revision_uid, id.attempt);
        let is_past_head_start =
            self.clock.has_lasted(("head start", attempt), HEAD_START) || installer == Phase::Succeeded;
        let elapsed = self.clock.elapsed(("waking", attempt, installer as u8));
        let window = match installer {
            Phase::Pending | Phase::Running => WHILE_PENDING,
            Phase::Succeeded | Phase::Failed => self.grace + KUBELET_RETRY,
        };
        let is_queued = |pod: &&Pod| installer == Phase::Pending && !pod.is_mirror && pod.phase == Phase::Pending;
        let queue: Duration = self.pods_on(member.name).iter().filter(is_queued).map(|_| PER_QUEUED).sum();
        let pause_after = |touched_at: Duration| (touched_at / 7).max(queue).clamp(SHORTEST, LONGEST);
        let monitor = member.monitor.filter(|_| self.latest.is_some_and(|latest| self.runs_monitor(latest)));
        let stale = [member.mirror, monitor].into_iter().flatten().filter(|mirror| mirror.install.as_ref() != Some(id));
        for mirror in stale.filter(|mirror| elapsed < window && !mirror.deleting) {
            let touch = ("touch", &mirror.uid);
            let pause = pause_after(elapsed.saturating_sub(self.clock.elapsed(touch)));
            if is_past_head_start && self.clock.has_lasted(touch, pause) {
                self.actions.push(Action::Wake(mirror.name.clone()));
                self.clock.restart(touch);
                self.clock.wake_in(pause_after(elapsed));
            }
        }
    }
}
