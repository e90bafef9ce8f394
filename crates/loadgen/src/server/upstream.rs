//! The HTTP/1.1 client with which a server calls others, for `-M` and the fetch routes.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::anyhow;
use bytes::Bytes;
use culvert_http_proxy::Proxy;
use http::header::{CONNECTION, HOST, PROXY_AUTHORIZATION};
use http::{HeaderMap, HeaderValue, Uri};
use http_body_util::Full;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;

use super::http::{MAX_BODY, read_body};
use super::net::Peer;
use super::sockets;
use crate::cli::TlsFlags;
use crate::client::proxy::PROXIES;
use crate::tls;

pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// Connections kept for the next call.
const MAX_IDLE: usize = 256;
/// Headers that describe one connection or one framing, and do not travel on.
const HOP_HEADERS: [&str; 9] = [
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

type Sender = SendRequest<Full<Bytes>>;

/// The headers of a message that go on to the next hop.
pub(super) fn end_to_end(headers: &HeaderMap) -> HeaderMap {
    let listed = headers
        .get_all(CONNECTION)
        .iter()
        .flat_map(|list| list.to_str().unwrap_or_default().split(','));
    let mut kept = headers.clone();
    for name in listed.map(str::trim).chain(HOP_HEADERS) {
        kept.remove(name);
    }
    kept
}

/// One origin, and its idle connections.
pub(super) struct Upstream {
    pub(super) url: Uri,
    tls: Option<TlsConnector>,
    proxy: Option<Proxy>,
    idle: Mutex<Vec<Sender>>,
}

impl Upstream {
    /// Takes the trusted authorities from `flags`. The certificate there is the server's own,
    /// and is not lent to callers.
    pub(super) fn new(url: Uri, flags: &TlsFlags) -> anyhow::Result<Self> {
        let anonymous = TlsFlags {
            cert: String::new(),
            key: String::new(),
            ..flags.clone()
        };
        let tls =
            (url.scheme_str() == Some("https")).then(|| tls::client(&anonymous, &[b"http/1.1"]));
        Ok(Self {
            url,
            tls: tls.transpose()?.map(TlsConnector::from),
            proxy: None,
            idle: Mutex::default(),
        })
    }

    /// The same, but by way of the HTTP proxy that the environment names for it, if any.
    pub(super) fn proxied(self) -> anyhow::Result<Self> {
        let (host, port) = self.origin();
        let proxy = PROXIES.choose(self.tls.is_some(), host, port)?;
        Ok(Self { proxy, ..self })
    }

    /// The host, without brackets, and the port.
    fn origin(&self) -> (&str, u16) {
        let host = self.url.host().unwrap_or_default().trim_matches(['[', ']']);
        let usual = if self.tls.is_some() { 443 } else { 80 };
        (host, self.url.port_u16().unwrap_or(usual))
    }

    /// Makes a call for `caller`, whom it names in a header, and reads the whole reply.
    pub(super) async fn call(
        &self,
        mut request: http::Request<Bytes>,
        caller: Peer,
        timeout: Duration,
    ) -> anyhow::Result<http::Response<Bytes>> {
        let host = self
            .url
            .authority()
            .map_or("", |authority| authority.as_str());
        let headers = request.headers_mut();
        headers.entry(HOST).or_insert(HeaderValue::from_str(host)?);
        headers.append("x-on-behalf-of", caller.to_string().try_into()?);
        if let (Some(proxy), None) = (&self.proxy, &self.tls) {
            if let Some(value) = &proxy.authorization {
                headers.entry(PROXY_AUTHORIZATION).or_insert(value.clone());
            }
            let mut whole = self.url.clone().into_parts();
            whole.path_and_query = request.uri().path_and_query().cloned();
            *request.uri_mut() = whole.try_into()?;
        }
        let exchange = tokio::time::timeout(timeout, self.exchange(request.map(Full::new)));
        exchange
            .await
            .map_err(|_| anyhow!("no reply within {timeout:?}"))?
    }

    async fn exchange(
        &self,
        mut request: http::Request<Full<Bytes>>,
    ) -> anyhow::Result<http::Response<Bytes>> {
        let (sender, response) = loop {
            let pooled = self.idle().pop();
            let Some(mut sender) = pooled else {
                let mut sender = self.connect().await?;
                let response = sender.send_request(request).await?;
                break (sender, response);
            };
            if sender.ready().await.is_ok() {
                // A request comes back only if none of it was sent, so this never repeats one.
                match sender.try_send_request(request).await {
                    Ok(response) => break (sender, response),
                    Err(mut error) => {
                        request = error.take_message().ok_or_else(|| error.into_error())?
                    }
                }
            }
        };
        let (head, mut body) = response.into_parts();
        let body = read_body(&mut body, MAX_BODY)
            .await
            .map_err(|error| anyhow!(error.1))?;
        let mut idle = self.idle();
        if idle.len() < MAX_IDLE {
            idle.push(sender);
        }
        Ok(http::Response::from_parts(head, body))
    }

    async fn connect(&self) -> anyhow::Result<Sender> {
        let (host, port) = self.origin();
        let next = match &self.proxy {
            Some(proxy) => format!("{}:{}", proxy.host, proxy.port),
            None => format!("{}:{port}", self.url.host().unwrap_or_default()),
        };
        let mut stream = sockets::connect(&next).await?;
        let Some(tls) = &self.tls else {
            return handshake(stream).await;
        };
        if let Some(proxy) = &self.proxy {
            let tunnel = proxy.connect(&mut stream, host, port).await;
            tunnel.map_err(|error| anyhow!("the HTTP proxy {proxy}: {error}"))?;
        }
        let name = ServerName::try_from(host.to_owned())?;
        handshake(tls.connect(name, stream).await?).await
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Sender>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> anyhow::Result<Sender> {
    let (sender, connection) = http1::Builder::new()
        .title_case_headers(true)
        .handshake(TokioIo::new(stream))
        .await?;
    tokio::spawn(connection);
    Ok(sender)
}
