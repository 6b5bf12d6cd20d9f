//! The conditions of a resource. A set's status and a ClusterOperator both come from these.

use std::collections::BTreeMap;
use std::fmt;

use installer_api::Revision;
use installer_api::resource::{Condition, Status};
use installer_api::text::{join_first_few, one_line};

use super::{DegradedCause, Now};

/// What a resource's conditions should say.
#[derive(Clone, Debug, PartialEq)]
pub struct Health {
    /// Whether the pod is Ready anywhere.
    pub available: Condition,
    /// Whether the latest inputs have yet to reach every node.
    pub progressing: Condition,
    /// Set while a pin keeps a newer spec, or newer inputs, from the nodes.
    pub pinned: Option<Condition>,
    /// What is wrong, and has lasted long enough to count.
    pub problems: Vec<Problem>,
    /// Whether every node runs the latest inputs and is Ready. Only then may a version be claimed.
    pub settled: bool,
}

/// One cause of a Degraded condition, as text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// One word, which `docs/troubleshooting.md` explains.
    pub reason: String,
    /// The object, the cause and what to do.
    pub message: String,
    /// The node that it concerns.
    pub node: Option<String>,
}

impl Problem {
    /// A problem of the whole resource.
    pub fn new(reason: impl Into<String>, message: impl AsRef<str>) -> Self {
        Self {
            reason: reason.into(),
            message: one_line(message.as_ref(), 1000),
            node: None,
        }
    }
}

impl From<&DegradedCause> for Problem {
    fn from(cause: &DegradedCause) -> Self {
        Self {
            node: cause.node().map(str::to_owned),
            ..Self::new(cause.reason(), cause.to_string())
        }
    }
}

impl Health {
    /// A condition of this type that is True while there are `problems`.
    pub fn degraded<'a>(kind: &str, problems: impl IntoIterator<Item = &'a Problem>) -> Condition {
        let problems: Vec<&Problem> = problems.into_iter().collect();
        let messages: Vec<&str> = problems
            .iter()
            .map(|problem| problem.message.as_str())
            .collect();
        let reason = problems
            .first()
            .map_or("AsExpected", |problem| &problem.reason);
        Condition::new(
            kind,
            !problems.is_empty(),
            reason,
            join_first_few(&messages, "\n"),
        )
    }

    /// Sets `Available`, `Progressing` and `Degraded`. It also sets `Pinned`, and for kstatus `Stalled` or
    /// `Reconciling`, which are present only while they are True.
    pub fn write(&self, status: &mut Status, now: Now) {
        let degraded = Self::degraded("Degraded", &self.problems);
        let mut conditions = vec![
            self.available.clone(),
            self.progressing.clone(),
            degraded.clone(),
        ];
        conditions.extend(self.pinned.clone());
        if degraded.is_true() {
            conditions.push(Condition::new(
                "Stalled",
                true,
                degraded.reason,
                "see Degraded",
            ));
        } else if !self.settled {
            let message = "not every node runs the latest inputs and is Ready";
            conditions.push(Condition::new("Reconciling", true, "NotSettled", message));
        } else if self.pinned.is_some() {
            conditions.push(Condition::new("Stalled", true, "Pinned", "see Pinned"));
        }
        for kind in ["Pinned", "Stalled", "Reconciling"] {
            if conditions.iter().all(|condition| condition.kind != kind) {
                status.conditions.retain(|condition| condition.kind != kind);
            }
        }
        for mut condition in conditions {
            condition.observed_generation = status.observed_generation;
            status.set_condition(condition, now.wall);
        }
    }

    /// The health of a resource for which no plan can be made: as it was last stored, and Degraded.
    pub(crate) fn without_plan(
        status: &Status,
        generation: Option<i64>,
        cause: &DegradedCause,
    ) -> Self {
        let problem = Problem::from(cause);
        let as_stored = |kind: &str, stored: Option<&Condition>| match stored {
            Some(stored) => Condition {
                kind: kind.into(),
                ..stored.clone()
            },
            None => Condition::unknown(kind, &problem.reason),
        };
        let has_new_spec = status
            .observed_generation
            .is_some_and(|observed| Some(observed) != generation);
        let progressing = if has_new_spec {
            Condition::new("Progressing", true, "Blocked", &problem.message)
        } else {
            as_stored("Progressing", stored_progressing(status))
        };
        let available = as_stored("Available", stored_available(status));
        Self {
            available,
            progressing,
            pinned: status.condition("Pinned").cloned(),
            problems: vec![problem],
            settled: false,
        }
    }
}

/// `Available` as it was last written, under our name or library-go's.
pub(super) fn stored_available(status: &Status) -> Option<&Condition> {
    status
        .condition("Available")
        .or_else(|| status.condition("StaticPodsAvailable"))
}

/// `Progressing` as it was last written, under our name or library-go's.
pub(super) fn stored_progressing(status: &Status) -> Option<&Condition> {
    status
        .condition("Progressing")
        .or_else(|| status.condition("NodeInstallerProgressing"))
}

/// How many nodes are at each revision. It prints as in library-go: `1 node is at revision 6; 2 nodes are
/// at revision 7`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RevisionCounts {
    nodes: BTreeMap<Revision, usize>,
    latest: Option<Revision>,
}

impl RevisionCounts {
    /// Counts the nodes' current revisions. A node with none counts as at revision 0.
    pub fn new(
        currents: impl IntoIterator<Item = Option<Revision>>,
        latest: Option<Revision>,
    ) -> Self {
        let mut nodes = BTreeMap::new();
        for current in currents {
            *nodes.entry(current.unwrap_or(0)).or_default() += 1;
        }
        Self { nodes, latest }
    }
}

impl fmt::Display for RevisionCounts {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = Vec::new();
        for (revision, count) in &self.nodes {
            let nodes_are = if *count == 1 { "node is" } else { "nodes are" };
            parts.push(format!("{count} {nodes_are} at revision {revision}"));
        }
        if let Some(latest) = self.latest
            && !self.nodes.contains_key(&latest)
        {
            parts.push(format!("0 nodes have achieved new revision {latest}"));
        }
        if parts.is_empty() {
            return formatter.write_str("there are no nodes");
        }
        formatter.write_str(&parts.join("; "))
    }
}
