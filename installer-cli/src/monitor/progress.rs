//! Deciding from a series of probes whether a pod has started. Times count from the monitor's start.

use std::time::Duration;

use super::probing::{Listeners, ProbeError};

/// How long every probe must pass without a break.
const MIN_PASSING: Duration = Duration::from_secs(10);

/// The result of one round of probes.
pub enum Sample {
    /// Every probe passed, and these sockets answered.
    Passing(Listeners),
    Failing(ProbeError),
    /// The pod listens, but cannot become ready while the API server is away.
    WaitingForApiServer,
}

#[derive(Debug)]
pub enum Outcome {
    Started,
    Failed(ProbeError),
}

pub struct Progress {
    timeout: Duration,
    deadline: Duration,
    /// Since when the probes have passed, and on which sockets.
    passing: Option<(Duration, Listeners)>,
}

impl Progress {
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            deadline: timeout,
            passing: None,
        }
    }

    pub fn is_past_deadline(&self, now: Duration) -> bool {
        now >= self.deadline
    }

    /// Takes in a sample, and returns the outcome once there is one. A pod that is passing at the
    /// deadline may finish its run.
    pub fn record(&mut self, sample: Sample, now: Duration) -> Option<Outcome> {
        match (sample, self.passing.take()) {
            (Sample::Passing(sockets), Some((since, earlier))) if sockets == earlier => {
                if now >= since + MIN_PASSING {
                    return Some(Outcome::Started);
                }
                self.passing = Some((since, earlier));
            }
            // New sockets show that the process was restarted between two probes.
            (Sample::Passing(_), Some(_)) if self.is_past_deadline(now) => {
                return Some(Outcome::Failed(ProbeError::Restarting));
            }
            (Sample::Passing(sockets), _) => self.passing = Some((now, sockets)),
            (Sample::WaitingForApiServer, _) => self.deadline = now + self.timeout,
            (Sample::Failing(error), _) if self.is_past_deadline(now) => {
                return Some(Outcome::Failed(error));
            }
            (Sample::Failing(_), _) => {}
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes one sample a second, with a timeout of 20 s: a digit is a pass on that socket, `x` is a failure,
    /// and `w` is a wait for the API server. Returns the first outcome, and its second.
    fn outcome(samples: &str) -> Option<(bool, usize)> {
        let mut progress = Progress::new(Duration::from_secs(20));
        samples.chars().enumerate().find_map(|(second, sample)| {
            let sample = match sample {
                'x' => Sample::Failing(ProbeError::NoProbe),
                'w' => Sample::WaitingForApiServer,
                socket => Sample::Passing(Listeners::from([socket.to_string()])),
            };
            let outcome = progress.record(sample, Duration::from_secs(second as u64))?;
            Some((matches!(outcome, Outcome::Started), second))
        })
    }

    #[test]
    fn a_pod_has_started_after_ten_unbroken_seconds_on_the_same_socket() {
        assert_eq!(outcome(&"1".repeat(30)), Some((true, 10)));
        assert_eq!(
            outcome(&format!("11111x{}", "1".repeat(30))),
            Some((true, 16))
        );
        assert_eq!(
            outcome(&format!("11111{}", "2".repeat(30))),
            Some((true, 15))
        );
    }

    #[test]
    fn a_pod_fails_at_the_deadline_unless_it_is_passing_then() {
        assert_eq!(outcome(&"x".repeat(30)), Some((false, 20)));
        assert_eq!(outcome(&"12".repeat(15)), Some((false, 20)));
        assert_eq!(
            outcome(&("x".repeat(19) + &"1".repeat(20))),
            Some((true, 29))
        );
    }

    #[test]
    fn the_deadline_starts_again_while_the_api_server_is_away() {
        assert_eq!(
            outcome(&("w".repeat(50) + &"x".repeat(30))),
            Some((false, 69))
        );
    }
}
