//! A small cluster around the planner. Only the test changes its nodes and mirror pods.

use std::collections::BTreeMap;
use std::time::Duration;

use installer_api::protocol::InstallId;
use installer_api::{Revision, Time};
use installer_controller::plan::{
    Action, Fallback, Install, Latest, Next, Node, NodeChecks, Nodes, Now, Observed, Plan, Pod,
    PodPhase, Pods, Revisions, Termination, Timers, plan,
};
use installer_controller::{Desired, Manifest, NodeStatus, Source, Status};
use kube::core::Expression;
use serde_json::json;

pub const GRACE_PERIOD: u64 = 5;
/// The default grace period of these pods, and the default deadline.
pub const POD_DEADLINE: u64 = GRACE_PERIOD + 300;

pub struct Cluster {
    pub desired: Desired,
    pub status: Status,
    pub revisions: Revisions,
    pub nodes: Nodes,
    pub pods: Pods,
    pub node_checks: Option<NodeChecks>,
    pub timers: Timers,
    pub elapsed: Duration,
}

/// Revisions 1 to `latest`.
pub fn revisions(latest: Revision) -> Revisions {
    let container = json!({"name": "web", "image": "web:1", "readinessProbe": {}});
    let spec = json!({"terminationGracePeriodSeconds": GRACE_PERIOD, "containers": [container]});
    let pod = Manifest::new(
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}, "spec": spec}),
    )
    .unwrap();
    Revisions {
        uids: (1..=latest)
            .map(|number| (number, format!("r{number}")))
            .collect(),
        latest: Some(Latest {
            number: latest,
            pod,
            ships_monitor: false,
            is_release: true,
            reads_secret: false,
            same_as: None,
            variables: Default::default(),
            other_values: None,
            repeats: None,
        }),
        next: Next::None,
        is_spec_hidden: false,
    }
}

/// A Ready mirror pod from the first attempt at `revision`.
pub fn mirror(node: &str, revision: Revision) -> Pod {
    Pod {
        name: format!("web-{node}"),
        uid: format!("{node}-{revision}"),
        is_mirror: true,
        install: Some(InstallId {
            revision_uid: format!("r{revision}"),
            attempt: 0,
        }),
        revision: Some(revision),
        phase: PodPhase::Running,
        ready_since: Some(Time::UNIX_EPOCH),
        grace_period: Some(Duration::from_secs(GRACE_PERIOD)),
        ..Pod::default()
    }
}

/// The mirror pod of revision 1, which this attempt at revision 2 has put back.
pub fn restored_mirror(node: &str, attempt: u32, message: &str) -> Pod {
    Pod {
        install: Some(InstallId {
            revision_uid: "r2".into(),
            attempt,
        }),
        fallback: Some(Fallback {
            revision: 2,
            message: message.into(),
            is_by_hand: false,
        }),
        ..mirror(node, 1)
    }
}

impl Cluster {
    /// These nodes run `current`, and `latest` has been created.
    pub fn new(nodes: &[impl AsRef<str>], current: Revision, latest: Revision) -> Self {
        let names = || nodes.iter().map(|name| name.as_ref().to_owned());
        let uid = "0".repeat(36);
        let entry = |node_name| NodeStatus {
            node_name,
            node_uid: Some(uid.clone()),
            current_revision: Some(current),
            ..NodeStatus::default()
        };
        let node = Node {
            uid: uid.clone(),
            ready: true,
            labels: BTreeMap::from([("web".into(), String::new())]),
            ..Node::default()
        };
        let source = Source::Template {
            template: Default::default(),
            manifest_name: None,
        };
        let mut desired = Desired::new(
            "demo",
            "web",
            source,
            Expression::Exists("web".into()).into(),
        );
        // The tests of the canary turn it on.
        desired.policy.soak = Some(Duration::ZERO);
        Self {
            desired,
            status: Status {
                node_statuses: names().map(entry).collect(),
                ..Status::default()
            },
            revisions: revisions(latest),
            nodes: names().map(|name| (name, node.clone())).collect(),
            pods: names()
                .map(|name| (name.clone(), vec![mirror(&name, current)]))
                .collect(),
            node_checks: None,
            timers: Timers::default(),
            elapsed: Duration::ZERO,
        }
    }

    /// Plans, stores the status, and creates and deletes pods.
    pub fn step(&mut self) -> Plan {
        let mut observed = Observed::new(
            &self.desired,
            &self.status,
            &self.revisions,
            &self.nodes,
            &self.pods,
        );
        observed.node_checks = self.node_checks.as_ref();
        let now = Now {
            wall: Time::UNIX_EPOCH + self.elapsed,
            monotonic: self.elapsed,
        };
        let mut plan = plan(observed, &self.timers, now);
        plan.health.write(&mut plan.status, now);
        self.status = plan.status.clone();
        self.timers = plan.timers.clone();
        let names = self.desired.layout().names;
        for action in &plan.actions {
            match action {
                Action::Install(install) => self.pods.get_mut(&install.node).unwrap().push(Pod {
                    name: names.installer(install.revision, install.id.attempt, &install.node),
                    uid: format!("{}-{}", install.node, install.id),
                    owner_uid: Some(install.id.revision_uid.clone()),
                    node_uid: Some(self.nodes[&install.node].uid.clone()),
                    install: Some(install.id.clone()),
                    old_grace_period: Some(install.old_grace_period),
                    ..Pod::default()
                }),
                Action::Uninstall(node) => {
                    let pod = Pod {
                        name: names.uninstaller(node),
                        uid: format!("{node}-uninstaller"),
                        ..Pod::default()
                    };
                    self.pods.get_mut(node).unwrap().push(pod);
                }
                Action::DeletePod { uid, .. } => self
                    .pods
                    .values_mut()
                    .for_each(|pods| pods.retain(|pod| pod.uid != *uid)),
                _ => {}
            }
        }
        plan
    }

    /// Lets time pass, and plans.
    pub fn after(&mut self, seconds: u64) -> Plan {
        self.elapsed += Duration::from_secs(seconds);
        self.step()
    }

    /// Plans, and returns the installs that start.
    pub fn installs(&mut self) -> Vec<Install> {
        let install = |action| {
            if let Action::Install(install) = action {
                Some(install)
            } else {
                None
            }
        };
        self.step()
            .actions
            .into_iter()
            .filter_map(install)
            .collect()
    }

    /// Plans, and returns the nodes that get an installer or an uninstaller.
    pub fn started(&mut self) -> Vec<String> {
        let node = |action| match action {
            Action::Install(install) => Some(install.node),
            Action::Uninstall(node) => Some(node),
            _ => None,
        };
        self.step().actions.into_iter().filter_map(node).collect()
    }

    pub fn end_installers(&mut self, phase: PodPhase, message: &str) {
        for pod in self
            .pods
            .values_mut()
            .flatten()
            .filter(|pod| pod.phase == PodPhase::Pending)
        {
            pod.phase = phase;
            pod.termination = Some(Termination {
                container: "installer".into(),
                message: message.into(),
            });
        }
    }

    /// Installs revision 2 on the first node, whose pod never becomes Ready, and waits out the deadline.
    pub fn fail_first_node(&mut self) -> Plan {
        assert_eq!(self.started(), ["a"]);
        self.end_installers(PodPhase::Succeeded, "");
        *self.mirror("a") = Pod {
            ready_since: None,
            ..mirror("a", 2)
        };
        self.step();
        self.after(POD_DEADLINE)
    }

    pub fn mirror(&mut self, node: &str) -> &mut Pod {
        &mut self.pods.get_mut(node).unwrap()[0]
    }

    pub fn node(&mut self, name: &str) -> &mut Node {
        self.nodes.get_mut(name).unwrap()
    }

    pub fn entry(&self, node: &str) -> &NodeStatus {
        self.status.node(node).unwrap()
    }

    pub fn waiting_for(&self, node: &str) -> &str {
        self.entry(node).waiting_for.as_deref().unwrap_or_default()
    }

    /// The reason of the Degraded condition, while that is True.
    pub fn degraded(&self) -> Option<&str> {
        let condition = self
            .status
            .condition("Degraded")
            .filter(|condition| condition.is_true())?;
        Some(&condition.reason)
    }
}
