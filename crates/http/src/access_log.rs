//! Logs and counts verdicts and requests. A line names the method, the path and the ids, but never
//! the query or a header in which tokens travel.

use std::borrow::Cow;
use std::fmt::Display;
use std::net::SocketAddr;
use std::time::Instant;

use culvert_identity::SpiffeId;
use culvert_policy::{Decision, Verdict};
use culvert_proto::head::Head;
use culvert_proto::stats::{RequestStats, ResponseFlag};
use tracing::Level;

use crate::context::ConnectionInfo;
use crate::metrics::Metrics;
use crate::reporter::RequestReporter;
use crate::trace_id::trace_id;

/// How much of an `Upgrade` header is logged.
const PROTOCOL_BYTES: usize = 32;

/// How much of an `x-request-id` is.
const REQUEST_ID_BYTES: usize = 128;

/// The connection, and perhaps the request, that a line is about.
pub(crate) struct AccessLog<'a> {
    metrics: &'a Metrics,
    reporter: &'a dyn RequestReporter,
    source: SocketAddr,
    destination: SocketAddr,
    identity: Option<&'a SpiffeId>,
    request: Option<&'a Head>,
}

/// A part of a head, for a log line.
pub(crate) fn text(bytes: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(bytes)
}

macro_rules! log {
    ($log:expr, $level:expr, $message:literal, $($fields:tt)*) => {{
        let names = $log.reporter.names();
        tracing::event!(
            target: "access",
            $level,
            {
                src.addr = %$log.source,
                src.workload = names.source_workload,
                src.namespace = names.source_namespace,
                src.identity = $log.identity.map(SpiffeId::as_str),
                dst.addr = %$log.destination,
                dst.service = names.service,
                dst.workload = names.destination_workload,
                dst.namespace = names.destination_namespace,
                method = $log.request.map(|request| text(request.method())).as_deref(),
                path = $log.request.map(path).as_deref(),
                request_id = $log.request.and_then(request_id).as_deref(),
                trace_id = $log.request.and_then(trace_id),
                $($fields)*
            },
            $message
        )
    }};
}

/// No client should send a fragment, but one can hold a token.
pub(crate) fn path(request: &Head) -> Cow<'_, str> {
    let mut parts = request.path().split(|&byte| byte == b'#');
    text(parts.next().unwrap_or_default())
}

fn request_id(request: &Head) -> Option<Cow<'_, str>> {
    let id = request.get("x-request-id")?;
    Some(text(&id[..id.len().min(REQUEST_ID_BYTES)]))
}

impl AccessLog<'_> {
    /// Reports the AUDIT and dry-run rules that a verdict met.
    pub(crate) fn audit_and_dry_run(&self, verdict: &Verdict<'_>) {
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

    pub(crate) fn request_checked(&self, verdict: &Verdict<'_>) {
        let decision = verdict.decision();
        self.metrics.count_request(decision);
        self.audit_and_dry_run(verdict);
        if decision != Decision::Allow {
            log!(self, Level::WARN, "request refused", decision = decision.as_str(), error = %verdict);
        }
    }

    pub(crate) fn revoked(&self, verdict: &Verdict<'_>) {
        let decision = verdict.decision().as_str();
        log!(self, Level::WARN, "request cut after a change of policy", decision, error = %verdict);
    }

    pub(crate) fn malformed(&self, why: &dyn Display) {
        self.metrics.count_request(Decision::BadRequest);
        if let Some(suppressed) = self.metrics.malformed_lines.admit() {
            let (decision, suppressed) = (
                Decision::BadRequest.as_str(),
                Some(suppressed).filter(|&count| count > 0),
            );
            log!(self, Level::WARN, "request refused", decision, error = %why, suppressed);
        }
    }

    pub(crate) fn upgrade_removed(&self, protocol: &[u8]) {
        if let Some(suppressed) = self.metrics.upgrade_lines.admit() {
            let suppressed = Some(suppressed).filter(|&count| count > 0);
            let protocol = &protocol[..protocol.len().min(PROTOCOL_BYTES)];
            log!(self, Level::INFO, "upgrade removed", protocol = %protocol.escape_ascii(), suppressed);
        }
    }

    pub(crate) fn upstream_failed(&self, why: &dyn Display) {
        if let Some(suppressed) = self.metrics.failure_lines.admit() {
            let suppressed = Some(suppressed).filter(|&count| count > 0);
            log!(self, Level::WARN, "the application failed a request", error = %why, suppressed);
        }
    }
}

impl ConnectionInfo {
    pub(crate) fn access_log<'a>(&'a self, request: Option<&'a Head>) -> AccessLog<'a> {
        AccessLog {
            metrics: &self.metrics,
            reporter: &*self.reporter,
            source: self.source,
            destination: self.destination,
            identity: self.identity.as_ref(),
            // A head that could not be read is empty.
            request: request.filter(|head| !head.method().is_empty()),
        }
    }

    /// Counts a request that has ended in whatever way, and logs it if that is wanted.
    pub(crate) fn request_complete(&self, stats: &RequestStats, now: Instant, head: Option<&Head>) {
        self.report(&*self.reporter, stats, now, head);
    }

    /// The same, to another reporter than the connection's.
    pub(crate) fn report(
        &self,
        reporter: &dyn RequestReporter,
        stats: &RequestStats,
        now: Instant,
        head: Option<&Head>,
    ) {
        let duration = now.saturating_duration_since(stats.started);
        reporter.count(stats, duration);
        if !reporter.logs_requests() {
            return;
        }
        let log = AccessLog {
            reporter,
            ..self.access_log(head)
        };
        log!(
            log,
            Level::INFO,
            "request complete",
            protocol = log.request.map(|head| format!("{:?}", head.version)),
            status = stats.status,
            grpc_status = stats.grpc_outcome(),
            response_flags = stats.flag.map(ResponseFlag::as_str),
            bytes_recv = stats.request_bytes,
            bytes_sent = stats.response_bytes,
            duration = %format_args!("{:.3}ms", duration.as_secs_f64() * 1000.0),
        );
    }
}

impl Metrics {
    /// Logs and counts the AUDIT and dry-run rules that an uninspected connection met.
    pub fn observe_connection(
        &self,
        source: SocketAddr,
        destination: SocketAddr,
        identity: Option<&SpiffeId>,
        verdict: &Verdict<'_>,
    ) {
        AccessLog {
            metrics: self,
            reporter: &(),
            source,
            destination,
            identity,
            request: None,
        }
        .audit_and_dry_run(verdict);
    }
}
