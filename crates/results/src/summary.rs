//! What the reports, comparisons and exports all say about a run.

use std::collections::HashSet;

use crate::{Figure, HistogramData, Interval, Packed, RunResult};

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

    /// This figure for the calls of `result` that succeeded, unless the file does not tell.
    pub fn of_successes(self, result: &RunResult) -> Option<&HistogramData> {
        let saved = match self {
            Self::Schedule => &result.success_schedule_histogram,
            Self::Service => &result.success_duration_histogram,
        };
        let all = || (result.errors() == 0).then(|| self.of(result));
        saved.as_ref().or_else(all)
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

    /// What to call the run: its labels, or failing those its target.
    pub(crate) fn title(&self) -> String {
        const LONGEST: usize = 100;
        let names = [self.labels.trim(), self.target(), &self.id];
        let name = names.into_iter().find(|name| !name.is_empty());
        let name = name.unwrap_or("Unnamed run");
        match name.char_indices().nth(LONGEST) {
            Some((end, _)) => format!("{}…", &name[..end]),
            None => name.to_owned(),
        }
    }
}

/// The runs' titles, with their methods if those differ, and numbered if any two are the same.
pub(crate) fn distinct_titles(results: &[RunResult]) -> Vec<String> {
    let has_one_method = results.iter().all(|it| it.method() == results[0].method());
    let titles = Vec::from_iter(results.iter().map(|it| {
        match has_one_method || !it.labels.is_empty() {
            true => it.title(),
            false => format!("{} {}", it.method(), it.title())
                .trim_start()
                .to_owned(),
        }
    }));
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
