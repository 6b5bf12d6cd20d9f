//! The installer's service account, and the few rights that it has.

use installer_api::client::{Api, ApiError, core_path};
use kube::core::ApiResource;
use serde_json::{Value, json};

use crate::plan::Desired;

pub fn account(desired: &Desired) -> String {
    desired.names().prefixed("installer-sa")
}

/// `resource` is the kind and name of the resource that the installer reads, if it reads one.
pub async fn grant(
    api: &Api,
    desired: &Desired,
    owners: &Value,
    resource: Option<(&ApiResource, &str)>,
) -> Result<(), ApiError> {
    const RBAC: &str = "rbac.authorization.k8s.io";
    let (name, namespace) = (account(desired), &desired.namespace);
    let metadata = json!({ "name": name, "ownerReferences": owners });
    let mut rules = vec![
        json!({ "apiGroups": [""], "resources": ["configmaps", "secrets"], "verbs": ["get"] }),
        json!({ "apiGroups": [""], "resources": ["pods"], "verbs": ["list"] }),
        json!({ "apiGroups": [""], "resources": ["events"], "verbs": ["create"] }),
    ];
    rules.extend(resource.map(|(kind, name)| json!({ "apiGroups": [kind.group], "resources": [kind.plural], "resourceNames": [name], "verbs": ["get"] })));
    let rbac = |plural: &str| format!("/apis/{RBAC}/v1/namespaces/{namespace}/{plural}/{name}");
    let account = json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata });
    let role = json!({ "apiVersion": format!("{RBAC}/v1"), "kind": "Role", "metadata": metadata, "rules": rules });
    let binding = json!({
        "apiVersion": format!("{RBAC}/v1"), "kind": "RoleBinding", "metadata": metadata,
        "roleRef": { "apiGroup": RBAC, "kind": "Role", "name": name },
        "subjects": [{ "kind": "ServiceAccount", "name": name, "namespace": namespace }],
    });
    api.apply(&format!("{}/{name}", core_path(namespace, "serviceaccounts")), &account).await?;
    api.apply(&rbac("roles"), &role).await?;
    api.apply(&rbac("rolebindings"), &binding).await
}
