//! The counters under their Prometheus names, but for traffic, which [`Scrape`](super::Scrape) prints.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use prometheus::core::{Collector, Desc};
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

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

pub(super) struct Exposition {
    counters: Arc<Counters>,
    desc: Desc,
}

impl Exposition {
    pub(super) fn new(counters: Arc<Counters>) -> prometheus::Result<Self> {
        let desc = describe(EARLY)?;
        Ok(Self { counters, desc })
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
    pub fn add(&mut self, (name, help): Family, labels: Vec<LabelPair>, value: f64) {
        let is_counter = name.ends_with("_total");
        let family = self.0.entry(name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(name.to_owned());
            family.set_help(help.to_owned());
            family.set_field_type(if is_counter {
                MetricType::COUNTER
            } else {
                MetricType::GAUGE
            });
            family
        });
        let mut metric = Metric::from_label(labels);
        if is_counter {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
        }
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
