//! The rollout's health under library-go's condition types and event reasons.

use installer_api::Time;

use super::spec::Spec;
use crate::plan::{Health, Problem, RevisionCounts};
use crate::{Condition, Event, Resource, Status};

/// Each Degraded condition: its type, its reason when True and when False, and the problems that it takes.
/// The first takes all that no other does.
const DEGRADED: &[(&str, &str, &str, &[&str])] = &[
    ("InstallerControllerDegraded", "Error", "", &[]),
    (
        "NodeInstallerDegraded",
        "InstallerPodFailed",
        "",
        &[
            "InstallerFailed",
            "InvalidManifest",
            "ManifestConflict",
            "Withdrawn",
            "FallbackFailed",
        ],
    ),
    (
        "RevisionControllerDegraded",
        "SyncError",
        "AsExpected",
        &[
            "InvalidSpec",
            "InvalidTemplate",
            "MissingInput",
            "NameTaken",
            "RevisionDeferred",
            "UnreadableInput",
        ],
    ),
    (
        "NodeControllerDegraded",
        "MasterNodesReady",
        "MasterNodesReady",
        &["NodeUnreachable", "NoNodesSelected"],
    ),
    (
        "StaticPodsDegraded",
        "Error",
        "",
        &[
            "PodUnavailable",
            "OperandFailed",
            "RollbackPending",
            "Halted",
            "RevisionFailed",
        ],
    ),
    (
        "MissingStaticPodControllerDegraded",
        "SyncError",
        "AsExpected",
        &["OperandMissing"],
    ),
    (
        "StaticPodFallbackRevisionDegraded",
        "OperandFailedFallback",
        "",
        &["OperandFailedFallback"],
    ),
    (
        "InstallerPodPendingDegraded",
        "Pending",
        "",
        &["InstallerTimedOut", "InstallerStuck"],
    ),
    (
        "InstallerPodContainerWaitingDegraded",
        "ErrImagePull",
        "",
        &["ImagePullFailed"],
    ),
    (
        "GuardControllerDegraded",
        "SyncError",
        "AsExpected",
        &["GuardFailed"],
    ),
    // These cannot happen here, but one that library-go left True must clear.
    ("InstallerPodNetworkingDegraded", "", "", &[]),
    ("BackingResourceControllerDegraded", "", "AsExpected", &[]),
    ("StartupMonitorPodDegraded", "", "", &[]),
    (
        "StartupMonitorPodContainerExcessiveRestartsDegraded",
        "",
        "",
        &[],
    ),
];

/// Whether the planner has already waited before it set this condition, so that it needs no further delay.
pub fn is_ours(kind: &str) -> bool {
    kind != "GuardControllerDegraded" && DEGRADED.iter().any(|(ours, ..)| *ours == kind)
}

/// Makes a planned status one that OpenShift's CRDs accept, and that changes no other controller's field.
pub fn write(
    resource: &Resource<Spec>,
    health: &Health,
    guard_error: Option<String>,
    status: &mut Status,
    now: Time,
) {
    status.observed_generation = resource.status.observed_generation;
    status.version = resource.status.version.clone();
    status.nodes = None;
    status.updated_nodes = None;
    status.available_nodes = None;
    status.revision_statuses.clear();
    status.stable_revision = None;
    status.controller_lease = None;
    for node in &mut status.node_statuses {
        node.next_retry_time = None;
        node.waiting_for = None;
        node.not_ready = false;
        // The CRDs refuse a revision that goes down, as it does after a late rollback. The planner sees
        // that rollback in the node's pod.
        if let Some(stored) = resource.status.node(&node.node_name) {
            node.current_revision = node.current_revision.max(stored.current_revision);
        }
    }
    if !resource.spec.is_managed() {
        return;
    }

    let guard_error = guard_error.map(|message| Problem::new("GuardFailed", message));
    let condition_index = |problem: &Problem| {
        DEGRADED
            .iter()
            .position(|(.., reasons)| reasons.contains(&problem.reason.as_str()))
            .unwrap_or(0)
    };
    for (index, (kind, when_true, when_false, _)) in DEGRADED.iter().enumerate() {
        let condition = Health::degraded(
            kind,
            health
                .problems
                .iter()
                .chain(&guard_error)
                .filter(|problem| condition_index(problem) == index),
        );
        let reason = if condition.is_true() {
            when_true
        } else {
            when_false
        };
        status.set_condition(
            Condition {
                reason: (*reason).into(),
                ..condition
            },
            now,
        );
    }

    let mut progressing = Condition {
        kind: "NodeInstallerProgressing".into(),
        ..health.progressing.clone()
    };
    let mut available = Condition {
        kind: "StaticPodsAvailable".into(),
        ..health.available.clone()
    };
    if available.is_true() {
        let active = status
            .node_statuses
            .iter()
            .filter(|node| node.current().is_some())
            .count();
        let counts = RevisionCounts::new(
            status.node_statuses.iter().map(|node| node.current()),
            status.latest(),
        );
        available.reason.clear();
        available.message = format!("{active} nodes are active; {counts}");
    }
    if progressing.is_true() {
        progressing.reason.clear();
    }
    let has_overrides = resource
        .spec
        .unsupported_config_overrides
        .as_object()
        .is_some_and(|overrides| !overrides.is_empty());
    let (reason, message) = if has_overrides {
        (
            "UnsupportedConfigOverridesSet",
            "remove spec.unsupportedConfigOverrides before an upgrade",
        )
    } else {
        ("NoUnsupportedConfigOverrides", "")
    };
    let upgradeable = Condition::new(
        "UnsupportedConfigOverridesUpgradeable",
        !has_overrides,
        reason,
        message,
    );
    for condition in [available, progressing, upgradeable] {
        status.set_condition(condition, now);
    }
}

pub fn rename_event(event: &mut Event) {
    event.reason = match event.reason.as_str() {
        "MissingInput" => "RequiredInstallerResourcesMissing",
        "OperandMissing" => "MissingStaticPod",
        "NodeUnreachable" => "MasterNodesReadyChanged",
        "InvalidManifest" | "ManifestConflict" | "InstallerTimedOut" => "InstallerPodFailed",
        _ => return,
    }
    .into();
}
