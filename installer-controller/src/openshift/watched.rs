//! The small watches that the ClusterOperator and the guards use.

use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use installer_api::client::watch::follow;
use kube::runtime::reflector::Store;
use kube::runtime::reflector::store::Writer;
use kube::runtime::watcher::{Config, Event};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::spec::{CLUSTER, Spec};
use crate::{Leading, RolloutSnapshot};

/// Some objects, followed for as long as the process runs.
pub struct Watched<K: kube::Resource<DynamicType: Eq + Hash> + 'static> {
    store: Store<K>,
    /// Whether the store is complete and current. It is notified after every event.
    pub is_live: watch::Receiver<bool>,
}

impl<K> Watched<K>
where
    K: kube::Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
{
    pub fn start(api: kube::Api<K>, config: Config) -> Self {
        let mut writer = Writer::default();
        let store = writer.as_reader();
        let (sender, is_live) = watch::channel(false);
        tokio::spawn(follow(api, config).for_each(move |event| {
            match &event {
                Ok(event) => writer.apply_watcher_event(event),
                Err(error) => tracing::warn!("{error}"),
            }
            sender.send_replace(matches!(
                event,
                Ok(Event::InitDone | Event::Apply(_) | Event::Delete(_))
            ));
            async {}
        }));
        Self { store, is_live }
    }

    /// The objects. `None` means that they have not been listed yet, or cannot be.
    pub fn read(&mut self) -> Option<Vec<Arc<K>>> {
        let is_live = *self.is_live.borrow_and_update();
        is_live.then(|| self.store.state())
    }
}

/// What is known of the operator's resource.
pub enum ResourceState {
    Deleted,
    /// It exists, and no plan has been made for it.
    NotPlanned,
    Planned(Arc<RolloutSnapshot<Spec>>),
}

impl ResourceState {
    pub fn read(leading: &mut Leading<Spec>) -> Self {
        match leading.snapshots.borrow_and_update().get(CLUSTER) {
            None => Self::Deleted,
            Some(None) => Self::NotPlanned,
            Some(Some(snapshot)) => Self::Planned(snapshot.clone()),
        }
    }
}

/// Waits for a new plan, an event of one of `watches`, or the end of `delay`.
pub async fn next_change(
    leading: &mut Leading<Spec>,
    watches: &mut [&mut watch::Receiver<bool>],
    delay: Option<Duration>,
) {
    let any_watch =
        futures::future::select_all(watches.iter_mut().map(|watch| Box::pin(watch.changed())));
    tokio::select! {
        _ = leading.snapshots.changed() => {}
        _ = any_watch => {}
        () = tokio::time::sleep(delay.unwrap_or_default()), if delay.is_some() => {}
    }
}
