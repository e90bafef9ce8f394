//! Whether a queue grew all through a run, as it does at any rate above the target's capacity.

use culvert_results::Histogram;

use super::recorder::Sample;
use super::schedule::Schedule;
use crate::clock::{MILLISECOND, Nanos, SECOND};

/// Latency that rises by this share of the time that passes means that the rate is that much
/// above the capacity.
const OVERLOAD: f64 = 0.0025;
/// A smaller rise is noise, however short the run.
const LEAST_RISE: Nanos = 5 * MILLISECOND;
/// With fewer calls in a quarter, chance alone would often show a rise.
const FEWEST_CALLS: u64 = 4;
/// With fewer than this, quartiles say too little, and the extremes stand in for them.
const FEWEST_FOR_QUARTILES: u64 = 20;

/// Latency from the schedule, by the quarter of the run in which each call was due.
pub(super) struct Backlog {
    start: Nanos,
    quarter: Nanos,
    quarters: [Histogram; 4],
    /// When the latest call was sent.
    last_sent: Nanos,
}

impl Backlog {
    /// `None` for a run without a rate or without an end.
    pub(super) fn new(schedule: &Schedule, start: Nanos) -> Option<Self> {
        let length = schedule.total()? as f64 / schedule.rate? * SECOND as f64;
        Some(Self {
            start,
            quarter: (length as Nanos / 4).max(1),
            quarters: Default::default(),
            last_sent: start,
        })
    }

    pub(super) fn record(&mut self, sample: &Sample) {
        let latency = sample.latency();
        let due = sample
            .end
            .saturating_sub(latency)
            .saturating_sub(self.start);
        self.quarters[(due / self.quarter).min(3) as usize].record(latency);
        self.last_sent = self.last_sent.max(sample.end - sample.service);
    }

    /// How much of the time `elapsed` was only a wait for the last calls, given the `length` of the
    /// schedule and the `mean` time of a call. A target that fell behind needed all of it.
    pub(super) fn drain(&self, elapsed: Nanos, length: Nanos, mean: Nanos) -> Nanos {
        if self.growth().is_some() {
            return 0;
        }
        // A schedule shorter than a call never has as many in flight as its rate would bring.
        let load = length.max(self.last_sent - self.start).max(mean);
        let drain = elapsed.saturating_sub(load);
        match self.quarters.iter().find(|it| it.count() > 0) {
            _ if self.quarters.iter().all(|it| it.count() >= FEWEST_CALLS) => drain,
            // With too few calls to show a queue, only the first ones are known to have met none.
            first => drain.min(first.map_or(0, Histogram::max)),
        }
    }

    /// The median latency of the first quarter and of the last, if it kept rising between them.
    /// A single stall does not count, as it raises only one of the two halves that are compared.
    pub(super) fn growth(&self) -> Option<[Nanos; 2]> {
        let [first, .., last] = &self.quarters;
        let margin = match self.quarters.iter().map(Histogram::count).min()? {
            ..FEWEST_CALLS => return None,
            FEWEST_CALLS..FEWEST_FOR_QUARTILES => 0.0,
            _ => 25.0,
        };
        let medians = self.quarters.each_ref().map(|it| it.percentile(50.0));
        let rise = LEAST_RISE.max((2.0 * OVERLOAD * self.quarter as f64) as Nanos);
        let rose = |from: usize| medians[from + 2].saturating_sub(medians[from]) > rise;
        let beyond_chance = last.percentile(margin) > first.percentile(100.0 - margin);
        (rose(0) && rose(1) && beyond_chance).then_some([medians[0], medians[3]])
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::client::Outcome;

    /// Whether 5 s at 100 calls a second show growth, given each call's latency in milliseconds.
    fn grows(latency: impl FnMut(u64) -> f64) -> bool {
        run(500, latency).0.growth().is_some()
    }

    /// Spreads `calls` over 5 s, and also returns when the last of them ended.
    fn run(calls: u64, mut latency: impl FnMut(u64) -> f64) -> (Backlog, Nanos) {
        let mut elapsed = 0;
        let mut backlog = Backlog {
            start: 0,
            quarter: 5 * SECOND / 4,
            quarters: Default::default(),
            last_sent: 0,
        };
        for index in 0..calls {
            let service = (latency(index) * 1e6) as Nanos;
            let end = index * 5 * SECOND / calls + service;
            elapsed = end.max(elapsed);
            backlog.record(&Sample {
                end,
                service,
                ..Sample::of(Outcome::Http(200))
            });
        }
        (backlog, elapsed)
    }

    #[test]
    fn rates_leave_out_the_drain_only_where_the_target_kept_up() {
        let rate = |calls: u64, latency: fn(u64) -> f64| {
            let (backlog, elapsed) = run(calls, latency);
            let mean = (0..calls).map(latency).sum::<f64>() * 1e6 / calls as f64;
            let load = elapsed - backlog.drain(elapsed, 5 * SECOND, mean as Nanos);
            (calls as f64 * 1e10 / load as f64).round() / 10.0
        };
        assert_eq!(rate(50, |_| 5000.0), 10.0);
        assert_eq!(rate(50, |index| (index % 5 * 1000) as f64), 10.0);
        assert_eq!(rate(5, |_| 4000.0), 1.0);
        // One at a time, in 200 ms and in 5 s.
        assert_eq!(rate(50, |index| (200 + index * 100) as f64), 5.0);
        assert_eq!(rate(5, |index| (5000 + index * 4000) as f64), 0.3);
        // All at once, in 50 s.
        assert_eq!(rate(50, |_| 50_000.0), 1.0);
    }

    #[test]
    fn a_queue_grows_only_above_the_capacity() {
        for (capacity, expected) in [(50.0, true), (94.0, true), (99.5, true), (100.1, false)] {
            let (service, mut free) = (1000.0 / capacity, 0.0_f64);
            let queue = |index| {
                let due = index as f64 * 10.0;
                free = free.max(due) + service;
                free - due
            };
            assert_eq!(grows(queue), expected, "{capacity}");
        }
    }

    #[test]
    fn a_stall_or_a_wide_spread_is_no_growth() {
        for stall in [0..125, 125..250, 250..375, 375..500] {
            assert!(!grows(|index| if stall.contains(&index) {
                900.0
            } else {
                1.0
            }));
        }
        let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
        assert!((0..100).all(|_| !grows(|_| random.random_range(1.0..2000.0))));
    }
}
