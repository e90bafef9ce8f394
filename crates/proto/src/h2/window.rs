//! How much a peer may send us.
//!
//! The connection's credit returns as data arrives, so no stream can use up another's. What bounds
//! memory is each stream's own window, whose credit returns only as the application reads.

use std::time::{Duration, Instant};

use culvert_codec::codec;

use super::frame::MAX_31_BITS;

/// The window that HTTP/2 gives before any setting.
pub(super) const DEFAULT_WINDOW: u32 = 65_535;

/// The window that a stream starts with: all that a stream which is never read can hold.
pub(super) const FIRST_STREAM_WINDOW: u32 = 256 * 1024;

/// A stream that is read a quarter of its window this quickly is given twice the window. So is one
/// that is read as much within a round trip.
const FAST: Duration = Duration::from_millis(100);

/// Up to this size, a window grows whatever the round trip is, to ride out the pauses of both ends.
/// Beyond it, it grows only while it is less than four times what is read in a round trip.
const LARGE_WINDOW: u32 = 4 << 20;

/// A connection window below this is being used to keep the peer's queue short. Credit then returns
/// in smaller steps, since each step goes to one stream while the others wait.
const SMALL_CONNECTION_WINDOW: u32 = 256 * 1024;

/// A stream that takes this long gives back a quarter of its window.
const SLOW: Duration = Duration::from_secs(1);

/// The receive window of a connection.
#[derive(Clone)]
pub(super) struct ConnectionWindow {
    size: u32,
    /// What the peer may still send. It exceeds `size` for a while after that is lowered.
    credit: u32,
}

impl ConnectionWindow {
    pub(super) fn new(size: u32) -> Self {
        Self { size, credit: size }
    }

    pub(super) fn resize(&mut self, size: u32) {
        self.size = size;
    }

    /// Counts a frame, or returns false if the peer had no credit for it.
    pub(super) fn receive(&mut self, len: u32) -> bool {
        spend(&mut self.credit, len)
    }

    /// The credit to return now, if it is worth a frame.
    pub(super) fn take_update(&mut self) -> Option<u32> {
        let step = match self.size {
            ..SMALL_CONNECTION_WINDOW => self.size / 16,
            _ => self.size / 4,
        };
        let increment = self.size.saturating_sub(self.credit);
        (increment >= step).then(|| {
            self.credit = self.size;
            increment
        })
    }
}

fn spend(credit: &mut u32, len: u32) -> bool {
    credit.checked_sub(len).map(|left| *credit = left).is_some()
}

/// The sizes between which stream windows move.
#[derive(Clone, Copy)]
pub(super) struct StreamWindowSizes {
    pub(super) first: u32,
    /// What has been taken off every window, to save memory.
    pub(super) cut: u32,
    pub(super) max: u32,
    /// The path's round trip, without its queues. Zero if that is not known.
    pub(super) round_trip: Duration,
}

/// The receive window of a stream.
#[derive(Clone)]
pub(super) struct StreamWindow {
    size: u32,
    /// The part of `size` that was granted as growth.
    grown: u32,
    /// What the peer may still send. The cut is not taken off this, since data that was sent before
    /// the peer knew of it must be accepted.
    credit: u32,
    /// Read by the application since the last update.
    consumed: u32,
    updated: Instant,
}

impl StreamWindow {
    pub(super) fn new(sizes: StreamWindowSizes, now: Instant) -> Self {
        Self {
            size: sizes.first,
            grown: 0,
            credit: sizes.first,
            consumed: 0,
            updated: now,
        }
    }

    /// Counts a frame, or returns false if the peer had no credit for it.
    pub(super) fn receive(&mut self, len: u32) -> bool {
        spend(&mut self.credit, len)
    }

    /// Counts bytes as read. Returns the credit to give, if it is worth a frame.
    pub(super) fn consume(
        &mut self,
        len: u32,
        sizes: StreamWindowSizes,
        now: Instant,
        grant: impl FnOnce(usize) -> bool,
    ) -> Option<u32> {
        self.consumed += len;
        self.size = sizes.first - sizes.cut + self.grown;
        if self.consumed < self.size / 4 {
            return None;
        }

        let mut increment = std::mem::take(&mut self.consumed);
        let took = now.saturating_duration_since(std::mem::replace(&mut self.updated, now));
        let growth = self.size.min(sizes.max - sizes.first - self.grown);
        let is_fast = took < sizes.round_trip || (took < FAST && self.size < LARGE_WINDOW);
        if is_fast && growth > 0 && grant(growth as usize) {
            self.grown += growth;
            increment += growth;
        } else {
            let loss = self.grown.min(match took {
                _ if sizes.cut > 0 && took >= FAST => increment,
                _ if took > SLOW.max(sizes.round_trip) => self.size / 4,
                _ => 0,
            });
            self.grown -= loss;
            increment -= loss;
        }
        self.size = sizes.first - sizes.cut + self.grown;
        self.credit += increment;
        (increment > 0).then_some(increment)
    }

    /// What it has been granted beyond its first size.
    pub(super) fn growth(&self) -> usize {
        self.grown as usize
    }
}

codec! {
    struct ConnectionWindow { size, credit } check |it| {
        (DEFAULT_WINDOW..=MAX_31_BITS).contains(&it.size) && it.credit <= MAX_31_BITS
    }
}

codec! {
    struct StreamWindowSizes { first, cut, max, round_trip } check |it| {
        it.cut <= it.first && it.first <= it.max && it.max <= MAX_31_BITS
    }
}

codec! { struct StreamWindow { size, grown, credit, consumed, updated } }

impl StreamWindow {
    /// Whether a window can be like this while `held` of its bytes have yet to be consumed.
    pub(super) fn is_within(&self, sizes: StreamWindowSizes, held: usize) -> bool {
        let spoken_for = u64::from(self.credit) + u64::from(self.consumed) + held as u64;
        self.grown <= sizes.max - sizes.first && spoken_for <= (sizes.first + self.grown).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZES: StreamWindowSizes = StreamWindowSizes {
        first: 1000,
        cut: 0,
        max: 5000,
        round_trip: Duration::ZERO,
    };

    /// Uses all credit and reads it, `rounds` times, each taking `pace`. The window may
    /// grow by `free` in all.
    fn run(window: &mut StreamWindow, free: usize, rounds: u32, pace: Duration) {
        for _ in 0..rounds {
            let len = window.credit;
            assert!(window.receive(len) && !window.receive(1));
            let left = free - window.growth();
            window.consume(len, SIZES, window.updated + pace, |more| more <= left);
            assert_eq!(window.credit, window.size);
        }
    }

    #[test]
    fn grows_when_read_quickly_and_shrinks_when_not() {
        let mut window = StreamWindow::new(SIZES, Instant::now());
        run(&mut window, 1 << 19, 5, FAST * 2);
        assert_eq!(window.size, 1000);
        run(&mut window, 1 << 19, 5, FAST / 2);
        assert_eq!(window.size, 5000);
        run(&mut window, 1 << 19, 10, SLOW * 2);
        assert_eq!(window.size, 1000);
    }

    #[test]
    fn grows_past_the_bandwidth_delay_product_and_no_further_than_it_needs() {
        // Bytes and round trips in microseconds, and the window in MiB.
        for (rate, micros, expected) in [(2000, 50, 4), (125, 50_000, 32), (12, 600_000, 32)] {
            let sizes = StreamWindowSizes {
                first: FIRST_STREAM_WINDOW,
                max: 1 << 30,
                round_trip: Duration::from_micros(micros),
                ..SIZES
            };
            let mut now = Instant::now();
            let mut window = StreamWindow::new(sizes, now);
            for _ in 0..1000 {
                let len = window.size / 4;
                now += Duration::from_micros((len / rate).into());
                assert!(window.receive(len));
                window.consume(len, sizes, now, |_| true);
            }
            assert_eq!(window.size, expected << 20);
        }
    }

    #[test]
    fn a_connection_window_shrinks_by_withholding_credit() {
        let mut window = ConnectionWindow::new(1 << 20);
        window.resize(1 << 16);
        assert!(window.receive(15 << 16) && window.take_update().is_none());
        assert!(window.receive(1 << 16) && !window.receive(1));
        assert_eq!(window.take_update(), Some(1 << 16));
        window.resize(1 << 20);
        assert_eq!(window.take_update(), Some(15 << 16));
    }

    #[test]
    fn grows_only_by_what_is_granted() {
        let mut window = StreamWindow::new(SIZES, Instant::now());
        run(&mut window, 0, 5, FAST / 2);
        assert_eq!((window.size, window.growth()), (1000, 0));
        run(&mut window, 4000, 5, FAST / 2);
        assert_eq!((window.size, window.growth()), (5000, 4000));
    }
}
