//! The watches that fill the cache. A standby runs them too.

use std::pin::Pin;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use installer_api::client::watch::{follow, metadata};
use installer_api::client::{Api, ApiError};
use installer_api::manifest::InputKind;
use installer_api::protocol::{RevisionMarker, names};
use k8s_openapi::api::core::v1;
use kube::core::{ApiResource, DynamicObject, ObjectMeta};
use kube::runtime::watcher::{Config, Event};

use super::cache::{Cache, InputMetadata, Store, StoredResource, Watch, WatchState, key, version};
use super::slim::{self, ApiNode, ApiPod};
use crate::plan::{Node, Pod};

/// A role may allow `list` and not `watch`. The refusal then follows the list within this time.
const WATCH_REFUSAL: Duration = Duration::from_secs(1);

/// One object, reduced to what the cache keeps.
enum Item {
    Node(String, Node),
    Pod {
        node: String,
        pod: Box<Pod>,
    },
    Input(String, InputMetadata),
    Resource(String, Box<StoredResource>),
    /// A pod that is none of ours.
    Ignored,
}

/// Keeps one part of the cache current, for ever. `only` limits the resources to one name.
pub async fn run(api: Api, cache: Cache, watch: Watch, kind: ApiResource, only: Option<String>) {
    let client = api.client();
    match &watch {
        Watch::Nodes => {
            let nodes =
                kube::Api::<ApiNode>::all_with(client, &ApiResource::erase::<v1::Node>(&()));
            let convert = |node: ApiNode| {
                (
                    version(&node.metadata),
                    Item::Node(key(&node.metadata), slim::node(node)),
                )
            };
            fill(&cache, &watch, follow(nodes, Config::default()), convert).await;
        }
        Watch::Pods(namespace) => {
            // No selector picks out mirror pods whoever wrote them, so other pods are dropped as they arrive.
            let pods = kube::Api::<ApiPod>::namespaced_with(
                client,
                namespace,
                &ApiResource::erase::<v1::Pod>(&()),
            );
            let convert = |pod: ApiPod| {
                let version = version(&pod.metadata);
                (
                    version,
                    slim::pod(pod).map_or(Item::Ignored, |(node, pod)| Item::Pod {
                        node,
                        pod: pod.into(),
                    }),
                )
            };
            fill(
                &cache,
                &watch,
                follow(pods, Config::default().fields("spec.nodeName!=")),
                convert,
            )
            .await;
        }
        Watch::Inputs(namespace, kind) => {
            let convert = |object: ObjectMeta| (version(&object), input(*kind, &object));
            fill(&cache, &watch, metadata(&api, namespace, *kind), convert).await;
        }
        Watch::Resources(namespace) => {
            let resources: kube::Api<DynamicObject> = match namespace {
                Some(namespace) => kube::Api::namespaced_with(client, namespace, &kind),
                None => kube::Api::all_with(client, &kind),
            };
            let config = match only {
                Some(name) => Config::default().fields(&format!("metadata.name={name}")),
                None => Config::default(),
            };
            let convert = |object: DynamicObject| (version(&object.metadata), resource(object));
            fill(&cache, &watch, follow(resources, config), convert).await;
        }
    }
}

fn input(kind: InputKind, object: &ObjectMeta) -> Item {
    let name = object.name.clone().unwrap_or_default();
    let mut marker = None;
    if kind == InputKind::ConfigMap && names::may_be_revision_status(&name) {
        marker = Some(RevisionMarker::from(object));
    }
    Item::Input(
        name,
        InputMetadata {
            version: version(object),
            marker,
        },
    )
}

/// Nothing here can fail, since one resource that cannot be parsed must not stop the watch for the others.
fn resource(
    DynamicObject {
        mut metadata,
        mut data,
        ..
    }: DynamicObject,
) -> Item {
    metadata.managed_fields = None;
    let mut take = |field: &str| {
        data.get_mut(field)
            .map(serde_json::Value::take)
            .unwrap_or_default()
    };
    let spec = take("spec");
    let status = serde_json::from_value(take("status")).map(Option::unwrap_or_default);
    Item::Resource(
        key(&metadata),
        Box::new(StoredResource {
            metadata,
            spec,
            status,
        }),
    )
}

async fn fill<K>(
    cache: &Cache,
    watch: &Watch,
    events: BoxStream<'static, Result<Event<K>, ApiError>>,
    convert: impl Fn(K) -> (u64, Item),
) {
    let mut events = events.peekable();
    let mut listed = Vec::new();
    let mut was_forbidden = false;
    while let Some(event) = events.next().await {
        let exists = !matches!(event, Ok(Event::Delete(_)));
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(object)) => listed.push(convert(object)),
            Ok(Event::InitDone) => {
                // Otherwise such a role would make the watch flap between live and forbidden.
                if was_forbidden
                    && let Ok(Some(Err(_))) =
                        tokio::time::timeout(WATCH_REFUSAL, Pin::new(&mut events).peek()).await
                {
                    continue;
                }
                was_forbidden = false;
                replace_all(&mut cache.lock(), watch, std::mem::take(&mut listed));
                notify(cache, watch);
            }
            Ok(Event::Apply(object) | Event::Delete(object)) => {
                let (version, item) = convert(object);
                let mut store = cache.lock();
                set(&mut store, watch, item, exists);
                store.watches.entry(watch.clone()).or_default().state = WatchState::Live(version);
                drop(store);
                notify(cache, watch);
            }
            Err(error) => {
                was_forbidden = error.is_forbidden();
                mark_failed(&mut cache.lock(), watch, error);
                notify(cache, watch);
            }
        }
    }
}

fn replace_all(store: &mut Store, watch: &Watch, items: Vec<(u64, Item)>) {
    match watch {
        Watch::Nodes => store.nodes.clear(),
        Watch::Pods(namespace) => store
            .namespaces
            .entry(namespace.clone())
            .or_default()
            .pods
            .clear(),
        Watch::Inputs(namespace, kind) => store
            .namespaces
            .entry(namespace.clone())
            .or_default()
            .inputs_mut(*kind)
            .clear(),
        Watch::Resources(namespace) => store
            .resources
            .retain(|_, resource| resource.metadata.namespace != *namespace),
    }
    let mut newest = 0;
    for (version, item) in items {
        newest = newest.max(version);
        set(store, watch, item, true);
    }
    let status = store.watches.entry(watch.clone()).or_default();
    status.state = WatchState::Live(newest);
    status.lists += 1;
    store.wake_readers_of(watch);
}

fn set(store: &mut Store, watch: &Watch, item: Item, exists: bool) {
    match (item, watch) {
        (Item::Node(name, node), _) => store.set_node(name, exists.then_some(node)),
        (Item::Pod { node, pod }, Watch::Pods(namespace)) => {
            store.set_pod(namespace, node, *pod, exists)
        }
        (Item::Input(name, input), Watch::Inputs(namespace, kind)) => {
            store.set_input(namespace, *kind, name, exists.then_some(input));
        }
        (Item::Resource(key, resource), _) => store.set_resource(key, exists.then_some(*resource)),
        _ => {}
    }
}

fn mark_failed(store: &mut Store, watch: &Watch, error: ApiError) {
    let status = store.watches.entry(watch.clone()).or_default();
    let is_repeat = matches!(&status.state, WatchState::Failed(earlier) if earlier.to_string() == error.to_string());
    if is_repeat {
        return;
    }
    let hint = if error.is_not_found() {
        "; is the CRD installed?"
    } else {
        ""
    };
    tracing::warn!("{error}{hint}");
    status.state = WatchState::Failed(error);
    store.wake_readers_of(watch);
}

fn notify(cache: &Cache, watch: &Watch) {
    cache.any_event.send_replace(());
    if matches!(watch, Watch::Resources(_)) {
        cache.resource_event.send_replace(());
    }
}

#[cfg(test)]
mod tests {

    use serde_json::json;

    use super::*;

    #[test]
    fn a_resource_whose_status_cannot_be_read_stays_in_the_cache() {
        let object =
            json!({"metadata": {"name": "cluster"}, "status": {"nodeStatuses": [{"nodeName": 7}]}});
        let mut store = Store::default();
        let item = resource(serde_json::from_value(object).unwrap());
        replace_all(&mut store, &Watch::Resources(None), vec![(5, item)]);
        assert!(store.resources["cluster"].status.is_err());
        assert_eq!(store.live_version(&Watch::Resources(None)), Some(5));
    }

    #[tokio::test]
    async fn a_watch_that_may_list_and_not_watch_stays_failed() {
        let status = kube::core::Status::failure("no", "Forbidden").with_code(403);
        let forbidden = ApiError {
            request: "WATCH nodes".into(),
            source: kube::Error::Api(status.into()).into(),
        };
        let round = || {
            [
                Ok(Event::<()>::Init),
                Ok(Event::InitDone),
                Err(forbidden.clone()),
            ]
        };
        let events =
            futures::stream::iter([round(), round(), round()].into_iter().flatten()).boxed();
        let cache = Cache::default();
        fill(&cache, &Watch::Nodes, events, |()| (0, Item::Ignored)).await;
        let store = cache.lock();
        assert_eq!(
            (
                store.lists(&Watch::Nodes),
                store.live_version(&Watch::Nodes)
            ),
            (1, None)
        );
    }
}
