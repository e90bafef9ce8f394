//! Which rate to try next in the search for the highest that holds.

use culvert_results::Search;

/// The search ends when a rate that failed is within this of one that passed.
const PRECISION: f64 = 1.05;
/// How many times `-t` a long trial lasts.
pub(super) const LONG: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Trial {
    pub(super) rate: f64,
    /// Only a long trial shows that a rate holds: a buffer or a burst allowance hides an overload
    /// from a short one.
    pub(super) is_long: bool,
}

pub(super) struct Searcher {
    range: [f64; 2],
    /// The rates that have passed only a short trial, lowest first.
    unconfirmed: Vec<f64>,
    confirming: bool,
    pub(super) found: Search,
}

impl Searcher {
    pub(super) fn new(range: [f64; 2]) -> Self {
        Self {
            range,
            unconfirmed: Vec::new(),
            confirming: false,
            found: Search::default(),
        }
    }

    /// Closes in with short trials. Then the rates that passed get long ones, from the highest
    /// down, until one holds. Long trials close any gap that this has opened.
    pub(super) fn next(&self) -> Option<Trial> {
        let short = |rate| Trial {
            rate,
            is_long: false,
        };
        let long = |rate| Trial {
            rate,
            is_long: true,
        };
        let candidate = self.unconfirmed.last().copied();
        match self.found.highest_rate {
            held @ Some(_) => self.above(held).map(long),
            None if self.confirming => candidate.map(long),
            None => self.above(candidate).map(short).or(candidate.map(long)),
        }
    }

    pub(super) fn record(&mut self, Trial { rate, is_long }: Trial, passed: bool) {
        self.confirming |= is_long;
        match (passed, is_long) {
            (true, false) => self.unconfirmed.push(rate),
            (true, true) => self.found.highest_rate = Some(rate),
            (false, _) => {
                self.found.lowest_failed_rate = Some(rate);
                self.unconfirmed.retain(|&lower| lower < rate);
            }
        }
    }

    /// Doubles from `min` until a rate fails or `max` passes, then bisects. Coming from below
    /// spares the target, whose backlog would otherwise spoil the next trial.
    fn above(&self, passed: Option<f64>) -> Option<f64> {
        let [min, max] = self.range;
        match (passed, self.found.lowest_failed_rate) {
            (None, None) => Some(min),
            (None, Some(_)) => None,
            (Some(passed), None) => (passed < max).then(|| max.min(2.0 * passed)),
            (Some(passed), Some(failed)) => {
                let middle = (passed + failed) / 2.0;
                let middle = if failed - passed >= 2.0 {
                    middle.round()
                } else {
                    middle
                };
                (failed > passed * PRECISION).then_some(middle)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The short trials, the long ones and the answer, for a target with a capacity in each.
    fn search(capacities: [f64; 2]) -> ([Vec<f64>; 2], Option<f64>) {
        let (mut searcher, mut tried) = (Searcher::new([100.0, 1000.0]), [vec![], vec![]]);
        while let Some(trial) = searcher.next() {
            let kind = usize::from(trial.is_long);
            tried[kind].push(trial.rate);
            searcher.record(trial, trial.rate <= capacities[kind]);
        }
        (tried, searcher.found.highest_rate)
    }

    #[test]
    fn the_search_closes_in_and_stays_in_its_range() {
        assert_eq!(search([50.0; 2]), ([vec![100.0], vec![]], None));
        let short = vec![100.0, 200.0, 400.0, 300.0, 350.0, 325.0, 338.0];
        assert_eq!(search([330.0; 2]), ([short, vec![325.0]], Some(325.0)));
        let short = vec![100.0, 200.0, 400.0, 800.0, 1000.0];
        assert_eq!(search([5000.0; 2]), ([short, vec![1000.0]], Some(1000.0)));
    }

    #[test]
    fn only_a_rate_that_passed_a_long_trial_is_reported() {
        let ([_, long], found) = search([330.0, 260.0]);
        assert_eq!(long, [325.0, 300.0, 200.0, 250.0, 275.0, 263.0, 257.0]);
        assert_eq!(found, Some(257.0));
        assert_eq!(search([330.0, 50.0]).1, None);
    }
}
