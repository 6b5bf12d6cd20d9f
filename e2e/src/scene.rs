//! One scenario's namespace and controller.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::json_api::core_path;
use installer_api::manifest::documents;
use installer_api::protocol::names::MANIFEST_DIR;
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::image;
use crate::kube::{Kube, RUNTIME, name_of};
use crate::process::{Process, Ran, Run};

pub struct Scene {
    pub cluster: &'static Cluster,
    pub kube: &'static Kube,
    /// Also the name of its main set, since all scenes share the nodes' manifest directories.
    pub namespace: String,
    pub dir: PathBuf,
    /// The controller's own account, which has just the rights that `manifests` gives it.
    pub kubeconfig: PathBuf,
    logs: AtomicUsize,
}

impl Scene {
    pub fn new(cluster: &'static Cluster, namespace: &str) -> Self {
        let (kube, dir) = (&cluster.kube, cluster.dir.join("scenes").join(namespace));
        std::fs::create_dir_all(&dir).unwrap();
        let printed = Command::new("installer-controller")
            .args(["manifests", "-n", namespace, "--image", image::INSTALLER])
            .run()
            .ok();
        for object in documents(printed.as_bytes()).unwrap() {
            if object["kind"] != "Deployment" && object["kind"] != "CustomResourceDefinition" {
                kube.apply(&object);
            }
        }
        let this = Self {
            cluster,
            kube,
            namespace: namespace.into(),
            kubeconfig: dir.join("controller.conf"),
            dir,
            logs: AtomicUsize::new(0),
        };
        let token = kube.create(
            &this.path("serviceaccounts/installer-controller/token"),
            &json!({ "spec": { "expirationSeconds": 86_400 } }),
        );
        let server = format!("https://{}", cluster.control_plane.address);
        cluster.control_plane.write_kubeconfig(
            &this.kubeconfig,
            &server,
            token["status"]["token"].as_str().unwrap(),
            namespace,
        );
        crate::wait_until("the namespace to be set up", || {
            ["serviceaccounts/default", "configmaps/kube-root-ca.crt"]
                .iter()
                .all(|path| !this.get(path).is_null())
        });
        this
    }

    /// The API path of `rest`, such as `pods/name`, in the namespace.
    pub fn path(&self, rest: &str) -> String {
        core_path(&self.namespace, rest)
    }

    pub fn get(&self, rest: &str) -> Value {
        self.kube.get(&self.path(rest))
    }

    pub fn names(&self, rest: &str) -> Vec<String> {
        self.kube
            .list(&self.path(rest))
            .iter()
            .map(|object| name_of(object).to_owned())
            .collect()
    }

    /// Creates or replaces an object of the core group, whose other fields are in `rest`.
    pub fn put(&self, kind: &str, name: &str, mut rest: Value) {
        (rest["apiVersion"], rest["kind"]) = ("v1".into(), kind.into());
        (rest["metadata"]["name"], rest["metadata"]["namespace"]) =
            (name.into(), self.namespace.clone().into());
        self.kube.apply(&rest);
    }

    pub fn config_map(&self, name: &str, data: Value) {
        self.put("ConfigMap", name, json!({ "data": data }));
    }

    pub fn secret(&self, name: &str, files: &[(&str, &[u8])]) {
        let data: Value = files
            .iter()
            .map(|(key, bytes)| (*key, json!(k8s_openapi::ByteString(bytes.to_vec()))))
            .collect();
        self.put("Secret", name, json!({ "data": data }));
    }

    /// Starts a binary, with a log that is shown if the scenario fails.
    pub fn spawn(&self, command: &mut Command) -> Process {
        Process::start(
            command,
            &self
                .dir
                .join(format!("{}.log", self.logs.fetch_add(1, Ordering::Relaxed))),
        )
    }

    /// `installer-controller run`, as the only container of one pod: a restart takes the lease back.
    pub fn controller_command(&self, kubeconfig: &Path) -> Command {
        let mut command = Command::new("installer-controller");
        command
            .args(["run", "-n", &self.namespace, "--lock-dir"])
            .arg(&self.dir)
            .arg("--kubeconfig")
            .arg(kubeconfig);
        command
            .env("OPERATOR_IMAGE", image::INSTALLER)
            .env("POD_UID", &self.namespace);
        command
    }

    pub fn controller(&self) -> Process {
        self.spawn(&mut self.controller_command(&self.kubeconfig))
    }

    pub fn kubectl(&self, args: &[&str]) -> Ran {
        self.cluster
            .command("kubectl")
            .args(args)
            .args(["-n", &self.namespace])
            .run()
    }

    /// `kubectl apply`, in the namespace.
    #[track_caller]
    pub fn apply(&self, yaml: &str) {
        let mut kubectl = self.cluster.command("kubectl");
        kubectl
            .args(["apply", "-n", &self.namespace, "-f", "-"])
            .run_with_input(yaml.as_bytes())
            .ok();
    }

    /// Every event so far, as `Reason: message`.
    pub fn events(&self) -> Vec<String> {
        let line = |event: &Value| {
            format!(
                "{}: {}",
                event["reason"].as_str().unwrap_or_default(),
                event["message"].as_str().unwrap_or_default()
            )
        };
        self.kube
            .list(&self.path("events"))
            .iter()
            .map(line)
            .collect()
    }

    #[track_caller]
    pub fn await_event(&self, reason: &str, text: &str) {
        let is_it =
            |event: &String| event.starts_with(&format!("{reason}:")) && event.contains(text);
        crate::wait_until(&format!("the event {reason} with {text:?}"), || {
            self.events().iter().any(is_it)
        });
    }

    fn explain_failure(&self) {
        let mut report = format!("---- the state of {} ----\n", self.namespace);
        report += &self
            .kubectl(&["get", "pods", "-o", "wide", "--request-timeout=5s"])
            .stdout;
        report += &self
            .kubectl(&[
                "get",
                "staticpodsets",
                "-o",
                "jsonpath={.items[*].status}",
                "--request-timeout=5s",
            ])
            .stdout;
        for index in 0..self.logs.load(Ordering::Relaxed) {
            let log =
                std::fs::read_to_string(self.dir.join(format!("{index}.log"))).unwrap_or_default();
            let lines: Vec<&str> = log.lines().collect();
            report += &format!(
                "\n-- process {index}\n{}",
                lines[lines.len().saturating_sub(14)..].join("\n")
            );
        }
        eprintln!("{report}");
    }
}

impl Drop for Scene {
    /// Stops the scene's static pods, so that they cost later scenes no time.
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.explain_failure();
        }
        RUNTIME
            .block_on(
                self.kube
                    .0
                    .delete(&format!("/api/v1/namespaces/{}", self.namespace)),
            )
            .ok();
        let directories = self
            .cluster
            .nodes
            .iter()
            .map(|node| self.cluster.on_node(node, MANIFEST_DIR));
        for file in directories
            .flat_map(|directory| std::fs::read_dir(directory).into_iter().flatten().flatten())
            .map(|entry| entry.path())
        {
            let pods = documents(&std::fs::read(&file).unwrap_or_default()).unwrap_or_default();
            if pods
                .iter()
                .any(|pod| pod["metadata"]["namespace"] == self.namespace)
            {
                std::fs::remove_file(file).ok();
            }
        }
    }
}
