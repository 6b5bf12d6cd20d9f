//! Carrying out a plan's actions.

use futures::{StreamExt, stream};
use installer_api::client::{ApiError, CONCURRENCY, core_path};
use installer_api::event::Event;
use installer_api::input::Kind;
use installer_api::names::{FINALIZER, annotation};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{Subject, Worker};
use crate::engine::cache::{Feed, version};
use crate::engine::cut::{self, Cutter};
use crate::engine::pods::PodMaker;
use crate::engine::wire::Written;
use crate::engine::{Operator, access};
use crate::plan::{Action, Cut, Latest, Next, Plan, Problem};

impl<O: Operator> Worker<O> {
    /// What a template's objects belong to. In library-go's layout they outlive the resource.
    fn owners(&self, Subject { resource, desired }: &Subject<O::Spec>) -> Value {
        let (kind, metadata) = (&self.engine.kind, &resource.metadata);
        let owner =
            json!({ "apiVersion": kind.api_version, "kind": kind.kind, "name": metadata.name, "uid": metadata.uid });
        desired.is_template().then_some(owner).into_iter().collect()
    }

    /// Cuts a revision. The error is what to plan with instead.
    pub(super) async fn cut(&mut self, subject: &Subject<O::Spec>, cut: &Cut, node: &str) -> Result<(), Next> {
        let (api, desired) = (&self.engine.api, &subject.desired);
        self.ask(self.engine.hooks.before_cut.as_ref(), subject, ()).await.map_err(Next::Deferred)?;
        cut::dry_run(api, desired, cut, node).await.map_err(Next::Refused)?;
        let done = Cutter { api, desired, cut, owners: self.owners(subject) }.write().await.map_err(Next::Refused)?;
        self.unseen.push((Feed::Inputs(desired.namespace.clone(), Kind::ConfigMap), version(&done.marker)));
        if !done.copies.is_empty() {
            self.record(
                subject,
                Event::normal("RevisionTriggered", format!("cut revision {}: {}", cut.number, cut.reason)),
            );
        }
        let world = self.engine.cache.lock();
        done.copies.into_iter().for_each(|(key, content)| self.store.insert(&world, &desired.namespace, key, content));
        Ok(())
    }

    /// Holds the resource back from deletion for as long as it has pods to remove. Says whether it wrote.
    pub(super) async fn update_finalizer(
        &self,
        Subject { resource, desired }: &Subject<O::Spec>,
        plan: &Plan,
    ) -> Result<bool, ApiError> {
        let metadata = &resource.metadata;
        let mut finalizers = metadata.finalizers.clone().unwrap_or_default();
        let is_held = finalizers.iter().any(|finalizer| finalizer == FINALIZER);
        let must_hold = match metadata.deletion_timestamp {
            None => desired.policy.uninstall,
            Some(_) => is_held && !(plan.status.node_statuses.is_empty() && plan.actions.is_empty()),
        };
        if is_held == must_hold {
            return Ok(false);
        }
        finalizers.retain(|finalizer| finalizer != FINALIZER);
        finalizers.extend(must_hold.then(|| FINALIZER.to_owned()));
        let patch = json!({ "metadata": { "resourceVersion": metadata.resource_version, "finalizers": finalizers } });
        self.engine.api.merge::<IgnoredAny>(&self.path(metadata), &patch).await.map(|_| true)
    }

    /// Gives what went wrong. The next plan asks again for whatever is still needed.
    pub(super) async fn act(
        &mut self,
        subject: &Subject<O::Spec>,
        actions: &[Action],
        latest: Option<&Latest>,
    ) -> Vec<Problem> {
        let Subject { resource, desired } = subject;
        let mut obstacles = Vec::new();
        if !self.has_granted_access && actions.iter().any(|action| matches!(action, Action::Install(_))) {
            let readable = resource.metadata.name.as_deref().filter(|_| resource.metadata.namespace.is_some());
            let granted = access::grant(
                &self.engine.api,
                desired,
                &self.owners(subject),
                readable.map(|name| (&self.engine.kind, name)),
            )
            .await;
            self.has_granted_access = granted.is_ok();
            obstacles.extend(granted.err().map(Problem::from));
        }
        let this = &*self;
        let possible = actions.iter().filter(|action| this.has_granted_access || !matches!(action, Action::Install(_)));
        let requests: Vec<_> =
            possible.map(|action| async move { (action, this.perform(subject, action, latest).await) }).collect();
        let outcomes: Vec<_> = stream::iter(requests).buffered(CONCURRENCY).collect().await;
        for (action, outcome) in outcomes {
            match (action, outcome) {
                (Action::Wake(_), outcome) => {
                    self.wake_refusal = outcome
                        .err()
                        .filter(|error| !error.is_passing() && !error.is_not_found())
                        .map(|error| error.cause);
                }
                (_, Ok(written)) => {
                    self.unseen.push((Feed::Pods(desired.namespace.clone()), version(&written.metadata)))
                }
                // The pod exists, and the watch will show it.
                (_, Err(error)) if error.is_conflict() => {}
                (_, Err(error)) => {
                    tracing::warn!("{error}");
                    self.has_granted_access = false;
                    obstacles.extend(obstacles.is_empty().then(|| error.into()));
                }
            }
        }
        obstacles
    }

    /// Gives the pod that it wrote, if any.
    async fn perform(
        &self,
        Subject { resource, desired }: &Subject<O::Spec>,
        action: &Action,
        latest: Option<&Latest>,
    ) -> Result<Written, ApiError> {
        let (api, pods) = (&self.engine.api, core_path(&desired.namespace, "pods"));
        let owner_path = resource.metadata.namespace.is_some().then(|| self.path(&resource.metadata));
        let maker = PodMaker { options: &self.engine.options, desired, owner_path: owner_path.as_deref() };
        match action {
            Action::Install(install) => {
                let Some(node) = self.engine.cache.lock().nodes.get(&install.node).cloned() else {
                    return Ok(Written::default());
                };
                let mut pod = maker.installer(install, &node, latest);
                (self.engine.hooks.edit_installer)(resource, &mut pod);
                tracing::debug!(node = install.node, "creating the installer of attempt {}", install.id.attempt);
                api.create(&pods, &pod).await
            }
            Action::Uninstall(node) => api.create(&pods, &maker.uninstaller(node)).await,
            Action::DeletePod { name, uid } => {
                tracing::info!("deleting the pod {name}");
                Ok(api.delete(&format!("{pods}/{name}"), Some(uid)).await?.unwrap_or_default())
            }
            Action::DeleteRevision(revision) => {
                let name = desired.names().revision_status(*revision);
                api.delete::<IgnoredAny>(&format!("{}/{name}", core_path(&desired.namespace, "configmaps")), None)
                    .await?;
                // The reply has no resourceVersion to wait for, and the next plan must not ask again.
                self.engine.cache.lock().set_input(&desired.namespace, Kind::ConfigMap, name, None);
                Ok(Written::default())
            }
            Action::Wake(mirror) => {
                let patch = json!({ "metadata": { "annotations": { annotation::WAKE: chrono::Utc::now() } } });
                api.with_timeout(std::time::Duration::from_secs(2)).merge(&format!("{pods}/{mirror}"), &patch).await
            }
            Action::Cut(_) => Ok(Written::default()),
        }
    }
}
