//! The part of HTTP/2 that CONNECT needs (RFC 9113), as a state machine with no I/O and no clock.

mod allowance;
mod deframer;
mod frame;
mod hpack;
mod huffman;
mod keepalive;
mod message;
mod session;
#[cfg(test)]
mod tests;
mod violation;
mod window;

pub use frame::ErrorCode;
pub(crate) use frame::StreamId;
pub use message::{Request, Response};
pub(crate) use session::{Event, Role, Session};
pub use violation::Violation;
pub(crate) use window::FIRST_STREAM_WINDOW;
