//! What has become of each node's attempt: its installer, and then its pod.

use std::time::Duration;

use installer_api::Revision;
use installer_api::event::Event;
use installer_api::order::InstallId;
use installer_api::report::{Reason, Report};
use installer_api::set::OnFailure;

use super::member::{Installer, Member, Step};
use super::{Pass, Phase, Pod, Problem};

/// Beyond the monitor's own deadline: time for it to start, fall back and be heard from.
const MONITOR_MARGIN: Duration = Duration::from_secs(120);

impl<'a> Pass<'a> {
    pub(super) fn advance(&mut self, member: &mut Member<'a>) {
        if let Some(mirror) = member.mirror.filter(|_| member.is_serving()) {
            member.is_steady = self.min_ready.is_zero()
                || self.clock.has_lasted(("ready", &mirror.uid, mirror.ready_since), self.min_ready);
        }
        if let Some(latest) =
            self.latest.filter(|latest| member.entry.target().is_some_and(|target| target < latest.number))
            && self.may_start()
        {
            self.set_target(member, latest.number);
        }
        let is_skipped = !member.node.ready && self.policy.skip_unreachable.iter().any(|name| name == member.name);
        member.step = match member.entry.target() {
            _ if is_skipped => self.skip(member),
            Some(target) => self.follow(member, target),
            None => self.idle(member),
        };
        if self.clear_strays(member) && matches!(member.step, Step::Due | Step::Undo) {
            member.step = Step::Clearing;
            member.wait_for("an earlier installer to end");
        }
        if !member.node.ready && (member.step != Step::Rest || member.is_active()) {
            member.wait_for(if is_skipped { "the node to return; it is skipped" } else { "the node to be reachable" });
        }
    }

    pub(super) fn set_target(&mut self, member: &mut Member, revision: Revision) {
        member.entry.target_revision = Some(revision);
        let message = format!("moving {} to revision {revision}", member.name);
        self.events.push(Event::normal("NodeTargetRevisionChanged", message).on(member.name));
    }

    fn skip(&mut self, member: &mut Member) -> Step<'a> {
        if let Some(target) = member.entry.target_revision.take().filter(|target| *target > 0) {
            self.fail(member, target, Reason::Withdrawn, "the node was skipped while it was unreachable");
        }
        Step::Skipped
    }

    fn idle(&mut self, member: &mut Member) -> Step<'a> {
        let Some(latest) = self.latest else { return Step::Rest };
        if member.entry.current() < Some(latest.number) {
            return Step::Due;
        }
        // Done once, but the pod has gone or been replaced: a wiped disk, say, or an etcd restore.
        let has_drifted = member.node.ready && !member.mirror.is_some_and(|mirror| self.runs(mirror, latest.number));
        if has_drifted {
            member.wait_for("its installed pod to come back, or the deadline to install it again");
        }
        let limit = self.grace + self.policy.deadline;
        if has_drifted && self.clock.has_lasted(("drift", member.name), limit) { Step::Due } else { Step::Rest }
    }

    fn follow(&mut self, member: &mut Member<'a>, target: Revision) -> Step<'a> {
        let Some(revision_uid) = self.observed.revisions.uids.get(&target) else {
            member.wait_for(format!("a revision to replace {target}, which is gone"));
            return Step::Starting;
        };
        let id = InstallId { revision_uid: revision_uid.clone(), attempt: member.entry.attempt_at(target) };
        let installer = self.present_installer(member).map(|installer| installer.pod);
        let landed = member.mirror.filter(|mirror| self.is_work_of(mirror, installer, &id, target));
        match installer {
            // The kubelet marks a pod that it was told to stop as failed.
            Some(pod) if pod.deleting && pod.phase != Phase::Succeeded => {
                member.wait_for("its withdrawn installer to end");
                self.watch_ending(member, pod);
                Step::Clearing
            }
            Some(pod) if pod.phase == Phase::Failed => self.installer_failed(member, target, pod),
            Some(pod) if !pod.is_finished() => self.await_installer(member, target, pod, &id),
            None if landed.is_none() => self.next_attempt(member, target),
            _ => self.await_pod(member, target, landed, &id),
        }
    }

    /// The pod of the attempt that the node's entry names, if it was made for this revision and this node.
    pub(super) fn present_installer<'m>(&self, member: &'m Member<'a>) -> Option<&'m Installer<'a>> {
        let target = member.entry.target()?;
        member.installers.iter().find(|Installer { revision, attempt, pod }| {
            let is_for_node =
                pod.node_uid.as_ref().map_or(pod.created >= member.node.created, |uid| *uid == member.node.uid);
            (*revision, *attempt) == (target, member.entry.attempt_at(target))
                && is_for_node
                && pod.owner_uid.as_ref().is_none_or(|uid| Some(uid) == self.observed.revisions.uids.get(&target))
        })
    }

    fn is_work_of(&self, mirror: &Pod, installer: Option<&Pod>, id: &InstallId, target: Revision) -> bool {
        match (installer, &mirror.fallback) {
            _ if mirror.install.as_ref() == Some(id) => true,
            // library-go's monitor and its installer stamp nothing.
            (Some(installer), Some((failed, _))) if !self.observed.desired.is_template() => {
                *failed == target && mirror.created > installer.created
            }
            (Some(installer), None) => {
                installer.install.is_none() && mirror.install.is_none() && mirror.revision == Some(target)
            }
            _ => false,
        }
    }

    /// What a node needs when its present attempt has no installer yet.
    fn next_attempt(&mut self, member: &mut Member<'a>, target: Revision) -> Step<'a> {
        if member.is_undoing() {
            return Step::Undo;
        }
        // The kubelet never looks again at a pod that it refused, and trying again stops nothing.
        // Such a pod mostly has no mirror pod at all.
        let is_refused =
            member.mirror.map_or(self.policy.on_failure != OnFailure::Halt, |mirror| mirror.phase == Phase::Failed);
        if member.entry.failure_at(target) != Some(Reason::Halted) || is_refused || self.is_excused(member) {
            return Step::Due;
        }
        match member.mirror {
            Some(mirror) if member.is_steady && self.runs(mirror, target) => self.finish(member, target),
            Some(Pod { fallback: Some((failed, cause)), install: Some(install), .. })
                if *failed == target && install.attempt + 2 >= member.entry.attempt_at(target) =>
            {
                self.fail(member, target, Reason::OperandFailedFallback, cause);
                Step::Due
            }
            _ => {
                member.wait_for("a new revision, or its halted pod to become Ready");
                Step::Halted
            }
        }
    }

    fn attempt_failed(&mut self, member: &mut Member<'a>, target: Revision, reason: Reason, message: &str) -> Step<'a> {
        let reason = if member.is_undoing() && reason != Reason::Halted { Reason::FallbackFailed } else { reason };
        self.fail(member, target, reason, message);
        self.next_attempt(member, target)
    }

    fn installer_failed(&mut self, member: &mut Member<'a>, target: Revision, pod: &Pod) -> Step<'a> {
        let (reason, message) = match &pod.last_words {
            Some((container, words)) => {
                let Report { reason, message } = Report::parse(&self.quote(words));
                (reason, if reason == Reason::Halted { message } else { format!("{container}: {message}") })
            }
            None => (Reason::InstallerFailed, format!("the pod {} failed and left no message; see its log", pod.name)),
        };
        self.attempt_failed(member, target, reason, &message)
    }

    fn await_installer(&mut self, member: &mut Member<'a>, target: Revision, pod: &'a Pod, id: &InstallId) -> Step<'a> {
        if !member.node.ready {
            return Step::Installing(pod);
        }
        let stuck = pod.stuck.as_ref().map(|(reason, message)| self.quote(&format!("{reason}: {message}")));
        if self.clock.has_lasted(("installer", &pod.uid), self.policy.deadline) {
            let state = stuck.unwrap_or_else(|| format!("it is {:?}", pod.phase));
            let message = format!("the pod {} did not finish within {:?}: {state}", pod.name, self.policy.deadline);
            return self.attempt_failed(member, target, Reason::InstallerTimedOut, &message);
        }
        match (&pod.stuck, stuck) {
            (Some((reason, _)), Some(stuck)) if reason.contains("Image") => {
                member.wait_for("an image that cannot be pulled");
                let problem = Problem::new("ImagePullFailed", format!("{}: revision {target}: {stuck}", member.name));
                self.troubles.push((problem.on(member.name), Duration::ZERO));
            }
            _ => member.wait_for("its installer"),
        }
        self.wake_kubelet(member, id, pod.phase);
        Step::Installing(pod)
    }

    fn await_pod(
        &mut self,
        member: &mut Member<'a>,
        target: Revision,
        landed: Option<&Pod>,
        id: &InstallId,
    ) -> Step<'a> {
        if let Some((_, cause)) = landed.and_then(|mirror| mirror.fallback.as_ref()) {
            self.fail(member, target, Reason::OperandFailedFallback, cause);
            return Step::Due;
        }
        if !member.node.ready {
            return Step::Starting;
        }
        let wants_monitor = || self.latest.is_some_and(|latest| self.runs_monitor(latest));
        let is_monitored = !member.is_undoing() && landed.map_or_else(wants_monitor, |mirror| mirror.monitored);
        let verdict = member.monitor.filter(|monitor| monitor.install.as_ref() == Some(id) && monitor.initialized);
        if let Some(Report { reason: Reason::Halted, message }) =
            verdict.and_then(|monitor| monitor.last_words.as_ref()).map(|(_, words)| Report::parse(words))
        {
            self.fail(member, target, Reason::Halted, &message);
            return self.next_attempt(member, target);
        }
        let (is_ready, awaits_verdict) = (landed.is_some() && member.is_serving(), is_monitored && verdict.is_none());
        if is_ready && member.is_steady && !awaits_verdict {
            return self.finish(member, target);
        }

        let state = match (landed, member.mirror) {
            _ if is_ready && awaits_verdict => "the startup monitor's verdict",
            _ if is_ready => "its pod to stay Ready for the minimum time",
            (None, Some(_)) => "its old pod to stop",
            (None, None) => "its new pod to appear",
            (Some(_), _) => "its new pod to become Ready",
        };
        // The first seconds pass through all of these, and each would cost a write.
        let is_early =
            !self.clock.has_lasted(("early", member.name, &id.revision_uid, id.attempt), Duration::from_secs(3));
        member.wait_for(if is_early && !is_ready { "its new pod to become Ready" } else { state });
        self.wake_kubelet(member, id, Phase::Succeeded);

        let node_decides = is_monitored || self.latest.is_some_and(|latest| latest.ships_monitor);
        let limit = self.grace + self.policy.deadline + if node_decides { MONITOR_MARGIN } else { Duration::ZERO };
        let is_late = self.clock.has_lasted(("pod", member.name, &id.revision_uid, id.attempt), limit)
            && (!is_ready || awaits_verdict);
        let is_refused = landed.is_some_and(|mirror| mirror.phase == Phase::Failed) && !node_decides;
        if !is_late && !is_refused {
            return Step::Starting;
        }
        let what =
            if is_refused { "the kubelet refused the pod".into() } else { format!("waited {limit:?} for {state}") };
        let message = landed.and_then(Pod::complaint).map_or(what.clone(), |words| format!("{what}; {words}"));
        let is_left = (node_decides || self.policy.on_failure == OnFailure::Halt) && !member.is_undoing();
        self.attempt_failed(member, target, if is_left { Reason::Halted } else { Reason::OperandFailed }, &message)
    }

    pub(super) fn runs_monitor(&self, latest: &super::Latest) -> bool {
        !latest.ships_monitor && self.observed.desired.wants_monitor(&latest.pod)
    }

    fn finish(&mut self, member: &mut Member<'a>, target: Revision) -> Step<'a> {
        member.entry.current_revision = member.entry.current_revision.max(Some(target));
        member.entry.target_revision = None;
        let message = format!("{} runs revision {target}", member.name);
        self.events.push(Event::normal("NodeCurrentRevisionChanged", message).on(member.name));
        self.idle(member)
    }

    /// Deletes installers that are no longer wanted, and says whether the next one has to wait for any.
    fn clear_strays(&mut self, member: &mut Member<'a>) -> bool {
        let present = self.present_installer(member).map(|installer| installer.pod);
        let next =
            member.entry.target().or(self.latest.map(|latest| latest.number)).filter(|_| member.step != Step::Rest);
        let next = next.map(|revision| (revision, member.entry.attempt_at(revision)));
        let (mut must_wait, mut has_stray, mut later_has_ended) = (false, false, false);
        for Installer { revision, attempt, pod } in member.installers.iter().rev() {
            // One left by an earlier life of the node or the set holds the name, or would make the next refuse.
            let is_in_the_way = next.is_some_and(|next| (*revision, *attempt) >= next);
            if Some(*pod) != present && (is_in_the_way || !pod.is_finished()) {
                // library-go's installer takes no lock, and a kill could leave half a manifest.
                let is_foreign = pod.install.is_none();
                let is_late = self.clock.has_lasted(("stray", &pod.uid), self.policy.deadline);
                if !is_foreign || pod.phase != Phase::Running || is_late {
                    self.delete(pod);
                }
                must_wait |= is_foreign || is_in_the_way;
                has_stray |= !pod.is_finished() && (is_foreign || !later_has_ended);
                if member.step != Step::Skipped && (must_wait || has_stray) {
                    self.watch_ending(member, pod);
                }
            }
            later_has_ended |= pod.phase == Phase::Succeeded;
        }
        member.has_stray = has_stray;
        must_wait
    }

    fn watch_ending(&mut self, member: &Member, pod: &Pod) {
        let message = format!(
            "{}: the installer {} is no longer wanted but has not ended; check the node's kubelet",
            member.name, pod.name
        );
        self.troubles.push((Problem::new("InstallerStuck", message).on(member.name), self.policy.deadline));
    }
}
