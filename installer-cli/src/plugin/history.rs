//! `history`, and choosing among a resource's revisions.

use std::collections::BTreeMap;

use chrono::Utc;
use installer_api::manifest::InputKind;
use installer_api::protocol::InputChange;
use installer_api::text::join_first_few;
use installer_api::{Revision, Time};
use serde_json::json;

use super::output::{format_duration, print, table};
use super::resource::{Name, Resource, StoredRevision};
use super::{Connection, Format, Result};

#[derive(clap::Args)]
pub struct Args {
    /// A set, or one of OpenShift's resources such as etcd/cluster
    name: Name,
    /// Print data instead of a table
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

impl Args {
    pub async fn run(self, connection: &Connection) -> Result<()> {
        let api = connection.connect().await?;
        let resource = Resource::get(&api, connection, &self.name).await?;
        let mut data = Vec::new();
        let mut rows = Vec::new();
        for (number, StoredRevision { marker, .. }) in
            resource.revisions(&api, &[InputKind::ConfigMap]).await?
        {
            let created: Option<Time> =
                serde_json::from_value(json!(marker.metadata.creation_timestamp))?;
            let reason = marker.text.get("reason").map_or("", String::as_str);
            let running = resource
                .status
                .node_statuses
                .iter()
                .filter(|node| node.current() == Some(number));
            let nodes: Vec<&str> = running.map(|node| node.node_name.as_str()).collect();
            data.push(
                json!({ "revision": number, "created": created, "reason": reason, "nodes": nodes }),
            );
            let runs_on = match nodes.len() {
                0 => "-".into(),
                1..=3 => nodes.join(", "),
                count => format!("{count} nodes"),
            };
            let age = created.map_or("-".into(), |created| format_duration(Utc::now() - created));
            rows.push(vec![
                number.to_string(),
                age,
                runs_on,
                describe_changes(reason, &resource),
            ]);
        }
        match self.output {
            Some(format) => format.print(&data.into()),
            None => print(&table(&["REVISION", "AGE", "RUNS ON", "CHANGE"], rows)),
        }
    }
}

/// A revision's stored `reason`, in fewer words.
fn describe_changes(reason: &str, resource: &Resource) -> String {
    let mut changes = Vec::new();
    for entry in reason.split(',') {
        let Ok(InputChange { input, is_new }) = entry.parse() else {
            changes.push(entry.to_owned());
            continue;
        };
        let what = if resource.is_template(input.kind, &input.name) {
            "pod".into()
        } else {
            input.to_string()
        };
        changes.push(format!(
            "{what} {}",
            if is_new { "added" } else { "changed" }
        ));
    }
    join_first_few(&changes, ", ")
}

/// The revision before `than` to compare with or go back to: the newest that a node runs, or else the
/// newest that did not fail.
pub fn previous(
    resource: &Resource,
    revisions: &BTreeMap<Revision, StoredRevision>,
    than: Revision,
) -> Result<Revision> {
    let nodes = &resource.status.node_statuses;
    let earlier = || revisions.range(..than).rev().map(|(number, _)| *number);
    let running = earlier().find(|number| nodes.iter().any(|node| node.current() == Some(*number)));
    let not_failed =
        earlier().find(|number| nodes.iter().all(|node| node.failed() != Some(*number)));
    match running.or(not_failed) {
        Some(number) => Ok(number),
        None => Err(format!(
            "{} has no revision before {than} that did not fail; name one",
            resource.display_name()
        )
        .into()),
    }
}

pub fn find<'a>(
    resource: &Resource,
    revisions: &'a BTreeMap<Revision, StoredRevision>,
    number: Revision,
) -> Result<&'a StoredRevision> {
    if let Some(revision) = revisions.get(&number) {
        return Ok(revision);
    }
    let kept: Vec<String> = revisions.keys().map(ToString::to_string).collect();
    Err(format!(
        "{} has no revision {number}; it keeps {}",
        resource.display_name(),
        kept.join(", ")
    )
    .into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plugin::test_resource::{revisions, set};

    #[test]
    fn the_previous_revision_is_one_that_runs_or_else_one_that_did_not_fail() {
        let before_4 =
            |node| previous(&set(json!({"nodeStatuses": [node]})), &revisions(1..=4), 4).unwrap();
        assert_eq!(before_4(json!({"nodeName": "a", "currentRevision": 1})), 1);
        assert_eq!(
            before_4(json!({"nodeName": "a", "currentRevision": 4, "lastFailedRevision": 3})),
            2
        );
        assert!(previous(&set(json!({})), &revisions([4]), 4).is_err());
    }

    #[test]
    fn a_reason_is_shortened() {
        let reason = "pinned to revision 1,optional secret/tls has been created,required configmap/pod has changed";
        assert_eq!(
            describe_changes(reason, &set(json!({}))),
            "pinned to revision 1, secret/tls added, pod changed"
        );
    }
}
