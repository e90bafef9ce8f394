//! What a connection tells its owner.

use super::{ErrorCode, Fields, Response, StreamId, Violation};

pub(super) type Outcome<'a> = Result<Option<Event<'a>>, Violation>;

/// Something that the peer did, which the owner of the streams must act on.
///
/// `H` is what a header block has been read as.
#[derive(Debug, PartialEq)]
pub enum Event<'a, H = Headers> {
    /// A whole header block.
    Headers {
        /// Its stream.
        id: StreamId,
        /// Its fields.
        headers: H,
        /// Whether it ends the peer's side of the stream.
        end: bool,
    },
    /// Payload, to be paid back with [`Connection::consume`](super::Connection::consume).
    Data {
        /// Its stream.
        id: StreamId,
        /// A part of one frame. It is empty only at the end.
        bytes: &'a [u8],
        /// Whether it ends the peer's side of the stream.
        end: bool,
    },
    /// The peer reset a stream, or broke its rules so that we did.
    Reset {
        /// The stream.
        id: StreamId,
        /// The reason given.
        code: ErrorCode,
    },
    /// A stream that had no credit has some.
    Credit {
        /// The stream.
        id: StreamId,
    },
    /// Any stream that had no credit may have some.
    CreditAll,
    /// The peer takes no new stream.
    GoAway {
        /// The last of our streams that it will act on.
        last: StreamId,
    },
    /// The peer has given up on the connection.
    Aborted {
        /// The reason given.
        code: ErrorCode,
    },
}

/// A header block, by its place in the stream.
#[derive(Debug, PartialEq)]
pub enum Headers {
    /// A well-formed request. Its stream counts against the limit until
    /// [`Connection::close`](super::Connection::close).
    Request(Fields),
    /// A final response. Informational ones are passed over.
    Response(Response),
    /// Anything later. Its fields are dropped.
    Trailers,
}
