//! What an operator's own tasks see while this process leads.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::BoxFuture;
use installer_api::client::Api;
use installer_api::resource::Status;
use tokio::sync::watch;

use super::Resource;
use super::cache::Cache;
use crate::plan::{Health, Node, Pod};

/// How a resource stood after its last plan.
#[derive(Debug)]
pub struct RolloutSnapshot<Spec> {
    /// The resource that the plan was made from.
    pub resource: Arc<Resource<Spec>>,
    /// The status that is now stored.
    pub status: Status,
    /// Its health.
    pub health: Health,
    /// Its nodes by name, each with its mirror pod.
    pub nodes: BTreeMap<String, (Node, Option<Pod>)>,
}

pub type Snapshots<Spec> = BTreeMap<String, Option<Arc<RolloutSnapshot<Spec>>>>;

pub type Task<Spec> =
    Box<dyn FnOnce(Leading<Spec>) -> BoxFuture<'static, Result<(), String>> + Send>;

/// What a task gets while this process leads.
pub struct Leading<Spec> {
    /// A client that writes only while the lease is held.
    pub api: Api,
    /// Every resource, by `namespace/name` or by name alone. One that has had no plan yet is `None`.
    pub snapshots: watch::Receiver<Snapshots<Spec>>,
    pub(super) cache: Cache,
}

impl<Spec> Leading<Spec> {
    /// Plans every resource again, for a change that only the caller's hooks know of.
    pub fn replan(&self) {
        self.cache.lock().wake_all();
    }
}
