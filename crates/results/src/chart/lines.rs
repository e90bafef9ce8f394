//! Line charts: percentile curves, figures over time, and one figure against another.

use std::fmt::Write;

use askama::Template;

use super::COLOURS;
use super::axis::{Axis, bounds, nines};
use crate::format::{self, Unit};
use crate::page::Html;
use crate::stats::Estimate;

/// The most tooltips that a chart has; a longer series gets evenly spaced ones.
const MAX_TOOLTIPS: usize = 120;
/// Where no series has more measured points than this, each is shown as a dot.
const MAX_DOTS: usize = 16;

/// One line of a [`LineChart`].
#[derive(Clone, Debug)]
pub struct Series {
    name: String,
    points: Vec<(f64, f64)>,
    /// Each as `(x, low, high)`.
    intervals: Vec<(f64, f64, f64)>,
    colour: Option<usize>,
    dashes: Option<usize>,
}

impl Series {
    /// A line through `(x, y)` points in rising order of x. A `y` that is NaN leaves a gap.
    pub fn new(name: impl Into<String>, points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        Self {
            name: name.into(),
            points: points.into_iter().collect(),
            intervals: Vec::new(),
            colour: None,
            dashes: None,
        }
    }

    /// A line through estimates in rising order of x, each with its interval. `None` leaves a gap.
    pub fn estimates(
        name: impl Into<String>,
        estimates: impl IntoIterator<Item = (f64, Option<Estimate>)>,
    ) -> Self {
        let mut series = Self::new(name, []);
        for (x, estimate) in estimates {
            (series.points).push((x, estimate.map_or(f64::NAN, |it| it.value)));
            (series.intervals).extend(estimate.map(|it| (x, it.low, it.high)));
        }
        series
    }

    /// Fixes the colour, so that one subject looks the same in every chart. The default is the
    /// series' position.
    pub fn colour(mut self, index: usize) -> Self {
        self.colour = Some(index);
        self
    }

    /// Fixes the dash pattern; 0 is solid. The default follows the colour.
    pub fn dashes(mut self, index: usize) -> Self {
        self.dashes = Some(index);
        self
    }
}

/// The percentiles at which to sample a curve of `count` calls: evenly spaced on the chart's axis,
/// and ending where a single call remains.
pub fn curve_percentiles(count: u64) -> Vec<f64> {
    const BODY: [f64; 12] = [0., 10., 20., 30., 40., 50., 60., 70., 75., 80., 85., 88.];
    const TAIL: [f64; 8] = [10., 7.5, 6., 5., 4., 3., 2., 1.5];
    let last = 100.0 - 100.0 / count.max(2) as f64;
    let tail = (0..6).flat_map(|decade| TAIL.map(|rest| 100.0 - rest / 10_f64.powi(decade)));
    BODY.into_iter()
        .chain(tail)
        .take_while(|percent| *percent <= last + 1e-9)
        .collect()
}

#[derive(Clone, Copy, Debug)]
enum XAxis {
    Percentiles,
    Time,
    Linear(Unit),
    Logarithmic(Unit),
}

/// Lines over a shared horizontal axis. Convert it to [`Html`] to draw it.
#[derive(Clone, Debug)]
pub struct LineChart {
    title: String,
    note: String,
    across: XAxis,
    across_label: String,
    unit: Unit,
    logarithmic: bool,
    series: Vec<Series>,
}

impl LineChart {
    /// Latency by percentile, both on logarithmic axes. Points are `(percentile, seconds)`, with
    /// the percentile below 100; see [`curve_percentiles`].
    pub fn percentiles(title: impl Into<String>) -> Self {
        Self::new(
            title.into(),
            XAxis::Percentiles,
            "Percentile".into(),
            Unit::Seconds,
        )
        .logarithmic()
    }

    /// A figure over time. Points are `(seconds since the start, value)`.
    pub fn over_time(title: impl Into<String>, unit: Unit) -> Self {
        Self::new(
            title.into(),
            XAxis::Time,
            "Time since the start".into(),
            unit,
        )
    }

    /// A figure in `unit` against another, such as latency against rate. The horizontal axis turns
    /// logarithmic when its values span a factor of 50, as rule or connection counts do.
    pub fn against(
        title: impl Into<String>,
        x_label: impl Into<String>,
        x_unit: Unit,
        unit: Unit,
    ) -> Self {
        Self::new(title.into(), XAxis::Linear(x_unit), x_label.into(), unit)
    }

    fn new(title: String, across: XAxis, across_label: String, unit: Unit) -> Self {
        Self {
            title,
            note: String::new(),
            across,
            across_label,
            unit,
            logarithmic: false,
            series: Vec::new(),
        }
    }

    /// Makes the vertical axis logarithmic.
    pub fn logarithmic(mut self) -> Self {
        self.logarithmic = true;
        self
    }

    /// Adds a sentence under the title.
    pub fn note(mut self, note: impl Into<String>) -> Self {
        self.note = note.into();
        self
    }

    /// Adds lines.
    pub fn series(mut self, series: impl IntoIterator<Item = Series>) -> Self {
        self.series.extend(series);
        self
    }

    fn points(&self) -> impl Iterator<Item = (f64, f64)> {
        self.series
            .iter()
            .flat_map(|series| series.points.iter().copied())
    }

    fn horizontal_axis(&self) -> Axis {
        let xs = self.points().map(|(x, _)| self.across.value(x));
        match self.across {
            XAxis::Percentiles => Axis::nines(bounds(xs).1),
            XAxis::Time => Axis::time(bounds(xs).1),
            XAxis::Linear(unit) => Axis::linear(xs, unit),
            XAxis::Logarithmic(unit) => Axis::logarithmic(xs, unit),
        }
    }

    fn tooltips(&self, place: impl Fn(f64) -> f64, lines: &[Line]) -> Vec<Tooltip> {
        let mut xs: Vec<f64> = self.points().map(|(x, _)| x).collect();
        xs.sort_by(f64::total_cmp);
        xs.dedup_by(|next, kept| place(*next) - place(*kept) < 100.0 / MAX_TOOLTIPS as f64);
        let edge = |index: usize| match index {
            0 => 0.0,
            _ if index == xs.len() => 100.0,
            _ => place(xs[index - 1]).midpoint(place(xs[index])),
        };
        let tooltip = |(index, &x): (usize, &f64)| {
            let (left, right) = (edge(index), edge(index + 1));
            let rows = self.series.iter().zip(lines).filter_map(|(series, line)| {
                let near = series
                    .points
                    .iter()
                    .filter(|point| (left..=right).contains(&place(point.0)));
                let (_, y) = near.min_by(|a, b| (a.0 - x).abs().total_cmp(&(b.0 - x).abs()))?;
                Some((
                    line.class.clone(),
                    series.name.clone(),
                    self.unit.format(*y),
                ))
            });
            Tooltip {
                left,
                width: right - left,
                at: place(x),
                heading: self.across.label(x),
                rows: rows.collect(),
            }
        };
        xs.iter().enumerate().map(tooltip).collect()
    }
}

impl XAxis {
    fn value(self, x: f64) -> f64 {
        match self {
            Self::Percentiles => nines(x),
            _ => x,
        }
    }

    fn label(self, x: f64) -> String {
        match self {
            Self::Percentiles if x == 0.0 => "min".to_owned(),
            Self::Percentiles => format::percentile(x),
            Self::Time => format::elapsed(x),
            Self::Linear(unit) | Self::Logarithmic(unit) => unit.format(x),
        }
    }
}

impl From<LineChart> for Html {
    fn from(mut chart: LineChart) -> Self {
        let across = chart.across;
        for series in &mut chart.series {
            series.points.retain(|(x, _)| across.value(*x).is_finite());
        }
        let (least, most) = bounds(chart.points().map(|(x, _)| x));
        if let XAxis::Linear(unit) = across
            && least > 0.0
            && most / least >= 50.0
        {
            chart.across = XAxis::Logarithmic(unit);
        }
        let horizontal = chart.horizontal_axis();
        let intervals = chart.series.iter().flat_map(|series| &series.intervals);
        let ends = intervals.flat_map(|&(_, low, high)| [low, high]);
        let ys = chart.points().map(|(_, y)| y).chain(ends);
        let vertical = if chart.logarithmic {
            Axis::logarithmic(ys, chart.unit)
        } else {
            Axis::linear(ys, chart.unit)
        };
        let place_x = |x| horizontal.place(across.value(x));
        let dotted = !matches!(across, XAxis::Percentiles)
            && chart
                .series
                .iter()
                .all(|series| series.points.len() <= MAX_DOTS);
        let lines: Vec<Line> = (chart.series.iter().enumerate())
            .map(|(index, series)| {
                Line::new(index, series, dotted, |(x, y)| {
                    (place_x(x), 100.0 - vertical.place(y))
                })
            })
            .collect();
        Self::render(&Drawing {
            empty: !chart.points().any(|(_, y)| y.is_finite()),
            x_ticks: horizontal.ticks().collect(),
            y_ticks: vertical
                .ticks()
                .map(|(at, label)| (100.0 - at, label))
                .collect(),
            tooltips: chart.tooltips(place_x, &lines),
            lines,
            chart: &chart,
        })
    }
}

#[derive(Template)]
#[template(path = "lines.html")]
struct Drawing<'a> {
    chart: &'a LineChart,
    empty: bool,
    x_ticks: Vec<(f64, String)>,
    y_ticks: Vec<(f64, String)>,
    lines: Vec<Line>,
    tooltips: Vec<Tooltip>,
}

struct Line {
    name: String,
    class: String,
    path: String,
    intervals: String,
    dots: Vec<(f64, f64)>,
}

impl Line {
    fn new(
        index: usize,
        series: &Series,
        dotted: bool,
        place: impl Fn((f64, f64)) -> (f64, f64),
    ) -> Self {
        let colour = series.colour.unwrap_or(index);
        let dashes = series.dashes.unwrap_or(colour + colour / COLOURS);
        let (mut path, mut dots) = (String::new(), Vec::new());
        for stretch in series.points.split(|(_, y)| !y.is_finite()) {
            for (index, point) in stretch.iter().enumerate() {
                let (x, y) = place(*point);
                let _ = write!(path, "{}{x:.2} {y:.2}", if index == 0 { 'M' } else { 'L' });
                if stretch.len() == 1 || dotted {
                    dots.push((x, y));
                }
            }
        }
        let interval = |&(x, low, high): &(f64, f64, f64)| {
            let ((x, bottom), (_, top)) = (place((x, low)), place((x, high)));
            format!("M{x:.2} {bottom:.2}V{top:.2}")
        };
        let class = format!("c{} d{}", colour % COLOURS, dashes % 4);
        Self {
            name: series.name.clone(),
            class,
            path,
            intervals: series.intervals.iter().map(interval).collect(),
            dots,
        }
    }
}

struct Tooltip {
    left: f64,
    width: f64,
    at: f64,
    heading: String,
    /// The class, name and value of each series that has a point here.
    rows: Vec<(String, String, String)>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_curve_ends_at_the_last_percentile_that_its_calls_support() {
        assert_eq!(curve_percentiles(100).last(), Some(&99.0));
        assert_eq!(curve_percentiles(1).last(), Some(&50.0));
    }

    #[test]
    fn points_land_on_their_axes_and_gaps_stay_open() {
        let points = [(0.0, 0.0), (1.0, 2.0), (2.0, f64::NAN), (4.0, 4.0)];
        let chart = LineChart::over_time("Rate", Unit::Count).series([Series::new("<b>", points)]);
        let html = Html::from(chart).to_string();
        assert!(
            html.contains(r#"d="M0.00 100.00L25.00 50.00M100.00 0.00""#),
            "{html}"
        );
        assert!(!html.contains("<b>") && !html.contains("NaN"), "{html}");
    }

    #[test]
    fn the_axis_makes_room_for_intervals() {
        let estimates = [(0.0, None), (4.0, Estimate::median(&[1.0, 2.0, 4.0]))];
        let chart = LineChart::over_time("Rate", Unit::Count);
        let html = Html::from(chart.series([Series::estimates("a", estimates)])).to_string();
        assert!(html.contains(r#"d="M100.00 75.00V0.00""#), "{html}");
    }

    #[test]
    fn a_chart_without_points_says_so() {
        assert!(
            Html::from(LineChart::percentiles("Latency"))
                .to_string()
                .contains("No data")
        );
    }
}
