//! What an address that a workload dials stands for.
//!
//! Any namespace can declare any address, so an entry takes only the ports that it lists, and never
//! the address of another namespace's pod or Kubernetes Service.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;

use crate::view::Address;
use crate::{Service, View, Workload};

/// The addresses that istiod gives to entries which have none. No machine has them.
const AUTO_ALLOCATED: [IpNet; 2] = [
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(240, 240, 0, 0)), 16),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 0)), 48),
];

impl View {
    /// Whether `destination` is a workload of the mesh, or a declared port at a service's own address.
    pub fn knows(&self, destination: SocketAddr) -> bool {
        match self.at(destination) {
            Some(Address::Service(service)) => service.ports.contains_key(&destination.port()),
            Some(Address::Workload(_)) => true,
            None => false,
        }
    }

    /// Whether `destination` is a declared port in a service's range of addresses.
    pub fn has_range_for(&self, destination: SocketAddr) -> bool {
        let service = self.service_with_range(destination);
        service.is_some_and(|it| it.ports.contains_key(&destination.port()))
    }

    /// Exact addresses come first, so that no range turns a pod's traffic into plaintext.
    pub(crate) fn destination(&self, destination: SocketAddr) -> Option<Address<'_>> {
        self.at(destination).or_else(|| {
            let service = self.service_with_range(destination);
            // One that lacks the port is still the reason for failing, where it harms nobody else.
            let lacking = || {
                let ip = destination.ip();
                let is_virtual = AUTO_ALLOCATED.iter().any(|range| range.contains(&ip));
                let holders = self.registry().services.at(self.network(), ip);
                self.preferred(holders.filter(|it| is_virtual || self.owns(&it.service)))
            };
            service.or_else(lacking).map(Address::Service)
        })
    }

    /// The service or workload that has this very address.
    pub(crate) fn at(&self, destination: SocketAddr) -> Option<Address<'_>> {
        let (ip, port) = (destination.ip(), destination.port());
        let takes_a_pod = |service: &Service| {
            let holder = (!self.owns(service)).then(|| self.workload_at(ip));
            (holder.flatten())
                .is_some_and(|it| it.is_pod() && it.identity.namespace() != service.name.namespace)
        };
        let holders = self.registry().services.at(self.network(), ip);
        let best = holders
            .filter(|it| self.sees(&it.service) && !takes_a_pod(&it.service))
            .filter(|it| self.is_governed(&it.service, port) || it.service.has_cluster_hostname())
            .max_by_key(|it| {
                let service = &it.service;
                (
                    self.owns(service) && service.ports.contains_key(&port),
                    service.has_cluster_hostname(),
                    self.owns(service),
                    service.canonical,
                    Reverse(it.order),
                )
            });
        match best {
            Some(listed) => Some(Address::Service(&listed.service)),
            None => {
                (self.workload_among(ip, |it| self.stands_for(it, port))).map(Address::Workload)
            }
        }
    }

    /// Another namespace's entry that merely lists an address as a plaintext endpoint does not draw
    /// the other ports of that host to its waypoint.
    fn stands_for(&self, workload: &Workload, port: u16) -> bool {
        let mut targets = workload
            .services
            .iter()
            .flat_map(|(_, ports)| ports.values());
        workload.hbone
            || !workload.is_inline_endpoint()
            || workload.identity.namespace() == self.local().identity.namespace()
            || targets.any(|&target| target == port)
    }

    /// As in ztunnel: our namespace's, then the narrowest, then the canonical.
    fn service_with_range(&self, destination: SocketAddr) -> Option<&Arc<Service>> {
        let holders = self
            .registry()
            .services
            .around(self.network(), destination.ip());
        holders
            .filter(|(_, it)| {
                self.sees(&it.service) && self.is_governed(&it.service, destination.port())
            })
            .max_by_key(|(range, it)| {
                (
                    self.owns(&it.service),
                    range.prefix_len(),
                    it.service.canonical,
                    Reverse(it.order),
                )
            })
            .map(|(_, it)| &it.service)
    }

    /// A waypoint gets every port from its service's own namespace, which chose it.
    fn is_governed(&self, service: &Service, port: u16) -> bool {
        service.ports.contains_key(&port)
            || (self.owns(service) && service.waypoints().next().is_some())
    }
}
