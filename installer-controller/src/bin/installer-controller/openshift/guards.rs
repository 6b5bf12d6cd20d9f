//! Guard pods. A drain ignores static pods, so each gets a stand-in that a PodDisruptionBudget can count.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use installer_api::client::{Api, ApiError, core_path};
use installer_api::retry::Retry;
use installer_controller::{Leading, Outlook};
use kube::runtime::watcher::Config;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::Spec;
use super::watched::{self, Known, Objects};

const ACCOUNT: &str = "guard-sa";

pub struct Guards {
    pub namespace: String,
    pub pod_name: String,
    pub image: String,
    /// The operand's port and path.
    pub probe: (u16, &'static str),
    pub evict_unhealthy: bool,
    /// A single node has none, since it could never be drained.
    pub wanted: bool,
    /// The last failure, for GuardControllerDegraded.
    pub trouble: Arc<Mutex<Option<String>>>,
}

impl Guards {
    pub async fn run(self, mut leading: Leading<Spec>) -> Result<(), String> {
        let namespace = Some(self.namespace.as_str());
        let mut pods =
            watched::objects(&leading.api, ["", "v1", "Pod"], namespace, Config::default().labels("app=guard"));
        let only = Config::default().fields(&format!("metadata.name={}", self.budget_name()));
        let mut budgets = watched::objects(&leading.api, ["policy", "v1", "PodDisruptionBudget"], namespace, only);
        let mut retry = Retry::up_to(Duration::from_secs(30));
        loop {
            let seen =
                (watched::known(&mut leading), pods.borrow_and_update().clone(), budgets.borrow_and_update().clone());
            let outcome = match seen {
                // While nodes cannot be read, the outlook lacks some.
                (Known::Planned(outlook), Some(pods), Some(budgets))
                    if outlook.nodes.len() == outlook.status.node_statuses.len() =>
                {
                    self.sync(&leading.api, &outlook, &pods, budgets.values().next().map(Arc::as_ref)).await
                }
                _ => Ok(()),
            };
            let trouble = outcome.as_ref().err().filter(|error| !error.is_conflict()).map(ToString::to_string);
            if std::mem::replace(&mut *self.trouble.lock().unwrap_or_else(PoisonError::into_inner), trouble.clone())
                != trouble
            {
                leading.replan();
            }
            let delay = outcome.inspect(|()| retry.reset()).err().map(|_| retry.delay());
            watched::changed(&mut leading, &mut [&mut pods, &mut budgets], delay).await;
        }
    }

    fn budget_name(&self) -> String {
        format!("{}-guard-pdb", self.pod_name)
    }

    async fn sync(
        &self,
        api: &Api,
        outlook: &Outlook<Spec>,
        pods: &Objects,
        budget: Option<&Value>,
    ) -> Result<(), ApiError> {
        let budget_path =
            format!("/apis/policy/v1/namespaces/{}/poddisruptionbudgets/{}", self.namespace, self.budget_name());
        let (pods_path, account_path) = (
            core_path(&self.namespace, "pods"),
            format!("{}/{ACCOUNT}", core_path(&self.namespace, "serviceaccounts")),
        );
        let wanted = self.budget(outlook.nodes.len());
        if self.wanted && budget.is_none_or(|budget| budget["spec"] != wanted["spec"]) {
            api.apply(&budget_path, &wanted).await?;
        } else if !self.wanted && budget.is_some() {
            api.delete::<IgnoredAny>(&account_path, None).await?;
            api.delete::<IgnoredAny>(&budget_path, None).await?;
        }

        let prefix = format!("{}-guard-", self.pod_name);
        let (mut missing, mut kept) = (Vec::new(), BTreeSet::new());
        for (name, (node, mirror)) in outlook.nodes.iter().filter(|_| self.wanted) {
            let operand = mirror.as_ref().and_then(|mirror| mirror.address).filter(|_| !node.unschedulable);
            match (pods.get_key_value(&format!("{prefix}{name}")), operand) {
                (None, operand) => missing.extend(operand.map(|operand| self.pod(name, operand))),
                (Some((_, pod)), Some(operand)) if !self.is_right(pod, name, operand) => {}
                (Some((guard, _)), _) => _ = kept.insert(guard),
            }
        }
        let unwanted = pods.iter().filter(|(name, _)| name.starts_with(&prefix) && !kept.contains(name));
        for (name, pod) in unwanted.filter(|(_, pod)| pod["metadata"]["deletionTimestamp"].is_null()) {
            api.delete::<IgnoredAny>(&format!("{pods_path}/{name}"), pod["metadata"]["uid"].as_str()).await?;
        }
        if !missing.is_empty() {
            api.apply(
                &account_path,
                &json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": { "name": ACCOUNT } }),
            )
            .await?;
        }
        for pod in missing {
            api.create::<IgnoredAny>(&pods_path, &pod).await?;
        }
        Ok(())
    }

    fn budget(&self, nodes: usize) -> Value {
        let mut spec =
            json!({ "minAvailable": nodes.saturating_sub(1), "selector": { "matchLabels": { "app": "guard" } } });
        if self.evict_unhealthy {
            spec["unhealthyPodEvictionPolicy"] = "AlwaysAllow".into();
        }
        json!({ "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": { "name": self.budget_name() }, "spec": spec })
    }

    /// A guard of which this is false is made again.
    fn is_right(&self, pod: &Value, node: &str, operand: IpAddr) -> bool {
        let (spec, container) = (&pod["spec"], &pod["spec"]["containers"][0]);
        let probe = &container["readinessProbe"]["httpGet"];
        !matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"))
            && spec["hostname"] == self.hostname(node)
            && spec["serviceAccountName"] == ACCOUNT
            && container["image"] == self.image
            && probe["host"].as_str().and_then(|host| host.parse().ok()) == Some(operand)
            && probe["port"] == self.probe.0
    }

    fn hostname(&self, node: &str) -> String {
        let place = format!("{}-{node}", self.namespace);
        let hash = ring::digest::digest(&ring::digest::SHA1_FOR_LEGACY_USE_ONLY, place.as_bytes());
        format!("guard-{}-end", hex::encode(hash))
    }

    fn pod(&self, node: &str, operand: IpAddr) -> Value {
        let (port, path) = self.probe;
        json!({
            "metadata": {
                "name": format!("{}-guard-{node}", self.pod_name),
                "labels": { "app": "guard" },
                "annotations": { "target.workload.openshift.io/management": r#"{"effect": "PreferredDuringScheduling"}"# },
            },
            "spec": {
                "nodeName": node,
                "hostname": self.hostname(node),
                "serviceAccountName": ACCOUNT,
                "automountServiceAccountToken": false,
                "priorityClassName": "system-cluster-critical",
                "tolerations": [{ "operator": "Exists" }],
                "hostUsers": false,
                "terminationGracePeriodSeconds": 3,
                "containers": [{
                    "name": "guard",
                    "image": self.image,
                    "imagePullPolicy": "IfNotPresent",
                    "command": [installer_api::names::NODE_PROGRAM, "idle"],
                    "resources": { "requests": { "cpu": "10m", "memory": "5Mi" } },
                    "readinessProbe": {
                        "httpGet": { "scheme": "HTTPS", "host": operand, "port": port, "path": path },
                        "periodSeconds": 5, "timeoutSeconds": 5, "failureThreshold": 3,
                    },
                }],
            },
        })
    }
}
