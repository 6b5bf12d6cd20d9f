//! The commands that change a set: `undo`, `pause`, `resume`, `restart` and `retry`.

use installer_api::Revision;
use installer_api::client::Api;
use installer_api::manifest::InputKind;
use installer_api::protocol::{annotation, names};
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use serde_json::{Value, json};

use crate::plugin::resource::{Kind, Name, Resource};
use crate::plugin::{Connection, Format, Result, lease, output, revisions, undo};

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
        /// The revision [default: the last stable one before the latest, or before the pinned one]
        #[arg(long, value_name = "N")]
        to_revision: Option<Revision>,
    },
    /// Start no further node
    #[command(after_help = "Example:\n  kubectl staticpod pause web")]
    Pause(Set),
    /// Go on with a paused rollout, or call off a release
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
    pub async fn run(self, connection: &Connection) -> Result<()> {
        let (Self::Undo { set, .. }
        | Self::Pause(set)
        | Self::Resume { set, .. }
        | Self::Restart(set)
        | Self::Retry { set, .. }) = &self;
        let Set {
            name,
            output: format,
        } = set;
        if name.kind != Kind::Set {
            return Err("only status, history and diff work on OpenShift's resources".into());
        }
        let api = connection.connect().await?;
        let set = Resource::get(&api, connection, name).await?;
        let (mut patch, message) = self.change(&api, &set).await?;
        if matches!(self, Self::Resume { .. }) {
            patch["metadata"]["annotations"][annotation::RELEASE] = Value::Null;
        }
        let changed = set
            .collection(&api)
            .merge_and_get(set.name(), &patch)
            .await?;
        if let Some(absence) = lease::controller_absence(&api, &set).await {
            return Err(format!("{} was changed, but {absence}", set.display_name()).into());
        }
        if let Some(format) = format {
            return format.print(&changed);
        }
        let mut text = format!("{}: {message}\n", set.display_name());
        if changed["spec"]["paused"] == true && !matches!(self, Self::Pause(_)) {
            text += "It is paused, so no node starts until you resume it.\n";
        }
        output::print(&text)
    }

    /// The patch to send, and what to tell the user.
    async fn change(&self, api: &Api, set: &Resource) -> Result<(Value, String)> {
        let status = &set.status;
        let unpin = format!(
            "kubectl staticpod resume {} -n {} --follow-inputs",
            set.name(),
            set.namespace
        );
        Ok(match *self {
            Self::Undo { to_revision, .. } => {
                let revisions = revisions::list(api, set, &[InputKind::ConfigMap]).await?;
                let number = match to_revision {
                    Some(number) => number,
                    None => {
                        let has_latest_inputs = revisions::has_latest_inputs(api, set).await?;
                        undo::target(
                            set,
                            &Vec::from_iter(revisions.keys().copied()),
                            has_latest_inputs,
                        )?
                    }
                };
                revisions::find(set, &revisions, number)?;
                let message = format!(
                    "going back to the pod and files of revision {number}.\nEdits to its template and inputs are ignored until you run:\n  {unpin}"
                );
                (json!({ "spec": { "pinnedRevision": number } }), message)
            }
            Self::Pause { .. } => (
                json!({ "spec": { "paused": true } }),
                "paused; an install under way goes on".into(),
            ),
            Self::Resume {
                follow_inputs: true,
                ..
            } => (
                json!({ "spec": { "paused": false, "pinnedRevision": null } }),
                "resumed, and following its template and inputs".into(),
            ),
            Self::Resume { .. } => {
                let pinned = set.pinned_revision().map(|pinned| {
                    format!(", and still pinned to revision {pinned}. To end that, run:\n  {unpin}")
                });
                (
                    json!({ "spec": { "paused": false } }),
                    format!("resumed{}", pinned.unwrap_or_default()),
                )
            }
            Self::Restart { .. } => (
                json!({ "spec": { "forceRedeploymentReason": format!("restarted at {}", chrono::Utc::now().to_rfc3339()) } }),
                "restarting".into(),
            ),
            Self::Retry { overwrite, .. } => {
                let latest = set.latest()?;
                let failing = status
                    .node_statuses
                    .iter()
                    .filter(|node| node.unresolved_failure(latest).is_some());
                // The time comes from the status, so that this machine's clock plays no part.
                let node_failure = failing.filter_map(|node| node.last_failed_time).max();
                let through =
                    node_failure.max(status.revision_failure(latest).map(|failure| failure.since));
                let is_pulling_again = delete_stuck_installers(api, set).await?;
                if through.is_none() && !overwrite {
                    let message = if is_pulling_again {
                        "pulling the images again"
                    } else {
                        "no node is waiting to retry"
                    };
                    return Ok((json!({}), message.into()));
                }
                let mut annotations = json!({ annotation::RETRY: through });
                if overwrite {
                    annotations[annotation::OVERWRITE] = latest.to_string().into();
                }
                let how = if overwrite {
                    ", over manifests that were changed"
                } else {
                    ""
                };
                (
                    json!({ "metadata": { "annotations": annotations } }),
                    format!("retrying revision {latest} now{how}"),
                )
            }
        })
    }
}

/// The kubelet waits up to five minutes between pulls for one pod, and not at all for a new one. The
/// controller creates each installer again. Returns whether there were any.
async fn delete_stuck_installers(api: &Api, set: &Resource) -> Result<bool> {
    if !set.status.is_condition_true("Degraded") {
        return Ok(false);
    }
    let pods = api.namespaced::<Pod>(&set.namespace);
    let params = ListParams::default()
        .labels(&format!(
            "app=installer,{}={}",
            names::SET_LABEL,
            set.name()
        ))
        .fields("status.phase=Pending");
    let mut has_deleted = false;
    for pod in pods.list(&params).await? {
        let status = pod.status.unwrap_or_default();
        let containers = status
            .init_container_statuses
            .into_iter()
            .chain(status.container_statuses)
            .flatten();
        let mut reasons = containers.filter_map(|container| container.state?.waiting?.reason);
        if let Some(name) = &pod.metadata.name
            && reasons.any(|reason| names::is_image_error(&reason))
        {
            pods.delete(name, pod.metadata.uid.as_deref()).await?;
            has_deleted = true;
        }
    }
    Ok(has_deleted)
}
