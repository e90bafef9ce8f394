//! Why an exchange did not end with an endpoint's whole response.

use std::io;

use culvert_proto::stats::ResponseFlag;
use h2::Reason;

use super::frame::Fault;
use super::upstream::DialError;
use crate::Error;
use crate::local_reply::LocalReply;

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    /// It gets this in the place of a response.
    #[error("it was answered with {}", .0.status)]
    Refused(Box<LocalReply>, Option<ResponseFlag>),
    /// A change of policy refuses it.
    #[error("{0}")]
    Revoked(String),
    #[error("the caller failed: {0}")]
    Downstream(Fault),
    #[error("cannot connect: {0}")]
    Connect(DialError),
    /// The endpoint closed a connection that had been idle, and sent no byte of a response.
    #[error("{0}")]
    Stale(Fault),
    #[error("{0}")]
    Upstream(Fault),
    #[error("the route's backendRequest timeout passed")]
    TryTimeout,
    #[error("the route's request timeout passed")]
    Timeout,
}

impl Failure {
    pub(super) fn refused(reply: LocalReply, flag: ResponseFlag) -> Self {
        Self::Refused(reply.into(), Some(flag))
    }

    pub(super) fn flag(&self) -> Option<ResponseFlag> {
        Some(match self {
            Self::Refused(_, flag) => return *flag,
            Self::Revoked(_) => ResponseFlag::LocalReset,
            Self::Downstream(fault) if fault.is_malformed() => {
                ResponseFlag::DownstreamProtocolError
            }
            Self::Downstream(fault) if fault.reset_reason().is_some() => {
                ResponseFlag::DownstreamReset
            }
            Self::Downstream(_) => ResponseFlag::DownstreamTermination,
            Self::Connect(error) if error.is_overload => ResponseFlag::Overload,
            Self::Connect(_) => ResponseFlag::UpstreamConnectionFailure,
            Self::Upstream(fault) if fault.is_malformed() => ResponseFlag::UpstreamProtocolError,
            Self::Upstream(fault) if fault.reset_reason().is_some() => ResponseFlag::UpstreamReset,
            Self::Stale(_) | Self::Upstream(_) => ResponseFlag::UpstreamTermination,
            Self::TryTimeout | Self::Timeout => ResponseFlag::UpstreamTimeout,
        })
    }

    /// What a caller gets that has had no response yet. `None` if it must be reset.
    pub(super) fn reply(&self) -> Option<LocalReply> {
        match self {
            Self::Refused(reply, _) => Some((**reply).clone()),
            Self::Downstream(Fault::Malformed(_)) => Some(LocalReply::BAD_REQUEST),
            Self::Revoked(_) | Self::Downstream(_) => None,
            Self::Upstream(fault) if fault.is_malformed() => Some(LocalReply::BAD_GATEWAY),
            Self::Connect(_) | Self::Stale(_) | Self::Upstream(_) => Some(LocalReply::UNAVAILABLE),
            Self::TryTimeout | Self::Timeout => Some(LocalReply::TIMEOUT),
        }
    }

    /// The code that an HTTP/2 caller's stream is reset with.
    pub(super) fn reset_reason(&self) -> Reason {
        let passed_on = match self {
            Self::Upstream(fault) => fault.reset_reason(),
            Self::Revoked(_) | Self::TryTimeout | Self::Timeout => Some(Reason::CANCEL),
            _ => None,
        };
        // These two would say that the response is whole, or that nothing was done.
        let passed_on =
            passed_on.filter(|&it| it != Reason::NO_ERROR && it != Reason::REFUSED_STREAM);
        passed_on.unwrap_or(Reason::INTERNAL_ERROR)
    }
}

/// Why an HTTP/1 caller's connection is reset.
impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Revoked(verdict) => Self::Revoked(verdict),
            Failure::Downstream(Fault::Ended(kind)) => Self::Io(kind.into()),
            Failure::Downstream(Fault::Malformed(why)) => Self::MalformedRequest(why),
            Failure::Upstream(Fault::Ended(kind)) => Self::UnfinishedResponse(kind),
            Failure::Upstream(Fault::Malformed(why)) => Self::MalformedResponse(why),
            other => Self::Io(io::Error::other(other.to_string())),
        }
    }
}
