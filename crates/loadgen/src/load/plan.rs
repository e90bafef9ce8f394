//! From flags to a plan that cannot fail for their sake.

use std::num::NonZero;
use std::time::Duration;

use anyhow::{bail, ensure};
use culvert_results::{RunResult, Scale, StartTime, redact};

use super::rule::Rule;
use super::schedule::{Arrivals, Pacing};
use super::threshold::{self, Judge};
use crate::cli::{Fatal, Flags};
use crate::client::{Protocol, Target, Url};

/// Each takes a few kilobytes, and more connections than this need more than one source address.
const MAX_WORKERS: usize = 100_000;
/// The open loop's cap unless one is given. It fits the usual limit of 1,024 descriptors.
const DEFAULT_IN_FLIGHT: usize = 256;
/// An open loop's threads do not share their free workers, so it takes a thread only for this rate.
const OPEN_RATE_PER_THREAD: f64 = 10_000.0;
/// A step saves about a kilobyte for each endpoint, and a result must stay under 64 MiB.
const MAX_STEP_ROWS: usize = 20_000;
/// A mix is known by its origins, or beyond this by their number.
const MAX_SHOWN_ORIGINS: usize = 5;

/// A run, checked and ready.
pub(crate) struct Plan {
    /// For the settings that are used as given.
    pub(super) flags: Flags,
    pub(super) target: Target,
    /// The target as given, without its secrets.
    pub(super) shown: String,
    /// The same without a scheme that was only assumed.
    pub(super) as_given: String,
    pub(super) labels: String,
    id: String,
    pub(super) percentiles: Vec<f64>,
    pub(super) scale: Scale,
    pub(super) connections: usize,
    /// Workers on each connection.
    pub(super) streams: usize,
    pub(super) threads: usize,
    pub(super) pacing: Pacing,
    pub(super) rates: Rates,
    pub(super) rules: Vec<Rule>,
}

/// In calls per second.
#[derive(Clone, Debug)]
pub(super) enum Rates {
    /// `None` is maximum speed.
    One(Option<f64>),
    Steps(Vec<f64>),
    Search([f64; 2]),
}

impl Rates {
    pub(super) fn first(&self) -> Option<f64> {
        match self {
            Self::One(rate) => *rate,
            Self::Steps(rates) => rates.first().copied(),
            Self::Search([min, _]) => Some(*min),
        }
    }

    fn highest(&self) -> Option<f64> {
        match self {
            Self::One(rate) => *rate,
            Self::Steps(rates) => rates.iter().copied().reduce(f64::max),
            Self::Search([_, max]) => Some(*max),
        }
    }
}

impl Plan {
    pub(crate) fn new(flags: &Flags, given: &str) -> Result<Self, Fatal> {
        let (load, output) = (&flags.load, &flags.output);
        let percentiles = output.percentile_list()?;
        let target = Target::new(flags, given)?;
        let as_given = match &target.protocol {
            Protocol::Http(setup) if !flags.mix.targets.is_empty() => {
                origins(&setup.requests.origins)
            }
            _ => redact::url(given),
        };
        let mut shown = as_given.clone();
        if matches!(target.protocol, Protocol::Http(_)) && Url::lacks_scheme(&as_given) {
            log!(Warning, "Assuming http:// on missing scheme for '{shown}'");
            shown.insert_str(0, "http://");
        }
        let labels = match &*output.labels {
            "" if !flags.is_remote => default_labels(&shown),
            labels => labels.to_owned(),
        };

        let rates = rates(flags)?;
        let rules = Vec::from_iter(flags.extra.thresholds.iter().flat_map(|it| it.0.clone()));
        threshold::check_measurable(&rules, &target)?;
        if flags
            .stream
            .goodput
            .iter()
            .any(|bound| !target.measures(bound.timing))
        {
            return Err(Fatal::usage(
                "-goodput cannot bound tpot, since only -sse counts tokens",
            ));
        }
        if matches!(&rates, Rates::Steps(it) if it.len() * target.endpoints().len() > MAX_STEP_ROWS)
        {
            let limit = format!("steps times endpoints can be {MAX_STEP_ROWS}");
            return Err(Fatal::usage(
                limit + "; take fewer steps, or give targets the same name",
            ));
        }
        let (connections, streams, workers) = workers(flags, &target)?;
        reserve_descriptors(workers.div_ceil(streams) * target.routes.len())?;
        let threads = match (flags.extra.arrivals, rates.highest()) {
            (Arrivals::Closed, _) => connections,
            (_, Some(rate)) => connections.min((rate / OPEN_RATE_PER_THREAD).ceil() as usize),
            (_, None) => return Err(Fatal::usage("an open loop needs a rate; give -qps above 0")),
        };
        Ok(Self {
            id: RunResult::make_id(StartTime::now(), output.runid, &labels),
            flags: flags.clone(),
            target,
            shown,
            as_given,
            labels,
            percentiles,
            scale: Scale {
                offset: output.offset as f64 / 1e9,
                resolution: match output.resolution > 0.0 {
                    true => output.resolution,
                    false => Scale::DURATIONS.resolution,
                },
            },
            connections,
            streams,
            threads: threads.min(max_threads(flags)).max(1),
            pacing: Pacing {
                arrivals: flags.extra.arrivals,
                workers,
                duration: Some(load.duration).filter(|duration| !duration.is_zero()),
                exactly: u64::try_from(load.exactly).ok().filter(|&count| count > 0),
                uniform: load.uniform,
                jitter: load.jitter,
                catch_up: !load.nocatchup,
                stretch: matches!(rates, Rates::One(_)),
            },
            rates,
            rules,
        })
    }

    pub(super) fn judge(&self) -> Judge<'_> {
        Judge {
            rules: &self.rules,
            endpoints: self.target.endpoints(),
        }
    }

    /// The target, without its secrets.
    pub(crate) fn shown(&self) -> &str {
        &self.shown
    }

    /// The `ID` that the result will have.
    pub(crate) fn id(&self) -> &str {
        &self.id
    }
}

/// The cores that may be used, which a container's quota can lower.
pub(super) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

pub(super) fn max_threads(flags: &Flags) -> usize {
    match usize::try_from(flags.load.gomaxprocs) {
        Ok(threads @ 1..) => threads,
        _ => cores(),
    }
}

fn rates(flags: &Flags) -> anyhow::Result<Rates> {
    let (load, extra) = (&flags.load, &flags.extra);
    let rates = match (&extra.qps_steps, extra.qps_search) {
        (None, None) if extra.bulk => return Ok(Rates::One(None)),
        (None, None) if load.calc_qps => {
            let known = load.exactly > 0 && load.duration > Duration::ZERO;
            ensure!(known, "-calc-qps needs both -n and -t");
            return Ok(Rates::One(Some(
                load.exactly as f64 / load.duration.as_secs_f64(),
            )));
        }
        (None, None) => return Ok(Rates::One(Some(load.qps).filter(|&rate| rate > 0.0))),
        (Some(steps), None) => Rates::Steps(steps.to_vec()),
        (None, Some(range)) => {
            let advice = "-qps-search needs a bound to hold, such as -threshold 'p99<20ms'";
            ensure!(!extra.thresholds.is_empty(), advice);
            Rates::Search(range)
        }
        (Some(_), Some(_)) => bail!("give only one of -qps-steps and -qps-search"),
    };
    ensure!(
        !extra.bulk,
        "-bulk has no rate; leave out -qps-steps and -qps-search"
    );
    ensure!(
        load.exactly <= 0 && load.duration > Duration::ZERO,
        "each rate of -qps-steps or -qps-search lasts -t; give a -t above 0, and no -n"
    );
    Ok(rates)
}

/// The connections opened at the start, the workers on each, and all workers.
fn workers(flags: &Flags, target: &Target) -> anyhow::Result<(usize, usize, usize)> {
    let connections = match flags.load.connections {
        0 => 4,
        count => count.max(1) as usize,
    };
    let mut streams = flags.grpc.streams.max(1) as usize;
    if streams > 1 && !target.multiplexes() {
        log!(Warning, "-s has no effect without -grpc or -h2");
        streams = 1;
    }
    let regular = connections.saturating_mul(streams);
    let workers = match (flags.extra.arrivals, flags.extra.max_in_flight) {
        (Arrivals::Closed, 0) => regular,
        (Arrivals::Closed, _) => bail!("-max-in-flight needs -arrivals even or -arrivals poisson"),
        (_, 0) => regular.max(DEFAULT_IN_FLIGHT),
        (_, cap) => cap,
    };
    ensure!(
        workers <= MAX_WORKERS,
        "-c, -s or -max-in-flight asks for more than {MAX_WORKERS} workers; \
         run several generators and merge their results"
    );
    Ok((connections.min(workers.div_ceil(streams)), streams, workers))
}

fn reserve_descriptors(connections: usize) -> anyhow::Result<()> {
    let limit = crate::process::raise_descriptor_limit();
    ensure!(
        (connections as u64) < limit,
        "{connections} connections do not fit the limit of {limit} open files; \
         lower -c or raise `ulimit -n`"
    );
    Ok(())
}

fn origins(urls: &[Url]) -> String {
    let mut origins = Vec::from_iter(urls.iter().map(Url::origin));
    origins.sort_unstable();
    match origins.len() {
        ..=MAX_SHOWN_ORIGINS => origins.join(" "),
        count => format!("{} and {} other origins", origins[0], count - 1),
    }
}

fn default_labels(target: &str) -> String {
    let short = target
        .strip_prefix("https://")
        .or(target.strip_prefix("http://"));
    let system = rustix::system::uname();
    let host = system.nodename().to_string_lossy();
    let host = host.split('.').next().unwrap_or_default();
    format!("{} , {host}", short.unwrap_or(target))
}
