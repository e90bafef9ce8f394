//! Which services istiod has bound to which waypoints.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use culvert_policy::{Engine, ServicePolicy, Target};
use culvert_routes::BoundService;

use crate::{Balancing, GatewayAddress, GatewayTarget, Registry, Service, Workload};

/// A service that leads to a workload, and the waypoints that its callers are meant to pass.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServiceBinding {
    /// The resource that declares it.
    pub target: Target,
    /// Each of its ports at its address, with the workload's port that this leads to.
    pub ports: Vec<(SocketAddr, u16)>,
    /// Those that are declared TCP or TLS.
    pub tcp_ports: BTreeSet<u16>,
    /// The Gateways of its waypoints. istiod names only their Services, so they have those names here.
    pub gateways: Vec<Target>,
    /// The identities of those waypoints, without `spiffe://`.
    pub identities: BTreeSet<String>,
}

impl ServiceBinding {
    /// Has `engine` judge the callers of each port, other than these `waypoints`.
    pub fn policies(
        &self,
        engine: &Engine,
        waypoints: Arc<[String]>,
    ) -> impl Iterator<Item = ServicePolicy> {
        (self.ports.iter()).map(move |&(address, target_port)| ServicePolicy {
            engine: engine.clone(),
            address,
            target_port,
            waypoints: waypoints.clone(),
        })
    }
}

impl Registry {
    /// The services of `workload`'s own namespace that lead to it. Another namespace can list any
    /// address, and must not thereby close it.
    pub fn bindings_of(&self, workload: &Workload) -> Vec<ServiceBinding> {
        let keys = workload.services.iter();
        let keys = keys.filter(|(key, _)| key.namespace == workload.identity.namespace());
        let bindings = keys.filter_map(|(key, own)| {
            let service = self.service(&key.namespace, &key.hostname)?;
            // A headless service's callers dial the workload.
            let vip = service.vips.first().map(|(_, ip)| ip);
            let ip = *vip.or(workload.addresses.first())?;
            let port = |&port| {
                Some((
                    SocketAddr::new(ip, port),
                    service.target_port(Some(own), port)?,
                ))
            };
            // No caller of a headless service passes its waypoint, so that one's policies are not meant for it.
            let fronts = service.waypoints().filter(|_| vip.is_some());
            let fronts = fronts.filter_map(|it| self.service_at(it));
            let pods = service.waypoints().flat_map(|it| self.workloads_at(it));
            Some(ServiceBinding {
                target: service.target(),
                ports: service.ports.keys().filter_map(port).collect(),
                tcp_ports: service.tcp_ports().collect(),
                gateways: Vec::from_iter(
                    fronts.map(|it| Target::new("Gateway", &it.name.namespace, &it.name.name)),
                ),
                identities: pods.map(|it| it.identity.principal().to_owned()).collect(),
            })
        });
        let mut bindings = Vec::from_iter(bindings);
        bindings.sort_by(|a, b| (&a.target, &a.ports).cmp(&(&b.target, &b.ports)));
        bindings
    }

    /// The services whose waypoint `local` is, sorted.
    pub fn bound_to(&self, local: &Workload) -> Vec<BoundService> {
        let services = self.services().filter(|it| self.is_bound_to(it, local));
        let mut services = Vec::from_iter(services.map(|service| BoundService {
            target: service.target(),
            hostname: service.name.hostname.clone(),
            has_endpoints: self.has_endpoints(service),
            tcp_ports: BTreeSet::new(),
        }));
        services.sort();
        services
    }

    pub(crate) fn is_bound_to(&self, service: &Service, local: &Workload) -> bool {
        service.waypoints().any(|it| self.leads_to(it, local))
    }

    /// Whether `local` is that waypoint, or one of its replicas.
    pub(crate) fn leads_to(&self, waypoint: &GatewayAddress, local: &Workload) -> bool {
        let is_behind = |namespace: &str, hostname: &str| {
            (local.services.iter())
                .any(|(it, _)| it.namespace == namespace && it.hostname == hostname)
        };
        match &waypoint.target {
            GatewayTarget::Host(host) => is_behind(&host.namespace, &host.hostname),
            GatewayTarget::Address(network, ip) => match self.service_at(waypoint) {
                Some(service) => is_behind(&service.name.namespace, &service.name.hostname),
                None => *network == local.locality.network && local.addresses.contains(ip),
            },
        }
    }

    /// False if only its caller can say where a connection goes: by the address that it dials, or by
    /// the name that it sends.
    pub(crate) fn has_endpoints(&self, service: &Service) -> bool {
        let name = &service.name;
        let shares_an_address = || {
            let mut holders = (service.vips.iter()).flat_map(|(_, ip)| self.services.with_vip(*ip));
            holders.any(|it| {
                let other = &it.service.name;
                other != name && (&other.namespace, &other.name) == (&name.namespace, &name.name)
            })
        };
        service.has_cluster_hostname()
            || !(service.balancing == Balancing::Passthrough
                || name.hostname.starts_with('*')
                || shares_an_address())
    }

    fn service_at(&self, waypoint: &GatewayAddress) -> Option<&Arc<Service>> {
        match &waypoint.target {
            GatewayTarget::Host(host) => self.service(&host.namespace, &host.hostname),
            GatewayTarget::Address(network, ip) => (self.services.at(network, *ip))
                .map(|it| &it.service)
                .find(|it| it.has_cluster_hostname()),
        }
    }

    /// The workloads that are `waypoint`.
    fn workloads_at(&self, waypoint: &GatewayAddress) -> Vec<&Arc<Workload>> {
        match (self.service_at(waypoint), &waypoint.target) {
            (Some(service), _) => self.endpoints(service).map(|(it, _)| it).collect(),
            (None, GatewayTarget::Address(network, ip)) => (self.workloads_by_ip.get(ip).iter())
                .filter(|it| it.is_pod() && it.locality.network == *network)
                .collect(),
            (None, GatewayTarget::Host(_)) => Vec::new(),
        }
    }
}
