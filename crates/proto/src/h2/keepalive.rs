//! Pings that find a dead peer.
//!
//! They also bound every stall: a peer that stops reading, or stops inside a frame or a header
//! block, cannot answer one.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use super::frame::{Queue, kind};

/// A deadline that the peer has missed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timeout {
    /// Its first SETTINGS did not come.
    Preface,
    /// It did not answer a ping.
    Ping,
}

pub(super) struct Keepalive {
    interval: Duration,
    timeout: Duration,
    /// The payload of the ping that awaits its answer.
    outstanding: Option<[u8; 8]>,
    deadline: Instant,
}

impl Keepalive {
    pub(super) fn new(interval: Duration, timeout: Duration, now: Instant) -> Self {
        Self {
            interval,
            timeout,
            outstanding: None,
            deadline: now + interval,
        }
    }

    pub(super) fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Sends a ping if one is due. Returns false if the last has gone unanswered too long.
    pub(super) fn handle_timeout(&mut self, now: Instant, queue: &mut Queue) -> bool {
        if now < self.deadline {
            return true;
        }
        if self.outstanding.is_some() {
            return false;
        }
        self.ping(now, queue);
        true
    }

    /// Sends a ping now. Only its answer will count, and a deadline that is running stands.
    pub(super) fn ping(&mut self, now: Instant, queue: &mut Queue) {
        // A payload that cannot be guessed cannot be answered without being read.
        let payload = RandomState::new().hash_one(now).to_be_bytes();
        queue.frame(kind::PING, 0, 0, &payload);
        if self.outstanding.replace(payload).is_none() {
            self.deadline = now + self.timeout;
        }
    }

    /// Returns whether `payload` answers the outstanding ping.
    pub(super) fn handle_ack(&mut self, payload: [u8; 8], now: Instant) -> bool {
        let answered = self.outstanding.take_if(|sent| *sent == payload).is_some();
        if answered {
            self.deadline = now + self.interval;
        }
        answered
    }
}
