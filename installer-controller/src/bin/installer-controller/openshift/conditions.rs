//! The rollout's health under library-go's condition types and event reasons.

use installer_api::Time;
use installer_api::event::Event;
use installer_controller::plan::{Health, Problem};
use installer_controller::{Condition, Resource, Status};

use super::Spec;

/// Each Degraded condition: its type, its reason when True and when False, and the problems that it takes.
/// The first takes all that no other does.
const DEGRADED: &[(&str, &str, &str, &[&str])] = &[
    ("InstallerControllerDegraded", "Error", "", &[]),
    (
        "NodeInstallerDegraded",
        "InstallerPodFailed",
        "",
        &["InstallerFailed", "InvalidManifest", "ManifestConflict", "Withdrawn", "FallbackFailed"],
    ),
    (
        "RevisionControllerDegraded",
        "SyncError",
        "AsExpected",
        &["InvalidSpec", "InvalidTemplate", "MissingInput", "NameTaken", "RevisionDeferred"],
    ),
    ("NodeControllerDegraded", "MasterNodesReady", "MasterNodesReady", &["NodeUnreachable", "NoNodesSelected"]),
    ("StaticPodsDegraded", "Error", "", &["PodUnavailable", "OperandFailed", "Halted"]),
    ("MissingStaticPodControllerDegraded", "SyncError", "AsExpected", &["OperandMissing"]),
    ("StaticPodFallbackRevisionDegraded", "OperandFailedFallback", "", &["OperandFailedFallback"]),
    ("InstallerPodPendingDegraded", "Pending", "", &["InstallerTimedOut", "InstallerStuck"]),
    ("InstallerPodContainerWaitingDegraded", "ErrImagePull", "", &["ImagePullFailed"]),
    ("GuardControllerDegraded", "SyncError", "AsExpected", &["GuardFailed"]),
    // These cannot happen here, but one that library-go left True must clear.
    ("InstallerPodNetworkingDegraded", "", "", &[]),
    ("BackingResourceControllerDegraded", "", "AsExpected", &[]),
    ("StartupMonitorPodDegraded", "", "", &[]),
    ("StartupMonitorPodContainerExcessiveRestartsDegraded", "", "", &[]),
];

/// Whether the planner decides when this condition holds, so that it needs no inertia of its own.
pub fn is_ours(kind: &str) -> bool {
    kind != "GuardControllerDegraded" && DEGRADED.iter().any(|(ours, ..)| *ours == kind)
}

/// Makes a planned status one that OpenShift's CRDs accept, and that changes no other controller's field.
pub fn write(
    resource: &Resource<Spec>,
    health: &Health,
    guard_trouble: Option<String>,
    status: &mut Status,
    now: Time,
) {
    (status.observed_generation, status.version) =
        (resource.status.observed_generation, resource.status.version.clone());
    (status.nodes, status.updated_nodes, status.available_nodes) = (None, None, None);
    for node in &mut status.node_statuses {
        (node.next_retry_time, node.waiting_for, node.not_ready) = (None, None, false);
    }
    if !resource.spec.is_managed() {
        return;
    }

    let guard_trouble = guard_trouble.map(|message| Problem::new("GuardFailed", message));
    let home = |problem: &Problem| {
        DEGRADED.iter().position(|(.., reasons)| reasons.contains(&problem.reason.as_str())).unwrap_or(0)
    };
    for (index, (kind, when_true, when_false, _)) in DEGRADED.iter().enumerate() {
        let condition = Health::degraded(
            kind,
            health.problems.iter().chain(&guard_trouble).filter(|problem| home(problem) == index),
        );
        let reason = if condition.is_true() { when_true } else { when_false };
        status.set_condition(Condition { reason: (*reason).into(), ..condition }, now);
    }

    let mut progressing = Condition { kind: "NodeInstallerProgressing".into(), ..health.progressing.clone() };
    let mut available = Condition { kind: "StaticPodsAvailable".into(), ..health.available.clone() };
    if available.is_true() {
        let active = status.node_statuses.iter().filter(|node| node.current().is_some()).count();
        let spread = progressing
            .message
            .split("; ")
            .filter(|part| part.contains(" revision ") && part.starts_with(|c: char| c.is_ascii_digit()));
        (available.reason, available.message) =
            (String::new(), format!("{active} nodes are active; {}", Vec::from_iter(spread).join("; ")));
    }
    if progressing.is_true() {
        progressing.reason.clear();
    }
    let has_overrides =
        resource.spec.unsupported_config_overrides.as_object().is_some_and(|overrides| !overrides.is_empty());
    let upgradeable = match has_overrides {
        true => ("UnsupportedConfigOverridesSet", "remove spec.unsupportedConfigOverrides before an upgrade"),
        false => ("NoUnsupportedConfigOverrides", ""),
    };
    let upgradeable =
        Condition::new("UnsupportedConfigOverridesUpgradeable", !has_overrides, upgradeable.0, upgradeable.1);
    [available, progressing, upgradeable].into_iter().for_each(|condition| status.set_condition(condition, now));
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
