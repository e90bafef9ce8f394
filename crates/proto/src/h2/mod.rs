//! HTTP/2 (RFC 9113): frames, HPACK, streams, flow control and limits on floods.
//!
//! A [`Connection`] knows streams and fields. What a request means is left to the layer above it,
//! such as [`connect`](crate::connect).

mod config;
mod connection;
mod control;
mod deadlines;
mod deframer;
mod event;
mod fields;
mod flood_guard;
mod frame;
mod hpack;
mod keepalive;
mod receive;
mod scanner;
#[cfg(test)]
mod tests;
mod token_bucket;
mod violation;
mod window;

pub use config::Config;
pub use connection::Connection;
pub use event::{Event, Headers};
pub use fields::{Fields, Response};
pub use flood_guard::{Flood, FloodGuard};
pub use frame::{ErrorCode, Head as FrameHead, PREFACE, StreamId, flag, kind};
pub use hpack::{Decoder as HpackDecoder, Encoder as HpackEncoder, Indexing, field_size};
pub use keepalive::Timeout;
pub(crate) use scanner::take;
pub use scanner::{FramePart, FrameScanner};
pub use token_bucket::TokenBucket;
pub use violation::Violation;
