//! One request to the API server, on a connection of its own.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use culvert_identity::PemError;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HOST};
use http::{HeaderValue, Method, Request, request};
use serde::Deserialize;
use serde_json::Value;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::rustls::pki_types::ServerName;

use super::KubeSource;
use crate::client::{self, Connection, ReadError, ResponseBody};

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
    #[error("cannot use the roots in {0}: {1}")]
    Roots(PathBuf, PemError),
    #[error("cannot connect: {0}")]
    Connect(io::Error),
    #[error("the connection failed: {0}")]
    Http(#[from] hyper::Error),
    #[error("cannot make a request: {0}")]
    Request(#[from] http::Error),
    #[error("the server went silent")]
    Silent,
    #[error("the server ended the watch at once")]
    WatchEndedAtOnce,
    #[error("{0}")]
    Refused(Status),
    #[error("an answer is larger than {} MiB", .0 >> 20)]
    TooLarge(usize),
    #[error("the list does not end")]
    EndlessList,
    #[error("the answer cannot be read: {0}")]
    Json(#[from] serde_json::Error),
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
            403 => "; give the proxy's service account a role that allows this",
            404 => "; install the CRDs of Istio 1.22 or later",
            _ => "",
        }
    }
}

/// Sets no deadline.
pub(super) async fn get(
    source: &KubeSource,
    target: &str,
    accept: &str,
) -> Result<ResponseBody, Error> {
    send(
        source,
        Request::get(target).header(ACCEPT, accept),
        String::new(),
    )
    .await
}

/// Creates, applies or deletes an object. A PATCH is a server-side apply.
pub(super) async fn write(
    source: &KubeSource,
    method: Method,
    target: &str,
    object: &Value,
) -> Result<(), Error> {
    let content_type = match method {
        Method::PATCH => "application/apply-patch+yaml",
        _ => "application/json",
    };
    let request = Request::builder().method(method).uri(target);
    let sent = send(
        source,
        request.header(CONTENT_TYPE, content_type),
        object.to_string(),
    );
    (timeout(source.patience, sent).await).map_or(Err(Error::Silent), |sent| sent.map(drop))
}

/// Follows no redirect: the token goes to one server only.
async fn send(
    source: &KubeSource,
    request: request::Builder,
    body: String,
) -> Result<ResponseBody, Error> {
    let request = request
        .header(HOST, source.address.as_str())
        .header(AUTHORIZATION, bearer(&source.token_file).await?)
        .body(body.into())?;
    let (head, body) = connect(source)
        .await?
        .send_body(request)
        .await?
        .into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let text = whole(body, MAX_REFUSAL).await.unwrap_or_default();
    let message = match serde_json::from_slice::<Status>(&text) {
        Ok(status) => status.message,
        Err(_) => String::from_utf8_lossy(&text).trim().to_owned(),
    };
    let code = head.status.as_u16();
    Err(Error::Refused(Status { code, message }))
}

/// A body of up to `limit` bytes.
pub(super) async fn whole(body: ResponseBody, limit: usize) -> Result<Vec<u8>, Error> {
    let mut text = Vec::new();
    match body.read_to_end(&mut text, limit).await {
        Ok(()) => Ok(text),
        Err(ReadError::TooLarge) => Err(Error::TooLarge(limit)),
        Err(ReadError::Http(error)) => Err(error.into()),
    }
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

async fn connect(source: &KubeSource) -> Result<Connection, Error> {
    let pem = read(&source.ca_file).await?;
    let roots = culvert_identity::certificates(&pem)
        .map_err(|error| Error::Roots(source.ca_file.clone(), error))?;
    let config = client::trusting(roots)
        .ok_or_else(|| Error::Content(source.ca_file.clone(), "a PEM certificate"))?;
    let host = source.address.host().trim_matches(['[', ']']);
    let handshake = async {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let tcp = TcpStream::connect((host, source.address.port_u16().unwrap_or(443))).await?;
        tcp.set_nodelay(true)?;
        SockRef::from(&tcp).set_tcp_keepalive(&KEEPALIVE)?;
        Connection::tls(tcp, config, name).await
    };
    handshake.await.map_err(Error::Connect)
}

async fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let file = tokio::fs::read(path).await;
    file.map_err(|error| Error::File(path.into(), error))
}

#[cfg(test)]
mod tests {
    use culvert_testkit::certs::TestCa;

    use super::*;

    #[tokio::test]
    async fn a_damaged_root_is_reported_and_not_skipped() {
        let (folder, ca) = (tempfile::tempdir().unwrap(), TestCa::new());
        let source = KubeSource::new("127.0.0.1:0".parse().unwrap(), folder.path(), "node".into());
        let damaged = ca.root_pem().replacen("-----\n", "-----\n!", 1);
        std::fs::write(&source.ca_file, [ca.root_pem(), &damaged].concat()).unwrap();
        let error = connect(&source).await.err().unwrap().to_string();
        assert!(error.contains("ca.crt: a PEM block is damaged"), "{error}");
    }
}
