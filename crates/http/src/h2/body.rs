//! Relays a body and its trailers from one HTTP/2 stream to another.

use std::collections::VecDeque;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use culvert_net::{BufferAccount, Charge, Limit};
use h2::{Reason, RecvStream, SendStream};
use http::HeaderMap;

use super::header_size::memory_size;
use super::send_queue::{SendQueue, Waiter};
use super::trailers::LargeBlocks;

/// A smaller frame is copied, since it would keep alive the whole buffer that h2 read it into.
const MIN_SHARED_BYTES: usize = 4096;

/// Trailers, a plain end or a failure.
type End = Result<Option<HeaderMap>, h2::Error>;

/// The receiving half of a stream.
///
/// Frames leave h2 as they arrive, and wait here as plain bytes. Left in h2, each would cost far
/// more than its payload, and many small ones would make it close the connection.
pub(super) struct RecvBody {
    stream: RecvStream,
    buffer: VecDeque<u8>,
    /// What follows the buffer, once that is known.
    end: Option<End>,
    large_blocks: Rc<LargeBlocks>,
    charge: Charge,
}

impl RecvBody {
    pub(super) fn new(
        stream: RecvStream,
        large_blocks: Rc<LargeBlocks>,
        account: &Rc<BufferAccount>,
    ) -> Self {
        Self {
            end: stream.is_end_stream().then_some(Ok(None)),
            stream,
            buffer: VecDeque::new(),
            large_blocks,
            charge: account.charge(0),
        }
    }

    /// Whether there is nothing to pass on but the end.
    pub(super) fn is_end_stream(&self) -> bool {
        self.buffer.is_empty() && matches!(self.end, Some(Ok(None)))
    }

    /// Takes in all that has arrived.
    pub(super) fn buffer_frames(&mut self, cx: &mut Context<'_>) {
        while let Some(data) = self.next_frame(cx) {
            self.buffer.extend(&data[..]);
        }
        if self.buffer.is_empty() {
            self.buffer = VecDeque::new();
        }
        let trailers = self
            .end
            .iter()
            .flatten()
            .flatten()
            .map(memory_size)
            .sum::<usize>();
        self.charge.set(self.buffer.capacity() + trailers);
    }

    fn within_limit(&self, end: End) -> End {
        match end? {
            Some(trailers)
                if self
                    .large_blocks
                    .is_too_large(self.stream.stream_id(), &trailers) =>
            {
                self.charge.account.hit(Limit::HeaderSize);
                Err(Reason::INTERNAL_ERROR.into())
            }
            end => Ok(end),
        }
    }

    fn next_frame(&mut self, cx: &mut Context<'_>) -> Option<Bytes> {
        if self.end.is_some() {
            return None;
        }
        match self.stream.poll_data(cx) {
            Poll::Ready(Some(Ok(data))) => {
                self.end = self.stream.is_end_stream().then_some(Ok(None));
                return Some(data);
            }
            Poll::Ready(Some(Err(error))) => self.end = Some(Err(error)),
            Poll::Ready(None) => {
                if let Poll::Ready(trailers) = self.stream.poll_trailers(cx) {
                    self.end = Some(self.within_limit(trailers));
                }
            }
            Poll::Pending => {}
        }
        None
    }
}

/// One direction of a stream. The source's window opens only as fast as the sink's does.
pub(super) struct BodyRelay {
    from: RecvBody,
    pub(super) to: SendStream<Bytes>,
    send_queue: Rc<SendQueue>,
    waiter: Waiter,
    pub(super) ended: bool,
}

pub(super) enum BodyError {
    Source(h2::Error),
    Sink(h2::Error),
}

impl BodyRelay {
    /// If `from` [has ended](RecvBody::is_end_stream), `to` must have been ended with its head.
    pub(super) fn new(from: RecvBody, to: SendStream<Bytes>, send_queue: Rc<SendQueue>) -> Self {
        Self {
            ended: from.is_end_stream(),
            from,
            to,
            send_queue,
            waiter: None,
        }
    }

    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        edit_trailers: impl Fn(&mut HeaderMap),
        sent: impl Fn(),
    ) -> Poll<Result<(), BodyError>> {
        while !self.ended && self.poll_step(cx, &edit_trailers)?.is_ready() {
            sent();
        }
        if self.ended {
            // The sink may have stopped the transfer. What is still on its way has no use.
            while self.from.next_frame(cx).is_some() {}
            self.from.buffer = VecDeque::new();
            self.from.charge.set(0);
            return Poll::Ready(Ok(()));
        }

        // A reset does not wait behind data that the sink is not reading.
        self.from.buffer_frames(cx);
        if let Some(Err(error)) = self.from.end.take_if(|end| end.is_err()) {
            return Poll::Ready(Err(BodyError::Source(error)));
        }
        let reset = ready!(self.to.poll_reset(cx));
        Poll::Ready(Err(BodyError::Sink(
            reset.map_or_else(|error| error, Into::into),
        )))
    }

    /// Sends one frame.
    fn poll_step(
        &mut self,
        cx: &mut Context<'_>,
        edit_trailers: impl Fn(&mut HeaderMap),
    ) -> Poll<Result<(), BodyError>> {
        let mut frame = Bytes::new();
        while self.from.buffer.is_empty()
            && frame.is_empty()
            && let Some(next) = self.from.next_frame(cx)
        {
            frame = next;
        }
        let available = self.from.buffer.len() + frame.len();
        if available == 0 {
            let Some(end) = self.from.end.take() else {
                return Poll::Pending;
            };
            self.from.end = Some(Ok(None));
            let sent = match end.map_err(BodyError::Source)? {
                Some(mut trailers) => {
                    edit_trailers(&mut trailers);
                    self.send_queue.note_frame(memory_size(&trailers));
                    self.to.send_trailers(trailers)
                }
                None => self.to.send_data(Bytes::new(), true),
            };
            self.ended = true;
            return Poll::Ready(sent.map_err(BodyError::Sink));
        }

        let room = self.poll_room(cx, available);
        let data = match room {
            Poll::Ready(Ok(room)) if room == frame.len() && room >= MIN_SHARED_BYTES => frame,
            Poll::Ready(Ok(room)) if room == frame.len() => Bytes::copy_from_slice(&frame),
            _ => {
                self.from.buffer.extend(&frame[..]);
                self.from.buffer.copy_to_bytes(ready!(room)?)
            }
        };
        let credit = self.from.stream.flow_control().release_capacity(data.len());
        credit.map_err(BodyError::Source)?;
        self.ended = self.from.is_end_stream();
        self.send_queue.note_frame(data.len());
        self.from.charge.account.note_progress();
        Poll::Ready(self.to.send_data(data, self.ended).map_err(BodyError::Sink))
    }

    /// How many of `wanted` bytes may be sent now.
    fn poll_room(&mut self, cx: &mut Context<'_>, wanted: usize) -> Poll<Result<usize, BodyError>> {
        ready!(self.send_queue.poll_clear(cx, &mut self.waiter));
        self.to.reserve_capacity(wanted);
        while self.to.capacity() == 0 {
            let more = ready!(self.to.poll_capacity(cx));
            more.unwrap_or_else(|| Err(Reason::CANCEL.into()))
                .map_err(BodyError::Sink)?;
        }
        Poll::Ready(Ok(self.to.capacity().min(wanted)))
    }
}
