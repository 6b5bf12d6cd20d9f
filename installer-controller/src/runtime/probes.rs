//! `/healthz`, `/readyz` and `/metrics`.
//!
//! Neither probe depends on the lease. A standby is live, and is ready once its caches are full.

use std::sync::Arc;

use axum::http::{StatusCode, header};
use axum::routing::get;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;

use super::Error;
use super::cache::{Cache, WatchState};

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub async fn serve(listener: TcpListener, cache: Cache, registry: Registry) -> Result<(), Error> {
    let registry = Arc::new(registry);
    let metrics = move || async move {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).ok();
        ([(header::CONTENT_TYPE, OPENMETRICS)], text)
    };
    let routes = axum::Router::new()
        .route("/healthz", get(|| async { "ok" }))
        .route("/readyz", get(move || async move { readiness(&cache) }))
        .route("/metrics", get(metrics));
    axum::serve(listener, routes).await.map_err(Error::Serve)
}

fn readiness(cache: &Cache) -> (StatusCode, String) {
    for watch in cache.lock().watches.values() {
        match &watch.state {
            WatchState::Listing => {
                return (StatusCode::SERVICE_UNAVAILABLE, "still listing".into());
            }
            WatchState::Failed(error) => {
                return (StatusCode::SERVICE_UNAVAILABLE, error.to_string());
            }
            WatchState::Live(_) => {}
        }
    }
    (StatusCode::OK, "ok".into())
}
