//! The status that a plan leaves: its counts, its version and its nodes' entries.

use std::cmp::Reverse;

use installer_api::status::{NodeStatus, Status};

use super::member::Member;
use super::{Health, Pass};

/// How many failing nodes keep their messages. With more, the status would outgrow etcd's limit.
pub const DETAILED_NODES: usize = 100;

impl Pass<'_> {
    pub(super) fn status(&self, members: Vec<Member>, leaving: Vec<NodeStatus>, health: &Health) -> Status {
        let (earlier, latest) = (self.observed.status, self.latest.map(|latest| latest.number));
        let count =
            |pick: &dyn Fn(&Member) -> bool| i32::try_from(members.iter().filter(|member| pick(member)).count()).ok();
        let mut status = Status {
            observed_generation: self.observed.generation,
            latest_available_revision: earlier.latest_available_revision.max(latest),
            version: self
                .observed
                .desired
                .version
                .clone()
                .filter(|version| health.settled && !version.is_empty())
                .or_else(|| earlier.version.clone()),
            nodes: count(&|_| true),
            updated_nodes: count(&|member| latest.is_some() && member.entry.current() == latest),
            available_nodes: count(&|member| member.is_serving()),
            conditions: earlier.conditions.clone(),
            node_statuses: members
                .into_iter()
                .map(|member| NodeStatus { not_ready: !member.is_serving(), ..member.entry })
                .chain(leaving)
                .collect(),
        };
        status.node_statuses.sort_by(|left, right| left.node_name.cmp(&right.node_name));
        shorten(&mut status.node_statuses);
        status
    }
}

/// Drops what no decision needs from all but the most recent failures and, in a large set, the first others.
fn shorten(entries: &mut [NodeStatus]) {
    let is_large = entries.len() > Status::LARGE;
    let (mut failed, mut others): (Vec<_>, Vec<_>) = entries.iter_mut().partition(|entry| entry.failed().is_some());
    failed.sort_by_key(|entry| Reverse(entry.last_failed_time));
    for entry in failed.into_iter().skip(DETAILED_NODES) {
        (entry.next_retry_time, entry.waiting_for) = (None, None);
        entry.last_failed_revision_errors.clear();
    }
    if is_large {
        others.sort_by_key(|entry| (entry.target().is_none(), entry.waiting_for.is_none()));
        others.into_iter().skip(DETAILED_NODES).for_each(|entry| entry.waiting_for = None);
    }
}
