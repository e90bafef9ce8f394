//! Counts that each worker keeps for itself, so that workers never write to the same memory.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

/// A `T` for each thread that has asked for one.
#[derive(Default)]
pub(super) struct PerWorker<T>(Mutex<Vec<(ThreadId, Arc<T>)>>);

impl<T: Default> PerWorker<T> {
    /// The calling thread's part, which no other thread may write to.
    pub(super) fn own(&self) -> Arc<T> {
        let (mut parts, this) = (self.parts(), thread::current().id());
        if let Some((_, part)) = parts.iter().find(|(worker, _)| *worker == this) {
            return part.clone();
        }
        let part = Arc::<T>::default();
        parts.push((this, part.clone()));
        part
    }

    pub(super) fn for_each(&self, mut read: impl FnMut(&T)) {
        self.parts().iter().for_each(|(_, part)| read(part));
    }

    /// Whether any thread still has what [`Self::own`] gave it.
    pub(super) fn is_held(&self) -> bool {
        (self.parts().iter()).any(|(_, part)| Arc::strong_count(part) > 1)
    }

    fn parts(&self) -> MutexGuard<'_, Vec<(ThreadId, Arc<T>)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A count with one writer, which therefore needs no locked instruction.
#[derive(Default)]
pub(super) struct WorkerCounter(AtomicU64);

impl WorkerCounter {
    pub(super) fn add(&self, more: u64) {
        self.0.store(self.get().saturating_add(more), Relaxed);
    }

    pub(super) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}
