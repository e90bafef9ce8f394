//! The side of a connection that faces its server.

use culvert_hbone::Stream;
use culvert_identity::SpiffeId;
use http::HeaderValue;
use tokio::net::TcpStream;

use crate::accounts::Permit;

/// An upstream that is open, and has carried none of the client's bytes yet.
pub(crate) enum Upstream {
    /// It has no permit if it was counted together with its downstream.
    Socket(TcpStream, Option<Permit>),
    /// A CONNECT stream, and who answered it.
    Stream(Stream, ServerInfo),
    /// Each request takes a connection from a pool.
    Pooled,
}

/// What the server of a CONNECT stream has shown of itself.
#[derive(Default)]
pub(crate) struct ServerInfo {
    pub(crate) baggage: Option<HeaderValue>,
    /// What it proved, if it is on another network.
    pub(crate) identity: Option<SpiffeId>,
}
