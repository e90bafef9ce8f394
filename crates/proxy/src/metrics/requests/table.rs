//! Which label sets have a series, and for how long.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use culvert_mesh::Registry;

use super::histogram::{Counts, Totals};
use super::labels::{self, Outcome, Status};
use crate::metrics::per_worker::PerWorker;
use crate::metrics::series::{IdentityCounts, Labels, PeerLabels};

/// Callers choose their baggage and applications their statuses, so either could make label sets
/// without end.
pub(super) const MAX_LABEL_SETS: usize = 6000;

/// A caller gets another label set while it holds less than this part of those that are free, which
/// is 1,000 when it is alone. A destination gets one while it holds fewer than are free.
const CALLER_SHARE: usize = 5;

/// Past this, an idle series expires even if the mesh still lists all that it names. Until then it
/// stays, since Prometheus sees no increase in the request that makes a series anew.
const CROWDED: usize = MAX_LABEL_SETS / 3;

/// The process's request series.
#[derive(Default)]
pub(in crate::metrics) struct RequestCounters {
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    series: HashMap<Arc<str>, Series>,
    by_caller: IdentityCounts,
    by_destination: IdentityCounts,
}

struct Series {
    labels: Labels,
    workers: PerWorker<Counts>,
    /// Sweeps since a connection last held it.
    idle: u64,
}

/// Where this worker counts the requests of one label set.
pub(super) struct Handle {
    pub(super) counts: Arc<Counts>,
    /// Whether the table had no room for all of its labels.
    pub(super) is_overflow: bool,
}

impl RequestCounters {
    /// Finds or makes the series. It does not expire while the handle lives.
    ///
    /// Past the caller's share, the source is unknown. Past the destination's, both sides are, and
    /// only the class of the status is kept. Totals stay right either way.
    pub(super) fn handle(&self, labels: &Labels, outcome: Outcome) -> Handle {
        let exact = self.find(labels, outcome, Status::Exact, |table| {
            let held = table.by_caller.of(labels.source.principal.as_ref());
            held * CALLER_SHARE < table.free() && table.has_room_at(&labels.destination)
        });
        let is_overflow = exact.is_none();
        let without_caller = || {
            let labels = Labels {
                source: PeerLabels::default(),
                ..labels.clone()
            };
            let has_room = |table: &Table| table.has_room_at(&labels.destination);
            self.find(&labels, outcome, Status::Exact, has_room)
        };
        let unknown = || self.find(&labels.unknown(), outcome, Status::Class, |_| true);
        let counts = exact.or_else(without_caller).or_else(unknown);
        Handle {
            counts: counts.expect("unknown labels always have room"),
            is_overflow,
        }
    }

    fn find(
        &self,
        labels: &Labels,
        outcome: Outcome,
        status: Status,
        has_room: impl FnOnce(&Table) -> bool,
    ) -> Option<Arc<Counts>> {
        let text = labels::print(labels, outcome, status);
        let mut table = self.table();
        if let Some(series) = table.series.get_mut(&*text) {
            return Some(series.of_this_worker());
        }
        has_room(&table).then(|| table.insert(text.into(), labels))
    }

    /// Forgets the series that no connection has held for more than `max_idle` sweeps, if they name
    /// what has left `mesh` or the table is crowded.
    pub(in crate::metrics) fn sweep(&self, mesh: &Registry, max_idle: u64) {
        let table = &mut *self.table();
        let mut excess = table.series.len().saturating_sub(CROWDED);
        table.series.retain(|_, series| {
            let is_held = series.workers.is_held();
            series.idle = if is_held { 0 } else { series.idle + 1 };
            let labels = &series.labels;
            if series.idle <= max_idle || (excess == 0 && !labels.name_unlisted(mesh)) {
                return true;
            }
            excess = excess.saturating_sub(1);
            table.by_caller.remove(labels.source.principal.as_ref());
            (table.by_destination).remove(labels.destination.principal.as_ref());
            false
        });
    }

    /// Every series as it is now, under the text of its labels.
    pub(super) fn totals(&self) -> Vec<(Arc<str>, Totals)> {
        let read = |(text, series): (&Arc<str>, &Series)| {
            let mut totals = Totals::default();
            series.workers.for_each(|counts| counts.add_to(&mut totals));
            (text.clone(), totals)
        };
        self.table().series.iter().map(read).collect()
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Table {
    fn free(&self) -> usize {
        MAX_LABEL_SETS.saturating_sub(self.series.len())
    }

    fn has_room_at(&self, destination: &PeerLabels) -> bool {
        self.by_destination.of(destination.principal.as_ref()) < self.free()
    }

    fn insert(&mut self, text: Arc<str>, labels: &Labels) -> Arc<Counts> {
        self.by_caller.add(labels.source.principal.as_ref());
        (self.by_destination).add(labels.destination.principal.as_ref());
        let series = self.series.entry(text).or_insert(Series {
            labels: labels.clone(),
            workers: PerWorker::default(),
            idle: 0,
        });
        series.of_this_worker()
    }
}

impl Series {
    fn of_this_worker(&mut self) -> Arc<Counts> {
        self.idle = 0;
        self.workers.own()
    }
}
