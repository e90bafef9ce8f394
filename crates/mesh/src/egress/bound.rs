//! The entries that istiod has bound to this gateway, as their waypoint.

use std::cmp::Reverse;
use std::net::{IpAddr, SocketAddr};

use culvert_policy::entry::{Endpoint, Host, Naming, Port, Resolution, ServiceEntry};

use super::Table;
use crate::{Balancing, Service, View};

impl View {
    /// What a caller in `namespace` can mean by `destination`, if that is a service whose waypoint
    /// is this workload at `dialled`.
    pub fn bound_entries(
        &self,
        destination: SocketAddr,
        dialled: IpAddr,
        namespace: &str,
    ) -> Option<Table> {
        let holders = self
            .registry()
            .services_by_vip
            .get(&destination.ip())
            .iter();
        let bound = holders.filter(|it| {
            let service = &it.service;
            (service.waypoint.as_ref()).is_some_and(|waypoint| self.is_waypoint(waypoint, dialled))
                && (!service.namespace_only || service.name.namespace == namespace)
                && service.ports.contains_key(&destination.port())
                && service.rejected.is_none()
                // Its pods would get plaintext, and without the caller's identity.
                && !service.is_kubernetes()
        });
        let best = bound.clone().max_by_key(|it| {
            let service = &it.service;
            (
                service.name.namespace == namespace,
                service.canonical,
                Reverse(it.order),
            )
        })?;

        // istiod makes a service of each host of an entry, and they may share its addresses.
        let best = &best.service.name;
        let hosts = bound.map(|it| &*it.service);
        let hosts = Vec::from_iter(
            hosts.filter(|it| it.name.namespace == best.namespace && it.name.name == best.name),
        );
        let mut table = Table::new(true);
        for service in &hosts {
            let needs_name = hosts.len() > 1 || service.name.hostname.starts_with('*');
            let entry = self.entry(service, destination, needs_name.then_some(Naming::Either));
            table.add(entry, None).ok()?;
        }
        Some(table)
    }

    fn entry(
        &self,
        service: &Service,
        destination: SocketAddr,
        naming: Option<Naming>,
    ) -> ServiceEntry {
        let (number, hostname) = (destination.port(), &service.name.hostname);
        let usable = self.registry().endpoints(service).filter(|(workload, _)| {
            (workload.healthy || service.allow_unhealthy) && workload.rejected.is_none()
        });
        let mut endpoints = Vec::new();
        let mut resolves_host = false;
        for (workload, ports) in usable {
            resolves_host |= workload.hostname.as_ref() == Some(hostname);
            let name = workload.hostname.as_deref().and_then(Host::parse);
            let hosts = workload.addresses.iter().map(|&ip| Host::Address(ip));
            if let Some(port) = service.target_port(Some(ports), number) {
                let weight = workload.capacity.max(1);
                endpoints.extend(
                    hosts
                        .chain(name)
                        .map(|host| Endpoint { host, port, weight }),
                );
            }
        }
        let resolution = match service.balancing {
            Balancing::Passthrough => Resolution::Original,
            _ if resolves_host && hostname.starts_with('*') => Resolution::Host,
            _ => Resolution::Endpoints,
        };
        ServiceEntry {
            name: service.name.name.clone(),
            namespace: service.name.namespace.clone(),
            origin: Default::default(),
            hosts: vec![hostname.clone()],
            addresses: vec![destination.ip().into()],
            ports: vec![Port {
                number,
                target: service.target_port(None, number).unwrap_or(number),
                naming,
                endpoints,
            }],
            resolution,
            gateway: None,
            export_to: None,
        }
    }
}
