//! How long each wait has lasted, and when to plan again.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use installer_api::Time;

/// The time of one plan.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// For the times in status, which outlive the process.
    pub wall: Time,
    /// For everything else. It counts from any fixed point, and never jumps.
    pub monotonic: Duration,
}

/// When each wait began, carried from one plan to the next.
///
/// Waits are timed on the controller's own clock, from when it first saw them: a node's clock may be
/// wrong. Losing the timers starts each wait again, which delays a rollout and never hurries it.
#[derive(Clone, Debug, Default)]
pub struct Timers(HashMap<u64, Duration>);

pub(super) struct Clock<'a> {
    pub now: Now,
    earlier: &'a Timers,
    /// A wait that a plan does not ask about has ended, and is forgotten.
    pub timers: Timers,
    pub wake_after: Option<Duration>,
}

impl<'a> Clock<'a> {
    pub fn new(earlier: &'a Timers, now: Now) -> Self {
        Self { now, earlier, timers: Timers::default(), wake_after: None }
    }

    pub fn elapsed(&mut self, wait: impl Hash) -> Duration {
        let key = key(wait);
        let start = self.earlier.0.get(&key).copied().unwrap_or(self.now.monotonic);
        self.now.monotonic.saturating_sub(*self.timers.0.entry(key).or_insert(start))
    }

    /// Whether `wait` has lasted for `limit`. If not, the next plan comes when it has.
    pub fn has_lasted(&mut self, wait: impl Hash, limit: Duration) -> bool {
        let left = limit.saturating_sub(self.elapsed(wait));
        if !left.is_zero() {
            self.wake_in(left);
        }
        left.is_zero()
    }

    pub fn restart(&mut self, wait: impl Hash) {
        self.timers.0.insert(key(wait), self.now.monotonic);
    }

    pub fn wake_in(&mut self, delay: Duration) {
        self.wake_after = Some(self.wake_after.map_or(delay, |earlier| earlier.min(delay)));
    }
}

fn key(wait: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    wait.hash(&mut hasher);
    hasher.finish()
}
