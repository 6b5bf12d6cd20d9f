//! `history` and `diff`.

use std::collections::{BTreeMap, BTreeSet};

use chrono::Utc;
use console::style;
use installer_api::input::{Content, Kind};
use installer_api::manifest::{documents, to_yaml};
use installer_api::names::POD_KEY;
use installer_api::text::some_of;
use installer_api::{Revision, Time};
use serde_json::json;

use crate::output::{print, span, table, tame};
use crate::subject::{Name, Snapshot, Subject};
use crate::{Format, Result, Target};

#[derive(clap::Args)]
pub struct ListArgs {
    /// A set, or one of OpenShift's resources such as etcd/cluster
    name: Name,
    /// Print data instead of a table
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

impl ListArgs {
    pub async fn run(self, target: &Target) -> Result<()> {
        let api = target.connect().await?;
        let subject = Subject::get(&api, target, &self.name).await?;
        let (mut data, mut rows) = (Vec::new(), Vec::new());
        for (number, Snapshot { marker, .. }) in subject.revisions(&api, false).await? {
            let created: Option<Time> = serde_json::from_value(json!(marker.metadata.creation_timestamp))?;
            let reason = marker.text.get("reason").map_or("", String::as_str);
            let running = subject.stored.status.node_statuses.iter().filter(|node| node.current() == Some(number));
            let nodes: Vec<&str> = running.map(|node| node.node_name.as_str()).collect();
            data.push(json!({ "revision": number, "created": created, "reason": reason, "nodes": nodes }));
            let runs_on = match nodes.len() {
                0 => "-".into(),
                1..=3 => nodes.join(", "),
                count => format!("{count} nodes"),
            };
            let age = created.map_or("-".into(), |created| span(Utc::now() - created));
            rows.push(vec![number.to_string(), age, runs_on, plain_words(reason, &subject)]);
        }
        match self.output {
            Some(format) => format.print(&data.into()),
            None => print(&table(&["REVISION", "AGE", "RUNS ON", "CHANGE"], rows)),
        }
    }
}

/// library-go's `required configmap/x has changed`, shortened.
fn plain_words(reason: &str, subject: &Subject) -> String {
    let shorten = |change: &str| {
        let change = change
            .trim_start_matches("required ")
            .trim_start_matches("optional ")
            .replace(" has been created", " added")
            .replace(" has changed", " changed");
        if subject.kind.is_none() { change.replace("configmap/pod ", "pod ") } else { change }
    };
    some_of(&reason.split(',').map(shorten).collect::<Vec<_>>(), ", ")
}

/// The revision to compare with or go back to: the newest earlier one that a node runs, or else the newest that did not fail.
pub fn previous(subject: &Subject, revisions: &BTreeMap<Revision, Snapshot>, than: Revision) -> Result<Revision> {
    let earlier = || revisions.range(..than).rev().map(|(number, _)| *number);
    let has_not_failed =
        |number: &Revision| subject.stored.status.node_statuses.iter().all(|node| node.failed() != Some(*number));
    let is_running =
        |number: &Revision| subject.stored.status.node_statuses.iter().any(|node| node.current() == Some(*number));
    Ok(earlier()
        .find(is_running)
        .or(earlier().find(has_not_failed))
        .ok_or_else(|| format!("{} has no revision before {than} that did not fail; name one", subject.title()))?)
}

pub fn find<'a>(
    subject: &Subject,
    revisions: &'a BTreeMap<Revision, Snapshot>,
    number: Revision,
) -> Result<&'a Snapshot> {
    let kept = || revisions.keys().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    Ok(revisions
        .get(&number)
        .ok_or_else(|| format!("{} has no revision {number}; it keeps {}", subject.title(), kept()))?)
}

#[derive(clap::Args)]
pub struct DiffArgs {
    /// A set, or one of OpenShift's resources such as etcd/cluster
    name: Name,
    /// The older revision [default: the one that `undo` would go back to]
    a: Option<Revision>,
    /// The newer revision [default: the latest]
    b: Option<Revision>,
    /// Print data instead of a unified diff
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

impl DiffArgs {
    pub async fn run(self, target: &Target) -> Result<()> {
        let api = target.connect().await?;
        let subject = Subject::get(&api, target, &self.name).await?;
        let revisions = subject.revisions(&api, true).await?;
        let new = self
            .b
            .or(subject.stored.status.latest())
            .ok_or_else(|| format!("{} has no revision yet", subject.title()))?;
        let old = self.a.map_or_else(|| previous(&subject, &revisions, new), Ok)?;
        let [before, after] = [find(&subject, &revisions, old)?, find(&subject, &revisions, new)?];
        let mut changes = Vec::new();
        for object @ (kind, name) in before.copies.keys().chain(after.copies.keys()).collect::<BTreeSet<_>>() {
            let [before, after] =
                [before, after].map(|revision| revision.copies.get(object).map(Content::files).unwrap_or_default());
            let is_template = subject.kind.is_none() && *kind == Kind::ConfigMap && name == "pod";
            for key in before
                .keys()
                .chain(after.keys())
                .collect::<BTreeSet<_>>()
                .into_iter()
                .filter(|key| before.get(*key) != after.get(*key))
            {
                let file = if is_template { (*key).to_owned() } else { format!("{}/{key}", kind.describe(name)) };
                let sides = [before.get(key), after.get(key)]
                    .map(|bytes| readable(bytes.copied().unwrap_or_default(), is_template && *key == POD_KEY));
                let verb = if !before.contains_key(key) {
                    "added"
                } else if after.contains_key(key) {
                    "changed"
                } else {
                    "removed"
                };
                let diff = match sides {
                    [Some(before), Some(after)] if *kind == Kind::ConfigMap && before != after => {
                        let diff = similar::TextDiff::configure()
                            .timeout(std::time::Duration::from_secs(2))
                            .diff_lines(&before, &after);
                        Some(diff.unified_diff().header(&format!("{old}/{file}"), &format!("{new}/{file}")).to_string())
                    }
                    _ => None,
                };
                changes.push((file, verb, diff));
            }
        }
        match self.output {
            Some(format) => format.print(
                &changes
                    .iter()
                    .map(|(file, verb, diff)| json!({ "file": file, "change": verb, "diff": diff }))
                    .collect(),
            ),
            None => print(
                &changes
                    .iter()
                    .map(|(file, verb, diff)| {
                        diff.as_deref().map_or_else(|| tame(&format!("{file}: {verb}\n")), colour)
                    })
                    .collect::<String>(),
            ),
        }
    }
}

/// A file as text, unless it is binary. A set's pod is stored as JSON, and reads better as YAML.
fn readable(bytes: &[u8], is_pod: bool) -> Option<String> {
    if is_pod {
        Some(documents(bytes).ok()?.iter().map(to_yaml).collect())
    } else {
        String::from_utf8(bytes.into()).ok()
    }
}

fn colour(diff: &str) -> String {
    let line = |line: &str| match line.chars().next() {
        Some('+') => format!("{}\n", style(line).green()),
        Some('-') => format!("{}\n", style(line).red()),
        _ => format!("{line}\n"),
    };
    tame(diff).lines().map(line).collect()
}
