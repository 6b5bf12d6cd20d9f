//! The operand of most scenarios: a web server that serves one page from a ConfigMap.

use std::path::PathBuf;

use crate::json_api::sets_path;
use installer_api::Revision;
use installer_api::manifest::Manifest;
use installer_api::protocol::annotation;
use installer_api::protocol::names::{MANIFEST_DIR, RESOURCE_DIR};
use installer_api::resource::{Condition, NodeStatus, Status};
use serde_json::{Value, json};

use crate::cluster::free_port;
use crate::kube::{History, name_of};
use crate::scene::Scene;
use crate::{image, wait_for, wait_until};

#[derive(Clone)]
pub struct Web<'a> {
    pub scene: &'a Scene,
    pub name: String,
    pub port: u16,
}

pub fn status_of(resource: &Value) -> Status {
    serde_json::from_value(resource["status"].clone()).unwrap_or_default()
}

impl<'a> Web<'a> {
    /// Nothing is created yet.
    pub fn new(scene: &'a Scene, name: &str) -> Self {
        Self {
            scene,
            name: name.into(),
            port: free_port(),
        }
    }

    /// The scene's main set, serving "one" on every node as revision 1. A controller must be running.
    pub fn rolled_out(scene: &'a Scene, spec: Value) -> Self {
        let web = Self::new(scene, &scene.namespace);
        web.create(spec);
        web.await_revision(1);
        web
    }

    /// It is Ready while /config holds index.html. It takes `stop_seconds` to stop, and serves meanwhile.
    pub fn container(&self, stop_seconds: u32) -> Value {
        let script = format!(
            "trap 'sleep {stop_seconds}; exit' TERM; httpd -f -p {} -h /config & wait",
            self.port
        );
        json!({
            "name": "web",
            "image": image::WEB,
            "command": ["sh", "-c", script],
            "readinessProbe": { "httpGet": { "path": "/", "port": self.port }, "periodSeconds": 1, "timeoutSeconds": 10 },
            "volumeMounts": [{ "name": "config", "mountPath": "/config" }],
        })
    }

    /// The usual container, which also runs `script` beside its server and ends with it.
    pub fn container_running(&self, script: &str) -> Value {
        let mut container = self.container(0);
        let script = format!(
            "trap exit TERM; httpd -f -p {} -h /config & ({script}) & wait $!",
            self.port
        );
        container["command"] = json!(["sh", "-c", script]);
        container
    }

    /// The usual volume, and one for each of these ConfigMaps and Secrets.
    pub fn volumes(&self, config_maps: &[&str], secrets: &[&str]) -> Value {
        let mut volumes =
            vec![json!({"name": "config", "configMap": {"name": self.config_name()}})];
        for name in config_maps {
            volumes.push(json!({"name": name, "configMap": {"name": name}}));
        }
        for name in secrets {
            volumes.push(json!({"name": name, "secret": {"secretName": name}}));
        }
        volumes.into()
    }

    /// Creates the page and the set, with `spec` merged over the usual one.
    pub fn create(&self, spec: Value) {
        self.publish("one");
        self.scene.kube.apply(&self.set(spec));
    }

    pub fn set(&self, spec: Value) -> Value {
        let volumes = json!([{ "name": "config", "configMap": { "name": self.config_name() } }]);
        let mut set = json!({
            "apiVersion": "staticpod.dev/v1alpha1",
            "kind": "StaticPodSet",
            "metadata": { "name": self.name, "namespace": self.scene.namespace },
            "spec": {
                "nodeSelector": { "matchLabels": { "node-role.kubernetes.io/control-plane": "" } },
                // The scenarios about these two set them back to their defaults.
                "canary": { "soakSeconds": 0 },
                "debounceSeconds": 0,
                "template": { "spec": { "hostNetwork": true, "containers": [self.container(0)], "volumes": volumes } },
            },
        });
        merge(&mut set["spec"], spec);
        set
    }

    pub fn config_name(&self) -> String {
        format!("{}-config", self.name)
    }

    pub fn publish(&self, page: &str) {
        self.scene
            .config_map(&self.config_name(), json!({ "index.html": page }));
    }

    /// Publishes a revision whose pod runs and never becomes Ready.
    pub fn publish_broken(&self) {
        self.scene
            .config_map(&self.config_name(), json!({ "other.html": "" }));
    }

    pub fn path(&self) -> String {
        format!("{}/{}", sets_path(&self.scene.namespace), self.name)
    }

    #[track_caller]
    pub fn patch(&self, spec: Value) {
        self.scene
            .kube
            .merge(&self.path(), &json!({ "spec": spec }));
    }

    #[track_caller]
    pub fn patch_pod(&self, spec: Value) {
        self.patch(json!({ "template": { "spec": spec } }));
    }

    pub fn status(&self) -> Status {
        status_of(&self.scene.kube.get(&self.path()))
    }

    pub fn node(&self, index: usize) -> NodeStatus {
        self.status()
            .node(&self.scene.cluster.nodes[index])
            .cloned()
            .unwrap_or_default()
    }

    #[track_caller]
    pub fn await_node(
        &self,
        index: usize,
        what: &str,
        holds: impl Fn(&NodeStatus) -> bool,
    ) -> NodeStatus {
        wait_for(&format!("node {index} of {}: {what}", self.name), || {
            Some(self.node(index)).filter(&holds)
        })
    }

    /// Waits until every node runs `revision`, and the set says that it is done.
    #[track_caller]
    pub fn await_revision(&self, revision: Revision) -> Status {
        let is_done = |status: &Status| {
            status.latest() == Some(revision)
                && status.updated_nodes == status.nodes
                && !status.is_condition_true("Progressing")
        };
        wait_for(&format!("revision {revision} of {}", self.name), || {
            Some(self.status()).filter(is_done)
        })
    }

    #[track_caller]
    pub fn await_latest(&self, revision: Revision) {
        wait_until(&format!("revision {revision} to be created"), || {
            self.status().latest() == Some(revision)
        });
    }

    #[track_caller]
    pub fn await_degraded(&self, reason: &str, text: &str) -> Condition {
        let is_it = |condition: &Condition| {
            condition.is_true() && condition.reason == reason && condition.message.contains(text)
        };
        wait_for(&format!("Degraded {reason} with {text:?}"), || {
            self.status().condition("Degraded").cloned().filter(is_it)
        })
    }

    pub fn page(&self, index: usize) -> Option<String> {
        self.scene.cluster.page(
            &self.scene.cluster.nodes[index],
            &format!("{}/{}", self.scene.namespace, self.name),
            self.port,
        )
    }

    /// What each node serves. "-" is nothing.
    pub fn pages(&self) -> Vec<String> {
        (0..self.scene.cluster.nodes.len())
            .map(|index| self.page(index).unwrap_or_else(|| "-".into()))
            .collect()
    }

    pub fn mirror(&self, index: usize) -> Value {
        self.scene.get(&format!("pods/{}-node-{index}", self.name))
    }

    /// The installer pods' names, without the set's prefix.
    pub fn installers(&self) -> Vec<String> {
        let prefix = format!("{}-", self.name);
        self.scene
            .names("pods?labelSelector=app%3Dinstaller")
            .iter()
            .filter_map(|name| Some(name.strip_prefix(&prefix)?.to_owned()))
            .collect()
    }

    pub fn manifest(&self, index: usize) -> PathBuf {
        self.scene
            .cluster
            .on_node(&self.scene.cluster.nodes[index], MANIFEST_DIR)
            .join(format!("{}-pod.yaml", self.name))
    }

    pub fn directory(&self, index: usize) -> PathBuf {
        self.scene
            .cluster
            .on_node(&self.scene.cluster.nodes[index], RESOURCE_DIR)
            .join(format!("{}_{}", self.scene.namespace, self.name))
    }

    /// The manifest that the node's kubelet has now.
    pub fn live(&self, index: usize) -> Manifest {
        Manifest::parse(&std::fs::read(self.manifest(index)).unwrap()).unwrap()
    }

    /// The directory that the node's pod mounts as its volume `config`.
    pub fn config_dir(&self, index: usize) -> PathBuf {
        self.directory(index)
            .join(self.live(index).annotation(annotation::DIRECTORY).unwrap())
            .join("volumes/config")
    }

    /// Takes the lock that the node's installers need, so that the next one starts and waits.
    pub fn hold_installers(&self, index: usize) -> std::fs::File {
        let lock = std::fs::File::open(
            self.directory(index)
                .join(format!(".{}-pod.lock", self.name)),
        )
        .unwrap();
        lock.lock().unwrap();
        lock
    }

    pub fn record(&self) -> History {
        self.scene.kube.record(
            "staticpod.dev/v1alpha1",
            "StaticPodSet",
            Some(&self.scene.namespace),
        )
    }

    /// The statuses in `history`, once it has caught up with the present.
    pub fn statuses(&self, history: &History) -> Vec<Status> {
        let now = self.scene.kube.get(&self.path())["metadata"]["resourceVersion"].clone();
        wait_until("the watch to catch up", || {
            history
                .versions()
                .iter()
                .any(|set| set["metadata"]["resourceVersion"] == now)
        });
        history
            .versions()
            .iter()
            .filter(|set| name_of(set) == self.name)
            .map(status_of)
            .collect()
    }
}

fn merge(base: &mut Value, patch: Value) {
    match patch {
        Value::Object(fields) if base.is_object() => fields
            .into_iter()
            .for_each(|(key, value)| merge(&mut base[key], value)),
        other => *base = other,
    }
}
