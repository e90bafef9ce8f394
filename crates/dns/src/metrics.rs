//! Counts of queries, by who asked for what.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use culvert_mesh::WorkloadMetadata;
use tokio::time::Instant;

use crate::message::{Query, Transport};

/// The upper bounds of [`Counts::forwarded_by_duration`] in seconds, as ztunnel's.
pub const DURATION_BUCKETS: [f64; 6] = [0.0005, 0.001, 0.01, 0.1, 1.0, 5.0];

const MAX_LABEL_SETS: usize = 4096;
/// A full table forgets the label sets that have been idle for this long.
const EXPIRY: Duration = Duration::from_secs(10 * 60);

/// What queries are counted by.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Labels {
    /// The mnemonic of the type, or nothing for one that has none.
    pub query_type: &'static str,
    /// How the query came.
    pub transport: Transport,
    /// The pod that asked, if it is known and the table has room.
    pub source: Option<WorkloadMetadata>,
}

impl Labels {
    pub(crate) fn new(query: &Query<'_>, source: Option<WorkloadMetadata>) -> Self {
        let mnemonic = query.kind().and_then(|kind| kind.to_mnemonic_str());
        Self {
            query_type: mnemonic.unwrap_or_default(),
            transport: query.transport,
            source,
        }
    }
}

/// The totals of one label set.
#[derive(Debug, Clone, Copy, Default)]
pub struct Counts {
    /// Queries received.
    pub requests: u64,
    /// Queries sent upstream.
    pub forwarded: u64,
    /// Forwarded queries that no server replied to.
    pub forward_failures: u64,
    /// Those that have ended, by the first of [`DURATION_BUCKETS`] that they fit. The last fit none.
    pub forwarded_by_duration: [u64; DURATION_BUCKETS.len() + 1],
    /// The time that they took.
    pub forward_time: Duration,
}

impl Counts {
    /// Adds the totals of `other`.
    pub fn add(&mut self, other: &Self) {
        self.requests += other.requests;
        self.forwarded += other.forwarded;
        self.forward_failures += other.forward_failures;
        self.forward_time += other.forward_time;
        for (sum, count) in (self.forwarded_by_duration.iter_mut()).zip(other.forwarded_by_duration)
        {
            *sum += count;
        }
    }

    pub(crate) fn observe(&mut self, took: Duration, has_failed: bool) {
        let bucket = DURATION_BUCKETS.partition_point(|&bound| bound < took.as_secs_f64());
        self.forwarded_by_duration[bucket] += 1;
        self.forward_time += took;
        self.forward_failures += u64::from(has_failed);
    }
}

#[derive(Default)]
pub(crate) struct Table(Mutex<Series>);

#[derive(Default)]
struct Series {
    all: HashMap<Labels, (Counts, Instant)>,
    swept: Option<Instant>,
}

impl Table {
    pub(crate) fn update(&self, labels: &Labels, change: impl FnOnce(&mut Counts)) {
        let (Series { all, swept }, now) = (&mut *self.lock(), Instant::now());
        let mut labels = labels.clone();
        if all.len() >= MAX_LABEL_SETS && !all.contains_key(&labels) {
            if swept.is_none_or(|at| now - at > EXPIRY / 10) {
                *swept = Some(now);
                all.retain(|_, (_, used)| now - *used < EXPIRY);
            }
            labels.source.take_if(|_| all.len() >= MAX_LABEL_SETS);
        }
        let (counts, used) = all.entry(labels).or_insert((Counts::default(), now));
        *used = now;
        change(counts);
    }

    pub(crate) fn snapshot(&self) -> Vec<(Labels, Counts)> {
        Vec::from_iter((self.lock().all.iter()).map(|(labels, it)| (labels.clone(), it.0)))
    }

    fn lock(&self) -> MutexGuard<'_, Series> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
