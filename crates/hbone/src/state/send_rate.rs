//! Sizes batches, and the socket's queue, from the rate at which the socket sends.
//!
//! Nothing can overtake what has been written to the socket. So it is given only what it sends in a
//! short *target* time, and the rest waits in the [scheduler](super::scheduler).
//!
//! On a busy machine the thread may come back later than that, and find the link idle. As in Linux's
//! byte queue limits, the socket is then given a *reserve*, which grows until that stops.

use std::time::{Duration, Instant};

use culvert_proto::buffer::BATCH;
use culvert_sys::TcpInfo;

/// The target on a short path. The socket holds between one and two targets' worth, which must last
/// until the thread next gets to it.
const MIN_TARGET: Duration = Duration::from_millis(2);

/// On a long path, the target is the round trip divided by this.
const TARGETS_PER_RTT: u32 = 5;

/// A batch of this size spends 1.5% of the link on the heads of its frame and its record.
const MIN_BUDGET: usize = 2 * 1024;

/// The socket is refilled before it has less than this. TCP sends two segments at a time, and with
/// less than one more left, Linux takes the sender for the limit. BBR then never lowers its rate.
const MIN_UNSENT: usize = 3 * SEGMENT;

/// The payload of a packet on Ethernet.
const SEGMENT: usize = 1460;

/// The largest reserve, in budgets.
const MAX_RESERVE: usize = 32;

/// The time in which a reserve that is not needed falls by about two thirds.
const RESERVE_DECAY: Duration = Duration::from_secs(1);

/// The budget until something is known of the link: about TCP's initial window.
const FIRST_BUDGET: usize = 16 * 1024;

/// Linux's default limit on a whole send buffer.
const MAX_BUDGET: usize = 4 << 20;

/// How often a tunnel that sends whole batches asks the kernel, and the time in which half of an
/// old measurement is forgotten.
const INTERVAL: Duration = Duration::from_millis(20);

/// After this long with next to nothing sent, the link may have become another.
const IDLE: Duration = Duration::from_secs(1);

pub(crate) struct SendRate {
    /// The bytes that the socket sends in the target time.
    budget: usize,
    target: Duration,
    /// What the socket holds beyond the budget.
    reserve: usize,
    /// The socket's `TCP_NOTSENT_LOWAT`, or zero if that has not been set.
    low_water: usize,
    /// The socket has enough to send. No stream is read until it reports room.
    pub(crate) is_backlogged: bool,
    /// Whether streams have been kept waiting for that since the last sample.
    pub(crate) has_waited: bool,

    sampled_at: Option<Instant>,
    /// Written since then.
    unsampled: usize,
    period: Option<Period>,
}

/// A time over which the rate is measured.
struct Period {
    start: Instant,
    unsent_at_start: usize,
    /// Written since the start, up to the last sample.
    written: usize,
}

impl SendRate {
    pub(crate) fn new() -> Self {
        Self {
            budget: FIRST_BUDGET,
            target: MIN_TARGET,
            reserve: 0,
            low_water: 0,
            is_backlogged: false,
            has_waited: false,
            sampled_at: None,
            unsampled: 0,
            period: None,
        }
    }

    /// The size of the next batch.
    pub(crate) fn batch(&mut self, now: Instant) -> usize {
        if self.budget > FIRST_BUDGET && self.since_sample(now) >= IDLE {
            self.budget = FIRST_BUDGET;
        }
        self.budget.min(BATCH)
    }

    /// Whether a whole batch leaves so quickly that nothing waits long behind it.
    pub(crate) fn is_fast(&self) -> bool {
        scale(self.budget, MIN_TARGET, self.target) >= BATCH
    }

    pub(crate) fn note_written(&mut self, len: usize) {
        self.unsampled += len;
    }

    pub(crate) fn is_sample_due(&self, now: Instant) -> bool {
        match self.unsampled {
            len if len >= self.budget && self.budget < BATCH => true,
            len => len >= FIRST_BUDGET && self.since_sample(now) >= INTERVAL,
        }
    }

    /// Takes in the socket's state just after a write of `last_write` bytes. Returns its new
    /// low-water mark, if that is worth a system call.
    pub(crate) fn sample(
        &mut self,
        info: &TcpInfo,
        last_write: usize,
        now: Instant,
    ) -> Option<usize> {
        self.target = MIN_TARGET.max(info.min_rtt / TARGETS_PER_RTT);
        self.measure(info.unsent, last_write, now);
        self.resize_reserve(info, last_write, now);
        (self.sampled_at, self.unsampled, self.has_waited) = (Some(now), 0, false);

        // Linux reports room once less than half of the mark is unsent.
        let wanted = 2 * (self.budget.max(MIN_UNSENT) + self.reserve);
        let is_stale = wanted.abs_diff(self.low_water) > self.low_water / 4;
        if is_stale {
            self.low_water = wanted;
        }
        self.is_backlogged = info.unsent >= self.low_water / 2;
        is_stale.then_some(wanted)
    }

    fn measure(&mut self, unsent: usize, last_write: usize, now: Instant) {
        if let Some(period) = &mut self.period {
            period.written += self.unsampled;
            let sent = (period.unsent_at_start + period.written).saturating_sub(unsent);
            let elapsed = now.saturating_duration_since(period.start);
            let measured = scale(sent, self.target, elapsed.max(self.target));
            // If the socket ran dry, the link may carry more than this, but not less.
            let ran_dry = period.unsent_at_start == 0 || unsent <= last_write;
            if ran_dry {
                self.budget = self.budget.max(measured).min(MAX_BUDGET);
            }
            if elapsed < self.target {
                return;
            }
            if !ran_dry {
                let total = elapsed + INTERVAL;
                let average = scale(self.budget, INTERVAL, total) + scale(measured, elapsed, total);
                self.budget = average.clamp(MIN_BUDGET, MAX_BUDGET);
            }
        }
        self.period = Some(Period {
            start: now,
            unsent_at_start: unsent,
            written: 0,
        });
    }

    fn resize_reserve(&mut self, info: &TcpInfo, last_write: usize, now: Instant) {
        let age = self.since_sample(now).saturating_add(RESERVE_DECAY);
        self.reserve = scale(self.reserve, RESERVE_DECAY, age);

        // What was left of earlier writes, and what fills the path. One ACK may have been delayed.
        let left = (info.unsent + info.unacked as usize * SEGMENT).saturating_sub(last_write);
        let needed = scale(self.budget, info.min_rtt, self.target) + 2 * SEGMENT;
        if self.has_waited && info.unsent <= last_write && left <= needed {
            let most = (MAX_RESERVE * self.budget).min(MAX_BUDGET);
            self.reserve = (2 * self.reserve + self.budget).min(most);
        }
    }

    fn since_sample(&self, now: Instant) -> Duration {
        (self.sampled_at).map_or(Duration::MAX, |at| now.saturating_duration_since(at))
    }
}

/// What comes to `bytes` in `from`, in `to`.
pub(super) fn scale(bytes: usize, to: Duration, from: Duration) -> usize {
    (bytes as f64 * to.div_duration_f64(from)) as usize
}
