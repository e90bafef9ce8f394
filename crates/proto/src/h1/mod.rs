//! HTTP/1 requests (RFC 9112): where each one ends, and what its head says.

mod framing;
mod head;

pub use framing::{Framing, MAX_HEAD_BYTES, MAX_HEADERS, Malformed, read_head};
pub use head::parse_head;
