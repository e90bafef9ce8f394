//! One rate limit for every frame that costs us work and moves no data.
//!
//! It covers floods of PING, SETTINGS, PRIORITY, empty and unknown frames, streams that are
//! cancelled at once ("rapid reset"), and resets provoked from us. It refills with time, so a
//! long-lived honest connection never runs out.

use std::time::{Duration, Instant};

use culvert_codec::codec;

/// 200 frames a second. A peer that keeps to this costs well under 1% of a core.
const REFILL: Duration = Duration::from_millis(5);

/// Replies that may be owed at once: enough for every window update of a full connection window.
const MAX_REPLIES: u32 = 100_000;

/// How long the frames that an outage held up may take to arrive, once the first has.
const BACKLOG_TIME: Duration = Duration::from_secs(20);

/// How many more such frames a peer may send.
#[derive(Clone, Debug)]
pub struct TokenBucket {
    tokens: u32,
    refilled: Instant,
    /// Window updates and late resets that our own traffic has given the peer cause to send.
    replies: u32,
    /// Tokens for frames that were held up, and when they lapse.
    backlog: (u32, Instant),
}

impl TokenBucket {
    /// The most tokens that it holds. Cancelling every stream at once is well within this.
    pub const BURST: u32 = 1000;

    /// Makes a full bucket.
    pub fn new(now: Instant) -> Self {
        Self {
            tokens: Self::BURST,
            refilled: now,
            replies: 0,
            backlog: (0, now),
        }
    }

    /// Pays for one frame, or returns false if the bucket is empty.
    #[must_use]
    pub fn try_take(&mut self, now: Instant) -> bool {
        let earned = now.saturating_duration_since(self.refilled).as_micros() / REFILL.as_micros();
        if earned > 0 {
            self.add(earned.try_into().unwrap_or(u32::MAX));
            self.refilled = now;
        }
        take_one(&mut self.tokens) || (now < self.backlog.1 && take_one(&mut self.backlog.0))
    }

    /// Notes that nothing could arrive for `outage`. What was sent meanwhile now comes all at once,
    /// and is allowed as much as if it had come on time.
    pub fn expect_backlog(&mut self, outage: Duration, now: Instant) {
        let earned = outage.as_micros() / REFILL.as_micros();
        self.backlog = (earned.try_into().unwrap_or(u32::MAX), now + BACKLOG_TIME);
    }

    /// Adds tokens, up to [`Self::BURST`].
    pub fn add(&mut self, tokens: u32) {
        self.tokens = self.tokens.saturating_add(tokens).min(Self::BURST);
    }

    /// Notes that what we sent gives the peer cause for `count` frames, such as window updates.
    pub fn expect_replies(&mut self, count: u32) {
        self.replies = self.replies.saturating_add(count).min(MAX_REPLIES);
    }

    /// Counts a frame as an expected reply. If this returns false, the frame costs a token.
    #[must_use]
    pub fn try_take_reply(&mut self) -> bool {
        take_one(&mut self.replies)
    }
}

fn take_one(count: &mut u32) -> bool {
    count.checked_sub(1).map(|left| *count = left).is_some()
}

codec! {
    struct TokenBucket { tokens, refilled, replies, backlog } check |it| {
        it.tokens <= Self::BURST && it.replies <= MAX_REPLIES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain(bucket: &mut TokenBucket, now: Instant) -> usize {
        std::iter::from_fn(|| bucket.try_take(now).then_some(())).count()
    }

    #[test]
    fn no_wait_earns_more_than_one_burst() {
        let start = Instant::now();
        let mut bucket = TokenBucket::new(start);
        let later = start + Duration::from_secs(3600);
        assert_eq!(drain(&mut bucket, later), 1000);
        assert_eq!(drain(&mut bucket, later + Duration::from_secs(1)), 200);
    }
}
