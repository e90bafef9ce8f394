//! HTTP/2 (RFC 9113): frames, HPACK, streams, flow control and limits on floods.
//!
//! A [`Connection`] knows streams and fields. What a request means is left to the layer above it,
//! such as [`connect`](crate::connect).
//!
//! A relay has streams that span two connections, so it builds on the parts instead: a
//! [`FrameReader`] and a [`Queue`] for frames, and [`read_head`] and [`write_head`] for messages.

mod config;
mod connection;
mod control;
mod deadlines;
mod deframer;
mod event;
mod fields;
mod frame;
mod hpack;
mod keepalive;
mod message;
mod reader;
mod receive;
mod saved;
mod scanner;
mod settings;
#[cfg(test)]
mod tests;
mod token_bucket;
mod violation;
mod window;

pub use config::Config;
pub use connection::Connection;
pub use event::{Event, Headers};
pub use fields::{Fields, Response};
pub use frame::{
    ErrorCode, HEAD_LEN, Head as FrameHead, MAX_31_BITS, MIN_FRAME_SIZE, PREFACE, Queue, StreamId,
    flag, kind, setting,
};
pub use hpack::{Decoder as HpackDecoder, Encoder as HpackEncoder, Indexing, field_size};
pub use keepalive::Timeout;
pub use message::{ListLimits, Malformed, Section, read_head, write_head};
pub use reader::{Frame, FrameReader, HeaderBlock};
pub(crate) use scanner::{FramePart, FrameScanner, take};
pub use settings::Settings;
pub use token_bucket::TokenBucket;
pub use violation::Violation;
