//! Work that is too long for the control thread.
//!
//! One thread does all of it. The allocator gives each thread a heap of its own, so on several,
//! a new mesh could not reuse the memory of the one that it replaces.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{LazyLock, mpsc};
use std::thread;
use std::time::Duration;

use tokio::sync::oneshot;

/// It still leaves a tenth of a busy core, so that a flood cannot put off its own denial.
const NICENESS: i32 = 10;

/// Longer than any default, so that a worker or an application that wakes need not wait for its end.
const SLICE: Duration = Duration::from_millis(10);

type Job = Box<dyn FnOnce() + Send>;

/// Each caller waits for its job, so the queue is no longer than their number.
static JOBS: LazyLock<mpsc::Sender<Job>> = LazyLock::new(|| {
    let (jobs, queue) = mpsc::channel::<Job>();
    let _ = thread::Builder::new().name("background".into()).spawn(|| {
        lower_priority();
        queue.into_iter().for_each(|job| job());
    });
    jobs
});

/// Has the calling thread make way for traffic.
pub fn lower_priority() {
    // Only speed depends on it.
    let _ = culvert_sys::schedule_in_background(NICENESS, SLICE);
}

/// Runs work that can take seconds, while the control thread goes on answering probes.
pub async fn in_background<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let (done, outcome) = oneshot::channel();
    let job = move || drop(done.send(catch_unwind(AssertUnwindSafe(work))));
    // If the system has refused the thread, it is better done here than not at all.
    if let Err(mpsc::SendError(job)) = JOBS.send(Box::new(job)) {
        job();
    }
    let outcome = outcome.await.expect("every job is run");
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}
