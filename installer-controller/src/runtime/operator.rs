//! What an operator implements.

use installer_api::resource::Status;
use kube::core::{ApiResource, ObjectMeta};
use serde::de::DeserializeOwned;

use crate::plan::Desired;

/// Says what a kind of resource asks for. The resource's CRD has a [`Status`] as its status subresource.
pub trait Operator: Send + Sync + 'static {
    /// The resource's spec.
    type Spec: DeserializeOwned + Send + Sync + 'static;

    /// The resource's kind.
    fn resource(&self) -> ApiResource;

    /// What `resource` asks for. It is called for each plan, so it should only convert.
    fn desired(&self, resource: &Resource<Self::Spec>) -> Desired;
}

/// One resource.
#[derive(Clone, Debug)]
pub struct Resource<Spec> {
    /// Its metadata.
    pub metadata: ObjectMeta,
    /// Its spec.
    pub spec: Spec,
    /// Its status, as stored.
    pub status: Status,
}
