//! One budget for every frame that costs us work and moves no data.
//!
//! It covers floods of PING, SETTINGS, PRIORITY, empty and unknown frames, streams that are
//! cancelled at once ("rapid reset"), and resets provoked from us. It refills with time, so a
//! long-lived honest tunnel never runs out.

use std::time::{Duration, Instant};

use super::Violation;

/// Five times the default stream limit, so that cancelling every stream at once is well within it.
const BURST: u32 = 1000;

/// 200 frames a second. A peer that keeps to this costs well under 1% of a core.
const REFILL: Duration = Duration::from_millis(5);

/// Replies that may be owed at once: enough for every window update of a full connection window.
const MAX_REPLIES: u32 = 100_000;

pub(super) struct Allowance {
    tokens: u32,
    refilled: Instant,
    /// Window updates and late resets that our own traffic has given the peer cause to send.
    replies: u32,
}

impl Allowance {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            tokens: BURST,
            refilled: now,
            replies: 0,
        }
    }

    /// Pays for one frame.
    pub(super) fn spend(&mut self, now: Instant) -> Result<(), Violation> {
        let earned = now.saturating_duration_since(self.refilled).as_micros() / REFILL.as_micros();
        if earned > 0 {
            self.tokens = (u128::from(self.tokens) + earned).min(BURST.into()) as u32;
            self.refilled = now;
        }
        self.tokens = self.tokens.checked_sub(1).ok_or(Violation::Flood)?;
        Ok(())
    }

    /// Notes a frame of ours, with `len` bytes of data, that the peer may reply to.
    pub(super) fn expect_replies(&mut self, len: usize) {
        self.replies = (self.replies + 4 + (len / 512) as u32).min(MAX_REPLIES);
    }

    /// Pays for a frame that is free if it can be a reply.
    pub(super) fn spend_on_reply(&mut self, now: Instant) -> Result<(), Violation> {
        match self.replies.checked_sub(1) {
            Some(left) => self.replies = left,
            None => self.spend(now)?,
        }
        Ok(())
    }
}
