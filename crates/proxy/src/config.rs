//! What the data path is to do, as plain checked data.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use culvert_dns::SearchList;
use culvert_hbone::Settings;

use crate::forward::Forward;

/// What a [`Proxy`](crate::Proxy) is started with. None of it changes while that runs.
#[derive(Clone)]
pub struct Config {
    /// The listeners that each workload gets.
    pub listeners: Vec<Listener>,
    /// Where each also takes DNS queries, if there is a resolver.
    pub dns_addresses: Vec<SocketAddr>,
    /// Where the names of external hosts are looked up.
    pub name_servers: Vec<SocketAddr>,
    /// Those for the hostnames of workloads and of forwards.
    pub workload_name_servers: Vec<SocketAddr>,
    /// What a workload's hostname may be short for.
    pub search_list: SearchList,
    /// Whether an application that wants a PROXY header is dialled on loopback.
    pub localhost_app_tunnel: bool,
    /// Whether each connection's verdict is logged.
    pub logs_verdicts: bool,
    /// Where the streams of inbound tunnels lead.
    pub stream_role: StreamRole,
    /// Whether workloads can appear after their addresses are in use.
    pub follows_xds: bool,
    /// How long a connection may wait for the control plane to describe its workload.
    pub workload_wait: Duration,
    /// For every tunnel. Its memory budget is the whole process's.
    pub tunnels: Settings,
    /// The options of every socket.
    pub sockets: Sockets,
    /// The caps on connections, tunnels and handshakes.
    pub limits: Limits,
    /// The number of worker threads, at least 1.
    pub workers: usize,
    /// The cores that the proxy is told it has, whatever it finds.
    pub stated_cores: Option<usize>,
    /// How long a drain waits for open connections before it cuts them.
    pub drain_deadline: Duration,
    /// Whether the HBONE server reads `baggage` and answers with its own.
    pub response_baggage: bool,
}

/// Where the streams of inbound tunnels lead.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StreamRole {
    /// To the local workload.
    Inbound,
    /// To external hosts.
    Gateway,
    /// To the services and workloads whose waypoint this is.
    Waypoint,
}

/// A TCP listener.
#[derive(Debug, Clone)]
pub struct Listener {
    /// `[::]` takes IPv4 as well.
    pub address: SocketAddr,
    /// What arrives there.
    pub kind: ListenerKind,
}

/// What arrives at a listener.
#[derive(Debug, Clone)]
pub enum ListenerKind {
    /// Connections for one remote workload.
    Forward(Arc<Forward>),
    /// Redirected outbound connections, routed by their original destination.
    Outbound,
    /// Outbound connections, routed by what their SOCKS5 request names.
    Socks5,
    /// HBONE tunnels.
    Hbone,
    /// Redirected inbound plaintext, routed by its original destination.
    CapturedPlaintext,
    /// Plaintext that counts as sent to this exposed port, at the IP that the caller dialled.
    Plaintext(u16),
    /// Plain TCP to an egress gateway, for this port of an external host.
    GatewayPlaintext(u16),
}

impl ListenerKind {
    /// The listener's name in logs and messages.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Forward(_) => "forward",
            Self::Outbound => "outbound",
            Self::Socks5 => "socks5",
            Self::Hbone => "inbound",
            Self::CapturedPlaintext | Self::Plaintext(_) | Self::GatewayPlaintext(_) => "plaintext",
        }
    }
}

/// How much the data path may hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    /// For the whole process.
    pub total: Counts,
    /// `None` if the proxy serves one workload.
    pub per_pod: Option<Counts>,
    /// The ceiling on all buffers together.
    pub buffered_bytes: usize,
}

/// A cap for each thing that is counted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Counts {
    /// Sockets, be they tunnels' or applications'.
    pub connections: usize,
    /// Tunnels in either direction.
    pub tunnels: usize,
    /// Inbound TLS handshakes that are under way.
    pub handshakes: usize,
}

/// Socket options.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sockets {
    /// `SO_MARK` for every socket of the data path.
    pub mark: Option<u32>,
    /// `SO_REUSEPORT` for every listener.
    pub reuse_port: bool,
    /// `None` sends no TCP keepalives.
    pub keepalive: Option<Keepalive>,
    /// `TCP_USER_TIMEOUT`.
    pub user_timeout: Option<Duration>,
    /// The source address that the application sees.
    pub original_source: OriginalSource,
}

/// TCP keepalives, within the kernel's limits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Keepalive {
    /// The silence before the first probe.
    pub time: Duration,
    /// The time between probes.
    pub interval: Duration,
    /// The probes that may go unanswered.
    pub retries: u32,
}

/// Whether the application is dialled from the caller's IP.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OriginalSource {
    /// Never.
    Off,
    /// If the process has the privilege.
    Try,
    /// Always. Without the privilege, the proxy does not start.
    Require,
}
