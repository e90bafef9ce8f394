//! One HTTP/2 connection to istiod.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use culvert_identity::{ChainReport, TlsSettings, hostname_verifier};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::{self, CertificateError, ClientConfig};

use super::{CallError, Endpoint};
use crate::client::{Connection, RequestBody};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// istiod hangs up on a client that pings more often than every 15 s.
const PING_INTERVAL: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// What istiod may send ahead while a push is being applied.
const WINDOW: u32 = 2 << 20;

impl Endpoint {
    /// The connection closes when the sender and its calls have been dropped.
    pub(super) async fn connect(&self) -> Result<SendRequest<RequestBody>, CallError> {
        let connect = async {
            let tcp = TcpStream::connect((self.address.host(), self.address.port())).await;
            let tcp = tcp.map_err(CallError::Connect)?;
            tcp.set_nodelay(true).map_err(CallError::Connect)?;
            let connection = match self.address.is_tls() {
                true => self.encrypt(tcp).await?,
                false => Connection::plain(tcp),
            };
            let mut settings = Builder::new(TokioExecutor::new());
            settings
                .timer(TokioTimer::new())
                .keep_alive_interval(PING_INTERVAL)
                .keep_alive_timeout(PING_TIMEOUT)
                .initial_stream_window_size(WINDOW)
                .initial_connection_window_size(WINDOW);
            Ok(connection.http2(&settings).await?)
        };
        timeout(CONNECT_TIMEOUT, connect)
            .await
            .map_err(|_| CallError::Connect(io::ErrorKind::TimedOut.into()))?
    }

    async fn encrypt(&self, tcp: TcpStream) -> Result<Connection, CallError> {
        let failed = |cause| CallError::Tls(self.roots.to_string(), cause);
        let name = match &self.server_name {
            Some(name) => name.clone(),
            None => ServerName::try_from(self.address.host().to_owned())
                .map_err(|error| failed(error.to_string()))?,
        };
        let provider = TlsSettings::installed().control_plane_provider();
        let report = ChainReport::default();
        let verifier = hostname_verifier(&provider, self.roots.load()?, &report);
        let mut config = ClientConfig::builder_with_provider(Arc::new(provider))
            .with_safe_default_protocol_versions()
            .map_err(|error| failed(error.to_string()))?
            .dangerous()
            .with_custom_certificate_verifier(verifier)
            .with_no_client_auth();
        config.alpn_protocols = vec![b"h2".to_vec()];
        let connected = Connection::tls(tcp, Arc::new(config), name).await;
        connected.map_err(|error| failed(explain(&error, &report)))
    }
}

/// A failed handshake, with its likely cause.
fn explain(error: &io::Error, report: &ChainReport) -> String {
    if let Some(error) = report.error() {
        return format!("refused the server's certificate: {error}");
    }
    let advice = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(
            CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
        )) => "dial one of its names, or give one in ALT_XDS_HOSTNAME and ALT_CA_HOSTNAME",
        Some(rustls::Error::InvalidMessage(_)) => {
            "the server does not speak TLS; istiod does on port 15012, and its port 15010 needs http://"
        }
        _ => "check that the address is that of istiod's TLS port, usually 15012",
    };
    format!("{error}; {advice}")
}
