//! Writing straight to etcd, for what the API server would not store: a chosen UID, or a corrupt value.

use k8s_openapi::ByteString;
use kube::core::{ApiResource, GroupVersion};
use serde_json::{Value, json};

use crate::cluster::{Cluster, http};
use crate::kube::name_of;

impl Cluster {
    pub fn put_in_etcd(&self, key: &str, value: &[u8]) {
        self.call_etcd(
            "put",
            &json!({"key": ByteString(key.into()), "value": ByteString(value.into())}),
        );
    }

    pub fn delete_from_etcd(&self, key: &str) {
        self.call_etcd("deleterange", &json!({"key": ByteString(key.into())}));
    }

    /// Stores a namespaced object exactly as it is. The API server reads JSON as well as protobuf there.
    pub fn store_verbatim(&self, object: &Value) {
        let version: GroupVersion = object["apiVersion"].as_str().unwrap().parse().unwrap();
        let kind = ApiResource::from_gvk(&version.with_kind(object["kind"].as_str().unwrap()));
        let prefix = if kind.group.is_empty() {
            kind.plural
        } else {
            format!("{}/{}", kind.group, kind.plural)
        };
        let namespace = object["metadata"]["namespace"].as_str().unwrap();
        self.put_in_etcd(
            &format!("/registry/{prefix}/{namespace}/{}", name_of(object)),
            object.to_string().as_bytes(),
        );
    }

    fn call_etcd(&self, method: &str, body: &Value) {
        let body = body.to_string();
        let request = format!(
            "POST /v3/kv/{method} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        http(
            self.control_plane.etcd_url.trim_start_matches("http://"),
            &request,
        )
        .unwrap();
    }
}
