//! A node's disk in a temporary directory, for unit tests.

use std::path::PathBuf;

use installer_api::Revision;
use installer_api::manifest::Manifest;
use installer_api::protocol::{
    InstallId, InstallMode, InstallRequest, Layout, UnknownManifest, annotation,
};
use serde_json::json;
use tempfile::TempDir;

use super::{ManifestDir, NodeDirs, PodPaths};

pub struct TestNode {
    pub paths: PodPaths,
    root: TempDir,
}

/// The pod `demo/<name>`, with one container that has no probe.
pub fn pod(name: &str) -> Manifest {
    let spec = json!({"containers": [{"name": "main", "image": "web:1"}]});
    Manifest::new(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": "demo"}, "spec": spec})).unwrap()
}

/// The plainest request for revision 2.
pub fn request() -> InstallRequest {
    InstallRequest {
        id: InstallId {
            revision_uid: "r2".into(),
            attempt: 0,
        },
        mode: InstallMode::Install,
        owner: None,
        current: None,
        is_current_unproven: false,
        may_keep_pod: false,
        may_quote_output: false,
        keep: None,
        on_failure: Default::default(),
        peers: None,
        monitor: None,
        overwrite: false,
        adopted: Vec::new(),
        unknown_manifest: UnknownManifest::Replace,
        replace_only: false,
        former_owners: Vec::new(),
        literal_address: None,
    }
}

impl TestNode {
    /// For the set `demo/web`.
    pub fn set() -> Self {
        Self::new(Layout::set("demo", "web"))
    }

    pub fn library_go() -> Self {
        Self::new(Layout::library_go("web-pod", Vec::new()))
    }

    fn new(layout: Layout) -> Self {
        let root = TempDir::new().unwrap();
        let resource_dir = layout.resource_dir(&root.path().join("resources"));
        let paths = PodPaths::new(layout, &resource_dir, &root.path().join("manifests")).unwrap();
        for dir in [&paths.resource_dir, &paths.manifest_dir] {
            std::fs::create_dir_all(dir).unwrap();
        }
        Self { paths, root }
    }

    pub fn dirs(&self) -> NodeDirs {
        NodeDirs {
            resource_dir: self.root.path().join("resources"),
            pod_manifest_dir: self.paths.manifest_dir.clone(),
        }
    }

    /// Leaves the files that an install of `pod` would, and returns the path of the manifest's copy.
    pub fn install(&self, revision: Revision, mut pod: Manifest) -> PathBuf {
        let dir = self.paths.new_revision_dir(revision, "0123456789abcdef");
        pod.set_label("revision", revision);
        pod.set_annotation(annotation::DIRECTORY, &dir.name);
        if let Some(owner) = self.paths.layout.owner() {
            pod.set_annotation(annotation::OWNER, owner);
        }
        let bytes = pod.seal(&format!("r{revision}.0"));
        std::fs::create_dir_all(self.paths.resource_dir.join(&dir.name)).unwrap();
        std::fs::write(self.paths.manifest_copy(&dir), &bytes).unwrap();
        std::fs::write(self.paths.live_manifest(), &bytes).unwrap();
        self.paths.manifest_copy(&dir)
    }

    /// Puts a file in the manifest directory, as an admin would.
    pub fn write(&self, name: &str, pod: &Manifest) {
        std::fs::write(self.paths.manifest_dir.join(name), pod.value().to_string()).unwrap();
    }

    pub fn edit_live_manifest(&self) {
        self.write(
            self.paths.manifest_name(),
            &self
                .live()
                .edit(|pod| pod["spec"]["hostname"] = "edited".into())
                .unwrap(),
        );
    }

    pub fn manifests(&self) -> ManifestDir {
        ManifestDir::read(&self.paths).unwrap()
    }

    pub fn live(&self) -> Manifest {
        self.manifests().main_pod().unwrap().clone()
    }

    pub fn revisions(&self) -> Vec<Revision> {
        self.paths
            .revision_dirs()
            .unwrap()
            .into_iter()
            .map(|dir| dir.revision)
            .collect()
    }
}
