//! The tables, in a form that both the terminal and the page can draw.

use culvert_results::format::{MISSING, Unit};
use culvert_results::page::Tone;
use culvert_results::stats::Estimate;

use crate::results::{Results, Row, Verdict, is_tie};
use crate::study::{Figure, Goal, Measure, Trial};

pub(super) struct Table {
    pub(super) headings: Vec<String>,
    pub(super) rows: Vec<Vec<Cell>>,
}

#[derive(Default)]
pub(super) struct Cell {
    pub(super) text: String,
    /// A second line.
    pub(super) note: String,
    pub(super) is_number: bool,
    pub(super) tone: Tone,
}

impl Cell {
    pub(super) fn text(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            ..Self::default()
        }
    }

    pub(super) fn number(text: impl Into<String>, note: impl Into<String>) -> Self {
        Self {
            note: note.into(),
            is_number: true,
            ..Self::text(text)
        }
    }
}

/// A comparison's ratio and its verdict.
pub(super) fn judged(results: &Results, row: &Row) -> [Cell; 2] {
    match &row.outcome {
        Ok((ratio, verdict)) => {
            let ties = row.goal.is_some() && is_tie(*ratio, 1.0);
            let verdict = Cell {
                note: String::from(if ties { "the two tie" } else { "" }),
                tone: tone(*verdict),
                ..Cell::text(verdict.words())
            };
            let mut ratio = estimate(results, *ratio, Unit::Ratio);
            ratio.text.insert_str(0, results.ratio_sign(row));
            [ratio, verdict]
        }
        Err(reason) => [Cell::number(MISSING, ""), Cell::text(short_reason(reason))],
    }
}

/// Such as "≥1.5×" or "≤2× or +10 ms".
pub(super) fn must(row: &Row, goal: Goal) -> String {
    let slack = (goal.slack).map(|slack| format!(" or +{}", Unit::Seconds.brief(slack)));
    let (sign, slack) = (row.figure.metric.bound(), slack.unwrap_or_default());
    format!("{sign}{}×{slack}", goal.must)
}

/// The confidence of an interval over this many rounds, such as "95%".
pub(super) fn confidence(runs: usize) -> Option<String> {
    let estimate = Estimate {
        runs,
        ..Estimate::point(0.0)
    };
    (runs > 1).then(|| format!("{:.0}%", estimate.confidence() * 100.0))
}

pub(super) fn value(results: &Results, measure: &Measure, figure: &Figure, trial: &Trial) -> Cell {
    let unit = figure.metric.unit();
    match results.estimate(measure, figure, trial.id) {
        Ok(own) if figure.baseline == Some(trial.id) => {
            Cell::number(MISSING, format!("base {}", unit.format(own.value)))
        }
        Ok(added) if figure.baseline.is_some() && is_tie(added, 0.0) => Cell {
            text: format!("{} tie", unit.format(added.value)),
            ..estimate(results, added, unit)
        },
        Ok(least) if results.is_lower_bound(measure, figure, trial.id) => Cell {
            text: format!("≥{}", unit.format(least.value)),
            ..estimate(results, least, unit)
        },
        Ok(figure) => estimate(results, figure, unit),
        Err(reason) if figure.applies_to(trial) => Cell::number(MISSING, short_reason(&reason)),
        Err(_) => Cell::number(MISSING, ""),
    }
}

/// An estimate over its interval, and over its number of rounds if that is not the study's.
pub(super) fn estimate(results: &Results, estimate: Estimate, unit: Unit) -> Cell {
    let mut notes = Vec::new();
    if estimate.runs > 1 {
        notes.push(interval(estimate, unit));
    }
    if estimate.runs != results.study.rounds as usize {
        notes.push(format!("n={}", estimate.runs));
    }
    Cell::number(unit.format(estimate.value), notes.join(", "))
}

/// Such as "180–220 µs", with the unit once where both ends share it.
fn interval(estimate: Estimate, unit: Unit) -> String {
    let [low, high] = [estimate.low, estimate.high].map(|end| unit.format(end));
    let suffix = high.trim_start_matches(|c: char| c.is_ascii_digit() || "-.,".contains(c));
    let number = low
        .strip_suffix(suffix)
        .filter(|rest| rest.ends_with(|c: char| c.is_ascii_digit()));
    let dash = if estimate.low < 0.0 || number.is_none() {
        " to "
    } else {
        "–"
    };
    format!("{}{dash}{high}", number.unwrap_or(&low))
}

pub(super) fn tone(verdict: Verdict) -> Tone {
    match verdict {
        Verdict::AimMet | Verdict::MustMet | Verdict::Better => Tone::Good,
        Verdict::NearMust | Verdict::Worse => Tone::Warning,
        Verdict::MustMissed => Tone::Bad,
        Verdict::Tie | Verdict::TooFewRounds => Tone::Plain,
    }
}

/// The few words that begin the reason why a figure is missing.
pub(super) fn short_reason(reason: &str) -> &str {
    reason.split(':').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_name_a_shared_unit_once() {
        for (ends, unit, expected) in [
            ([180e-6, 220e-6], Unit::Seconds, "180–220 µs"),
            ([-18e-6, 220e-6], Unit::Seconds, "-18.0 to 220 µs"),
            ([0.9, 1.2], Unit::Seconds, "900 ms to 1.20 s"),
            ([9000.0, 12000.0], Unit::PerSecond, "9,000–12,000/s"),
        ] {
            assert_eq!(interval(Estimate::median(&ends).unwrap(), unit), expected);
        }
    }
}
