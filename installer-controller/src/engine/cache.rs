//! What the watches have seen, and which worker cares about what.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use installer_api::Revision;
use installer_api::client::ApiError;
use installer_api::input::Kind;
use installer_api::names::{self, Names};
use kube::core::{ObjectMeta, Selector, SelectorExt};
use serde_json::Value;
use tokio::sync::{Notify, watch};

use super::Resource;
use crate::plan::revisions::Marker;
use crate::plan::{Node, Nodes, Pod, Pods};

/// One watch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Feed {
    Nodes,
    /// The operator's own resources, in a namespace or cluster-wide.
    Resources(Option<String>),
    Pods(String),
    Inputs(String, Kind),
}

impl Feed {
    /// The watches that a static pod in `namespace` depends on.
    pub fn for_pod_in(namespace: &str) -> [Self; 4] {
        let inputs = |kind| Self::Inputs(namespace.into(), kind);
        [Self::Nodes, Self::Pods(namespace.into()), inputs(Kind::ConfigMap), inputs(Kind::Secret)]
    }
}

#[derive(Clone, Debug, Default)]
pub enum State {
    #[default]
    Listing,
    /// It has seen everything up to this resourceVersion.
    Live(u64),
    Failed(ApiError),
}

/// The key of a resource in the cache.
pub fn key(metadata: &ObjectMeta) -> String {
    let name = metadata.name.as_deref().unwrap_or_default();
    metadata.namespace.as_ref().map_or_else(|| name.to_owned(), |namespace| format!("{namespace}/{name}"))
}

/// The API server's resourceVersions are numbers that rise with each write to one kind of resource.
pub fn version(metadata: &ObjectMeta) -> u64 {
    metadata.resource_version.as_deref().and_then(|version| version.parse().ok()).unwrap_or(0)
}

#[derive(Default)]
pub struct Namespace {
    pub pods: Pods,
    /// The resourceVersion of each ConfigMap and Secret. Their content is read only when needed.
    pub config_maps: HashMap<String, u64>,
    pub secrets: HashMap<String, u64>,
    pub markers: BTreeMap<String, Marker>,
}

impl Namespace {
    pub fn versions(&self, kind: Kind) -> &HashMap<String, u64> {
        if kind == Kind::Secret { &self.secrets } else { &self.config_maps }
    }

    pub fn versions_mut(&mut self, kind: Kind) -> &mut HashMap<String, u64> {
        if kind == Kind::Secret { &mut self.secrets } else { &mut self.config_maps }
    }

    pub fn markers_of(&self, names: &Names) -> BTreeMap<Revision, Marker> {
        let prefix = names.revision_status_prefix();
        let named = self.markers.range(prefix.clone()..).take_while(|(name, _)| name.starts_with(&prefix));
        named.filter_map(|(name, marker)| Some((names.parse_revision_status(name)?, marker.clone()))).collect()
    }
}

/// The changes that one worker must hear of.
#[derive(Default)]
pub struct Interest {
    pub wake: Arc<Notify>,
    pub namespace: String,
    /// The pod and its monitor.
    pub static_pods: [String; 2],
    pub names: Names,
    pub selectors: Vec<Selector>,
    /// Nodes that it has an entry for, which may no longer match.
    pub has_leavers: bool,
    pub inputs: HashSet<(Kind, String)>,
}

#[derive(Default)]
pub struct World {
    pub nodes: Nodes,
    pub namespaces: HashMap<String, Namespace>,
    /// By `namespace/name`, or by name alone.
    pub resources: BTreeMap<String, Arc<Resource<Value>>>,
    pub feeds: HashMap<Feed, State>,
    /// Rises whenever a watch has had a gap.
    pub epoch: u64,
    pub interests: HashMap<String, Interest>,
}

impl World {
    pub fn wake_all(&self) {
        self.wake(|_| true);
    }

    fn wake(&self, cares: impl Fn(&Interest) -> bool) {
        self.interests.values().filter(|interest| cares(interest)).for_each(|interest| interest.wake.notify_one());
    }

    pub fn has_seen(&self, feed: &Feed, version: u64) -> bool {
        matches!(self.feeds.get(feed), Some(State::Live(seen)) if *seen >= version)
    }

    pub fn set_node(&mut self, name: String, node: Option<Node>) {
        let earlier = self.nodes.remove(&name);
        if earlier != node {
            let is_selected =
                |selector: &Selector| earlier.iter().chain(&node).any(|node| selector.matches(&node.labels));
            self.wake(|interest| interest.has_leavers || interest.selectors.iter().any(is_selected));
        }
        self.nodes.extend(node.map(|node| (name, node)));
    }

    pub fn set_pod(&mut self, namespace: &str, node: String, pod: Pod, exists: bool) {
        let Some(Namespace { pods: by_node, .. }) = self.namespaces.get_mut(namespace) else { return };
        let pods = by_node.entry(node.clone()).or_default();
        if exists && pods.contains(&pod) {
            return;
        }
        let (name, is_mirror) = (pod.name.clone(), pod.is_mirror);
        pods.retain(|other| other.name != name);
        pods.extend(exists.then_some(pod));
        if pods.is_empty() {
            by_node.remove(&node);
        }
        self.wake(|interest| {
            let is_ours = match is_mirror {
                true => interest.static_pods.iter().any(|pod| names::is_mirror(&name, pod, &node)),
                false => interest.names.is_worker(&name),
            };
            interest.namespace == namespace && is_ours
        });
    }

    pub fn set_input(&mut self, namespace: &str, kind: Kind, name: String, found: Option<(u64, Option<Marker>)>) {
        self.wake(|interest| {
            let is_marker = || kind == Kind::ConfigMap && interest.names.parse_revision_status(&name).is_some();
            interest.namespace == namespace && (is_marker() || interest.inputs.contains(&(kind, name.clone())))
        });
        let Some(scope) = self.namespaces.get_mut(namespace) else { return };
        if kind == Kind::ConfigMap {
            scope.markers.remove(&name);
        }
        scope.versions_mut(kind).remove(&name);
        if let Some((version, marker)) = found {
            scope.markers.extend(marker.map(|marker| (name.clone(), marker)));
            scope.versions_mut(kind).insert(name, version);
        }
    }

    pub fn set_resource(&mut self, key: String, resource: Option<Resource<Value>>) {
        self.interests.get(&key).inspect(|interest| interest.wake.notify_one());
        match resource {
            Some(resource) => self.resources.insert(key, Arc::new(resource)),
            None => self.resources.remove(&key),
        };
    }
}

/// The world, shared between the watches and the workers. The lock is never held across an await.
#[derive(Clone, Default)]
pub struct Cache {
    world: Arc<Mutex<World>>,
    /// Ticks with every event of any watch.
    pub progress: watch::Sender<()>,
    /// Ticks with every event of the resources' watches.
    pub roster: watch::Sender<()>,
}

impl Cache {
    pub fn lock(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits a moment for the watches to show our own writes. A plan made sooner would be safe, but wasted.
    pub async fn catch_up(&self, writes: &[(Feed, u64)]) {
        let mut progress = self.progress.subscribe();
        let seen = progress.wait_for(|()| {
            let world = self.lock();
            writes.iter().all(|(feed, version)| world.has_seen(feed, *version))
        });
        tokio::time::timeout(Duration::from_secs(2), seen).await.ok();
    }
}
