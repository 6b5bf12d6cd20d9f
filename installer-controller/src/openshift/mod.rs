//! `openshift`: drives one of OpenShift's operator resources, in place of library-go's controllers.

mod cluster_operator;
mod cluster_operator_status;
mod conditions;
mod guards;
mod spec;
mod watched;

use std::time::Duration;

use installer_api::client::{self, Api, ConnectError, logging, until_answered};
use installer_api::manifest::{Input, InputKind};
use installer_api::resource::OperatorKind;
use installer_api::text::{self, NameError};
use kube::core::{ApiResource, Expression, GroupVersionKind, Selector};
use serde_json::Value;
use tokio::sync::watch;

use self::cluster_operator::StatusSyncer;
use self::cluster_operator_status::{RelatedObject, Release};
use self::guards::Guards;
use self::spec::{CLUSTER, Spec, verbosity};
use crate::election::Timings;
use crate::injection::inject_faults;
use crate::plan::{Budget, Certs, History};
use crate::{Controller, Desired, Operator, Options, Resource, Source};

/// Why `openshift` mode stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A version was given without the image that shows when it has been reached.
    #[error(
        "a version is set but $IMAGE is not, so nothing would show when it may be claimed; set both"
    )]
    VersionWithoutImage,
    /// No API client could be made.
    #[error(transparent)]
    Connect(#[from] ConnectError),
    /// The Infrastructure resource could not be read in time.
    #[error("the API server is not answering, so the cluster's topology is unknown")]
    UnknownTopology,
    /// The controller stopped.
    #[error(transparent)]
    Controller(#[from] crate::Error),
}

/// The flags of `installer-controller openshift`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// The kind of operator.openshift.io resource
    #[arg(long, value_enum, ignore_case = true)]
    kind: OperatorKind,
    /// The ClusterOperator's name [default: by kind, such as kube-scheduler]
    #[arg(long, value_parser = text::object_name, value_name = "NAME")]
    operand_name: Option<String>,
    /// The static pod's namespace [default: "openshift-" and the operand's name]
    #[arg(long, value_parser = text::object_name, value_name = "NAME")]
    operand_namespace: Option<String>,
    /// The static pod's name [default: the operand's, or openshift-kube-scheduler]
    #[arg(long, value_parser = text::object_name, value_name = "NAME")]
    static_pod_name: Option<String>,
    /// Revisioned ConfigMaps, as a,b:optional; the first holds pod.yaml [default: the operand's name, with "-pod"]
    #[arg(long, value_delimiter = ',', value_parser = config_map, value_name = "LIST")]
    configmaps: Vec<Input>,
    /// Revisioned Secrets
    #[arg(long, value_delimiter = ',', value_parser = secret, value_name = "LIST")]
    secrets: Vec<Input>,
    /// The certificate directory, below the resource directory [default: the operand's name, with "-certs"]
    #[arg(long, value_name = "DIR")]
    cert_dir: Option<String>,
    /// ConfigMaps for the certificate directory
    #[arg(long, value_delimiter = ',', value_parser = config_map, value_name = "LIST")]
    cert_configmaps: Vec<Input>,
    /// Secrets for the certificate directory
    #[arg(long, value_delimiter = ',', value_parser = secret, value_name = "LIST")]
    cert_secrets: Vec<Input>,
    /// Unbroken readiness before a node is done [default: 30s for KubeAPIServer and Etcd, or else 0]
    #[arg(long, value_parser = text::duration, value_name = "DURATION")]
    min_ready_duration: Option<Duration>,
    /// How long the inputs must stay unchanged before a revision is created
    #[arg(long, default_value = "1s", value_parser = text::duration, value_name = "DURATION")]
    debounce: Duration,
    /// How long the first node's pod must stay Ready before the others get a revision; 0 is no canary [default: 30s, or as long as a liveness probe needs to stop the pod]
    #[arg(long, value_parser = text::duration, value_name = "DURATION")]
    canary_soak: Option<Duration>,
    /// How long after its rollout a revision that starts to fail is still rolled back on every node
    #[arg(long, default_value = "10m", value_parser = text::duration, value_name = "DURATION")]
    probation: Duration,
    /// The operator's version, claimed once every node runs this release
    #[arg(
        long,
        env = "OPERATOR_IMAGE_VERSION",
        default_value = "",
        hide_default_value = true,
        value_name = "VERSION"
    )]
    operator_version: String,
    /// The operand's version, claimed at the same time
    #[arg(
        long,
        env = "OPERAND_IMAGE_VERSION",
        default_value = "",
        hide_default_value = true,
        value_name = "VERSION"
    )]
    operand_version: String,
    /// This release's image of the pod's first container
    #[arg(
        long,
        env = "IMAGE",
        default_value = "",
        hide_default_value = true,
        value_name = "IMAGE"
    )]
    operand_image: String,
}

fn input(kind: InputKind, text: &str) -> Result<Input, NameError> {
    let name = text.strip_suffix(":optional");
    Ok(Input {
        kind,
        name: text::object_name(name.unwrap_or(text))?,
        optional: name.is_some(),
    })
}

fn config_map(text: &str) -> Result<Input, NameError> {
    input(InputKind::ConfigMap, text)
}

fn secret(text: &str) -> Result<Input, NameError> {
    input(InputKind::Secret, text)
}

struct OpenShift {
    resource: ApiResource,
    /// All that the flags decide.
    fixed: Desired,
}

impl Operator for OpenShift {
    type Spec = Spec;

    fn resource(&self) -> ApiResource {
        self.resource.clone()
    }

    fn desired(&self, Resource { spec, .. }: &Resource<Spec>) -> Desired {
        // As in library-go, -1 is no limit, and 0 is the default of 5.
        let limit = |limit: i32| match limit {
            ..0 => None,
            0 => Some(5),
            _ => Some(limit),
        };
        let mut desired = self.fixed.clone();
        desired
            .redeploy_reason
            .clone_from(&spec.force_redeployment_reason);
        desired.policy.managed = spec.is_managed();
        desired.policy.history = History {
            succeeded: limit(spec.succeeded_revision_limit),
            failed: limit(spec.failed_revision_limit),
        };
        desired
    }
}

impl Args {
    /// Runs the controller, the guards and the ClusterOperator until SIGTERM or SIGINT.
    pub async fn run(mut self) -> Result<(), Error> {
        if self.operand_image.is_empty()
            && !(self.operator_version.is_empty() && self.operand_version.is_empty())
        {
            return Err(Error::VersionWithoutImage);
        }

        let operand = self
            .operand_name
            .clone()
            .unwrap_or_else(|| self.kind.operand().into());
        let fixed = self.desired(&operand);
        let config = client::config(self.options.kubeconfig.as_deref()).await?;
        let own_namespace = self
            .options
            .namespace
            .first()
            .unwrap_or(&config.default_namespace)
            .clone();
        let reader = Api::new(config, crate::BINARY)?;
        let is_single_node = is_single_node(&reader).await?;
        let lease = if operand == self.kind.operand() {
            self.kind.lease().into()
        } else {
            format!("{operand}-operator-lock")
        };
        self.options.lease_name.get_or_insert(lease);
        self.options.lease_timings.get_or_insert(if is_single_node {
            Timings::SINGLE_NODE
        } else {
            Timings::DEFAULT
        });

        let resource = self.kind.resource();
        let related = |group: &str, resource: &str, name: &str| RelatedObject {
            group: group.into(),
            resource: resource.into(),
            namespace: None,
            name: name.into(),
        };
        let release = Release {
            operand,
            operator_version: self.operator_version,
            operand_version: self.operand_version,
            related_objects: vec![
                related(&resource.group, &resource.plural, CLUSTER),
                related("", "namespaces", &own_namespace),
                related("", "namespaces", &fixed.namespace),
            ],
        };
        let status_syncer = StatusSyncer::new(&reader, release, own_namespace);
        let guard_error = watch::Sender::default();
        let guards = Guards {
            namespace: fixed.namespace.clone(),
            pod_name: fixed.pod_name.clone(),
            image: self.options.installer_image.clone(),
            probe: self.kind.guard_probe(),
            evict_unhealthy: self.kind != OperatorKind::Etcd,
            enabled: !is_single_node,
            error: guard_error.clone(),
        };
        let namespace = fixed.namespace.clone();
        let image = self.operand_image;
        let min_verbosity = logging::verbosity();
        Controller::new(OpenShift { resource, fixed }, self.options)
            .cluster_scoped(CLUSTER, &namespace)
            .is_release(move |_, pod| {
                image.is_empty() || pod.spec()["containers"][0]["image"] == image
            })
            .edit_installer(|Resource { spec, .. }, pod| {
                pod["spec"]["containers"][0]["args"][0] =
                    format!("-v={}", verbosity(&spec.log_level)).into();
                inject_faults(
                    spec.unsupported_config_overrides
                        .get("installerErrorInjection"),
                    pod,
                );
            })
            .conditions(move |resource, health, status, now| {
                logging::set_verbosity(
                    min_verbosity.max(verbosity(&resource.spec.operator_log_level)),
                );
                conditions::write(
                    resource,
                    health,
                    guard_error.borrow().clone(),
                    status,
                    now.wall,
                );
            })
            .edit_event(conditions::rename_event)
            .while_leading(|leading| status_syncer.run(leading))
            .while_leading(|leading| guards.run(leading))
            .run()
            .await?;
        Ok(())
    }

    fn desired(&self, operand: &str) -> Desired {
        let is_scheduler = operand == "kube-scheduler";
        let pod_name = self.static_pod_name.as_deref().unwrap_or(if is_scheduler {
            "openshift-kube-scheduler"
        } else {
            operand
        });
        let namespace = self
            .operand_namespace
            .clone()
            .unwrap_or_else(|| format!("openshift-{operand}"));
        let name = self
            .configmaps
            .first()
            .map_or_else(|| format!("{operand}-pod"), |first| first.name.clone());
        let inputs = self
            .configmaps
            .iter()
            .skip(1)
            .chain(&self.secrets)
            .cloned()
            .collect();
        let masters = Selector::from(Expression::Equal(
            "node-role.kubernetes.io/master".into(),
            String::new(),
        ));
        let mut desired = Desired::new(
            namespace,
            pod_name,
            Source::ConfigMap { name, inputs },
            masters,
        );
        if self.kind == OperatorKind::Etcd {
            desired
                .selectors
                .push(Expression::Exists("node-role.kubernetes.io/arbiter".into()).into());
        }
        desired.certs = Some(Certs {
            dir: self
                .cert_dir
                .clone()
                .unwrap_or_else(|| format!("{operand}-certs")),
            inputs: self
                .cert_configmaps
                .iter()
                .chain(&self.cert_secrets)
                .cloned()
                .collect(),
        });
        // library-go's sleep gave these two a gap between nodes, which load balancers and quorum rely on.
        let needs_gap = matches!(self.kind, OperatorKind::KubeAPIServer | OperatorKind::Etcd);
        desired.policy.min_ready = Some(
            self.min_ready_duration
                .unwrap_or(Duration::from_secs(if needs_gap { 30 } else { 0 })),
        );
        desired.policy.debounce = self.debounce;
        desired.policy.soak = self.canary_soak;
        desired.policy.probation = self.probation;
        desired.policy.budget = Budget::Serial;
        // Operators ship their own monitor with the revision where they want one.
        desired.policy.startup_monitor = Some(false);
        desired
    }
}

/// With no Infrastructure resource, or no right to read it, there are taken to be several nodes.
async fn is_single_node(api: &Api) -> Result<bool, Error> {
    let read = until_answered(api, |api| async move {
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(
            "config.openshift.io",
            "v1",
            "Infrastructure",
        ));
        api.collection::<Value>(&kind, None).get(CLUSTER).await
    });
    let answer = tokio::time::timeout(Duration::from_secs(20), read).await;
    let infrastructure = answer.map_err(|_| Error::UnknownTopology)?;
    let infrastructure = infrastructure
        .inspect_err(|error| tracing::warn!("assuming several control-plane nodes: {error}"));
    Ok(infrastructure
        .ok()
        .flatten()
        .is_some_and(|found| found["status"]["controlPlaneTopology"] == "SingleReplica"))
}
