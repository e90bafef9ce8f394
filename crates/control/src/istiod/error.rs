//! Why a call to istiod failed.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use culvert_istio_api::grpc::FrameError;

use crate::client::causes;

#[derive(Debug, thiserror::Error)]
pub(crate) enum CallError {
    #[error("cannot read {path}: {1}", path = .0.display())]
    File(PathBuf, io::Error),
    #[error("no root certificate found in {0}")]
    NoRoots(String),
    #[error("cannot use the roots in {0}: {1}")]
    BadRoots(String, culvert_identity::PemError),
    #[error("the token is empty, or has characters that no token has")]
    Token,
    #[error("cannot connect: {0}")]
    Connect(io::Error),
    #[error("the TLS handshake failed, trusting {0}: {1}")]
    Tls(String, String),
    #[error("no answer in {0:?}")]
    Timeout(Duration),
    #[error("the connection failed: {}", causes(.0))]
    Http(#[from] hyper::Error),
    #[error("the connection failed: {}; if this is istiod's TLS port, usually 15012, leave out http://", causes(.0))]
    PlainHttp(hyper::Error),
    #[error("the server answered with HTTP status {0}; check that the address is istiod's")]
    NotGrpc(http::StatusCode),
    #[error("the server answered {0:?}: {1}")]
    Status(tonic::Code, String),
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error("the response was cut short")]
    Truncated,
    #[error("the response is malformed: {0}")]
    Malformed(#[from] prost::DecodeError),
}
