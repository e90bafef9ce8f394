//! Filling in the result.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine;
use culvert_results::redact::{self, REDACTED};
use culvert_results::{
    Bulk, Details, Endpoint, FORMAT_VERSION, Figure, Generator, GrpcDetails, Histogram,
    HistogramData, HttpDetails, RetCodes, RunResult, Scale, SocketDetails, Step, Streams, Unit, go,
};

use super::Plan;
use super::counters::Counters;
use super::measurement::Measured;
use super::plan::Rates;
use super::stop::Reason;
use super::thread::Connections;
use crate::client::grpc::{self, Call};
use crate::client::{Cause, ConnectionStats, Outcome, Protocol, http};
use crate::clock;

/// A larger payload would make the file too large to read back.
const MAX_SAVED_PAYLOAD: usize = 16 << 20;

pub(super) fn build(
    plan: &Plan,
    measured: Measured,
    steps: Vec<Step>,
    connections: &Connections,
) -> RunResult {
    let Measured {
        schedule,
        counters,
        verdict,
        mut thresholds,
        history,
        cut,
    } = measured;
    // The part that was not run might have broken any rule.
    for threshold in thresholds
        .iter_mut()
        .filter(|it| it.passed && cut.is_some())
    {
        (threshold.passed, threshold.measured) = (false, None);
    }
    let pacing = &schedule.pacing;
    let requested_duration = match (pacing.exactly, pacing.duration) {
        (Some(calls), _) => RunResult::exact_duration(calls, counters.calls()),
        (None, Some(duration)) => go::duration(duration),
        (None, None) if schedule.rate.is_some() => "until stop".into(),
        (None, None) => String::new(),
    };
    let (run_type, details) = details(plan, &counters, connections);
    let bytes = total(connections, |usage| usage.delivered);
    RunResult {
        run_type,
        labels: plan.labels.clone(),
        start_time: history.start_time,
        requested_qps: schedule
            .rate
            .map_or("max".into(), |rate| go::float_digits(rate, 9)),
        requested_duration,
        actual_qps: counters.rate(),
        actual_duration: counters.elapsed,
        num_threads: schedule.workers.min(plan.connections * plan.streams) as u64,
        version: crate::VERSION.into(),
        duration_histogram: durations(plan, &counters.service),
        errors_duration_histogram: durations(plan, &counters.errors),
        exactly: plan.flags.load.exactly,
        jitter: pacing.jitter,
        uniform: pacing.uniform,
        no_catch_up: !pacing.catch_up,
        run_id: plan.flags.output.runid,
        id: plan.id().into(),
        details,
        format_version: Some(FORMAT_VERSION),
        schedule_histogram: Some(durations(plan, counters.schedule())),
        lateness_histogram: Some(durations(plan, &counters.lateness)),
        success_duration_histogram: Some(durations(plan, counters.successes(Figure::Service))),
        success_schedule_histogram: Some(durations(plan, counters.successes(Figure::Schedule))),
        times: counters.tally(None).export(&plan.percentiles),
        streams: streams(plan, &counters, None),
        checks: plan
            .target
            .checks()
            .into_iter()
            .chain(plan.flags.stream.describe())
            .collect(),
        endpoints: endpoints(plan, &counters),
        arrivals: Some(pacing.arrivals.name().into()),
        dropped: Some(counters.dropped.calls),
        error_causes: Some(causes(&counters.outcomes)),
        verdict: Some(verdict),
        generator: Some(Generator {
            threads: plan.threads as u64,
            cpu_seconds: clock::seconds(counters.cpu),
        }),
        unfinished: cut.map(|reason| unfinished(plan, reason, &steps)),
        thresholds,
        steps,
        bulk: plan.flags.extra.bulk.then(|| Bulk {
            bytes,
            gbit_per_second: bytes as f64 * 8.0 / counters.elapsed.max(1) as f64,
        }),
        timeline: history
            .timeline
            .finish(Duration::from_nanos(history.length)),
        ..RunResult::default()
    }
}

fn causes(outcomes: &BTreeMap<Outcome, u64>) -> BTreeMap<String, u64> {
    let mut causes = BTreeMap::new();
    for (outcome, count) in outcomes {
        if let Some(cause) = outcome.cause() {
            *causes.entry(cause.into_owned()).or_default() += count;
        }
    }
    causes
}

fn streams(plan: &Plan, counters: &Counters, endpoint: Option<usize>) -> Option<Streams> {
    let counts = counters.tally(endpoint).streams;
    plan.target
        .is_stream()
        .then(|| counts.over(counters.load_time()))
}

fn endpoints(plan: &Plan, counters: &Counters) -> Vec<Endpoint> {
    let fill = |(number, endpoint): (usize, &Endpoint)| {
        let tally = counters.tally(Some(number));
        Endpoint {
            calls: tally.calls,
            errors: tally.errors(),
            error_causes: causes(&tally.failures),
            times: tally.export(&plan.percentiles),
            streams: streams(plan, counters, Some(number)),
            ..endpoint.clone()
        }
    };
    plan.target
        .endpoints()
        .iter()
        .enumerate()
        .map(fill)
        .collect()
}

/// What cut the run short, and where.
fn unfinished(plan: &Plan, reason: Reason, steps: &[Step]) -> String {
    let (number, rate) = (steps.len(), steps.last().map_or(0.0, |step| step.rate));
    let place = match &plan.rates {
        Rates::One(_) => String::new(),
        Rates::Steps(rates) => format!(
            " in step {number} of {}, at {rate} calls a second",
            rates.len()
        ),
        Rates::Search(_) => format!(" in the search's trial of {rate} calls a second"),
    };
    match reason {
        Reason::Checkpoint => {
            format!("It was saved while it ran{place}, and is still running or was killed.")
        }
        _ => format!("It was ended by {}{place}.", reason.name()),
    }
}

pub(super) fn step(plan: &Plan, measured: &Measured) -> Step {
    let counters = &measured.counters;
    let errors_allowed = !matches!(plan.rates, Rates::Search(_))
        || !plan.judge().has_too_many_failures(counters, None);
    let within_limits = measured.thresholds.iter().all(|threshold| threshold.passed);
    // A step saves no HDR data, and its row in a report shows these two whatever `-p` says.
    let mut percentiles = plan.percentiles.clone();
    percentiles.extend(
        [50.0, 99.0]
            .iter()
            .filter(|p| !plan.percentiles.contains(p)),
    );
    let durations =
        |histogram: &Histogram| histogram.export(Unit::Seconds, plan.scale, &percentiles);
    let (mut times, mut endpoints) = (
        counters.tally(None).export(&plan.percentiles),
        endpoints(plan, counters),
    );
    times.drop_hdr();
    endpoints.iter_mut().for_each(|it| it.times.drop_hdr());
    Step {
        times,
        streams: streams(plan, counters, None),
        endpoints,
        rate: measured.schedule.rate.unwrap_or(0.0),
        achieved: counters.calls() as f64 / clock::seconds(counters.load_time()),
        calls: counters.calls(),
        errors: counters.errors.count(),
        dropped: counters.dropped.calls,
        service: durations(&counters.service),
        schedule: durations(counters.schedule()),
        verdict: measured.verdict.clone(),
        passed: measured.verdict.valid && within_limits && errors_allowed && measured.cut.is_none(),
    }
}

fn durations(plan: &Plan, histogram: &Histogram) -> HistogramData {
    histogram.export(Unit::Seconds, plan.scale, &plan.percentiles)
}

fn total(connections: &Connections, of: impl Fn(&ConnectionStats) -> u64) -> u64 {
    connections.usage.iter().map(|(_, usage)| of(usage)).sum()
}

/// An outcome's key in `RetCodes`, which is also its `details` in the access log.
pub(super) fn ret_code(protocol: &Protocol, outcome: Outcome) -> String {
    let text = match (protocol, outcome) {
        (Protocol::Http(_), _) | (_, Outcome::Http(_) | Outcome::Checked(..)) => {
            return outcome.http_code().to_string();
        }
        (_, Outcome::Grpc(status)) => status.name(),
        (Protocol::Grpc(_), _) => "ERROR",
        (_, Outcome::Carried) => "OK",
        (_, Outcome::Failed(Cause::Closed | Cause::Reset | Cause::Truncated)) => "short read",
        (_, Outcome::Failed(Cause::Mismatch)) => "read not echoing writes",
        (_, Outcome::Failed(cause)) => cause.name(),
    };
    text.into()
}

/// The `RunType`, and the keys that go with it.
fn details(plan: &Plan, counters: &Counters, connections: &Connections) -> (String, Details) {
    let protocol = &plan.target.protocol;
    let mut ret_codes = RetCodes::new();
    for (outcome, count) in &counters.outcomes {
        *ret_codes.entry(ret_code(protocol, *outcome)).or_default() += count;
    }
    let is_tcp = match protocol {
        Protocol::Http(setup) => {
            let details = HttpDetails {
                ret_codes,
                ..http_details(plan, setup, counters, connections)
            };
            return ("HTTP".into(), Details::Http(Box::new(details)));
        }
        Protocol::Grpc(setup) => return grpc_details(plan, setup, ret_codes),
        Protocol::Tcp | Protocol::WebSocket(_) | Protocol::Bulk | Protocol::Mongodb => true,
        Protocol::Udp => false,
    };
    let details = SocketDetails {
        destination: plan.shown.clone(),
        payload: None,
        unix_domain_socket: is_tcp.then(|| plan.flags.connection.unix_socket.clone()),
        req_timeout: 0,
        ret_codes,
        socket_count: total(connections, |usage| usage.sockets.count()),
        bytes_sent: total(connections, |usage| usage.sent),
        bytes_received: total(connections, |usage| usage.received),
    };
    (
        if is_tcp { "TCP" } else { "UDP" }.into(),
        Details::Socket(details),
    )
}

fn http_details(
    plan: &Plan,
    setup: &http::Setup,
    counters: &Counters,
    connections: &Connections,
) -> HttpDetails {
    let flags = &plan.flags;
    let mut ip_count_map = BTreeMap::new();
    for (address, count) in connections
        .usage
        .iter()
        .flat_map(|(_, usage)| &usage.addresses)
    {
        *ip_count_map.entry(address.clone()).or_default() += count;
    }
    let payload = &plan.target.payload;
    // Random bytes are no secret, but enough of them will spell one of the hints.
    let is_random = flags.request.payload_file.is_empty() && flags.request.payload_size > 0;
    let withheld =
        payload.len() > MAX_SAVED_PAYLOAD || (!is_random && redact::holds_secret(payload));
    let payload = if withheld {
        REDACTED.as_bytes()
    } else {
        payload
    };
    HttpDetails {
        ret_codes: RetCodes::new(),
        ip_count_map,
        insecure: flags.tls.insecure,
        mtls: flags.tls.mtls,
        ca_cert: flags.tls.cacert.clone(),
        cert: flags.tls.cert.clone(),
        key: flags.tls.key.clone(),
        unix_domain_socket: flags.connection.unix_socket.clone(),
        url: plan.shown.clone(),
        num_connections: 1,
        compression: flags.http.compression,
        disable_fast_client: setup.standard,
        http10: flags.http.http10,
        h2: setup.h2,
        disable_keep_alive: !flags.http.keepalive,
        allow_half_close: flags.http.halfclose,
        follow_redirects: flags.http.follow_redirects,
        resolve: flags.connection.resolve.clone(),
        timeout: plan.target.timeout().map_or(0, clock::nanos) as i64,
        user_credentials: if flags.request.user.is_empty() {
            ""
        } else {
            REDACTED
        }
        .into(),
        content_type: setup.content_type.clone(),
        payload: base64::engine::general_purpose::STANDARD.encode(payload),
        method_override: flags.http.method.clone(),
        log_errors: flags.output.log_errors,
        sequential_warmup: flags.load.sequential_warmup,
        conn_reuse_range: flags.http.connection_reuse.map(i64::from),
        no_resolve_each_conn: flags.connection.no_reresolve,
        offset: flags.output.offset,
        resolution: plan.scale.resolution,
        sizes: counters.sizes.export(Unit::Bytes, Scale::SIZES, &[]),
        header_sizes: counters
            .head_sizes
            .export(Unit::Bytes, Scale::HEADER_SIZES, &[]),
        sockets: connections
            .usage
            .iter()
            .map(|(_, usage)| usage.sockets.count())
            .collect(),
        socket_count: total(connections, |usage| usage.sockets.count()),
        connection_stats: durations(plan, &connections.times),
        abort_on: flags.load.abort_on.into(),
    }
}

fn grpc_details(plan: &Plan, setup: &grpc::Setup, ret_codes: RetCodes) -> (String, Details) {
    let (flags, payload) = (&plan.flags.grpc, &plan.target.payload);
    let mut run_type = match &setup.call {
        Call::Ping(_) if flags.grpc_ping_delay.is_zero() => "GRPC Ping".into(),
        Call::Ping(_) => format!("GRPC Ping Delay={}", go::duration(flags.grpc_ping_delay)),
        Call::Health => format!("GRPC Health for '{}'", flags.healthservice),
        Call::Custom(..) => {
            let shown = match redact::holds_secret(payload) {
                true => REDACTED.into(),
                false => String::from_utf8_lossy(payload),
            };
            format!(
                "Custom GRPC Method {} and Payload {shown}",
                flags.grpc_method
            )
        }
    };
    if !payload.is_empty() {
        run_type += &format!(" PayloadLength={}", payload.len());
    }
    let mut metadata = BTreeMap::<_, Vec<_>>::new();
    for (name, value) in &setup.metadata.0 {
        let value = if name == "user-agent" || name == "host" {
            value
        } else {
            REDACTED
        };
        metadata
            .entry(name.clone())
            .or_default()
            .push(value.to_owned());
    }
    let details = GrpcDetails {
        ret_codes,
        destination: plan.shown.clone(),
        streams: plan.streams as u64,
        ping: matches!(setup.call, Call::Ping(_)),
        metadata,
    };
    (run_type, Details::Grpc(details))
}
