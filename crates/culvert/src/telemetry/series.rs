//! Traffic counters under typed keys.
//!
//! The prometheus crate's label vectors hash their values with no separator and never compare them,
//! so they can merge two workloads' series. These keys cannot.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, PoisonError, RwLock};

use culvert_identity::SpiffeId;
use culvert_mesh::{Profile, Registry, ServiceName, Workload};

/// Peers choose their own baggage, so they could otherwise make label sets without end.
pub(super) const MAX_LABEL_SETS: usize = 5000;

/// Callers choose the names under a wildcard, so past this many label sets they go by the wildcard.
pub(super) const MAX_WILDCARD_SETS: usize = 500;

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
}

impl Reporter {
    pub(super) const ALL: [Self; 2] = [Self::Source, Self::Destination];

    pub(super) fn label(self) -> &'static str {
        match self {
            Self::Source => "source",
            Self::Destination => "destination",
        }
    }

    pub(super) fn direction(self) -> &'static str {
        match self {
            Self::Source => "outbound",
            Self::Destination => "inbound",
        }
    }
}

/// Istio's `response_flags`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flag {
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
}

impl Flag {
    pub(super) const ALL: [Self; 7] = [
        Self::None,
        Self::Deny,
        Self::Connect,
        Self::TlsFailure,
        Self::H2HandshakeFailure,
        Self::NetworkPolicy,
        Self::IdentityError,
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
        }
    }
}

/// A counter for each [`Flag`].
pub(super) type ByFlag = [AtomicU64; Flag::ALL.len()];

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Labels {
    pub(super) reporter: Reporter,
    pub(super) mutual_tls: bool,
    pub(super) source: Side,
    pub(super) destination: Side,
    pub(super) service: Option<Arc<ServiceName>>,
    /// The wildcard host that `service` is a name under.
    pub(super) wildcard: Option<Arc<ServiceName>>,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Side {
    pub(super) profile: Option<Profile>,
    pub(super) principal: Option<SpiffeId>,
}

impl Side {
    pub(super) fn of(workload: &Workload) -> Self {
        Self {
            profile: Some(workload.profile.clone()),
            principal: Some(workload.identity.clone()),
        }
    }
}

/// The counters of one label set.
pub(super) struct Series {
    pub(super) labels: Labels,
    pub(super) opened: AtomicU64,
    pub(super) closed: ByFlag,
    /// Server to client.
    pub(super) sent: AtomicU64,
    /// Client to server.
    pub(super) received: AtomicU64,
    /// Sweeps since it last had a connection.
    idle: AtomicU64,
}

impl Series {
    fn open(self: &Arc<Self>) -> Arc<Self> {
        self.opened.fetch_add(1, Relaxed);
        self.idle.store(0, Relaxed);
        self.clone()
    }

    fn has_connections(&self) -> bool {
        let closed: u64 = self.closed.iter().map(|count| count.load(Relaxed)).sum();
        closed < self.opened.load(Relaxed)
    }
}

impl Labels {
    /// Whether they name a workload or a service that the mesh does not have.
    fn name_a_stranger(&self, mesh: &Registry) -> bool {
        let mut profiles = self.source.profile.iter().chain(&self.destination.profile);
        profiles.any(|profile| !mesh.has_profile(profile))
            || (self.service.as_ref())
                .is_some_and(|it| mesh.service(&it.namespace, &it.hostname).is_none())
    }
}

#[derive(Default)]
pub(super) struct Counters {
    table: RwLock<HashMap<Labels, Arc<Series>>>,
    /// Connections that were counted without their labels.
    pub(super) overflowed: AtomicU64,
    /// Dials that were made again at another endpoint.
    pub(super) retries: AtomicU64,
    /// The label sets in the table that have a wildcard.
    under_wildcards: AtomicUsize,
    pub(super) egress_refusals: [AtomicU64; EgressRefusal::LABELS.len()],
    pub(super) early_failures: [ByFlag; Reporter::ALL.len()],
}

impl Counters {
    /// Counts a connection in the series for `labels` or, once the table is full, one in which both sides are unknown.
    /// Totals stay right either way.
    pub(super) fn open(&self, labels: &Labels) -> Arc<Series> {
        if let Some(series) = self
            .table
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .get(labels)
        {
            return series.open();
        }
        if labels.wildcard.is_some() && self.under_wildcards.load(Relaxed) >= MAX_WILDCARD_SETS {
            let mut labels = labels.clone();
            labels.service = labels.wildcard.take();
            return self.open(&labels);
        }
        let mut table = self.table.write().unwrap_or_else(PoisonError::into_inner);
        let labels = if table.len() < MAX_LABEL_SETS || table.contains_key(labels) {
            labels.clone()
        } else {
            self.overflowed.fetch_add(1, Relaxed);
            Labels {
                source: Side::default(),
                destination: Side::default(),
                service: None,
                wildcard: None,
                ..*labels
            }
        };
        let new = |labels: &Labels| {
            (self.under_wildcards).fetch_add(labels.wildcard.is_some().into(), Relaxed);
            Arc::new(Series {
                labels: labels.clone(),
                opened: AtomicU64::new(0),
                closed: ByFlag::default(),
                sent: AtomicU64::new(0),
                received: AtomicU64::new(0),
                idle: AtomicU64::new(0),
            })
        };
        table.entry(labels).or_insert_with_key(new).open()
    }

    /// Forgets the series of departed workloads that have been idle for more than `patience` sweeps.
    pub(super) fn sweep(&self, mesh: &Registry, patience: u64) {
        let is_due = |series: &Series| series.idle.load(Relaxed) > patience;
        // New connections wait for the table, so it is held only to remove.
        for series in self.all() {
            if series.has_connections() {
                series.idle.store(0, Relaxed);
                continue;
            }
            series.idle.fetch_add(1, Relaxed);
            if is_due(&series) && series.labels.name_a_stranger(mesh) {
                let mut table = self.table.write().unwrap_or_else(PoisonError::into_inner);
                if is_due(&series) {
                    table.remove(&series.labels);
                    (self.under_wildcards)
                        .fetch_sub(series.labels.wildcard.is_some().into(), Relaxed);
                }
            }
        }
    }

    /// Every series. The copy lets a scrape take its time without holding up new connections.
    pub(super) fn all(&self) -> Vec<Arc<Series>> {
        self.table
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .values()
            .cloned()
            .collect()
    }
}
