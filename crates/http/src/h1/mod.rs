//! Relays HTTP/1. Each head is parsed, judged and written anew, and each body is framed again, so
//! the application reads exactly the requests that policy saw.

mod body;
mod connection;
mod exchange;
mod reader;
#[cfg(test)]
mod tests;

pub(crate) use self::body::{Body, remove_head_only};
pub(crate) use self::connection::Connection;
pub(crate) use self::exchange::keeps_alive;
pub(crate) use self::reader::{HeadReader, Parse};
