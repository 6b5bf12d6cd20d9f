//! One API client for every program: a deadline on each request, and no retries of its own.
//!
//! kube's default client retries writes for minutes, has no read timeout and leaves Nagle's
//! algorithm on, so the stack is built here.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Method, Request, header};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use tower::{BoxError, ServiceBuilder};

/// How many requests to have in flight. Each needs a connection, since kube speaks HTTP/1.1 only.
pub const CONCURRENCY: usize = 6;

/// Many resources can roll out at once, and a TLS handshake costs more than a request.
const IDLE_CONNECTIONS: usize = 64;

/// A request that did not succeed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{request}: {cause}")]
pub struct ApiError {
    /// The method and path.
    pub request: String,
    /// The HTTP status, if the server answered.
    pub code: Option<u16>,
    /// The server's message, or why there was none.
    pub cause: String,
}

impl ApiError {
    /// Describes the failure of `request` without kube's debug text.
    pub fn new(request: String, error: &kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self { request, code: Some(status.code), cause: status.message.clone() },
            other => Self { request, code: None, cause: root_cause(other) },
        }
    }

    /// The object had changed, or already existed.
    pub fn is_conflict(&self) -> bool {
        self.code == Some(409)
    }

    /// The object does not exist.
    pub fn is_not_found(&self) -> bool {
        self.code == Some(404)
    }

    /// The same request may well succeed in a moment.
    pub fn is_passing(&self) -> bool {
        matches!(self.code, None | Some(408 | 429 | 500..))
    }
}

fn root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// No client could be made.
#[derive(Debug, thiserror::Error)]
#[error("cannot configure the API client: {0}; pass --kubeconfig, or run in a pod with a service account")]
pub struct ConnectError(#[from] BoxError);

/// Reads `kubeconfig`, or else `$KUBECONFIG`, `~/.kube/config` or the pod's service account.
pub async fn config(kubeconfig: Option<&Path>) -> Result<kube::Config, ConnectError> {
    let load = async {
        Ok::<_, BoxError>(match crate::args::given(kubeconfig) {
            Some(path) => {
                kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &KubeConfigOptions::default())
                    .await?
            }
            None => kube::Config::infer().await?,
        })
    };
    Ok(load.await?)
}

/// The path of a namespace's `plural` in the core API group.
pub fn core_path(namespace: &str, plural: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/{plural}")
}

/// Sees each request's method before it is sent, and may refuse it with a reason.
pub type Gate = Arc<dyn Fn(&Method) -> Result<(), &'static str> + Send + Sync>;

const JSON: &str = "application/json";

/// The media type to ask for, or one to send with its body.
enum Payload<'a> {
    Accept(&'a str),
    Send(&'a str, &'a Value),
}

/// JSON requests by path.
#[derive(Clone)]
pub struct Api {
    client: kube::Client,
    address: Arc<str>,
    timeout: Duration,
}

impl Api {
    /// A client whose User-Agent begins with `program`.
    pub fn new(config: kube::Config, program: &str) -> Result<Self, ConnectError> {
        Self::gated(config, program, Arc::new(|_| Ok(())))
    }

    /// The same, with every request passed through `gate`.
    pub fn gated(mut config: kube::Config, program: &str, gate: Gate) -> Result<Self, ConnectError> {
        let agent =
            HeaderValue::try_from(format!("{program}/{}", env!("CARGO_PKG_VERSION"))).map_err(BoxError::from)?;
        config.headers.push((header::USER_AGENT, agent));
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(Duration::from_secs(5)));
        // A watch on a server that lost power would otherwise stay silent for minutes.
        tcp.set_keepalive(Some(Duration::from_secs(10)));
        tcp.set_keepalive_interval(Some(Duration::from_secs(3)));
        tcp.set_keepalive_retries(Some(3));
        let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_max_idle_per_host(IDLE_CONNECTIONS)
            .build::<_, Body>(config.rustls_https_connector_with_connector(tcp).map_err(BoxError::from)?);
        let service = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .option_layer(config.auth_layer().map_err(BoxError::from)?)
            .layer(config.extra_headers_layer().map_err(BoxError::from)?)
            .filter(move |request: Request<Body>| gate(request.method()).map(|()| request))
            .service(http);
        let address = format!(
            "{}:{}",
            config.cluster_url.host().unwrap_or_default(),
            config.cluster_url.port_u16().unwrap_or(443)
        )
        .into();
        Ok(Self {
            client: kube::Client::new(service, config.default_namespace),
            address,
            timeout: Duration::from_secs(15),
        })
    }

    /// `host:port` of the API server.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The same connections, with another deadline for each request.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// The client below, for watches and typed calls. Its requests have no deadline.
    pub fn client(&self) -> kube::Client {
        self.client.clone()
    }

    /// Reads an object. `None` means that it does not exist.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, ApiError> {
        match self.send(Method::GET, path, Payload::Accept(JSON)).await {
            Err(error) if error.is_not_found() => Ok(None),
            other => other.map(Some),
        }
    }

    /// Reads a collection, in one page.
    pub async fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>, ApiError> {
        #[derive(serde::Deserialize)]
        struct List<T> {
            items: Vec<T>,
        }
        Ok(self.send::<List<T>>(Method::GET, path, Payload::Accept(JSON)).await?.items)
    }

    /// Reads a collection as the table that `kubectl get -o wide` shows.
    pub async fn table<T: DeserializeOwned>(&self, path: &str) -> Result<T, ApiError> {
        self.send(
            Method::GET,
            &format!("{path}?includeObject=None"),
            Payload::Accept("application/json;as=Table;g=meta.k8s.io;v=v1"),
        )
        .await
    }

    /// Creates an object in the collection at `path`.
    pub async fn create<T: DeserializeOwned>(&self, path: &str, object: &Value) -> Result<T, ApiError> {
        self.send(Method::POST, path, Payload::Send(JSON, object)).await
    }

    /// Replaces an object.
    pub async fn replace<T: DeserializeOwned>(&self, path: &str, object: &Value) -> Result<T, ApiError> {
        self.send(Method::PUT, path, Payload::Send(JSON, object)).await
    }

    /// Sends a JSON merge patch. A `metadata.resourceVersion` in it is a precondition.
    pub async fn merge<T: DeserializeOwned>(&self, path: &str, patch: &Value) -> Result<T, ApiError> {
        self.send(Method::PATCH, path, Payload::Send("application/merge-patch+json", patch)).await
    }

    /// Creates or updates an object by a forced server-side apply.
    pub async fn apply(&self, path: &str, object: &Value) -> Result<(), ApiError> {
        let path = format!("{path}?fieldManager=installer-controller&force=true");
        self.send::<IgnoredAny>(Method::PATCH, &path, Payload::Send("application/apply-patch+yaml", object))
            .await
            .map(drop)
    }

    /// Deletes an object, only if it has `uid` when that is given. `None` means that it was gone already.
    pub async fn delete<T: DeserializeOwned>(&self, path: &str, uid: Option<&str>) -> Result<Option<T>, ApiError> {
        let options = serde_json::json!({ "preconditions": { "uid": uid } });
        match self.send(Method::DELETE, path, Payload::Send(JSON, &options)).await {
            Err(error) if error.is_not_found() || error.is_conflict() => Ok(None),
            other => other.map(Some),
        }
    }

    async fn send<T: DeserializeOwned>(&self, method: Method, path: &str, body: Payload<'_>) -> Result<T, ApiError> {
        let reply = self.exchange(&method, path, body).await?;
        // serde's message can quote the reply, which may be a Secret.
        serde_json::from_str(&reply).map_err(|error| ApiError {
            request: format!("{method} {path}"),
            code: Some(200),
            cause: format!("the reply has an unexpected form at column {}", error.column()),
        })
    }

    async fn exchange(&self, method: &Method, path: &str, body: Payload<'_>) -> Result<String, ApiError> {
        let what = || format!("{method} {}", path.split('?').next().unwrap_or(path));
        let request = Request::builder().method(method).uri(path);
        let request = match body {
            Payload::Send(kind, body) => request.header(header::CONTENT_TYPE, kind).body(body.to_string().into_bytes()),
            Payload::Accept(kind) => request.header(header::ACCEPT, kind).body(Vec::new()),
        };
        let request =
            request.map_err(|error| ApiError { request: what(), code: Some(400), cause: error.to_string() })?;
        let reply = tokio::time::timeout(self.timeout, self.client.request_text(request)).await;
        tracing::trace!(request = what(), ok = matches!(reply, Ok(Ok(_))));
        match reply {
            Ok(reply) => reply.map_err(|error| ApiError::new(what(), &error)),
            Err(_) => Err(ApiError { request: what(), code: None, cause: format!("no reply in {:?}", self.timeout) }),
        }
    }
}
