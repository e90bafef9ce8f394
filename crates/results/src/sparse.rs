//! A histogram that is small enough to keep several for each of a thousand endpoints.

use std::collections::BTreeMap;

use crate::histogram::Histogram;
use crate::moments::Moments;
use crate::packed::HIGHEST;

/// At three significant digits, HdrHistogram has 2 to this power buckets for each doubling.
const BITS: u32 = 10;
const PAGE: usize = 1 << BITS;

/// The buckets of a [`Histogram`], in 2 KiB for each doubling that has a value. A [`Histogram`]
/// takes 8 KiB for every doubling up to its largest value, which is 170 KiB for one second.
#[derive(Clone, Debug, Default)]
pub struct SparseHistogram {
    /// The low 16 bits of each count.
    pages: Vec<Option<Box<[u16; PAGE]>>>,
    /// The rest of the counts that have more, by bucket.
    carries: BTreeMap<usize, u64>,
    moments: Moments,
}

impl SparseHistogram {
    /// Adds one value.
    #[inline]
    pub fn record(&mut self, value: u64) {
        let value = value.min(HIGHEST);
        let shift = (value | 1).ilog2().saturating_sub(BITS);
        self.add(((shift as usize) << BITS) + (value >> shift) as usize, 1);
        self.moments.record(value as f64);
    }

    #[inline]
    fn add(&mut self, bucket: usize, count: u64) {
        if self.pages.len() <= bucket / PAGE {
            self.pages.resize(bucket / PAGE + 1, None);
        }
        let page = self.pages[bucket / PAGE].get_or_insert_with(|| Box::new([0; PAGE]));
        let sum = u64::from(page[bucket % PAGE]) + count;
        page[bucket % PAGE] = sum as u16;
        if sum > u16::MAX.into() {
            *self.carries.entry(bucket).or_default() += sum & !u64::from(u16::MAX);
        }
    }

    /// Adds all of `other`, without loss.
    pub fn merge(&mut self, other: &Self) {
        for (bucket, count) in other.counts() {
            self.add(bucket, count);
        }
        self.moments.merge(&other.moments);
    }

    /// How many values there are.
    pub fn count(&self) -> u64 {
        self.moments.count
    }

    /// The same values, in the form that gives percentiles.
    pub fn to_histogram(&self) -> Histogram {
        let mut histogram = Histogram::new();
        for (bucket, count) in self.counts() {
            let shift = (bucket >> BITS).saturating_sub(1);
            histogram.record_n(((bucket - (shift << BITS)) as u64) << shift, count);
        }
        histogram.with_moments(self.moments)
    }

    /// Buckets and counts, from the top so that a histogram grows only once. A bucket may come twice.
    fn counts(&self) -> impl Iterator<Item = (usize, u64)> {
        let pages = self.pages.iter().enumerate().rev();
        let pages = pages.filter_map(|(number, page)| Some((number * PAGE, page.as_deref()?)));
        let low = pages.flat_map(|(first, page)| {
            let used = page.iter().enumerate().filter(|(_, count)| **count > 0);
            used.map(move |(index, &count)| (first + index, count.into()))
        });
        low.chain(self.carries.iter().map(|(&bucket, &count)| (bucket, count)))
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn it_has_the_counts_of_a_full_histogram() {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
        let spread = (0..5000).map(|_| rng.random::<u64>() >> rng.random_range(0..64));
        let crowded = std::iter::repeat_n(1_234_567, 70_000);
        let (mut sparse, mut full) = (SparseHistogram::default(), Histogram::new());
        for value in spread.chain(crowded).chain([0, 2047, 2048]) {
            sparse.record(value);
            full.record(value);
        }
        sparse.merge(&sparse.clone());
        full.merge(&full.clone());
        let converted = sparse.to_histogram();
        assert_eq!(converted.pack(), full.pack());
        assert_eq!(converted.moments, full.moments);
    }
}
