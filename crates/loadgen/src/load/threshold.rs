//! `-threshold`: limits on a run's figures, such as `p99<20ms`.

use std::str::FromStr;

use culvert_results::format::Unit;
use culvert_results::{Figure, Histogram, RunResult, Threshold, Verdict, go};

use super::counters::Counters;
use super::verdict::TOLERATED;

const FORMS: &str = "expected a rule such as p99<20ms, service.p50<1ms, mean<5ms, max<1s, \
                     errors<0.1%, dropped<1%, qps>990 or valid";

#[derive(Clone, Debug)]
pub(crate) struct Rule {
    text: String,
    measure: Measure,
    /// Whether `measured.partial_cmp(limit)` may be less, equal or greater.
    allowed: [bool; 3],
    limit: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Measure {
    /// In seconds: a percentile, or with `None`, the mean.
    Time(Figure, Option<f64>),
    /// In percent.
    Errors,
    Dropped,
    Rate,
    Valid,
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text: String = text.split_whitespace().collect();
        let comparison = if text == "valid" { "valid>0" } else { &text };
        let (name, rest) = comparison.split_at(comparison.find(['<', '>']).ok_or(FORMS)?);
        let (sign, limit) = rest.split_at(if rest[1..].starts_with('=') { 2 } else { 1 });
        let statistic = |name: &str| match name {
            "mean" | "avg" => Ok(None),
            "max" => Ok(Some(100.0)),
            _ => name
                .strip_prefix('p')
                .and_then(|number| number.parse().ok())
                .filter(|percentile| (0.0..=100.0).contains(percentile))
                .map(Some)
                .ok_or(FORMS),
        };
        let measure = match (name, name.strip_prefix("service.")) {
            ("valid", _) if text == "valid" => Measure::Valid,
            ("errors", _) => Measure::Errors,
            ("dropped", _) => Measure::Dropped,
            ("qps", _) => Measure::Rate,
            (_, Some(name)) => Measure::Time(Figure::Service, statistic(name)?),
            (_, None) => Measure::Time(Figure::Schedule, statistic(name)?),
        };
        let limit = match measure {
            Measure::Time(..) => go::parse_duration(limit)
                .map_err(|e| e.to_string())?
                .as_secs_f64(),
            Measure::Errors | Measure::Dropped if limit == "0" => 0.0,
            Measure::Errors | Measure::Dropped => {
                let number = limit
                    .strip_suffix('%')
                    .ok_or("expected a percentage, such as 0.1%")?;
                crate::cli::value::float(number)?
            }
            Measure::Rate | Measure::Valid => crate::cli::value::float(limit)?,
        };
        if sign == "<" && limit <= 0.0 {
            return Err(format!("nothing is below zero; write {name}<=0"));
        }
        let allowed = [
            sign.starts_with('<'),
            sign.ends_with('='),
            sign.starts_with('>'),
        ];
        Ok(Self {
            text,
            measure,
            allowed,
            limit,
        })
    }
}

pub(super) fn check_all(rules: &[Rule], counters: &Counters, verdict: &Verdict) -> Vec<Threshold> {
    let failing = has_too_many_failures(rules, counters);
    let check = |rule: &Rule| {
        let measured = rule.measure(counters, verdict, failing);
        let order = measured.and_then(|measured| measured.partial_cmp(&rule.limit));
        Threshold {
            rule: rule.text.clone(),
            measured,
            passed: order.is_some_and(|order| rule.allowed[(order as i8 + 1) as usize]),
        }
    };
    rules.iter().map(check).collect()
}

/// Whether over 1% of the calls failed, with no rule to say how many may.
pub(super) fn has_too_many_failures(rules: &[Rule], counters: &Counters) -> bool {
    let limits_errors = |rule: &Rule| rule.measure == Measure::Errors && rule.is_upper_limit();
    !rules.iter().any(limits_errors) && counters.share(|outcome| !outcome.is_success()) > TOLERATED
}

impl Rule {
    fn is_upper_limit(&self) -> bool {
        self.allowed[0]
    }

    /// `None`, which fails the rule, where the figure would flatter the target. So one that
    /// refuses calls at once does not pass for a fast one, nor does one whose stall kept the slow
    /// calls from being sent.
    fn measure(&self, counters: &Counters, verdict: &Verdict, failing: bool) -> Option<f64> {
        let percent = |part: u64, whole: u64| 100.0 * part as f64 / whole as f64;
        let (calls, errors) = (counters.calls(), counters.errors.count());
        match self.measure {
            _ if calls == 0 => None,
            Measure::Time(..) | Measure::Rate if failing || errors == calls => None,
            Measure::Time(Figure::Schedule, _) if counters.dropped_share() > TOLERATED => None,
            Measure::Time(figure, percentile) => {
                let seconds = |times: &Histogram| {
                    percentile.map_or(times.mean(), |p| times.percentile(p) as f64) / 1e9
                };
                // Fast failures must not help a rule, and slow ones must still count against it.
                let worse = if self.is_upper_limit() {
                    f64::max
                } else {
                    f64::min
                };
                Some(worse(
                    seconds(counters.all(figure)),
                    seconds(counters.successes(figure)),
                ))
            }
            Measure::Errors => Some(percent(errors, calls)),
            Measure::Dropped => {
                let dropped = counters.dropped.calls;
                Some(percent(dropped, calls.saturating_add(dropped)))
            }
            Measure::Rate => Some(counters.rate()),
            Measure::Valid => Some(f64::from(u8::from(verdict.valid))),
        }
    }

    /// A measured value in words, or why `result` has none.
    pub(super) fn describe(&self, measured: Option<f64>, result: &RunResult) -> String {
        let is_schedule = matches!(self.measure, Measure::Time(Figure::Schedule, _));
        match (self.measure, measured) {
            (_, None) => match (result.errors(), is_schedule && result.dropped > Some(0)) {
                _ if result.unfinished.is_some() => "the run is unfinished",
                (errors, _) if errors == result.calls() => "no call succeeded",
                (0, false) => "a step made no call",
                (0, true) => "over 1 percent of the calls were never sent",
                (_, false) => "over 1 percent of the calls failed; a rule on errors can allow more",
                (_, true) => "over 1 percent of the calls failed, or were never sent",
            }
            .into(),
            (Measure::Time(..), Some(value)) => Unit::Seconds.format(value),
            (Measure::Errors | Measure::Dropped, Some(value)) => {
                format!("{} percent", go::float_digits(value, 4))
            }
            (Measure::Rate, Some(value)) => format!("{value:.1} calls a second"),
            (Measure::Valid, Some(0.0)) => "not valid".into(),
            (Measure::Valid, Some(_)) => "valid".into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_parse() {
        for (text, measure, allowed, limit) in [
            (
                "p99.9 < 20ms",
                Measure::Time(Figure::Schedule, Some(99.9)),
                [true, false, false],
                0.02,
            ),
            (
                "service.mean<=1s",
                Measure::Time(Figure::Service, None),
                [true, true, false],
                1.0,
            ),
            ("errors<=0", Measure::Errors, [true, true, false], 0.0),
            ("dropped<0.5%", Measure::Dropped, [true, false, false], 0.5),
            ("qps>=990", Measure::Rate, [false, true, true], 990.0),
            ("valid", Measure::Valid, [false, false, true], 0.0),
        ] {
            let rule: Rule = text.parse().unwrap();
            assert_eq!(
                (rule.measure, rule.allowed, rule.limit),
                (measure, allowed, limit)
            );
        }
        for text in [
            "",
            "p99",
            "p99<",
            "p99<20",
            "p101<1s",
            "errors<1",
            "errors<0%",
            "x<1",
            "<é",
        ] {
            assert!(text.parse::<Rule>().is_err(), "{text}");
        }
    }
}
