//! Metrics of the process, and of what feeds the data path: files, istiod, the CNI agent, Kubernetes and DNS.

use std::sync::Arc;
use std::time::SystemTime;

use culvert_control::issuer::Issuer;
use culvert_control::xds::XdsHealth;
use culvert_control::{KubeHealth, Status};
use culvert_dns::Resolver;
use culvert_proxy::metrics::{Family, Samples, describe, pairs};
use prometheus::core::{Collector, Desc};
use prometheus::proto::MetricFamily;
use tokio::sync::watch;

use crate::log;
use crate::zds::PodStatuses;

const BUILD: Family = ("istio_build", "Istio component build info.");
const DROPPED: Family = (
    "culvert_log_lines_dropped_total",
    "Log lines lost because standard output was not read.",
);
const RELOADS: Family = ("culvert_reloads_total", "Edits of followed files.");
const STALE: Family = (
    "culvert_reload_failing",
    "1 while the files are bad and an older version is in force.",
);
const EXPIRY: Family = (
    "culvert_certificate_expiry_timestamp_seconds",
    "When a workload's certificate expires; 0 while it has none.",
);
const FETCHES: Family = ("culvert_jwks_fetches_total", "Fetches of remote JWT keys.");
const FETCHED_AT: Family = (
    "culvert_jwks_last_success_timestamp_seconds",
    "When keys were last fetched; 0 while there are none.",
);
const ISSUED: Family = ("culvert_certificate_requests_total", "Requests to the CA.");
const XDS_CONNECTED: Family = (
    "culvert_xds_connected",
    "1 while a stream from istiod is open.",
);
const XDS_ENDED: Family = (
    "istio_xds_connection_terminations_total",
    "Ended streams from istiod, and failed attempts.",
);
const XDS_MESSAGES: Family = ("istio_xds_message_total", "Responses from istiod.");
const XDS_BYTES: Family = (
    "istio_xds_message_bytes_total",
    "The size of responses from istiod.",
);
const XDS_REJECTED: Family = (
    "culvert_xds_rejected_total",
    "Resources from istiod that could not be read.",
);
const PODS: Family = ("culvert_pods", "Pods that the CNI agent has handed over.");
const CLOSED: Family = (
    "culvert_failed_closed_workloads",
    "Workloads that refuse callers, because some of their policy is unknown or cannot be enforced.",
);
const STRIPPED: Family = (
    "culvert_stripped_policies",
    "DENY policies that are not enforced as written, because istiod has stripped their HTTP fields.",
);
const KUBE_CURRENT: Family = (
    "culvert_kube_watch_current",
    "1 while the watch on the Kubernetes API is up to date.",
);
const DNS_REQUESTS: Family = ("istio_dns_requests_total", "DNS queries received.");
const DNS_FORWARDED: Family = (
    "istio_dns_upstream_requests_total",
    "DNS queries sent upstream.",
);
const DNS_FAILED: Family = (
    "istio_dns_upstream_failures_total",
    "Forwarded DNS queries that no server replied to.",
);
const DNS_WAITED: Family = (
    "culvert_dns_upstream_seconds_total",
    "Time spent waiting for upstream DNS servers.",
);
const DNS_SHED: Family = (
    "culvert_dns_shed_total",
    "DNS queries that failed because their pod had too many waiting.",
);

/// What is read at each scrape.
pub(crate) struct Sources {
    pub(crate) status: Status,
    /// A node proxy's pods.
    pub(crate) pods: Option<watch::Receiver<PodStatuses>>,
    pub(crate) resolver: Option<Arc<Resolver>>,
}

struct SourceMetrics(Sources, Desc);

impl Collector for SourceMetrics {
    fn desc(&self) -> Vec<&Desc> {
        vec![&self.1]
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let mut out = Samples::default();
        // Istio's dashboards select on this component.
        let tag = concat!("culvert-", env!("CARGO_PKG_VERSION"));
        out.add(BUILD, pairs([("component", "ztunnel"), ("tag", tag)]), 1.0);
        out.add(DROPPED, Vec::new(), log::dropped_lines() as f64);
        self.0.collect(&mut out);
        out.into_families()
    }
}

impl Sources {
    pub(crate) fn into_collector(self) -> prometheus::Result<Box<dyn Collector>> {
        Ok(Box::new(SourceMetrics(self, describe(BUILD)?)))
    }

    fn collect(&self, out: &mut Samples) {
        self.files(out);
        let health = self.status.health.borrow().clone();
        out.add(CLOSED, Vec::new(), health.closed_workloads as f64);
        if self.status.xds.is_some() {
            out.add(STRIPPED, Vec::new(), health.stripped_policies as f64);
        }
        if let Some(kube) = health.kube {
            out.add(
                KUBE_CURRENT,
                Vec::new(),
                (kube == KubeHealth::Current).into(),
            );
        }
        self.status
            .xds
            .as_ref()
            .inspect(|health| xds(&health.borrow(), out));
        self.status
            .issuer
            .as_ref()
            .inspect(|issuer| certificates(issuer, out));
        self.pods
            .as_ref()
            .inspect(|statuses| pods(&statuses.borrow(), out));
        self.resolver
            .as_ref()
            .inspect(|resolver| dns(resolver, out));
    }

    fn files(&self, out: &mut Samples) {
        let health = self.status.health.borrow();
        for (source, reloads) in [
            ("certificates", &health.certificates),
            ("policies", &health.configuration),
        ] {
            for (result, total) in [("success", reloads.applied), ("failure", reloads.refused)] {
                out.add(
                    RELOADS,
                    pairs([("result", result), ("files", source)]),
                    total as f64,
                );
            }
            out.add(
                STALE,
                pairs([("files", source)]),
                reloads.problem.is_some().into(),
            );
        }
        if let Some(expiry) = health.certificate_expiry {
            out.add(EXPIRY, Vec::new(), timestamp(expiry));
        }
        for (source, keys) in &health.keys {
            for (result, total) in [("success", keys.fetched), ("failure", keys.failed)] {
                out.add(
                    FETCHES,
                    pairs([("result", result), ("source", source)]),
                    total as f64,
                );
            }
            out.add(
                FETCHED_AT,
                pairs([("source", source)]),
                keys.last_success.map_or(0.0, timestamp),
            );
        }
    }
}

fn xds(health: &XdsHealth, out: &mut Samples) {
    out.add(XDS_CONNECTED, Vec::new(), health.connected.into());
    out.add(XDS_REJECTED, Vec::new(), health.rejected as f64);
    for (family, label, totals) in [
        (XDS_ENDED, "reason", &health.terminations),
        (XDS_MESSAGES, "url", &health.messages),
        (XDS_BYTES, "url", &health.bytes),
    ] {
        for (&value, &total) in totals {
            out.add(family, pairs([(label, value)]), total as f64);
        }
    }
}

fn certificates(issuer: &Issuer, out: &mut Samples) {
    let health = issuer.health();
    for (result, total) in [("success", health.issued), ("failure", health.failed)] {
        out.add(ISSUED, pairs([("result", result)]), total as f64);
    }
    for state in issuer.certificates() {
        let expiry = state.credentials.map(|it| it.validity().not_after);
        let labels = pairs([("identity", state.identity.as_str())]);
        out.add(EXPIRY, labels, expiry.map_or(0.0, timestamp));
    }
}

fn pods(statuses: &PodStatuses, out: &mut Samples) {
    let failed = statuses
        .values()
        .filter(|(_, problem)| problem.is_some())
        .count();
    for (state, count) in [("served", statuses.len() - failed), ("failed", failed)] {
        out.add(PODS, pairs([("state", state)]), count as f64);
    }
}

fn dns(resolver: &Resolver, out: &mut Samples) {
    let stats = resolver.stats();
    for (family, total) in [
        (DNS_REQUESTS, stats.requests as f64),
        (DNS_FORWARDED, stats.forwarded as f64),
        (DNS_FAILED, stats.forward_failures as f64),
        (DNS_WAITED, stats.forward_microseconds as f64 / 1e6),
        (DNS_SHED, stats.shed as f64),
    ] {
        out.add(family, Vec::new(), total);
    }
}

fn timestamp(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs() as f64
}
