use super::*;
use crate::clock::SECOND;
use crate::load::recorder::Sample;
use crate::load::schedule::Pacing;

/// A run of 10 s at 100 calls a second, unless a test changes it.
struct Run {
    schedule: Schedule,
    counters: Counters,
}

impl Run {
    fn new(workers: usize) -> Self {
        let pacing = Pacing {
            arrivals: Arrivals::Closed,
            workers,
            duration: None,
            exactly: None,
            uniform: false,
            jitter: false,
            catch_up: true,
            stretch: true,
        };
        let mut counters = Counters::new(true, 0);
        counters.elapsed = 10 * SECOND;
        let schedule = Schedule::new(pacing, Some(100.0));
        Self { schedule, counters }
    }

    /// Adds calls with this wait, lateness and service time, in milliseconds.
    fn calls(self, count: u64, times: [u64; 3]) -> Self {
        self.ending(count, times, Outcome::Http(200))
    }

    fn ending(mut self, count: u64, times: [u64; 3], outcome: Outcome) -> Self {
        let [wait, lateness, service] = times.map(|time| time * MILLISECOND);
        for index in 0..count {
            self.counters.record(&Sample {
                wait,
                lateness,
                service,
                index,
                ..Sample::of(outcome)
            });
        }
        self
    }

    fn with(mut self, change: impl FnOnce(&mut Schedule, &mut Counters)) -> Self {
        change(&mut self.schedule, &mut self.counters);
        self
    }

    fn verdict(self) -> (Option<Limit>, Option<u64>) {
        let verdict = assess(&self.schedule, &self.counters);
        assert_eq!(verdict.valid, verdict.limit.is_none());
        (verdict.limit, verdict.connections_needed)
    }
}

#[test]
fn hiccups_and_error_replies_leave_a_run_valid() {
    let run = Run::new(2).calls(995, [0, 1, 1]).calls(5, [60, 60, 60]);
    assert_eq!(run.verdict(), (None, None));
    let run = Run::new(2).ending(1000, [0, 0, 1], Outcome::Http(503));
    assert_eq!(run.verdict(), (None, None));
}

#[test]
fn a_stall_is_blamed_on_whoever_stalled() {
    let steady = || Run::new(2).calls(900, [0, 0, 1]);
    let target = steady().calls(2, [0, 0, 1000]).calls(98, [500, 0, 1]);
    assert_eq!(target.verdict(), (Some(Limit::Target), None));
    let generator = steady().calls(100, [0, 500, 1]);
    assert_eq!(generator.verdict(), (Some(Limit::Generator), None));
}

#[test]
fn so_is_a_stall_whose_calls_were_dropped() {
    for (stall, limit) in [
        ([0, 0, 1000], Limit::Target),
        ([0, 1000, 1], Limit::Generator),
    ] {
        let run = Run::new(2).calls(900, [0, 0, 1]).calls(2, stall);
        let run = run.with(|schedule, counters| {
            (schedule.pacing.catch_up, counters.dropped.calls) = (false, 98)
        });
        assert_eq!(run.verdict(), (Some(limit), None));
    }
}

#[test]
fn so_is_a_stall_that_outlasts_the_run() {
    let hung = Run::new(2).calls(300, [0, 1, 1]).calls(2, [0, 0, 3000]);
    let hung = hung.with(|_, counters| counters.dropped.calls = 200);
    assert_eq!(hung.verdict().0, Some(Limit::Target));
    let paused = Run::new(2).calls(300, [0, 0, 1]);
    let paused =
        paused.with(|_, counters| (counters.dropped.calls, counters.dropped.late) = (200, 200));
    assert_eq!(paused.verdict().0, Some(Limit::Generator));
}

#[test]
fn a_run_without_a_call_blames_nobody() {
    let run = Run::new(2);
    let verdict = assess(&run.schedule, &run.counters);
    assert_eq!((verdict.valid, verdict.limit), (false, None));
}

#[test]
fn a_slow_but_steady_target_needs_more_connections() {
    let run = Run::new(2).calls(400, [3000, 0, 50]);
    assert_eq!(run.verdict(), (Some(Limit::Connections), Some(6)));
}

#[test]
fn a_queue_in_the_target_is_not_a_lack_of_connections() {
    let run = Run::new(8).calls(1, [0, 0, 20]).calls(499, [2000, 0, 160]);
    assert_eq!(run.verdict(), (Some(Limit::Target), Some(18)));
}

#[test]
fn random_arrivals_need_room_for_their_bursts() {
    let run = Run::new(6).calls(900, [0, 0, 40]);
    let run = run.with(|schedule, counters| {
        (schedule.pacing.arrivals, counters.dropped.calls) = (Arrivals::Poisson, 100)
    });
    assert_eq!(run.verdict(), (Some(Limit::Connections), Some(10)));
}

#[test]
fn a_saturated_generator_says_so() {
    let behind = Run::new(2).calls(400, [3000, 0, 50]);
    let behind = behind.with(|_, counters| counters.busiest_or_starved = 10 * SECOND);
    assert_eq!(behind.verdict(), (Some(Limit::Generator), None));
    for (cpu, limit) in [(5, None), (10, Some(Limit::Generator))] {
        let run = Run::new(2).calls(1000, [0, 0, 1]);
        let run =
            run.with(|schedule, counters| (schedule.rate, counters.busiest) = (None, cpu * SECOND));
        assert_eq!(run.verdict(), (limit, None));
    }
}

#[test]
fn a_generator_that_waits_for_a_core_claims_no_time_to_spare() {
    let run = Run::new(2)
        .calls(1000, [0, 0, 1])
        .with(|schedule, counters| {
            schedule.rate = None;
            (counters.busiest, counters.busiest_or_starved) = (5 * SECOND, 10 * SECOND);
        });
    let explanation = assess(&run.schedule, &run.counters).explanation;
    assert!(explanation.contains("ran 50.0 percent"), "{explanation}");
}

#[test]
fn one_failure_spoils_a_bulk_transfer() {
    let run = Run::new(1).calls(1000, [0, 0, 1]);
    assert!(assess_bulk(&run.schedule, &run.counters).valid);
    let run = run.ending(1, [0, 0, 1], Outcome::Failed(Cause::Reset));
    assert!(!assess_bulk(&run.schedule, &run.counters).valid);
}

#[test]
fn failures_to_connect_are_no_measurement() {
    for (cause, limit) in [
        (Cause::Connect, Limit::Target),
        (Cause::Resources, Limit::Generator),
    ] {
        let run = Run::new(2).ending(1000, [0, 0, 1], Outcome::Failed(cause));
        assert_eq!(run.verdict(), (Some(limit), None));
    }
}

#[test]
fn fortios_pacing_spoils_a_run_only_if_it_lightens_the_load() {
    let verdict = |rate, workers, uniform, seconds, exactly| {
        let pacing = Pacing {
            workers,
            uniform,
            exactly,
            duration: Some(std::time::Duration::from_secs(seconds)),
            ..Run::new(1).schedule.pacing
        };
        assess_plan(&Schedule::new(pacing, Some(rate)), rate)
    };
    for uniform in [false, true] {
        for size in 1..200 {
            assert!(verdict(8.0, 4, uniform, 5, Some(size)).valid, "-n {size}");
            assert!(verdict(8.0, 4, uniform, size, None).valid, "-t {size}s");
        }
    }
    let small = verdict(8.0, 4, false, 5, Some(10));
    assert!(small.explanation.contains("5 of 8 calls a second"));
    assert!(verdict(100.0, 16, false, 5, Some(1000)).valid);
    assert!(!verdict(100.0, 64, false, 5, Some(190)).valid);
    assert!(!verdict(100.0, 64, true, 2, None).valid);
    assert!(!verdict(2000.0, 10_000, true, 6, None).valid);
}

#[test]
fn more_workers_are_not_advised_where_there_were_enough() {
    let run = Run::new(4).calls(100, [0, 0, 200]);
    let run = run.ending(900, [100, 0, 1], Outcome::Http(503));
    assert_eq!(run.verdict(), (Some(Limit::Target), None));
}
