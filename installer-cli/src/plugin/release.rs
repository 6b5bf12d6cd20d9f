//! `release`: handing a set's pods back to their nodes, and then deleting the set.

use std::path::PathBuf;
use std::time::Duration;

use installer_api::client::{Api, ApiError};
use installer_api::manifest::{Manifest, differences, lenient_documents};
use installer_api::protocol::{FoundManifest, UninstallMode, annotation, names};
use installer_api::text::join_first_few;
use serde_json::json;

use super::node_files::{Reader, Request};
use super::output::{escape_controls, print};
use super::resource::{Kind, Name, Resource};
use super::{Connection, Result, lease};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// The set
    name: Name,
    /// Put back the manifests that the set adopted, within maxUnavailable
    #[arg(long)]
    restore: bool,
    /// Restore them although that drops changes
    #[arg(long, requires = "restore")]
    yes: bool,
    #[command(flatten)]
    reader: Reader,
    /// Where the nodes keep revisions
    #[arg(long, default_value = names::RESOURCE_DIR, value_name = "DIR")]
    resource_dir: PathBuf,
}

impl Args {
    pub async fn run(self, connection: &Connection) -> Result<()> {
        if self.name.kind != Kind::Set {
            return Err("only a StaticPodSet can be released".into());
        }
        let api = connection.connect().await?;
        let set = Resource::get(&api, connection, &self.name).await?;
        if set.spec["paused"] == true {
            return Err(format!("{} is paused; resume it first", set.display_name()).into());
        }
        if let Some(absence) = lease::controller_absence(&api, &set).await {
            return Err(format!("{} was not changed, since {absence}", set.display_name()).into());
        }
        if set.release_mode() == Some(UninstallMode::Restore) && !self.restore {
            let resume = set.layout.plugin_command("resume");
            return Err(format!("{} is being restored; add --restore to finish that, or call it off with `{resume}`", set.display_name()).into());
        }
        let mut mode = UninstallMode::Keep;
        if self.restore {
            self.warn_of_losses(&api, &set).await?;
            mode = UninstallMode::Restore;
        }

        let sets = set.collection(&api);
        sets.merge(
            set.name(),
            &json!({"metadata": {"annotations": {annotation::RELEASE: mode}}}),
        )
        .await?;
        self.await_nodes(&api, connection).await?;
        sets.delete(set.name(), set.metadata.uid.as_deref()).await?;
        print(&format!(
            "{}: released and deleted; its pods go on running\n",
            set.display_name()
        ))
    }

    async fn warn_of_losses(&self, api: &Api, set: &Resource) -> Result<()> {
        let nodes = set.status.node_statuses.iter();
        let requests: Vec<Request> = nodes
            .map(|node| Request {
                node: node.node_name.clone(),
                pods: vec![set.name().into()],
            })
            .collect();
        let found = self
            .reader
            .read(
                api,
                &set.namespace,
                &requests,
                Some(self.resource_dir.clone()),
            )
            .await?;
        let mut drops_changes = false;
        for (Request { node, .. }, found) in requests.iter().zip(found) {
            let warning = match found.first().and_then(|found| losses(set, found)) {
                None => {
                    "it has no adopted manifest that can be put back, so its pod stays as it is"
                        .into()
                }
                Some(fields) if fields.is_empty() => continue,
                Some(fields) => {
                    drops_changes = true;
                    format!(
                        "restoring drops the changes to {}",
                        join_first_few(&fields, ", ")
                    )
                }
            };
            eprintln!("warning: {node}: {}", escape_controls(&warning));
        }
        if drops_changes && !self.yes {
            return Err("nothing was changed. An older image may be unable to read what a newer one stored; to restore anyway, add --yes".into());
        }
        Ok(())
    }

    /// The controller drops each node from the status once that has its pod back.
    async fn await_nodes(&self, api: &Api, connection: &Connection) -> Result<()> {
        let mut reported = None;
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let set = match Resource::get(api, connection, &self.name).await {
                // The pod that is being restored may be the API server.
                Err(error) if error.downcast_ref().is_some_and(ApiError::is_transient) => continue,
                set => set?,
            };
            let left = set.status.node_statuses.len();
            if set.is_releasing() && left == 0 {
                return Ok(());
            }
            if set.release_mode().is_none() {
                return Err("the release was called off".into());
            }
            let degraded = set
                .status
                .condition("Degraded")
                .filter(|condition| set.is_releasing() && condition.is_true());
            let problem = match degraded {
                Some(degraded) => Some(degraded.message.clone()),
                None => lease::controller_absence(api, &set).await,
            };
            if let Some(problem) = problem {
                return Err(format!("the release is stuck, and will go on if that is fixed; then run this again. {problem}").into());
            }
            if reported.replace(left) != Some(left) {
                print(&format!("{}: nodes left: {left}\n", set.display_name()))?;
            }
        }
    }
}

/// The fields in which the live pod differs from the adopted one. `None` means that the node has no such one.
fn losses(set: &Resource, found: &FoundManifest) -> Option<Vec<String>> {
    let as_installed = |bytes: &[u8]| {
        let pod = Manifest::new(lenient_documents(bytes).ok()?.into_iter().next()?).ok()?;
        let mut pod = set.layout.example_manifest(&pod).ok()?;
        pod.drop_annotations(annotation::is_added_by_installer);
        Some(pod.normalized())
    };
    let original = as_installed(&found.original.as_ref()?.0)?;
    Some(differences(
        &original,
        &as_installed(&found.bytes.0).unwrap_or_default(),
    ))
}
