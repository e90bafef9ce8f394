//! Hosts outside the mesh, by address or by name.

use std::net::IpAddr;

/// A place to dial.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// Its address or name.
    pub host: Host,
    /// Its port.
    pub port: u16,
    /// Its share of the connections; at least 1.
    pub weight: u32,
}

/// An address, or a name that stands for some.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Host {
    Address(IpAddr),
    Name(String),
}

impl Host {
    /// `None` unless `text` is an IP address or a DNS name.
    pub fn parse(text: &str) -> Option<Self> {
        match text.parse::<IpAddr>() {
            Ok(ip) => Some(Self::Address(ip.to_canonical())),
            Err(_) => dns_name(text).map(Self::Name),
        }
    }
}

/// `text` in lower case and without a final dot, if it is a DNS name.
///
/// A last label of digits is refused, since resolvers read names like `127.1` as addresses.
pub fn dns_name(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| {
        let fits = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        (1..=63).contains(&label.len()) && label.bytes().all(fits)
    };
    let last = name.rsplit('.').next()?;
    let is_numeric = last.bytes().all(|byte| byte.is_ascii_digit());
    (name.len() <= 253 && name.split('.').all(is_label) && !is_numeric)
        .then(|| name.to_ascii_lowercase())
}
