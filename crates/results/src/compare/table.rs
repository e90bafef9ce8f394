//! A comparison as text and as HTML.

use std::fmt;

use super::metric::Metric;
use super::{Comparison, Row};
use crate::format::{self, MISSING, Unit};
use crate::page::{Cell, Html, Table, Tone};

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
        self.cells[index].0.map_or(MISSING.to_owned(), |estimate| {
            self.metric.unit().format(estimate.value)
        })
    }

    pub(super) fn change(&self, index: usize) -> String {
        let (Some(baseline), Some(candidate)) = (self.cells[0].0, self.cells[index].0) else {
            return "not measured".to_owned();
        };
        let difference = candidate.value - baseline.value;
        match self.metric {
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
    fn remarks(&self) -> impl Iterator<Item = (&'static str, Tone, &String)> {
        let kinds = [
            ("Caution", Tone::Warning, &self.cautions),
            ("Not comparable", Tone::Bad, &self.obstacles),
            ("Regression", Tone::Bad, &self.regressions),
        ];
        (kinds.into_iter())
            .flat_map(|(kind, tone, texts)| texts.iter().map(move |text| (kind, tone, text)))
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
            let cell = |index: usize| match (index, row.cells[index].1) {
                (0, _) => row.value(0),
                (_, broke) => format!(
                    "{} ({}){}",
                    row.value(index),
                    row.change(index),
                    if broke { " !" } else { "" }
                ),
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
            writeln!(f, "{kind}: {}", printable(text))?;
        }
        Ok(())
    }
}

/// Text from a file must not steer the terminal, nor forge a line.
fn printable(text: &str) -> String {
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
            for (index, (estimate, broke)) in row.cells.iter().enumerate() {
                cells.push(Cell::estimate(*estimate, row.metric.unit()));
                cells.extend((index > 0).then(|| match broke {
                    false => Cell::number(row.change(index)),
                    true => Cell::number(row.change(index) + ", over the limit").tone(Tone::Bad),
                }));
            }
            table.row(cells);
        }
        let remarks = comparison.remarks();
        let notices =
            remarks.map(|(kind, tone, text)| Self::notice(tone, &format!("{kind}."), text));
        notices.chain([table.into()]).collect()
    }
}
