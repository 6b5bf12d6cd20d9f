//! `manifests`: what a cluster needs to run the controller. `deploy/` holds the same.

use std::collections::BTreeMap;

use installer_api::resource::crd;
use installer_api::text;
use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec};
use k8s_openapi::api::core::v1::{
    Affinity, Capabilities, Container, ContainerPort, EmptyDirVolumeSource, EnvVar, EnvVarSource,
    HTTPGetAction, Namespace, ObjectFieldSelector, PodAffinityTerm, PodAntiAffinity,
    PodSecurityContext, PodSpec, PodTemplateSpec, Probe, ResourceRequirements, SeccompProfile,
    SecurityContext, ServiceAccount, Toleration, Volume, VolumeMount, WeightedPodAffinityTerm,
};
use k8s_openapi::api::rbac::v1::{
    ClusterRole, ClusterRoleBinding, PolicyRule, Role, RoleBinding, RoleRef, Subject,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::ObjectMeta;
use serde_json::{Value, json};

const NAME: &str = "installer-controller";
const RBAC: &str = "rbac.authorization.k8s.io";
const LOCK_DIR: &str = "/run/leader";

#[derive(clap::Args)]
pub struct Args {
    /// The namespace to run in and to serve. Whoever can edit its sets or their inputs is root on the nodes
    #[arg(short, long, value_parser = text::object_name)]
    namespace: String,
    /// The image that holds installer-controller and installer-cli
    #[arg(long)]
    image: String,
}

impl Args {
    pub fn objects(&self) -> Vec<Value> {
        let named = |name: &str| ObjectMeta {
            name: Some(name.into()),
            ..ObjectMeta::default()
        };
        let local = ObjectMeta {
            namespace: Some(self.namespace.clone()),
            ..named(NAME)
        };
        let global_name = format!("{NAME}:{}", self.namespace);
        // Installers mount host directories, and Pod Security applies to mirror pods too.
        let privileged = BTreeMap::from([(
            "pod-security.kubernetes.io/enforce".into(),
            "privileged".into(),
        )]);
        let subjects = Some(vec![Subject {
            kind: "ServiceAccount".into(),
            name: NAME.into(),
            namespace: Some(self.namespace.clone()),
            api_group: None,
        }]);
        let role_ref = |kind: &str, name: &str| RoleRef {
            #[allow(
                clippy::useless_conversion,
                reason = "k8s-openapi makes this an Option from Kubernetes 1.36"
            )]
            api_group: RBAC.to_owned().into(),
            kind: kind.into(),
            name: name.into(),
        };

        let namespace = Namespace {
            metadata: ObjectMeta {
                labels: Some(privileged),
                ..named(&self.namespace)
            },
            ..Namespace::default()
        };
        let account = ServiceAccount {
            metadata: local.clone(),
            ..ServiceAccount::default()
        };
        let cluster_role = ClusterRole {
            metadata: named(&global_name),
            rules: Some(vec![rule("", &["nodes"], &["list", "watch"])]),
            aggregation_rule: None,
        };
        let cluster_binding = ClusterRoleBinding {
            metadata: named(&global_name),
            role_ref: role_ref("ClusterRole", &global_name),
            subjects: subjects.clone(),
        };
        let role = Role {
            metadata: local.clone(),
            rules: Some(rules()),
        };
        let binding = RoleBinding {
            metadata: local.clone(),
            role_ref: role_ref("Role", NAME),
            subjects,
        };
        let deployment = Deployment {
            metadata: local,
            spec: Some(self.deployment()),
            status: None,
        };
        let mut objects = vec![crd()];
        // Whoever deletes these objects must not delete a namespace that Kubernetes made.
        if !self.namespace.starts_with("kube-") && self.namespace != "default" {
            objects.push(json!(namespace));
        }
        objects.extend([
            json!(account),
            json!(cluster_role),
            json!(cluster_binding),
            json!(role),
            json!(binding),
            json!(deployment),
        ]);
        objects
    }

    fn deployment(&self) -> DeploymentSpec {
        let labels = BTreeMap::from([("app.kubernetes.io/name".into(), NAME.into())]);
        let selector = LabelSelector {
            match_labels: Some(labels.clone()),
            match_expressions: None,
        };
        // Tolerating every taint would put a pod back on a node that is being drained.
        let tolerations = ["control-plane", "master"].map(|role| Toleration {
            key: Some(format!("node-role.kubernetes.io/{role}")),
            operator: Some("Exists".into()),
            effect: Some("NoSchedule".into()),
            ..Toleration::default()
        });
        let on_different_nodes = PodAntiAffinity {
            preferred_during_scheduling_ignored_during_execution: Some(vec![
                WeightedPodAffinityTerm {
                    weight: 100,
                    pod_affinity_term: PodAffinityTerm {
                        topology_key: "kubernetes.io/hostname".into(),
                        label_selector: Some(selector.clone()),
                        ..PodAffinityTerm::default()
                    },
                },
            ]),
            ..PodAntiAffinity::default()
        };
        let pod = PodSpec {
            service_account_name: Some(NAME.into()),
            priority_class_name: Some("system-cluster-critical".into()),
            security_context: Some(PodSecurityContext {
                run_as_non_root: Some(true),
                run_as_user: Some(65532),
                seccomp_profile: Some(SeccompProfile {
                    type_: "RuntimeDefault".into(),
                    localhost_profile: None,
                }),
                ..PodSecurityContext::default()
            }),
            affinity: Some(Affinity {
                pod_anti_affinity: Some(on_different_nodes),
                ..Affinity::default()
            }),
            tolerations: Some(tolerations.into()),
            containers: vec![self.container()],
            volumes: Some(vec![Volume {
                name: "leader".into(),
                empty_dir: Some(EmptyDirVolumeSource::default()),
                ..Volume::default()
            }]),
            ..PodSpec::default()
        };
        DeploymentSpec {
            replicas: Some(2),
            selector,
            template: PodTemplateSpec {
                metadata: Some(ObjectMeta {
                    labels: Some(labels),
                    ..ObjectMeta::default()
                }),
                spec: Some(pod),
            },
            ..DeploymentSpec::default()
        }
    }

    fn container(&self) -> Container {
        let probe = |path: &str, period: i32| Probe {
            http_get: Some(HTTPGetAction {
                path: Some(path.into()),
                port: IntOrString::String("http".into()),
                ..HTTPGetAction::default()
            }),
            period_seconds: Some(period),
            timeout_seconds: Some(5),
            ..Probe::default()
        };
        let amount = |name: &str, quantity: &str| (name.to_owned(), Quantity(quantity.into()));
        let own_uid = EnvVarSource {
            field_ref: Some(ObjectFieldSelector {
                field_path: "metadata.uid".into(),
                api_version: None,
            }),
            ..EnvVarSource::default()
        };
        Container {
            name: "controller".into(),
            image: Some(self.image.clone()),
            command: Some(vec![NAME.into(), "run".into()]),
            args: Some(vec![
                "--listen=0.0.0.0:8080".into(),
                format!("--lock-dir={LOCK_DIR}"),
            ]),
            env: Some(vec![
                EnvVar {
                    name: "OPERATOR_IMAGE".into(),
                    value: Some(self.image.clone()),
                    value_from: None,
                },
                EnvVar {
                    name: "POD_UID".into(),
                    value: None,
                    value_from: Some(own_uid),
                },
            ]),
            ports: Some(vec![ContainerPort {
                name: Some("http".into()),
                container_port: 8080,
                ..ContainerPort::default()
            }]),
            liveness_probe: Some(probe("/healthz", 10)),
            readiness_probe: Some(probe("/readyz", 2)),
            resources: Some(ResourceRequirements {
                requests: Some(BTreeMap::from([
                    amount("cpu", "10m"),
                    amount("memory", "32Mi"),
                ])),
                limits: Some(BTreeMap::from([amount("memory", "512Mi")])),
                claims: None,
            }),
            security_context: Some(SecurityContext {
                allow_privilege_escalation: Some(false),
                read_only_root_filesystem: Some(true),
                capabilities: Some(Capabilities {
                    drop: Some(vec!["ALL".into()]),
                    add: None,
                }),
                ..SecurityContext::default()
            }),
            termination_message_policy: Some("FallbackToLogsOnError".into()),
            volume_mounts: Some(vec![VolumeMount {
                name: "leader".into(),
                mount_path: LOCK_DIR.into(),
                ..VolumeMount::default()
            }]),
            ..Container::default()
        }
    }
}

fn rule(group: &str, resources: &[&str], verbs: &[&str]) -> PolicyRule {
    let owned = |words: &[&str]| words.iter().map(ToString::to_string).collect();
    PolicyRule {
        api_groups: Some(vec![group.into()]),
        resources: Some(owned(resources)),
        verbs: owned(verbs),
        ..PolicyRule::default()
    }
}

/// These include the installer's own rights, since nobody may grant what they do not have.
fn rules() -> Vec<PolicyRule> {
    vec![
        rule(
            "staticpod.dev",
            &["staticpodsets"],
            &["get", "list", "watch", "patch"],
        ),
        rule("staticpod.dev", &["staticpodsets/status"], &["patch"]),
        rule(
            "",
            &["configmaps"],
            &[
                "get", "list", "watch", "create", "update", "patch", "delete",
            ],
        ),
        rule(
            "",
            &["secrets"],
            &["get", "list", "watch", "create", "patch", "delete"],
        ),
        rule(
            "",
            &["pods"],
            &["list", "watch", "create", "patch", "delete"],
        ),
        rule("", &["events"], &["list", "create"]),
        rule("", &["serviceaccounts"], &["create", "patch"]),
        rule(RBAC, &["roles", "rolebindings"], &["create", "patch"]),
        rule(
            "coordination.k8s.io",
            &["leases"],
            &["get", "list", "watch", "create", "update"],
        ),
    ]
}
