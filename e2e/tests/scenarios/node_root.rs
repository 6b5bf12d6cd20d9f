//! A directory that stands for a node, for running the node's binary by hand against the real API server.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use e2e::process::{Ran, Run};
use e2e::scene::Scene;
use installer_api::manifest::Manifest;
use serde_json::{Value, json};

pub struct NodeRoot<'a> {
    pub scene: &'a Scene,
    pub root: PathBuf,
}

/// A manifest in library-go's manner, which mounts its revision's directory.
pub fn pod(name: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Pod\nmetadata:\n  name: {name}\n  labels: {{revision: \"REVISION\"}}\nspec:\n  \
         volumes: [{{name: files, hostPath: {{path: /resources/web-pod-REVISION}}}}]\n  containers:\n  - name: main\n    image: web:1\n"
    )
}

impl<'a> NodeRoot<'a> {
    pub fn new(scene: &'a Scene) -> Self {
        Self {
            scene,
            root: scene.dir.join("node"),
        }
    }

    /// Stores a revision: its pod's ConfigMap, and `settings` and `login`, which hold its number.
    pub fn publish(&self, revision: i32, pod_data: Value) {
        self.scene
            .config_map(&format!("web-pod-{revision}"), pod_data);
        self.scene.config_map(
            &format!("settings-{revision}"),
            json!({"a": "REVISION", "b": "REVISION"}),
        );
        self.scene.secret(
            &format!("login-{revision}"),
            &[("word", revision.to_string().as_bytes())],
        );
    }

    pub fn publish_plain(&self, revision: i32) {
        self.publish(revision, json!({"pod.yaml": pod("web")}));
    }

    pub fn rotate_pair(&self, serial: &str) {
        self.scene.secret(
            "pair",
            &[
                ("tls.crt", serial.as_bytes()),
                ("tls.key", serial.as_bytes()),
            ],
        );
    }

    pub fn args(&self, revision: i32) -> Vec<String> {
        let (root, namespace) = (self.root.display(), &self.scene.namespace);
        let flags = format!(
            "installer -v=2 --revision={revision} --namespace={namespace} --pod=web-pod --configmaps=web-pod,settings --secrets=login \
             --resource-dir={root}/resources --pod-manifest-dir={root}/manifests --cert-dir={root}/certs --optional-cert-secrets=pair --node-name=n"
        );
        flags.split(' ').map(str::to_owned).collect()
    }

    pub fn command(&self, revision: i32) -> Command {
        let mut command = self.scene.cluster.command("installer-cli");
        command.args(self.args(revision));
        command
    }

    pub fn install(&self, revision: i32) -> Ran {
        self.command(revision).run()
    }

    /// Runs a verb that needs no API server.
    pub fn offline(&self, args: &[&str]) -> Ran {
        let place = [
            format!("--resource-dir={}/resources", self.root.display()),
            format!("--pod-manifest-dir={}/manifests", self.root.display()),
        ];
        Command::new("installer-cli").args(args).args(place).run()
    }

    pub fn read(&self, path: &str) -> Option<String> {
        std::fs::read_to_string(self.root.join(path)).ok()
    }

    pub fn live(&self) -> Manifest {
        Manifest::parse(self.read("manifests/web-pod.yaml").unwrap().as_bytes()).unwrap()
    }

    pub fn list(&self, directory: &str) -> Vec<String> {
        visible(&self.root.join(directory))
    }

    /// Everything but the locks.
    pub fn snapshot(&self) -> BTreeMap<String, (u32, Option<Vec<u8>>)> {
        let mut all = tree(&self.root);
        all.retain(|path, _| !path.ends_with(".lock"));
        all
    }

    /// Makes the pod that library-go's controller would run the installer in.
    pub fn installer_pod(&self, name: &str) {
        let spec = json!({"nodeName": "n", "containers": [{"name": "installer", "image": "none"}]});
        self.scene.put(
            "Pod",
            name,
            json!({"metadata": {"labels": {"app": "installer"}}, "spec": spec}),
        );
    }
}

/// A directory's entries that do not begin with a dot, in order.
pub fn visible(directory: &Path) -> Vec<String> {
    let names = std::fs::read_dir(directory)
        .into_iter()
        .flatten()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<String> = names.filter(|name| !name.starts_with('.')).collect();
    names.sort();
    names
}

/// Each path below `root`, with its mode and, for a file, its bytes.
pub fn tree(root: &Path) -> BTreeMap<String, (u32, Option<Vec<u8>>)> {
    let (mut found, mut pending) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(directory) = pending.pop() {
        for path in std::fs::read_dir(directory)
            .unwrap()
            .map(|entry| entry.unwrap().path())
        {
            let metadata = path.symlink_metadata().unwrap();
            let name = path.strip_prefix(root).unwrap().display().to_string();
            found.insert(
                name,
                (
                    metadata.permissions().mode() & 0o777,
                    std::fs::read(&path).ok(),
                ),
            );
            pending.extend(metadata.is_dir().then_some(path));
        }
    }
    found
}
