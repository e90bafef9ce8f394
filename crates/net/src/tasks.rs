//! A group of local tasks that can be waited for, or ended at once.

use std::cell::RefCell;
use std::rc::Rc;

use futures_util::FutureExt;
use slab::Slab;
use tokio::task::{AbortHandle, spawn_local};
use tokio_util::task::TaskTracker;

/// Tasks of one thread. Unlike a `JoinSet`, it forgets each as it ends, and clones share it.
#[derive(Clone, Default)]
pub struct Tasks {
    running: Rc<RefCell<Slab<Option<AbortHandle>>>>,
    tracker: TaskTracker,
}

impl Tasks {
    /// Starts a task.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        let key = self.running.borrow_mut().insert(None);
        let entry = Entry(self.running.clone(), key);
        // An `async` block around `task` would hold room for it twice.
        let task = task.map(move |()| drop(entry));
        let handle = spawn_local(self.tracker.track_future(task)).abort_handle();
        // A runtime that is shutting down has dropped the task already.
        if let Some(slot) = self.running.borrow_mut().get_mut(key) {
            *slot = Some(handle);
        }
    }

    /// Has every task dropped before it runs again.
    pub fn abort(&self) {
        let running = self.running.borrow();
        let handles = Vec::from_iter(running.iter().filter_map(|(_, handle)| handle.clone()));
        drop(running);
        handles.iter().for_each(AbortHandle::abort);
    }

    /// Waits until there is no task.
    pub async fn close(&self) {
        self.tracker.close();
        self.tracker.wait().await;
    }

    /// Whether none is running.
    pub fn is_empty(&self) -> bool {
        self.tracker.is_empty()
    }

    /// Whether [`Self::close`] has been called.
    pub fn is_closed(&self) -> bool {
        self.tracker.is_closed()
    }
}

struct Entry(Rc<RefCell<Slab<Option<AbortHandle>>>>, usize);

impl Drop for Entry {
    fn drop(&mut self) {
        self.0.borrow_mut().remove(self.1);
    }
}
