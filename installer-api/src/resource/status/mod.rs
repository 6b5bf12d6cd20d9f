//! The status of a rollout. Its fields are library-go's, with a few added.

mod packed;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Reason;
use crate::{Revision, Time};

/// Where the rollout stands.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    /// The generation of the spec that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The newest complete revision.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latest_available_revision: Option<Revision>,
    /// The newest revision that passed its soak and reached every node, and has not failed since.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stable_revision: Option<Revision>,
    /// The spec.version of the last revision that every node ran.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// How many nodes are selected.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nodes: Option<i32>,
    /// How many of them are at the latest revision.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub updated_nodes: Option<i32>,
    /// How many of them are reachable and have a Ready pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub available_nodes: Option<i32>,
    /// The Lease of the controller that wrote this status, as namespace/name. It shows whether one is still running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub controller_lease: Option<String>,
    /// Available, Progressing and Degraded. Pinned appears while it is true, and so do Reconciling and Stalled, which kstatus reads.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// What has become of the revisions that are kept, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub revision_statuses: Vec<RevisionStatus>,
    /// One entry for each node, by name.
    #[serde(flatten, with = "packed")]
    #[schemars(with = "packed::Entries<'static>")]
    pub node_statuses: Vec<NodeStatus>,
}

impl Status {
    /// Above this many nodes, failures are stored in a shorter form, and few entries say what they wait for.
    pub const LARGE: usize = 2000;

    /// The value for a merge patch. Such a patch keeps the fields that it leaves out, so the fields that
    /// are left out when empty are set to null.
    pub fn to_patch(&self) -> serde_json::Value {
        let mut patch = serde_json::json!(self);
        for field in [
            "packedNodeStatuses",
            "revisionStatuses",
            "stableRevision",
            "version",
        ] {
            if patch.get(field).is_none() {
                patch[field] = serde_json::Value::Null;
            }
        }
        patch
    }

    /// The newest complete revision, if there is one.
    pub fn latest(&self) -> Option<Revision> {
        positive(self.latest_available_revision)
    }

    /// The stable revision. OpenShift's status records no revision's phase, and there it is the oldest
    /// revision that a node still runs, unless that has failed.
    pub fn stable(&self) -> Option<Revision> {
        if !self.revision_statuses.is_empty() {
            return positive(self.stable_revision);
        }
        let nodes = || self.node_statuses.iter();
        let oldest = nodes().filter_map(NodeStatus::current).min()?;
        nodes()
            .all(|node| node.failed() != Some(oldest))
            .then_some(oldest)
    }

    /// The stable revisions, newest first.
    pub fn stable_revisions(&self) -> Vec<Revision> {
        if self.revision_statuses.is_empty() {
            return Vec::from_iter(self.stable());
        }
        let entries = self.revision_statuses.iter().rev();
        let stable = entries.filter(|entry| entry.phase == RevisionPhase::Stable);
        stable.map(|entry| entry.revision).collect()
    }

    /// The first revision of the release that `revision` holds.
    pub fn original(&self, revision: Revision) -> Revision {
        let entry = self.revision(revision);
        entry
            .and_then(|entry| entry.original_revision)
            .unwrap_or(revision)
    }

    /// The condition of this type.
    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions
            .iter()
            .find(|condition| condition.kind == kind)
    }

    /// Whether the condition of this type is True.
    pub fn is_condition_true(&self, kind: &str) -> bool {
        self.condition(kind).is_some_and(Condition::is_true)
    }

    /// Adds or replaces a condition. Its transition time moves only with its status.
    pub fn set_condition(&mut self, mut condition: Condition, now: Time) {
        let earlier = self
            .conditions
            .iter_mut()
            .find(|earlier| earlier.kind == condition.kind);
        let unchanged = earlier
            .as_ref()
            .filter(|earlier| earlier.status == condition.status);
        let since = unchanged.and_then(|earlier| earlier.last_transition_time);
        condition.last_transition_time = since.or(Some(chrono::SubsecRound::trunc_subsecs(now, 0)));
        match earlier {
            Some(earlier) => *earlier = condition,
            None => self.conditions.push(condition),
        }
    }

    /// The entry of one revision.
    pub fn revision(&self, revision: Revision) -> Option<&RevisionStatus> {
        self.revision_statuses
            .iter()
            .find(|entry| entry.revision == revision)
    }

    /// The entry of one revision, if its pod has failed.
    pub fn revision_failure(&self, revision: Revision) -> Option<&RevisionStatus> {
        self.revision(revision)
            .filter(|entry| entry.phase == RevisionPhase::Failed)
    }

    /// The entry of one node.
    pub fn node(&self, name: &str) -> Option<&NodeStatus> {
        self.node_statuses
            .iter()
            .find(|node| node.node_name == name)
    }
}

/// What has become of one revision.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RevisionStatus {
    /// The revision's number.
    pub revision: Revision,
    /// Pending: no node has run it. Canary: it has run, and has not passed its soak. Promoted: it has passed, so every node may get it. Stable: it has also reached every node. Failed: its pod has failed on a node, so no other healthy node gets it.
    pub phase: RevisionPhase,
    /// When it entered that phase.
    pub since: Time,
    /// The node on which it failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_name: Option<String>,
    /// The spec.version that it was made for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The earlier revision whose pod and files it has, after an undo or a revert.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub same_as: Option<Revision>,
    /// The first revision of the same release, if this one only repeats it: an undo, a revert or a forced restart.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub original_revision: Option<Revision>,
}

/// How far a revision has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[allow(
    missing_docs,
    reason = "docs on variants would replace the field's description in the CRD"
)]
pub enum RevisionPhase {
    Pending,
    Canary,
    Promoted,
    Stable,
    Failed,
}

/// One fact about the rollout.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// Which fact.
    #[serde(rename = "type")]
    pub kind: String,
    /// True, False or Unknown.
    pub status: String,
    /// Why, in one word.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// Why, for people.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// When the status last changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_transition_time: Option<Time>,
    /// The generation of the spec that it describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
}

impl Condition {
    /// A condition, to be given its time by [`Status::set_condition`].
    pub fn new(
        kind: &str,
        is_true: bool,
        reason: impl Into<String>,
        message: impl Into<String>,
    ) -> Self {
        Self {
            kind: kind.into(),
            status: if is_true { "True" } else { "False" }.into(),
            reason: reason.into(),
            message: message.into(),
            last_transition_time: None,
            observed_generation: None,
        }
    }

    /// A condition whose status is Unknown.
    pub fn unknown(kind: &str, reason: &str) -> Self {
        Self {
            status: "Unknown".into(),
            ..Self::new(kind, false, reason, "")
        }
    }

    /// Whether its status is True.
    pub fn is_true(&self) -> bool {
        self.status == "True"
    }
}

/// Where one node stands. As in library-go, an absent number and 0 both mean none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeStatus {
    /// The node's name.
    pub node_name: String,
    /// The node's UID. A node rebuilt under the same name starts afresh.
    #[serde(rename = "nodeUID", skip_serializing_if = "Option::is_none")]
    pub node_uid: Option<String>,
    /// The last revision that became Ready on the node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub current_revision: Option<Revision>,
    /// Set when currentRevision needed no restart: the digest of the earlier manifest that the node still runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kept_manifest: Option<String>,
    /// The revision that the node is moving to, while it holds a slot of maxUnavailable.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target_revision: Option<Revision>,
    /// The last revision that failed here. The failure fields stay after a later success.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_failed_revision: Option<Revision>,
    /// When it last failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_failed_time: Option<Time>,
    /// How it last failed, in one word.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_failed_reason: Option<String>,
    /// How many attempts at that revision failed, fallbacks aside.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_failed_count: Option<i32>,
    /// How many times the node fell back from that revision.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_fallback_count: Option<i32>,
    /// What the installer or the pod said.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub last_failed_revision_errors: Vec<String>,
    /// Set while the node is unreachable or has no Ready pod.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub not_ready: bool,
    /// Set while the pod is being removed from a node that is no longer selected.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub removing: bool,
    /// When the next attempt starts, while the node backs off.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_retry_time: Option<Time>,
    /// What the node is waiting for, in plain words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting_for: Option<String>,
}

impl NodeStatus {
    /// The last revision that became Ready here.
    pub fn current(&self) -> Option<Revision> {
        positive(self.current_revision)
    }

    /// The revision that the node is moving to.
    pub fn target(&self) -> Option<Revision> {
        positive(self.target_revision)
    }

    /// The last revision that failed here.
    pub fn failed(&self) -> Option<Revision> {
        positive(self.last_failed_revision)
    }

    /// How `revision` last failed here, if it did.
    pub fn failure_at(&self, revision: Revision) -> Option<Reason> {
        if self.failed() != Some(revision) {
            return None;
        }
        let reason = self.last_failed_reason.as_deref().and_then(Reason::parse);
        Some(reason.unwrap_or(Reason::InstallerFailed))
    }

    /// The same, unless the node has since succeeded at `revision`. The failure fields stay after a success.
    pub fn unresolved_failure(&self, revision: Revision) -> Option<Reason> {
        let reason = self.failure_at(revision)?;
        let has_succeeded = self.target().is_none() && self.current() >= Some(revision);
        (reason.awaits_rollback() || !has_succeeded).then_some(reason)
    }

    /// The number of the node's current attempt at `revision`. The first is 0.
    pub fn attempt_at(&self, revision: Revision) -> u32 {
        let count = |count| positive(count).map_or(0, i32::unsigned_abs);
        if self.failed() == Some(revision) {
            count(self.last_failed_count) + count(self.last_fallback_count)
        } else {
            0
        }
    }
}

fn positive(number: Option<i32>) -> Option<i32> {
    number.filter(|number| *number > 0)
}
