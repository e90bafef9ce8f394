//! The open loop: calls arrive on one schedule, and go to whichever worker is free.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use tokio::sync::Notify;

use super::schedule::{Arrivals, Schedule};
use super::worker::{Call, Shared, Worker};
use crate::clock::{self, Alarm, Nanos, SECOND};

/// A generator that has fallen behind by more arrivals than this drops the oldest in one step.
const MAX_OVERDUE: u64 = 1000;

/// One thread's workers, as its dispatcher sees them.
pub(super) struct Pool {
    /// Oldest first, so that every open connection gets its share.
    idle: RefCell<VecDeque<Rc<Mailbox>>>,
    /// Workers that have not connected yet, and are called on only when no other is free.
    spare: RefCell<VecDeque<Rc<Mailbox>>>,
    closed: Cell<bool>,
}

/// Where a worker waits for its next call.
#[derive(Default)]
pub(super) struct Mailbox {
    due: Cell<Option<Nanos>>,
    called: Notify,
}

/// A thread's part of the arrivals: every `of`th, from the `index`th on.
#[derive(Clone, Copy)]
pub(super) struct Shard {
    pub(super) index: usize,
    pub(super) of: usize,
}

impl Pool {
    pub(super) fn new() -> Rc<Self> {
        Rc::new(Self {
            idle: RefCell::default(),
            spare: RefCell::default(),
            closed: Cell::new(false),
        })
    }

    pub(super) fn add_mailbox(&self, spare: bool) -> Rc<Mailbox> {
        let mailbox = Rc::<Mailbox>::default();
        let queue = if spare { &self.spare } else { &self.idle };
        queue.borrow_mut().push_back(mailbox.clone());
        mailbox
    }

    /// Makes the calls that come to `mailbox`, until the arrivals end.
    pub(super) async fn serve(&self, mailbox: Rc<Mailbox>, worker: &mut Worker) {
        let mut alarm = Alarm::default();
        for index in 0.. {
            mailbox.called.notified().await;
            let Some(due) = mailbox.due.take() else {
                return;
            };
            let start = clock::now();
            let call = Call {
                index,
                start,
                lateness: start.saturating_sub(due),
                ..Call::default()
            };
            worker.call(call, &mut alarm).await;
            if self.closed.get() {
                return;
            }
            self.idle.borrow_mut().push_back(mailbox.clone());
        }
    }

    /// Hands out arrivals as they fall due. One that finds no free worker is dropped.
    pub(super) async fn dispatch(
        &self,
        shared: &Shared,
        schedule: &Schedule,
        start: Nanos,
        shard: Shard,
    ) {
        let rate = schedule.rate.expect("the plan gives an open loop a rate");
        let poisson = schedule.pacing.arrivals == Arrivals::Poisson;
        let gap = shard.of as f64 * SECOND as f64 / rate;
        let total = if poisson {
            schedule.pacing.exactly
        } else {
            schedule.total()
        };
        let ours = |total: u64| {
            total
                .saturating_sub(shard.index as u64)
                .div_ceil(shard.of as u64)
        };
        let count = total.map_or(u64::MAX, |total| ours(total.max(1)));
        let end = start.saturating_add(schedule.time_limit().unwrap_or(Nanos::MAX));

        let (mut index, mut offset) = (0, gap * shard.index as f64 / shard.of as f64);
        while index < count {
            offset += match index {
                _ if poisson => -gap * (1.0 - rand::random::<f64>()).ln(),
                0 => 0.0,
                _ => gap,
            };
            let due = start.saturating_add(offset as Nanos);
            let now = clock::now();
            if due > now {
                shared.clock.sleep_until(due.min(end)).await;
            } else if self.idle.borrow().is_empty() {
                let overdue = (now.min(end).saturating_sub(due) as f64 / gap) as u64;
                let excess = overdue.saturating_sub(MAX_OVERDUE).min(count - index);
                if excess > 0 {
                    shared.recorder.record_dropped(excess);
                    index += excess;
                    offset += gap * (excess - 1) as f64;
                }
                // Replies may have come in while the generator was behind.
                tokio::task::yield_now().await;
                if excess > 0 && !shared.stop.is_stopped() {
                    continue;
                }
            }
            if due >= end || shared.stop.is_stopped() {
                break;
            }
            self.assign(shared, due);
            index += 1;
        }
        // The last arrival has its gap too, or the rate would read too high.
        let last_gap = if poisson { 0.0 } else { gap / shard.of as f64 };
        let close = match schedule.time_limit() {
            Some(_) => end,
            None => start.saturating_add((offset + last_gap) as Nanos),
        };
        shared.clock.sleep_until(close).await;
        self.closed.set(true);
        for mailbox in self.idle.take().into_iter().chain(self.spare.take()) {
            mailbox.called.notify_one();
        }
    }

    fn assign(&self, shared: &Shared, due: Nanos) {
        let idle = self.idle.borrow_mut().pop_front();
        match idle.or_else(|| self.spare.borrow_mut().pop_front()) {
            Some(mailbox) => {
                mailbox.due.set(Some(due));
                mailbox.called.notify_one();
            }
            None => shared.recorder.record_dropped(1),
        }
    }
}
