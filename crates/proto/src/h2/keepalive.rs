//! Pings, and how long the peer has been silent in spite of one.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use super::frame::{Queue, kind};

/// A deadline that the peer has missed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timeout {
    /// Its first SETTINGS did not come.
    Preface,
    /// It did not answer a ping, and sent nothing else.
    Ping,
    /// It did not finish a header block, or another frame that has to be held until it is whole.
    Frame,
}

pub(super) struct Keepalive {
    interval: Duration,
    state: State,
    /// When bytes last came from the peer.
    pub(super) heard: Instant,
    /// We have ended a stream, and no answer to a ping has shown that the peer read so far.
    pub(super) has_unconfirmed_end: bool,
    has_ended_since_ping: bool,
}

#[derive(Clone, Copy)]
enum State {
    Resting { until: Instant },
    Waiting { payload: [u8; 8], since: Instant },
}

impl Keepalive {
    pub(super) fn new(interval: Duration, now: Instant) -> Self {
        Self {
            interval,
            state: State::Resting {
                until: now + interval,
            },
            heard: now,
            has_unconfirmed_end: false,
            has_ended_since_ping: false,
        }
    }

    /// When the next ping is due, unless the last awaits its answer.
    pub(super) fn next_ping(&self) -> Option<Instant> {
        match self.state {
            State::Resting { until } => Some(until),
            State::Waiting { .. } => None,
        }
    }

    /// Since when the peer has owed an answer and sent nothing. Any byte counts, because on a slow
    /// link the answer may be far behind data.
    pub(super) fn silent_since(&self) -> Option<Instant> {
        match self.state {
            State::Resting { .. } => None,
            State::Waiting { since, .. } => Some(since.max(self.heard)),
        }
    }

    /// Notes bytes from the peer. Returns the gap before them, if pings should have filled it.
    pub(super) fn hear(&mut self, now: Instant) -> Option<Duration> {
        let gap = now.saturating_duration_since(std::mem::replace(&mut self.heard, now));
        (gap > self.interval * 3 / 2).then_some(gap)
    }

    /// Notes that we have sent END_STREAM.
    pub(super) fn note_end(&mut self) {
        (self.has_unconfirmed_end, self.has_ended_since_ping) = (true, true);
    }

    /// Sends a ping now. Only its answer will count, and a wait that has begun goes on.
    pub(super) fn ping(&mut self, now: Instant, queue: &mut Queue) {
        // A payload that cannot be guessed cannot be answered without being read.
        let payload = RandomState::new().hash_one(now).to_be_bytes();
        queue.frame(kind::PING, 0, 0, &payload);
        let since = self.silent_since().unwrap_or(now);
        self.state = State::Waiting { payload, since };
        self.has_ended_since_ping = false;
    }

    /// Returns whether `answer` answers the outstanding ping.
    pub(super) fn handle_ack(&mut self, answer: [u8; 8], now: Instant) -> bool {
        let answered = matches!(self.state, State::Waiting { payload, .. } if payload == answer);
        if answered {
            let until = now + self.interval;
            self.state = State::Resting { until };
            self.has_unconfirmed_end = self.has_ended_since_ping;
        }
        answered
    }
}
