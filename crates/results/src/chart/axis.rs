//! Scales, and round values for their ticks.

use crate::format::{self, Unit};

/// The leading digits of a round number.
const ROUND: [f64; 3] = [1.0, 2.0, 5.0];

/// A mapping from values to a percentage of the plot, with its labelled ticks.
pub(super) struct Axis {
    low: f64,
    high: f64,
    logarithmic: bool,
    ticks: Vec<(f64, String)>,
}

impl Axis {
    /// A linear axis that holds zero and all the `values`, and ends on ticks.
    pub(super) fn linear(values: impl Iterator<Item = f64>, unit: Unit) -> Self {
        let (low, high) = bounds(values.chain([0.0]));
        let span = if high > low { high - low } else { 1.0 };
        // Sizes are written in powers of 1024, so that is where their ticks must be round.
        let base = match unit {
            Unit::Bytes => 1024_f64.powf((span.log2() / 10.0).floor().max(0.0)),
            _ => 1.0,
        };
        let step = round_step(span / base / 5.0) * base;
        let first = (low / step).floor();
        let last = (high / step).ceil().max(first + 1.0);
        let ticks = multiples(step, first, last)
            .map(|value| (value, unit.brief(value)))
            .collect();
        Self {
            low: first * step,
            high: last * step,
            logarithmic: false,
            ticks,
        }
    }

    /// A logarithmic axis over the positive `values`.
    pub(super) fn logarithmic(values: impl Iterator<Item = f64>, unit: Unit) -> Self {
        let (low, high) = bounds(values.filter(|value| *value > 0.0));
        if low >= high {
            return Self::linear([high].into_iter(), unit);
        }
        let decades = (high / low).log10();
        let powers = low.log10().floor() as i32..=high.log10().ceil() as i32;
        let round = |factors: &'static [f64]| {
            powers.clone().flat_map(move |power| {
                factors
                    .iter()
                    .map(move |factor| factor * 10_f64.powi(power))
            })
        };
        let low = round(&ROUND).rfind(|end| *end <= low).unwrap_or(low);
        let high = round(&ROUND).find(|end| *end >= high).unwrap_or(high);
        let ticks = round(if decades > 2.0 { &[1.0] } else { &ROUND })
            .filter(|tick| (low..=high).contains(tick))
            .step_by(1 + (decades.min(1000.0) / 10.0) as usize)
            .map(|tick| (tick, unit.brief(tick)))
            .collect();
        Self {
            low,
            high,
            logarithmic: true,
            ticks,
        }
    }

    /// Seconds from zero to `end`, with ticks that are round on a clock.
    pub(super) fn time(end: f64) -> Self {
        const CLOCK: [f64; 11] = [
            15., 30., 60., 120., 300., 600., 900., 1800., 3600., 7200., 21600.,
        ];
        let high = if end > 0.0 { end } else { 1.0 };
        let least = high / 6.0;
        let step = match CLOCK.into_iter().find(|step| *step >= least) {
            Some(step) if least > 10.0 => step,
            None => round_step(least / 3600.0) * 3600.0,
            Some(_) => round_step(least),
        };
        let ticks = multiples(step, 0.0, (high / step).floor())
            .map(|at| (at, format::elapsed(at)))
            .collect();
        Self {
            low: 0.0,
            high,
            logarithmic: false,
            ticks,
        }
    }

    /// Percentiles by their count of nines (see [`nines`]), from zero to `end`.
    pub(super) fn nines(end: f64) -> Self {
        let high = end.max(1.0);
        let percentiles = (1..=high as i32).map(|count| 100.0 - 100.0 / 10_f64.powi(count));
        let mut ticks: Vec<_> = [50.0]
            .into_iter()
            .chain(percentiles)
            .map(|percent| (nines(percent).min(high), format::percentile(percent)))
            .collect();
        if high > 4.5 {
            // Keep p50, p99, p99.99 and so on: the labels grow as the room for them shrinks.
            ticks = ticks.into_iter().step_by(2).collect();
        }
        Self {
            low: 0.0,
            high,
            logarithmic: false,
            ticks,
        }
    }

    /// Where `value` lies, from 0 to 100.
    pub(super) fn place(&self, value: f64) -> f64 {
        let share = if self.logarithmic {
            (value.max(self.low) / self.low).ln() / (self.high / self.low).ln()
        } else {
            (value - self.low) / (self.high - self.low)
        };
        if share.is_nan() {
            0.0
        } else {
            (share.clamp(0.0, 1.0) * 1e4).round() / 100.0
        }
    }

    /// The place and label of each tick.
    pub(super) fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        self.ticks
            .iter()
            .map(|(value, label)| (self.place(*value), label.clone()))
    }
}

/// The count of nines in a percentile: 1 for p90, 2 for p99, and so on between them.
pub(super) fn nines(percent: f64) -> f64 {
    (-(1.0 - percent / 100.0).log10() * 1e6).round() / 1e6
}

pub(super) fn bounds(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values
        .filter(|value| value.is_finite())
        .fold((f64::INFINITY, f64::NEG_INFINITY), |(low, high), value| {
            (low.min(value), high.max(value))
        })
}

/// The smallest of 1, 2 or 5 times a power of ten that is at least `least`.
fn round_step(least: f64) -> f64 {
    let power = 10_f64.powf(least.log10().floor());
    ROUND
        .into_iter()
        .map(|factor| factor * power)
        .find(|step| *step >= least)
        .unwrap_or(10.0 * power)
}

fn multiples(step: f64, first: f64, last: f64) -> impl Iterator<Item = f64> {
    (first as i64..=last as i64)
        .take(12)
        .map(move |index| index as f64 * step)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(axis: &Axis) -> String {
        axis.ticks()
            .map(|(_, label)| label)
            .collect::<Vec<_>>()
            .join("|")
    }

    #[test]
    fn ticks_are_round_in_the_unit_shown() {
        let linear = |high: f64, unit| labels(&Axis::linear([high].into_iter(), unit));
        assert_eq!(linear(0.0037, Unit::Seconds), "0|1 ms|2 ms|3 ms|4 ms");
        assert_eq!(linear(14e6, Unit::Bytes), "0 B|5 MiB|10 MiB|15 MiB");
        assert_eq!(labels(&Axis::time(240.0)), "0 s|60 s|2m|3m|4m");
        assert_eq!(labels(&Axis::nines(3.2)), "p50|p90|p99|p99.9");
        let wide = Axis::logarithmic([0.00011, 0.9].into_iter(), Unit::Seconds);
        assert_eq!(labels(&wide), "100 µs|1 ms|10 ms|100 ms|1 s");
        assert_eq!(wide.place(0.01), 50.0);
    }

    #[test]
    fn any_values_have_a_place() {
        let odd = [
            0.0,
            -1.0,
            5e-324,
            f64::MAX,
            f64::MIN,
            f64::NAN,
            f64::INFINITY,
        ];
        for (a, b) in odd.iter().flat_map(|a| odd.iter().map(move |b| (*a, *b))) {
            let values = [a, b].into_iter();
            for axis in [
                Axis::linear(values.clone(), Unit::Count),
                Axis::logarithmic(values, Unit::Count),
                Axis::time(a),
            ] {
                assert!((0.0..=100.0).contains(&axis.place(b)), "{a} {b}");
            }
        }
    }
}
