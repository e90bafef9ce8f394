//! The side of a connection that faces its server.

use culvert_hbone::{Response, Stream};
use tokio::net::TcpStream;

use crate::accounts::Permit;

/// An upstream that is open, and has carried none of the client's bytes yet.
pub(crate) enum Upstream {
    /// It has no permit if it was counted together with its downstream.
    Socket(TcpStream, Option<Permit>),
    /// A CONNECT stream, and the 200 that opened it.
    Stream(Stream, Response),
}
