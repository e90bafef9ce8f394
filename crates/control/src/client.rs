//! The HTTP client for istiod, the Kubernetes API and JWT issuers.
//!
//! Every call has a connection of its own, and there is no pool. Calls are rare, and this way each
//! one sees the current roots, and none can pick a connection that has silently died.

use std::convert::Infallible;
use std::error::Error;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use culvert_identity::provider_with_p521;
use http::header::USER_AGENT;
use http::{HeaderValue, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};
use tokio_util::either::Either;
use tokio_util::task::AbortOnDropHandle;

pub(crate) const AGENT: HeaderValue =
    HeaderValue::from_static(concat!("culvert/", env!("CARGO_PKG_VERSION")));

/// A connection that has carried no request yet.
pub(crate) struct Connection(Either<TcpStream, Box<TlsStream<TcpStream>>>);

/// The body of an HTTP/1 response. Dropping it closes the connection.
pub(crate) struct ResponseBody {
    incoming: Incoming,
    _connection: AbortOnDropHandle<hyper::Result<()>>,
}

/// The body of an HTTP/2 request, sent as it comes.
pub(crate) struct RequestBody(pub(crate) mpsc::Receiver<Bytes>);

/// Why a body was not read to its end.
pub(crate) enum ReadError {
    TooLarge,
    Http(hyper::Error),
}

impl Connection {
    pub(crate) fn plain(tcp: TcpStream) -> Self {
        Self(Either::Left(tcp))
    }

    /// Makes the TLS handshake with a server that must prove `name`.
    pub(crate) async fn tls(
        tcp: TcpStream,
        config: Arc<ClientConfig>,
        name: ServerName<'static>,
    ) -> io::Result<Self> {
        let stream = TlsConnector::from(config).connect(name, tcp).await?;
        Ok(Self(Either::Right(Box::new(stream))))
    }

    /// Sends `request` over HTTP/1. Dropping the future closes the connection.
    pub(crate) async fn send(self, request: Request<()>) -> hyper::Result<Response<ResponseBody>> {
        self.send_body(request.map(|()| Bytes::new())).await
    }

    /// The same for a request that has a body.
    pub(crate) async fn send_body(
        self,
        mut request: Request<Bytes>,
    ) -> hyper::Result<Response<ResponseBody>> {
        request.headers_mut().insert(USER_AGENT, AGENT);
        let (mut sender, connection) = http1::handshake(TokioIo::new(self.0)).await?;
        // A connection that fails also fails its response, which reports it.
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let response = sender.send_request(request.map(Full::new)).await?;
        Ok(response.map(|incoming| ResponseBody {
            incoming,
            _connection,
        }))
    }

    /// Starts HTTP/2. The connection closes when the sender and its calls have been dropped.
    pub(crate) async fn http2(
        self,
        settings: &http2::Builder<TokioExecutor>,
    ) -> hyper::Result<http2::SendRequest<RequestBody>> {
        let (sender, connection) = settings.handshake(TokioIo::new(self.0)).await?;
        tokio::spawn(connection);
        Ok(sender)
    }
}

impl ResponseBody {
    /// `None` at the end.
    pub(crate) async fn chunk(&mut self) -> hyper::Result<Option<Bytes>> {
        let frame = self.incoming.frame().await.transpose()?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    /// Fills `text` up to `limit` bytes. What has been read stays there after an error.
    pub(crate) async fn read_to_end(
        mut self,
        text: &mut Vec<u8>,
        limit: usize,
    ) -> Result<(), ReadError> {
        while let Some(chunk) = self.chunk().await.map_err(ReadError::Http)? {
            if text.len() + chunk.len() > limit {
                return Err(ReadError::TooLarge);
            }
            text.extend_from_slice(&chunk);
        }
        Ok(())
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let next = self.0.poll_recv(cx);
        next.map(|message| message.map(|message| Ok(Frame::data(message))))
    }
}

/// The TLS configuration that trusts `roots`; `None` if none of them can be used.
pub(crate) fn trusting(roots: Vec<CertificateDer<'static>>) -> Option<Arc<ClientConfig>> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots);
    if store.is_empty() {
        return None;
    }
    let config = ClientConfig::builder_with_provider(Arc::new(provider_with_p521()))
        .with_safe_default_protocol_versions()
        .expect("aws-lc-rs has suites for both versions")
        .with_root_certificates(store)
        .with_no_client_auth();
    Some(Arc::new(config))
}

/// An error and its sources, on one line. hyper's own messages leave the cause out.
pub(crate) fn causes(error: &(dyn Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    Vec::from_iter(chain.map(ToString::to_string)).join(": ")
}
