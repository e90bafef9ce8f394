//! Where istiod is, and how each side proves itself.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use http::uri::{Authority, Scheme};
use http::{HeaderMap, HeaderValue, Uri};
use tokio_rustls::rustls::RootCertStore;
use tokio_rustls::rustls::pki_types::ServerName;

use super::CallError;

/// Several times the size of a whole public root bundle.
const MAX_FILE_SIZE: u64 = 1 << 20;

/// One of istiod's services.
#[derive(Debug, Clone)]
pub struct Endpoint {
    /// Where to connect.
    pub address: Address,
    /// The name that the server must prove, if not the address's host.
    pub server_name: Option<ServerName<'static>>,
    /// What the server's certificate must lead to.
    pub roots: Roots,
    /// What the proxy proves itself with.
    pub token: Option<Token>,
    /// Sent with each call; istiod needs `clusterid`.
    pub headers: HeaderMap,
}

/// `HOST:PORT`, with TLS unless `http://` comes first.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    tls: bool,
    authority: Authority,
}

impl Address {
    /// `None` for any other scheme, a path, user information or a bad port.
    pub fn parse(text: &str) -> Option<Self> {
        let uri: Uri = text.parse().ok()?;
        let tls = match uri.scheme_str() {
            None | Some("https") => true,
            Some("http") => false,
            Some(_) => return None,
        };
        let authority = uri.authority()?.clone();
        let after_host = authority.as_str().strip_prefix(authority.host())?;
        let plain = (after_host.is_empty() || authority.port_u16().is_some_and(|port| port != 0))
            && !authority.as_str().contains('@')
            && uri.path_and_query().is_none_or(|path| path == "/");
        let address = Self { tls, authority };
        (plain && ServerName::try_from(address.host()).is_ok()).then_some(address)
    }

    /// Whether the connection is encrypted and the server checked.
    pub fn is_tls(&self) -> bool {
        self.tls
    }

    /// Whether what is sent there stays off the network, or is encrypted on it.
    pub(super) fn is_private(&self) -> bool {
        let host = self.host();
        self.tls || host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    pub(super) fn host(&self) -> &str {
        self.authority.host().trim_matches(['[', ']'])
    }

    pub(super) fn port(&self) -> u16 {
        let default = if self.tls { 443 } else { 80 };
        self.authority.port_u16().unwrap_or(default)
    }

    pub(super) fn uri(&self, path: &'static str) -> Uri {
        let scheme = if self.tls {
            Scheme::HTTPS
        } else {
            Scheme::HTTP
        };
        let uri = Uri::builder().scheme(scheme).path_and_query(path);
        let uri = uri.authority(self.authority.clone()).build();
        uri.expect("a method's path is a constant")
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.tls { "https" } else { "http" };
        write!(f, "{scheme}://{}", self.authority)
    }
}

/// The roots of istiod's own certificate.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Roots {
    /// A PEM file, read again for each connection.
    File(PathBuf),
    /// PEM text.
    Pem(String),
    /// Those of the operating system.
    System,
}

impl Roots {
    /// Reads the roots once, so that a mistake stops the proxy at its start.
    pub fn check(&self) -> Result<(), String> {
        self.load().map(drop).map_err(|error| error.to_string())
    }

    /// The file as it is now, if there is one to read.
    pub(crate) fn file_contents(&self) -> Option<Vec<u8>> {
        match self {
            Self::File(path) => read(path).ok(),
            Self::Pem(_) | Self::System => None,
        }
    }

    pub(super) fn load(&self) -> Result<RootCertStore, CallError> {
        let parse = |pem: &[u8]| {
            culvert_identity::certificates(pem)
                .map_err(|error| CallError::BadRoots(self.to_string(), error))
        };
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(match self {
            Self::File(path) => parse(&read(path)?)?,
            Self::Pem(text) => parse(text.as_bytes())?,
            Self::System => rustls_native_certs::load_native_certs().certs,
        });
        if store.is_empty() {
            return Err(CallError::NoRoots(self.to_string()));
        }
        Ok(store)
    }
}

impl fmt::Display for Roots {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Pem(_) => f.write_str("the given PEM text"),
            Self::System => f.write_str("the system's roots"),
        }
    }
}

/// A bearer token. It is never printed.
#[derive(Clone, PartialEq, Eq)]
pub enum Token {
    /// A file, read again for each call, since the kubelet replaces it before it expires.
    File(PathBuf),
    /// The token itself.
    Text(String),
}

impl Token {
    pub(super) fn header(&self) -> Result<HeaderValue, CallError> {
        let token = match self {
            Self::File(path) => read(path)?,
            Self::Text(text) => text.clone().into_bytes(),
        };
        let token = token.trim_ascii();
        let mut header = HeaderValue::from_bytes(&[b"Bearer ", token].concat())
            .ok()
            .filter(|_| !token.is_empty() && token.is_ascii())
            .ok_or(CallError::Token)?;
        header.set_sensitive(true);
        Ok(header)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => f.debug_tuple("File").field(path).finish(),
            Self::Text(_) => f.debug_tuple("Text").finish_non_exhaustive(),
        }
    }
}

fn read(path: &Path) -> Result<Vec<u8>, CallError> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_SIZE).read_to_end(&mut bytes))
        .map_err(|error| CallError::File(path.to_owned(), error))?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_tls_unless_it_says_otherwise() {
        for (text, tls, host, port, private) in [
            ("istiod.ns.svc:15012", true, "istiod.ns.svc", 15012, true),
            ("https://istiod/", true, "istiod", 443, true),
            ("[fd00::1]:15012", true, "fd00::1", 15012, true),
            ("http://istiod:15010", false, "istiod", 15010, false),
            ("http://127.0.0.1", false, "127.0.0.1", 80, true),
        ] {
            let found = Address::parse(text).unwrap();
            assert_eq!(
                (found.tls, found.host(), found.port(), found.is_private()),
                (tls, host, port, private)
            );
        }
        for text in [
            "",
            ":15012",
            "istiod:99999",
            "istiod:port",
            "unix:///run/xds",
            "grpc://istiod:15010",
            "https://istiod/path",
            "https://user@istiod",
        ] {
            assert_eq!(Address::parse(text), None, "{text}");
        }
    }

    #[test]
    fn a_token_is_trimmed_checked_and_never_printed() {
        let token = Token::Text("secret\n".into());
        assert_eq!(token.header().unwrap(), "Bearer secret");
        assert!(!format!("{token:?} {:?}", token.header()).contains("secret"));
        for text in ["\n", "two\nlines"] {
            let header = Token::Text(text.into()).header();
            assert!(matches!(header, Err(CallError::Token)));
        }
    }
}
