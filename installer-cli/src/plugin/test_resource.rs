//! Resources for unit tests.

use serde_json::{Value, json};

use super::Connection;
use super::resource::{Kind, Resource};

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
