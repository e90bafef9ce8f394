//! What is counted about one endpoint's calls, and of the whole run's what Fortio has no key for.

use std::collections::BTreeMap;

use culvert_results::{Figure, Histogram, SparseHistogram, Times, Timing, Timings};

use super::recorder::Sample;
use crate::client::Outcome;

#[derive(Clone, Debug, Default)]
pub(super) struct Tally {
    pub(super) calls: u64,
    pub(super) failures: BTreeMap<Outcome, u64>,
    /// By [`Timing::index`]: the times of the calls that succeeded, and of those that failed.
    times: [[SparseHistogram; 2]; Timing::ALL.len()],
}

impl Tally {
    /// Records what the whole run's [`Counters`](super::counters::Counters) hold in another form.
    #[inline]
    pub(super) fn record_call(&mut self, sample: &Sample) {
        self.calls += 1;
        let outcome = sample.reply.outcome;
        if !outcome.is_success() {
            *self.failures.entry(outcome).or_default() += 1;
        }
        self.record(Timing::Call(Figure::Schedule), sample, sample.latency());
        self.record(Timing::Call(Figure::Service), sample, sample.service);
    }

    /// Records the moments within a call.
    #[inline]
    pub(super) fn record_moments(&mut self, sample: &Sample) {
        if let Some(first_byte) = sample.first_byte {
            self.record(Timing::FirstByte, sample, sample.since_due(first_byte));
        }
    }

    #[inline]
    fn record(&mut self, timing: Timing, sample: &Sample, nanos: u64) {
        self.times[timing.index()][usize::from(!sample.reply.outcome.is_success())].record(nanos);
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.calls += other.calls;
        for (outcome, count) in &other.failures {
            *self.failures.entry(*outcome).or_default() += count;
        }
        let theirs = other.times.as_flattened();
        for (ours, theirs) in self.times.as_flattened_mut().iter_mut().zip(theirs) {
            ours.merge(theirs);
        }
    }

    pub(super) fn errors(&self) -> u64 {
        self.failures.values().sum()
    }

    /// The times of all calls, and if some of those failed, of the successes alone.
    pub(super) fn times(&self, timing: Timing) -> (Histogram, Option<Histogram>) {
        let [successes, failures] = &self.times[timing.index()];
        if failures.count() == 0 {
            return (successes.to_histogram(), None);
        }
        let mut all = successes.clone();
        all.merge(failures);
        (all.to_histogram(), Some(successes.to_histogram()))
    }

    pub(super) fn export(&self, percentiles: &[f64]) -> Timings {
        let is_measured =
            |timing: &Timing| self.times[timing.index()].iter().any(|it| it.count() > 0);
        let export = |timing| {
            let (all, successes) = self.times(timing);
            (timing, Times::new(&all, successes.as_ref(), percentiles))
        };
        Timing::ALL
            .into_iter()
            .filter(is_measured)
            .map(export)
            .collect()
    }
}
