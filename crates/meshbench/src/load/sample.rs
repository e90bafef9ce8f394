//! The outcome of one run: its figures, and whether they count.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use culvert_results::RunResult;
use serde::{Deserialize, Serialize};

use super::metric::Metric;

/// What one run measured.
#[derive(Debug, Default)]
pub(crate) struct Sample {
    pub(crate) values: Values,
    /// Why the values must not be used.
    pub(crate) flag: Option<RunFlag>,
    pub(crate) result: RunResult,
}

/// A run's figures, which can be used as a map.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Values {
    pub(crate) by_metric: BTreeMap<Metric, f64>,
    /// Those that are only lower bounds.
    pub(crate) lower_bounds: BTreeSet<Metric>,
}

impl<T: IntoIterator<Item = (Metric, f64)>> From<T> for Values {
    fn from(exact: T) -> Self {
        Self {
            by_metric: exact.into_iter().collect(),
            lower_bounds: BTreeSet::new(),
        }
    }
}

impl Deref for Values {
    type Target = BTreeMap<Metric, f64>;

    fn deref(&self) -> &Self::Target {
        &self.by_metric
    }
}

impl DerefMut for Values {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.by_metric
    }
}

/// A value that may depend on something that had not finished when the run ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reading {
    Exactly(f64),
    AtLeast(f64),
}

impl Sample {
    /// For a load that no generator reports on.
    pub(super) fn of(kind: &str, connections: u16, length: Duration) -> Self {
        let result = RunResult {
            run_type: kind.to_owned(),
            actual_duration: length.as_nanos() as u64,
            num_threads: connections.into(),
            ..RunResult::default()
        };
        Self {
            result,
            ..Self::default()
        }
    }

    pub(super) fn record(&mut self, metric: Metric, reading: Reading) {
        let (Reading::Exactly(value) | Reading::AtLeast(value)) = reading;
        self.values.insert(metric, value);
        if let Reading::AtLeast(_) = reading {
            self.values.lower_bounds.insert(metric);
        }
    }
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
