//! The content of the few ConfigMaps and Secrets that one resource needs, read when they change.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use installer_api::client::{Api, ApiError, CONCURRENCY};
use installer_api::input::{Content, Kind};

use super::Resource;
use super::cache::{Cache, Feed, World, key, version};
use crate::plan::revisions::assess;
use crate::plan::{Desired, Revisions};

type Key = (Kind, String);

struct Entry {
    /// What the watch showed when the content was read, and in which epoch.
    watched: (Option<u64>, u64),
    content: Option<Arc<Content>>,
}

/// An object is always read once, even if the watch does not show it: the watches of two kinds can
/// lag apart, and a copy that seemed to be missing would cut a needless revision.
#[derive(Default)]
pub struct Store(HashMap<Key, Entry>);

fn watched(world: &World, namespace: &str, (kind, name): &Key) -> (Option<u64>, u64) {
    (world.namespaces.get(namespace).and_then(|scope| scope.versions(*kind).get(name)).copied(), world.epoch)
}

impl Store {
    /// Assesses the revisions, reading whatever that turns out to need.
    pub async fn revisions<Spec>(
        &mut self,
        api: &Api,
        cache: &Cache,
        desired: &Desired,
        resource: &Resource<Spec>,
    ) -> Result<Revisions, ApiError> {
        loop {
            let unread = match self.assess(&mut cache.lock(), desired, resource) {
                Ok(revisions) => return Ok(revisions),
                Err(unread) => unread,
            };
            let read = |(key, watched): (Key, _)| async move {
                let content = Content::fetch(api, &desired.namespace, key.0, &key.1).await?.map(Arc::new);
                Ok::<_, ApiError>((key, Entry { watched, content }))
            };
            self.0.extend(stream::iter(unread).map(read).buffer_unordered(CONCURRENCY).try_collect::<Vec<_>>().await?);
        }
    }

    /// Takes in a copy that was just created, to save reading it back.
    pub fn insert(&mut self, world: &World, namespace: &str, key: Key, content: Option<Content>) {
        self.0.insert(key.clone(), Entry { watched: watched(world, namespace, &key), content: content.map(Arc::new) });
    }

    fn assess<Spec>(
        &mut self,
        world: &mut World,
        desired: &Desired,
        resource: &Resource<Spec>,
    ) -> Result<Revisions, HashMap<Key, (Option<u64>, u64)>> {
        let (mut asked, mut unread) = (HashSet::new(), HashMap::new());
        let mut read = |kind, name: &str| {
            let key = (kind, name.to_owned());
            asked.insert(key.clone());
            let now = watched(world, &desired.namespace, &key);
            let is_current = |entry: &&Entry| match entry.content.as_ref().map(|content| version(&content.metadata)) {
                Some(read) => {
                    now.0 == Some(read)
                        || (now == entry.watched
                            && !world.has_seen(&Feed::Inputs(desired.namespace.clone(), kind), read))
                }
                None => now.0.is_none() || now == entry.watched,
            };
            let entry = self.0.get(&key).filter(is_current);
            unread.extend(entry.is_none().then_some((key, now)));
            entry?.content.clone()
        };
        let markers = world
            .namespaces
            .get(&desired.namespace)
            .map(|scope| scope.markers_of(&desired.names()))
            .unwrap_or_default();
        let own_uid = resource.metadata.uid.as_deref().unwrap_or_default();
        let revisions = assess(desired, own_uid, resource.status.latest(), &markers, &mut read);
        if !unread.is_empty() {
            return Err(unread);
        }
        self.0.retain(|key, _| asked.contains(key));
        world.interests.entry(key(&resource.metadata)).or_default().inputs = asked;
        Ok(revisions)
    }
}
