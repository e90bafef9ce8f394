//! The endpoint's side of one exchange.

use std::task::{Context, Poll};

use culvert_proto::head::Head;

use super::{h1, h2};
use crate::router::failure::Failure;
use crate::router::frame::{Fault, Frame, Stream};

/// A request whose head has been queued. Dropping it cancels it.
pub(in crate::router) enum Upstream {
    Http1(Box<h1::Connection>),
    Http2(h2::Exchange),
}

impl Upstream {
    /// The head of its next response, final or not, and whether a body follows that.
    pub(in crate::router) fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(Head, bool), Failure>> {
        match self {
            Self::Http1(connection) => connection.poll_head(cx),
            Self::Http2(exchange) => exchange.poll_head(cx).map_err(Failure::Upstream),
        }
    }

    fn stream(&mut self) -> &mut dyn Stream {
        match self {
            Self::Http1(connection) => &mut **connection,
            Self::Http2(exchange) => exchange,
        }
    }
}

impl Stream for Upstream {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Fault>> {
        self.stream().poll_frame(cx)
    }

    fn send(&mut self, frame: Frame) -> Result<(), Fault> {
        self.stream().send(frame)
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        self.stream().poll_flush(cx)
    }

    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<Fault> {
        self.stream().poll_gone(cx)
    }
}
