//! The pods that the controller runs on nodes.

use installer_api::args::flag_for;
use installer_api::input::Input;
use installer_api::names::{self, NODE_PROGRAM, annotation};
use installer_api::order::{Monitor, ORDER_VARIABLE, Order, node_security_context};
use serde_json::{Value, json};

use super::{Options, access};
use crate::plan::{Desired, Install, Latest, Node, Source};

pub struct PodMaker<'a> {
    pub options: &'a Options,
    pub desired: &'a Desired,
    /// The resource's API path, if the installer may read it.
    pub owner_path: Option<&'a str>,
}

impl PodMaker<'_> {
    pub fn installer(&self, install: &Install, node: &Node, latest: Option<&Latest>) -> Value {
        let Self { options, desired, .. } = self;
        let names = desired.names();
        let (mut args, mut folders) = self.place();
        args.splice(0..0, ["-v=2".into(), format!("--revision={}", install.revision)]);
        args.push(format!("--pod={}", names.prefixed(&desired.pod_input().name)));
        if let Source::ConfigMap { inputs, .. } = &desired.source {
            args.extend([desired.pod_input()].iter().chain(inputs).map(|input: &Input| flag_for(input, false)));
        }
        if latest.is_some_and(|latest| latest.ships_monitor) {
            args.push(format!("--pod-manifests-lock-file=/var/lock/{}-installer.lock", desired.pod_name));
            folders.push(("var-lock", "/var/lock".into()));
        }
        if let Some(certs) = desired.certs.as_ref().filter(|certs| !certs.inputs.is_empty()) {
            let dir = std::path::Path::new(&self.resource_dir()).join(&certs.dir).display().to_string();
            args.push(format!("--cert-dir={dir}"));
            args.extend(certs.inputs.iter().map(|input| flag_for(input, true)));
            folders.extend(certs.dir.starts_with('/').then_some(("certs", dir)));
        }
        let monitor = |timeout: std::time::Duration| Monitor {
            image: options.installer_image.clone(),
            timeout_seconds: timeout.as_secs(),
            address: node.address,
        };
        let order = Order {
            id: install.id.clone(),
            task: install.task.clone(),
            owner: self.owner_path.map(str::to_owned),
            current: install.current,
            keep: install.keep.clone(),
            on_failure: desired.policy.on_failure,
            peers: install.peers.clone(),
            monitor: install.monitor.map(monitor),
            overwrite: desired.policy.overwrite == Some(install.revision),
            adopted: desired.policy.adopted.clone(),
        };
        let field =
            |name: &str, path: &str| json!({ "name": name, "valueFrom": { "fieldRef": { "fieldPath": path } } });
        let mut env = vec![
            field("POD_NAME", "metadata.name"),
            field("POD_UID", "metadata.uid"),
            field("NODE_NAME", "spec.nodeName"),
        ];
        env.push(json!({ "name": ORDER_VARIABLE, "value": order.encode() }));
        if let Some(server) = &options.installer_api_server {
            env.push(json!({ "name": "KUBERNETES_SERVICE_HOST", "value": server.host().trim_matches(['[', ']']) }));
            env.push(
                json!({ "name": "KUBERNETES_SERVICE_PORT", "value": server.port_u16().unwrap_or(443).to_string() }),
            );
        }

        let name = names.installer(install.revision, install.id.attempt, &install.node);
        let mut pod = self.pod("installer", "installer", &name, &install.node, &args, &folders);
        pod["metadata"]["annotations"] =
            json!({ annotation::INSTALL: install.id.to_string(), annotation::NODE_UID: node.uid });
        pod["metadata"]["ownerReferences"] = json!([{ "apiVersion": "v1", "kind": "ConfigMap", "name": names.revision_status(install.revision), "uid": install.id.revision_uid }]);
        let spec = &mut pod["spec"];
        spec["serviceAccountName"] = access::account(desired).into();
        spec["containers"][0]["env"] = env.into();
        // A member of a group may give files to it, with no capability.
        if let Some(group) = latest
            .and_then(|latest| latest.pod.spec()["securityContext"]["fsGroup"].as_u64())
            .filter(|_| desired.is_template())
        {
            spec["securityContext"] = json!({ "supplementalGroups": [group] });
        }
        self.pull_first(spec, &install.pull);
        pod
    }

    /// It has no owner and uses no account, so it outlasts a set that is deleted in the foreground.
    pub fn uninstaller(&self, node: &str) -> Value {
        let (args, folders) = self.place();
        let mut pod = self.pod(
            "uninstaller",
            "uninstall",
            &self.desired.names().pod_on_node("uninstaller", node),
            node,
            &args,
            &folders,
        );
        pod["spec"]["automountServiceAccountToken"] = false.into();
        pod
    }

    fn resource_dir(&self) -> String {
        let root = self.options.resource_dir.trim_end_matches('/');
        match self.desired.source {
            Source::Template { .. } => {
                format!("{root}/{}", names::set_folder(&self.desired.namespace, &self.desired.pod_name))
            }
            Source::ConfigMap { .. } => root.into(),
        }
    }

    /// The flags that say where the pod's files are, and the host folders that those need.
    fn place(&self) -> (Vec<String>, Vec<(&'static str, String)>) {
        let (resources, manifests) = (self.resource_dir(), self.options.pod_manifest_dir.clone());
        let mut args = vec![
            format!("--namespace={}", self.desired.namespace),
            format!("--resource-dir={resources}"),
            format!("--pod-manifest-dir={manifests}"),
        ];
        if let Source::Template { manifest_name, .. } = &self.desired.source {
            args.push(format!("--set={}", self.desired.pod_name));
            args.extend(manifest_name.iter().map(|name| format!("--manifest-name={name}")));
        }
        (args, vec![("resources", resources), ("manifests", manifests)])
    }

    /// On the host network, so that it runs before the pod network is up.
    fn pod(
        &self,
        role: &str,
        verb: &str,
        name: &str,
        node: &str,
        args: &[String],
        folders: &[(&str, String)],
    ) -> Value {
        let mut labels = json!({ "app": role });
        if self.desired.is_template() {
            labels[names::SET_LABEL] = self.desired.pod_name.clone().into();
        }
        let mounts = folders.iter().map(|(name, path)| json!({ "name": name, "mountPath": path }));
        let volumes = folders
            .iter()
            .map(|(name, path)| json!({ "name": name, "hostPath": { "path": path, "type": "DirectoryOrCreate" } }));
        json!({
            "metadata": { "name": name, "labels": labels },
            "spec": {
                "nodeName": node,
                "hostNetwork": true,
                "restartPolicy": "Never",
                "priorityClassName": "system-node-critical",
                "tolerations": [{ "operator": "Exists" }],
                "enableServiceLinks": false,
                "containers": [{
                    "name": role,
                    "image": self.options.installer_image,
                    "imagePullPolicy": "IfNotPresent",
                    "command": [NODE_PROGRAM, verb],
                    "args": args,
                    "terminationMessagePolicy": "FallbackToLogsOnError",
                    "resources": { "requests": { "cpu": "10m", "memory": "16Mi" } },
                    "securityContext": node_security_context(),
                    "volumeMounts": Vec::from_iter(mounts),
                }],
                "volumes": Vec::from_iter(volumes),
            },
        })
    }

    /// Only running a container makes the kubelet pull an image. Nothing is known about what is in
    /// it, so what runs there is a copy of our own static program.
    fn pull_first(&self, spec: &mut Value, images: &[(String, String)]) {
        if images.is_empty() {
            return;
        }
        let copy = format!("/staticpod/{NODE_PROGRAM}");
        let container = |name: String, image: &str, policy: &str, command: Value| {
            json!({
                "name": name, "image": image, "imagePullPolicy": policy, "command": command,
                "volumeMounts": [{ "name": "program", "mountPath": "/staticpod" }],
                "securityContext": { "runAsUser": 65534, "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } },
            })
        };
        let first = container(
            "copy".into(),
            &self.options.installer_image,
            "IfNotPresent",
            json!([NODE_PROGRAM, "copy-self", copy]),
        );
        let pulls = images.iter().enumerate().map(|(index, (image, policy))| {
            container(format!("pull-{index}"), image, policy, json!([copy, "--version"]))
        });
        spec["initContainers"] = [first].into_iter().chain(pulls).collect();
        spec["volumes"]
            .as_array_mut()
            .into_iter()
            .for_each(|volumes| volumes.push(json!({ "name": "program", "emptyDir": {} })));
    }
}
