//! A run over time, in a bounded number of intervals.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::histogram::Histogram;
use crate::packed::Packed;

/// Enough for a chart. Beyond it neighbours are joined, so memory and file size have a bound.
const MAX_INTERVALS: u64 = 128;

/// A run cut into intervals. A call belongs to the interval in which it ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Timeline {
    /// In order of time. All but the last have the same length; that one ends with the run.
    pub intervals: Vec<Interval>,
}

/// What happened in one part of a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Interval {
    /// Nanoseconds from the start of the run.
    pub offset: u64,
    /// Nanoseconds.
    pub length: u64,
    /// Calls that ended, failed ones included.
    pub calls: u64,
    /// Calls that failed.
    pub errors: u64,
    /// Calls that were due and never sent.
    pub dropped: u64,
    /// Service times, in nanoseconds.
    pub service: Packed,
    /// Latencies from the schedule, in nanoseconds. Absent at maximum speed, where they equal
    /// the service times.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schedule: Option<Packed>,
}

impl Interval {
    /// Latencies from the schedule, in nanoseconds.
    pub fn schedule_or_service(&self) -> &Packed {
        self.schedule.as_ref().unwrap_or(&self.service)
    }

    fn end(&self) -> u64 {
        self.offset.saturating_add(self.length)
    }

    fn absorb(&mut self, other: &Self) {
        let join = |ours: &Packed, theirs: &Packed| {
            let mut sum = ours.unpack();
            sum.merge(&theirs.unpack());
            sum.pack()
        };
        if self.schedule.is_some() || other.schedule.is_some() {
            let schedule = join(self.schedule_or_service(), other.schedule_or_service());
            self.schedule = Some(schedule);
        }
        self.service = join(&self.service, &other.service);
        self.calls = self.calls.saturating_add(other.calls);
        self.errors = self.errors.saturating_add(other.errors);
        self.dropped = self.dropped.saturating_add(other.dropped);
    }
}

impl Timeline {
    /// Whether there are no intervals, as in Fortio's files.
    pub fn is_empty(&self) -> bool {
        self.intervals.is_empty()
    }

    /// Joins the timelines of runs, each given with its start after the earliest one's.
    ///
    /// No call is lost. An interval moves whole, to where its middle falls.
    pub fn merge<'a>(parts: impl IntoIterator<Item = (Duration, &'a Self)>) -> Self {
        let (mut all, mut width) = (Vec::new(), 1);
        for (delay, timeline) in parts {
            // Not the last interval's length: groups of that width would hold now one interval
            // and now two, and a steady rate would seem to swing.
            width = width.max(timeline.intervals.first().map_or(0, |first| first.length));
            all.extend(timeline.intervals.iter().map(|interval| Interval {
                offset: interval.offset.saturating_add(nanos(delay)),
                ..interval.clone()
            }));
        }
        let end = all.iter().map(Interval::end).max().unwrap_or(0);

        while end / width > MAX_INTERVALS {
            width *= 2;
        }
        Self::regroup(all, width, end)
    }

    fn regroup(intervals: Vec<Interval>, width: u64, end: u64) -> Self {
        let mut groups = BTreeMap::<u64, Interval>::new();
        for interval in intervals {
            // A long last interval must not skip a group.
            let middle = interval
                .offset
                .saturating_add(interval.length.min(width) / 2);
            let offset = middle / width * width;
            if let Some(group) = groups.get_mut(&offset) {
                group.absorb(&interval);
                continue;
            }
            let group = Interval {
                offset,
                length: width,
                ..interval
            };
            groups.insert(offset, group);
        }
        if let Some(last) = groups.values_mut().next_back() {
            last.length = end.saturating_sub(last.offset);
        }
        Self {
            intervals: groups.into_values().collect(),
        }
    }
}

/// Builds a [`Timeline`] from calls that arrive in order of their end.
#[derive(Clone, Debug)]
pub struct TimelineRecorder {
    closed: Vec<Interval>,
    width: u64,
    /// The open interval's start, and its counts below.
    offset: u64,
    service: Histogram,
    schedule: Histogram,
    errors: u64,
    dropped: u64,
}

impl TimelineRecorder {
    /// Starts with intervals of `width`, which doubles whenever there are too many.
    pub fn new(width: Duration) -> Self {
        Self {
            closed: Vec::new(),
            width: nanos(width).max(1),
            offset: 0,
            service: Histogram::new(),
            schedule: Histogram::new(),
            errors: 0,
            dropped: 0,
        }
    }

    /// Adds a call that ended `at` nanoseconds into the run. A run gives `schedule` for all of
    /// its calls or for none.
    #[inline]
    pub fn record(&mut self, at: u64, service: u64, schedule: Option<u64>, failed: bool) {
        self.advance(at);
        self.service.record(service);
        if let Some(schedule) = schedule {
            self.schedule.record(schedule);
        }
        self.errors += u64::from(failed);
    }

    /// Adds calls that were given up `at` nanoseconds into the run.
    pub fn record_dropped(&mut self, at: u64, count: u64) {
        self.advance(at);
        self.dropped = self.dropped.saturating_add(count);
    }

    /// Brings the past intervals into their saved form, so that saving a copy costs little however
    /// often that is done.
    pub fn compress(&mut self) {
        for interval in &mut self.closed {
            interval.service.compress();
            interval.schedule.iter_mut().for_each(Packed::compress);
        }
    }

    /// Ends the timeline `elapsed` after its start.
    pub fn finish(mut self, elapsed: Duration) -> Timeline {
        let end = nanos(elapsed).max(self.offset + 1);
        self.advance(end - 1);
        self.close(end - self.offset);
        // A schedule's last calls are due at the very end. Alone in a sliver, they would read as
        // an absurd rate.
        if let [.., previous, last] = self.closed.as_mut_slice()
            && last.length < previous.length / 2
        {
            previous.absorb(last);
            previous.length += last.length;
            self.closed.pop();
        }
        Timeline {
            intervals: self.closed,
        }
    }

    #[inline]
    fn advance(&mut self, to: u64) {
        while to >= self.offset + self.width {
            self.close(self.width);
            if self.closed.len() as u64 == MAX_INTERVALS {
                self.width *= 2;
                let closed = std::mem::take(&mut self.closed);
                self.closed = Timeline::regroup(closed, self.width, self.offset).intervals;
            }
        }
    }

    fn close(&mut self, length: u64) {
        self.closed.push(Interval {
            offset: self.offset,
            length,
            calls: self.service.count(),
            errors: std::mem::take(&mut self.errors),
            dropped: std::mem::take(&mut self.dropped),
            service: self.service.pack(),
            schedule: (self.schedule.count() > 0).then(|| self.schedule.pack()),
        });
        self.service.clear();
        self.schedule.clear();
        self.offset += length;
    }
}

fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}
