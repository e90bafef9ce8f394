//! The lines that a result gives.

use crate::chart::{Series, curve_percentiles};
use crate::{Figure, Histogram, HistogramData, Interval, RunResult};

/// Latency by percentile.
pub(super) fn curve(name: &str, histogram: &HistogramData) -> Series {
    let points = histogram.percentiles_at(&curve_percentiles(histogram.count));
    Series::new(
        name,
        points.iter().map(|point| (point.percentile, point.value)),
    )
}

/// One percentile of each interval. An interval in which no call ended is a gap.
pub(super) fn latency(name: &str, result: &RunResult, figure: Figure, percentile: f64) -> Series {
    let seconds = |histogram: Histogram| match histogram.count() {
        0 => f64::NAN,
        _ => histogram.percentile(percentile) as f64 / 1e9,
    };
    over_time(name, result, |interval| {
        seconds(interval.latencies(figure).unpack())
    })
}

/// How many of something each interval had, per second.
pub(super) fn rate(name: &str, result: &RunResult, count: impl Fn(&Interval) -> u64) -> Series {
    over_time(name, result, |interval| {
        count(interval) as f64 * 1e9 / interval.length as f64
    })
}

fn over_time(name: &str, result: &RunResult, value: impl Fn(&Interval) -> f64) -> Series {
    let end = |interval: &Interval| (interval.offset as f64 + interval.length as f64) / 1e9;
    Series::new(
        name,
        result
            .timeline
            .intervals
            .iter()
            .map(|interval| (end(interval), value(interval))),
    )
}
