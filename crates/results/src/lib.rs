//! Histograms, Fortio's result format, statistics and HTML reports.

pub mod chart;
pub mod format;
pub mod page;
pub mod stats;
