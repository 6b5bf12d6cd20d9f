//! A watch that lists again after any error.

use std::fmt::Debug;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::core::{ObjectMeta, PartialObjectMeta};
use kube::runtime::watcher::{self, Config, Event};
use serde::de::DeserializeOwned;

use crate::client::{Api, ApiError};
use crate::input::Kind;
use crate::retry::Retry;

/// Follows a collection for ever, pausing after each error.
///
/// kube would resume from its last resourceVersion. After an etcd restore that version lies in the
/// future, and such a watch stays silent.
pub fn follow<K>(api: kube::Api<K>, config: Config) -> BoxStream<'static, Result<Event<K>, ApiError>>
where
    K: kube::Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let request = format!("WATCH {}", api.resource_url());
    let start = move |pause: Duration| {
        let events = watcher::watcher(api.clone(), config.clone().page_size(200));
        let delayed = async move {
            if !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
            events
        };
        stream::once(delayed).flatten().boxed()
    };
    let state = (start(Duration::ZERO), Retry::up_to(Duration::from_secs(3)), start, request);
    stream::unfold(state, |(mut events, mut retry, start, request)| async move {
        let item = events.next().await?.map_err(|error| describe(request.clone(), error));
        match item {
            Ok(Event::Apply(_) | Event::Delete(_)) => retry.reset(),
            Ok(_) => {}
            Err(_) => events = start(retry.delay()),
        }
        Some((item, (events, retry, start, request)))
    })
    .boxed()
}

/// Follows the metadata of a namespace's ConfigMaps or Secrets. Their content is not sent.
pub fn metadata(api: &Api, namespace: &str, kind: Kind) -> BoxStream<'static, Result<Event<ObjectMeta>, ApiError>> {
    fn of<K>(api: &Api, namespace: &str) -> BoxStream<'static, Result<Event<ObjectMeta>, ApiError>>
    where
        K: kube::Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>
            + Clone
            + Debug
            + Send
            + 'static,
    {
        let objects = kube::Api::<PartialObjectMeta<K>>::namespaced(api.client(), namespace);
        follow(objects, Config::default()).map(|event| event.map(|event| map(event, |object| object.metadata))).boxed()
    }
    match kind {
        Kind::ConfigMap => of::<ConfigMap>(api, namespace),
        Kind::Secret => of::<Secret>(api, namespace),
    }
}

fn map<A, B>(event: Event<A>, convert: impl Fn(A) -> B) -> Event<B> {
    match event {
        Event::Apply(object) => Event::Apply(convert(object)),
        Event::Delete(object) => Event::Delete(convert(object)),
        Event::InitApply(object) => Event::InitApply(convert(object)),
        Event::Init => Event::Init,
        Event::InitDone => Event::InitDone,
    }
}

fn describe(request: String, error: watcher::Error) -> ApiError {
    use watcher::Error::{InitialListFailed, NoResourceVersion, WatchError, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => ApiError::new(request, &error),
        WatchError(status) => ApiError::new(request, &kube::Error::Api(status)),
        NoResourceVersion => ApiError { request, code: None, cause: error.to_string() },
    }
}
