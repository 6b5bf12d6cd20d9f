//! Where one static pod's files are on a node. `docs/node.md` shows the layout.

use std::path::{Path, PathBuf};

use installer_api::Revision;
use installer_api::args::given;
use installer_api::manifest::{Manifest, lenient_documents};
use installer_api::names::{self, annotation};
use installer_api::text::short_hash;

use crate::disk::{self, Context, Lock, Result, Scratch, Staged};

#[derive(Clone, Debug)]
pub struct Site {
    pub resource_dir: PathBuf,
    pub manifest_dir: PathBuf,
    /// The pod ConfigMap's name, which each revision folder's begins with.
    pub stem: String,
    /// The live manifest's file name.
    pub manifest_name: String,
    /// `namespace/name` of the set. library-go's layout has none.
    pub owner: Option<String>,
}

/// A revision's folder.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Folder {
    pub revision: Revision,
    pub name: String,
}

impl Site {
    pub fn new(resource_dir: &Path, manifest_dir: &Path, stem: &str, manifest_name: Option<&str>) -> Result<Self> {
        Ok(Self {
            // These paths end up in manifests and symlinks.
            resource_dir: std::path::absolute(resource_dir).doing("resolve", resource_dir)?,
            manifest_dir: std::path::absolute(manifest_dir).doing("resolve", manifest_dir)?,
            stem: stem.into(),
            manifest_name: manifest_name.map_or_else(|| format!("{stem}.yaml"), str::to_owned),
            owner: None,
        })
    }

    /// The same, for the static pod called `pod`.
    pub fn of_pod(resource_dir: &Path, manifest_dir: &Path, pod: &str, manifest_name: Option<&str>) -> Result<Self> {
        Self::new(resource_dir, manifest_dir, &format!("{pod}-pod"), manifest_name)
    }

    pub fn owned_by(self, namespace: &str, set: &str) -> Self {
        Self { owner: Some(format!("{namespace}/{set}")), ..self }
    }

    /// The static pod's name, by library-go's convention.
    pub fn pod_name(&self) -> &str {
        self.stem.strip_suffix("-pod").unwrap_or(&self.stem)
    }

    /// What an admin calls it.
    pub fn title(&self) -> &str {
        self.owner.as_deref().unwrap_or(self.pod_name())
    }

    /// Every writer of the pod's manifests or revision folders takes this first.
    pub async fn lock(&self) -> Result<Lock> {
        Lock::take(&self.dot_file("lock")).await
    }

    /// That lock, and then the file that library-go's programs share, if a flag names one.
    pub async fn lock_with(&self, shared: Option<&Path>) -> Result<Vec<Lock>> {
        let mut locks = vec![self.lock().await?];
        if let Some(path) = given(shared) {
            locks.push(Lock::take(path).await?);
        }
        Ok(locks)
    }

    pub fn staging(&self) -> Result<Scratch> {
        Scratch::folder(self.dot_file("staging"))
    }

    /// Holds the manifest's name once a set has been installed. A foreign manifest is then a change, not an adoption.
    pub fn record(&self) -> PathBuf {
        self.dot_file("installed")
    }

    pub fn old_listeners(&self) -> PathBuf {
        self.dot_file("old-listeners")
    }

    fn dot_file(&self, suffix: &str) -> PathBuf {
        self.resource_dir.join(format!(".{}.{suffix}", self.stem))
    }

    pub fn live(&self) -> PathBuf {
        self.manifest_dir.join(&self.manifest_name)
    }

    /// The main manifest's name inside a revision's folder.
    pub fn copy_name(&self) -> String {
        format!("{}.yaml", self.stem)
    }

    pub fn copy_in(&self, folder: &str) -> PathBuf {
        self.resource_dir.join(folder).join(self.copy_name())
    }

    pub fn monitor_name(&self) -> String {
        names::monitor_manifest(self.pod_name())
    }

    pub fn stage(&self, path: &Path, bytes: &[u8]) -> Result<Staged> {
        Staged::file(path, bytes, &self.writer())
    }

    fn writer(&self) -> String {
        short_hash(self.dot_file("lock").as_os_str().as_encoded_bytes())
    }

    /// Reads `<stem>-<N>` or, for a set, `<stem>-<N>-<hash>`. Anything else is not ours.
    fn parse_folder(&self, name: &str) -> Option<Folder> {
        let rest = name.strip_prefix(&self.stem)?.strip_prefix('-')?;
        let is_hash = |hash: &str| hash.len() == 16 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
        let number = rest
            .split_once('-')
            .filter(|(_, hash)| self.owner.is_some() && is_hash(hash))
            .map_or(rest, |(number, _)| number);
        Some(Folder { revision: names::number(number)?, name: name.into() })
    }

    /// The revision folders on disk, oldest first. A symlink is never one.
    pub fn folders(&self) -> Result<Vec<Folder>> {
        let entries = disk::list(&self.resource_dir)?.into_iter().filter(|(_, kind)| kind.is_dir());
        let mut folders: Vec<Folder> = entries.filter_map(|(name, _)| self.parse_folder(&name)).collect();
        folders.sort();
        Ok(folders)
    }

    /// The folder that `pod` was installed from. library-go's manifests say so by their label alone.
    pub fn folder_of(&self, pod: &Manifest) -> Option<Folder> {
        match pod.annotation(annotation::FOLDER) {
            Some(name) => self.parse_folder(name),
            None if self.owner.is_none() => self.parse_folder(&format!("{}-{}", self.stem, pod.revision()?)),
            None => None,
        }
    }

    pub fn last_good_link(&self) -> PathBuf {
        self.resource_dir.join(format!("{}-last-known-good", self.pod_name()))
    }

    /// Where the link to the last good manifest points.
    pub fn last_good(&self) -> Result<Option<PathBuf>> {
        let link = self.last_good_link();
        Ok(std::fs::read_link(&link).if_present("read", &link)?.map(|target| self.resource_dir.join(target)))
    }

    pub fn mark_last_good(&self, manifest: &Path) -> Result<()> {
        if self.last_good()?.as_deref() == Some(manifest) {
            return Ok(());
        }
        Staged::symlink(&self.last_good_link(), manifest, &self.writer())?.publish()
    }

    /// Where manifests that we did not write are kept once they are replaced. library-go's pruner
    /// gives up at a folder whose name begins with the stem, so this one's does not.
    pub fn kept_dir(&self) -> PathBuf {
        self.resource_dir.join("replaced-manifests")
    }

    /// Keeps a copy of a manifest that is about to be replaced, and gives its path.
    pub fn keep(&self, name: &str, bytes: &[u8]) -> Result<PathBuf> {
        disk::ensure_folder(&self.kept_dir(), 0o700)?;
        let path = self.kept_dir().join(format!("{}-{}", short_hash(bytes), &name[..name.floor_char_boundary(200)]));
        self.stage(&path, bytes)?.publish()?;
        Ok(path)
    }
}

/// The manifest at `path`, if there is one that can be read as a Pod.
pub fn read_manifest(path: &Path) -> Result<Option<Manifest>> {
    Ok(disk::read(path)?.and_then(|bytes| Manifest::new(lenient_documents(&bytes).ok()?.into_iter().next()?).ok()))
}
