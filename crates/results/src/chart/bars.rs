//! Horizontal bars from zero, with confidence intervals.

use askama::Template;

use super::COLOURS;
use super::axis::Axis;
use crate::format::Unit;
use crate::page::Html;
use crate::stats::Estimate;

/// One row of a [`BarChart`].
#[derive(Clone, Debug)]
pub struct Bar {
    label: String,
    figure: Result<Estimate, String>,
    colour: Option<usize>,
}

impl Bar {
    /// A bar to the estimate's value, with a whisker over its interval if it has one.
    pub fn new(label: impl Into<String>, estimate: Estimate) -> Self {
        Self {
            label: label.into(),
            figure: Ok(estimate),
            colour: None,
        }
    }

    /// A row that shows `reason` in place of a bar.
    pub fn missing(label: impl Into<String>, reason: impl Into<String>) -> Self {
        Self {
            label: label.into(),
            figure: Err(reason.into()),
            colour: None,
        }
    }

    /// Fixes the colour, as [`Series::colour`](super::Series::colour) does.
    pub fn colour(mut self, index: usize) -> Self {
        self.colour = Some(index);
        self
    }
}

/// Labelled bars on one scale. Convert it to [`Html`] to draw it.
#[derive(Clone, Debug)]
pub struct BarChart {
    title: String,
    note: String,
    unit: Unit,
    bars: Vec<Bar>,
    marks: Vec<(f64, String)>,
}

impl BarChart {
    /// A chart of figures in `unit`.
    pub fn new(title: impl Into<String>, unit: Unit) -> Self {
        Self {
            title: title.into(),
            note: String::new(),
            unit,
            bars: Vec::new(),
            marks: Vec::new(),
        }
    }

    /// Adds a sentence under the title, such as "Lower is better."
    pub fn note(mut self, note: impl Into<String>) -> Self {
        self.note = note.into();
        self
    }

    /// Adds a reference line at `value`, such as parity or a target, under a word or two.
    pub fn mark(mut self, value: f64, label: impl Into<String>) -> Self {
        self.marks.push((value, label.into()));
        self
    }

    /// Adds bars.
    pub fn bars(mut self, bars: impl IntoIterator<Item = Bar>) -> Self {
        self.bars.extend(bars);
        self
    }
}

impl From<BarChart> for Html {
    fn from(chart: BarChart) -> Self {
        let unit = chart.unit;
        let ends = chart
            .bars
            .iter()
            .flat_map(|bar| &bar.figure)
            .flat_map(|e| [e.low, e.value, e.high]);
        let axis = Axis::linear(ends.chain(chart.marks.iter().map(|mark| mark.0)), unit);
        let rows = chart.bars.iter().enumerate().map(|(index, bar)| Row {
            label: &bar.label,
            colour: bar.colour.unwrap_or(index) % COLOURS,
            shape: bar
                .figure
                .as_ref()
                .map(|estimate| Shape::new(estimate, &axis, unit)),
        });
        Self::render(&Drawing {
            chart: &chart,
            zero: axis.place(0.0),
            marks: chart
                .marks
                .iter()
                .map(|(value, label)| (axis.place(*value), &**label))
                .collect(),
            rows: rows.collect(),
        })
    }
}

#[derive(Template)]
#[template(path = "bars.html")]
struct Drawing<'a> {
    chart: &'a BarChart,
    zero: f64,
    marks: Vec<(f64, &'a str)>,
    rows: Vec<Row<'a>>,
}

struct Row<'a> {
    label: &'a str,
    colour: usize,
    shape: Result<Shape, &'a String>,
}

struct Shape {
    left: f64,
    width: f64,
    value: String,
    whisker: Option<Whisker>,
}

struct Whisker {
    low: f64,
    high: f64,
    range: String,
    basis: String,
}

impl Shape {
    fn new(estimate: &Estimate, axis: &Axis, unit: Unit) -> Self {
        let (zero, end) = (axis.place(0.0), axis.place(estimate.value));
        let whisker = (estimate.runs > 1).then(|| Whisker {
            low: axis.place(estimate.low),
            high: axis.place(estimate.high),
            range: format!(
                "{} to {}",
                unit.format(estimate.low),
                unit.format(estimate.high)
            ),
            basis: format!(
                "Median of {} runs; {:.0}% interval",
                estimate.runs,
                estimate.confidence() * 100.0
            ),
        });
        Self {
            left: zero.min(end),
            width: (end - zero).abs(),
            value: unit.format(estimate.value),
            whisker,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_negative_bar_runs_left_of_zero() {
        let bars = [
            Bar::new("less", Estimate::point(-1.0)),
            Bar::new("more", Estimate::median(&[2.0, 3.0, 4.0]).unwrap()),
            Bar::missing("absent", "needs <root>"),
        ];
        let html = Html::from(BarChart::new("Added", Unit::Count).bars(bars)).to_string();
        assert!(html.contains(r#"x="0.00%" width="20.00%""#), "{html}");
        assert!(html.contains(r#"x="20.00%" width="60.00%""#), "{html}");
        assert!(html.contains("Median of 3 runs; 75% interval") && !html.contains("<root>"));
    }
}
