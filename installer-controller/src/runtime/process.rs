//! The life of the process: probes, watches, the lease, the reconcilers, and a clean end.

use std::collections::HashMap;
use std::sync::Arc;

use futures::StreamExt;
use installer_api::client::signal::termination;
use installer_api::client::{self, Api, CONCURRENCY, RequestFilter};
use installer_api::manifest::InputKind;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, JoinSet};

use super::cache::{Cache, Watch, WatchStatus};
use super::leading::Task;
use super::metrics::Metrics;
use super::reconciler::{QueuedEvent, Reconciler, Shared};
use super::{Controller, Error, Leading, Operator, probes, watches};
use crate::BINARY;
use crate::election::{Election, Fence, Identity, Timings};

/// When more events than this wait to be stored, the rest are only logged.
const EVENT_QUEUE: usize = 1024;

type Tasks = JoinSet<Result<(), Error>>;

pub async fn run<O: Operator>(controller: Controller<O>) -> Result<(), Error> {
    let Controller {
        operator,
        options,
        cluster_scoped,
        hooks,
        tasks,
    } = controller;
    let stopped = termination().map_err(Error::Signals)?;
    // The port is opened before the lease is sought, so that a taken port never costs a hand-over.
    let listener = match options.listen {
        Some(address) => Some(
            TcpListener::bind(address)
                .await
                .map_err(|error| Error::Listen(address, error))?,
        ),
        None => None,
    };
    let config = client::config(options.kubeconfig.as_deref()).await?;
    let lease_namespace = options
        .namespace
        .first()
        .unwrap_or(&config.default_namespace)
        .clone();
    let namespaces = match &cluster_scoped {
        Some(resource) => vec![resource.pod_namespace.clone()],
        None if options.namespace.is_empty() => vec![lease_namespace.clone()],
        None => options.namespace.clone(),
    };

    let fence = Fence::default();
    let (metrics, registry) = Metrics::new();
    let lease_api = Api::with_filter(config.clone(), BINARY, request_filter(&metrics, None))?;
    let api = Api::with_filter(
        config,
        BINARY,
        request_filter(&metrics, Some(fence.clone())),
    )?;
    let identity = Identity::new(options.pod_uid.as_deref().zip(options.lock_dir.as_deref()))
        .map_err(Error::LockDir)?;
    let kind = operator.resource();
    let lease = options
        .lease_name
        .clone()
        .unwrap_or_else(|| format!("{}-controller-lock", kind.kind.to_lowercase()));
    let timings = options.lease_timings.unwrap_or(Timings::DEFAULT);
    let mut election = Election::new(
        &lease_api,
        &lease_namespace,
        &lease,
        identity,
        timings,
        fence.clone(),
    );

    let cache = Cache::default();
    let mut background = Tasks::new();
    let (only_name, operand_namespace) = cluster_scoped
        .map(|resource| (resource.name, resource.pod_namespace))
        .unzip();
    for watch in watches_for(&namespaces, only_name.is_some()) {
        if cache
            .lock()
            .watches
            .insert(watch.clone(), WatchStatus::default())
            .is_none()
        {
            let fill = watches::run(
                api.clone(),
                cache.clone(),
                watch,
                kind.clone(),
                only_name.clone(),
            );
            background.spawn(async move {
                fill.await;
                Ok(())
            });
        }
    }
    if let Some(listener) = listener {
        background.spawn(probes::serve(listener, cache.clone(), registry));
    }
    tracing::info!(
        "serving {} in {}; waiting for the lease {lease_namespace}/{lease}",
        kind.plural,
        namespaces.join(", ")
    );

    let (events, event_queue) = mpsc::channel(EVENT_QUEUE);
    let snapshots = (!tasks.is_empty()).then(watch::Sender::default);
    let shared = Arc::new(Shared {
        operator,
        options,
        kind,
        operand_namespace,
        lease: format!("{lease_namespace}/{lease}"),
        hooks,
        api,
        cache,
        metrics,
        events,
        snapshots,
    });
    let mut work = Tasks::new();
    let outcome = tokio::select! {
        () = stopped => Ok(()),
        () = election.campaign() => Err(Error::LeaseLost),
        error = first_failure(&mut background) => Err(error),
        error = lead(&shared, &fence, tasks, event_queue, &mut work) => Err(error),
    };
    work.shutdown().await;
    election.release().await;
    outcome
}

fn watches_for(namespaces: &[String], is_cluster_scoped: bool) -> Vec<Watch> {
    let mut watches = vec![Watch::Nodes];
    for namespace in namespaces {
        watches.extend([
            Watch::Resources(if is_cluster_scoped {
                None
            } else {
                Some(namespace.clone())
            }),
            Watch::Pods(namespace.clone()),
            Watch::Inputs(namespace.clone(), InputKind::ConfigMap),
            Watch::Inputs(namespace.clone(), InputKind::Secret),
        ]);
    }
    watches
}

/// Counts requests. With a fence, it also refuses each write that is made without the lease.
fn request_filter(metrics: &Metrics, fence: Option<Fence>) -> RequestFilter {
    let requests = metrics.requests.clone();
    Arc::new(move |method| {
        if method != http::Method::GET && fence.as_ref().is_some_and(|fence| !fence.is_open()) {
            return Err("this process does not hold the lease".into());
        }
        requests
            .get_or_create(&vec![("method", method.to_string())])
            .inc();
        Ok(())
    })
}

/// Waits for one of `tasks` to fail or panic.
async fn first_failure(tasks: &mut Tasks) -> Error {
    while let Some(ended) = tasks.join_next().await {
        match ended {
            Ok(Ok(())) => {}
            Ok(Err(error)) => return error,
            Err(error) if error.is_cancelled() => {}
            Err(error) => return Error::TaskPanicked(error),
        }
    }
    std::future::pending().await
}

/// Once the lease is won, keeps one reconciler running for each resource. Returns when anything fails.
async fn lead<O: Operator>(
    shared: &Arc<Shared<O>>,
    fence: &Fence,
    mut tasks: Vec<Task<O::Spec>>,
    event_queue: mpsc::Receiver<QueuedEvent>,
    work: &mut Tasks,
) -> Error {
    fence.opened().await;
    shared.metrics.leader.set(1);
    work.spawn(record_events(shared.api.clone(), event_queue));
    let mut resource_events = shared.cache.resource_event.subscribe();
    let mut reconcilers = HashMap::new();
    loop {
        // A task would take a resource that has not been listed yet for one that was deleted.
        let is_listed = are_resources_listed(&shared.cache);
        sync_reconcilers(shared, &mut reconcilers, work);
        if is_listed && let Some(snapshots) = &shared.snapshots {
            for task in tasks.drain(..) {
                let task = task(Leading {
                    api: shared.api.clone(),
                    snapshots: snapshots.subscribe(),
                    cache: shared.cache.clone(),
                });
                work.spawn(async move {
                    task.await
                        .map_err(|message| Error::TaskFailed(message.into()))
                });
            }
        }
        tokio::select! {
            _ = resource_events.changed() => {}
            error = first_failure(work) => return error,
        }
    }
}

async fn record_events(api: Api, mut queue: mpsc::Receiver<QueuedEvent>) -> Result<(), Error> {
    let api = &api;
    futures::stream::poll_fn(move |context| queue.poll_recv(context))
        .for_each_concurrent(CONCURRENCY / 2, |(object, event)| async move {
            api.record_event(&event, &object, BINARY).await
        })
        .await;
    Ok(())
}

fn are_resources_listed(cache: &Cache) -> bool {
    let store = cache.lock();
    let mut resource_watches = store
        .watches
        .keys()
        .filter(|watch| matches!(watch, Watch::Resources(_)));
    resource_watches.all(|watch| store.live_version(watch).is_some())
}

struct RunningReconciler {
    resource_uid: Option<String>,
    task: AbortHandle,
}

/// Starts and stops reconcilers to match the resources.
fn sync_reconcilers<O: Operator>(
    shared: &Arc<Shared<O>>,
    running: &mut HashMap<String, RunningReconciler>,
    work: &mut Tasks,
) {
    let store = &mut *shared.cache.lock();
    let is_obsolete = |key: &String, reconciler: &mut RunningReconciler| {
        store
            .resources
            .get(key)
            .is_none_or(|resource| resource.metadata.uid != reconciler.resource_uid)
    };
    for (key, reconciler) in running.extract_if(is_obsolete) {
        reconciler.task.abort();
        store.subscriptions.remove(&key);
        if let Some(snapshots) = &shared.snapshots {
            snapshots.send_modify(|snapshots| drop(snapshots.remove(&key)));
        }
    }
    for (key, resource) in &store.resources {
        if running.contains_key(key) {
            continue;
        }
        if let Some(snapshots) = &shared.snapshots {
            snapshots.send_modify(|snapshots| drop(snapshots.insert(key.clone(), None)));
        }
        let wake = store
            .subscriptions
            .entry(key.clone())
            .or_default()
            .wake
            .clone();
        let task = work.spawn(Reconciler::new(shared.clone(), key.clone()).run(wake));
        running.insert(
            key.clone(),
            RunningReconciler {
                resource_uid: resource.metadata.uid.clone(),
                task,
            },
        );
    }
}
