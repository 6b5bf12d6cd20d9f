//! `history`: each revision, and what became of it.

use chrono::Utc;
use futures::{StreamExt, TryStreamExt, stream};
use installer_api::client::CONCURRENCY;
use installer_api::manifest::InputKind;
use installer_api::protocol::InputChange;
use installer_api::resource::{RevisionPhase, Status};
use installer_api::text::join_first_few;
use installer_api::{Revision, Time};
use serde_json::json;

use super::output::{format_duration, print, table};
use super::resource::{Name, Resource};
use super::{Connection, Format, Result, revisions};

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
        let revisions = revisions::list(&api, &resource, &[InputKind::ConfigMap]).await?;
        let names: Vec<String> = revisions
            .keys()
            .map(|number| resource.layout.names.revision_status(*number))
            .collect();
        let reads = stream::iter(&names)
            .map(|name| api.get_content(&resource.namespace, InputKind::ConfigMap, name));
        let markers: Vec<_> = reads.buffered(CONCURRENCY).try_collect().await?;
        for (number, marker) in revisions.into_keys().zip(markers) {
            let Some(marker) = marker else { continue };
            let phase = resource.status.revision(number).map(|entry| entry.phase);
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
                json!({ "revision": number, "created": created, "phase": phase, "reason": reason, "nodes": nodes }),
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
                fate(&resource.status, number),
                runs_on,
                describe_changes(reason, &resource),
            ]);
        }
        match self.output {
            Some(format) => format.print(&data.into()),
            None => print(&table(
                &["REVISION", "AGE", "RESULT", "RUNS ON", "CHANGE"],
                rows,
            )),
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

fn fate(status: &Status, revision: Revision) -> String {
    let Some(entry) = status.revision(revision) else {
        return "-".into();
    };
    let is_latest = status.latest() == Some(revision);
    match (entry.phase, &entry.node_name) {
        (RevisionPhase::Stable, _) => "stable",
        (RevisionPhase::Failed, Some(node)) => return format!("failed on {node}"),
        (RevisionPhase::Failed, None) => "failed",
        (RevisionPhase::Pending, _) if is_latest => "pending",
        (RevisionPhase::Canary, _) if is_latest => "soaking",
        (RevisionPhase::Promoted, _) if is_latest => "rolling out",
        (RevisionPhase::Pending, _) => "never ran",
        (RevisionPhase::Canary | RevisionPhase::Promoted, _) => "replaced early",
    }
    .into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plugin::test_resource::set;

    #[test]
    fn a_reason_is_shortened() {
        let reason = "pinned to revision 1,optional secret/tls has been created,required configmap/pod has changed";
        assert_eq!(
            describe_changes(reason, &set(json!({}))),
            "pinned to revision 1, secret/tls added, pod changed"
        );
    }
}
