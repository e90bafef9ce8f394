//! Traffic counters under typed keys.
//!
//! The prometheus crate's label vectors hash their values with no separator and never compare them,
//! so they can merge two workloads' series. These keys cannot.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError, RwLock};

use culvert_codec::codec;
use culvert_identity::SpiffeId;
use culvert_mesh::{MetadataFields, Registry, ServiceName, Workload, WorkloadMetadata};

use super::per_worker::{PerWorker, WorkerCounter};

/// Peers choose their own baggage, so they could otherwise make label sets without end.
pub(super) const MAX_LABEL_SETS: usize = 5000;

/// An identity gets another label set for its baggage while it holds less than this part of those
/// that are free: 1,000 when it is alone, which suits a gateway that speaks for many workloads.
const SHARE: usize = 4;

/// Callers choose the names under a wildcard. Each gets another of this many label sets while it
/// holds fewer than are free, and after that its names go by the wildcard.
pub(super) const MAX_WILDCARD_SETS: usize = 1000;

/// Why a connection to an external host was not made, policy aside.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum EgressRefusal {
    Undeclared,
    NoName,
    Unresolved,
    ForbiddenAddress,
}

impl EgressRefusal {
    /// In the order of the variants.
    pub(super) const LABELS: [&str; 4] =
        ["undeclared", "no_name", "unresolved", "forbidden_address"];
}

/// Which end of a connection this proxy is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Reporter {
    Source,
    Destination,
    /// Only in the labels of traffic. Everywhere else a waypoint counts as a destination.
    Waypoint,
}

impl Reporter {
    /// The two ends.
    pub(super) const ALL: [Self; 2] = [Self::Source, Self::Destination];

    pub(super) fn label(self) -> &'static str {
        match self {
            Self::Source => "source",
            Self::Destination => "destination",
            Self::Waypoint => "waypoint",
        }
    }

    pub(crate) fn direction(self) -> &'static str {
        match self {
            Self::Source => "outbound",
            Self::Destination | Self::Waypoint => "inbound",
        }
    }
}

/// Istio's `response_flags`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ResponseFlag {
    /// No fault of the mesh's, though the connection may have been reset.
    None,
    /// Refused by policy, at the start or after a change.
    Deny,
    /// No route, a refused CONNECT or a failed dial.
    Connect,
    TlsFailure,
    H2HandshakeFailure,
    /// The dial to a peer's HBONE port timed out, as it does when a NetworkPolicy drops it.
    NetworkPolicy,
    /// The peer's certificate is sound, but is somebody else's.
    IdentityError,
    /// A revocation list names the peer's certificate, or one above it.
    CertRevoked,
}

impl ResponseFlag {
    pub(super) const ALL: [Self; 8] = [
        Self::None,
        Self::Deny,
        Self::Connect,
        Self::TlsFailure,
        Self::H2HandshakeFailure,
        Self::NetworkPolicy,
        Self::IdentityError,
        Self::CertRevoked,
    ];

    pub(super) fn label(self) -> &'static str {
        match self {
            Self::None => "-",
            Self::Deny => "DENY",
            Self::Connect => "CONNECT",
            Self::TlsFailure => "TLS_FAILURE",
            Self::H2HandshakeFailure => "H2_HANDSHAKE_FAILURE",
            Self::NetworkPolicy => "NETWORK_POLICY",
            Self::IdentityError => "IDENTITY_ERROR",
            Self::CertRevoked => "CERT_REVOKED",
        }
    }
}

/// A counter for each [`ResponseFlag`].
pub(super) type CountsByFlag = [AtomicU64; ResponseFlag::ALL.len()];

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Labels {
    pub(super) reporter: Reporter,
    pub(super) mutual_tls: bool,
    pub(super) source: PeerLabels,
    pub(super) destination: PeerLabels,
    pub(super) service: Option<Arc<ServiceName>>,
    /// The wildcard host that `service` is a name under.
    pub(super) wildcard: Option<Arc<ServiceName>>,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct PeerLabels {
    pub(super) metadata: Option<WorkloadMetadata>,
    pub(super) principal: Option<SpiffeId>,
}

impl PeerLabels {
    pub(super) fn fields(&self) -> MetadataFields<'_> {
        self.metadata
            .as_ref()
            .map(|metadata| metadata.fields())
            .unwrap_or_default()
    }

    pub(super) fn described(baggage: Option<&[u8]>, identity: &SpiffeId) -> Self {
        Self {
            metadata: Some(WorkloadMetadata::from_baggage(
                baggage.unwrap_or_default(),
                identity,
            )),
            principal: Some(identity.clone()),
        }
    }

    pub(super) fn of(workload: &Workload) -> Self {
        Self {
            metadata: Some(workload.metadata.clone()),
            principal: Some(workload.identity.clone()),
        }
    }
}

/// The counters of one label set.
pub(super) struct Series {
    pub(super) labels: Labels,
    pub(super) opened: AtomicU64,
    pub(super) closed: CountsByFlag,
    pub(super) bytes: PerWorker<ByteCounts>,
    /// The identity whose baggage made it.
    claimant: Option<SpiffeId>,
    /// Sweeps since it last had a connection.
    idle: AtomicU64,
}

/// One worker's part of the bytes of a series. It has a cache line to itself.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct ByteCounts {
    /// Server to client.
    pub(super) sent: WorkerCounter,
    /// Client to server.
    pub(super) received: WorkerCounter,
}

impl Series {
    fn open(self: &Arc<Self>) -> Arc<Self> {
        self.opened.fetch_add(1, Relaxed);
        self.idle.store(0, Relaxed);
        self.clone()
    }

    pub(super) fn connections(&self) -> u64 {
        let closed: u64 = self.closed.iter().map(|count| count.load(Relaxed)).sum();
        self.opened.load(Relaxed).saturating_sub(closed)
    }
}

impl Labels {
    /// The side that is not the local workload.
    pub(super) fn peer(&self) -> &PeerLabels {
        match self.reporter {
            Reporter::Source => &self.destination,
            Reporter::Destination | Reporter::Waypoint => &self.source,
        }
    }

    /// With only what the certificate of the peer, who is `identity`, says about it.
    fn without_baggage(&self, identity: &SpiffeId) -> Self {
        let mut labels = self.clone();
        *match self.reporter {
            Reporter::Source => &mut labels.destination,
            Reporter::Destination | Reporter::Waypoint => &mut labels.source,
        } = PeerLabels::described(None, identity);
        labels
    }

    pub(super) fn unknown(&self) -> Self {
        Self {
            source: PeerLabels::default(),
            destination: PeerLabels::default(),
            service: None,
            wildcard: None,
            ..*self
        }
    }

    /// Whether they name a workload or a service that the mesh does not have.
    pub(super) fn name_unlisted(&self, mesh: &Registry) -> bool {
        let mut metadata = self
            .source
            .metadata
            .iter()
            .chain(&self.destination.metadata);
        metadata.any(|metadata| !mesh.has_metadata(metadata))
            || (self.service.as_ref())
                .is_some_and(|it| mesh.service(&it.namespace, &it.hostname).is_none())
    }
}

#[derive(Default)]
struct Table {
    series: HashMap<Labels, Arc<Series>>,
    /// How many of them each identity is the claimant of.
    claimed: IdentityCounts,
    /// How many of each caller's have a wildcard.
    under_wildcards: IdentityCounts,
}

/// A count for each identity, and one for all who have none.
#[derive(Default)]
pub(super) struct IdentityCounts {
    counts: HashMap<Option<SpiffeId>, usize>,
    total: usize,
}

impl IdentityCounts {
    pub(super) fn of(&self, id: Option<&SpiffeId>) -> usize {
        self.counts.get(&id.cloned()).copied().unwrap_or(0)
    }

    pub(super) fn add(&mut self, id: Option<&SpiffeId>) {
        *self.counts.entry(id.cloned()).or_default() += 1;
        self.total += 1;
    }

    pub(super) fn remove(&mut self, id: Option<&SpiffeId>) {
        if let Entry::Occupied(mut count) = self.counts.entry(id.cloned()) {
            self.total -= 1;
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}

impl Table {
    /// The series for `labels`, if there is one or there is room for one.
    fn admit(&mut self, labels: &Labels, claimant: Option<&SpiffeId>) -> Option<Arc<Series>> {
        let free = MAX_LABEL_SETS.saturating_sub(self.series.len());
        let held = self.claimed.of(claimant);
        (held * SHARE < free || self.series.contains_key(labels))
            .then(|| self.get_or_insert(labels, claimant))
    }

    fn has_room_under_wildcards(&self, caller: Option<&SpiffeId>) -> bool {
        self.under_wildcards.of(caller) + self.under_wildcards.total < MAX_WILDCARD_SETS
    }

    fn get_or_insert(&mut self, labels: &Labels, claimant: Option<&SpiffeId>) -> Arc<Series> {
        let new = |labels: &Labels| {
            if labels.wildcard.is_some() {
                self.under_wildcards.add(labels.source.principal.as_ref());
            }
            if claimant.is_some() {
                self.claimed.add(claimant);
            }
            Arc::new(Series {
                labels: labels.clone(),
                opened: AtomicU64::new(0),
                closed: CountsByFlag::default(),
                bytes: PerWorker::default(),
                claimant: claimant.cloned(),
                idle: AtomicU64::new(0),
            })
        };
        let entry = self.series.entry(labels.clone());
        entry.or_insert_with_key(new).clone()
    }

    fn remove(&mut self, series: &Series) {
        self.series.remove(&series.labels);
        if series.labels.wildcard.is_some() {
            self.under_wildcards
                .remove(series.labels.source.principal.as_ref());
        }
        self.claimed.remove(series.claimant.as_ref());
    }
}

#[derive(Default)]
pub(super) struct Counters {
    table: RwLock<Table>,
    /// Connections that were counted without their labels.
    pub(super) overflowed: AtomicU64,
    /// Requests that were.
    pub(super) overflowed_requests: AtomicU64,
    /// Dials that were made again at another endpoint.
    pub(super) retries: AtomicU64,
    /// Connections whose payload stayed in the process.
    pub(super) shortcuts: AtomicU64,
    /// Connections whose workload had a DNS name in place of an address.
    pub(super) workload_lookups: AtomicU64,
    /// Tunnels that were refused or cut as revoked.
    pub(super) revoked: [AtomicU64; Reporter::ALL.len()],
    pub(super) egress_refusals: [AtomicU64; EgressRefusal::LABELS.len()],
    pub(super) early_failures: [CountsByFlag; Reporter::ALL.len()],
}

impl Counters {
    /// Counts a connection in the series for `labels`, in which `claimant` has described itself.
    ///
    /// Past the claimant's share, its description is left out. Once the table is full, both sides
    /// are unknown. Totals stay right either way.
    pub(super) fn open(&self, labels: &Labels, claimant: Option<&SpiffeId>) -> Arc<Series> {
        let table = self.table.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(series) = table.series.get(labels) {
            return series.open();
        }
        let is_folded = labels.wildcard.is_some()
            && !table.has_room_under_wildcards(labels.source.principal.as_ref());
        drop(table);
        if is_folded {
            let mut labels = labels.clone();
            labels.service = labels.wildcard.take();
            return self.open(&labels, claimant);
        }
        let mut table = self.table.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(series) = table.admit(labels, claimant) {
            return series.open();
        }
        self.overflowed.fetch_add(1, Relaxed);
        claimant
            .and_then(|id| table.admit(&labels.without_baggage(id), None))
            .unwrap_or_else(|| table.get_or_insert(&labels.unknown(), None))
            .open()
    }

    /// Forgets the series of departed workloads that have been idle for more than `max_idle` sweeps.
    pub(super) fn sweep(&self, mesh: &Registry, max_idle: u64) {
        let is_due = |series: &Series| series.idle.load(Relaxed) > max_idle;
        // New connections wait for the table, so it is held only to remove.
        for series in self.all() {
            if series.connections() > 0 {
                series.idle.store(0, Relaxed);
                continue;
            }
            series.idle.fetch_add(1, Relaxed);
            if is_due(&series) && series.labels.name_unlisted(mesh) {
                let mut table = self.table.write().unwrap_or_else(PoisonError::into_inner);
                if is_due(&series) {
                    table.remove(&series);
                }
            }
        }
    }

    /// Every series. The copy lets a scrape take its time without holding up new connections.
    pub(super) fn all(&self) -> Vec<Arc<Series>> {
        self.table
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .series
            .values()
            .cloned()
            .collect()
    }
}

codec! { enum Reporter { Source, Destination, Waypoint } }

codec! { struct Labels { reporter, mutual_tls, source, destination, service, wildcard } }

codec! { struct PeerLabels { metadata, principal } }
