//! Checking a run's figures against the rules of `-threshold`.

use std::borrow::Cow;

use anyhow::{bail, ensure};
use culvert_results::format::Unit;
use culvert_results::{Endpoint, Histogram, RunResult, StreamRate, Threshold, Timing, Verdict, go};

use super::counters::Counters;
use super::rule::{Measure, Rule};
use super::verdict::TOLERATED;
use crate::client::Target;
use crate::clock;

/// Refuses a rule on something that the run will not measure.
pub(super) fn check_measurable(rules: &[Rule], target: &Target) -> anyhow::Result<()> {
    let endpoints = target.endpoints();
    for rule in rules {
        let text = &rule.text;
        if rule.endpoint.is_some() && !endpoints.iter().any(|it| rule.names(&it.name)) {
            ensure!(
                !endpoints.is_empty(),
                "-threshold {text} names an endpoint, and needs -targets"
            );
            let names = Vec::from_iter(endpoints.iter().take(20).map(|it| &it.name));
            bail!("-threshold {text} names no endpoint; there are {names:?}");
        }
        let needed = match rule.measure {
            Measure::Time(timing, _) => Some(timing),
            Measure::Stream(StreamRate::Tokens) => Some(Timing::PerToken),
            Measure::Stream(_) => Some(Timing::FirstEvent),
            _ => None,
        };
        if let Some(timing) = needed {
            ensure!(
                target.measures(timing),
                "-threshold {text} cannot be checked, since this kind of call has no {}",
                timing.name()
            );
        }
    }
    Ok(())
}

/// The rules of a run, and the endpoints that they may name.
#[derive(Clone, Copy)]
pub(super) struct Judge<'a> {
    pub(super) rules: &'a [Rule],
    pub(super) endpoints: &'a [Endpoint],
}

impl Judge<'_> {
    pub(super) fn check_all(self, counters: &Counters, verdict: &Verdict) -> Vec<Threshold> {
        let check = |rule: &Rule| {
            let measured = match &rule.endpoint {
                None => self.measure(rule, None, counters, verdict),
                Some(_) => {
                    let named = (0..self.endpoints.len())
                        .filter(|&it| rule.names(&self.endpoints[it].name));
                    let each =
                        named.map(|number| self.measure(rule, Some(number), counters, verdict));
                    let each: Option<Vec<_>> = each.collect();
                    each.and_then(|each| each.into_iter().reduce(worse(rule)))
                }
            };
            Threshold {
                rule: rule.text.clone(),
                measured,
                passed: measured.is_some_and(|measured| rule.allows(measured)),
            }
        };
        self.rules.iter().map(check).collect()
    }

    /// A rule that the calls so far break. One that merely has no figure yet is not broken.
    pub(super) fn broken_so_far(self, counters: &Counters, verdict: &Verdict) -> Option<String> {
        let is_failing = |rule: &Rule| match rule.endpoint {
            None => self.has_too_many_failures(counters, None),
            Some(_) => (0..self.endpoints.len()).any(|it| {
                rule.names(&self.endpoints[it].name)
                    && self.has_too_many_failures(counters, Some(it))
            }),
        };
        let is_broken = |(rule, threshold): &(&Rule, Threshold)| match threshold.measured {
            _ if threshold.passed || !rule.can_break_early() => false,
            Some(_) => true,
            None => is_failing(rule) || counters.dropped_share() > TOLERATED,
        };
        let mut checked = self.rules.iter().zip(self.check_all(counters, verdict));
        checked.find(is_broken).map(|(_, threshold)| threshold.rule)
    }

    /// Whether over 1% of the calls of `endpoint`, or of the run, failed with no rule to say how
    /// many may.
    pub(super) fn has_too_many_failures(
        self,
        counters: &Counters,
        endpoint: Option<usize>,
    ) -> bool {
        let limits = || {
            (self.rules.iter()).filter(|it| it.measure == Measure::Errors && it.is_upper_limit())
        };
        if limits().any(|rule| rule.endpoint.is_none()) {
            return false;
        }
        let (mut calls, mut errors) = counters.calls_and_errors(endpoint);
        for (number, it) in self.endpoints.iter().enumerate() {
            if endpoint.is_none_or(|own| own == number) && limits().any(|rule| rule.names(&it.name))
            {
                let allowed = counters.calls_and_errors(Some(number));
                (calls, errors) = (calls - allowed.0, errors - allowed.1);
            }
        }
        errors as f64 / calls.max(1) as f64 > TOLERATED
    }

    /// `None`, which fails the rule, where the figure would flatter the target. So one that
    /// refuses calls at once does not pass for a fast one, nor does one whose stall kept the slow
    /// calls from being sent.
    fn measure(
        self,
        rule: &Rule,
        endpoint: Option<usize>,
        counters: &Counters,
        verdict: &Verdict,
    ) -> Option<f64> {
        let percent = |part: u64, whole: u64| 100.0 * part as f64 / whole as f64;
        let (calls, errors) = counters.calls_and_errors(endpoint);
        let is_failing = || errors == calls || self.has_too_many_failures(counters, endpoint);
        let streams = counters.tally(endpoint).streams;
        match rule.measure {
            _ if calls == 0 => None,
            Measure::Time(..) | Measure::Rate | Measure::Stream(_) if is_failing() => None,
            Measure::Time(Timing::Call(_), _) if streams.hides_latency(calls) => None,
            Measure::Stream(rate) => rate.of(&streams.over(counters.load_time())),
            Measure::Time(timing, _)
                if timing.is_from_schedule() && counters.dropped_share() > TOLERATED =>
            {
                None
            }
            Measure::Time(timing, percentile) => {
                let seconds = |times: &Histogram| {
                    let nanos = percentile.map_or(times.mean(), |p| times.percentile(p) as f64);
                    (times.count() > 0).then_some(nanos / 1e9)
                };
                let (all, successes) = times(counters, endpoint, timing);
                // Fast failures must not help a rule, and slow ones must still count against it.
                Some(worse(rule)(
                    seconds(&all)?,
                    seconds(successes.as_ref().unwrap_or(&all))?,
                ))
            }
            Measure::Errors => Some(percent(errors, calls)),
            Measure::Dropped => {
                let dropped = counters.dropped.calls;
                Some(percent(dropped, calls.saturating_add(dropped)))
            }
            Measure::Rate => Some(calls as f64 / clock::seconds(counters.load_time())),
            Measure::Valid => (counters.calls() > 0).then(|| f64::from(u8::from(verdict.valid))),
        }
    }
}

/// The times of all calls, and of the successes if those may be others.
fn times(
    counters: &Counters,
    endpoint: Option<usize>,
    timing: Timing,
) -> (Cow<'_, Histogram>, Option<Cow<'_, Histogram>>) {
    if let (None, Timing::Call(figure)) = (endpoint, timing) {
        let successes = Cow::Borrowed(counters.successes(figure));
        return (Cow::Borrowed(counters.all(figure)), Some(successes));
    }
    let (all, successes) = counters.tally(endpoint).times(timing);
    (Cow::Owned(all), successes.map(Cow::Owned))
}

fn worse(rule: &Rule) -> fn(f64, f64) -> f64 {
    if rule.is_upper_limit() {
        f64::max
    } else {
        f64::min
    }
}

/// A measured value in words, or why `result` has none.
pub(super) fn describe(rule: &Rule, measured: Option<f64>, result: &RunResult) -> String {
    match (rule.measure, measured) {
        (_, None) => why_unmeasured(rule, result).into(),
        (Measure::Time(..), Some(value)) => Unit::Seconds.format(value),
        (Measure::Errors | Measure::Dropped, Some(value)) => {
            format!("{} percent", go::float_digits(value, 4))
        }
        (Measure::Rate, Some(value)) => format!("{value:.1} calls a second"),
        (Measure::Stream(_), Some(value)) => format!("{value:.1} a second"),
        (Measure::Valid, Some(0.0)) => "not valid".into(),
        (Measure::Valid, Some(_)) => "valid".into(),
    }
}

fn why_unmeasured(rule: &Rule, result: &RunResult) -> &'static str {
    let is_schedule = matches!(rule.measure, Measure::Time(timing, _) if timing.is_from_schedule());
    let named = || result.endpoints.iter().filter(|it| rule.names(&it.name));
    let (calls, errors) = match rule.endpoint {
        None => (result.calls(), result.errors()),
        Some(_) => (
            named().map(|it| it.calls).sum(),
            named().map(|it| it.errors).sum(),
        ),
    };
    match (errors, is_schedule && result.dropped > Some(0)) {
        _ if result.unfinished.is_some() => "the run is unfinished",
        _ if named().any(|it| it.calls == 0) => "an endpoint got no call",
        _ if matches!(rule.measure, Measure::Time(Timing::Call(_), _))
            && result.streams.is_some_and(|it| it.cut > 0) =>
        {
            "streams were cut at the end of the run, so their whole time is not known"
        }
        _ if errors == calls => "no call succeeded",
        (0, false) if result.steps.is_empty() => "no call had that figure",
        (0, false) => "a step made no call with that figure",
        (0, true) => "over 1 percent of the calls were never sent",
        (_, false) => "over 1 percent of the calls failed; a rule on errors can allow more",
        (_, true) => "over 1 percent of the calls failed, or were never sent",
    }
}
