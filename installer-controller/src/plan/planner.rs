//! Runs the three steps of a plan, applies their results to the nodes' records, and collects what is to
//! be done.

use std::time::Duration;

use chrono::SubsecRound;
use installer_api::Revision;
use installer_api::resource::{Event, NodeStatus, Reason};
use installer_api::text::one_line;

use super::admit::admit;
use super::context::Context;
use super::gates::{Admission, BRIEF_START, Blocker, Gates, Slot};
use super::membership::{Departure, Membership};
use super::node_view::{NodeView, installers_on};
use super::observe::{observe, observe_leaving};
use super::phase::{Disruption, Failure, NodePhase, NodeRollout};
use super::record::{FailedRevision, NodeRecord};
use super::stale_installers::StaleInstallers;
use super::summarize::summarize;
use super::timer::{Deadline, Schedule, Timer};
use super::transition::{Observation, Transition};
use super::{
    Action, Next, NodeCheck, Now, Observed, Plan, Pod, PodPhase, Timers, Waiting, install,
    probation, prune, refusal, status, wake,
};

/// Added to the grace period: the time for a manifest that has been written to show in its mirror pod.
const MIRROR_POD_DELAY: Duration = Duration::from_secs(30);

/// Decides the next step of a rollout.
pub fn plan(observed: Observed, timers: &Timers, now: Now) -> Plan {
    let context = Context::new(observed, timers, now);
    let mut planner = Planner::new(&context);

    let membership = Membership::of(&context);
    let selection = membership.selection;
    let selected_count = membership.selected.len();
    let mut nodes = planner.observe_all(membership);

    planner.follow_fallback(&mut nodes);
    let gates = Gates::new(&nodes, selection, &context);
    let admissions = admit(&nodes, &gates);
    for (node, admission) in nodes.iter_mut().zip(&admissions) {
        planner.update_slot(node, admission);
    }

    let selected = &nodes[..selected_count];
    if let Next::Create(revision) = &observed.revisions.next
        && !selected.is_empty()
        && !selection.is_empty
    {
        planner
            .actions
            .push(Action::CreateRevision(revision.clone()));
    }
    for (node, admission) in nodes.iter().zip(&admissions) {
        planner.act_on(node, admission, selected, &gates);
        planner.schedule_for(node);
    }
    planner.actions.extend(prune::prune(&nodes, &context));

    let summary = summarize(&nodes, &admissions, &gates);
    for deadline in summary.deadlines.iter().chain(&gates.canary.soaks) {
        planner.schedule.add(deadline);
    }
    if let Some(probation) = &context.trust.probation_timer {
        planner.schedule.keep_running(probation);
    }
    if let Some(time_left) = context.trust.probation_left {
        planner.schedule.wake_in(time_left);
    }
    if let Some(through) = context
        .policy
        .retry_through
        .filter(|through| *through > now.wall)
    {
        planner.schedule.wake_at(through);
    }
    for key in summary.degraded {
        planner.schedule.remember_degraded(key);
    }
    Plan {
        status: status::status(&nodes, &admissions, &summary.health, &gates),
        health: summary.health,
        actions: planner.actions,
        node_checks: planner.node_checks,
        events: planner.events,
        failures: planner.failures,
        timers: planner.schedule.timers,
        wake_after: planner.schedule.wake_after,
    }
}

/// The output of a plan, while it is being collected. No decision reads it.
struct Planner<'c, 'a> {
    context: &'c Context<'a>,
    actions: Vec<Action>,
    node_checks: Vec<NodeCheck>,
    events: Vec<Event>,
    failures: Vec<Reason>,
    schedule: Schedule,
}

impl<'c, 'a> Planner<'c, 'a> {
    fn new(context: &'c Context<'a>) -> Self {
        Self {
            context,
            actions: Vec::new(),
            node_checks: Vec::new(),
            events: Vec::new(),
            failures: Vec::new(),
            schedule: Schedule::new(context.clock.now),
        }
    }

    /// Returns the selected nodes, followed by those that are leaving.
    fn observe_all(&mut self, membership: Membership<'a>) -> Vec<NodeRollout<'a>> {
        for (name, departure) in membership.departed {
            self.drop_node(name, departure);
        }
        for uninstaller in membership.obsolete_uninstallers {
            self.actions.extend(Action::delete(uninstaller));
        }
        let mut nodes = Vec::new();
        for (view, stored) in membership.selected {
            nodes.push(self.observe_selected(view, stored));
        }
        for (view, stored) in membership.leaving {
            let node = self.observe_leaving(view, stored);
            let is_left_alone =
                node.stale_installers.may_write.is_empty() && !node.may_be_rewritten();
            if matches!(node.phase, NodePhase::Orphaning) && is_left_alone {
                self.drop_node(node.name(), Departure::Orphaned);
            } else {
                nodes.push(node);
            }
        }
        nodes
    }

    /// Once one node has fallen back from a revision on probation, so must every other node that has it.
    fn follow_fallback(&mut self, nodes: &mut [NodeRollout<'a>]) {
        let (Some(fallbacks), Some(latest)) = (
            probation::fallbacks(nodes, self.context),
            self.context.latest_number(),
        ) else {
            return;
        };
        let failure = Failure::new(
            Reason::RollbackPending,
            format!("it failed on {}", fallbacks.first_node),
        );
        for node in nodes {
            if probation::must_follow(node, latest, &fallbacks, self.context) {
                self.record_failure(latest, failure.clone(), node.view.name, &mut node.record);
                node.phase = self.update_record(&node.view, &mut node.record, observe);
            }
        }
    }

    fn drop_node(&mut self, name: &str, departure: Departure) {
        self.events
            .push(Event::warning("MasterNodeRemoved", format!("{name} {departure}")).on(name));
        for installer in installers_on(name, self.context) {
            if !installer.pod.is_finished() {
                self.actions.extend(Action::delete(installer.pod));
            }
        }
    }

    fn observe_selected(
        &mut self,
        view: NodeView<'a>,
        stored: Option<&'a NodeStatus>,
    ) -> NodeRollout<'a> {
        if stored.is_none() {
            self.events.push(
                Event::normal("MasterNodeObserved", format!("{} is selected", view.name))
                    .on(view.name),
            );
        }
        let mut record = stored.map(NodeRecord::from).unwrap_or_default();
        record.is_removing = false;
        let mut phase = self.update_record(&view, &mut record, observe);
        let needs_installer = !matches!(phase, NodePhase::Idle | NodePhase::PodMissing { .. });
        let stale_installers = StaleInstallers::find(&view, &record, needs_installer, self.context);
        if !stale_installers.blocking.is_empty() {
            phase = phase.behind_stale_installer();
        }
        let mut node = NodeRollout {
            view,
            is_selected: true,
            record,
            stored,
            phase,
            stale_installers,
            abandoned_attempt: None,
        };
        node.abandoned_attempt = abandoned_attempt(&node, self.context);
        node
    }

    fn observe_leaving(&mut self, view: NodeView<'a>, stored: &'a NodeStatus) -> NodeRollout<'a> {
        let mut record = NodeRecord::from(stored);
        let phase = self.update_record(&view, &mut record, observe_leaving);
        // A removal that does not work must not hold up the other nodes, so it queues again.
        if let NodePhase::Uninstalling {
            uninstaller,
            deadline,
        } = &phase
            && (uninstaller.phase == PodPhase::Failed || deadline.has_passed())
        {
            record.is_removing = false;
        }
        let stale_installers = StaleInstallers::all_unfinished(&view);
        let mut node = NodeRollout {
            view,
            is_selected: false,
            record,
            stored: Some(stored),
            phase,
            stale_installers,
            abandoned_attempt: None,
        };
        node.abandoned_attempt = abandoned_attempt(&node, self.context);
        node
    }

    /// Applies transitions until `observe` finds a phase. That ends, because each transition clears the
    /// target, raises it, lowers the current revision or moves on to a later attempt, and only so many
    /// attempts have pods.
    fn update_record(
        &mut self,
        view: &NodeView<'a>,
        record: &mut NodeRecord,
        observe: fn(&NodeView<'a>, &NodeRecord, &Context) -> Observation<'a>,
    ) -> NodePhase<'a> {
        loop {
            match observe(view, record, self.context) {
                Observation::Phase(phase) => return phase,
                Observation::Transition(transition) => self.apply(transition, view.name, record),
            }
        }
    }

    /// Stores in the record what `admit` decided about the node's slot.
    fn update_slot(&mut self, node: &mut NodeRollout, admission: &Admission) {
        let slot = match admission {
            Admission::Granted => Slot::Hold,
            Admission::Blocked(blocker) => blocker.slot(node),
            Admission::NotRequested | Admission::Withdrawn => Slot::Unchanged,
        };
        let NodePhase::Pending {
            disruption,
            retry_time,
        } = &node.phase
        else {
            return;
        };
        let name = node.view.name;
        match (slot, node.record.target, disruption) {
            (Slot::Hold, _, Disruption::Removal) => node.record.is_removing = true,
            (Slot::Release, _, Disruption::Removal) => node.record.is_removing = false,
            (Slot::Hold, None, _) => {
                let Some(latest) = self.context.latest_number() else {
                    return;
                };
                if let Disruption::Reinstall { loss, .. } = disruption {
                    self.apply(
                        Transition::Failed(latest, loss.clone()),
                        name,
                        &mut node.record,
                    );
                }
                self.apply(Transition::Target(latest), name, &mut node.record);
            }
            (Slot::Release, Some(target), _) => {
                // An attempt that was due may have had an installer which the cache does not show yet.
                // Recording a failure gives the next attempt a new number, so that one is refused.
                let failure = Failure::new(
                    Reason::Withdrawn,
                    "it gave way to another node that is down",
                );
                let abandoned = retry_time.is_none().then_some((target, failure));
                self.apply(Transition::Released(abandoned), name, &mut node.record);
            }
            _ => {}
        }
    }

    fn apply(&mut self, transition: Transition, node: &str, record: &mut NodeRecord) {
        match transition {
            Transition::Target(revision) => {
                record.target = Some(revision);
                let message = format!("moving {node} to revision {revision}");
                self.events
                    .push(Event::normal("NodeTargetRevisionChanged", message).on(node));
            }
            Transition::Reverted(revision) => {
                record.current = revision;
                record.kept_manifest = None;
            }
            Transition::Succeeded {
                revision,
                kept_manifest,
            } => {
                record.current = record.current.max(Some(revision));
                record.target = None;
                let how = if kept_manifest.is_some() {
                    ", and needed no restart"
                } else {
                    ""
                };
                record.kept_manifest = kept_manifest;
                let message = format!("{node} runs revision {revision}{how}");
                self.events
                    .push(Event::normal("NodeCurrentRevisionChanged", message).on(node));
            }
            Transition::Failed(revision, failure) => {
                self.record_failure(revision, failure, node, record);
                // Such an install needed no slot, so its target is no claim to one.
                if record
                    .failed
                    .as_ref()
                    .is_some_and(FailedRevision::has_only_found_a_manifest)
                {
                    record.target = None;
                }
            }
            Transition::Released(abandoned) => {
                if let Some((revision, failure)) = abandoned {
                    self.record_failure(revision, failure, node, record);
                }
                record.target = None;
            }
        }
    }

    fn record_failure(
        &mut self,
        revision: Revision,
        failure: Failure,
        node: &str,
        record: &mut NodeRecord,
    ) {
        let Failure { reason, message } = failure;
        let message = one_line(&message, 800);
        let text = format!("revision {revision} on {node}: {message}");
        let event = match reason {
            Reason::Withdrawn | Reason::ManifestExists => Event::normal(reason.to_string(), text),
            Reason::InstallerFailed => Event::warning("InstallerPodFailed", text),
            _ => Event::warning(reason.to_string(), text),
        };
        self.events.push(event.on(node));
        self.failures.push(reason);
        record.add_failure(
            revision,
            reason,
            message,
            self.context.clock.now.wall.trunc_subsecs(3),
        );
    }

    fn act_on(
        &mut self,
        node: &NodeRollout,
        admission: &Admission,
        selected: &[NodeRollout],
        gates: &Gates,
    ) {
        for installer in &node.stale_installers.to_delete {
            self.actions.extend(Action::delete(installer));
        }
        match (admission, &node.phase) {
            (
                Admission::Granted,
                NodePhase::Pending {
                    disruption: Disruption::Removal,
                    ..
                },
            ) => {
                self.actions.push(Action::Uninstall(node.name().into()));
            }
            (Admission::Granted, _) => self
                .actions
                .extend(install::describe(node, selected, gates).map(Action::Install)),
            (Admission::Withdrawn, NodePhase::Installing { installer, .. }) => {
                self.actions.extend(Action::delete(installer))
            }
            (_, NodePhase::Installing { installer, .. }) if self.waits_for_old_image(installer) => {
                self.actions.extend(Action::delete(installer))
            }
            (Admission::Blocked(Blocker::OperatorCheck { check, .. }), _) => {
                self.await_check(check)
            }
            (
                _,
                NodePhase::Uninstalling {
                    uninstaller,
                    deadline,
                },
            ) if deadline.has_passed() => {
                self.actions.extend(Action::delete(uninstaller));
            }
            _ => {
                let schedule = &mut self.schedule;
                self.actions
                    .extend(wake::schedule_wakes(node, self.context, schedule));
                self.actions
                    .extend(refusal::schedule_search(node, self.context, schedule));
            }
        }
    }

    /// Whether the controller has been given another image since it created an installer that cannot be pulled.
    fn waits_for_old_image(&self, installer: &Pod) -> bool {
        let image = self.context.observed.installer_image;
        installer
            .waiting
            .as_ref()
            .is_some_and(Waiting::is_image_error)
            && image.is_some()
            && image != installer.installer_image.as_deref()
    }

    fn await_check(&mut self, check: &NodeCheck) {
        let answer = self
            .context
            .observed
            .node_checks
            .and_then(|answers| answers.get(check));
        if let Some(time_left) =
            answer.and_then(|answer| answer.time_left(self.context.clock.now.monotonic))
        {
            self.schedule.wake_in(time_left);
        }
        self.node_checks.push(check.clone());
    }

    fn schedule_for(&mut self, node: &NodeRollout) {
        for deadline in node.deadlines() {
            self.schedule.add(deadline);
        }
        self.schedule
            .remember_pod(node.name(), node.view.history.clone());
        if let Some(deadline) = probation::deadline(&node.view, &node.record, self.context) {
            self.schedule.add(&deadline);
        }
        if let Some(time_left) = node.view.time_to_crash_loop.filter(|left| !left.is_zero()) {
            self.schedule.wake_in(time_left);
        }
        if let Some(time) = node.retry_time() {
            self.schedule.wake_at(time);
        }
        if let NodePhase::Starting { deadline, .. } = &node.phase
            && deadline.elapsed < BRIEF_START
        {
            self.schedule.wake_in(BRIEF_START - deadline.elapsed);
        }
    }
}

/// For a node that looks healthy but whose last attempt did not finish: the time within which a
/// manifest from that attempt would show.
fn abandoned_attempt(node: &NodeRollout, context: &Context) -> Option<Deadline> {
    let was_abandoned = if node.is_selected {
        let is_reinstall = matches!(
            node.phase,
            NodePhase::Pending {
                disruption: Disruption::Reinstall { .. },
                ..
            }
        );
        // An attempt that ended in a fallback has had all its effect.
        let has_fallen_back = node
            .record
            .failed
            .as_ref()
            .is_some_and(|failed| failed.reason() == Reason::OperandFailedFallback);
        let is_unfinished = node.record.has_unfinished_attempt() && !has_fallen_back;
        node.is_queued() && !node.holds_slot() && (is_unfinished || is_reinstall)
    } else {
        node.record.has_unfinished_attempt()
    };
    if !was_abandoned || !node.view.is_ready() || !node.stale_installers.may_write.is_empty() {
        return None;
    }
    let failed_at = node.record.failed.as_ref().and_then(|failed| failed.time);
    let timer = Timer::AbandonedAttempt {
        node: node.name().into(),
        failed_at,
    };
    Some(
        context
            .clock
            .deadline(timer, node.view.grace_period() + MIRROR_POD_DELAY),
    )
}
