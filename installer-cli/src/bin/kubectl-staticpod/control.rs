//! The commands that change a set: `undo`, `pause`, `resume`, `restart` and `retry`.

use installer_api::Revision;
use installer_api::client::Api;
use installer_api::names::annotation;
use serde_json::{Value, json};

use crate::history::{find, previous};
use crate::subject::{Name, Subject};
use crate::{Format, Result, Target, output};

#[derive(clap::Args)]
pub struct Set {
    /// The set
    name: Name,
    /// Print the changed set instead of a message
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Roll out an earlier revision's pod and files again
    #[command(after_help = "Example:\n  kubectl staticpod undo web --to-revision 3")]
    Undo {
        #[command(flatten)]
        set: Set,
        /// The revision [default: the newest earlier one that a node runs, or else that did not fail]
        #[arg(long, value_name = "N")]
        to_revision: Option<Revision>,
    },
    /// Start no further node
    #[command(after_help = "Example:\n  kubectl staticpod pause web")]
    Pause(Set),
    /// Go on with a paused rollout
    #[command(after_help = "Example:\n  kubectl staticpod resume web --follow-inputs")]
    Resume {
        #[command(flatten)]
        set: Set,
        /// After an undo: follow the template and its inputs again
        #[arg(long)]
        follow_inputs: bool,
    },
    /// Restart the pod on every node, in turn
    #[command(after_help = "Example:\n  kubectl staticpod restart web")]
    Restart(Set),
    /// Retry the nodes that failed now, without waiting out their delay
    #[command(after_help = "Example:\n  kubectl staticpod retry web --overwrite")]
    Retry {
        #[command(flatten)]
        set: Set,
        /// Let the latest revision replace manifests that were changed on their nodes; copies are kept
        #[arg(long)]
        overwrite: bool,
    },
}

impl Command {
    pub async fn run(self, target: &Target) -> Result<()> {
        let (Self::Undo { set, .. }
        | Self::Pause(set)
        | Self::Resume { set, .. }
        | Self::Restart(set)
        | Self::Retry { set, .. }) = &self;
        let Set { name, output: format } = set;
        if matches!(name, Name::OpenShift(_)) {
            return Err("only status, history and diff work on OpenShift's resources".into());
        }
        let api = target.connect().await?;
        let set = Subject::get(&api, target, name).await?;
        let (patch, message) = self.change(&api, &set).await?;
        let changed: Value = api.merge(&set.path(), &patch).await?;
        let is_held = changed["spec"]["paused"] == true && !matches!(self, Self::Pause(_));
        let held = if is_held { "It is paused, so no node starts until you resume it.\n" } else { "" };
        format.map_or_else(
            || output::print(&format!("{}: {message}\n{held}", set.title())),
            |format| format.print(&changed),
        )
    }

    async fn change(&self, api: &Api, set: &Subject) -> Result<(Value, String)> {
        let status = &set.stored.status;
        let latest = || status.latest().ok_or_else(|| format!("{} has no revision yet", set.title()));
        let unpin = format!("kubectl staticpod resume {} -n {} --follow-inputs", set.name(), set.namespace);
        Ok(match *self {
            Self::Undo { to_revision, .. } => {
                let revisions = set.revisions(api, false).await?;
                let number = match to_revision {
                    Some(number) => number,
                    None if !set.stored.spec["pinnedRevision"].is_null() => {
                        return Err(format!("{} is pinned by an earlier undo; pass --to-revision", set.title()).into());
                    }
                    // The last edit was refused, so the latest revision is what came before it.
                    None if status.condition("Progressing").is_some_and(|condition| condition.reason == "Blocked") => {
                        latest()?
                    }
                    None => previous(set, &revisions, latest()?)?,
                };
                find(set, &revisions, number)?;
                let message = format!(
                    "going back to the pod and files of revision {number}.\nEdits to its template and inputs are ignored until you run:\n  {unpin}"
                );
                (json!({ "spec": { "pinnedRevision": number } }), message)
            }
            Self::Pause { .. } => {
                (json!({ "spec": { "paused": true } }), "paused; an install under way goes on".into())
            }
            Self::Resume { follow_inputs: true, .. } => (
                json!({ "spec": { "paused": false, "pinnedRevision": null } }),
                "resumed, and following its template and inputs".into(),
            ),
            Self::Resume { .. } => {
                let pinned = set.stored.spec["pinnedRevision"]
                    .as_i64()
                    .map(|pinned| format!(", and still pinned to revision {pinned}. To end that, run:\n  {unpin}"));
                (json!({ "spec": { "paused": false } }), format!("resumed{}", pinned.unwrap_or_default()))
            }
            Self::Restart { .. } => (
                json!({ "spec": { "forceRedeploymentReason": format!("restarted at {}", chrono::Utc::now().to_rfc3339()) } }),
                "restarting".into(),
            ),
            Self::Retry { overwrite, .. } => {
                let latest = latest()?;
                let failing = || {
                    status.node_statuses.iter().filter(|node| {
                        node.failed() == Some(latest) && (node.target().is_some() || node.current() < Some(latest))
                    })
                };
                // The time comes from the status, so that this machine's clock plays no part.
                let through = failing().filter_map(|node| node.last_failed_time).max();
                if through.is_none() && !overwrite {
                    return Ok((json!({}), "no node is waiting to retry".into()));
                }
                let mut annotations = json!({ annotation::RETRY: through });
                if overwrite {
                    annotations[annotation::OVERWRITE] = latest.to_string().into();
                }
                let how = if overwrite { ", over manifests that were changed" } else { "" };
                (json!({ "metadata": { "annotations": annotations } }), format!("retrying revision {latest} now{how}"))
            }
        })
    }
}
