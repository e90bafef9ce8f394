//! Small requests on a schedule. Each is timed from when it was due, so a request that is stuck, or
//! that waits behind one that is, stays in the figures.

use std::net::TcpStream;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use super::ends::{Ends, call};
use crate::load::sample::Reading;

/// Requests that are `gap` apart.
#[derive(Clone, Copy)]
pub(super) struct Schedule {
    pub(super) start: Instant,
    pub(super) length: Duration,
    pub(super) gap: Duration,
}

pub(super) struct Probes(Arc<[Probe]>);

struct Probe {
    due: Instant,
    /// Set when it ends: the time of its answer, or `None` if it failed.
    answered: OnceLock<Option<Instant>>,
}

impl Probes {
    /// The connections take turns.
    pub(super) fn on_open(ends: &Ends, streams: Vec<Arc<TcpStream>>, schedule: Schedule) -> Self {
        let (probes, count) = (Self::new(schedule), streams.len());
        for (index, stream) in streams.into_iter().enumerate() {
            let probes = probes.0.clone();
            ends.spawn(move |shared| {
                for probe in probes.iter().skip(index).step_by(count) {
                    if shared.is_over() {
                        break;
                    }
                    probe.wait_until_due();
                    probe.end(call(&stream).is_ok());
                }
            });
        }
        probes
    }

    /// Each opens a connection of its own, which counts toward its time.
    pub(super) fn on_new(ends: &Ends, schedule: Schedule) -> Self {
        let probes = Self::new(schedule);
        let all = probes.0.clone();
        ends.spawn(move |shared| {
            for (index, probe) in all.iter().enumerate() {
                probe.wait_until_due();
                if shared.is_over() {
                    break;
                }
                let (all, shared) = (all.clone(), shared.clone());
                thread::spawn(move || all[index].end(shared.connect_and_call().is_ok()));
            }
        });
        probes
    }

    fn new(schedule: Schedule) -> Self {
        let count = schedule.length.div_duration_f64(schedule.gap).ceil() as u32;
        let probe = |index| Probe {
            due: schedule.start + schedule.gap * index,
            answered: OnceLock::new(),
        };
        Self((0..count).map(probe).collect())
    }

    pub(super) fn count(&self) -> usize {
        self.0.len()
    }

    pub(super) fn have_ended(&self) -> bool {
        self.0.iter().all(|probe| probe.answered.get().is_some())
    }

    /// When the answers so far came.
    pub(super) fn answers(&self) -> impl Iterator<Item = Instant> {
        self.0.iter().filter_map(Probe::answer)
    }

    /// The round trip that `percent` of all the requests stayed within. One with no answer has
    /// taken until `now` at least, so if the percentile depends on it, only a lower bound is known.
    pub(super) fn percentile(&self, percent: usize, now: Instant) -> Reading {
        let answers = Vec::from_iter(self.0.iter().map(|probe| (probe.due, probe.answer())));
        let if_answered_at = |end: Instant| {
            let time = |(due, answer): &(_, Option<_>)| answer.unwrap_or(end) - *due;
            let mut times = Vec::<Duration>::from_iter(answers.iter().map(time));
            times.sort_unstable();
            times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64()
        };
        let [least, most] = [now, now + Duration::from_secs(1 << 20)].map(if_answered_at);
        match least == most {
            true => Reading::Exactly(least),
            false => Reading::AtLeast(least),
        }
    }
}

impl Probe {
    fn wait_until_due(&self) {
        thread::sleep(self.due.saturating_duration_since(Instant::now()));
    }

    fn end(&self, is_answered: bool) {
        let _ = self.answered.set(is_answered.then(Instant::now));
    }

    fn answer(&self) -> Option<Instant> {
        *self.answered.get()?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_hangs_or_fails_stays_in_the_percentiles() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let probes = Probes::new(Schedule {
            start,
            length: 4 * second,
            gap: second,
        });
        for (probe, took) in probes.0.iter().zip([Some(1), None, Some(2)]) {
            let answered = took.map(|seconds| probe.due + second * seconds);
            probe.answered.set(answered).unwrap();
        }
        assert!(!probes.have_ended());
        assert_eq!((probes.count(), probes.answers().count()), (4, 2));
        let at = |percent, now| probes.percentile(percent, start + second * now);
        assert_eq!(at(50, 9), Reading::Exactly(2.0));
        assert_eq!(at(90, 9), Reading::AtLeast(8.0));
        // The last may yet be answered sooner than the third was.
        assert_eq!(at(50, 4), Reading::AtLeast(1.0));
    }
}
