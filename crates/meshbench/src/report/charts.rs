//! A measure's charts.

use std::{iter, ptr};

use culvert_results::chart::{Bar, BarChart, LineChart, Series, curve_percentiles};
use culvert_results::format::Unit;
use culvert_results::page::Html;
use culvert_results::{HistogramData, Scale};

use crate::load::Metric;
use crate::results::{Results, Row};
use crate::study::{Figure, Measure, Trial};

/// Each figure's values, followed by its ratios against their goals.
pub(super) fn figures(results: &Results, measure: &Measure) -> Vec<Html> {
    let rows = results.rows();
    let charts = measure.figures.iter().flat_map(|figure| {
        let own = rows.iter().filter(move |row| ptr::eq(row.figure, figure));
        iter::once(bars(results, measure, figure)).chain(own.filter_map(against_goal))
    });
    charts.collect()
}

fn against_goal(row: &Row) -> Option<Html> {
    let (goal, (ratio, verdict)) = (row.goal?, row.outcome.as_ref().ok()?);
    let title = format!("{}, against {}", row.figure.title, row.reference.label);
    let bar = Bar::new(&row.subject.label, *ratio).colour(colour(row.measure, row.subject));
    let note = format!(
        "Must {}×, aim {}×: {}.",
        goal.must,
        goal.aim,
        verdict.words()
    );
    let chart = BarChart::new(title, Unit::Ratio).note(note).bars([bar]);
    Some(chart.mark(goal.must, "must").mark(goal.aim, "aim").into())
}

fn bars(results: &Results, measure: &Measure, figure: &Figure) -> Html {
    let unit = figure.metric.unit();
    let bar = |trial: &Trial| match results.estimate(measure, figure, trial.id) {
        Ok(estimate) => Bar::new(&trial.label, estimate).colour(colour(measure, trial)),
        Err(reason) => Bar::missing(&trial.label, super::gist(&reason)),
    };
    let applies = |trial: &&Trial| figure.applies_to(trial);
    let better = if figure.metric.higher_is_better() {
        "Higher"
    } else {
        "Lower"
    };
    let mut note = format!("{better} is better.");
    if let Some(Ok(base)) = figure
        .baseline
        .map(|id| results.estimate(measure, figure, id))
    {
        note += &format!(" On top of {} with no proxy.", unit.format(base.value));
    }
    let chart = BarChart::new(figure.title, unit).note(note);
    chart
        .bars(measure.trials.iter().filter(applies).map(bar))
        .into()
}

/// For a measure that looks at the tail.
pub(super) fn percentiles(results: &Results, measure: &Measure) -> Option<Html> {
    measure
        .figures
        .iter()
        .find(|figure| figure.metric == Metric::P99)?;
    let series = |trial: &Trial| {
        let runs = results
            .clean_runs(measure, trial.id)
            .map(|run| &run.latency);
        let all = HistogramData::merge(runs, Scale::DURATIONS, &[]).filter(|all| all.count > 0)?;
        let points = all.percentiles_at(&curve_percentiles(all.count));
        let points = points.iter().map(|point| (point.percentile, point.value));
        Some(Series::new(&trial.label, points).colour(colour(measure, trial)))
    };
    let series: Vec<_> = measure.trials.iter().filter_map(series).collect();
    let note = "The requests of all rounds together. The right end rests on a handful of them.";
    let chart = LineChart::percentiles("Latency by percentile").note(note);
    (!series.is_empty()).then(|| chart.series(series).into())
}

/// Keeps the first colours for the proxies, whether or not the measure also runs without one.
fn colour(measure: &Measure, trial: &Trial) -> usize {
    let mut trials: Vec<_> = measure.trials.iter().collect();
    trials.sort_by_key(|trial| trial.variant.pair.is_none());
    (trials.iter().position(|other| other.id == trial.id)).unwrap_or_default()
}
