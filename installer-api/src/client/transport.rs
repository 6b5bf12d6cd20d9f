//! The HTTP stack below every client.
//!
//! kube's default stack retries writes for minutes, has no read timeout and leaves Nagle's algorithm
//! on. This one gives requests a deadline, and leaves retries to the caller.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Either, Full};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use tower::{ServiceBuilder, ServiceExt};

use super::error::TimedOut;
use crate::BoxError;

/// Many resources can roll out at once, and a TLS handshake costs more than a request.
const IDLE_CONNECTIONS: usize = 64;

/// The API server itself asks for at most 32 s. A proxy's longer wait must not freeze a rollout.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

/// Sees each request's method before it is sent, and may refuse it.
pub type RequestFilter = Arc<dyn Fn(&Method) -> Result<(), BoxError> + Send + Sync>;

/// A request extension. A watch has none.
#[derive(Clone, Copy)]
pub(super) struct Deadline {
    /// The time within which the whole reply must arrive.
    pub limit: Duration,
    /// Whether a refusal is returned only after its `Retry-After`.
    pub waits_out_retry_after: bool,
}

pub(super) fn client(
    config: kube::Config,
    filter: RequestFilter,
) -> Result<kube::Client, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(Duration::from_secs(5)));
    // Without keepalives, a watch on a server that lost power stays silent for minutes.
    tcp.set_keepalive(Some(Duration::from_secs(10)));
    tcp.set_keepalive_interval(Some(Duration::from_secs(3)));
    tcp.set_keepalive_retries(Some(3));
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_max_idle_per_host(IDLE_CONNECTIONS)
        .build::<_, Body>(config.rustls_https_connector_with_connector(tcp)?);
    let stack = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .filter(move |request: Request<Body>| filter(request.method()).map(|()| request))
        .service(http);

    let service = tower::service_fn(move |request: Request<Body>| {
        let deadline = request.extensions().get::<Deadline>().copied();
        receive(FutureExt::boxed(stack.clone().oneshot(request)), deadline)
    });
    Ok(kube::Client::new(service, config.default_namespace))
}

/// Waits for a reply. With a deadline, that includes its whole body.
async fn receive<B>(
    reply: BoxFuture<'static, Result<Response<B>, BoxError>>,
    deadline: Option<Deadline>,
) -> Result<Response<Either<B, Full<B::Data>>>, BoxError>
where
    B: BodyExt<Data = Bytes, Error: Into<BoxError>>,
{
    let response = match deadline {
        None => reply.await?.map(Either::Left),
        Some(Deadline { limit, .. }) => {
            let whole_reply = async {
                let (head, body) = reply.await?.into_parts();
                let body = Full::new(body.collect().await.map_err(Into::into)?.to_bytes());
                Ok::<_, BoxError>(Response::from_parts(head, Either::Right(body)))
            };
            tokio::time::timeout(limit, whole_reply)
                .await
                .map_err(|_| TimedOut(limit))??
        }
    };
    // Holding a refusal back delays every caller's retry, whatever that caller's own backoff is.
    if let Some(delay) = retry_after(&response)
        && deadline.is_none_or(|deadline| deadline.waits_out_retry_after)
    {
        tokio::time::sleep(delay).await;
    }
    Ok(response)
}

/// How long an overloaded server asks its client to wait. Kubernetes always gives seconds.
fn retry_after<B>(response: &Response<B>) -> Option<Duration> {
    if response.status() != StatusCode::TOO_MANY_REQUESTS {
        return None;
    }
    let seconds = response
        .headers()
        .get(header::RETRY_AFTER)?
        .to_str()
        .ok()?
        .parse()
        .ok()?;
    Some(Duration::from_secs(seconds).min(MAX_RETRY_AFTER))
}
