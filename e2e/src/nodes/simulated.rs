//! Nodes that need no root. They run the real installer, and mirror the manifests that it writes.
//!
//! No container runs. A pod is Ready unless its volume `config` lacks `index.html`, as for the real
//! web server of the scenarios.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::json_api::{JsonApi, core_path};
use futures::{StreamExt, stream};
use installer_api::manifest::{Manifest, items};
use installer_api::protocol::annotation;
use installer_api::protocol::names::MANIFEST_DIR;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::watcher::{Config, Event};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::control_plane::ControlPlane;
use crate::image::MISSING;
use crate::kube::{RUNTIME, name_of};

/// With more nodes than this, manifests are read only after an installer has run.
const POLLED_NODES: usize = 10;

struct Node {
    uid: String,
    /// Its static pods by `namespace/name`, each with whether it is Ready.
    running: tokio::sync::Mutex<BTreeMap<String, (Manifest, bool)>>,
}

pub struct Simulation {
    dir: PathBuf,
    api: JsonApi,
    control_plane: Arc<ControlPlane>,
    nodes: HashMap<String, Node>,
    /// The installers that have been started, by UID, each with its process while that runs.
    started: Mutex<HashMap<String, Option<u32>>>,
    cores: Semaphore,
}

fn now() -> String {
    chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Secs, true)
}

fn pod_path(pod: &Value) -> String {
    format!(
        "{}/{}",
        core_path(pod["metadata"]["namespace"].as_str().unwrap(), "pods"),
        name_of(pod)
    )
}

impl Simulation {
    pub fn start(
        dir: &Path,
        api: &JsonApi,
        control_plane: Arc<ControlPlane>,
        names: &[String],
    ) -> Arc<Self> {
        let register = |name: &String| {
            let status = json!({ "conditions": [{ "type": "Ready", "status": "True" }], "images": [{ "names": [crate::image::WEB] }] });
            let node = json!({ "metadata": { "name": name, "labels": { "kubernetes.io/hostname": name } }, "status": status });
            std::fs::create_dir_all(dir.join(name).join(&MANIFEST_DIR[1..])).unwrap();
            async move {
                let node: Value = api.create("/api/v1/nodes", &node).await.unwrap();
                (
                    name_of(&node).to_owned(),
                    Node {
                        uid: node["metadata"]["uid"].as_str().unwrap().into(),
                        running: Default::default(),
                    },
                )
            }
        };
        let nodes = RUNTIME.block_on(
            stream::iter(names)
                .map(register)
                .buffer_unordered(8)
                .collect(),
        );
        let this = Arc::new(Self {
            dir: dir.into(),
            api: api.clone(),
            control_plane,
            nodes,
            started: Mutex::default(),
            cores: Semaphore::new(8),
        });
        RUNTIME.spawn(this.clone().watch_pods());
        if names.len() <= POLLED_NODES {
            RUNTIME.spawn(this.clone().poll_manifests());
        }
        this
    }

    /// What the web server called `full_name` would serve on `node`.
    pub fn page(&self, node: &str, full_name: &str) -> Option<String> {
        let running = self.nodes[node].running.blocking_lock();
        std::fs::read_to_string(self.index_of(node, &running.get(full_name)?.0)?).ok()
    }

    fn index_of(&self, node: &str, pod: &Manifest) -> Option<PathBuf> {
        let volume = items(&pod.spec()["volumes"])
            .iter()
            .find(|volume| volume["name"] == "config")?;
        Some(
            self.on_disk(node, volume["hostPath"]["path"].as_str()?)
                .join("index.html"),
        )
    }

    fn on_disk(&self, node: &str, path: &str) -> PathBuf {
        if Path::new(path).starts_with(&self.dir) {
            path.into()
        } else {
            self.dir.join(node).join(&path[1..])
        }
    }

    async fn watch_pods(self: Arc<Self>) {
        let mut events = installer_api::client::watch::follow(
            kube::Api::<Pod>::all(self.api.client()),
            Config::default().fields("spec.nodeName!="),
        );
        while let Some(event) = events.next().await {
            let is_gone = matches!(event, Ok(Event::Delete(_)));
            let Ok(Event::InitApply(pod) | Event::Apply(pod) | Event::Delete(pod)) = event else {
                continue;
            };
            let pod = json!(pod);
            let (node, uid) = (
                pod["spec"]["nodeName"].as_str().unwrap().to_owned(),
                pod["metadata"]["uid"].as_str().unwrap().to_owned(),
            );
            let (this, mut started) = (self.clone(), self.started.lock().unwrap());
            if !self.nodes.contains_key(&node) {
                continue;
            } else if is_gone || !pod["metadata"]["deletionTimestamp"].is_null() {
                let process = started
                    .get(&uid)
                    .copied()
                    .flatten()
                    .and_then(|id| rustix::process::Pid::from_raw(id.cast_signed()));
                process.and_then(|process| {
                    rustix::process::kill_process(process, rustix::process::Signal::TERM).ok()
                });
                RUNTIME.spawn(async move {
                    while this
                        .started
                        .lock()
                        .unwrap()
                        .get(&uid)
                        .is_some_and(Option::is_some)
                    {
                        tokio::time::sleep(Duration::from_millis(10)).await;
                    }
                    let at_once = kube::api::DeleteParams::default()
                        .grace_period(0)
                        .preconditions(kube::api::Preconditions {
                            uid: Some(uid),
                            resource_version: None,
                        });
                    let pods = kube::Api::<Pod>::namespaced(
                        this.api.client(),
                        pod["metadata"]["namespace"].as_str().unwrap(),
                    );
                    if is_gone {
                        this.replace_mirror(&node, &pod).await;
                    } else {
                        pods.delete(name_of(&pod), &at_once).await.ok();
                    }
                });
            } else if pod["spec"]["restartPolicy"] == "Never"
                && pod["status"]["phase"] == "Pending"
                && !started.contains_key(&uid)
            {
                started.insert(uid, None);
                RUNTIME.spawn(async move { this.run(&node, &pod).await });
            }
        }
    }

    async fn set_status(&self, pod: &Value, status: Value) {
        let patch = json!({ "metadata": { "uid": pod["metadata"]["uid"] }, "status": status });
        while self
            .api
            .merge(&format!("{}/status", pod_path(pod)), &patch)
            .await
            .is_err_and(|error| error.is_transient())
        {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    async fn run(&self, node: &str, pod: &Value) {
        let container = &pod["spec"]["containers"][0];
        let status = |phase: &str, state: Value| {
            let container = json!({ "name": container["name"], "image": container["image"], "imageID": "", "ready": false, "restartCount": 0, "state": state });
            json!({ "phase": phase, "containerStatuses": [container] })
        };
        if items(&pod["spec"]["initContainers"])
            .iter()
            .chain([container])
            .any(|container| container["image"] == MISSING)
        {
            let waiting = json!({ "waiting": { "reason": "ErrImagePull", "message": format!("failed to pull {MISSING}") } });
            return self.set_status(pod, status("Pending", waiting)).await;
        }
        let _core = self.cores.acquire().await;
        let (code, message) = self
            .execute(node, pod)
            .await
            .unwrap_or((128, "the container could not start".into()));
        self.started
            .lock()
            .unwrap()
            .insert(pod["metadata"]["uid"].as_str().unwrap().into(), None);
        let ended = json!({ "terminated": { "exitCode": code, "message": message } });
        self.set_status(
            pod,
            status(if code == 0 { "Succeeded" } else { "Failed" }, ended),
        )
        .await;
        self.read_manifests(node).await;
    }

    /// Runs the pod's command with its host paths below the node's directory, as its own service account.
    async fn execute(&self, node: &str, pod: &Value) -> Option<(i32, String)> {
        let (container, scratch) = (
            &pod["spec"]["containers"][0],
            tempfile::tempdir_in(&self.dir).unwrap(),
        );
        let (namespace, account) = (
            pod["metadata"]["namespace"].as_str()?,
            pod["spec"]["serviceAccountName"].as_str()?,
        );
        let token: Value = self
            .api
            .create(
                &format!(
                    "{}/{account}/token",
                    core_path(namespace, "serviceaccounts")
                ),
                &json!({}),
            )
            .await
            .ok()?;
        let (kubeconfig, log) = (
            scratch.path().join("kubeconfig"),
            scratch.path().join("termination-log"),
        );
        self.control_plane.write_kubeconfig(
            &kubeconfig,
            &format!("https://{}", self.control_plane.address),
            token["status"]["token"].as_str()?,
            namespace,
        );
        std::fs::write(&log, "").unwrap();

        let rooted = format!("={}/", self.dir.join(node).display());
        let mut words = items(&container["command"])
            .iter()
            .chain(items(&container["args"]))
            .map(|word| word.as_str().unwrap().replace("=/", &rooted));
        let mut command = tokio::process::Command::new(words.next()?);
        // library-go's installer would not look at $KUBECONFIG.
        let flag = (container["name"] == "installer")
            .then(|| format!("--kubeconfig={}", kubeconfig.display()));
        command
            .args(words.chain(flag))
            .env("TERMINATION_LOG", &log)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        for variable in items(&container["env"]) {
            let field = variable["valueFrom"]["fieldRef"]["fieldPath"]
                .as_str()
                .and_then(|path| pod.pointer(&format!("/{}", path.replace('.', "/"))));
            command.env(
                variable["name"].as_str()?,
                field.unwrap_or(&variable["value"]).as_str()?,
            );
        }
        let mut child = command.spawn().ok()?;
        self.started
            .lock()
            .unwrap()
            .insert(pod["metadata"]["uid"].as_str()?.into(), child.id());
        Some((
            child.wait().await.ok()?.code().unwrap_or(137),
            std::fs::read_to_string(log).ok()?,
        ))
    }

    /// As a kubelet does, makes the mirror of a running pod again once it has been deleted.
    async fn replace_mirror(&self, node: &str, deleted: &Value) {
        let Some(digest) = deleted["metadata"]["annotations"][annotation::MIRROR].as_str() else {
            return;
        };
        let mut running = self.nodes[node].running.lock().await;
        // It may have been made again already, and replacing that one would start a loop.
        if let Some(name) = running
            .iter()
            .find(|(_, (pod, _))| pod.digest() == digest)
            .map(|(name, _)| name.clone())
            && matches!(self.api.get(&pod_path(deleted)).await, Ok(None))
        {
            running.remove(&name);
        }
        drop(running);
        self.read_manifests(node).await;
    }

    async fn poll_manifests(self: Arc<Self>) {
        loop {
            tokio::time::sleep(Duration::from_millis(300)).await;
            for node in self.nodes.keys() {
                self.read_manifests(node).await;
            }
        }
    }

    async fn read_manifests(&self, node: &str) {
        let mut running = self.nodes[node].running.lock().await;
        let files = std::fs::read_dir(self.on_disk(node, MANIFEST_DIR))
            .into_iter()
            .flatten()
            .flatten();
        let visible = files.filter(|file| !file.file_name().to_string_lossy().starts_with('.'));
        let pods =
            visible.filter_map(|file| Manifest::parse(&std::fs::read(file.path()).ok()?).ok());
        let is_ready = |pod: &Manifest| self.index_of(node, pod).is_none_or(|index| index.exists());
        let wanted: BTreeMap<_, _> = pods
            .map(|pod| (pod.full_name(), (pod.clone(), is_ready(&pod))))
            .collect();
        for name in running
            .keys()
            .chain(wanted.keys())
            .cloned()
            .collect::<HashSet<_>>()
        {
            if running.get(&name) != wanted.get(&name)
                && self
                    .mirror(node, &name, running.get(&name), wanted.get(&name))
                    .await
                    .is_some()
            {
                running.remove(&name);
                running.extend(wanted.get(&name).map(|state| (name, state.clone())));
            }
        }
    }

    async fn mirror(
        &self,
        node: &str,
        full_name: &str,
        before: Option<&(Manifest, bool)>,
        after: Option<&(Manifest, bool)>,
    ) -> Option<()> {
        let (namespace, name) = full_name.split_once('/')?;
        let path = format!("{}/{name}-{node}", core_path(namespace, "pods"));
        if before.map(|(pod, _)| pod) != after.map(|(pod, _)| pod) {
            let pods = kube::Api::<Pod>::namespaced(self.api.client(), namespace);
            pods.delete(
                &format!("{name}-{node}"),
                &kube::api::DeleteParams::default().grace_period(0),
            )
            .await
            .ok();
            let Some((pod, _)) = after else {
                return Some(());
            };
            let mut mirror = pod.value().clone();
            mirror["metadata"]["name"] = format!("{name}-{node}").into();
            mirror["metadata"]["annotations"][annotation::MIRROR] = pod.digest().into();
            mirror["metadata"]["ownerReferences"] = json!([{ "apiVersion": "v1", "kind": "Node", "name": node, "uid": self.nodes[node].uid }]);
            mirror["spec"]["nodeName"] = node.into();
            self.api
                .create(&core_path(namespace, "pods"), &mirror)
                .await
                .ok()?;
        }
        let ready = json!({ "type": "Ready", "status": if after?.1 { "True" } else { "False" }, "lastTransitionTime": now() });
        let status = json!({ "status": { "phase": "Running", "podIP": "127.0.0.1", "podIPs": [{ "ip": "127.0.0.1" }], "conditions": [ready] } });
        self.api
            .merge(&format!("{path}/status"), &status)
            .await
            .ok()
            .map(drop)
    }
}
