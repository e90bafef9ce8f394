//! TLS 1.3: rustls's handshake, and two implementations of the records that follow it.

mod error;
mod handshake;
mod key;
mod key_schedule;
mod native;
mod record;
mod records;
mod sni;
#[cfg(test)]
mod tests;
mod unbuffered;

pub use error::TlsError;
pub use handshake::Handshake;
pub use key_schedule::SessionId;
pub use native::SavedRecords;
pub use record::{MAX_PLAINTEXT, MAX_RECORD};
pub use records::{RecordLayer, Records};
