//! Guard pods. A drain ignores static pods, so each gets a stand-in that a PodDisruptionBudget can count.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use installer_api::client::{Api, ApiError, Retry};
use installer_api::protocol::names::INSTALLER_BINARY;
use k8s_openapi::api::core::v1::{
    Container, HTTPGetAction, Pod, PodSpec, Probe, ResourceRequirements, ServiceAccount, Toleration,
};
use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use kube::core::ObjectMeta;
use kube::runtime::watcher::Config;
use tokio::sync::watch;

use super::spec::Spec;
use super::watched::{ResourceState, Watched, next_change};
use crate::{Leading, RolloutSnapshot};

const ACCOUNT: &str = "guard-sa";

pub struct Guards {
    pub namespace: String,
    pub pod_name: String,
    pub image: String,
    /// The operand's port and path.
    pub probe: (u16, &'static str),
    pub evict_unhealthy: bool,
    /// False for a single node, which could otherwise never be drained.
    pub enabled: bool,
    /// The last failure, for GuardControllerDegraded.
    pub error: watch::Sender<Option<String>>,
}

impl Guards {
    pub async fn run(self, mut leading: Leading<Spec>) -> Result<(), String> {
        let client = leading.api.client();
        let mut pods = Watched::start(
            kube::Api::namespaced(client.clone(), &self.namespace),
            Config::default().labels("app=guard"),
        );
        let only_ours = Config::default().fields(&format!("metadata.name={}", self.budget_name()));
        let mut budgets = Watched::start(kube::Api::namespaced(client, &self.namespace), only_ours);
        let mut retry = Retry::up_to(Duration::from_secs(30));
        loop {
            let mut outcome = Ok(());
            // While nodes cannot be read, the snapshot lacks some, and their guards must stay.
            if let (ResourceState::Planned(snapshot), Some(pods), Some(budgets)) = (
                ResourceState::read(&mut leading),
                pods.read(),
                budgets.read(),
            ) && snapshot.nodes.len() == snapshot.status.node_statuses.len()
            {
                outcome = self
                    .sync(
                        &leading.api,
                        &snapshot,
                        &pods,
                        budgets.first().map(Arc::as_ref),
                    )
                    .await;
            }
            let error = outcome
                .as_ref()
                .err()
                .filter(|error| !error.is_conflict())
                .map(ToString::to_string);
            if self.error.send_replace(error.clone()) != error {
                leading.replan();
            }
            let mut delay = None;
            match outcome {
                Ok(()) => retry.reset(),
                Err(_) => delay = Some(retry.delay()),
            }
            next_change(
                &mut leading,
                &mut [&mut pods.is_live, &mut budgets.is_live],
                delay,
            )
            .await;
        }
    }

    fn budget_name(&self) -> String {
        format!("{}-guard-pdb", self.pod_name)
    }

    async fn sync(
        &self,
        api: &Api,
        snapshot: &RolloutSnapshot<Spec>,
        pods: &[Arc<Pod>],
        budget: Option<&PodDisruptionBudget>,
    ) -> Result<(), ApiError> {
        let budgets = api.namespaced::<PodDisruptionBudget>(&self.namespace);
        let accounts = api.namespaced::<ServiceAccount>(&self.namespace);
        let wanted_budget = self.budget(snapshot.nodes.len());
        if self.enabled && budget.is_none_or(|budget| budget.spec != wanted_budget.spec) {
            budgets.apply(&self.budget_name(), &wanted_budget).await?;
        } else if !self.enabled && budget.is_some() {
            accounts.delete(ACCOUNT, None).await?;
            budgets.delete(&self.budget_name(), None).await?;
        }

        let (to_create, to_delete) = self.compare(snapshot, pods);
        for pod in to_delete {
            api.namespaced::<Pod>(&self.namespace)
                .delete(&pod.name_any(), pod.metadata.uid.as_deref())
                .await?;
        }
        if !to_create.is_empty() {
            accounts
                .apply(
                    ACCOUNT,
                    &ServiceAccount {
                        metadata: named(ACCOUNT.into()),
                        ..ServiceAccount::default()
                    },
                )
                .await?;
        }
        for pod in to_create {
            api.namespaced(&self.namespace).create(&pod).await?;
        }
        Ok(())
    }

    /// The guards to create, and those to delete. An outdated one is deleted now, and created once it is gone.
    fn compare<'a>(
        &self,
        snapshot: &RolloutSnapshot<Spec>,
        pods: &'a [Arc<Pod>],
    ) -> (Vec<Pod>, Vec<&'a Pod>) {
        let prefix = format!("{}-guard-", self.pod_name);
        let by_node: BTreeMap<&str, &Pod> = pods
            .iter()
            .filter_map(|pod| {
                Some((
                    pod.metadata.name.as_deref()?.strip_prefix(&prefix)?,
                    pod.as_ref(),
                ))
            })
            .collect();
        let mut to_create = Vec::new();
        let mut kept = BTreeSet::new();
        if self.enabled {
            for (name, (node, mirror)) in &snapshot.nodes {
                // A cordoned node gets no new guard, or a drain would never end.
                let address = mirror
                    .as_ref()
                    .and_then(|mirror| mirror.address)
                    .filter(|_| !node.unschedulable);
                match (by_node.get(name.as_str()), address) {
                    (None, Some(address)) => to_create.push(self.pod(name, address)),
                    (Some(pod), Some(address)) if !self.is_up_to_date(pod, name, address) => {}
                    _ => {
                        kept.insert(name.as_str());
                    }
                }
            }
        }
        let unwanted = by_node.into_iter().filter(|(node, pod)| {
            !kept.contains(node) && pod.metadata.deletion_timestamp.is_none()
        });
        (to_create, unwanted.map(|(_, pod)| pod).collect())
    }

    fn budget(&self, nodes: usize) -> PodDisruptionBudget {
        let min_available = i32::try_from(nodes.saturating_sub(1)).unwrap_or(i32::MAX);
        PodDisruptionBudget {
            metadata: named(self.budget_name()),
            spec: Some(PodDisruptionBudgetSpec {
                min_available: Some(IntOrString::Int(min_available)),
                selector: Some(LabelSelector {
                    match_labels: Some(labels()),
                    match_expressions: None,
                }),
                unhealthy_pod_eviction_policy: self.evict_unhealthy.then(|| "AlwaysAllow".into()),
                max_unavailable: None,
            }),
            status: None,
        }
    }

    fn is_up_to_date(&self, pod: &Pod, node: &str, operand: IpAddr) -> bool {
        let Some(spec) = &pod.spec else {
            return false;
        };
        let Some(container) = spec.containers.first() else {
            return false;
        };
        let Some(probe) = container
            .readiness_probe
            .as_ref()
            .and_then(|probe| probe.http_get.as_ref())
        else {
            return false;
        };
        let phase = pod
            .status
            .as_ref()
            .and_then(|status| status.phase.as_deref());
        !matches!(phase, Some("Succeeded" | "Failed"))
            && spec.hostname == Some(self.hostname(node))
            && spec.service_account_name.as_deref() == Some(ACCOUNT)
            && container.image.as_ref() == Some(&self.image)
            && probe.host.as_ref().and_then(|host| host.parse().ok()) == Some(operand)
            && probe.port == IntOrString::Int(self.probe.0.into())
    }

    /// library-go's hostname for a guard. Any other would make library-go replace the pod.
    fn hostname(&self, node: &str) -> String {
        let identity = format!("{}-{node}", self.namespace);
        let hash =
            ring::digest::digest(&ring::digest::SHA1_FOR_LEGACY_USE_ONLY, identity.as_bytes());
        format!("guard-{}-end", hex::encode(hash))
    }

    fn pod(&self, node: &str, operand: IpAddr) -> Pod {
        let (port, path) = self.probe;
        let requests = BTreeMap::from([
            ("cpu".into(), Quantity("10m".into())),
            ("memory".into(), Quantity("5Mi".into())),
        ]);
        let container = Container {
            name: "guard".into(),
            image: Some(self.image.clone()),
            image_pull_policy: Some("IfNotPresent".into()),
            command: Some(vec![INSTALLER_BINARY.into(), "idle".into()]),
            resources: Some(ResourceRequirements {
                requests: Some(requests),
                ..ResourceRequirements::default()
            }),
            readiness_probe: Some(Probe {
                http_get: Some(HTTPGetAction {
                    scheme: Some("HTTPS".into()),
                    host: Some(operand.to_string()),
                    port: IntOrString::Int(port.into()),
                    path: Some(path.into()),
                    ..HTTPGetAction::default()
                }),
                period_seconds: Some(5),
                timeout_seconds: Some(5),
                failure_threshold: Some(3),
                ..Probe::default()
            }),
            ..Container::default()
        };
        let management = (
            "target.workload.openshift.io/management".into(),
            r#"{"effect": "PreferredDuringScheduling"}"#.into(),
        );
        Pod {
            metadata: ObjectMeta {
                labels: Some(labels()),
                annotations: Some(BTreeMap::from([management])),
                ..named(format!("{}-guard-{node}", self.pod_name))
            },
            spec: Some(PodSpec {
                node_name: Some(node.into()),
                hostname: Some(self.hostname(node)),
                service_account_name: Some(ACCOUNT.into()),
                automount_service_account_token: Some(false),
                priority_class_name: Some("system-cluster-critical".into()),
                tolerations: Some(vec![Toleration {
                    operator: Some("Exists".into()),
                    ..Toleration::default()
                }]),
                host_users: Some(false),
                termination_grace_period_seconds: Some(3),
                containers: vec![container],
                ..PodSpec::default()
            }),
            status: None,
        }
    }
}

fn named(name: String) -> ObjectMeta {
    ObjectMeta {
        name: Some(name),
        ..ObjectMeta::default()
    }
}

fn labels() -> BTreeMap<String, String> {
    BTreeMap::from([("app".into(), "guard".into())])
}
