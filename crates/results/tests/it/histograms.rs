//! Precision, merging, and the timeline's bound.

use std::time::Duration;

use culvert_results::{Buckets, Histogram, HistogramData, Scale, Timeline, TimelineRecorder, Unit};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const SECOND: u64 = 1_000_000_000;

fn export(values: &[u64]) -> HistogramData {
    let mut histogram = Histogram::new();
    values.iter().for_each(|&value| histogram.record(value));
    histogram.export(Unit::Seconds, Scale::DURATIONS, &[50.0, 99.0])
}

/// From nanoseconds to minutes, with every magnitude as likely as any other.
fn times() -> impl Strategy<Value = Vec<u64>> {
    prop::collection::vec(
        (0..1u64 << 38, 0..38).prop_map(|(n, shift)| n >> shift),
        1..200,
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn percentiles_are_within_a_thousandth(mut values in times(), permille in 1..1000usize) {
        let reported = export(&values).percentile(permille as f64 / 10.0).unwrap();
        values.sort();
        let exact = values[(permille * values.len()).div_ceil(1000) - 1] as f64 / 1e9;
        prop_assert!((reported - exact).abs() <= exact / 1000.0, "{reported} for {exact}");
    }

    #[test]
    fn merging_equals_recording_together(first in times(), second in times()) {
        let parts = [export(&first), export(&[]), export(&second)];
        let merged = HistogramData::merge(&parts, Scale::DURATIONS, &[50.0, 99.0]).unwrap();
        let whole = export(&[first, second].concat());
        prop_assert!((merged.std_dev - whole.std_dev).abs() <= whole.max * 1e-6);
        let mut expected = whole;
        expected.std_dev = merged.std_dev;
        prop_assert_eq!(merged, expected);
    }
}

#[test]
fn a_value_on_a_bound_falls_below_it() {
    let mut buckets = Buckets::new(Scale::of(0.0001));
    for value in [-1.0, 0.0003, 0.00031, 0.0013, 10.0, 11.0] {
        buckets.record(value);
    }
    let data = buckets.export(&[]).data;
    let ends = data.iter().map(|bucket| (bucket.end * 1e4).round());
    assert_eq!(
        Vec::from_iter(ends),
        [0.0, 3.0, 4.0, 14.0, 100_000.0, 110_000.0]
    );
}

#[test]
fn a_soak_keeps_every_call_in_few_intervals() {
    let mut recorder = TimelineRecorder::new(Duration::from_secs(1));
    for second in 0..36_000 {
        recorder.record(second * SECOND, 100, Some(200), second % 10 == 0);
    }
    recorder.record_dropped(35_999 * SECOND, 5);
    let soak = recorder.finish(Duration::from_secs(36_000));
    let both = Timeline::merge([(Duration::ZERO, &soak), (Duration::from_secs(700), &soak)]);
    for (timeline, runs, seconds) in [(&soak, 1, 36_000), (&both, 2, 36_700)] {
        let intervals = &timeline.intervals;
        assert!((32..=129).contains(&intervals.len()), "{}", intervals.len());
        let sum = |of: fn(&culvert_results::Interval) -> u64| intervals.iter().map(of).sum::<u64>();
        assert_eq!(sum(|i| i.length), seconds * SECOND);
        assert_eq!(sum(|i| i.calls), runs * 36_000);
        assert_eq!(
            sum(|i| i.schedule_or_service().unpack().count()),
            runs * 36_000
        );
        assert_eq!(
            [sum(|i| i.errors), sum(|i| i.dropped)],
            [runs * 3_600, runs * 5]
        );
    }
}

#[test]
fn a_long_last_interval_does_not_make_a_merged_rate_swing() {
    let mut recorder = TimelineRecorder::new(Duration::from_secs(1));
    for tenth in 0..104 {
        recorder.record(tenth * SECOND / 10, 100, None, false);
    }
    let run = recorder.finish(Duration::from_millis(10_400));
    let both = Timeline::merge([(Duration::ZERO, &run); 2]);
    let calls = both.intervals.iter().map(|interval| interval.calls);
    assert_eq!(
        Vec::from_iter(calls),
        [20, 20, 20, 20, 20, 20, 20, 20, 20, 28]
    );
}
