//! The installer's service account, and the few rights that it has.

use installer_api::client::{Api, ApiError};
use installer_api::protocol::Layout;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{PolicyRule, Role, RoleBinding, RoleRef, Subject};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::core::{ApiResource, ObjectMeta};

pub fn service_account_name(layout: &Layout) -> String {
    layout.names.prefixed("installer-sa")
}

pub struct InstallerAccess {
    namespace: String,
    name: String,
    account: ServiceAccount,
    role: Role,
    binding: RoleBinding,
}

impl InstallerAccess {
    /// `resource` is the kind and name of the resource whose status the installer reads, if it reads one.
    pub fn new(
        namespace: &str,
        layout: &Layout,
        owners: Vec<OwnerReference>,
        resource: Option<(&ApiResource, &str)>,
    ) -> Self {
        let name = service_account_name(layout);
        let metadata = ObjectMeta {
            name: Some(name.clone()),
            owner_references: Some(owners),
            ..ObjectMeta::default()
        };
        let mut rules = vec![
            rule("", &["configmaps", "secrets"], "get"),
            rule("", &["pods"], "list"),
            rule("", &["events"], "create"),
        ];
        if let Some((kind, name)) = resource {
            rules.push(PolicyRule {
                resource_names: Some(vec![name.into()]),
                ..rule(&kind.group, &[&kind.plural], "get")
            });
        }
        let subject = Subject {
            kind: "ServiceAccount".into(),
            name: name.clone(),
            namespace: Some(namespace.into()),
            api_group: None,
        };
        Self {
            account: ServiceAccount {
                metadata: metadata.clone(),
                ..ServiceAccount::default()
            },
            role: Role {
                metadata: metadata.clone(),
                rules: Some(rules),
            },
            binding: RoleBinding {
                metadata,
                role_ref: RoleRef {
                    #[allow(
                        clippy::useless_conversion,
                        reason = "k8s-openapi makes this an Option from Kubernetes 1.36"
                    )]
                    api_group: "rbac.authorization.k8s.io".to_owned().into(),
                    kind: "Role".into(),
                    name: name.clone(),
                },
                subjects: Some(vec![subject]),
            },
            namespace: namespace.into(),
            name,
        }
    }

    pub async fn apply(&self, api: &Api) -> Result<(), ApiError> {
        api.namespaced(&self.namespace)
            .apply(&self.name, &self.account)
            .await?;
        api.namespaced(&self.namespace)
            .apply(&self.name, &self.role)
            .await?;
        api.namespaced(&self.namespace)
            .apply(&self.name, &self.binding)
            .await?;
        Ok(())
    }
}

fn rule(group: &str, resources: &[&str], verb: &str) -> PolicyRule {
    PolicyRule {
        api_groups: Some(vec![group.into()]),
        resources: Some(resources.iter().map(ToString::to_string).collect()),
        verbs: vec![verb.into()],
        ..PolicyRule::default()
    }
}
