//! The histograms of one label set.

use std::time::Duration;

use culvert_proto::stats::RequestStats;

use crate::metrics::per_worker::WorkerCounter;

/// The upper bounds of Envoy's default buckets, which Istio has for times and sizes alike. They are
/// in thousandths, since the first is a half.
pub(super) const BOUNDS: [u64; 19] = [
    500,
    1_000,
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
    30_000_000,
    60_000_000,
    300_000_000,
    600_000_000,
    1_800_000_000,
    3_600_000_000,
];

#[derive(Default)]
pub(super) struct Histogram<T> {
    /// Each value is in one bucket. The last has no bound.
    pub(super) buckets: [T; BOUNDS.len() + 1],
    /// In microseconds, or in bytes.
    pub(super) sum: T,
}

/// Durations, request sizes and response sizes.
pub(super) type Totals = [Histogram<u64>; 3];

/// One worker's part of a series. It has its cache lines to itself.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct Counts([Histogram<WorkerCounter>; 3]);

impl Counts {
    pub(super) fn record(&self, stats: &RequestStats, duration: Duration) {
        let [durations, requests, responses] = &self.0;
        let micros = u64::try_from(duration.as_micros()).unwrap_or(u64::MAX);
        durations.record(micros, 1);
        requests.record(stats.request_bytes, 1000);
        responses.record(stats.response_bytes, 1000);
    }

    pub(super) fn add_to(&self, totals: &mut Totals) {
        for (total, own) in totals.iter_mut().zip(&self.0) {
            for (total, own) in total.buckets.iter_mut().zip(&own.buckets) {
                *total += own.get();
            }
            total.sum = total.sum.saturating_add(own.sum.get());
        }
    }
}

impl Histogram<WorkerCounter> {
    fn record(&self, value: u64, thousandths_per_unit: u64) {
        let thousandths = value.saturating_mul(thousandths_per_unit);
        let bucket = BOUNDS.partition_point(|&bound| bound < thousandths);
        self.buckets[bucket].add(1);
        self.sum.add(value);
    }
}

impl Histogram<u64> {
    pub(super) fn count(&self) -> u64 {
        self.buckets.iter().sum()
    }
}
