//! The third step of a plan: the resource's health.

use installer_api::resource::{Condition, Reason};
use installer_api::text::join_first_few;

use super::context::Context;
use super::degraded::DegradedKey;
use super::gates::{Admission, Blocker, Gates};
use super::health::{stored_available, stored_progressing};
use super::phase::{Disruption, NodePhase, NodeRollout};
use super::timer::{Deadline, Timer};
use super::{DegradedCause, Health, Next, Pod, PodPhase, Problem, RevisionCounts};

pub struct Summary {
    pub health: Health,
    /// The delay of each cause, whether or not it has passed.
    pub deadlines: Vec<Deadline>,
    /// The causes that made the resource Degraded.
    pub degraded: Vec<DegradedKey>,
}

pub fn summarize(nodes: &[NodeRollout], admissions: &[Admission], gates: &Gates) -> Summary {
    let context = gates.context;
    let selected: Vec<&NodeRollout> = nodes.iter().filter(|node| node.is_selected).collect();
    let is_rolled_out = is_rolled_out(&selected, gates);
    let settled = is_rolled_out && selected.iter().all(|node| runs_latest(node, context));
    let mut summary = Summary {
        health: Health {
            available: available(nodes, admissions, context),
            progressing: progressing(&selected, is_rolled_out, settled, gates),
            pinned: pinned(context),
            problems: Vec::new(),
            settled,
        },
        deadlines: Vec::new(),
        degraded: Vec::new(),
    };

    let mut causes = resource_causes(gates);
    causes.extend(selected.iter().filter_map(|node| node_cause(node, context)));
    causes.extend(
        nodes
            .iter()
            .zip(admissions)
            .filter_map(|(node, admission)| wait_cause(node, admission, context)),
    );
    for cause in causes {
        let key = cause.key();
        let deadline = context
            .clock
            .deadline(Timer::Degraded(key.clone()), cause.delay(context.policy));
        let problem = Problem::from(&cause);
        let was_degraded = context
            .clock
            .was_degraded(&key)
            .unwrap_or_else(|| is_stored(&problem, context));
        if deadline.has_passed() || was_degraded {
            summary.health.problems.push(problem);
            summary.degraded.push(key);
        }
        summary.deadlines.push(deadline);
    }
    summary
}

/// A controller that has just started has no timers, and must not clear what the last one reported.
fn is_stored(problem: &Problem, context: &Context) -> bool {
    // A node's cause may have taken another form since.
    let text = match &problem.node {
        Some(node) => format!("{node}: "),
        None => problem.message.clone(),
    };
    context.observed.status.conditions.iter().any(|condition| {
        let shows_it = condition.reason == problem.reason || condition.message.contains(&text);
        condition.is_true() && condition.kind.ends_with("Degraded") && shows_it
    })
}

/// Whether the latest revision is what is wanted, and every node has finished with it.
fn is_rolled_out(selected: &[&NodeRollout], gates: &Gates) -> bool {
    let context = gates.context;
    let Some(latest) = context.latest else {
        return false;
    };
    let has_every_node =
        !selected.is_empty() && !gates.selection.is_empty && gates.selection.joining == 0;
    matches!(context.observed.revisions.next, Next::None)
        && latest.is_release
        && gates.revision_failure.is_none()
        && has_every_node
        && selected
            .iter()
            .all(|node| node.record.current == Some(latest.number) && !node.holds_slot())
}

fn runs_latest(node: &NodeRollout, context: &Context) -> bool {
    node.view.is_ready()
        && node.stale_installers.may_write.is_empty()
        && context
            .latest_number()
            .is_some_and(|latest| node.view.runs(latest, &node.record, context))
}

fn pinned(context: &Context) -> Option<Condition> {
    let pinned = context
        .policy
        .pinned
        .filter(|_| context.observed.revisions.is_spec_hidden)?;
    let message = format!(
        "the template or an input differs from the pinned revision {pinned}, and is not rolled out; \
         `{}` ends the pin",
        context.layout.plugin_command("resume --follow-inputs")
    );
    Some(Condition::new("Pinned", true, "SpecIgnored", message))
}

fn available(nodes: &[NodeRollout], admissions: &[Admission], context: &Context) -> Condition {
    let selected: Vec<_> = nodes
        .iter()
        .zip(admissions)
        .filter(|(node, _)| node.is_selected)
        .collect();
    if selected.iter().any(|(node, _)| node.view.is_ready()) {
        return Condition::new(
            "Available",
            true,
            "AsExpected",
            "the pod is Ready on at least one node",
        );
    }
    if let [(only, admission)] = selected[..]
        && is_restarting(only, admission)
        && stored_available(context.observed.status).is_some_and(Condition::is_true)
    {
        return Condition::new(
            "Available",
            true,
            "Restarting",
            "the only pod is being replaced",
        );
    }
    Condition::new(
        "Available",
        false,
        "ZeroNodesActive",
        "no node has a Ready pod",
    )
}

/// Whether the node's pod is down only because it is being replaced, and has not missed its deadline.
fn is_restarting(node: &NodeRollout, admission: &Admission) -> bool {
    let is_under_way = *admission == Admission::Granted
        || matches!(
            node.phase,
            NodePhase::Installing { .. } | NodePhase::Starting { .. }
        );
    let failure = node
        .record
        .target
        .and_then(|target| node.record.failure_at(target));
    let is_late = failure.is_some_and(|failed| {
        matches!(
            failed.reason(),
            Reason::OperandFailed
                | Reason::RollbackPending
                | Reason::FallbackFailed
                | Reason::Halted
        )
    });
    is_under_way && !is_late
}

fn progressing(
    selected: &[&NodeRollout],
    is_rolled_out: bool,
    settled: bool,
    gates: &Gates,
) -> Condition {
    let context = gates.context;
    let counts = RevisionCounts::new(
        selected.iter().map(|node| node.record.current),
        context.latest_number(),
    );
    // A pod that goes down after a rollout has ended does not begin a new one.
    let had_ended = !stored_progressing(context.observed.status).is_some_and(Condition::is_true);
    if settled || (is_rolled_out && had_ended) {
        return Condition::new(
            "Progressing",
            false,
            "AllNodesAtLatestRevision",
            counts.to_string(),
        );
    }
    match why_not_advancing(selected, gates) {
        Some((reason, why)) => {
            Condition::new("Progressing", true, reason, format!("{counts}; {why}"))
        }
        None => Condition::new("Progressing", true, "RollingOut", counts.to_string()),
    }
}

/// The reason and the explanation for `Progressing`, if the rollout is not simply going on.
fn why_not_advancing(selected: &[&NodeRollout], gates: &Gates) -> Option<(&'static str, String)> {
    let context = gates.context;
    if context.policy.release.is_some() && !context.policy.paused {
        return Some((
            "Releasing",
            "the pods are being handed back to their nodes".into(),
        ));
    }
    if context.observed.deleting && context.policy.paused {
        return Some((
            "Paused",
            "the resource is deleted only once the rollout is resumed".into(),
        ));
    }
    if context.observed.deleting {
        return Some(("Deleting", "the resource is being deleted".into()));
    }
    if gates.selection.is_empty {
        return Some(("Blocked", "no node is selected".into()));
    }
    match &context.observed.revisions.next {
        Next::Refused(cause) => return Some(("Blocked", Problem::from(cause).message)),
        Next::Deferred(cause) => {
            return Some((
                "Deferred",
                format!("the next revision waits: {}", Problem::from(cause).message),
            ));
        }
        _ if context.policy.paused => return Some(("Paused", "the rollout is paused".into())),
        Next::RateLimited(inputs) => {
            let inputs: Vec<String> = inputs.iter().map(ToString::to_string).collect();
            let why = format!(
                "{} keeps changing, so the next revision waits",
                join_first_few(&inputs, ", ")
            );
            return Some(("BusyInput", why));
        }
        Next::None if context.latest.is_some_and(|latest| !latest.is_release) => {
            return Some((
                "AwaitingRelease",
                "the latest revision is not yet this release's".into(),
            ));
        }
        Next::None | Next::Create(_) | Next::Debouncing => {}
    }

    let names_of = |matches: fn(&NodeRollout) -> bool| {
        let names: Vec<&str> = selected
            .iter()
            .filter(|node| matches(node))
            .map(|node| node.name())
            .collect();
        (!names.is_empty()).then(|| join_first_few(&names, ", "))
    };
    if let Some(names) = names_of(|node| !node.view.is_reachable() && !node.is_skipped()) {
        let advice = "if the rest can spare one more pod, list it in skipUnreachableNodes";
        return Some((
            "NodeUnreachable",
            format!("waiting for {names} to be reachable; {advice}"),
        ));
    }
    if let Some(names) = names_of(|node| node.is_skipped()) {
        return Some(("RollingOut", format!("going on without {names}")));
    }
    let names =
        names_of(|node| !node.view.is_ready() && !node.holds_slot() && node.stored.is_some())?;
    Some(("RollingOut", format!("the pod is not Ready on {names}")))
}

/// What is wrong with the resource as a whole.
fn resource_causes(gates: &Gates) -> Vec<DegradedCause> {
    let observed = gates.context.observed;
    let mut causes = Vec::new();
    if gates.selection.is_empty && observed.desired.invalid.is_none() {
        let selectors: Vec<String> = observed
            .desired
            .selectors
            .iter()
            .map(ToString::to_string)
            .collect();
        causes.push(DegradedCause::NoNodesSelected {
            selector: selectors.join(" or "),
        });
    }
    match &observed.revisions.next {
        Next::Refused(cause) if !observed.deleting => causes.push(cause.clone()),
        Next::Deferred(cause) if observed.desired.policy.managed => causes.push(cause.clone()),
        _ => {}
    }
    causes.extend_from_slice(observed.errors);
    if let Some(failure) = &gates.revision_failure
        && failure.is_node_gone
        && !observed.deleting
    {
        causes.push(DegradedCause::RevisionFailed {
            revision: failure.revision,
            node: failure.node.clone(),
        });
    }
    causes
}

/// What is wrong with a selected node or its pod.
fn node_cause(rollout: &NodeRollout, context: &Context) -> Option<DegradedCause> {
    let NodeRollout {
        view,
        record,
        phase,
        ..
    } = rollout;
    let node = || view.name.to_owned();
    // A failed API server takes its kubelet's heartbeats with it, and must not wait as long as a node does.
    let has_pod_failure = context
        .latest_number()
        .is_some_and(|latest| rollout.has_pod_failure(latest));
    if !view.is_reachable() && !has_pod_failure {
        return Some(DegradedCause::NodeUnreachable { node: node() });
    }
    if let Some(revision) = record.target.or(context.latest_number())
        && let Some(failed) = record.unresolved_failure(revision)
    {
        return Some(DegradedCause::AttemptFailed {
            node: node(),
            revision,
            reason: failed.reason(),
            attempts: record.attempt_at(revision),
            messages: failed.messages(),
        });
    }
    // A pod is expected only on a node that has had one, and is not being changed.
    let (Some(revision), None) = (record.current, record.target) else {
        return None;
    };
    let Some(mirror) = view.mirror else {
        return Some(DegradedCause::PodMissing { node: node() });
    };
    if !view.is_ready() {
        return Some(DegradedCause::PodNotReady {
            node: node(),
            cause: mirror.failure_message(),
        });
    }
    if matches!(phase, NodePhase::Idle | NodePhase::PodMissing { .. })
        && !view.runs(revision, record, context)
    {
        return Some(DegradedCause::PodReplaced {
            node: node(),
            revision,
        });
    }
    None
}

/// What is wrong with the thing that a node waits for.
fn wait_cause(
    rollout: &NodeRollout,
    admission: &Admission,
    context: &Context,
) -> Option<DegradedCause> {
    let node = || rollout.name().to_owned();
    let stuck = |installer: &Pod| DegradedCause::InstallerStuck {
        node: node(),
        installer: installer.name.clone(),
    };
    match admission {
        Admission::Blocked(Blocker::OperatorCheck {
            denial: Some(denial),
            ..
        }) => {
            return Some(DegradedCause::NodeCheckFailed {
                node: node(),
                denial: denial.clone(),
            });
        }
        Admission::Blocked(Blocker::NoValue { variable }) => {
            return Some(DegradedCause::MissingValue {
                node: node(),
                variable: variable.clone(),
            });
        }
        Admission::Blocked(Blocker::NoManifest) => {
            return Some(DegradedCause::ManifestMissing { node: node() });
        }
        _ => {}
    }
    match &rollout.phase {
        NodePhase::Skipped => None,
        _ if !rollout.is_selected && !rollout.view.is_reachable() => {
            Some(DegradedCause::UninstallPending {
                node: node(),
                cause: "the node is unreachable".into(),
            })
        }
        NodePhase::Uninstalling { uninstaller, .. } if uninstaller.phase == PodPhase::Succeeded => {
            Some(DegradedCause::OriginalNotReady {
                node: node(),
                cause: rollout.view.explain("its original pod is not available"),
            })
        }
        NodePhase::Uninstalling { uninstaller, .. } => {
            let cause = uninstaller
                .failure_message()
                .unwrap_or_else(|| "it has not run".into());

            if uninstaller.phase == PodPhase::Failed {
                return Some(DegradedCause::UninstallFailed {
                    node: node(),
                    cause,
                });
            }
            Some(DegradedCause::UninstallPending {
                node: node(),
                cause,
            })
        }
        // Between two tries there is no uninstaller to say what is wrong.
        NodePhase::Pending {
            disruption: Disruption::Removal,
            ..
        } if context.clock.was_degraded(&DegradedKey::Removal(node())) == Some(true) => {
            Some(DegradedCause::UninstallFailed {
                node: node(),
                cause: "it will be tried again".into(),
            })
        }
        NodePhase::InstallerTerminating { installer } => Some(stuck(installer)),
        NodePhase::Installing {
            installer:
                Pod {
                    waiting: Some(waiting),
                    ..
                },
            ..
        } if waiting.is_image_error() => {
            let cause = waiting.to_string();
            Some(DegradedCause::ImagePullFailed {
                node: node(),
                revision: rollout.record.target?,
                cause,
            })
        }
        _ => rollout.stale_installers.first_awaited().map(stuck),
    }
}
