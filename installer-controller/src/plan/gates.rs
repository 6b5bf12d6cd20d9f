//! Why a node waits.
//!
//! A node that needs a disruption must pass every gate in that disruption's list, in order. The first
//! gate that it fails gives a [`Blocker`], whose text is the node's `waitingFor`.
//!
//! To add a gate, write its function, put it in a list, and give [`Blocker`] a variant. The variant
//! needs its text, and an arm in [`Blocker::slot`] that says whether the node keeps its place meanwhile.

use std::fmt;
use std::time::Duration;

use installer_api::protocol::RenderError;
use installer_api::resource::Reason;
use installer_api::text::join_first_few;
use installer_api::{Revision, Time};

use super::budget::DisruptionBudget;
use super::canary::Canary;
use super::context::Context;
use super::membership::Selection;
use super::phase::{Disruption, NodePhase, NodeRollout, StartStep};
use super::record::NodeRecord;
use super::revision_failure::RevisionFailure;
use super::{NodeCheck, PodPhase};

type Gate = fn(&Candidate) -> Result<(), Blocker>;

const INSTALL_GATES: &[Gate] = &[
    node_is_selected,
    node_is_reachable,
    rollout_is_not_paused,
    latest_revision_is_wanted,
    node_has_values,
    node_has_a_manifest,
    revision_has_not_failed,
    budget_has_room,
    slot_is_free,
    canary_has_passed,
    node_has_an_entry,
    other_nodes_are_confirmed,
    loss_is_recorded,
    backoff_has_ended,
    operator_approves,
];

/// Nothing is stopped.
const ADOPTION_GATES: &[Gate] = &[
    node_is_selected,
    node_is_reachable,
    rollout_is_not_paused,
    latest_revision_is_wanted,
    node_has_values,
    node_has_an_entry,
];

/// The node is down already, and holds its slot.
const ROLLBACK_GATES: &[Gate] = &[node_is_reachable, backoff_has_ended];

const PROBATION_ROLLBACK_GATES: &[Gate] = &[
    node_is_reachable,
    budget_has_room,
    slot_is_free,
    other_nodes_are_confirmed,
    backoff_has_ended,
    operator_approves_if_ready,
];

const REMOVAL_GATES: &[Gate] = &[
    node_is_reachable,
    rollout_is_not_paused,
    budget_has_room,
    slot_is_free,
    other_nodes_are_confirmed,
];

/// What `admit` decided for one node.
#[derive(Clone, Debug, PartialEq)]
pub enum Admission {
    /// The node asked for nothing.
    NotRequested,
    /// The disruption that it is pending for starts now.
    Granted,
    Blocked(Blocker),
    /// Its installer is to be deleted, because other nodes have gone down since it was created.
    Withdrawn,
}

/// Why a node may not be disrupted yet.
#[derive(Clone, Debug, PartialEq)]
pub enum Blocker {
    /// The selector matches no node. The nodes that it did match keep their entries, and get nothing.
    NotSelected,
    NodeUnreachable,
    Paused,
    /// The latest revision is about to be replaced, or the spec is invalid.
    RevisionOutdated,
    /// This variable has no value for the node.
    NoValue {
        variable: String,
    },
    /// The pod may only replace a manifest, and the node shows none.
    NoManifest,
    /// The pod of this revision has failed on another node.
    RevisionFailed {
        revision: Revision,
        node: String,
    },
    /// The pod on this node has yet to stay Ready for the soak time.
    Canary {
        node: String,
        soak: Duration,
        /// Until it has, it may itself be waiting for this node's slot.
        has_started: bool,
    },
    /// Stopping this node's pod would exceed `maxUnavailable`. It names the nodes that are down
    /// for reasons of their own, if any.
    BudgetExhausted {
        unavailable: Option<String>,
    },
    /// Other nodes are being changed.
    NoSlot,
    /// The node has just been selected. OpenShift's CRDs refuse a new entry that already has a target.
    NoEntry,
    /// Other nodes are Ready, but may not stay so.
    Unconfirmed,
    /// The node has lost its pod. That is recorded as a failure first, so that the backoff applies.
    LossNotRecorded,
    Backoff {
        until: Time,
    },
    /// The operator's `before_node` hook has yet to approve. It has the hook's last denial, if any.
    OperatorCheck {
        check: NodeCheck,
        denial: Option<String>,
    },
}

/// What happens to the slot of a node that is blocked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    /// The node takes or keeps a slot, so that no other node starts before it.
    Hold,
    /// The node gives its slot up, so that a broken node can be repaired.
    Release,
    Unchanged,
}

impl Blocker {
    pub fn slot(&self, node: &NodeRollout) -> Slot {
        match self {
            Self::NodeUnreachable
            | Self::Paused
            | Self::RevisionOutdated
            | Self::Canary {
                has_started: true, ..
            }
            | Self::NoEntry => Slot::Unchanged,
            Self::NotSelected
            | Self::NoValue { .. }
            | Self::NoManifest
            | Self::Canary { .. }
            | Self::RevisionFailed { .. }
            | Self::BudgetExhausted { .. }
            | Self::NoSlot => Slot::Release,
            Self::Unconfirmed if !node.holds_slot() => Slot::Unchanged,
            Self::Unconfirmed
            | Self::LossNotRecorded
            | Self::Backoff { .. }
            | Self::OperatorCheck { .. } => Slot::Hold,
        }
    }
}

impl fmt::Display for Blocker {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotSelected => formatter.write_str("the node to be selected again"),
            Self::Canary { node, soak, .. } => {
                write!(formatter, "the canary on {node} to stay Ready for {soak:?}")
            }
            Self::NoValue { variable } => write!(formatter, "a value for {variable}"),
            Self::NoManifest => formatter.write_str("a manifest to replace"),
            Self::NodeUnreachable => formatter.write_str("the node to be reachable"),
            Self::Paused => formatter.write_str("the rollout to be resumed"),
            Self::RevisionOutdated => formatter.write_str("the next revision"),
            Self::RevisionFailed { revision, node } => {
                write!(formatter, "a fix; revision {revision} failed on {node}")
            }
            Self::BudgetExhausted {
                unavailable: Some(names),
            } => write!(formatter, "{names} to be available"),
            Self::BudgetExhausted { .. } | Self::NoSlot | Self::NoEntry => {
                formatter.write_str("a free slot")
            }
            Self::Unconfirmed => formatter.write_str("the other nodes to stay Ready"),
            Self::LossNotRecorded | Self::Backoff { .. } => formatter.write_str("its next retry"),
            Self::OperatorCheck { denial: None, .. } => formatter.write_str("the operator's check"),
            Self::OperatorCheck {
                denial: Some(denial),
                ..
            } => write!(formatter, "the operator's check: {denial}"),
        }
    }
}

/// A pod passes through the first steps of its start within this time. Naming each would cost a write.
pub const BRIEF_START: Duration = Duration::from_secs(3);

/// The node's `waitingFor`: its blocker while it is pending, and otherwise what its phase waits for.
///
/// A large set's text `is_brief` and names no other node, since the conditions name those once.
pub fn waiting_for(node: &NodeRollout, admission: &Admission, is_brief: bool) -> Option<String> {
    let text = match (admission, &node.phase) {
        (Admission::Blocked(Blocker::RevisionFailed { .. }), _) if is_brief => "a fix",
        (Admission::Blocked(Blocker::Canary { .. }), _) if is_brief => "the canary",
        (Admission::Blocked(Blocker::BudgetExhausted { .. }), _) if is_brief => "a free slot",
        (Admission::Blocked(blocker), _) => return Some(blocker.to_string()),
        (_, NodePhase::Idle) => return None,
        (_, NodePhase::Skipped) => "the node to return; it is skipped",
        _ if !node.view.is_reachable() => "the node to be reachable",
        (_, NodePhase::Unreachable) => "the node to be reachable",
        (_, NodePhase::Uninstalling { uninstaller, .. })
            if uninstaller.phase == PodPhase::Succeeded =>
        {
            "its original pod to be available"
        }
        (
            _,
            NodePhase::Pending {
                disruption: Disruption::Removal,
                ..
            }
            | NodePhase::Uninstalling { .. },
        ) => "its uninstaller",
        (Admission::Withdrawn, _) | (_, NodePhase::InstallerTerminating { .. }) => {
            "its withdrawn installer to end"
        }
        (_, NodePhase::PodMissing { .. }) => {
            "its installed pod to come back, or the deadline to install it again"
        }
        (_, NodePhase::AwaitingStaleInstaller { .. } | NodePhase::Orphaning) => {
            "an earlier installer to end"
        }
        (_, NodePhase::Installing { installer, .. })
            if installer
                .waiting
                .as_ref()
                .is_some_and(|waiting| waiting.is_image_error()) =>
        {
            "an image that cannot be pulled"
        }
        (_, NodePhase::Pending { .. } | NodePhase::Installing { .. }) => "its installer",
        (
            _,
            NodePhase::Starting {
                step: StartStep::OldPodToStop | StartStep::NewPodToAppear,
                deadline,
                ..
            },
        ) if deadline.elapsed < BRIEF_START => {
            return Some(StartStep::Readiness.to_string());
        }
        (_, NodePhase::Starting { step, .. }) => return Some(step.to_string()),
        (_, NodePhase::Halted { .. }) => "a new revision, or its halted pod to become Ready",
        (_, NodePhase::RevisionMissing(target)) => {
            return Some(format!("a revision to replace {target}, which is gone"));
        }
    };
    Some(text.into())
}

/// What the gates know about the rollout as a whole.
pub struct Gates<'a> {
    pub context: &'a Context<'a>,
    pub selection: Selection,
    pub revision_failure: Option<RevisionFailure>,
    pub canary: Canary,
    /// The names of the selected nodes that are down, and are not being changed.
    unavailable: Option<String>,
}

impl<'a> Gates<'a> {
    pub fn new(nodes: &[NodeRollout], selection: Selection, context: &'a Context<'a>) -> Self {
        let is_down = |node: &&NodeRollout| {
            node.is_selected && !node.view.is_ready() && !node.holds_slot() && !node.is_skipped()
        };
        let names: Vec<&str> = nodes
            .iter()
            .filter(is_down)
            .map(NodeRollout::name)
            .collect();
        Self {
            context,
            selection,
            revision_failure: RevisionFailure::of_latest(nodes, context),
            canary: Canary::of_latest(nodes, context),
            unavailable: (!names.is_empty()).then(|| join_first_few(&names, ", ")),
        }
    }

    /// Whether the pod has never worked on this node. Such nodes start together, because the members
    /// of a new etcd become Ready only with each other.
    pub fn is_first_install(&self, node: &NodeRollout) -> bool {
        if !node.is_selected || node.record.current.is_some() {
            return false;
        }
        if let Some(mirror) = node.view.mirror {
            return node.view.has_pod_of_ours(self.context)
                && mirror.ready_since.is_none()
                && mirror.fallback.is_none();
        }
        // Any other failure shows that the node has a manifest, though it has no mirror pod.
        let failure = self
            .context
            .latest_number()
            .and_then(|latest| node.record.failure_at(latest));
        failure.is_none_or(|failed| {
            matches!(
                failed.reason(),
                Reason::InstallerFailed | Reason::InstallerTimedOut | Reason::Withdrawn
            )
        })
    }
}

/// A node that asks for a disruption, with what the gates need to decide.
pub struct Candidate<'c, 'a> {
    pub node: &'c NodeRollout<'a>,
    /// The node's index in `budget`.
    pub index: usize,
    pub disruption: &'c Disruption,
    pub budget: &'c DisruptionBudget,
    /// The node that has the latest revision first, or has been admitted for it in this plan.
    pub canary: Option<&'c str>,
    pub gates: &'c Gates<'c>,
}

impl Candidate<'_, '_> {
    pub fn pass_gates(&self) -> Result<(), Blocker> {
        let gates = match self.disruption {
            Disruption::Install
                if self
                    .node
                    .view
                    .awaits_adoption(&self.node.record, self.gates.context) =>
            {
                ADOPTION_GATES
            }
            Disruption::Install | Disruption::Reinstall { .. } => INSTALL_GATES,
            Disruption::Rollback => ROLLBACK_GATES,
            Disruption::ProbationRollback => PROBATION_ROLLBACK_GATES,
            Disruption::Removal => REMOVAL_GATES,
        };
        for gate in gates {
            gate(self)?;
        }
        Ok(())
    }
}

fn node_is_selected(Candidate { gates, .. }: &Candidate) -> Result<(), Blocker> {
    if gates.selection.is_empty {
        return Err(Blocker::NotSelected);
    }
    Ok(())
}

fn node_is_reachable(Candidate { node, .. }: &Candidate) -> Result<(), Blocker> {
    if !node.view.is_reachable() {
        return Err(Blocker::NodeUnreachable);
    }
    Ok(())
}

fn rollout_is_not_paused(Candidate { gates, .. }: &Candidate) -> Result<(), Blocker> {
    if gates.context.policy.paused {
        return Err(Blocker::Paused);
    }
    Ok(())
}

fn latest_revision_is_wanted(Candidate { gates, .. }: &Candidate) -> Result<(), Blocker> {
    if gates.context.is_latest_outdated() || gates.context.latest.is_none() {
        return Err(Blocker::RevisionOutdated);
    }
    Ok(())
}

fn node_has_values(Candidate { node, gates, .. }: &Candidate) -> Result<(), Blocker> {
    let values = gates
        .context
        .latest
        .map(|latest| latest.variables.values(node.name()));
    if let Some(Err(RenderError::NoValue(variable))) = values {
        return Err(Blocker::NoValue { variable });
    }
    Ok(())
}

/// A node that has had an installer may have a manifest and no mirror pod, so there the installer decides.
fn node_has_a_manifest(Candidate { node, gates, .. }: &Candidate) -> Result<(), Blocker> {
    let is_new = node.record == NodeRecord::default();
    if gates.context.policy.replace_only && is_new && node.view.mirror.is_none() {
        return Err(Blocker::NoManifest);
    }
    Ok(())
}

/// A revision that has failed does not spread. The one node on which it failed may try it again, and so
/// may a node with no pod, which has nothing to lose. If it failed on several, they wait for the admin.
fn revision_has_not_failed(Candidate { node, gates, .. }: &Candidate) -> Result<(), Blocker> {
    let Some(failure) = &gates.revision_failure else {
        return Ok(());
    };
    if let Some(failed) = node.record.unresolved_failure(failure.revision)
        && failed.pod.is_some()
        && (failure.is_on_one_node
            || gates.context.is_retry_requested(failed.time)
            || !node.view.is_ready())
    {
        return Ok(());
    }
    // A retry on the failed node may be waiting for this broken one, which must not wait for it in turn.
    let protects_broken_pod = node.view.mirror.is_some() && !failure.is_retry_due;
    if node.view.is_ready() || protects_broken_pod {
        return Err(Blocker::RevisionFailed {
            revision: failure.revision,
            node: failure.node.clone(),
        });
    }
    Ok(())
}

/// A node whose pod is down may always be repaired.
fn budget_has_room(
    Candidate {
        node,
        index,
        budget,
        gates,
        ..
    }: &Candidate,
) -> Result<(), Blocker> {
    if node.view.is_ready() && !budget.has_room_for(*index) {
        return Err(Blocker::BudgetExhausted {
            unavailable: gates.unavailable.clone(),
        });
    }
    Ok(())
}

fn slot_is_free(
    Candidate {
        node,
        disruption,
        budget,
        gates,
        ..
    }: &Candidate,
) -> Result<(), Blocker> {
    let is_urgent = matches!(disruption, Disruption::ProbationRollback) && !node.view.is_ready();
    if !budget.has_slot_for(node, is_urgent || gates.is_first_install(node)) {
        return Err(Blocker::NoSlot);
    }
    Ok(())
}

/// One working pod at most is replaced by a revision that has not passed its soak.
fn canary_has_passed(
    Candidate {
        node,
        canary,
        gates,
        ..
    }: &Candidate,
) -> Result<(), Blocker> {
    if let Some(canary) = canary
        && *canary != node.name()
        && !gates.canary.has_passed
        && node.view.is_ready()
    {
        return Err(Blocker::Canary {
            node: (*canary).into(),
            soak: gates.context.soak,
            has_started: gates.canary.node.is_some(),
        });
    }
    Ok(())
}

fn node_has_an_entry(Candidate { node, .. }: &Candidate) -> Result<(), Blocker> {
    if node.stored.is_none() {
        return Err(Blocker::NoEntry);
    }
    Ok(())
}

fn other_nodes_are_confirmed(
    Candidate {
        node,
        index,
        budget,
        ..
    }: &Candidate,
) -> Result<(), Blocker> {
    if node.view.is_ready() && !budget.has_confirmed_room_for(*index) {
        return Err(Blocker::Unconfirmed);
    }
    Ok(())
}

fn loss_is_recorded(Candidate { disruption, .. }: &Candidate) -> Result<(), Blocker> {
    if matches!(disruption, Disruption::Reinstall { .. }) {
        return Err(Blocker::LossNotRecorded);
    }
    Ok(())
}

fn backoff_has_ended(Candidate { node, .. }: &Candidate) -> Result<(), Blocker> {
    if let Some(until) = node.retry_time() {
        return Err(Blocker::Backoff { until });
    }
    Ok(())
}

fn operator_approves_if_ready(candidate: &Candidate) -> Result<(), Blocker> {
    if candidate.node.view.is_ready() {
        return operator_approves(candidate);
    }
    Ok(())
}

/// This comes last, so that the hook is asked only about an install that is otherwise ready to start.
fn operator_approves(Candidate { node, gates, .. }: &Candidate) -> Result<(), Blocker> {
    let context = gates.context;
    let (Some(answers), Some(revision)) = (context.observed.node_checks, context.latest_number())
    else {
        return Ok(());
    };
    let check = NodeCheck {
        node: node.name().into(),
        revision,
    };
    match answers.get(&check) {
        Some(answer)
            if answer.denial.is_none()
                && answer.time_left(context.clock.now.monotonic).is_some() =>
        {
            Ok(())
        }
        answer => Err(Blocker::OperatorCheck {
            denial: answer.and_then(|answer| answer.denial.clone()),
            check,
        }),
    }
}
