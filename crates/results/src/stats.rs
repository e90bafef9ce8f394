//! Medians over repeated runs, with confidence intervals.
//!
//! The unit of resampling is a run, never a request: requests of one run share its noise.
//! The generator is seeded, so the same figures always give the same interval.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

const RESAMPLES: usize = 4000;
const SEED: u64 = 15008;
const CONFIDENCE: f64 = 0.95;

/// With fewer runs, a bootstrap of the median is too narrow (it covers 88% with seven), and no
/// interval short of the runs' whole range reaches 95%.
const BOOTSTRAP_RUNS: usize = 9;

/// A median over runs, and where the true median is likely to lie.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    /// The median of the runs.
    pub value: f64,
    /// The lower end of the interval.
    pub low: f64,
    /// The upper end of the interval.
    pub high: f64,
    /// How many runs, or pairs of runs, stand behind it.
    pub runs: usize,
}

impl Estimate {
    /// A single figure, with no interval.
    pub fn point(value: f64) -> Self {
        Self {
            value,
            low: value,
            high: value,
            runs: 1,
        }
    }

    /// The median of `runs`, or `None` if none of them is finite.
    ///
    /// Below nine runs the interval is their range. From nine it is a percentile bootstrap, widened
    /// to the exact interval where it is narrower: alone, it covers only 91% with 13 runs.
    pub fn median(runs: &[f64]) -> Option<Self> {
        let runs = sorted(runs);
        let (mut low, mut high) = (*runs.first()?, *runs.last()?);
        if runs.len() >= BOOTSTRAP_RUNS {
            let (resampled, outside) = (bootstrap(&runs), outside_exact_interval(runs.len()));
            low = resampled.0.min(runs[outside]);
            high = resampled.1.max(runs[runs.len() - 1 - outside]);
        }
        Some(Self {
            value: middle(&runs),
            low,
            high,
            runs: runs.len(),
        })
    }

    /// The interval's confidence level: 0.95 from six runs on, but only 0.94 with five, 0.88 with
    /// four and 0.75 with three. State it wherever the interval is shown.
    pub fn confidence(&self) -> f64 {
        (1.0 - 0.5_f64.powf(self.runs as f64 - 1.0)).min(CONFIDENCE)
    }

    /// Whether there is an interval and `value` lies outside it.
    pub fn excludes(&self, value: f64) -> bool {
        self.runs > 1 && !(self.low..=self.high).contains(&value)
    }
}

/// Where the true difference between two groups of runs is likely to lie, when they are not in pairs.
///
/// This is the interval of Hodges and Lehmann, which assumes no distribution: the middle of the
/// differences between each run of one group and each of the other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shift {
    /// Its lower end.
    pub low: f64,
    /// Its upper end.
    pub high: f64,
}

impl Shift {
    /// How much higher `to` is than `from`. `None` without at least three runs in all.
    pub fn between(from: &[f64], to: &[f64]) -> Option<Self> {
        let pairs = to
            .iter()
            .flat_map(|to| from.iter().map(move |from| to - from));
        let differences = sorted(&Vec::from_iter(pairs));
        let outside = Self::outside(from.len(), to.len());
        (differences.len() > (2 * outside).max(1)).then(|| Self {
            low: differences[outside],
            high: differences[differences.len() - 1 - outside],
        })
    }

    /// The confidence level for groups of these sizes: 0.95 from four runs in each, but only 0.9
    /// with three and 0.67 with two.
    pub fn confidence(from: usize, to: usize) -> f64 {
        let orders: f64 = (1..=from)
            .map(|run| (to + run) as f64 / run as f64)
            .product();
        (1.0 - 2.0 / orders).min(CONFIDENCE)
    }

    /// How many differences are left out at each end, by the normal approximation to Mann and
    /// Whitney's U. Rounding down keeps it on the safe side of the exact number.
    fn outside(from: usize, to: usize) -> usize {
        let pairs = (from * to) as f64;
        let deviation = (pairs * (from + to + 1) as f64 / 12.0).sqrt();
        (pairs / 2.0 - 1.96 * deviation - 1.0) as usize
    }
}

/// The median of the finite `values`.
pub fn median(values: &[f64]) -> Option<f64> {
    let values = sorted(values);
    (!values.is_empty()).then(|| middle(&values))
}

fn bootstrap(runs: &[f64]) -> (f64, f64) {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(SEED);
    let mut resample = runs.to_vec();
    let mut medians: Vec<f64> = (0..RESAMPLES)
        .map(|_| {
            resample.fill_with(|| runs[rng.random_range(0..runs.len())]);
            resample.sort_unstable_by(f64::total_cmp);
            middle(&resample)
        })
        .collect();
    medians.sort_unstable_by(f64::total_cmp);
    let tail = (RESAMPLES as f64 * (1.0 - CONFIDENCE) / 2.0) as usize;
    (medians[tail], medians[RESAMPLES - 1 - tail])
}

/// How many of the sorted `runs` an interval can leave out at each end. The number of runs below
/// the true median is binomial, whatever their distribution.
fn outside_exact_interval(runs: usize) -> usize {
    // As a logarithm, since 2 to the power of -1,075 is zero.
    let mut chance = runs as f64 * 0.5_f64.ln();
    let (mut outside, mut missed) = (0, chance.exp());
    loop {
        chance += ((runs - outside) as f64 / (outside + 1) as f64).ln();
        missed += chance.exp();
        if missed > (1.0 - CONFIDENCE) / 2.0 {
            return outside;
        }
        outside += 1;
    }
}

fn sorted(values: &[f64]) -> Vec<f64> {
    let mut values: Vec<f64> = values
        .iter()
        .copied()
        .filter(|value| value.is_finite())
        .collect();
    values.sort_unstable_by(f64::total_cmp);
    values
}

fn middle(sorted: &[f64]) -> f64 {
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_runs_give_their_range_and_an_honest_level() {
        let estimate = Estimate::median(&[3.0, f64::NAN, 1.0, 2.0]).unwrap();
        assert_eq!(
            estimate,
            Estimate {
                value: 2.0,
                low: 1.0,
                high: 3.0,
                runs: 3
            }
        );
        assert_eq!(estimate.confidence(), 0.75);
        assert!(!Estimate::point(2.0).excludes(1.0));
        assert_eq!(Estimate::median(&[]), None);
    }

    #[test]
    fn a_shift_covers_no_change_as_often_as_it_says() {
        // Without a change, every order of the runs is equally likely.
        for (from, to) in [(1, 4), (2, 2), (3, 3), (4, 4), (3, 9), (5, 5), (6, 7)] {
            let orders =
                (0_u32..1 << (from + to)).filter(|bits| bits.count_ones() as usize == from);
            let covered = Vec::from_iter(orders.map(|bits| {
                let ranks = |bit| {
                    Vec::from_iter(
                        (0..(from + to) as u32)
                            .filter(|it| bits >> it & 1 == bit)
                            .map(f64::from),
                    )
                };
                let shift = Shift::between(&ranks(1), &ranks(0)).unwrap();
                (shift.low..=shift.high).contains(&0.0)
            }));
            let share = covered.iter().filter(|&&it| it).count() as f64 / covered.len() as f64;
            let stated = Shift::confidence(from, to);
            assert!(
                (stated - 1e-9..stated + 0.04).contains(&share),
                "{from} and {to}: {share}"
            );
        }
        assert_eq!(Shift::between(&[1.0], &[2.0]), None);
    }

    #[test]
    fn intervals_cover_the_true_median_and_repeat() {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
        let mut covered = 0;
        for _ in 0..60 {
            let runs: Vec<f64> = (0..10).map(|_| rng.random::<f64>().powi(2)).collect();
            covered += usize::from(!Estimate::median(&runs).unwrap().excludes(0.25));
        }
        assert!(covered >= 52, "{covered} of 60");

        let runs: Vec<f64> = (0..31).map(f64::from).collect();
        let estimate = Estimate::median(&runs).unwrap();
        assert_eq!(
            (estimate.low, estimate.value, estimate.high),
            (9.0, 15.0, 21.0)
        );
    }

    #[test]
    fn the_exact_coverage_is_at_least_the_stated_confidence() {
        // Pascal's triangle, halved at each row: the chance that so many runs lie below the median.
        let mut chances = vec![1.0];
        for count in 1..=1100 {
            let padded = [&[0.0], &chances[..], &[0.0]].concat();
            chances = Vec::from_iter(padded.windows(2).map(|two| (two[0] + two[1]) / 2.0));
            let coverage = |low: usize, high: usize| chances[low + 1..=high].iter().sum::<f64>();
            if (2..=32).contains(&count) {
                let ranks = Vec::from_iter((0..count).map(|rank| rank as f64));
                let estimate = Estimate::median(&ranks).unwrap();
                let covered = coverage(estimate.low.ceil() as usize, estimate.high as usize);
                assert!(covered >= estimate.confidence(), "{covered} with {count}");
            }
            if count >= BOOTSTRAP_RUNS {
                let without = |outside| coverage(outside, count - 1 - outside);
                let outside = outside_exact_interval(count);
                assert!(without(outside) >= CONFIDENCE, "{count}");
                assert!(without(outside + 1) < CONFIDENCE, "{count}");
            }
        }
    }
}
