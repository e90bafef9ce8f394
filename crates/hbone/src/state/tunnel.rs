//! The state that the streams of a tunnel share: its HTTP/2 connection and its timers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use culvert_proto::Role;
use culvert_proto::buffer::{BATCH, Buffer};
use culvert_proto::h2;

use super::Liveness;
use super::StreamState;
use super::pressure::PressureState;
use super::receive_rate::FIRST_CONNECTION_WINDOW;
use super::scheduler::Scheduler;
use super::stream::SWEEP_INTERVAL;
use crate::{Settings, StreamError, TunnelError};

/// How long a peer is given to read why its tunnel failed.
const ERROR_LINGER: Duration = Duration::from_secs(1);

/// The time in which a new stream shows whether it congests its tunnel.
const PROBATION: Duration = Duration::from_millis(500);

pub(crate) struct TunnelState {
    pub(crate) role: Role,
    pub(crate) h2: h2::Connection,
    /// Streams whose sockets are to be read, in turn.
    pub(crate) scheduler: Scheduler,
    /// How many streams we have opened in quick succession, and when the last is no longer new.
    pub(super) new_streams: (usize, Instant),
    /// The server has sent GOAWAY.
    pub(crate) peer_is_leaving: bool,
    /// Why the tunnel ended.
    pub(crate) error: Option<Arc<TunnelError>>,
    pub(crate) liveness: Liveness,
    pub(crate) pressure: PressureState,
    /// What revocation lists call the certificates that the peer was trusted by.
    pub(crate) peer_path: Vec<[u8; 16]>,

    /// When the streams that need it are next swept.
    pub(crate) sweep_at: Option<Instant>,
    /// When an outbound tunnel that has no streams is closed.
    pub(crate) idle_until: Option<Instant>,
    /// When the tunnel stops taking new streams.
    pub(crate) retire_at: Option<Instant>,
    /// When the socket of a tunnel that has ended is closed, whatever the peer does.
    pub(crate) linger_until: Option<Instant>,
}

impl TunnelState {
    pub(crate) fn new(role: Role, settings: &Settings, now: Instant) -> Self {
        let config = h2::Config {
            connection_window: settings.connection_window.min(FIRST_CONNECTION_WINDOW),
            ..settings.h2()
        };
        Self {
            role,
            h2: h2::Connection::new(role, &config, now),
            scheduler: Scheduler::default(),
            new_streams: (0, now),
            peer_is_leaving: false,
            error: None,
            liveness: Liveness::default(),
            pressure: PressureState::new(now),
            peer_path: Vec::new(),
            sweep_at: None,
            idle_until: None,
            retire_at: None,
            linger_until: None,
        }
    }

    /// Why no stream can be opened.
    pub(crate) fn refusal(&self) -> StreamError {
        (self.error.clone()).map_or(StreamError::Refused, StreamError::Tunnel)
    }

    /// Whether the tunnel is draining, or will be from its next turn.
    pub(crate) fn is_retiring(&self, now: Instant) -> bool {
        !self.h2.is_admitting() || self.retire_at.is_some_and(|at| at <= now)
    }

    pub(crate) fn note_opened(&mut self, now: Instant) {
        self.new_streams = (self.new_streams(now) + 1, now + PROBATION);
    }

    /// At most how many streams are too new to have shown whether they are busy.
    pub(crate) fn new_streams(&self, now: Instant) -> usize {
        let (count, until) = self.new_streams;
        if now < until { count } else { 0 }
    }

    /// Sees to it that `stream` is swept, if it needs that.
    pub(crate) fn schedule_sweep(&mut self, stream: &StreamState, now: Instant) {
        if stream.needs_sweep() {
            self.sweep_soon(now);
        }
    }

    pub(crate) fn sweep_soon(&mut self, now: Instant) {
        self.sweep_at.get_or_insert_with(|| now + SWEEP_INTERVAL);
    }

    /// Notes that the tunnel has no streams. A client drains if that lasts for `timeout`.
    pub(crate) fn note_idle(&mut self, timeout: Duration, now: Instant) {
        if self.role == Role::Client && self.idle_until.is_none() {
            self.idle_until = now.checked_add(timeout);
        }
    }

    /// Clears the timer that asks for a drain now, if one does, and names it.
    pub(crate) fn take_due_drain(&mut self, now: Instant) -> Option<&'static str> {
        let is_due = |at: &mut Instant| *at <= now;
        (self.retire_at.take_if(is_due).map(|_| "expired"))
            .or_else(|| self.idle_until.take_if(is_due).map(|_| "idle"))
    }

    /// Ends the tunnel, and puts the last frames for the peer in `out`.
    pub(crate) fn end(&mut self, error: Arc<TunnelError>, out: &mut Buffer, now: Instant) {
        self.h2.go_away(match *error {
            TunnelError::Http2(violation) => Some(violation),
            _ => None,
        });
        if matches!(*error, TunnelError::Closed | TunnelError::Http2(_)) {
            self.h2.take_queued(out, BATCH);
        }
        // After a drain, the kernel may still hold the last bytes of the last streams.
        let linger = match *error {
            TunnelError::Closed => self.h2.patience(),
            _ => ERROR_LINGER,
        };
        self.linger_until = Some(now + linger);
        self.error = Some(error);
    }

    /// When a turn is due even if nothing wakes the task.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let own = match self.error {
            None => &[
                Some(self.h2.deadline()),
                self.idle_until,
                self.retire_at,
                self.liveness.check_at,
                self.pressure.check_at,
            ][..],
            Some(_) => &[self.linger_until],
        };
        own.iter().chain([&self.sweep_at]).flatten().min().copied()
    }
}
