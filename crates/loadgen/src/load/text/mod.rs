//! The report on standard error: Fortio's lines, which scripts match, with ours before the last.

/// Appends a line to a string.
macro_rules! put {
    ($text:expr, $($format:tt)+) => {{
        $text.push_str(&format!($($format)+));
        $text.push('\n');
    }};
}

mod additions;

use culvert_results::go::{duration, float, float_digits};
use culvert_results::{Details, HttpDetails, RunResult};

use super::Plan;
use super::access_log::AccessLog;
use super::counters::Counters;
use super::measurement::Finished;
use super::plan::{cores, max_threads};
use super::schedule::{Arrivals, Schedule};
use crate::client::ConnectionStats;
use crate::log::{self, Level, enabled};

/// The first line.
pub(super) fn banner(plan: &Plan) {
    let length = match (plan.pacing.exactly, plan.pacing.duration) {
        (Some(calls), _) => format!("for {calls} calls"),
        (None, Some(time)) => format!("for {}", duration(time)),
        (None, None) => "until interrupted".into(),
    };
    log::plain(&format!(
        "Fortio {} running at {} queries per second, {}->{} procs, {length}: {}\n",
        crate::VERSION,
        float(plan.rates.first().unwrap_or(plan.flags.load.qps.min(0.0))),
        cores(),
        max_threads(&plan.flags),
        plan.as_given,
    ));
}

/// The line at the start of each rate.
pub(super) fn starting(plan: &Plan, schedule: &Schedule, access_log: Option<&AccessLog>) {
    let Schedule {
        workers,
        extra,
        pacing,
        ..
    } = *schedule;
    let (total, each) = (
        schedule.total().unwrap_or(0),
        schedule.calls_each.unwrap_or(0),
    );
    let planned = each * workers as u64;
    if workers < pacing.workers {
        let asked = pacing.workers;
        log!(
            Warning,
            "Lowering number of threads - total call {total} -> lowering from {asked} to {workers} threads"
        );
    } else if schedule.calls_each == Some(0) {
        log!(
            Warning,
            "At maximum speed every worker calls at least once; lower -c to get -n calls"
        );
    }
    let mut rest = match (schedule.rate, pacing.exactly, pacing.duration.map(duration)) {
        (_, None, None) => "until interrupted".into(),
        (_, Some(calls), _) if schedule.is_open() => format!("for exactly {calls} calls"),
        (Some(_), Some(calls), _) => {
            format!(": exactly {calls}, {each} calls each (total {planned} + {extra})")
        }
        (Some(_), None, Some(time)) if !schedule.is_open() => {
            format!("for {time} : {each} calls each (total {planned})")
        }
        (None, Some(calls), _) => {
            format!("for exactly {calls} calls ({each} per thread + {extra})")
        }
        (_, None, Some(time)) => format!("for {time}"),
    };
    if schedule.is_open() {
        rest += &format!(
            ", open loop with {} arrivals and at most {workers} in flight",
            pacing.arrivals.name()
        );
    }
    if let Some(access_log) = access_log {
        rest += &format!(" with access logger {}", access_log.info);
    }
    if enabled(Level::Warning) {
        log::plain(&format!(
            "Starting at {} qps with {} thread(s) [gomax {}] {rest}\n",
            schedule.rate.map_or("max".into(), float),
            workers.min(plan.connections * plan.streams),
            max_threads(&plan.flags),
        ));
    }
}

/// Everything from `Ended after` to `All done`.
pub(super) fn report(plan: &Plan, finished: &Finished) -> String {
    let result = &finished.result;
    let (calls, qps) = (result.calls(), result.actual_qps);
    let mut text = String::new();
    if enabled(Level::Warning) {
        let elapsed = duration(result.elapsed());
        put!(
            text,
            "Ended after {elapsed} : {calls} calls. qps={}",
            float_digits(qps, 5)
        );
    }
    if finished.counters.paced && plan.pacing.arrivals == Arrivals::Closed {
        sleeps(&mut text, &finished.counters);
    }
    latencies(&mut text, result);
    match &result.details {
        Details::Http(details) => http(
            &mut text,
            result,
            details,
            &finished.connections.usage,
            plan.target.routes.len(),
        ),
        Details::Grpc(details) => {
            let method = match result.run_type.starts_with("Custom") {
                true => "Custom gRPC Method",
                false if details.ping => "Ping",
                false => "Health",
            };
            put!(text, "Jitter: {}", result.jitter);
            for (code, count) in &details.ret_codes {
                put!(text, "{method} {code} : {count}");
            }
        }
        Details::Socket(details) => {
            let (sockets, workers) = (details.socket_count, result.num_threads);
            put!(
                text,
                "Sockets used: {sockets} (for perfect no error run, would be {workers})"
            );
            put!(
                text,
                "Total Bytes sent: {}, received: {}",
                details.bytes_sent,
                details.bytes_received
            );
            let protocol = result.run_type.to_lowercase();
            for (code, count) in &details.ret_codes {
                put!(text, "{protocol} {code} : {}", with_share(*count, calls));
            }
        }
    }
    additions::write(&mut text, plan, result);
    let (warm_up, mean) = (
        finished.warm_up_calls,
        1000.0 * result.duration_histogram.avg,
    );
    put!(
        text,
        "All done {calls} calls (plus {warm_up} warmup) {mean:.3} ms avg, {qps:.1} qps"
    );
    text
}

fn sleeps(text: &mut String, counters: &Counters) {
    let sleeps = counters.sleeps.export(&[50.0]);
    let overdue = 100.0 * counters.overdue_sleeps as f64 / sleeps.count.max(1) as f64;
    if overdue > 5.0 || enabled(Level::Verbose) {
        put!(text, "Aggregated Sleep Time : {sleeps}");
    } else if enabled(Level::Warning) {
        put!(text, "Sleep times : {}", sleeps.moments());
    }
    if overdue > 5.0 {
        put!(text, "WARNING {overdue:.2}% of sleep were falling behind");
    }
}

fn latencies(text: &mut String, result: &RunResult) {
    let (all, errors) = (
        &result.duration_histogram,
        &result.errors_duration_histogram,
    );
    if enabled(Level::Warning) {
        return put!(
            text,
            "Aggregated Function Time : {all}\nError cases : {errors}"
        );
    }
    put!(text, "Aggregated Function Time : {}", all.moments());
    for percentile in &all.percentiles {
        put!(text, "{percentile}");
    }
    put!(text, "Error cases : {}", errors.moments());
}

fn sockets(text: &mut String, usage: &[(usize, ConnectionStats)]) {
    put!(text, "# Socket and IP used for each connection:");
    for (
        number,
        ConnectionStats {
            sockets, addresses, ..
        },
    ) in usage
    {
        let listed: Vec<_> = addresses
            .iter()
            .map(|(address, n)| format!("{address} ({n})"))
            .collect();
        let resolved = match addresses.keys().next() {
            Some(only) if listed.len() == 1 => only.clone(),
            _ => format!("[{}]", listed.join(", ")),
        };
        let count = sockets.count();
        put!(
            text,
            "[{number}] {count:3} socket used, resolved to {resolved}, connection timing : {sockets}"
        );
    }
}

fn http(
    text: &mut String,
    result: &RunResult,
    details: &HttpDetails,
    usage: &[(usize, ConnectionStats)],
    origins: usize,
) {
    if enabled(Level::Warning) {
        sockets(text, usage);
    }
    if enabled(Level::Info) {
        put!(
            text,
            "Connection time histogram (s) : {}",
            details.connection_stats
        );
    } else if enabled(Level::Warning) {
        put!(
            text,
            "Connection time (s) : {}",
            details.connection_stats.moments()
        );
    }
    put!(
        text,
        "Sockets used: {} (for perfect keepalive, would be {})",
        details.socket_count,
        usage.len() * origins
    );
    let (uniform, jitter, catch_up) = (result.uniform, result.jitter, !result.no_catch_up);
    put!(
        text,
        "Uniform: {uniform}, Jitter: {jitter}, Catchup allowed: {catch_up}"
    );
    put!(text, "IP addresses distribution:");
    let mut addresses: Vec<_> = details.ip_count_map.iter().collect();
    addresses.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    for (address, count) in addresses {
        put!(text, "{address}: {count}");
    }
    // In text order "-1" comes first, and all statuses have three digits.
    for (code, count) in &details.ret_codes {
        put!(
            text,
            "Code {code:>3} : {}",
            with_share(*count, result.calls())
        );
    }
    if enabled(Level::Verbose) {
        put!(
            text,
            "Response Header Sizes Histogram : {}",
            details.header_sizes
        );
        put!(
            text,
            "Response Body/Total Sizes Histogram : {}",
            details.sizes
        );
    } else if enabled(Level::Warning) {
        put!(
            text,
            "Response Header Sizes : {}",
            details.header_sizes.moments()
        );
        put!(
            text,
            "Response Body/Total Sizes : {}",
            details.sizes.moments()
        );
    }
}

fn with_share(count: u64, calls: u64) -> String {
    format!("{count} ({:.1} %)", 100.0 * count as f64 / calls as f64)
}
