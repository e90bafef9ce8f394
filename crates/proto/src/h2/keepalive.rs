//! Pings, and how long the peer has been silent in spite of one.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use culvert_codec::codec;

use super::frame::{Queue, flag, kind};

/// The payload of every keepalive ping of the `h2` library, and so of ztunnel's.
pub(super) const ZTUNNEL_PING: [u8; 8] = [0x3b, 0x7c, 0xdb, 0x7a, 0x0b, 0x87, 0x16, 0xb4];

/// Several of these fit in the 20 s that ztunnel waits for an answer.
const REASSURE_EVERY: Duration = Duration::from_secs(5);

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

#[derive(Clone)]
pub(super) struct Keepalive {
    interval: Duration,
    state: State,
    /// When bytes last came from the peer.
    pub(super) heard: Instant,
    /// We have ended a stream, and no answer to a ping has shown that the peer read so far.
    pub(super) has_unconfirmed_end: bool,
    has_ended_since_ping: bool,
    /// Whether the peer pings as ztunnel does, once it has pinged.
    is_ztunnel: Option<bool>,
    /// When [`Self::reassure`] is next due.
    pub(super) reassure_at: Option<Instant>,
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
            is_ztunnel: None,
            reassure_at: None,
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
        self.reassure_at.get_or_insert(now + REASSURE_EVERY);
    }

    /// Answers the peer's ping.
    pub(super) fn answer(&mut self, payload: [u8; 8], queue: &mut Queue) {
        self.is_ztunnel.get_or_insert(payload == ZTUNNEL_PING);
        queue.frame(kind::PING, flag::ACK, 0, &payload);
    }

    /// Answers a ping that has not arrived, while the answer to ours is held up.
    ///
    /// ztunnel ends a tunnel 20 s after a ping even if data flows, and on a slow link its ping can
    /// wait longer than that behind its own data. An answer that no ping called for is ignored.
    pub(super) fn reassure(&mut self, now: Instant, queue: &mut Queue) {
        self.reassure_at = (self.is_ztunnel != Some(false)).then(|| now + REASSURE_EVERY);
        if self.reassure_at.is_some() {
            queue.frame(kind::PING, flag::ACK, 0, &ZTUNNEL_PING);
        }
    }

    /// Returns whether `answer` answers the outstanding ping.
    pub(super) fn handle_ack(&mut self, answer: [u8; 8], now: Instant) -> bool {
        let answered = matches!(self.state, State::Waiting { payload, .. } if payload == answer);
        if answered {
            let until = now + self.interval;
            (self.state, self.reassure_at) = (State::Resting { until }, None);
            self.has_unconfirmed_end = self.has_ended_since_ping;
        }
        answered
    }
}

codec! {
    struct Keepalive {
        interval, state, heard, has_unconfirmed_end, has_ended_since_ping, is_ztunnel, reassure_at,
    }
}

codec! { enum State { Resting { until }, Waiting { payload, since } } }
