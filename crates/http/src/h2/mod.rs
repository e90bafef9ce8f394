//! Relays HTTP/2 between a client and the application.
//!
//! Each side is an HTTP/2 connection of its own, a [`Peer`](peer::Peer), with its own stream ids,
//! HPACK tables and windows. A [`Stream`](stream::Stream) joins one of the client's streams to one
//! of the application's. Every head is decoded, judged and encoded anew. Data passes straight on
//! while the receiver has room, and otherwise waits in its stream, within that stream's window.
//!
//! `connection.rs` has the state, and `machine.rs` is where the driver comes in.

mod connection;
mod flow;
mod from_client;
mod from_upstream;
mod limits;
mod machine;
mod peer;
mod requests;
mod saved;
mod shutdown;
mod stream;
#[cfg(test)]
mod tests;
mod upstream;

pub(crate) use self::connection::Connection;
