//! The addresses that an external host may not turn out to have.
//!
//! Whoever controls a name under a declared wildcard controls its DNS answer.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::External;
use crate::View;

/// Where EC2 serves instance credentials over IPv6. Unlike its IPv4 twin, it is not link-local.
const EC2_METADATA: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254);

/// Why an address is not dialled for an external host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each has its message")]
pub enum Forbidden {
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
        external: &External,
        ip: IpAddr,
        is_local: impl FnOnce(IpAddr) -> bool,
    ) -> Result<(), Forbidden> {
        let ip = ip.to_canonical();
        // No entry makes plaintext right for a workload that takes HBONE.
        if self.workload_at(ip).is_some_and(|workload| workload.hbone) {
            return Err(Forbidden::InMesh);
        }
        if external.declares(ip) {
            return Ok(());
        }
        let services = self.registry().services_by_vip.get(&ip);
        match special(ip) {
            Some(reason) => Err(reason),
            None if services.iter().any(|it| it.service.is_kubernetes()) => Err(Forbidden::InMesh),
            None if self.egress().settings().own_addresses.contains(&ip) || is_local(ip) => {
                Err(Forbidden::Own)
            }
            None => Ok(()),
        }
    }
}

fn special(ip: IpAddr) -> Option<Forbidden> {
    match ip {
        _ if ip.is_loopback() => Some(Forbidden::Loopback),
        _ if ip.is_unspecified() || ip.is_multicast() => Some(Forbidden::NotUnicast),
        IpAddr::V4(ip) if ip.is_link_local() => Some(Forbidden::LinkLocal),
        IpAddr::V4(ip) => {
            (ip.is_broadcast() || ip.octets()[0] == 0).then_some(Forbidden::NotUnicast)
        }
        IpAddr::V6(ip) if ip.is_unicast_link_local() || ip == EC2_METADATA => {
            Some(Forbidden::LinkLocal)
        }
        // NAT64 (RFC 6052), and the deprecated IPv4-compatible form.
        IpAddr::V6(ip)
            if matches!(
                ip.segments(),
                [0x64, 0xff9b, 0, 0, 0, 0, ..] | [0, 0, 0, 0, 0, 0, ..]
            ) =>
        {
            special(Ipv4Addr::from_bits(ip.to_bits() as u32).into())
        }
        IpAddr::V6(_) => None,
    }
}
