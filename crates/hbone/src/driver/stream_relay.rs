//! Moves bytes, ends and resets between one stream and its local socket.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use culvert_net::waker::{park, unpark};
use culvert_net::{Io, Limit, RelayLimits, SPLICE_THRESHOLD};
use culvert_proto::buffer::Buffer;
use culvert_proto::h2::{self, StreamId};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::memory::MemoryAccount;
use super::ready::ReadyList;
use super::write::{flush, write};
use crate::state::{Close, RecvState, SendState, Stage, StreamState, WriteBuffer};
use crate::{ErrorCode, Response, StreamError};

/// The parts of a tunnel that each of its streams acts on.
pub(super) struct TunnelMut<'a> {
    pub(super) h2: &'a mut h2::Connection,
    pub(super) memory: &'a mut MemoryAccount,
    /// Wakes the streams of the tunnel's other end, if there is a shortcut to that.
    pub(super) other_end: Option<&'a ReadyList>,
}

impl TunnelMut<'_> {
    fn consume(&mut self, id: StreamId, len: usize, now: Instant) {
        let grant = |bytes| self.memory.reserve(bytes);
        self.h2.consume(id, len, now, grant);
        self.memory.shrink_reservation_to(self.h2.window_growth());
    }

    pub(super) fn close(&mut self, id: StreamId, code: ErrorCode) {
        self.h2.close(id, code);
        self.memory.shrink_reservation_to(self.h2.window_growth());
    }
}

pub(super) struct StreamRelay {
    pub(super) id: StreamId,
    pub(super) state: StreamState,
    /// Present while the stage is [`Stage::Relaying`].
    pub(super) socket: Option<Box<dyn Io>>,
    /// Given to the socket.
    pub(super) waker: Waker,
    /// The task that holds the stream's handle.
    pub(super) owner: Option<Waker>,
    /// Whether its last read for a shortcut was large enough for the next to be spliced.
    pub(super) is_bulk: bool,
    /// Whether its last ordinary read was part of a large transfer.
    pub(super) was_large: bool,
}

/// What the task that owns the stream calls.
impl StreamRelay {
    pub(super) fn poll_response(
        &mut self,
        cx: &Context<'_>,
    ) -> Poll<Result<Response, StreamError>> {
        match self.state.response.take() {
            Some(response) => Poll::Ready(Ok(*response)),
            None => self.poll_cancelled(cx).map(Err),
        }
    }

    /// Ready once the peer has given up on a stream that has no socket yet.
    pub(super) fn poll_cancelled(&mut self, cx: &Context<'_>) -> Poll<StreamError> {
        match (&self.state.stage, &self.state.peer_gone) {
            (Stage::Closed(Err(error)), _) | (_, Some(error)) => Poll::Ready(error.clone()),
            _ => {
                park(&mut self.owner, cx);
                Poll::Pending
            }
        }
    }

    /// Copies what waits for a socket, past the length of `seen`. False if no more will come.
    pub(super) fn poll_peek(&mut self, cx: &Context<'_>, seen: &mut Vec<u8>) -> Poll<bool> {
        let before = seen.len();
        self.state.buffer.copy_rest(seen);
        if self.state.is_opening() && self.state.recv == RecvState::Open && seen.len() == before {
            park(&mut self.owner, cx);
            return Poll::Pending;
        }
        Poll::Ready(seen.len() > before)
    }

    pub(super) fn poll_outcome(&mut self, cx: &Context<'_>) -> Poll<Result<(), StreamError>> {
        if let Stage::Closed(outcome) = &self.state.stage {
            return Poll::Ready(outcome.clone());
        }
        park(&mut self.owner, cx);
        Poll::Pending
    }

    pub(super) fn attach(&mut self, mut socket: Box<dyn Io>) {
        if !self.state.is_opening() {
            return socket.reset_on_drop();
        }
        (self.state.stage, self.socket) = (Stage::Relaying, Some(socket));
        self.waker.wake_by_ref();
    }

    /// Resets whatever is still open, because the stream's handle was dropped.
    pub(super) fn abandon(mut self, code: ErrorCode, tunnel: &mut TunnelMut<'_>) {
        if self.socket.is_some() {
            self.reset(StreamError::Reset(ErrorCode::CONNECT_ERROR), tunnel);
        }
        tunnel
            .memory
            .track(&mut self.state.buffer, WriteBuffer::clear);
        tunnel.close(self.id, code);
    }
}

/// What the tunnel's task calls.
impl StreamRelay {
    pub(super) fn wake_owner(&mut self) {
        unpark(&mut self.owner);
    }

    pub(super) fn handle_response(&mut self, response: Box<Response>) {
        self.state.response = Some(response);
        self.wake_owner();
    }

    /// Passes payload from the peer to the socket.
    pub(super) fn handle_data(
        &mut self,
        parts: &mut [IoSlice<'_>],
        tunnel: &mut TunnelMut<'_>,
        now: Instant,
    ) {
        let state = &mut self.state;
        match &mut self.socket {
            Some(socket) if state.recv == RecvState::Open => {
                let cx = &mut Context::from_waker(&self.waker);
                let written = tunnel.memory.track(&mut state.buffer, |buffer| {
                    write(buffer, &mut **socket, cx, parts)
                });
                self.handle_written(written, tunnel, now);
            }
            None if state.is_opening() => {
                (tunnel.memory).track(&mut state.buffer, |buffer| buffer.push(parts));
                self.wake_owner();
            }
            _ => {}
        }
    }

    /// Notes that the peer has sent all that it will.
    pub(super) fn handle_end(&mut self, tunnel: &mut TunnelMut<'_>, now: Instant) {
        if self.state.recv == RecvState::Open {
            self.state.recv = RecvState::Ending;
            self.flush(tunnel, now);
            if self.state.is_opening() {
                self.wake_owner();
            }
        }
    }

    /// Notes that the stream was reset, or that its tunnel is gone.
    pub(super) fn handle_peer_gone(&mut self, error: StreamError, tunnel: &mut TunnelMut<'_>) {
        let state = &mut self.state;
        match state.recv {
            RecvState::Ending | RecvState::Ended => {
                state.peer_gone.get_or_insert(error);
                self.close_if_done(tunnel);
                self.waker.wake_by_ref();
                self.wake_owner();
            }
            // What came with the answer is offered to the socket, once there is one.
            RecvState::Open if state.response.is_some() && !state.buffer.is_empty() => {
                state.peer_gone.get_or_insert(error);
            }
            RecvState::Open | RecvState::Failed(_) => self.reset(error, tunnel),
        }
    }

    /// Notes new credit. Returns true if the stream should be queued for [`Self::send`].
    pub(super) fn handle_credit(&mut self) -> bool {
        self.state.enqueue_if(SendState::Blocked)
    }

    /// Does what the socket's wake-up allows. Returns true if the stream should be queued for
    /// [`Self::send`].
    pub(super) fn handle_wake(&mut self, tunnel: &mut TunnelMut<'_>, now: Instant) -> bool {
        self.flush(tunnel, now);
        let Some(socket) = &mut self.socket else {
            return false;
        };

        if let Some(error) = &self.state.peer_gone {
            if self.state.recv == RecvState::Open {
                self.reset(error.clone(), tunnel);
                return false;
            }
            // Like any closed socket, answer more data with a reset. An application that writes
            // before it reads would otherwise wait for ever.
            let mut byte = [0];
            let mut buf = ReadBuf::new(&mut byte);
            let read = Pin::new(socket).poll_read(&mut Context::from_waker(&self.waker), &mut buf);
            if matches!(read, Poll::Ready(Err(_))) || !buf.filled().is_empty() {
                self.reset(error.clone(), tunnel);
            }
            return false;
        }
        self.state.enqueue_if(SendState::Idle) || tunnel.other_end.is_some() && self.handle_credit()
    }

    /// The bytes that wait in the socket, as far as it can tell.
    pub(super) fn unread(&self) -> usize {
        self.socket.as_ref().map_or(0, |socket| socket.unread())
    }

    /// Reads from the socket into frames in `out`. Returns true if it may have more, but `out` has
    /// reached `limit` or the connection has no credit.
    pub(super) fn send(
        &mut self,
        tunnel: &mut TunnelMut<'_>,
        out: &mut Buffer,
        limit: usize,
    ) -> bool {
        while self.may_read() {
            if out.len() >= limit || !tunnel.h2.has_credit() {
                return true;
            }
            let space = tunnel.h2.payload_space(self.id, out, limit);
            if space.is_empty() {
                self.state.send = SendState::Blocked;
            } else if let len @ 1.. = self.read(space, tunnel) {
                tunnel.h2.send(self.id, len, out);
            }
        }
        false
    }

    /// Whether it is its socket's turn to be read.
    pub(super) fn may_read(&self) -> bool {
        self.socket.is_some()
            && self.state.send == SendState::Queued
            && self.state.peer_gone.is_none()
    }

    /// Reads from the socket, and returns the length. After 0, it [may not read](Self::may_read).
    pub(super) fn read(&mut self, space: &mut [u8], tunnel: &mut TunnelMut<'_>) -> usize {
        let Some(socket) = &mut self.socket else {
            return 0;
        };
        let mut buf = ReadBuf::new(space);
        let read =
            Pin::new(&mut **socket).poll_read(&mut Context::from_waker(&self.waker), &mut buf);
        if read.is_ready() {
            let is_large = buf.remaining() == 0 || buf.filled().len() >= SPLICE_THRESHOLD;
            let was_large = std::mem::replace(&mut self.was_large, is_large);
            if buf.remaining() > 0 && (was_large || is_large) {
                socket.wake_if_readable();
            }
        }
        match (read, buf.filled().len(), self.state.recv) {
            (Poll::Pending, ..) => self.state.send = SendState::Idle,
            (Poll::Ready(Err(error)), ..) => self.reset(StreamError::Io(error.kind()), tunnel),
            // A socket reports its reset once, and a write was told. Only EPIPE says that a FIN
            // had come first.
            (Poll::Ready(Ok(())), 0, RecvState::Failed(kind))
                if kind != io::ErrorKind::BrokenPipe =>
            {
                self.reset(StreamError::Io(kind), tunnel);
            }
            (Poll::Ready(Ok(())), 0, _) => {
                self.state.send = SendState::Ended;
                tunnel.h2.finish(self.id);
                self.close_if_done(tunnel);
            }
            (Poll::Ready(Ok(())), len, _) => {
                self.state.idle_sweeps = 0;
                return len;
            }
        }
        0
    }

    /// Resets the stream if [`StreamState::sweep`] says so.
    pub(super) fn sweep(&mut self, limits: &RelayLimits, tunnel: &mut TunnelMut<'_>) {
        if !self.state.buffer.is_empty()
            && let Some(bytes) = self.socket.as_ref().and_then(|socket| socket.delivered())
        {
            self.state.note_delivered(bytes);
        }
        let socket_error = || Some(self.socket.as_mut()?.take_error()?.kind());
        let Some(error) = self.state.sweep(limits.half_closed_timeout, socket_error) else {
            return;
        };
        if matches!(error, StreamError::HalfClosedTimeout) {
            limits.hits.record(Limit::Deadline);
        }
        self.reset(error, tunnel);
    }

    /// Resets both sides.
    pub(super) fn reset(&mut self, error: StreamError, tunnel: &mut TunnelMut<'_>) {
        if let Some(socket) = &mut self.socket {
            socket.reset_on_drop();
        }
        self.close(Err(error), tunnel);
    }

    /// Writes what the socket will take of the buffer, and then the FIN if that is due.
    fn flush(&mut self, tunnel: &mut TunnelMut<'_>, now: Instant) {
        let (Some(socket), state) = (&mut self.socket, &mut self.state) else {
            return;
        };
        let cx = &mut Context::from_waker(&self.waker);
        let written =
            (tunnel.memory).track(&mut state.buffer, |buffer| flush(buffer, &mut **socket, cx));
        if let (Some(other_end), Ok(1..), true) =
            (tunnel.other_end, &written, state.buffer.is_empty())
        {
            other_end.wake_stream(self.id);
        }
        // A shutdown fails only after a reset, which reading reports.
        if state.recv == RecvState::Ending
            && state.buffer.is_empty()
            && Pin::new(socket).poll_shutdown(cx).is_ready()
        {
            state.recv = RecvState::Ended;
        }
        self.handle_written(written, tunnel, now);
    }

    pub(super) fn handle_written(
        &mut self,
        written: io::Result<usize>,
        tunnel: &mut TunnelMut<'_>,
        now: Instant,
    ) {
        match written {
            Ok(0) => {}
            Ok(len) => {
                self.state.idle_sweeps = 0;
                if let len @ 1.. = self.state.credit_for(len) {
                    tunnel.consume(self.id, len, now);
                }
            }
            Err(error) => {
                self.state.recv = RecvState::Failed(error.kind());
                tunnel
                    .memory
                    .track(&mut self.state.buffer, WriteBuffer::clear);
                self.waker.wake_by_ref();
            }
        }
        self.close_if_done(tunnel);
    }

    fn close_if_done(&mut self, tunnel: &mut TunnelMut<'_>) {
        match self.state.due_close() {
            Some(Close::Clean(outcome)) => self.close(outcome, tunnel),
            Some(Close::Reset(error)) => self.reset(error, tunnel),
            None => {}
        }
    }

    fn close(&mut self, outcome: Result<(), StreamError>, tunnel: &mut TunnelMut<'_>) {
        match self.state.stage {
            Stage::Closed(_) => return,
            // Its owner may be dialling, so the stream counts until the handle is dropped.
            Stage::Opening => {}
            Stage::Relaying => tunnel.close(self.id, ErrorCode::CONNECT_ERROR),
        }
        (self.state.stage, self.socket) = (Stage::Closed(outcome), None);
        tunnel
            .memory
            .track(&mut self.state.buffer, WriteBuffer::clear);
        self.wake_owner();
    }
}
