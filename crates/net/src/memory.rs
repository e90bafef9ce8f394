//! The one ceiling that all buffers of a process count against.

use std::sync::Arc;

use crate::Quota;

/// A ceiling on the bytes held for readers that have fallen behind, or one holder's share of it.
///
/// Half of it may be reserved for fast streams as larger windows. Close to it, connections that have
/// stalled are reset. Past it, so is any connection that needs a buffer.
#[derive(Debug)]
pub struct MemoryBudget {
    held: Quota,
    reserved: Quota,
}

impl MemoryBudget {
    /// Makes a budget of `ceiling` bytes.
    pub fn new(ceiling: usize) -> Arc<Self> {
        Arc::new(Self {
            held: Quota::new(ceiling),
            reserved: Quota::new(ceiling / 2),
        })
    }

    /// Makes a [share](Quota::share) of this budget.
    pub fn share(&self) -> Arc<Self> {
        Arc::new(Self {
            held: self.held.share(usize::MAX),
            reserved: self.reserved.share(usize::MAX),
        })
    }

    /// The bytes held now.
    pub fn held(&self) -> usize {
        self.held.held()
    }

    /// The count of bytes held, and its cap.
    pub fn quota(&self) -> &Quota {
        &self.held
    }

    /// Whether more is held than may be.
    pub fn is_exceeded(&self) -> bool {
        self.held.room() < 0
    }

    /// Whether so little is left that stalled connections should make way for those that move.
    pub fn is_tight(&self) -> bool {
        self.held.room() < self.held() as i64 / 4
    }

    /// Counts `bytes` as held.
    pub fn hold(&self, bytes: usize) {
        self.held.take(bytes);
    }

    /// Takes back what [`Self::hold`] counted.
    pub fn release(&self, bytes: usize) {
        self.held.give_back(bytes);
    }

    /// Sets `bytes` aside for a larger window, if there is room.
    pub fn reserve(&self, bytes: usize) -> bool {
        self.reserved.try_take(bytes)
    }

    /// Takes back what [`Self::reserve`] set aside.
    pub fn unreserve(&self, bytes: usize) {
        self.reserved.give_back(bytes);
    }
}
