//! `openshift`: drives one of OpenShift's operator resources, in place of library-go's controllers.

mod cluster_operator;
mod conditions;
mod guards;
mod watched;

use std::error::Error;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use installer_api::client::{self, Api};
use installer_api::input::{Input, Kind};
use installer_api::openshift::OperatorKind;
use installer_api::retry::until_answered;
use installer_api::{logging, names, text};
use installer_controller::election::Timings;
use installer_controller::plan::{Budget, Certs, History};
use installer_controller::{Controller, Desired, Operator, Options, Resource, Source};
use kube::core::{ApiResource, Expression, Selector};
use serde::Deserialize;
use serde_json::Value;

use self::cluster_operator::{Publisher, Release};
use self::guards::Guards;

/// The name of every such resource.
const CLUSTER: &str = "cluster";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// The kind of operator.openshift.io resource
    #[arg(long, value_enum, ignore_case = true)]
    kind: OperatorKind,
    /// The ClusterOperator's name [default: by kind, such as kube-scheduler]
    #[arg(long, value_parser = names::object_name, value_name = "NAME")]
    operand_name: Option<String>,
    /// The static pod's namespace [default: "openshift-" and the operand's name]
    #[arg(long, value_parser = names::object_name, value_name = "NAME")]
    operand_namespace: Option<String>,
    /// The static pod's name [default: the operand's, or openshift-kube-scheduler]
    #[arg(long, value_parser = names::object_name, value_name = "NAME")]
    static_pod_name: Option<String>,
    /// Revisioned ConfigMaps, as a,b:optional; the first holds pod.yaml [default: the operand's name, with "-pod"]
    #[arg(long, value_delimiter = ',', value_parser = config_map, value_name = "LIST")]
    configmaps: Vec<Input>,
    /// Revisioned Secrets
    #[arg(long, value_delimiter = ',', value_parser = secret, value_name = "LIST")]
    secrets: Vec<Input>,
    /// The certificate folder, below the resource folder [default: the operand's name, with "-certs"]
    #[arg(long, value_name = "DIR")]
    cert_dir: Option<String>,
    /// ConfigMaps for the certificate folder
    #[arg(long, value_delimiter = ',', value_parser = config_map, value_name = "LIST")]
    cert_configmaps: Vec<Input>,
    /// Secrets for the certificate folder
    #[arg(long, value_delimiter = ',', value_parser = secret, value_name = "LIST")]
    cert_secrets: Vec<Input>,
    /// Unbroken readiness before a node is done [default: 30s for KubeAPIServer and Etcd, or else 0]
    #[arg(long, value_parser = text::duration, value_name = "DURATION")]
    min_ready_duration: Option<Duration>,
    /// The operator's version, claimed once every node runs this release
    #[arg(long, env = "OPERATOR_IMAGE_VERSION", default_value = "", hide_default_value = true, value_name = "VERSION")]
    operator_version: String,
    /// The operand's version, claimed at the same time
    #[arg(long, env = "OPERAND_IMAGE_VERSION", default_value = "", hide_default_value = true, value_name = "VERSION")]
    operand_version: String,
    /// This release's image of the pod's first container
    #[arg(long, env = "IMAGE", default_value = "", hide_default_value = true, value_name = "IMAGE")]
    operand_image: String,
}

fn input(kind: Kind, text: &str) -> Result<Input, String> {
    let name = text.strip_suffix(":optional");
    Ok(Input { kind, name: names::object_name(name.unwrap_or(text))?, optional: name.is_some() })
}

fn config_map(text: &str) -> Result<Input, String> {
    input(Kind::ConfigMap, text)
}

fn secret(text: &str) -> Result<Input, String> {
    input(Kind::Secret, text)
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    management_state: String,
    log_level: String,
    operator_log_level: String,
    force_redeployment_reason: String,
    failed_revision_limit: i32,
    succeeded_revision_limit: i32,
    unsupported_config_overrides: Value,
}

impl Spec {
    fn is_managed(&self) -> bool {
        !matches!(self.management_state.as_str(), "Unmanaged" | "Removed")
    }
}

fn verbosity(level: &str) -> u8 {
    match level {
        "Debug" => 4,
        "Trace" => 6,
        "TraceAll" => 8,
        _ => 2,
    }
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
        let limit = |limit: i32| (limit >= 0).then_some(if limit == 0 { 5 } else { limit });
        let mut desired = self.fixed.clone();
        desired.redeploy_reason.clone_from(&spec.force_redeployment_reason);
        desired.policy.managed = spec.is_managed();
        desired.policy.history =
            History { succeeded: limit(spec.succeeded_revision_limit), failed: limit(spec.failed_revision_limit) };
        desired
    }
}

impl Args {
    pub async fn run(mut self) -> Result<(), Box<dyn Error>> {
        if self.operand_image.is_empty() && !(self.operator_version.is_empty() && self.operand_version.is_empty()) {
            return Err(
                "a version is set but $IMAGE is not, so nothing would show when it may be claimed; set both".into()
            );
        }

        let operand = self.operand_name.clone().unwrap_or_else(|| self.kind.operand().into());
        let fixed = self.desired(&operand);
        let config = client::config(self.options.kubeconfig.as_deref()).await?;
        let home = self.options.namespace.first().unwrap_or(&config.default_namespace).clone();
        let reader = Api::new(config, "installer-controller")?;
        let is_single_node = is_single_node(&reader).await?;
        let lease =
            if operand == self.kind.operand() { self.kind.lease().into() } else { format!("{operand}-operator-lock") };
        self.options.lease_name.get_or_insert(lease);
        self.options.lease_timings.get_or_insert(if is_single_node { Timings::SINGLE_NODE } else { Timings::DEFAULT });

        let resource = self.kind.resource();
        let release =
            Release { operand, operator_version: self.operator_version, operand_version: self.operand_version };
        let publisher = Publisher::new(&reader, release, &resource, [home, fixed.namespace.clone()]);
        let guard_trouble = Arc::new(Mutex::new(None));
        let guards = Guards {
            namespace: fixed.namespace.clone(),
            pod_name: fixed.pod_name.clone(),
            image: self.options.installer_image.clone(),
            probe: self.kind.guard_probe(),
            evict_unhealthy: self.kind != OperatorKind::Etcd,
            wanted: !is_single_node,
            trouble: guard_trouble.clone(),
        };
        let (namespace, image, floor) = (fixed.namespace.clone(), self.operand_image, logging::verbosity());
        Controller::new(OpenShift { resource, fixed }, self.options)
            .cluster_scoped(CLUSTER, &namespace)
            .is_release(move |_, pod| image.is_empty() || pod.spec()["containers"][0]["image"] == image)
            .edit_installer(|Resource { spec, .. }, pod| {
                pod["spec"]["containers"][0]["args"][0] = format!("-v={}", verbosity(&spec.log_level)).into();
                crate::injection::inject(spec.unsupported_config_overrides.get("installerErrorInjection"), pod);
            })
            .conditions(move |resource, health, status, now| {
                logging::set_verbosity(floor.max(verbosity(&resource.spec.operator_log_level)));
                let guard_trouble = guard_trouble.lock().unwrap_or_else(PoisonError::into_inner).clone();
                conditions::write(resource, health, guard_trouble, status, now.wall);
            })
            .edit_event(conditions::rename_event)
            .while_leading(|leading| publisher.run(leading))
            .while_leading(|leading| guards.run(leading))
            .run()
            .await?;
        Ok(())
    }

    fn desired(&self, operand: &str) -> Desired {
        let is_scheduler = operand == "kube-scheduler";
        let pod_name =
            self.static_pod_name.as_deref().unwrap_or(if is_scheduler { "openshift-kube-scheduler" } else { operand });
        let namespace = self.operand_namespace.clone().unwrap_or_else(|| format!("openshift-{operand}"));
        let name = self.configmaps.first().map_or_else(|| format!("{operand}-pod"), |first| first.name.clone());
        let inputs = self.configmaps.iter().skip(1).chain(&self.secrets).cloned().collect();
        let masters = Selector::from(Expression::Equal("node-role.kubernetes.io/master".into(), String::new()));
        let mut desired = Desired::new(namespace, pod_name, Source::ConfigMap { name, inputs }, masters);
        if self.kind == OperatorKind::Etcd {
            desired.selectors.push(Expression::Exists("node-role.kubernetes.io/arbiter".into()).into());
        }
        desired.certs = Some(Certs {
            dir: self.cert_dir.clone().unwrap_or_else(|| format!("{operand}-certs")),
            inputs: self.cert_configmaps.iter().chain(&self.cert_secrets).cloned().collect(),
        });
        // library-go's sleep gave these two a gap between nodes, which load balancers and quorum rely on.
        let needs_gap = matches!(self.kind, OperatorKind::KubeAPIServer | OperatorKind::Etcd);
        desired.policy.min_ready =
            Some(self.min_ready_duration.unwrap_or(Duration::from_secs(if needs_gap { 30 } else { 0 })));
        desired.policy.budget = Budget::Serial;
        // Operators ship their own monitor with the revision where they want one.
        desired.policy.startup_monitor = Some(false);
        desired
    }
}

/// With no Infrastructure resource, or no right to read it, there are taken to be several nodes.
async fn is_single_node(api: &Api) -> Result<bool, &'static str> {
    let read = until_answered(api, |api| async move {
        api.get::<Value>("/apis/config.openshift.io/v1/infrastructures/cluster").await
    });
    let answer = tokio::time::timeout(Duration::from_secs(20), read).await;
    let infrastructure = answer.map_err(|_| "the API server is not answering, so the cluster's topology is unknown")?;
    let infrastructure =
        infrastructure.inspect_err(|error| tracing::warn!("assuming several control-plane nodes: {error}"));
    Ok(infrastructure.ok().flatten().is_some_and(|found| found["status"]["controlPlaneTopology"] == "SingleReplica"))
}
