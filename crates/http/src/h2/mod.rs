//! An inspected HTTP/2 connection.
//!
//! This uses h2, hyper's HTTP/2 layer, directly. That passes on reset codes and 1xx responses as
//! they came, and keeps the connection and all its streams in one task.

mod body;
mod connection;
mod guarded_io;
mod header_size;
mod send_queue;
mod stream;
mod trailers;
mod upstream;

pub(crate) use self::connection::serve;
