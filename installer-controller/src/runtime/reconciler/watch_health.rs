//! What a reconciler does about watches and reads that fail.

use std::time::Duration;

use installer_api::client::ApiError;
use installer_api::manifest::InputKind;

use crate::plan::{DegradedCause, Timers, WatchGap};
use crate::runtime::cache::{Store, Watch, WatchState};

/// How long a failure that prevents planning is ignored. After an API outage, all watches are back sooner.
const REPORT_AFTER: Duration = Duration::from_secs(30);

/// Whether a plan can be made from the cache.
#[derive(Debug, PartialEq)]
pub enum CacheState {
    /// It can. These are the failing watches of inputs, whose objects are polled meanwhile.
    Usable { errors: Vec<DegradedCause> },
    /// A watch is listing, or has failed in a way that may pass.
    Waiting { recheck_after: Option<Duration> },
    /// An admin has to fix this.
    Unusable(DegradedCause),
}

#[derive(Default)]
pub struct WatchHealth {
    /// How many times the watches of nodes and of pods had listed at the last check.
    node_lists: u64,
    pod_lists: u64,
    watch_failing_since: Option<Duration>,
    request_failing_since: Option<Duration>,
}

impl WatchHealth {
    /// Checks the watches for the static pod's namespace and the resource's. After a gap in one, it restarts
    /// the timers that depend on it.
    pub fn check(
        &mut self,
        store: &Store,
        namespaces: (&str, Option<&str>),
        timers: &mut Timers,
        now: Duration,
    ) -> CacheState {
        let (pod_namespace, resource_namespace) = namespaces;
        let failing_since = self.watch_failing_since.take().unwrap_or(now);
        let state_of = |watch: &Watch| store.watches.get(watch).map(|status| &status.state);
        let pods = Watch::Pods(pod_namespace.into());
        // Without these three, nothing is known about the rollout.
        for watch in [
            &Watch::Resources(resource_namespace.map(str::to_owned)),
            &Watch::Nodes,
            &pods,
        ] {
            match state_of(watch) {
                Some(WatchState::Live(_)) => {}
                Some(WatchState::Failed(error)) if error.is_forbidden() => {
                    return CacheState::Unusable(watch_failed(error));
                }
                // The resources' watch is live, so this is no outage of the API server.
                Some(WatchState::Failed(error)) if !matches!(watch, Watch::Resources(_)) => {
                    self.watch_failing_since = Some(failing_since);
                    if now >= failing_since + REPORT_AFTER {
                        return CacheState::Unusable(watch_failed(error));
                    }
                    return CacheState::Waiting {
                        recheck_after: Some(failing_since + REPORT_AFTER - now),
                    };
                }
                Some(_) => {
                    return CacheState::Waiting {
                        recheck_after: None,
                    };
                }
                None => {
                    let message =
                        format!("this controller does not serve the namespace {pod_namespace}");
                    return CacheState::Unusable(DegradedCause::InvalidSpec(message));
                }
            }
        }

        let mut errors = Vec::new();
        for kind in [InputKind::ConfigMap, InputKind::Secret] {
            match state_of(&Watch::Inputs(pod_namespace.into(), kind)) {
                Some(WatchState::Listing) => {
                    return CacheState::Waiting {
                        recheck_after: None,
                    };
                }
                Some(WatchState::Failed(error)) => errors.push(watch_failed(error)),
                Some(WatchState::Live(_)) | None => {}
            }
        }
        if self.node_lists != store.lists(&Watch::Nodes) {
            self.node_lists = store.lists(&Watch::Nodes);
            timers.restart_after(WatchGap::Nodes);
        }
        if self.pod_lists != store.lists(&pods) {
            self.pod_lists = store.lists(&pods);
            timers.restart_after(WatchGap::Pods);
        }
        CacheState::Usable { errors }
    }

    /// Takes in how a reconcile ended, and returns its error if that belongs in the status.
    pub fn lasting_error(
        &mut self,
        error: Option<&ApiError>,
        now: Duration,
    ) -> Option<DegradedCause> {
        let failing_since = self.request_failing_since.take().unwrap_or(now);
        let error = error.filter(|error| !error.is_conflict())?;
        self.request_failing_since = Some(failing_since);
        // With no answer from the API server, there is nowhere to report to.
        let has_lasted = error.code().is_some() && now >= failing_since + REPORT_AFTER;
        (error.is_forbidden() || has_lasted).then(|| error.clone().into())
    }
}

fn watch_failed(error: &ApiError) -> DegradedCause {
    if error.is_forbidden() {
        DegradedCause::Forbidden(error.to_string())
    } else {
        DegradedCause::WatchFailed(error.to_string())
    }
}

#[cfg(test)]
mod tests {

    use std::sync::Arc;

    use installer_api::client::ApiFailure;

    use super::*;
    use crate::runtime::cache::WatchStatus;

    fn error(code: u16) -> ApiError {
        let status = kube::core::Status::failure("no", "").with_code(code);
        ApiError {
            request: "WATCH things".into(),
            source: ApiFailure::Status(Arc::new(status)),
        }
    }

    /// Every watch of the namespace `demo` is live, except that `failing` has failed with `code`.
    fn store(failing: &Watch, code: u16) -> Store {
        let mut store = Store::default();
        let inputs = |kind| Watch::Inputs("demo".into(), kind);
        let resources = Watch::Resources(Some("demo".into()));
        for watch in [
            Watch::Nodes,
            resources,
            Watch::Pods("demo".into()),
            inputs(InputKind::ConfigMap),
            inputs(InputKind::Secret),
        ] {
            store.watches.insert(
                watch,
                WatchStatus {
                    state: WatchState::Live(1),
                    lists: 1,
                },
            );
        }
        store.watches.insert(
            failing.clone(),
            WatchStatus {
                state: WatchState::Failed(error(code)),
                lists: 9,
            },
        );
        store
    }

    fn check(health: &mut WatchHealth, store: &Store, seconds: u64) -> CacheState {
        health.check(
            store,
            ("demo", Some("demo")),
            &mut Timers::default(),
            Duration::from_secs(seconds),
        )
    }

    #[test]
    fn a_failing_watch_of_secrets_is_named_and_does_not_stop_planning() {
        let store = store(&Watch::Inputs("demo".into(), InputKind::Secret), 500);
        let errors = vec![DegradedCause::WatchFailed("WATCH things: no".into())];
        assert_eq!(
            check(&mut WatchHealth::default(), &store, 0),
            CacheState::Usable { errors }
        );
    }

    #[test]
    fn another_namespaces_watch_does_not_matter() {
        let mut health = WatchHealth::default();
        assert_eq!(
            check(&mut health, &store(&Watch::Pods("other".into()), 403), 0),
            CacheState::Usable { errors: Vec::new() }
        );
        assert_eq!((health.node_lists, health.pod_lists), (1, 1));
    }

    #[test]
    fn a_failing_watch_of_pods_stops_planning_and_is_reported_once_it_has_lasted() {
        let mut health = WatchHealth::default();
        let failing = store(&Watch::Pods("demo".into()), 500);
        assert_eq!(
            check(&mut health, &failing, 100),
            CacheState::Waiting {
                recheck_after: Some(REPORT_AFTER)
            }
        );
        assert!(matches!(
            check(&mut health, &failing, 130),
            CacheState::Unusable(DegradedCause::WatchFailed(_))
        ));

        let forbidden = store(&Watch::Nodes, 403);
        assert!(matches!(
            check(&mut WatchHealth::default(), &forbidden, 0),
            CacheState::Unusable(DegradedCause::Forbidden(_))
        ));
    }

    #[test]
    fn a_failing_request_is_reported_once_it_has_lasted_and_a_conflict_never() {
        let reported = |codes: [u16; 2]| {
            let mut health = WatchHealth::default();
            [0, 1].map(|index| {
                health
                    .lasting_error(Some(&error(codes[index])), REPORT_AFTER * index as u32)
                    .is_some()
            })
        };
        assert_eq!(
            [[500, 500], [409, 500], [409, 409], [403, 403]].map(reported),
            [[false, true], [false; 2], [false; 2], [true; 2]]
        );
    }
}
