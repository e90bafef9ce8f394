//! Where the data path reports its connections.

use std::fmt::Display;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use culvert_http::RequestReporter;
use culvert_identity::SpiffeId;
use culvert_mesh::egress::ExternalHost;
use culvert_mesh::{Authority, InboundRoute, Route, Service, ServiceName, View, Workload};
use culvert_net::{ClientAddr, OrigDstAddr, Throttle};
use prometheus::{Registry, TextEncoder};
use tokio::sync::watch;
use tracing::{debug, warn};

use super::connection_log::{ConnectionLog, LogFields, SavedLog};
use super::exposition::Exposition;
use super::requests::{RequestCounters, RequestLog, RequestScrape};
use super::scrape::Scrape;
use super::series::{Counters, Labels, PeerLabels};
use super::series::{EgressRefusal, Reporter, ResponseFlag};

/// What is reported besides the metrics that are always kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reporting {
    /// A log line for each connection.
    pub access_log: bool,
    /// A log line for each request, on every HTTP port.
    pub http_access_log: bool,
    /// Request metrics on the HTTP ports that are not inspected.
    pub http_metrics: bool,
}

/// The two ends of a connection through a waypoint. The caller's are as for [`Telemetry::inbound`].
pub(crate) struct WaypointEnds<'a> {
    pub(crate) source: ClientAddr,
    pub(crate) identity: Option<&'a SpiffeId>,
    pub(crate) baggage: Option<&'a [u8]>,
    pub(crate) is_remote: bool,
    /// What the caller asked for.
    pub(crate) destination: SocketAddr,
    pub(crate) service: Option<&'a Arc<Service>>,
    /// Where all of it goes, unless each request is routed.
    pub(crate) next_hop: Option<SocketAddr>,
    pub(crate) endpoint: Option<&'a Arc<Workload>>,
}

/// The process's metrics and access log.
pub struct Telemetry {
    counters: Arc<Counters>,
    requests: Arc<RequestCounters>,
    registry: Registry,
    pub(crate) reporting: Reporting,
    /// One for each flag, so that a port scan does not hide a denial.
    throttles: [Throttle; ResponseFlag::ALL.len()],
}

impl Telemetry {
    /// Makes the metrics, with nothing counted yet.
    pub fn new(reporting: Reporting) -> prometheus::Result<Self> {
        let counters = Arc::new(Counters::default());
        let registry = Registry::new();
        registry.register(Box::new(Exposition::new(counters.clone())?))?;
        Ok(Self {
            counters,
            requests: Arc::default(),
            registry,
            reporting,
            throttles: Default::default(),
        })
    }

    /// Where other parts of the proxy add their metrics.
    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    /// Every metric as it is now, in Prometheus's text format and in chunks of about `chunk_size`.
    pub fn scrape(&self, chunk_size: usize) -> prometheus::Result<Scrape> {
        let others = TextEncoder::new().encode_to_string(&self.registry.gather())?;
        let (traffic, requests) = (self.counters.all(), RequestScrape::new(&self.requests));
        Ok(Scrape::new(others, traffic, requests, chunk_size))
    }

    /// Opens the log of a connection that the local workload made from `source` at `started`.
    ///
    /// Call it once the dial has ended either way, with what the peer said in its answer.
    pub(crate) fn outbound(
        &self,
        view: &View,
        ClientAddr(source): ClientAddr,
        OrigDstAddr(original): OrigDstAddr,
        route: &Route,
        (baggage, proved): (Option<&[u8]>, Option<&SpiffeId>),
        started: Instant,
    ) -> ConnectionLog {
        // Beyond a gateway, only the peer knows which workload it is.
        let workload = route.workload.as_ref().filter(|_| proved.is_none());
        let expected = route.tunnel.as_ref().and_then(|it| it.identities.first());
        let destination = match (workload, proved.or(expected)) {
            (Some(workload), _) => PeerLabels::of(workload),
            (None, Some(identity)) => PeerLabels::described(baggage, identity),
            (None, None) => PeerLabels::default(),
        };
        let labels = Labels {
            reporter: Reporter::Source,
            mutual_tls: route.tunnel.is_some(),
            source: PeerLabels::of(view.local()),
            destination,
            service: service_name(&route.service, &route.external),
            wildcard: route.external.as_ref().and_then(|it| it.wildcard.clone()),
        };
        let ends = LogFields {
            source,
            source_workload: Some(view.local().clone()),
            original,
            destination: route.next_hop,
            destination_workload: workload.cloned(),
            authority: route.authority(),
        };
        ConnectionLog::open(
            &self.counters,
            labels,
            ends,
            started,
            self.reporting.access_log,
        )
    }

    /// Opens the log of a connection from `source` to the local workload, before policy is asked.
    ///
    /// `accepted` is the local address of the socket: the tunnel's, or for plaintext the original
    /// destination. `peer` is the identity that the caller proved, and `baggage` its request's header.
    /// A caller that `is_remote` is on another network, and has its gateway's address.
    pub(crate) fn inbound(
        &self,
        view: &View,
        (ClientAddr(source), accepted): (ClientAddr, SocketAddr),
        inbound: &InboundRoute,
        peer: Option<&SpiffeId>,
        (baggage, is_remote): (Option<&[u8]>, bool),
    ) -> ConnectionLog {
        let (workload, caller) = caller(view, source, peer, (baggage, is_remote));
        let labels = Labels {
            reporter: Reporter::Destination,
            mutual_tls: peer.is_some(),
            source: caller,
            destination: PeerLabels::of(view.local()),
            service: service_name(&inbound.service, &inbound.external),
            wildcard: inbound.external.as_ref().and_then(|it| it.wildcard.clone()),
        };
        let ends = LogFields {
            source,
            source_workload: workload.cloned(),
            original: inbound.destination,
            destination: accepted,
            destination_workload: Some(view.local().clone()),
            authority: inbound.authority.clone(),
        };
        ConnectionLog::open(
            &self.counters,
            labels,
            ends,
            Instant::now(),
            self.reporting.access_log,
        )
    }

    /// Opens the log of a connection through a waypoint.
    pub(crate) fn waypoint(
        &self,
        view: &View,
        ends: WaypointEnds<'_>,
        started: Instant,
    ) -> ConnectionLog {
        let source = ends.source.0;
        let (workload, caller) =
            caller(view, source, ends.identity, (ends.baggage, ends.is_remote));
        let labels = Labels {
            reporter: Reporter::Waypoint,
            mutual_tls: true,
            source: caller,
            destination: ends
                .endpoint
                .map(|it| PeerLabels::of(it))
                .unwrap_or_default(),
            service: ends.service.map(|it| it.name.clone()),
            wildcard: None,
        };
        let fields = LogFields {
            source,
            source_workload: workload.cloned(),
            original: ends.destination,
            destination: ends.next_hop.unwrap_or(ends.destination),
            destination_workload: ends.endpoint.cloned(),
            authority: Some(Authority::Address(ends.destination)),
        };
        ConnectionLog::open(
            &self.counters,
            labels,
            fields,
            started,
            self.reporting.access_log,
        )
    }

    /// Where such a connection's requests to `endpoint`, and to others like it, are reported.
    pub(crate) fn routed_requests(
        &self,
        connection: &Rc<ConnectionLog>,
        service: Option<&Arc<ServiceName>>,
        endpoint: &Workload,
    ) -> Rc<dyn RequestReporter> {
        let labels = Labels {
            destination: PeerLabels::of(endpoint),
            service: service.cloned(),
            ..connection.labels().clone()
        };
        let counters = Some((self.requests.clone(), self.counters.clone()));
        let log = RequestLog::new(connection.clone(), counters, self.reporting.http_access_log);
        Rc::new(log.with_labels(labels))
    }

    /// Opens the log of a connection that another process has handed over.
    pub(crate) fn adopted(&self, view: &View, saved: SavedLog) -> ConnectionLog {
        ConnectionLog::restore(&self.counters, saved, view, self.reporting.access_log)
    }

    /// Where the requests of an inbound connection are reported.
    pub(crate) fn requests(
        &self,
        connection: &Rc<ConnectionLog>,
        are_counted: bool,
        are_logged: bool,
    ) -> Box<dyn RequestReporter> {
        let counters = are_counted.then(|| (self.requests.clone(), self.counters.clone()));
        Box::new(RequestLog::new(connection.clone(), counters, are_logged))
    }

    /// Counts a dial that is made again at another endpoint.
    pub(crate) fn retried(&self) {
        self.counters.retries.fetch_add(1, Relaxed);
    }

    /// Counts a connection whose workload has a DNS name in place of an address.
    pub(crate) fn looked_up_workload(&self) {
        self.counters.workload_lookups.fetch_add(1, Relaxed);
    }

    /// Counts a tunnel that is refused or cut because its peer's certificate is revoked.
    pub(crate) fn revoked(&self, reporter: Reporter) {
        self.counters.revoked[reporter as usize].fetch_add(1, Relaxed);
    }

    /// Counts a connection whose payload stays in the process.
    pub(crate) fn took_shortcut(&self) {
        self.counters.shortcuts.fetch_add(1, Relaxed);
    }

    /// Forgets the series of workloads that have left `mesh`, once they have been idle for `after`.
    pub async fn expire_series(
        &self,
        mesh: watch::Receiver<Arc<culvert_mesh::Registry>>,
        after: Duration,
    ) {
        const SWEEPS: u32 = 5;
        loop {
            tokio::time::sleep(after / SWEEPS).await;
            let mesh = mesh.borrow().clone();
            self.counters.sweep(&mesh, SWEEPS.into());
            self.requests.sweep(&mesh, SWEEPS.into());
        }
    }

    /// Counts a connection to an external host that was not made, and logs a few a second.
    pub(crate) fn refused_egress(
        &self,
        reporter: Reporter,
        ends: (ClientAddr, OrigDstAddr),
        caller: Option<&SpiffeId>,
        reason: EgressRefusal,
        flag: ResponseFlag,
        error: &dyn Display,
    ) {
        self.counters.egress_refusals[reason as usize].fetch_add(1, Relaxed);
        self.log_failure(reporter, ends, caller, flag, error);
    }

    /// Counts a connection that ended before it had a [`ConnectionLog`]: a failed handshake, a refused
    /// CONNECT, no route. Anybody can cause these, so only a few a second are logged.
    pub(crate) fn failed(
        &self,
        reporter: Reporter,
        ends: (ClientAddr, OrigDstAddr),
        flag: ResponseFlag,
        error: &dyn Display,
    ) {
        self.log_failure(reporter, ends, None, flag, error);
    }

    fn log_failure(
        &self,
        reporter: Reporter,
        (ClientAddr(source), OrigDstAddr(destination)): (ClientAddr, OrigDstAddr),
        caller: Option<&SpiffeId>,
        flag: ResponseFlag,
        error: &dyn Display,
    ) {
        debug!(target: "proxy", response_flags = flag.label(), %error, "refused");
        self.counters.early_failures[reporter as usize][flag as usize].fetch_add(1, Relaxed);
        if let Some(suppressed) = self.throttles[flag as usize].admit() {
            warn!(
                target: "access",
                { src.addr = %culvert_mesh::canonical(source),
                src.identity = caller.map(SpiffeId::as_str),
                dst.addr = %culvert_mesh::canonical(destination),
                direction = reporter.direction(),
                error = %error,
                suppressed = (suppressed > 0).then_some(suppressed) },
                "connection failed"
            );
        }
    }
}

/// The workload at `source`, if that is known, and the caller's labels.
fn caller<'v>(
    view: &'v View,
    source: SocketAddr,
    peer: Option<&SpiffeId>,
    (baggage, is_remote): (Option<&[u8]>, bool),
) -> (Option<&'v Arc<Workload>>, PeerLabels) {
    // An address is believed only if it agrees with the certificate, and never gives a principal.
    let workload = view
        .workload_at(source.ip())
        .filter(|known| !is_remote && peer.is_none_or(|peer| *peer == known.identity));
    let labels = match (workload, peer) {
        (None, Some(peer)) => PeerLabels::described(baggage, peer),
        _ => PeerLabels {
            metadata: workload.map(|known| known.metadata.clone()),
            principal: peer.cloned(),
        },
    };
    (workload, labels)
}

fn service_name(
    service: &Option<Arc<Service>>,
    external: &Option<ExternalHost>,
) -> Option<Arc<ServiceName>> {
    let name = service.as_ref().map(|service| &service.name);
    name.or(external.as_ref().map(|host| &host.service))
        .cloned()
}

#[cfg(test)]
mod tests;
