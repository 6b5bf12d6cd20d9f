//! Which copy of each input a revision uses.

use std::collections::BTreeMap;
use std::fmt;

use kube::core::ObjectMeta;

use super::{Names, annotation};
use crate::Revision;
use crate::manifest::{Input, InputKind};
use crate::text::{canonical_number, object_name};

/// The inputs that a revision did not store, each with the earlier revision whose copy it uses. It is
/// written as `configmap/config=3,secret/tls=1`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SharedCopies(BTreeMap<(InputKind, String), Revision>);

impl SharedCopies {
    /// Reads them from the metadata of a revision's copy of the pod's ConfigMap.
    pub fn of(pod_configmap: &ObjectMeta) -> Self {
        let parse = |entry: &str| {
            let (object, revision) = entry.split_once('=')?;
            let (kind, name) = InputKind::parse_object(object)?;
            Some(((kind, object_name(name).ok()?), canonical_number(revision)?))
        };
        let annotations = pod_configmap.annotations.as_ref();
        let text = annotations.and_then(|annotations| annotations.get(annotation::SHARED_COPIES));
        Self(
            text.iter()
                .flat_map(|text| text.split(','))
                .filter_map(parse)
                .collect(),
        )
    }

    /// The earlier revision that stored `input`, if its copy is shared.
    pub fn stored_by(&self, input: &Input) -> Option<Revision> {
        self.0.get(&(input.kind, input.name.clone())).copied()
    }

    /// The name of the copy of `input` that `revision` uses.
    pub fn copy_name(&self, names: &Names, input: &Input, revision: Revision) -> String {
        names.copy(&input.name, self.stored_by(input).unwrap_or(revision))
    }

    /// Uses the copy of `input` that `revision` stored.
    pub fn insert(&mut self, input: &Input, revision: Revision) {
        self.0.insert((input.kind, input.name.clone()), revision);
    }

    /// Each input's kind and name, with the revision that stored it.
    pub fn iter(&self) -> impl Iterator<Item = (InputKind, &str, Revision)> {
        self.0
            .iter()
            .map(|((kind, name), revision)| (*kind, name.as_str(), *revision))
    }

    /// Whether the revision has a copy of its own of every input.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Display for SharedCopies {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entry = |(kind, name, revision): (InputKind, &str, Revision)| {
            format!("{}={revision}", kind.describe(name))
        };
        formatter.write_str(&self.iter().map(entry).collect::<Vec<_>>().join(","))
    }
}
