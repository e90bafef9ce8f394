//! Histograms, Fortio's result format, statistics and HTML reports.
