//! The addresses that an external host may not turn out to have.
//!
//! Whoever controls a name under a declared wildcard controls its DNS answer.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;

use super::ExternalRoute;
use crate::{View, canonical};

/// Where clouds serve instance credentials, outside the link-local ranges.
const METADATA: [IpNet; 4] = [
    // Alibaba Cloud.
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)), 32),
    // Azure's WireServer.
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)), 32),
    // EC2, and the pod identities of EKS.
    IpNet::new_assert(
        IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0)),
        32,
    ),
    // Google Cloud.
    IpNet::new_assert(
        IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)),
        128,
    ),
];

/// Why an address is not dialled for an external host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each has its message")]
pub enum ForbiddenAddress {
    #[error("a loopback address")]
    Loopback,
    #[error("a link-local or metadata address")]
    LinkLocal,
    #[error("not the address of one host")]
    NotUnicast,
    #[error("this proxy's own address")]
    Own,
    #[error("an address inside the mesh")]
    InMesh,
}

impl View {
    /// Checks an address of `external`. `is_local` tells whether this machine has an address.
    pub fn check_external(
        &self,
        external: &ExternalRoute,
        address: SocketAddr,
        is_local: impl FnOnce(IpAddr) -> bool,
    ) -> Result<(), ForbiddenAddress> {
        let (address, settings) = (canonical(address), self.egress().settings());
        let ip = address.ip();
        // No entry makes plaintext right for a workload that takes HBONE.
        if self.workload_at(ip).is_some_and(|workload| workload.hbone) {
            return Err(ForbiddenAddress::InMesh);
        }
        // A sidecar reaches nothing that its application could not. A gateway does, and whoever
        // writes an entry is not its operator.
        let is_declared = external.declares(ip);
        if is_declared
            && (settings.gateway_name.is_none() || settings.allowed_addresses.contains(&address))
        {
            return Ok(());
        }
        let mut services = self.registry().services.with_vip(ip).iter();
        match special_use(ip) {
            Some(reason) => Err(reason),
            None if !is_declared && services.any(|it| it.service.is_kubernetes()) => {
                Err(ForbiddenAddress::InMesh)
            }
            None if settings.own_addresses.contains(&ip) || is_local(ip) => {
                Err(ForbiddenAddress::Own)
            }
            None => Ok(()),
        }
    }
}

/// Why `ip` is no ordinary host's on any machine: it is loopback, link-local, a cloud's metadata
/// address or not unicast. An IPv4 address inside an IPv6 one counts as itself.
pub fn special_use(ip: IpAddr) -> Option<ForbiddenAddress> {
    let ip = ip.to_canonical();
    match ip {
        _ if METADATA.iter().any(|range| range.contains(&ip)) => Some(ForbiddenAddress::LinkLocal),
        _ if ip.is_loopback() => Some(ForbiddenAddress::Loopback),
        _ if ip.is_unspecified() || ip.is_multicast() => Some(ForbiddenAddress::NotUnicast),
        IpAddr::V4(ip) if ip.is_link_local() => Some(ForbiddenAddress::LinkLocal),
        IpAddr::V4(ip) => {
            (ip.is_broadcast() || ip.octets()[0] == 0).then_some(ForbiddenAddress::NotUnicast)
        }
        IpAddr::V6(ip) if ip.is_unicast_link_local() => Some(ForbiddenAddress::LinkLocal),
        // NAT64 (RFC 6052), and the deprecated IPv4-compatible form.
        IpAddr::V6(ip)
            if matches!(
                ip.segments(),
                [0x64, 0xff9b, 0, 0, 0, 0, ..] | [0, 0, 0, 0, 0, 0, ..]
            ) =>
        {
            special_use(Ipv4Addr::from_bits(ip.to_bits() as u32).into())
        }
        IpAddr::V6(_) => None,
    }
}
