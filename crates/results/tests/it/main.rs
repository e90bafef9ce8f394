//! Tests of histograms and result files.

mod files;
mod histograms;
