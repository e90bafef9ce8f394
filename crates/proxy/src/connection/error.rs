//! Why a connection was refused or cut. One value gives the CONNECT status, the `response_flags`
//! and the text in the log.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use culvert_hbone::{StreamError, TunnelError};
use culvert_mesh::egress::{Destination, ForbiddenAddress, MatchError};
use culvert_mesh::{InboundError, RouteError};
use culvert_net::RelayError;
use http::StatusCode;

use super::peek::PeekError;
use super::request::LongAuthority;
use crate::accounts::LimitExceeded;
use crate::handshake::TunnelFailure;
use crate::metrics::{ConnectionLog, EgressRefusal, ResponseFlag};
use crate::workload::NotReady;

/// The variants are in the order of the stages at which they arise.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Limit(#[from] LimitExceeded),
    #[error(transparent)]
    LongAuthority(#[from] LongAuthority),
    #[error("the CONNECT authority is not IP:PORT")]
    AuthorityNotAnAddress,
    #[error("{0}")]
    Socks5(String),
    #[error(transparent)]
    NotReady(#[from] NotReady),
    #[error(transparent)]
    InboundRoute(#[from] InboundError),
    #[error("the destination is not an address of this pod")]
    ForeignDestination,
    #[error(transparent)]
    OutboundRoute(#[from] RouteError),
    /// None of a forward's names has an address.
    #[error("{0}")]
    Unresolved(String),
    #[error("egress refused: {cause}")]
    Egress {
        /// The address that the client asked for.
        asked: SocketAddr,
        cause: EgressError,
    },

    #[error("it had sent nothing when the proxy drained")]
    Draining,

    /// With the verdict, which names the rule.
    #[error("{0}")]
    Denied(String),
    /// The client gave up on its CONNECT request.
    #[error(transparent)]
    Cancelled(StreamError),
    #[error("cannot connect to the application at {0}: {1}")]
    DialApplication(SocketAddr, io::Error),
    #[error("cannot connect to {0}: {1}")]
    DialExternal(SocketAddr, io::Error),
    /// The access log has the address that the workload dialled, so the text needs none.
    #[error(transparent)]
    DialOutbound(io::Error),
    /// The tunnel to the next hop could not be set up, or ended before its answer.
    #[error(transparent)]
    Tunnel(TunnelFailure),
    /// The next hop did not answer our CONNECT request with 200.
    #[error(transparent)]
    Connect(StreamError),

    /// A role has given a pair of sides and a mode that do not go together.
    #[error("an internal error: there is no relay between these two sides")]
    Unrelayable,
    #[error("closed after a change of policy: {0}")]
    Revoked(String),
    #[error(transparent)]
    StreamRelay(StreamError),
    #[error(transparent)]
    SocketRelay(RelayError),
    #[error(transparent)]
    Http(culvert_http::Error),
}

impl Error {
    /// The answer to a CONNECT request that fails with this.
    pub(crate) fn status(&self) -> StatusCode {
        match self {
            Self::LongAuthority(_) | Self::AuthorityNotAnAddress => StatusCode::BAD_REQUEST,
            Self::InboundRoute(error) => {
                StatusCode::from_u16(error.status()).unwrap_or(StatusCode::BAD_REQUEST)
            }
            _ if self.flag() == ResponseFlag::Deny => StatusCode::UNAUTHORIZED,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        }
    }

    pub(crate) fn flag(&self) -> ResponseFlag {
        match self {
            Self::Egress { cause, .. } if cause.reason() == EgressRefusal::Unresolved => {
                ResponseFlag::Connect
            }
            Self::Egress { .. }
            | Self::Denied(_)
            | Self::Connect(StreamError::Rejected(StatusCode::UNAUTHORIZED))
            | Self::Revoked(_) => ResponseFlag::Deny,
            Self::Http(error) if error.is_denial() => ResponseFlag::Deny,
            Self::Tunnel(failure) => failure.flag(),
            Self::StreamRelay(StreamError::Tunnel(error))
            | Self::Cancelled(StreamError::Tunnel(error))
                if matches!(**error, TunnelError::Revoked) =>
            {
                ResponseFlag::CertRevoked
            }
            Self::Limit(_)
            | Self::LongAuthority(_)
            | Self::AuthorityNotAnAddress
            | Self::Socks5(_)
            | Self::Draining
            | Self::NotReady(_)
            | Self::InboundRoute(_)
            | Self::ForeignDestination
            | Self::OutboundRoute(_)
            | Self::Unresolved(_)
            | Self::Cancelled(_)
            | Self::DialApplication(..)
            | Self::DialExternal(..)
            | Self::DialOutbound(_)
            | Self::Unrelayable
            | Self::Connect(_) => ResponseFlag::Connect,
            Self::StreamRelay(_) | Self::SocketRelay(_) | Self::Http(_) => ResponseFlag::None,
        }
    }

    /// Whether another route may do better. The client's bytes have not been sent on, so trying is
    /// safe, but a peer's refusal of the caller would be the same at every endpoint.
    pub(crate) fn is_retryable(&self) -> bool {
        match self {
            Self::Cancelled(_) => false,
            Self::Connect(StreamError::Rejected(status)) => !status.is_client_error(),
            _ => true,
        }
    }
}

/// Records how a connection ended, unless that has been recorded.
pub(crate) fn log_end(log: &ConnectionLog, result: Result<(), &Error>) {
    match result {
        Ok(()) => log.close(ResponseFlag::None, None),
        Err(error) => log.close(error.flag(), Some(error)),
    }
}

/// Why a connection to an external host is not made. None of them has sent a SYN.
#[derive(Debug, thiserror::Error)]
pub(crate) enum EgressError {
    #[error("no ServiceEntry declares {0}")]
    Undeclared(String),
    #[error("cannot tell which host {0} means: {1}")]
    Ambiguous(String, String),
    #[error("the connection cannot be matched to a ServiceEntry: {0}")]
    NoName(#[from] PeekError),
    #[error("cannot resolve {0}: {1}")]
    Unresolved(String, Arc<str>),
    #[error("{0} leads to {1}, which is {2}")]
    Forbidden(String, IpAddr, ForbiddenAddress),
    #[error("{0} leads to {1}, which is {2}; only gateway.allowedAddresses lets an entry go there")]
    NotAllowed(String, SocketAddr, ForbiddenAddress),
    #[error("{0} has no endpoint")]
    NoEndpoint(String),
}

impl EgressError {
    /// `asked` is the address of `destination`, or what stands for it.
    pub(crate) fn unmatched(
        error: MatchError,
        asked: SocketAddr,
        destination: &Destination,
    ) -> Self {
        let asked = match &destination.name {
            Some(name) => format!("{}:{}", name.host, asked.port()),
            None => asked.to_string(),
        };
        match error {
            MatchError::Undeclared => Self::Undeclared(asked),
            MatchError::Ambiguous(reason) => Self::Ambiguous(asked, reason),
            MatchError::Unresolved(name, cause) => Self::Unresolved(name, cause),
        }
    }

    /// The error of a connection whose client asked for `asked`.
    pub(crate) fn at(self, asked: SocketAddr) -> Error {
        Error::Egress { asked, cause: self }
    }

    pub(super) fn reason(&self) -> EgressRefusal {
        match self {
            Self::Undeclared(_) | Self::Ambiguous(..) => EgressRefusal::Undeclared,
            Self::NoName(_) => EgressRefusal::NoName,
            Self::Unresolved(..) | Self::NoEndpoint(_) => EgressRefusal::Unresolved,
            Self::Forbidden(..) | Self::NotAllowed(..) => EgressRefusal::ForbiddenAddress,
        }
    }
}
