//! Tables of text and figures.

use askama::Template;

use super::{Html, Tone};
use crate::format::{MISSING, Unit};
use crate::stats::Estimate;

/// A table that scrolls sideways in a narrow window. Convert it to [`Html`] to place it.
#[derive(Clone, Debug, Template)]
#[template(path = "table.html")]
pub struct Table {
    headings: Vec<String>,
    rows: Vec<Vec<Cell>>,
}

impl Table {
    /// A table with these column headings.
    pub fn new(headings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            headings: headings.into_iter().map(Into::into).collect(),
            rows: Vec::new(),
        }
    }

    /// Appends a row. The last cell of a short row spans the remaining columns.
    pub fn row(&mut self, cells: impl IntoIterator<Item = Cell>) {
        self.rows.push(cells.into_iter().collect());
    }

    fn is_numeric(&self, column: &usize) -> bool {
        self.rows
            .iter()
            .any(|row| row.get(*column).is_some_and(|cell| cell.numeric))
    }
}

impl From<Table> for Html {
    fn from(table: Table) -> Self {
        Self::render(&table)
    }
}

/// One cell of a [`Table`].
#[derive(Clone, Debug, Default)]
pub struct Cell {
    text: String,
    note: String,
    numeric: bool,
    tone: Tone,
}

impl Cell {
    /// Words, aligned left.
    pub fn text(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            ..Self::default()
        }
    }

    /// A formatted figure, aligned right.
    pub fn number(text: impl Into<String>) -> Self {
        Self {
            numeric: true,
            ..Self::text(text)
        }
    }

    /// An estimate, with its interval underneath; a dash for `None`.
    pub fn estimate(estimate: Option<Estimate>, unit: Unit) -> Self {
        match estimate {
            None => Self::number(MISSING),
            Some(Estimate { value, runs: 1, .. }) => Self::number(unit.format(value)),
            Some(Estimate {
                value, low, high, ..
            }) => Self::number(unit.format(value)).note(format!(
                "{} to {}",
                unit.format(low),
                unit.format(high)
            )),
        }
    }

    /// Adds a second, quieter line.
    pub fn note(mut self, note: impl Into<String>) -> Self {
        self.note = note.into();
        self
    }

    /// Colours the cell. Let its text say the same, for readers who do not see the colour.
    pub fn tone(mut self, tone: Tone) -> Self {
        self.tone = tone;
        self
    }
}
