//! The rules of leader election, with no I/O and no clock.

use std::time::Duration;

use installer_api::text::{DurationError, duration};

/// The pause after a write that failed for a reason that may pass.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// How long a lease lasts, and how it is renewed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timings {
    lease: Duration,
    deadline: Duration,
    renew: Duration,
}

/// Why lease timings cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
pub enum TimingsError {
    /// The text is none of the accepted forms.
    #[error("use default, single-node, or LEASE/DEADLINE/PERIOD such as 137s/107s/26s")]
    Syntax,
    /// One of the three is not a duration.
    #[error(transparent)]
    Duration(#[from] DurationError),
    /// The three do not fit together.
    #[error("lease timings need whole seconds of lease > deadline > 1.2 × renewal period > 0")]
    Order,
}

impl Timings {
    /// OpenShift's. The leader rides out 81 s without an API server, even just before a renewal.
    pub const DEFAULT: Self = Self::from_secs(137, 107, 26);
    /// For one node, whose only API server is away for longer.
    pub const SINGLE_NODE: Self = Self::from_secs(270, 240, 60);

    const fn from_secs(lease: u64, deadline: u64, renew: u64) -> Self {
        Self {
            lease: Duration::from_secs(lease),
            deadline: Duration::from_secs(deadline),
            renew: Duration::from_secs(renew),
        }
    }

    /// Others wait for `lease`. The leader renews every `renew`, and stops `deadline` after it sent its
    /// last good renewal. client-go counts that from one period later, which can pass the lease's end.
    pub fn new(lease: Duration, deadline: Duration, renew: Duration) -> Result<Self, TimingsError> {
        // A Lease holds whole seconds.
        if lease.subsec_nanos() == 0
            && lease > deadline
            && deadline > renew.mul_f64(1.2)
            && !renew.is_zero()
        {
            Ok(Self {
                lease,
                deadline,
                renew,
            })
        } else {
            Err(TimingsError::Order)
        }
    }

    pub(super) fn lease(&self) -> Duration {
        self.lease
    }
}

impl std::str::FromStr for Timings {
    type Err = TimingsError;

    /// Reads `default`, `single-node`, or three durations such as `137s/107s/26s`.
    fn from_str(text: &str) -> Result<Self, TimingsError> {
        match text.split('/').collect::<Vec<_>>()[..] {
            ["default"] => Ok(Self::DEFAULT),
            ["single-node"] => Ok(Self::SINGLE_NODE),
            [lease, deadline, renew] => {
                Self::new(duration(lease)?, duration(deadline)?, duration(renew)?)
            }
            _ => Err(TimingsError::Syntax),
        }
    }
}

/// What a Lease says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// Who holds it. Empty means released.
    pub holder: String,
    /// How long others must wait after they last saw it change.
    pub duration: Duration,
    /// Its resourceVersion, which changes with each write.
    pub version: String,
}

/// What a candidate should do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Write itself as the holder, guarded by the version that it last saw.
    Claim,
    /// Nothing until this time, or until the Lease changes.
    WaitUntil(Duration),
    /// Stop all work: it led, and no longer does.
    Lost,
}

#[derive(Clone, Copy, Debug)]
enum Role {
    Standby,
    Leader { due: Duration, deadline: Duration },
    Deposed,
}

/// One candidate's view. Times count from any fixed point on its own monotonic clock.
#[derive(Clone, Debug)]
pub struct Machine {
    identity: String,
    predecessors: Option<String>,
    timings: Timings,
    role: Role,
    /// When a standby may claim the Lease. `None` until it has been seen.
    free_at: Option<Duration>,
    version: Option<String>,
    not_before: Duration,
}

impl Machine {
    /// A standby. Holders whose identity begins with `predecessors` are known to be dead.
    pub fn new(identity: String, predecessors: Option<String>, timings: Timings) -> Self {
        Self {
            identity,
            predecessors,
            timings,
            role: Role::Standby,
            free_at: None,
            version: None,
            not_before: Duration::ZERO,
        }
    }

    /// Takes in the Lease, or its absence. A leader must pass only what it has just read.
    pub fn observe(&mut self, record: Option<&Record>, now: Duration) {
        let Some(record) = record else {
            // A holder may go on working after its Lease is deleted, so a standby that has seen it still waits.
            self.free_at.get_or_insert(now);
            // A process that starts now would find no Lease and take over, so the leader recreates it at once.
            if let Role::Leader { due, .. } = &mut self.role
                && *due > now
            {
                *due = now;
                self.not_before = now;
            }
            return;
        };
        if record.holder != self.identity && matches!(self.role, Role::Leader { .. }) {
            self.role = Role::Deposed;
        }
        if self.version.as_ref() != Some(&record.version) {
            let is_dead = self
                .predecessors
                .as_ref()
                .is_some_and(|prefix| record.holder.starts_with(prefix));
            let is_free = record.holder.is_empty() || record.holder == self.identity || is_dead;
            self.free_at = Some(if is_free { now } else { now + record.duration });
            self.version = Some(record.version.clone());
        }
    }

    /// A claim that was sent at `sent` has succeeded.
    pub fn claimed(&mut self, sent: Duration) {
        if !matches!(self.role, Role::Deposed) {
            self.role = Role::Leader {
                due: sent + self.timings.renew,
                deadline: sent + self.timings.deadline,
            };
        }
    }

    /// A claim has failed, or its reply was lost.
    pub fn claim_failed(&mut self, now: Duration) {
        self.not_before = now + RETRY_PAUSE.min(self.timings.renew / 2);
    }

    /// While it leads: the time from which it may write nothing.
    pub fn deadline(&self) -> Option<Duration> {
        match self.role {
            Role::Leader { deadline, .. } => Some(deadline),
            Role::Standby | Role::Deposed => None,
        }
    }

    /// What to do at `now`.
    pub fn step(&self, now: Duration) -> Step {
        let (due, end) = match self.role {
            Role::Deposed => return Step::Lost,
            Role::Leader { due, deadline } => (due, deadline),
            Role::Standby => (
                self.free_at.unwrap_or(now + self.timings.lease),
                Duration::MAX,
            ),
        };
        match due.max(self.not_before) {
            _ if now >= end => Step::Lost,
            due if now >= due => Step::Claim,
            due => Step::WaitUntil(due.min(end)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn held_by(holder: &str, version: &str) -> Record {
        Record {
            holder: holder.into(),
            duration: at(137),
            version: version.into(),
        }
    }

    fn candidate() -> Machine {
        Machine::new("pod_b".into(), Some("pod_".into()), Timings::DEFAULT)
    }

    #[test]
    fn a_standby_waits_a_whole_lease_from_the_last_change_that_it_saw() {
        let mut machine = candidate();
        assert_ne!(machine.step(at(0)), Step::Claim);
        machine.observe(Some(&held_by("other", "1")), at(10));
        machine.observe(Some(&held_by("other", "1")), at(100));
        assert_eq!(machine.step(at(100)), Step::WaitUntil(at(147)));
        machine.observe(Some(&held_by("other", "2")), at(120));
        machine.observe(None, at(130));
        assert_eq!(machine.step(at(256)), Step::WaitUntil(at(257)));
        assert_eq!(machine.step(at(257)), Step::Claim);
    }

    #[test]
    fn a_lease_that_is_absent_released_or_a_dead_predecessors_is_free_at_once() {
        for record in [None, Some(held_by("", "1")), Some(held_by("pod_a", "1"))] {
            let mut machine = candidate();
            machine.observe(record.as_ref(), at(5));
            assert_eq!(machine.step(at(5)), Step::Claim, "{record:?}");
        }
    }

    #[test]
    fn s30_a_leader_rides_out_75_s_whenever_the_outage_begins() {
        for start in 1..=26 {
            let mut machine = candidate();
            machine.claimed(at(0));
            for now in 0..300 {
                match machine.step(at(now)) {
                    Step::Claim if (start..=start + 75).contains(&now) => {
                        machine.claim_failed(at(now))
                    }
                    Step::Claim => machine.claimed(at(now)),
                    step => assert_ne!(step, Step::Lost, "outage from {start}, lost at {now}"),
                }
            }
        }
    }

    #[test]
    fn a_leader_stops_before_any_standby_may_start() {
        for timings in [Timings::DEFAULT, Timings::SINGLE_NODE] {
            let mut machine = Machine::new("a".into(), None, timings);
            machine.claimed(at(0));
            assert_eq!(machine.step(timings.lease - at(30)), Step::Lost);
        }
        assert!("10s/10s/2s".parse::<Timings>().is_err());
    }

    #[test]
    fn a_leader_remakes_a_deleted_lease_and_yields_to_another_holder() {
        let mut machine = candidate();
        machine.claimed(at(0));
        machine.observe(None, at(1));
        assert_eq!(machine.step(at(1)), Step::Claim);
        machine.observe(Some(&held_by("other", "9")), at(1));
        assert_eq!(
            (machine.step(at(1)), machine.deadline()),
            (Step::Lost, None)
        );
    }
}
