//! How a thread's samples reach the collector.

use std::sync::mpsc::Sender;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use culvert_results::Timing;

use super::goodput::Bound;
use super::messages::{Event, ThreadUsage};
use crate::client::{CallId, Observation, Reply, StreamMarks};
use crate::clock::Nanos;

/// Small enough to be still in the processor's cache when the collector reads it.
const BATCH: usize = 2048;
/// If the collector is held up, as by an access log on a full pipe, the workers wait here.
const LIMIT: usize = 32 * BATCH;

/// One call.
#[derive(Clone, Debug)]
pub(super) struct Sample {
    pub(super) end: Nanos,
    /// How long after it was due even a perfect generator would have had a worker free for it.
    pub(super) wait: Nanos,
    /// How much later than that it was sent.
    pub(super) lateness: Nanos,
    pub(super) service: Nanos,
    /// Fortio's sleep: the time from the previous reply until this call was due.
    pub(super) sleep: Option<i64>,
    pub(super) worker: usize,
    pub(super) index: u64,
    pub(super) reply: Reply,
    /// Its position among those of `-targets`.
    pub(super) endpoint: u16,
    /// For HTTP: when the reply began, or when the call failed without one.
    pub(super) first_byte: Option<Nanos>,
    pub(super) stream: Option<Box<StreamMarks>>,
}

impl Sample {
    pub(super) fn call(&self) -> CallId {
        CallId {
            worker: self.worker,
            index: self.index,
        }
    }

    /// From when the call was due to its end.
    pub(super) fn latency(&self) -> Nanos {
        self.wait + self.lateness + self.service
    }

    /// Gives `take` each time that it has beside those of the whole call.
    #[inline]
    pub(super) fn moments(&self, mut take: impl FnMut(Timing, Nanos)) {
        if let Some(first_byte) = self.first_byte {
            take(Timing::FirstByte, self.since_due(first_byte));
        }
        let Some(stream) = &self.stream else { return };
        let is_success = self.reply.outcome.is_success();
        // A call that failed before its first event had waited at least that long for it.
        if let Some(first) = stream.first.or((!is_success).then_some(self.end)) {
            take(Timing::FirstEvent, self.since_due(first));
        }
        if let Some(time) = stream.per_token().filter(|_| is_success) {
            take(Timing::PerToken, time);
        }
    }

    /// A stream of one token has no time per token, and so keeps any bound on it.
    pub(super) fn keeps(&self, bound: &Bound) -> bool {
        let Some(stream) = &self.stream else {
            return false;
        };
        let measured = match bound.timing {
            Timing::FirstEvent => stream.first.map(|first| self.since_due(first)),
            Timing::PerToken => stream.tokens().map(|_| stream.per_token().unwrap_or(0)),
            _ => (!stream.is_cut).then(|| self.latency()),
        };
        measured.is_some_and(|measured| measured <= bound.limit)
    }

    /// From when the call was due to an `instant` within it.
    pub(super) fn since_due(&self, instant: Nanos) -> Nanos {
        self.latency()
            .saturating_sub(self.end.saturating_sub(instant))
    }

    #[cfg(test)]
    pub(super) fn of(outcome: crate::client::Outcome) -> Self {
        Self {
            end: 0,
            wait: 0,
            lateness: 0,
            service: 0,
            sleep: None,
            worker: 0,
            index: 0,
            reply: outcome.into(),
            endpoint: 0,
            first_byte: None,
            stream: None,
        }
    }
}

/// Calls that were due and never sent.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Drops {
    pub(super) calls: u64,
    /// Those that a worker gave up at the end of the run for the generator's lateness, more than
    /// for slow replies.
    pub(super) late: u64,
    /// The greatest such lateness, which no sample shows.
    pub(super) lateness: Nanos,
}

impl Drops {
    pub(super) fn add(&mut self, other: Self) {
        self.calls = self.calls.saturating_add(other.calls);
        self.late = self.late.saturating_add(other.late);
        self.lateness = self.lateness.max(other.lateness);
    }
}

#[derive(Default)]
pub(super) struct Batch {
    pub(super) samples: Vec<Sample>,
    pub(super) observations: Vec<Observation>,
    /// What each thread had used of its schedule when it last said so.
    pub(super) usages: Vec<ThreadUsage>,
    pub(super) dropped: Drops,
}

impl Batch {
    fn len(&self) -> usize {
        self.samples.len() + self.observations.len()
    }
}

/// Written by one thread, and emptied by the collector.
pub(super) struct Recorder {
    batch: Mutex<Batch>,
    emptied: Condvar,
    collector: Sender<Event>,
}

impl Recorder {
    pub(super) fn new(collector: Sender<Event>) -> Self {
        Self {
            batch: Mutex::default(),
            emptied: Condvar::new(),
            collector,
        }
    }

    #[inline]
    pub(super) fn record(&self, sample: Sample) {
        let mut batch = self.batch.lock().unwrap_or_else(PoisonError::into_inner);
        batch.samples.push(sample);
        self.hand_over(batch);
    }

    pub(super) fn observe(&self, observation: Observation) {
        let mut batch = self.batch.lock().unwrap_or_else(PoisonError::into_inner);
        batch.observations.push(observation);
        self.hand_over(batch);
    }

    /// Calls the collector for a batch that is full, and waits for it if that is overdue.
    #[inline]
    fn hand_over(&self, batch: MutexGuard<'_, Batch>) {
        match batch.len() {
            BATCH => {
                drop(batch);
                let _ = self.collector.send(Event::Samples);
            }
            LIMIT.. => drop(self.emptied.wait_while(batch, |batch| batch.len() > 0)),
            _ => {}
        }
    }

    pub(super) fn set_usage(&self, usage: ThreadUsage) {
        self.batch
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .usages = vec![usage];
    }

    pub(super) fn record_dropped(&self, count: u64) {
        self.record_overdue(count, 0, 0);
    }

    /// Drops `count` calls, of which the first had been delayed as a [`Sample`] would say.
    pub(super) fn record_overdue(&self, count: u64, wait: Nanos, lateness: Nanos) {
        let (late, lateness) = if lateness > wait {
            (count, lateness)
        } else {
            (0, 0)
        };
        let mut batch = self.batch.lock().unwrap_or_else(PoisonError::into_inner);
        batch.dropped.add(Drops {
            calls: count,
            late,
            lateness,
        });
    }

    /// Moves everything to the end of `all`.
    pub(super) fn empty_into(&self, all: &mut Batch) {
        let mut batch = self.batch.lock().unwrap_or_else(PoisonError::into_inner);
        if batch.len() >= LIMIT {
            self.emptied.notify_one();
        }
        all.samples.append(&mut batch.samples);
        all.observations.append(&mut batch.observations);
        all.usages.extend(&batch.usages);
        all.dropped.add(std::mem::take(&mut batch.dropped));
    }
}
