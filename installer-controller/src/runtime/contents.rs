//! A summary of each of the few ConfigMaps and Secrets that one resource needs.
//!
//! An object is read when its watch shows a new version. While that watch is failing, it is polled.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use installer_api::Revision;
use installer_api::client::{Api, ApiError, CONCURRENCY};
use installer_api::manifest::InputKind;
use installer_api::protocol::{Lookup, Names, ReadObject, RevisionMarker};

use super::Resource;
use super::cache::{Cache, Store, Watch, key, version};
use crate::election::monotonic;
use crate::plan::{Desired, Revisions, assess};

const POLL_INTERVAL: Duration = Duration::from_secs(10);

type Key = (InputKind, String);

/// What the watch shows of one object.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Watched {
    /// The object's resourceVersion. `None` means that the watch does not show the object.
    version: Option<u64>,
    /// How many times the watch has listed.
    lists: u64,
}

struct Entry {
    lookup: Lookup,
    /// What the watch showed when the object was read.
    watched: Watched,
    read_at: Duration,
}

impl Entry {
    /// Whether the object need not be read again. `live_version` is how far its watch has got.
    fn is_current(&self, watched: Watched, live_version: Option<u64>, now: Duration) -> bool {
        let is_recent = now < self.read_at + POLL_INTERVAL;
        let Some(live_version) = live_version else {
            return is_recent;
        };
        match &self.lookup {
            Lookup::Found(summary) => {
                let read_version = version(&summary.metadata);
                let is_watch_behind = watched == self.watched && live_version < read_version;
                watched.version == Some(read_version) || is_watch_behind
            }
            Lookup::Absent => watched.version.is_none() || watched == self.watched,
            Lookup::Unreadable(_) => watched == self.watched && is_recent,
        }
    }
}

/// An object is always read once, even if the watch does not show it. The watches of two kinds can lag
/// apart, and a copy that seemed to be missing would cause a needless revision.
#[derive(Default)]
pub struct ContentCache {
    entries: HashMap<Key, Entry>,
    /// The last error of an object that could not be read.
    read_error: Option<ApiError>,
}

fn watched(store: &Store, namespace: &str, (kind, name): &Key) -> Watched {
    let input = store
        .namespaces
        .get(namespace)
        .and_then(|namespace| namespace.inputs(*kind).get(name));
    Watched {
        version: input.map(|input| input.version),
        lists: store.lists(&Watch::Inputs(namespace.into(), *kind)),
    }
}

impl ContentCache {
    /// Assesses the revisions, and reads whatever that turns out to need.
    pub async fn revisions<Spec>(
        &mut self,
        api: &Api,
        cache: &Cache,
        desired: &Desired,
        resource: &Resource<Spec>,
    ) -> Result<Revisions, ApiError> {
        // Fixed for the whole call, so that a slow read cannot make an earlier one due again.
        let now = monotonic();
        loop {
            let assessed = self.try_assess(&mut cache.lock(), desired, resource, now);
            let revisions = match assessed {
                Ok(revisions) => revisions,
                Err(unread) => {
                    self.read(api, &desired.namespace, unread).await?;
                    continue;
                }
            };
            // A latest revision that only cannot be read must not be taken for one that is missing.
            if revisions.latest.is_none()
                && self.has_unreadable()
                && let Some(error) = self.read_error.clone()
            {
                return Err(error);
            }
            return Ok(revisions);
        }
    }

    /// When the objects that no watch reports on are to be read again.
    pub fn next_poll(&self, store: &Store, namespace: &str) -> Option<Duration> {
        let is_polled = |((kind, _), entry): &(&Key, &Entry)| {
            matches!(entry.lookup, Lookup::Unreadable(_))
                || store
                    .live_version(&Watch::Inputs(namespace.into(), *kind))
                    .is_none()
        };
        let oldest = self
            .entries
            .iter()
            .filter(is_polled)
            .map(|(_, entry)| entry.read_at)
            .min()?;
        Some((oldest + POLL_INTERVAL).saturating_sub(monotonic()))
    }

    /// Takes in an object that has just been written, to save reading it back.
    pub fn insert(&mut self, store: &Store, namespace: &str, key: Key, lookup: Lookup) {
        let watched = watched(store, namespace, &key);
        self.store(key, lookup, watched);
    }

    fn store(&mut self, key: Key, lookup: Lookup, watched: Watched) {
        let read_at = monotonic();
        self.entries.insert(
            key,
            Entry {
                lookup,
                watched,
                read_at,
            },
        );
    }

    pub fn forget(&mut self, key: &Key) {
        self.entries.remove(key);
    }

    fn has_unreadable(&self) -> bool {
        self.entries
            .values()
            .any(|entry| matches!(entry.lookup, Lookup::Unreadable(_)))
    }

    async fn read(
        &mut self,
        api: &Api,
        namespace: &str,
        unread: HashMap<Key, Watched>,
    ) -> Result<(), ApiError> {
        let get = |(key, watched): (Key, Watched)| async move {
            match api.get_content(namespace, key.0, &key.1).await {
                // The API server answers 500 for an object that it cannot decrypt.
                Err(error) if error.code() != Some(500) => Err(error),
                // Only the summary is kept, so that no more than a few objects are in memory at once.
                reply => Ok((key, watched, reply.map(Lookup::from))),
            }
        };
        let replies: Vec<_> = stream::iter(unread)
            .map(get)
            .buffer_unordered(CONCURRENCY)
            .try_collect()
            .await?;
        for (key, watched, reply) in replies {
            let lookup = match reply {
                Ok(lookup) => lookup,
                Err(error) => Lookup::Unreadable(self.read_error.insert(error).source.to_string()),
            };
            self.store(key, lookup, watched);
        }
        Ok(())
    }

    /// The error lists the objects that have to be read first.
    fn try_assess<Spec>(
        &mut self,
        store: &mut Store,
        desired: &Desired,
        resource: &Resource<Spec>,
        now: Duration,
    ) -> Result<Revisions, HashMap<Key, Watched>> {
        let namespace = &desired.namespace;
        let live_version = |kind| store.live_version(&Watch::Inputs(namespace.clone(), kind));
        let mut needed = HashSet::new();
        let mut unread = HashMap::new();
        let mut read = |kind, name: &str| {
            let key = (kind, name.to_owned());
            needed.insert(key.clone());
            let watched = watched(store, namespace, &key);
            match self.entries.get(&key) {
                Some(entry) if entry.is_current(watched, live_version(kind), now) => {
                    entry.lookup.clone()
                }
                _ => {
                    unread.insert(key, watched);
                    Lookup::Absent
                }
            }
        };

        let names = desired.layout().names;
        let mut markers = store
            .namespaces
            .get(namespace)
            .map(|namespace| namespace.markers(&names))
            .unwrap_or_default();
        if live_version(InputKind::ConfigMap).is_none() {
            read_markers(
                &mut markers,
                revisions_in_use(desired, resource),
                &names,
                &mut read,
            );
        }
        let uid = resource.metadata.uid.as_deref().unwrap_or_default();
        let revisions = assess(
            desired,
            uid,
            &resource.status,
            &store.nodes,
            &markers,
            &mut read,
        );
        if !unread.is_empty() {
            return Err(unread);
        }
        self.entries.retain(|key, _| needed.contains(key));
        store
            .subscriptions
            .entry(key(&resource.metadata))
            .or_default()
            .inputs = needed;
        Ok(revisions)
    }
}

fn revisions_in_use<Spec>(desired: &Desired, resource: &Resource<Spec>) -> BTreeSet<Revision> {
    let mut numbers = BTreeSet::from_iter(resource.status.latest());
    numbers.extend(desired.policy.pinned);
    numbers.extend(resource.status.stable_revisions());
    for node in &resource.status.node_statuses {
        numbers.extend(
            [node.current(), node.target(), node.failed()]
                .into_iter()
                .flatten(),
        );
    }
    numbers
}

/// With no watch of ConfigMaps, finds the revisions by name: those in use, and any after the last of them.
fn read_markers(
    markers: &mut BTreeMap<Revision, RevisionMarker>,
    in_use: BTreeSet<Revision>,
    names: &Names,
    read: ReadObject,
) {
    let last = in_use.last().copied().unwrap_or(0);
    let later = (last..Revision::MAX).map(|number| number + 1);
    for number in in_use.into_iter().chain(later) {
        match read(InputKind::ConfigMap, &names.revision_status(number)) {
            Lookup::Found(configmap) => {
                markers.insert(number, RevisionMarker::from(&configmap.metadata));
            }
            _ if number > last => return,
            Lookup::Absent => {
                markers.remove(&number);
            }
            Lookup::Unreadable(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {

    use installer_api::manifest::Content;
    use kube::core::ObjectMeta;

    use super::*;

    fn found(version: &str) -> Lookup {
        let metadata = ObjectMeta {
            resource_version: Some(version.into()),
            ..ObjectMeta::default()
        };
        Lookup::from(Some(Content {
            metadata,
            ..Content::default()
        }))
    }

    fn shown(version: Option<u64>) -> Watched {
        Watched { version, lists: 1 }
    }

    fn entry(lookup: Lookup, watched: Option<u64>) -> Entry {
        Entry {
            lookup,
            watched: shown(watched),
            read_at: Duration::ZERO,
        }
    }

    #[test]
    fn an_object_is_read_again_only_when_its_watch_shows_something_newer() {
        let now = Duration::from_secs(1000);
        let read_ahead_of_watch = entry(found("7"), Some(5));
        assert!(read_ahead_of_watch.is_current(shown(Some(5)), Some(6), now));
        assert!(read_ahead_of_watch.is_current(shown(Some(7)), Some(9), now));
        assert!(!read_ahead_of_watch.is_current(shown(Some(8)), Some(8), now));
        assert!(!read_ahead_of_watch.is_current(shown(None), Some(8), now));
        // After an etcd restore, the watch lists again and shows an older version.
        assert!(!read_ahead_of_watch.is_current(
            Watched {
                version: Some(5),
                lists: 2
            },
            Some(6),
            now
        ));

        let absent = entry(Lookup::Absent, None);
        assert!(
            absent.is_current(shown(None), Some(8), now)
                && !absent.is_current(shown(Some(8)), Some(8), now)
        );
    }

    #[test]
    fn an_object_is_polled_while_its_watch_fails_or_it_cannot_be_read() {
        for (entry, live_version) in [
            (entry(found("5"), Some(5)), None),
            (entry(Lookup::Unreadable("no".into()), Some(5)), Some(5)),
        ] {
            assert!(entry.is_current(shown(Some(5)), live_version, POLL_INTERVAL / 2));
            assert!(!entry.is_current(shown(Some(5)), live_version, POLL_INTERVAL));
        }
    }

    #[test]
    fn with_no_watch_revisions_are_found_by_name() {
        let mut markers = BTreeMap::from([(1, RevisionMarker::from(&ObjectMeta::default()))]);
        let exists = [
            "revision-status-3",
            "revision-status-4",
            "revision-status-5",
            "revision-status-7",
        ];
        let mut read = |_, name: &str| {
            if exists.contains(&name) {
                found("1")
            } else {
                Lookup::Absent
            }
        };
        read_markers(
            &mut markers,
            BTreeSet::from([1, 3]),
            &Names::default(),
            &mut read,
        );
        assert_eq!(Vec::from_iter(markers.into_keys()), [3, 4, 5]);
    }
}
