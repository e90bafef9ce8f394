//! A counter that many workers can raise for every request without waiting for each other.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use prometheus::core::{Atomic, GenericCounter, GenericCounterVec};

pub(crate) type ShardedCounter = GenericCounter<Shards>;
pub(crate) type ShardedCounterVec = GenericCounterVec<Shards>;

const SHARDS: usize = 32;

static THREADS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static SHARD: usize = THREADS.fetch_add(1, Relaxed) % SHARDS;
}

/// The value is their sum.
#[derive(Debug, Default)]
pub(crate) struct Shards([CacheLine; SHARDS]);

#[derive(Debug, Default)]
#[repr(align(64))]
struct CacheLine(AtomicU64);

impl Atomic for Shards {
    type T = u64;

    fn new(value: u64) -> Self {
        let shards = Self::default();
        shards.inc_by(value);
        shards
    }

    fn set(&self, value: u64) {
        self.inc_by(value.wrapping_sub(self.get()));
    }

    fn get(&self) -> u64 {
        let values = self.0.iter().map(|shard| shard.0.load(Relaxed));
        values.fold(0, u64::wrapping_add)
    }

    fn inc_by(&self, more: u64) {
        self.0[SHARD.with(|it| *it)].0.fetch_add(more, Relaxed);
    }

    fn dec_by(&self, less: u64) {
        self.inc_by(less.wrapping_neg());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_every_thread_even_with_more_threads_than_shards() {
        let counter = ShardedCounter::new("name", "help").unwrap();
        std::thread::scope(|scope| {
            for _ in 0..2 * SHARDS {
                scope.spawn(|| (0..1000).for_each(|_| counter.inc()));
            }
        });
        assert_eq!(counter.get(), 2000 * SHARDS as u64);
    }
}
