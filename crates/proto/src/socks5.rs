//! The server's side of SOCKS5 (RFC 1928), for CONNECT without authentication.

use std::net::IpAddr;

const VERSION: u8 = 5;
const NO_AUTHENTICATION: u8 = 0;
const CONNECT: u8 = 1;

/// The answer to a greeting that is accepted.
pub const WELCOME: [u8; 2] = [VERSION, NO_AUTHENTICATION];
/// The answer to a request that is accepted.
pub const SUCCEEDED: [u8; 10] = reply(0);

/// The host in a request.
#[derive(Debug, PartialEq, Eq)]
pub enum Host {
    /// An address.
    Address(IpAddr),
    /// A name that the server is to resolve, as the client wrote it.
    Name(String),
}

/// Why a client is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// It speaks something else.
    #[error("the client does not speak SOCKS5")]
    Version,
    /// It offers only to authenticate.
    #[error("the client insists on SOCKS5 authentication; give it no user name")]
    Authentication,
    /// It asks for BIND or UDP ASSOCIATE.
    #[error("the SOCKS5 command is not CONNECT")]
    Command,
    /// Its host is neither an address nor text.
    #[error("the SOCKS5 request has no usable host")]
    AddressType,
    /// Its host's name has no address.
    #[error("the name in the SOCKS5 request has no address")]
    HostUnreachable,
}

impl Refusal {
    /// What the client is told.
    pub fn reply(self) -> Vec<u8> {
        match self {
            Self::Version | Self::Authentication => vec![VERSION, 0xff],
            Self::HostUnreachable => reply(4).into(),
            Self::Command => reply(7).into(),
            Self::AddressType => reply(8).into(),
        }
    }
}

/// It names no bound address, as clients of CONNECT need none.
const fn reply(code: u8) -> [u8; 10] {
    [VERSION, code, 0, 1, 0, 0, 0, 0, 0, 0]
}

/// A message and its length, or `None` until all of it has come.
pub type Parsed<T> = Result<Option<(T, usize)>, Refusal>;

/// Reads the client's first message.
pub fn greeting(bytes: &[u8]) -> Parsed<()> {
    match bytes {
        [] | [VERSION] => Ok(None),
        [VERSION, count, methods @ ..] => match methods.get(..usize::from(*count)) {
            None => Ok(None),
            Some(all) if all.contains(&NO_AUTHENTICATION) => Ok(Some(((), 2 + all.len()))),
            Some(_) => Err(Refusal::Authentication),
        },
        _ => Err(Refusal::Version),
    }
}

/// Reads its second, which names a host and a port.
pub fn request(bytes: &[u8]) -> Parsed<(Host, u16)> {
    let Some((&[version, command, _, kind, first], _)) = bytes.split_first_chunk() else {
        return Ok(None);
    };
    let host = match (version, command, kind) {
        (VERSION, CONNECT, 1) => 4..8,
        (VERSION, CONNECT, 3) => 5..5 + usize::from(first),
        (VERSION, CONNECT, 4) => 4..20,
        (VERSION, CONNECT, _) => return Err(Refusal::AddressType),
        (VERSION, ..) => return Err(Refusal::Command),
        _ => return Err(Refusal::Version),
    };
    let length = host.end + 2;
    let Some(&[high, low]) = bytes.get(host.end..length) else {
        return Ok(None);
    };
    let host = &bytes[host];
    let host = match (kind, <[u8; 4]>::try_from(host), <[u8; 16]>::try_from(host)) {
        (1, Ok(v4), _) => Host::Address(v4.into()),
        (4, _, Ok(v6)) => Host::Address(v6.into()),
        _ => {
            let name = str::from_utf8(host).map_err(|_| Refusal::AddressType)?;
            (name.parse().map(Host::Address)).unwrap_or_else(|_| Host::Name(name.to_owned()))
        }
    };
    Ok(Some(((host, u16::from_be_bytes([high, low])), length)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greeting_must_offer_no_authentication() {
        assert_eq!(greeting(b"\x05\x02\x02"), Ok(None));
        assert_eq!(greeting(b"\x05\x02\x02\0more"), Ok(Some(((), 4))));
        assert_eq!(greeting(b"\x05\x01\x02"), Err(Refusal::Authentication));
        assert_eq!(greeting(b"GET /"), Err(Refusal::Version));
    }

    #[test]
    fn a_request_is_read_once_it_is_whole() {
        let address = || Host::Address([10, 0, 0, 1].into());
        for (bytes, host) in [
            (&b"\x05\x01\0\x01\x0a\0\0\x01\0\x50"[..], address()),
            (b"\x05\x01\0\x03\x0810.0.0.1\0\x50", address()),
            (b"\x05\x01\0\x03\x04shop\0\x50", Host::Name("shop".into())),
        ] {
            assert!((0..bytes.len()).all(|end| request(&bytes[..end]) == Ok(None)));
            assert_eq!(request(bytes), Ok(Some(((host, 80), bytes.len()))));
        }
        assert_eq!(request(b"\x05\x03\0\x01\0"), Err(Refusal::Command));
        assert_eq!(request(b"\x05\x01\0\x09\0"), Err(Refusal::AddressType));
    }
}
