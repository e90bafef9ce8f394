//! What the spread of repeated runs says about a change.

use std::str::FromStr;

use super::limit::Tolerance;
use super::metric::Metric;
use crate::format::Unit;
use crate::stats::{Shift, median};

/// How a candidate's figure stands to a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Standing {
    Within,
    /// The interval reaches both sides of the limit, and the medians are on the good side.
    CloseWithin,
    CloseBeyond,
    /// The worst run lost more calls than is allowed, whatever the others did.
    WorstBeyond,
    Beyond,
    Unmeasured,
}

impl Standing {
    /// Neither list of runs is empty.
    pub(super) fn of(
        metric: Metric,
        tolerance: Tolerance,
        baseline: &[f64],
        candidate: &[f64],
    ) -> Self {
        // Where more is better, both sides change their sign.
        let sign = if metric.is_better_higher() { -1.0 } else { 1.0 };
        let allowed = Vec::from_iter(
            baseline
                .iter()
                .map(|&it| sign * it + tolerance.allowance(it)),
        );
        let measured = Vec::from_iter(candidate.iter().map(|it| sign * it));
        let is_beyond = median(&measured) > median(&allowed);
        let standing = match (Shift::between(&allowed, &measured), is_beyond) {
            (Some(shift), true) if shift.low <= 0.0 => Self::CloseBeyond,
            (Some(shift), false) if shift.high > 0.0 => Self::CloseWithin,
            (_, true) => Self::Beyond,
            (_, false) => Self::Within,
        };
        // A busy machine can slow one run, but an outage in one is no noise for a median to hide.
        match metric {
            Metric::Errors | Metric::Dropped if highest(&measured) > highest(&allowed) => {
                standing.max(Self::WorstBeyond)
            }
            _ => standing,
        }
    }

    pub(super) fn is_close(self) -> bool {
        matches!(self, Self::CloseWithin | Self::CloseBeyond)
    }

    pub(super) fn fails(self, too_close: TooClose) -> bool {
        self >= match too_close {
            TooClose::Fail => Self::CloseWithin,
            TooClose::Median => Self::CloseBeyond,
            TooClose::Pass => Self::WorstBeyond,
        }
    }
}

pub(super) fn highest(runs: &[f64]) -> f64 {
    runs.iter().copied().fold(f64::NEG_INFINITY, f64::max)
}

/// What a gate does with a figure that is too close to its limit to call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TooClose {
    /// The medians decide.
    #[default]
    Median,
    /// Only a figure that is shown to be within its limit passes.
    Fail,
    /// Only one that is shown to be beyond it fails.
    Pass,
}

impl FromStr for TooClose {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "median" => Ok(Self::Median),
            "fail" => Ok(Self::Fail),
            "pass" => Ok(Self::Pass),
            _ => Err("choose from median, fail, pass"),
        }
    }
}

/// Where the true change from the baseline is likely to lie.
#[derive(Clone, Debug)]
pub(super) struct Interval {
    /// Such as `-3.0% to +12.5%`.
    pub(super) text: String,
    pub(super) includes_no_change: bool,
}

impl Interval {
    /// `None` if each side is one run, or if all runs agree.
    pub(super) fn of(metric: Metric, baseline: &[f64], candidate: &[f64]) -> Option<Self> {
        let unit = metric.unit();
        let is_ratio = unit != Unit::Share && baseline.iter().chain(candidate).all(|&it| it > 0.0);
        let scale = |runs: &[f64]| {
            Vec::from_iter(runs.iter().map(|&it| if is_ratio { it.ln() } else { it }))
        };
        let Shift { low, high } = Shift::between(&scale(baseline), &scale(candidate))?;
        let show = |shift: f64| match unit {
            _ if is_ratio => format!("{:+.1}%", shift.exp_m1() * 100.0),
            Unit::Share => Unit::Count.signed(shift * 100.0),
            _ => unit.signed(shift),
        };
        (low != 0.0 || high != 0.0).then(|| Self {
            text: format!("{} to {}", show(low), show(high)),
            includes_no_change: (low..=high).contains(&0.0),
        })
    }
}
