//! The figures that runs are compared on, and where in a run each is read.

use crate::format::{self, Unit};
use crate::{Endpoint, Figure, HistogramData, RunResult, Step, StreamRate, Streams, Timing};

/// Something that runs are compared on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Metric {
    Latency(Timing, f64),
    /// The same for the calls that succeeded.
    SuccessLatency(Timing, f64),
    Rate,
    /// What a search found.
    HighestRate,
    Stream(StreamRate),
    Errors,
    Dropped,
}

/// The calls of a run that a figure covers.
#[derive(Clone, Debug, Default)]
pub(super) struct Scope {
    /// The rate of the step, or `None` for the whole run.
    pub(super) rate: Option<f64>,
    pub(super) endpoint: Option<String>,
}

impl Metric {
    pub(super) fn of(self, run: &RunResult, scope: &Scope) -> Option<f64> {
        let step = match scope.rate {
            Some(rate) => Some(step_at(run, rate)?),
            None => None,
        };
        let (calls, rate, times, streams, endpoints) = match step {
            Some(it) => (it.calls, it.achieved, &it.times, it.streams, &it.endpoints),
            None => (
                run.calls(),
                run.rate(),
                &run.times,
                run.streams,
                &run.endpoints,
            ),
        };
        let endpoint = match &scope.endpoint {
            Some(name) => Some(endpoints.iter().find(|it| it.name == *name)?),
            None => None,
        };
        let (own_calls, times, streams) = match endpoint {
            Some(it) => (it.calls, &it.times, it.streams),
            None => (calls, times, streams),
        };
        let is_cut = streams.is_some_and(|it: Streams| it.hides_latency(own_calls));
        match (self, endpoint) {
            (Self::Stream(rate), _) => rate.of(&streams?),
            (Self::Latency(Timing::Call(_), _) | Self::SuccessLatency(Timing::Call(_), _), _)
                if is_cut =>
            {
                None
            }
            (Self::Latency(timing, percent), _) if let Some(times) = times.get(timing) => {
                times.percentile(percent)
            }
            (Self::SuccessLatency(timing, percent), _) if let Some(times) = times.get(timing) => {
                times.successes().percentile(percent)
            }
            (Self::Rate, Some(_)) => Some(rate * share(own_calls, calls)?),
            (Self::Errors, Some(Endpoint { errors, .. })) => share(*errors, own_calls),
            (_, Some(_)) => None,
            (_, None) => step.map_or_else(|| self.of_run(run), |step| self.of_step(step)),
        }
    }

    /// The figures that Fortio's keys and the first of ours hold.
    fn of_run(self, run: &RunResult) -> Option<f64> {
        match self {
            Self::Latency(Timing::Call(figure), percent) => figure.of(run).percentile(percent),
            Self::SuccessLatency(Timing::Call(figure), percent) => match figure.of_successes(run) {
                Some(successes) => successes.percentile(percent),
                None => {
                    let failed = &run.errors_duration_histogram;
                    // Early versions of Fortio do not time their errors.
                    (figure == Figure::Service && failed.count == run.errors()).then_some(())?;
                    run.duration_histogram.percentile_without(failed, percent)
                }
            },
            Self::Rate => Some(run.rate()),
            Self::HighestRate => run.search.as_ref()?.highest_rate,
            Self::Errors => share(run.errors(), run.calls()),
            Self::Dropped => share(run.dropped?, run.dropped?.saturating_add(run.calls())),
            Self::Latency(..) | Self::SuccessLatency(..) | Self::Stream(_) => None,
        }
    }

    fn of_step(self, step: &Step) -> Option<f64> {
        match self {
            Self::Latency(Timing::Call(Figure::Schedule), percent) => {
                saved(&step.schedule, percent)
            }
            Self::Latency(Timing::Call(Figure::Service), percent) => saved(&step.service, percent),
            Self::SuccessLatency(timing, percent) if step.errors == 0 => {
                Self::Latency(timing, percent).of_step(step)
            }
            Self::Rate => Some(step.achieved),
            Self::Errors => share(step.errors, step.calls),
            Self::Dropped => share(step.dropped, step.dropped.saturating_add(step.calls)),
            _ => None,
        }
    }

    pub(super) fn unit(self) -> Unit {
        match self {
            Self::Latency(..) | Self::SuccessLatency(..) => Unit::Seconds,
            Self::Rate | Self::HighestRate | Self::Stream(_) => Unit::PerSecond,
            Self::Errors | Self::Dropped => Unit::Share,
        }
    }

    pub(super) fn is_better_higher(self) -> bool {
        self.unit() == Unit::PerSecond
    }

    pub(super) fn name(self) -> String {
        match self {
            Self::Latency(timing, percent) => {
                format!("{} {}", format::percentile(percent), timing.name())
            }
            Self::SuccessLatency(timing, percent) => {
                format!("{} of successes", Self::Latency(timing, percent).name())
            }
            Self::Rate => "rate".to_owned(),
            Self::HighestRate => "highest rate".to_owned(),
            Self::Stream(rate) => rate.key().to_owned(),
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
