//! One connection's counters, and its line in the access log.

use std::cell::Cell;
use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use culvert_codec::codec;
use culvert_http::Names;
use culvert_identity::SpiffeId;
use culvert_mesh::{Authority, ServiceName, View, Workload, canonical};
use tracing::{Level, debug, event};

use super::series::{ByteCounts, Counters, Labels, PeerLabels, Reporter, ResponseFlag, Series};

/// The log of an open connection. It holds no text of its own, and formats none until it logs.
///
/// Dropping it without [`close`](Self::close) records a connection that the proxy cut.
pub(crate) struct ConnectionLog {
    series: Arc<Series>,
    /// This worker's part of that.
    bytes: Arc<ByteCounts>,
    /// The true labels, if the table had no room for them.
    overflow: Option<Box<Labels>>,
    ends: LogFields,
    started: Instant,
    sent: Cell<u64>,
    received: Cell<u64>,
    log: bool,
    closed: Cell<bool>,
}

/// What the access log knows beyond the metric labels.
pub(super) struct LogFields {
    pub(super) source: SocketAddr,
    pub(super) source_workload: Option<Arc<Workload>>,
    pub(super) destination: SocketAddr,
    pub(super) destination_workload: Option<Arc<Workload>>,
    pub(super) authority: Option<Authority>,
    /// Where the caller meant to go, before any service or waypoint was resolved.
    pub(super) original: SocketAddr,
}

/// An open connection, as the configuration dump lists it.
pub struct OpenConnection {
    /// Whether it leads to the local workload, or through the gateway.
    pub is_inbound: bool,
    /// Whether it is a stream in an HBONE tunnel.
    pub is_tunnelled: bool,
    /// The address of its client.
    pub source: SocketAddr,
    /// Where the client meant to go.
    pub original: SocketAddr,
    /// The address that was dialled: the next hop, or for an inbound connection the proxy's.
    pub actual: SocketAddr,
    /// The service or the external host that the client addressed.
    pub service: Option<Arc<ServiceName>>,
}

impl ConnectionLog {
    pub(super) fn open(
        counters: &Counters,
        labels: Labels,
        ends: LogFields,
        started: Instant,
        log: bool,
    ) -> Self {
        // A peer that the mesh does not list has described itself.
        let unlisted = match labels.reporter {
            Reporter::Source => ends.destination_workload.is_none(),
            Reporter::Destination | Reporter::Waypoint => ends.source_workload.is_none(),
        };
        let series = counters.open(
            &labels,
            labels.peer().principal.as_ref().filter(|_| unlisted),
        );
        Self {
            overflow: (series.labels != labels).then(|| Box::new(labels)),
            bytes: series.bytes.own(),
            series,
            ends,
            started,
            sent: Cell::new(0),
            received: Cell::new(0),
            log,
            closed: Cell::new(false),
        }
    }

    /// Counts bytes from the server to the client, whichever end this proxy is.
    pub(crate) fn add_sent(&self, bytes: u64) {
        self.sent.update(|sum| sum + bytes);
        self.bytes.sent.add(bytes);
    }

    /// Counts bytes from the client to the server, whichever end this proxy is.
    pub(crate) fn add_received(&self, bytes: u64) {
        self.received.update(|sum| sum + bytes);
        self.bytes.received.add(bytes);
    }

    /// Records the end, once. For a denial, `error` is the verdict, which names the rule.
    pub(crate) fn close(&self, flag: ResponseFlag, error: Option<&dyn Display>) {
        if self.closed.replace(true) {
            return;
        }
        self.series.closed[flag as usize].fetch_add(1, Relaxed);
        debug!(target: "proxy", response_flags = flag.label(), error = error.map(display), "closed");
        match (flag, error) {
            _ if !self.log => {}
            // ztunnel's words, which people's alerts look for.
            (ResponseFlag::Deny, Some(error)) => {
                self.write_log(Some(&format_args!("policy rejection: {error}")))
            }
            _ => self.write_log(error),
        }
    }

    pub(crate) fn describe(&self) -> OpenConnection {
        let labels = self.labels();
        OpenConnection {
            is_inbound: labels.reporter != Reporter::Source,
            is_tunnelled: labels.mutual_tls,
            source: self.ends.source,
            original: self.ends.original,
            actual: self.ends.destination,
            service: labels.service.clone(),
        }
    }

    pub(super) fn names(&self) -> Names<'_> {
        let labels = self.labels();
        let (source, destination, ends) = (&labels.source, &labels.destination, &self.ends);
        Names {
            source_workload: name(&ends.source_workload, source),
            source_namespace: known(source.fields().namespace),
            destination_workload: name(&ends.destination_workload, destination),
            destination_namespace: known(destination.fields().namespace),
            service: labels.service.as_ref().map(|it| it.hostname.as_str()),
        }
    }

    pub(super) fn labels(&self) -> &Labels {
        self.overflow.as_deref().unwrap_or(&self.series.labels)
    }

    fn write_log(&self, error: Option<&dyn Display>) {
        let labels = self.labels();
        let (source, destination, ends) = (&labels.source, &labels.destination, &self.ends);
        let names = self.names();
        // Unlike the metrics, the log counts from the local workload's side.
        let (sent, received) = match labels.reporter {
            Reporter::Source => (&self.received, &self.sent),
            Reporter::Destination | Reporter::Waypoint => (&self.sent, &self.received),
        };
        // A level is part of a call site, so each needs its own expansion.
        macro_rules! line {
            ($level:expr) => {
                event!(
                    target: "access",
                    $level,
                    src.addr = %canonical(ends.source),
                    src.workload = names.source_workload,
                    src.namespace = names.source_namespace,
                    src.identity = identity(labels, source),
                    src.cluster = known(source.fields().cluster),
                    dst.addr = %canonical(ends.destination),
                    dst.hbone_addr = ends.authority.as_ref().map(display),
                    dst.service = names.service,
                    dst.workload = names.destination_workload,
                    dst.namespace = names.destination_namespace,
                    dst.identity = identity(labels, destination),
                    dst.cluster = known(destination.fields().cluster),
                    direction = labels.reporter.direction(),
                    bytes_sent = sent.get(),
                    bytes_recv = received.get(),
                    duration = %format_args!("{}ms", self.started.elapsed().as_millis()),
                    error = error.map(display),
                    "connection complete"
                )
            };
        }
        match error {
            None => line!(Level::INFO),
            Some(_) => line!(Level::ERROR),
        }
    }
}

impl Drop for ConnectionLog {
    fn drop(&mut self) {
        self.close(
            ResponseFlag::None,
            Some(&"cut by the proxy before it ended"),
        );
    }
}

fn name<'a>(workload: &'a Option<Arc<Workload>>, side: &'a PeerLabels) -> Option<&'a str> {
    known(
        workload
            .as_ref()
            .map_or(side.fields().workload, |workload| &workload.name),
    )
}

fn identity<'a>(labels: &Labels, side: &'a PeerLabels) -> Option<&'a str> {
    side.principal
        .as_ref()
        .filter(|_| labels.mutual_tls)
        .map(SpiffeId::as_str)
}

fn known(value: &str) -> Option<&str> {
    (!value.is_empty()).then_some(value)
}

/// A [`ConnectionLog`] as plain data. Workloads go by their uids.
pub(crate) struct SavedLog {
    labels: Labels,
    source: (SocketAddr, Option<Arc<str>>),
    destination: (SocketAddr, Option<Arc<str>>),
    authority: Option<SavedAuthority>,
    original: SocketAddr,
    started: Instant,
    sent: u64,
    received: u64,
}

codec! {
    struct SavedLog {
        labels, source, destination, authority, original, started, sent, received,
    } check |it| it.sent.max(it.received) < 1 << 62
}

enum SavedAuthority {
    Address(SocketAddr),
    Service(Arc<ServiceName>, u16),
}

codec! { enum SavedAuthority { Address(address), Service(name, port) } }

impl ConnectionLog {
    /// Where the caller meant to go. For an inbound connection, that is what policy sees.
    pub(crate) fn original(&self) -> SocketAddr {
        self.ends.original
    }

    /// What its CONNECT request asked for.
    pub(crate) fn authority(&self) -> Option<&Authority> {
        self.ends.authority.as_ref()
    }

    pub(crate) fn save(&self) -> SavedLog {
        let LogFields {
            source,
            source_workload,
            destination,
            destination_workload,
            authority,
            original,
        } = &self.ends;
        let uid = |workload: &Option<Arc<Workload>>| workload.as_ref().map(|it| it.uid.clone());
        SavedLog {
            labels: self.labels().clone(),
            source: (*source, uid(source_workload)),
            destination: (*destination, uid(destination_workload)),
            authority: authority.as_ref().map(|authority| match authority {
                Authority::Address(address) => SavedAuthority::Address(*address),
                Authority::Service(it, port) => SavedAuthority::Service(it.name.clone(), *port),
            }),
            original: *original,
            started: self.started,
            sent: self.sent.get(),
            received: self.received.get(),
        }
    }

    /// Leaves the connection's end for another process to count and to log.
    pub(crate) fn release(&self) {
        self.closed.set(true);
    }

    /// It counts as opened here too, so that opened less closed is still what a process has open.
    /// Its earlier bytes are in its log line, and not in our metrics.
    pub(super) fn restore(counters: &Counters, saved: SavedLog, view: &View, log: bool) -> Self {
        let workload = |uid: Option<Arc<str>>| match uid? {
            uid if uid == view.local().uid => Some(view.local().clone()),
            uid => view.registry().workload(&uid).cloned(),
        };
        let ends = LogFields {
            source: saved.source.0,
            source_workload: workload(saved.source.1),
            destination: saved.destination.0,
            destination_workload: workload(saved.destination.1),
            authority: saved.authority.and_then(|authority| match authority {
                SavedAuthority::Address(address) => Some(Authority::Address(address)),
                SavedAuthority::Service(name, port) => {
                    let service = view.registry().service(&name.namespace, &name.hostname)?;
                    Some(Authority::Service(service.clone(), port))
                }
            }),
            original: saved.original,
        };
        let this = Self::open(counters, saved.labels, ends, saved.started, log);
        this.sent.set(saved.sent);
        this.received.set(saved.received);
        this
    }
}
