//! One fetch of a key set, bounded in time and size.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use culvert_http_proxy::Proxy;
use culvert_policy::{KeySet, KeySource, RemoteKeys};
use http::header::{ACCEPT, HOST, LOCATION, PROXY_AUTHORIZATION};
use http::uri::Scheme;
use http::{Request, Response, StatusCode, Uri};
use hyper::body::Bytes;
use serde::Deserialize;
use tokio::sync::{OnceCell, Semaphore};
use tokio_rustls::rustls::ClientConfig;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};

use super::dial::{Dialer, Requester};
use super::error::MAX_REDIRECTS;
use super::redact::without_secrets;
use super::{FetchError, InvalidCidr};
use crate::client::{self, Connection, ReadError, ResponseBody};

/// Room for several hundred RSA keys with their certificates.
const MAX_BODY: usize = 1 << 20;
const MAX_AT_ONCE: usize = 32;
/// A rule's author chooses its `timeout`, and on a node every namespace shares the slots.
const MAX_TIMEOUT: Duration = Duration::from_secs(30);

/// Fetches key sets over HTTP and HTTPS.
pub struct Fetcher {
    /// Made on first use: the system's roots take memory that most proxies never need.
    tls: OnceCell<Arc<ClientConfig>>,
    dialer: Dialer,
    slots: Semaphore,
}

impl Default for Fetcher {
    /// Trusts the system's roots, or those that `SSL_CERT_FILE` and `SSL_CERT_DIR` name.
    fn default() -> Self {
        Self {
            tls: OnceCell::new(),
            dialer: Dialer::default(),
            slots: Semaphore::new(MAX_AT_ONCE),
        }
    }
}

impl Fetcher {
    /// Also obeys `BLOCKED_CIDRS_IN_JWKS_URIS`, `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`.
    pub fn from_env() -> Result<Self, InvalidCidr> {
        Ok(Self {
            dialer: Dialer::from_env()?,
            ..Self::default()
        })
    }

    /// Trusts only `roots`.
    pub fn trusting(roots: Vec<CertificateDer<'static>>) -> Result<Self, FetchError> {
        Ok(Self {
            tls: client::trusting(roots).ok_or(FetchError::NoRoots)?.into(),
            ..Self::default()
        })
    }

    /// Gives the keys of a source that the operator named, and the text that they were read from.
    pub async fn fetch(&self, remote: &RemoteKeys) -> Result<(KeySet, Bytes), FetchError> {
        let operator = Requester {
            namespace: "",
            allow_loopback: true,
        };
        self.fetch_for(operator, remote).await
    }

    /// The same, for anybody.
    pub(super) async fn fetch_for(
        &self,
        requester: Requester<'_>,
        remote: &RemoteKeys,
    ) -> Result<(KeySet, Bytes), FetchError> {
        let _slot = self.slots.acquire().await;
        let limit = remote.timeout.min(MAX_TIMEOUT);
        let text = tokio::time::timeout(limit, self.download(requester, &remote.source))
            .await
            .map_err(|_| FetchError::Timeout(limit))??;
        Ok((KeySet::parse(&text)?, text))
    }

    async fn download(
        &self,
        requester: Requester<'_>,
        source: &KeySource,
    ) -> Result<Bytes, FetchError> {
        #[derive(Deserialize)]
        struct Discovery {
            jwks_uri: String,
        }

        let uri = match source {
            KeySource::Uri(uri) => parse(uri)?,
            KeySource::Discovery { issuer } => {
                let uri = parse(&format!(
                    "{}/.well-known/openid-configuration",
                    issuer.trim_end_matches('/')
                ))?;
                let (uri, document) = self.get(requester, uri).await?;
                let document: Discovery =
                    serde_json::from_slice(&document).map_err(FetchError::Discovery)?;
                follow(&uri, &document.jwks_uri)?
            }
        };
        Ok(self.get(requester, uri).await?.1)
    }

    /// The body, and the URI that it came from in the end.
    async fn get(
        &self,
        requester: Requester<'_>,
        mut uri: Uri,
    ) -> Result<(Uri, Bytes), FetchError> {
        for _ in 0..=MAX_REDIRECTS {
            let response = self.request(requester, &uri).await?;
            let location = response
                .headers()
                .get(LOCATION)
                .and_then(|value| value.to_str().ok());
            match (response.status(), location) {
                (StatusCode::OK, _) => return Ok((uri, response.into_body())),
                (status, Some(location)) if status.is_redirection() => {
                    uri = follow(&uri, location)?
                }
                (status, _) => return Err(FetchError::Status(status)),
            }
        }
        Err(FetchError::Redirects)
    }

    async fn request(
        &self,
        requester: Requester<'_>,
        uri: &Uri,
    ) -> Result<Response<Bytes>, FetchError> {
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let is_https = is_https(uri);
        let port = uri.port_u16().unwrap_or(if is_https { 443 } else { 80 });
        let connect = self.dialer.connect(requester, is_https, host, port);
        if !is_https {
            let (stream, proxy) = connect.await?;
            return exchange(Connection::plain(stream), uri, proxy).await;
        }
        let name = ServerName::try_from(host.to_owned())
            .map_err(|_| FetchError::Uri(without_secrets(&uri.to_string())))?;
        let system = || async {
            let roots = rustls_native_certs::load_native_certs().certs;
            client::trusting(roots).ok_or(FetchError::NoRoots)
        };
        let config = self.tls.get_or_try_init(system).await?.clone();
        let (stream, _) = connect.await?;
        exchange(Connection::tls(stream, config, name).await?, uri, None).await
    }
}

/// `proxy` is the one at the other end of `connection`, if the issuer is not.
async fn exchange(
    connection: Connection,
    uri: &Uri,
    proxy: Option<Proxy>,
) -> Result<Response<Bytes>, FetchError> {
    let authority = uri.authority().map_or("", |authority| authority.as_str());
    let host = authority.rsplit('@').next().unwrap_or(authority);
    let path = uri.path_and_query().map_or("/", |target| target.as_str());
    let mut request = match proxy {
        Some(_) => Request::get(format!("http://{host}{path}")),
        None => Request::get(path),
    };
    if let Some(authorization) = proxy.and_then(|proxy| proxy.authorization) {
        request = request.header(PROXY_AUTHORIZATION, authorization);
    }
    let request = request
        .header(HOST, host)
        .header(ACCEPT, "application/json");
    let response = connection.send(request.body(()).map_err(failed)?).await;
    let (head, body) = response.map_err(failed)?.into_parts();
    let body = match head.status {
        StatusCode::OK => read(body).await?,
        _ => Bytes::new(),
    };
    Ok(Response::from_parts(head, body))
}

async fn read(body: ResponseBody) -> Result<Bytes, FetchError> {
    let mut text = Vec::new();
    match body.read_to_end(&mut text, MAX_BODY).await {
        Ok(()) => Ok(text.into()),
        // Some servers end a body by closing TLS without `close_notify`. JSON that was in fact cut
        // short will not parse.
        Err(ReadError::Http(error)) if is_unexpected_eof(&error) => Ok(text.into()),
        Err(ReadError::Http(error)) => Err(failed(error)),
        Err(ReadError::TooLarge) => Err(FetchError::TooLarge),
    }
}

fn is_unexpected_eof(error: &hyper::Error) -> bool {
    let cause = error
        .source()
        .and_then(|cause| cause.downcast_ref::<io::Error>());
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::UnexpectedEof)
}

fn failed(error: impl Error + 'static) -> FetchError {
    FetchError::Http(client::causes(&error))
}

fn parse(text: &str) -> Result<Uri, FetchError> {
    let usable = |uri: &Uri| {
        matches!(uri.scheme_str(), Some("http" | "https"))
            && uri.host().is_some_and(|host| !host.is_empty())
    };
    text.parse()
        .ok()
        .filter(usable)
        .ok_or_else(|| FetchError::Uri(without_secrets(text)))
}

/// Where a redirect or a discovery document at `from` points.
fn follow(from: &Uri, reference: &str) -> Result<Uri, FetchError> {
    let to = match (from.scheme_str(), from.authority()) {
        (Some(scheme), _) if reference.starts_with("//") => {
            parse(&format!("{scheme}:{reference}"))?
        }
        (Some(scheme), Some(authority)) if reference.starts_with('/') => {
            parse(&format!("{scheme}://{authority}{reference}"))?
        }
        _ => parse(reference)?,
    };
    if is_https(from) && !is_https(&to) {
        return Err(FetchError::Downgrade(without_secrets(&to.to_string())));
    }
    Ok(to)
}

fn is_https(uri: &Uri) -> bool {
    uri.scheme() == Some(&Scheme::HTTPS)
}
