//! Deciding from a series of samples whether a pod works. Times count from the monitor's start.

use std::time::Duration;

use installer_api::protocol::Exits;

use super::probing::{Listeners, ProbeError};

/// A controller that is alive sees a crash loop first by this much, since only it learns the exit code.
const CONTROLLERS_TURN: Duration = Duration::from_secs(3);

/// What one look at the pod finds.
pub struct Sample {
    pub probes: Result<(), ProbeError>,
    /// The pod's listening sockets or, if it cannot be probed, its running containers.
    pub sockets: Listeners,
    /// How often the kubelet has restarted it, going by its logs.
    pub restarts: u32,
    /// The pod needs the API server, which is away.
    pub lacks_api_server: bool,
    /// Another critical pod, which this one may need, has just been replaced.
    pub has_new_neighbour: bool,
}

#[derive(Debug)]
pub enum Outcome {
    Passed,
    Failed(ProbeError),
}

pub struct Progress {
    /// How long every probe must pass without a break.
    min_passing: Duration,
    timeout: Duration,
    deadline: Duration,
    /// Since when the probes have passed, on which sockets, and after how many restarts.
    passing: Option<(Duration, Listeners, u32)>,
    exits: Exits,
    /// After how many restarts it was last seen to listen.
    listened_after: Option<u32>,
    crash_looping_since: Option<Duration>,
}

impl Progress {
    pub fn new(min_passing: Duration, timeout: Duration) -> Self {
        Self {
            min_passing,
            timeout,
            deadline: timeout,
            passing: None,
            exits: Exits::default(),
            listened_after: None,
            crash_looping_since: None,
        }
    }

    /// After a reboot, the pod may exit until the pods that it needs are back.
    pub fn excuse_first_exits(&mut self) {
        self.exits.excuse(Duration::ZERO);
    }

    /// The pod exited as soon as it had started, which is when time begins.
    pub fn record_first_exit(&mut self) {
        self.exits.record(1, Duration::ZERO);
    }

    pub fn is_past_deadline(&self, now: Duration) -> bool {
        now >= self.deadline
    }

    /// Takes in a sample, and returns the outcome once there is one. A pod that is passing at the
    /// deadline may finish its run.
    pub fn record(&mut self, sample: Sample, now: Duration) -> Option<Outcome> {
        if self.is_crash_looping(&sample, now) {
            return Some(Outcome::Failed(ProbeError::Restarting));
        }
        let Sample {
            probes,
            sockets,
            restarts,
            lacks_api_server,
            ..
        } = sample;
        match (probes, self.passing.take()) {
            (Ok(()), Some(earlier)) if (&sockets, restarts) == (&earlier.1, earlier.2) => {
                if now >= earlier.0 + self.min_passing {
                    return Some(Outcome::Passed);
                }
                self.passing = Some(earlier);
            }
            // The process was restarted between two samples.
            (Ok(()), Some(_)) if self.is_past_deadline(now) => {
                return Some(Outcome::Failed(ProbeError::Restarting));
            }
            (Ok(()), _) => self.passing = Some((now, sockets, restarts)),
            // kube-scheduler, for one, listens but is not ready until it has heard from the API server.
            (Err(_), _) if lacks_api_server && !sockets.is_empty() => {
                self.deadline = now + self.timeout
            }
            (Err(error), _) if self.is_past_deadline(now) => return Some(Outcome::Failed(error)),
            (Err(_), _) => {}
        }
        None
    }

    fn is_crash_looping(&mut self, sample: &Sample, now: Duration) -> bool {
        let is_down = sample.probes.is_err() && sample.sockets.is_empty();
        if !sample.sockets.is_empty() {
            self.listened_after = Some(sample.restarts);
        }
        if sample.lacks_api_server || sample.has_new_neighbour {
            self.exits.excuse(now);
        }
        // The logs show an exit only when the kubelet restarts the container, which it does ever later.
        let has_just_exited = is_down && self.listened_after == Some(sample.restarts);
        self.exits
            .record(sample.restarts.saturating_add(has_just_exited.into()), now);

        if !is_down || self.exits.crash_loop_from().is_none_or(|from| now < from) {
            self.crash_looping_since = None;
            return false;
        }
        now >= *self.crash_looping_since.get_or_insert(now) + CONTROLLERS_TURN
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes one sample a second, with a timeout of 60 s. A digit is a pass after that many restarts, `x`
    /// is a failure, `r` is one just after a restart, and `w` and `R` are those two with no API server.
    /// `n` is a failure just after another pod was replaced.
    /// Returns the first outcome, and its second.
    fn outcome(runs: &[(&str, usize)]) -> Option<(bool, usize)> {
        let mut progress = Progress::new(Duration::from_secs(10), Duration::from_secs(60));
        let samples: String = runs
            .iter()
            .map(|(text, times)| text.repeat(*times))
            .collect();
        let mut restarts = 0;
        samples.chars().enumerate().find_map(|(second, sample)| {
            let passes = sample.to_digit(10);
            restarts = passes.unwrap_or(restarts + u32::from(matches!(sample, 'r' | 'R')));
            let listens = passes.is_some() || sample == 'w';
            let sample = Sample {
                probes: passes.map(drop).ok_or(ProbeError::NotStarted),
                sockets: listens.then(|| restarts.to_string()).into_iter().collect(),
                restarts,
                lacks_api_server: matches!(sample, 'w' | 'R'),
                has_new_neighbour: sample == 'n',
            };
            let outcome = progress.record(sample, Duration::from_secs(second as u64))?;
            Some((matches!(outcome, Outcome::Passed), second))
        })
    }

    #[test]
    fn a_pod_has_started_after_ten_unbroken_seconds_on_the_same_socket() {
        assert_eq!(outcome(&[("0", 30)]), Some((true, 10)));
        assert_eq!(outcome(&[("0", 5), ("x", 1), ("0", 30)]), Some((true, 16)));
        assert_eq!(outcome(&[("0", 5), ("1", 30)]), Some((true, 15)));
    }

    #[test]
    fn a_pod_fails_at_the_deadline_unless_it_is_passing_then() {
        assert_eq!(outcome(&[("x", 90)]), Some((false, 60)));
        assert_eq!(outcome(&[("01", 45)]), Some((false, 60)));
        assert_eq!(outcome(&[("x", 59), ("0", 20)]), Some((true, 69)));
    }

    #[test]
    fn the_deadline_starts_again_while_the_api_server_is_away() {
        assert_eq!(outcome(&[("w", 90), ("x", 90)]), Some((false, 149)));
    }

    #[test]
    fn exits_while_a_neighbour_restarts_do_not_count() {
        assert_eq!(
            outcome(&[("nxr", 1), ("x", 10), ("r", 1), ("x", 10), ("2", 20)]),
            Some((true, 34))
        );
    }

    #[test]
    fn a_crash_loop_fails_early_unless_the_api_server_is_away() {
        assert_eq!(
            outcome(&[("xxr", 1), ("x", 10), ("r", 1), ("x", 60)]),
            Some((false, 20))
        );
        assert_eq!(outcome(&[("0", 9), ("1", 9), ("x", 60)]), Some((false, 27)));
        assert_eq!(
            outcome(&[("xxR", 1), ("x", 10), ("R", 1), ("x", 60)]),
            Some((false, 60))
        );
    }
}
