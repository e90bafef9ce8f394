//! When each call is due. This is arithmetic only: Fortio's, to the call.

use std::time::Duration;

use crate::clock::{self, MILLISECOND, Nanos, SECOND};

/// What decides when a call is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Arrivals {
    /// Each worker keeps its own schedule, and waits for its reply.
    Closed,
    /// Calls arrive at equal gaps, whatever became of earlier ones.
    Even,
    /// Calls arrive at random, whatever became of earlier ones.
    Poisson,
}

impl Arrivals {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::Even => "even",
            Self::Poisson => "poisson",
        }
    }
}

/// What the flags say about pacing, apart from the rate.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pacing {
    pub(super) arrivals: Arrivals,
    /// As asked for. In the open loop, the cap on calls in flight.
    pub(super) workers: usize,
    pub(super) duration: Option<Duration>,
    /// Overrides the duration.
    pub(super) exactly: Option<u64>,
    pub(super) uniform: bool,
    pub(super) jitter: bool,
    pub(super) catch_up: bool,
    /// Whether to widen the gaps, as Fortio does, so that the last call falls at the very end. The
    /// target then gets less than the rate, which a step must not be credited with.
    pub(super) stretch: bool,
}

/// One stretch of load at one rate.
#[derive(Clone, Copy, Debug)]
pub(super) struct Schedule {
    pub(super) pacing: Pacing,
    /// Calls per second, or `None` for as many as can be made.
    pub(super) rate: Option<f64>,
    /// Those that take part.
    pub(super) workers: usize,
    /// For each worker, where the number is known. Worker 0 makes `extra` more.
    pub(super) calls_each: Option<u64>,
    pub(super) extra: i64,
}

impl Schedule {
    pub(super) fn new(pacing: Pacing, rate: Option<f64>) -> Self {
        let mut schedule = Self {
            pacing,
            rate,
            workers: pacing.workers,
            calls_each: None,
            extra: 0,
        };
        let Some(mut total) = schedule.total().filter(|_| !schedule.is_open()) else {
            return schedule;
        };
        if rate.is_some() {
            total = total.max(2);
            schedule.workers = (pacing.workers as u64).min(total / 2) as usize;
        }
        let each = total / schedule.workers as u64;
        let planned = each * schedule.workers as u64;
        schedule.calls_each = Some(each);
        schedule.extra = pacing
            .exactly
            .map_or(0, |exactly| exactly as i64 - planned as i64);
        schedule
    }

    /// An instant by which the threads will have woken and set up their workers.
    pub(super) fn start_soon(&self) -> Nanos {
        clock::now() + 2 * MILLISECOND + 5_000 * self.workers as Nanos
    }

    pub(super) fn is_open(&self) -> bool {
        self.pacing.arrivals != Arrivals::Closed
    }

    /// The calls asked for, where that is a number.
    pub(super) fn total(&self) -> Option<u64> {
        let timed = self.rate.zip(self.pacing.duration);
        let timed = timed.map(|(rate, duration)| (rate * duration.as_secs_f64()) as u64);
        self.pacing.exactly.or(timed)
    }

    /// How long the load lasts, unless that is left to the count or to a signal.
    pub(super) fn time_limit(&self) -> Option<Nanos> {
        let duration = self
            .pacing
            .duration
            .filter(|_| self.pacing.exactly.is_none());
        duration.map(clock::nanos)
    }

    /// The rate that a perfect generator would reach against an instant target, where Fortio's
    /// arithmetic can lower it: calls that do not divide among the workers are lost or left to the
    /// first, and `-uniform` lengthens the run.
    pub(super) fn planned_rate(&self) -> Option<f64> {
        let each = self.rate.and(self.calls_each)?;
        let calls = (each * self.workers as u64).saturating_add_signed(self.extra);
        let [first, last] = [0, self.workers - 1].map(|worker| {
            let slots = self.slots(worker, 0);
            slots.close.unwrap_or(slots.due(slots.count - 1))
        });
        Some(calls as f64 / clock::seconds(first.max(last).max(1)))
    }

    /// The closed loop of `worker`, in a run that begins at `start`.
    pub(super) fn slots(&self, worker: usize, start: Nanos) -> Slots {
        let extra = if worker == 0 { self.extra } else { 0 };
        // At maximum speed every worker calls at least once, even if that overshoots.
        let count = self
            .calls_each
            .map(|each| each.saturating_add_signed(extra).max(1));
        let gap = self.rate.map_or(0.0, |rate| SECOND as f64 / rate);
        let shift = if self.pacing.uniform {
            gap * worker as f64
        } else {
            0.0
        };
        let first = start.saturating_add(shift as Nanos);
        let stretch = match (count, self.pacing.duration) {
            (Some(count @ 2..), Some(_)) if self.pacing.stretch => {
                count as f64 / (count - 1) as f64
            }
            _ => 1.0,
        };
        let period = gap * self.workers as f64 * stretch;
        let length = count
            .filter(|_| !self.pacing.stretch)
            .map(|count| count as f64 * period);
        Slots {
            first,
            period,
            close: length.map(|length| start.saturating_add(length as Nanos)),
            count: count.unwrap_or(u64::MAX),
            end: first.saturating_add(self.time_limit().unwrap_or(Nanos::MAX)),
        }
    }
}

/// The calls of one worker in a closed loop.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slots {
    pub(super) first: Nanos,
    period: f64,
    pub(super) count: u64,
    pub(super) end: Nanos,
    /// Without the stretch the last call has its gap too, which ends here.
    pub(super) close: Option<Nanos>,
}

impl Slots {
    pub(super) fn due(&self, index: u64) -> Nanos {
        self.first
            .saturating_add((index as f64 * self.period) as Nanos)
    }

    /// How many calls are due before `instant`.
    pub(super) fn due_before(&self, instant: Nanos) -> u64 {
        let periods = instant.saturating_sub(self.first) as f64 / self.period;
        (periods.ceil() as u64).min(self.count)
    }

    /// Whether a worker that is late for call `index` gives up. The last call is always a little
    /// past the end, and the first two are always made.
    pub(super) fn is_over(&self, index: u64, now: Nanos) -> bool {
        now > self.end && index >= 2 && index != self.count - 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pacing(workers: usize, seconds: u64, exactly: Option<u64>) -> Pacing {
        Pacing {
            arrivals: Arrivals::Closed,
            workers,
            duration: Some(Duration::from_secs(seconds)).filter(|_| seconds > 0),
            exactly,
            uniform: false,
            jitter: false,
            catch_up: true,
            stretch: true,
        }
    }

    fn counts(pacing: Pacing, rate: Option<f64>) -> Vec<u64> {
        let schedule = Schedule::new(pacing, rate);
        (0..schedule.workers)
            .map(|worker| schedule.slots(worker, 0).count)
            .collect()
    }

    #[test]
    fn call_counts_are_fortios() {
        assert_eq!(counts(pacing(16, 1, None), Some(100.0)), [6; 16]);
        assert_eq!(counts(pacing(4, 5, Some(11)), Some(20.0)), [5, 2, 2, 2]);
        assert_eq!(counts(pacing(16, 1, None), Some(7.0)), [2, 2, 2]);
        assert_eq!(counts(pacing(4, 1, None), Some(0.1)), [2]);
        assert_eq!(counts(pacing(4, 5, Some(1)), Some(8.0)), [1]);
        assert_eq!(counts(pacing(4, 5, Some(1)), None), [1, 1, 1, 1]);
        assert_eq!(counts(pacing(3, 5, Some(10)), None), [4, 3, 3]);
    }

    #[test]
    fn the_last_call_falls_at_the_end() {
        let slots = Schedule::new(pacing(2, 2, None), Some(50.0)).slots(1, 7);
        assert_eq!(slots.due(0), 7);
        assert!(slots.due(49).abs_diff(7 + 2 * SECOND) <= 1);
        assert!(slots.is_over(48, 3 * SECOND) && !slots.is_over(49, 3 * SECOND));
        assert_eq!(
            [0, 8, 3 * SECOND].map(|now| slots.due_before(now)),
            [0, 1, 50]
        );
    }

    #[test]
    fn a_step_has_the_gaps_of_its_rate() {
        let step = Pacing {
            stretch: false,
            ..pacing(50, 1, None)
        };
        let slots = Schedule::new(step, Some(100.0)).slots(0, 0);
        assert_eq!((slots.count, slots.due(1)), (2, SECOND / 2));
        assert_eq!(slots.close, Some(SECOND));
    }

    #[test]
    fn few_calls_for_each_worker_lower_the_rate() {
        let rate = |pacing, rate| {
            Schedule::new(pacing, Some(rate))
                .planned_rate()
                .unwrap()
                .round()
        };
        let uniform = |workers, seconds| Pacing {
            uniform: true,
            ..pacing(workers, seconds, None)
        };
        assert_eq!(rate(pacing(4, 5, None), 8.0), 8.0);
        assert_eq!(rate(pacing(16, 1, None), 100.0), 100.0);
        assert_eq!(rate(pacing(4, 5, Some(11)), 20.0), 11.0);
        assert_eq!(rate(uniform(64, 2), 100.0), 75.0);
        assert_eq!(rate(uniform(10_000, 6), 2000.0), 1333.0);
        let step = Pacing {
            stretch: false,
            ..uniform(64, 2)
        };
        assert_eq!(rate(step, 100.0), 100.0);
    }

    #[test]
    fn uniform_workers_take_turns() {
        let uniform = Pacing {
            uniform: true,
            ..pacing(4, 0, None)
        };
        let slots = Schedule::new(uniform, Some(100.0)).slots(3, 0);
        assert_eq!(
            [slots.due(0), slots.due(1)],
            [30 * MILLISECOND, 70 * MILLISECOND]
        );
    }
}
