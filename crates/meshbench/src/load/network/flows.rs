//! Streams that fill the link, and small requests beside them.

use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::ends::{Direction, Ends, Flow};
use super::probes::{Probes, Schedule};
use crate::load::{Metric, RunFlag, Sample};
use crate::place::{Side, Testbed, received_payload};
use crate::plane::Variant;

/// Time for the link's queue to fill. A delay adds round trips, in which windows grow.
const WARM_UP: Duration = Duration::from_millis(500);
const WARM_UP_ROUND_TRIPS: u32 = 20;
/// The buffers on the way count as full once they take in less than this in one step.
const SETTLED_BYTES: u64 = 4 << 20;
const SETTLING_STEP: Duration = Duration::from_millis(250);
const MAX_SETTLING_STEPS: usize = 20;
/// With 90 busy flows, these still fit in one tunnel of 100 streams.
const PROBE_CONNECTIONS: usize = 8;
const GAP_ON_OPEN: Duration = Duration::from_millis(50);
const GAP_ON_NEW: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Flows {
    pub(crate) count: u16,
    pub(crate) direction: Direction,
    /// Whether small requests are timed beside them.
    pub(crate) probed: bool,
}

impl Flows {
    pub(in crate::load) fn run(
        self,
        testbed: &Testbed,
        variant: &Variant,
        length: Duration,
    ) -> Result<Sample> {
        let ends = Ends::start(testbed, variant, self.count)?;
        let echoes = ends.open_echoes(if self.probed { PROBE_CONNECTIONS } else { 0 })?;
        for (index, stream) in ends.open_flows(self.direction)?.into_iter().enumerate() {
            (&*stream).write_all(&[0])?;
            ends.spawn(move |shared| match self.direction {
                Direction::Download => shared.flows[index].receive(&stream),
                Direction::Upload => shared.flows[index].send(&stream),
            });
        }
        warm_up(&ends, 2 * testbed.shape().delay)?;
        testbed.start_measuring()?;
        let flows = &ends.shared.flows;
        let counts = || Vec::from_iter(flows.iter().map(|flow| flow.bytes.load(Relaxed)));
        let receiver = testbed.namespace(match self.direction {
            Direction::Download => Side::Client,
            Direction::Upload => Side::Server,
        })?;
        let arrived_before = received_payload(receiver)?;
        let (start, before) = (Instant::now(), counts());
        let schedule = |gap| Schedule { start, length, gap };
        let probes = self.probed.then(|| {
            let open = Probes::on_open(&ends, echoes, schedule(GAP_ON_OPEN));
            [open, Probes::on_new(&ends, schedule(GAP_ON_NEW))]
        });
        ends.wait(start + length, || false)?;
        let (window, after) = (start.elapsed(), counts());
        let arrived_after = received_payload(receiver)?;

        let mut sample = Sample::of("flows", self.count, window);
        let moved = after
            .iter()
            .zip(before)
            .map(|(after, before)| after - before);
        record_shares(&mut sample, &Vec::from_iter(moved), window);
        leave_out_backlog(&mut sample, arrived_before, arrived_after);
        if let Some([open, new]) = &probes {
            // The flows stay busy meanwhile.
            ends.wait(Instant::now() + length / 2, || {
                open.have_ended() && new.have_ended()
            })?;
            let now = Instant::now();
            sample.record(Metric::P50, open.percentile(50, now));
            sample.record(Metric::P90, open.percentile(90, now));
            sample.record(Metric::NewConnectionP50, new.percentile(50, now));
            let answered = open.answers().chain(new.answers()).count() as f64;
            let share = answered / (open.count() + new.count()) as f64;
            sample.values.insert(Metric::Unanswered, 1.0 - share);
        }
        // Requests would look quick on a link that had lost its load.
        if let ended @ 1.. = flows.iter().filter(|it| it.has_ended.load(Relaxed)).count() {
            let reason = format!("{ended} of {} busy flows were cut", self.count);
            sample.flag = Some(RunFlag::Errors(reason));
        }
        Ok(sample)
    }
}

/// Proxies fill their buffers as fast as the cores allow, and requests would show that and not the link.
fn warm_up(ends: &Ends, round_trip: Duration) -> Result<()> {
    let buffered = || -> u64 {
        let of = |flow: &Flow| {
            flow.written
                .load(Relaxed)
                .saturating_sub(flow.bytes.load(Relaxed))
        };
        ends.shared.flows.iter().map(of).sum()
    };
    let least = WARM_UP + round_trip * WARM_UP_ROUND_TRIPS;
    ends.wait(Instant::now() + least, || false)?;
    for _ in 0..MAX_SETTLING_STEPS {
        let before = buffered();
        ends.wait(Instant::now() + SETTLING_STEP, || false)?;
        if buffered() < before + SETTLED_BYTES {
            break;
        }
    }
    Ok(())
}

/// Records how fast, and how evenly, the flows `moved` their bytes.
pub(super) fn record_shares(sample: &mut Sample, moved: &[u64], window: Duration) {
    let moved = || moved.iter().map(|bytes| *bytes as f64);
    let (sum, squares): (f64, f64) = (moved().sum(), moved().map(|bytes| bytes * bytes).sum());
    let values = &mut sample.values;
    values.insert(Metric::BitsPerSecond, sum * 8.0 / window.as_secs_f64());
    if sum > 0.0 {
        // Jain's index: 1 if all are equal, and k/n if k of n have everything.
        let index = sum * sum / (moved().len() as f64 * squares);
        values.insert(Metric::Fairness, index);
    }
}

/// Holds the throughput to the payload that crossed the link between two readings. Applications also
/// receive what had crossed it earlier, and waited behind a lost packet.
fn leave_out_backlog(sample: &mut Sample, before: (Instant, f64), after: (Instant, f64)) {
    let carried = (after.1 - before.1).max(0.0) * 8.0 / (after.0 - before.0).as_secs_f64();
    (sample.values.entry(Metric::BitsPerSecond)).and_modify(|rate| *rate = rate.min(carried));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn starved_flows_lower_the_fairness() {
        let mut sample = Sample::default();
        record_shares(&mut sample, &[500, 0, 0, 0], Duration::from_secs(2));
        let expected = [(Metric::BitsPerSecond, 2000.0), (Metric::Fairness, 0.25)];
        assert_eq!(sample.values, expected.into());
    }

    #[test]
    fn throughput_is_no_more_than_crossed_the_link() {
        let (start, window) = (Instant::now(), Duration::from_secs(2));
        for (arrived, expected) in [(400.0, 1600.0), (600.0, 2000.0)] {
            let mut sample = Sample::default();
            record_shares(&mut sample, &[500], window);
            leave_out_backlog(&mut sample, (start, 9.0), (start + window, 9.0 + arrived));
            assert_eq!(sample.values[&Metric::BitsPerSecond], expected);
        }
    }
}
