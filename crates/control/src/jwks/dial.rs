//! The connection for one request: straight to an address that the guard allows, or to an HTTP proxy.

use std::io;
use std::net::{IpAddr, SocketAddr};

use culvert_http_proxy::{Proxies, Proxy};
use tokio::net::TcpStream;

use super::guard::AddressGuard;
use super::{FetchError, InvalidCidr};
use crate::lookups;

/// On whose behalf keys are fetched.
#[derive(Clone, Copy)]
pub(super) struct Requester<'a> {
    /// Its look-ups count against this namespace.
    pub(super) namespace: &'a str,
    /// Whether one of the operator's own files names the source.
    pub(super) allow_loopback: bool,
}

#[derive(Default)]
pub(super) struct Dialer {
    guard: AddressGuard,
    proxies: Proxies,
}

impl Dialer {
    pub(super) fn from_env() -> Result<Self, InvalidCidr> {
        Ok(Self {
            guard: AddressGuard::from_env()?,
            proxies: Proxies::from_env(),
        })
    }

    /// A connection for a request to `host`, and the proxy that it ends at, if it does. For HTTPS
    /// it always leads on to `host`.
    pub(super) async fn connect(
        &self,
        requester: Requester<'_>,
        is_https: bool,
        host: &str,
        port: u16,
    ) -> Result<(TcpStream, Option<Proxy>), FetchError> {
        let check = |ip| {
            let checked = self.guard.check(ip, requester.allow_loopback);
            checked.map_err(|reason| FetchError::Blocked(ip, reason))
        };
        // A proxy resolves names itself, so only an address can be checked for it.
        host.parse().map_or(Ok(()), check)?;
        let Some(proxy) = self.proxies.choose(is_https, host, port)? else {
            let mut found = resolve(host, requester).await?;
            let first = found.first().map_or(Ok(()), |ip| check(*ip));
            found.retain(|ip| check(*ip).is_ok());
            if found.is_empty() {
                first?;
            }
            return Ok((dial(&found, port).await?, None));
        };

        // The operator chose the proxy, so it may have any address.
        let failed = |error: &dyn std::error::Error| FetchError::Proxy {
            proxy: proxy.to_string(),
            problem: error.to_string(),
        };
        let found = resolve(proxy.host.trim_matches(['[', ']']), requester).await;
        let stream = dial(&found.map_err(|error| failed(&error))?, proxy.port).await;
        let mut stream = stream.map_err(|error| failed(&error))?;
        if !is_https {
            return Ok((stream, Some(proxy)));
        }
        let tunnel = proxy.connect(&mut stream, host, port).await;
        tunnel.map_err(|error| failed(&error))?;
        Ok((stream, None))
    }
}

async fn resolve(host: &str, requester: Requester<'_>) -> io::Result<Vec<IpAddr>> {
    let found = lookups::SYSTEM.resolve(host, requester.namespace).await;
    found.map_err(io::Error::other)
}

async fn dial(ips: &[IpAddr], port: u16) -> io::Result<TcpStream> {
    let addresses = Vec::from_iter(ips.iter().map(|ip| SocketAddr::new(*ip, port)));
    TcpStream::connect(&addresses[..]).await
}
