//! An HBONE client that shares no code with the proxy: tokio-rustls and h2.

use std::error::Error;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use bytes::Bytes;
use h2::client::SendRequest;
use h2::{RecvStream, SendStream};
use http::{Method, Request};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, SignatureScheme};
use tokio::runtime::Runtime;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::DEADLINE;
use super::wire::Wire;

/// A client certificate and its key, as PEM.
pub(crate) struct Certificate {
    pub(crate) chain: String,
    pub(crate) key: String,
}

impl Certificate {
    /// Reads a folder in the layout of `--cert-dir`.
    pub(crate) fn read(dir: &std::path::Path) -> Self {
        let read = |name| std::fs::read_to_string(dir.join(name)).unwrap();
        Self {
            chain: read("cert-chain.pem"),
            key: read("key.pem"),
        }
    }
}

pub(crate) struct Tunnel {
    runtime: Arc<Runtime>,
    sender: SendRequest<Bytes>,
    /// The leaf that the proxy presented.
    pub(crate) server_certificate: CertificateDer<'static>,
}

impl Tunnel {
    /// Shakes hands over `stream`. A refusal of the certificate may show only at the first CONNECT.
    pub(crate) fn open(
        stream: TcpStream,
        certificate: Option<&Certificate>,
        sni: Option<&str>,
    ) -> Result<Self, Box<dyn Error>> {
        Self::open_with(stream, certificate, sni, default_provider())
    }

    /// The same, offering only the suites and groups of `provider`.
    pub(crate) fn open_with(
        stream: TcpStream,
        certificate: Option<&Certificate>,
        sni: Option<&str>,
        provider: CryptoProvider,
    ) -> Result<Self, Box<dyn Error>> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let name = match sni {
            Some(name) => ServerName::try_from(name.to_owned())?,
            None => stream.peer_addr()?.ip().into(),
        };
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        let handshake = async {
            let stream = tokio::net::TcpStream::from_std(stream)?;
            let tls = TlsConnector::from(Arc::new(config_with(certificate, provider)))
                .connect(name, stream)
                .await?;
            let leaf = tls.get_ref().1.peer_certificates().unwrap()[0].clone();
            let (sender, connection) = h2::client::handshake(tls).await?;
            tokio::spawn(connection);
            Ok::<_, Box<dyn Error>>((sender, leaf))
        };
        let (sender, server_certificate) = wait(&runtime, handshake)?;
        Ok(Self {
            runtime: Arc::new(runtime),
            sender,
            server_certificate,
        })
    }

    /// Sends a CONNECT with `early` bytes behind it. The error is the status that refused it, or
    /// `None` if the tunnel failed.
    pub(crate) fn connect(
        &self,
        authority: impl ToString,
        early: &[u8],
    ) -> Result<Wire<Stream>, Option<u16>> {
        self.connect_with(authority, &[], early)
    }

    /// [`connect`](Self::connect) with `headers`.
    pub(crate) fn connect_with(
        &self,
        authority: impl ToString,
        headers: &[(&str, &str)],
        early: &[u8],
    ) -> Result<Wire<Stream>, Option<u16>> {
        let mut request = Request::builder()
            .method(Method::CONNECT)
            .uri(authority.to_string());
        for &(name, value) in headers {
            request = request.header(name, value);
        }
        let exchange = async {
            let mut sender = self.sender.clone().ready().await?;
            let (response, mut send) = sender.send_request(request.body(()).unwrap(), false)?;
            if !early.is_empty() {
                send.send_data(Bytes::copy_from_slice(early), false)?;
            }
            Ok::<_, h2::Error>((response.await?, send))
        };
        let (response, send) = wait(&self.runtime, exchange).map_err(|_| None)?;
        if response.status() != 200 {
            return Err(Some(response.status().as_u16()));
        }
        let runtime = self.runtime.clone();
        Ok(Wire::over(Stream {
            send,
            receive: response.into_body(),
            unread: Bytes::new(),
            runtime,
        }))
    }
}

/// A stream of a [`Tunnel`]. The tunnel moves only while one of its streams is read or written.
pub(crate) struct Stream {
    send: SendStream<Bytes>,
    receive: RecvStream,
    unread: Bytes,
    runtime: Arc<Runtime>,
}

impl Read for Stream {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() {
            let Some(data) = wait(&self.runtime, self.receive.data()) else {
                return Ok(0);
            };
            self.unread = data.map_err(reset)?;
            self.receive
                .flow_control()
                .release_capacity(self.unread.len())
                .map_err(reset)?;
        }
        let count = buf.len().min(self.unread.len());
        buf[..count].copy_from_slice(&self.unread.split_to(count));
        Ok(count)
    }
}

impl Write for Stream {
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        self.send
            .send_data(Bytes::copy_from_slice(buf), false)
            .map_err(reset)?;
        wait(&self.runtime, tokio::task::yield_now());
        Ok(buf.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn reset(error: h2::Error) -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionReset, error)
}

fn wait<T>(runtime: &Runtime, future: impl Future<Output = T>) -> T {
    runtime
        .block_on(async { timeout(DEADLINE, future).await })
        .expect("an answer through the tunnel")
}

/// TLS to an HBONE port, for a test that writes the frames itself.
pub(crate) fn raw(address: SocketAddr, certificate: &Certificate) -> impl Read + Write + use<> {
    let connection =
        rustls::ClientConnection::new(Arc::new(config(Some(certificate))), address.ip().into());
    rustls::StreamOwned::new(connection.unwrap(), Wire::connect(address))
}

/// TLS that presents `certificate`, whatever its state, and trusts any server.
pub(crate) fn config(certificate: Option<&Certificate>) -> ClientConfig {
    config_with(certificate, default_provider())
}

fn config_with(certificate: Option<&Certificate>, provider: CryptoProvider) -> ClientConfig {
    let builder = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyServer));
    let mut config = match certificate {
        Some(Certificate { chain, key }) => {
            let chain = CertificateDer::pem_slice_iter(chain.as_bytes())
                .map(Result::unwrap)
                .collect();
            let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap();
            builder.with_client_auth_cert(chain, key).unwrap()
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"h2".to_vec()];
    config
}

#[derive(Debug)]
struct AnyServer;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![
            SignatureScheme::ECDSA_NISTP256_SHA256,
            SignatureScheme::ECDSA_NISTP384_SHA384,
        ]
    }
}

/// The first flight of a TLS client that asks for `name`.
pub(crate) fn client_hello(name: &str) -> Vec<u8> {
    let name = ServerName::try_from(name.to_owned()).unwrap();
    let mut connection = rustls::ClientConnection::new(Arc::new(config(None)), name).unwrap();
    let mut hello = Vec::new();
    connection.write_tls(&mut hello).unwrap();
    hello
}
