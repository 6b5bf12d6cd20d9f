//! A watch that lists again after any error.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::core::{ObjectMeta, PartialObjectMeta};
use kube::runtime::watcher::{self, Config, Event};
use serde::de::DeserializeOwned;

use super::{Api, ApiError, ApiFailure, Retry};
use crate::manifest::InputKind;

/// Follows a collection for ever, pausing after each error.
///
/// kube's watcher would resume from its last resourceVersion. After an etcd restore that version lies
/// in the future, and a watch from there stays silent. So this starts a new watcher, which lists again.
pub fn follow<K>(
    api: kube::Api<K>,
    config: Config,
) -> BoxStream<'static, Result<Event<K>, ApiError>>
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
    let state = (
        start(Duration::ZERO),
        Retry::up_to(Duration::from_secs(3)),
        start,
        request,
    );
    stream::unfold(
        state,
        |(mut events, mut retry, start, request)| async move {
            let item = events
                .next()
                .await?
                .map_err(|error| describe(request.clone(), error));
            match item {
                Ok(Event::Apply(_) | Event::Delete(_)) => retry.reset(),
                Ok(_) => {}
                Err(_) => events = start(retry.delay()),
            }
            Some((item, (events, retry, start, request)))
        },
    )
    .boxed()
}

/// Follows the metadata of a namespace's ConfigMaps or Secrets. Their content is not sent.
pub fn metadata(
    api: &Api,
    namespace: &str,
    kind: InputKind,
) -> BoxStream<'static, Result<Event<ObjectMeta>, ApiError>> {
    fn of<K>(api: &Api, namespace: &str) -> BoxStream<'static, Result<Event<ObjectMeta>, ApiError>>
    where
        K: kube::Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>
            + Clone
            + Debug
            + Send
            + 'static,
    {
        let objects = kube::Api::<PartialObjectMeta<K>>::namespaced(api.client(), namespace);
        follow(objects, Config::default())
            .map(|event| event.map(|event| map(event, |object| object.metadata)))
            .boxed()
    }
    match kind {
        InputKind::ConfigMap => of::<ConfigMap>(api, namespace),
        InputKind::Secret => of::<Secret>(api, namespace),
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
    use watcher::Error::{
        InitialListFailed, NoResourceVersion, WatchError, WatchFailed, WatchStartFailed,
    };
    let source = match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => error.into(),
        WatchError(status) => ApiFailure::Status(status.into()),
        NoResourceVersion => ApiFailure::Transport(Arc::new(error)),
    };
    ApiError { request, source }
}
