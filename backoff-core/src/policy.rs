use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The delay after `n` failures: min(`initial` × `factor`^n, `max`).
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Policy {
    initial: Duration,
    factor: f64,
    max: Duration,
}

/// Why a policy was refused.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum PolicyError {
    /// With no delay, a failing node would be retried in a tight loop.
    #[error("the initial delay is zero; use a positive one, such as 10s")]
    ZeroInitial,
    /// The delay would shrink, or is not a number.
    #[error("the factor is {0}; use a finite number of at least 1")]
    Factor(f64),
    /// The cap is below the initial delay.
    #[error("the maximum delay is below the initial one; raise it, or lower the initial delay")]
    MaxBelowInitial,
}

impl Policy {
    /// For a failed installer: 15 s, 22.5 s and so on, up to ten minutes.
    pub const INSTALLER: Self = Self {
        initial: Duration::from_secs(10),
        factor: 1.5,
        max: Duration::from_mins(10),
    };

    /// For a revision that had to be undone, where each try costs an outage: 20 min, 40 min, up to two hours.
    pub const FALLBACK: Self = Self {
        initial: Duration::from_mins(10),
        factor: 2.0,
        max: Duration::from_hours(2),
    };

    /// Builds a policy, unless its delay would be zero, shrink or start above its cap.
    pub fn new(initial: Duration, factor: f64, max: Duration) -> Result<Self, PolicyError> {
        if initial.is_zero() {
            Err(PolicyError::ZeroInitial)
        } else if !factor.is_finite() || factor < 1.0 {
            Err(PolicyError::Factor(factor))
        } else if max < initial {
            Err(PolicyError::MaxBelowInitial)
        } else {
            Ok(Self {
                initial,
                factor,
                max,
            })
        }
    }

    /// How long to wait after this many failures in a row. With none, there is no wait.
    pub fn delay(&self, failures: u32) -> Duration {
        if failures == 0 {
            return Duration::ZERO;
        }
        let seconds = self.initial.as_secs_f64() * self.factor.powf(failures.into());
        Duration::try_from_secs_f64(seconds)
            .map_or(self.max, |delay| delay.clamp(self.initial, self.max))
    }

    /// The cap.
    pub fn max(&self) -> Duration {
        self.max
    }

    /// This policy with a failure count of its own, for use with the `backoff` crate.
    pub fn delays(self) -> Delays {
        Delays {
            policy: self,
            failures: 0,
        }
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self::INSTALLER
    }
}

#[derive(Deserialize)]
struct Unchecked {
    initial: Duration,
    factor: f64,
    max: Duration,
}

impl TryFrom<Unchecked> for Policy {
    type Error = PolicyError;

    fn try_from(
        Unchecked {
            initial,
            factor,
            max,
        }: Unchecked,
    ) -> Result<Self, PolicyError> {
        Self::new(initial, factor, max)
    }
}

/// A [`Policy`] as a [`backoff::backoff::Backoff`]. It never gives up.
#[derive(Clone, Debug)]
pub struct Delays {
    policy: Policy,
    failures: u32,
}

impl Delays {
    /// Counts one more failure and returns the wait after it.
    fn after_failure(&mut self) -> Duration {
        self.failures = self.failures.saturating_add(1);
        self.policy.delay(self.failures)
    }
}

impl backoff::backoff::Backoff for Delays {
    fn reset(&mut self) {
        self.failures = 0;
    }

    fn next_backoff(&mut self) -> Option<Duration> {
        Some(self.after_failure())
    }
}
