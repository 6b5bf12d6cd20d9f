//! A proxy in front of the API server, for giving one client a bad connection.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use futures::StreamExt;
use http::StatusCode;
use tokio::time::Instant;

use crate::cluster::Cluster;
use crate::kube::{Kube, RUNTIME};

#[derive(Default)]
pub struct Faults {
    /// Requests are refused, and watches end at their next event.
    pub down: bool,
    /// This many more requests get no reply.
    pub stall: usize,
    /// Requests whose method and path hold this text get no reply.
    pub stall_matching: Option<String>,
    /// Watch events arrive this late.
    pub watch_delay: Duration,
    /// Every request so far, as `METHOD path`.
    pub seen: Vec<String>,
}

pub struct Proxy {
    pub kubeconfig: PathBuf,
    faults: Arc<Mutex<Faults>>,
    server: tokio::task::JoinHandle<()>,
}

impl Proxy {
    /// Its clients have the rights of `upstream`.
    pub fn start(cluster: &Cluster, upstream: &Path) -> Self {
        let listener = RUNTIME
            .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
            .unwrap();
        let address = listener.local_addr().unwrap();
        let kubeconfig = cluster.dir.join(format!("proxy-{}.conf", address.port()));
        cluster.control_plane.write_kubeconfig(
            &kubeconfig,
            &format!("http://{address}"),
            "none",
            "default",
        );
        let (faults, client) = (
            Arc::<Mutex<Faults>>::default(),
            Kube::new(upstream).0.client(),
        );
        let shared = faults.clone();
        let routes = axum::Router::new().fallback(move |request| forward(client, shared, request));
        Self {
            kubeconfig,
            faults,
            server: RUNTIME.spawn(async { axum::serve(listener, routes).await.unwrap() }),
        }
    }

    pub fn faults(&self) -> std::sync::MutexGuard<'_, Faults> {
        self.faults.lock().unwrap()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.server.abort();
    }
}

async fn forward(client: kube::Client, faults: Arc<Mutex<Faults>>, request: Request) -> Response {
    let line = format!("{} {}", request.method(), request.uri());
    let (is_down, is_stalled) = {
        let faults = &mut *faults.lock().unwrap();
        let is_stalled = faults.stall > 0
            || faults
                .stall_matching
                .as_ref()
                .is_some_and(|text| line.contains(text));
        faults.stall = faults.stall.saturating_sub(1);
        faults.seen.push(line.clone());
        (faults.down, is_stalled)
    };
    if is_stalled {
        std::future::pending::<()>().await;
    }
    let (mut head, body) = request.into_parts();
    head.headers.remove(http::header::AUTHORIZATION);
    head.headers.remove(http::header::HOST);
    let body = axum::body::to_bytes(body, usize::MAX)
        .await
        .unwrap_or_default();
    let reply = if is_down {
        None
    } else {
        client
            .send(http::Request::from_parts(head, body.into()))
            .await
            .ok()
    };
    let Some(reply) = reply else {
        return StatusCode::SERVICE_UNAVAILABLE.into_response();
    };
    let (head, body) = reply.into_parts();
    if !line.contains("watch=true") {
        return Response::from_parts(head, Body::new(body));
    }
    // Many are read ahead, so that each is late by the delay and not by the sum of them.
    let delayed = Body::new(body).into_data_stream().map(move |chunk| {
        let faults = faults.lock().unwrap();
        let (due, is_down) = (Instant::now() + faults.watch_delay, faults.down);
        async move {
            tokio::time::sleep_until(due).await;
            if is_down {
                Err(axum::Error::new("the proxy is down"))
            } else {
                chunk
            }
        }
    });
    Response::from_parts(head, Body::from_stream(delayed.buffered(10_000)))
}
