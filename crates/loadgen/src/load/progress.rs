//! A progress bar with the live rate and p99, on a terminal only.

use std::io::{self, IsTerminal};

use culvert_results::Histogram;
use culvert_results::format::Unit;
use indicatif::{ProgressBar, ProgressStyle};

use super::recorder::Batch;
use super::schedule::Schedule;
use crate::clock::{self, MILLISECOND, Nanos};
use crate::log::{self, Level};

/// The live figures cover this much time.
const WINDOW: Nanos = 500 * MILLISECOND;

pub(super) struct Progress {
    bar: ProgressBar,
    /// Whether the bar fills with calls, and not with time.
    by_calls: bool,
    start: Nanos,
    window_start: Nanos,
    latencies: Histogram,
    errors: u64,
}

impl Progress {
    /// `None` where standard error is not a terminal, or is meant to be quiet.
    pub(super) fn new(name: &'static str, schedule: &Schedule, start: Nanos) -> Option<Self> {
        if !io::stderr().is_terminal() || !log::enabled(Level::Warning) {
            return None;
        }
        let (bar, template) = match schedule.pacing.exactly.or(schedule.time_limit()) {
            Some(length) => (
                ProgressBar::new(length),
                "{prefix} [{bar:20}] {elapsed:>3} {wide_msg}",
            ),
            None => (ProgressBar::no_length(), "{prefix} {elapsed:>3} {wide_msg}"),
        };
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = bar
            .with_style(style.progress_chars("=> "))
            .with_prefix(name);
        log::set_bar(Some(bar.clone()));
        Some(Self {
            bar,
            by_calls: schedule.pacing.exactly.is_some(),
            start,
            window_start: start,
            latencies: Histogram::new(),
            errors: 0,
        })
    }

    pub(super) fn update(&mut self, batch: &Batch) {
        for sample in &batch.samples {
            self.latencies.record(sample.latency());
            self.errors += u64::from(!sample.reply.outcome.is_success());
        }
        let now = clock::now();
        match self.by_calls {
            true => self
                .bar
                .inc((batch.samples.len() as u64).saturating_add(batch.dropped.calls)),
            false => self.bar.set_position(now.saturating_sub(self.start)),
        }
        let window = now.saturating_sub(self.window_start);
        if window < WINDOW {
            return;
        }
        let rate = self.latencies.count() as f64 / clock::seconds(window);
        let p99 = match self.latencies.count() {
            0 => "-".into(),
            _ => Unit::Seconds.format(clock::seconds(self.latencies.percentile(99.0))),
        };
        let errors = self.errors;
        self.bar
            .set_message(format!("{rate:.0} qps, p99 {p99}, {errors} errors"));
        self.latencies.clear();
        self.window_start = now;
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        log::set_bar(None);
        self.bar.finish_and_clear();
    }
}
