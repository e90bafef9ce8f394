//! How much worse than the baseline a candidate may be.

use std::str::FromStr;

use super::metric::Metric;
use crate::{Figure, StreamRate, Timing, go, selector};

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
    /// How much worse than `baseline` a figure may be.
    pub(super) fn allowance(self, baseline: f64) -> f64 {
        let allowed = match self {
            Self::Relative(share) => share * baseline,
            Self::Absolute(amount) => amount,
        };
        // The margin keeps a loss of exactly the allowance from failing on rounding.
        allowed * (1.0 + 1e-9)
    }
}

/// The allowed regressions: `10%`, or a list such as `p99=10%,service.p50=200us,qps=5%,errors=1%`.
#[derive(Clone, Debug, PartialEq)]
pub struct Limits(Vec<Limit>);

#[derive(Clone, Debug, PartialEq)]
struct Limit {
    metric: Metric,
    tolerance: Tolerance,
    endpoint: Option<String>,
}

/// Text that is not a list of limits.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} is not a limit; write 10%, or a list such as p99=10%,service.p50=200us,qps=5%,errors=1%"
)]
pub struct LimitError(String);

impl Limits {
    /// All of `lists` as one, if there are any.
    pub fn join(lists: &[Self]) -> Option<Self> {
        let all = lists.iter().flat_map(|list| &list.0).cloned();
        (!lists.is_empty()).then(|| Self(all.collect()))
    }

    /// The endpoints that limits name, [`selector::EACH`] included.
    pub(super) fn endpoints(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|limit| limit.endpoint.as_deref())
    }

    /// The limits on `endpoint` or on the whole run, implied ones too, with plain percentiles on
    /// `figure`: the one that all the runs have.
    pub(super) fn on(&self, figure: Figure, endpoint: Option<&str>) -> Vec<(Metric, Tolerance)> {
        let applies = |limit: &&Limit| match limit.endpoint.as_deref() {
            Some(selector::EACH) => endpoint.is_some(),
            named => named == endpoint,
        };
        let mut limits = Vec::from_iter(self.0.iter().filter(applies).map(|it| match it.metric {
            Metric::Latency(Timing::Call(Figure::Schedule), percent) => {
                (Metric::Latency(Timing::Call(figure), percent), it.tolerance)
            }
            metric => (metric, it.tolerance),
        }));
        // An endpoint with a small share could fail without moving the errors of the whole run.
        if endpoint.is_some()
            && !limits.is_empty()
            && limits.iter().all(|own| own.0 != Metric::Errors)
        {
            limits.extend(
                self.on(figure, None)
                    .into_iter()
                    .filter(|it| it.0 == Metric::Errors),
            );
        }
        for (metric, rise) in [
            (Metric::Errors, DEFAULT_ERROR_RISE),
            (Metric::Dropped, DEFAULT_DROP_RISE),
        ] {
            if endpoint.is_none() && limits.iter().all(|own| own.0 != metric) {
                limits.push((metric, Tolerance::Absolute(rise)));
            }
        }
        limits
    }

    /// The limits on what a search found, which are those on the rate if there are any.
    pub(super) fn on_highest_rate(&self) -> Vec<(Metric, Tolerance)> {
        let given = (self.0.iter()).filter(|it| it.metric == Metric::Rate && it.endpoint.is_none());
        let mut limits = Vec::from_iter(given.map(|it| (Metric::HighestRate, it.tolerance)));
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
        for entry in selector::split_list(text) {
            let bad = || LimitError(entry.to_owned());
            let (before, endpoint, after) = selector::split_endpoint(entry).ok_or_else(bad)?;
            let plain = [before, after].concat();
            let (names, amount) = plain.split_once('=').unwrap_or(("p50 p99 qps", &plain));
            for name in names.trim().split(' ') {
                let (metric, tolerance) = limit(name, amount.trim())
                    .filter(|(metric, _)| *metric != Metric::Dropped || endpoint.is_none())
                    .ok_or_else(bad)?;
                limits.push(Limit {
                    metric,
                    tolerance,
                    endpoint: endpoint.map(str::to_owned),
                });
            }
        }
        Ok(Self(limits))
    }
}

fn limit(name: &str, amount: &str) -> Option<(Metric, Tolerance)> {
    let share = (amount.strip_suffix('%'))
        .and_then(|number| number.parse().ok())
        .filter(|percent: &f64| percent.is_finite() && *percent >= 0.0)
        .map(|percent| percent / 100.0);
    Some(match name {
        "errors" => (Metric::Errors, Tolerance::Absolute(share?)),
        "dropped" => (Metric::Dropped, Tolerance::Absolute(share?)),
        "qps" => (Metric::Rate, Tolerance::Relative(share?)),
        _ if let Some(rate) = StreamRate::named(name) => {
            (Metric::Stream(rate), Tolerance::Relative(share?))
        }
        _ => {
            let (timing, percent) = selector::time(name)?;
            let tolerance = match share {
                Some(share) => Tolerance::Relative(share),
                None => Tolerance::Absolute(go::parse_duration(amount).ok()?.as_secs_f64()),
            };
            (Metric::Latency(timing, percent?), tolerance)
        }
    })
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
