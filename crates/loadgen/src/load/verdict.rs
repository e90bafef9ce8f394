//! Whether a run applied the load that was asked for, and if not, what held it back.

use culvert_results::format::Unit;
use culvert_results::{Figure, Histogram, Limit, Verdict, go};

use super::counters::Counters;
use super::schedule::{Arrivals, Schedule};
use crate::client::{Cause, Outcome};
use crate::clock::{self, MILLISECOND, Nanos};

/// Calls are off their schedule when, at one of these percentiles, the delay is beyond its bound.
/// A shared machine's ordinary hiccups stay below them.
const DELAY_BOUNDS: [(f64, Nanos); 2] = [(99.0, 50 * MILLISECOND), (90.0, 10 * MILLISECOND)];
/// The share of calls that may be dropped, or fail because this machine ran out of resources.
pub(super) const TOLERATED: f64 = 0.01;
/// A thread or a worker that is busy for more of the time than this has no room to catch up.
const SATURATED: f64 = 0.9;
/// The share of the rate that Fortio's pacing must leave.
const ENOUGH_PLANNED: f64 = 0.95;
/// So few calls are no load, whatever share of a small run they are.
const FEW_CALLS: f64 = 10.0;
/// Below this length, a run's processor time is mostly its start.
const SHORTEST_FOR_CPU: Nanos = 100 * MILLISECOND;

pub(super) fn assess(schedule: &Schedule, counters: &Counters) -> Verdict {
    let failing = |test: fn(Cause) -> bool| {
        counters.share(|outcome| matches!(outcome, Outcome::Failed(cause) if test(cause)))
    };
    let exhausted = failing(|cause| cause == Cause::Resources);
    let unanswered = failing(|cause| !matches!(cause, Cause::Status(_)));
    let busy = |time: Nanos| match counters.elapsed < SHORTEST_FOR_CPU {
        true => 0.0,
        false => (time as f64 / counters.elapsed as f64).min(1.0),
    };

    if counters.calls() == 0 {
        let explanation = match counters.whole.open_streams() {
            0 => "The run ended before its first call, so nothing was measured.",
            _ => "No stream had ended, so only first bytes and events were measured.",
        };
        return Verdict {
            valid: false,
            ..valid(explanation)
        };
    }
    if exhausted > TOLERATED {
        let reason = format!(
            "{} of the calls failed for want of descriptors or local ports. \
             Raise `ulimit -n`, or open fewer connections.",
            percent(exhausted)
        );
        return invalid(Limit::Generator, reason);
    }
    if unanswered > 0.5 {
        let explanation = format!(
            "The target did not answer: {} of the calls got no usable reply, so the times are \
             those of failures. See their causes.",
            percent(unanswered)
        );
        return Verdict {
            explanation,
            ..invalid(Limit::Target, String::new())
        };
    }
    match schedule.rate {
        Some(rate) => {
            let plan = assess_plan(schedule, rate);
            match find_delay(schedule, rate, counters, busy(counters.busiest_or_starved)) {
                None => plan,
                Some(delay) if plan.valid => delay,
                Some(delay) => Verdict {
                    explanation: format!("{} {}", delay.explanation, plan.explanation),
                    ..delay
                },
            }
        }
        None if busy(counters.busiest) > SATURATED => {
            let reason = format!(
                "a thread used {} of a core, so the target may be able to take more. \
                 Give the generator more cores, or merge several.",
                percent(busy(counters.busiest))
            );
            invalid(Limit::Generator, reason)
        }
        // That is expected where generator and target are meant to share a machine.
        None if busy(counters.busiest_or_starved) > SATURATED => valid(&format!(
            "A thread of the generator ran {} of the time, and waited for a core for most of the \
             rest. With cores of its own, it may get more from the target.",
            percent(busy(counters.busiest))
        )),
        None => valid("The generator had processor time to spare."),
    }
}

/// A single failure loses all the bytes of its connection, however many blocks went before.
pub(super) fn assess_bulk(schedule: &Schedule, counters: &Counters) -> Verdict {
    let verdict = assess(schedule, counters);
    if !verdict.valid || counters.errors.count() == 0 {
        return verdict;
    }
    let reason = "a transfer failed, and none of its bytes are counted. See the causes. \
                  A slow path needs a longer -timeout to drain.";
    invalid(Limit::Target, reason.into())
}

/// `None` if the calls kept to their schedule.
fn find_delay(schedule: &Schedule, rate: f64, counters: &Counters, busy: f64) -> Option<Verdict> {
    let workers = schedule.workers as u64;
    let needed = |service: f64| workers_needed(schedule.pacing.arrivals, rate, service);
    let (late, waited) = (excess(&counters.lateness), excess(&counters.wait));
    let dropping = counters.dropped_share() > TOLERATED;
    let missed = counters.rate() < SATURATED * rate && needed(counters.service.mean()) > workers;
    // A single slow call in a short run lowers its rate without any call being late.
    let missed = missed && counters.wait.percentile(50.0) > 0;
    let symptom = match (dropping, waited, late) {
        (true, ..) => Some(format!(
            "{} of the calls were never sent",
            percent(counters.dropped_share())
        )),
        (_, Some((p, delay)), _) => Some(format!(
            "at p{p}, calls waited {} for a free worker",
            time(delay as f64)
        )),
        (_, _, Some((p, delay))) => Some(format!(
            "at p{p}, calls were sent {} late",
            time(delay as f64)
        )),
        _ => missed.then(|| {
            format!(
                "only {:.0} of {rate} calls a second were made",
                counters.rate()
            )
        }),
    }?;

    if busy > SATURATED {
        let reason = format!(
            "{symptom}. Its busiest thread ran or waited for a core {} of the time. \
             Give it more cores, or merge several.",
            percent(busy)
        );
        return Some(invalid(Limit::Generator, reason));
    }
    let fastest = match counters.successes(Figure::Service) {
        successes if successes.count() > 0 => successes.percentile(0.0),
        _ => counters.service.percentile(0.0),
    } as f64;
    let median = counters.service.percentile(50.0) as f64;
    // Where even the fastest call would not do, or service times show no queue in the target.
    let steady = workers == 1 || median < 1.5 * fastest;
    let count = needed(counters.service.mean().max(median));
    // Fast failures can leave workers enough, however slow the successes are.
    let too_few =
        count > workers && (needed(fastest) > workers || (steady && needed(median) > workers));
    let remedy = if schedule.is_open() {
        "-max-in-flight"
    } else {
        "-c"
    };
    let mut verdict = if too_few {
        let reason = format!(
            "{symptom}. At {} a call, this rate needs {count} calls in flight and had {workers}. \
             Raise {remedy}.",
            time(counters.service.mean())
        );
        invalid(Limit::Connections, reason)
    } else if generator_explains(schedule, rate, counters) {
        let reason = format!(
            "{symptom}. It was held up for as much as {}. Give it a core of its own.",
            time(counters.lateness.max().max(counters.dropped.lateness) as f64)
        );
        return Some(invalid(Limit::Generator, reason));
    } else {
        let mut reason = format!(
            "{symptom}. Service time ran from {} to {}, with a median of {}. \
             Callers would have seen the latency from the schedule.",
            time(fastest),
            time(counters.service.max() as f64),
            time(median)
        );
        if count > workers {
            reason += &format!(" If the target is not saturated, raise {remedy} to {count}.");
        }
        invalid(Limit::Target, reason)
    };
    verdict.connections_needed = Some(count).filter(|&count| count > workers);
    Some(verdict)
}

/// Whether the schedule itself, if kept, is the load that was asked for.
fn assess_plan(schedule: &Schedule, rate: f64) -> Verdict {
    let (workers, asked) = (schedule.workers, schedule.pacing.workers);
    let fewer = match workers < asked {
        true => format!(" There were calls for only {workers} of the {asked} workers."),
        false => String::new(),
    };
    let planned = schedule.planned_rate().unwrap_or(rate);
    if planned >= (1.0 - TOLERATED) * rate {
        return valid(&format!("The calls were sent on schedule.{fewer}"));
    }
    let calls = schedule.total().unwrap_or(0) as f64;
    // The remainder of `-n` follows the other calls, and does not lighten the load that they met.
    let bulk = match schedule.extra as f64 <= (1.0 - ENOUGH_PLANNED) * calls {
        true => Schedule {
            extra: 0,
            ..*schedule
        }
        .planned_rate(),
        false => None,
    };
    let missing = calls * (rate / planned - 1.0);
    let valid = bulk.unwrap_or(planned) >= ENOUGH_PLANNED * rate || missing <= FEW_CALLS;
    let headline = match valid {
        true => "The calls were sent on schedule, but",
        false => "Less was sent than was asked for:",
    };
    let explanation = format!(
        "{headline} with so few calls for each worker, Fortio's pacing gives {} of {rate} calls \
         a second.{fewer} Use -arrivals even, a lower -c or a longer run.",
        go::float_digits(planned, 4)
    );
    Verdict {
        valid,
        limit: (!valid).then_some(Limit::Generator),
        explanation,
        connections_needed: None,
    }
}

/// For a run whose calls were all sent, but whose median latency kept rising `from` one `to` another.
pub(super) fn growing_backlog([from, to]: [Nanos; 2]) -> Verdict {
    let reason = format!(
        "its backlog grew all through the run. The median latency rose from {} in the first \
         quarter to {} in the last, and a longer run would show more. Lower the rate.",
        time(from as f64),
        time(to as f64)
    );
    invalid(Limit::Target, reason)
}

/// Whether more of the lost time is the generator's lateness than the target's slowness.
fn generator_explains(schedule: &Schedule, rate: f64, counters: &Counters) -> bool {
    if schedule.pacing.catch_up && !schedule.is_open() {
        // A reply that hangs to the end of the run makes no later call wait.
        return match counters.dropped_share() > TOLERATED {
            true => counters.dropped.late > counters.dropped.calls / 2,
            false => counters.lateness.mean() > counters.wait.mean(),
        };
    }
    // Where calls are dropped and do not wait, only delays beyond a worker's period lose any.
    let period = (schedule.workers as f64 / rate * 1e9) as Nanos;
    let beyond = |histogram: &Histogram| -> u128 {
        let steps = histogram.hdr().iter_recorded();
        let excess = steps.map(|s| {
            (
                s.value_iterated_to().saturating_sub(period),
                s.count_at_value(),
            )
        });
        excess
            .map(|(excess, count)| u128::from(excess) * u128::from(count))
            .sum()
    };
    let late = excess(&counters.lateness).is_some() && counters.dropped_share() <= TOLERATED;
    late || beyond(&counters.lateness) > beyond(&counters.service)
}

/// By Little's law, with room to catch up, or for the bursts of random arrivals.
fn workers_needed(arrivals: Arrivals, rate: f64, service: f64) -> u64 {
    let busy = rate * service / clock::SECOND as f64;
    let needed = match arrivals {
        Arrivals::Poisson => busy + 3.0 * busy.sqrt(),
        Arrivals::Closed | Arrivals::Even => busy / SATURATED,
    };
    needed.ceil() as u64
}

/// The first percentile at which `delays` is beyond its bound, and the delay there.
fn excess(delays: &Histogram) -> Option<(f64, Nanos)> {
    let measured =
        DELAY_BOUNDS.map(|(percentile, bound)| (percentile, delays.percentile(percentile), bound));
    let beyond = measured.into_iter().find(|(_, delay, bound)| delay > bound);
    beyond.map(|(percentile, delay, _)| (percentile, delay))
}

fn valid(explanation: &str) -> Verdict {
    Verdict {
        valid: true,
        limit: None,
        explanation: explanation.into(),
        connections_needed: None,
    }
}

fn invalid(limit: Limit, reason: String) -> Verdict {
    let headline = match limit {
        Limit::Generator => "The generator was the limit",
        Limit::Connections => "Too few connections for the rate",
        Limit::Target => "The target fell behind",
    };
    Verdict {
        valid: false,
        limit: Some(limit),
        explanation: format!("{headline}: {reason}"),
        connections_needed: None,
    }
}

fn percent(share: f64) -> String {
    format!("{:.1} percent", share * 100.0)
}

fn time(nanos: f64) -> String {
    Unit::Seconds.format(nanos / 1e9)
}

#[cfg(test)]
mod tests;
