//! A message's body, as it passes from one version of HTTP to another.

use std::io;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use culvert_proto::h1::Malformed;
use culvert_proto::head::Head;
use h2::Reason;

use super::limits;

#[derive(Clone)]
pub(super) enum Frame {
    Data(Bytes),
    /// With the trailers, if there are any.
    End(Option<Box<Head>>),
}

/// What has gone wrong with one side of an exchange.
#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("the connection ended: {0}")]
    Ended(io::ErrorKind),
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error(transparent)]
    Http2(#[from] h2::Error),
}

/// One side of an exchange, after its head.
pub(super) trait Stream {
    /// The next part of the body that it sends. It is not called after [`Frame::End`].
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Fault>>;

    /// Queues the next part of the body that it gets.
    fn send(&mut self, frame: Frame) -> Result<(), Fault>;

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>>;

    /// Ready once it wants nothing more. It must be polled before [`Self::poll_frame`].
    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<Fault>;
}

/// Moves one body.
pub(super) struct Pump {
    unflushed: usize,
    has_ended: bool,
    /// Whether it waits for the side that it writes to.
    pub(super) is_blocked: bool,
}

/// Which end of a [`Pump`] has failed.
pub(super) enum Broken {
    Source(Fault),
    Sink(Fault),
}

impl Frame {
    /// What it counts for in the metrics.
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Data(data) => data.len(),
            Self::End(trailers) => trailers.as_deref().map_or(0, head_len),
        }
    }
}

/// The size that `head` has in HTTP/1, more or less.
pub(super) fn head_len(head: &Head) -> usize {
    let fields = head.fields().map(|it| it.name.len() + it.value.len() + 4);
    fields.sum::<usize>() + head.method().len() + head.target().len() + 14
}

impl Fault {
    pub(super) const EOF: Self = Self::Ended(io::ErrorKind::UnexpectedEof);

    /// Whether the server has said that it did nothing with the request (RFC 9113, section 8.7).
    pub(super) fn is_unprocessed(&self) -> bool {
        matches!(self, Self::Http2(error) if match error.reason() {
            Some(Reason::NO_ERROR) => error.is_go_away() && error.is_remote(),
            reason => reason == Some(Reason::REFUSED_STREAM),
        })
    }

    /// Whether the peer broke the protocol.
    pub(super) fn is_malformed(&self) -> bool {
        match self {
            Self::Ended(_) => false,
            Self::Malformed(_) => true,
            Self::Http2(error) => error.is_library(),
        }
    }

    /// The code with which the peer reset the stream, if it did.
    pub(super) fn reset_reason(&self) -> Option<Reason> {
        match self {
            Self::Http2(error) if !error.is_library() && !error.is_go_away() => error.reason(),
            _ => None,
        }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Ended(error.kind())
    }
}

impl Pump {
    /// Without a body, it only flushes the head.
    pub(super) fn new(has_body: bool) -> Self {
        Self {
            unflushed: 0,
            has_ended: !has_body,
            is_blocked: false,
        }
    }

    /// Ready once all that `next` gives has been written to `sink`.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        mut next: impl FnMut(&mut Context<'_>) -> Poll<Result<Frame, Fault>>,
        sink: &mut impl Stream,
    ) -> Poll<Result<(), Broken>> {
        loop {
            let mut is_idle = false;
            while !self.has_ended && !is_idle && self.unflushed < limits::BATCH_BYTES {
                match next(cx).map_err(Broken::Source)? {
                    Poll::Pending => is_idle = true,
                    Poll::Ready(frame) => {
                        self.has_ended = matches!(frame, Frame::End(_));
                        self.unflushed += size_of::<Frame>() + frame.len();
                        sink.send(frame).map_err(Broken::Sink)?;
                    }
                }
            }
            self.is_blocked = true;
            ready!(sink.poll_flush(cx)).map_err(Broken::Sink)?;
            (self.is_blocked, self.unflushed) = (false, 0);
            match (self.has_ended, is_idle) {
                (true, _) => return Poll::Ready(Ok(())),
                (false, true) => return Poll::Pending,
                (false, false) => {}
            }
        }
    }
}
