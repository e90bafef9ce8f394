//! What a run has measured, before it becomes a result.

use std::time::Duration;

use culvert_results::{RunResult, StartTime, Threshold, TimelineRecorder, Verdict};

use super::Plan;
use super::counters::Counters;
use super::schedule::Schedule;
use super::stop::Reason;
use super::thread::Connections;
use crate::clock::{self, Nanos};

/// A run that has ended.
pub(super) struct Finished {
    pub(super) result: RunResult,
    /// What the text report shows and the result does not hold.
    pub(super) counters: Counters,
    pub(super) connections: Connections,
    pub(super) warm_up_calls: u64,
}

/// The measured part of a run: one rate, or all of its steps.
pub(super) struct Measured {
    pub(super) schedule: Schedule,
    pub(super) counters: Counters,
    pub(super) verdict: Verdict,
    pub(super) thresholds: Vec<Threshold>,
    pub(super) history: RunHistory,
    /// What ended it before its time.
    pub(super) cut: Option<Reason>,
}

/// When a measurement began, and how it has gone since.
#[derive(Clone)]
pub(super) struct RunHistory {
    pub(super) start_time: StartTime,
    pub(super) start: Nanos,
    /// Unlike the time in [`Counters`], this includes the pauses between steps.
    pub(super) length: Nanos,
    pub(super) timeline: TimelineRecorder,
}

impl RunHistory {
    pub(super) fn new(now: StartTime, start: Nanos, plan: &Plan, schedule: &Schedule) -> Self {
        // Whole seconds read best, but would leave a short, fast run with too few points.
        let short = schedule
            .time_limit()
            .is_some_and(|limit| limit < 10 * clock::SECOND);
        let fine = short && plan.rates.first().is_none_or(|rate| rate >= 100.0);
        let mut start_time = now;
        start_time.timestamp += Duration::from_nanos(start.saturating_sub(clock::now()));
        Self {
            start_time,
            start,
            length: 0,
            timeline: TimelineRecorder::new(Duration::from_millis(if fine { 250 } else { 1000 })),
        }
    }
}
