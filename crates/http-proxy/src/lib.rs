//! The HTTP proxy that `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY` choose for a request.
//!
//! istiod and Fortio are written in Go, so the variables are read by Go's rules.

mod connect;
mod variables;

use std::fmt;

use http::HeaderValue;

pub use self::connect::ConnectError;
pub use self::variables::{Proxies, UnusableProxy};

/// A proxy that speaks plain HTTP. It is displayed without its password.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proxy {
    /// A name or an address. An IPv6 address is in brackets.
    pub host: String,
    /// Its TCP port.
    pub port: u16,
    /// The value of `Proxy-Authorization`, if the variable holds a user name.
    pub authorization: Option<HeaderValue>,
    /// The variable that names it.
    pub variable: &'static str,
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{} ({})", self.host, self.port, self.variable)
    }
}

/// `host:port`. `host` has no brackets.
fn authority(host: &str, port: u16) -> String {
    match host.contains(':') {
        true => format!("[{host}]:{port}"),
        false => format!("{host}:{port}"),
    }
}
