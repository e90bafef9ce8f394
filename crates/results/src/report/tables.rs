//! The tables that a result gives.

use std::collections::BTreeMap;

use super::notes::started;
use crate::format::{self, MISSING, Unit};
use crate::page::{Cell, Html, Table, Tone};
use crate::{Details, Figure, Limit, RunResult, Timing, go};

pub(super) fn seconds(value: Option<f64>) -> String {
    value.map_or(MISSING.to_owned(), |value| Unit::Seconds.format(value))
}

/// A column for each distribution, which `at` reads, so that a narrow window shows every percentile
/// that the run asked for. Each column has a name, its smallest value and its mean.
pub(super) fn percentiles(
    result: &RunResult,
    columns: &[(String, f64, f64)],
    at: impl Fn(usize, f64) -> Option<f64>,
) -> Table {
    let mut table = Table::new([""].into_iter().chain(columns.iter().map(|it| &*it.0)));
    let mut row = |name: &str, value: &dyn Fn(usize) -> Option<f64>| {
        let cells = (0..columns.len()).map(|column| Cell::number(seconds(value(column))));
        table.row([Cell::text(name)].into_iter().chain(cells));
    };
    row("min", &|column| Some(columns[column].1));
    row("mean", &|column| Some(columns[column].2));
    let asked = result.duration_histogram.percentiles.iter().take(12);
    for percent in asked.map(|entry| entry.percentile).chain([100.0]) {
        row(&format::percentile(percent), &|column| at(column, percent));
    }
    table
}

/// The times that only some protocols have, of the calls that succeeded.
pub(super) fn timings(result: &RunResult) -> Table {
    let all = Vec::from_iter(
        result
            .times
            .iter()
            .map(|(timing, it)| (timing, it.successes())),
    );
    let all = Vec::from_iter(all.into_iter().filter(|(_, times)| times.count > 0));
    let columns = all
        .iter()
        .map(|(timing, it)| (heading(*timing), it.min, it.avg));
    percentiles(result, &Vec::from_iter(columns), |column, percent| {
        all[column].1.percentile(percent)
    })
}

/// Such as `First event (ttft)`.
pub(super) fn heading(timing: Timing) -> String {
    let (first, rest) = timing.name().split_at(1);
    match timing.key() {
        key if key == timing.name() => format!("{}{rest}", first.to_uppercase()),
        key => format!("{}{rest} ({key})", first.to_uppercase()),
    }
}

/// Counts, largest first, with their share of all calls.
pub(super) fn counts(heading: &str, counts: &BTreeMap<String, u64>, calls: u64) -> Table {
    let mut rows: Vec<_> = counts.iter().collect();
    rows.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    let mut table = Table::new([heading, "Calls", "Share"]);
    for (name, count) in rows {
        let name = if name == "-1" {
            "-1 (transport failure)"
        } else {
            name
        };
        let share = Unit::Share.format(*count as f64 / calls as f64);
        table.row([
            Cell::text(name),
            Cell::number(format::count(*count)),
            Cell::number(share),
        ]);
    }
    table
}

pub(super) fn steps(result: &RunResult) -> Table {
    let first_event = result.streams.map(|_| "ttft p99");
    let headings = ["Requested", "Achieved", "p50", "p99", "Errors", "Dropped"];
    let mut table = Table::new(headings.into_iter().chain(first_event).chain(["Outcome"]));
    for (index, step) in result.steps.iter().enumerate() {
        let outcome = match (step.passed, step.verdict.limit) {
            (true, _) => "Held",
            _ if result.cut_step() == Some(index) => "Cut short",
            (false, Some(Limit::Generator)) => "The generator was the limit",
            (false, Some(Limit::Connections)) => "Too few connections",
            (false, Some(Limit::Target)) => "The target fell behind",
            (false, None) => "Missed a threshold",
        };
        let figures = [
            Unit::PerSecond.format(step.rate),
            Unit::PerSecond.format(step.achieved),
            seconds(step.schedule.saved_percentile(50.0)),
            seconds(step.schedule.saved_percentile(99.0)),
            format::count(step.errors),
            format::count(step.dropped),
        ];
        let outcome = Cell::text(outcome).tone(if step.passed { Tone::Good } else { Tone::Bad });
        let times = step.times.get(Timing::FirstEvent);
        let first_event = first_event.map(|_| seconds(times.and_then(|it| it.percentile(99.0))));
        let figures = figures.into_iter().chain(first_event).map(Cell::number);
        table.row(figures.chain([outcome]));
    }
    table
}

/// A row for each endpoint.
pub(super) fn endpoints(result: &RunResult, figure: Figure) -> Table {
    let mut columns = Vec::from_iter(
        [50.0, 90.0, 99.0, 100.0]
            .map(|percent| (format::percentile(percent), Timing::Call(figure), percent)),
    );
    let others = result.times.iter().map(|(timing, _)| timing);
    columns.extend(others.map(|timing| (format!("{} p99", timing.key()), timing, 99.0)));
    let headings = ["Endpoint", "Calls", "Errors"].into_iter();
    let mut table = Table::new(headings.chain(columns.iter().map(|it| &*it.0)));
    for endpoint in &result.endpoints {
        let causes = endpoint.error_causes.keys().map(String::as_str);
        let mut errors = Cell::number(format::count(endpoint.errors));
        if endpoint.errors > 0 {
            errors = errors
                .tone(Tone::Bad)
                .note(Vec::from_iter(causes).join(", "));
        }
        let counts = [
            Cell::text(&endpoint.name).note(&endpoint.request),
            Cell::number(format::count(endpoint.calls)),
            errors,
        ];
        let times = columns.iter().map(|(_, timing, percent)| {
            let times = endpoint.times.get(*timing);
            Cell::number(seconds(times.and_then(|it| it.percentile(*percent))))
        });
        table.row(counts.into_iter().chain(times));
    }
    table
}

/// How the run was made. Credentials, payloads and metadata are left out: a report gets passed on.
pub(super) fn settings(result: &RunResult) -> Html {
    let program = if result.format_version.is_some() {
        "loadgen"
    } else {
        "Fortio"
    };
    let mut facts = vec![
        ("Target", result.target().to_owned()),
        ("Labels", result.labels.clone()),
        ("Protocol", result.protocol()),
        ("Method", result.method()),
        ("Started", started(result)),
        (
            "Requested",
            format!(
                "{} calls/s, {}",
                result.requested_qps, result.requested_duration
            ),
        ),
        (
            "Took",
            go::duration(std::time::Duration::from_millis(
                result.actual_duration / 1_000_000,
            )),
        ),
        ("Workers", format::count(result.num_threads)),
        ("Pacing", result.pacing()),
        ("Checks", result.checks.join("; ")),
    ];
    if result.endpoints.iter().any(|it| it.share.is_none()) {
        facts.retain(|(name, _)| *name != "Protocol");
    }
    facts.extend(result.pods.iter().map(|pods| ("Pods", pods.to_string())));
    match &result.details {
        Details::Http(http) => {
            facts.push(("Connections opened", format::count(http.socket_count)));
            facts.push(("Mean reply size", Unit::Bytes.format(http.sizes.avg)));
        }
        Details::Grpc(grpc) => facts.push(("Streams per connection", format::count(grpc.streams))),
        Details::Socket(socket) => {
            facts.push(("Sockets opened", format::count(socket.socket_count)));
            facts.push(("Sent", Unit::Bytes.format(socket.bytes_sent as f64)));
            facts.push(("Received", Unit::Bytes.format(socket.bytes_received as f64)));
        }
    }
    if let Some(generator) = &result.generator {
        let per_call = Unit::Seconds.format(generator.cpu_seconds / result.calls() as f64);
        facts.push(("Generator's CPU per call", per_call));
    }
    facts.push(("Written by", format!("{program} {}", result.version)));
    Html::facts(facts.into_iter().filter(|(_, value)| !value.is_empty()))
}
