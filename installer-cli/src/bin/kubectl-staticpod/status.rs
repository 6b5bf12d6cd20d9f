//! `status`: a row for each node, once or live.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use chrono::Utc;
use console::{Term, style};
use futures::StreamExt;
use installer_api::client::{Api, core_path};
use installer_api::manifest::items;
use installer_api::status::NodeStatus;
use installer_api::text;
use kube::core::DynamicObject;
use kube::runtime::watcher::Config;
use serde_json::{Value, json};

use crate::output::{print, span, table, tame};
use crate::subject::{Name, Stored, Subject, collection, resource_of};
use crate::{Format, Result, Target};

/// Degraded may describe inputs that have just been mended, so it counts once the controller has had this long.
const REACTION_TIME: Duration = Duration::from_secs(2);
const HEADER: [&str; 6] = ["NODE", "REVISION", "READY", "FAILURES", "RETRY IN", "WAITING FOR"];

#[derive(clap::Args)]
pub struct Args {
    /// A set, or one of OpenShift's resources such as etcd/cluster [default: every set]
    name: Option<Name>,
    /// Every namespace's sets
    #[arg(short = 'A', long, conflicts_with = "name")]
    all_namespaces: bool,
    /// Follow the rollout; exit 0 when the latest inputs are everywhere, or 1 when it is degraded
    #[arg(short, long)]
    watch: bool,
    /// Give up watching after this long, such as 5m; 0 is never
    #[arg(long, requires = "watch", value_parser = text::duration, value_name = "DURATION")]
    timeout: Option<Duration>,
    /// Print data instead of a table
    #[arg(short, long, value_name = "FORMAT", conflicts_with = "watch")]
    output: Option<Format>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Done,
    /// The controller has not yet seen the latest spec or inputs.
    Unseen,
    Rolling,
    Degraded,
}

struct View {
    subject: Subject,
    state: State,
    problems: Vec<String>,
}

impl View {
    async fn of(api: &Api, mut subject: Subject) -> Result<Self> {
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
    fn page(&self, limit: usize) -> String {
        let mut nodes: Vec<&NodeStatus> = self.nodes().iter().collect();
        if nodes.len() > limit {
            nodes.sort_by_key(|node| (node.target().is_none(), !node.not_ready, self.waiting_for(node).is_none()));
        }
        let hidden = (nodes.len() > limit).then(|| format!("and {} more nodes\n", nodes.len() - limit));
        let rows = table(&HEADER, nodes.into_iter().take(limit).map(|node| self.row(node)));
        self.headline() + &rows + &hidden.unwrap_or_default() + &self.notes().concat()
    }

    /// For a pipe. A line changes only when something happens, so there is no countdown.
    fn lines(&self) -> Vec<String> {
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

    fn data(&self) -> Value {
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

impl Args {
    pub async fn run(self, target: &Target) -> Result<()> {
        let api = target.connect().await?;
        if self.watch {
            let limit = self.timeout.filter(|limit| !limit.is_zero()).unwrap_or(Duration::MAX);
            let watched = tokio::time::timeout(limit, self.follow(&api, target)).await;
            return watched.map_err(|_| format!("the rollout did not end within {limit:?}"))?;
        }
        let views = self.views(&api, target).await?;
        match (self.output, &views[..]) {
            (Some(format), [only]) if self.name.is_some() => format.print(&only.data()),
            (Some(format), _) => format.print(&views.iter().map(View::data).collect()),
            (None, []) => {
                eprintln!(
                    "No StaticPodSets found in {}.",
                    self.namespace(&api, target).unwrap_or("any namespace".into())
                );
                Ok(())
            }
            (None, _) => print(&views.iter().map(|view| view.page(usize::MAX)).collect::<Vec<_>>().join("\n")),
        }
    }

    fn namespace(&self, api: &Api, target: &Target) -> Option<String> {
        (!self.all_namespaces && !matches!(self.name, Some(Name::OpenShift(_)))).then(|| target.namespace(api))
    }

    async fn views(&self, api: &Api, target: &Target) -> Result<Vec<View>> {
        let subjects = match &self.name {
            Some(name) => vec![Subject::get(api, target, name).await?],
            None => {
                let sets = api.list(&collection(None, self.namespace(api, target).as_deref())).await;
                let sets = sets.map_err(|error| {
                    if error.is_not_found() {
                        "the StaticPodSet CRD is not installed; see `installer-controller manifests`".into()
                    } else {
                        error.to_string()
                    }
                })?;
                sets.into_iter().map(|stored| Subject::new(None, stored, target)).collect()
            }
        };
        let views = futures::stream::iter(subjects)
            .map(|subject| View::of(api, subject))
            .buffered(installer_api::client::CONCURRENCY);
        views.collect::<Vec<_>>().await.into_iter().collect()
    }

    async fn follow(&self, api: &Api, target: &Target) -> Result<()> {
        let kind = if let Some(Name::OpenShift(kind)) = self.name { Some(kind) } else { None };
        let resources = match self.namespace(api, target) {
            Some(namespace) => {
                kube::Api::<DynamicObject>::namespaced_with(api.client(), &namespace, &resource_of(kind))
            }
            None => kube::Api::all_with(api.client(), &resource_of(kind)),
        };
        let only = if let Some(Name::Set(name)) = &self.name {
            Config::default().fields(&format!("metadata.name={name}"))
        } else {
            Config::default()
        };
        let mut changes = installer_api::watch::follow(resources, only).ready_chunks(1024);
        let (mut screen, mut degraded_since) = (Screen::default(), BTreeMap::new());
        loop {
            match self.views(api, target).await {
                // The pod that is rolling may be the API server.
                Err(error)
                    if screen.has_drawn()
                        && error.downcast_ref().is_some_and(installer_api::client::ApiError::is_passing) => {}
                Err(error) => return Err(error),
                Ok(views) if views.is_empty() => return Err("there is no StaticPodSet to watch".into()),
                Ok(views) => {
                    screen.draw(&views)?;
                    if views.iter().all(|view| view.state == State::Done) {
                        return Ok(());
                    }
                    let degraded =
                        views.iter().filter(|view| view.state == State::Degraded).map(|view| view.subject.title());
                    degraded_since = degraded
                        .map(|title| (degraded_since.get(&title).copied().unwrap_or_else(Instant::now), title))
                        .map(|(since, title)| (title, since))
                        .collect();
                    if let Some((title, _)) = degraded_since.iter().find(|(_, since)| since.elapsed() >= REACTION_TIME)
                    {
                        return Err(format!("{title} is degraded; the controller keeps trying, and docs/troubleshooting.md says what to do").into());
                    }
                }
            }
            tokio::time::timeout(Duration::from_secs(1), changes.next()).await.ok();
        }
    }
}

/// Redraws in place on a terminal, and adds the lines that are new in a pipe.
#[derive(Default)]
struct Screen {
    height: usize,
    shown: HashSet<String>,
}

impl Screen {
    fn has_drawn(&self) -> bool {
        self.height > 0 || !self.shown.is_empty()
    }

    fn draw(&mut self, views: &[View]) -> Result<()> {
        let terminal = Term::stdout();
        let Some((rows, columns)) =
            terminal.size_checked().map(|(rows, columns)| (usize::from(rows), usize::from(columns)))
        else {
            let lines: Vec<String> = views.iter().flat_map(View::lines).collect();
            print(&lines.iter().filter(|line| !self.shown.contains(*line)).map(String::as_str).collect::<String>())?;
            self.shown = lines.into_iter().collect();
            return Ok(());
        };
        let page: String = views.iter().map(|view| view.page((rows / views.len()).saturating_sub(10).max(3))).collect();
        terminal.clear_last_lines(self.height)?;
        self.height = page.lines().map(|line| console::measure_text_width(line).div_ceil(columns).max(1)).sum();
        print(&page)
    }
}
