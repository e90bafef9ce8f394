//! Metrics of the process, and of what feeds the data path: files, istiod, the CNI agent, Kubernetes and DNS.

mod dns;

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use culvert_control::issuer::Issuer;
use culvert_control::xds::XdsHealth;
use culvert_control::{KubeHealth, Status};
use culvert_dns::Resolver;
use culvert_proxy::metrics::{Family, Samples, describe, pairs};
use prometheus::core::{Collector, Desc};
use prometheus::proto::MetricFamily;
use rustix::process::{Resource, getrlimit};
use tokio::sync::watch;

use crate::log;
use crate::zds::{PODS_STARTED, PodStatuses};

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
const UNSUPPORTED: Family = (
    "culvert_unsupported_resources",
    "1 for each resource that a waypoint does not carry out as it is written.",
);
const UNREAD: Family = (
    "culvert_waypoint_unread_namespaces",
    "Namespaces whose services a waypoint refuses, because it has not read their policies.",
);
const KUBE_CURRENT: Family = (
    "culvert_kube_watch_current",
    "1 while the watch on the Kubernetes API is up to date.",
);
const ACTIVE: Family = (
    "workload_manager_active_proxy_count",
    "Pods that are served.",
);
const PENDING: Family = (
    "workload_manager_pending_proxy_count",
    "Pods that could not be served, and will be tried again.",
);
const STARTED: Family = (
    "workload_manager_proxies_started_total",
    "Times that a pod began to be served.",
);
const STOPPED: Family = (
    "workload_manager_proxies_stopped_total",
    "Times that a pod ceased to be served.",
);
const OPEN_FDS: Family = ("process_open_fds", "Open descriptors.");
const MAX_FDS: Family = ("process_max_fds", "The limit on descriptors.");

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
        descriptors(&mut out);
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
        if let Some(routes) = &health.routes {
            out.add(UNREAD, Vec::new(), health.awaited_namespaces as f64);
            let resources = routes.problems().iter().map(|it| &it.resource);
            let names = resources.map(|it| [&it.kind, &it.metadata.namespace, &it.metadata.name]);
            for [kind, namespace, name] in BTreeSet::from_iter(names) {
                // Prometheus would replace a label called `namespace` with the pod's.
                let labels = [
                    ("kind", &**kind),
                    ("name", name),
                    ("resource_namespace", namespace),
                ];
                out.add(UNSUPPORTED, pairs(labels), 1.0);
            }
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
            .inspect(|resolver| dns::collect(resolver, out));
    }

    fn files(&self, out: &mut Samples) {
        let health = self.status.health.borrow();
        let followed = [
            ("certificates", &health.certificates),
            ("policies", &health.configuration),
        ];
        let lists = health
            .revocations
            .as_ref()
            .map(|it| ("revocation_lists", it));
        for (source, reloads) in followed.into_iter().chain(lists) {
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
    let (served, started) = (statuses.len() - failed, PODS_STARTED.load(Relaxed));
    for (state, count) in [("served", served), ("failed", failed)] {
        out.add(PODS, pairs([("state", state)]), count as f64);
    }
    let stopped = started.saturating_sub(served);
    for (family, count) in [
        (ACTIVE, served),
        (PENDING, failed),
        (STARTED, started),
        (STOPPED, stopped),
    ] {
        out.add(family, Vec::new(), count as f64);
    }
}

fn descriptors(out: &mut Samples) {
    // Listing them would take long on a busy node. Since Linux 6.2, the folder's size is their number.
    let folder = "/proc/self/fd";
    let size = fs::metadata(folder)
        .ok()
        .map(|it| it.len())
        .filter(|&size| size > 0);
    if let Some(open) = size.or_else(|| Some(fs::read_dir(folder).ok()?.count() as u64 - 1)) {
        out.add(OPEN_FDS, Vec::new(), open as f64);
    }
    if let Some(limit) = getrlimit(Resource::Nofile).current {
        out.add(MAX_FDS, Vec::new(), limit as f64);
    }
}

fn timestamp(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs() as f64
}
