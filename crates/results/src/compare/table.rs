//! A comparison as text and as HTML.

use std::fmt;

use super::metric::Metric;
use super::noise::Standing;
use super::{Comparison, Row};
use crate::format::{self, MISSING, Unit};
use crate::page::{Cell, Html, Table, Tone};
use crate::stats::Shift;

impl Row {
    pub(super) fn name(&self) -> String {
        let endpoint = self
            .scope
            .endpoint
            .iter()
            .map(|name| format!(" for {name}"));
        let rate = self.scope.rate.map(|rate| format!(" at {rate}/s"));
        self.metric.name() + &String::from_iter(endpoint.chain(rate))
    }

    pub(super) fn value(&self, index: usize) -> String {
        self.cells[index]
            .estimate
            .map_or(MISSING.to_owned(), |estimate| {
                self.metric.unit().format(estimate.value)
            })
    }

    pub(super) fn change_and_interval(&self, index: usize) -> String {
        let interval = self.cells[index]
            .interval
            .iter()
            .map(|it| format!(", {}", it.text));
        self.change(index) + &String::from_iter(interval)
    }

    fn change(&self, index: usize) -> String {
        let (Some(baseline), Some(candidate)) =
            (self.cells[0].estimate, self.cells[index].estimate)
        else {
            return "not measured".to_owned();
        };
        let difference = candidate.value - baseline.value;
        match self.metric {
            _ if self.cells[index].standing == Some(Standing::WorstBeyond) => {
                "worse in a run".to_owned()
            }
            _ if difference == 0.0 => "same".to_owned(),
            Metric::Errors | Metric::Dropped => {
                format!("{} points", Unit::Count.signed(difference * 100.0))
            }
            _ if baseline.value == 0.0 => self.metric.unit().signed(difference),
            _ if candidate.value >= baseline.value * 10.0 => {
                format!("{}×", format::number(candidate.value / baseline.value))
            }
            _ => format!("{:+.1}%", difference / baseline.value * 100.0),
        }
    }
}

impl Comparison {
    /// The sentences that go with the table, each with its heading.
    pub(super) fn remarks(&self) -> impl Iterator<Item = (&'static str, Tone, String)> {
        let kinds = [
            ("Caution", Tone::Warning, &self.cautions),
            ("Not comparable", Tone::Bad, &self.obstacles),
            ("Too close to call", Tone::Warning, &self.close_calls),
            ("Regression", Tone::Bad, &self.regressions),
        ];
        (kinds.into_iter())
            .flat_map(|(kind, tone, texts)| {
                texts.iter().map(move |text| (kind, tone, text.clone()))
            })
            .chain(self.noise().map(|text| ("Noise", Tone::Plain, text)))
    }

    fn noise(&self) -> Option<String> {
        let (&baseline, candidates) = self.runs.split_first()?;
        let repeated = candidates.iter().filter(|&&runs| runs + baseline > 2);
        Some(match repeated.map(|&runs| Shift::confidence(baseline, runs)).reduce(f64::min) {
            Some(level @ ..0.95) => format!(
                "The intervals have {:.0}% confidence. Four runs on each side give 95%.",
                level * 100.0
            ),
            Some(_) => "The intervals have 95% confidence.".into(),
            None => "One run on each side cannot tell a change from noise. Give a directory of runs for each.".into(),
        })
    }

    /// Whether the interval includes the limit, or without a gate, includes no change.
    fn is_too_close(&self, row: &Row, side: usize) -> bool {
        let cell = &row.cells[side];
        match self.too_close {
            Some(_) => cell.standing.is_some_and(Standing::is_close),
            None => cell
                .interval
                .as_ref()
                .is_some_and(|it| it.includes_no_change),
        }
    }

    /// A figure and its change.
    pub(super) fn cell(&self, row: &Row, side: usize) -> String {
        let close = if self.is_too_close(row, side) {
            ", too close to call"
        } else {
            ""
        };
        match side {
            0 => row.value(0),
            _ => format!(
                "{} ({}{close})",
                row.value(side),
                row.change_and_interval(side)
            ),
        }
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = vec![
            [String::new()]
                .into_iter()
                .chain(self.names.iter().cloned())
                .collect::<Vec<_>>(),
        ];
        for row in &self.rows {
            let cell = |side| {
                self.cell(row, side)
                    + if side > 0 && self.fails(row, side) {
                        " !"
                    } else {
                        ""
                    }
            };
            lines.push(
                [row.name()]
                    .into_iter()
                    .chain((0..row.cells.len()).map(cell))
                    .collect(),
            );
        }
        let width = |column: usize| {
            lines
                .iter()
                .map(|line| line[column].chars().count())
                .max()
                .unwrap_or(0)
        };
        let widths = Vec::from_iter((0..lines[0].len()).map(width));
        for line in &lines {
            let padded = line.iter().enumerate().map(|(column, cell)| {
                format!("{cell:width$}", width = widths[column].min(200) + 3)
            });
            writeln!(f, "{}", printable(padded.collect::<String>().trim_end()))?;
        }
        for (kind, _, text) in self.remarks() {
            writeln!(f, "{kind}: {}", printable(&text))?;
        }
        Ok(())
    }
}

/// Text from a file must not steer the terminal, nor forge a line.
pub(super) fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

impl From<&Comparison> for Html {
    fn from(comparison: &Comparison) -> Self {
        let mut headings = vec!["Figure"];
        for (index, name) in comparison.names.iter().enumerate() {
            headings.push(name);
            headings.extend((index > 0).then_some("Change"));
        }
        let mut table = Table::new(headings);
        for row in &comparison.rows {
            let mut cells = vec![Cell::text(row.name())];
            for (side, entry) in row.cells.iter().enumerate() {
                cells.push(Cell::estimate(entry.estimate, row.metric.unit()));
                let (words, tone) = match (
                    comparison.is_too_close(row, side),
                    comparison.fails(row, side),
                ) {
                    (true, true) => (", too close to call", Tone::Bad),
                    (true, false) => (", too close to call", Tone::Warning),
                    (false, true) => (", over the limit", Tone::Bad),
                    (false, false) => ("", Tone::Plain),
                };
                let interval = entry.interval.as_ref().map_or("", |it| &it.text);
                cells.extend((side > 0).then(|| {
                    Cell::number(row.change(side) + words)
                        .note(interval)
                        .tone(tone)
                }));
            }
            table.row(cells);
        }
        let remarks = comparison.remarks();
        let notices =
            remarks.map(|(kind, tone, text)| Self::notice(tone, &format!("{kind}."), &text));
        notices.chain([table.into()]).collect()
    }
}
