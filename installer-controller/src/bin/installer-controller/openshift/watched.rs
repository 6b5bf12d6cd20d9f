//! Small watches, and the loop that the ClusterOperator and the guards share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use installer_api::client::Api;
use installer_api::watch::follow;
use installer_controller::{Leading, Outlook};
use kube::core::{ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::watcher::{Config, Event};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{CLUSTER, Spec};

/// Objects by name.
pub type Objects = BTreeMap<String, Arc<Value>>;

/// `None` until they have been listed, and while they cannot be.
pub type Watched = watch::Receiver<Option<Arc<Objects>>>;

/// Follows some objects for as long as the process runs.
pub fn objects(api: &Api, kind: [&str; 3], namespace: Option<&str>, config: Config) -> Watched {
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(kind[0], kind[1], kind[2]));
    let collection: kube::Api<DynamicObject> = match namespace {
        Some(namespace) => kube::Api::namespaced_with(api.client(), namespace, &kind),
        None => kube::Api::all_with(api.client(), &kind),
    };
    let (sender, receiver) = watch::channel(None);
    tokio::spawn(async move {
        let (mut events, mut known) = (follow(collection, config), BTreeMap::new());
        while let Some(event) = events.next().await {
            let is_complete = matches!(event, Ok(Event::InitDone | Event::Apply(_) | Event::Delete(_)));
            match event {
                Ok(Event::Init) => known.clear(),
                Ok(Event::InitApply(mut object) | Event::Apply(mut object)) => {
                    object.metadata.managed_fields = None;
                    known.insert(object.metadata.name.clone().unwrap_or_default(), Arc::new(json!(object)));
                }
                Ok(Event::Delete(object)) => drop(known.remove(&object.metadata.name.unwrap_or_default())),
                Ok(Event::InitDone) => {}
                Err(error) => tracing::warn!("{error}"),
            }
            sender.send_replace(is_complete.then(|| Arc::new(known.clone())));
        }
    });
    receiver
}

/// What is known of the operator's resource.
pub enum Known {
    Gone,
    NotPlanned,
    Planned(Arc<Outlook<Spec>>),
}

pub fn known(leading: &mut Leading<Spec>) -> Known {
    match leading.outlooks.borrow_and_update().get(CLUSTER) {
        None => Known::Gone,
        Some(None) => Known::NotPlanned,
        Some(Some(outlook)) => Known::Planned(outlook.clone()),
    }
}

/// Waits for a new plan, a change of the watched objects, or the end of `delay`.
pub async fn changed(leading: &mut Leading<Spec>, watched: &mut [&mut Watched], delay: Option<Duration>) {
    let objects = futures::future::select_all(watched.iter_mut().map(|objects| Box::pin(objects.changed())));
    let any = futures::future::select(Box::pin(leading.outlooks.changed()), objects);
    tokio::time::timeout(delay.unwrap_or(Duration::MAX), any).await.ok();
}
