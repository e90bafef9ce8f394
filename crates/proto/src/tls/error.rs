//! Why TLS fails.

use rustls::AlertDescription;

/// Why a TLS connection cannot go on.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum TlsError {
    /// The peer sent `close_notify`.
    #[error("the peer closed the connection")]
    Closed,
    /// The peer sent a fatal alert. This is how a client learns that its certificate was refused.
    #[error("the peer sent the alert {0:?}")]
    Alert(AlertDescription),
    /// The first bytes were of another protocol.
    #[error("the peer does not speak TLS")]
    NotTls,
    /// A record was longer than TLS allows.
    #[error("a record is too long")]
    Oversized,
    /// A record was changed, dropped, replayed or reordered on the way.
    #[error("a record failed authentication")]
    Forged,
    /// A record or message has no place at this point.
    #[error("the peer sent an unexpected message")]
    Unexpected,
    /// An alert or key update could not be decoded.
    #[error("the peer sent a malformed message")]
    Malformed,
    /// A key update asked for something that TLS does not define.
    #[error("the peer sent a message with a forbidden value")]
    IllegalParameter,
    /// The peer kept sending records with no data in them.
    #[error("the peer sent too many records without data")]
    NoProgress,
    /// The handshake agreed on something other than HTTP/2 with AES-GCM.
    #[error("the peer did not agree on HTTP/2 with AES-GCM")]
    Unsupported,
    /// A key could not be set up or used.
    #[error("the cipher failed")]
    Cipher,
    /// rustls refused the peer: its certificate, most often.
    #[error(transparent)]
    Rustls(rustls::Error),
}

impl From<rustls::Error> for TlsError {
    fn from(error: rustls::Error) -> Self {
        match error {
            rustls::Error::AlertReceived(alert) => Self::Alert(alert),
            rustls::Error::DecryptError => Self::Forged,
            rustls::Error::PeerSentOversizedRecord => Self::Oversized,
            other => Self::Rustls(other),
        }
    }
}
