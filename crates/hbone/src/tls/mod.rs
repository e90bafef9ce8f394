//! TLS 1.3: the handshake, and two implementations of the records that follow it.

use rustls::AlertDescription;

use crate::buffer::Buffer;

mod handshake;
mod native;
mod sni;
#[cfg(test)]
mod tests;
mod unbuffered;

pub(crate) use handshake::{Established, handshake};
pub(crate) use sni::record_server_name;
pub(crate) use unbuffered::Unbuffered;

const HEADER_LEN: usize = 5;
/// RFC 8446, section 5.1.
pub(crate) const MAX_PLAINTEXT: usize = 1 << 14;
/// RFC 8446, section 5.2.
const MAX_CIPHERTEXT: usize = MAX_PLAINTEXT + 256;
pub(crate) const MAX_RECORD: usize = HEADER_LEN + MAX_CIPHERTEXT;

/// Protects the records of an established connection. Does no I/O.
pub(crate) trait Records {
    /// Appends the data of each whole record in `wire` to `plain`, and returns the bytes used.
    ///
    /// `plain` needs as much room as `wire` is long. After an error, it holds the authentic data
    /// that came before, and only [`Self::close`] may be called.
    fn open(&mut self, wire: &[u8], plain: &mut Buffer) -> Result<usize, TlsError>;

    /// Appends `plain`, which is at most a batch, to `wire` as records, with any key update due.
    fn seal(&mut self, plain: &[u8], wire: &mut Buffer) -> Result<(), TlsError>;

    /// Appends the last record to `wire`: the alert for what [`Self::open`] refused, or else
    /// `close_notify`.
    fn close(&mut self, wire: &mut Buffer);
}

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
    /// The peer kept sending records with no data in them.
    #[error("the peer sent too many records without data")]
    NoProgress,
    /// The handshake agreed on something other than HTTP/2 over TLS 1.3 with AES-GCM.
    #[error("the peer did not agree on HTTP/2 over TLS 1.3 with AES-GCM")]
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

/// The record at the start of `wire`, header included, if all of it is there.
fn first_record(wire: &[u8]) -> Result<Option<&[u8]>, TlsError> {
    let Some(&[_, _, _, high, low]) = wire.first_chunk() else {
        return Ok(None);
    };
    match usize::from(u16::from_be_bytes([high, low])) {
        len @ ..=MAX_CIPHERTEXT => Ok(wire.get(..HEADER_LEN + len)),
        _ => Err(TlsError::Oversized),
    }
}
