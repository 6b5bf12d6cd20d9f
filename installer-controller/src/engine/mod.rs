//! The shell around [`plan`](crate::plan): watches feed a cache, and one worker for each resource
//! plans from it and carries the plan out.

mod access;
mod cache;
mod cut;
mod feeds;
mod metrics;
mod pods;
mod process;
mod store;
mod wire;
mod worker;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use installer_api::client::{Api, ConnectError};
use installer_api::event::Event;
use installer_api::manifest::Manifest;
use installer_api::names;
use installer_api::status::Status;
use kube::core::{ApiResource, ObjectMeta};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::watch;

use crate::election::Timings;
use crate::plan::{Desired, Health, Node, Now, Pod};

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

/// The flags that every controller takes.
#[derive(Clone, Debug, clap::Args)]
#[non_exhaustive]
pub struct Options {
    /// A namespace to serve; may repeat. The first holds the lease [default: its own]
    #[arg(short, long, value_delimiter = ',', value_parser = names::object_name)]
    pub namespace: Vec<String>,
    /// A kubeconfig [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Serve /healthz, /readyz and /metrics over HTTP here, such as 0.0.0.0:8080
    #[arg(long, value_name = "ADDRESS")]
    pub listen: Option<SocketAddr>,
    /// The image that has installer-cli on its PATH
    #[arg(long, env = "OPERATOR_IMAGE", value_name = "IMAGE", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub installer_image: String,
    /// The API server's address for installers, where the "kubernetes" Service does not work yet
    #[arg(long, value_name = "HOST:PORT")]
    pub installer_api_server: Option<http::uri::Authority>,
    /// The kubelet's manifest folder on the nodes
    #[arg(long, default_value = names::MANIFEST_DIR, value_name = "DIR")]
    pub pod_manifest_dir: String,
    /// Where revisions are kept on the nodes
    #[arg(long, default_value = names::RESOURCE_DIR, value_name = "DIR")]
    pub resource_dir: String,
    /// "default" (137s/107s/26s), "single-node" (270s/240s/60s), or LEASE/DEADLINE/PERIOD
    #[arg(long, value_name = "TIMINGS")]
    pub lease_timings: Option<Timings>,
    /// The Lease's name [default: the kind in lower case, with "-controller-lock"; in openshift mode, the operator's own]
    #[arg(long, value_name = "NAME", value_parser = names::object_name)]
    pub lease_name: Option<String>,
    /// An emptyDir of this pod. With it and $POD_UID, a restarted container takes its lease back at once
    #[arg(long, value_name = "DIR", requires = "pod_uid")]
    pub lock_dir: Option<PathBuf>,
    /// This pod's UID
    #[arg(long, env = "POD_UID", value_name = "UID")]
    pub pod_uid: Option<String>,
}

/// Why a controller stopped, other than by a signal.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No API client could be made.
    #[error(transparent)]
    Connect(#[from] ConnectError),
    /// The `--listen` address cannot be used.
    #[error("cannot listen on {0}: {1}; stop what uses that port, or pass another --listen address")]
    Listen(SocketAddr, std::io::Error),
    /// The lock folder or the signal handlers cannot be set up.
    #[error("cannot {0}: {1}")]
    Setup(String, std::io::Error),
    /// Another process holds the lease, or it could not be renewed in time.
    #[error("lost the lease: another process took it, or the API server was away for too long")]
    LeaseLost,
    /// A task failed or panicked.
    #[error("a task failed: {0}")]
    Task(String),
}

/// How a resource stood after its last plan.
#[derive(Debug)]
pub struct Outlook<Spec> {
    /// The resource that the plan was made from.
    pub resource: Arc<Resource<Spec>>,
    /// The status that is now stored.
    pub status: Status,
    /// Its health.
    pub health: Health,
    /// Its nodes by name, each with its mirror pod.
    pub nodes: BTreeMap<String, (Node, Option<Pod>)>,
}

/// Every resource by `namespace/name`, or by name if it has no namespace. `None` has had no plan yet.
type Outlooks<Spec> = BTreeMap<String, Option<Arc<Outlook<Spec>>>>;

/// What a task gets while this process leads.
pub struct Leading<Spec> {
    /// A client that writes only while the lease is held.
    pub api: Api,
    /// Every resource, by `namespace/name` or by name alone. One that has had no plan yet is `None`.
    pub outlooks: watch::Receiver<Outlooks<Spec>>,
    cache: cache::Cache,
}

impl<Spec> Leading<Spec> {
    /// Plans every resource again, for a change that only the caller's hooks know of.
    pub fn replan(&self) {
        self.cache.lock().wake_all();
    }
}

type Check<Spec, About> =
    Box<dyn Fn(Api, Arc<Resource<Spec>>, About) -> BoxFuture<'static, Result<(), String>> + Send + Sync>;
type EditPod<Spec> = Box<dyn Fn(&Resource<Spec>, &mut Value) + Send + Sync>;
type IsRelease<Spec> = Box<dyn Fn(&Resource<Spec>, &Manifest) -> bool + Send + Sync>;
type EditStatus<Spec> = Box<dyn Fn(&Resource<Spec>, &Health, &mut Status, Now) + Send + Sync>;
type Task<Spec> = Box<dyn FnOnce(Leading<Spec>) -> BoxFuture<'static, Result<(), String>> + Send>;

struct Hooks<Spec> {
    edit_installer: EditPod<Spec>,
    before_cut: Option<Check<Spec, ()>>,
    before_node: Option<Check<Spec, String>>,
    is_release: IsRelease<Spec>,
    conditions: EditStatus<Spec>,
    edit_event: fn(&mut Event),
}

/// The engine for one kind of resource, with its lease, probes, metrics and shutdown.
pub struct Controller<O: Operator> {
    operator: O,
    options: Options,
    /// For a cluster-scoped kind: the one resource's name, and its pod's namespace.
    singleton: Option<(String, String)>,
    hooks: Hooks<O::Spec>,
    tasks: Vec<Task<O::Spec>>,
}

impl<O: Operator> Controller<O> {
    /// A controller for the resources in each of the `options`' namespaces.
    pub fn new(operator: O, options: Options) -> Self {
        let hooks = Hooks {
            edit_installer: Box::new(|_, _| {}),
            before_cut: None,
            before_node: None,
            is_release: Box::new(|_, _| true),
            conditions: Box::new(|_, health, status, now| health.write(status, now)),
            edit_event: |_| {},
        };
        Self { operator, options, singleton: None, hooks, tasks: Vec::new() }
    }

    /// Serves the one cluster-scoped resource called `name` instead, whose pod runs in `namespace`.
    pub fn cluster_scoped(mut self, name: &str, namespace: &str) -> Self {
        self.singleton = Some((name.into(), namespace.into()));
        self
    }

    /// Edits each installer pod just before it is created. Its name and labels must stay.
    pub fn edit_installer(mut self, edit: impl Fn(&Resource<O::Spec>, &mut Value) + Send + Sync + 'static) -> Self {
        self.hooks.edit_installer = Box::new(edit);
        self
    }

    /// Asks before each revision is cut. After an error, it is asked again at growing intervals, and
    /// the latest revision goes on rolling out.
    pub fn before_cut<Answer>(
        mut self,
        check: impl Fn(Api, Arc<Resource<O::Spec>>) -> Answer + Send + Sync + 'static,
    ) -> Self
    where
        Answer: Future<Output = Result<(), String>> + Send + 'static,
    {
        self.hooks.before_cut = Some(Box::new(move |api, resource, ()| check(api, resource).boxed()));
        self
    }

    /// Asks before each install, with the node's name. An error shows in the node's status, and it is
    /// asked again every few seconds. A fallback does not ask.
    pub fn before_node<Answer>(
        mut self,
        check: impl Fn(Api, Arc<Resource<O::Spec>>, String) -> Answer + Send + Sync + 'static,
    ) -> Self
    where
        Answer: Future<Output = Result<(), String>> + Send + 'static,
    {
        self.hooks.before_node = Some(Box::new(move |api, resource, node| check(api, resource, node).boxed()));
        self
    }

    /// Says whether a revision's pod is the release that this operator is about to claim. A new
    /// operator can start before the pod has been rendered again, and the version waits for this.
    pub fn is_release(mut self, test: impl Fn(&Resource<O::Spec>, &Manifest) -> bool + Send + Sync + 'static) -> Self {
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
    pub fn while_leading<Work>(mut self, task: impl FnOnce(Leading<O::Spec>) -> Work + Send + 'static) -> Self
    where
        Work: Future<Output = Result<(), String>> + Send + 'static,
    {
        self.tasks.push(Box::new(move |leading| task(leading).boxed()));
        self
    }

    /// Runs until SIGTERM or SIGINT. However it ends, it first stops the work and then releases the lease.
    pub async fn run(self) -> Result<(), Error> {
        process::run(self).await
    }
}
