//! Tells a link that is always full from one that is full now and then.

use std::time::{Duration, Instant};

/// How much longer data must have waited than not. One large response on a fast link stays below it.
const THRESHOLD: Duration = Duration::from_millis(200);

/// A leaky bucket of the time for which data has waited for one direction of the link.
#[derive(Default)]
pub(crate) struct Congestion {
    level: Duration,
    pub(super) is_waiting: bool,
    /// When `is_waiting` last changed.
    since: Option<Instant>,
}

impl Congestion {
    pub(crate) fn set_waiting(&mut self, is_waiting: bool, now: Instant) {
        if is_waiting != self.is_waiting {
            (self.level, self.is_waiting, self.since) = (self.level(now), is_waiting, Some(now));
        }
    }

    pub(crate) fn is_congested(&self, now: Instant) -> bool {
        self.level(now) >= THRESHOLD
    }

    fn level(&self, now: Instant) -> Duration {
        let elapsed = now.saturating_duration_since(self.since.unwrap_or(now));
        match self.is_waiting {
            true => (self.level + elapsed).min(2 * THRESHOLD),
            false => self.level.saturating_sub(elapsed),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_waiting_for_most_of_the_time_counts_and_it_is_soon_forgotten() {
        for (waiting, is_congested) in [(4, false), (7, true)] {
            let (mut congestion, mut now) = (Congestion::default(), Instant::now());
            for step in 0..10_000 {
                congestion.set_waiting(step % 10 < waiting, now);
                now += Duration::from_millis(1);
            }
            assert_eq!(congestion.is_congested(now), is_congested);
            assert!(!congestion.is_congested(now + THRESHOLD));
        }
    }
}
