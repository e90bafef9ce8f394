//! A tunnel through a proxy: RFC 9110, section 9.3.6.

use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{Proxy, authority};

/// Why a proxy opened no tunnel.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    /// It said no.
    #[error("it answered CONNECT with {0}")]
    Status(StatusCode),
    /// It closed the connection, or does not speak HTTP.
    #[error("CONNECT failed: {0}")]
    Http(#[from] hyper::Error),
    /// The host cannot be written in a request.
    #[error("CONNECT cannot name the host: {0}")]
    Host(#[from] http::Error),
}

impl Proxy {
    /// Turns `stream`, a connection to this proxy, into one to `host`, which has no brackets.
    ///
    /// The client must be the first to speak in the tunnel, as it is in TLS and HTTP.
    pub async fn connect(
        &self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        host: &str,
        port: u16,
    ) -> Result<(), ConnectError> {
        let authority = authority(host, port);
        let mut request = Request::connect(&authority).header(HOST, &authority);
        if let Some(authorization) = &self.authorization {
            request = request.header(PROXY_AUTHORIZATION, authorization);
        }
        let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
            .title_case_headers(true)
            .handshake(TokioIo::new(stream))
            .await?;
        // A connection that fails also fails the response.
        let drive = async {
            let _ = connection.await;
            std::future::pending().await
        };
        let response = tokio::select! {
            response = sender.send_request(request.body(String::new())?) => response?,
            never = drive => never,
        };
        match response.status() {
            status if status.is_success() => Ok(()),
            status => Err(ConnectError::Status(status)),
        }
    }
}
