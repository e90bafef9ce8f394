//! Immutable snapshots of workloads, services and policy, and routing over them.
//!
//! Nothing here touches a socket, a file or the clock.

mod balance;
pub mod egress;
mod forwarded;
mod inbound;
mod index;
mod model;
mod outbound;
mod profile;
mod registry;
mod snapshot;
mod view;

use std::net::SocketAddr;

pub use forwarded::forwarded;
pub use inbound::{Authority, Exposure, Inbound, InboundError};
pub use model::{
    Balancing, Family, Gateway, GatewayTarget, NamespacedHost, Place, Ports, Scope, Service,
    ServiceName, Workload,
};
pub use outbound::{Lookup, Outbound, Route, RouteError, Tunnel};
pub use profile::{Profile, ProfileFields};
pub use registry::Registry;
pub use snapshot::{Awaited, Snapshot};
pub use view::View;

/// Where captured outbound connections arrive.
pub const OUTBOUND_PORT: u16 = 15001;
/// Where captured inbound plaintext arrives.
pub const PLAINTEXT_PORT: u16 = 15006;
/// Where HBONE tunnels arrive.
pub const HBONE_PORT: u16 = 15008;

const CAPTURE_PORTS: [u16; 3] = [OUTBOUND_PORT, PLAINTEXT_PORT, HBONE_PORT];

/// Unmaps the IPv4 addresses that a dual-stack socket reports as IPv6.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip if ip.is_ipv4() => SocketAddr::new(ip, address.port()),
        _ => address,
    }
}
