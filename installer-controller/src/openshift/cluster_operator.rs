//! Keeping the ClusterOperator up to date.

use std::borrow::Cow;
use std::time::{Duration, Instant};

use chrono::Utc;
use installer_api::client::{Api, ApiError, Collection, Retry, object_reference};
use kube::core::{ApiResource, ClusterResourceScope, ObjectMeta, TypeMeta};
use kube::runtime::watcher::Config;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::cluster_operator_status::{ClusterOperatorStatus, ROLLED_OUT, Release, inertia_ends};
use super::spec::Spec;
use super::watched::{ResourceState, Watched, next_change};
use crate::{Event, Leading, RolloutSnapshot};

/// During an update the lease can return to the old release. Once that has led for this long, it is a rollback.
const ROLLBACK: Duration = Duration::from_mins(10);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct ClusterOperator {
    #[serde(flatten)]
    types: TypeMeta,
    metadata: ObjectMeta,
    spec: Map<String, Value>,
    #[serde(skip_serializing)]
    status: ClusterOperatorStatus,
}

impl kube::Resource for ClusterOperator {
    type DynamicType = ();
    type Scope = ClusterResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "ClusterOperator".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        "config.openshift.io".into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "clusteroperators".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

pub struct StatusSyncer {
    release: Release,
    /// The operator's own namespace, which gets the events.
    namespace: String,
    stored: Watched<ClusterOperator>,
}

impl StatusSyncer {
    pub fn new(api: &Api, release: Release, namespace: String) -> Self {
        let only_ours = Config::default().fields(&format!("metadata.name={}", release.operand));
        Self {
            stored: Watched::start(kube::Api::all(api.client()), only_ours),
            release,
            namespace,
        }
    }

    pub async fn run(mut self, mut leading: Leading<Spec>) -> Result<(), String> {
        let mut retry = Retry::up_to(Duration::from_secs(30));
        let leading_since = Instant::now();
        loop {
            let resource = ResourceState::read(&mut leading);
            let until_rollback = ROLLBACK.checked_sub(leading_since.elapsed());
            let outcome = match self.stored.read() {
                Some(stored) => {
                    self.sync(
                        &leading.api,
                        stored.first().map(AsRef::as_ref),
                        resource,
                        until_rollback.is_none(),
                    )
                    .await
                }
                None => Ok(None),
            };
            let delay = match outcome {
                Ok(delay) => {
                    retry.reset();
                    delay
                }
                Err(error) => {
                    if !error.is_conflict() {
                        self.record(
                            &leading.api,
                            Event::warning("StatusFailed", error.to_string()),
                        )
                        .await;
                    }
                    Some(retry.delay())
                }
            };
            let delay = [delay, until_rollback].into_iter().flatten().min();
            next_change(&mut leading, &mut [&mut self.stored.is_live], delay).await;
        }
    }

    /// Returns when to sync again if nothing changes.
    async fn sync(
        &self,
        api: &Api,
        stored: Option<&ClusterOperator>,
        resource: ResourceState,
        is_rollback: bool,
    ) -> Result<Option<Duration>, ApiError> {
        let name = &self.release.operand;
        match (stored, resource) {
            (Some(stored), ResourceState::Planned(snapshot)) => {
                return self.update(api, stored, &snapshot, is_rollback).await;
            }
            (Some(stored), ResourceState::Deleted) => {
                collection(api)
                    .delete(name, stored.metadata.uid.as_deref())
                    .await?;
            }
            (None, ResourceState::Planned(_)) => {
                let object = ClusterOperator {
                    types: TypeMeta::resource::<ClusterOperator>(),
                    metadata: ObjectMeta {
                        name: Some(name.clone()),
                        ..ObjectMeta::default()
                    },
                    ..ClusterOperator::default()
                };
                collection(api).create(&object).await?;
            }
            (_, ResourceState::NotPlanned) | (None, ResourceState::Deleted) => {}
        }
        Ok(None)
    }

    async fn update(
        &self,
        api: &Api,
        stored: &ClusterOperator,
        snapshot: &RolloutSnapshot<Spec>,
        is_rollback: bool,
    ) -> Result<Option<Duration>, ApiError> {
        let now = Utc::now();
        let earlier = &stored.status;
        let status = earlier.next(&self.release, snapshot, is_rollback, now);
        if status.conditions != earlier.conditions
            || status.versions != earlier.versions
            || status.related_objects != earlier.related_objects
        {
            let patch = json!({ "metadata": { "resourceVersion": stored.metadata.resource_version }, "status": status });
            collection(api)
                .merge_status(&self.release.operand, &Default::default(), &patch)
                .await?;
            self.record_changes(api, earlier, &status).await;
        }
        let inertia_ends = snapshot.status.conditions.iter().filter_map(inertia_ends);
        Ok(inertia_ends
            .filter_map(|end| (end - now).to_std().ok())
            .min())
    }

    async fn record_changes(
        &self,
        api: &Api,
        earlier: &ClusterOperatorStatus,
        status: &ClusterOperatorStatus,
    ) {
        let summary = |status: &ClusterOperatorStatus| {
            let conditions = status
                .conditions
                .iter()
                .map(|condition| format!("{}={}", condition.kind, condition.status));
            conditions.collect::<Vec<_>>().join(", ")
        };
        if summary(earlier) != summary(status) {
            self.record(api, Event::normal("OperatorStatusChanged", summary(status)))
                .await;
        }
        if let Some(version) = status.version(ROLLED_OUT)
            && earlier.version(ROLLED_OUT) != Some(version)
        {
            self.record(
                api,
                Event::normal(
                    "OperatorVersionChanged",
                    format!("every node runs {version}"),
                ),
            )
            .await;
        }
    }

    async fn record(&self, api: &Api, event: Event) {
        event.log();
        let object = object_reference("Namespace", &self.namespace, &self.namespace, None);
        api.record_event(&event, &object, crate::BINARY).await;
    }
}

fn collection(api: &Api) -> Collection<ClusterOperator> {
    api.collection(&ApiResource::erase::<ClusterOperator>(&()), None)
}
