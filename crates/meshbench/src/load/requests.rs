//! HTTP requests, at a set rate or as fast as possible.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::application::Counter;
use super::settings::{Protocol, Requests};
use super::{Generator, Metric, RunFlag, Sample, Server, connect, generator};
use crate::place::{Side, Testbed};
use crate::plane::{Deployment, Plane, Variant};
use crate::process::machine::Ticks;
use crate::process::{Process, TIMEOUT, pause, poll};

/// Time for connections to open and caches to fill before the window opens.
const WARM_UP: Duration = Duration::from_millis(250);
/// A paced run that reaches less of its rate than this did not apply the load.
const LEAST_SHARE_OF_RATE: f64 = 0.9;
/// A generator leaves connections out rather than make fewer requests than this on each.
const LEAST_TURNS: u128 = 2;

/// What happened during a stretch of the load.
struct Window {
    length: Duration,
    requests: u64,
    /// Of the client's and the server's proxy.
    proxy_cpu: [Duration; 2],
    generator_cpu: Option<Duration>,
    machine_cpu: Option<Duration>,
}

impl Requests {
    pub(crate) const UNPACED: Self = Self {
        generator: Generator::Wrk,
        server: Server::Nginx,
        protocol: Protocol::Http1,
        connections: 64,
        rate: None,
        pinned: false,
        mix: None,
    };
    pub(crate) const PACED: Self = Self {
        generator: Generator::Loadgen,
        connections: 16,
        rate: Some(1000),
        ..Self::UNPACED
    };

    /// How long a run lasts. A paced one has whole turns, of one request on each connection.
    pub(crate) fn length(&self, at_least: Duration) -> Duration {
        let Some(rate) = self.rate.map(u128::from) else {
            return at_least;
        };
        let turn = Duration::from_secs(self.connections.into()).as_nanos();
        let turns = (at_least.as_nanos() * rate).div_ceil(turn).max(LEAST_TURNS);
        Duration::from_nanos((turns * turn / rate) as u64)
    }

    /// A warm-up that uses every connection.
    pub(crate) fn warm_up(&self) -> Duration {
        self.length(WARM_UP)
    }

    /// Says so, if this many `requests` in `length` fall short of the rate.
    pub(super) fn missed_rate(&self, requests: u64, length: Duration) -> Option<String> {
        let (rate, reached) = (self.rate?, requests as f64 / length.as_secs_f64());
        (reached < f64::from(rate) * LEAST_SHARE_OF_RATE)
            .then(|| format!("reached {reached:.1} of {rate} requests/s"))
    }

    /// Whether it sends meshbench's own request to one of its own servers.
    pub(crate) fn is_built_in(&self) -> bool {
        self.mix.is_none() && !matches!(self.server, Server::Command(_))
    }

    pub(super) fn run(
        &self,
        testbed: &Testbed,
        variant: &Variant,
        length: Duration,
    ) -> Result<Sample> {
        let length = self.length(length);
        let application = match variant.plane {
            Plane::Url(_) => None,
            _ => Some(self.on_core(1, || self.server.start(testbed, self.protocol))?),
        };
        let application = application.as_ref();
        let address = application.map_or((Ipv4Addr::UNSPECIFIED, 0).into(), |it| it.address);
        let deployment = variant.deploy(testbed, address)?;
        let healthy = || {
            let server = application.map_or(Ok(()), |it| it.process.check());
            server.and(deployment.check())
        };
        if application.is_none() || !self.is_built_in() {
            let warm_up = generator::start(testbed, self, &deployment, self.warm_up())?;
            warm_up.run_for(self.warm_up(), healthy)?;
            warm_up.finish()?;
        } else if matches!(self.protocol, Protocol::Http1 | Protocol::Http1Close) {
            connect(testbed, &deployment, 1)?;
        }
        testbed.start_measuring()?;
        let measured = match application.and_then(|it| it.counter.as_ref()) {
            Some(counter) => self.part_of_run(testbed, &deployment, counter, length, healthy),
            None => self.whole_run(testbed, &deployment, length, healthy),
        };
        // A crash explains whatever else went wrong.
        healthy()?;
        let (mut sample, window) = measured?;
        window.record(&mut sample, deployment.has_proxies());
        let missed = self.missed_rate(window.requests, window.length);
        sample.flag = sample.flag.or(missed.map(RunFlag::Shortfall));
        if !variant.has_counted_requests(testbed)? {
            let reason = "HTTP metrics were on, but the proxy counted no request";
            (sample.flag).get_or_insert(RunFlag::Shortfall(reason.to_owned()));
        }
        if deployment.has_proxies() {
            let resident = deployment.memory()?.resident;
            (sample.values).insert(Metric::ResidentMemory, resident as f64);
        }
        Ok(sample)
    }

    /// Measures all of the run, by the generator's own count.
    fn whole_run(
        &self,
        testbed: &Testbed,
        deployment: &Deployment,
        length: Duration,
        healthy: impl Fn() -> Result<()>,
    ) -> Result<(Sample, Window)> {
        let (before, ticks) = (proxy_cpu(deployment, [Duration::ZERO; 2])?, Ticks::now());
        let process = self.on_core(0, || generator::start(testbed, self, deployment, length))?;
        process.run_for(length, healthy)?;
        process.finish()?;
        let (proxy_cpu, machine_cpu) = (proxy_cpu(deployment, before)?, Ticks::work_since(ticks));
        let sample = generator::report(testbed, self, &process)?;
        let window = Window {
            length: sample.result.elapsed(),
            requests: sample.result.calls(),
            proxy_cpu,
            generator_cpu: None,
            machine_cpu,
        };
        Ok((sample, window))
    }

    /// Measures `length` of steady load, by the server's count, and then stops the generator.
    fn part_of_run(
        &self,
        testbed: &Testbed,
        deployment: &Deployment,
        counter: &Counter,
        length: Duration,
        healthy: impl Fn() -> Result<()>,
    ) -> Result<(Sample, Window)> {
        // Before its run, loadgen makes a request on each connection.
        let mut expected = counter.read()? + u64::from(self.connections);
        let started = Instant::now();
        let bound = WARM_UP + length + TIMEOUT;
        let process = self.on_core(0, || generator::start(testbed, self, deployment, bound))?;
        poll("a request on each connection", || {
            process.check().and(healthy())?;
            expected += 1;
            Ok((counter.read()? > expected).then_some(()))
        })?;
        pause(WARM_UP)?;
        let window = Window::around(deployment, &process, counter, || {
            process.run_for(length, healthy)
        })?;
        process.interrupt()?;
        let ran_for = started.elapsed();
        process.finish()?;
        let mut sample = generator::report(testbed, self, &process)?;
        // The stop was the run's planned end.
        sample.result.unfinished = None;
        if self.generator == Generator::Wrk {
            sample.result.actual_duration = ran_for.as_nanos().try_into()?;
        }
        Ok((sample, window))
    }

    /// If the load is pinned, confines what `start` starts to one of the cores that we may use.
    fn on_core<T>(&self, index: usize, start: impl FnOnce() -> Result<T>) -> Result<T> {
        if !self.pinned {
            return start();
        }
        let allowed = sched_getaffinity(None)?;
        let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let mut one = CpuSet::new();
        one.set(cores.cycle().nth(index).context("no core is allowed")?);
        sched_setaffinity(None, &one)?;
        let started = start();
        sched_setaffinity(None, &allowed)?;
        started
    }
}

impl Window {
    fn around(
        deployment: &Deployment,
        generator: &Process,
        counter: &Counter,
        wait: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let (requests, opened) = (counter.read()?, Instant::now());
        let (before, generator_cpu) = (
            proxy_cpu(deployment, [Duration::ZERO; 2])?,
            generator.cpu()?,
        );
        let ticks = Ticks::now();
        wait()?;
        Ok(Self {
            requests: counter.read()?.saturating_sub(requests + 1),
            length: opened.elapsed(),
            proxy_cpu: proxy_cpu(deployment, before)?,
            generator_cpu: Some(generator.cpu()?.saturating_sub(generator_cpu)),
            machine_cpu: Ticks::work_since(ticks),
        })
    }

    fn record(&self, sample: &mut Sample, has_proxies: bool) {
        if self.requests == 0 {
            (sample.flag).get_or_insert(RunFlag::Shortfall("no request finished".to_owned()));
            return;
        }
        let (requests, values) = (self.requests as f64, &mut sample.values);
        values.insert(
            Metric::RequestsPerSecond,
            requests / self.length.as_secs_f64(),
        );
        let [client, server] = self.proxy_cpu;
        if has_proxies {
            values.insert(
                Metric::ProxyCpu,
                (client + server).div_duration_f64(self.length),
            );
        }
        for (metric, cpu) in [
            (
                Metric::ProxyCpuPerRequest,
                has_proxies.then_some(client + server),
            ),
            (
                Metric::ServerProxyCpuPerRequest,
                has_proxies.then_some(server),
            ),
            (Metric::GeneratorCpuPerRequest, self.generator_cpu),
            (Metric::MachineCpuPerRequest, self.machine_cpu),
        ] {
            values.extend(cpu.map(|cpu| (metric, cpu.as_secs_f64() / requests)));
        }
    }
}

/// The CPU time of the client's and the server's proxy, less an `earlier` reading.
pub(super) fn proxy_cpu(deployment: &Deployment, earlier: [Duration; 2]) -> Result<[Duration; 2]> {
    Ok([
        deployment.cpu(Side::Client)?.saturating_sub(earlier[0]),
        deployment.cpu(Side::Server)?.saturating_sub(earlier[1]),
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_paced_run_has_whole_turns_and_at_least_two() {
        for (rate, connections, millis) in [
            (None, 64, 1000),
            (Some(100), 2, 1000),
            (Some(100), 32, 1280),
            (Some(100), 256, 5120),
        ] {
            let load = Requests {
                rate,
                connections,
                ..Requests::PACED
            };
            assert_eq!(load.length(Duration::from_secs(1)).as_millis(), millis);
        }
    }

    #[test]
    fn figures_are_per_request_of_the_window() {
        let mut window = Window {
            length: Duration::from_millis(500),
            requests: 1000,
            proxy_cpu: [250, 125].map(Duration::from_millis),
            generator_cpu: None,
            machine_cpu: None,
        };
        let mut sample = Sample::default();
        window.record(&mut sample, true);
        let expected = [
            (Metric::RequestsPerSecond, 2000.0),
            (Metric::ProxyCpu, 0.75),
            (Metric::ProxyCpuPerRequest, 375e-6),
            (Metric::ServerProxyCpuPerRequest, 125e-6),
        ];
        assert_eq!((sample.values, sample.flag), (expected.into(), None));

        window.requests = 0;
        let mut sample = Sample::default();
        window.record(&mut sample, true);
        assert!(sample.values.is_empty() && sample.flag.is_some());
    }
}
