//! How much worse than the baseline a candidate may be.

use std::str::FromStr;

use super::metric::Metric;
use crate::{Figure, go};

/// A candidate that fails fast has fine latencies, so errors are limited even when nobody asks.
const DEFAULT_ERROR_RISE: f64 = 0.001;
/// So has one whose stall kept the slow calls from being sent.
const DEFAULT_DROP_RISE: f64 = 0.01;
/// So has a search that settled on a lower rate. This is twice the precision of a search.
const DEFAULT_CAPACITY_LOSS: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Tolerance {
    /// A share of the baseline.
    Relative(f64),
    /// In the metric's own unit.
    Absolute(f64),
}

impl Tolerance {
    pub(super) fn is_exceeded(self, metric: Metric, baseline: f64, candidate: f64) -> bool {
        let loss = if matches!(metric, Metric::Rate | Metric::HighestRate) {
            baseline - candidate
        } else {
            candidate - baseline
        };
        let allowed = match self {
            Self::Relative(share) => share * baseline,
            Self::Absolute(amount) => amount,
        };
        // The margin keeps a loss of exactly the allowance from failing on rounding.
        loss > allowed * (1.0 + 1e-9)
    }
}

/// The allowed regressions: `10%`, or a list such as `p99=10%,service.p50=200us,qps=5%,errors=1%`.
#[derive(Clone, Debug, PartialEq)]
pub struct Limits(Vec<(Metric, Tolerance)>);

/// Text that is not a list of limits.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} is not a limit; write 10%, or a list such as p99=10%,service.p50=200us,qps=5%,errors=1%"
)]
pub struct LimitError(String);

impl Limits {
    /// All of `lists` as one, if there are any.
    pub fn join(lists: &[Self]) -> Option<Self> {
        let all = lists.iter().flat_map(|list| &list.0).copied();
        (!lists.is_empty()).then(|| Self(all.collect()))
    }

    /// The limits, implied ones too, with plain percentiles on `figure`: the one that all the
    /// runs have.
    pub(super) fn on(&self, figure: Figure) -> impl Iterator<Item = (Metric, Tolerance)> {
        let given = self.0.iter().map(move |&(metric, tolerance)| match metric {
            Metric::Latency(Figure::Schedule, percent) => {
                (Metric::Latency(figure, percent), tolerance)
            }
            _ => (metric, tolerance),
        });
        let implied = [
            (Metric::Errors, Tolerance::Absolute(DEFAULT_ERROR_RISE)),
            (Metric::Dropped, Tolerance::Absolute(DEFAULT_DROP_RISE)),
        ];
        let is_open = |limit: &(Metric, _)| self.0.iter().all(|own| own.0 != limit.0);
        given.chain(implied.into_iter().filter(is_open))
    }

    /// The limits on what a search found, which are those on the rate if there are any.
    pub(super) fn on_highest_rate(&self) -> Vec<(Metric, Tolerance)> {
        let given = self.0.iter().filter(|limit| limit.0 == Metric::Rate);
        let mut limits = Vec::from_iter(given.map(|limit| (Metric::HighestRate, limit.1)));
        if limits.is_empty() {
            limits.push((
                Metric::HighestRate,
                Tolerance::Relative(DEFAULT_CAPACITY_LOSS),
            ));
        }
        limits
    }
}

impl FromStr for Limits {
    type Err = LimitError;

    fn from_str(text: &str) -> Result<Self, LimitError> {
        let mut limits = Vec::new();
        for entry in text.split(',').map(str::trim) {
            let (names, amount) = entry.split_once('=').unwrap_or(("p50 p99 qps", entry));
            for name in names.trim().split(' ') {
                limits
                    .push(limit(name, amount.trim()).ok_or_else(|| LimitError(entry.to_owned()))?);
            }
        }
        Ok(Self(limits))
    }
}

fn limit(name: &str, amount: &str) -> Option<(Metric, Tolerance)> {
    let number = |text: &str| {
        text.parse()
            .ok()
            .filter(|value: &f64| value.is_finite() && *value >= 0.0)
    };
    let share = amount
        .strip_suffix('%')
        .and_then(number)
        .map(|percent| percent / 100.0);
    let (figure, percentile) = name
        .strip_prefix("service.")
        .map_or((Figure::Schedule, name), |rest| (Figure::Service, rest));
    let metric = match (name, percentile) {
        ("errors", _) => return Some((Metric::Errors, Tolerance::Absolute(share?))),
        ("dropped", _) => return Some((Metric::Dropped, Tolerance::Absolute(share?))),
        ("qps", _) => return Some((Metric::Rate, Tolerance::Relative(share?))),
        (_, "max") => Metric::Latency(figure, 100.0),
        _ => Metric::Latency(
            figure,
            number(percentile.strip_prefix('p')?).filter(|percent| *percent <= 100.0)?,
        ),
    };
    let time = || {
        Some(Tolerance::Absolute(
            go::parse_duration(amount).ok()?.as_secs_f64(),
        ))
    };
    Some((metric, share.map(Tolerance::Relative).or_else(time)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_percentage_limits_latency_and_rate() {
        assert_eq!("10%".parse::<Limits>(), "p50=10%, p99=10%, qps=10%".parse());
        for bad in [
            "", "10", "p99", "p999=1%", "p99=5", "p99=-1%", "p99=NaN%", "qps=1ms", "mean=1%", "=1%",
        ] {
            assert!(bad.parse::<Limits>().is_err(), "{bad}");
        }
    }
}
