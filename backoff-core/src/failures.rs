use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};

use crate::Policy;

/// One node's failures at one revision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failures {
    /// The revision that failed.
    pub revision: i32,
    /// How many times in a row.
    pub count: u32,
    /// When it last did.
    pub last_at: DateTime<Utc>,
}

/// Whether a node may try again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It may.
    Now,
    /// Not before this time, which is in the future.
    At(DateTime<Utc>),
}

impl Failures {
    /// The record after `revision` has failed at `now`. Failures of another revision are forgotten.
    pub fn record(earlier: Option<Self>, revision: i32, now: DateTime<Utc>) -> Self {
        let count = earlier
            .filter(|earlier| earlier.revision == revision)
            .map_or(0, |earlier| earlier.count);
        Self {
            revision,
            count: count.saturating_add(1),
            last_at: now,
        }
    }

    /// May the node try `revision` at `now`, and if not, when? Another revision may start at once.
    ///
    /// A failure dated so far in the future that the wait would pass the cap comes from a wrong
    /// clock, and holds nothing back. Clamping that wait instead would start it again at each call.
    pub fn verdict(&self, policy: &Policy, revision: i32, now: DateTime<Utc>) -> Verdict {
        if revision != self.revision {
            return Verdict::Now;
        }
        let delay = TimeDelta::from_std(policy.delay(self.count)).unwrap_or(TimeDelta::MAX);
        let due = self
            .last_at
            .checked_add_signed(delay)
            .unwrap_or(DateTime::<Utc>::MAX_UTC);
        match (due - now).to_std() {
            Ok(wait) if self.count > 0 && !wait.is_zero() && wait <= policy.max() => {
                Verdict::At(due)
            }
            _ => Verdict::Now,
        }
    }
}
