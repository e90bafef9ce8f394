//! Which target each call goes to.

use std::sync::atomic::{AtomicU64, Ordering};

/// Takes targets in turn, each as often as its weight says, on all threads together.
///
/// The weights are laid end to end around a circle, which is walked in steps of about 0.618 of
/// it. A round visits every point once, so shares are exact, and no target comes in a burst.
#[derive(Debug)]
pub(crate) struct Order {
    /// Where each target's arc ends.
    ends: Vec<u64>,
    step: u64,
    calls: AtomicU64,
}

impl Order {
    /// There is at least one weight, and none is 0.
    pub(crate) fn new(weights: &[u64]) -> Self {
        let unit = weights.iter().copied().fold(0, gcd);
        let ends = Vec::from_iter(weights.iter().scan(0, |end, weight| {
            *end += weight / unit;
            Some(*end)
        }));
        let round = ends[ends.len() - 1];
        let golden = (round as f64 * 0.618_033_988_749_895) as u64;
        let step = match round == ends.len() as u64 {
            // Equal weights keep the order of the file.
            true => None,
            false => (golden..round).find(|&step| gcd(step, round) == 1),
        };
        Self {
            ends,
            step: step.unwrap_or(1),
            calls: AtomicU64::new(0),
        }
    }

    #[inline]
    pub(crate) fn next(&self) -> usize {
        let &[_, .., round] = &self.ends[..] else {
            return 0;
        };
        let call = self.calls.fetch_add(1, Ordering::Relaxed);
        let point = (u128::from(call) * u128::from(self.step) % u128::from(round)) as u64;
        self.ends.partition_point(|&end| end <= point)
    }
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(weights: &[u64], calls: usize) -> Vec<u64> {
        let (order, mut counts) = (Order::new(weights), vec![0; weights.len()]);
        (0..calls).for_each(|_| counts[order.next()] += 1);
        counts
    }

    #[test]
    fn shares_are_exact_in_a_round_and_close_in_a_part_of_one() {
        assert_eq!(counts(&[5, 5, 5], 4), [2, 1, 1]);
        assert_eq!(counts(&[7000, 2000, 1000], 20), [14, 4, 2]);
        let early = counts(&[700_001, 200_000, 100_000], 100);
        assert!(
            early
                .iter()
                .zip([70, 20, 10])
                .all(|(made, due)| made.abs_diff(due) <= 2)
        );
    }
}
