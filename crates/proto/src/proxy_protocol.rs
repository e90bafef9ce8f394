//! Version 2 of HAProxy's PROXY protocol, as the sender.

use std::net::{IpAddr, SocketAddr};

const SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
const VERSION_2_PROXY: u8 = 0x21;
const TCP_OVER_IPV4: u8 = 0x11;
const TCP_OVER_IPV6: u8 = 0x21;
/// The type in which Istio gives the caller's identity.
const IDENTITY: u8 = 0xD0;

/// The header for a connection from `source` to `destination`. If their families differ, the IPv4
/// address is mapped. `None` if `identity` does not fit.
pub fn header(source: SocketAddr, destination: SocketAddr, identity: &str) -> Option<Vec<u8>> {
    let mapped = |ip| match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let (family, addresses) = match (source.ip(), destination.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            (TCP_OVER_IPV4, [from.octets(), to.octets()].concat())
        }
        (from, to) => (TCP_OVER_IPV6, [mapped(from), mapped(to)].concat()),
    };
    let length = |bytes: &[u8]| u16::try_from(bytes.len()).ok().map(u16::to_be_bytes);
    let body = [
        &addresses[..],
        &source.port().to_be_bytes(),
        &destination.port().to_be_bytes(),
        &[IDENTITY],
        &length(identity.as_bytes())?,
        identity.as_bytes(),
    ]
    .concat();
    Some(
        [
            SIGNATURE,
            &[VERSION_2_PROXY, family],
            &length(&body)?,
            &body,
        ]
        .concat(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_signature(source: &str, destination: &str) -> Vec<u8> {
        let header = header(source.parse().unwrap(), destination.parse().unwrap(), "id");
        header.unwrap().strip_prefix(SIGNATURE).unwrap().to_vec()
    }

    #[test]
    fn the_addresses_come_first_and_then_the_identity() {
        assert_eq!(
            after_signature("10.0.0.1:258", "10.0.0.2:80"),
            b"\x21\x11\0\x11\x0a\0\0\x01\x0a\0\0\x02\x01\x02\0\x50\xd0\0\x02id"
        );
        let mixed = after_signature("10.0.0.1:258", "[::2]:80");
        assert_eq!(mixed[..4], [0x21, 0x21, 0, 41]);
        assert_eq!(mixed[14..20], [0xff, 0xff, 10, 0, 0, 1]);
    }
}
