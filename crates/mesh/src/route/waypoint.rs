//! What the caller of a waypoint asks for.

use std::cmp::Reverse;
use std::net::SocketAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::inbound::{Authority, InboundError};
use crate::{AppProtocol, Service, ServiceBinding, View, Workload};
use culvert_policy::Target;

/// Something whose waypoint is the local workload.
#[derive(Debug, Clone)]
pub enum BoundDestination {
    /// A service, at its address and one of its ports.
    Service(Arc<Service>, SocketAddr),
    /// A ServiceEntry that has no endpoints to choose from, since its caller says where to go.
    Passthrough(Arc<Service>),
    /// One workload.
    Workload(Arc<Workload>, SocketAddr),
}

impl View {
    /// What a caller in `namespace` means by the authority of its CONNECT request.
    pub fn bound_destination(
        &self,
        authority: &[u8],
        namespace: &str,
    ) -> Result<BoundDestination, InboundError> {
        let (registry, local) = (self.registry(), self.local());
        let authority = self.parse_authority(authority)?;
        let address = self.address_of(&authority)?;
        let (ip, port) = (address.ip(), address.port());
        let is_usable = |service: &Service| {
            service.is_exported_to(namespace)
                && service.ports.contains_key(&port)
                && registry.is_bound_to(service, local)
        };
        let service = match &authority {
            Authority::Service(service, _) => is_usable(service).then_some(service),
            // In the order that the caller's proxy went by.
            Authority::Address(_) => (registry.services.holding(self.network(), ip))
                .filter(|(_, it)| is_usable(&it.service))
                .max_by_key(|(range, it)| {
                    (
                        *range == IpNet::from(ip),
                        it.service.name.namespace == namespace,
                        it.service.has_cluster_hostname(),
                        range.prefix_len(),
                        it.service.canonical,
                        Reverse(it.order),
                    )
                })
                .map(|(_, it)| &it.service),
        };
        let is_ours =
            |it: &&Arc<Workload>| (it.waypoint.iter()).any(|to| registry.leads_to(to, local));
        // No entry takes the address of a pod.
        let workload = self.workload_at(ip).filter(is_ours);
        match (
            service,
            workload.filter(|it| it.is_pod() || service.is_none()),
        ) {
            (_, Some(workload)) => Ok(BoundDestination::Workload(workload.clone(), address)),
            (Some(service), _) if registry.has_endpoints(service) => {
                Ok(BoundDestination::Service(service.clone(), address))
            }
            (Some(service), _) => Ok(BoundDestination::Passthrough(service.clone())),
            (None, None) => Err(InboundError::NotBound(authority.to_string())),
        }
    }

    /// The resource that declares `service`. istiod does not say of which kind that is, and a ServiceEntry
    /// may have a host like a Service's.
    pub fn target_of(&self, service: &Service) -> Target {
        let (name, routes) = (&service.name, self.routes());
        let entry = Target::new("ServiceEntry", &name.namespace, &name.name);
        match routes.is_some_and(|it| it.waypoint().declares(&entry, &name.hostname)) {
            true => entry,
            false => service.target(),
        }
    }

    /// What a port of `service` is declared to speak. istiod's word leaves out the database protocols.
    pub fn app_protocol(&self, service: &Service, port: u16) -> Option<AppProtocol> {
        service.app_protocol(port).or_else(|| {
            let bound = self
                .routes()?
                .waypoint()
                .service(&self.target_of(service))?;
            bound.tcp_ports.contains(&port).then_some(AppProtocol::Tcp)
        })
    }

    /// The services of `workload` whose waypoint this is.
    pub fn served_bindings(&self, workload: &Workload) -> Vec<ServiceBinding> {
        let mut bindings = self.registry().bindings_of(workload);
        bindings.retain(|it| it.identities.contains(self.local().identity.principal()));
        bindings
    }

    /// Every endpoint that a connection to this port of `service` could be given to, with its own port.
    pub fn usable_endpoints<'a>(
        &'a self,
        service: &'a Service,
        port: u16,
    ) -> impl Iterator<Item = (&'a Arc<Workload>, u16)> {
        let candidates = super::balance::candidates(self, service, port, &[]);
        let best = candidates.clone().map(|(rank, ..)| rank).max();
        candidates.filter_map(move |(rank, it, port)| (Some(rank) == best).then_some((it, port)))
    }
}
