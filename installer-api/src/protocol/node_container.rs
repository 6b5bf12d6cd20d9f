//! The parts that all pods share which run `installer-cli` on a node.

use std::collections::BTreeMap;
use std::path::Path;

use k8s_openapi::api::core::v1::{
    Capabilities, Container, HostPathVolumeSource, PodSpec, ResourceRequirements, SELinuxOptions,
    SecurityContext, Toleration, Volume, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::names::INSTALLER_BINARY;

/// A container that runs `installer-cli VERB` with these requests, and may change the node's manifests.
pub fn node_container(image: &str, verb: &str, cpu: &str, memory: &str) -> Container {
    let requests = BTreeMap::from([
        ("cpu".into(), Quantity(cpu.into())),
        ("memory".into(), Quantity(memory.into())),
    ]);
    Container {
        name: verb.into(),
        image: Some(image.into()),
        image_pull_policy: Some("IfNotPresent".into()),
        command: Some(vec![INSTALLER_BINARY.into(), verb.into()]),
        resources: Some(ResourceRequirements {
            requests: Some(requests),
            ..ResourceRequirements::default()
        }),
        security_context: Some(SecurityContext {
            run_as_user: Some(0),
            run_as_group: Some(0),
            allow_privilege_escalation: Some(false),
            read_only_root_filesystem: Some(true),
            // This one capability lets it read a manifest that another user owns.
            capabilities: Some(Capabilities {
                drop: Some(vec!["ALL".into()]),
                add: Some(vec!["DAC_OVERRIDE".into()]),
            }),
            // On SELinux, this type may write host files.
            se_linux_options: Some(SELinuxOptions {
                type_: Some("spc_t".into()),
                ..SELinuxOptions::default()
            }),
            ..SecurityContext::default()
        }),
        ..Container::default()
    }
}

/// A pod that runs `container` once on `node`, whatever state the node is in.
pub fn node_pod_spec(node: &str, container: Container, mounts: &[HostMount]) -> PodSpec {
    PodSpec {
        node_name: Some(node.into()),
        // The pod network may itself depend on the static pod.
        host_network: Some(true),
        restart_policy: Some("Never".into()),
        priority_class_name: Some("system-node-critical".into()),
        tolerations: Some(vec![Toleration {
            operator: Some("Exists".into()),
            ..Toleration::default()
        }]),
        enable_service_links: Some(false),
        containers: vec![container],
        volumes: Some(mounts.iter().map(HostMount::volume).collect()),
        ..PodSpec::default()
    }
}

/// A directory of the node, mounted at the same path in a container.
#[derive(Clone, Debug)]
pub struct HostMount {
    name: &'static str,
    path: String,
    is_read_only: bool,
}

impl HostMount {
    /// A directory to write to. The kubelet creates it if it is missing.
    pub fn create(name: &'static str, path: impl AsRef<Path>) -> Self {
        Self {
            name,
            path: path.as_ref().display().to_string(),
            is_read_only: false,
        }
    }

    /// A directory to read.
    pub fn read_only(name: &'static str, path: impl AsRef<Path>) -> Self {
        Self {
            is_read_only: true,
            ..Self::create(name, path)
        }
    }

    /// Its entry in the pod's `volumes`.
    pub fn volume(&self) -> Volume {
        let type_ = if self.is_read_only {
            None
        } else {
            Some("DirectoryOrCreate".into())
        };
        Volume {
            name: self.name.into(),
            host_path: Some(HostPathVolumeSource {
                path: self.path.clone(),
                type_,
            }),
            ..Volume::default()
        }
    }

    /// Its entry in a container's `volumeMounts`.
    pub fn volume_mount(&self) -> VolumeMount {
        VolumeMount {
            name: self.name.into(),
            mount_path: self.path.clone(),
            read_only: self.is_read_only.then_some(true),
            ..VolumeMount::default()
        }
    }
}
