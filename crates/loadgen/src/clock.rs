//! Precise timers for one thread: a heap of deadlines behind a single timerfd.
//!
//! tokio's timers step by the millisecond, which would count as latency from the schedule.

use std::cell::{Cell, RefCell};
use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use rustix::time::{self, ClockId, Itimerspec, TimerfdTimerFlags, Timespec};
use tokio::net::unix::pipe::Receiver;

/// A span, or an instant of the monotonic clock, in nanoseconds.
pub(crate) type Nanos = u64;

pub(crate) const MILLISECOND: Nanos = 1_000_000;
pub(crate) const SECOND: Nanos = 1_000_000_000;

#[inline]
pub(crate) fn now() -> Nanos {
    read(ClockId::Monotonic)
}

/// The processor time that this thread has used.
pub(crate) fn thread_cpu() -> Nanos {
    read(ClockId::ThreadCPUTime)
}

/// Nanoseconds since 1970.
pub(crate) fn unix() -> Nanos {
    read(ClockId::Realtime)
}

#[inline]
fn read(clock: ClockId) -> Nanos {
    let time = time::clock_gettime(clock);
    time.tv_sec as Nanos * SECOND + time.tv_nsec as Nanos
}

pub(crate) fn nanos(duration: Duration) -> Nanos {
    duration.as_nanos().try_into().unwrap_or(Nanos::MAX)
}

pub(crate) fn seconds(nanos: Nanos) -> f64 {
    nanos as f64 / SECOND as f64
}

pub(crate) struct Clock {
    /// A timerfd. tokio's pipe type is the way to watch a descriptor without `unsafe`.
    timer: Receiver,
    waiting: RefCell<BinaryHeap<Waiter>>,
    /// When the timerfd will fire.
    armed: Cell<Nanos>,
    /// Every waiter up to this instant has been woken.
    reached: Cell<Nanos>,
    sleep_cancelled: Cell<bool>,
}

impl Clock {
    /// Starts the clock of the current local runtime.
    pub(crate) fn start() -> io::Result<Rc<Self>> {
        let flags = time::TimerfdFlags::NONBLOCK | time::TimerfdFlags::CLOEXEC;
        let timer = time::timerfd_create(time::TimerfdClockId::Monotonic, flags)?;
        let clock = Rc::new(Self {
            timer: Receiver::from_owned_fd_unchecked(timer)?,
            waiting: RefCell::default(),
            armed: Cell::new(Nanos::MAX),
            reached: Cell::new(0),
            sleep_cancelled: Cell::new(false),
        });
        tokio::task::spawn_local(clock.clone().drive());
        Ok(clock)
    }

    /// Waits for `instant`, or for [`Self::cancel_sleep`].
    pub(crate) async fn sleep_until(&self, instant: Nanos) {
        let mut alarm = Alarm::default();
        poll_fn(|cx| match self.sleep_cancelled.get() {
            true => Poll::Ready(()),
            false => alarm.poll(self, instant, cx),
        })
        .await;
    }

    /// Ends every sleep, now and later. Alarms go on.
    pub(crate) fn cancel_sleep(&self) {
        self.sleep_cancelled.set(true);
        let waiting = self.waiting.borrow();
        waiting.iter().for_each(|waiter| waiter.waker.wake_by_ref());
    }

    /// Rings every alarm, now and later.
    pub(crate) fn expire(&self) {
        self.reach(Nanos::MAX);
    }

    async fn drive(self: Rc<Self>) {
        // The timerfd is never read: setting it again resets it, and epoll reports each new edge.
        while self.timer.readable().await.is_ok() {
            let _ = self
                .timer
                .try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
            self.reach(now());
        }
    }

    fn reach(&self, instant: Nanos) {
        self.reached.set(self.reached.get().max(instant));
        self.armed.set(Nanos::MAX);
        let mut waiting = self.waiting.borrow_mut();
        while let Some(next) = waiting.peek_mut() {
            if next.instant > instant {
                return self.arm(next.instant);
            }
            PeekMut::pop(next).waker.wake();
        }
    }

    fn wake_at(&self, instant: Nanos, waker: &Waker) {
        let waker = waker.clone();
        self.waiting.borrow_mut().push(Waiter { instant, waker });
        if instant < self.armed.get() {
            self.arm(instant);
        }
    }

    fn arm(&self, instant: Nanos) {
        self.armed.set(instant);
        let setting = Itimerspec {
            it_interval: Timespec::default(),
            it_value: Timespec {
                tv_sec: (instant / SECOND) as _,
                tv_nsec: (instant % SECOND) as _,
            },
        };
        time::timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &setting)
            .expect("the descriptor is a timerfd, and the time is normalised");
    }
}

/// A deadline that only moves later, for use by one task.
///
/// It registers with the clock only once the previous registration has passed. So a worker with
/// a 3 s timeout touches the heap every 3 s, however many calls it makes.
#[derive(Default)]
pub(crate) struct Alarm {
    registered: Nanos,
}

impl Alarm {
    #[inline]
    pub(crate) fn poll(&mut self, clock: &Clock, deadline: Nanos, cx: &Context<'_>) -> Poll<()> {
        let reached = clock.reached.get();
        if reached >= deadline {
            return Poll::Ready(());
        }
        if reached >= self.registered {
            self.registered = deadline;
            clock.wake_at(deadline, cx.waker());
        }
        Poll::Pending
    }
}

struct Waiter {
    instant: Nanos,
    waker: Waker,
}

/// The earliest is the greatest, and so comes first out of the heap.
impl Ord for Waiter {
    fn cmp(&self, other: &Self) -> Ordering {
        other.instant.cmp(&self.instant)
    }
}

impl PartialOrd for Waiter {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Waiter {
    fn eq(&self, other: &Self) -> bool {
        self.instant == other.instant
    }
}

impl Eq for Waiter {}
