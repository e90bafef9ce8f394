//! One TCP stream from iperf3.

use std::time::Duration;

use anyhow::{Context, Result};
use culvert_results::{Bulk, RunResult};
use serde_json::Value;

use super::requests::proxy_cpu;
use super::{Flag, Load, Metric, Sample};
use crate::place::{Side, Site};
use crate::plane::Variant;
use crate::process::Ended;
use crate::tools::Tool;

const PORT: u16 = 5201;

pub(super) fn run(site: &Site, variant: &Variant, length: Duration) -> Result<Sample> {
    let address = site.address(Side::Server, PORT)?;
    let mut command = site.bench.tools.command(Tool::Iperf3)?;
    command.args(["--server", "--bind", &address.ip().to_string()]);
    command.args(["--port", &address.port().to_string()]);
    let server = site.start(Side::Server, "iperf3 server", &mut command)?;
    server.wait_until_listening(address.port())?;
    let deployment = variant.deploy(site, address)?;

    let length = Load::whole_seconds(length);
    let mut command = site.bench.tools.command(Tool::Iperf3)?;
    command.args(["--client", &deployment.entry.ip().to_string()]);
    command.args(["--port", &deployment.entry.port().to_string()]);
    command.args([
        "--time",
        &length.as_secs().to_string(),
        "--interval",
        "0",
        "--json",
    ]);
    let before = proxy_cpu(&deployment, [Duration::ZERO; 2])?;
    let client = site.start(Side::Client, "iperf3 client", &mut command)?;
    client.let_run(length, || server.check().and(deployment.check()))?;
    match client.finish() {
        // Its report names the error.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|Ended { status, .. }| status.code() == Some(1)) => {}
        outcome => outcome?,
    }
    let cpu = proxy_cpu(&deployment, before)?.into_iter().sum();
    server.check()?;
    from_iperf3(&client.output(), deployment.has_proxies().then_some(cpu))
}

fn from_iperf3(output: &str, proxy_cpu: Option<Duration>) -> Result<Sample> {
    let mut documents = serde_json::Deserializer::from_str(output).into_iter::<Value>();
    let report = documents.next().and_then(Result::ok);
    let report = report.with_context(|| format!("iperf3 wrote no report: {output:?}"))?;
    let mut sample = Sample::default();
    sample.result.run_type = "iperf3".to_owned();
    // What the server received, not what the client had handed to a buffer.
    let received = &report["end"]["sum_received"];
    let figures = received["bytes"].as_u64().zip(received["seconds"].as_f64());
    let (None, Some((bytes @ 1.., seconds))) = (report.get("error"), figures) else {
        let error = report["error"].as_str().unwrap_or("no byte arrived");
        sample.flag = Some(Flag::Errors(format!("iperf3: {error}")));
        return Ok(sample);
    };
    let (gigabytes, values) = (bytes as f64 / 1e9, &mut sample.values);
    values.insert(Metric::BitsPerSecond, gigabytes * 8e9 / seconds);
    values
        .extend(proxy_cpu.map(|cpu| (Metric::ProxyCpuPerGigabyte, cpu.as_secs_f64() / gigabytes)));
    sample.result = RunResult {
        actual_duration: (seconds * 1e9) as u64,
        num_threads: 1,
        bulk: Some(Bulk {
            bytes,
            gbit_per_second: gigabytes * 8.0 / seconds,
        }),
        ..sample.result
    };
    Ok(sample)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn throughput_is_what_the_server_received() {
        let output = r#"{"end": {"sum_sent": {"bytes": 9, "seconds": 1},
            "sum_received": {"bytes": 500000000, "seconds": 2}}}"#;
        let sample = from_iperf3(output, Some(Duration::from_secs(1))).unwrap();
        let expected = [
            (Metric::BitsPerSecond, 2e9),
            (Metric::ProxyCpuPerGigabyte, 2.0),
        ];
        assert_eq!((sample.values, sample.flag), (expected.into(), None));
    }

    #[test]
    fn an_error_flags_the_run() {
        let output = r#"{"end": {"sum_received": {"bytes": 5, "seconds": 2}}, "error": "reset"}"#;
        let sample = from_iperf3(output, None).unwrap();
        assert_eq!(sample.flag, Some(Flag::Errors("iperf3: reset".to_owned())));
    }
}
