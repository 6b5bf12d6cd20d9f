//! Finding the static pods on a node from its disk alone.

use std::path::PathBuf;

use installer_api::names;
use installer_api::report::{Reason, Report};

use crate::disk::{self, Result};
use crate::site::Site;

#[derive(clap::Args)]
pub struct Place {
    /// Where revisions are kept
    #[arg(long, default_value = names::RESOURCE_DIR, value_name = "DIR")]
    resource_dir: PathBuf,
    /// The kubelet's manifest folder
    #[arg(long, default_value = names::MANIFEST_DIR, value_name = "DIR")]
    pod_manifest_dir: PathBuf,
}

impl Place {
    /// The static pods called `name`, or all of them. There is at least one.
    pub fn sites(&self, name: Option<&str>) -> Result<Vec<Site>> {
        let mut sites = self.discover()?;
        sites.retain(|site| name.is_none_or(|name| [site.title(), site.pod_name(), &site.stem].contains(&name)));
        if sites.is_empty() {
            let (what, dir) = (name.unwrap_or("any static pod"), self.resource_dir.display());
            return Err(Report::new(
                Reason::InstallerFailed,
                format!("{dir} holds no revision of {what}; check --resource-dir"),
            ));
        }
        Ok(sites)
    }

    fn discover(&self) -> Result<Vec<Site>> {
        let Self { resource_dir, pod_manifest_dir } = self;
        let mut sites: Vec<Site> = Vec::new();
        for (name, _) in disk::list(resource_dir)?.into_iter().filter(|(_, kind)| kind.is_dir()) {
            if let Some((namespace, set)) = name.split_once('_') {
                let mut site =
                    Site::of_pod(&resource_dir.join(&name), pod_manifest_dir, set, None)?.owned_by(namespace, set);
                if let Some(recorded) = disk::read(&site.record())? {
                    let recorded = names::manifest_name(&String::from_utf8_lossy(&recorded));
                    site.manifest_name = recorded.unwrap_or(site.manifest_name);
                }
                if !site.folders()?.is_empty() {
                    sites.push(site);
                }
            } else if let Some((stem, number)) = name.rsplit_once('-')
                && names::number(number).is_some()
                && !sites.iter().any(|site| site.owner.is_none() && site.stem == stem)
            {
                sites.push(Site::new(resource_dir, pod_manifest_dir, stem, None)?);
            }
        }
        Ok(sites)
    }
}
