//! One rate of a run while it is being measured.

use culvert_results::{Figure, StartTime, Verdict};

use super::backlog::Backlog;
use super::counters::Counters;
use super::measurement::{Measured, RunHistory};
use super::messages::ThreadUsage;
use super::recorder::Batch;
use super::schedule::Schedule;
use super::stop::Reason;
use super::{Plan, verdict};
use crate::clock::{self, Nanos};

pub(super) struct Recording<'a> {
    plan: &'a Plan,
    pub(super) schedule: Schedule,
    pub(super) start: Nanos,
    pub(super) counters: Counters,
    backlog: Option<Backlog>,
    history: RunHistory,
}

impl<'a> Recording<'a> {
    /// It continues `history`, if there is one.
    pub(super) fn new(plan: &'a Plan, schedule: Schedule, history: Option<RunHistory>) -> Self {
        let counters = Counters::new(schedule.rate.is_some(), plan.target.endpoints().len());
        let (wall, start) = (StartTime::now(), schedule.start_soon());
        Self {
            plan,
            schedule,
            start,
            counters,
            backlog: Backlog::new(&schedule, start),
            history: history.unwrap_or_else(|| RunHistory::new(wall, start, plan, &schedule)),
        }
    }

    pub(super) fn record(&mut self, batch: &Batch) {
        let (counters, history) = (&mut self.counters, &mut self.history);
        for sample in &batch.samples {
            counters.record(sample);
            if let Some(backlog) = &mut self.backlog {
                backlog.record(sample);
            }
            let at = sample.end.saturating_sub(history.start);
            let latency = counters.paced.then(|| sample.latency());
            let failed = !sample.reply.outcome.is_success();
            history.timeline.record(at, sample.service, latency, failed);
        }
        if self.plan.target.is_stream() {
            counters.record_streams(batch, &self.plan.flags.stream.goodput);
        }
        if batch.dropped.calls > 0 {
            counters.dropped.add(batch.dropped);
            let at = clock::now().saturating_sub(history.start);
            history.timeline.record_dropped(at, batch.dropped.calls);
        }
    }

    /// Takes the length so far, and what each thread had used when it last said so. That is
    /// scaled to the length, unless `is_final`.
    pub(super) fn set_usage(&mut self, end: Nanos, usages: &[ThreadUsage], is_final: bool) {
        let counters = &mut self.counters;
        counters.elapsed = end.saturating_sub(self.start);
        (counters.cpu, counters.busiest, counters.busiest_or_starved) = (0, 0, 0);
        for usage in usages.iter().filter(|usage| usage.ended > self.start) {
            let scale = counters.elapsed as f64 / (usage.ended - self.start) as f64;
            let scaled = |time: Nanos| {
                if is_final {
                    time
                } else {
                    (time as f64 * scale) as Nanos
                }
            };
            counters.cpu += scaled(usage.cpu);
            counters.busiest = counters.busiest.max(scaled(usage.cpu));
            counters.busiest_or_starved =
                (counters.busiest_or_starved).max(scaled(usage.cpu + usage.starved));
        }
        self.history.length = self.start + counters.elapsed - self.history.start;
    }

    /// On the calls so far.
    pub(super) fn verdict(&self) -> Verdict {
        let verdict = match self.plan.flags.extra.bulk {
            true => verdict::assess_bulk(&self.schedule, &self.counters),
            false => verdict::assess(&self.schedule, &self.counters),
        };
        match self.backlog.as_ref().and_then(Backlog::growth) {
            Some(growth) if verdict.valid => verdict::growing_backlog(growth),
            _ => verdict,
        }
    }

    /// A copy of what has been measured so far. Its thresholds are left to check.
    pub(super) fn snapshot(&mut self) -> Measured {
        self.history.timeline.compress();
        Measured {
            schedule: self.schedule,
            counters: self.counters.clone(),
            verdict: self.verdict(),
            thresholds: Vec::new(),
            history: self.history.clone(),
            cut: Some(Reason::Checkpoint),
        }
    }

    /// The wait for the last streams, where an open loop was served in full. A closed loop has
    /// none: its workers' last calls take their turn like any other.
    fn drain(&self) -> Option<Nanos> {
        let (schedule, counters) = (&self.schedule, &self.counters);
        let is_served = counters.dropped_share() <= verdict::TOLERATED
            && !counters.whole.streams.hides_latency(counters.calls());
        (self.plan.target.is_stream() && schedule.is_open() && is_served).then_some(())?;
        let of_count = schedule.total()? as f64 / schedule.rate? * clock::SECOND as f64;
        let length = schedule.time_limit().unwrap_or(of_count as Nanos);
        let mean = counters.successes(Figure::Schedule).mean() as Nanos;
        Some(self.backlog.as_ref()?.drain(counters.elapsed, length, mean))
    }

    /// `stop` is why the run has been stopped, if it has.
    pub(super) fn finish(mut self, stop: Option<Reason>) -> Measured {
        self.counters.drain = self.drain().unwrap_or(0);
        let (verdict, pacing) = (self.verdict(), self.schedule.pacing);
        // A run with neither a time nor a count is meant to end when it is asked to.
        let has_end = pacing.duration.is_some() || pacing.exactly.is_some();
        Measured {
            cut: stop.filter(|&reason| has_end || reason != Reason::Asked),
            thresholds: self.plan.judge().check_all(&self.counters, &verdict),
            verdict,
            schedule: self.schedule,
            counters: self.counters,
            history: self.history,
        }
    }
}
