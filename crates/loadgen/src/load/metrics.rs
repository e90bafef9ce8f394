//! The figures of a run in progress, in Prometheus's text format.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Formatter};

use culvert_results::{Figure, Limit, Timing, Verdict};

use super::recorder::Batch;
use crate::client::{CallId, Observation, Outcome, Target};
use crate::clock::{self, Nanos};

/// The upper bounds of the buckets, in microseconds.
const BOUNDS: [u64; 19] = [
    100,
    250,
    500,
    1_000,
    2_500,
    5_000,
    10_000,
    25_000,
    50_000,
    100_000,
    250_000,
    500_000,
    1_000_000,
    2_500_000,
    5_000_000,
    10_000_000,
    25_000_000,
    50_000_000,
    100_000_000,
];

/// They add up over all the steps or trials of a run, and leave out its warm-up.
#[derive(Clone)]
pub(super) struct Metrics {
    /// For a run without `-targets`, one with no name.
    endpoints: Vec<Endpoint>,
    timings: Vec<Timing>,
    is_stream: bool,
    /// The times of open streams that are in the histograms already, by [`Timing::index`].
    counted: BTreeSet<(CallId, usize)>,
    lateness: Buckets,
    dropped: u64,
    /// Of the current step. 0 is maximum speed.
    pub(super) rate: f64,
    pub(super) verdict: Option<Verdict>,
}

#[derive(Clone, Default)]
struct Endpoint {
    /// Its label, escaped.
    label: String,
    successes: u64,
    failures: BTreeMap<Outcome, u64>,
    /// By [`Timing::index`].
    times: [Buckets; Timing::ALL.len()],
    events: u64,
    tokens: u64,
}

#[derive(Clone, Default)]
struct Buckets {
    counts: [u64; BOUNDS.len() + 1],
    sum: f64,
}

impl Metrics {
    pub(super) fn new(target: &Target) -> Self {
        let names = target.endpoints().iter().map(|it| &*it.name);
        let names = names.chain(target.endpoints().is_empty().then_some(""));
        let endpoint = |name: &str| Endpoint {
            // A name has no control characters.
            label: format!(
                "endpoint=\"{}\"",
                name.replace('\\', r"\\").replace('"', "\\\"")
            ),
            ..Endpoint::default()
        };
        Self {
            endpoints: names.map(endpoint).collect(),
            timings: Timing::ALL
                .into_iter()
                .filter(|&it| target.measures(it))
                .collect(),
            is_stream: target.is_stream(),
            counted: BTreeSet::new(),
            lateness: Buckets::default(),
            dropped: 0,
            rate: 0.0,
            verdict: None,
        }
    }

    pub(super) fn record(&mut self, batch: &Batch) {
        for observation in &batch.observations {
            match *observation {
                Observation::First {
                    endpoint,
                    call,
                    timing,
                    time,
                } => {
                    if self.counted.insert((call, timing.index())) {
                        self.endpoints[usize::from(endpoint)].times[timing.index()].record(time);
                    }
                }
                Observation::Event { endpoint, gap } => {
                    let endpoint = &mut self.endpoints[usize::from(endpoint)];
                    endpoint.events += 1;
                    gap.into_iter()
                        .for_each(|gap| endpoint.times[Timing::Gap.index()].record(gap));
                }
                Observation::Silence { endpoint, gap } => {
                    self.endpoints[usize::from(endpoint)].times[Timing::Gap.index()].record(gap)
                }
                Observation::Handshake(time) => {
                    self.endpoints[0].times[Timing::Handshake.index()].record(time)
                }
            }
        }
        for sample in &batch.samples {
            let endpoint = &mut self.endpoints[usize::from(sample.endpoint)];
            match sample.reply.outcome {
                outcome if outcome.is_success() => {
                    endpoint.successes += 1;
                    let tokens = sample.stream.as_ref().and_then(|it| it.tokens());
                    endpoint.tokens = endpoint.tokens.saturating_add(tokens.unwrap_or(0));
                }
                outcome => *endpoint.failures.entry(outcome).or_default() += 1,
            }
            let mut record = |timing: Timing, time| endpoint.times[timing.index()].record(time);
            record(Timing::Call(Figure::Schedule), sample.latency());
            record(Timing::Call(Figure::Service), sample.service);
            sample.moments(|timing, time| {
                if !self.counted.remove(&(sample.call(), timing.index())) {
                    record(timing, time);
                }
            });
            // A stream may have lost its first event, if that turned out not to be a token.
            self.counted
                .remove(&(sample.call(), Timing::FirstEvent.index()));
            self.lateness.record(sample.lateness);
        }
        self.dropped = self.dropped.saturating_add(batch.dropped.calls);
    }
}

impl Buckets {
    #[inline]
    fn record(&mut self, time: Nanos) {
        self.counts[BOUNDS.partition_point(|&bound| bound * 1000 < time)] += 1;
        self.sum += clock::seconds(time);
    }

    fn write(&self, f: &mut Formatter<'_>, name: &str, label: &str) -> fmt::Result {
        let bounds = BOUNDS
            .iter()
            .map(|&micros| (micros as f64 / 1e6).to_string());
        let (mut total, comma) = (0, if label.is_empty() { "" } else { "," });
        for (count, bound) in self.counts.iter().zip(bounds.chain(["+Inf".into()])) {
            total += count;
            writeln!(
                f,
                "loadgen_{name}_bucket{{{label}{comma}le=\"{bound}\"}} {total}"
            )?;
        }
        writeln!(f, "loadgen_{name}_sum{{{label}}} {}", self.sum)?;
        writeln!(f, "loadgen_{name}_count{{{label}}} {total}")
    }
}

fn family(f: &mut Formatter<'_>, name: &str, kind: &str, help: &str) -> fmt::Result {
    writeln!(
        f,
        "# HELP loadgen_{name} {help}.\n# TYPE loadgen_{name} {kind}"
    )
}

impl Display for Metrics {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        family(
            f,
            "calls_total",
            "counter",
            "Calls that have ended, by ok or the cause of failure",
        )?;
        for it in &self.endpoints {
            let mut outcomes = BTreeMap::from([("ok".into(), it.successes)]);
            for (outcome, count) in &it.failures {
                *outcomes
                    .entry(outcome.cause().unwrap_or_default())
                    .or_default() += count;
            }
            for (outcome, count) in outcomes {
                writeln!(
                    f,
                    "loadgen_calls_total{{{},outcome=\"{outcome}\"}} {count}",
                    it.label
                )?;
            }
        }
        for timing in &self.timings {
            let name = format!("{}_seconds", timing.key());
            family(f, &name, "histogram", &format!("Time: {}", timing.name()))?;
            (self.endpoints.iter())
                .try_for_each(|it| it.times[timing.index()].write(f, &name, &it.label))?;
        }
        if self.is_stream {
            family(f, "events_total", "counter", "Events with content")?;
            for it in &self.endpoints {
                writeln!(f, "loadgen_events_total{{{}}} {}", it.label, it.events)?;
            }
            family(
                f,
                "output_tokens_total",
                "counter",
                "Tokens of the calls that succeeded",
            )?;
            for it in &self.endpoints {
                writeln!(
                    f,
                    "loadgen_output_tokens_total{{{}}} {}",
                    it.label, it.tokens
                )?;
            }
        }
        family(
            f,
            "lateness_seconds",
            "histogram",
            "How late the generator itself sent each call",
        )?;
        self.lateness.write(f, "lateness_seconds", "")?;
        family(
            f,
            "dropped_calls_total",
            "counter",
            "Calls that were due and never sent",
        )?;
        writeln!(f, "loadgen_dropped_calls_total {}", self.dropped)?;
        family(
            f,
            "requested_rate",
            "gauge",
            "Calls a second asked for now; 0 is maximum speed",
        )?;
        writeln!(f, "loadgen_requested_rate {}", self.rate)?;
        let Some(verdict) = &self.verdict else {
            return Ok(());
        };
        family(
            f,
            "valid",
            "gauge",
            "Whether the current rate has been applied so far",
        )?;
        writeln!(f, "loadgen_valid {}", u8::from(verdict.valid))?;
        family(f, "limited", "gauge", "What has held it back")?;
        for limit in [Limit::Generator, Limit::Connections, Limit::Target] {
            let (name, is_it) = (
                format!("{limit:?}").to_lowercase(),
                verdict.limit == Some(limit),
            );
            writeln!(f, "loadgen_limited{{by=\"{name}\"}} {}", u8::from(is_it))?;
        }
        Ok(())
    }
}
