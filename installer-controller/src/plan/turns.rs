//! Which nodes may go on, within the availability budget.

use std::cmp::Reverse;
use std::net::SocketAddr;
use std::time::Duration;

use installer_api::Revision;
use installer_api::order::{InstallId, Peers, Task};
use installer_api::report::Reason;
use installer_api::text::some_of;

use super::member::{Member, Step};
use super::status::DETAILED_NODES;
use super::{Action, Budget, Install, Latest, Pass, Problem};

/// Beyond the grace period: time for a manifest that an abandoned attempt wrote to show in its mirror pod.
const SETTLE_MARGIN: Duration = Duration::from_secs(30);

/// What a node takes from the budget.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    Nothing,
    /// It serves, but may not go on doing so: it has only just become Ready, or an attempt on it was cut short.
    Doubtful,
    /// It is down, or an installer may be taking it down.
    Down,
}

struct Ledger {
    limit: usize,
    claims: Vec<Claim>,
    down: usize,
    doubtful: usize,
    /// Nodes that are being changed, or hold their turn to be.
    busy: usize,
    /// Nodes whose entry has a target.
    targets: usize,
}

/// The nodes on which the latest revision's pod has failed. While there are any, no other is tried.
struct Halt<'a> {
    failed: Vec<&'a str>,
    /// False once they are all due again. They may then be waiting for a broken node, which must not wait for them.
    holds_repairs: bool,
}

impl Halt<'_> {
    /// The failed node that holds `member` back. One with no pod has nothing to lose.
    fn of(&self, member: &Member) -> Option<&str> {
        let has_a_stake = member.is_serving() || (member.mirror.is_some() && self.holds_repairs);
        self.failed.first().copied().filter(|_| has_a_stake && self.failed.binary_search(&member.name).is_err())
    }
}

impl Ledger {
    fn raise(&mut self, index: usize, claim: Claim) {
        let earlier = self.claims[index];
        if claim > earlier {
            self.doubtful =
                self.doubtful + usize::from(claim == Claim::Doubtful) - usize::from(earlier == Claim::Doubtful);
            self.down += usize::from(claim == Claim::Down);
            self.claims[index] = claim;
        }
    }

    /// Whether the others that claim `at_least` leave room for this node to go down.
    fn has_room(&self, index: usize, at_least: Claim) -> bool {
        let claimed = self.down + if at_least == Claim::Doubtful { self.doubtful } else { 0 };
        claimed - usize::from(self.claims[index] >= at_least) < self.limit
    }
}

impl<'a> Pass<'a> {
    pub(super) fn give_turns(&mut self, members: &mut [Member<'a>]) {
        let limit = self.policy.budget.of(members.len());
        let mut ledger = Ledger {
            limit,
            claims: vec![Claim::Nothing; members.len()],
            down: self.joining,
            doubtful: 0,
            busy: 0,
            targets: 0,
        };
        for (index, member) in members.iter().enumerate() {
            ledger.raise(index, self.claim(member));
            ledger.targets += usize::from(member.is_active());
            ledger.busy += usize::from(member.is_active() && (member.step != Step::Due || !member.node.ready));
        }
        let blockers =
            members.iter().filter(|member| !member.is_serving() && !member.is_active() && member.step != Step::Skipped);
        let blockers = some_of(&blockers.map(|member| member.name).collect::<Vec<_>>(), ", ");
        self.withdraw_installers(members, &mut ledger);
        let undoing = members.iter_mut().filter(|member| member.step == Step::Undo && member.node.ready);
        undoing.for_each(|member| self.undo(member));

        if let Some(latest) = self.latest {
            let halt = self.halt(members, latest.number);
            let mut queue: Vec<usize> = (0..members.len())
                .filter(|&index| members[index].step == Step::Due && members[index].node.ready)
                .collect();
            queue.sort_by_key(|&index| worst_first(&members[index]));
            for index in queue {
                let member = &mut members[index];
                if let Some(task) = self.offer_turn(member, latest, &mut ledger, index, &halt, &blockers) {
                    let peers = self.peers(members, index, limit);
                    self.install(&mut members[index], latest.number, task, peers);
                }
            }
        }
    }

    fn halt(&mut self, members: &mut [Member<'a>], latest: Revision) -> Halt<'a> {
        let mut halt = Halt { failed: Vec::new(), holds_repairs: false };
        for member in
            members.iter_mut().filter(|member| member.open_failure(latest).is_some_and(Reason::is_operand_failure))
        {
            halt.failed.push(member.name);
            halt.holds_repairs |=
                member.step != Step::Skipped && (member.step != Step::Due || !self.is_due(member, latest));
        }
        halt
    }

    /// Gives the node's task, if it may have a turn and begin now.
    fn offer_turn(
        &mut self,
        member: &mut Member<'a>,
        latest: &Latest,
        ledger: &mut Ledger,
        index: usize,
        halt: &Halt,
        blockers: &str,
    ) -> Option<Task> {
        if !self.may_start() {
            member.wait_for(if self.policy.paused { "the rollout to be resumed" } else { "the next revision" });
            return None;
        }
        let is_serving = member.is_serving();
        let has_slot = match self.policy.budget {
            Budget::Serial => ledger.busy == 0 && (member.is_active() || ledger.targets == 0),
            _ => ledger.busy < ledger.limit || self.is_first_install(member, latest.number),
        };
        let halted_by = halt.of(member);
        if !has_slot || halted_by.is_some() || (is_serving && !ledger.has_room(index, Claim::Down)) {
            ledger.targets -= usize::from(self.release(member, latest.number));
            if member.is_unsettled() && is_serving && halted_by.is_none() {
                ledger.raise(index, Claim::Doubtful);
            }
            // With many nodes each entry stays short, and the conditions name the blockers.
            member.wait_for(match halted_by {
                _ if ledger.claims.len() > DETAILED_NODES => "its turn".into(),
                Some(failed) => format!("a fix; revision {} failed on {failed}", latest.number),
                None if is_serving && !blockers.is_empty() => format!("{blockers} to be available"),
                None => "its turn".into(),
            });
            return None;
        }
        let is_clear = !is_serving || ledger.has_room(index, Claim::Doubtful);
        if member.is_new || (!is_clear && !member.is_active()) {
            member.wait_for(if member.is_new { "its turn" } else { "the other nodes to settle" });
            return None;
        }
        ledger.raise(index, Claim::Down);
        ledger.busy += 1;
        ledger.targets += usize::from(!member.is_active());
        self.take_turn(member, latest, is_clear)
    }

    fn claim(&mut self, member: &Member) -> Claim {
        let was_cut_short = member.step == Step::Due
            && (member.is_unsettled() || member.entry.current() >= self.latest.map(|latest| latest.number));
        let settling = ("settle", member.name, member.entry.last_failed_time, member.entry.target());
        match member.step {
            Step::Skipped => Claim::Nothing,
            _ if !member.is_serving() || member.has_stray => Claim::Down,
            Step::Undo | Step::Starting | Step::Halted => Claim::Down,
            // A withdrawn installer that has passed its last check will still write.
            Step::Clearing if member.is_active() => Claim::Down,
            // An installer is weighed once the rest is known.
            Step::Installing(_) | Step::Clearing => Claim::Doubtful,
            _ if !member.is_steady || member.is_active() => Claim::Doubtful,
            _ if was_cut_short && !self.clock.has_lasted(settling, self.grace + SETTLE_MARGIN) => Claim::Doubtful,
            Step::Rest | Step::Due => Claim::Nothing,
        }
    }

    /// An installer that would stop a healthy pod is withdrawn once other nodes have spent the budget.
    /// Its node keeps the turn until that pod is gone, since it may write until then.
    fn withdraw_installers(&mut self, members: &mut [Member<'a>], ledger: &mut Ledger) {
        for (index, member) in members.iter_mut().enumerate() {
            let Step::Installing(pod) = member.step else { continue };
            // A mirror pod can show an install before the installer's own status does.
            let is_yet_to_write =
                pod.install.is_some() && member.mirror.is_some_and(|mirror| mirror.install != pod.install);
            if member.is_serving() && is_yet_to_write && !member.is_undoing() && !ledger.has_room(index, Claim::Down) {
                self.delete(pod);
                member.wait_for("its withdrawn installer to end");
            } else {
                ledger.raise(index, Claim::Down);
            }
        }
        for (index, _) in
            members.iter().enumerate().filter(|(_, member)| member.is_active() && member.step != Step::Due)
        {
            ledger.raise(index, Claim::Down);
        }
    }

    /// Gives up a turn that cannot be used, so that a broken node can have it. Says whether there was one.
    fn release(&mut self, member: &mut Member, revision: Revision) -> bool {
        let was_active = member.is_active();
        // An attempt that was due may have had an installer, and that may have written.
        if was_active && self.is_due(member, revision) {
            self.fail(member, revision, Reason::Withdrawn, "it gave way to another node that is down");
        }
        if was_active {
            member.entry.target_revision = None;
        }
        was_active
    }

    /// Nodes that have never run the pod start together, or a new etcd would never form.
    fn is_first_install(&self, member: &Member, revision: Revision) -> bool {
        let is_ours = |id: &InstallId| self.observed.revisions.uids.values().any(|uid| *uid == id.revision_uid);
        let has_never_worked = match member.mirror {
            None => matches!(
                member.entry.failure_at(revision),
                None | Some(Reason::InstallerFailed | Reason::InstallerTimedOut | Reason::Withdrawn)
            ),
            Some(mirror) => {
                mirror.ready_since.is_none()
                    && mirror.fallback.is_none()
                    && mirror.install.as_ref().is_some_and(is_ours)
            }
        };
        member.entry.current().is_none() && has_never_worked
    }

    /// Makes the node the target, and gives its task if the attempt may begin now.
    fn take_turn(&mut self, member: &mut Member<'a>, latest: &Latest, is_clear: bool) -> Option<Task> {
        if !member.is_active() {
            if member.entry.current() >= Some(latest.number) {
                match member.mirror.and_then(|mirror| mirror.fallback.as_ref()) {
                    Some((_, cause)) => self.fail(member, latest.number, Reason::OperandFailedFallback, cause),
                    None => self.fail(
                        member,
                        latest.number,
                        Reason::OperandMissing,
                        "its pod is gone, or is not the one that was installed",
                    ),
                }
            }
            self.set_target(member, latest.number);
        }
        if !self.is_due(member, latest.number) {
            return None;
        }
        if !is_clear {
            member.wait_for("the other nodes to settle");
            return None;
        }
        if let Some(veto) = self.observed.vetoes.get(member.name) {
            member.wait_for(format!("the operator's check: {veto}"));
            let problem = Problem::new("NodeCheckFailed", format!("{}: {veto}", member.name)).on(member.name);
            self.troubles.push((problem, self.policy.deadline));
            return None;
        }
        let may_overlap = self.policy.budget != Budget::Serial && member.mirror.is_none();
        Some(if may_overlap && self.is_first_install(member, latest.number) {
            Task::FirstInstall
        } else {
            Task::Install
        })
    }

    fn undo(&mut self, member: &mut Member<'a>) {
        if let Some(target) = member.entry.target().filter(|target| self.is_due(member, *target)) {
            let task = Task::Restore(member.entry.last_failed_revision_errors.last().cloned().unwrap_or_default());
            self.install(member, target, task, None);
        }
    }

    fn peers(&self, members: &[Member], index: usize, limit: usize) -> Option<Peers> {
        let port = self.policy.peer_port.filter(|_| members[index].is_serving())?;
        let others = members.iter().filter(|other| other.name != members[index].name && other.step != Step::Skipped);
        let addresses = others.filter_map(|other| Some(SocketAddr::new(other.node.address?, port))).collect();
        Some(Peers { addresses, may_be_down: limit - 1 })
    }

    fn install(&mut self, member: &mut Member<'a>, revision: Revision, task: Task, peers: Option<Peers>) {
        let Some(revision_uid) = self.observed.revisions.uids.get(&revision).cloned() else { return };
        let latest = self.latest.filter(|_| !matches!(task, Task::Restore(_)));
        member.wait_for("its installer");
        member.step = Step::Starting;
        self.actions.push(Action::Install(Install {
            node: member.name.into(),
            revision,
            id: InstallId { revision_uid, attempt: member.entry.attempt_at(revision) },
            current: member.entry.current(),
            keep: self.kept_for(std::slice::from_ref(member)).map(Vec::from_iter),
            pull: latest.map(|latest| images_to_pull(member, latest)).unwrap_or_default(),
            monitor: latest.filter(|latest| self.runs_monitor(latest)).map(|_| self.grace + self.policy.deadline),
            peers,
            task,
        }));
    }
}

/// library-go's order: the node that has the turn, then those that are worst off, then the oldest.
fn worst_first(member: &Member) -> impl Ord + use<> {
    let pod_revision = member.mirror.and_then(|mirror| mirror.revision);
    let last_cut_short = member.entry.last_failed_time.filter(|_| member.is_unsettled());
    (
        !member.is_active(),
        member.is_serving(),
        Reverse(last_cut_short),
        member.mirror.is_some(),
        pod_revision == member.entry.current(),
        pod_revision,
        member.entry.current(),
    )
}

/// An image that the node is known to have costs nothing, unless the pod's own start would ask the registry.
fn images_to_pull(member: &Member, latest: &Latest) -> Vec<(String, String)> {
    let mut pull = Vec::new();
    for (_, container) in latest.pod.containers() {
        let image = container["image"].as_str().unwrap_or_default();
        let tag = image.rsplit('/').next().and_then(|name| name.split('@').next()?.split_once(':')).map(|(_, tag)| tag);
        let is_latest = tag.map_or(!image.contains('@'), |tag| tag == "latest");
        let policy = container["imagePullPolicy"].as_str().unwrap_or(if is_latest { "Always" } else { "IfNotPresent" });
        let is_there =
            member.node.images.contains(image) || member.mirror.is_some_and(|mirror| mirror.images.contains(image));
        if policy == "Always" || !is_there {
            pull.push((image.to_owned(), policy.to_owned()));
        }
    }
    pull.sort();
    pull.dedup();
    pull
}
