//! What other threads can see of a run in progress.

use std::sync::{Mutex, PoisonError};

use culvert_results::Verdict;

use super::Plan;
use super::metrics::Metrics;

#[derive(Default)]
pub(crate) struct Live {
    status: Mutex<Option<Status>>,
    metrics: Option<Mutex<Metrics>>,
}

/// The current rate of a run, from its start until now. Times are in seconds.
#[derive(Clone, Debug)]
pub(crate) struct Status {
    pub(crate) elapsed: f64,
    /// Unless that is left to a count or a stop.
    pub(crate) length: Option<f64>,
    pub(crate) calls: u64,
    pub(crate) errors: u64,
    pub(crate) dropped: u64,
    /// Of latency from the schedule; NaN before the first call.
    pub(crate) median: f64,
    pub(crate) p99: f64,
    /// `None` before the first call.
    pub(crate) verdict: Option<Verdict>,
}

impl Live {
    /// One that also keeps the metrics of `plan`'s run.
    pub(super) fn with_metrics(plan: &Plan) -> Self {
        Self {
            status: Mutex::default(),
            metrics: Some(Mutex::new(Metrics::new(&plan.target))),
        }
    }

    /// `None` during the warm-up.
    pub(crate) fn status(&self) -> Option<Status> {
        self.status
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    pub(super) fn set_status(&self, status: Status) {
        *self.status.lock().unwrap_or_else(PoisonError::into_inner) = Some(status);
    }

    pub(super) fn update_metrics<T>(&self, update: impl FnOnce(&mut Metrics) -> T) -> Option<T> {
        let metrics = self.metrics.as_ref()?;
        Some(update(
            &mut metrics.lock().unwrap_or_else(PoisonError::into_inner),
        ))
    }

    /// They are copied first, so that a scrape does not hold the collector up.
    pub(super) fn metrics_text(&self) -> String {
        let copy = self.update_metrics(|metrics| metrics.clone());
        copy.map(|metrics| metrics.to_string()).unwrap_or_default()
    }
}
