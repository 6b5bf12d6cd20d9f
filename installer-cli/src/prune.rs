//! Removing revisions from a node: `prune` and `uninstall`.

use std::path::{Path, PathBuf};

use installer_api::Revision;
use installer_api::names;

use crate::disk::{self, Context, Result};
use crate::live::{Live, Switch};
use crate::site::{Folder, Site};

/// Removes the revision folders whose numbers are `unwanted`, unless the live or the last good
/// manifest uses them. The caller holds the lock.
pub fn folders(site: &Site, unwanted: impl Fn(Revision) -> bool) -> Result<()> {
    let last_good = site.last_good()?;
    let mut users = Vec::new();
    for path in last_good.iter().chain([&site.live()]) {
        users.extend(disk::read(path)?);
    }
    let pods = users.iter().filter_map(|bytes| installer_api::manifest::Manifest::parse(bytes).ok());
    let installed_from: Vec<_> = pods.filter_map(|pod| site.folder_of(&pod)).collect();
    let texts: Vec<_> = users.iter().map(|bytes| String::from_utf8_lossy(bytes)).collect();
    let is_mounted = |name: &str| {
        let mut words =
            texts.iter().flat_map(|text| text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '.'));
        words.any(|word| word == name)
    };
    let is_last_good =
        |name: &str| last_good.as_deref().and_then(Path::parent).is_some_and(|folder| folder.ends_with(name));

    let is_used =
        |folder: &Folder| installed_from.contains(folder) || is_mounted(&folder.name) || is_last_good(&folder.name);
    let (used, mut doomed): (Vec<_>, Vec<_>) = site.folders()?.into_iter().partition(is_used);
    // After an etcd restore a number can have two folders, and the one that is not in use is stale.
    doomed.retain(|folder| unwanted(folder.revision) || used.iter().any(|used| used.revision == folder.revision));
    if doomed.is_empty() {
        return Ok(());
    }
    // Moved away first, so that a crash leaves no half-emptied folder that could be restored.
    let bin = site.staging()?;
    for folder in doomed {
        let path = site.resource_dir.join(&folder.name);
        std::fs::rename(&path, bin.path().join(&folder.name)).doing("remove", &path)?;
        tracing::info!(revision = folder.revision, "pruned {}", path.display());
    }
    disk::sync(&site.resource_dir)?;
    disk::remove(bin.path())
}

fn revision_or_nothing(text: &str) -> std::result::Result<Option<Revision>, std::num::ParseIntError> {
    (!text.is_empty()).then(|| text.trim().parse()).transpose()
}

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    /// Revisions above this one stay
    #[arg(long, value_parser = clap::value_parser!(i32).range(1..), value_name = "N")]
    max_eligible_revision: Revision,
    /// These revisions stay
    #[arg(long, value_delimiter = ',', value_parser = revision_or_nothing, value_name = "NUMBERS")]
    protected_revisions: Vec<Option<Revision>>,
    /// Where revisions are kept
    #[arg(long, value_name = "DIR")]
    resource_dir: PathBuf,
    /// The pod's ConfigMap, which the folders are named after
    #[arg(long, value_parser = names::object_name, value_name = "NAME")]
    static_pod_name: String,
    /// The kubelet's manifest folder; the live manifest's revision stays [default: "manifests", beside --resource-dir]
    #[arg(long, value_name = "DIR")]
    pod_manifest_dir: Option<PathBuf>,
}

impl Args {
    pub async fn run(self) -> Result<String> {
        std::fs::read_dir(&self.resource_dir).doing("list", &self.resource_dir)?;
        let manifest_dir = self.pod_manifest_dir.unwrap_or_else(|| self.resource_dir.with_file_name("manifests"));
        let site = Site::new(&self.resource_dir, &manifest_dir, &self.static_pod_name, None)?;
        let _lock = site.lock().await?;
        folders(&site, |number| {
            number <= self.max_eligible_revision && !self.protected_revisions.contains(&Some(number))
        })?;
        Ok(String::new())
    }
}

#[derive(clap::Args)]
pub struct UninstallArgs {
    /// The StaticPodSet
    #[arg(long, value_parser = names::object_name, value_name = "NAME")]
    set: String,
    /// Its namespace
    #[arg(long, value_parser = names::object_name)]
    namespace: String,
    /// The set's own folder of revisions
    #[arg(long, value_name = "DIR")]
    resource_dir: PathBuf,
    /// The kubelet's manifest folder
    #[arg(long, default_value = names::MANIFEST_DIR, value_name = "DIR")]
    pod_manifest_dir: PathBuf,
    /// The live manifest's file name [default: the set's name, with "-pod.yaml"]
    #[arg(long, value_parser = names::manifest_name, value_name = "FILE")]
    manifest_name: Option<String>,
}

impl UninstallArgs {
    /// Manifests that the set did not write stay, and so do the copies of those that it replaced.
    pub async fn run(self) -> Result<String> {
        let site = Site::of_pod(&self.resource_dir, &self.pod_manifest_dir, &self.set, self.manifest_name.as_deref())?
            .owned_by(&self.namespace, &self.set);
        let _lock = site.lock().await?;
        let live = Live::read(&site)?;
        let switch = Switch::to(Vec::new(), &live).stage(&site, &live, "")?;
        switch.keep_foreign(&site)?;
        switch.publish(&site)?;
        disk::remove(&site.last_good_link())?;
        disk::remove(&site.record())?;
        folders(&site, |_| true)?;
        Ok(String::new())
    }
}
