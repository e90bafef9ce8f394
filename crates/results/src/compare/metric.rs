//! The figures that runs are compared on, and where in a run each is read.

use crate::format::{self, Unit};
use crate::{Figure, HistogramData, RunResult, Step};

/// Something that runs are compared on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Metric {
    Latency(Figure, f64),
    /// The same for the calls that succeeded.
    SuccessLatency(Figure, f64),
    Rate,
    /// What a search found.
    HighestRate,
    Errors,
    Dropped,
}

impl Metric {
    /// The figure of the whole run, or of its step at `rate`.
    pub(super) fn of(self, run: &RunResult, rate: Option<f64>) -> Option<f64> {
        match rate {
            None => self.of_run(run),
            Some(rate) => self.of_step(step_at(run, rate)?),
        }
    }

    fn of_run(self, run: &RunResult) -> Option<f64> {
        match self {
            Self::Latency(figure, percent) => figure.of(run).percentile(percent),
            Self::SuccessLatency(figure, percent) => match figure.of_successes(run) {
                Some(successes) => successes.percentile(percent),
                None => {
                    let failed = &run.errors_duration_histogram;
                    // Early versions of Fortio do not time their errors.
                    (figure == Figure::Service && failed.count == run.errors()).then_some(())?;
                    run.duration_histogram.percentile_without(failed, percent)
                }
            },
            Self::Rate => Some(run.actual_qps),
            Self::HighestRate => run.search.as_ref()?.highest_rate,
            Self::Errors => share(run.errors(), run.calls()),
            Self::Dropped => share(run.dropped?, run.dropped?.saturating_add(run.calls())),
        }
    }

    fn of_step(self, step: &Step) -> Option<f64> {
        match self {
            Self::Latency(Figure::Schedule, percent) => saved(&step.schedule, percent),
            Self::Latency(Figure::Service, percent) => saved(&step.service, percent),
            Self::SuccessLatency(figure, percent) if step.errors == 0 => {
                Self::Latency(figure, percent).of_step(step)
            }
            Self::SuccessLatency(..) | Self::HighestRate => None,
            Self::Rate => Some(step.achieved),
            Self::Errors => share(step.errors, step.calls),
            Self::Dropped => share(step.dropped, step.dropped.saturating_add(step.calls)),
        }
    }

    pub(super) fn unit(self) -> Unit {
        match self {
            Self::Latency(..) | Self::SuccessLatency(..) => Unit::Seconds,
            Self::Rate | Self::HighestRate => Unit::PerSecond,
            Self::Errors | Self::Dropped => Unit::Share,
        }
    }

    pub(super) fn name(self) -> String {
        match self {
            Self::Latency(Figure::Schedule, percent) => {
                format!("{} from schedule", format::percentile(percent))
            }
            Self::Latency(Figure::Service, percent) => {
                format!("{} service time", format::percentile(percent))
            }
            Self::SuccessLatency(figure, percent) => {
                format!("{} of successes", Self::Latency(figure, percent).name())
            }
            Self::Rate => "rate".to_owned(),
            Self::HighestRate => "highest rate".to_owned(),
            Self::Errors => "errors".to_owned(),
            Self::Dropped => "dropped".to_owned(),
        }
    }
}

/// The rates, rising, at which every run has a step. Of a search, only those that it held count.
pub(super) fn shared_rates(runs: &[&RunResult]) -> Vec<f64> {
    let steps = runs.iter().take(1).flat_map(|run| &run.steps);
    let mut rates = Vec::from_iter(steps.map(|step| step.rate));
    rates.sort_by(f64::total_cmp);
    rates.dedup();
    rates.retain(|&rate| runs.iter().all(|run| step_at(run, rate).is_some()));
    rates
}

/// A search may try a rate again, and its last word stands.
fn step_at(run: &RunResult, rate: f64) -> Option<&Step> {
    let step = run.steps.iter().rfind(|step| step.rate == rate)?;
    match &run.search {
        Some(search) => (step.passed && rate <= search.highest_rate?).then_some(step),
        None => Some(step),
    }
}

/// A step keeps no HDR data, and its buckets are too coarse to judge by.
fn saved(histogram: &HistogramData, percent: f64) -> Option<f64> {
    match percent {
        100.0 => (histogram.count > 0).then_some(histogram.max),
        _ => histogram.saved_percentile(percent),
    }
}

fn share(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}
