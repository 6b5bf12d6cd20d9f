//! One API client for every binary.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Request, header};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::{ApiResource, DynamicObject, Resource};
use serde::de::DeserializeOwned;

use super::transport::{self, Deadline};
use super::{ApiError, ApiFailure, Collection, ConnectError, RequestFilter};
use crate::BoxError;
use crate::protocol::non_empty_path;

/// How many requests to have in flight. Each needs a connection, since kube speaks HTTP/1.1 only.
pub const CONCURRENCY: usize = 6;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(15);

/// Reads `kubeconfig`, or else `$KUBECONFIG`, `~/.kube/config` or the pod's service account.
pub async fn config(kubeconfig: Option<&Path>) -> Result<kube::Config, ConnectError> {
    let Some(path) = non_empty_path(kubeconfig) else {
        return Ok(kube::Config::infer().await.map_err(BoxError::from)?);
    };
    let file = Kubeconfig::read_from(path).map_err(BoxError::from)?;
    let config = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
    Ok(config.map_err(BoxError::from)?)
}

/// A client whose requests have a deadline, and whose errors name the request.
#[derive(Clone)]
pub struct Api {
    client: kube::Client,
    address: Arc<str>,
    deadline: Deadline,
}

impl Api {
    /// A client whose User-Agent begins with `binary`.
    pub fn new(config: kube::Config, binary: &str) -> Result<Self, ConnectError> {
        Self::with_filter(config, binary, Arc::new(|_| Ok(())))
    }

    /// The same, with every request passed through `filter`.
    pub fn with_filter(
        mut config: kube::Config,
        binary: &str,
        filter: RequestFilter,
    ) -> Result<Self, ConnectError> {
        let agent = HeaderValue::try_from(format!("{binary}/{}", env!("CARGO_PKG_VERSION")));
        config
            .headers
            .push((header::USER_AGENT, agent.map_err(BoxError::from)?));
        let host = config.cluster_url.host().unwrap_or_default();
        let port = config.cluster_url.port_u16().unwrap_or(443);
        Ok(Self {
            address: format!("{host}:{port}").into(),
            client: transport::client(config, filter)?,
            deadline: Deadline {
                limit: DEFAULT_TIMEOUT,
                waits_out_retry_after: true,
            },
        })
    }

    /// `host:port` of the API server.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The same connections, with another deadline for each request.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self {
            deadline: Deadline {
                limit: timeout,
                ..self.deadline
            },
            ..self.clone()
        }
    }

    /// The same, for a caller that does not repeat a request at once and must not be held up. An
    /// overloaded server's refusal is then returned without waiting out its `Retry-After`.
    pub fn with_strict_timeout(&self, limit: Duration) -> Self {
        Self {
            deadline: Deadline {
                limit,
                waits_out_retry_after: false,
            },
            ..self.clone()
        }
    }

    /// The kube client below. Requests that are made through it have no deadline.
    pub fn client(&self) -> kube::Client {
        self.client.clone()
    }

    /// The objects of kind `K` in a namespace.
    pub fn namespaced<K: Resource<DynamicType = ()>>(&self, namespace: &str) -> Collection<K> {
        Collection::new(self.clone(), K::url_path(&(), Some(namespace)))
    }

    /// The objects of a kind that is chosen at run time, read as `K`. With no namespace, the whole cluster's.
    pub fn collection<K>(&self, kind: &ApiResource, namespace: Option<&str>) -> Collection<K> {
        Collection::new(self.clone(), DynamicObject::url_path(kind, namespace))
    }

    /// Sends one request, and parses its JSON reply.
    pub async fn send<T: DeserializeOwned>(
        &self,
        mut request: Request<Vec<u8>>,
    ) -> Result<T, ApiError> {
        let description = format!("{} {}", request.method(), request.uri().path());
        request.extensions_mut().insert(self.deadline);
        let reply = self.client.request_text(request).await;
        tracing::trace!(request = description, ok = reply.is_ok());
        let parsed =
            reply.and_then(|text| serde_json::from_str(&text).map_err(kube::Error::SerdeError));
        parsed.map_err(|error| ApiError {
            request: description,
            source: ApiFailure::from(error),
        })
    }
}
