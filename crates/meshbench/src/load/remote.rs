//! Loads that loadgen sends from elsewhere, where CPU is known only as a rate.

use std::net::SocketAddr;
use std::time::Duration;

use culvert_results::{RunResult, go};

use super::{BODY_SIZE, Generator, Load, Metric, RunFlag, Sample, bulk, generator};
use crate::plane::PATH;

/// What was in use during a run: cores, and bytes of memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub(crate) proxies: Option<f64>,
    pub(crate) server_proxy: Option<f64>,
    pub(crate) machine: Option<f64>,
    pub(crate) memory: Option<f64>,
}

pub(crate) fn request_arguments(
    (connections, rate): (u32, Option<f64>),
    entry: SocketAddr,
    authorization: Option<&str>,
    [warm_up, length]: [Duration; 2],
) -> Vec<String> {
    let mut arguments = Generator::Loadgen.pacing(connections, rate, length);
    let warm_up = go::duration(warm_up + generator::ROUNDING);
    arguments.push(format!("-warmup={warm_up}"));
    arguments.extend(authorization.map(|value| format!("-H=Authorization: {value}")));
    arguments.push(format!("http://{entry}{PATH}?size={BODY_SIZE}"));
    arguments
}

pub(crate) fn bulk_arguments(entry: SocketAddr, length: Duration) -> Vec<String> {
    let line = format!("-bulk -c 1 -t {} tcp://{entry}", go::duration(length));
    line.split(' ').map(str::to_owned).collect()
}

pub(crate) fn sample(load: Load, result: RunResult, usage: Usage) -> Sample {
    let (length, calls) = (result.elapsed(), result.calls() as f64);
    let over_run = |cores: Option<f64>| cores.map(|cores| length.mul_f64(cores));
    let Load::Requests(load) = load else {
        let mut sample = bulk::from_loadgen(result);
        bulk::record(
            &mut sample,
            over_run(usage.proxies),
            over_run(usage.machine),
        );
        return sample;
    };
    let mut sample = generator::from_fortio(result, &load);
    if calls == 0.0 {
        (sample.flag).get_or_insert(RunFlag::Shortfall("no request finished".to_owned()));
        return sample;
    }
    let each = |cores| over_run(cores).map(|cpu| cpu.as_secs_f64() / calls);
    let generator = sample.result.generator.as_ref();
    let values = [
        (
            Metric::RequestsPerSecond,
            Some(calls / length.as_secs_f64()),
        ),
        (Metric::ProxyCpu, usage.proxies),
        (Metric::ProxyCpuPerRequest, each(usage.proxies)),
        (Metric::ServerProxyCpuPerRequest, each(usage.server_proxy)),
        (Metric::MachineCpuPerRequest, each(usage.machine)),
        (
            Metric::GeneratorCpuPerRequest,
            generator.map(|it| it.cpu_seconds / calls),
        ),
        (Metric::ResidentMemory, usage.memory),
    ];
    let known = values
        .into_iter()
        .filter_map(|(metric, value)| Some((metric, value?)));
    sample.values.extend(known);
    sample
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::load::Requests;

    #[test]
    fn a_light_load_warms_up_every_connection() {
        let load = Requests {
            connections: 256,
            rate: Some(100),
            ..Requests::PACED
        };
        let (entry, lengths) = (([10, 0, 0, 1], 80).into(), [load.warm_up(); 2]);
        let arguments = request_arguments((256, Some(100.0)), entry, None, lengths);
        assert!(arguments.contains(&"-warmup=5.120001s".to_owned()));
    }

    #[test]
    fn cores_become_cpu_per_request_at_the_runs_own_rate() {
        let mut result = RunResult {
            actual_duration: 4_000_000_000,
            ..RunResult::default()
        };
        result.duration_histogram.count = 4000;
        let usage = Usage {
            proxies: Some(0.25),
            ..Usage::default()
        };
        let values = sample(Load::Requests(Requests::PACED), result, usage).values;
        assert_eq!(values[&Metric::ProxyCpuPerRequest], 250e-6);
        assert!(!values.contains_key(&Metric::ServerProxyCpuPerRequest));
    }
}
