//! Where one resource stands, as a page, as lines and as data.

use chrono::Utc;
use console::style;
use installer_api::client::Api;
use installer_api::protocol::names::REVISION_LABEL;
use installer_api::resource::NodeStatus;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use serde_json::{Value, json};

use crate::plugin::output::{escape_controls, format_duration, table};
use crate::plugin::resource::{Kind, Resource};
use crate::plugin::{Result, lease, revisions};

const HEADER: [&str; 6] = [
    "NODE",
    "REVISION",
    "READY",
    "FAILURES",
    "RETRY IN",
    "WAITING FOR",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Done,
    /// The controller has not yet seen the latest spec or inputs.
    Unseen,
    Rolling,
    Degraded,
    /// Every node runs the pinned revision, and the template or an input differs from that.
    Pinned,
    NoController,
}

pub struct View {
    pub resource: Resource,
    pub state: State,
    problems: Vec<String>,
}

impl View {
    pub async fn of(api: &Api, mut resource: Resource) -> Result<Self> {
        // OpenShift's CRDs have no field for a node's readiness, and their observedGeneration is another controller's.
        let is_set = resource.kind == Kind::Set;
        if !is_set {
            read_readiness(api, &mut resource).await?;
        }
        let absence = lease::controller_absence(api, &resource).await;
        let Resource {
            metadata, status, ..
        } = &resource;
        let true_conditions = |suffix: &'static str| {
            status
                .conditions
                .iter()
                .filter(move |condition| condition.is_true() && condition.kind.ends_with(suffix))
        };
        let mut problems: Vec<String> = true_conditions("Degraded")
            .map(|condition| format!("{}: {}", condition.reason, condition.message))
            .collect();
        let is_up_to_date = |node: &NodeStatus| {
            node.current() == status.latest() && node.target().is_none() && !node.not_ready
        };
        let is_everywhere = !status.node_statuses.is_empty()
            && status.node_statuses.iter().all(is_up_to_date)
            && true_conditions("Progressing").next().is_none();
        let state = if absence.is_some() {
            State::NoController
        } else if is_set && status.observed_generation != metadata.generation {
            State::Unseen
        } else if !problems.is_empty() {
            State::Degraded
        } else if !is_everywhere || status.is_condition_true("Reconciling") {
            State::Rolling
        } else if status.is_condition_true("Pinned") {
            State::Pinned
        } else if revisions::has_latest_inputs(api, &resource).await? {
            State::Done
        } else {
            State::Unseen
        };
        problems.extend(absence);
        Ok(Self {
            resource,
            state,
            problems,
        })
    }

    fn nodes(&self) -> &[NodeStatus] {
        &self.resource.status.node_statuses
    }

    fn headline(&self) -> String {
        let Resource { spec, status, .. } = &self.resource;
        let latest = status.latest().unwrap_or(0);
        let total = self.nodes().len();
        let updated = self
            .nodes()
            .iter()
            .filter(|node| node.current() == Some(latest))
            .count();
        let progress = if latest == 0 {
            "no revision yet".into()
        } else {
            format!("revision {latest} is on {updated} of {total} nodes")
        };
        let word = match self.state {
            State::Done => style("done").green(),
            State::Degraded => style("degraded").red(),
            State::Pinned => style("done, but its spec is ignored").yellow(),
            State::NoController => style("no controller").red(),
            State::Unseen => style("waiting for the controller").yellow(),
            State::Rolling if spec["paused"] == true => style("paused").yellow(),
            State::Rolling if self.resource.is_releasing() => {
                style("being released, until `release` has finished or `resume` calls it off")
                    .yellow()
            }
            State::Rolling => style("rolling out").yellow(),
        };
        let pinned = spec["pinnedRevision"]
            .as_i64()
            .map(|pinned| format!(", pinned to the content of {pinned}"));
        format!(
            "{}: {word}; {progress}{}\n",
            self.resource.display_name(),
            pinned.unwrap_or_default()
        )
    }

    /// The node's failures, unless it has got past them.
    fn failures(&self, node: &NodeStatus) -> u32 {
        match node.target().or(self.resource.status.latest()) {
            Some(revision) if node.unresolved_failure(revision).is_some() => {
                node.attempt_at(revision)
            }
            _ => 0,
        }
    }

    fn row(&self, node: &NodeStatus) -> Vec<String> {
        let current = node
            .current()
            .map_or("-".into(), |revision| revision.to_string());
        vec![
            node.node_name.clone(),
            node.target()
                .map_or(current.clone(), |target| format!("{current} -> {target}")),
            if node.not_ready { "no" } else { "yes" }.into(),
            self.failures(node).to_string(),
            node.next_retry_time
                .map_or("-".into(), |due| format_duration(due - Utc::now())),
            self.waiting_for(node).unwrap_or("-").into(),
        ]
    }

    /// OpenShift's resources have no field for this.
    fn waiting_for<'a>(&self, node: &'a NodeStatus) -> Option<&'a str> {
        let is_behind = node.current() < self.resource.status.latest();
        node.waiting_for
            .as_deref()
            .or(node.target().map(|_| "its installer or its new pod"))
            .or(is_behind.then_some("a free slot"))
    }

    /// Degraded's messages, or else what the nodes that are failing last said.
    fn notes(&self) -> Vec<String> {
        let failing = self
            .nodes()
            .iter()
            .filter(|node| self.problems.is_empty() && self.failures(node) > 0)
            .take(5);
        let errors = failing.map(|node| {
            format!(
                "{}: {}",
                node.node_name,
                node.last_failed_revision_errors.join("; ")
            )
        });
        errors
            .chain(self.problems.iter().cloned())
            .map(|note| escape_controls(&note) + "\n")
            .collect()
    }

    /// With more nodes than `limit`, the busiest are shown.
    pub fn page(&self, limit: usize) -> String {
        let mut nodes: Vec<&NodeStatus> = self.nodes().iter().collect();
        if nodes.len() > limit {
            nodes.sort_by_key(|node| {
                (
                    node.target().is_none(),
                    !node.not_ready,
                    self.waiting_for(node).is_none(),
                )
            });
        }
        let hidden =
            (nodes.len() > limit).then(|| format!("and {} more nodes\n", nodes.len() - limit));
        let rows = table(
            &HEADER,
            nodes.into_iter().take(limit).map(|node| self.row(node)),
        );
        self.headline() + &rows + &hidden.unwrap_or_default() + &self.notes().concat()
    }

    /// For a pipe. A line changes only when something happens, so there is no countdown.
    pub fn lines(&self) -> Vec<String> {
        let line = |node: &NodeStatus| {
            let row = self.row(node);
            let failures = Some(self.failures(node))
                .filter(|count| *count > 0)
                .map(|count| format!(", failures: {count}"));
            let waiting = self
                .waiting_for(node)
                .map(|what| format!(", waiting for {what}"));
            let due = node.next_retry_time.map(|due| {
                format!(
                    " at {}",
                    due.to_rfc3339_opts(chrono::SecondsFormat::Secs, true)
                )
            });
            let rest: String = [failures, waiting, due].into_iter().flatten().collect();
            escape_controls(&format!(
                "{}: revision {}, {}{rest}\n",
                row[0],
                row[1],
                if node.not_ready { "not ready" } else { "ready" }
            ))
        };
        self.nodes()
            .iter()
            .map(line)
            .chain(self.notes())
            .chain([self.headline()])
            .collect()
    }

    pub fn data(&self) -> Value {
        let Resource {
            namespace, status, ..
        } = &self.resource;
        json!({ "name": self.resource.name(), "namespace": namespace, "state": format!("{:?}", self.state), "status": status })
    }
}

async fn read_readiness(api: &Api, resource: &mut Resource) -> Result<()> {
    let pods = api
        .namespaced::<Pod>(&resource.namespace)
        .list(&ListParams::default().labels(REVISION_LABEL))
        .await?;
    let is_ready = |pod: &Pod| {
        let mut conditions = pod
            .status
            .iter()
            .flat_map(|status| status.conditions.iter().flatten());
        conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
    };
    for node in &mut resource.status.node_statuses {
        let is_on_node = |pod: &&Pod| {
            pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref()) == Some(&node.node_name)
        };
        let on_node: Vec<&Pod> = pods.iter().filter(is_on_node).collect();
        node.not_ready = on_node.is_empty() || !on_node.into_iter().all(is_ready);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plugin::test_resource::set;

    #[test]
    fn a_failure_shows_until_the_node_has_succeeded() {
        let failed = |name: &str, current: i32| json!({"nodeName": name, "currentRevision": current, "lastFailedRevision": 2, "lastFailedCount": 3, "lastFailedRevisionErrors": ["disk full"]});
        let resource = set(
            json!({"latestAvailableRevision": 2, "nodeStatuses": [failed("a", 1), failed("b", 2)]}),
        );
        let lines = View {
            resource,
            state: State::Rolling,
            problems: Vec::new(),
        }
        .lines();
        assert_eq!(
            lines[..3],
            [
                "a: revision 1, ready, failures: 3, waiting for a free slot\n",
                "b: revision 2, ready\n",
                "a: disk full\n"
            ]
        );
    }
}
