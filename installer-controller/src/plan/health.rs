//! The conditions. A set's status and a ClusterOperator both come from here.

use std::collections::BTreeMap;

use installer_api::Revision;
use installer_api::report::Reason;
use installer_api::status::{Condition, Status};
use installer_api::text::some_of;

use super::member::{Member, Step};
use super::{Next, Now, Pass, Problem};

/// What a resource's conditions should say.
#[derive(Clone, Debug, PartialEq)]
pub struct Health {
    /// Whether the pod serves anywhere.
    pub available: Condition,
    /// Whether the latest inputs have yet to reach every node.
    pub progressing: Condition,
    /// What is wrong and has lasted long enough to count.
    pub problems: Vec<Problem>,
    /// Whether every node runs the latest inputs and is Ready. Only then may a version be claimed.
    pub settled: bool,
}

impl Health {
    /// A condition of this type that holds while there are `problems`.
    pub fn degraded<'a>(kind: &str, problems: impl IntoIterator<Item = &'a Problem>) -> Condition {
        let problems: Vec<&Problem> = problems.into_iter().collect();
        let messages: Vec<&str> = problems.iter().map(|problem| problem.message.as_str()).collect();
        let reason = problems.first().map_or("AsExpected", |problem| &problem.reason);
        Condition::new(kind, !problems.is_empty(), reason, some_of(&messages, "\n"))
    }

    /// Sets `Available`, `Progressing` and `Degraded`, and whichever of kstatus's two holds.
    pub fn write(&self, status: &mut Status, now: Now) {
        let degraded = Self::degraded("Degraded", &self.problems);
        let kstatus = match degraded.is_true() {
            true => Some(Condition { kind: "Stalled".into(), message: "see Degraded".into(), ..degraded.clone() }),
            false => (!self.settled).then(|| {
                Condition::new("Reconciling", true, "NotSettled", "not every node runs the latest inputs and is Ready")
            }),
        };
        let is_over = |kind: &str| {
            matches!(kind, "Stalled" | "Reconciling") && kstatus.as_ref().is_none_or(|holds| holds.kind != kind)
        };
        status.conditions.retain(|condition| !is_over(&condition.kind));
        for condition in [self.available.clone(), self.progressing.clone(), degraded].into_iter().chain(kstatus) {
            status.set_condition(Condition { observed_generation: status.observed_generation, ..condition }, now.wall);
        }
    }

    /// The health of a resource whose nodes or pods cannot be read: as it was, and degraded.
    pub(crate) fn blind(status: &Status, generation: Option<i64>, problem: Problem) -> Self {
        let stored = |kind: &str| {
            let unknown = Condition { status: "Unknown".into(), ..Condition::new(kind, false, &problem.reason, "") };
            Condition { kind: kind.into(), ..stored(status, kind).cloned().unwrap_or(unknown) }
        };
        Self {
            available: stored("Available"),
            progressing: match status.observed_generation.is_some_and(|observed| Some(observed) != generation) {
                true => Condition::new("Progressing", true, "Blocked", &problem.message),
                false => stored("Progressing"),
            },
            problems: vec![problem.clone()],
            settled: false,
        }
    }
}

/// `Available` or `Progressing` as last written, under our name or library-go's.
fn stored<'a>(status: &'a Status, kind: &str) -> Option<&'a Condition> {
    let prefix = if kind == "Available" { "StaticPods" } else { "NodeInstaller" };
    status.condition(kind).or_else(|| status.condition(&format!("{prefix}{kind}")))
}

impl Pass<'_> {
    pub(super) fn health(&mut self, members: &[Member]) -> Health {
        let was = |kind| stored(self.observed.status, kind).is_some_and(Condition::is_true);
        let number = self.latest.map(|latest| latest.number);
        let is_wanted =
            matches!(self.observed.revisions.next, Next::None) && self.latest.is_some_and(|latest| latest.is_release);
        let is_everywhere = is_wanted
            && !self.has_no_nodes
            && !members.is_empty()
            && self.joining == 0
            && members.iter().all(|member| member.entry.current() == number && !member.is_active());
        let is_running = |member: &Member| {
            member.is_serving()
                && !member.has_stray
                && member.mirror.zip(number).is_some_and(|(pod, number)| self.runs(pod, number))
        };
        let settled = is_everywhere && members.iter().all(is_running);

        let serving = members.iter().filter(|member| member.is_serving()).count();
        let is_our_restart = match members {
            [only] => {
                let is_on_time = only.entry.target().is_some_and(|target| {
                    only.open_failure(target)
                        .is_none_or(|reason| !reason.is_operand_failure() || reason == Reason::OperandFailedFallback)
                });
                matches!(only.step, Step::Installing(_) | Step::Starting)
                    && only.node.ready
                    && is_on_time
                    && was("Available")
            }
            _ => false,
        };
        let spread = spread(members, number);
        let available = match serving {
            0 if is_our_restart => Condition::new("Available", true, "Restarting", "the only pod is being replaced"),
            0 => Condition::new("Available", false, "ZeroNodesActive", "no node has a Ready pod"),
            _ => Condition::new("Available", true, "AsExpected", "the pod is Ready on at least one node"),
        };
        let progressing = match (settled || (is_everywhere && !was("Progressing")), self.holdup(members)) {
            (true, _) => Condition::new("Progressing", false, "AllNodesAtLatestRevision", spread),
            (false, None) => Condition::new("Progressing", true, "RollingOut", spread),
            (false, Some((reason, why))) => Condition::new("Progressing", true, reason, format!("{spread}; {why}")),
        };
        self.note_troubles(members);
        Health { available, progressing, problems: self.lasting_troubles(), settled }
    }

    /// Why the rollout is not moving, if it is not.
    fn holdup(&self, members: &[Member]) -> Option<(&'static str, String)> {
        let named = |pick: &dyn Fn(&Member) -> bool| {
            let names: Vec<&str> = members.iter().filter(|member| pick(member)).map(|member| member.name).collect();
            (!names.is_empty()).then(|| some_of(&names, ", "))
        };
        match &self.observed.revisions.next {
            _ if self.observed.deleting => Some(("Deleting", "the resource is being deleted".into())),
            _ if self.has_no_nodes => Some(("Blocked", "no node is selected".into())),
            Next::Refused(problem) => Some(("Blocked", problem.message.clone())),
            Next::Deferred(why) => Some(("Deferred", format!("the next revision waits: {why}"))),
            _ if self.policy.paused => Some(("Paused", "the rollout is paused".into())),
            Next::None if self.latest.is_some_and(|latest| !latest.is_release) => {
                Some(("AwaitingRelease", "the latest revision is not yet this release's".into()))
            }
            _ => named(&|member| !member.node.ready && member.step != Step::Skipped)
                .map(|names| {
                    (
                        "NodeUnreachable",
                        format!("waiting for {names} to be reachable; if the rest can spare one more pod, list it in skipUnreachableNodes"),
                    )
                })
                .or_else(|| {
                    named(&|member| member.step == Step::Skipped)
                        .map(|names| ("RollingOut", format!("going on without {names}")))
                })
                .or_else(|| {
                    named(&|member| !member.is_serving() && !member.is_active() && !member.is_new)
                        .map(|names| ("RollingOut", format!("the pod is not Ready on {names}")))
                }),
        }
    }
}

/// library-go's summary: `1 node is at revision 6; 2 nodes are at revision 7`.
fn spread(members: &[Member], latest: Option<Revision>) -> String {
    let mut counts = BTreeMap::<Revision, usize>::new();
    members.iter().for_each(|member| *counts.entry(member.entry.current().unwrap_or(0)).or_default() += 1);
    let mut parts: Vec<String> = counts
        .iter()
        .map(|(revision, count)| {
            format!("{count} {} at revision {revision}", if *count == 1 { "node is" } else { "nodes are" })
        })
        .collect();
    parts.extend(
        latest
            .filter(|latest| !counts.contains_key(latest))
            .map(|latest| format!("0 nodes have achieved new revision {latest}")),
    );
    if parts.is_empty() { "there are no nodes".into() } else { parts.join("; ") }
}
