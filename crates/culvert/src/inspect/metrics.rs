//! Counts of verdicts.

use std::net::SocketAddr;
use std::sync::Arc;

use culvert_identity::SpiffeId;
use culvert_policy::{Decision, Verdict};
use prometheus::{IntCounter, IntCounterVec, Opts};

use super::report::Subject;
use crate::telemetry::{Telemetry, Throttle};

/// The process's counters of verdicts, and its limits on log lines about them.
pub(crate) struct Metrics {
    /// In the order of [`Decision::ALL`].
    requests: [IntCounter; Decision::ALL.len()],
    pub(super) audited: IntCounter,
    pub(super) dry_run_allowed: IntCounter,
    pub(super) dry_run_denied: IntCounter,
    pub(super) dry_run_lines: Throttle,
    pub(super) malformed_lines: Throttle,
    pub(super) failure_lines: Throttle,
}

impl Metrics {
    /// Makes the counters, and has `telemetry` serve them.
    pub(crate) fn new(telemetry: &Telemetry) -> prometheus::Result<Arc<Self>> {
        let by_decision = |name: &str, help: &str| {
            let counters = IntCounterVec::new(Opts::new(name, help), &["decision"])?;
            telemetry.register(Box::new(counters.clone()))?;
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
        let audited = IntCounter::new(
            "culvert_policy_audit_total",
            "Requests and connections that matched an AUDIT rule.",
        )?;
        telemetry.register(Box::new(audited.clone()))?;
        Ok(Arc::new(Self {
            requests: Decision::ALL.map(requests),
            audited,
            dry_run_allowed: dry_run(Decision::Allow),
            dry_run_denied: dry_run(Decision::Deny),
            dry_run_lines: Throttle::default(),
            malformed_lines: Throttle::default(),
            failure_lines: Throttle::default(),
        }))
    }

    /// Logs and counts the AUDIT and dry-run rules that an uninspected connection met.
    pub(crate) fn observe_connection(
        &self,
        source: SocketAddr,
        destination: SocketAddr,
        identity: Option<&SpiffeId>,
        verdict: &Verdict<'_>,
    ) {
        Subject {
            metrics: self,
            source,
            destination,
            identity,
            request: None,
        }
        .observed(verdict);
    }

    pub(super) fn count_request(&self, decision: Decision) {
        let mut counters = Decision::ALL.iter().zip(&self.requests);
        counters
            .find(|(known, _)| **known == decision)
            .inspect(|(_, counter)| counter.inc());
    }
}
