//! Resources for unit tests.

use std::collections::BTreeMap;

use installer_api::Revision;
use installer_api::manifest::{Content, InputKind};
use serde_json::{Value, json};

use super::Connection;
use super::resource::{Kind, Resource, StoredRevision};

/// The set `demo/web`, with this status.
pub fn set(status: Value) -> Resource {
    let object = json!({"metadata": {"name": "web", "namespace": "demo"}, "spec": {"template": {}}, "status": status});
    let connection = Connection {
        namespace: None,
        context: None,
        kubeconfig: None,
    };
    Resource::new(
        Kind::Set,
        serde_json::from_value(object).unwrap(),
        &connection,
    )
    .unwrap()
}

/// A revision whose copies each hold one key.
pub fn revision(copies: &[(InputKind, &str, &str, &str)]) -> StoredRevision {
    let copy = |(kind, name, key, text): &(InputKind, &str, &str, &str)| {
        (
            (*kind, name.to_string()),
            Content {
                text: [(key.to_string(), text.to_string())].into(),
                ..Content::default()
            },
        )
    };
    StoredRevision {
        marker: Content::default(),
        copies: copies.iter().map(copy).collect(),
    }
}

pub fn revisions(
    numbers: impl IntoIterator<Item = Revision>,
) -> BTreeMap<Revision, StoredRevision> {
    numbers
        .into_iter()
        .map(|number| (number, revision(&[])))
        .collect()
}
