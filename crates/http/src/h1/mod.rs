//! An inspected HTTP/1 connection.
//!
//! One task polls hyper's server, hyper's client and the reader in front of them. hyper keeps some
//! 30 KiB of buffers per connection, so it is set up for a burst of requests and dropped after.

mod body;
mod connection;
mod reader;
mod service;
mod upstream;
mod writer;

pub(crate) use self::connection::serve;
