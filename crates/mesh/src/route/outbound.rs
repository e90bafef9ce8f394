//! Where a captured outbound connection goes.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use rand::Rng;
use rand::seq::{IndexedRandom, IteratorRandom};

use super::balance::{self, Draw};
use super::outcome::{HboneTarget, InnerTunnel, Route, RouteError};
use crate::view::Address;
use crate::{
    Balancing, CAPTURE_PORTS, Family, GatewayAddress, GatewayTarget, HBONE_PORT, Service, View,
    Workload,
};

const NO_GATEWAY: &str = "that has no east-west gateway";
const UNKNOWN_GATEWAY: &str = "its gateway is unknown, or has no endpoint on this network";
const NO_IDENTITY: &str = "lists no identity for its endpoints to prove";

/// The outcome of routing.
#[derive(Debug)]
pub enum OutboundRoute {
    /// The route is known.
    Ready(Route),
    /// The chosen workload has only a DNS name.
    Lookup(Lookup),
}

/// A route that waits for a DNS answer. [`View::resolved`] completes it.
#[derive(Debug)]
pub struct Lookup {
    /// The name to resolve.
    pub hostname: String,
    hop: Hop,
}

/// A chosen workload whose address is still to be chosen.
#[derive(Debug)]
struct Hop {
    /// What the caller dialled.
    destination: SocketAddr,
    workload: Arc<Workload>,
    port: u16,
    /// The service that the workload was picked from, which for a waypoint is the waypoint's own.
    picked_from: Option<Arc<Service>>,
    addressed: Option<Arc<Service>>,
    /// Whether the workload ends tunnels on `port`, as a waypoint or a gateway does.
    is_waypoint: bool,
    inner: Option<Box<InnerTunnel>>,
}

impl View {
    /// Routes a connection that the local workload made from `source` to `destination`.
    ///
    /// A service's endpoints in `avoid` are passed over.
    pub fn outbound(
        &self,
        source: IpAddr,
        destination: SocketAddr,
        avoid: &[Arc<Workload>],
        rng: &mut impl Rng,
    ) -> Result<OutboundRoute, RouteError> {
        let destination = crate::canonical(destination);
        let (ip, port) = (destination.ip(), destination.port());
        if (ip.is_loopback() || ip.is_unspecified()) && CAPTURE_PORTS.contains(&port) {
            return Err(RouteError::OwnPort(destination));
        }
        let draw = Draw { avoid, rng };
        let hop = match self.destination(destination) {
            Some(Address::Service(service)) => {
                self.to_service(service, source, destination, draw)?
            }
            Some(Address::Workload(workload)) => {
                Some(self.to_workload(workload, source, destination, draw)?)
            }
            None => None,
        };
        match hop {
            Some(hop) => self.choose_address(hop, rng),
            None => Ok(OutboundRoute::Ready(Route::plain(destination))),
        }
    }

    /// Routes a connection that the proxy itself makes to `service`, whoever else claims its address
    /// and even if it has none.
    pub fn outbound_to(
        &self,
        source: IpAddr,
        service: &Arc<Service>,
        port: u16,
        avoid: &[Arc<Workload>],
        rng: &mut impl Rng,
    ) -> Result<OutboundRoute, RouteError> {
        refuse_rejected(&service.name.hostname, service.rejected.as_deref())?;
        let vips = service
            .vips
            .iter()
            .filter(|(network, _)| network == self.network());
        let vip = vips
            .map(|&(_, ip)| ip)
            .min_by_key(|&ip| Family::of(ip) != Family::of(source));
        // Without one, only the family counts.
        let destination = SocketAddr::new(vip.unwrap_or(source), port);
        let waypoint = vip.and_then(|_| self.choose_waypoint(service, rng));
        let draw = Draw { avoid, rng };
        let hop = match waypoint {
            Some(waypoint) => self.to_waypoint(waypoint, destination, draw)?,
            None => self.to_endpoint(service, port, destination, draw)?,
        };
        let addressed = Some(service.clone());
        self.choose_address(Hop { addressed, ..hop }, rng)
    }

    /// Routes a waypoint's connection to the `endpoint` that it has chosen, on that one's own port, past
    /// any waypoint. `addressed` is the service and port that it was chosen for.
    pub fn outbound_to_endpoint(
        &self,
        (endpoint, port): (&Arc<Workload>, u16),
        addressed: Option<(&Arc<Service>, u16)>,
        family_of: IpAddr,
        rng: &mut impl Rng,
    ) -> Result<OutboundRoute, RouteError> {
        let destination = SocketAddr::new(family_of, addressed.map_or(port, |(_, port)| port));
        let service = addressed.map(|(service, _)| service.clone());
        if let Some(service) = &service {
            refuse_rejected(&service.name.hostname, service.rejected.as_deref())?;
        }
        let hop = Hop {
            picked_from: service.clone(),
            addressed: service,
            ..Hop::direct(endpoint, port, destination)
        };
        self.choose_address(hop, rng)
    }

    /// Whether `route` is an entry's, and leads in plaintext to a Kubernetes Service. It must then be
    /// routed again, or kube-proxy would deliver it as it is to workloads that take HBONE.
    pub fn is_alias(&self, route: &Route) -> bool {
        let leads_to = || self.at(route.next_hop);
        let is_trusted = |it: &Service| {
            it.is_kubernetes() && (route.service.iter()).all(|own| own.trusts(&it.name.namespace))
        };
        route.tunnel.is_none()
            && route.workload.is_some()
            && matches!(leads_to(), Some(Address::Service(service)) if is_trusted(service))
    }

    /// Completes a route with a random one of the `addresses` found, the caller's family first.
    pub fn resolved(
        &self,
        lookup: Lookup,
        addresses: &[IpAddr],
        rng: &mut impl Rng,
    ) -> Result<Route, RouteError> {
        let addresses = addresses.iter().map(IpAddr::to_canonical);
        let family = Family::of(lookup.hop.destination.ip());
        let preferred = addresses
            .clone()
            .filter(|&ip| Family::of(ip) == family)
            .choose(rng);
        match preferred.or_else(|| addresses.choose(rng)) {
            Some(ip) => Ok(self.route(lookup.hop, ip)),
            None => Err(RouteError::Unresolved(
                lookup.hostname,
                "no address".to_owned(),
            )),
        }
    }

    /// `None` leaves the connection to go where it was going.
    fn to_service(
        &self,
        service: &Arc<Service>,
        source: IpAddr,
        destination: SocketAddr,
        draw: Draw<'_, impl Rng>,
    ) -> Result<Option<Hop>, RouteError> {
        refuse_rejected(&service.name.hostname, service.rejected.as_deref())?;
        let hop = if let Some(waypoint) = self.choose_waypoint(service, draw.rng) {
            self.to_waypoint(waypoint, destination, draw)?
        } else if service.balancing == Balancing::Passthrough {
            let Some(workload) = self.workload_at(destination.ip()) else {
                return Ok(None);
            };
            self.to_workload(workload, source, destination, draw)?
        } else {
            self.to_endpoint(service, destination.port(), destination, draw)?
        };
        Ok(Some(Hop {
            addressed: Some(service.clone()),
            ..hop
        }))
    }

    /// Draws one by weight, of those that can be reached if any can. With no weight to go by, it is
    /// the service's single waypoint.
    fn choose_waypoint<'a>(
        &self,
        service: &'a Service,
        rng: &mut impl Rng,
    ) -> Option<&'a GatewayAddress> {
        let weighted = &service.weighted_waypoints;
        if weighted.is_empty() {
            return service.waypoint.as_ref();
        }
        let is_reachable = |waypoint| match self.gateway(waypoint) {
            Some(Address::Service(service)) => {
                (self.endpoints(service)).any(|it| balance::is_reachable(self, service, it))
            }
            Some(Address::Workload(workload)) => workload.locality.network == self.network(),
            None => false,
        };
        let reachable = Vec::from_iter(weighted.iter().filter(|(it, _)| is_reachable(it)));
        let drawn = reachable.choose_weighted(rng, |(_, weight)| u64::from(*weight));
        let drawn =
            (drawn.ok().copied()).or_else(|| weighted.iter().find(|(_, weight)| *weight > 0));
        drawn.map(|(it, _)| it).or(service.waypoint.as_ref())
    }

    fn to_endpoint(
        &self,
        service: &Arc<Service>,
        port: u16,
        destination: SocketAddr,
        draw: Draw<'_, impl Rng>,
    ) -> Result<Hop, RouteError> {
        if !service.ports.contains_key(&port) {
            return Err(RouteError::UnknownPort(service.name.hostname.clone(), port));
        }
        self.pick(service, port, destination, draw)
    }

    fn pick(
        &self,
        service: &Arc<Service>,
        port: u16,
        destination: SocketAddr,
        draw: Draw<'_, impl Rng>,
    ) -> Result<Hop, RouteError> {
        let Some((workload, port)) = balance::pick(self, service, port, draw) else {
            let hostname = service.name.hostname.clone();
            let mut remote = (self.endpoints(service))
                .filter(|it| it.healthy && it.locality.network != self.network());
            return Err(
                match remote.find(|it| !balance::is_reachable(self, service, it)) {
                    Some(it) if it.network_gateway.is_none() => {
                        RouteError::OtherNetwork(hostname, NO_GATEWAY)
                    }
                    Some(_) if service.subject_alt_names.is_empty() => {
                        RouteError::OtherNetwork(hostname, NO_IDENTITY)
                    }
                    Some(_) => RouteError::OtherNetwork(hostname, UNKNOWN_GATEWAY),
                    None => RouteError::NoEndpoint(hostname, port),
                },
            );
        };
        Ok(Hop {
            picked_from: Some(service.clone()),
            ..Hop::direct(workload, port, destination)
        })
    }

    fn to_workload(
        &self,
        workload: &Arc<Workload>,
        source: IpAddr,
        destination: SocketAddr,
        draw: Draw<'_, impl Rng>,
    ) -> Result<Hop, RouteError> {
        match &workload.waypoint {
            Some(waypoint) if !self.is_waypoint(waypoint, source.to_canonical()) => {
                self.to_waypoint(waypoint, destination, draw)
            }
            _ => Ok(Hop::direct(workload, destination.port(), destination)),
        }
    }

    fn to_waypoint(
        &self,
        waypoint: &GatewayAddress,
        destination: SocketAddr,
        draw: Draw<'_, impl Rng>,
    ) -> Result<Hop, RouteError> {
        let hop = match self.gateway(waypoint) {
            Some(Address::Service(service)) => {
                refuse_rejected(&service.name.hostname, service.rejected.as_deref())?;
                // A sandwiched waypoint's service need not list the port.
                self.pick(service, waypoint.port, destination, draw)?
            }
            Some(Address::Workload(workload)) => Hop::direct(workload, waypoint.port, destination),
            None => return Err(RouteError::UnknownWaypoint(waypoint.target.to_string())),
        };
        Ok(Hop {
            is_waypoint: true,
            ..hop
        })
    }

    /// Whether the local workload, calling from `source`, is itself `waypoint`.
    pub(crate) fn is_waypoint(&self, waypoint: &GatewayAddress, source: IpAddr) -> bool {
        self.belongs_to(waypoint, &self.local().identity, source)
    }

    pub(super) fn network_gateway(&self, gateway: &GatewayAddress) -> Option<Address<'_>> {
        match &gateway.target {
            GatewayTarget::Address(network, ip) => {
                let holders = self.registry.workloads_by_ip.get(ip).iter();
                let holders = holders.filter(|it| it.locality.network == *network);
                // istiod lists a gateway under this uid, with the identity that it proves.
                let best =
                    holders.max_by_key(|it| (it.uid.starts_with("NetworkGateway/"), it.is_pod()));
                best.map(Address::Workload)
            }
            GatewayTarget::Host(_) => self.gateway(gateway),
        }
    }

    /// The hop to the gateway of the network that `hop` leads into.
    fn to_network_gateway(&self, hop: Hop, rng: &mut impl Rng) -> Result<Hop, RouteError> {
        let unreachable = |why| RouteError::OtherNetwork(hop.workload.name.clone(), why);
        let (Some(service), Some(picked_from)) = (&hop.addressed, &hop.picked_from) else {
            return Err(unreachable("only services are reached there"));
        };
        let gateway = (hop.workload.network_gateway.as_ref()).ok_or(unreachable(NO_GATEWAY))?;
        let outer = match self
            .network_gateway(gateway)
            .ok_or(unreachable(UNKNOWN_GATEWAY))?
        {
            Address::Workload(workload) => Hop::direct(workload, gateway.port, hop.destination),
            Address::Service(service) => {
                let draw = Draw { avoid: &[], rng };
                let outer = self.pick(service, gateway.port, hop.destination, draw)?;
                if outer.workload.locality.network != self.network() {
                    return Err(unreachable("so is its gateway's service"));
                }
                outer
            }
        };
        let inner = InnerTunnel {
            service: service.clone(),
            port: hop.destination.port(),
            identities: picked_from.subject_alt_names.as_slice().into(),
            endpoint: hop.workload.clone(),
        };
        Ok(Hop {
            addressed: hop.addressed,
            is_waypoint: true,
            inner: Some(inner.into()),
            ..outer
        })
    }

    fn choose_address(&self, hop: Hop, rng: &mut impl Rng) -> Result<OutboundRoute, RouteError> {
        let hop = match hop.workload.locality.network == self.network() {
            true => hop,
            false => self.to_network_gateway(hop, rng)?,
        };
        let workload = &hop.workload;
        refuse_rejected(&workload.name, workload.rejected.as_deref())?;
        let dialled = hop.destination.ip();
        let only = hop.picked_from.as_ref().and_then(|service| service.family);
        let usable = workload.addresses.iter().copied();
        let usable = usable
            .filter(|&ip| ip == dialled || only.is_none_or(|family| Family::of(ip) == family));
        let best = usable.min_by_key(|&ip| (ip != dialled, Family::of(ip) != Family::of(dialled)));
        match (best, &workload.hostname) {
            (Some(ip), _) => Ok(OutboundRoute::Ready(self.route(hop, ip))),
            (None, Some(hostname)) => Ok(OutboundRoute::Lookup(Lookup {
                hostname: hostname.clone(),
                hop,
            })),
            (None, None) => Err(RouteError::NoAddress(workload.name.clone())),
        }
    }

    fn route(&self, hop: Hop, ip: IpAddr) -> Route {
        let target = SocketAddr::new(ip, hop.port);
        // A plaintext endpoint may have the address of a workload in the mesh.
        let may_stand_in = |owner: &Workload| {
            let namespace = owner.identity.namespace();
            owner.is_pod() || (hop.picked_from.iter()).all(|service| service.trusts(namespace))
        };
        let workload = match self.workload_among(ip, may_stand_in) {
            Some(owner) if owner.hbone && !hop.workload.hbone && !hop.is_waypoint => owner.clone(),
            _ => hop.workload,
        };
        let tunnel = |authority| {
            let others = hop
                .picked_from
                .iter()
                .flat_map(|service| &service.subject_alt_names);
            let others = others.filter(|&id| *id != workload.identity);
            let identities = [&workload.identity]
                .into_iter()
                .chain(others)
                .cloned()
                .collect();
            Some(HboneTarget {
                authority,
                identities,
            })
        };
        let (next_hop, tunnel) = if hop.is_waypoint {
            (target, tunnel(hop.destination))
        } else if workload.hbone {
            (SocketAddr::new(ip, HBONE_PORT), tunnel(target))
        } else {
            (target, None)
        };
        Route {
            next_hop,
            tunnel,
            inner: hop.inner,
            workload: Some(workload),
            service: hop.addressed,
            external: None,
        }
    }
}

impl Hop {
    fn direct(workload: &Arc<Workload>, port: u16, destination: SocketAddr) -> Self {
        Self {
            destination,
            workload: workload.clone(),
            port,
            picked_from: None,
            addressed: None,
            is_waypoint: false,
            inner: None,
        }
    }
}

fn refuse_rejected(name: &str, reason: Option<&str>) -> Result<(), RouteError> {
    reason.map_or(Ok(()), |reason| {
        Err(RouteError::Rejected(name.to_owned(), reason.to_owned()))
    })
}
