//! A bounded queue in front of standard output, so that a stalled reader cannot stall traffic.

use std::io::{self, Write};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

/// About ten thousand access lines.
const MAX_QUEUED: usize = 4 << 20;
/// What an idle queue keeps allocated.
const KEPT_CAPACITY: usize = 64 << 10;
/// The pause after each write, which lets a busy log gather many lines per wake-up.
const BATCH_TIME: Duration = Duration::from_millis(2);
/// How long the process waits at exit for somebody to read its last lines.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    text: String::new(),
    busy: false,
});
static FILLED: Condvar = Condvar::new();
static EMPTIED: Condvar = Condvar::new();
static DROPPED: AtomicU64 = AtomicU64::new(0);

struct Queue {
    text: String,
    /// Whether the writer has work, and will look at the queue again without being woken.
    busy: bool,
}

pub(super) fn start() -> io::Result<()> {
    thread::Builder::new()
        .name("log".to_owned())
        .spawn(write_forever)
        .map(drop)
}

pub(super) fn push(line: &str) {
    let mut queue = lock();
    if queue.text.len() + line.len() > MAX_QUEUED {
        DROPPED.fetch_add(1, Relaxed);
        return;
    }
    queue.text.push_str(line);
    if !std::mem::replace(&mut queue.busy, true) {
        FILLED.notify_one();
    }
}

pub(super) fn flush() {
    drop(EMPTIED.wait_timeout_while(lock(), FLUSH_TIMEOUT, |queue| queue.busy));
}

pub(crate) fn dropped_lines() -> u64 {
    DROPPED.load(Relaxed)
}

fn write_forever() {
    let mut batch = String::new();
    loop {
        let mut queue = lock();
        if queue.text.is_empty() {
            queue.busy = false;
            queue.text.shrink_to(KEPT_CAPACITY);
            batch.shrink_to(KEPT_CAPACITY);
            EMPTIED.notify_all();
            queue = FILLED
                .wait_while(queue, |queue| !queue.busy)
                .unwrap_or_else(PoisonError::into_inner);
        }
        std::mem::swap(&mut queue.text, &mut batch);
        drop(queue);
        if io::stdout().write_all(batch.as_bytes()).is_err() {
            DROPPED.fetch_add(batch.lines().count() as u64, Relaxed);
        }
        batch.clear();
        thread::sleep(BATCH_TIME);
    }
}

fn lock() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}
