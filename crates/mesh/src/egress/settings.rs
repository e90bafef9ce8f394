//! What an operator has set for external hosts.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use culvert_identity::SpiffeId;

use super::Host;

/// What an operator has set, beside the entries.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Settings {
    /// Whether a destination that is neither in the mesh nor declared is refused.
    pub registry_only: bool,
    /// The gateways that entries may name.
    pub gateways: BTreeMap<String, Arc<EgressGateway>>,
    /// This proxy's name, if it is a gateway itself.
    pub gateway_name: Option<String>,
    /// Addresses that lead back to this gateway, such as a load balancer's.
    pub own_addresses: Vec<IpAddr>,
    /// The loopback, metadata and own addresses that an entry may send this gateway to.
    pub allowed_addresses: Vec<SocketAddr>,
}

/// How to reach an egress gateway.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EgressGateway {
    /// Where it is.
    pub host: Host,
    /// Its HBONE port and the identity that it must prove. `None` is plain TCP, to the port that
    /// the caller dialled.
    pub tunnel: Option<(u16, SpiffeId)>,
}
