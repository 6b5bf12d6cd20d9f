//! Putting an earlier manifest back. The controller's fallback, the monitor and `restore` all end here.

use std::path::{Path, PathBuf};

use installer_api::Revision;
use installer_api::manifest::{Manifest, items};
use installer_api::names::{annotation, is_pod_file};
use installer_api::report::{Reason, Report};
use installer_api::set::OnFailure;

use crate::disk::{self, Result};
use crate::live::{Author, Live, Switch};
use crate::place::Place;
use crate::site::{Site, read_manifest};

/// Why a revision is being undone.
pub struct Cause<'a> {
    pub revision: Revision,
    pub reason: &'a str,
    pub message: &'a str,
}

/// Goes back to the last good manifest, or says with [`Reason::Halted`] why not. The caller holds the lock.
pub fn fall_back(site: &Site, policy: OnFailure, stamp: &str, cause: &Cause) -> Result<()> {
    let halt = |why: &str| Err(Report::new(Reason::Halted, format!("{why}. {}", cause.message)));
    let live = Live::read(site)?;
    let failed = live.main(site);
    if failed.is_some_and(|pod| {
        pod.annotation(annotation::INSTALL) == Some(stamp) && pod.annotation(annotation::FALLBACK_FOR).is_some()
    }) {
        return Ok(());
    }
    if site.owner.is_some() && live.get(&site.manifest_name).is_some_and(|file| file.author != Author::Installer) {
        return halt("the manifest was changed on the node, so it is left alone");
    }
    let Some((path, good)) = last_good(site, cause.revision)? else {
        return halt("the node has no earlier revision to go back to");
    };
    match policy {
        OnFailure::Halt => halt("onFailure is Halt"),
        OnFailure::Auto if failed.is_some_and(|failed| may_have_migrated_data(failed, &good)) => halt(
            "an image changed and the pod writes to a hostPath, so going back could harm its data; onFailure: Fallback allows it",
        ),
        OnFailure::Auto | OnFailure::Fallback => put_back(site, &live, &path, good, stamp, cause),
    }
}

fn last_good(site: &Site, failed: Revision) -> Result<Option<(PathBuf, Manifest)>> {
    let mut candidates = Vec::from_iter(site.last_good()?);
    // library-go's controller marks none, and takes the revision before.
    if site.owner.is_none() && candidates.is_empty() {
        let earlier = site.folders()?.into_iter().rev().filter(|folder| folder.revision < failed);
        candidates.extend(earlier.map(|folder| site.copy_in(&folder.name)));
    }
    let live_folder =
        read_manifest(&site.live())?.filter(|pod| pod.revision() == Some(failed)).and_then(|pod| site.folder_of(&pod));
    for path in candidates {
        match read_manifest(&path)? {
            Some(pod) if live_folder.is_none() || site.folder_of(&pod) != live_folder => return Ok(Some((path, pod))),
            _ => {}
        }
    }
    Ok(None)
}

fn may_have_migrated_data(failed: &Manifest, good: &Manifest) -> bool {
    let is_host_path = |name: &serde_json::Value| {
        items(&failed.spec()["volumes"]).iter().any(|volume| volume["name"] == *name && !volume["hostPath"].is_null())
    };
    let mut mounts = failed.containers().flat_map(|(_, container)| items(&container["volumeMounts"]));
    failed.images() != good.images() && mounts.any(|mount| mount["readOnly"] != true && is_host_path(&mount["name"]))
}

fn put_back(site: &Site, live: &Live, path: &Path, mut pod: Manifest, stamp: &str, cause: &Cause) -> Result<()> {
    pod.annotate(annotation::FALLBACK_FOR, cause.revision);
    pod.annotate(annotation::FALLBACK_REASON, cause.reason);
    pod.annotate(annotation::FALLBACK_MESSAGE, cause.message);
    if let Some(owner) = &site.owner {
        pod.annotate(annotation::OWNER, owner);
    }
    let mut manifests = Vec::new();
    if let Some(folder) = site.folder_of(&pod).filter(|folder| path == site.copy_in(&folder.name)) {
        let dir = site.resource_dir.join(&folder.name);
        let is_extra = |name: &String| is_pod_file(name) && *name != site.copy_name() && *name != site.monitor_name();
        for name in disk::list(&dir)?.into_iter().map(|(name, _)| name).filter(is_extra) {
            if let Some(mut extra) = read_manifest(&dir.join(&name))? {
                extra.annotate(annotation::FOLDER, &folder.name);
                manifests.push((name, extra));
            }
        }
    }
    manifests.push((site.manifest_name.clone(), pod));
    let mut switch = Switch::to(manifests, live);
    // The monitor may be the caller, and its pod carries the verdict.
    switch.remove.retain(|name| *name != site.monitor_name());
    switch.check(site, live)?;
    let staged = switch.stage(site, live, stamp)?;
    staged.keep_foreign(site)?;
    staged.publish(site)?;
    tracing::warn!(revision = cause.revision, "put {} back: {}", path.display(), cause.message);
    Ok(())
}

#[derive(clap::Args)]
pub struct Args {
    /// The static pod, as `inspect` names it
    name: String,
    /// The revision to put back, by number or by folder [default: the last good one]
    #[arg(long, value_name = "N")]
    revision: Option<String>,
    #[command(flatten)]
    place: Place,
}

impl Args {
    pub async fn run(self) -> Result<String> {
        let wrong = |message: String| Report::new(Reason::InstallerFailed, message);
        let site = <[Site; 1]>::try_from(self.place.sites(Some(&self.name))?)
            .map(|[site]| site)
            .map_err(|_| wrong(format!("several static pods are called {}; write NAMESPACE/NAME", self.name)))?;
        let _lock = site.lock().await?;
        let live = Live::read(&site)?;
        let folders = site.folders()?;
        let running = live
            .main(&site)
            .and_then(Manifest::revision)
            .or(folders.last().map(|folder| folder.revision))
            .unwrap_or_default();
        let chosen = match &self.revision {
            None => last_good(&site, running)?,
            Some(wanted) => {
                let matching: Vec<_> = folders
                    .iter()
                    .filter(|folder| folder.name == *wanted || folder.revision.to_string() == *wanted)
                    .collect();
                if let [first, second, ..] = matching[..] {
                    return Err(wrong(format!(
                        "both {} and {} are revision {wanted}; pass the folder's name",
                        first.name, second.name
                    )));
                }
                let path = matching.first().map(|folder| site.copy_in(&folder.name));
                path.clone().zip(path.as_deref().map_or(Ok(None), read_manifest)?)
            }
        };
        let (path, pod) = chosen.ok_or_else(|| {
            let wanted =
                self.revision.as_ref().map_or("earlier good revision".into(), |wanted| format!("revision {wanted}"));
            wrong(format!(
                "{} has no {wanted} on this node; pass --revision with one that `installer-cli inspect` lists",
                site.title()
            ))
        })?;
        // Under the live stamp, the controller takes this for a fallback and does not undo it at once.
        let stamp = live.main(&site).and_then(|pod| pod.annotation(annotation::INSTALL)).unwrap_or("by-hand");
        let cause = Cause {
            revision: running,
            reason: "RestoredByHand",
            message: "restored by hand with installer-cli restore",
        };
        put_back(&site, &live, &path, pod, stamp, &cause)?;
        Ok(format!(
            "Restored {} from {}.\nIts controller will try the latest revision again later; pin or fix that revision first.\n",
            site.title(),
            path.display()
        ))
    }
}
