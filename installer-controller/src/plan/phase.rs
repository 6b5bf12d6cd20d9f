//! Where a node stands in a rollout.

use std::fmt;
use std::time::Duration;

use installer_api::protocol::InstallId;
use installer_api::resource::{NodeStatus, Reason};
use installer_api::{Revision, Time};

use super::Pod;
use super::node_view::{NodeView, Readiness};
use super::record::NodeRecord;
use super::stale_installers::StaleInstallers;
use super::timer::Deadline;

/// One node, as `observe` found it.
pub struct NodeRollout<'a> {
    pub view: NodeView<'a>,
    /// False for a node that is leaving.
    pub is_selected: bool,
    pub record: NodeRecord,
    /// The node's entry in the stored status. A node that has just been selected has none.
    pub stored: Option<&'a NodeStatus>,
    pub phase: NodePhase<'a>,
    pub stale_installers: StaleInstallers<'a>,
    /// Until this deadline, a manifest that an abandoned attempt wrote may yet stop the pod.
    pub abandoned_attempt: Option<Deadline>,
}

pub enum NodePhase<'a> {
    /// The node needs nothing: it runs the latest revision, there is none, or the resource is unmanaged.
    Idle,
    /// The node is unreachable, and the admin has said to go on without it.
    Skipped,
    /// The node was up to date, and its pod has gone or been replaced. It may come back by itself.
    PodMissing { deadline: Deadline },
    /// The node needs a disruption, and waits for `admit` to allow it.
    Pending {
        disruption: Disruption,
        retry_time: Option<Time>,
    },
    /// The node needs a disruption, but an earlier installer has to end first.
    AwaitingStaleInstaller { pod_missing: Option<Deadline> },
    /// The current attempt's installer has been deleted, and may write until it has ended.
    InstallerTerminating { installer: &'a Pod },
    /// The installer is running, or is about to.
    Installing {
        installer: &'a Pod,
        id: InstallId,
        deadline: Deadline,
    },
    /// The manifest is written, and its pod is not yet available.
    Starting {
        id: InstallId,
        step: StartStep,
        deadline: Deadline,
        old_grace_period: Duration,
    },
    /// An attempt is under way, and the node cannot be reached. No deadline runs meanwhile.
    Unreachable,
    /// The new pod has failed, and is left as it is. One that had been crashing has recovered if it stays
    /// Ready until the deadline.
    Halted { recovery: Option<Deadline> },
    /// The node's target has been deleted.
    RevisionMissing(Revision),
    /// The node is no longer selected, and keeps its pod. Its entry stays while an installer may yet stop that.
    Orphaning,
    /// The node is no longer selected, and this pod is removing the static pod from it.
    Uninstalling {
        uninstaller: &'a Pod,
        deadline: Deadline,
    },
}

impl NodePhase<'_> {
    /// The phase of the same node while a stale installer is in the way.
    pub fn behind_stale_installer(self) -> Self {
        match self {
            Self::Pending {
                disruption: Disruption::Reinstall { deadline, .. },
                ..
            } => Self::AwaitingStaleInstaller {
                pod_missing: Some(deadline),
            },
            Self::Pending { .. } => Self::AwaitingStaleInstaller { pod_missing: None },
            other => other,
        }
    }
}

/// Something that can stop a node's pod.
#[derive(Clone, Debug)]
pub enum Disruption {
    /// Install the latest revision.
    Install,
    /// Install the latest revision again, on a node whose pod has been missing past this deadline.
    Reinstall { loss: Failure, deadline: Deadline },
    /// Put the last good manifest back, on a node whose new pod never became available.
    Rollback,
    /// The same on a node that had finished with the revision, and whose pod may be healthy.
    ProbationRollback,
    /// Remove the pod from a node that is no longer selected.
    Removal,
}

/// What a node whose manifest is written waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartStep {
    OldPodToStop,
    NewPodToAppear,
    Readiness,
    MonitorResult,
    MinReady,
}

impl fmt::Display for StartStep {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::OldPodToStop => "its old pod to stop",
            Self::NewPodToAppear => "its new pod to appear",
            Self::Readiness => "its new pod to become Ready",
            Self::MonitorResult => "the startup monitor's result",
            Self::MinReady => "its pod to stay Ready for the minimum time",
        })
    }
}

/// How an attempt failed.
#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub reason: Reason,
    pub message: String,
}

impl Failure {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self {
            reason,
            message: message.into(),
        }
    }
}

impl NodeRollout<'_> {
    pub fn name(&self) -> &str {
        self.view.name
    }

    /// Whether the node holds a slot of the budget, for an install or for a removal.
    pub fn holds_slot(&self) -> bool {
        self.record.target.is_some() || self.record.is_removing
    }

    pub fn is_skipped(&self) -> bool {
        matches!(self.phase, NodePhase::Skipped)
    }

    /// Whether the node waits for `admit`, and competes for its slot. The rollback of a pod that never
    /// became available does not count, because it never gives its slot up.
    pub fn is_queued(&self) -> bool {
        matches!(&self.phase, NodePhase::Pending { disruption, .. } if !matches!(disruption, Disruption::Rollback))
    }

    /// Whether the pod of `revision` has failed here, and has not succeeded since.
    pub fn has_pod_failure(&self, revision: Revision) -> bool {
        self.record
            .unresolved_failure(revision)
            .is_some_and(|failed| failed.pod.is_some())
    }

    /// The timers that run for this node.
    pub fn deadlines(&self) -> Vec<&Deadline> {
        let mut deadlines = Vec::new();
        match &self.phase {
            NodePhase::PodMissing { deadline }
            | NodePhase::Pending {
                disruption: Disruption::Reinstall { deadline, .. },
                ..
            }
            | NodePhase::AwaitingStaleInstaller {
                pod_missing: Some(deadline),
            }
            | NodePhase::Installing { deadline, .. }
            | NodePhase::Starting { deadline, .. }
            | NodePhase::Halted {
                recovery: Some(deadline),
            }
            | NodePhase::Uninstalling { deadline, .. } => deadlines.push(deadline),
            _ => {}
        }
        if let Readiness::Ready {
            min_ready: Some(deadline),
        } = &self.view.readiness
        {
            deadlines.push(deadline);
        }
        deadlines.extend(&self.abandoned_attempt);
        deadlines.extend(&self.stale_installers.deadlines);
        deadlines
    }

    /// Whether an attempt that was abandoned may still have its effect.
    pub fn may_be_rewritten(&self) -> bool {
        self.abandoned_attempt
            .as_ref()
            .is_some_and(|deadline| !deadline.has_passed())
    }

    /// When the node's backoff ends, if it is in one.
    pub fn retry_time(&self) -> Option<Time> {
        match self.phase {
            NodePhase::Pending { retry_time, .. } => retry_time,
            _ => None,
        }
    }
}
