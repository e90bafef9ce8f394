//! The one ceiling that all buffers of a process count against.

use std::sync::Arc;

use crate::Quota;

/// A ceiling on the bytes held for readers that have fallen behind, or one holder's share of it.
///
/// Half of it may be reserved for fast streams as larger windows. As it fills, windows shrink. Close
/// to it, connections that have stalled are reset. Past it, so is any that needs a larger buffer.
#[derive(Debug)]
pub struct MemoryBudget {
    held: Quota,
    reserved: Quota,
}

impl MemoryBudget {
    /// What [`Self::window`] gives while there is no pressure.
    pub const FULL_WINDOW: usize = 256 * 1024;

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

    /// Whether so little is left that those who hold some should take in no more.
    pub fn is_full(&self) -> bool {
        self.held.room() < self.held() as i64 / 9
    }

    /// The most that one more flow should come to hold for its reader.
    ///
    /// It falls to a quarter when a quarter is held of what is not reserved, and again at half. That
    /// is early, because what is already on its way has to fit too.
    pub fn window(&self) -> usize {
        self.window_at(1)
    }

    /// Like [`Self::window`], for flows that have `current`. Raising it makes them all hold more, so
    /// that goes one step at a time, and only with room to spare.
    pub fn window_after(&self, current: usize) -> usize {
        match self.window() {
            window if window <= current => window,
            _ => self.window_at(2).clamp(current, 4 * current),
        }
    }

    /// The window if `factor` times as much were held.
    fn window_at(&self, factor: i64) -> usize {
        let held = self.held() as i64;
        let (held, free) = (factor * held, self.unreserved_room() - (factor - 1) * held);
        let full = Self::FULL_WINDOW;
        match free {
            _ if free >= (3 * held).max(4 * full as i64) => full,
            _ if free >= held.max(full as i64) => full / 4,
            _ => full / 16,
        }
    }

    fn unreserved_room(&self) -> i64 {
        self.held.room() - self.reserved.held() as i64
    }

    /// Counts `bytes` as held.
    pub fn hold(&self, bytes: usize) {
        self.held.take(bytes);
    }

    /// Takes back what [`Self::hold`] counted.
    pub fn release(&self, bytes: usize) {
        self.held.give_back(bytes);
    }

    /// Sets `bytes` aside for a larger window, if that leaves as much free as is held.
    pub fn reserve(&self, bytes: usize) -> bool {
        self.unreserved_room() >= (self.held() + bytes) as i64 && self.reserved.try_take(bytes)
    }

    /// Sets `bytes` aside for a window that has been granted, with or without room.
    pub fn reserve_granted(&self, bytes: usize) {
        self.reserved.take(bytes);
    }

    /// Takes back what [`Self::reserve`] set aside.
    pub fn unreserve(&self, bytes: usize) {
        self.reserved.give_back(bytes);
    }
}
