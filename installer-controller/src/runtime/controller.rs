//! The builder that an operator runs.

use std::sync::Arc;

use futures::FutureExt;
use installer_api::client::Api;
use installer_api::manifest::Manifest;
use installer_api::resource::{Event, Status};
use serde_json::Value;

use super::hooks::Hooks;
use super::leading::Task;
use super::{Error, Leading, Operator, Options, Resource, process};
use crate::plan::{Health, Now};

/// The controller for one kind of resource, with its lease, probes, metrics and shutdown.
pub struct Controller<O: Operator> {
    pub(super) operator: O,
    pub(super) options: Options,
    pub(super) cluster_scoped: Option<ClusterScoped>,
    pub(super) hooks: Hooks<O::Spec>,
    pub(super) tasks: Vec<Task<O::Spec>>,
}

/// The one resource of a cluster-scoped kind.
pub(super) struct ClusterScoped {
    pub name: String,
    pub pod_namespace: String,
}

impl<O: Operator> Controller<O> {
    /// A controller for the resources in each of the `options`' namespaces.
    pub fn new(operator: O, options: Options) -> Self {
        Self {
            operator,
            options,
            cluster_scoped: None,
            hooks: Hooks::default(),
            tasks: Vec::new(),
        }
    }

    /// Serves the one cluster-scoped resource called `name` instead, whose pod runs in `namespace`.
    pub fn cluster_scoped(mut self, name: &str, namespace: &str) -> Self {
        self.cluster_scoped = Some(ClusterScoped {
            name: name.into(),
            pod_namespace: namespace.into(),
        });
        self
    }

    /// Edits each installer pod just before it is created. Its name and labels must stay.
    pub fn edit_installer(
        mut self,
        edit: impl Fn(&Resource<O::Spec>, &mut Value) + Send + Sync + 'static,
    ) -> Self {
        self.hooks.edit_installer = Box::new(edit);
        self
    }

    /// Asks before each revision is created. After an error, it is asked again at growing intervals, and
    /// the latest revision goes on rolling out.
    pub fn before_cut<Answer>(
        mut self,
        check: impl Fn(Api, Arc<Resource<O::Spec>>) -> Answer + Send + Sync + 'static,
    ) -> Self
    where
        Answer: Future<Output = Result<(), String>> + Send + 'static,
    {
        self.hooks.before_cut = Some(Box::new(move |api, resource| check(api, resource).boxed()));
        self
    }

    /// Asks before each install, with the node's name. An error shows in the node's status, and it is
    /// asked again every few seconds. An approval counts for three seconds. Calls run beside the planning,
    /// for several nodes at once, and a fallback does not ask.
    pub fn before_node<Answer>(
        mut self,
        check: impl Fn(Api, Arc<Resource<O::Spec>>, String) -> Answer + Send + Sync + 'static,
    ) -> Self
    where
        Answer: Future<Output = Result<(), String>> + Send + 'static,
    {
        self.hooks.before_node = Some(Box::new(move |api, resource, node| {
            check(api, resource, node).boxed()
        }));
        self
    }

    /// Says whether a revision's pod is the release that this operator is about to claim. A new
    /// operator can start before the pod has been rendered again, and the version waits for this.
    pub fn is_release(
        mut self,
        test: impl Fn(&Resource<O::Spec>, &Manifest) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.hooks.is_release = Box::new(test);
        self
    }

    /// Writes the conditions into each planned status. The default is [`Health::write`]; call that
    /// and then add your own with [`Status::set_condition`].
    pub fn conditions(
        mut self,
        write: impl Fn(&Resource<O::Spec>, &Health, &mut Status, Now) + Send + Sync + 'static,
    ) -> Self {
        self.hooks.conditions = Box::new(write);
        self
    }

    /// Edits each event before it is recorded.
    pub fn edit_event(mut self, edit: fn(&mut Event)) -> Self {
        self.hooks.edit_event = edit;
        self
    }

    /// Runs `task` while this process leads. If it fails or panics, the controller stops.
    pub fn while_leading<Work>(
        mut self,
        task: impl FnOnce(Leading<O::Spec>) -> Work + Send + 'static,
    ) -> Self
    where
        Work: Future<Output = Result<(), String>> + Send + 'static,
    {
        self.tasks
            .push(Box::new(move |leading| task(leading).boxed()));
        self
    }

    /// Runs until SIGTERM or SIGINT. However it ends, it first stops the work and then releases the lease.
    pub async fn run(self) -> Result<(), Error> {
        process::run(self).await
    }
}
