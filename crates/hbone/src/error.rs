//! Why a tunnel, or one stream in it, failed.

use std::io;
use std::sync::Arc;

use culvert_net::{HalfClosedTimeout, Limit, LimitHits, Shed};
use culvert_proto::h2::Timeout;
use http::StatusCode;

use crate::{ErrorCode, TlsError, Violation};

/// Why a tunnel could not be set up, or ended.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TunnelError {
    /// No TCP connection could be made.
    #[error("cannot connect to the peer: {0}")]
    Dial(Arc<io::Error>),
    /// The TCP connection failed.
    #[error("the tunnel's connection failed: {0}")]
    Io(Arc<io::Error>),
    /// The peer closed the TCP connection without closing TLS.
    #[error("the peer closed the connection")]
    Disconnected,
    /// TLS failed or was closed.
    #[error("TLS: {0}")]
    Tls(TlsError),
    /// The peer broke HTTP/2, or a limit.
    #[error("the peer was cut off: {0}")]
    Http2(Violation),
    /// The peer sent GOAWAY with an error.
    #[error("the peer ended the tunnel with {0}")]
    Aborted(ErrorCode),
    /// The peer closed or reset the TCP connection before the TLS handshake was done.
    #[error("the peer hung up during the TLS handshake")]
    HandshakeInterrupted,
    /// The TLS handshake took too long.
    #[error("the TLS handshake timed out")]
    HandshakeTimeout,
    /// The peer's HTTP/2 preface took too long.
    #[error("the HTTP/2 preface timed out")]
    PrefaceTimeout,
    /// The peer stopped answering pings.
    #[error("the peer stopped answering pings")]
    PingTimeout,
    /// The peer left a frame or a header block unfinished.
    #[error("the peer stalled inside a frame or a header block")]
    FrameTimeout,
    /// The peer took nothing of what we had to send.
    #[error("the peer stopped reading")]
    SendTimeout,
    /// It did so while memory was short.
    #[error("{}", Shed)]
    Shed,
    /// The peer's certificate was revoked after the handshake.
    #[error("the peer's certificate has been revoked")]
    Revoked,
    /// We closed the tunnel.
    #[error("the tunnel was closed")]
    Closed,
}

impl TunnelError {
    /// Whether one side simply hung up.
    pub fn is_hang_up(&self) -> bool {
        matches!(
            self,
            Self::Closed | Self::Disconnected | Self::Tls(TlsError::Closed)
        )
    }

    /// Whether a dial failed because nothing came back.
    pub(crate) fn is_dial_timeout(&self) -> bool {
        matches!(self, Self::HandshakeTimeout)
            || matches!(self, Self::Dial(error) if error.kind() == io::ErrorKind::TimedOut)
    }

    /// Counts the end of a tunnel, if a limit was the cause.
    pub(crate) fn record(&self, hits: &LimitHits) {
        hits.record(match self {
            Self::Http2(Violation::HeadersTooLarge) => Limit::HeaderSize,
            Self::Http2(Violation::FrameSize) => Limit::FrameSize,
            Self::Http2(Violation::Flood | Violation::Unread) => Limit::FrameRate,
            Self::HandshakeTimeout
            | Self::PrefaceTimeout
            | Self::PingTimeout
            | Self::FrameTimeout
            | Self::SendTimeout => Limit::Deadline,
            Self::Shed => Limit::BufferedBytes,
            _ => return,
        });
    }
}

impl From<io::Error> for TunnelError {
    fn from(error: io::Error) -> Self {
        Self::Io(Arc::new(error))
    }
}

impl From<TlsError> for TunnelError {
    fn from(error: TlsError) -> Self {
        Self::Tls(error)
    }
}

impl From<Timeout> for TunnelError {
    fn from(timeout: Timeout) -> Self {
        match timeout {
            Timeout::Preface => Self::PrefaceTimeout,
            Timeout::Ping => Self::PingTimeout,
            Timeout::Frame => Self::FrameTimeout,
        }
    }
}

impl From<Violation> for TunnelError {
    fn from(violation: Violation) -> Self {
        Self::Http2(violation)
    }
}

/// Why a stream did not open, or did not end cleanly in both directions.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StreamError {
    /// The tunnel failed. All of its streams share the cause.
    #[error("{0}")]
    Tunnel(Arc<TunnelError>),
    /// The peer answered the CONNECT with a status other than 200.
    #[error("the peer answered {0}; its log says why")]
    Rejected(StatusCode),
    /// The CONNECT was not acted on, or was left unanswered by a peer that is leaving. It may
    /// be sent again on another tunnel.
    #[error("the tunnel takes no more streams")]
    Refused,
    /// The CONNECT got no answer in time.
    #[error("the CONNECT request timed out")]
    ResponseTimeout,
    /// The stream was reset.
    #[error("the stream was reset with {0}")]
    Reset(ErrorCode),
    /// The local socket was reset, or failed.
    #[error("the local connection failed: {0}")]
    Io(io::ErrorKind),
    /// One side had closed, and the other stayed silent too long.
    #[error("{}", HalfClosedTimeout)]
    HalfClosedTimeout,
    /// Memory was short, and this stream had stalled for longest.
    #[error("{}", Shed)]
    Shed,
}

impl From<TunnelError> for StreamError {
    fn from(error: TunnelError) -> Self {
        Self::Tunnel(Arc::new(error))
    }
}
