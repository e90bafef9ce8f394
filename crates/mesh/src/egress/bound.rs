//! The entries that istiod has bound to this gateway, as their waypoint.

use std::cmp::Reverse;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use smallvec::SmallVec;

use super::HostTable;
use super::candidate::Binding;
use crate::View;

impl View {
    /// What a caller in `namespace` can mean by `destination`, if that is a service whose waypoint
    /// is this workload at `dialled`.
    pub fn bound_entries(
        &self,
        destination: SocketAddr,
        dialled: IpAddr,
        namespace: &str,
    ) -> Option<HostTable> {
        let ip = destination.ip();
        let holders = self.registry().services.holding(self.network(), ip);
        let bound = SmallVec::<[_; 2]>::from_iter(holders.filter(|(_, it)| {
            let service = &it.service;
            service.is_exported_to(namespace)
                && service.ports.contains_key(&destination.port())
                && service.rejected.is_none()
                // Its pods would get plaintext, and without the caller's identity.
                && !service.is_kubernetes()
                && service.waypoints().any(|it| self.is_waypoint(it, dialled))
        }));
        // In the order that the caller's proxy went by.
        let &(range, best) = bound.iter().max_by_key(|(range, it)| {
            (
                *range == IpNet::from(ip),
                it.service.name.namespace == namespace,
                range.prefix_len(),
                it.service.canonical,
                Reverse(it.order),
            )
        })?;

        // istiod makes a service of each host of an entry, and they may share its addresses.
        let best = &best.service.name;
        let sharing = bound.iter().filter(|(theirs, _)| *theirs == range);
        let hosts = (sharing.map(|(_, it)| &it.service))
            .filter(|it| it.name.namespace == best.namespace && it.name.name == best.name);
        Some(self.egress().table().with_binding(Binding {
            registry: self.registry.clone(),
            gateway: self.local().clone(),
            services: hosts.cloned().collect(),
            range,
            port: destination.port(),
        }))
    }
}
