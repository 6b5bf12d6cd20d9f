//! What the kubelet sees: the files in the manifest folder, and how they are replaced.

use std::collections::BTreeMap;

use installer_api::manifest::{self, Manifest};
use installer_api::names::{annotation, is_pod_file};
use installer_api::report::{Reason, Report};

use crate::disk::{self, Result, Staged};
use crate::site::Site;

/// Who wrote a file, as seen from one static pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Author {
    /// This pod's installer, ours or library-go's, and it is unchanged.
    Installer,
    /// This pod's installer, and someone has changed it since.
    Edited,
    /// The installer of this other set.
    OtherSet(String),
    /// Nobody that we know.
    Stranger,
}

pub struct LiveFile {
    pub bytes: Vec<u8>,
    /// Kept only for the static pod's own file.
    pub pod: Option<Manifest>,
    /// `namespace/name` of the pod that it names, however incomplete the rest is.
    pub full_name: Option<String>,
    pub author: Author,
}

impl LiveFile {
    fn read(site: &Site, name: &str, bytes: Vec<u8>) -> Result<Self> {
        let first = manifest::lenient_documents(&bytes)
            .unwrap_or_default()
            .into_iter()
            .next()
            .filter(|pod| pod["kind"] == "Pod");
        let full_name = first.as_ref().map(manifest::full_name);
        let pod = first.and_then(|pod| Manifest::new(pod).ok());
        let author = pod.as_ref().map_or(Ok(Author::Stranger), |pod| author(site, name, pod))?;
        Ok(Self { bytes, pod: pod.filter(|_| name == site.manifest_name), full_name, author })
    }
}

fn author(site: &Site, name: &str, pod: &Manifest) -> Result<Author> {
    let is_main = name == site.manifest_name;
    let owner = pod.annotation(annotation::OWNER);
    if let Some(other) = owner.filter(|owner| Some(*owner) != site.owner.as_deref()) {
        return Ok(Author::OtherSet(other.into()));
    }
    // A copy of one of our manifests under another name is not ours to remove.
    let could_be_ours = is_main || (is_pod_file(name) && pod.name() != site.pod_name());
    if pod.annotation(annotation::DIGEST).is_some() {
        let is_ours = owner == site.owner.as_deref() && (is_main || site.folder_of(pod).is_some());
        return Ok(match (could_be_ours && is_ours, pod.is_sealed()) {
            (true, true) => Author::Installer,
            (true, false) => Author::Edited,
            (false, _) => Author::Stranger,
        });
    }
    // library-go stamps nothing, but leaves a copy in the revision's folder.
    if could_be_ours && site.owner.is_none() {
        for folder in site.folders()? {
            if crate::site::read_manifest(&site.resource_dir.join(folder.name).join(name))?.as_ref() == Some(pod) {
                return Ok(Author::Installer);
            }
        }
    }
    Ok(if is_main && site.folder_of(pod).is_some() { Author::Edited } else { Author::Stranger })
}

/// Every file that the kubelet reads, by name: all but dot-files and folders, whatever their suffix.
pub struct Live(BTreeMap<String, LiveFile>);

impl Live {
    pub fn read(site: &Site) -> Result<Self> {
        let mut files = BTreeMap::new();
        for (name, kind) in disk::list(&site.manifest_dir)?.into_iter().filter(|(name, _)| !name.starts_with('.')) {
            let read = disk::read(&site.manifest_dir.join(&name));
            // The kubelet passes over a link that it cannot follow.
            if let Some(bytes) = read
                .or_else(|error| if kind.is_symlink() && name != site.manifest_name { Ok(None) } else { Err(error) })?
            {
                let file = LiveFile::read(site, &name, bytes)?;
                files.insert(name, file);
            }
        }
        Ok(Self(files))
    }

    pub fn get(&self, name: &str) -> Option<&LiveFile> {
        self.0.get(name)
    }

    /// Refuses to go on if a file that `switch` would replace or remove has changed since it was read.
    pub fn check_unchanged(&self, site: &Site, switch: &StagedSwitch) -> Result<()> {
        for name in switch.files.iter().map(|(_, _, name)| name).chain(&switch.remove) {
            let path = site.manifest_dir.join(name);
            if disk::read(&path)?.as_ref() != self.get(name).map(|file| &file.bytes) {
                return Err(Report::new(
                    Reason::InstallerFailed,
                    format!("{} changed during the install, so nothing was replaced", path.display()),
                ));
            }
        }
        Ok(())
    }

    /// The pod in the static pod's own file.
    pub fn main(&self, site: &Site) -> Option<&Manifest> {
        self.get(&site.manifest_name)?.pod.as_ref()
    }

    /// The files that this static pod's installer wrote, edited or not.
    pub fn ours(&self) -> impl Iterator<Item = &str> {
        let files = self.0.iter().filter(|(_, file)| matches!(file.author, Author::Installer | Author::Edited));
        files.map(|(name, _)| name.as_str())
    }

    /// The files that name the pod `full_name`.
    pub fn naming(&self, full_name: &str) -> impl Iterator<Item = &str> {
        let files = self.0.iter().filter(move |(_, file)| file.full_name.as_deref() == Some(full_name));
        files.map(|(name, _)| name.as_str())
    }
}

/// One change of the manifest folder: files to write, the main one last, and ours to remove.
pub struct Switch {
    pub write: Vec<(String, Manifest)>,
    pub remove: Vec<String>,
}

impl Switch {
    /// Makes `write` the whole of this static pod's manifests.
    pub fn to(write: Vec<(String, Manifest)>, live: &Live) -> Self {
        let is_dropped = |name: &&str| write.iter().all(|(written, _)| written != name);
        Self { remove: live.ours().filter(is_dropped).map(str::to_owned).collect(), write }
    }

    /// Refuses to replace another set's file, or to leave two files that name one pod.
    pub fn check(&self, site: &Site, live: &Live) -> Result<()> {
        let conflict = |message: String| Err(Report::new(Reason::ManifestConflict, message));
        let is_touched =
            |name: &str| self.remove.iter().chain(self.write.iter().map(|(name, _)| name)).any(|n| n == name);
        for (name, pod) in &self.write {
            let path = site.manifest_dir.join(name);
            if let Some(LiveFile { author: Author::OtherSet(other), .. }) = live.get(name) {
                let (path, title) = (path.display(), site.title());
                return conflict(format!(
                    "{path} belongs to the set {other}, not to {title}; use another manifestName"
                ));
            }
            if let Some(twin) = live.naming(&pod.full_name()).find(|name| !is_touched(name)) {
                return conflict(format!(
                    "{} names the pod {}, as {name} does, and the kubelet would run either; move it out of the folder",
                    site.manifest_dir.join(twin).display(),
                    pod.full_name(),
                ));
            }
        }
        Ok(())
    }

    /// Writes each manifest under a dot-name. The kubelet sees no change yet.
    pub fn stage(self, site: &Site, live: &Live, install: &str) -> Result<StagedSwitch> {
        disk::ensure_folder(&site.manifest_dir, 0o755)?;
        let mut files = Vec::new();
        for (name, pod) in self.write {
            let path = site.manifest_dir.join(&name);
            files.push((site.stage(&path, &pod.seal(install))?, path.symlink_metadata().is_ok(), name));
        }
        let touched = files.iter().map(|(_, _, name)| name).chain(&self.remove);
        let foreign = touched
            .filter_map(|name| Some((name, live.get(name)?)))
            .filter(|(_, file)| file.author != Author::Installer);
        let keep = foreign.map(|(name, file)| (name.clone(), file.bytes.clone())).collect();
        Ok(StagedSwitch { files, keep, remove: self.remove })
    }
}

pub struct StagedSwitch {
    files: Vec<(Staged, bool, String)>,
    keep: Vec<(String, Vec<u8>)>,
    remove: Vec<String>,
}

impl StagedSwitch {
    /// Keeps a copy of each file that will be lost and that we did not write. Gives their names and copies.
    pub fn keep_foreign(&self, site: &Site) -> Result<Vec<(String, std::path::PathBuf)>> {
        self.keep.iter().map(|(name, bytes)| Ok((name.clone(), site.keep(name, bytes)?))).collect()
    }

    pub fn publish(self, site: &Site) -> Result<()> {
        for (staged, existed, _) in self.files {
            if existed { staged.publish() } else { staged.publish_new() }?;
        }
        for name in &self.remove {
            disk::remove(&site.manifest_dir.join(name))?;
            disk::sync(&site.manifest_dir)?;
        }
        Ok(())
    }
}
