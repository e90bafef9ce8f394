//! Istio's certificate API, answered by the development CA.
//!
//! Callers are not authenticated: whoever can connect gets any identity. It therefore listens on
//! loopback only.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use culvert_identity::{Ca, CaError, Validity, requested_identity};
use culvert_istio_api::ca::{CREATE_CERTIFICATE, CertificateRequest, CertificateResponse};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tonic::server::{Grpc, UnaryService};
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tracing::{info, warn};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// istiod's default limit.
const MAX_LIFETIME: Duration = DAY.saturating_mul(90);
const MAX_MESSAGE: usize = 64 * 1024;
const MAX_CONNECTIONS: usize = 256;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Why the service cannot start.
#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    /// The address can be reached from other machines.
    #[error("{0} is not a loopback address; this CA signs for anybody, so use 127.0.0.1 or [::1]")]
    NotLoopback(SocketAddr),
    /// The address is taken or not ours.
    #[error("cannot listen on {0}: {1}; free the port, or choose another with --listen")]
    Bind(SocketAddr, io::Error),
    /// The service's own certificate could not be made.
    #[error(transparent)]
    Ca(#[from] CaError),
    /// That certificate was not accepted for TLS.
    #[error("cannot set up TLS: {0}")]
    Tls(Box<dyn std::error::Error + Send + Sync>),
}

/// A bound certificate service.
pub struct CaService {
    listener: TcpListener,
    address: SocketAddr,
    tls: TlsAcceptor,
    ca: Arc<Ca>,
}

impl CaService {
    /// Listens on `address` with a certificate from `ca`, for that IP and for `localhost`.
    pub async fn bind(ca: Ca, address: SocketAddr) -> Result<Self, ServeError> {
        if !address.ip().is_loopback() {
            return Err(ServeError::NotLoopback(address));
        }
        let names = ["localhost", &address.ip().to_string()];
        // The key never leaves this process, so it may last as long as the process can.
        let issued = ca.issue_for_names(&names, Validity::starting_now(DAY * 3650))?;
        let tls = acceptor(&issued.certificate, &issued.key).map_err(ServeError::Tls)?;
        let failed = |error| ServeError::Bind(address, error);
        let listener = TcpListener::bind(address).await.map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        Ok(Self {
            listener,
            address,
            tls,
            ca: Arc::new(ca),
        })
    }

    /// The address that was bound.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Answers requests until the future is dropped.
    pub async fn run(self) {
        let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(slot) = slots.clone().acquire_owned().await {
            let Ok((tcp, _)) = self.listener.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let (tls, ca) = (self.tls.clone(), self.ca.clone());
            tokio::spawn(async move {
                if let Err(error) = serve(tcp, tls, ca).await {
                    warn!(target: "ca", %error, "TLS handshake failed; clients need this CA's root-cert.pem");
                }
                drop(slot);
            });
        }
    }
}

fn acceptor(
    certificate: &str,
    key: &str,
) -> Result<TlsAcceptor, Box<dyn std::error::Error + Send + Sync>> {
    let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes())?];
    let mut config = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_slice(key.as_bytes())?)?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Arc::new(config).into())
}

async fn serve(tcp: TcpStream, tls: TlsAcceptor, ca: Arc<Ca>) -> io::Result<()> {
    tcp.set_nodelay(true)?;
    let stream = timeout(HANDSHAKE_TIMEOUT, tls.accept(tcp)).await??;
    let service = service_fn(|request: http::Request<Incoming>| {
        let signer = Signer(ca.clone());
        async move {
            Ok::<_, Infallible>(match request.uri().path() {
                CREATE_CERTIFICATE => {
                    let mut grpc =
                        Grpc::new(ProstCodec::default()).max_decoding_message_size(MAX_MESSAGE);
                    grpc.unary(signer, request).await
                }
                _ => Status::unimplemented(
                    "only CreateCertificate is served; leave XDS_ADDRESS empty",
                )
                .into_http(),
            })
        }
    });
    // Clients commonly just hang up when they are done.
    let _ = hyper::server::conn::http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(Duration::from_secs(30))
        .serve_connection(TokioIo::new(stream), service)
        .await;
    Ok(())
}

struct Signer(Arc<Ca>);

impl UnaryService<CertificateRequest> for Signer {
    type Response = CertificateResponse;
    type Future = Ready<Result<Response<CertificateResponse>, Status>>;

    fn call(&mut self, request: Request<CertificateRequest>) -> Self::Future {
        let CertificateRequest {
            csr,
            validity_duration,
            // A node proxy names the identity here, but its CSR names the same one.
            metadata: _,
        } = request.into_inner();
        let lifetime = match u64::try_from(validity_duration) {
            Ok(seconds @ 1..) => Duration::from_secs(seconds).min(MAX_LIFETIME),
            _ => DAY,
        };
        let signed = requested_identity(&csr).and_then(|identity| {
            let leaf = self
                .0
                .sign_request(&csr, &identity, Validity::starting_now(lifetime))?;
            Ok((identity, leaf))
        });
        ready(match signed {
            Ok((identity, leaf)) => {
                info!(target: "ca", %identity, seconds = lifetime.as_secs(), "issued a certificate");
                Ok(Response::new(CertificateResponse {
                    cert_chain: vec![leaf, self.0.root_pem().to_owned()],
                }))
            }
            Err(error) => {
                warn!(target: "ca", %error, "refused a request");
                Err(Status::invalid_argument(error.to_string()))
            }
        })
    }
}
