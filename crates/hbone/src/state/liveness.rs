//! What is known of a peer that has yet to answer a ping.

use std::time::{Duration, Instant};

use culvert_codec::codec;

/// How often the socket is looked at while a ping is unanswered.
pub(crate) const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A tunnel whose peer has ignored a ping for this long, and sent nothing else, is silent. That is
/// only a reason to put new streams elsewhere, so a mistake costs one more tunnel.
pub(crate) const SILENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub(crate) struct Liveness {
    /// When the socket is next looked at.
    pub(crate) check_at: Option<Instant>,
    pub(crate) is_silent: bool,
    /// The bytes that had arrived at the last check, and were too few to be read or decrypted.
    arrived: usize,
    /// The bytes that the peer had acknowledged by then.
    delivered: Option<u64>,
    /// Checks in a row at which we had more to send, and it had taken nothing.
    stalled_checks: u32,
}

impl Liveness {
    /// Notes the bytes that wait to be read, and returns whether any are new.
    pub(crate) fn note_arrived(&mut self, bytes: usize) -> bool {
        std::mem::replace(&mut self.arrived, bytes) != bytes && bytes > 0
    }

    /// Notes how much the peer has taken, and returns for how long it has kept us from sending.
    pub(crate) fn note_delivered(&mut self, bytes: Option<u64>, has_more: bool) -> Duration {
        let is_stalled = std::mem::replace(&mut self.delivered, bytes) == bytes && has_more;
        self.stalled_checks = match is_stalled {
            true => self.stalled_checks.saturating_add(1),
            false => 0,
        };
        CHECK_INTERVAL * self.stalled_checks
    }
}

codec! { struct Liveness { check_at, is_silent, arrived, delivered, stalled_checks } }
