//! The one ceiling that all tunnel buffers of a process count against.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// A ceiling on the bytes that tunnels hold for readers that have fallen behind.
///
/// Half of it may be promised to fast streams as larger windows. When the bytes really held pass
/// it, tunnels reset their most stalled streams.
#[derive(Debug)]
pub struct MemoryBudget {
    ceiling: usize,
    held: AtomicUsize,
    promised: AtomicUsize,
}

impl MemoryBudget {
    /// Makes a budget of `ceiling` bytes.
    pub fn new(ceiling: usize) -> Arc<Self> {
        Arc::new(Self {
            ceiling,
            held: AtomicUsize::new(0),
            promised: AtomicUsize::new(0),
        })
    }

    /// The bytes held now.
    pub fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    pub(crate) fn is_exceeded(&self) -> bool {
        self.held() > self.ceiling
    }

    pub(crate) fn hold(&self, bytes: usize) {
        self.held.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn release(&self, bytes: usize) {
        self.held.fetch_sub(bytes, Relaxed);
    }

    /// Sets `bytes` aside for a larger window, if there is room.
    pub(crate) fn promise(&self, bytes: usize) -> bool {
        let add = |promised| Some(promised + bytes).filter(|&sum| sum <= self.ceiling / 2);
        self.promised.fetch_update(Relaxed, Relaxed, add).is_ok()
    }

    /// Takes back what [`Self::promise`] set aside.
    pub(crate) fn withdraw(&self, bytes: usize) {
        self.promised.fetch_sub(bytes, Relaxed);
    }
}
