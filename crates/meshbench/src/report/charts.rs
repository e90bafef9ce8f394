//! A measure's charts.

use culvert_results::chart::{Bar, BarChart, LineChart, Series, curve_percentiles};
use culvert_results::format::Unit;
use culvert_results::page::Html;
use culvert_results::{HistogramData, Scale};

use crate::load::Metric;
use crate::results::Results;
use crate::study::{Figure, Measure, Trial};

pub(super) fn charts(results: &Results, measure: &Measure) -> Vec<Html> {
    let figures = measure.figures.iter();
    let mut charts: Vec<_> = figures
        .map(|figure| bars(results, measure, figure))
        .collect();
    if (measure.figures.iter()).any(|figure| figure.metric == Metric::P99) {
        charts.extend(percentiles(results, measure));
    }
    charts
}

fn bars(results: &Results, measure: &Measure, figure: &Figure) -> Html {
    let unit = figure.metric.unit();
    let bar = |trial: &Trial| match results.estimate(measure, figure, trial.id) {
        Ok(estimate) => Bar::new(&trial.label, estimate).colour(colour(measure, trial)),
        Err(reason) => Bar::missing(&trial.label, reason.split(':').next().unwrap_or_default()),
    };
    // With no proxy, nothing is added and there is no proxy to weigh.
    let applies = |trial: &&Trial| {
        let of_proxies = !matches!(
            figure.metric,
            Metric::RequestsPerSecond
                | Metric::BitsPerSecond
                | Metric::GeneratorCpuPerRequest
                | Metric::P50
                | Metric::P99
        );
        trial.variant.pair.is_some() || (figure.baseline.is_none() && !of_proxies)
    };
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
        note += &format!(
            " On top of {} with no proxy.",
            Unit::format(unit, base.value)
        );
    }
    let chart = BarChart::new(figure.title, unit).note(note);
    chart
        .bars(measure.trials.iter().filter(applies).map(bar))
        .into()
}

fn percentiles(results: &Results, measure: &Measure) -> Option<Html> {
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
