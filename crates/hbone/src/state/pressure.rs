//! How a tunnel has given way to memory pressure.

use std::time::{Duration, Instant};

use culvert_codec::codec;
use culvert_net::MemoryBudget;

/// Windows rise by a step at most this often, so that the effect of each is seen before the next.
const RAISE_INTERVAL: Duration = Duration::from_secs(1);

/// The longest that the peer is left unread. Within it, a flow either moves or counts as stopped.
/// It is half of the time that ztunnel gives a ping.
const MAX_PAUSE: Duration = Duration::from_secs(10);

/// How often a paused tunnel asks whether others have freed memory.
const PAUSE_CHECK: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub(crate) struct PressureState {
    /// The window that streams start with.
    pub(crate) window: usize,
    window_changed: Instant,
    /// Since when there has been no room for another batch from the peer.
    full_since: Option<Instant>,
    /// When a paused tunnel looks again.
    pub(crate) check_at: Option<Instant>,
}

impl PressureState {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            window: MemoryBudget::FULL_WINDOW,
            window_changed: now,
            full_since: None,
            check_at: None,
        }
    }

    /// Moves to `window` if it is time to, and returns whether it did.
    pub(crate) fn resize(&mut self, window: usize, now: Instant) -> bool {
        let is_due = window < self.window
            || (window > self.window && now >= self.window_changed + RAISE_INTERVAL);
        if is_due {
            (self.window, self.window_changed) = (window, now);
        }
        is_due
    }

    /// Notes whether memory is full, and returns whether the peer is to be left unread.
    pub(crate) fn pause(&mut self, is_full: bool, now: Instant) -> bool {
        self.full_since = is_full.then(|| self.full_since.unwrap_or(now));
        let is_paused = self.full_since.is_some_and(|since| now < since + MAX_PAUSE);
        self.check_at = is_paused.then(|| now + PAUSE_CHECK);
        is_paused
    }
}

codec! {
    struct PressureState { window, window_changed, full_since, check_at } check |it| {
        (1..=MemoryBudget::FULL_WINDOW).contains(&it.window)
    }
}
