//! The report of one run.

use super::notes::{FORTIO_CAVEAT, warnings};
use super::{charts, tables};
use crate::chart::{LineChart, Series, curve_percentiles};
use crate::format::{self, Unit};
use crate::page::{Html, Page, Tile, Tone};
use crate::{Figure, RunResult, Step, Timing};

pub(super) fn append(page: &mut Page, result: &RunResult) {
    let figure = Figure::shared_by([result]);
    page.push(tiles(result, figure))
        .push(warnings(result, "This run"));
    let asked = result.requested_qps.parse::<f64>().ok();
    let is_paced_short = result.arrivals.as_deref() == Some("closed")
        && asked.is_some_and(|asked| result.rate() < 0.95 * asked);
    match &result.verdict {
        Some(verdict) if verdict.valid && is_paced_short => page.push(Html::notice(
            Tone::Warning,
            "The rate was lower than requested.",
            &verdict.explanation,
        )),
        Some(verdict) if verdict.valid => page.push(Html::notice(
            Tone::Good,
            "The load was applied.",
            &verdict.explanation,
        )),
        None if result.format_version.is_none() => page.push(Html::notice(
            Tone::Plain,
            "Fortio wrote this result.",
            FORTIO_CAVEAT,
        )),
        _ => page,
    };
    if !result.endpoints.is_empty() {
        page.section("Endpoints")
            .push(Html::paragraph(&format!(
                "{} of each endpoint. The rest of this page describes them all together.",
                figure.name()
            )))
            .push(tables::endpoints(result, figure));
    }
    if !result.steps.is_empty() {
        steps(page, result);
    }
    latency(page, result, figure);
    timings(page, result);
    if !result.timeline.is_empty() {
        over_time(page, result, figure);
    }
    let causes = result
        .error_causes
        .as_ref()
        .filter(|causes| !causes.is_empty());
    let causes = causes.map(|causes| tables::counts("Cause of error", causes, result.calls()));
    let codes = tables::counts("Outcome", result.ret_codes(), result.calls());
    page.section("Outcomes and errors")
        .push(Html::grid([codes].into_iter().chain(causes)));
    page.section("Settings").push(tables::settings(result));
}

fn tiles(result: &RunResult, figure: Figure) -> Html {
    let basis = match figure {
        Figure::Schedule => "from the schedule",
        Figure::Service => "service time",
    };
    let latency = |label, percent| {
        Tile::new(
            label,
            tables::seconds(figure.of(result).percentile(percent)),
            basis,
        )
    };
    let asked = match result.requested_qps.parse() {
        Ok(rate) => format!("of {} requested", Unit::PerSecond.format(rate)),
        Err(_) if result.requested_qps == "max" => "at maximum speed".to_owned(),
        Err(_) => String::new(),
    };
    let calls_note = match result.dropped {
        Some(dropped @ 1..) => format!("and {} dropped", format::count(dropped)),
        _ => format!("in {}", format::elapsed(result.elapsed().as_secs_f64())),
    };
    let throughput = result.bulk.as_ref().map(|bulk| {
        Tile::new(
            "Throughput",
            Unit::BitsPerSecond.format(bulk.gbit_per_second * 1e9),
            Unit::Bytes.format(bulk.bytes as f64),
        )
    });
    let found = result.search.as_ref().map(|search| {
        let highest = search
            .highest_rate
            .map_or("none".to_owned(), |rate| Unit::PerSecond.format(rate));
        let failed = search
            .lowest_failed_rate
            .map(|rate| format!("failed at {}", Unit::PerSecond.format(rate)));
        Tile::new("Highest rate held", highest, failed.unwrap_or_default())
    });
    Html::tiles(throughput.into_iter().chain(found).chain([
        latency("Median latency", 50.0),
        latency("99th percentile", 99.0),
        Tile::new("Rate", Unit::PerSecond.format(result.rate()), asked),
        Tile::new("Calls", format::count(result.calls()), calls_note),
        Tile::new(
            "Errors",
            Unit::Share.format(result.error_share()),
            format!("{} failed", format::count(result.errors())),
        ),
    ]))
}

fn steps(page: &mut Page, result: &RunResult) {
    let mut by_rate: Vec<&Step> = result.steps.iter().collect();
    by_rate.sort_by(|a, b| a.rate.total_cmp(&b.rate));
    let line = |percent| {
        let point = |step: &&Step| {
            (
                step.rate,
                step.schedule.saved_percentile(percent).unwrap_or(f64::NAN),
            )
        };
        Series::new(format::percentile(percent), by_rate.iter().map(point))
    };
    let chart = LineChart::against(
        Figure::Schedule.name(),
        "Requested rate",
        Unit::PerSecond,
        Unit::Seconds,
    );
    let scope = match result.search {
        Some(_) => {
            "Each rate that the search tried. The rest of this page describes one of them: the highest that held, if any did."
        }
        None => "Each rate on its own. The rest of this page describes all the steps together.",
    };
    page.section("Rate steps")
        .push(Html::paragraph(scope))
        .push(chart.logarithmic().series([50.0, 99.0].map(line)))
        .push(tables::steps(result));
}

fn latency(page: &mut Page, result: &RunResult, figure: Figure) {
    page.section("Latency");
    let mut rows = vec![(figure.name(), figure.of(result))];
    if figure == Figure::Schedule {
        page.push(Html::paragraph(
            "Latency from the schedule runs from when a call was due, and is what a user would have waited. \
             Service time runs from when it was sent. Where the two part, calls were queueing.",
        ));
        rows.push((Figure::Service.name(), &result.duration_histogram));
    }
    let curves = rows
        .iter()
        .map(|(name, histogram)| charts::curve(name, histogram));
    page.push(
        LineChart::percentiles("Latency by percentile")
            .note("Both axes are logarithmic.")
            .series(curves),
    );
    rows.extend(
        result
            .lateness_histogram
            .as_ref()
            .map(|lateness| ("Generator's own lateness", lateness)),
    );
    rows.push((
        "Service time of failed calls",
        &result.errors_duration_histogram,
    ));
    rows.retain(|(_, histogram)| histogram.count > 0);
    let columns = rows
        .iter()
        .map(|(name, it)| ((*name).to_owned(), it.min, it.avg));
    let at = |column: usize, percent| rows[column].1.percentile(percent);
    page.push(tables::percentiles(result, &Vec::from_iter(columns), at));
}

fn timings(page: &mut Page, result: &RunResult) {
    let measured = || {
        result
            .times
            .iter()
            .map(|(timing, it)| (timing, it.successes()))
    };
    if measured().all(|(_, times)| times.count == 0) {
        return;
    }
    let Some(streams) = &result.streams else {
        page.push(tables::timings(result));
        return;
    };
    let rate = |rate| Unit::PerSecond.format(rate);
    let at = |percent| {
        let times = result.times.get(Timing::FirstEvent);
        tables::seconds(times.and_then(|it| it.successes().percentile(percent)))
    };
    let total = |count| format!("{} in all", format::count(count));
    let mut tiles = vec![
        Tile::new(
            "First event, median",
            at(50.0),
            format!("p99 is {}", at(99.0)),
        ),
        Tile::new(
            "Events",
            rate(streams.events_per_second),
            total(streams.events),
        ),
    ];
    tiles.extend((streams.output_tokens > 0).then(|| {
        Tile::new(
            "Output tokens",
            rate(streams.tokens_per_second),
            total(streams.output_tokens),
        )
    }));
    let good = format!("{} good calls", format::count(streams.good_calls));
    tiles.push(Tile::new("Goodput", rate(streams.goodput), good));
    let curves = measured().map(|(timing, times)| {
        let points = curve_percentiles(times.count).into_iter();
        let points = points.filter_map(|percent| Some((percent, times.percentile(percent)?)));
        Series::new(tables::heading(timing), points)
    });
    page.section("Streams")
        .push(Html::tiles(tiles))
        .push(Html::paragraph(
            "These are the times of the calls that succeeded. The first byte and the first event \
             count from when a call was due.",
        ));
    for caveat in streams.caveats() {
        page.push(Html::notice(Tone::Warning, "Note:", &caveat));
    }
    page.push(LineChart::percentiles("Stream times by percentile").series(curves))
        .push(tables::timings(result));
}

fn over_time(page: &mut Page, result: &RunResult, figure: Figure) {
    let line = |percent| charts::latency(&format::percentile(percent), result, figure, percent);
    let latency = LineChart::over_time(figure.name(), Unit::Seconds)
        .logarithmic()
        .series([50.0, 99.0, 100.0].map(line));
    let mut rates = vec![charts::rate("Completed", result, |interval| interval.calls)];
    if result.errors() > 0 {
        rates.push(charts::rate("Failed", result, |interval| interval.errors));
    }
    if result.dropped.is_some_and(|dropped| dropped > 0) {
        rates.push(charts::rate("Dropped", result, |interval| interval.dropped).colour(3));
    }
    let rate = LineChart::over_time("Calls per second", Unit::PerSecond).series(rates);
    page.section("Over time").push(Html::grid([latency, rate]));
}
