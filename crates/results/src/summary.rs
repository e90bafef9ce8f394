//! What the reports, comparisons and exports all say about a run.

use std::collections::HashSet;

use crate::{HistogramData, Interval, Packed, RunResult};

/// One of the two views of a call's latency.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Figure {
    /// From the moment that the call was due. It includes any wait behind a slow call.
    Schedule,
    /// From the moment that the call was sent: what Fortio reports.
    Service,
}

impl Figure {
    /// The truest figure that all of `results` have. Runs are never compared on different ones.
    pub fn shared_by<'a>(results: impl IntoIterator<Item = &'a RunResult>) -> Self {
        let scheduled = |result: &RunResult| {
            result.schedule_histogram.is_some() && result.requested_qps != "max"
        };
        if results.into_iter().all(scheduled) {
            Self::Schedule
        } else {
            Self::Service
        }
    }

    /// This figure in `result`. Without a schedule, both are the service time.
    pub fn of(self, result: &RunResult) -> &HistogramData {
        match (self, &result.schedule_histogram) {
            (Self::Schedule, Some(schedule)) if schedule.count > 0 => schedule,
            _ => &result.duration_histogram,
        }
    }

    /// Its name, for a heading.
    pub fn name(self) -> &'static str {
        match self {
            Self::Schedule => "Latency from the schedule",
            Self::Service => "Service time",
        }
    }
}

impl RunResult {
    /// The share of calls that failed, from 0 to 1; NaN if there were none.
    pub fn error_share(&self) -> f64 {
        self.errors() as f64 / self.calls() as f64
    }

    /// `text` without the `user:password@` of the target, which Fortio's files keep in their URL
    /// and in the labels made from it.
    pub(crate) fn redacted(&self, text: &str) -> String {
        let target = self.target();
        let after_scheme = target.split_once("://").map_or(target, |(_, rest)| rest);
        let authority = after_scheme
            .split(['/', '?', '#'])
            .next()
            .unwrap_or_default();
        match authority.rfind('@') {
            Some(at) => text.replace(&authority[..=at], ""),
            None => text.to_owned(),
        }
    }

    /// What to call the run: its labels, or failing those its target.
    pub(crate) fn title(&self) -> String {
        const LONGEST: usize = 100;
        let names = [self.labels.trim(), self.target(), &self.id];
        let name = self.redacted(
            names
                .into_iter()
                .find(|name| !name.is_empty())
                .unwrap_or("Unnamed run"),
        );
        match name.char_indices().nth(LONGEST) {
            Some((end, _)) => format!("{}…", &name[..end]),
            None => name,
        }
    }
}

/// The runs' titles, numbered if any two are the same.
pub(crate) fn distinct_titles(results: &[RunResult]) -> Vec<String> {
    let titles: Vec<String> = results.iter().map(RunResult::title).collect();
    if titles.iter().collect::<HashSet<_>>().len() == titles.len() {
        return titles;
    }
    (1..)
        .zip(titles)
        .map(|(number, title)| format!("{number}. {title}"))
        .collect()
}

impl Interval {
    pub(crate) fn latencies(&self, figure: Figure) -> &Packed {
        match figure {
            Figure::Schedule => self.schedule_or_service(),
            Figure::Service => &self.service,
        }
    }
}
