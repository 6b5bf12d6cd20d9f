//! What is wrong, and whether it has lasted long enough to count.

use std::time::Duration;

use installer_api::event::Event;
use installer_api::report::Reason;
use installer_api::text::one_line;

use super::member::{Member, Step};
use super::{Next, Pass, Pod};

/// How long trouble that may pass by itself is ignored.
const PATIENCE: Duration = Duration::from_secs(120);

/// Something that is wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// One word, which `docs/troubleshooting.md` explains.
    pub reason: String,
    /// The object, the cause and what to do.
    pub message: String,
    /// The node that it concerns.
    pub node: Option<String>,
}

impl Problem {
    /// A problem of the whole resource.
    pub fn new(reason: impl Into<String>, message: impl AsRef<str>) -> Self {
        Self { reason: reason.into(), message: one_line(message.as_ref(), 1000), node: None }
    }

    pub(super) fn on(self, node: &str) -> Self {
        Self { node: Some(node.into()), ..self }
    }
}

impl Pass<'_> {
    pub(super) fn note_troubles(&mut self, members: &[Member]) {
        let mut whole = Vec::new();
        if self.has_no_nodes && self.observed.desired.invalid.is_none() {
            let selectors: Vec<String> = self.observed.desired.selectors.iter().map(ToString::to_string).collect();
            let message =
                format!("the node selector {:?} matches no node; label a node, or change it", selectors.join(" or "));
            whole.push((Problem::new("NoNodesSelected", message), Duration::ZERO));
        }
        match &self.observed.revisions.next {
            Next::Refused(problem) if !self.observed.deleting => whole.push((problem.clone(), patience_for(problem))),
            Next::Deferred(why) if self.policy.managed => {
                whole.push((Problem::new("RevisionDeferred", why), self.policy.deadline))
            }
            _ => {}
        }
        whole.extend(self.observed.obstacles.iter().map(|problem| (problem.clone(), patience_for(problem))));
        whole.extend(members.iter().filter_map(|member| self.trouble_of(member)));
        self.troubles.splice(0..0, whole);
    }

    fn trouble_of(&self, member: &Member) -> Option<(Problem, Duration)> {
        let problem =
            |reason: &str, what: String| Problem::new(reason, format!("{}: {what}", member.name)).on(member.name);
        let revision = member.entry.target().or(self.latest.map(|latest| latest.number));
        if !member.node.ready {
            return Some((problem("NodeUnreachable", "the node is not Ready".into()), PATIENCE));
        }
        if let Some((revision, reason)) = revision.and_then(|revision| Some((revision, member.open_failure(revision)?)))
        {
            let may_pass = match reason {
                Reason::InstallerFailed => member.entry.attempt_at(revision) < 2,
                other => matches!(other, Reason::Withdrawn | Reason::ManifestExists),
            };
            let what = format!("revision {revision}: {}", member.entry.last_failed_revision_errors.join("; "));
            return Some((problem(&reason.to_string(), what), if may_pass { PATIENCE } else { Duration::ZERO }));
        }
        let current = member.entry.current().filter(|_| !member.is_active())?;
        let what = match member.mirror {
            None => "its pod is missing".into(),
            Some(mirror) if !member.is_serving() => format!(
                "its pod is not Ready{}",
                Pod::complaint(mirror).map(|words| format!("; {}", self.quote(&words))).unwrap_or_default()
            ),
            Some(mirror) if member.step == Step::Rest && !self.runs(mirror, current) => {
                format!("its pod is not the one that revision {current} installed")
            }
            Some(_) => return None,
        };
        Some((problem("PodUnavailable", what), PATIENCE))
    }

    /// Trouble that was reported stays so, even when a restart has lost its timer.
    pub(super) fn lasting_troubles(&mut self) -> Vec<Problem> {
        let reported = self
            .observed
            .status
            .conditions
            .iter()
            .filter(|condition| condition.is_true() && condition.kind.ends_with("Degraded"));
        let reported: Vec<&str> = reported.flat_map(|condition| condition.message.lines()).collect();
        let mut problems = Vec::new();
        for (problem, patience) in std::mem::take(&mut self.troubles) {
            let is_reported = reported.contains(&problem.message.as_str());
            // A node's trouble goes on counting when it takes another form.
            let subject = problem.node.as_ref().unwrap_or(&problem.reason);
            let goes_on =
                reported.iter().any(|line| line.strip_prefix(subject).is_some_and(|rest| rest.starts_with(": ")));
            if self.clock.has_lasted(("trouble", subject), patience) || is_reported || goes_on {
                // A node's failure has had its own event.
                if !is_reported && problems.len() < 5 && Reason::parse(&problem.reason).is_none() {
                    self.events.push(Event {
                        node: problem.node.clone(),
                        ..Event::warning(&problem.reason, &problem.message)
                    });
                }
                problems.push(problem);
            }
        }
        problems
    }
}

fn patience_for(problem: &Problem) -> Duration {
    if problem.reason == "ApiError" { PATIENCE } else { Duration::ZERO }
}
