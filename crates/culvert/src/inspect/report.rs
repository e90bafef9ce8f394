//! Logs and counts verdicts. A line names the method and the path, but never the query or a
//! header, where tokens travel.

use std::fmt::Display;
use std::net::SocketAddr;

use culvert_identity::SpiffeId;
use culvert_policy::{Decision, Verdict};
use http::request::Parts;
use tracing::Level;

use super::Metrics;

/// The connection, and perhaps the request, that a verdict is about.
pub(super) struct Subject<'a> {
    pub(super) metrics: &'a Metrics,
    pub(super) source: SocketAddr,
    pub(super) destination: SocketAddr,
    pub(super) identity: Option<&'a SpiffeId>,
    pub(super) request: Option<&'a Parts>,
}

macro_rules! log {
    ($subject:expr, $level:expr, $message:literal, $($fields:tt)*) => {
        tracing::event!(
            target: "access",
            $level,
            {
                src.addr = %$subject.source,
                src.identity = $subject.identity.map(SpiffeId::as_str),
                dst.addr = %$subject.destination,
                method = $subject.request.map(|request| request.method.as_str()),
                path = $subject.request.map(|request| request.uri.path()),
                $($fields)*
            },
            $message
        )
    };
}

impl Subject<'_> {
    /// Reports the AUDIT and dry-run rules that a verdict met.
    pub(super) fn observed(&self, verdict: &Verdict<'_>) {
        if let Some(rule) = verdict.audit {
            self.metrics.audited.inc();
            log!(self, Level::INFO, "audit", rule = %rule, decision = verdict.decision().as_str());
        }
        if let Some(dry_run) = verdict.dry_run {
            match dry_run.decision {
                Decision::Allow => self.metrics.dry_run_allowed.inc(),
                _ => self.metrics.dry_run_denied.inc(),
            }
            // An outcome that enforcing would change is what a dry run is for, so each is logged.
            let changed = dry_run.decision != verdict.decision();
            if changed || self.metrics.dry_run_lines.admit().is_some() {
                log!(self, Level::INFO, "dry run", outcome = %dry_run, decision = verdict.decision().as_str());
            }
        }
    }

    pub(super) fn judged(&self, verdict: &Verdict<'_>) {
        let decision = verdict.decision();
        self.metrics.count_request(decision);
        self.observed(verdict);
        if decision != Decision::Allow {
            log!(self, Level::WARN, "request refused", decision = decision.as_str(), error = %verdict);
        }
    }

    pub(super) fn revoked(&self, verdict: &Verdict<'_>) {
        let decision = verdict.decision().as_str();
        log!(self, Level::WARN, "request cut after a change of policy", decision, error = %verdict);
    }

    pub(super) fn malformed(&self, why: &dyn Display) {
        self.metrics.count_request(Decision::BadRequest);
        if let Some(suppressed) = self.metrics.malformed_lines.admit() {
            let (decision, suppressed) = (
                Decision::BadRequest.as_str(),
                Some(suppressed).filter(|&count| count > 0),
            );
            log!(self, Level::WARN, "request refused", decision, error = %why, suppressed);
        }
    }

    pub(super) fn application_failed(&self, why: &dyn Display) {
        if let Some(suppressed) = self.metrics.failure_lines.admit() {
            let suppressed = Some(suppressed).filter(|&count| count > 0);
            log!(self, Level::WARN, "the application failed a request", error = %why, suppressed);
        }
    }
}
