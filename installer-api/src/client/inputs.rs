//! Reading ConfigMaps and Secrets.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::ListParams;
use kube::core::ApiResource;

use super::{Api, ApiError, Collection};
use crate::manifest::{Content, InputKind};

impl Api {
    /// A namespace's ConfigMaps or Secrets, for requests that need only their metadata.
    pub fn inputs(&self, namespace: &str, kind: InputKind) -> Collection<()> {
        let kind = match kind {
            InputKind::ConfigMap => ApiResource::erase::<ConfigMap>(&()),
            InputKind::Secret => ApiResource::erase::<Secret>(&()),
        };
        self.collection(&kind, Some(namespace))
    }

    /// Reads a ConfigMap or a Secret. `None` means that it does not exist.
    pub async fn get_content(
        &self,
        namespace: &str,
        kind: InputKind,
        name: &str,
    ) -> Result<Option<Content>, ApiError> {
        Ok(match kind {
            InputKind::ConfigMap => self
                .namespaced::<ConfigMap>(namespace)
                .get(name)
                .await?
                .map(Content::from),
            InputKind::Secret => self
                .namespaced::<Secret>(namespace)
                .get(name)
                .await?
                .map(Content::from),
        })
    }

    /// Lists ConfigMaps or Secrets.
    pub async fn list_contents(
        &self,
        namespace: &str,
        kind: InputKind,
        params: &ListParams,
    ) -> Result<Vec<Content>, ApiError> {
        Ok(match kind {
            InputKind::ConfigMap => {
                let objects = self.namespaced::<ConfigMap>(namespace).list(params).await?;
                objects.into_iter().map(Content::from).collect()
            }
            InputKind::Secret => {
                let objects = self.namespaced::<Secret>(namespace).list(params).await?;
                objects.into_iter().map(Content::from).collect()
            }
        })
    }
}
