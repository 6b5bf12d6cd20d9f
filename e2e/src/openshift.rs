//! OpenShift's resources on the test cluster, and a web server rendered in library-go's manner.

use std::process::Command;

use installer_api::manifest::documents;
use installer_api::protocol::names::RESOURCE_DIR;
use installer_api::resource::OperatorKind;
use installer_api::resource::Status;
use serde_json::{Value, json};

use crate::web::{Web, status_of};
use crate::{image, tools, wait_for};

/// The pod, with its page mounted from its revision's directory.
pub fn rendered_pod(web: &Web, image: &str) -> String {
    let mut container = web.container(0);
    container["image"] = image.into();
    let directory = format!(
        "{RESOURCE_DIR}/{}-pod-REVISION/configmaps/{}",
        web.name,
        web.config_name()
    );
    let metadata = json!({ "name": web.name, "namespace": web.scene.namespace, "labels": { "app": web.name, "revision": "REVISION" } });
    let spec = json!({ "hostNetwork": true, "containers": [container], "volumes": [{ "name": "config", "hostPath": { "path": directory } }] });
    json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec }).to_string()
}

/// OpenShift's own CRD if `$OPENSHIFT_CRDS` names a directory of them, or else a stand-in with the same rules.
fn crd(group: &str, kind: &str) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let read = |path: std::path::PathBuf| {
        documents(
            &std::fs::read(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display())),
        )
        .unwrap()
        .remove(0)
    };
    if let Some(directory) = std::env::var_os("OPENSHIFT_CRDS") {
        return read(std::path::Path::new(&directory).join(format!("{plural}.crd.yaml")));
    }
    let mut crd = read(tools::workspace().join("e2e/fixtures/operator.crd.yaml"));
    crd["metadata"]["name"] = format!("{plural}.{group}").into();
    (crd["spec"]["group"], crd["spec"]["names"]) =
        (group.into(), json!({ "kind": kind, "plural": plural }));
    crd
}

/// One of OpenShift's operators, whose operand is a web server.
pub struct OpenShift<'a> {
    pub web: Web<'a>,
    pub kind: OperatorKind,
}

impl<'a> OpenShift<'a> {
    /// Creates the resource and its inputs.
    pub fn create(web: Web<'a>, kind: OperatorKind) -> Self {
        let (kube, resource) = (web.scene.kube, kind.resource());
        kube.install_crd(&crd(&resource.group, &resource.kind));
        kube.install_crd(&crd("config.openshift.io", "ClusterOperator"));
        let spec = json!({ "managementState": "Managed" });
        kube.apply(&json!({ "apiVersion": resource.api_version, "kind": resource.kind, "metadata": { "name": "cluster" }, "spec": spec }));
        web.publish("one");
        let this = Self { web, kind };
        this.render(image::WEB);
        this
    }

    pub fn render(&self, image: &str) {
        self.web.scene.config_map(
            &format!("{}-pod", self.web.name),
            json!({ "pod.yaml": rendered_pod(&self.web, image) }),
        );
    }

    /// Adds the flags and variables that we and library-go's binary share.
    pub fn configure<'c>(
        &self,
        command: &'c mut Command,
        version: &str,
        image: &str,
    ) -> &'c mut Command {
        let (Web { scene, name, .. }, config) = (&self.web, self.web.config_name());
        command.args([
            "--namespace",
            &scene.namespace,
            "--operand-namespace",
            &scene.namespace,
            "--operand-name",
            name,
            "--static-pod-name",
            name,
        ]);
        command
            .arg(format!("--configmaps={name}-pod,{config},spare:optional"))
            .arg("--kubeconfig")
            .arg(scene.cluster.dir.join("operator.conf"));
        command.envs([
            ("OPERATOR_IMAGE_VERSION", version),
            ("OPERAND_IMAGE_VERSION", version),
            ("IMAGE", image),
            ("OPERATOR_IMAGE", image::INSTALLER),
        ])
    }

    /// `installer-controller openshift`, of the release with this version and image.
    pub fn command(&self, version: &str, image: &str) -> Command {
        let mut command = Command::new("installer-controller");
        self.configure(
            command.args([
                "openshift",
                &format!("--kind={:?}", self.kind),
                "--canary-soak=0",
                "--debounce=0",
            ]),
            version,
            image,
        );
        command
    }

    pub fn path(&self) -> String {
        format!(
            "/apis/operator.openshift.io/v1/{}/cluster",
            self.kind.resource().plural
        )
    }

    pub fn status(&self) -> Status {
        status_of(&self.web.scene.kube.get(&self.path()))
    }

    pub fn cluster_operator(&self) -> Value {
        self.web.scene.kube.get(&format!(
            "/apis/config.openshift.io/v1/clusteroperators/{}",
            self.web.name
        ))
    }

    pub fn is_at(&self, revision: i32) -> bool {
        let nodes = self.status().node_statuses;
        nodes.len() == self.web.scene.cluster.nodes.len()
            && nodes.iter().all(|node| node.current() == Some(revision))
    }

    #[track_caller]
    pub fn await_revision(&self, revision: i32) -> Status {
        wait_for(&format!("revision {revision} everywhere"), || {
            self.is_at(revision).then(|| self.status())
        })
    }
}

impl Drop for OpenShift<'_> {
    fn drop(&mut self) {
        crate::kube::RUNTIME
            .block_on(self.web.scene.kube.0.delete(&self.path()))
            .ok();
    }
}
