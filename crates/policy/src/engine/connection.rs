//! What is known about a connection before any of its bytes are read.

use std::net::{IpAddr, SocketAddr};

use culvert_codec::codec;
use http::HeaderValue;

/// An inbound connection, as policies see it. Build it once, and use it for every request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Connection {
    pub(crate) source: IpAddr,
    pub(crate) destination: SocketAddr,
    pub(crate) principal: Option<Box<str>>,
    pub(crate) sni: Option<Box<str>>,
    pub(crate) client_cert: Option<HeaderValue>,
}

impl Connection {
    /// A plaintext connection. IPv4 addresses seen through a dual-stack socket count as IPv4.
    pub fn new(source: IpAddr, destination: SocketAddr) -> Self {
        Self {
            source: source.to_canonical(),
            destination: SocketAddr::new(destination.ip().to_canonical(), destination.port()),
            principal: None,
            sni: None,
            client_cert: None,
        }
    }

    /// Marks the connection as mesh mTLS from this verified identity, with or without `spiffe://`.
    #[must_use]
    pub fn with_principal(mut self, identity: &str) -> Self {
        let principal = identity.strip_prefix("spiffe://").unwrap_or(identity);
        let element = bytes::Bytes::from(["URI=spiffe://", principal].concat());
        self.client_cert = HeaderValue::from_maybe_shared(element).ok();
        self.principal = Some(principal.into());
        self
    }

    /// Sets the server name from the client's TLS hello.
    #[must_use]
    pub fn with_sni(mut self, server_name: &str) -> Self {
        self.sni = Some(server_name.to_ascii_lowercase().into());
        self
    }

    pub(crate) fn trust_domain(&self) -> Option<&str> {
        let principal = self.principal.as_deref()?;
        Some(
            &principal[..principal
                .bytes()
                .position(|byte| byte == b'/')
                .unwrap_or(principal.len())],
        )
    }
}

codec! { struct Connection { source, destination, principal, sni, client_cert } }
