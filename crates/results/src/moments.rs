//! The exact count, extremes and sums of a distribution.

use std::fmt;

use crate::go::{float, float_digits};

/// Count, extremes, mean and deviation. Prints as Fortio's `count 3 avg ...` line.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Moments {
    pub(crate) count: u64,
    pub(crate) min: f64,
    pub(crate) max: f64,
    pub(crate) sum: f64,
    pub(crate) squares: f64,
}

impl Moments {
    /// Adds one value.
    #[inline]
    pub fn record(&mut self, value: f64) {
        self.record_n(value, 1);
    }

    #[inline]
    pub(crate) fn record_n(&mut self, value: f64, count: u64) {
        self.merge(&Self {
            count,
            min: value,
            max: value,
            sum: value * count as f64,
            squares: value * value * count as f64,
        });
    }

    #[inline]
    pub(crate) fn merge(&mut self, other: &Self) {
        if self.count == 0 {
            *self = *other;
        } else if other.count > 0 {
            self.count = self.count.saturating_add(other.count);
            self.min = self.min.min(other.min);
            self.max = self.max.max(other.max);
            self.sum += other.sum;
            self.squares += other.squares;
        }
    }

    /// The moments of the same values, each passed through `scale`, which must be linear.
    pub(crate) fn scaled(&self, scale: impl Fn(f64) -> f64) -> Self {
        Self {
            count: self.count,
            min: scale(self.min),
            max: scale(self.max),
            sum: scale(self.sum),
            squares: scale(scale(self.squares)),
        }
    }

    /// How many values were recorded.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The mean, or 0 of nothing.
    pub fn mean(&self) -> f64 {
        self.sum / self.count.max(1) as f64
    }

    pub(crate) fn deviation(&self) -> f64 {
        if self.min == self.max {
            return 0.0;
        }
        let variance = self.squares / self.count as f64 - self.mean().powi(2);
        variance.max(0.0).sqrt()
    }
}

impl fmt::Display for Moments {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "count {} avg {} +/- {} min {} max {} sum {}",
            self.count,
            float_digits(self.mean(), 8),
            float_digits(self.deviation(), 4),
            float(self.min),
            float(self.max),
            float_digits(self.sum, 9),
        )
    }
}
