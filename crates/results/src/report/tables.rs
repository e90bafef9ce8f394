//! The tables that a result gives.

use std::collections::BTreeMap;

use super::notes::started;
use crate::format::{self, MISSING, Unit};
use crate::page::{Cell, Html, Table, Tone};
use crate::{Details, Figure, HistogramData, Limit, RunResult, go};

pub(super) fn seconds(value: Option<f64>) -> String {
    value.map_or(MISSING.to_owned(), |value| Unit::Seconds.format(value))
}

/// A row for each histogram, at the percentiles that the run asked for.
pub(super) fn percentiles(result: &RunResult, rows: &[(&str, &HistogramData)]) -> Table {
    let asked = result
        .duration_histogram
        .percentiles
        .iter()
        .map(|entry| entry.percentile);
    let columns: Vec<f64> = asked.take(12).chain([100.0]).collect();
    let headings = ["Figure", "min", "mean"].map(String::from);
    let mut table = Table::new(
        headings
            .into_iter()
            .chain(columns.iter().map(|percent| format::percentile(*percent))),
    );
    for (name, histogram) in rows {
        let values = histogram
            .percentiles_at(&columns)
            .into_iter()
            .map(|entry| entry.value);
        let cells = [histogram.min, histogram.avg]
            .into_iter()
            .chain(values)
            .map(|value| Cell::number(Unit::Seconds.format(value)));
        table.row([Cell::text(*name)].into_iter().chain(cells));
    }
    table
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
    let mut table = Table::new([
        "Requested",
        "Achieved",
        "p50",
        "p99",
        "Errors",
        "Dropped",
        "Outcome",
    ]);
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
        table.row(figures.map(Cell::number).into_iter().chain([outcome]));
    }
    table
}

/// A row for each endpoint of a merge.
pub(super) fn endpoints(result: &RunResult, figure: Figure) -> Table {
    let mut table = Table::new(["Endpoint", "Calls", "Errors", "p50", "p90", "p99", "max"]);
    for endpoint in &result.endpoints {
        let histogram = match figure {
            Figure::Schedule => endpoint.schedule.unpack(),
            Figure::Service => endpoint.service.unpack(),
        };
        let latency = |percent| {
            seconds((histogram.count() > 0).then(|| histogram.percentile(percent) as f64 / 1e9))
        };
        let counts = [endpoint.calls, endpoint.errors].map(format::count);
        let figures = counts
            .into_iter()
            .chain([50.0, 90.0, 99.0, 100.0].map(latency));
        table.row(
            [Cell::text(&endpoint.name)]
                .into_iter()
                .chain(figures.map(Cell::number)),
        );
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
    ];
    if !result.endpoints.is_empty() {
        facts.retain(|(name, _)| !["Protocol", "Method"].contains(name));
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
