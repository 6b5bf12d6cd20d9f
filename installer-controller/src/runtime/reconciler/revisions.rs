//! Creating and deleting revisions, and waiting before another try when a creation is refused.

use std::collections::BTreeSet;
use std::time::Duration;

use installer_api::client::{ApiError, Retry};
use installer_api::manifest::InputKind;
use installer_api::resource::Event;

use super::{Reconciler, Rollout};
use crate::election::monotonic;
use crate::plan::{Action, DegradedCause, NewRevision, Next, Plan, Revisions};
use crate::runtime::Operator;
use crate::runtime::cache::{Watch, version};
use crate::runtime::revision_remover::RevisionRemover;
use crate::runtime::revision_writer::{RevisionWriter, WriteError};

/// The revision that is to be created, and how the last try at it went.
pub struct CreationRetry {
    revision: Option<NewRevision>,
    /// What to plan with until the next try, and when that is due.
    failure: Option<(Next, Duration)>,
    backoff: Retry,
}

impl Default for CreationRetry {
    fn default() -> Self {
        Self {
            revision: None,
            failure: None,
            backoff: Retry::up_to(Duration::from_secs(30)),
        }
    }
}

impl CreationRetry {
    /// How long until the next try. `None` means that nothing holds it back.
    pub fn time_left(&self, now: Duration) -> Option<Duration> {
        let (_, due) = self.failure.as_ref()?;
        due.checked_sub(now).filter(|left| !left.is_zero())
    }

    fn record_failure(&mut self, instead: Next) {
        self.failure = Some((instead, monotonic() + self.backoff.delay()));
    }
}

impl<O: Operator> Reconciler<O> {
    /// Returns whether the revision in `next` may be created now. While an earlier refusal stands, that
    /// replaces `next`.
    pub(super) fn prepare_creation(&mut self, rollout: &Rollout<O::Spec>, next: &mut Next) -> bool {
        let wanted = match &*next {
            Next::Create(revision) => Some(revision),
            _ => None,
        };
        if wanted != self.creation_retry.revision.as_ref() {
            self.creation_retry = CreationRetry {
                revision: wanted.cloned(),
                ..CreationRetry::default()
            };
            self.checks.forget_revision();
        }
        if wanted.is_none() {
            return false;
        }
        if self.creation_retry.time_left(monotonic()).is_none()
            && self.is_creation_approved(rollout)
        {
            return true;
        }
        if let Some((instead, _)) = &self.creation_retry.failure {
            *next = instead.clone();
        }
        false
    }

    /// Takes the `before_cut` hook's answer, or asks for one.
    fn is_creation_approved(&mut self, rollout: &Rollout<O::Spec>) -> bool {
        let shared = &self.shared;
        let Some(hook) = &shared.hooks.before_cut else {
            return true;
        };
        let answer = self
            .checks
            .take_revision_answer()
            .filter(|answer| answer.time_left(monotonic()).is_some());
        match answer.map(|answer| answer.denial) {
            Some(None) => return true,
            Some(Some(denial)) => self
                .creation_retry
                .record_failure(Next::Deferred(DegradedCause::RevisionDeferred(denial))),
            None => self
                .checks
                .ask_about_revision(|| hook(shared.api.clone(), rollout.resource.clone())),
        }
        false
    }

    /// Tries to create the revision that `plan` asks for. Returns whether it asked for one.
    pub(super) async fn create_revision(
        &mut self,
        rollout: &Rollout<O::Spec>,
        plan: &Plan,
    ) -> bool {
        for action in &plan.actions {
            if let Action::CreateRevision(revision) = action {
                match self.write_revision(rollout, revision).await {
                    Ok(()) => {}
                    Err(WriteError::Outdated(key)) => self.contents.forget(&key),
                    Err(WriteError::Refused(cause)) => {
                        self.creation_retry.record_failure(Next::Refused(cause))
                    }
                }
                return true;
            }
        }
        false
    }

    pub(super) async fn delete_revisions(
        &self,
        rollout: &Rollout<O::Spec>,
        actions: &[Action],
        revisions: &Revisions,
    ) -> Result<(), ApiError> {
        let mut unwanted = BTreeSet::new();
        for action in actions {
            if let Action::DeleteRevision(revision) = action {
                unwanted.insert(*revision);
            }
        }
        if unwanted.is_empty() {
            return Ok(());
        }
        let Rollout {
            desired, layout, ..
        } = rollout;
        let remover = RevisionRemover {
            api: &self.shared.api,
            namespace: &desired.namespace,
            layout,
            uids: &revisions.uids,
            unwanted: &unwanted,
        };
        remover.remove().await?;

        // The replies have no resourceVersion to wait for, and the next plan must not ask again.
        let mut store = self.shared.cache.lock();
        for revision in unwanted {
            store.set_input(
                &desired.namespace,
                InputKind::ConfigMap,
                layout.names.revision_status(revision),
                None,
            );
        }
        Ok(())
    }

    async fn write_revision(
        &mut self,
        rollout: &Rollout<O::Spec>,
        revision: &NewRevision,
    ) -> Result<(), WriteError> {
        let Rollout {
            desired, layout, ..
        } = rollout;
        let writer = RevisionWriter {
            api: &self.shared.api,
            desired,
            layout,
            revision,
            owners: self.owners(rollout),
        };
        writer.dry_run().await?;
        let written = writer.write().await?;
        self.unseen_writes.push((
            Watch::Inputs(desired.namespace.clone(), InputKind::ConfigMap),
            version(&written.marker),
        ));
        self.contents.forget(&(
            InputKind::ConfigMap,
            layout.names.revision_status(revision.number),
        ));
        if !written.copies.is_empty() {
            let message = format!("created revision {}: {}", revision.number, revision.reason);
            self.record_event(rollout, Event::normal("RevisionTriggered", message));
        }
        let store = self.shared.cache.lock();
        for (key, lookup) in written.copies {
            self.contents
                .insert(&store, &desired.namespace, key, lookup);
        }
        Ok(())
    }
}
