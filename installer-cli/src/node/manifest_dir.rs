//! What the kubelet sees: the files in the manifest directory, and who wrote each.

use std::collections::BTreeMap;
use std::path::Path;

use installer_api::manifest::{Manifest, full_name, lenient_documents};
use installer_api::protocol::annotation;
use installer_api::protocol::names::is_pod_file;
use serde_json::Value;

use super::{PodPaths, disk};
use crate::Result;

/// Who wrote a file, as seen from one static pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Author {
    /// This pod's installer, ours or library-go's, and the file is unchanged.
    Installer,
    /// This pod's installer, and someone has changed the file since.
    Edited,
    /// The installer of this other set.
    OtherSet(String),
    /// The installer of a set that has left the node, and whose place this one takes.
    FormerSet,
    /// Someone else, such as kubeadm or an admin.
    Unmanaged,
}

pub struct ManifestFile {
    pub bytes: Vec<u8>,
    /// Kept only for the static pod's own file, and only if that is a valid Pod.
    pub pod: Option<Manifest>,
    /// `namespace/name` of the pod that it names, however incomplete the rest is.
    pub full_name: Option<String>,
    pub author: Author,
}

/// Every file that the kubelet reads, by name. That is all but dot-files and directories, whatever the suffix.
pub struct ManifestDir {
    files: BTreeMap<String, ManifestFile>,
    main_name: String,
}

impl ManifestDir {
    pub fn read(paths: &PodPaths) -> Result<Self> {
        let mut files = BTreeMap::new();
        for (name, file_type) in disk::list(&paths.manifest_dir)? {
            if name.starts_with('.') {
                continue;
            }
            let bytes = match disk::read(&paths.manifest_dir.join(&name)) {
                Ok(Some(bytes)) => bytes,
                Ok(None) => continue,
                // The kubelet skips a link that it cannot follow.
                Err(_) if file_type.is_symlink() && name != paths.manifest_name() => continue,
                Err(error) => return Err(error),
            };
            let file = ManifestFile::parse(paths, &name, bytes)?;
            files.insert(name, file);
        }
        Ok(Self {
            files,
            main_name: paths.manifest_name().into(),
        })
    }

    /// Takes over from the set that owns the main manifest, if it `has_left`. Its monitor is then ours to remove.
    pub fn take_over(&mut self, has_left: impl Fn(&String) -> bool) {
        let Some(former) = self.main_file().map(|file| file.author.clone()) else {
            return;
        };
        if !matches!(&former, Author::OtherSet(set) if has_left(set)) {
            return;
        }
        for (name, file) in self
            .files
            .iter_mut()
            .filter(|(_, file)| file.author == former)
        {
            file.author = if *name == self.main_name {
                Author::FormerSet
            } else {
                Author::Installer
            };
        }
    }

    pub fn get(&self, name: &str) -> Option<&ManifestFile> {
        self.files.get(name)
    }

    pub fn into_bytes(self) -> impl Iterator<Item = Vec<u8>> {
        self.files.into_values().map(|file| file.bytes)
    }

    /// The static pod's own file.
    pub fn main_file(&self) -> Option<&ManifestFile> {
        self.get(&self.main_name)
    }

    /// The pod in that file.
    pub fn main_pod(&self) -> Option<&Manifest> {
        self.main_file()?.pod.as_ref()
    }

    /// The files that this static pod's installer wrote, edited or not.
    pub fn ours(&self) -> impl Iterator<Item = &str> {
        let files = self
            .files
            .iter()
            .filter(|(_, file)| matches!(file.author, Author::Installer | Author::Edited));
        files.map(|(name, _)| name.as_str())
    }

    /// The files that name the pod `full_name`.
    pub fn naming(&self, full_name: &str) -> impl Iterator<Item = &str> {
        let files = self
            .files
            .iter()
            .filter(move |(_, file)| file.full_name.as_deref() == Some(full_name));
        files.map(|(name, _)| name.as_str())
    }
}

impl ManifestFile {
    fn parse(paths: &PodPaths, name: &str, bytes: Vec<u8>) -> Result<Self> {
        let document = first_document(&bytes).filter(|document| document["kind"] == "Pod");
        let full_name = document.as_ref().map(full_name);
        let pod = document.and_then(|document| Manifest::new(document).ok());
        let author = match &pod {
            Some(pod) => author(paths, name, pod)?,
            None => Author::Unmanaged,
        };
        Ok(Self {
            bytes,
            pod: pod.filter(|_| name == paths.manifest_name()),
            full_name,
            author,
        })
    }
}

fn author(paths: &PodPaths, name: &str, pod: &Manifest) -> Result<Author> {
    let own_owner = paths.layout.owner();
    let owner = pod.annotation(annotation::OWNER);
    if let Some(other) = owner
        && owner != own_owner.as_deref()
    {
        return Ok(Author::OtherSet(other.into()));
    }
    let is_main = name == paths.manifest_name();
    // A backup of our main manifest under another name is someone else's file, and not ours to remove.
    let is_extra_pod = is_pod_file(name) && pod.name() != paths.pod_name();
    if !is_main && !is_extra_pod {
        return Ok(Author::Unmanaged);
    }
    let is_from_revision = paths.revision_dir_of(pod).is_some();

    if pod.annotation(annotation::DIGEST).is_some() {
        if owner != own_owner.as_deref() || !(is_main || is_from_revision) {
            return Ok(Author::Unmanaged);
        }
        return Ok(if pod.is_sealed() {
            Author::Installer
        } else {
            Author::Edited
        });
    }
    // library-go writes no digest, but it leaves a copy of the manifest in the revision's directory.
    if paths.layout.rules.accepts_library_go_manifests {
        for dir in paths.revision_dirs()? {
            if read_manifest(&paths.resource_dir.join(dir.name).join(name))?.as_ref() == Some(pod) {
                return Ok(Author::Installer);
            }
        }
    }
    Ok(if is_main && is_from_revision {
        Author::Edited
    } else {
        Author::Unmanaged
    })
}

fn first_document(bytes: &[u8]) -> Option<Value> {
    lenient_documents(bytes).ok()?.into_iter().next()
}

/// The manifest at `path`, if there is one that can be read as a Pod.
pub fn read_manifest(path: &Path) -> Result<Option<Manifest>> {
    let document = disk::read(path)?.and_then(|bytes| first_document(&bytes));
    Ok(document.and_then(|document| Manifest::new(document).ok()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::test_node::{TestNode, pod};

    fn author_of(node: &TestNode, name: &str) -> Author {
        node.manifests().get(name).unwrap().author.clone()
    }

    #[test]
    fn a_sets_manifest_is_known_by_its_digest_and_its_owner() {
        let node = TestNode::set();
        node.write("web-pod.yaml", &pod("web"));
        assert_eq!(author_of(&node, "web-pod.yaml"), Author::Unmanaged);
        node.install(1, pod("web"));
        assert_eq!(author_of(&node, "web-pod.yaml"), Author::Installer);
        node.write("backup-pod.yaml", &node.live());
        assert_eq!(author_of(&node, "backup-pod.yaml"), Author::Unmanaged);
        node.edit_live_manifest();
        assert_eq!(author_of(&node, "web-pod.yaml"), Author::Edited);

        let mut theirs = pod("web");
        theirs.set_annotation(annotation::OWNER, "demo/other");
        node.write("web-pod.yaml", &theirs);
        assert_eq!(
            author_of(&node, "web-pod.yaml"),
            Author::OtherSet("demo/other".into())
        );
    }

    #[test]
    fn library_gos_manifest_is_known_by_its_copy() {
        let node = TestNode::library_go();
        let mut written = pod("web");
        written.set_label("revision", 1);
        std::fs::write(node.install(1, pod("web")), written.value().to_string()).unwrap();
        node.write("web-pod.yaml", &written);
        assert_eq!(author_of(&node, "web-pod.yaml"), Author::Installer);
        node.edit_live_manifest();
        assert_eq!(author_of(&node, "web-pod.yaml"), Author::Edited);
    }
}
