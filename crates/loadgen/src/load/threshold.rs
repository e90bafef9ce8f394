//! `-threshold`: limits on a run's figures, such as `p99<20ms`.

use std::str::FromStr;

use culvert_results::format::Unit;
use culvert_results::{Threshold, Verdict, go};

use super::tally::Tally;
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
    Schedule(Option<f64>),
    Service(Option<f64>),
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
            (_, Some(name)) => Measure::Service(statistic(name)?),
            (_, None) => Measure::Schedule(statistic(name)?),
        };
        let limit = match measure {
            Measure::Schedule(_) | Measure::Service(_) => go::parse_duration(limit)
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

pub(super) fn check_all(rules: &[Rule], tally: &Tally, verdict: &Verdict) -> Vec<Threshold> {
    rules
        .iter()
        .map(|rule| rule.check(tally, verdict))
        .collect()
}

impl Rule {
    pub(super) fn limits_errors(&self) -> bool {
        self.measure == Measure::Errors
    }

    /// A rule fails where there is nothing to measure. So a target that refuses every
    /// connection at once does not pass for a fast one, nor does one whose stall kept the slow
    /// calls from being sent.
    fn check(&self, tally: &Tally, verdict: &Verdict) -> Threshold {
        let time = |histogram: &culvert_results::Histogram, percentile: Option<f64>| {
            let nanos = percentile.map_or(histogram.mean(), |p| histogram.percentile(p) as f64);
            tally.fastest_success.map(|_| nanos / 1e9)
        };
        let percent = |part: u64, whole: u64| 100.0 * part as f64 / whole as f64;
        let measured = match self.measure {
            _ if tally.calls() == 0 => None,
            Measure::Schedule(_) if tally.dropped_share() > TOLERATED => None,
            Measure::Schedule(percentile) => time(tally.schedule(), percentile),
            Measure::Service(percentile) => time(&tally.service, percentile),
            Measure::Errors => Some(percent(tally.errors.count(), tally.calls())),
            Measure::Dropped => Some(percent(
                tally.dropped,
                tally.calls().saturating_add(tally.dropped),
            )),
            Measure::Rate => Some(tally.rate()),
            Measure::Valid => Some(f64::from(u8::from(verdict.valid))),
        };
        let order = measured.and_then(|measured| measured.partial_cmp(&self.limit));
        Threshold {
            rule: self.text.clone(),
            measured,
            passed: order.is_some_and(|order| self.allowed[(order as i8 + 1) as usize]),
        }
    }

    /// A measured value in words.
    pub(super) fn describe(&self, measured: Option<f64>) -> String {
        match (self.measure, measured) {
            (Measure::Schedule(_), None) => {
                "no call succeeded, or too many were never sent to tell".into()
            }
            (_, None) => "no call succeeded".into(),
            (Measure::Schedule(_) | Measure::Service(_), Some(value)) => {
                Unit::Seconds.format(value)
            }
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
                Measure::Schedule(Some(99.9)),
                [true, false, false],
                0.02,
            ),
            (
                "service.mean<=1s",
                Measure::Service(None),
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
