//! Follows HTTP in a copy of a connection's bytes, with the relay's own parsers.
//!
//! Nothing here can affect the connection. At anything that it cannot follow, a [`Parser`] stops, and
//! says nothing of the requests that were still open.

mod event;
mod exchange;
mod http1;
mod http2;
mod parser;
#[cfg(test)]
mod tests;

pub use event::{Detail, Event, Stop, Turn};
pub use exchange::MAX_OPEN_BYTES;
pub use parser::Parser;
