//! Saving the result so far every few seconds, so that a run that is killed leaves one.

use std::io;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{Builder, Scope};

use culvert_results::{RunResult, Search, Step};

use super::counters::Counters;
use super::measurement::Measured;
use super::plan::Rates;
use super::recording::Recording;
use super::thread::Connections;
use super::{Outputs, Plan, result};
use crate::clock::{self, Nanos, SECOND};

const PERIOD: Nanos = 3 * SECOND;
/// Saving takes at most one part in this many of a core, however large the result.
const PAUSE_FACTOR: Nanos = 10;

/// What a run had measured before its current rate.
#[derive(Clone, Copy, Default)]
pub(super) struct Earlier<'a> {
    pub(super) steps: &'a [Step],
    /// Those of all the steps, unless they are the trials of a search.
    pub(super) counters: Option<&'a Counters>,
    pub(super) search: Option<&'a Search>,
}

struct Snapshot {
    current: Measured,
    steps: Vec<Step>,
    counters: Option<Counters>,
    search: Option<Search>,
}

/// The collector's end of the thread that saves, which ends when this is dropped.
pub(super) struct Checkpoints {
    snapshots: Sender<Snapshot>,
    /// After each save, the processor time that it took. There is never more than one under way.
    costs: Receiver<Nanos>,
    is_saving: bool,
    last: Option<Nanos>,
    period: Nanos,
}

impl Checkpoints {
    /// `None` if no output is a file.
    pub(super) fn start<'scope>(
        scope: &'scope Scope<'scope, '_>,
        plan: &'scope Plan,
        outputs: &'scope Outputs,
    ) -> io::Result<Option<Self>> {
        if !outputs.takes_checkpoints() {
            return Ok(None);
        }
        let ((snapshots, received), (report, costs)) = (channel::<Snapshot>(), channel());
        Builder::new()
            .name("checkpoints".into())
            .spawn_scoped(scope, move || {
                let mut has_warned = false;
                for snapshot in received {
                    let before = clock::thread_cpu();
                    if let Err(error) = outputs.checkpoint(&snapshot.into_result(plan))
                        && !std::mem::replace(&mut has_warned, true)
                    {
                        log!(
                            Warning,
                            "Cannot save the result so far, and the run goes on: {error}"
                        );
                    }
                    let _ = report.send(clock::thread_cpu() - before);
                }
            })?;
        Ok(Some(Self {
            snapshots,
            costs,
            is_saving: false,
            last: None,
            period: PERIOD,
        }))
    }

    /// Saves the run if that is due.
    pub(super) fn offer(
        &mut self,
        now: Nanos,
        recording: &mut Recording<'_>,
        earlier: Earlier<'_>,
    ) {
        if let Ok(cost) = self.costs.try_recv() {
            (self.is_saving, self.period) = (false, PERIOD.max(PAUSE_FACTOR * cost));
        }
        let due = *self.last.get_or_insert(recording.start) + self.period;
        if self.is_saving || now < due {
            return;
        }
        (self.is_saving, self.last) = (true, Some(now));
        let _ = self.snapshots.send(Snapshot {
            current: recording.snapshot(),
            steps: earlier.steps.to_vec(),
            counters: earlier.counters.cloned(),
            search: earlier.search.cloned(),
        });
    }
}

impl Snapshot {
    fn into_result(self, plan: &Plan) -> RunResult {
        let (mut current, mut steps) = (self.current, self.steps);
        current.thresholds = plan.judge().check_all(&current.counters, &current.verdict);
        if !matches!(plan.rates, Rates::One(_)) {
            steps.push(result::step(plan, &current));
        }
        if let Some(earlier) = &self.counters {
            current.counters.merge(earlier);
            if let Some(step) = steps.iter().find(|step| !step.verdict.valid) {
                current.verdict = step.verdict.clone();
            }
        }
        RunResult {
            search: self.search,
            ..result::build(plan, current, steps, &Connections::default())
        }
    }
}
