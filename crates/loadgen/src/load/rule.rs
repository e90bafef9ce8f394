//! The rules of `-threshold`, such as `p99<20ms`, as they are written.

use std::str::FromStr;

use culvert_results::{StreamRate, Timing, go, selector};

use crate::cli::value;

const FORMS: &str = "expected a rule such as p99<20ms, service.p50<1ms, ttft.p99<500ms, mean<5ms, max<1s, \
                     'p99{name:search}<50ms', errors<0.1%, dropped<1%, qps>990 or valid";

/// The value of one flag: rules between commas.
#[derive(Clone, Debug)]
pub(crate) struct Rules(pub(super) Vec<Rule>);

#[derive(Clone, Debug)]
pub(super) struct Rule {
    pub(super) text: String,
    pub(super) measure: Measure,
    /// The name of the endpoint that it is on, or [`selector::EACH`].
    pub(super) endpoint: Option<String>,
    /// Whether `measured.partial_cmp(limit)` may be less, equal or greater.
    allowed: [bool; 3],
    limit: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Measure {
    /// In seconds: a percentile, or with `None`, the mean.
    Time(Timing, Option<f64>),
    /// In percent.
    Errors,
    Dropped,
    Rate,
    Stream(StreamRate),
    Valid,
}

impl Rule {
    pub(super) fn is_upper_limit(&self) -> bool {
        self.allowed[0]
    }

    /// A rate that is still low may yet be made up by the calls in flight.
    pub(super) fn can_break_early(&self) -> bool {
        self.is_upper_limit() || self.measure == Measure::Valid
    }

    pub(super) fn allows(&self, measured: f64) -> bool {
        let order = measured.partial_cmp(&self.limit);
        order.is_some_and(|order| self.allowed[(order as i8 + 1) as usize])
    }

    /// Whether it is on the endpoint called `name`, alone or among others.
    pub(super) fn names(&self, name: &str) -> bool {
        (self.endpoint.as_deref()).is_some_and(|own| own == name || own == selector::EACH)
    }
}

impl Rules {
    pub(crate) fn can_break_early(&self) -> bool {
        self.0.iter().any(Rule::can_break_early)
    }
}

impl FromStr for Rules {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rules = selector::split_list(text).map(str::parse);
        rules.collect::<Result<_, _>>().map(Self)
    }
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (before, endpoint, after) = selector::split_endpoint(text).ok_or(FORMS)?;
        let [before, after] = [before, after].map(|it| String::from_iter(it.split_whitespace()));
        let plain = [&*before, &after].concat();
        let comparison = if plain == "valid" { "valid>0" } else { &plain };
        let (name, rest) = comparison.split_at(comparison.find(['<', '>']).ok_or(FORMS)?);
        let (sign, limit) = rest.split_at(if rest[1..].starts_with('=') { 2 } else { 1 });
        let measure = match name {
            "valid" if plain == "valid" => Measure::Valid,
            "errors" => Measure::Errors,
            "dropped" => Measure::Dropped,
            "qps" => Measure::Rate,
            _ if let Some(rate) = StreamRate::named(name) => Measure::Stream(rate),
            _ => {
                let (timing, percentile) = selector::time(name).ok_or(FORMS)?;
                Measure::Time(timing, percentile)
            }
        };
        if endpoint.is_some() && matches!(measure, Measure::Valid | Measure::Dropped) {
            return Err(format!(
                "{name} is of the whole run, and not of an endpoint"
            ));
        }
        let limit = match measure {
            Measure::Time(..) => go::parse_duration(limit)
                .map_err(|e| e.to_string())?
                .as_secs_f64(),
            Measure::Errors | Measure::Dropped if limit == "0" => 0.0,
            Measure::Errors | Measure::Dropped => {
                let number = limit
                    .strip_suffix('%')
                    .ok_or("expected a percentage, such as 0.1%")?;
                value::float(number)?
            }
            Measure::Rate | Measure::Stream(_) | Measure::Valid => value::float(limit)?,
        };
        if sign == "<" && limit <= 0.0 {
            return Err(format!("nothing is below zero; write {name}<=0"));
        }
        Ok(Self {
            text: match endpoint {
                Some(endpoint) => format!("{before}{{name:{endpoint}}}{after}"),
                None => plain.clone(),
            },
            measure,
            endpoint: endpoint.map(str::to_owned),
            allowed: [
                sign.starts_with('<'),
                sign.ends_with('='),
                sign.starts_with('>'),
            ],
            limit,
        })
    }
}

#[cfg(test)]
mod tests {
    use culvert_results::Figure;

    use super::*;

    #[test]
    fn rules_parse() {
        for (text, measure, allowed, limit) in [
            (
                "p99.9 < 20ms",
                Measure::Time(Timing::Call(Figure::Schedule), Some(99.9)),
                [true, false, false],
                0.02,
            ),
            (
                "service.mean<=1s",
                Measure::Time(Timing::Call(Figure::Service), None),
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
            "p99{search}<1s",
            "valid{name:a}",
        ] {
            assert!(text.parse::<Rule>().is_err(), "{text}");
        }
    }
}
