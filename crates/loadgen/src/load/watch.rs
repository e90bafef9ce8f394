//! What is done with a run's figures while it goes on: metrics, progress lines, an early stop, and
//! checkpoints.

use culvert_results::format::{self, Unit};
use culvert_results::{Histogram, Timing};

use super::checkpoint::{Checkpoints, Earlier};
use super::live::{Live, Status};
use super::recorder::Batch;
use super::recording::Recording;
use super::stop::Reason;
use super::{Plan, Stop};
use crate::clock::{self, MILLISECOND, Nanos};
use crate::log;

/// How often the figures so far are worked out.
const PERIOD: Nanos = 500 * MILLISECOND;

pub(super) struct Watch<'a> {
    plan: &'a Plan,
    stop: &'a Stop,
    live: Option<&'a Live>,
    checkpoints: Option<Checkpoints>,
    last_look: Nanos,
    /// With `-progress`: the latencies since the last line.
    recent: Histogram,
    last_line: Nanos,
}

impl<'a> Watch<'a> {
    pub(super) fn new(
        plan: &'a Plan,
        stop: &'a Stop,
        live: Option<&'a Live>,
        checkpoints: Option<Checkpoints>,
    ) -> Self {
        Self {
            plan,
            stop,
            live,
            checkpoints,
            last_look: 0,
            recent: Histogram::new(),
            last_line: 0,
        }
    }

    /// Starts on the next rate.
    pub(super) fn begin(&mut self, recording: &Recording<'_>) {
        (self.last_look, self.last_line) = (recording.start, recording.start);
        self.recent.clear();
        if let Some(live) = self.live {
            live.update_metrics(|it| {
                (it.rate, it.verdict) = (recording.schedule.rate.unwrap_or(0.0), None)
            });
        }
    }

    /// Takes a `batch` that `recording` has just taken.
    pub(super) fn observe(
        &mut self,
        batch: &Batch,
        recording: &mut Recording<'_>,
        earlier: Earlier<'_>,
    ) {
        let (flags, now) = (&self.plan.flags.watch, clock::now());
        recording.set_usage(now, &batch.usages, false);
        if let Some(live) = self.live {
            live.update_metrics(|metrics| metrics.record(batch));
        }
        if let period @ 1.. = clock::nanos(flags.progress) {
            (batch.samples.iter()).for_each(|sample| self.recent.record(sample.latency()));
            let lines_by = |instant: Nanos| instant.saturating_sub(recording.start) / period;
            if lines_by(now) > lines_by(self.last_line) {
                self.print_line(now, recording);
            }
        }
        if now >= self.last_look + PERIOD {
            self.last_look = now;
            if let Some(live) = self.live {
                let status = status(recording);
                live.update_metrics(|metrics| metrics.verdict.clone_from(&status.verdict));
                live.set_status(status);
            }
            if flags.abort_on_fail && recording.counters.elapsed >= clock::nanos(flags.abort_delay)
            {
                self.stop_if_broken(recording);
            }
        }
        if let Some(checkpoints) = &mut self.checkpoints
            && !self.stop.is_stopped()
        {
            checkpoints.offer(now, recording, earlier);
        }
    }

    /// Like our other lines, it avoids what scripts search Fortio's output for.
    fn print_line(&mut self, now: Nanos, recording: &Recording<'_>) {
        let status = status(recording);
        let rate = self.recent.count() as f64 / clock::seconds(now - self.last_line);
        let [median, p99] =
            [50.0, 99.0].map(|it| Unit::Seconds.format(percentile(&self.recent, it)));
        let mut line = format!(
            "Progress: {}",
            format::elapsed((status.elapsed * 10.0).floor() / 10.0)
        );
        line.extend(
            status
                .length
                .map(|length| format!(" of {}", format::elapsed(length))),
        );
        line += &format!(
            ", {} calls, {} failed, {} dropped; lately {rate:.1} a second, p50 {median}, p99 {p99}",
            status.calls, status.errors, status.dropped
        );
        if self.plan.target.is_stream() {
            let tally = &recording.counters.whole;
            let first = Unit::Seconds.format(percentile(&tally.times(Timing::FirstEvent).0, 99.0));
            line += &format!("; so far {} events, ttft p99 {first}", tally.streams.events);
        }
        line.extend(status.verdict.map(|verdict| match verdict.limit {
            Some(limit) => format!("; not valid so far ({limit:?})").to_lowercase(),
            None => "; valid so far".into(),
        }));
        log::plain(&(line + "\n"));
        self.recent.clear();
        self.last_line = now;
    }

    fn stop_if_broken(&self, recording: &Recording<'_>) {
        let (counters, limit) = (&recording.counters, recording.schedule.time_limit());
        if self.stop.is_stopped() || limit.is_some_and(|limit| counters.elapsed >= limit) {
            return;
        }
        if let Some(rule) = self
            .plan
            .judge()
            .broken_so_far(counters, &recording.verdict())
        {
            log!(Error, "Stopping, since the threshold {rule} is broken");
            self.stop.stop_for(Reason::AbortOnFail);
        }
    }
}

fn status(recording: &Recording<'_>) -> Status {
    let counters = &recording.counters;
    Status {
        elapsed: clock::seconds(counters.elapsed),
        length: recording.schedule.time_limit().map(clock::seconds),
        calls: counters.calls(),
        errors: counters.errors.count(),
        dropped: counters.dropped.calls,
        median: percentile(counters.schedule(), 50.0),
        p99: percentile(counters.schedule(), 99.0),
        verdict: (counters.calls() > 0).then(|| recording.verdict()),
    }
}

fn percentile(times: &Histogram, percent: f64) -> f64 {
    match times.count() {
        0 => f64::NAN,
        _ => clock::seconds(times.percentile(percent)),
    }
}
