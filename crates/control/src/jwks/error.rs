//! Why a fetch of keys failed.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use culvert_http_proxy::UnusableProxy;
use culvert_policy::KeySetError;
use http::StatusCode;

use super::Blocked;

pub(super) const MAX_REDIRECTS: usize = 3;

/// Why a source gave no keys.
#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    /// The policy, a discovery document or a redirect gave an unusable URI.
    #[error("{0:?} is not an http or https URI")]
    Uri(String),
    /// An HTTPS source pointed at plain HTTP, where anybody on the path could supply keys.
    #[error("an https address led to the plain http address {0}")]
    Downgrade(String),
    /// The whole fetch took too long.
    #[error("no complete answer in {0:?}")]
    Timeout(Duration),
    /// Resolving, connecting or TLS failed.
    #[error("cannot connect: {0}")]
    Connect(#[from] io::Error),
    /// The host has no address that keys may come from.
    #[error("{0} is {1}")]
    Blocked(IpAddr, Blocked),
    /// The environment names an HTTP proxy that cannot be used.
    #[error(transparent)]
    UnusableProxy(#[from] UnusableProxy),
    /// The HTTP proxy could not be reached, or opened no tunnel.
    #[error("cannot go through the HTTP proxy {proxy}: {problem}")]
    Proxy {
        /// Its address, and the variable that names it.
        proxy: String,
        /// What went wrong.
        problem: String,
    },
    /// The machine trusts no root.
    #[error("no root certificates found; install ca-certificates, or set SSL_CERT_FILE")]
    NoRoots,
    /// The exchange broke off.
    #[error("the request failed: {0}")]
    Http(String),
    /// The answer was not 200.
    #[error("the server answered {0}")]
    Status(StatusCode),
    /// The redirects did not end.
    #[error("more than {MAX_REDIRECTS} redirects")]
    Redirects,
    /// The body is over the limit.
    #[error("the answer is larger than 1 MiB")]
    TooLarge,
    /// The discovery document has no `jwks_uri`.
    #[error("invalid OpenID discovery document: {0}")]
    Discovery(serde_json::Error),
    /// The body is not a usable key set.
    #[error("invalid key set: {0}")]
    Keys(#[from] KeySetError),
}
