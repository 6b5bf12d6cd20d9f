//! Steps 3 and 5: staging a revision, and putting it in place.

use std::path::PathBuf;

use installer_api::event::Event;
use installer_api::names::is_pod_file;
use installer_api::order::Order;

use super::bundle::Bundle;
use super::takeover::Takeover;
use crate::certs::StagedCerts;
use crate::disk::{self, Result, Scratch, Staged};
use crate::live::{Live, StagedSwitch, Switch};
use crate::site::Site;
use crate::tree;

/// Whether an entry of a revision's folder holds no input.
pub fn is_beside_inputs(name: &str) -> bool {
    !matches!(name, "configmaps" | "secrets" | "volumes")
}

enum Folder {
    /// A whole new folder.
    New,
    /// The folder is in place, perhaps in use, and holds the right files. Only its manifests are new.
    Present(Vec<Staged>),
}

/// An install whose every byte is durable, and of which the kubelet has seen nothing.
pub struct StagedInstall {
    staging: Scratch,
    path: PathBuf,
    folder: Folder,
    certs: Option<StagedCerts>,
    switch: StagedSwitch,
    record: Option<Staged>,
}

impl StagedInstall {
    pub fn new(
        site: &Site,
        bundle: &Bundle,
        switch: Switch,
        live: &Live,
        certs: Option<StagedCerts>,
        stamp: &str,
    ) -> Result<Self> {
        let staging = site.staging()?;
        let path = site.resource_dir.join(&bundle.folder);
        let copies = switch.write.iter().map(|(name, pod)| {
            (if *name == site.manifest_name { site.copy_name() } else { name.clone() }, pod.clone().seal(stamp))
        });
        let copies: Vec<(String, Vec<u8>)> = copies.collect();
        // A stray file is no reason to replace a folder that a pod has mounted. Another revision's manifest is.
        let is_stale_copy = |name: &str| is_pod_file(name) && copies.iter().all(|(copy, _)| copy != name);
        let folder = if bundle.files.is_at(&path, |name| is_beside_inputs(name) && !is_stale_copy(name))? {
            Folder::Present(
                copies.iter().map(|(name, bytes)| site.stage(&path.join(name), bytes)).collect::<Result<_>>()?,
            )
        } else {
            // A set's files have the modes that its pod asks for, so their folder shuts other users out.
            let root = staging.path().join("revision");
            let mut unsynced = bundle.files.write(&root, if site.owner.is_some() { 0o700 } else { 0o755 })?;
            for (name, bytes) in &copies {
                disk::new_file(&root.join(name), bytes, 0o600)?;
                unsynced.push(root.join(name));
            }
            tree::sync_all(&unsynced)?;
            Folder::New
        };
        let needs_record =
            site.owner.is_some() && disk::read(&site.record())?.as_deref() != Some(site.manifest_name.as_bytes());
        let record = needs_record.then(|| site.stage(&site.record(), site.manifest_name.as_bytes())).transpose()?;
        Ok(Self { switch: switch.stage(site, live, stamp)?, staging, path, folder, certs, record })
    }

    /// Each step leaves the node whole: files come before the manifests that use them.
    pub fn publish(self, site: &Site, live: &Live, takeover: Takeover, order: Option<&Order>) -> Result<Vec<Event>> {
        // Step 4 may have waited out an outage, which is just when an admin edits a manifest.
        live.check_unchanged(site, &self.switch)?;
        let kept = self.switch.keep_foreign(site)?;
        let adopted = kept.iter().find(|(name, _)| takeover == Takeover::Adopt && *name == site.manifest_name);
        if let Some(manifest) = adopted.map(|(_, copy)| copy.clone()).or_else(|| self.proven(site, live, order?)) {
            site.mark_last_good(&manifest)?;
        }
        match self.folder {
            Folder::New => disk::swap_in(&self.staging.path().join("revision"), &self.path)?,
            Folder::Present(copies) => copies.into_iter().try_for_each(Staged::publish)?,
        }
        // Even for a folder that is present: the run that put it there may have died before this.
        disk::sync(&site.resource_dir)?;
        self.certs.map_or(Ok(()), StagedCerts::publish)?;
        self.switch.publish(site)?;
        self.record.map_or(Ok(()), Staged::publish)?;
        let event = |(name, copy): &(String, PathBuf)| {
            let message =
                format!("replaced {name}, which this installer did not write; it is kept as {}", copy.display());
            if takeover == Takeover::Adopt {
                Event::normal("ManifestAdopted", message)
            } else {
                Event::warning("ManifestOverwritten", message)
            }
        };
        Ok(kept.iter().map(event).collect())
    }

    /// The live manifest's copy, if the controller saw that revision become Ready here.
    fn proven(&self, site: &Site, live: &Live, order: &Order) -> Option<PathBuf> {
        let folder = site.folder_of(live.main(site)?).filter(|folder| Some(folder.revision) == order.current)?;
        Some(site.copy_in(&folder.name)).filter(|copy| !copy.starts_with(&self.path) && copy.is_file())
    }
}
