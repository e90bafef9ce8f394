//! HTTP/1 messages (RFC 9112): what a head says, where a body ends, and how to write both.

mod encode;
mod error;
mod framing;
mod parse;
#[cfg(test)]
mod tests;

pub use encode::{encode_chunk, encode_last_chunk, encode_request, encode_response};
pub use error::Malformed;
pub use framing::Framing;
pub use parse::{
    MAX_HEAD_BYTES, MAX_HEADERS, MAX_RESPONSE_HEAD_BYTES, is_worth_parsing, parse_request,
    parse_response, parse_trailers,
};
