//! Counts of checks, and their durations.

use std::time::Duration;

use culvert_policy::ext_authz::{Outcome, Provider};
use prometheus::{HistogramOpts, HistogramVec, IntCounterVec, Opts, Registry};

const BUCKETS: [f64; 12] = [
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0,
];

/// The process's metrics of checks. They have no series until a provider is asked.
pub struct Metrics {
    checks: IntCounterVec,
    durations: HistogramVec,
}

impl Metrics {
    /// Makes the metrics, and adds them to `registry`.
    pub fn new(registry: &Registry) -> prometheus::Result<Self> {
        let checks = Opts::new(
            "culvert_ext_authz_checks_total",
            "Requests that a CUSTOM policy put to its provider, by what came of it.",
        );
        let durations = HistogramOpts::new(
            "culvert_ext_authz_duration_seconds",
            "How long requests waited for a provider.",
        );
        let metrics = Self {
            checks: IntCounterVec::new(checks, &["provider", "result"])?,
            durations: HistogramVec::new(durations.buckets(BUCKETS.into()), &["provider"])?,
        };
        registry.register(Box::new(metrics.checks.clone()))?;
        registry.register(Box::new(metrics.durations.clone()))?;
        Ok(metrics)
    }

    /// Counts one check.
    pub fn record(&self, provider: &Provider, outcome: &Outcome, duration: Duration) {
        let result = match outcome {
            Outcome::Allowed(_) => "allowed",
            Outcome::Denied(_) => "denied",
            Outcome::Failed(_) if provider.fail_open => "failed_open",
            Outcome::Failed(_) | Outcome::Unusable(_) => "failed",
        };
        let name = provider.name.as_str();
        self.checks.with_label_values(&[name, result]).inc();
        self.durations
            .with_label_values(&[name])
            .observe(duration.as_secs_f64());
    }
}
