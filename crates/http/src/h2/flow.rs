//! One direction of a stream: data and trailers on their way from a source to a sink.

use std::collections::VecDeque;
use std::mem;

use culvert_codec::codec;
use culvert_proto::h2::{
    ErrorCode, HEAD_LEN, MAX_31_BITS, MIN_FRAME_SIZE, Malformed, StreamId, flag, kind,
};
use culvert_proto::head::Head;

use super::limits::STREAM_WINDOW;
use super::peer::Peer;
use crate::machine::Outputs;
use crate::pool;

/// The source gets credit only for what the sink has taken, so the buffer never passes a window.
#[derive(Clone)]
pub(super) struct Flow {
    /// What the source may still send.
    credit: u32,
    /// What the sink may still be sent. SETTINGS can make it negative.
    window: i64,
    buffer: VecDeque<u8>,
    trailers: Option<Box<Head>>,
    /// What `content-length` says is still to come.
    content_left: Option<u64>,
    /// Whether END_STREAM has arrived.
    pub(super) has_source_ended: bool,
    /// Whether END_STREAM has been sent on, or the sink wants no more.
    pub(super) is_done: bool,
    /// Whether the stream is in the sink's [`Peer::blocked`].
    pub(super) is_blocked: bool,
}

/// The stream that a flow writes to.
pub(super) struct Sink<'a> {
    pub(super) peer: &'a mut Peer,
    pub(super) id: StreamId,
    pub(super) outputs: &'a mut Outputs,
}

/// Something that a peer did, for which one stream is reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum StreamError {
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("a frame after the end of its stream")]
    Closed,
    #[error("a stream that broke flow control")]
    FlowControl,
    #[error("a window update of zero")]
    ZeroIncrement,
}

impl StreamError {
    pub(super) fn code(self) -> ErrorCode {
        match self {
            Self::Malformed(Malformed::TooLarge) => ErrorCode::INTERNAL_ERROR,
            Self::Malformed(_) | Self::ZeroIncrement => ErrorCode::PROTOCOL_ERROR,
            Self::Closed => ErrorCode::STREAM_CLOSED,
            Self::FlowControl => ErrorCode::FLOW_CONTROL_ERROR,
        }
    }
}

/// What arrives from the source.
impl Flow {
    pub(super) fn new() -> Self {
        Self {
            credit: STREAM_WINDOW,
            window: 0,
            buffer: VecDeque::new(),
            trailers: None,
            content_left: None,
            has_source_ended: false,
            is_done: false,
            is_blocked: false,
        }
    }

    /// Notes what the source's head says of the rest.
    pub(super) fn on_head(&mut self, length: Option<u64>, end: bool) -> Result<(), Malformed> {
        (self.content_left, self.has_source_ended) = (length, end);
        self.count_content(0, end)
    }

    /// Checks a DATA frame before any of it is passed on.
    pub(super) fn on_data_start(
        &mut self,
        len: usize,
        padding: usize,
        end: bool,
    ) -> Result<(), StreamError> {
        if self.has_source_ended {
            return Err(StreamError::Closed);
        }
        let credit = self.credit.checked_sub((len + padding) as u32);
        // The data counts as it arrives, so that it is always in either the credit or the buffer.
        self.credit = credit.ok_or(StreamError::FlowControl)? + len as u32;
        Ok(self.count_content(len, end)?)
    }

    /// Passes on what the sink has room for, and keeps the rest. Returns the length of the frames.
    pub(super) fn on_data(&mut self, bytes: &[u8], end: bool, sink: Option<Sink<'_>>) -> usize {
        self.credit -= bytes.len() as u32;
        self.has_source_ended = end;
        if self.is_done || (bytes.is_empty() && !end) {
            return 0;
        }
        let (mut written, mut rest) = (0, bytes);
        if let Some(mut sink) = sink.filter(|_| self.buffer.is_empty()) {
            let taken;
            (taken, rest) = bytes.split_at(self.room(&sink).min(bytes.len()));
            if !taken.is_empty() || rest.is_empty() {
                written = self.write(taken, end && rest.is_empty(), &mut sink);
            }
        }
        self.keep(rest);
        written
    }

    /// Ends the source with trailers, which [`Self::flush`] sends after the data.
    pub(super) fn on_trailers(&mut self, trailers: Head, end: bool) -> Result<(), StreamError> {
        if self.has_source_ended {
            return Err(StreamError::Closed);
        }
        if !end {
            return Err(Malformed::Order.into());
        }
        self.has_source_ended = true;
        self.count_content(0, true)?;
        match self.is_done || trailers.is_empty() {
            true => pool::recycle_head(trailers),
            false => self.trailers = Some(trailers.into()),
        }
        Ok(())
    }

    /// Makes `body` all that there is to send, in place of the source's.
    pub(super) fn replace(&mut self, body: &[u8]) {
        self.has_source_ended = true;
        self.keep(body);
    }

    /// The credit that the source is owed, once that is worth a frame.
    pub(super) fn take_credit(&mut self) -> Option<u32> {
        if self.has_source_ended || self.is_done {
            return None;
        }
        let owed = STREAM_WINDOW - self.credit - self.buffer.len() as u32;
        (owed >= STREAM_WINDOW / 4).then(|| {
            self.credit += owed;
            owed
        })
    }

    pub(super) fn held_bytes(&self) -> usize {
        self.buffer.capacity() + self.trailers.as_ref().map_or(0, |it| it.capacity())
    }

    fn count_content(&mut self, len: usize, end: bool) -> Result<(), Malformed> {
        if let Some(left) = &mut self.content_left {
            let after = left.checked_sub(len as u64).filter(|&it| it == 0 || !end);
            *left = after.ok_or(Malformed::ContentLength)?;
        }
        Ok(())
    }

    fn keep(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() {
            let len = self.buffer.len();
            (self.buffer).reserve_exact((len + bytes.len()).next_power_of_two() - len);
            self.buffer.extend(bytes);
        }
    }
}

/// What goes to the sink.
impl Flow {
    /// Starts with the window that the sink gives each new stream.
    pub(super) fn open(&mut self, window: u32) {
        self.window = window.into();
    }

    /// Whether nothing but END_STREAM is left to send, which a head can then carry.
    pub(super) fn has_only_end(&self) -> bool {
        self.has_source_ended && self.buffer.is_empty() && self.trailers.is_none()
    }

    /// Whether it has data that its own window allows, and so waits only for the connection.
    pub(super) fn is_ready(&self) -> bool {
        !self.buffer.is_empty() && self.window > 0
    }

    pub(super) fn change_window(&mut self, change: i64) -> Result<(), StreamError> {
        self.window += change;
        match self.window <= MAX_31_BITS.into() {
            true => Ok(()),
            false => Err(StreamError::FlowControl),
        }
    }

    pub(super) fn on_window_update(&mut self, increment: u32) -> Result<(), StreamError> {
        match increment {
            0 => Err(StreamError::ZeroIncrement),
            _ => self.change_window(increment.into()),
        }
    }

    /// Sends one frame of data at most, so that streams take turns, and then the end if that is all
    /// that is left. Returns the length of the frames.
    pub(super) fn flush(&mut self, mut sink: Sink<'_>) -> usize {
        let mut written = 0;
        if !self.buffer.is_empty() {
            let mut buffer = mem::take(&mut self.buffer);
            let (front, _) = buffer.as_slices();
            let len = front.len().min(self.room(&sink));
            let is_last = len == buffer.len();
            if len > 0 {
                written = self.write(&front[..len], is_last && self.has_only_end(), &mut sink);
            }
            if !is_last {
                buffer.drain(..len);
                self.buffer = buffer;
                return written;
            }
        }
        if self.is_done || !self.has_source_ended {
            return written;
        }
        let Some(trailers) = self.trailers.take() else {
            return written + self.write(&[], true, &mut sink);
        };
        self.is_done = true;
        written += sink.peer.send_head(sink.id, &trailers, true, sink.outputs);
        pool::recycle_head(*trailers);
        written
    }

    /// Drops what waits and all that follows, since the sink wants no more.
    pub(super) fn abandon(&mut self) {
        (self.buffer, self.trailers, self.is_done) = (VecDeque::new(), None, true);
    }

    fn room(&self, sink: &Sink<'_>) -> usize {
        let window = self.window.clamp(0, MIN_FRAME_SIZE.into()) as usize;
        window.min(sink.peer.room(sink.outputs))
    }

    fn write(&mut self, bytes: &[u8], end: bool, sink: &mut Sink<'_>) -> usize {
        self.window -= bytes.len() as i64;
        sink.peer.send_window -= bytes.len() as i64;
        self.is_done = end;
        let flags = if end { flag::END_STREAM } else { 0 };
        (sink.peer.frames(sink.outputs)).frame(kind::DATA, flags, sink.id, bytes);
        HEAD_LEN + bytes.len()
    }
}

impl Flow {
    /// Whether the source had credit for `len` more bytes of a frame that has begun.
    pub(super) fn has_credit_for(&self, len: usize) -> bool {
        len <= self.credit as usize
    }
}

codec! {
    struct Flow {
        credit, window, buffer, trailers, content_left, has_source_ended, is_done, is_blocked,
    } check |it| {
        // A reply of our own takes the place of the source, and needs no credit.
        let held = if it.has_source_ended { 0 } else { it.buffer.len() };
        it.credit as usize + held <= STREAM_WINDOW as usize && it.window.unsigned_abs() <= 1 << 32
    }
}
