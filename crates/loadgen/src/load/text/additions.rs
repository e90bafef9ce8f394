//! The lines that Fortio does not have.
//!
//! They avoid what scripts search Fortio's output for: `# target`, `Code `, `All done`, `qps`,
//! `avg`, and a percentile followed by `%`.

use culvert_results::go::float;
use culvert_results::{Details, Figure, HistogramData, Limit, RunResult, Step};

use crate::load::Plan;
use crate::log::{Level, enabled};

pub(super) fn write(text: &mut String, plan: &Plan, result: &RunResult) {
    if result.calls() > 0 && result.bulk.is_none() {
        figures(text, result);
    }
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
    for (rule, threshold) in plan.flags.extra.thresholds.iter().zip(&result.thresholds) {
        let outcome = if threshold.passed { "passed" } else { "FAILED" };
        let measured = rule.describe(threshold.measured, result);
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
        columns(heads.map(Into::into))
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
        put!(text, "{}  {outcome}", columns(cells));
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
