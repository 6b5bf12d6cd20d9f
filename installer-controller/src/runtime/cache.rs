//! What the watches have seen, and which reconciler to wake for each change.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use installer_api::Revision;
use installer_api::client::ApiError;
use installer_api::manifest::InputKind;
use installer_api::protocol::{Names, RevisionMarker, names};
use installer_api::resource::NodeStatus;
use installer_api::resource::Status;
use kube::core::{ObjectMeta, Selector, SelectorExt};
use serde_json::Value;
use tokio::sync::{Notify, watch};

use crate::plan::{Node, Nodes, Pod, Pods};

/// One watch. The strings are namespaces.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Watch {
    Nodes,
    /// The operator's own resources, in a namespace or cluster-wide.
    Resources(Option<String>),
    Pods(String),
    /// The metadata of ConfigMaps or of Secrets.
    Inputs(String, InputKind),
}

#[derive(Clone, Debug, Default)]
pub enum WatchState {
    #[default]
    Listing,
    /// It has seen everything up to this resourceVersion.
    Live(u64),
    Failed(ApiError),
}

#[derive(Clone, Debug, Default)]
pub struct WatchStatus {
    pub state: WatchState,
    /// How many times it has listed its objects. Events may have been missed before each time.
    pub lists: u64,
}

/// The key of a resource: `namespace/name`, or its name alone.
pub fn key(metadata: &ObjectMeta) -> String {
    let name = metadata.name.as_deref().unwrap_or_default();
    match &metadata.namespace {
        Some(namespace) => format!("{namespace}/{name}"),
        None => name.to_owned(),
    }
}

/// The API server's resourceVersions are numbers that rise with each write to one kind of resource.
pub fn version(metadata: &ObjectMeta) -> u64 {
    metadata
        .resource_version
        .as_deref()
        .and_then(|version| version.parse().ok())
        .unwrap_or(0)
}

/// One of the operator's resources. Its spec is parsed later, so that a bad one can be reported.
pub struct StoredResource {
    pub metadata: ObjectMeta,
    pub spec: Value,
    pub status: Result<Status, serde_json::Error>,
}

/// What is cached of a ConfigMap or Secret. Its content is read only when it is needed.
pub struct InputMetadata {
    pub version: u64,
    pub marker: Option<RevisionMarker>,
}

#[derive(Default)]
pub struct Namespace {
    pub pods: Pods,
    pub config_maps: BTreeMap<String, InputMetadata>,
    pub secrets: BTreeMap<String, InputMetadata>,
}

impl Namespace {
    pub fn inputs(&self, kind: InputKind) -> &BTreeMap<String, InputMetadata> {
        match kind {
            InputKind::ConfigMap => &self.config_maps,
            InputKind::Secret => &self.secrets,
        }
    }

    pub fn inputs_mut(&mut self, kind: InputKind) -> &mut BTreeMap<String, InputMetadata> {
        match kind {
            InputKind::ConfigMap => &mut self.config_maps,
            InputKind::Secret => &mut self.secrets,
        }
    }

    pub fn markers(&self, names: &Names) -> BTreeMap<Revision, RevisionMarker> {
        let prefix = names.revision_status_prefix();
        let mut markers = BTreeMap::new();
        for (name, input) in self
            .config_maps
            .range(prefix.clone()..)
            .take_while(|(name, _)| name.starts_with(&prefix))
        {
            if let (Some(revision), Some(marker)) =
                (names.parse_revision_status(name), &input.marker)
            {
                markers.insert(revision, marker.clone());
            }
        }
        markers
    }
}

/// The changes for which one reconciler is woken.
#[derive(Default)]
pub struct Subscription {
    pub wake: Arc<Notify>,
    pub namespace: String,
    /// The static pod and its monitor.
    pub static_pods: [String; 2],
    pub names: Names,
    pub selectors: Vec<Selector>,
    /// Whether its status has entries for nodes that its selectors no longer match.
    pub has_unselected_nodes: bool,
    pub inputs: HashSet<(InputKind, String)>,
}

#[derive(Default)]
pub struct Store {
    pub nodes: Nodes,
    pub namespaces: HashMap<String, Namespace>,
    pub resources: BTreeMap<String, Arc<StoredResource>>,
    pub watches: HashMap<Watch, WatchStatus>,
    /// By the resource's key.
    pub subscriptions: HashMap<String, Subscription>,
}

impl Store {
    pub fn wake_all(&self) {
        self.wake(|_| true);
    }

    /// Wakes the reconcilers that read what `watch` fills.
    pub fn wake_readers_of(&self, watch: &Watch) {
        match watch {
            Watch::Nodes | Watch::Resources(None) => self.wake_all(),
            Watch::Resources(Some(namespace))
            | Watch::Pods(namespace)
            | Watch::Inputs(namespace, _) => {
                self.wake(|subscription| subscription.namespace == *namespace);
            }
        }
    }

    fn wake(&self, is_affected: impl Fn(&Subscription) -> bool) {
        for subscription in self.subscriptions.values() {
            if is_affected(subscription) {
                subscription.wake.notify_one();
            }
        }
    }

    /// The resourceVersion up to which `watch` has seen everything. `None` means that it is not live.
    pub fn live_version(&self, watch: &Watch) -> Option<u64> {
        match self.watches.get(watch)?.state {
            WatchState::Live(version) => Some(version),
            WatchState::Listing | WatchState::Failed(_) => None,
        }
    }

    pub fn lists(&self, watch: &Watch) -> u64 {
        self.watches.get(watch).map_or(0, |status| status.lists)
    }

    /// The keys of the resources in `namespace` that do not select `node`, and have given it up.
    pub fn resources_without(&self, namespace: &str, node: &str) -> Vec<String> {
        let Some(labels) = self.nodes.get(node).map(|node| &node.labels) else {
            return Vec::new();
        };
        let has_left = |(key, resource): &(&String, &Arc<StoredResource>)| {
            let (Some(subscription), Ok(status)) = (self.subscriptions.get(*key), &resource.status)
            else {
                return false;
            };
            let selects = |labels| {
                subscription
                    .selectors
                    .iter()
                    .any(|selector| selector.matches(labels))
            };
            // A resource that selects no node at all keeps its entries.
            let is_given_up = |entry: &NodeStatus| {
                entry.target().is_none() && !self.nodes.values().any(|node| selects(&node.labels))
            };
            subscription.namespace == namespace
                && !selects(labels)
                && status.node(node).is_none_or(is_given_up)
        };
        self.resources
            .iter()
            .filter(has_left)
            .map(|(key, _)| key.clone())
            .collect()
    }

    pub fn set_node(&mut self, name: String, node: Option<Node>) {
        let earlier = self.nodes.remove(&name);
        if earlier != node {
            let selects = |selector: &Selector| {
                earlier
                    .iter()
                    .chain(&node)
                    .any(|node| selector.matches(&node.labels))
            };
            self.wake(|subscription| {
                subscription.has_unselected_nodes || subscription.selectors.iter().any(selects)
            });
        }
        if let Some(node) = node {
            self.nodes.insert(name, node);
        }
    }

    pub fn set_pod(&mut self, namespace: &str, node: String, pod: Pod, exists: bool) {
        let Some(Namespace { pods: by_node, .. }) = self.namespaces.get_mut(namespace) else {
            return;
        };
        let pods = by_node.entry(node.clone()).or_default();
        if exists && pods.contains(&pod) {
            return;
        }
        let name = pod.name.clone();
        let is_mirror = pod.is_mirror;
        pods.retain(|other| other.name != name);
        if exists {
            pods.push(pod);
        } else if pods.is_empty() {
            by_node.remove(&node);
        }
        self.wake(|subscription| {
            if subscription.namespace != namespace {
                false
            } else if is_mirror {
                subscription
                    .static_pods
                    .iter()
                    .any(|pod| names::is_mirror(&name, pod, &node))
            } else {
                subscription.names.is_installer_or_uninstaller(&name)
            }
        });
    }

    pub fn set_input(
        &mut self,
        namespace: &str,
        kind: InputKind,
        name: String,
        input: Option<InputMetadata>,
    ) {
        let key = (kind, name);
        self.wake(|subscription| {
            let is_marker = || {
                kind == InputKind::ConfigMap
                    && subscription.names.parse_revision_status(&key.1).is_some()
            };
            subscription.namespace == namespace
                && (is_marker() || subscription.inputs.contains(&key))
        });
        let Some(namespace) = self.namespaces.get_mut(namespace) else {
            return;
        };
        match input {
            Some(input) => namespace.inputs_mut(kind).insert(key.1, input),
            None => namespace.inputs_mut(kind).remove(&key.1),
        };
    }

    pub fn set_resource(&mut self, key: String, resource: Option<StoredResource>) {
        if let Some(subscription) = self.subscriptions.get(&key) {
            subscription.wake.notify_one();
        }
        match resource {
            Some(resource) => self.resources.insert(key, Arc::new(resource)),
            None => self.resources.remove(&key),
        };
    }
}

/// The store, shared between the watches and the reconcilers. Its lock is never held across an await.
#[derive(Clone, Default)]
pub struct Cache {
    store: Arc<Mutex<Store>>,
    /// Notified after every event of any watch.
    pub any_event: watch::Sender<()>,
    /// Notified after every event of the resources' watches.
    pub resource_event: watch::Sender<()>,
}

impl Cache {
    pub fn lock(&self) -> MutexGuard<'_, Store> {
        self.store.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits a moment for the live watches to show our own writes, each given by its resourceVersion. A
    /// plan made sooner would be safe, but wasted.
    pub async fn catch_up(&self, writes: &[(Watch, u64)]) {
        let mut events = self.any_event.subscribe();
        let caught_up = events.wait_for(|()| {
            let store = self.lock();
            writes.iter().all(|(watch, written)| {
                store
                    .live_version(watch)
                    .is_none_or(|seen| seen >= *written)
            })
        });
        tokio::time::timeout(Duration::from_secs(2), caught_up)
            .await
            .ok();
    }
}

#[cfg(test)]
mod tests {

    use futures::FutureExt;
    use kube::core::Expression;

    use super::*;

    /// Whether `change` wakes the set `web` in the namespace `demo`, which reads the Secret `key`.
    fn wakes(change: impl FnOnce(&mut Store)) -> bool {
        let mut store = Store::default();
        for namespace in ["demo", "other"] {
            store
                .namespaces
                .insert(namespace.into(), Namespace::default());
        }
        let subscription = Subscription {
            namespace: "demo".into(),
            static_pods: ["web".into(), names::monitor("web")],
            names: Names::of_set("web"),
            selectors: vec![Expression::Exists("web".into()).into()],
            inputs: HashSet::from([(InputKind::Secret, "key".into())]),
            ..Subscription::default()
        };
        let wake = subscription.wake.clone();
        store.subscriptions.insert("demo/web".into(), subscription);
        change(&mut store);
        wake.notified().now_or_never().is_some()
    }

    #[test]
    fn a_reconciler_is_woken_only_for_its_own_objects() {
        let pod = |namespace, name: &str, is_mirror| {
            wakes(|store| {
                store.set_pod(
                    namespace,
                    "a".into(),
                    Pod {
                        name: name.into(),
                        is_mirror,
                        ..Pod::default()
                    },
                    true,
                )
            })
        };
        assert!(pod("demo", "web-a", true) && pod("demo", "web-installer-1-a", false));
        assert!(
            !pod("other", "web-a", true)
                && !pod("demo", "web2-a", true)
                && !pod("demo", "db-installer-1-a", false)
        );

        let input =
            |kind, name: &str| wakes(|store| store.set_input("demo", kind, name.into(), None));
        assert!(
            input(InputKind::Secret, "key") && input(InputKind::ConfigMap, "web-revision-status-3")
        );
        assert!(
            !input(InputKind::ConfigMap, "key")
                && !input(InputKind::ConfigMap, "db-revision-status-3")
        );

        let node = |label: &str| {
            let node = Node {
                labels: BTreeMap::from([(label.into(), String::new())]),
                ..Node::default()
            };
            wakes(|store| store.set_node("a".into(), Some(node)))
        };
        assert!(node("web") && !node("db"));
        assert!(!wakes(
            |store| store.wake_readers_of(&Watch::Pods("other".into()))
        ));
    }
}
