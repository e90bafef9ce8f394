//! A measure's charts.

use std::{iter, ptr};

use culvert_results::chart::{Bar, BarChart, LineChart, Series, curve_percentiles};
use culvert_results::format::Unit;
use culvert_results::page::Html;
use culvert_results::{HistogramData, Scale};

use super::tables::short_reason;
use crate::load::Metric;
use crate::plane::Plane;
use crate::results::{Results, Row};
use crate::study::{Axis, Figure, Measure, Trial};

/// Each figure's values, followed by its ratios against their goals.
pub(super) fn figures(results: &Results, measure: &Measure) -> Vec<Html> {
    let rows = match results.study.tables_by_measure {
        // The measure's own table has the goals.
        true => Vec::new(),
        false => results.rows(),
    };
    let charts = measure.figures.iter().flat_map(|figure| {
        let own = rows.iter().filter(move |row| ptr::eq(row.figure, figure));
        let values = match measure.axis {
            Some(axis) => lines(results, measure, figure, axis),
            None => bars(results, measure, figure),
        };
        iter::once(values).chain(own.filter_map(against_goal))
    });
    charts.collect()
}

fn against_goal(row: &Row) -> Option<Html> {
    let (goal, (ratio, verdict)) = (row.goal?, row.outcome.as_ref().ok()?);
    let title = format!("{}, against {}", row.figure.title, row.reference.label);
    let bar = Bar::new(&row.subject.label, *ratio).colour(colour(row.measure, row.subject));
    let aim = goal
        .aim
        .map(|aim| format!(", aim {aim}×"))
        .unwrap_or_default();
    let note = format!("Must {}×{aim}: {}.", goal.must, verdict.words());
    let chart = BarChart::new(title, Unit::Ratio).note(note).bars([bar]);
    let chart = chart.mark(goal.must, "must");
    Some(
        (goal.aim.into_iter())
            .fold(chart, |chart, aim| chart.mark(aim, "aim"))
            .into(),
    )
}

fn lines(results: &Results, measure: &Measure, figure: &Figure, axis: Axis) -> Html {
    let point = |trial: &Trial| {
        let estimate = results.estimate(measure, figure, trial.id).ok();
        Some((trial.point.as_ref()?.value.into(), estimate))
    };
    let series = (measure.trials.chunk_by(Trial::shares_series))
        .filter(|own| figure.applies_to(&own[0]))
        .map(|own| {
            Series::estimates(own[0].series().1, own.iter().filter_map(point))
                .colour(colour(measure, &own[0]))
        });
    let chart = LineChart::against(
        figure.title,
        axis.title(),
        Unit::Count,
        figure.metric.unit(),
    );
    chart.note(direction(figure)).series(series).into()
}

pub(super) fn direction(figure: &Figure) -> &'static str {
    match figure.metric.higher_is_better() {
        true => "Higher is better.",
        false => "Lower is better.",
    }
}

fn bars(results: &Results, measure: &Measure, figure: &Figure) -> Html {
    let unit = figure.metric.unit();
    let bar = |trial: &Trial| match results.estimate(measure, figure, trial.id) {
        Ok(least) if results.is_lower_bound(measure, figure, trial.id) => {
            Bar::new(format!("{}, at least", trial.label), least).colour(colour(measure, trial))
        }
        Ok(estimate) => Bar::new(&trial.label, estimate).colour(colour(measure, trial)),
        Err(reason) => Bar::missing(&trial.label, short_reason(&reason)),
    };
    let applies = |trial: &&Trial| figure.applies_to(trial);
    let mut note = direction(figure).to_owned();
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
        .find(|figure| figure.metric == Metric::P99 && measure.axis.is_none())?;
    let series = |trial: &Trial| {
        // The run that is lost may have held the whole tail.
        let runs = results
            .clean_runs(measure, trial.id)
            .map(|run| run.latency.as_ref())
            .collect::<Option<Vec<_>>>()?;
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
    trials.sort_by_key(|trial| trial.variant.plane == Plane::None);
    trials.dedup_by(|one, other| one.shares_series(other));
    (trials.iter().position(|other| other.shares_series(trial))).unwrap_or_default()
}
