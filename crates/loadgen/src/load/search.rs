//! Which rate to try next in the search for the highest that passes.

use culvert_results::Search;

/// The search ends when a rate that failed is within this of one that passed.
const PRECISION: f64 = 1.05;

/// Doubles from `min` until a rate fails or `max` passes, then bisects. Coming from below
/// spares the target, whose backlog would otherwise spoil the next trial.
pub(super) fn next(search: &Search, [min, max]: [f64; 2]) -> Option<f64> {
    match (search.highest_rate, search.lowest_failed_rate) {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn trials(capacity: f64) -> Vec<f64> {
        let (mut search, mut tried) = (Search::default(), Vec::new());
        while let Some(rate) = next(&search, [100.0, 1000.0]) {
            tried.push(rate);
            match rate <= capacity {
                true => search.highest_rate = Some(rate),
                false => search.lowest_failed_rate = Some(rate),
            }
        }
        tried
    }

    #[test]
    fn the_search_closes_in_and_stays_in_its_range() {
        assert_eq!(trials(50.0), [100.0]);
        assert_eq!(
            trials(330.0),
            [100.0, 200.0, 400.0, 300.0, 350.0, 325.0, 338.0]
        );
        assert_eq!(trials(5000.0), [100.0, 200.0, 400.0, 800.0, 1000.0]);
    }
}
