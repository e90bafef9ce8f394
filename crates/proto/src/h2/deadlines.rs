//! The deadlines of a connection.
//!
//! An outage, a paused process and a peer that is gone for good all look alike. So a peer may be
//! silent for long while that keeps a stream alive, and only briefly otherwise. Nothing that a peer
//! could gain by stalling depends on the long deadline.

use std::time::{Duration, Instant};

use super::connection::PROBE_INTERVAL;
use super::frame::MIN_FRAME_SIZE;
use super::{Connection, Timeout};

impl Connection {
    /// When [`Self::handle_timeout`] next has something to do.
    pub fn deadline(&self) -> Instant {
        let peer = match (self.preface_deadline, self.keepalive.next_ping()) {
            (Some(preface), _) => return preface,
            (None, Some(ping)) => ping,
            (None, None) => self.silence_deadline().unwrap_or(self.keepalive.heard),
        };
        let others = [
            self.frame_deadline(),
            self.go_away_at,
            self.probe_at,
            self.keepalive.reassure_at,
        ];
        others.into_iter().flatten().fold(peer, Instant::min)
    }

    /// Sends what is due, or reports a deadline that the peer has missed.
    pub fn handle_timeout(&mut self, now: Instant) -> Result<(), Timeout> {
        let is_due = |at: Option<Instant>| at.is_some_and(|at| at <= now);
        if self.preface_deadline.is_some() {
            return match is_due(self.preface_deadline) {
                true => Err(Timeout::Preface),
                false => Ok(()),
            };
        }
        if is_due(self.frame_deadline()) {
            return Err(Timeout::Frame);
        }
        if is_due(self.silence_deadline()) {
            return Err(Timeout::Ping);
        }

        if is_due(self.go_away_at) {
            self.go_away(None);
        }
        if is_due(self.keepalive.reassure_at) {
            self.keepalive.reassure(now, &mut self.queue);
        }
        let mut wants_ping = is_due(self.keepalive.next_ping());
        if is_due(self.probe_at) {
            let is_waiting = self.streams.values().any(|stream| !stream.answered);
            self.probe_at = is_waiting.then(|| now + PROBE_INTERVAL);
            wants_ping |= is_waiting;
        }
        if wants_ping && self.keepalive.next_ping().is_some() {
            self.keepalive.ping(now, &mut self.queue);
        }
        Ok(())
    }

    /// Notes that bytes have come from the peer, even if they cannot be read yet.
    pub fn note_heard(&mut self, now: Instant) {
        if let Some(gap) = self.keepalive.hear(now) {
            self.tokens.expect_backlog(gap, now);
        }
    }

    /// When bytes last came from the peer.
    pub fn last_heard(&self) -> Instant {
        self.keepalive.heard
    }

    /// While a ping is unanswered, how long the peer has sent nothing at all.
    pub fn silence(&self, now: Instant) -> Option<Duration> {
        (self.keepalive.silent_since()).map(|since| now.saturating_duration_since(since))
    }

    /// How long a peer that does nothing is waited for. That is long only if giving up would cut a
    /// stream, or lose the last bytes of one.
    pub fn patience(&self) -> Duration {
        let has_stream = || self.streams.values().any(|stream| stream.answered);
        match self.keepalive.has_unconfirmed_end || has_stream() {
            true => self.peer_timeout,
            false => self.ping_timeout.min(self.peer_timeout),
        }
    }

    fn silence_deadline(&self) -> Option<Instant> {
        Some(self.keepalive.silent_since()? + self.patience())
    }

    /// Progress buys no time here. An outage can cut any frame in two, but an ordinary one then
    /// holds no more than the TLS record that it would otherwise have cut.
    fn frame_deadline(&self) -> Option<Instant> {
        let since = self.unfinished_since?;
        let is_large = self.deframer.awaited() > Some(MIN_FRAME_SIZE as usize);
        Some(match self.block.is_some() || is_large {
            true => since + self.ping_timeout,
            false => since + self.patience(),
        })
    }
}
