//! Requests by path, with objects as plain JSON. Tests can then send what no typed client would.

use http::{Method, Request, header};
use installer_api::client::{Api, ApiError};
use serde_json::{Value, json};

#[derive(Clone)]
pub struct JsonApi(pub Api);

/// The path of a namespace's `rest`, such as `pods/name`, in the core API group.
pub fn core_path(namespace: &str, rest: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/{rest}")
}

/// The path of a namespace's StaticPodSets.
pub fn sets_path(namespace: &str) -> String {
    format!("/apis/staticpod.dev/v1alpha1/namespaces/{namespace}/staticpodsets")
}

impl JsonApi {
    pub fn client(&self) -> kube::Client {
        self.0.client()
    }

    /// `None` means that the object does not exist.
    pub async fn get(&self, path: &str) -> Result<Option<Value>, ApiError> {
        if_found(
            self.0
                .send(Request::get(path).body(Vec::new()).unwrap())
                .await,
        )
    }

    pub async fn create(&self, path: &str, object: &Value) -> Result<Value, ApiError> {
        self.send(Method::POST, path, "application/json", object)
            .await
    }

    pub async fn merge(&self, path: &str, patch: &Value) -> Result<Value, ApiError> {
        self.send(Method::PATCH, path, "application/merge-patch+json", patch)
            .await
    }

    pub async fn apply(&self, path: &str, object: &Value) -> Result<Value, ApiError> {
        let path = format!("{path}?fieldManager=e2e&force=true");
        self.send(Method::PATCH, &path, "application/apply-patch+yaml", object)
            .await
    }

    pub async fn delete(&self, path: &str) -> Result<Option<Value>, ApiError> {
        if_found(
            self.send(Method::DELETE, path, "application/json", &json!({}))
                .await,
        )
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        content_type: &str,
        body: &Value,
    ) -> Result<Value, ApiError> {
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(header::CONTENT_TYPE, content_type);
        self.0
            .send(request.body(body.to_string().into_bytes()).unwrap())
            .await
    }
}

fn if_found(reply: Result<Value, ApiError>) -> Result<Option<Value>, ApiError> {
    match reply {
        Err(error) if error.is_not_found() => Ok(None),
        reply => reply.map(Some),
    }
}
