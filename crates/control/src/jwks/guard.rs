//! The addresses that keys are not fetched from.
//!
//! Whoever writes a rule chooses its `jwksUri`, and with it the DNS answers and the redirects.

use std::net::IpAddr;

use culvert_mesh::egress::{ForbiddenAddress, special_use};
use ipnet::IpNet;

const VARIABLE: &str = "BLOCKED_CIDRS_IN_JWKS_URIS";

#[derive(Default)]
pub(super) struct AddressGuard {
    blocked: Vec<IpNet>,
}

/// Why an address is not dialled for keys.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Blocked {
    /// No issuer has such an address.
    #[error(transparent)]
    Special(ForbiddenAddress),
    /// It leads to the proxy's own host, and only a Kubernetes resource names the source.
    #[error("a loopback address, which only a policy file may name")]
    Loopback,
    /// The operator has ruled it out.
    #[error("in {0}, which {VARIABLE} lists")]
    Listed(IpNet),
}

/// An entry of `BLOCKED_CIDRS_IN_JWKS_URIS` that is not a range.
#[derive(Debug, thiserror::Error)]
#[error(
    "{VARIABLE} holds {0:?}; give CIDR ranges with commas between them, as in 10.0.0.0/8,fd00::/8"
)]
pub struct InvalidCidr(String);

impl AddressGuard {
    pub(super) fn from_env() -> Result<Self, InvalidCidr> {
        let list = std::env::var_os(VARIABLE).unwrap_or_default();
        Self::parse(&list.to_string_lossy())
    }

    fn parse(list: &str) -> Result<Self, InvalidCidr> {
        let entries = list.split(',').map(str::trim).filter(|it| !it.is_empty());
        let ranges = entries.map(|it| it.parse().map_err(|_| InvalidCidr(it.to_owned())));
        let blocked = ranges.collect::<Result<_, _>>()?;
        Ok(Self { blocked })
    }

    pub(super) fn check(&self, ip: IpAddr, allow_loopback: bool) -> Result<(), Blocked> {
        let canonical = ip.to_canonical();
        let holds = |range: &&IpNet| range.contains(&ip) || range.contains(&canonical);
        if let Some(range) = self.blocked.iter().find(holds) {
            return Err(Blocked::Listed(*range));
        }
        // A connection to the unspecified address goes to loopback.
        if canonical.is_loopback() || canonical.is_unspecified() {
            return allow_loopback.then_some(()).ok_or(Blocked::Loopback);
        }
        special_use(canonical).map_or(Ok(()), |reason| Err(Blocked::Special(reason)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_addresses_that_an_issuer_may_have_pass() {
        let guard = AddressGuard::parse(" 198.51.100.0/24, ,2001:db8:1::/48").unwrap();
        let check = |ip: &str| [true, false].map(|allow| guard.check(ip.parse().unwrap(), allow));
        for ip in ["192.0.2.1", "10.0.0.1", "100.100.100.201", "fd00::1"] {
            assert_eq!(check(ip), [Ok(()); 2], "{ip}");
        }
        for ip in [
            "169.254.169.254",
            "::ffff:169.254.169.254",
            "64:ff9b::a9fe:a9fe",
            "fe80::1",
            "100.100.100.200",
            "fd00:ec2::23",
        ] {
            let refusal = Err(Blocked::Special(ForbiddenAddress::LinkLocal));
            assert_eq!(check(ip), [refusal; 2], "{ip}");
        }
        for ip in ["127.0.0.2", "::1", "::ffff:127.0.0.1", "0.0.0.0", "::"] {
            assert_eq!(check(ip), [Ok(()), Err(Blocked::Loopback)], "{ip}");
        }
        for ip in ["198.51.100.7", "::ffff:198.51.100.7", "2001:db8:1::7"] {
            assert!(matches!(check(ip), [Err(Blocked::Listed(_)), Err(_)]));
        }
    }
}
