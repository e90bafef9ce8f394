//! Tells the tunnel's task which of its streams woke it, so that a turn never scans them all.

use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Wake, Waker};

use culvert_net::waker::{park, unpark};
use culvert_proto::h2::StreamId;

/// The streams that were woken since the last turn. Only one thread uses it; wakers must be `Sync`.
#[derive(Default)]
pub(super) struct ReadyList(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    /// A waker fires once for each time that it is left with a socket, which bounds this.
    streams: Vec<StreamId>,
    task: Option<Waker>,
}

impl ReadyList {
    /// A waker that puts `id` on the list.
    pub(super) fn waker(self: &Arc<Self>, id: StreamId) -> Waker {
        Arc::new(StreamWaker {
            id,
            list: self.clone(),
        })
        .into()
    }

    /// Puts `id` on the list.
    pub(super) fn wake_stream(&self, id: StreamId) {
        let mut inner = self.lock();
        inner.streams.push(id);
        unpark(&mut inner.task);
    }

    /// Asks for a turn.
    pub(super) fn wake_task(&self) {
        unpark(&mut self.lock().task);
    }

    /// Swaps the list with `empty`, and has the next wake-up go to the current task.
    pub(super) fn take(&self, empty: &mut Vec<StreamId>, cx: &Context<'_>) {
        let mut inner = self.lock();
        mem::swap(&mut inner.streams, empty);
        park(&mut inner.task, cx);
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct StreamWaker {
    id: StreamId,
    list: Arc<ReadyList>,
}

impl Wake for StreamWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.list.wake_stream(self.id);
    }
}
