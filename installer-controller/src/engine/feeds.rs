//! The watches that fill the cache. A standby runs them too.

use futures::StreamExt;
use futures::stream::BoxStream;
use installer_api::client::{Api, ApiError};
use installer_api::input::Kind;
use installer_api::{names, watch};
use k8s_openapi::api::core::v1;
use kube::core::{ApiResource, Object, ObjectMeta};
use kube::runtime::watcher::{Config, Event};
use serde_json::Value;

use super::Resource;
use super::cache::{Cache, Feed, State, World, key, version};
use super::wire::{self, WireNode, WirePod};
use crate::plan::revisions::Marker;

/// Keeps one part of the cache current, for ever. `only` limits the resources to one name.
pub async fn run(api: Api, cache: Cache, feed: Feed, kind: ApiResource, only: Option<String>) {
    let client = api.client();
    match &feed {
        Feed::Nodes => {
            let nodes = kube::Api::<WireNode>::all_with(client, &ApiResource::erase::<v1::Node>(&()));
            let slim = |node: WireNode| (version(&node.metadata), Some((key(&node.metadata), wire::node(node))));
            let set = |world: &mut World, (name, node), exists: bool| world.set_node(name, exists.then_some(node));
            fill(&cache, &feed, watch::follow(nodes, Config::default()), slim, |world| world.nodes.clear(), set).await;
        }
        Feed::Pods(namespace) => {
            // No selector can pick out mirror pods, whoever wrote them.
            let pods = kube::Api::<WirePod>::namespaced_with(client, namespace, &ApiResource::erase::<v1::Pod>(&()));
            let slim = |pod: WirePod| (version(&pod.metadata), wire::pod(pod));
            let clear = |world: &mut World| world.namespaces.entry(namespace.clone()).or_default().pods.clear();
            let set = |world: &mut World, (node, pod), exists| world.set_pod(namespace, node, pod, exists);
            fill(&cache, &feed, watch::follow(pods, Config::default().fields("spec.nodeName!=")), slim, clear, set)
                .await;
        }
        Feed::Inputs(namespace, kind) => {
            let slim = |object: ObjectMeta| {
                let name = object.name.clone().unwrap_or_default();
                let marker =
                    (*kind == Kind::ConfigMap && names::may_be_revision_status(&name)).then(|| Marker::of(&object));
                (version(&object), Some((name, (version(&object), marker))))
            };
            let clear = |world: &mut World| {
                let scope = world.namespaces.entry(namespace.clone()).or_default();
                scope.versions_mut(*kind).clear();
                scope.markers.retain(|_, _| *kind == Kind::Secret);
            };
            let set = |world: &mut World, (name, found), exists: bool| {
                world.set_input(namespace, *kind, name, exists.then_some(found))
            };
            fill(&cache, &feed, watch::metadata(&api, namespace, *kind), slim, clear, set).await;
        }
        Feed::Resources(namespace) => {
            let resources: kube::Api<Object<Value, Value>> = match namespace {
                Some(namespace) => kube::Api::namespaced_with(client, namespace, &kind),
                None => kube::Api::all_with(client, &kind),
            };
            let config =
                only.map_or_else(Config::default, |name| Config::default().fields(&format!("metadata.name={name}")));
            let slim = |object: Object<Value, Value>| {
                (version(&object.metadata), Some((key(&object.metadata), resource(object))))
            };
            let clear =
                |world: &mut World| world.resources.retain(|_, resource| resource.metadata.namespace != *namespace);
            let set = |world: &mut World, (key, resource): (_, Option<_>), exists: bool| {
                world.set_resource(key, resource.filter(|_| exists))
            };
            fill(&cache, &feed, watch::follow(resources, config), slim, clear, set).await;
        }
    }
}

/// One resource that cannot be read must not stop the watch for the others.
fn resource(Object { mut metadata, spec, status, .. }: Object<Value, Value>) -> Option<Resource<Value>> {
    metadata.managed_fields = None;
    let status = status.map(serde_json::from_value).transpose();
    let status = status.inspect_err(|error| {
        tracing::error!(set = key(&metadata), "left alone, since its status cannot be read: {error}")
    });
    Some(Resource { status: status.ok()?.unwrap_or_default(), metadata, spec })
}

async fn fill<Wire, Slim>(
    cache: &Cache,
    feed: &Feed,
    mut events: BoxStream<'static, Result<Event<Wire>, ApiError>>,
    slim: impl Fn(Wire) -> (u64, Option<Slim>),
    clear: impl Fn(&mut World),
    set: impl Fn(&mut World, Slim, bool),
) {
    let mut listed = Vec::new();
    while let Some(event) = events.next().await {
        let exists = !matches!(event, Ok(Event::Delete(_)));
        let mut world = cache.lock();
        let state = match event {
            Ok(Event::Init) => {
                listed.clear();
                continue;
            }
            Ok(Event::InitApply(object)) => {
                listed.push(slim(object));
                continue;
            }
            Ok(Event::InitDone) => {
                let newest = listed.iter().map(|(version, _)| *version).max().unwrap_or(0);
                clear(&mut world);
                std::mem::take(&mut listed)
                    .into_iter()
                    .filter_map(|(_, item)| item)
                    .for_each(|item| set(&mut world, item, true));
                world.epoch += 1;
                world.wake_all();
                State::Live(newest)
            }
            Ok(Event::Apply(object) | Event::Delete(object)) => {
                let (version, item) = slim(object);
                item.into_iter().for_each(|item| set(&mut world, item, exists));
                State::Live(version)
            }
            Err(error) => {
                if !matches!(world.feeds.get(feed), Some(State::Failed(earlier)) if earlier.cause == error.cause) {
                    let hint = if error.is_not_found() { "; is the CRD installed?" } else { "" };
                    tracing::warn!("{error}{hint}");
                    world.wake_all();
                }
                State::Failed(error)
            }
        };
        world.feeds.insert(feed.clone(), state);
        drop(world);
        cache.progress.send_replace(());
        if matches!(feed, Feed::Resources(_)) {
            cache.roster.send_replace(());
        }
    }
}
