//! A route out of the local workload, and why there may be none.

use std::net::SocketAddr;
use std::sync::Arc;

use culvert_identity::SpiffeId;

use super::inbound::Authority;
use crate::egress::ExternalHost;
use crate::{Service, Workload};

/// How to reach a destination.
#[derive(Debug, Clone)]
pub struct Route {
    /// The address to dial.
    pub next_hop: SocketAddr,
    /// The tunnel to open there, or `None` for plain TCP.
    pub tunnel: Option<HboneTarget>,
    /// The tunnel to open inside that one, if the next hop is another network's gateway.
    pub inner: Option<Box<InnerTunnel>>,
    /// The workload at the next hop, if it is known: the waypoint or the gateway, if there is one.
    pub workload: Option<Arc<Workload>>,
    /// The service that the caller addressed.
    pub service: Option<Arc<Service>>,
    /// The declared external host that it addressed.
    pub external: Option<ExternalHost>,
}

impl Route {
    /// The host to name to the next hop.
    pub fn hostname(&self) -> Option<&str> {
        let service = self.service.as_ref().map(|it| it.name.hostname.as_str());
        service.or_else(|| self.external.as_ref()?.resolved.as_deref())
    }

    /// What its CONNECT requests ask for.
    pub fn authority(&self) -> Option<Authority> {
        Some(match (&self.inner, self.tunnel.as_ref()?) {
            (Some(inner), _) => Authority::Service(inner.service.clone(), inner.port),
            (None, tunnel) => Authority::Address(tunnel.authority),
        })
    }

    /// The endpoint to pass over if this route fails.
    pub fn endpoint(&self) -> Option<&Arc<Workload>> {
        let remote = self.inner.as_ref().map(|inner| &inner.endpoint);
        remote.or(self.workload.as_ref())
    }

    /// Plain TCP to `next_hop`, of which nothing is known.
    pub fn plain(next_hop: SocketAddr) -> Self {
        Self {
            next_hop,
            tunnel: None,
            inner: None,
            workload: None,
            service: None,
            external: None,
        }
    }
}

/// The HBONE part of a [`Route`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HboneTarget {
    /// The authority of the CONNECT request, unless the route has an [`InnerTunnel`].
    pub authority: SocketAddr,
    /// The identities that the next hop may prove; never empty.
    pub identities: Arc<[SpiffeId]>,
}

/// The second tunnel of double HBONE. It runs inside a stream to another network's gateway, which
/// sees only TLS.
#[derive(Debug, Clone)]
pub struct InnerTunnel {
    /// The service that the caller addressed. With `port`, it is the authority of both requests.
    pub service: Arc<Service>,
    /// The service's port.
    pub port: u16,
    /// The identities that the far end may prove; never empty.
    pub identities: Arc<[SpiffeId]>,
    /// The endpoint that was drawn. It stands for all of that network, where the gateway chooses.
    pub endpoint: Arc<Workload>,
}

/// Why a connection has nowhere to go.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum RouteError {
    /// The connection was made to the proxy itself, not redirected to it.
    #[error(
        "{0} is the proxy's own port; connect to the real destination, under the redirect rules"
    )]
    OwnPort(SocketAddr),
    /// The service does not declare the port.
    #[error("service {0} has no port {1}")]
    UnknownPort(String, u16),
    /// No endpoint is healthy, serves the port and is close enough.
    #[error("service {0} has no usable endpoint for port {1}")]
    NoEndpoint(String, u16),
    /// The destination's waypoint is not in the mesh.
    #[error("the waypoint {0} is unknown")]
    UnknownWaypoint(String),
    /// The workload has no address of a usable family.
    #[error("workload {0} has no usable address")]
    NoAddress(String),
    /// DNS gave no address for a workload's hostname.
    #[error("cannot resolve {0}: {1}")]
    Unresolved(String, String),
    /// The destination is on another network, and cannot be reached from ours.
    #[error("{0} is on another network, and {1}")]
    OtherNetwork(String, &'static str),
    /// What the control plane said of the destination could not be used.
    #[error("the configuration of {0} was rejected: {1}")]
    Rejected(String, String),
}
