//! The counters under their Prometheus names, but for traffic, which [`Scrape`](super::Scrape) prints.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use prometheus::core::{Collector, Desc};
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};

use super::series::{Counters, EgressRefusal, Reporter, ResponseFlag};

/// A name and its help. A name that ends in `_total` is a counter, and any other a gauge.
pub type Family = (&'static str, &'static str);

const EARLY: Family = (
    "culvert_early_failures_total",
    "Connections that failed before they had a route.",
);
const OVERFLOW: Family = (
    "culvert_label_overflow_connections_total",
    "Connections counted with unknown labels because of a limit on label sets.",
);
const REQUEST_OVERFLOW: Family = (
    "culvert_label_overflow_requests_total",
    "Requests counted with unknown labels because of a limit on label sets.",
);
const EGRESS: Family = (
    "culvert_egress_refusals_total",
    "Connections to external hosts that were not made, policy aside.",
);
const RETRIES: Family = (
    "culvert_endpoint_retries_total",
    "Failed dials that were made again at another endpoint.",
);
const SHORTCUTS: Family = (
    "culvert_shortcut_connections_total",
    "Connections within the node whose payload stayed in the proxy.",
);

const OPEN: Family = (
    "istio_tcp_sockets_open",
    "Open connections, each of which has one socket with an application.",
);
const LOOKUPS: Family = (
    "istio_on_demand_dns_total",
    "Connections whose workload had a DNS name in place of an address.",
);
const REVOKED: Family = (
    "istio_crl_policy_rejections_total",
    "Tunnels that were refused or cut because the peer's certificate is revoked.",
);

pub(super) struct Exposition {
    counters: Arc<Counters>,
    desc: Desc,
}

impl Exposition {
    pub(super) fn new(counters: Arc<Counters>) -> prometheus::Result<Self> {
        let desc = describe(EARLY)?;
        Ok(Self { counters, desc })
    }

    fn connections(&self, out: &mut Samples) {
        let all = self.counters.all();
        for reporter in Reporter::ALL {
            let labels = || pairs([("reporter", reporter.label())]);
            let own = all
                .iter()
                .filter(|it| it.labels.reporter.direction() == reporter.direction());
            out.add(
                OPEN,
                labels(),
                own.map(|it| it.connections()).sum::<u64>() as f64,
            );
            out.add(
                REVOKED,
                labels(),
                count(&self.counters.revoked[reporter as usize]),
            );
        }
        out.add(LOOKUPS, Vec::new(), count(&self.counters.workload_lookups));
    }

    fn failures(&self, out: &mut Samples) {
        for reporter in Reporter::ALL {
            for flag in ResponseFlag::ALL {
                let failures =
                    count(&self.counters.early_failures[reporter as usize][flag as usize]);
                if flag != ResponseFlag::None || failures > 0.0 {
                    out.add(
                        EARLY,
                        pairs([
                            ("reporter", reporter.label()),
                            ("response_flags", flag.label()),
                        ]),
                        failures,
                    );
                }
            }
        }
        for (reason, total) in EgressRefusal::LABELS
            .into_iter()
            .zip(&self.counters.egress_refusals)
        {
            out.add(EGRESS, pairs([("reason", reason)]), count(total));
        }
        out.add(RETRIES, Vec::new(), count(&self.counters.retries));
        out.add(SHORTCUTS, Vec::new(), count(&self.counters.shortcuts));
        out.add(OVERFLOW, Vec::new(), count(&self.counters.overflowed));
        let requests = count(&self.counters.overflowed_requests);
        out.add(REQUEST_OVERFLOW, Vec::new(), requests);
    }
}

impl Collector for Exposition {
    fn desc(&self) -> Vec<&Desc> {
        vec![&self.desc]
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let mut out = Samples::default();
        self.connections(&mut out);
        self.failures(&mut out);
        out.into_families()
    }
}

/// The registry uses descriptions only to tell collectors apart, so one for each will do.
pub fn describe((name, help): Family) -> prometheus::Result<Desc> {
    Desc::new(name.to_owned(), help.to_owned(), Vec::new(), HashMap::new())
}

/// The values that a collector gives at one scrape.
#[derive(Default)]
pub struct Samples(HashMap<&'static str, MetricFamily>);

impl Samples {
    /// Adds one value to a family.
    pub fn add(&mut self, family: Family, labels: Vec<LabelPair>, value: f64) {
        let mut metric = Metric::from_label(labels);
        if family.0.ends_with("_total") {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
            self.push(family, MetricType::COUNTER, metric);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
            self.push(family, MetricType::GAUGE, metric);
        }
    }

    /// Adds a histogram. `counts` has one for each of `bounds`, and then one for what is above them.
    pub fn add_histogram(
        &mut self,
        family: Family,
        labels: Vec<LabelPair>,
        (bounds, counts): (&[f64], &[u64]),
        sum: f64,
    ) {
        let bucket = |(index, &bound)| {
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(bound);
            bucket.set_cumulative_count(counts[..=index].iter().sum());
            bucket
        };
        let mut histogram = Histogram::default();
        histogram.set_bucket(bounds.iter().enumerate().map(bucket).collect());
        histogram.set_sample_count(counts.iter().sum());
        histogram.set_sample_sum(sum);
        let mut metric = Metric::from_label(labels);
        metric.set_histogram(histogram);
        self.push(family, MetricType::HISTOGRAM, metric);
    }

    fn push(&mut self, (name, help): Family, kind: MetricType, metric: Metric) {
        let family = self.0.entry(name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(name.to_owned());
            family.set_help(help.to_owned());
            family.set_field_type(kind);
            family
        });
        family.mut_metric().push(metric);
    }

    /// What [`Collector::collect`] returns.
    pub fn into_families(self) -> Vec<MetricFamily> {
        self.0.into_values().collect()
    }
}

/// Labels by name and value. An empty value is `unknown`, as in Istio.
pub fn pairs<const N: usize>(labels: [(&str, &str); N]) -> Vec<LabelPair> {
    labels
        .map(|(name, value)| pair(name.to_owned(), value))
        .into()
}

fn pair(name: String, value: &str) -> LabelPair {
    let mut pair = LabelPair::default();
    pair.set_name(name);
    pair.set_value(if value.is_empty() { "unknown" } else { value }.to_owned());
    pair
}

fn count(counter: &AtomicU64) -> f64 {
    counter.load(Relaxed) as f64
}

/// Appends a label in the text format. An empty value is `unknown`, as in Istio.
pub(super) fn write_label(out: &mut String, prefix: &str, name: &str, value: &str) {
    out.extend([prefix, name, "=\""]);
    for character in if value.is_empty() { "unknown" } else { value }.chars() {
        match character {
            '\n' => out.push_str("\\n"),
            '\\' | '"' => out.extend(['\\', character]),
            _ => out.push(character),
        }
    }
    out.push('"');
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_value_cannot_end_its_label_or_its_line() {
        let mut out = String::new();
        super::write_label(&mut out, ",", "app", "a\"} 1\n\\é");
        assert_eq!(out, r#",app="a\"} 1\n\\é""#);
    }
}
