//! What is known of the host that a connection is meant for.

use std::net::IpAddr;
use std::sync::Arc;

use culvert_codec::codec;
use culvert_identity::SpiffeId;

use crate::Protocol;

/// All that an entry is found by.
#[derive(Debug, Clone)]
pub struct Destination {
    /// Who calls. Of several entries for one host, that of its namespace is used.
    pub caller: Option<SpiffeId>,
    /// The address that was dialled. Plain TCP to a gateway has lost it.
    pub ip: Option<IpAddr>,
    /// The port that was dialled.
    pub port: u16,
    /// The declared names that stand for the address.
    pub reverse: ReverseLookup,
    /// The host that the first bytes ask for.
    pub name: Option<Name>,
}

impl Destination {
    /// Nothing has been looked up or read yet.
    pub fn new(caller: Option<SpiffeId>, ip: Option<IpAddr>, port: u16) -> Self {
        Self {
            caller,
            ip,
            port,
            reverse: ReverseLookup::default(),
            name: None,
        }
    }
}

/// The host that a connection's first bytes ask for, as [`dns_name`](super::dns_name) gives it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Name {
    /// The host.
    pub host: String,
    /// Where it was found: [`HostSource::Tls`] or [`HostSource::Http`].
    pub host_source: HostSource,
}

/// Where a client's first bytes name the host that it wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostSource {
    /// In the TLS server name.
    Tls,
    /// In the `Host` of an HTTP/1 request.
    Http,
    /// In whichever of the two it speaks.
    Either,
}

impl HostSource {
    pub(super) fn of(protocol: Protocol) -> Option<Self> {
        match protocol {
            Protocol::Tcp => None,
            Protocol::Tls => Some(Self::Tls),
            Protocol::Http => Some(Self::Http),
        }
    }
}

/// Those of some names that resolve to one address.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ReverseLookup {
    /// The names.
    pub names: Vec<String>,
    /// How that is known.
    pub evidence: Evidence,
    /// The names of which nothing is known, because their look-ups failed, each with the cause.
    pub failures: Vec<(String, Arc<str>)>,
    /// If no name has the address, those that may have it all the same, because each answer gives
    /// only a part of their addresses.
    pub pools: Vec<String>,
}

/// Why a name is taken to have an address.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Evidence {
    /// An answer within its TTL says so.
    #[default]
    Current,
    /// An older answer did. The address may have passed to another host since.
    Expired,
    /// The caller's sidecar says so. That proves nothing, so the name is dialled and not the address.
    Forwarded,
}

codec! { struct Destination { caller, ip, port, reverse, name } }

codec! { struct Name { host, host_source } }

codec! { enum HostSource { Tls, Http, Either } }

codec! { struct ReverseLookup { names, evidence, failures, pools } }

codec! { enum Evidence { Current, Expired, Forwarded } }
