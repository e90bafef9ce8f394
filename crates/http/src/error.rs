//! Why an inspected connection was cut.

use std::io;

use culvert_proto::h1::Malformed;
use culvert_proto::h2::Violation;

/// Why a connection was cut. A refused request is not among these: its connection goes on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Policy refuses opaque TCP from this caller.
    #[error("{0}")]
    Denied(String),
    /// A change of policy refuses the connection, or its HTTP/1 request in progress.
    #[error("closed after a change of policy: {0}")]
    Revoked(String),
    /// The smuggling guard found a request in a flow that was allowed as opaque TCP.
    #[error("an HTTP request followed bytes that were not HTTP, and could not be judged")]
    HttpInOpaqueFlow,
    /// The verdict depends on a server name that is not known.
    #[error("a rule tests the server name, and the TLS ClientHello cannot be read")]
    UnreadableServerName,
    /// An HTTP/1 head did not arrive in time.
    #[error("a request head was left unfinished")]
    HeadTimeout,
    /// Memory was short, and the connection had stalled or needed more.
    #[error(transparent)]
    Shed(#[from] culvert_net::Shed),
    /// The body of an HTTP/1 request went wrong while its response was under way.
    #[error("the client's request cannot be read: {0}")]
    MalformedRequest(Malformed),
    /// An HTTP/1 response broke the protocol.
    #[error("the application's response cannot be read: {0}")]
    MalformedResponse(Malformed),
    /// The application's connection ended before its HTTP/1 response did.
    #[error("the application's connection ended before its response did: {0}")]
    UnfinishedResponse(io::ErrorKind),
    /// One side took nothing of what it was owed.
    #[error("one side stopped reading")]
    Stalled,
    /// A fault in the proxy, which the panic's own message describes.
    #[error("an internal error")]
    Panicked,
    /// An HTTP/2 connection failed.
    #[error("HTTP/2: {0}")]
    Http2(#[from] Violation),
    /// One side was reset, or failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    /// Whether policy is the cause, as opposed to a fault.
    pub fn is_denial(&self) -> bool {
        matches!(
            self,
            Self::Denied(_)
                | Self::Revoked(_)
                | Self::HttpInOpaqueFlow
                | Self::UnreadableServerName
        )
    }
}
