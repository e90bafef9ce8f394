//! The flags that say what is redirected.

use clap::value_parser;

use super::lists::{self, Cidr, List, Ports, Selection};

pub(super) const DNS_PORT: u16 = 53;

/// What is redirected.
#[derive(clap::Args)]
pub(super) struct Capture {
    #[command(flatten)]
    pub(super) proxy: Proxy,
    /// Also redirect DNS, over UDP and TCP, to the proxy's port 15053
    #[arg(long)]
    pub(super) dns: bool,
    /// Capture only these ports of the pod [default: *]
    #[arg(long, value_name = "LIST")]
    pub(super) include_inbound_ports: Vec<Selection<Ports>>,
    /// Let plaintext reach these ports directly, with no policy
    #[arg(long, value_name = "LIST")]
    pub(super) exclude_inbound_ports: Vec<List<Ports>>,
    /// Let plaintext from these addresses reach the pod directly, with no policy
    #[arg(long, value_name = "LIST")]
    pub(super) exclude_inbound_cidrs: Vec<List<Cidr>>,
    /// Capture only connections to these ports, or to an included CIDR
    #[arg(long, value_name = "LIST")]
    pub(super) include_outbound_ports: Vec<Selection<Ports>>,
    /// Capture only connections to these addresses, or to an included port
    #[arg(long, value_name = "LIST")]
    pub(super) include_outbound_cidrs: Vec<Selection<Cidr>>,
    /// Leave connections to these ports alone
    #[arg(long, value_name = "LIST")]
    pub(super) exclude_outbound_ports: Vec<List<Ports>>,
    /// Leave connections to these addresses alone
    #[arg(long, value_name = "LIST")]
    pub(super) exclude_outbound_cidrs: Vec<List<Cidr>>,
    /// The proxy's metrics and readiness ports, which scrapes and probes reach directly
    #[arg(long, value_name = "LIST", default_value = "15020,15021")]
    pub(super) status_ports: List<Ports>,
}

/// How the proxy's own sockets are known. Without that it would be sent its own connections.
#[derive(clap::Args)]
#[group(required = true)]
pub(super) struct Proxy {
    /// The user that the proxy, and nothing else in the pod, runs as
    #[arg(long = "proxy-uid", value_name = "UID", value_parser = value_parser!(u32).range(..i64::from(u32::MAX)))]
    pub(super) uid: Option<u32>,
    /// The group that the proxy, and nothing else in the pod, runs as
    #[arg(long = "proxy-gid", value_name = "GID", value_parser = value_parser!(u32).range(..i64::from(u32::MAX)))]
    pub(super) gid: Option<u32>,
    /// The proxy's PACKET_MARK. Its connections to istiod and for JWT keys do not carry it
    #[arg(long = "proxy-mark", value_name = "MARK", value_parser = lists::mark)]
    pub(super) mark: Option<u32>,
}
