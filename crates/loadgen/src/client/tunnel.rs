//! `-hbone`: each connection is a CONNECT stream to a proxy's HBONE port, under a SPIFFE identity.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use culvert_hbone::{ClientTunnel, Pool, Request, Settings, StreamError, TlsError, TunnelError};
use culvert_identity::IdentityError;
use culvert_identity::{Credentials, SpiffeId};
use culvert_net::Pipe;
use rustls::ClientConfig;
use tokio::net::TcpStream;

use super::resolve::Resolver;
use super::{Cause, Failure, Url};
use crate::cli::Flags;

const HBONE_PORT: u16 = 15008;

/// One thread's tunnels by the proxy's address. Streams share them as they would in a proxy.
pub(super) type Tunnels = Pool<SocketAddr>;

pub(super) struct Hbone {
    pub(super) resolver: Resolver,
    config: Arc<ClientConfig>,
    settings: Arc<Settings>,
}

impl Hbone {
    pub(super) fn new(flags: &Flags) -> anyhow::Result<Option<Self>> {
        let hbone = &flags.hbone;
        let (proxy, directory, identity) =
            match [&hbone.hbone, &hbone.cert_dir, &hbone.hbone_identity].map(String::as_str) {
                ["", "", ""] => return Ok(None),
                given if given.contains(&"") => {
                    bail!("-hbone, -cert-dir and -hbone-identity go together; give all three")
                }
                _ if !flags.connection.unix_socket.is_empty() => {
                    bail!("give only one of -hbone and -unix-socket")
                }
                [proxy, directory, identity] => (proxy, directory, identity),
            };
        let proxy = Url::parse_address(proxy, HBONE_PORT)
            .with_context(|| format!("bad -hbone {proxy:?}"))?;
        let identity = SpiffeId::from_uri_or_principal(identity).context("bad -hbone-identity")?;
        let credentials =
            Credentials::from_dir(Path::new(directory)).context("cannot use -cert-dir")?;
        Ok(Some(Self {
            resolver: Resolver::new(&flags.connection, &proxy.host, proxy.port),
            config: credentials.client_config(&[identity]),
            settings: Arc::new(Settings {
                // Calls that time out leave such streams behind, if the target never closes.
                limits: Arc::new(culvert_net::RelayLimits {
                    half_closed_timeout: Duration::from_secs(60),
                    ..Default::default()
                }),
                ..Settings::default()
            }),
        }))
    }

    /// Opens a stream to `target` through `proxy`.
    pub(super) async fn open(
        &self,
        tunnels: &Tunnels,
        proxy: SocketAddr,
        target: SocketAddr,
    ) -> Result<Pipe, Failure> {
        let dial = || {
            let (config, settings) = (self.config.clone(), self.settings.clone());
            async move {
                let socket = TcpStream::connect(proxy).await;
                let socket = socket.map_err(|error| TunnelError::Dial(Arc::new(error)))?;
                socket.set_nodelay(true)?;
                ClientTunnel::connect(socket, config, settings).await
            }
        };
        let request = Request {
            authority: target.to_string(),
            headers: http::HeaderMap::new(),
        };
        let opened = tunnels.open(&proxy, &request, dial).await;
        let (_, stream) = opened.map_err(|error| failure(proxy, &error))?;
        let (near, far) = Pipe::pair();
        tokio::task::spawn_local(stream.relay(far));
        Ok(near)
    }
}

fn failure(proxy: SocketAddr, error: &StreamError) -> Failure {
    let cause = match error {
        StreamError::Tunnel(error) => match &**error {
            TunnelError::Dial(error) => return Failure::connecting(proxy, error),
            TunnelError::Tls(TlsError::Rustls(error))
                if let Some(error) = IdentityError::find(error) =>
            {
                return Failure::new(Cause::Tls, format!("HBONE through {proxy}: {error}"));
            }
            TunnelError::Tls(_) | TunnelError::HandshakeTimeout => Cause::Tls,
            _ => Cause::Tunnel,
        },
        StreamError::ResponseTimeout => Cause::Timeout,
        _ => Cause::Tunnel,
    };
    Failure::new(cause, format!("HBONE through {proxy}: {error}"))
}
