//! The pods that the controller runs on nodes: installers and uninstallers.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use installer_api::protocol::names::{INSTALLER_BINARY, POD_LOG_DIR};
use installer_api::protocol::{
    CertLists, HostMount, InputLists, InstallArgs, InstallMode, InstallRequest, Layout,
    MonitorRequest, REQUEST_VARIABLE, UninstallArgs, UninstallMode, UnknownManifest, annotation,
    node_container, node_pod_spec, to_flags,
};
use k8s_openapi::api::core::v1::{
    Capabilities, Container, EmptyDirVolumeSource, EnvVar, EnvVarSource, ObjectFieldSelector, Pod,
    PodSecurityContext, PodSpec, SecurityContext, Volume, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::core::ObjectMeta;

use super::{Options, rbac};
use crate::plan::{Desired, Install, Latest, Node};

/// Where library-go's installer and startup monitor keep the lock that they share.
const LOCK_DIR: &str = "/var/lock";

pub struct NodePods<'a> {
    pub options: &'a Options,
    pub desired: &'a Desired,
    pub layout: &'a Layout,
    /// The resource's API path, if the installer may read the resource.
    pub owner_path: Option<String>,
    /// The other resources of this kind that have left the node, each as `namespace/name`.
    pub former_owners: Vec<String>,
}

impl NodePods<'_> {
    pub fn installer(
        &self,
        install: &Install,
        node: &Node,
        latest: Option<&Latest>,
    ) -> Result<Pod, serde_json::Error> {
        let args = self.install_args(install, latest);
        let mut mounts = self.mounts();
        if matches!(install.mode, InstallMode::Restore { .. }) {
            mounts.push(HostMount::read_only("logs", POD_LOG_DIR));
        }
        if args.pod_manifests_lock_file.is_some() {
            mounts.push(HostMount::create("var-lock", LOCK_DIR));
        }
        if let Some(dir) = &args.cert_dir
            && !dir.starts_with(&args.resource_dir)
        {
            mounts.push(HostMount::create("certs", dir));
        }
        // `openshift` mode replaces the first argument with the resource's log level.
        let mut flags = vec!["-v=2".into()];
        flags.extend(to_flags(&args)?);
        let container = Container {
            env: Some(self.environment(&self.request(install, node, latest))),
            ..self.container("installer", "installer", flags, &mounts)
        };

        let mut spec = node_pod_spec(&install.node, container, &mounts);
        spec.service_account_name = Some(rbac::service_account_name(self.layout));
        // A member of a group may give files to that group, and needs no capability for it.
        if let Some(group) = latest.and_then(|latest| self.layout.file_group(&latest.pod)) {
            spec.security_context = Some(PodSecurityContext {
                supplemental_groups: Some(vec![group.into()]),
                ..PodSecurityContext::default()
            });
        }
        self.add_image_pulls(&mut spec, &install.pull);

        let names = &self.layout.names;
        let mut metadata = self.metadata(
            "installer",
            names.installer(install.revision, install.id.attempt, &install.node),
        );
        metadata.annotations = Some(BTreeMap::from([
            (annotation::INSTALL.into(), install.id.to_string()),
            (annotation::NODE_UID.into(), node.uid.clone()),
            (
                annotation::INSTALLER_IMAGE.into(),
                self.options.installer_image.clone(),
            ),
            (
                annotation::OLD_GRACE_PERIOD.into(),
                install.old_grace_period.as_secs().to_string(),
            ),
        ]));
        metadata.owner_references = Some(vec![OwnerReference {
            api_version: "v1".into(),
            kind: "ConfigMap".into(),
            name: names.revision_status(install.revision),
            uid: install.id.revision_uid.clone(),
            ..OwnerReference::default()
        }]);
        Ok(Pod {
            metadata,
            spec: Some(spec),
            status: None,
        })
    }

    /// It has no owner and uses no account, so that it outlasts a set that is deleted in the foreground.
    pub fn uninstaller(&self, node: &str) -> Result<Pod, serde_json::Error> {
        let flags = to_flags(&UninstallArgs {
            set: self.desired.pod_name.clone(),
            namespace: self.desired.namespace.clone(),
            mode: Some(self.desired.policy.release.unwrap_or(UninstallMode::Remove)),
            resource_dir: self.resource_dir(),
            pod_manifest_dir: self.options.pod_manifest_dir.clone().into(),
            manifest_name: self.layout.custom_manifest_name(),
        })?;
        // It removes the set's own directory, so that must not be a mount point.
        let mounts = [
            HostMount::create("resources", &self.options.resource_dir),
            HostMount::create("manifests", &self.options.pod_manifest_dir),
        ];
        let mut spec = node_pod_spec(
            node,
            self.container("uninstaller", "uninstall", flags, &mounts),
            &mounts,
        );
        spec.automount_service_account_token = Some(false);
        Ok(Pod {
            metadata: self.metadata("uninstaller", self.layout.names.uninstaller(node)),
            spec: Some(spec),
            status: None,
        })
    }

    fn install_args(&self, install: &Install, latest: Option<&Latest>) -> InstallArgs {
        let Self {
            desired, layout, ..
        } = self;
        let certs = desired
            .certs
            .as_ref()
            .filter(|certs| !certs.inputs.is_empty());
        let mut lock_file = None;
        if latest.is_some_and(|latest| latest.ships_monitor) {
            lock_file =
                Some(Path::new(LOCK_DIR).join(format!("{}-installer.lock", desired.pod_name)));
        }
        InstallArgs {
            revision: install.revision,
            namespace: desired.namespace.clone(),
            pod: layout.configmap_name(),
            inputs: InputLists::new(&layout.installer_inputs()),
            certs: certs
                .map(|certs| CertLists::new(&certs.inputs))
                .unwrap_or_default(),
            resource_dir: self.resource_dir(),
            pod_manifest_dir: self.options.pod_manifest_dir.clone().into(),
            cert_dir: certs.map(|certs| self.resource_dir().join(&certs.dir)),
            pod_manifests_lock_file: lock_file,
            kubeconfig: None,
            // The installer gives up first, so that its own diagnosis reaches the status.
            timeout_duration: desired.policy.deadline * 9 / 10,
            set: layout.set_name().map(str::to_owned),
            manifest_name: layout.custom_manifest_name(),
            dry_run: false,
            // These reach the installer through its environment.
            node_name: install.node.clone(),
            pod_name: None,
            pod_uid: None,
            request: None,
        }
    }

    fn request(&self, install: &Install, node: &Node, latest: Option<&Latest>) -> InstallRequest {
        let policy = &self.desired.policy;
        let monitor = install.monitor.then(|| MonitorRequest {
            image: self.options.installer_image.clone(),
            soak_seconds: latest.map_or(0, |latest| self.desired.soak(&latest.pod).as_secs()),
            deadline_seconds: policy.deadline.as_secs(),
            address: node.address,
        });
        InstallRequest {
            id: install.id.clone(),
            mode: install.mode.clone(),
            owner: self.owner_path.clone(),
            current: install.current,
            is_current_unproven: install.is_current_unproven,
            may_keep_pod: install.may_keep_pod,
            may_quote_output: install.may_quote_output,
            keep: install.keep.clone(),
            on_failure: policy.on_failure,
            peers: install.peers.clone(),
            monitor,
            overwrite: policy.overwrite == Some(install.revision),
            adopted: policy.adopted.clone(),
            unknown_manifest: match policy.adopted_at {
                None => UnknownManifest::Replace,
                Some(adopted_at) if node.created > Some(adopted_at) => {
                    UnknownManifest::ReplaceIfSameImages
                }
                Some(_) => UnknownManifest::Leave,
            },
            replace_only: policy.replace_only,
            former_owners: self.former_owners.clone(),
            literal_address: policy.adopted_at.and(node.address),
        }
    }

    fn environment(&self, request: &InstallRequest) -> Vec<EnvVar> {
        let literal = |name: &str, value: String| EnvVar {
            name: name.into(),
            value: Some(value),
            value_from: None,
        };
        let from_field = |name: &str, path: &str| {
            let field_ref = Some(ObjectFieldSelector {
                field_path: path.into(),
                api_version: None,
            });
            EnvVar {
                name: name.into(),
                value: None,
                value_from: Some(EnvVarSource {
                    field_ref,
                    ..EnvVarSource::default()
                }),
            }
        };
        let mut variables = vec![
            from_field("POD_NAME", "metadata.name"),
            from_field("POD_UID", "metadata.uid"),
            from_field("NODE_NAME", "spec.nodeName"),
            literal(REQUEST_VARIABLE, request.encode()),
        ];
        if let Some(server) = &self.options.installer_api_server {
            variables.push(literal(
                "KUBERNETES_SERVICE_HOST",
                server.host().trim_matches(['[', ']']).into(),
            ));
            variables.push(literal(
                "KUBERNETES_SERVICE_PORT",
                server.port_u16().unwrap_or(443).to_string(),
            ));
        }
        variables
    }

    fn resource_dir(&self) -> PathBuf {
        self.layout.resource_dir(self.options.resource_dir.as_ref())
    }

    fn mounts(&self) -> Vec<HostMount> {
        vec![
            HostMount::create("resources", self.resource_dir()),
            HostMount::create("manifests", &self.options.pod_manifest_dir),
        ]
    }

    fn metadata(&self, app: &str, name: String) -> ObjectMeta {
        let mut labels = self.layout.labels();
        labels.insert("app".into(), app.into());
        ObjectMeta {
            name: Some(name),
            labels: Some(labels),
            ..ObjectMeta::default()
        }
    }

    fn container(
        &self,
        name: &str,
        verb: &str,
        flags: Vec<String>,
        mounts: &[HostMount],
    ) -> Container {
        Container {
            name: name.into(),
            args: Some(flags),
            termination_message_policy: Some("FallbackToLogsOnError".into()),
            volume_mounts: Some(mounts.iter().map(HostMount::volume_mount).collect()),
            ..node_container(&self.options.installer_image, verb, "10m", "16Mi")
        }
    }

    /// The kubelet pulls an image only to run a container. Nothing is known about what these images hold,
    /// so each container runs a copy of our own static binary.
    fn add_image_pulls(&self, spec: &mut PodSpec, images: &[(String, String)]) {
        const VOLUME: &str = "binary";
        const MOUNT_PATH: &str = "/staticpod";
        const NOBODY: i64 = 65534;
        if images.is_empty() {
            return;
        }
        let container = |name: String, image: &str, policy: &str, command: &[&str]| Container {
            name,
            image: Some(image.into()),
            image_pull_policy: Some(policy.into()),
            command: Some(command.iter().map(ToString::to_string).collect()),
            volume_mounts: Some(vec![VolumeMount {
                name: VOLUME.into(),
                mount_path: MOUNT_PATH.into(),
                ..VolumeMount::default()
            }]),
            security_context: Some(SecurityContext {
                run_as_user: Some(NOBODY),
                allow_privilege_escalation: Some(false),
                capabilities: Some(Capabilities {
                    drop: Some(vec!["ALL".into()]),
                    add: None,
                }),
                ..SecurityContext::default()
            }),
            ..Container::default()
        };
        let copy = format!("{MOUNT_PATH}/{INSTALLER_BINARY}");
        let own_image = &self.options.installer_image;
        let mut containers = vec![container(
            "copy".into(),
            own_image,
            "IfNotPresent",
            &[INSTALLER_BINARY, "copy-self", &copy],
        )];
        for (index, (image, policy)) in images.iter().enumerate() {
            containers.push(container(
                format!("pull-{index}"),
                image,
                policy,
                &[&copy, "--version"],
            ));
        }
        spec.init_containers = Some(containers);
        let volume = Volume {
            name: VOLUME.into(),
            empty_dir: Some(EmptyDirVolumeSource::default()),
            ..Volume::default()
        };
        spec.volumes.get_or_insert_default().push(volume);
    }
}

#[cfg(test)]
mod tests {

    use std::time::Duration;

    use clap::Parser;
    use installer_api::manifest::Input;
    use installer_api::protocol::InstallId;

    use super::*;
    use crate::plan::{Certs, Source};

    #[derive(Parser)]
    struct Cli {
        #[command(flatten)]
        options: Options,
    }

    /// The installer's pod, and its arguments as the installer parses them.
    fn installer(desired: &Desired) -> (PodSpec, InstallArgs) {
        let install = Install {
            node: "a".into(),
            revision: 3,
            id: InstallId {
                revision_uid: "r3".into(),
                attempt: 0,
            },
            mode: InstallMode::Install,
            current: None,
            is_current_unproven: false,
            may_keep_pod: false,
            may_quote_output: false,
            keep: None,
            pull: Vec::new(),
            peers: None,
            monitor: false,
            old_grace_period: Duration::ZERO,
        };
        let options = Cli::parse_from(["test", "--installer-image=installer:1"]).options;
        let pods = NodePods {
            options: &options,
            desired,
            layout: &desired.layout(),
            owner_path: None,
            former_owners: Vec::new(),
        };
        let spec = pods
            .installer(&install, &Node::default(), None)
            .unwrap()
            .spec
            .unwrap();
        // The first argument is the verbosity, and stands in for the binary's name here.
        let args = InstallArgs::parse_from(
            spec.containers[0]
                .args
                .iter()
                .flatten()
                .map(String::as_str)
                .chain(["--node-name=a"]),
        );
        assert_eq!(args, pods.install_args(&install, None));
        (spec, args)
    }

    fn host_paths(spec: &PodSpec) -> Vec<&str> {
        spec.volumes
            .iter()
            .flatten()
            .map(|volume| volume.host_path.as_ref().unwrap().path.as_str())
            .collect()
    }

    #[test]
    fn a_sets_installer_gets_the_deadline_and_only_its_own_directory() {
        let source = Source::Template {
            template: Default::default(),
            manifest_name: Some("etcd.yaml".into()),
        };
        let mut desired = Desired::new("demo", "etcd", source, Default::default());
        desired.policy.deadline = Duration::from_secs(900);
        let (spec, args) = installer(&desired);
        assert_eq!(
            (
                args.timeout_duration.as_secs(),
                args.layout().manifest_name.as_str()
            ),
            (810, "etcd.yaml")
        );
        assert_eq!(
            host_paths(&spec),
            [
                "/etc/kubernetes/static-pod-resources/demo_etcd",
                "/etc/kubernetes/manifests"
            ]
        );
    }

    #[test]
    fn library_gos_inputs_and_certificates_are_listed_in_flags() {
        let inputs = vec![Input::config_map("policy").optional(), Input::secret("key")];
        let mut desired = Desired::new(
            "demo",
            "web",
            Source::ConfigMap {
                name: "web-pod".into(),
                inputs,
            },
            Default::default(),
        );
        desired.certs = Some(Certs {
            dir: "/var/certs".into(),
            inputs: vec![Input::secret("tls").optional()],
        });
        let (spec, args) = installer(&desired);
        assert_eq!(
            args.inputs.inputs(),
            [
                Input::secret("key"),
                Input::config_map("policy").optional(),
                Input::config_map("web-pod")
            ]
        );
        assert_eq!(args.certs.optional_cert_secrets, ["tls"]);
        assert!(args.set.is_none() && host_paths(&spec).contains(&"/var/certs"));
    }
}
