//! Sizes the connection's window from the rate at which data arrives.
//!
//! A peer such as ztunnel writes all that it has credit for into its socket, where small messages then
//! wait behind it. A window no larger than the link needs keeps that queue short.
//!
//! The receiver cannot see the peer's queue. But a record or frame that has begun to arrive was sent
//! whole, so the time spent waiting for the rest of one is time for which the link was the limit.

use std::time::{Duration, Instant};

use culvert_proto::buffer::BATCH;
use culvert_sys::TcpInfo;

use super::send_rate::scale;

/// The window of a new tunnel.
pub(crate) const FIRST_CONNECTION_WINDOW: u32 = 256 * 1024;

/// The smallest window: the one that HTTP/2 starts with.
const MIN_WINDOW: usize = 65_535;

/// The shortest time over which the rate is measured.
const MIN_PERIOD: Duration = Duration::from_millis(100);

/// What the window allows for the two proxies to get round to a window update.
const SLACK: Duration = Duration::from_millis(10);

/// How long a reader may sleep to gather a large frame.
const MAX_GATHER: Duration = Duration::from_millis(2);

/// While the link is not the limit, the window is at least this many times a period's bytes.
const GAIN: usize = 4;

pub(crate) struct ReceiveRate {
    window: usize,
    /// The time for which the window must last.
    horizon: Duration,
    period: Duration,
    /// Whether the link was the limit throughout the last period.
    is_link_limited: bool,
    /// The bytes that arrived in [`MAX_GATHER`], in the last period.
    gathered: usize,

    start: Option<Instant>,
    received: usize,
    waited: Duration,
    /// When the last read ended inside a record or a frame, if it did.
    waiting_since: Option<Instant>,
}

impl ReceiveRate {
    pub(crate) fn new() -> Self {
        Self {
            window: FIRST_CONNECTION_WINDOW as usize,
            horizon: SLACK,
            period: MIN_PERIOD,
            is_link_limited: false,
            gathered: 0,
            start: None,
            received: 0,
            waited: Duration::ZERO,
            waiting_since: None,
        }
    }

    /// The connection window that keeps the link full.
    pub(crate) fn window(&self) -> usize {
        self.window
    }

    /// The most bytes that are worth sleeping for.
    pub(crate) fn max_low_water(&self) -> usize {
        (self.gathered).max(scale(self.received, MAX_GATHER, self.period))
    }

    /// Whether a whole batch arrives so quickly that nothing waits long behind it.
    pub(crate) fn is_fast(&self) -> bool {
        self.gathered >= BATCH
    }

    /// Counts a read of `len` bytes, which `is_cut` if it ended inside a record or a frame. Returns
    /// true if enough has arrived for the round trip to be worth measuring again.
    pub(crate) fn note_read(&mut self, len: usize, is_cut: bool, now: Instant) -> bool {
        let since = std::mem::replace(&mut self.waiting_since, is_cut.then_some(now));
        self.waited += now.saturating_duration_since(since.unwrap_or(now));
        self.received += len;

        let elapsed = now.saturating_duration_since(*self.start.get_or_insert(now));
        let needed = scale(self.received, self.horizon, elapsed.max(self.period));
        let is_over = elapsed >= self.period;
        if is_over {
            // A peer that runs out of credit stops at the end of a frame. So a window that is too
            // small, for whatever reason, ends this state and grows.
            self.is_link_limited = self.waited >= elapsed * 7 / 8;
        }
        let least = match (self.is_link_limited, is_over) {
            (true, true) => MIN_WINDOW.max(self.window / 2),
            (true, false) => self.window,
            (false, _) => self.window.max(self.received.saturating_mul(GAIN)),
        };
        self.window = needed.max(least);
        if !is_over {
            return false;
        }

        self.gathered = scale(self.received, MAX_GATHER, elapsed);
        let is_busy = self.is_link_limited || self.received >= MIN_WINDOW;
        (self.start, self.received, self.waited) = (Some(now), 0, Duration::ZERO);
        is_busy
    }

    pub(crate) fn set_round_trip(&mut self, info: &TcpInfo) {
        // One round trip in flight, one for a loss to be repaired, and room for TCP to speed up.
        self.horizon = 2 * info.rtt + 4 * info.min_rtt + SLACK;
        self.period = MIN_PERIOD.max(2 * info.min_rtt);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    /// Two seconds of reads, of `len` bytes every millisecond.
    fn receive(rate: &mut ReceiveRate, len: usize, is_cut: bool, now: &mut Instant) {
        for _ in 0..2000 {
            *now += MS;
            rate.note_read(len, is_cut, *now);
        }
    }

    fn on_path(rtt: Duration) -> ReceiveRate {
        let mut rate = ReceiveRate::new();
        rate.set_round_trip(&TcpInfo {
            rtt,
            min_rtt: rtt,
            ..TcpInfo::default()
        });
        rate
    }

    #[test]
    fn the_window_follows_a_full_link_up_and_down() {
        let (mut rate, mut now) = (on_path(50 * MS), Instant::now());
        for per_ms in [1250, 125_000, 1250] {
            receive(&mut rate, per_ms, true, &mut now);
            let bandwidth_delay = 50 * per_ms;
            assert!((4..8).contains(&(rate.window() / bandwidth_delay)));
        }
    }

    #[test]
    fn a_slow_link_gets_the_smallest_window_and_no_sleep() {
        let (mut rate, mut now) = (on_path(MS), Instant::now());
        receive(&mut rate, 1 << 20, true, &mut now);
        assert!(rate.is_fast() && rate.max_low_water() >= BATCH);
        receive(&mut rate, 125, true, &mut now);
        assert_eq!(rate.window(), MIN_WINDOW);
        assert!(!rate.is_fast() && rate.max_low_water() < 1000);
    }

    #[test]
    fn a_peer_with_little_to_send_keeps_its_window() {
        let (mut rate, mut now) = (on_path(MS), Instant::now());
        receive(&mut rate, 100_000, false, &mut now);
        let window = rate.window();
        receive(&mut rate, 10, false, &mut now);
        assert_eq!(rate.window(), window);
    }

    #[test]
    fn a_window_that_holds_the_peer_back_grows_though_the_round_trip_seems_short() {
        let (mut rate, mut now) = (on_path(MS), Instant::now());
        receive(&mut rate, 125, true, &mut now);
        for _ in 0..6 {
            now += 300 * MS;
            rate.note_read(rate.window(), false, now);
        }
        assert!(rate.window() >= 16 << 20);
    }
}
