//! How a call can end.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::io::{self, ErrorKind};
use std::time::Duration;

use rustix::io::Errno;

use crate::clock::Nanos;
use crate::grpc::Status;
use crate::grpc::health::ServingStatus;
use crate::mix::Miss;

/// What is known of a call however it ends, even if it is given up.
#[derive(Clone, Debug, Default)]
pub(crate) struct Marks {
    /// Its position among those of `-targets`.
    pub(crate) endpoint: u16,
    /// The bytes of an HTTP reply's body, as they came.
    pub(crate) received: u64,
    /// When an HTTP reply began, unless that was when the call ended.
    pub(crate) first_byte: Option<Nanos>,
    /// When the call ended, if the client has worked on it since.
    pub(crate) ended: Option<Nanos>,
    pub(crate) stream: Option<Box<StreamMarks>>,
}

/// What a stream has brought.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StreamMarks {
    /// Those with content.
    pub(crate) events: u64,
    /// When the first of them came, and the last.
    pub(crate) first: Option<Nanos>,
    pub(crate) last: Nanos,
    pub(crate) longest_gap: Nanos,
    /// Whether it is a language model's reply, and the counts that its server gave.
    pub(crate) is_of_tokens: bool,
    pub(crate) input_tokens: Option<u64>,
    pub(crate) output_tokens: Option<u64>,
    /// Whether the end of the run closed it.
    pub(crate) is_cut: bool,
}

impl StreamMarks {
    pub(crate) fn tokens(&self) -> Option<u64> {
        self.is_of_tokens
            .then(|| self.output_tokens.unwrap_or(self.events))
    }

    /// A reply that came in one event says nothing about the pace of its tokens.
    pub(crate) fn per_token(&self) -> Option<Nanos> {
        let later_tokens = self.tokens().filter(|_| self.events > 1)?.checked_sub(1)?;
        (self.last - self.first?).checked_div(later_tokens)
    }
}

/// An answer from the target.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reply {
    pub(crate) outcome: Outcome,
    /// For HTTP, what `Sizes` counts.
    pub(crate) size: u64,
    pub(crate) head_size: u32,
}

impl From<Outcome> for Reply {
    fn from(outcome: Outcome) -> Self {
        Self {
            outcome,
            size: 0,
            head_size: 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Outcome {
    /// A whole HTTP reply, with its status.
    Http(u16),
    /// The same where the user's checks decide, and the one that it missed.
    Checked(u16, Option<Miss>),
    /// A gRPC reply. Methods other than the health check count as serving.
    Grpc(ServingStatus),
    /// The bytes came back, or in bulk, went out.
    Carried,
    Failed(Cause),
}

impl Outcome {
    pub(crate) fn is_success(self) -> bool {
        matches!(
            self,
            Self::Http(200..=299 | 418)
                | Self::Checked(_, None)
                | Self::Grpc(ServingStatus::Serving)
                | Self::Carried
        )
    }

    /// Fortio's HTTP code, in which any transport failure is -1.
    pub(crate) fn http_code(self) -> i32 {
        match self {
            Self::Http(status) | Self::Checked(status, _) => status.into(),
            _ => -1,
        }
    }

    /// The key in `ErrorCauses`, unless this is a success.
    pub(crate) fn cause(self) -> Option<Cow<'static, str>> {
        let dashed = |name: &str| format!("grpc-{}", name.to_lowercase().replace('_', "-"));
        match self {
            Self::Http(status) if !self.is_success() => Some(format!("http-{status}").into()),
            Self::Checked(status, Some(Miss::Status)) => Some(format!("http-{status}").into()),
            Self::Checked(_, Some(Miss::Body)) => Some("expect-body".into()),
            Self::Checked(_, Some(Miss::Json)) => Some("expect-json".into()),
            Self::Grpc(status) if !self.is_success() => Some(dashed(status.name()).into()),
            Self::Failed(Cause::Status(code)) => {
                Some(dashed(Status::new(code.into(), "").code_name()).into())
            }
            Self::Failed(cause) => Some(cause.name().into()),
            _ => None,
        }
    }
}

/// Why a call got no usable reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// The name could not be resolved.
    Dns,
    /// The connection could not be opened.
    Connect,
    /// TLS failed.
    Tls,
    /// An HBONE proxy refused the stream, or an HTTP proxy the tunnel.
    Tunnel,
    /// The call outlasted `-timeout`.
    Timeout,
    /// The connection or the HTTP/2 stream was reset.
    Reset,
    /// The connection was closed before any of the reply.
    Closed,
    /// The HTTP/2 server sent GOAWAY.
    GoAway,
    /// The reply ended early.
    Truncated,
    /// The reply broke its protocol's rules.
    Protocol,
    /// An echo differed from what was sent.
    Mismatch,
    /// A stream of events sent an error.
    ErrorEvent,
    /// It had no event with content.
    NoEvents,
    /// The server did not agree to speak WebSocket.
    Upgrade,
    /// Redirects led nowhere.
    Redirect,
    /// A gRPC status other than OK.
    Status(u8),
    /// This machine ran out of descriptors, ports or memory.
    Resources,
    /// The run was stopped, and the call outlasted the grace.
    Interrupted,
}

impl Cause {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Dns => "dns",
            Self::Connect => "connect",
            Self::Tls => "tls",
            Self::Tunnel => "tunnel",
            Self::Timeout => "timeout",
            Self::Reset => "reset",
            Self::Closed => "closed",
            Self::GoAway => "goaway",
            Self::Truncated => "truncated",
            Self::Protocol => "protocol",
            Self::Mismatch => "mismatch",
            Self::ErrorEvent => "error-event",
            Self::NoEvents => "no-events",
            Self::Upgrade => "upgrade",
            Self::Redirect => "redirect",
            Self::Status(_) => "grpc",
            Self::Resources => "resources",
            Self::Interrupted => "interrupted",
        }
    }
}

/// A [`Cause`], with words for the log.
#[derive(Debug)]
pub struct Failure {
    /// The kind of failure, by which calls are counted.
    pub cause: Cause,
    /// Whether the server has said that it did nothing with the call.
    pub(super) is_unprocessed: bool,
    detail: Box<str>,
}

impl Failure {
    #[cold]
    pub(crate) fn new(cause: Cause, detail: impl Display) -> Self {
        Self {
            cause,
            is_unprocessed: false,
            detail: detail.to_string().into(),
        }
    }

    /// The `error` that a stream got in place of a reply. `h2` gives the server's GOAWAY only to the
    /// streams past the last that it names.
    pub(super) fn unanswered(error: h2::Error) -> Self {
        let is_refusal = error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM);
        Self {
            is_unprocessed: error.is_remote() && is_refusal,
            ..error.into()
        }
    }

    pub(crate) fn timeout(limit: Duration) -> Self {
        let limit = culvert_results::go::duration(limit);
        let remedy = "to wait longer, raise -timeout, or for UDP -udp-timeout";
        Self::new(
            Cause::Timeout,
            format!("the call took longer than {limit}; {remedy}"),
        )
    }

    /// The connection ended; `begun` tells whether any of the reply had come.
    pub(super) fn ended(begun: bool) -> Self {
        match begun {
            true => Self::new(Cause::Truncated, "the reply was cut short"),
            false => Self::new(Cause::Closed, "the connection was closed without a reply"),
        }
    }

    /// An error in reaching `place`.
    pub(super) fn connecting(place: impl Display, error: &io::Error) -> Self {
        let cause = match Errno::from_io_error(error) {
            Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM) => Cause::Resources,
            Some(Errno::ADDRNOTAVAIL | Errno::ADDRINUSE) => Cause::Resources,
            _ => Cause::Connect,
        };
        Self::new(cause, format!("cannot connect to {place}: {error}"))
    }
}

/// An error on an open connection.
impl From<&io::Error> for Failure {
    fn from(error: &io::Error) -> Self {
        let cause = match error.kind() {
            // rustls's errors. In TLS 1.3 a refused client certificate shows at the first read.
            ErrorKind::InvalidData => Cause::Tls,
            ErrorKind::TimedOut => Cause::Timeout,
            ErrorKind::UnexpectedEof => Cause::Closed,
            ErrorKind::ConnectionRefused
            | ErrorKind::HostUnreachable
            | ErrorKind::NetworkUnreachable => Cause::Connect,
            _ => Cause::Reset,
        };
        Self::new(cause, error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::from(&error)
    }
}

impl From<h2::Error> for Failure {
    fn from(error: h2::Error) -> Self {
        let cause = match error.get_io() {
            Some(error) => return error.into(),
            None if error.is_remote() && error.is_go_away() => Cause::GoAway,
            None if error.is_remote() && error.is_reset() => Cause::Reset,
            None => Cause::Protocol,
        };
        Self::new(cause, format!("HTTP/2: {error}"))
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        /// Codes beyond the specification's are UNKNOWN.
        const LAST: u32 = 16;
        let code = Some(status.code).filter(|&code| code <= LAST);
        Self::new(Cause::Status(code.unwrap_or(Status::UNKNOWN) as u8), status)
    }
}

/// The detail may quote the peer, so its length is limited and its control characters escaped.
impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let detail = &self.detail[..self.detail.floor_char_boundary(500)];
        f.write_str(&crate::log::printable(detail))
    }
}

impl std::error::Error for Failure {}
