//! A limit on requests at once, with the most urgent served first.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use culvert_identity::SpiffeId;
use tokio::sync::oneshot;

/// Later variants go first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Priority {
    Renewal,
    Prefetch,
    Waiting,
}

#[derive(Clone)]
pub(super) struct Queue(Arc<Mutex<State>>);

struct State {
    free: usize,
    /// In order of arrival. There is one at most for each identity on the node.
    waiters: Vec<Waiter>,
}

struct Waiter {
    id: SpiffeId,
    priority: Priority,
    turn: oneshot::Sender<Permit>,
}

/// Leave to make a request. Dropping it lets the next one go.
pub(super) struct Permit(Queue);

impl Queue {
    pub(super) fn new(at_once: usize) -> Self {
        Self(Arc::new(Mutex::new(State {
            free: at_once,
            waiters: Vec::new(),
        })))
    }

    /// Joins the queue. Dropping the receiver leaves it.
    pub(super) fn join(&self, id: &SpiffeId, priority: Priority) -> oneshot::Receiver<Permit> {
        let (turn, permit) = oneshot::channel();
        let id = id.clone();
        self.lock().waiters.push(Waiter { id, priority, turn });
        self.advance();
        permit
    }

    pub(super) fn raise(&self, id: &SpiffeId, priority: Priority) {
        for waiter in &mut self.lock().waiters {
            if waiter.id == *id {
                waiter.priority = waiter.priority.max(priority);
            }
        }
    }

    fn advance(&self) {
        let mut state = self.lock();
        state.waiters.retain(|waiter| !waiter.turn.is_closed());
        // Of equal maxima the last is chosen, which here is the first to have come.
        let waiters = state.waiters.iter().enumerate().rev();
        let next = waiters.max_by_key(|(_, waiter)| waiter.priority);
        let Some((index, _)) = next.filter(|_| state.free > 0) else {
            return;
        };
        state.free -= 1;
        let waiter = state.waiters.remove(index);
        // A slot that is not taken is dropped, which needs the lock.
        drop(state);
        let _ = waiter.turn.send(Permit(self.clone()));
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.lock().free += 1;
        self.0.advance();
    }
}

#[cfg(test)]
mod tests {
    use super::Priority::*;
    use super::*;

    #[test]
    fn serves_by_priority_then_by_arrival() {
        let id = |name: &str| SpiffeId::new("td", "ns", name).unwrap();
        let queue = Queue::new(1);
        let mut permit = queue.join(&id("first"), Renewal).try_recv().unwrap();
        let mut waiting = Vec::from(
            [
                ("renewal", Renewal),
                ("prefetch", Prefetch),
                ("raised", Prefetch),
                ("waiting", Waiting),
                ("left", Waiting),
            ]
            .map(|(name, priority)| (name, queue.join(&id(name), priority))),
        );
        waiting.pop();
        queue.raise(&id("raised"), Waiting);
        queue.raise(&id("waiting"), Prefetch);
        for expected in ["raised", "waiting", "prefetch", "renewal"] {
            assert!(waiting.iter_mut().all(|(_, turn)| turn.try_recv().is_err()));
            drop(permit);
            let turn = waiting.iter_mut().find(|(name, _)| *name == expected);
            permit = turn.unwrap().1.try_recv().expect(expected);
        }
    }
}
