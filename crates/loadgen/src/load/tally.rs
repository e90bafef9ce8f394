//! Everything that is counted about the calls of a run, in constant memory.

use std::collections::BTreeMap;

use culvert_results::{Buckets, Histogram, Scale};

use super::ledger::Sample;
use crate::client::Outcome;
use crate::clock::{self, Nanos};

/// Fortio's, in which the first bucket holds the calls that were more than 1 ms overdue.
const SLEEP_SCALE: Scale = Scale {
    offset: -0.001,
    resolution: 0.001,
};

#[derive(Clone, Debug)]
pub(super) struct Tally {
    /// Whether the calls had a schedule. If not, `schedule`, `wait` and `lateness` stay empty.
    pub(super) paced: bool,
    pub(super) service: Histogram,
    schedule: Histogram,
    pub(super) wait: Histogram,
    pub(super) lateness: Histogram,
    /// The service times of the calls that failed.
    pub(super) errors: Histogram,
    pub(super) fastest_success: Option<Nanos>,
    pub(super) sizes: Histogram,
    pub(super) head_sizes: Histogram,
    pub(super) sleeps: Buckets,
    pub(super) overdue_sleeps: u64,
    pub(super) outcomes: BTreeMap<Outcome, u64>,
    pub(super) dropped: u64,
    pub(super) elapsed: Nanos,
    /// The processor time of all threads.
    pub(super) cpu: Nanos,
    /// The busiest thread's processor time, without and with its time on the run queue.
    pub(super) busiest: Nanos,
    pub(super) busiest_or_starved: Nanos,
}

impl Tally {
    pub(super) fn new(paced: bool) -> Self {
        Self {
            paced,
            service: Histogram::new(),
            schedule: Histogram::new(),
            wait: Histogram::new(),
            lateness: Histogram::new(),
            errors: Histogram::new(),
            fastest_success: None,
            sizes: Histogram::new(),
            head_sizes: Histogram::new(),
            sleeps: Buckets::new(SLEEP_SCALE),
            overdue_sleeps: 0,
            outcomes: BTreeMap::new(),
            dropped: 0,
            elapsed: 0,
            cpu: 0,
            busiest: 0,
            busiest_or_starved: 0,
        }
    }

    pub(super) fn record(&mut self, sample: &Sample) {
        let (service, reply) = (sample.service, sample.reply);
        self.service.record(service);
        self.sizes.record(reply.size);
        self.head_sizes.record(reply.head_size.into());
        *self.outcomes.entry(reply.outcome).or_default() += 1;
        if reply.outcome.is_success() {
            self.fastest_success = Some(self.fastest_success.map_or(service, |f| f.min(service)));
        } else {
            self.errors.record(service);
        }
        if self.paced {
            self.schedule.record(sample.latency());
            self.wait.record(sample.wait);
            self.lateness.record(sample.lateness);
        }
        if let Some(sleep) = sample.sleep.map(|sleep| sleep as f64 / 1e9) {
            self.sleeps.record(sleep);
            self.overdue_sleeps += u64::from(sleep <= SLEEP_SCALE.offset);
        }
    }

    /// Adds a later stretch of the same run.
    pub(super) fn merge(&mut self, other: &Self) {
        self.service.merge(&other.service);
        self.schedule.merge(&other.schedule);
        self.wait.merge(&other.wait);
        self.lateness.merge(&other.lateness);
        self.errors.merge(&other.errors);
        self.fastest_success = self
            .fastest_success
            .into_iter()
            .chain(other.fastest_success)
            .min();
        self.sizes.merge(&other.sizes);
        self.head_sizes.merge(&other.head_sizes);
        self.sleeps.merge(&other.sleeps);
        self.overdue_sleeps += other.overdue_sleeps;
        for (outcome, count) in &other.outcomes {
            *self.outcomes.entry(*outcome).or_default() += count;
        }
        self.dropped = self.dropped.saturating_add(other.dropped);
        self.elapsed += other.elapsed;
        self.cpu += other.cpu;
        self.busiest += other.busiest;
        self.busiest_or_starved += other.busiest_or_starved;
    }

    /// Latency from the schedule. At maximum speed a call is due when it is sent.
    pub(super) fn schedule(&self) -> &Histogram {
        if self.paced {
            &self.schedule
        } else {
            &self.service
        }
    }

    pub(super) fn calls(&self) -> u64 {
        self.service.count()
    }

    /// Calls per second.
    pub(super) fn rate(&self) -> f64 {
        self.calls() as f64 / clock::seconds(self.elapsed.max(1))
    }

    /// The share of the calls, from 0 to 1, whose outcome passes `test`.
    pub(super) fn share(&self, test: impl Fn(Outcome) -> bool) -> f64 {
        let matching = self.outcomes.iter().filter(|(outcome, _)| test(**outcome));
        matching.map(|(_, count)| count).sum::<u64>() as f64 / self.calls().max(1) as f64
    }

    /// The share of the calls that were due, from 0 to 1, that were never sent.
    pub(super) fn dropped_share(&self) -> f64 {
        self.dropped as f64 / self.calls().saturating_add(self.dropped).max(1) as f64
    }
}
