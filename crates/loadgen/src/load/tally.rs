//! What is counted about one endpoint's calls, and of the whole run's what Fortio has no key for.

use std::borrow::Cow;
use std::collections::BTreeMap;

use culvert_results::{Figure, Histogram, SparseHistogram, Streams, Times, Timing, Timings};

use super::recorder::Sample;
use crate::client::{CallId, Outcome, StreamMarks};
use crate::clock::Nanos;

#[derive(Clone, Debug, Default)]
pub(super) struct Tally {
    pub(super) calls: u64,
    pub(super) failures: BTreeMap<Outcome, u64>,
    pub(super) streams: Streams,
    /// By [`Timing::index`]: the times of the calls that succeeded, and of those that failed.
    times: [[SparseHistogram; 2]; Timing::ALL.len()],
    /// The times so far of the streams that are open, of which a worker has at most one. They stay
    /// out of `times` until it is known whether they are those of a success.
    open: BTreeMap<CallId, Vec<(Timing, Nanos)>>,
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
        sample.moments(|timing, time| self.record(timing, sample, time));
        if let Some(stream) = &sample.stream
            && sample.reply.outcome.is_success()
        {
            self.count_stream(stream);
        }
    }

    fn count_stream(&mut self, stream: &StreamMarks) {
        self.streams.add(&Streams {
            output_tokens: stream.tokens().unwrap_or(0),
            input_tokens: stream.input_tokens.unwrap_or(0),
            without_usage: (stream.is_of_tokens && stream.output_tokens.is_none()).into(),
            cut: stream.is_cut.into(),
            ..Streams::default()
        });
    }

    /// Notes a time of a stream that is still open, in place of any earlier one of that kind.
    pub(super) fn record_open(&mut self, call: CallId, timing: Timing, time: Nanos) {
        let times = self.open.entry(call).or_default();
        times.retain(|it| it.0 != timing);
        times.push((timing, time));
    }

    /// Forgets those times, since the stream's sample has them.
    pub(super) fn close(&mut self, call: CallId) {
        self.open.remove(&call);
    }

    /// How many streams have been answered and have not ended.
    pub(super) fn open_streams(&self) -> u64 {
        self.open.len() as u64
    }

    fn open_times(&self, timing: Timing) -> impl Iterator<Item = Nanos> {
        let all = self.open.values().flatten();
        all.filter(move |it| it.0 == timing).map(|it| it.1)
    }

    pub(super) fn record_event(&mut self, gap: Option<Nanos>) {
        self.streams.events += 1;
        if let Some(gap) = gap {
            self.record_gap(gap);
        }
    }

    pub(super) fn record_gap(&mut self, gap: Nanos) {
        self.times[Timing::Gap.index()][0].record(gap);
    }

    pub(super) fn set_handshakes(&mut self, times: &SparseHistogram) {
        self.times[Timing::Handshake.index()][0].clone_from(times);
    }

    #[inline]
    fn record(&mut self, timing: Timing, sample: &Sample, nanos: u64) {
        self.times[timing.index()][usize::from(!sample.reply.outcome.is_success())].record(nanos);
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.calls += other.calls;
        self.streams.add(&other.streams);
        for (outcome, count) in &other.failures {
            *self.failures.entry(*outcome).or_default() += count;
        }
        let handshakes = std::mem::take(&mut self.times[Timing::Handshake.index()][0]);
        let theirs = other.times.as_flattened();
        for (ours, theirs) in self.times.as_flattened_mut().iter_mut().zip(theirs) {
            ours.merge(theirs);
        }
        // Each stretch has all the handshakes up to its end.
        let later = [&handshakes, &other.times[Timing::Handshake.index()][0]];
        self.set_handshakes(later[usize::from(later[1].count() > later[0].count())]);
    }

    pub(super) fn errors(&self) -> u64 {
        self.failures.values().sum()
    }

    /// The times of all calls, and if some of those failed, of the successes alone. A stream that
    /// is open has succeeded so far.
    pub(super) fn times(&self, timing: Timing) -> (Histogram, Option<Histogram>) {
        let [successes, failures] = &self.times[timing.index()];
        let mut successes = Cow::Borrowed(successes);
        self.open_times(timing)
            .for_each(|time| successes.to_mut().record(time));
        if failures.count() == 0 {
            return (successes.to_histogram(), None);
        }
        let mut all = failures.clone();
        all.merge(&successes);
        (all.to_histogram(), Some(successes.to_histogram()))
    }

    pub(super) fn export(&self, percentiles: &[f64]) -> Timings {
        let is_measured = |timing: &Timing| {
            self.times[timing.index()].iter().any(|it| it.count() > 0)
                || self.open_times(*timing).next().is_some()
        };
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
