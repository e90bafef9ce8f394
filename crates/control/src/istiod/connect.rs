//! One HTTP/2 connection to istiod.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::ClientConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::ServerName;

use super::call::Requests;
use super::{CallError, Endpoint};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// istiod hangs up on a client that pings more often than every 15 s.
const PING_INTERVAL: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// What istiod may send ahead while a push is being applied.
const WINDOW: u32 = 2 << 20;

impl Endpoint {
    /// The connection closes when the sender and its calls have been dropped.
    pub(super) async fn connect(&self) -> Result<SendRequest<Requests>, CallError> {
        let connect = async {
            let tcp = TcpStream::connect((self.address.host(), self.address.port())).await;
            let tcp = tcp.map_err(CallError::Connect)?;
            tcp.set_nodelay(true).map_err(CallError::Connect)?;
            if self.address.is_tls() {
                handshake(self.encrypt(tcp).await?).await
            } else {
                handshake(tcp).await
            }
        };
        timeout(CONNECT_TIMEOUT, connect)
            .await
            .map_err(|_| CallError::Connect(io::ErrorKind::TimedOut.into()))?
    }

    async fn encrypt(
        &self,
        tcp: TcpStream,
    ) -> Result<tokio_rustls::client::TlsStream<TcpStream>, CallError> {
        let failed = |error| CallError::Tls(self.roots.clone(), error);
        let name = match &self.server_name {
            Some(name) => name.clone(),
            None => ServerName::try_from(self.address.host().to_owned())
                .map_err(|error| failed(io::Error::other(error)))?,
        };
        let mut config =
            ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
                .with_safe_default_protocol_versions()
                .map_err(|error| failed(io::Error::other(error)))?
                .with_root_certificates(self.roots.load()?)
                .with_no_client_auth();
        config.alpn_protocols = vec![b"h2".to_vec()];
        let connector = TlsConnector::from(Arc::new(config));
        connector.connect(name, tcp).await.map_err(failed)
    }
}

async fn handshake(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> Result<SendRequest<Requests>, CallError> {
    let (sender, connection) = Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .initial_stream_window_size(WINDOW)
        .initial_connection_window_size(WINDOW)
        .handshake(TokioIo::new(io))
        .await?;
    // A connection that fails also fails its call, which reports it.
    tokio::spawn(connection);
    Ok(sender)
}
