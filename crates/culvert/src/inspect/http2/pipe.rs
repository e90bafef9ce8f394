//! Carries a body and its trailers from one HTTP/2 stream to another.

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::{Reason, RecvStream, SendStream};
use http::HeaderMap;

/// One direction of a stream. The source's window opens only as fast as the sink's does.
pub(super) struct Pipe {
    from: RecvStream,
    pub(super) to: SendStream<Bytes>,
    unsent: Bytes,
    pub(super) ended: bool,
}

pub(super) enum Broken {
    Source(h2::Error),
    Sink(h2::Error),
}

impl Pipe {
    pub(super) fn new(from: RecvStream, to: SendStream<Bytes>, ended: bool) -> Self {
        Self {
            from,
            to,
            unsent: Bytes::new(),
            ended,
        }
    }

    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        edit_trailers: impl Fn(&mut HeaderMap),
        sent: impl Fn(),
    ) -> Poll<Result<(), Broken>> {
        while !self.ended {
            match self.poll_step(cx, &edit_trailers)? {
                Poll::Ready(()) => sent(),
                Poll::Pending => {
                    let reset = ready!(self.to.poll_reset(cx));
                    return Poll::Ready(Err(Broken::Sink(
                        reset.map_or_else(|error| error, Into::into),
                    )));
                }
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_step(
        &mut self,
        cx: &mut Context<'_>,
        edit_trailers: impl Fn(&mut HeaderMap),
    ) -> Poll<Result<(), Broken>> {
        while self.unsent.is_empty() {
            if let Some(data) = ready!(self.from.poll_data(cx)) {
                self.unsent = data.map_err(Broken::Source)?;
                continue;
            }
            let end = match ready!(self.from.poll_trailers(cx)).map_err(Broken::Source)? {
                Some(mut trailers) => {
                    edit_trailers(&mut trailers);
                    self.to.send_trailers(trailers)
                }
                None => self.to.send_data(Bytes::new(), true),
            };
            self.ended = true;
            return Poll::Ready(end.map_err(Broken::Sink));
        }
        self.to.reserve_capacity(self.unsent.len());
        while self.to.capacity() == 0 {
            let more = ready!(self.to.poll_capacity(cx));
            more.unwrap_or_else(|| Err(Reason::CANCEL.into()))
                .map_err(Broken::Sink)?;
        }
        let data = self
            .unsent
            .split_to(self.unsent.len().min(self.to.capacity()));
        self.from
            .flow_control()
            .release_capacity(data.len())
            .map_err(Broken::Source)?;
        self.ended = self.unsent.is_empty() && self.from.is_end_stream();
        Poll::Ready(self.to.send_data(data, self.ended).map_err(Broken::Sink))
    }
}
