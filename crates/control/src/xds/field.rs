//! Values whose protobuf types hold more than they may. An error is the reason to reject.

use std::net::IpAddr;

use ipnet::IpNet;

pub(super) fn known<E: TryFrom<i32>>(field: &str, number: i32) -> Result<E, String> {
    E::try_from(number).map_err(|_| format!("{field} has the unknown value {number}"))
}

pub(super) fn port(number: u32) -> Result<u16, String> {
    u16::try_from(number).map_err(|_| format!("{number} is not a port"))
}

pub(super) fn ip(bytes: &[u8]) -> Result<IpAddr, String> {
    as_sent(bytes).map(|ip| ip.to_canonical())
}

pub(super) fn range(bytes: &[u8], length: u32) -> Result<IpNet, String> {
    let sent = as_sent(bytes)?;
    // Addresses are compared unmapped, so a range of mapped ones must be unmapped too.
    let (ip, prefix) = match (sent, sent.to_canonical()) {
        (IpAddr::V6(_), v4 @ IpAddr::V4(_)) if length >= 96 => (v4, length - 96),
        _ => (sent, length),
    };
    let range = u8::try_from(prefix).ok();
    range
        .and_then(|prefix| IpNet::new(ip, prefix).ok())
        .ok_or_else(|| format!("{sent}/{length} is not a range"))
}

fn as_sent(bytes: &[u8]) -> Result<IpAddr, String> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .map_err(|_| format!("an address has {} bytes", bytes.len()))
}
