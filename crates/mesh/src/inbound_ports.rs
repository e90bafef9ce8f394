//! The ports of a workload that its proxy lets callers reach.

use std::collections::BTreeMap;
use std::net::SocketAddr;

/// Which ports callers may reach.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum InboundPorts {
    /// Every port but the proxy's own.
    All {
        /// The admin endpoint, which nobody may reach.
        admin: Option<SocketAddr>,
        /// The metrics and readiness ports. Scrapes and probes reach them through plaintext capture.
        status_ports: Vec<u16>,
    },
    /// Only these, each at the given address or else at the IP that the caller dialled.
    Listed(BTreeMap<u16, Option<SocketAddr>>),
}
