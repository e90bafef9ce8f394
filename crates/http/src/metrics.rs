//! Counts of verdicts, and of connections that could not be observed.

use std::sync::Arc;

use culvert_net::Throttle;
use culvert_policy::Decision;
use prometheus::{IntCounter, IntCounterVec, Opts, Registry};

use crate::sharded_counter::{ShardedCounter, ShardedCounterVec};

/// Why an observer stopped following a connection.
#[derive(Clone, Copy)]
pub(crate) enum StopReason {
    NotHttp,
    Malformed,
    HeadTooLarge,
    TooManyRequests,
    Memory,
}

impl StopReason {
    /// In the order of the variants.
    const LABELS: [&str; 5] = [
        "not_http",
        "malformed",
        "head_too_large",
        "too_many_requests",
        "memory",
    ];
}

/// The process's counters of verdicts, and its limits on log lines about them.
pub struct Metrics {
    /// In the order of [`Decision::ALL`].
    requests: [ShardedCounter; Decision::ALL.len()],
    stops: [IntCounter; StopReason::LABELS.len()],
    pub(crate) audited: ShardedCounter,
    pub(crate) dry_run_allowed: ShardedCounter,
    pub(crate) dry_run_denied: ShardedCounter,
    pub(crate) dry_run_lines: Throttle,
    pub(crate) malformed_lines: Throttle,
    pub(crate) failure_lines: Throttle,
    pub(crate) upgrade_lines: Throttle,
}

impl Metrics {
    /// Makes the counters, and adds them to `registry`.
    pub fn new(registry: &Registry) -> prometheus::Result<Arc<Self>> {
        let by_decision = |name: &str, help: &str| {
            let counters = ShardedCounterVec::new(Opts::new(name, help), &["decision"])?;
            registry.register(Box::new(counters.clone()))?;
            prometheus::Result::Ok(move |decision: Decision| {
                counters.with_label_values(&[decision.as_str()])
            })
        };
        let requests = by_decision(
            "culvert_http_requests_total",
            "Requests on inspected ports.",
        )?;
        let dry_run = by_decision(
            "culvert_policy_dry_run_total",
            "Requests and connections on which a dry-run policy had a say, by what it would decide.",
        )?;
        let audited = ShardedCounter::new(
            "culvert_policy_audit_total",
            "Requests and connections that matched an AUDIT rule.",
        )?;
        registry.register(Box::new(audited.clone()))?;
        let stops = Opts::new(
            "culvert_http_observation_stops_total",
            "Observed connections whose further requests are not reported.",
        );
        let stops = IntCounterVec::new(stops, &["reason"])?;
        registry.register(Box::new(stops.clone()))?;
        Ok(Arc::new(Self {
            stops: StopReason::LABELS.map(|reason| stops.with_label_values(&[reason])),
            requests: Decision::ALL.map(requests),
            audited,
            dry_run_allowed: dry_run(Decision::Allow),
            dry_run_denied: dry_run(Decision::Deny),
            dry_run_lines: Throttle::default(),
            malformed_lines: Throttle::default(),
            failure_lines: Throttle::default(),
            upgrade_lines: Throttle::default(),
        }))
    }

    pub(crate) fn count_stop(&self, reason: StopReason) {
        self.stops[reason as usize].inc();
    }

    pub(crate) fn count_request(&self, decision: Decision) {
        let mut counters = Decision::ALL.iter().zip(&self.requests);
        counters
            .find(|(known, _)| **known == decision)
            .inspect(|(_, counter)| counter.inc());
    }
}
