//! The request series in Prometheus's text format.

use std::fmt::Write;
use std::sync::Arc;

use super::histogram::{BOUNDS, Histogram, Totals};
use super::table::RequestCounters;
use crate::metrics::exposition::Family;

const REQUESTS: Family = ("istio_requests_total", "HTTP and gRPC requests that ended.");

/// In the order of [`Totals`], each with the number of its sum's units that make one of its own.
const HISTOGRAMS: [(Family, f64); 3] = [
    (
        (
            "istio_request_duration_milliseconds",
            "Time from the start of a request to the end of its response.",
        ),
        1000.0,
    ),
    (
        ("istio_request_bytes", "Sizes of requests, heads included."),
        1.0,
    ),
    (
        (
            "istio_response_bytes",
            "Sizes of responses, heads included.",
        ),
        1.0,
    ),
];

/// The counts at one moment, which take a hundredth of the room that their text would.
pub(in crate::metrics) struct RequestScrape {
    series: Vec<(Arc<str>, Totals)>,
    /// How many pairs of a family and a label set have been printed.
    position: usize,
}

impl RequestScrape {
    pub(in crate::metrics) fn new(counters: &RequestCounters) -> Self {
        Self {
            series: counters.totals(),
            position: 0,
        }
    }

    /// Appends whole lines until `out` has `size` bytes, or there are no more.
    pub(in crate::metrics) fn fill(&mut self, out: &mut String, size: usize) {
        let sets = self.series.len();
        while out.len() < size && self.position < (1 + HISTOGRAMS.len()) * sets {
            let (family, set) = (self.position / sets, self.position % sets);
            self.position += 1;
            let (labels, totals) = &self.series[set];
            let histogram = family.checked_sub(1);
            let ((name, help), kind) = match histogram {
                Some(index) => (HISTOGRAMS[index].0, "histogram"),
                None => (REQUESTS, "counter"),
            };
            if set == 0 {
                let _ = writeln!(out, "# HELP {name} {help}\n# TYPE {name} {kind}");
            }
            match histogram {
                Some(index) => write(out, name, labels, &totals[index], HISTOGRAMS[index].1),
                None => _ = writeln!(out, "{name}{{{labels}}} {}", totals[0].count()),
            }
        }
    }
}

fn write(out: &mut String, name: &str, labels: &str, histogram: &Histogram<u64>, unit: f64) {
    let mut so_far = 0;
    for (bound, count) in BOUNDS.into_iter().zip(histogram.buckets) {
        so_far += count;
        let bound = bound as f64 / 1000.0;
        let _ = writeln!(out, "{name}_bucket{{{labels},le=\"{bound}\"}} {so_far}");
    }
    let (count, sum) = (histogram.count(), histogram.sum as f64 / unit);
    let _ = writeln!(out, "{name}_bucket{{{labels},le=\"+Inf\"}} {count}");
    let _ = writeln!(out, "{name}_sum{{{labels}}} {sum}");
    let _ = writeln!(out, "{name}_count{{{labels}}} {count}");
}
