//! Telling a crash loop from an exit that is not the pod's fault. The controller and the startup
//! monitor both use this rule.

use std::time::Duration;

/// A pod may exit at first while something that it needs is starting. The kubelet has tried it three
/// times within this long.
const TIME_TO_RECOVER: Duration = Duration::from_secs(15);
/// Two exits further apart than this may have separate causes, such as a lost lease, so it takes a third.
const RELATED_EXITS: Duration = Duration::from_secs(90);
/// The kubelet forgets a container's failures after the same time.
const MEMORY: Duration = Duration::from_secs(600);
/// How long after a disturbance a pod may still exit because of it.
const AFTERMATH: Duration = Duration::from_secs(30);

/// The kubelet restarts a container at once, and then only after 10 s. So more new exits than this show that
/// it has been out of touch.
const MAX_AT_ONCE: u32 = 2;

/// The exits of one pod. Times count from any fixed point.
#[derive(Clone, Debug, Default)]
pub struct Exits {
    /// How many there have been, whether or not they count.
    total: u32,
    /// When each of those that count was seen.
    times: Vec<Duration>,
    excused_until: Duration,
}

impl Exits {
    /// Takes in the number of times that the pod has exited so far.
    pub fn record(&mut self, total: u32, now: Duration) {
        self.times.retain(|time| now < *time + MEMORY);
        let new = total.saturating_sub(self.total);
        if new > MAX_AT_ONCE {
            self.excuse(now);
        }
        if now >= self.excused_until {
            self.times.extend((0..new).map(|_| now));
        }
        self.total = self.total.max(total);
    }

    /// Something other than the pod, such as a reboot or an API outage, explains its exits so far and
    /// those that follow soon.
    pub fn excuse(&mut self, now: Duration) {
        self.times.clear();
        self.excused_until = now + AFTERMATH;
    }

    /// The exits of the pod that replaces this one. Whatever made this one exit may do the same to that.
    pub fn of_successor(&self) -> Self {
        Self {
            excused_until: if self.total > 0 {
                self.excused_until
            } else {
                Duration::ZERO
            },
            ..Self::default()
        }
    }

    /// From when the pod counts as crash-looping, if it is down then.
    pub fn crash_loop_from(&self) -> Option<Duration> {
        match self.times[..] {
            [first, second] if second <= first + RELATED_EXITS => Some(first + TIME_TO_RECOVER),
            [first, _, _, ..] => Some(first + TIME_TO_RECOVER),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn loop_from(excused_at: Option<u64>, exits_at: &[u64]) -> Option<u64> {
        let mut exits = Exits::default();
        if let Some(time) = excused_at {
            exits.excuse(Duration::from_secs(time));
        }
        for (total, time) in (1..).zip(exits_at) {
            exits.record(total, Duration::from_secs(*time));
        }
        exits.crash_loop_from().map(|time| time.as_secs())
    }

    #[test]
    fn a_loop_is_two_exits_close_together_or_three_in_ten_minutes() {
        assert_eq!(loop_from(None, &[5]), None);
        assert_eq!(loop_from(None, &[5, 7]), Some(20));
        assert_eq!(loop_from(None, &[5, 200]), None);
        assert_eq!(loop_from(None, &[5, 200, 400]), Some(20));
        assert_eq!(loop_from(None, &[5, 400, 800]), None);
    }

    #[test]
    fn exits_that_the_kubelet_reports_late_do_not_count() {
        for (total, is_loop) in [(2, true), (3, false)] {
            let mut exits = Exits::default();
            exits.record(total, Duration::from_secs(100));
            assert_eq!(exits.crash_loop_from().is_some(), is_loop);
        }
    }

    #[test]
    fn exits_soon_after_a_disturbance_do_not_count() {
        assert_eq!(loop_from(Some(0), &[1, 3, 14, 35]), None);
        assert_eq!(loop_from(Some(0), &[1, 3, 14, 35, 76]), Some(50));
    }
}
