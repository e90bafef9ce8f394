//! Charts as inline SVG, for a [`Page`](crate::page::Page).
//!
//! Every position is a percentage of the plot, so a chart follows the window's width while its
//! text keeps its size. Tooltips are CSS alone. A series is told apart by its dashes as well as
//! by its colour.

mod axis;
mod bars;
mod lines;

pub use bars::{Bar, BarChart};
pub use lines::{LineChart, Series, curve_percentiles};

/// How many colours the stylesheet defines, as the classes `c0` and up.
const COLOURS: usize = 8;
