//! One GET to the API server, on a connection of its own.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use http::header::{ACCEPT, AUTHORIZATION, HOST, USER_AGENT};
use http::{HeaderValue, Request, StatusCode};
use http_body_util::{BodyExt, Empty};
use hyper::body::{Bytes, Incoming};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};

use super::KubeSource;
use super::store::Full;
use crate::jwks::connector;

/// Finds a server that has vanished within 45 s, as client-go's pings do.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(30))
    .with_interval(Duration::from_secs(5))
    .with_retries(3);

/// How much of a refusal is read for its message.
const MAX_REFUSAL: usize = 16 << 10;

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("cannot read {0}: {1}; the pod needs its service account's token mounted")]
    File(PathBuf, io::Error),
    #[error("{0} does not hold {1}")]
    Content(PathBuf, &'static str),
    #[error("cannot connect: {0}")]
    Connect(io::Error),
    #[error("the connection failed: {0}")]
    Http(#[from] hyper::Error),
    #[error("cannot make a request: {0}")]
    Request(#[from] http::Error),
    #[error("the server went silent")]
    Silent,
    #[error("the server ended the watch at once")]
    Hasty,
    #[error("{0}")]
    Refused(Status),
    #[error("an answer is larger than {} MiB", .0 >> 20)]
    TooLarge(usize),
    #[error("the list does not end")]
    Endless,
    #[error("the answer cannot be read: {0}")]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Full(#[from] Full),
}

/// The API's account of a failure.
#[derive(Debug, Default, Deserialize, thiserror::Error)]
#[serde(default)]
#[error("the server answered {code}: {message:.500}{}", self.advice())]
pub(super) struct Status {
    pub(super) code: u16,
    message: String,
}

impl Status {
    fn advice(&self) -> &'static str {
        match self.code {
            401 => "; the token must be a current one for the API server's audience",
            403 => "; give the proxy's service account a ClusterRole with list and watch on it",
            404 => "; install the CRDs of Istio 1.22 or later",
            _ => "",
        }
    }
}

/// The body of a 200. Dropping it closes the connection.
pub(super) struct Body {
    incoming: Incoming,
    _connection: JoinSet<hyper::Result<()>>,
}

impl Body {
    /// `None` at the end.
    pub(super) async fn chunk(&mut self) -> Result<Option<Bytes>, Error> {
        let frame = self.incoming.frame().await.transpose()?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    pub(super) async fn whole(mut self, limit: usize) -> Result<Vec<u8>, Error> {
        let mut text = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            if text.len() + chunk.len() > limit {
                return Err(Error::TooLarge(limit));
            }
            text.extend_from_slice(&chunk);
        }
        Ok(text)
    }
}

/// Sets no deadline, and follows no redirect: the token goes to one server only.
pub(super) async fn get(source: &KubeSource, target: &str, accept: &str) -> Result<Body, Error> {
    let request = Request::get(target)
        .header(HOST, source.address.as_str())
        .header(AUTHORIZATION, bearer(&source.token_file).await?)
        .header(ACCEPT, accept)
        .header(USER_AGENT, concat!("culvert/", env!("CARGO_PKG_VERSION")))
        .body(Empty::<Bytes>::new())?;
    let stream = TokioIo::new(connect(source).await?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    let mut driver = JoinSet::new();
    driver.spawn(connection);
    let (head, incoming) = sender.send_request(request).await?.into_parts();
    let body = Body {
        incoming,
        _connection: driver,
    };
    if head.status == StatusCode::OK {
        return Ok(body);
    }
    let text = body.whole(MAX_REFUSAL).await.unwrap_or_default();
    let message = match serde_json::from_slice::<Status>(&text) {
        Ok(status) => status.message,
        Err(_) => String::from_utf8_lossy(&text).trim().to_owned(),
    };
    let code = head.status.as_u16();
    Err(Error::Refused(Status { code, message }))
}

async fn bearer(token_file: &Path) -> Result<HeaderValue, Error> {
    let file = read(token_file).await?;
    let token = Some(file.trim_ascii()).filter(|token| !token.is_empty());
    let mut value = token
        .and_then(|token| HeaderValue::from_bytes(&[b"Bearer ", token].concat()).ok())
        .ok_or_else(|| Error::Content(token_file.into(), "a token"))?;
    value.set_sensitive(true);
    Ok(value)
}

async fn connect(source: &KubeSource) -> Result<TlsStream<TcpStream>, Error> {
    let pem = read(&source.ca_file).await?;
    let tls = connector(CertificateDer::pem_slice_iter(&pem).flatten().collect())
        .map_err(|_| Error::Content(source.ca_file.clone(), "a PEM certificate"))?;
    let host = source.address.host().trim_matches(['[', ']']);
    let handshake = async {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let tcp = TcpStream::connect((host, source.address.port_u16().unwrap_or(443))).await?;
        tcp.set_nodelay(true)?;
        SockRef::from(&tcp).set_tcp_keepalive(&KEEPALIVE)?;
        tls.connect(name, tcp).await
    };
    handshake.await.map_err(Error::Connect)
}

async fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let file = tokio::fs::read(path).await;
    file.map_err(|error| Error::File(path.into(), error))
}
