//! Steps 3 and 5 of an install: staging a revision, and putting it in place.

use std::path::PathBuf;

use installer_api::Revision;
use installer_api::protocol::InstallRequest;
use installer_api::protocol::names::is_pod_file;
use installer_api::resource::Event;

use super::bundle::Bundle;
use super::takeover::{Takeover, was_read_by_adopt};
use crate::Result;
use crate::node::certs::StagedCerts;
use crate::node::disk::{self, Scratch, Staged};
use crate::node::{
    Author, ManifestChange, ManifestDir, ManifestFile, PodPaths, RevisionDir, StagedChange,
    original, tree,
};

/// Whether an entry of a revision's directory is something other than its inputs.
pub fn is_beside_inputs(name: &str) -> bool {
    !matches!(name, "configmaps" | "secrets" | "volumes")
}

enum StagedDir {
    /// A whole new directory, at this path in the staging directory.
    New(PathBuf),
    /// The directory is in place and holds the right files, and a pod may have it mounted. Only the
    /// copies of the manifests are new.
    Existing(Vec<Staged>),
}

/// An install whose every byte is durable, and of which the kubelet has seen nothing.
pub struct StagedInstall<'a> {
    paths: &'a PodPaths,
    manifests: &'a ManifestDir,
    _staging: Scratch,
    dir: RevisionDir,
    staged_dir: StagedDir,
    certs: Option<StagedCerts>,
    change: StagedChange<'a>,
    installed_marker: Option<Staged>,
}

impl<'a> StagedInstall<'a> {
    pub fn new(
        paths: &'a PodPaths,
        bundle: &Bundle,
        change: ManifestChange,
        manifests: &'a ManifestDir,
        certs: Option<StagedCerts>,
        install_id: &str,
    ) -> Result<Self> {
        let staging = paths.staging_dir()?;
        let mut copies = Vec::new();
        for (name, pod) in &change.write {
            let name = if name == paths.manifest_name() {
                paths.manifest_copy_name()
            } else {
                name.clone()
            };
            copies.push((name, pod.clone().seal(install_id)));
        }
        let staged_dir = stage_dir(paths, bundle, &copies, &staging)?;

        let mut installed_marker = None;
        let manifest_name = paths.manifest_name().as_bytes();
        if paths.layout.rules.is_owned_by_resource
            && disk::read(&paths.installed_marker())?.as_deref() != Some(manifest_name)
        {
            installed_marker = Some(paths.stage(&paths.installed_marker(), manifest_name)?);
        }
        Ok(Self {
            change: change.stage(paths, manifests, install_id)?,
            paths,
            manifests,
            _staging: staging,
            dir: bundle.dir.clone(),
            staged_dir,
            certs,
            installed_marker,
        })
    }

    /// Puts files in place before the manifests that use them, so that a crash leaves a whole pod.
    pub fn publish(
        self,
        takeover: Takeover,
        request: Option<&InstallRequest>,
    ) -> Result<Vec<Event>> {
        let paths = self.paths;
        // Step 4 may have waited out an API outage, which is just when an admin edits a manifest.
        self.change.check_unchanged()?;
        let backups = self.change.back_up_unmanaged()?;
        let last_good = match backups
            .iter()
            .find(|(name, _)| name == paths.manifest_name())
        {
            // library-go's own monitor would put such a manifest back under its revision's number.
            Some((_, backup))
                if self.manifests.main_pod().is_some()
                    && !paths.layout.rules.overwrites_unmanaged_manifests =>
            {
                Some(backup.clone())
            }
            _ if request.is_some_and(|request| request.is_current_unproven)
                && paths.last_good()?.is_some() =>
            {
                None
            }
            _ => self.live_copy_if_at(request.and_then(|request| request.current)),
        };
        if let Some(manifest) = last_good {
            paths.set_last_good(&manifest)?;
            if takeover == Takeover::Adopt {
                original::record(paths, &manifest)?;
            }
        }

        match self.staged_dir {
            StagedDir::New(staged) => {
                disk::swap_in(&staged, &paths.resource_dir.join(&self.dir.name))?
            }
            StagedDir::Existing(copies) => {
                for copy in copies {
                    copy.publish()?;
                }
            }
        }
        // An existing directory needs this too, because the run that put it there may have died before it.
        disk::sync(&paths.resource_dir)?;
        if let Some(certs) = self.certs {
            certs.publish()?;
        }
        self.change.publish()?;
        if let Some(marker) = self.installed_marker {
            marker.publish()?;
        }

        let mut events = Vec::new();
        for (name, backup) in backups {
            let message = format!(
                "replaced {name}, which this installer did not write; it is kept as {}",
                backup.display()
            );
            events.push(match takeover {
                Takeover::Adopt => Event::normal("ManifestAdopted", message),
                Takeover::Routine | Takeover::Overwrite => {
                    Event::warning("ManifestOverwritten", message)
                }
            });
        }
        Ok(events)
    }

    /// The saved copy of the live manifest, if that is of `revision` and is not the one being installed.
    fn live_copy_if_at(&self, revision: Option<Revision>) -> Option<PathBuf> {
        let live_dir = self.paths.revision_dir_of(self.manifests.main_pod()?)?;
        let copy = self.paths.manifest_copy(&live_dir);
        (Some(live_dir.revision) == revision && live_dir != self.dir && copy.is_file())
            .then_some(copy)
    }
}

/// Records that the set has adopted `live`, which it did not write, and leaves it as it is.
pub fn adopt_in_place(
    paths: &PodPaths,
    live: &ManifestFile,
    request: &InstallRequest,
) -> Result<()> {
    let backup = paths.back_up(paths.manifest_name(), &live.bytes)?;
    paths.set_last_good(&backup)?;
    // After a release that was called off, this is the set's own manifest.
    if live.author != Author::Installer || was_read_by_adopt(live, request) {
        original::record(paths, &backup)?;
    }
    paths
        .stage(&paths.installed_marker(), paths.manifest_name().as_bytes())?
        .publish()
}

fn stage_dir(
    paths: &PodPaths,
    bundle: &Bundle,
    copies: &[(String, Vec<u8>)],
    staging: &Scratch,
) -> Result<StagedDir> {
    let path = paths.resource_dir.join(&bundle.dir.name);
    // Replacing a directory that a pod has mounted would empty its mounts, so a stray file is ignored.
    // A manifest that this revision lacks is not, since a fallback would start that pod.
    let is_other_manifest =
        |name: &str| is_pod_file(name) && copies.iter().all(|(copy, _)| copy != name);
    if bundle.files.is_at(&path, |name| {
        is_beside_inputs(name) && !is_other_manifest(name)
    })? {
        let staged = copies
            .iter()
            .map(|(name, bytes)| paths.stage(&path.join(name), bytes));
        return Ok(StagedDir::Existing(staged.collect::<Result<_>>()?));
    }
    let staged = staging.path().join("revision");
    let mut unsynced = bundle
        .files
        .write(&staged, paths.layout.rules.directory_mode)?;
    for (name, bytes) in copies {
        disk::create_file(&staged.join(name), bytes, 0o600)?;
        unsynced.push(staged.join(name));
    }
    tree::sync_all(&unsynced)?;
    Ok(StagedDir::New(staged))
}
