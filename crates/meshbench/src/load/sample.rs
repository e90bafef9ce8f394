//! The outcome of one run: its figures, and whether they count.

use std::collections::BTreeMap;

use culvert_results::RunResult;
use serde::{Deserialize, Serialize};

use super::metric::Metric;

/// What one run measured.
#[derive(Debug, Default)]
pub(crate) struct Sample {
    pub(crate) values: BTreeMap<Metric, f64>,
    /// Why the values must not be used.
    pub(crate) flag: Option<RunFlag>,
    pub(crate) result: RunResult,
}

/// What was wrong with a run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum RunFlag {
    /// Requests failed.
    Errors(String),
    /// Nothing failed, but the load was not the one asked for.
    Shortfall(String),
}

impl RunFlag {
    pub(crate) fn reason(&self) -> &str {
        match self {
            Self::Errors(reason) | Self::Shortfall(reason) => reason,
        }
    }
}
