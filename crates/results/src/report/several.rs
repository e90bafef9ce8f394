//! The report of several runs side by side. A run has one colour throughout.

use super::notes::{FORTIO_CAVEAT, started, warnings};
use super::{charts, tables};
use crate::chart::{Bar, BarChart, LineChart, Series};
use crate::format::{self, Unit};
use crate::page::{Cell, Html, Page, Table, Tone};
use crate::stats::Estimate;
use crate::summary::distinct_titles;
use crate::{Figure, RunResult, Timing};

const PERCENTILES: [f64; 5] = [50.0, 90.0, 99.0, 99.9, 100.0];

struct Runs<'a> {
    results: &'a [RunResult],
    names: Vec<String>,
    figure: Figure,
}

pub(super) fn append(page: &mut Page, results: &[RunResult]) {
    let runs = Runs {
        results,
        names: distinct_titles(results),
        figure: Figure::shared_by(results),
    };
    let figure = runs.figure;
    page.push(runs.overview());
    for (name, result) in runs.iter() {
        page.push(warnings(result, &format!("“{name}”")));
    }
    if results.iter().any(|result| result.format_version.is_none()) {
        page.push(Html::notice(
            Tone::Plain,
            "Fortio wrote some of these results, so all are shown by service time.",
            FORTIO_CAVEAT,
        ));
    }

    let curves = runs
        .iter()
        .map(|(name, result)| charts::curve(name, figure.of(result)));
    let title = format!("{} by percentile", figure.name());
    page.section("Latency and rate").push(
        LineChart::percentiles(title)
            .note("Both axes are logarithmic.")
            .series(curves),
    );
    page.push(Html::grid([
        runs.bars("Median latency", Unit::Seconds, |result| {
            figure.of(result).percentile(50.0)
        }),
        runs.bars("99th percentile", Unit::Seconds, |result| {
            figure.of(result).percentile(99.0)
        }),
        runs.bars("Calls per second", Unit::PerSecond, |result| {
            Some(result.rate())
        }),
        runs.bars("Failed calls", Unit::Share, |result| {
            (result.calls() > 0).then(|| result.error_share())
        }),
    ]));

    if results.iter().any(|result| !result.timeline.is_empty()) {
        let latency = runs.timelines(|name, result| charts::latency(name, result, figure, 99.0));
        let rate =
            runs.timelines(|name, result| charts::rate(name, result, |interval| interval.calls));
        page.section("Over time").push(Html::grid([
            LineChart::over_time("99th percentile", Unit::Seconds)
                .logarithmic()
                .series(latency),
            LineChart::over_time("Calls per second", Unit::PerSecond).series(rate),
        ]));
    }
    if results.iter().any(|result| result.streams.is_some()) {
        let timings = [Timing::FirstEvent, Timing::Gap].map(|timing| {
            let title = format!("{}, 99th percentile", tables::heading(timing));
            runs.bars(&title, Unit::Seconds, |result| {
                result.times.get(timing)?.successes().percentile(99.0)
            })
        });
        page.section("Streams").push(Html::grid(timings));
    }
    if results.iter().any(|result| !result.endpoints.is_empty()) {
        page.section("Endpoints");
        for (name, result) in runs.iter().filter(|(_, it)| !it.endpoints.is_empty()) {
            page.push(Html::folded(name, tables::endpoints(result, figure)));
        }
    }
    if results.iter().any(|result| result.errors() > 0) {
        page.section("Errors").push(runs.errors());
    }
    page.section("Settings");
    for (name, result) in runs.iter() {
        page.push(Html::folded(name, tables::settings(result)));
    }
}

impl Runs<'_> {
    fn iter(&self) -> impl Iterator<Item = (&str, &RunResult)> {
        self.names.iter().map(String::as_str).zip(self.results)
    }

    fn overview(&self) -> Table {
        let headings = ["Run", "Calls", "Rate", "Errors"].map(String::from);
        let mut table = Table::new(
            headings
                .into_iter()
                .chain(PERCENTILES.map(format::percentile)),
        );
        for (name, result) in self.iter() {
            let latencies = self.figure.of(result).percentiles_at(&PERCENTILES);
            let latency = |index: usize| {
                Cell::number(tables::seconds(
                    latencies.get(index).map(|entry| entry.value),
                ))
            };
            let tone = if result.errors() > 0 {
                Tone::Bad
            } else {
                Tone::Plain
            };
            let cells = [
                Cell::text(name)
                    .note(format!("{} {}", result.method(), started(result)).trim_start()),
                Cell::number(format::count(result.calls())),
                Cell::number(Unit::PerSecond.format(result.rate())),
                Cell::number(Unit::Share.format(result.error_share())).tone(tone),
            ];
            table.row(cells.into_iter().chain((0..PERCENTILES.len()).map(latency)));
        }
        table
    }

    fn bars(&self, title: &str, unit: Unit, value: impl Fn(&RunResult) -> Option<f64>) -> BarChart {
        BarChart::new(title, unit).bars(self.iter().map(|(name, result)| match value(result) {
            Some(value) => Bar::new(name, Estimate::point(value)),
            None => Bar::missing(name, "no calls"),
        }))
    }

    fn timelines(&self, line: impl Fn(&str, &RunResult) -> Series) -> Vec<Series> {
        let timed = self
            .iter()
            .enumerate()
            .filter(|(_, (_, result))| !result.timeline.is_empty());
        timed
            .map(|(index, (name, result))| line(name, result).colour(index))
            .collect()
    }

    fn errors(&self) -> Table {
        let mut table = Table::new(["Run", "Failed calls", "Causes, or all outcomes"]);
        for (name, result) in self.iter().filter(|(_, result)| result.errors() > 0) {
            let counts = result.error_causes.as_ref().unwrap_or(result.ret_codes());
            let list: Vec<String> = counts
                .iter()
                .map(|(cause, count)| format!("{cause}: {}", format::count(*count)))
                .collect();
            table.row([
                Cell::text(name),
                Cell::number(format::count(result.errors())),
                Cell::text(list.join("; ")),
            ]);
        }
        table
    }
}
