//! The programs that send requests: how each is told what to do, and what it reports.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use culvert_results::{Limit, RunResult, go};

use super::settings::{Generator, Protocol, Requests, Server};
use super::{BODY_SIZE, Metric, RunFlag, Sample, TLS_PAYLOAD, whole_seconds};
use crate::http::host_and_port;
use crate::place::{EXTERNAL_HOST, Side, Testbed};
use crate::plane::{Deployment, PATH};
use crate::process::Process;
use crate::tools::Tool;

/// Added to a paced length. Generators round the rate times the length down, which must not cost a
/// whole turn.
pub(super) const ROUNDING: Duration = Duration::from_micros(1);

impl Generator {
    pub(super) fn tool(self) -> Tool {
        match self {
            Self::Loadgen => Tool::Loadgen,
            Self::Fortio => Tool::Fortio,
            Self::Wrk => Tool::Wrk,
        }
    }

    /// The flags that loadgen and Fortio get in every place.
    pub(super) fn pacing(
        self,
        connections: u32,
        rate: Option<f64>,
        length: Duration,
    ) -> Vec<String> {
        // `-qps` widens the gaps of a short run, and a step does not. Fortio has only long runs.
        let flag = if self == Self::Loadgen {
            "-qps-steps"
        } else {
            "-qps"
        };
        let (pace, length) = match rate {
            None => ("-qps 0".to_owned(), length),
            Some(rate) => (
                format!("{flag} {rate} -uniform -nocatchup"),
                length + ROUNDING,
            ),
        };
        // Fortio's default resolution, 1 ms, is coarser than what is measured.
        let line = format!(
            "-c {connections} -t {} {pace} -r 0.00001 -allow-initial-errors -log-errors=false",
            go::duration(length)
        );
        line.split(' ').map(str::to_owned).collect()
    }
}

/// Starts the load, which stops by itself after `length`.
pub(super) fn start(
    testbed: &Testbed,
    load: &Requests,
    deployment: &Deployment,
    length: Duration,
) -> Result<Process> {
    let (tools, tool) = (&testbed.bench.tools, load.generator.tool());
    let mut command = match load.mix {
        // Inherited for `{env:NAME}`. A variable that is set on a command shows in its log.
        Some(_) => Command::new(tools.find(tool)?),
        None => tools.command(tool)?,
    };
    let connections = load.connections.to_string();
    if load.generator == Generator::Wrk {
        let seconds = whole_seconds(length).as_secs().to_string();
        command.args(["-t", "1", "-c", &connections, "-d", &seconds]);
        if load.protocol == Protocol::Http1Close {
            command.args(["-H", "Connection: close"]);
        }
    } else {
        command.arg("load").args(load.generator.pacing(
            load.connections,
            load.rate.map(f64::from),
            length,
        ));
        command.args(match load.protocol {
            Protocol::Http1 | Protocol::Tls | Protocol::Mongodb => None,
            Protocol::Http1Close => Some("-keepalive=false"),
            Protocol::H2c => Some("-h2"),
            Protocol::Grpc => Some("-grpc"),
        });
        command.arg("-json").arg(result_file(testbed));
    }
    if let Some(value) = &deployment.authorization {
        command.args(["-H", &format!("Authorization: {value}")]);
    }
    let entry = deployment.entry;
    if let Protocol::Tls | Protocol::Mongodb = load.protocol {
        // The server's throw-away certificate has a SPIFFE id and no DNS name.
        command.args(["-k", "-resolve", &entry.ip().to_string()]);
        command.args(["-payload-size", &TLS_PAYLOAD.to_string()]);
        command.arg(match load.protocol {
            Protocol::Tls => format!("https://{EXTERNAL_HOST}:{}{PATH}", entry.port()),
            _ => format!("mongodb://{EXTERNAL_HOST}:{}/?tls=true", entry.port()),
        });
    } else if load.protocol == Protocol::Grpc {
        command.args(["-ping", "-payload-size", &BODY_SIZE.to_string()]);
        command.arg(entry.to_string());
    } else {
        add_requests(&mut command, load, deployment);
    }
    testbed.start(Side::Client, "load generator", &mut command)
}

/// Adds the flags that say what to ask for over plain HTTP, and the URL.
fn add_requests(command: &mut Command, load: &Requests, deployment: &Deployment) {
    let base = (deployment.url).map_or(format!("http://{}", deployment.entry), str::to_owned);
    let mut path = match (deployment.url, load.server) {
        (Some(_), _) | (_, Server::Command(_)) => String::new(),
        _ => format!("{PATH}?size={BODY_SIZE}"),
    };
    if let Some(mix) = load.mix {
        command.args(mix.headers.iter().flat_map(|header| ["-H", header]));
        if let Some(data) = &mix.data {
            command.arg("-data").arg(data);
        }
        if let Some(targets) = &mix.targets {
            command.arg("-targets").arg(targets);
            // A target that names a host must not go round the variant, to the real one.
            command.arg("-resolve").args(host_and_port(&base));
            path.clear();
        }
        path = mix.path.clone().unwrap_or(path);
    }
    command.arg(join(&base, &path));
}

/// `path` goes after the path of `base`, and before its query.
fn join(base: &str, path: &str) -> String {
    match base.split_once('?') {
        _ if path.is_empty() => base.to_owned(),
        None => format!("{}{path}", base.trim_end_matches('/')),
        Some((base, query)) => {
            let mark = if path.contains('?') { '&' } else { '?' };
            format!("{}{mark}{query}", join(base, path))
        }
    }
}

/// What the finished generator reported.
pub(super) fn report(testbed: &Testbed, load: &Requests, process: &Process) -> Result<Sample> {
    match load.generator {
        Generator::Wrk => from_wrk(&process.output(), load.connections),
        _ => Ok(from_fortio(RunResult::read(result_file(testbed))?, load)),
    }
}

fn result_file(testbed: &Testbed) -> PathBuf {
    testbed.scratch().join("result.json")
}

pub(super) fn from_fortio(mut result: RunResult, load: &Requests) -> Sample {
    // The one step is the whole run, and a result with steps cannot be merged.
    result.steps.clear();
    let (calls, errors) = (result.calls(), result.errors());
    let flag = if errors > 0 {
        let codes = result.ret_codes();
        let reason = format!("{errors} of {calls} requests failed, with codes {codes:?}");
        Some(RunFlag::Errors(reason))
    } else {
        shortfall(&result, load).map(RunFlag::Shortfall)
    };
    let at = |metric, percentile| Some((metric, result.duration_histogram.percentile(percentile)?));
    let values = [
        (calls > 0).then_some((Metric::Mean, result.duration_histogram.avg)),
        at(Metric::P50, 50.0),
        at(Metric::P90, 90.0),
        at(Metric::P95, 95.0),
        at(Metric::P99, 99.0),
    ];
    Sample {
        values: values.into_iter().flatten().into(),
        flag,
        result,
    }
}

/// Why a run was not the load asked for, if it was not. A target that stalled for a moment
/// is no such reason: leaving those runs out would flatter it.
fn shortfall(result: &RunResult, load: &Requests) -> Option<String> {
    let (used, asked) = (result.num_threads, load.connections);
    if used < asked.into() {
        return Some(format!("used {used} of {asked} connections"));
    }
    if let missed @ Some(_) = load.missed_rate(result.calls(), result.elapsed()) {
        return missed;
    }
    // Where generators are compared, only loadgen would report its own shortfall, and would gain by
    // having those runs left out.
    let limit = result.verdict.as_ref()?.limit?;
    (limit == Limit::Generator && !load.pinned)
        .then(|| "the load generator was the limit".to_owned())
}

/// wrk gives no histogram of what it timed, so its result holds only the rate.
fn from_wrk(output: &str, connections: u32) -> Result<Sample> {
    let lines = || output.lines().map(str::trim);
    let rate = lines()
        .find_map(|line| line.strip_prefix("Requests/sec:")?.trim().parse().ok())
        .with_context(|| format!("wrk reported no rate: {output:?}"))?;
    let errors =
        lines().filter(|line| line.starts_with("Socket errors") || line.starts_with("Non-2xx"));
    let errors = errors.collect::<Vec<_>>().join("; ");
    Ok(Sample {
        flag: (!errors.is_empty()).then_some(RunFlag::Errors(errors)),
        result: RunResult {
            run_type: "wrk".to_owned(),
            requested_qps: "max".to_owned(),
            actual_qps: rate,
            num_threads: connections.into(),
            ..RunResult::default()
        },
        ..Sample::default()
    })
}

#[cfg(test)]
mod tests {
    use culvert_results::{Details, HttpDetails, Verdict};

    use super::*;

    #[test]
    fn a_path_goes_before_the_query_of_its_url() {
        assert_eq!(join("http://a/b/?k=1", "/c"), "http://a/b/c?k=1");
        assert_eq!(join("http://a?k=1", "/c?d=2"), "http://a/c?d=2&k=1");
        assert_eq!(join("http://a/b/?k=1", ""), "http://a/b/?k=1");
    }

    #[test]
    fn any_error_from_wrk_flags_the_run() {
        let flag = |extra| {
            let output =
                format!("  900 requests in 1.00s, 1MB read\n{extra}Requests/sec:  899.5\n");
            let sample = from_wrk(&output, 64).unwrap();
            assert_eq!(sample.result.actual_qps, 899.5);
            sample.flag
        };
        assert_eq!(flag(""), None);
        assert!(flag("  Non-2xx or 3xx responses: 1\n").is_some());
        assert!(flag("  Socket errors: connect 0, read 1, write 0, timeout 0\n").is_some());
        assert!(from_wrk("unable to connect", 64).is_err());
    }

    #[test]
    fn a_failed_request_or_a_missed_rate_flags_the_run() {
        let flag = |code: &str, calls, limit: Option<Limit>| {
            let details = HttpDetails {
                ret_codes: [(code.to_owned(), calls)].into(),
                ..HttpDetails::default()
            };
            let mut result = RunResult {
                actual_duration: 100_000_000,
                num_threads: 16,
                details: Details::Http(details.into()),
                verdict: Some(Verdict {
                    valid: limit.is_none(),
                    limit,
                    explanation: String::new(),
                    connections_needed: None,
                }),
                ..RunResult::default()
            };
            result.duration_histogram.count = calls;
            from_fortio(result, &Requests::PACED).flag
        };
        assert_eq!(flag("200", 91, None), None);
        assert_eq!(flag("200", 96, Some(Limit::Target)), None);
        assert!(matches!(
            flag("200", 96, Some(Limit::Generator)),
            Some(RunFlag::Shortfall(_))
        ));
        assert!(matches!(flag("200", 89, None), Some(RunFlag::Shortfall(_))));
        assert!(matches!(flag("403", 96, None), Some(RunFlag::Errors(_))));
        assert!(matches!(flag("-1", 70, None), Some(RunFlag::Errors(_))));
    }

    #[test]
    fn too_few_connections_flag_the_run() {
        let result = RunResult {
            num_threads: 15,
            ..RunResult::default()
        };
        let reason = shortfall(&result, &Requests::PACED);
        assert_eq!(reason.as_deref(), Some("used 15 of 16 connections"));
    }
}
