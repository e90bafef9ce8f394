//! The limits on a client's frames that the h2 crate leaves to its user.
//!
//! The guard sees each byte before h2 does. It holds frames that carry no request to a rate, and
//! tells its driver when a header block is unfinished, which needs a deadline.

use std::time::Instant;

use super::frame::{Head, StreamId, flag, kind};
use super::scanner::FrameScanner;
use super::token_bucket::TokenBucket;

/// The most of one frame that counts as held. h2 refuses a longer one on seeing its length.
const MAX_COUNTED_FRAME: usize = 64 * 1024;

/// What an honest client may follow a part of a response with: a PING and a reset.
const TOKENS_PER_RESPONSE_PART: u32 = 2;

/// The client has sent more frames that carry no request than the rate allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("too many control frames")]
pub struct Flood;

/// Follows what one HTTP/2 client sends, from its preface on.
pub struct FloodGuard {
    frames: FrameScanner,
    bucket: TokenBucket,
    /// The header block that is arriving. The preface and the first SETTINGS count as one.
    block: Option<Block>,
    last_stream: StreamId,
    blocks: u64,
    requests: u32,
}

#[derive(Default)]
struct Block {
    len: usize,
    opens_stream: bool,
    ends_with_this_frame: bool,
}

impl FloodGuard {
    /// Makes a guard for a new connection.
    pub fn new(now: Instant) -> Self {
        Self {
            frames: FrameScanner::of_client(),
            bucket: TokenBucket::new(now),
            block: Some(Block::default()),
            last_stream: 0,
            blocks: 0,
            requests: 0,
        }
    }

    /// Checks the client's next bytes. Ordinary requests never call `now`.
    pub fn receive(&mut self, mut bytes: &[u8], now: impl Fn() -> Instant) -> Result<(), Flood> {
        while let Some(part) = self.frames.next_part(&mut bytes) {
            if part.is_first {
                self.begin_frame(part.head, &now)?;
            }
            let is_whole = |block: &mut Block| part.is_last && block.ends_with_this_frame;
            if let Some(block) = self.block.take_if(is_whole) {
                self.blocks += 1;
                self.requests += u32::from(block.opens_stream);
            }
        }
        Ok(())
    }

    /// Credits the client for a head or a piece of a body, of at most `max_len` bytes, that it was sent.
    pub fn on_response_part(&mut self, max_len: usize) {
        self.bucket.add(TOKENS_PER_RESPONSE_PART);
        // It may update the stream's window and the connection's after each KiB.
        self.bucket.expect_replies(2 * (max_len / 1024) as u32);
    }

    /// How many header blocks have arrived whole, trailers included.
    pub fn blocks(&self) -> u64 {
        self.blocks
    }

    /// How many streams the client has opened with a whole head.
    pub fn requests(&self) -> u32 {
        self.requests
    }

    /// The length so far of the header block that is unfinished, if one is.
    pub fn unfinished_block(&self) -> Option<usize> {
        self.block.as_ref().map(|block| block.len)
    }

    fn begin_frame(&mut self, head: Head, now: impl Fn() -> Instant) -> Result<(), Flood> {
        let is_free = match head.kind {
            kind::HEADERS | kind::CONTINUATION => {
                let block = self.block.get_or_insert_default();
                if head.kind == kind::HEADERS && head.stream > self.last_stream {
                    (self.last_stream, block.opens_stream) = (head.stream, true);
                }
                block.len += head.len.min(MAX_COUNTED_FRAME);
                block.ends_with_this_frame = head.has(flag::END_HEADERS);
                true
            }
            kind::DATA => true,
            kind::WINDOW_UPDATE => self.bucket.try_take_reply(),
            _ => {
                // Inside a header block h2 refuses any other frame, so this is the first SETTINGS.
                if let Some(block) = &mut self.block {
                    block.ends_with_this_frame = true;
                }
                false
            }
        };
        match is_free || self.bucket.try_take(now()) {
            true => Ok(()),
            false => Err(Flood),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::frame::PREFACE;
    use super::*;

    /// How many frames of this kind the guard takes before it refuses one.
    fn flood(guard: &mut FloodGuard, kind: u8, now: Instant) -> usize {
        let frame = [0, 0, 0, kind, 0, 0, 0, 0, 0];
        let results = std::iter::repeat_with(|| guard.receive(&frame, || now));
        results.take(10_000).take_while(Result::is_ok).count()
    }

    fn guard(now: Instant) -> FloodGuard {
        let mut guard = FloodGuard::new(now);
        guard.receive(PREFACE, || now).unwrap();
        guard
    }

    #[test]
    fn a_burst_is_1000_frames_at_any_age_and_then_200_a_second() {
        let start = Instant::now();
        for age in [0, 60] {
            let (mut guard, now) = (guard(start), start + Duration::from_secs(age));
            assert_eq!(flood(&mut guard, kind::PING, now), 1000);
            let later = now + Duration::from_secs(1);
            assert_eq!(flood(&mut guard, kind::PING, later), 200);
        }
    }

    #[test]
    fn a_response_earns_frames_and_window_updates() {
        let now = Instant::now();
        let mut guard = guard(now);
        assert_eq!(flood(&mut guard, kind::WINDOW_UPDATE, now), 1000);
        guard.on_response_part(64 * 1024);
        assert_eq!(flood(&mut guard, kind::RST_STREAM, now), 2);
        assert_eq!(flood(&mut guard, kind::WINDOW_UPDATE, now), 128);
    }
}
