//! Addresses, errors and the parts of HTTP messages.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, StatusCode, Version};

use crate::wire::{Codec, DecodeError, Reader, Writer};

impl Codec for IpAddr {
    fn encode(&self, out: &mut Writer) {
        self.is_ipv6().encode(out);
        match self {
            Self::V4(ip) => out.put(&ip.octets()),
            Self::V6(ip) => out.put(&ip.octets()),
        }
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        match bool::decode(input)? {
            false => input.take_array::<4>().map(Self::from),
            true => input.take_array::<16>().map(Self::from),
        }
    }
}

impl Codec for SocketAddr {
    fn encode(&self, out: &mut Writer) {
        (self.ip(), self.port()).encode(out);
        if let Self::V6(address) = self {
            (address.flowinfo(), address.scope_id()).encode(out);
        }
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Ok(match Codec::decode(input)? {
            (IpAddr::V6(ip), port) => {
                let (flow, scope) = Codec::decode(input)?;
                SocketAddrV6::new(ip, port, flow, scope).into()
            }
            (ip, port) => Self::new(ip, port),
        })
    }
}

/// The ways in which a connected socket fails. Any other is written as the first.
const ERROR_KINDS: [ErrorKind; 9] = [
    ErrorKind::Other,
    ErrorKind::BrokenPipe,
    ErrorKind::ConnectionReset,
    ErrorKind::ConnectionAborted,
    ErrorKind::NotConnected,
    ErrorKind::TimedOut,
    ErrorKind::HostUnreachable,
    ErrorKind::NetworkUnreachable,
    ErrorKind::WriteZero,
];

const VERSIONS: [Version; 4] = [
    Version::HTTP_09,
    Version::HTTP_10,
    Version::HTTP_11,
    Version::HTTP_2,
];

macro_rules! by_position {
    ($($type:ty: $all:ident),*) => {$(
        impl Codec for $type {
            fn encode(&self, out: &mut Writer) {
                $all.iter().position(|it| it == self).unwrap_or(0).encode(out);
            }

            fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
                let found = $all.get(usize::decode(input)?).copied();
                found.ok_or(DecodeError::invalid::<Self>())
            }
        }
    )*};
}

by_position!(ErrorKind: ERROR_KINDS, Version: VERSIONS);

impl Codec for StatusCode {
    fn encode(&self, out: &mut Writer) {
        self.as_u16().encode(out);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Self::from_u16(u16::decode(input)?).map_err(|_| DecodeError::invalid::<Self>())
    }
}

macro_rules! by_bytes {
    ($($type:ty: $parse:expr),*) => {$(
        impl Codec for $type {
            fn encode(&self, out: &mut Writer) {
                out.put_with_length(self.as_ref());
            }

            fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
                let parse: fn(&[u8]) -> Option<Self> = $parse;
                parse(input.take_with_length()?).ok_or(DecodeError::invalid::<Self>())
            }
        }
    )*};
}

by_bytes!(
    Bytes: |bytes| Some(Self::copy_from_slice(bytes)),
    HeaderName: |bytes| Self::from_lowercase(bytes).ok(),
    HeaderValue: |bytes| Self::from_bytes(bytes).ok()
);
