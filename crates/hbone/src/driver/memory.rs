//! Charges what a tunnel's state holds to the memory budget.

use std::sync::Arc;

use culvert_net::MemoryBudget;

use crate::state::WriteBuffer;

/// What one tunnel has taken from the budget. Dropping it gives that back.
pub(super) struct MemoryAccount {
    budget: Arc<MemoryBudget>,
    /// The size of all its write buffers.
    held: usize,
    /// What its streams' windows have grown by.
    reserved: usize,
}

impl MemoryAccount {
    pub(super) fn new(budget: Arc<MemoryBudget>) -> Self {
        Self {
            budget,
            held: 0,
            reserved: 0,
        }
    }

    /// Runs `change` on a buffer, and charges for the difference in its size. Every change to a
    /// buffer must go through this.
    pub(super) fn track<T>(
        &mut self,
        buffer: &mut WriteBuffer,
        change: impl FnOnce(&mut WriteBuffer) -> T,
    ) -> T {
        let before = buffer.size();
        let result = change(buffer);
        match buffer.size() {
            after if after > before => self.hold(after - before),
            after if after < before => self.release(before - after),
            _ => {}
        }
        result
    }

    pub(super) fn hold(&mut self, bytes: usize) {
        self.held += bytes;
        self.budget.hold(bytes);
    }

    fn release(&mut self, bytes: usize) {
        self.held -= bytes;
        self.budget.release(bytes);
    }

    /// Sets `bytes` aside for a larger window, if there is room.
    pub(super) fn reserve(&mut self, bytes: usize) -> bool {
        let has_room = self.budget.reserve(bytes);
        if has_room {
            self.reserved += bytes;
        }
        has_room
    }

    /// The same for a window that has been granted, with or without room.
    pub(super) fn reserve_granted(&mut self, bytes: usize) {
        self.budget.reserve_granted(bytes);
        self.reserved += bytes;
    }

    /// Gives back whatever is reserved beyond `bytes`.
    pub(super) fn shrink_reservation_to(&mut self, bytes: usize) {
        if bytes < self.reserved {
            self.budget.unreserve(self.reserved - bytes);
            self.reserved = bytes;
        }
    }
}

impl Drop for MemoryAccount {
    fn drop(&mut self) {
        self.release(self.held);
        self.shrink_reservation_to(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growth_stops_at_half_the_ceiling_until_another_gives_way() {
        let budget = MemoryBudget::new(8000);
        let [mut first, mut second] = [(); 2].map(|()| MemoryAccount::new(budget.clone()));
        assert!(first.reserve(4000) && !second.reserve(1));

        first.shrink_reservation_to(3000);
        assert!(second.reserve(1000) && !second.reserve(1));
        drop(first);
        assert!(second.reserve(3000) && !second.reserve(1));
    }

    #[test]
    fn a_granted_window_counts_even_without_room() {
        let budget = MemoryBudget::new(8000);
        let [mut first, mut second] = [(); 2].map(|()| MemoryAccount::new(budget.clone()));
        first.reserve_granted(5000);
        assert!(!second.reserve(1));
        drop(first);
        assert!(second.reserve(4000) && !second.reserve(1));
    }
}
