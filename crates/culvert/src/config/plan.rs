//! What the proxy is to do, as plain checked data.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use culvert_control::{MeshSource, Sources, WorkloadInfo};
use culvert_dns::SearchList;
use culvert_hbone::Settings;
use culvert_identity::TlsSettings;
use culvert_net::{MemoryBudget, RelayLimits};
use culvert_proxy::metrics::Reporting;
use culvert_proxy::{Config, Limits, Listener, ListenerKind, Sockets, StreamRole};
use serde::Deserialize;

#[derive(Debug, Clone)]
pub(crate) struct Plan {
    pub(crate) sources: Sources,
    /// Each workload's listeners, forwards first and in the file's order.
    pub(crate) listeners: Vec<Listener>,
    /// The CNI agent's socket, for a node proxy.
    pub(crate) agent: Option<PathBuf>,
    /// A node proxy's own pod, if it knows which that is and has metrics to serve.
    pub(crate) own_pod: Option<OwnPod>,
    /// `None` unless the proxy answers its workloads' queries.
    pub(crate) dns: Option<Dns>,
    /// Where the names of external hosts are looked up.
    pub(crate) name_servers: Vec<SocketAddr>,
    /// The same for the hostnames of workloads and of forwards.
    pub(crate) workload_name_servers: Vec<SocketAddr>,
    pub(crate) search_list: SearchList,
    pub(crate) tls: TlsSettings,
    /// Whether an application that wants a PROXY header is dialled on loopback.
    pub(crate) localhost_app_tunnel: bool,
    pub(crate) logs_verdicts: bool,
    /// How long a connection may wait for the control plane to describe its workload.
    pub(crate) workload_wait: Duration,
    pub(crate) endpoints: Endpoints,
    pub(crate) tunnels: Tunnels,
    pub(crate) sockets: Sockets,
    pub(crate) limits: Limits,
    /// At least 1.
    pub(crate) workers: usize,
    /// The cores that the proxy is told it has, whatever it finds.
    pub(crate) stated_cores: Option<usize>,
    pub(crate) drain_deadline: Duration,
    /// Whether open connections are given to a successor, and taken from a predecessor.
    pub(crate) hands_over: bool,
    pub(crate) reporting: Reporting,
    /// How long the metric series of a departed workload may lie idle.
    pub(crate) series_expiry: Duration,
    /// Whether the HBONE server reads `baggage` and answers with its own.
    pub(crate) response_baggage: bool,
}

impl Plan {
    /// The part that the data path acts on.
    pub(crate) fn proxy_config(&self) -> Config {
        Config {
            listeners: self.listeners.clone(),
            dns_addresses: Vec::from_iter(self.dns.iter().flat_map(|it| it.addresses.clone())),
            name_servers: self.name_servers.clone(),
            workload_name_servers: self.workload_name_servers.clone(),
            search_list: self.search_list.clone(),
            localhost_app_tunnel: self.localhost_app_tunnel,
            logs_verdicts: self.logs_verdicts,
            stream_role: match (&self.sources.waypoint, &self.sources.egress.gateway_name) {
                (Some(_), _) => StreamRole::Waypoint,
                (None, Some(_)) => StreamRole::Gateway,
                (None, None) => StreamRole::Inbound,
            },
            follows_xds: matches!(self.sources.mesh, MeshSource::Xds(_)),
            workload_wait: self.workload_wait,
            tunnels: tunnel_settings(self),
            sockets: self.sockets,
            limits: self.limits,
            workers: self.workers,
            stated_cores: self.stated_cores,
            drain_deadline: self.drain_deadline,
            response_baggage: self.response_baggage,
        }
    }

    /// Whether it takes tunnels with nothing from which a policy could come.
    pub(crate) fn lets_in_any_identity(&self) -> bool {
        matches!(self.sources.mesh, MeshSource::Standalone { .. })
            && self.sources.policy.path.is_none()
            && self
                .listeners
                .iter()
                .any(|it| matches!(it.kind, ListenerKind::Hbone))
    }
}

/// The DNS proxy.
#[derive(Debug, Clone)]
pub(crate) struct Dns {
    /// The cluster's domain.
    pub(crate) domain: String,
    /// Where it listens in each pod.
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) has_ipv6: bool,
    /// Whose service wins when several have one hostname.
    pub(crate) preferred_namespace: Option<String>,
}

/// The pod that a node proxy runs in.
#[derive(Debug, Clone)]
pub(crate) struct OwnPod {
    pub(crate) info: WorkloadInfo,
    pub(crate) uid: Option<String>,
    /// Where it takes tunnels.
    pub(crate) hbone: SocketAddr,
    /// The one place that they may lead to.
    pub(crate) metrics: SocketAddr,
}

/// The proxy's own HTTP listeners. `None` is off.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Endpoints {
    /// Always on loopback.
    pub(crate) admin: Option<SocketAddr>,
    pub(crate) metrics: Option<SocketAddr>,
    pub(crate) readiness: Option<SocketAddr>,
}

impl Endpoints {
    /// Those that are on, with their names in logs and messages.
    pub(crate) fn named(&self) -> impl Iterator<Item = (&'static str, SocketAddr)> + use<> {
        let all = [
            ("admin", self.admin),
            ("metrics", self.metrics),
            ("readiness", self.readiness),
        ];
        all.into_iter()
            .filter_map(|(name, address)| Some((name, address?)))
    }
}

/// Overrides of the tunnel's settings. `None` keeps the default.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Tunnels {
    pub(crate) record_layer: RecordLayer,
    pub(crate) stream_window: Option<u32>,
    pub(crate) connection_window: Option<u32>,
    pub(crate) max_frame_size: Option<u32>,
    pub(crate) max_outbound_streams: Option<u32>,
    pub(crate) idle_timeout: Option<Duration>,
    pub(crate) half_closed_timeout: Option<Duration>,
    pub(crate) stall_timeout: Option<Duration>,
    pub(crate) handshake_timeout: Option<Duration>,
    pub(crate) response_timeout: Option<Duration>,
    pub(crate) ping_interval: Option<Duration>,
    pub(crate) ping_timeout: Option<Duration>,
    pub(crate) peer_timeout: Option<Duration>,
    pub(crate) records_per_key: Option<u64>,
    pub(crate) shortcut: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum RecordLayer {
    #[default]
    Culvert,
    Rustls,
}

fn tunnel_settings(plan: &Plan) -> Settings {
    let (overrides, default) = (&plan.tunnels, Settings::default());
    Settings {
        record_layer: match overrides.record_layer {
            RecordLayer::Culvert => culvert_hbone::RecordLayer::Native,
            RecordLayer::Rustls => culvert_hbone::RecordLayer::Rustls,
        },
        stream_window: overrides.stream_window.unwrap_or(default.stream_window),
        connection_window: overrides
            .connection_window
            .unwrap_or(default.connection_window),
        max_frame_size: overrides.max_frame_size.unwrap_or(default.max_frame_size),
        max_outbound_streams: overrides
            .max_outbound_streams
            .unwrap_or(default.max_outbound_streams),
        idle_timeout: overrides.idle_timeout.unwrap_or(default.idle_timeout),
        handshake_timeout: overrides
            .handshake_timeout
            .unwrap_or(default.handshake_timeout),
        response_timeout: overrides
            .response_timeout
            .unwrap_or(default.response_timeout),
        ping_interval: overrides.ping_interval.unwrap_or(default.ping_interval),
        ping_timeout: overrides.ping_timeout.unwrap_or(default.ping_timeout),
        peer_timeout: overrides.peer_timeout.unwrap_or(default.peer_timeout),
        records_per_key: overrides.records_per_key.unwrap_or(default.records_per_key),
        shortcut: overrides.shortcut,
        limits: Arc::new(RelayLimits {
            half_closed_timeout: overrides
                .half_closed_timeout
                .unwrap_or(default.limits.half_closed_timeout),
            stall_timeout: overrides
                .stall_timeout
                .unwrap_or(default.limits.stall_timeout),
            memory: MemoryBudget::new(plan.limits.buffered_bytes),
            hits: Arc::default(),
        }),
        ..default
    }
}
