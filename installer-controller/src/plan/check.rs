//! The answers of an operator's `before_node` hook.

use std::collections::BTreeMap;
use std::time::Duration;

use installer_api::Revision;

/// How long an answer counts. The hook reports on something that changes, such as a quorum.
const ANSWER_LIFETIME: Duration = Duration::from_secs(3);

/// The latest answer to each check.
pub type NodeChecks = BTreeMap<NodeCheck, CheckAnswer>;

/// The question whether a revision may be installed on a node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeCheck {
    /// The node.
    pub node: String,
    /// The revision.
    pub revision: Revision,
}

/// What a hook answered, and when.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CheckAnswer {
    /// `None` approves. Otherwise this says why not.
    pub denial: Option<String>,
    /// When it answered, on the monotonic clock.
    pub answered_at: Duration,
}

impl CheckAnswer {
    /// How much longer it counts. `None` means that it has expired, and the hook must be asked again.
    pub fn time_left(&self, now: Duration) -> Option<Duration> {
        (self.answered_at + ANSWER_LIFETIME)
            .checked_sub(now)
            .filter(|left| !left.is_zero())
    }
}
