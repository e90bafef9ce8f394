//! Runs side by side against a baseline, and the regressions among them.

mod limit;
mod metric;
mod settings;
mod table;

use self::limit::Tolerance;
pub use self::limit::{LimitError, Limits};
use self::metric::Metric;
pub use self::settings::Setting;
use crate::stats::Estimate;
use crate::{Figure, RunResult};

const PERCENTILES: [f64; 5] = [50.0, 90.0, 99.0, 99.9, 100.0];
/// Every step has these saved.
const STEP_PERCENTILES: [f64; 2] = [50.0, 99.0];
/// With a larger share of failed calls, the latency of all calls says little about the successes.
const FEW_ERRORS: f64 = 0.01;

/// One column: a run, or repeats of a run, of which the median counts.
#[derive(Clone, Debug)]
pub struct Side {
    /// The column's heading.
    pub name: String,
    /// At least one run.
    pub runs: Vec<RunResult>,
}

/// What a candidate must meet to pass.
#[derive(Clone, Debug)]
pub struct Gate {
    /// How much worse than the baseline it may be.
    pub limits: Limits,
    /// The settings that need not be the baseline's.
    pub may_differ: Vec<Setting>,
}

/// A table of figures whose first column is the baseline. It prints as text, or converts to
/// [`Html`](crate::page::Html).
#[derive(Debug, Default)]
pub struct Comparison {
    names: Vec<String>,
    rows: Vec<Row>,
    /// A sentence for each limit that a candidate broke.
    pub regressions: Vec<String>,
    /// A sentence for each reason why the gate cannot judge these runs, and so does not pass them.
    pub obstacles: Vec<String>,
    /// A sentence for each other reason to doubt the comparison.
    pub cautions: Vec<String>,
}

#[derive(Debug)]
struct Row {
    metric: Metric,
    /// The rate of the step that it is read in, or `None` for the whole run.
    rate: Option<f64>,
    /// Each side's figure, and whether it broke a limit.
    cells: Vec<(Option<Estimate>, bool)>,
}

impl Comparison {
    /// Compares every later side with the first. Without a gate, nothing fails.
    pub fn new(sides: &[Side], gate: Option<&Gate>) -> Self {
        let heading = |side: &Side| match side.runs.len() {
            1 => side.name.clone(),
            runs => format!("{} (median of {runs})", side.name),
        };
        let mut comparison = Self {
            names: sides.iter().map(heading).collect(),
            ..Self::default()
        };
        comparison.check_runs(sides, gate);

        let runs = Vec::from_iter(sides.iter().flat_map(|side| &side.runs));
        let limits = gate.map(|gate| &gate.limits);
        if runs.iter().all(|run| run.search.is_some()) {
            let limits = limits.map(Limits::on_highest_rate).unwrap_or_default();
            comparison.add_row(sides, Metric::HighestRate, None, &limits);
        }
        if runs.iter().any(|run| run.steps.is_empty()) {
            comparison.add_rows(sides, None, limits);
            return comparison;
        }
        let rates = metric::shared_rates(&runs);
        if rates.is_empty() {
            let text = "There is no rate that every run held, so latency cannot be compared.";
            comparison.add_caveat(gate.is_some(), text.to_owned());
        }
        for rate in rates {
            comparison.add_rows(sides, Some(rate), limits);
        }
        comparison
    }

    fn add_caveat(&mut self, is_obstacle: bool, text: String) {
        match is_obstacle {
            true => self.obstacles.push(text),
            false => self.cautions.push(text),
        }
    }

    /// Notes each run that is not whole and valid, and each setting that is not the baseline's.
    fn check_runs(&mut self, sides: &[Side], gate: Option<&Gate>) {
        let Some(baseline) = sides.first().and_then(|side| side.runs.first()) else {
            return;
        };
        for Side { name, runs } in sides {
            if let Some(why_incomplete) = runs.iter().find_map(settings::why_incomplete) {
                self.add_caveat(gate.is_some(), format!("{name} holds {why_incomplete}"));
            }
            for setting in Setting::ALL {
                let expected = setting.of(baseline);
                let mut values = runs.iter().map(|run| setting.of(run));
                let Some(other) = values.find(|value| *value != expected) else {
                    continue;
                };
                let mut text = format!(
                    "{name} differs in its {setting}: {other}, where the baseline has {expected}."
                );
                let is_obstacle = gate.is_some_and(|gate| !gate.may_differ.contains(&setting));
                if is_obstacle {
                    text += &format!(" If that is meant, give -allow-different {setting}.");
                }
                self.add_caveat(is_obstacle, text);
            }
        }
    }

    /// Adds the figures of the whole runs, or of their steps at `rate`.
    fn add_rows(&mut self, sides: &[Side], rate: Option<f64>, limits: Option<&Limits>) {
        let runs = || sides.iter().flat_map(|side| &side.runs);
        let figure = Figure::shared_by(runs());
        let mut limits = Vec::from_iter(limits.iter().flat_map(|limits| limits.on(figure)));
        let mut metrics = vec![Metric::Rate, Metric::Errors];
        // Fortio does not count its drops.
        match runs().all(|run| run.dropped.is_some()) {
            true => metrics.push(Metric::Dropped),
            false => limits.retain(|limit| limit.0 != Metric::Dropped),
        }
        let latency = |figure| move |percent| Metric::Latency(figure, percent);
        match rate {
            Some(_) => metrics.extend(STEP_PERCENTILES.map(latency(figure))),
            None => metrics.extend(
                [figure, Figure::Service]
                    .into_iter()
                    .flat_map(|figure| PERCENTILES.map(latency(figure))),
            ),
        }
        // Failures that come fast would hide successes that have slowed.
        if runs().any(|run| Metric::Errors.of(run, rate) > Some(FEW_ERRORS)) {
            let of_successes = |figure, percent| {
                let metric = Metric::SuccessLatency(figure, percent);
                match runs().all(|run| metric.of(run, rate).is_some()) {
                    true => metric,
                    false => Metric::SuccessLatency(Figure::Service, percent),
                }
            };
            metrics.extend(STEP_PERCENTILES.map(|percent| of_successes(figure, percent)));
            for (metric, tolerance) in limits.clone() {
                if let Metric::Latency(figure, percent) = metric {
                    limits.push((of_successes(figure, percent), tolerance));
                }
            }
        }
        metrics.extend(limits.iter().map(|limit| limit.0));
        for (index, &metric) in metrics.iter().enumerate() {
            if !metrics[..index].contains(&metric) {
                self.add_row(sides, metric, rate, &limits);
            }
        }
    }

    fn add_row(
        &mut self,
        sides: &[Side],
        metric: Metric,
        rate: Option<f64>,
        limits: &[(Metric, Tolerance)],
    ) {
        // A run that lacks the figure is not left out of the median, which would then flatter.
        let estimate = |side: &Side| {
            let values: Option<Vec<_>> = side.runs.iter().map(|run| metric.of(run, rate)).collect();
            Estimate::median(&values?)
        };
        let mut row = Row {
            metric,
            rate,
            cells: sides.iter().map(|side| (estimate(side), false)).collect(),
        };
        let limits = Vec::from_iter(limits.iter().filter(|limit| limit.0 == metric));
        for (index, side) in sides.iter().enumerate().filter(|_| !limits.is_empty()) {
            let name = &side.name;
            row.cells[index].1 = match (row.cells[0].0, row.cells[index].0) {
                (_, None) => {
                    let why = why_unmeasured(side, metric, rate);
                    self.obstacles
                        .push(format!("{name} has no {}: {why}.", row.name()));
                    true
                }
                (Some(baseline), Some(candidate))
                    if limits.iter().any(|limit| {
                        limit.1.is_exceeded(metric, baseline.value, candidate.value)
                    }) =>
                {
                    self.regressions.push(format!(
                        "{name}: {} went from {} to {} ({})",
                        row.name(),
                        row.value(0),
                        row.value(index),
                        row.change(index)
                    ));
                    true
                }
                _ => false,
            };
        }
        self.rows.push(row);
    }
}

fn why_unmeasured(side: &Side, metric: Metric, rate: Option<f64>) -> &'static str {
    match metric {
        Metric::HighestRate => "its search held no rate",
        _ if side
            .runs
            .iter()
            .any(|run| Metric::Errors.of(run, rate).is_none()) =>
        {
            "it made no calls"
        }
        Metric::SuccessLatency(..) => {
            "too many calls failed, and it does not time the others apart"
        }
        _ => "a step keeps only the percentiles that its run was given in -p",
    }
}
