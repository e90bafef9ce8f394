//! Where an inbound connection goes. Policy is asked afterwards, about the destination found here.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use culvert_identity::SpiffeId;

use crate::egress::ExternalHost;
use crate::service_index::IndexedService;
use crate::view::Address;
use crate::{CAPTURE_PORTS, InboundPorts, Service, View, canonical, forwarded};

/// The longest DNS name, a colon and a port.
const MAX_AUTHORITY: usize = 253 + 6;

/// An inbound connection's destination.
#[derive(Debug, Clone)]
pub struct InboundRoute {
    /// The destination as policy sees it: the IP that was dialled, and the final port.
    pub destination: SocketAddr,
    /// Where the application listens.
    pub application: SocketAddr,
    /// The destination to give in a PROXY header, if the application wants one.
    pub proxy_protocol: Option<SocketAddr>,
    /// What the CONNECT request asked for; `None` for plaintext.
    pub authority: Option<Authority>,
    /// The service that the caller addressed or, failing that, one served on this port.
    pub service: Option<Arc<Service>>,
    /// At a gateway, the external host that it addressed.
    pub external: Option<ExternalHost>,
}

/// The authority of a CONNECT request.
#[derive(Debug, Clone)]
pub enum Authority {
    /// `IP:port`.
    Address(SocketAddr),
    /// A service's hostname and one of its ports.
    Service(Arc<Service>, u16),
}

impl fmt::Display for Authority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Service(service, port) => write!(f, "{}:{port}", service.name.hostname),
        }
    }
}

/// Why an inbound connection is refused before policy is asked.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum InboundError {
    /// The authority lacks a host or a port.
    #[error("the CONNECT authority is not HOST:PORT")]
    BadAuthority,
    /// The authority names another machine.
    #[error("the CONNECT authority {authority} is not the IP that was dialled, {dialled}")]
    ForeignAuthority {
        /// What was asked for.
        authority: SocketAddr,
        /// The local IP of the tunnel.
        dialled: IpAddr,
    },
    /// No service has this hostname.
    #[error("no service has the hostname {0:?}")]
    UnknownHost(String),
    /// The service's port leads to no port of this workload.
    #[error("service {0} has no target for port {1}")]
    UnmappedPort(String, u16),
    /// The port is one of the proxy's.
    #[error("port {0} is the proxy's own")]
    OwnPort(u16),
    /// The configuration does not list the port.
    #[error("port {0} is not exposed; list it under inbound.ports")]
    NotExposed(u16),
    /// A caller in plaintext could write any identity in its PROXY header.
    #[error("port {0} is the workload's applicationTunnel, which only the proxy may reach")]
    ApplicationTunnel(u16),
    /// A PROXY header cannot hold a hostname.
    #[error("service {0} has no address to give in a PROXY header")]
    NoAddress(String),
    /// The caller has taken this proxy for the waypoint of something that has another, or none.
    #[error("istiod has not made this the waypoint of {0}")]
    NotBound(String),
    /// A waypoint does not know the policies and routes of the destination's namespace.
    #[error("the namespace {0} has not been read from the Kubernetes API; see the kube log")]
    Unread(String),
}

impl InboundError {
    /// The status of the response to the CONNECT request.
    pub fn status(&self) -> u16 {
        match self {
            Self::BadAuthority | Self::ForeignAuthority { .. } | Self::NotBound(_) => 400,
            Self::UnknownHost(_)
            | Self::UnmappedPort(..)
            | Self::OwnPort(_)
            | Self::NotExposed(_)
            | Self::ApplicationTunnel(_)
            | Self::NoAddress(_)
            | Self::Unread(_) => 503,
        }
    }
}

impl View {
    /// Routes a CONNECT request, given its `:authority` and `forwarded` header, that came through a
    /// tunnel accepted at the local IP `dialled`.
    pub fn inbound_hbone(
        &self,
        dialled: IpAddr,
        authority: &[u8],
        forwarded: Option<&[u8]>,
    ) -> Result<InboundRoute, InboundError> {
        let tunnel = self.local().application_tunnel;
        let (dialled, inbound_ports) = (dialled.to_canonical(), &*self.inbound_ports);
        let authority = self.parse_authority(authority)?;
        let (port, service) = match &authority {
            &Authority::Address(authority) if authority.ip() != dialled => {
                let target = self.at(authority);
                let is_ours = target
                    .as_ref()
                    .is_some_and(|it| self.is_waypoint_of(it, dialled));
                if !is_ours && tunnel.is_none() {
                    return Err(InboundError::ForeignAuthority { authority, dialled });
                }
                match target {
                    Some(Address::Service(service)) => (authority.port(), Some(service.clone())),
                    _ => (authority.port(), None),
                }
            }
            Authority::Address(address) => (
                address.port(),
                self.local_service(address.port(), forwarded.and_then(forwarded::host)),
            ),
            Authority::Service(service, port) => {
                let own = self
                    .local_services()
                    .find(|(own, _)| Arc::ptr_eq(&own.service, service));
                let target = tunnel
                    .and_then(|it| it.port)
                    .or_else(|| service.target_port(own.map(|(_, ports)| ports), *port))
                    .ok_or_else(|| {
                        InboundError::UnmappedPort(service.name.hostname.clone(), *port)
                    })?;
                (target, Some(service.clone()))
            }
        };
        let port = tunnel.and_then(|it| it.port).unwrap_or(port);
        if matches!(inbound_ports, InboundPorts::All { status_ports, .. } if status_ports.contains(&port))
        {
            return Err(InboundError::OwnPort(port));
        }
        // The authority gives only the port, so the proxy can never be an open relay.
        let destination = SocketAddr::new(dialled, port);
        let application = inbound_ports.application(destination)?;
        let wants_header = tunnel.is_some_and(|it| it.is_proxy_protocol);
        // The header may be sent to loopback, where the admin endpoint is.
        if wants_header
            && matches!(inbound_ports, InboundPorts::All { admin: Some(admin), .. } if admin.port() == port)
        {
            return Err(InboundError::OwnPort(port));
        }
        let proxy_protocol = wants_header.then(|| self.address_of(&authority));
        Ok(InboundRoute {
            destination,
            application,
            proxy_protocol: proxy_protocol.transpose()?,
            authority: Some(authority),
            service,
            external: None,
        })
    }

    /// Routes a plaintext connection that was made to `destination`.
    pub fn inbound_plaintext(&self, destination: SocketAddr) -> Result<InboundRoute, InboundError> {
        let (destination, tunnel) = (canonical(destination), self.local().application_tunnel);
        if tunnel.is_some_and(|it| {
            it.is_proxy_protocol && it.port.is_none_or(|port| port == destination.port())
        }) {
            return Err(InboundError::ApplicationTunnel(destination.port()));
        }
        Ok(InboundRoute {
            destination,
            proxy_protocol: None,
            application: self.inbound_ports.application(destination)?,
            authority: None,
            service: self.local_service(destination.port(), None),
            external: None,
        })
    }

    /// Whether the local workload's `port` is declared TCP or TLS, by the workload itself or by the
    /// `service` that a caller came through.
    pub fn is_declared_tcp(&self, port: u16, service: Option<&Arc<Service>>) -> bool {
        let declares = |service: &Arc<Service>| {
            let mut local = self.local_services();
            let own = local.find(|(own, _)| Arc::ptr_eq(&own.service, service));
            let target = |declared| service.target_port(own.map(|(_, ports)| ports), declared);
            service.tcp_ports().any(|it| target(it) == Some(port))
        };
        self.policy().is_declared_tcp(port) || service.is_some_and(declares)
    }

    /// Whether the caller at `ip` that proved `identity` is a waypoint of the local workload, or of
    /// one of its services.
    pub fn is_from_waypoint(&self, ip: IpAddr, identity: &SpiffeId) -> bool {
        let of_services = (self.local_services()).flat_map(|(it, _)| it.service.waypoints());
        let mut waypoints = self.local().waypoint.iter().chain(of_services);
        waypoints.any(|waypoint| self.belongs_to(waypoint, identity, ip.to_canonical()))
    }

    /// Whether the local workload, at `ip`, is a waypoint of `target`.
    fn is_waypoint_of(&self, target: &Address<'_>, ip: IpAddr) -> bool {
        match target {
            Address::Service(service) => service.waypoints().any(|it| self.is_waypoint(it, ip)),
            Address::Workload(workload) => {
                (workload.waypoint.iter()).any(|it| self.is_waypoint(it, ip))
            }
        }
    }

    /// A service is given by an address on our network, and by an IPv4 one if it has both.
    pub(super) fn address_of(&self, authority: &Authority) -> Result<SocketAddr, InboundError> {
        match authority {
            Authority::Address(address) => Ok(*address),
            Authority::Service(service, port) => (service.vips.iter())
                .max_by_key(|(network, ip)| (network == self.network(), ip.is_ipv4()))
                .map(|&(_, ip)| SocketAddr::new(ip, *port))
                .ok_or_else(|| InboundError::NoAddress(service.name.hostname.clone())),
        }
    }

    pub(super) fn parse_authority(&self, authority: &[u8]) -> Result<Authority, InboundError> {
        let text = str::from_utf8(authority)
            .ok()
            .filter(|text| text.len() <= MAX_AUTHORITY);
        let (host, port) = text
            .and_then(|text| text.rsplit_once(':'))
            .ok_or(InboundError::BadAuthority)?;
        let port = match port.parse() {
            Ok(number @ 1..) if !port.starts_with('+') => number,
            _ => return Err(InboundError::BadAuthority),
        };
        if let Some(address) = text.and_then(|text| text.parse().ok()) {
            return Ok(Authority::Address(canonical(address)));
        }
        if host.is_empty()
            || !host
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-._*".contains(&byte))
        {
            return Err(InboundError::BadAuthority);
        }
        let service = self
            .service_named(host)
            .ok_or_else(|| InboundError::UnknownHost(host.to_owned()))?;
        Ok(Authority::Service(service.clone(), port))
    }

    /// The local workload's service that is called `host`, or else the first that leads to `port`.
    fn local_service(&self, port: u16, host: Option<&str>) -> Option<Arc<Service>> {
        let services = self.local_services();
        let mut named = services.clone();
        let leading = services.filter(|(IndexedService { service, .. }, own)| {
            let mut declared = service.ports.keys();
            declared.any(|&declared| service.target_port(Some(own), declared) == Some(port))
        });
        named
            .find(|(listed, _)| host == Some(&listed.service.name.hostname))
            .or_else(|| leading.min_by_key(|(listed, _)| listed.order))
            .map(|(listed, _)| listed.service.clone())
    }
}

impl InboundPorts {
    fn application(&self, destination: SocketAddr) -> Result<SocketAddr, InboundError> {
        let port = destination.port();
        match self {
            Self::All { admin, .. } => {
                if CAPTURE_PORTS.contains(&port) || *admin == Some(destination) {
                    return Err(InboundError::OwnPort(port));
                }
                Ok(destination)
            }
            Self::Listed(ports) => match ports.get(&port) {
                Some(mapped) => Ok(mapped.unwrap_or(destination)),
                None => Err(InboundError::NotExposed(port)),
            },
        }
    }
}
