//! One TCP stream.

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use culvert_results::{Bulk, RunResult, go};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::requests::proxy_cpu;
use super::{Metric, RunFlag, Sample, whole_seconds};
use crate::place::{Side, Testbed};
use crate::plane::Variant;
use crate::process::Ended;
use crate::process::machine::Ticks;
use crate::tools::{Tool, Tools};

const PORT: u16 = 5201;
const RESULT: &str = "result.json";

/// The program at both ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Sender {
    #[default]
    Iperf3,
    Loadgen,
}

impl Sender {
    /// iperf3 where it is installed.
    pub(crate) fn best(tools: &Tools) -> Self {
        tools
            .find(Tool::Iperf3)
            .map_or(Self::Loadgen, |_| Self::Iperf3)
    }

    pub(super) fn run(
        self,
        testbed: &Testbed,
        variant: &Variant,
        length: Duration,
    ) -> Result<Sample> {
        let address = testbed.address(Side::Server, PORT)?;
        let server = testbed.start(
            Side::Server,
            "bulk server",
            &mut self.server(testbed, address)?,
        )?;
        server.wait_until_listening(address.port())?;
        let deployment = variant.deploy(testbed, address)?;

        let length = whole_seconds(length);
        let mut command = self.client(testbed, deployment.entry, length)?;
        testbed.start_measuring()?;
        let (before, ticks) = (proxy_cpu(&deployment, [Duration::ZERO; 2])?, Ticks::now());
        let client = testbed.start(Side::Client, "bulk client", &mut command)?;
        client.run_for(length, || server.check().and(deployment.check()))?;
        match client.finish() {
            // iperf3's report names the error.
            Err(error)
                if self == Self::Iperf3
                    && error
                        .downcast_ref()
                        .is_some_and(|Ended { status, .. }| status.code() == Some(1)) => {}
            outcome => outcome?,
        }
        let machine = Ticks::work_since(ticks);
        let proxies = proxy_cpu(&deployment, before)?.into_iter().sum();
        server.check()?;
        let mut sample = match self {
            Self::Iperf3 => from_iperf3(&client.output())?,
            Self::Loadgen => from_loadgen(RunResult::read(testbed.scratch().join(RESULT))?),
        };
        record(
            &mut sample,
            deployment.has_proxies().then_some(proxies),
            machine,
        );
        Ok(sample)
    }

    fn server(self, testbed: &Testbed, address: SocketAddr) -> Result<Command> {
        let mut command = testbed.bench.tools.command(self.tool())?;
        match self {
            Self::Iperf3 => command
                .args(["--server", "--bind", &address.ip().to_string()])
                .args(["--port", &address.port().to_string()]),
            Self::Loadgen => command
                .args(["server", "-discard-port", &address.to_string()])
                .args(
                    ["http", "grpc", "tcp", "udp", "redirect"]
                        .map(|kind| format!("-{kind}-port=disabled")),
                ),
        };
        Ok(command)
    }

    fn client(self, testbed: &Testbed, entry: SocketAddr, length: Duration) -> Result<Command> {
        let mut command = testbed.bench.tools.command(self.tool())?;
        match self {
            Self::Iperf3 => command
                .args(["--client", &entry.ip().to_string()])
                .args(["--port", &entry.port().to_string()])
                .args(["--time", &length.as_secs().to_string()])
                .args(["--interval", "0", "--json"]),
            Self::Loadgen => command
                .args(["load", "-bulk", "-c", "1", "-t", &go::duration(length)])
                .args(["-json", RESULT, &format!("tcp://{entry}")]),
        };
        Ok(command)
    }

    pub(crate) fn tool(self) -> Tool {
        match self {
            Self::Iperf3 => Tool::Iperf3,
            Self::Loadgen => Tool::Loadgen,
        }
    }
}

pub(super) fn record(
    sample: &mut Sample,
    proxy_cpu: Option<Duration>,
    machine_cpu: Option<Duration>,
) {
    let Some(bulk) = (sample.result.bulk.as_ref()).filter(|bulk| bulk.bytes > 0) else {
        (sample.flag).get_or_insert(RunFlag::Errors("no byte arrived".to_owned()));
        return;
    };
    let (gigabytes, values) = (bulk.bytes as f64 / 1e9, &mut sample.values);
    values.insert(Metric::BitsPerSecond, bulk.gbit_per_second * 1e9);
    for (metric, cpu) in [
        (Metric::ProxyCpuPerGigabyte, proxy_cpu),
        (Metric::MachineCpuPerGigabyte, machine_cpu),
    ] {
        values.extend(cpu.map(|cpu| (metric, cpu.as_secs_f64() / gigabytes)));
    }
}

pub(super) fn from_loadgen(result: RunResult) -> Sample {
    Sample {
        flag: (result.errors() > 0).then(|| RunFlag::Errors("the stream failed".to_owned())),
        result,
        ..Sample::default()
    }
}

fn from_iperf3(output: &str) -> Result<Sample> {
    let mut documents = serde_json::Deserializer::from_str(output).into_iter::<Value>();
    let report = documents.next().and_then(Result::ok);
    let report = report.with_context(|| format!("iperf3 wrote no report: {output:?}"))?;
    let mut sample = Sample::default();
    sample.result.run_type = "iperf3".to_owned();
    // What the server received, not what the client had handed to a buffer.
    let received = &report["end"]["sum_received"];
    let figures = received["bytes"].as_u64().zip(received["seconds"].as_f64());
    let (None, Some((bytes, seconds))) = (report.get("error"), figures) else {
        let error = report["error"].as_str().unwrap_or("no byte arrived");
        sample.flag = Some(RunFlag::Errors(format!("iperf3: {error}")));
        return Ok(sample);
    };
    sample.result = RunResult {
        actual_duration: (seconds * 1e9) as u64,
        num_threads: 1,
        bulk: Some(Bulk {
            bytes,
            gbit_per_second: bytes as f64 * 8.0 / 1e9 / seconds,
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
        let mut sample = from_iperf3(output).unwrap();
        let [proxies, machine] = [1, 3].map(Duration::from_secs).map(Some);
        record(&mut sample, proxies, machine);
        let expected = [
            (Metric::BitsPerSecond, 2e9),
            (Metric::ProxyCpuPerGigabyte, 2.0),
            (Metric::MachineCpuPerGigabyte, 6.0),
        ];
        assert_eq!((sample.values, sample.flag), (expected.into(), None));
    }

    #[test]
    fn an_error_flags_the_run() {
        let output = r#"{"end": {"sum_received": {"bytes": 5, "seconds": 2}}, "error": "reset"}"#;
        let sample = from_iperf3(output).unwrap();
        assert_eq!(
            sample.flag,
            Some(RunFlag::Errors("iperf3: reset".to_owned()))
        );
    }
}
