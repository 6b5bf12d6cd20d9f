//! What is remembered of a ConfigMap or Secret, so that memory does not grow with the inputs' size.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use kube::core::ObjectMeta;
use ring::digest::{SHA256, digest};

use super::annotation;
use super::names::{POD_KEY, REDEPLOY_KEY, VARIABLES_KEY};
use crate::manifest::Content;

/// Enough of a ConfigMap or Secret to compare it with another. `Debug` shows the keys alone.
#[derive(Clone, Default, PartialEq)]
pub struct Summary {
    /// Its name, UID, version and owners, and the annotations that describe a revision.
    pub metadata: ObjectMeta,
    /// The text of a ConfigMap's `pod.yaml`, `forceRedeploymentReason` and `variables.json`, by key.
    pod_text: BTreeMap<String, String>,
    /// The SHA-256 of each key's value. They stay in memory, since a hash lets anyone test guesses at a Secret.
    digests: BTreeMap<String, Vec<u8>>,
}

impl From<&Content> for Summary {
    fn from(content: &Content) -> Self {
        let source = &content.metadata;
        let mut annotations = source.annotations.clone().unwrap_or_default();
        annotations.retain(|key, _| key == annotation::READY || key == annotation::SHARED_COPIES);
        let mut summary = Self {
            metadata: ObjectMeta {
                name: source.name.clone(),
                uid: source.uid.clone(),
                resource_version: source.resource_version.clone(),
                owner_references: source.owner_references.clone(),
                annotations: Some(annotations),
                ..ObjectMeta::default()
            },
            ..Self::default()
        };
        for (key, bytes) in content.files() {
            summary.digests.insert(key.into(), sha256(bytes));
        }
        for key in [POD_KEY, REDEPLOY_KEY, VARIABLES_KEY] {
            if let Some(text) = content.text.get(key) {
                summary.pod_text.insert(key.into(), text.clone());
            }
        }
        summary
    }
}

fn sha256(bytes: &[u8]) -> Vec<u8> {
    digest(&SHA256, bytes).as_ref().to_vec()
}

impl Summary {
    /// The object's keys.
    pub fn keys(&self) -> BTreeSet<&str> {
        self.digests.keys().map(String::as_str).collect()
    }

    /// The text of `pod.yaml`, `forceRedeploymentReason` or `variables.json`. No other key's is kept.
    pub fn pod_text(&self, key: &str) -> Option<&str> {
        self.pod_text.get(key).map(String::as_str)
    }

    /// Sets or removes one of those keys.
    pub(super) fn set_pod_text(&mut self, key: &str, text: Option<&str>) {
        self.pod_text.remove(key);
        self.digests.remove(key);
        if let Some(text) = text {
            self.pod_text.insert(key.into(), text.into());
            self.digests.insert(key.into(), sha256(text.as_bytes()));
        }
    }

    /// The content that this summarizes, from the object that it was made of. `None` means that the
    /// object has changed since.
    pub fn content_from(&self, mut source: Content) -> Option<Content> {
        source.text.remove(REDEPLOY_KEY);
        source.text.remove(VARIABLES_KEY);
        source.text.extend(self.pod_text.clone());
        (Self::from(&source).digests == self.digests).then_some(source)
    }

    /// Whether two objects give the same files. An absent one is the same as an empty one.
    pub fn same(left: Option<&Self>, right: Option<&Self>) -> bool {
        match (left, right) {
            (Some(left), Some(right)) => left.digests == right.digests,
            (Some(only), None) | (None, Some(only)) => only.digests.is_empty(),
            (None, None) => true,
        }
    }
}

impl fmt::Debug for Summary {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_set().entries(self.digests.keys()).finish()
    }
}
