//! The sizes and the outer framing of records (RFC 8446, section 5).

use super::TlsError;

// The content types that may follow a handshake.
pub(super) const ALERT: u8 = 21;
pub(super) const HANDSHAKE: u8 = 22;
pub(super) const APPLICATION_DATA: u8 = 23;

pub(super) const HEADER_LEN: usize = 5;
/// The most data in one record.
pub const MAX_PLAINTEXT: usize = 1 << 14;
pub(super) const MAX_CIPHERTEXT: usize = MAX_PLAINTEXT + 256;
/// The longest record, with its header.
pub const MAX_RECORD: usize = HEADER_LEN + MAX_CIPHERTEXT;

/// Half of the 2^24 records that AES-GCM is safe for.
pub(super) const MAX_RECORDS_PER_KEY: u64 = 1 << 23;

/// The record at the start of `wire`, header included, if all of it is there.
pub(super) fn first_record(wire: &[u8]) -> Result<Option<&[u8]>, TlsError> {
    let Some(&[_, _, _, high, low]) = wire.first_chunk() else {
        return Ok(None);
    };
    match usize::from(u16::from_be_bytes([high, low])) {
        len @ ..=MAX_CIPHERTEXT => Ok(wire.get(..HEADER_LEN + len)),
        _ => Err(TlsError::Oversized),
    }
}
