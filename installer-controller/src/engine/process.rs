//! The life of the process: probes, watches, the lease, the workers, and a clean end.

use std::collections::HashMap;
use std::sync::Arc;

use axum::http::{StatusCode, header};
use axum::routing::get;
use futures::StreamExt;
use installer_api::client::{self, Api, CONCURRENCY, Gate};
use installer_api::signal::termination;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, JoinError, JoinSet};

use super::cache::{Cache, Feed, State};
use super::metrics::Metrics;
use super::worker::{Engine, Worker};
use super::{Controller, Error, Leading, Operator, Task, feeds};
use crate::PROGRAM;
use crate::election::{Election, Fence, Identity, Timings};

/// Events beyond this many that wait to be stored are only logged.
const EVENT_QUEUE: usize = 1024;

type Tasks = JoinSet<Result<(), String>>;

pub async fn run<O: Operator>(
    Controller { operator, options, singleton, hooks, tasks }: Controller<O>,
) -> Result<(), Error> {
    let stopped = termination().map_err(|error| Error::Setup("handle signals".into(), error))?;
    // Before the lease, so that a taken port never costs a hand-over.
    let listener = match options.listen {
        Some(address) => Some(TcpListener::bind(address).await.map_err(|error| Error::Listen(address, error))?),
        None => None,
    };
    let config = client::config(options.kubeconfig.as_deref()).await?;
    let (home, served) = match options.namespace.first() {
        Some(first) => (first.clone(), options.namespace.clone()),
        None => (config.default_namespace.clone(), vec![config.default_namespace.clone()]),
    };
    let (fence, (metrics, registry)) = (Fence::default(), Metrics::new());
    let lease_api = Api::gated(config.clone(), PROGRAM, gate(&metrics, None))?;
    let api = Api::gated(config, PROGRAM, gate(&metrics, Some(fence.clone())))?;
    let identity = Identity::new(options.pod_uid.as_deref().zip(options.lock_dir.as_deref()));
    let identity = identity.map_err(|error| Error::Setup("use --lock-dir".into(), error))?;
    let kind = operator.resource();
    let lease = options.lease_name.clone().unwrap_or_else(|| format!("{}-controller-lock", kind.kind.to_lowercase()));
    let timings = options.lease_timings.unwrap_or(Timings::DEFAULT);
    let mut election = Election::new(&lease_api, &home, &lease, identity, timings, fence.clone());

    let (cache, mut background, mut work) = (Cache::default(), Tasks::new(), Tasks::new());
    let (resource_feeds, namespaces) = match &singleton {
        Some((_, namespace)) => (vec![Feed::Resources(None)], vec![namespace.clone()]),
        None => (served.iter().map(|namespace| Feed::Resources(Some(namespace.clone()))).collect(), served),
    };
    for feed in namespaces.iter().flat_map(|namespace| Feed::for_pod_in(namespace)).chain(resource_feeds) {
        if cache.lock().feeds.insert(feed.clone(), State::Listing).is_none() {
            let fill =
                feeds::run(api.clone(), cache.clone(), feed, kind.clone(), singleton.clone().map(|(name, _)| name));
            background.spawn(async move {
                fill.await;
                Err("a watch ended".into())
            });
        }
    }
    if let Some(listener) = listener {
        background.spawn(serve(listener, cache.clone(), registry));
    }
    let (events, queue) = mpsc::channel(EVENT_QUEUE);
    let outlooks = (!tasks.is_empty()).then(watch::Sender::default);
    let engine = Arc::new(Engine { operator, options, kind, hooks, api, cache, metrics, events, outlooks });
    tracing::info!("serving {} in {}; waiting for the lease {home}/{lease}", engine.kind.plural, namespaces.join(", "));

    let outcome = tokio::select! {
        () = stopped => Ok(()),
        () = election.campaign() => Err(Error::LeaseLost),
        Some(ended) = background.join_next() => Err(failure(ended)),
        error = lead(&engine, &fence, tasks, queue, &mut work) => Err(error),
    };
    work.shutdown().await;
    election.release().await;
    outcome
}

/// Counts requests and, with a fence, refuses each write made without the lease.
fn gate(metrics: &Metrics, fence: Option<Fence>) -> Gate {
    let requests = metrics.requests.clone();
    Arc::new(move |method| {
        if method != http::Method::GET && fence.as_ref().is_some_and(|fence| !fence.is_open()) {
            return Err("this process does not hold the lease");
        }
        requests.get_or_create(&vec![("method", method.to_string())]).inc();
        Ok(())
    })
}

fn failure(ended: Result<Result<(), String>, JoinError>) -> Error {
    Error::Task(
        ended.map_or_else(|panic| panic.to_string(), |outcome| outcome.err().unwrap_or_else(|| "it ended".into())),
    )
}

/// Once the lease is won, keeps one worker running for each resource. Returns when anything fails.
async fn lead<O: Operator>(
    engine: &Arc<Engine<O>>,
    fence: &Fence,
    tasks: Vec<Task<O::Spec>>,
    mut queue: mpsc::Receiver<super::worker::Posting>,
    work: &mut Tasks,
) -> Error {
    fence.opened().await;
    engine.metrics.leader.set(1);
    let api = engine.api.clone();
    work.spawn(async move {
        let postings = futures::stream::poll_fn(move |context| queue.poll_recv(context));
        let api = &api;
        postings
            .for_each_concurrent(
                CONCURRENCY / 2,
                |(about, event)| async move { event.post(api, &about, PROGRAM).await },
            )
            .await;
        Ok(())
    });
    let mut roster = engine.cache.roster.subscribe();
    let (mut workers, mut tasks) = (HashMap::new(), Some(tasks));
    loop {
        let is_listed = staff(engine, &mut workers, work);
        // A task may take a resource that it does not see for one that was deleted.
        if let Some(outlooks) = engine.outlooks.as_ref().filter(|_| is_listed) {
            for task in tasks.take().into_iter().flatten() {
                work.spawn(task(Leading {
                    api: engine.api.clone(),
                    outlooks: outlooks.subscribe(),
                    cache: engine.cache.clone(),
                }));
            }
        }
        tokio::select! {
            _ = roster.changed() => {}
            Some(ended) = work.join_next() => match ended {
                Ok(Ok(())) => {}
                Err(error) if error.is_cancelled() => {}
                failed => return failure(failed),
            },
        }
    }
}

/// Starts and stops workers to match the resources. Says whether those have all been listed.
fn staff<O: Operator>(
    engine: &Arc<Engine<O>>,
    workers: &mut HashMap<String, (Option<String>, AbortHandle)>,
    work: &mut Tasks,
) -> bool {
    let world = &mut *engine.cache.lock();
    workers.retain(|key, (uid, worker)| {
        let is_same = world.resources.get(key).is_some_and(|resource| resource.metadata.uid == *uid);
        if !is_same {
            worker.abort();
            world.interests.remove(key);
            engine.outlooks.iter().for_each(|outlooks| outlooks.send_modify(|outlooks| drop(outlooks.remove(key))));
        }
        is_same
    });
    for (key, resource) in &world.resources {
        if !workers.contains_key(key) {
            let wake = world.interests.entry(key.clone()).or_default().wake.clone();
            engine
                .outlooks
                .iter()
                .for_each(|outlooks| outlooks.send_modify(|outlooks| drop(outlooks.insert(key.clone(), None))));
            let worker = work.spawn(Worker::new(engine.clone(), key.clone()).run(wake));
            workers.insert(key.clone(), (resource.metadata.uid.clone(), worker));
        }
    }
    world.feeds.keys().filter(|feed| matches!(feed, Feed::Resources(_))).all(|feed| world.has_seen(feed, 0))
}

/// Neither probe depends on the lease: a standby is live, and ready once its caches are full.
async fn serve(listener: TcpListener, cache: Cache, registry: Registry) -> Result<(), String> {
    let registry = Arc::new(registry);
    let ready = move || async move {
        let waiting = |state: &State| match state {
            State::Listing => Some("still listing".to_owned()),
            State::Failed(error) => Some(error.to_string()),
            State::Live(_) => None,
        };
        cache
            .lock()
            .feeds
            .values()
            .find_map(waiting)
            .map_or((StatusCode::OK, "ok".into()), |why| (StatusCode::SERVICE_UNAVAILABLE, why))
    };
    let metrics = move || async move {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).ok();
        ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
    };
    let routes = axum::Router::new()
        .route("/healthz", get(|| async { "ok" }))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics));
    axum::serve(listener, routes).await.map_err(|error| format!("the probe server failed: {error}"))
}
