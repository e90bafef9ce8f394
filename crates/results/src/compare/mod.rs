//! Runs side by side against a baseline, and the regressions among them.

mod documents;
mod limit;
mod metric;
mod noise;
mod settings;
mod table;

use std::collections::HashSet;

use self::limit::Tolerance;
pub use self::limit::{LimitError, Limits};
use self::metric::{Metric, Scope};
pub use self::noise::TooClose;
use self::noise::{Interval, Standing};
pub use self::settings::Setting;
use crate::stats::Estimate;
use crate::{Figure, RunResult, StreamRate, Timing, selector};

const PERCENTILES: [f64; 5] = [50.0, 90.0, 99.0, 99.9, 100.0];
/// Every step has these saved.
const STEP_PERCENTILES: [f64; 2] = [50.0, 99.0];
/// With a larger share of failed calls, the latency of all calls says little about the successes.
const FEW_ERRORS: f64 = 0.01;
/// With more endpoints, only the figures that a limit is on get a row.
const FEW_ENDPOINTS: usize = 30;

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
    /// What becomes of a figure whose interval reaches both sides of its limit.
    pub too_close: TooClose,
}

/// A table of figures whose first column is the baseline. It prints as text, or converts to
/// [`Html`](crate::page::Html).
#[derive(Debug, Default)]
pub struct Comparison {
    names: Vec<String>,
    /// How many runs each side has.
    runs: Vec<usize>,
    rows: Vec<Row>,
    /// `None` without a gate.
    too_close: Option<TooClose>,
    /// A sentence for each limit that the runs can neither show to be kept nor to be broken.
    pub close_calls: Vec<String>,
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
    scope: Scope,
    /// For each side.
    cells: Vec<Entry>,
}

#[derive(Debug)]
struct Entry {
    estimate: Option<Estimate>,
    /// Of its change from the baseline.
    interval: Option<Interval>,
    /// To the limits on the figure, if there are any.
    standing: Option<Standing>,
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
            runs: sides.iter().map(|side| side.runs.len()).collect(),
            too_close: gate.map(|gate| gate.too_close),
            ..Self::default()
        };
        comparison.check_runs(sides, gate);
        let has_single_pair = sides
            .iter()
            .skip(1)
            .any(|side| side.runs.len() + sides[0].runs.len() == 2);
        if has_single_pair && gate.is_some_and(|gate| gate.too_close != TooClose::Median) {
            let text = "-too-close needs an interval, which one run on each side does not give.";
            comparison.obstacles.push(text.to_owned());
        }

        let runs = Vec::from_iter(sides.iter().flat_map(|side| &side.runs));
        let limits = gate.map(|gate| &gate.limits);
        if runs.iter().all(|run| run.search.is_some()) {
            let limits = limits.map(Limits::on_highest_rate).unwrap_or_default();
            comparison.add_row(sides, Metric::HighestRate, &Scope::default(), &limits);
        }
        if runs.iter().any(|run| run.steps.is_empty()) {
            comparison.add_scopes(sides, None, limits);
            return comparison;
        }
        let rates = metric::shared_rates(&runs);
        if rates.is_empty() {
            let text = "There is no rate that every run held, so latency cannot be compared.";
            comparison.add_caveat(gate.is_some(), text.to_owned());
        }
        for rate in rates {
            comparison.add_scopes(sides, Some(rate), limits);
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
                let (other, expected) = settings::difference(&other, &expected);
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

    /// Adds the figures of the whole runs or of their steps at `rate`, and then each endpoint's.
    fn add_scopes(&mut self, sides: &[Side], rate: Option<f64>, limits: Option<&Limits>) {
        let mut scope = Scope {
            rate,
            endpoint: None,
        };
        self.add_rows(sides, &scope, limits, true);
        let runs = sides.iter().flat_map(|side| &side.runs);
        let called = runs.flat_map(|run| &run.endpoints).map(|it| &*it.name);
        let (mut names, mut seen) = (Vec::from_iter(called), HashSet::new());
        // A limit that matches no endpoint gets a row too, which then cannot be measured.
        let has_none = names.is_empty();
        let named = limits.into_iter().flat_map(Limits::endpoints);
        names.extend(named.filter(|&name| name != selector::EACH || has_none));
        names.retain(|name| seen.insert(*name));
        for name in &names {
            scope.endpoint = Some((*name).to_owned());
            self.add_rows(sides, &scope, limits, names.len() <= FEW_ENDPOINTS);
        }
    }

    /// Adds the figures that a limit is on, and `with_usual` those that a reader looks for.
    fn add_rows(
        &mut self,
        sides: &[Side],
        scope: &Scope,
        limits: Option<&Limits>,
        with_usual: bool,
    ) {
        let runs = || sides.iter().flat_map(|side| &side.runs);
        let all_have = |metric: &Metric| runs().all(|run| metric.of(run, scope).is_some());
        let figure = Figure::shared_by(runs());
        let endpoint = scope.endpoint.as_deref();
        let mut limits = limits.map_or(Vec::new(), |limits| limits.on(figure, endpoint));
        let latency = |timing| move |percent| Metric::Latency(timing, percent);
        let (call, service) = (Timing::Call(figure), Timing::Call(Figure::Service));
        let mut metrics = Vec::from_iter(endpoint.is_none().then_some(Metric::Rate));
        metrics.push(Metric::Errors);
        // Fortio does not count its drops.
        match runs().all(|run| run.dropped.is_some()) {
            true => metrics.extend(endpoint.is_none().then_some(Metric::Dropped)),
            false => limits.retain(|limit| limit.0 != Metric::Dropped),
        }
        match (scope.rate, endpoint) {
            (None, None) => metrics.extend(
                [call, service]
                    .map(|it| PERCENTILES.map(latency(it)))
                    .concat(),
            ),
            _ => metrics.extend(STEP_PERCENTILES.map(latency(call))),
        }
        let is_usual = |timing: &Timing| match timing {
            Timing::Call(_) => false,
            Timing::FirstByte => scope.rate.is_none() && endpoint.is_none(),
            _ => true,
        };
        let others = Timing::ALL.into_iter().filter(is_usual);
        let others = others.flat_map(|timing| STEP_PERCENTILES.map(latency(timing)));
        metrics.extend(
            others
                .chain(StreamRate::ALL.map(Metric::Stream))
                .filter(all_have),
        );
        // Failures that come fast would hide successes that have slowed.
        if runs().any(|run| Metric::Errors.of(run, scope) > Some(FEW_ERRORS)) {
            let of_successes = |timing, percent| match Metric::SuccessLatency(timing, percent) {
                metric if timing != call || all_have(&metric) => metric,
                _ => Metric::SuccessLatency(service, percent),
            };
            metrics.extend(STEP_PERCENTILES.map(|percent| of_successes(call, percent)));
            for (metric, tolerance) in limits.clone() {
                if let Metric::Latency(timing, percent) = metric {
                    limits.push((of_successes(timing, percent), tolerance));
                }
            }
        }
        metrics.retain(|_| with_usual);
        metrics.extend(limits.iter().map(|limit| limit.0));
        for (index, &metric) in metrics.iter().enumerate() {
            if !metrics[..index].contains(&metric) {
                self.add_row(sides, metric, scope, &limits);
            }
        }
    }

    fn add_row(
        &mut self,
        sides: &[Side],
        metric: Metric,
        scope: &Scope,
        limits: &[(Metric, Tolerance)],
    ) {
        // A run that lacks the figure is not left out of the median, which would then flatter.
        let values = Vec::from_iter(sides.iter().map(|side| {
            let each = side
                .runs
                .iter()
                .map(|run| metric.of(run, scope).filter(|it| it.is_finite()));
            each.collect::<Option<Vec<_>>>()
        }));
        let limits = Vec::from_iter(limits.iter().filter(|limit| limit.0 == metric));
        let cell = |(index, own): (usize, &Option<Vec<f64>>)| {
            let both = values[0]
                .as_deref()
                .zip(own.as_deref())
                .filter(|_| index > 0);
            let standings = limits.iter().filter_map(|limit| match both {
                Some((baseline, own)) => Some(Standing::of(metric, limit.1, baseline, own)),
                None => own.is_none().then_some(Standing::Unmeasured),
            });
            Entry {
                estimate: own.as_deref().and_then(Estimate::median),
                interval: both.and_then(|(baseline, own)| Interval::of(metric, baseline, own)),
                standing: standings.max(),
            }
        };
        let row = Row {
            metric,
            scope: scope.clone(),
            cells: values.iter().enumerate().map(cell).collect(),
        };
        for (index, side) in sides.iter().enumerate() {
            let (name, figure) = (&side.name, row.name());
            let went = || {
                let (from, to) = (row.value(0), row.value(index));
                format!(
                    "{name}: {figure} went from {from} to {to} ({})",
                    row.change_and_interval(index)
                )
            };
            match row.cells[index].standing {
                None | Some(Standing::Within) => {}
                Some(Standing::CloseWithin | Standing::CloseBeyond) => {
                    self.close_calls.push(went())
                }
                Some(Standing::WorstBeyond) => {
                    let [from, to] = [0, index].map(|side| {
                        let runs = values[side].as_deref().unwrap_or_default();
                        metric.unit().format(noise::highest(runs))
                    });
                    self.regressions.push(format!(
                        "{name}: {figure} went from {from} to {to} in the worst run"
                    ));
                }
                Some(Standing::Beyond) => self.regressions.push(went()),
                Some(Standing::Unmeasured) => {
                    let why = why_unmeasured(side, metric, scope);
                    self.obstacles
                        .push(format!("{name} has no {figure}: {why}."));
                }
            }
        }
        self.rows.push(row);
    }

    fn fails(&self, row: &Row, side: usize) -> bool {
        (row.cells[side].standing.zip(self.too_close))
            .is_some_and(|(it, too_close)| it.fails(too_close))
    }

    /// Why the gate does not pass the runs, if it does not.
    pub fn failure(&self) -> Option<&'static str> {
        let fails = |row| (0..self.names.len()).any(|side| self.fails(row, side));
        match (&self.regressions[..], &self.obstacles[..]) {
            ([_, ..], _) => Some("a run is worse than -max-regression allows"),
            (_, [_, ..]) => {
                Some("-max-regression passes only runs that are whole, valid and comparable")
            }
            _ => (self.rows.iter().any(fails)).then_some(
                "a figure is too close to its limit to call; repeat the runs, or see -too-close",
            ),
        }
    }

    /// The outcome in a few words.
    pub fn verdict(&self) -> &'static str {
        match self.failure() {
            _ if self.too_close.is_none() => "no limits were set",
            _ if !self.regressions.is_empty() => "regression",
            _ if !self.obstacles.is_empty() => "not comparable",
            Some(_) => "failed, but too close to call",
            None if !self.close_calls.is_empty() => "passed, but too close to call",
            None => "no regression",
        }
    }
}

fn why_unmeasured(side: &Side, metric: Metric, scope: &Scope) -> &'static str {
    let any = |test: &dyn Fn(&RunResult) -> bool| side.runs.iter().any(test);
    let lacks = |metric: Metric| any(&|run| metric.of(run, scope).is_none());
    let is_named = |run: &RunResult, name: &str| run.endpoints.iter().any(|it| it.name == name);
    match (metric, scope.endpoint.as_deref()) {
        (Metric::HighestRate, _) => "its search held no rate",
        (_, Some(name)) if any(&|run| !is_named(run, name)) => "it has no such endpoint",
        _ if lacks(Metric::Errors) => "it made no calls",
        (Metric::Latency(timing, _), _) if !lacks(Metric::Latency(timing, 100.0)) => {
            "a step keeps only the percentiles that its run was given in -p"
        }
        (Metric::Latency(Timing::Call(_), _), _) => "its streams were cut at the end of the run",
        (Metric::SuccessLatency(..), _) => {
            "too many calls failed, and it does not time the others apart"
        }
        _ => "its kind of call, or the program that ran it, does not have that figure",
    }
}
