//! Joining the results of several generators into the result that one would have had.

mod endpoints;
mod sums;

use std::collections::BTreeSet;
use std::time::Duration;

use self::sums::{sum, sum_counts};
use crate::{
    Bulk, Details, Generator, HistogramData, Limit, MAX_ENDPOINTS, RunResult, Scale, Streams,
    Timeline, Timings, Verdict, go,
};

/// Keeps the names of a merge's runs under a megabyte.
const MAX_RUNS: usize = 10_000;

/// Why results cannot be merged.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem}")]
pub struct MergeError {
    /// The position of the result at fault.
    pub index: usize,
    /// What is wrong with it, and what to do.
    pub problem: &'static str,
}

/// Joins `parts`, keeping every call. Percentiles come from the joined histograms, and are never
/// averaged. The duration is the time in which at least one part ran, by their own clocks.
///
/// `labels` and `percentiles` replace those of the earliest part, unless they are empty.
pub fn merge(
    parts: &[RunResult],
    labels: &str,
    percentiles: &[f64],
) -> Result<RunResult, MergeError> {
    check(parts)?;
    let mut parts: Vec<&RunResult> = parts.iter().collect();
    parts.sort_by_key(|part| part.start_time.timestamp);
    let first = parts[0];
    let saved: Vec<f64> = first
        .duration_histogram
        .percentiles
        .iter()
        .map(|entry| entry.percentile)
        .collect();
    let percentiles = if percentiles.is_empty() {
        &saved
    } else {
        percentiles
    };
    let scale = match &first.details {
        Details::Http(http) if http.resolution > 0.0 => Scale {
            offset: http.offset as f64 / 1e9,
            resolution: http.resolution,
        },
        _ => Scale::DURATIONS,
    };
    let join = |pick: fn(&RunResult) -> Option<&HistogramData>| {
        let histograms: Vec<_> = parts.iter().map(|part| pick(part)).collect::<Option<_>>()?;
        HistogramData::merge(histograms, scale, percentiles)
    };

    let (starts, duration) = place_in_time(&parts, |part| part.actual_duration);
    let (_, stream_duration) =
        place_in_time(&parts, |part| match part.streams.map(|it| it.duration) {
            Some(nanos @ 1..) => nanos,
            _ => part.actual_duration,
        });
    let at_once = |amount: &dyn Fn(&RunResult) -> f64| peak(&parts, &starts, amount);
    let requested_qps = at_once(&|part| part.requested_qps.parse().unwrap_or(f64::INFINITY));
    let endpoints = endpoints::merge(&parts, percentiles, stream_duration);
    let is_one_load = (parts.iter())
        .all(|part| part.target() == first.target() && part.endpoints.len() == endpoints.len());
    // No one part's target, nor labels that may name it, can stand for several endpoints.
    let several = (!is_one_load).then(|| format!("{} endpoints", endpoints.len()));
    let mut details = details(&parts, scale, percentiles);
    if let Some(several) = &several {
        details.target_mut().clone_from(several);
    }
    let labels = match (labels, &several) {
        ("", Some(several)) => several,
        ("", None) => &first.labels,
        _ => labels,
    };
    let duration_histogram = join(|part| Some(&part.duration_histogram)).unwrap_or_default();
    let per_second = |amount: f64| {
        if duration == 0 {
            0.0
        } else {
            amount * 1e9 / duration as f64
        }
    };
    let exactly = parts.iter().try_fold(0_i64, |sum, part| {
        sum.checked_add(part.exactly).filter(|_| part.exactly > 0)
    });
    let bulk_bytes = first.bulk.as_ref().map(|_| {
        sum(parts
            .iter()
            .flat_map(|part| &part.bulk)
            .map(|bulk| bulk.bytes))
    });

    let mut times = Vec::from_iter(parts.iter().map(|part| &part.times));
    // A figure that covers only some of the generators would pass for that of all.
    if parts.iter().any(|it| it.times.is_empty() && it.calls() > 0) {
        times.clear();
    }
    let checks = BTreeSet::from_iter(parts.iter().flat_map(|part| &part.checks));

    Ok(RunResult {
        run_type: first.run_type.clone(),
        labels: labels.to_owned(),
        start_time: first.start_time,
        requested_qps: if requested_qps.is_finite() {
            requested_qps.to_string()
        } else {
            "max".to_owned()
        },
        requested_duration: match exactly {
            Some(calls) => RunResult::exact_duration(calls as u64, duration_histogram.count),
            None if overlap(&parts)
                && parts
                    .iter()
                    .all(|part| part.requested_duration == first.requested_duration) =>
            {
                first.requested_duration.clone()
            }
            None => go::duration(Duration::from_nanos(duration)),
        },
        actual_qps: per_second(duration_histogram.count as f64),
        actual_duration: duration,
        num_threads: at_once(&|part| part.num_threads as f64) as u64,
        version: first.version.clone(),
        duration_histogram,
        errors_duration_histogram: join(|part| Some(&part.errors_duration_histogram))
            .unwrap_or_default(),
        exactly: exactly.unwrap_or(0),
        jitter: parts.iter().all(|part| part.jitter),
        uniform: parts.iter().all(|part| part.uniform),
        no_catch_up: parts.iter().any(|part| part.no_catch_up),
        id: RunResult::make_id(first.start_time, 0, &format!("merged {labels}")),
        details,
        format_version: first.format_version,
        schedule_histogram: join(|part| part.schedule_histogram.as_ref()),
        lateness_histogram: join(|part| part.lateness_histogram.as_ref()),
        success_duration_histogram: join(|part| part.success_duration_histogram.as_ref()),
        success_schedule_histogram: join(|part| part.success_schedule_histogram.as_ref()),
        times: Timings::merge(&times, percentiles),
        streams: Streams::merge(parts.iter().flat_map(|part| &part.streams), stream_duration),
        checks: checks.into_iter().cloned().collect(),
        arrivals: first
            .arrivals
            .clone()
            .filter(|_| parts.iter().all(|part| part.arrivals == first.arrivals)),
        dropped: Some(sum(parts.iter().filter_map(|part| part.dropped))),
        error_causes: Some(sum_counts(parts.iter().flat_map(|part| &part.error_causes))),
        verdict: verdict(&parts),
        generator: Some(Generator {
            threads: sum(parts
                .iter()
                .flat_map(|part| &part.generator)
                .map(|generator| generator.threads)),
            cpu_seconds: parts
                .iter()
                .flat_map(|part| &part.generator)
                .map(|generator| generator.cpu_seconds)
                .sum(),
        }),
        unfinished: parts.iter().find_map(|part| part.unfinished.clone()),
        bulk: bulk_bytes.map(|bytes| Bulk {
            bytes,
            gbit_per_second: per_second(bytes as f64 * 8.0) / 1e9,
        }),
        parts: parts.iter().flat_map(|part| runs(part)).collect(),
        endpoints,
        timeline: Timeline::merge(
            starts
                .iter()
                .zip(&parts)
                .map(|(start, part)| (Duration::from_nanos(*start), &part.timeline)),
        ),
        ..RunResult::default()
    })
}

/// Whether there was a moment at which all of `parts` were running.
pub fn overlap(parts: &[&RunResult]) -> bool {
    let last_start = parts.iter().map(|part| start(part)).max();
    parts
        .iter()
        .all(|part| Some(start(part) + i128::from(part.actual_duration)) > last_start)
}

fn start(part: &RunResult) -> i128 {
    part.start_time.timestamp.as_nanosecond()
}

fn check(parts: &[RunResult]) -> Result<(), MergeError> {
    let first = parts.first().ok_or(MergeError {
        index: 0,
        problem: "there is nothing to merge",
    })?;
    let (mut seen, mut endpoints) = (BTreeSet::new(), BTreeSet::new());
    for (index, part) in parts.iter().enumerate() {
        endpoints.extend(endpoints::names(part));
        let problem = if !has_all_counts(part) {
            "it has only Fortio's coarse buckets, which cannot be merged without loss; run with loadgen, or use `compare` or `report`"
        } else if part.run_type != first.run_type
            || part.bulk.is_some() != first.bulk.is_some()
            || part.streams.is_some() != first.streams.is_some()
        {
            "it is another kind of run than the first file; merge each kind on its own"
        } else if !stream_flags(part).eq(stream_flags(first)) {
            "its -goodput or other stream flags differ from the first file's, so its figures mean something else"
        } else if !part.steps.is_empty() {
            "the steps of a stepped run or a search cannot be merged; run each rate on its own"
        } else if !runs(part).into_iter().all(|run| seen.insert(run)) {
            "it is the same run as an earlier file, or shares one with it through a merge, and would count twice; give each run once"
        } else if seen.len() > MAX_RUNS {
            "it takes the merge beyond 10,000 runs, those of earlier merges included; merge fewer"
        } else if endpoints.len() > MAX_ENDPOINTS {
            "it takes the merge beyond 1,000 endpoints; merge fewer"
        } else {
            continue;
        };
        return Err(MergeError { index, problem });
    }
    Ok(())
}

fn stream_flags(part: &RunResult) -> impl Iterator<Item = &String> {
    part.checks.iter().filter(|check| check.starts_with('-'))
}

/// The names of the runs in `part`. An `ID` would not do: generators that start together share it.
/// Saved merges hold these names, so their form must stay.
fn runs(part: &RunResult) -> Vec<String> {
    if !part.parts.is_empty() {
        return part.parts.clone();
    }
    let nanos = part.duration_histogram.sum * 1e9;
    vec![format!("{}/{}/{nanos:.0}", start(part), part.calls())]
}

fn has_all_counts(part: &RunResult) -> bool {
    let mut histograms = vec![&part.duration_histogram, &part.errors_duration_histogram];
    histograms.extend(
        part.schedule_histogram
            .iter()
            .chain(&part.lateness_histogram),
    );
    if let Details::Http(http) = &part.details {
        histograms.extend([&http.sizes, &http.header_sizes, &http.connection_stats]);
    }
    histograms
        .iter()
        .all(|histogram| histogram.count == 0 || histogram.hdr.is_some())
}

/// Each part's start and the total length in nanoseconds, with the gaps between parts closed.
fn place_in_time(parts: &[&RunResult], length: fn(&RunResult) -> u64) -> (Vec<u64>, u64) {
    let (mut origin, mut end) = (start(parts[0]), 0_u64);
    let starts = parts.iter().map(|part| {
        origin = origin.max(start(part) - i128::from(end));
        let offset = (start(part) - origin) as u64;
        end = end.max(offset.saturating_add(length(part)));
        offset
    });
    (starts.collect(), end)
}

/// The highest sum of `amount` over parts that ran at the same moment.
fn peak(parts: &[&RunResult], starts: &[u64], amount: &dyn Fn(&RunResult) -> f64) -> f64 {
    let at = |moment: &u64| {
        let running = parts.iter().zip(starts).filter(|(part, start)| {
            moment
                .checked_sub(**start)
                .is_some_and(|since| since < part.actual_duration)
        });
        running.map(|(part, _)| amount(part)).sum::<f64>()
    };
    starts.iter().map(at).fold(0.0, f64::max)
}

/// The earliest part's settings, with everything that is counted added up.
fn details(parts: &[&RunResult], scale: Scale, percentiles: &[f64]) -> Details {
    let ret_codes = sum_counts(parts.iter().map(|part| part.ret_codes()));
    let mut details = parts[0].details.clone();
    let (mut https, mut sockets) = (Vec::new(), Vec::new());
    for part in parts {
        match &part.details {
            Details::Http(http) => https.push(http),
            Details::Socket(socket) => sockets.push(socket),
            Details::Grpc(_) => {}
        }
    }
    match &mut details {
        Details::Http(http) => {
            http.ret_codes = ret_codes;
            http.ip_count_map = sum_counts(https.iter().map(|part| &part.ip_count_map));
            http.sockets = https
                .iter()
                .flat_map(|part| part.sockets.iter().copied())
                .collect();
            http.socket_count = sum(https.iter().map(|part| part.socket_count));
            http.sizes =
                HistogramData::merge(https.iter().map(|part| &part.sizes), Scale::SIZES, &[])
                    .unwrap_or_default();
            http.header_sizes = HistogramData::merge(
                https.iter().map(|part| &part.header_sizes),
                Scale::HEADER_SIZES,
                &[],
            )
            .unwrap_or_default();
            http.connection_stats = HistogramData::merge(
                https.iter().map(|part| &part.connection_stats),
                scale,
                percentiles,
            )
            .unwrap_or_default();
        }
        Details::Grpc(grpc) => grpc.ret_codes = ret_codes,
        Details::Socket(socket) => {
            socket.ret_codes = ret_codes;
            socket.socket_count = sum(sockets.iter().map(|part| part.socket_count));
            socket.bytes_sent = sum(sockets.iter().map(|part| part.bytes_sent));
            socket.bytes_received = sum(sockets.iter().map(|part| part.bytes_received));
        }
    }
    details
}

/// The whole is valid only if every part is.
fn verdict(parts: &[&RunResult]) -> Option<Verdict> {
    let verdicts: Vec<&Verdict> = parts.iter().flat_map(|part| &part.verdict).collect();
    let invalid: Vec<_> = verdicts.iter().filter(|verdict| !verdict.valid).collect();
    // A generator at its limit makes the figures unfit to use, so no other fault may hide it.
    let worst = invalid.iter().find(|it| it.limit == Some(Limit::Generator));
    match worst.or(invalid.first()) {
        Some(first) => Some(Verdict {
            explanation: format!(
                "{} of the {} merged runs did not apply their load. In one: {}",
                invalid.len(),
                parts.len(),
                first.explanation
            ),
            ..Verdict::clone(first)
        }),
        None => (verdicts.len() == parts.len()).then(|| Verdict {
            explanation: format!("Each of the {} merged runs applied its load.", parts.len()),
            ..verdicts[0].clone()
        }),
    }
}
