//! The histogram that runs record into.

use crate::moments::Moments;
use crate::packed::{DIGITS, HIGHEST, Packed};

/// What a [`HistogramData`] is measured in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// Recorded in nanoseconds, saved in seconds.
    Seconds,
    /// Recorded and saved in bytes.
    Bytes,
}

impl Unit {
    pub(crate) fn export(self, recorded: f64) -> f64 {
        match self {
            Self::Seconds => recorded / 1e9,
            Self::Bytes => recorded,
        }
    }

    pub(crate) fn import(self, saved: f64) -> f64 {
        match self {
            Self::Seconds => (saved * 1e9).round(),
            Self::Bytes => saved,
        }
    }
}

/// An HdrHistogram of nanoseconds or bytes, with exact count, extremes and mean beside it.
#[derive(Clone, Debug)]
pub struct Histogram {
    pub(crate) hdr: hdrhistogram::Histogram<u64>,
    pub(crate) moments: Moments,
}

impl Histogram {
    /// An empty histogram, which grows with the range of its values.
    pub fn new() -> Self {
        Self {
            hdr: hdrhistogram::Histogram::new(DIGITS).expect("three digits are supported"),
            moments: Moments::default(),
        }
    }

    /// Adds one value.
    #[inline]
    pub fn record(&mut self, value: u64) {
        self.record_n(value, 1);
    }

    /// Adds one value `count` times.
    #[inline]
    pub fn record_n(&mut self, value: u64, count: u64) {
        let value = value.min(HIGHEST);
        // Cannot fail: the histogram resizes itself, and the value is in range.
        if count > 0 && self.hdr.record_n(value, count).is_ok() {
            self.moments.record_n(value as f64, count);
        }
    }

    /// Adds all of `other`, without loss.
    pub fn merge(&mut self, other: &Self) {
        if self.hdr.add(&other.hdr).is_ok() {
            self.moments.merge(&other.moments);
        }
    }

    /// Forgets every value, and keeps the memory.
    pub fn clear(&mut self) {
        if self.count() > 0 {
            self.hdr.reset();
            self.moments = Moments::default();
        }
    }

    /// How many values there are.
    pub fn count(&self) -> u64 {
        self.moments.count
    }

    /// The largest value, or 0 of nothing.
    pub fn max(&self) -> u64 {
        self.moments.max as u64
    }

    /// The mean, or 0 of nothing.
    pub fn mean(&self) -> f64 {
        self.moments.mean()
    }

    /// The smallest value that at least `percentile` (0 to 100) percent of all do not exceed.
    pub fn percentile(&self, percentile: f64) -> u64 {
        let (min, count) = (self.moments.min as u64, self.count() as f64);
        // Without the margin, 99.9% of 1,000 would round up to the 1,000th value.
        let rank = (percentile / 100.0 * count * (1.0 - 1e-14)).ceil();
        if rank <= 1.0 {
            return min;
        }
        if rank >= count {
            return self.max();
        }
        let value = self.hdr.value_at_quantile((rank - 0.5) / count);
        self.hdr.median_equivalent(value).max(min).min(self.max())
    }

    /// The HdrHistogram itself.
    pub fn hdr(&self) -> &hdrhistogram::Histogram<u64> {
        &self.hdr
    }

    /// The compact form, which keeps every count.
    pub fn pack(&self) -> Packed {
        Packed::new(&self.hdr)
    }

    /// Takes the counts of `hdr`, and estimates the moments from them.
    pub(crate) fn from_hdr(hdr: &hdrhistogram::Histogram<u64>) -> Self {
        let mut histogram = Self::new();
        for step in hdr.iter_recorded() {
            let value = hdr.median_equivalent(step.value_iterated_to());
            histogram.record_n(value, step.count_at_value());
        }
        histogram
    }

    pub(crate) fn with_moments(self, moments: Moments) -> Self {
        Self { moments, ..self }
    }
}

impl Default for Histogram {
    fn default() -> Self {
        Self::new()
    }
}

impl Packed {
    /// The histogram again. Its extremes and mean are as precise as its counts: within 0.1%.
    pub fn unpack(&self) -> Histogram {
        Histogram::from_hdr(&self.decode())
    }
}
