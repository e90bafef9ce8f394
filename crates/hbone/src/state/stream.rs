//! The state of one stream and the local socket that it is relayed to.
//!
//! | Seen on one side | Done on the other |
//! |---|---|
//! | FIN, or END_STREAM | END_STREAM, or FIN, after all data; the other direction goes on |
//! | RST, or RST_STREAM, or a lost tunnel | RST_STREAM with CONNECT_ERROR, or RST |
//! | Any of those after END_STREAM | The data is complete, so all of it is delivered first |

use std::io;
use std::time::Duration;

use super::WriteBuffer;
use super::scheduler::FinishTime;
use crate::{ErrorCode, Response, StreamError};

/// How often streams that no event would wake are looked at.
pub(crate) const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct StreamState {
    pub(crate) stage: Stage,
    pub(crate) send: SendState,
    /// How far it has run ahead of its share of the tunnel.
    pub(crate) finish: FinishTime,
    pub(crate) recv: RecvState,
    /// What the peer has sent and the socket has not taken.
    pub(crate) buffer: WriteBuffer,
    /// The first bytes of `buffer`, which came by a shortcut and so took none of the peer's credit.
    pub(crate) uncredited: u32,
    /// Why the peer will take no more, while what it had sent is still to be delivered.
    pub(crate) peer_gone: Option<StreamError>,
    /// Sweeps since a byte last moved.
    pub(crate) idle_sweeps: u32,
    /// The low bits of what the socket's reader had taken at the last sweep.
    pub(crate) delivered: u32,
    /// The answer to our CONNECT, until its owner takes it.
    pub(crate) response: Option<Box<Response>>,
}

#[derive(Default)]
pub(crate) enum Stage {
    /// There is no socket yet. What the peer sends waits in the buffer.
    #[default]
    Opening,
    Relaying,
    Closed(Result<(), StreamError>),
}

/// The direction from the socket to the peer.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum SendState {
    /// The socket will wake us.
    #[default]
    Idle,
    /// In one of the scheduler's queues.
    Queued,
    /// The peer has given no credit, or over a shortcut has no room.
    Blocked,
    Ended,
}

/// The direction from the peer to the socket.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum RecvState {
    #[default]
    Open,
    /// The peer has ended its side. FIN follows the buffer.
    Ending,
    Ended,
    /// A write failed. What the socket had sent before that is still read.
    Failed(io::ErrorKind),
}

/// How the socket of a stream is to be closed, and what its owner is told.
pub(crate) enum Close {
    /// It has been given all that the peer sent, and the FIN.
    Clean(Result<(), StreamError>),
    Reset(StreamError),
}

impl StreamState {
    pub(crate) fn is_opening(&self) -> bool {
        matches!(self.stage, Stage::Opening)
    }

    /// Marks the stream as queued for sending if it is in `state`, and returns whether it was.
    pub(crate) fn enqueue_if(&mut self, state: SendState) -> bool {
        let enqueue = self.send == state;
        if enqueue {
            self.send = SendState::Queued;
        }
        enqueue
    }

    /// The credit that the peer is owed for the next `written` bytes.
    pub(crate) fn credit_for(&mut self, written: usize) -> usize {
        let uncredited = written.min(self.uncredited as usize);
        self.uncredited -= uncredited as u32;
        written - uncredited
    }

    /// How the stream ends, once neither direction has anything left to do.
    pub(crate) fn due_close(&self) -> Option<Close> {
        match (self.recv, self.send == SendState::Ended, &self.peer_gone) {
            (RecvState::Open | RecvState::Ending, ..) | (_, false, None) => None,
            (RecvState::Failed(kind), ..) => Some(Close::Reset(StreamError::Io(kind))),
            // NO_ERROR is how a server says that it needs no more of the request.
            (RecvState::Ended, true, _) | (_, _, Some(StreamError::Reset(ErrorCode::NO_ERROR))) => {
                Some(Close::Clean(Ok(())))
            }
            (RecvState::Ended, false, Some(error)) => Some(Close::Clean(Err(error.clone()))),
        }
    }

    /// Whether the stream could wait for ever unless it is swept.
    pub(crate) fn needs_sweep(&self) -> bool {
        matches!(self.stage, Stage::Relaying)
            && (self.send == SendState::Blocked || self.is_half_closed() || !self.buffer.is_empty())
    }

    /// Whether it waits for its turn to send.
    pub(crate) fn is_queued(&self) -> bool {
        matches!(self.stage, Stage::Relaying) && self.send == SendState::Queued
    }

    /// How long no byte has moved, at the least. The first sweep may come at any time after one.
    pub(crate) fn idle(&self) -> Duration {
        SWEEP_INTERVAL * self.idle_sweeps.saturating_sub(1)
    }

    /// Notes how much the socket's reader has taken. Any more than before is movement.
    pub(crate) fn note_delivered(&mut self, bytes: u64) {
        if std::mem::replace(&mut self.delivered, bytes as u32) != bytes as u32 {
            self.idle_sweeps = 0;
        }
    }

    /// Counts one [`SWEEP_INTERVAL`]. Returns an error if the socket was reset while we were not
    /// reading it, or if the stream was abandoned.
    pub(crate) fn sweep(
        &mut self,
        half_closed_timeout: Duration,
        socket_error: impl FnOnce() -> Option<io::ErrorKind>,
    ) -> Option<StreamError> {
        self.idle_sweeps = self.idle_sweeps.saturating_add(1);
        let idle = self.idle();

        let failure = match (self.send, self.recv) {
            _ if idle.is_zero() => None,
            (_, RecvState::Failed(kind)) => Some(kind),
            (SendState::Idle, _) => None,
            _ => socket_error(),
        };
        if let Some(kind) = failure {
            Some(StreamError::Io(kind))
        } else if self.is_half_closed() && idle >= half_closed_timeout {
            Some(StreamError::HalfClosedTimeout)
        } else {
            None
        }
    }

    fn is_half_closed(&self) -> bool {
        self.send == SendState::Ended || self.recv != RecvState::Open
    }
}
