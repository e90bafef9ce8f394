//! Everything that is counted about the calls of a run, in constant memory.

use std::collections::BTreeMap;

use culvert_results::{Buckets, Figure, Histogram, Scale};

use super::goodput::Bound;
use super::recorder::{Batch, Drops, Sample};
use super::tally::Tally;
use crate::client::{Observation, Outcome};
use crate::clock::{self, Nanos};

/// Fortio's, in which the first bucket holds the calls that were more than 1 ms overdue.
const SLEEP_SCALE: Scale = Scale {
    offset: -0.001,
    resolution: 0.001,
};

#[derive(Clone, Debug)]
pub(super) struct Counters {
    /// Whether the calls had a schedule. If not, `schedule`, `wait` and `lateness` stay empty.
    pub(super) paced: bool,
    pub(super) service: Histogram,
    schedule: Histogram,
    pub(super) wait: Histogram,
    pub(super) lateness: Histogram,
    /// The service times of the calls that failed.
    pub(super) errors: Histogram,
    /// `None` until a call fails, which spares a clean run the work.
    successes: Option<Successes>,
    pub(super) sizes: Histogram,
    pub(super) head_sizes: Histogram,
    pub(super) sleeps: Buckets,
    pub(super) overdue_sleeps: u64,
    pub(super) outcomes: BTreeMap<Outcome, u64>,
    /// The other times of all calls together.
    pub(super) whole: Tally,
    /// For each endpoint of `-targets`.
    endpoints: Vec<Tally>,
    pub(super) dropped: Drops,
    pub(super) elapsed: Nanos,
    /// The part of that which was only a wait for the last streams.
    pub(super) drain: Nanos,
    /// The processor time of all threads.
    pub(super) cpu: Nanos,
    /// The busiest thread's processor time, without and with its time on the run queue.
    pub(super) busiest: Nanos,
    pub(super) busiest_or_starved: Nanos,
}

/// The times of the calls that succeeded.
#[derive(Clone, Debug)]
struct Successes {
    service: Histogram,
    schedule: Histogram,
}

impl Counters {
    pub(super) fn new(paced: bool, endpoints: usize) -> Self {
        Self {
            paced,
            service: Histogram::new(),
            schedule: Histogram::new(),
            wait: Histogram::new(),
            lateness: Histogram::new(),
            errors: Histogram::new(),
            successes: None,
            sizes: Histogram::new(),
            head_sizes: Histogram::new(),
            sleeps: Buckets::new(SLEEP_SCALE),
            overdue_sleeps: 0,
            outcomes: BTreeMap::new(),
            whole: Tally::default(),
            endpoints: vec![Tally::default(); endpoints],
            dropped: Drops::default(),
            elapsed: 0,
            drain: 0,
            cpu: 0,
            busiest: 0,
            busiest_or_starved: 0,
        }
    }

    pub(super) fn record(&mut self, sample: &Sample) {
        let (service, reply) = (sample.service, sample.reply);
        if !reply.outcome.is_success() {
            self.split_off_successes();
            self.errors.record(service);
        } else if let Some(successes) = &mut self.successes {
            successes.service.record(service);
            successes.schedule.record(sample.latency());
        }
        self.service.record(service);
        self.sizes.record(reply.size);
        self.head_sizes.record(reply.head_size.into());
        *self.outcomes.entry(reply.outcome).or_default() += 1;
        self.whole.record_moments(sample);
        if let Some(tally) = self.endpoints.get_mut(usize::from(sample.endpoint)) {
            tally.record_call(sample);
            tally.record_moments(sample);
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

    /// Records what the streams of `batch` have beside their samples.
    pub(super) fn record_streams(&mut self, batch: &Batch, goodput: &[Bound]) {
        let mut in_both = |endpoint: u16, record: &dyn Fn(&mut Tally)| {
            record(&mut self.whole);
            self.endpoints
                .get_mut(usize::from(endpoint))
                .into_iter()
                .for_each(record);
        };
        for observation in &batch.observations {
            match *observation {
                Observation::First {
                    endpoint,
                    call,
                    timing,
                    time,
                } => in_both(endpoint, &|tally| tally.record_open(call, timing, time)),
                Observation::Event { endpoint, gap } => {
                    in_both(endpoint, &|tally| tally.record_event(gap))
                }
                Observation::Silence { endpoint, gap } => {
                    in_both(endpoint, &|tally| tally.record_gap(gap))
                }
                Observation::Handshake(_) => {}
            }
        }
        for sample in &batch.samples {
            in_both(sample.endpoint, &|tally| tally.close(sample.call()));
            // A refusal that was expected is a success, but has served nobody.
            let has_event = sample.stream.as_ref().is_some_and(|it| it.events > 0);
            if has_event
                && sample.reply.outcome.is_success()
                && goodput.iter().all(|bound| sample.keeps(bound))
            {
                in_both(sample.endpoint, &|tally| tally.streams.good_calls += 1);
            }
        }
    }

    fn split_off_successes(&mut self) -> &mut Successes {
        let schedule = if self.paced {
            &self.schedule
        } else {
            &self.service
        };
        self.successes.get_or_insert_with(|| Successes {
            service: self.service.clone(),
            schedule: schedule.clone(),
        })
    }

    /// Adds a later stretch of the same run.
    pub(super) fn merge(&mut self, other: &Self) {
        let successes = self.split_off_successes();
        successes.service.merge(other.successes(Figure::Service));
        successes.schedule.merge(other.successes(Figure::Schedule));
        self.service.merge(&other.service);
        self.schedule.merge(&other.schedule);
        self.wait.merge(&other.wait);
        self.lateness.merge(&other.lateness);
        self.errors.merge(&other.errors);
        self.sizes.merge(&other.sizes);
        self.head_sizes.merge(&other.head_sizes);
        self.sleeps.merge(&other.sleeps);
        self.overdue_sleeps += other.overdue_sleeps;
        for (outcome, count) in &other.outcomes {
            *self.outcomes.entry(*outcome).or_default() += count;
        }
        self.whole.merge(&other.whole);
        for (ours, theirs) in self.endpoints.iter_mut().zip(&other.endpoints) {
            ours.merge(theirs);
        }
        self.dropped.add(other.dropped);
        self.elapsed += other.elapsed;
        self.drain += other.drain;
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

    /// One figure, for every call.
    pub(super) fn all(&self, figure: Figure) -> &Histogram {
        match figure {
            Figure::Schedule => self.schedule(),
            Figure::Service => &self.service,
        }
    }

    /// One figure, for the calls that succeeded.
    pub(super) fn successes(&self, figure: Figure) -> &Histogram {
        match (&self.successes, figure) {
            (None, _) => self.all(figure),
            (Some(successes), Figure::Schedule) => &successes.schedule,
            (Some(successes), Figure::Service) => &successes.service,
        }
    }

    pub(super) fn calls(&self) -> u64 {
        self.service.count()
    }

    /// That of one endpoint, or of the whole run.
    pub(super) fn tally(&self, endpoint: Option<usize>) -> &Tally {
        endpoint.map_or(&self.whole, |number| &self.endpoints[number])
    }

    /// Those of one endpoint, or of the whole run. Streams that are open count as calls, or the
    /// first failure among endless streams would be all of them.
    pub(super) fn calls_and_errors(&self, endpoint: Option<usize>) -> (u64, u64) {
        let (ended, errors) = match endpoint.map(|number| &self.endpoints[number]) {
            Some(tally) => (tally.calls, tally.errors()),
            None => (self.calls(), self.errors.count()),
        };
        (ended + self.tally(endpoint).open_streams(), errors)
    }

    /// The time that rates are taken over, apart from Fortio's.
    pub(super) fn load_time(&self) -> Nanos {
        (self.elapsed - self.drain).max(1)
    }

    /// Calls per second of all the time, as Fortio has it.
    pub(super) fn rate(&self) -> f64 {
        self.calls() as f64 / clock::seconds(self.elapsed.max(1))
    }

    /// The share of the calls, from 0 to 1, whose outcome passes `test`.
    pub(super) fn share(&self, test: impl Fn(Outcome) -> bool) -> f64 {
        let matching = self.outcomes.iter().filter(|(outcome, _)| test(**outcome));
        let (calls, _) = self.calls_and_errors(None);
        matching.map(|(_, count)| count).sum::<u64>() as f64 / calls.max(1) as f64
    }

    /// The share of the calls that were due, from 0 to 1, that were never sent.
    pub(super) fn dropped_share(&self) -> f64 {
        let (dropped, (calls, _)) = (self.dropped.calls, self.calls_and_errors(None));
        dropped as f64 / calls.saturating_add(dropped).max(1) as f64
    }
}

#[cfg(test)]
mod tests {
    use culvert_results::Timing;

    use super::*;
    use crate::client::{CallId, Cause, StreamMarks};

    #[test]
    fn an_open_stream_counts_once_and_as_a_success_only_until_it_fails() {
        let first = |worker, time| Observation::First {
            endpoint: 0,
            call: CallId { worker, index: 0 },
            timing: Timing::FirstEvent,
            time,
        };
        let mut counters = Counters::new(false, 1);
        let opened = Batch {
            observations: vec![first(0, 10), first(1, 20), first(1, 900)],
            ..Batch::default()
        };
        counters.record_streams(&opened, &[]);
        let (all, successes) = counters.whole.times(Timing::FirstEvent);
        assert_eq!(
            (all.count(), all.max(), successes.is_none()),
            (2, 900, true)
        );

        let marks = StreamMarks {
            first: Some(10),
            ..StreamMarks::default()
        };
        let failed = Batch {
            samples: vec![Sample {
                end: 30,
                service: 30,
                stream: Some(Box::new(marks)),
                ..Sample::of(Outcome::Failed(Cause::ErrorEvent))
            }],
            ..Batch::default()
        };
        counters.record(&failed.samples[0]);
        counters.record_streams(&failed, &[]);
        for endpoint in [None, Some(0)] {
            let (all, successes) = counters.tally(endpoint).times(Timing::FirstEvent);
            assert_eq!((all.count(), successes.unwrap().mean()), (2, 900.0));
            assert_eq!(counters.calls_and_errors(endpoint), (2, 1));
        }
    }
}
