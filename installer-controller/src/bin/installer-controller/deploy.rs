//! `manifests`: what a cluster needs to run the controller. `deploy/` holds the same.

use installer_api::names;
use serde_json::{Value, json};

const NAME: &str = "installer-controller";
const RBAC: &str = "rbac.authorization.k8s.io";

#[derive(clap::Args)]
pub struct Args {
    /// The namespace to run in and to serve. Whoever can edit its sets or their inputs is root on the nodes
    #[arg(short, long, value_parser = names::object_name)]
    namespace: String,
    /// The image that holds installer-controller and installer-cli
    #[arg(long)]
    image: String,
}

impl Args {
    pub fn objects(&self) -> Vec<Value> {
        let namespace = &self.namespace;
        let object = |api_version: &str, kind: &str, metadata: &Value, mut rest: Value| {
            (rest["apiVersion"], rest["kind"], rest["metadata"]) = (api_version.into(), kind.into(), metadata.clone());
            rest
        };
        let rbac = |kind: &str, metadata: &Value, rest: Value| object(&format!("{RBAC}/v1"), kind, metadata, rest);
        let binding = |kind: &str, role: &Value| {
            let subject = json!({ "kind": "ServiceAccount", "name": NAME, "namespace": namespace });
            json!({ "roleRef": { "apiGroup": RBAC, "kind": kind, "name": role["name"] }, "subjects": [subject] })
        };
        let local = json!({ "name": NAME, "namespace": namespace });
        let global = json!({ "name": format!("{NAME}:{namespace}") });
        // Installers mount host folders, and mirror pods are admitted by the same rule.
        let privileged = json!({ "name": namespace, "labels": { "pod-security.kubernetes.io/enforce": "privileged" } });
        vec![
            installer_api::set::crd(),
            object("v1", "Namespace", &privileged, json!({})),
            object("v1", "ServiceAccount", &local, json!({})),
            rbac("ClusterRole", &global, json!({ "rules": [rule("", &["nodes"], &["list", "watch"])] })),
            rbac("ClusterRoleBinding", &global, binding("ClusterRole", &global)),
            rbac("Role", &local, json!({ "rules": rules() })),
            rbac("RoleBinding", &local, binding("Role", &local)),
            object("apps/v1", "Deployment", &local, json!({ "spec": self.deployment() })),
        ]
    }

    fn deployment(&self) -> Value {
        let labels = json!({ "app.kubernetes.io/name": NAME });
        let probe = |path: &str, period: u32| json!({ "httpGet": { "path": path, "port": "http" }, "periodSeconds": period, "timeoutSeconds": 5 });
        // By key, since tolerating every taint would put a pod back on the node that is being drained.
        let tolerations = ["control-plane", "master"]
            .map(|role| json!({ "key": format!("node-role.kubernetes.io/{role}"), "operator": "Exists", "effect": "NoSchedule" }));
        let apart = json!({ "weight": 100, "podAffinityTerm": { "topologyKey": "kubernetes.io/hostname", "labelSelector": { "matchLabels": labels } } });
        let container = json!({
            "name": "controller",
            "image": self.image,
            "command": [NAME, "run"],
            "args": ["--listen=0.0.0.0:8080", "--lock-dir=/run/leader"],
            "env": [
                { "name": "OPERATOR_IMAGE", "value": self.image },
                { "name": "POD_UID", "valueFrom": { "fieldRef": { "fieldPath": "metadata.uid" } } },
            ],
            "ports": [{ "name": "http", "containerPort": 8080 }],
            "livenessProbe": probe("/healthz", 10),
            "readinessProbe": probe("/readyz", 2),
            "resources": { "requests": { "cpu": "10m", "memory": "32Mi" }, "limits": { "memory": "512Mi" } },
            "securityContext": { "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": { "drop": ["ALL"] } },
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [{ "name": "leader", "mountPath": "/run/leader" }],
        });
        json!({
            "replicas": 2,
            "selector": { "matchLabels": labels },
            "template": {
                "metadata": { "labels": labels },
                "spec": {
                    "serviceAccountName": NAME,
                    "priorityClassName": "system-cluster-critical",
                    "securityContext": { "runAsNonRoot": true, "runAsUser": 65532, "seccompProfile": { "type": "RuntimeDefault" } },
                    "affinity": { "podAntiAffinity": { "preferredDuringSchedulingIgnoredDuringExecution": [apart] } },
                    "tolerations": tolerations,
                    "containers": [container],
                    "volumes": [{ "name": "leader", "emptyDir": {} }],
                },
            },
        })
    }
}

fn rule(group: &str, resources: &[&str], verbs: &[&str]) -> Value {
    json!({ "apiGroups": [group], "resources": resources, "verbs": verbs })
}

/// These include the installer's own rights, since nobody may grant what they do not have.
fn rules() -> Vec<Value> {
    vec![
        rule("staticpod.dev", &["staticpodsets"], &["get", "list", "watch", "patch"]),
        rule("staticpod.dev", &["staticpodsets/status"], &["patch"]),
        rule("", &["configmaps"], &["get", "list", "watch", "create", "update", "patch", "delete"]),
        rule("", &["secrets"], &["get", "list", "watch", "create", "delete"]),
        rule("", &["pods"], &["list", "watch", "create", "patch", "delete"]),
        rule("", &["events"], &["create"]),
        rule("", &["serviceaccounts"], &["create", "patch"]),
        rule(RBAC, &["roles", "rolebindings"], &["create", "patch"]),
        rule("coordination.k8s.io", &["leases"], &["get", "list", "watch", "create", "update"]),
    ]
}
