//! Where one resource stands, as a page, as lines and as data.

use chrono::Utc;
use console::style;
use installer_api::client::{Api, core_path};
use installer_api::manifest::items;
use installer_api::status::NodeStatus;
use serde_json::{Value, json};

use crate::Result;
use crate::output::{span, table, tame};
use crate::subject::{Stored, Subject};

const HEADER: [&str; 6] = ["NODE", "REVISION", "READY", "FAILURES", "RETRY IN", "WAITING FOR"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Done,
    /// The controller has not yet seen the latest spec or inputs.
    Unseen,
    Rolling,
    Degraded,
}

pub struct View {
    pub subject: Subject,
    pub state: State,
    problems: Vec<String>,
}

impl View {
    pub async fn of(api: &Api, mut subject: Subject) -> Result<Self> {
        if subject.kind.is_some() {
            note_readiness(api, &mut subject).await?;
        }
        let Stored { metadata, status, .. } = &subject.stored;
        let holding = |suffix: &'static str| {
            status.conditions.iter().filter(move |condition| condition.is_true() && condition.kind.ends_with(suffix))
        };
        let problems: Vec<String> =
            holding("Degraded").map(|condition| format!("{}: {}", condition.reason, condition.message)).collect();
        let is_there =
            |node: &NodeStatus| node.current() == status.latest() && node.target().is_none() && !node.not_ready;
        let is_everywhere = !status.node_statuses.is_empty()
            && status.node_statuses.iter().all(is_there)
            && holding("Progressing").next().is_none();
        let state = match () {
            () if subject.kind.is_none() && status.observed_generation != metadata.generation => State::Unseen,
            () if !problems.is_empty() => State::Degraded,
            () if !is_everywhere || status.holds("Reconciling") => State::Rolling,
            () if subject.has_latest_inputs(api).await? => State::Done,
            () => State::Unseen,
        };
        Ok(Self { subject, state, problems })
    }

    fn nodes(&self) -> &[NodeStatus] {
        &self.subject.stored.status.node_statuses
    }

    fn headline(&self) -> String {
        let Stored { spec, status, .. } = &self.subject.stored;
        let (latest, total) = (status.latest().unwrap_or(0), self.nodes().len());
        let updated = self.nodes().iter().filter(|node| node.current() == Some(latest)).count();
        let progress = if latest == 0 {
            "no revision yet".into()
        } else {
            format!("revision {latest} is on {updated} of {total} nodes")
        };
        let word = match self.state {
            State::Done => style("done").green(),
            State::Degraded => style("degraded").red(),
            State::Unseen => style("waiting for the controller").yellow(),
            State::Rolling if spec["paused"] == true => style("paused").yellow(),
            State::Rolling => style("rolling out").yellow(),
        };
        let pinned = spec["pinnedRevision"].as_i64().map(|pinned| format!(", pinned to the content of {pinned}"));
        format!("{}: {word}; {progress}{}\n", self.subject.title(), pinned.unwrap_or_default())
    }

    /// The node's failures, unless it has got past them.
    fn failures(&self, node: &NodeStatus) -> u32 {
        let revision =
            node.target().or(self.subject.stored.status.latest().filter(|latest| node.current() < Some(*latest)));
        revision.map_or(0, |revision| node.attempt_at(revision))
    }

    fn row(&self, node: &NodeStatus) -> Vec<String> {
        let current = node.current().map_or("-".into(), |revision| revision.to_string());
        vec![
            node.node_name.clone(),
            node.target().map_or(current.clone(), |target| format!("{current} -> {target}")),
            if node.not_ready { "no" } else { "yes" }.into(),
            self.failures(node).to_string(),
            node.next_retry_time.map_or("-".into(), |due| span(due - Utc::now())),
            self.waiting_for(node).unwrap_or("-").into(),
        ]
    }

    /// OpenShift's resources have no field for this.
    fn waiting_for<'a>(&self, node: &'a NodeStatus) -> Option<&'a str> {
        let is_behind = node.current() < self.subject.stored.status.latest();
        node.waiting_for
            .as_deref()
            .or(node.target().map(|_| "its installer or its new pod"))
            .or(is_behind.then_some("its turn"))
    }

    /// Degraded's messages, or else what the nodes that are failing last said.
    fn notes(&self) -> Vec<String> {
        let failing = self.nodes().iter().filter(|node| self.problems.is_empty() && self.failures(node) > 0).take(5);
        let errors = failing.map(|node| format!("{}: {}", node.node_name, node.last_failed_revision_errors.join("; ")));
        errors.chain(self.problems.iter().cloned()).map(|note| tame(&note) + "\n").collect()
    }

    /// With more nodes than `limit`, the busiest are shown.
    pub fn page(&self, limit: usize) -> String {
        let mut nodes: Vec<&NodeStatus> = self.nodes().iter().collect();
        if nodes.len() > limit {
            nodes.sort_by_key(|node| (node.target().is_none(), !node.not_ready, self.waiting_for(node).is_none()));
        }
        let hidden = (nodes.len() > limit).then(|| format!("and {} more nodes\n", nodes.len() - limit));
        let rows = table(&HEADER, nodes.into_iter().take(limit).map(|node| self.row(node)));
        self.headline() + &rows + &hidden.unwrap_or_default() + &self.notes().concat()
    }

    /// For a pipe. A line changes only when something happens, so there is no countdown.
    pub fn lines(&self) -> Vec<String> {
        let line = |node: &NodeStatus| {
            let row = self.row(node);
            let failures =
                Some(self.failures(node)).filter(|count| *count > 0).map(|count| format!(", failures: {count}"));
            let waiting = self.waiting_for(node).map(|what| format!(", waiting for {what}"));
            let due = node
                .next_retry_time
                .map(|due| format!(" at {}", due.to_rfc3339_opts(chrono::SecondsFormat::Secs, true)));
            let rest: String = [failures, waiting, due].into_iter().flatten().collect();
            tame(&format!(
                "{}: revision {}, {}{rest}\n",
                row[0],
                row[1],
                if node.not_ready { "not ready" } else { "ready" }
            ))
        };
        self.nodes().iter().map(line).chain(self.notes()).chain([self.headline()]).collect()
    }

    pub fn data(&self) -> Value {
        let Subject { namespace, stored, .. } = &self.subject;
        json!({ "name": self.subject.name(), "namespace": namespace, "state": format!("{:?}", self.state), "status": stored.status })
    }
}

async fn note_readiness(api: &Api, subject: &mut Subject) -> Result<()> {
    let pods: Vec<Value> =
        api.list(&format!("{}?labelSelector=revision", core_path(&subject.namespace, "pods"))).await?;
    let is_ready = |pod: &Value| {
        items(&pod["status"]["conditions"])
            .iter()
            .any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
    };
    for node in &mut subject.stored.status.node_statuses {
        let mut own = pods.iter().filter(|pod| pod["spec"]["nodeName"] == node.node_name).peekable();
        node.not_ready = own.peek().is_none() || !own.all(is_ready);
    }
    Ok(())
}
