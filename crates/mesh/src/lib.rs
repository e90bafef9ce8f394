//! Immutable snapshots of workloads, services and policy, and routing over them.
//!
//! Nothing here touches a socket, a file or the clock.

pub mod egress;
mod forwarded;
mod inbound_ports;
mod index;
mod metadata;
mod model;
mod registry;
mod route;
pub mod service_entry;
mod service_index;
mod snapshot;
mod target_policies;
mod view;
mod waypoint_binding;

use std::net::SocketAddr;

pub use forwarded::{forwarded, host as forwarded_host};
pub use inbound_ports::InboundPorts;
pub use metadata::{MetadataFields, WorkloadMetadata};
pub use model::{
    AppProtocol, ApplicationTunnel, Balancing, EndpointSource, Family, GatewayAddress,
    GatewayTarget, Locality, NamespacedHost, Ports, Protocol, Scope, Service, ServiceName,
    Workload,
};
pub use registry::Registry;
pub use route::{
    Authority, BoundDestination, HboneTarget, InboundError, InboundRoute, InnerTunnel, Lookup,
    OutboundRoute, Route, RouteError,
};
pub use snapshot::{Awaited, Snapshot};
pub use target_policies::TargetPolicies;
pub use view::View;
pub use waypoint_binding::ServiceBinding;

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
