//! Running the operator's `before_cut` and `before_node` hooks.
//!
//! Each call is a task of its own, so that planning goes on while a hook is slow to answer.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use installer_api::text::one_line;
use tokio::task::{AbortHandle, JoinError, JoinSet};

use super::{Reconciler, Rollout};
use crate::election::monotonic;
use crate::plan::{CheckAnswer, NodeCheck, NodeChecks};
use crate::runtime::hooks::Answer;
use crate::runtime::{Error, Operator};

const TIMEOUT: Duration = Duration::from_secs(30);
/// A first install can ask about a thousand nodes at once.
const MAX_RUNNING: usize = 32;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Question {
    Revision,
    Node(NodeCheck),
}

#[derive(Default)]
pub struct Checks {
    tasks: JoinSet<CheckAnswer>,
    running: BTreeMap<Question, AbortHandle>,
    node_answers: NodeChecks,
    revision_answer: Option<CheckAnswer>,
}

impl Checks {
    pub fn node_answers(&self) -> &NodeChecks {
        &self.node_answers
    }

    /// Starts the `before_cut` hook, unless it is running.
    pub fn ask_about_revision(&mut self, hook: impl FnOnce() -> Answer) {
        if !self.running.contains_key(&Question::Revision) {
            self.start(Question::Revision, hook());
        }
    }

    pub fn take_revision_answer(&mut self) -> Option<CheckAnswer> {
        self.revision_answer.take()
    }

    /// Drops the question about the revision, and any answer to it.
    pub fn forget_revision(&mut self) {
        self.revision_answer = None;
        if let Some(task) = self.running.remove(&Question::Revision) {
            task.abort();
        }
    }

    /// Asks about each of `wanted` that has no fresh answer, and forgets every other node.
    fn ask_about_nodes(&mut self, wanted: &[NodeCheck], hook: impl Fn(&NodeCheck) -> Answer) {
        let wanted: BTreeSet<&NodeCheck> = wanted.iter().collect();
        self.node_answers.retain(|check, _| wanted.contains(check));
        let is_unwanted = |question: &Question, _: &mut AbortHandle| matches!(question, Question::Node(check) if !wanted.contains(check));
        for (_, task) in self.running.extract_if(.., is_unwanted) {
            task.abort();
        }
        // The oldest answer first, so that nodes which keep being denied do not starve the others.
        let mut queue = Vec::from_iter(wanted);
        queue.sort_by_key(|check| {
            self.node_answers
                .get(check)
                .map(|answer| answer.answered_at)
        });
        for check in queue {
            let question = Question::Node(check.clone());
            let is_answered = self
                .node_answers
                .get(check)
                .is_some_and(|answer| answer.time_left(monotonic()).is_some());
            if !is_answered
                && !self.running.contains_key(&question)
                && self.running.len() < MAX_RUNNING
            {
                self.start(question, hook(check));
            }
        }
    }

    fn start(&mut self, question: Question, answer: Answer) {
        let task = self.tasks.spawn(async move {
            let denial = match tokio::time::timeout(TIMEOUT, answer).await {
                Ok(Ok(())) => None,
                Ok(Err(denial)) => Some(one_line(&denial, 300)),
                Err(_) => Some(format!("no answer in {TIMEOUT:?}")),
            };
            CheckAnswer {
                denial,
                answered_at: monotonic(),
            }
        });
        self.running.insert(question, task);
    }

    /// Waits until a hook has answered, and takes in every answer that is ready. A hook's panic is an error.
    pub async fn next_answer(&mut self) -> Result<(), Error> {
        let Some(ended) = self.tasks.join_next_with_id().await else {
            return std::future::pending().await;
        };
        self.take_in(ended)?;
        while let Some(ended) = self.tasks.try_join_next_with_id() {
            self.take_in(ended)?;
        }
        Ok(())
    }

    fn take_in(
        &mut self,
        ended: Result<(tokio::task::Id, CheckAnswer), JoinError>,
    ) -> Result<(), Error> {
        let (id, answer) = match ended {
            Ok(ended) => ended,
            Err(error) if error.is_cancelled() => return Ok(()),
            Err(error) => return Err(Error::TaskPanicked(error)),
        };
        // A task can end just before it is aborted. Its question is then no longer listed.
        match self
            .running
            .extract_if(.., |_, task| task.id() == id)
            .next()
        {
            Some((Question::Revision, _)) => self.revision_answer = Some(answer),
            Some((Question::Node(check), _)) => {
                self.node_answers.insert(check, answer);
            }
            None => {}
        }
        Ok(())
    }
}

impl<O: Operator> Reconciler<O> {
    pub(super) fn ask_about_nodes(&mut self, rollout: &Rollout<O::Spec>, wanted: &[NodeCheck]) {
        let shared = &self.shared;
        if let Some(hook) = &shared.hooks.before_node {
            self.checks.ask_about_nodes(wanted, |check| {
                hook(
                    shared.api.clone(),
                    rollout.resource.clone(),
                    check.node.clone(),
                )
            });
        }
    }
}

#[cfg(test)]
mod tests {

    use futures::FutureExt;

    use super::*;

    fn check(node: &str) -> NodeCheck {
        NodeCheck {
            node: node.into(),
            revision: 1,
        }
    }

    /// It approves `fast` at once, and never answers about any other node.
    fn hook(check: &NodeCheck) -> Answer {
        if check.node == "fast" {
            async { Ok(()) }.boxed()
        } else {
            std::future::pending().boxed()
        }
    }

    #[tokio::test]
    async fn a_slow_hook_does_not_hold_up_the_answer_about_another_node() {
        let mut checks = Checks::default();
        checks.ask_about_nodes(&[check("blocked"), check("fast")], hook);
        checks.next_answer().await.unwrap();
        assert_eq!(
            Vec::from_iter(checks.node_answers().keys()),
            [&check("fast")]
        );

        checks.ask_about_nodes(&[check("blocked"), check("fast")], |_| {
            panic!("asked again")
        });
        checks.ask_about_nodes(&[], hook);
        assert!(checks.running.is_empty() && checks.node_answers().is_empty());
    }

    #[tokio::test]
    async fn only_so_many_hooks_run_at_once() {
        let mut checks = Checks::default();
        checks.ask_about_nodes(
            &Vec::from_iter((0..100).map(|index| check(&index.to_string()))),
            hook,
        );
        assert_eq!(checks.running.len(), MAX_RUNNING);
    }

    #[tokio::test]
    async fn a_hook_that_panics_stops_the_controller() {
        let mut checks = Checks::default();
        checks.ask_about_revision(|| {
            async { std::panic::resume_unwind(Box::new("on purpose")) }.boxed()
        });
        assert!(matches!(
            checks.next_answer().await,
            Err(Error::TaskPanicked(_))
        ));
    }
}
