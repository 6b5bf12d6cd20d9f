//! OpenShift's static-pod operators.

use kube::core::{ApiResource, GroupVersionKind};

/// A kind of `operator.openshift.io` resource. Each is cluster-scoped, and named `cluster`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
#[allow(missing_docs, reason = "the variants are the kinds' names")]
pub enum OperatorKind {
    KubeAPIServer,
    KubeScheduler,
    KubeControllerManager,
    Etcd,
}

impl OperatorKind {
    /// The operand's name, which is also its ClusterOperator's.
    pub fn operand(self) -> &'static str {
        match self {
            Self::KubeAPIServer => "kube-apiserver",
            Self::KubeScheduler => "kube-scheduler",
            Self::KubeControllerManager => "kube-controller-manager",
            Self::Etcd => "etcd",
        }
    }

    /// The name of the Lease that OpenShift's own operator holds.
    pub fn lease(self) -> &'static str {
        match self {
            Self::KubeAPIServer => "kube-apiserver-operator-lock",
            Self::KubeScheduler => "openshift-cluster-kube-scheduler-operator-lock",
            Self::KubeControllerManager => "kube-controller-manager-operator-lock",
            Self::Etcd => "openshift-cluster-etcd-operator-lock",
        }
    }

    /// The port and path at which guard pods probe the operand.
    pub fn guard_probe(self) -> (u16, &'static str) {
        match self {
            Self::KubeAPIServer => (6443, "readyz"),
            Self::KubeScheduler => (10259, "healthz"),
            Self::KubeControllerManager => (10257, "healthz"),
            Self::Etcd => (9980, "readyz"),
        }
    }

    /// The kind in the API.
    pub fn resource(self) -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk(
            "operator.openshift.io",
            "v1",
            &format!("{self:?}"),
        ))
    }
}
