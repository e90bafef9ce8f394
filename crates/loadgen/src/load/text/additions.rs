//! The lines that Fortio does not have.
//!
//! They avoid what scripts search Fortio's output for: `# target`, `Code `, `All done`, `qps`,
//! `avg`, and a percentile followed by `%`.

use culvert_results::go::float;
use culvert_results::{Details, Figure, HistogramData, Limit, RunResult, Step, Times, Timing};

use crate::load::{Plan, threshold};
use crate::log::{Level, enabled};

pub(super) fn write(text: &mut String, plan: &Plan, result: &RunResult) {
    if result.calls() > 0 && result.bulk.is_none() {
        figures(text, result);
    }
    streams(text, result);
    endpoints(text, result);
    let causes = result.error_causes.iter().flatten();
    let causes: Vec<_> = causes
        .map(|(cause, count)| format!("{cause} {count}"))
        .collect();
    if !causes.is_empty() {
        put!(text, "Failures by cause: {}", causes.join(", "));
    }
    if let Some(dropped @ 1..) = result.dropped {
        put!(text, "Dropped: {dropped} calls were due and never sent");
    }
    steps(text, result);
    match result
        .search
        .as_ref()
        .map(|search| (search.highest_rate, search.lowest_failed_rate))
    {
        Some((Some(rate), Some(failed))) => {
            put!(text, "Highest rate: {rate} calls a second; {failed} failed")
        }
        Some((Some(rate), None)) => put!(
            text,
            "Highest rate: at least {rate} calls a second; none failed"
        ),
        Some((None, _)) if result.unfinished.is_some() => put!(text, "Highest rate: not found yet"),
        Some((None, _)) => put!(text, "Highest rate: none passed"),
        None => {}
    }
    let failed_rate = result
        .search
        .as_ref()
        .and_then(|search| search.lowest_failed_rate);
    if let Some(step) = result
        .steps
        .iter()
        .rfind(|step| Some(step.rate) == failed_rate)
        && result.unfinished.is_none()
        && matches!(
            step.verdict.limit,
            Some(Limit::Generator | Limit::Connections)
        )
    {
        let (rate, why) = (step.rate, &step.verdict.explanation);
        put!(text, "The target may hold {rate} calls a second. {why}");
    }
    if let (Some(bulk), Details::Socket(details)) = (&result.bulk, &result.details) {
        let echoed = if details.bytes_received > 0 {
            ", while the target sent data back"
        } else {
            ""
        };
        put!(
            text,
            "Throughput: {:.3} Gbit/s, {} bytes delivered{echoed}",
            bulk.gbit_per_second,
            bulk.bytes
        );
    }
    match &result.verdict {
        Some(verdict) if !verdict.valid => {
            put!(text, "Verdict: NOT VALID. {}", verdict.explanation)
        }
        Some(verdict) if enabled(Level::Warning) => {
            put!(text, "Verdict: valid. {}", verdict.explanation)
        }
        _ => {}
    }
    if let Some(why) = &result.unfinished {
        put!(text, "The run is unfinished. {why}");
    }
    for (rule, threshold) in plan.rules.iter().zip(&result.thresholds) {
        let outcome = if threshold.passed { "passed" } else { "FAILED" };
        let measured = threshold::describe(rule, threshold.measured, result);
        put!(text, "Threshold {}: {outcome} ({measured})", threshold.rule);
    }
}

/// The three figures side by side, and where calls failed, the first two without those.
fn figures(text: &mut String, result: &RunResult) {
    let service = &result.duration_histogram;
    let heads = service
        .percentiles
        .iter()
        .map(|p| format!("p{}", float(p.percentile)));
    put!(
        text,
        "{:22}{}",
        "Milliseconds",
        columns(heads.chain(["max".into()]))
    );
    let mut row = |name: &str, data: &HistogramData| {
        let values = data.percentiles.iter().map(|p| p.value).chain([data.max]);
        put!(text, "  {name:20}{}", columns(values.map(milliseconds)));
    };
    let successes = |figure: Figure| {
        let some_failed = (1..result.calls()).contains(&result.errors());
        figure.of_successes(result).filter(|_| some_failed)
    };
    row("service time", service);
    if let Some(successes) = successes(Figure::Service) {
        row("  successes alone", successes);
    }
    if let (Some(schedule), Some(lateness)) =
        (&result.schedule_histogram, &result.lateness_histogram)
        && lateness.count > 0
    {
        row("from the schedule", schedule);
        if let Some(successes) = successes(Figure::Schedule) {
            row("  successes alone", successes);
        }
        row("generator's lateness", lateness);
    }
    let mut row = |name: &str, times: &Times| {
        let percentiles = service
            .percentiles
            .iter()
            .map(|p| p.percentile)
            .chain([100.0]);
        put!(
            text,
            "  {name:20}{}",
            columns(percentiles.map(|p| cell(Some(times), p)))
        );
    };
    for (timing, times) in result.times.iter() {
        row(timing.name(), times);
        if (1..times.count).contains(&times.successes().count) {
            row("  successes alone", times.successes());
        }
    }
}

fn streams(text: &mut String, result: &RunResult) {
    let Some(streams) = &result.streams else {
        return;
    };
    put!(
        text,
        "Streams: {}, {:.2} a second over {:.1} s",
        result.calls(),
        result.rate(),
        streams.duration as f64 / 1e9
    );
    put!(
        text,
        "Events: {}, {:.1} a second",
        streams.events,
        streams.events_per_second
    );
    if streams.output_tokens > 0 {
        let (output, input, rate) = (
            streams.output_tokens,
            streams.input_tokens,
            streams.tokens_per_second,
        );
        put!(text, "Tokens: {output} out, {rate:.1} a second; {input} in");
    }
    put!(
        text,
        "Goodput: {:.2} calls a second, {} of {}",
        streams.goodput,
        streams.good_calls,
        result.calls()
    );
    streams
        .caveats()
        .for_each(|caveat| put!(text, "Note: {caveat}"));
}

/// A row for each endpoint, or of very many, for those with the most failures or the highest p99.
fn endpoints(text: &mut String, result: &RunResult) {
    const MAX_ROWS: usize = 100;
    const LATENCY: Timing = Timing::Call(Figure::Schedule);
    let mut shown = Vec::from_iter(&result.endpoints);
    if shown.is_empty() {
        return;
    }
    if shown.len() > MAX_ROWS {
        shown.sort_by_cached_key(|it| {
            let p99 = it
                .times
                .get(LATENCY)
                .and_then(|times| times.percentile(99.0));
            std::cmp::Reverse((it.errors, (p99.unwrap_or(0.0) * 1e9) as u64))
        });
    }
    let heads = ["calls", "failures", "p50 ms", "p90 ms", "p99 ms", "max ms"].map(String::from);
    let others = Vec::from_iter(result.times.iter().map(|(timing, _)| timing));
    let more = others.iter().map(|timing| format!("{} p99", timing.key()));
    put!(
        text,
        "Endpoints, with latency from the schedule:\n{}",
        columns(heads.into_iter().chain(more))
    );
    for endpoint in shown.iter().take(MAX_ROWS) {
        let counts = [endpoint.calls, endpoint.errors].map(|count| count.to_string());
        let latency = [50.0, 90.0, 99.0, 100.0].map(|p| cell(endpoint.times.get(LATENCY), p));
        let more = others
            .iter()
            .map(|&timing| cell(endpoint.times.get(timing), 99.0));
        put!(
            text,
            "{}  {}",
            columns(counts.into_iter().chain(latency).chain(more)),
            endpoint.name
        );
    }
    if let more @ 1.. = shown.len().saturating_sub(MAX_ROWS) {
        put!(
            text,
            "Another {more} did better; -json, -html and -endpoints-csv have them all"
        );
    }
}

fn cell(times: Option<&Times>, percentile: f64) -> String {
    let value = times.and_then(|times| times.percentile(percentile));
    value.map_or("-".into(), milliseconds)
}

fn steps(text: &mut String, result: &RunResult) {
    if result.steps.is_empty() {
        return;
    }
    let heads = [
        "rate", "achieved", "p50 ms", "p99 ms", "failures", "dropped",
    ];
    put!(
        text,
        "Steps, with latency from the schedule:\n{}",
        columns(
            heads
                .into_iter()
                .chain(result.streams.map(|_| "ttft p99"))
                .map(Into::into)
        )
    );
    for (index, step) in result.steps.iter().enumerate() {
        let at = |percentile| {
            step.schedule
                .percentile(percentile)
                .map_or("-".into(), milliseconds)
        };
        let cells = [
            step.rate.to_string(),
            format!("{:.1}", step.achieved),
            at(50.0),
            at(99.0),
            step.errors.to_string(),
            step.dropped.to_string(),
        ];
        let is_repeat = |other: &Step| result.search.is_some() && other.rate == step.rate;
        let outcome = match step.verdict.limit {
            _ if result.cut_step() == Some(index) => "cut short".into(),
            Some(limit) => format!("not valid ({limit:?})").to_lowercase(),
            None if step.passed && result.steps[..index].iter().any(is_repeat) => {
                "confirmed".into()
            }
            None if step.passed => "passed".into(),
            None if result.steps[index + 1..].iter().any(is_repeat) => "not confirmed".into(),
            None => "failed".into(),
        };
        let first_event = step
            .streams
            .map(|_| cell(step.times.get(Timing::FirstEvent), 99.0));
        put!(
            text,
            "{}  {outcome}",
            columns(cells.into_iter().chain(first_event))
        );
    }
}

fn columns(cells: impl IntoIterator<Item = String>) -> String {
    cells
        .into_iter()
        .map(|cell| format!(" {cell:>8}"))
        .collect()
}

fn milliseconds(seconds: f64) -> String {
    format!("{:.3}", seconds * 1e3)
}
