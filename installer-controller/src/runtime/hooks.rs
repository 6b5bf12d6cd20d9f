//! The hooks that an operator can set. [`Controller`](super::Controller) documents each.

use std::sync::Arc;

use futures::future::BoxFuture;
use installer_api::client::Api;
use installer_api::manifest::Manifest;
use installer_api::resource::{Event, Status};
use serde_json::Value;

use super::Resource;
use crate::plan::{Health, Now};

/// A hook's answer. The error is text for the admin, and goes into the status.
pub type Answer = BoxFuture<'static, Result<(), String>>;

type BeforeRevision<Spec> = Box<dyn Fn(Api, Arc<Resource<Spec>>) -> Answer + Send + Sync>;
type BeforeNode<Spec> = Box<dyn Fn(Api, Arc<Resource<Spec>>, String) -> Answer + Send + Sync>;
type EditPod<Spec> = Box<dyn Fn(&Resource<Spec>, &mut Value) + Send + Sync>;
type IsRelease<Spec> = Box<dyn Fn(&Resource<Spec>, &Manifest) -> bool + Send + Sync>;
type WriteConditions<Spec> = Box<dyn Fn(&Resource<Spec>, &Health, &mut Status, Now) + Send + Sync>;

pub struct Hooks<Spec> {
    pub edit_installer: EditPod<Spec>,
    pub before_cut: Option<BeforeRevision<Spec>>,
    pub before_node: Option<BeforeNode<Spec>>,
    pub is_release: IsRelease<Spec>,
    pub conditions: WriteConditions<Spec>,
    pub edit_event: fn(&mut Event),
}

impl<Spec> Default for Hooks<Spec> {
    fn default() -> Self {
        Self {
            edit_installer: Box::new(|_, _| {}),
            before_cut: None,
            before_node: None,
            is_release: Box::new(|_, _| true),
            conditions: Box::new(|_, health, status, now| health.write(status, now)),
            edit_event: |_| {},
        }
    }
}
