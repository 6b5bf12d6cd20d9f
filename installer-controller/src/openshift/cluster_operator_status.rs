//! What the ClusterOperator's status should be: the union of the operator resource's conditions, and
//! the versions.

use chrono::TimeDelta;
use installer_api::Time;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::conditions;
use super::spec::Spec;
use crate::{Condition, RolloutSnapshot, Status};

/// How long another controller's Degraded condition is ignored.
const INERTIA: TimeDelta = TimeDelta::minutes(2);
/// The key of `status.extension` that lists the releases that a later one has taken over from.
const SUPERSEDED: &str = "supersededVersions";
const MAX_SUPERSEDED: usize = 5;
/// The version entry for the release that is running, whether or not it has reached every node.
const RUNNING: &str = "raw-internal";
/// The version entry for the release that every node runs.
pub const ROLLED_OUT: &str = "operator";
/// Each condition of a ClusterOperator, with whether True is healthy.
const CONDITIONS: [(&str, bool); 5] = [
    ("Degraded", false),
    ("Progressing", false),
    ("Available", true),
    ("Upgradeable", true),
    ("EvaluationConditionsDetected", false),
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterOperatorStatus {
    pub conditions: Vec<Condition>,
    pub versions: Vec<OperandVersion>,
    pub related_objects: Vec<RelatedObject>,
    pub extension: Value,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OperandVersion {
    name: String,
    version: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RelatedObject {
    pub group: String,
    pub resource: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    pub name: String,
}

/// What this process would claim. An empty version is never written.
pub struct Release {
    pub operand: String,
    pub operator_version: String,
    pub operand_version: String,
    pub related_objects: Vec<RelatedObject>,
}

impl ClusterOperatorStatus {
    pub fn version(&self, name: &str) -> Option<&str> {
        self.versions
            .iter()
            .find(|entry| entry.name == name)
            .map(|entry| entry.version.as_str())
    }

    /// The status that follows this one. `is_rollback` says that this process has led for longer than a
    /// hand-over between two releases takes.
    pub fn next(
        &self,
        release: &Release,
        snapshot: &RolloutSnapshot<Spec>,
        is_rollback: bool,
        now: Time,
    ) -> Self {
        let mut next = self.clone();
        let is_managed = snapshot.resource.spec.is_managed();
        let mut superseded =
            Vec::<String>::deserialize(&self.extension[SUPERSEDED]).unwrap_or_default();
        if is_managed && (is_rollback || !superseded.contains(&release.operator_version)) {
            next.set_version(RUNNING, &release.operator_version);
            if snapshot.health.settled {
                next.set_version(ROLLED_OUT, &release.operator_version);
                next.set_version(&release.operand, &release.operand_version);
            }
            if let Some(earlier) = self.version(RUNNING)
                && !release.operator_version.is_empty()
            {
                superseded.insert(0, earlier.into());
            }
            superseded.retain(|version| *version != release.operator_version);
            superseded.truncate(MAX_SUPERSEDED);
        }
        next.extension = serde_json::json!({ SUPERSEDED: superseded });
        for object in &release.related_objects {
            if !next.related_objects.contains(object) {
                next.related_objects.push(object.clone());
            }
        }

        // Whichever release leads, an update lasts until the newest one's version has been claimed.
        let mut inputs = snapshot.status.conditions.clone();
        if let Some(running) = next.version(RUNNING)
            && next.version(ROLLED_OUT) != Some(running)
        {
            let message = format!("not every node runs {running} yet");
            inputs.push(Condition::new(
                "VersionUpgradeable",
                false,
                "UpdateInProgress",
                &message,
            ));
            inputs.push(Condition::new(
                "VersionProgressing",
                true,
                "UpdateInProgress",
                message,
            ));
        }
        let mut status = Status {
            conditions: next.conditions,
            ..Status::default()
        };
        for (kind, healthy) in CONDITIONS {
            let condition = if is_managed {
                union(kind, healthy, &inputs, status.is_condition_true(kind), now)
            } else {
                Condition::unknown(kind, "Unmanaged")
            };
            status.set_condition(condition, now);
        }
        Self {
            conditions: status.conditions,
            ..next
        }
    }

    fn set_version(&mut self, name: &str, version: &str) {
        if version.is_empty() {
            return;
        }
        match self.versions.iter_mut().find(|entry| entry.name == name) {
            Some(entry) => entry.version = version.into(),
            None => self.versions.push(OperandVersion {
                name: name.into(),
                version: version.into(),
            }),
        }
    }
}

/// When another controller's Degraded condition starts to count. `None` is a condition with no such delay.
pub fn inertia_ends(condition: &Condition) -> Option<Time> {
    if !condition.kind.ends_with("Degraded")
        || condition.status == "False"
        || conditions::is_ours(&condition.kind)
    {
        return None;
    }
    condition.last_transition_time?.checked_add_signed(INERTIA)
}

/// Merges the conditions whose type ends in `kind`, by library-go's rules.
fn union(kind: &str, healthy: bool, all: &[Condition], is_reported: bool, now: Time) -> Condition {
    let mut inputs: Vec<&Condition> = all
        .iter()
        .filter(|condition| condition.kind.ends_with(kind))
        .collect();
    if inputs.is_empty() {
        return Condition::unknown(kind, "NoData");
    }
    inputs.sort_by_key(|condition| &condition.kind);
    let healthy_status = if healthy { "True" } else { "False" };
    let unhealthy: Vec<&Condition> = inputs
        .iter()
        .copied()
        .filter(|condition| condition.status != healthy_status)
        .collect();
    let is_too_recent = |condition: &&Condition| {
        !is_reported && inertia_ends(condition).is_some_and(|end| now < end)
    };
    if unhealthy.iter().all(is_too_recent) {
        let message = join_messages(&inputs);
        return Condition::new(
            kind,
            healthy,
            "AsExpected",
            if message.is_empty() {
                "All is well"
            } else {
                &message
            },
        );
    }

    let mut reasons = Vec::new();
    for condition in &unhealthy {
        let source = condition.kind.strip_suffix(kind).unwrap_or_default();
        reasons.push(if condition.reason.is_empty() {
            source.to_owned()
        } else {
            format!("{source}_{}", condition.reason)
        });
    }
    reasons.sort();
    let mut merged = Condition::new(
        kind,
        !healthy,
        reasons.join("::"),
        join_messages(&unhealthy),
    );
    if unhealthy
        .iter()
        .all(|condition| condition.status == "Unknown")
    {
        merged.status = "Unknown".into();
    }
    merged
}

/// Each line of each message once, behind its condition's type.
fn join_messages(conditions: &[&Condition]) -> String {
    let mut lines = Vec::new();
    for condition in conditions {
        for line in condition.message.lines() {
            let line = format!("{}: {line}", condition.kind);
            if !lines.contains(&line) {
                lines.push(line);
            }
        }
    }
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Time = Time::UNIX_EPOCH;

    fn since_start(kind: &str, is_true: bool, reason: &str, message: &str) -> Condition {
        Condition {
            last_transition_time: Some(START),
            ..Condition::new(kind, is_true, reason, message)
        }
    }

    #[test]
    fn bad_inputs_are_merged_in_order_with_their_reasons() {
        let all = [
            since_start("BAvailable", false, "", "x\nx\ny"),
            since_start("AAvailable", false, "Down", "z"),
            since_start("CAvailable", true, "", "fine"),
        ];
        assert_eq!(
            union("Available", true, &all, true, START),
            Condition::new(
                "Available",
                false,
                "A_Down::B",
                "AAvailable: z\nBAvailable: x\nBAvailable: y"
            )
        );
        assert_eq!(
            union("Upgradeable", true, &all, false, START),
            Condition::unknown("Upgradeable", "NoData")
        );
        assert_eq!(
            union(
                "Available",
                true,
                &[Condition::unknown("AAvailable", "")],
                false,
                START
            )
            .status,
            "Unknown"
        );
    }

    #[test]
    fn another_controllers_problem_counts_after_two_minutes_and_ours_at_once() {
        let degraded = |kind, seconds| {
            union(
                "Degraded",
                false,
                &[since_start(kind, true, "E", "")],
                false,
                START + TimeDelta::seconds(seconds),
            )
            .is_true()
        };
        assert_eq!(
            [
                degraded("OtherDegraded", 119),
                degraded("OtherDegraded", 120),
                degraded("StaticPodsDegraded", 0)
            ],
            [false, true, true]
        );
    }
}
