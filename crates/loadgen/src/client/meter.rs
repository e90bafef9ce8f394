//! Timing the events of a stream, and deciding when it has gone on for long enough.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::future::poll_fn;
use std::ops::ControlFlow;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Poll, ready};
use std::time::Duration;

use culvert_results::Timing;

use super::outcome::{Cause, Failure, StreamMarks};
use crate::cli::StreamFlags;
use crate::clock::{self, MILLISECOND, Nanos, SECOND};

/// How much longer than one that may be endless a stream is waited for if it is known to end.
const PATIENCE: Nanos = 300 * SECOND;
/// How often an open stream looks whether the run has been stopped.
const TICK: Nanos = 500 * MILLISECOND;

/// Tells a call from the others of its rate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CallId {
    pub(crate) worker: usize,
    pub(crate) index: u64,
}

/// What is reported as it happens, since a stream may never end.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Observation {
    /// A stream's first byte or first event came this `time` after its call was due.
    First {
        endpoint: u16,
        call: CallId,
        timing: Timing,
        time: Nanos,
    },
    /// An event with content, and unless it is its stream's first, the time since the one before.
    Event { endpoint: u16, gap: Option<Nanos> },
    /// A stream had been waiting for this long, which is longer than ever before, when the client ended it.
    Silence { endpoint: u16, gap: Nanos },
    /// A WebSocket was opened in this time.
    Handshake(Nanos),
}

/// What the streams of one thread share.
pub(crate) struct Observer {
    pub(super) report: Box<dyn Fn(Observation)>,
    /// From when a stream that may be endless is closed.
    closing: Cell<Nanos>,
    /// Whether the others are closed then too.
    closes_all: Cell<bool>,
    /// The endpoints of which a stream has ended by itself.
    finite: RefCell<HashSet<u16>>,
    /// The endpoints of which a stream has been a model's.
    of_tokens: RefCell<HashSet<u16>>,
}

impl Observer {
    pub(crate) fn new(report: impl Fn(Observation) + 'static) -> Self {
        Self {
            report: Box::new(report),
            closing: Cell::new(Nanos::MAX),
            closes_all: Cell::new(false),
            finite: RefCell::default(),
            of_tokens: RefCell::default(),
        }
    }

    /// From `instant` on, streams that have had an event are closed: `all`, or those not known to end.
    pub(crate) fn close_from(&self, instant: Nanos, all: bool) {
        self.closing.set(instant);
        self.closes_all.set(all);
    }
}

/// When a client ends a stream itself.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) idle: Option<Duration>,
    pub(super) count: Option<u64>,
    pub(super) duration: Option<Duration>,
}

impl Limits {
    pub(super) fn new(flags: &StreamFlags) -> Self {
        let given = |time: Duration| Some(time).filter(|time| !time.is_zero());
        Self {
            idle: given(flags.stream_idle_timeout),
            count: Some(flags.stream_call_count).filter(|&count| count > 0),
            duration: given(flags.stream_call_duration),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Ending {
    ByServer,
    ByClient,
}

/// Follows one worker's streams, one after another.
pub(super) struct Meter {
    observer: Rc<Observer>,
    limits: Limits,
    endpoint: Cell<u16>,
    /// The current call, and when it was due.
    pub(super) call: Cell<(CallId, Nanos)>,
    pub(super) marks: Cell<StreamMarks>,
    /// When something last came or went, or is next due to.
    pub(super) active: Cell<Nanos>,
    /// Whether this stream is of a kind that ends.
    pub(super) is_finite: Cell<bool>,
}

impl Meter {
    pub(super) fn new(observer: Rc<Observer>, limits: Limits) -> Self {
        Self {
            observer,
            limits,
            endpoint: Cell::new(0),
            call: Cell::default(),
            marks: Cell::default(),
            active: Cell::new(0),
            is_finite: Cell::new(false),
        }
    }

    /// Reports that the stream's first byte or first event came at `instant`.
    pub(super) fn first(&self, timing: Timing, instant: Nanos) {
        let (call, due) = self.call.get();
        (self.observer.report)(Observation::First {
            endpoint: self.endpoint.get(),
            call,
            timing,
            time: instant.saturating_sub(due),
        });
    }

    /// Notes that the stream is a model's. What came before was not, and is forgotten.
    pub(super) fn begin_tokens(&self) {
        self.observer
            .of_tokens
            .borrow_mut()
            .insert(self.endpoint.get());
        self.marks.set(StreamMarks {
            is_of_tokens: true,
            ..StreamMarks::default()
        });
    }

    /// Notes an event with content.
    pub(super) fn event(&self, now: Nanos) {
        let mut marks = self.marks.get();
        if self.has_enough() {
            return;
        }
        // Where tokens are known to follow, another event must not pass for the first of them.
        let expects_tokens = || {
            self.observer
                .of_tokens
                .borrow()
                .contains(&self.endpoint.get())
        };
        if marks.first.is_none() && (marks.is_of_tokens || !expects_tokens()) {
            self.first(Timing::FirstEvent, now);
        }
        let gap = marks.first.map(|_| now - marks.last);
        marks.longest_gap = marks.longest_gap.max(gap.unwrap_or(0));
        (self.observer.report)(Observation::Event {
            endpoint: self.endpoint.get(),
            gap,
        });
        marks.first.get_or_insert(now);
        (marks.last, marks.events) = (now, marks.events + 1);
        self.marks.set(marks);
    }

    /// Whether `-stream-call-count` is reached, so that the rest of the stream does not matter.
    pub(super) fn has_enough(&self) -> bool {
        self.limits.count == Some(self.marks.get().events)
    }

    /// Runs a `call` to `endpoint` until it ends, or until a limit or the end of the run ends it.
    pub(super) async fn watch(
        &self,
        endpoint: u16,
        call: impl Future<Output = Result<(), Failure>>,
    ) -> Result<Ending, Failure> {
        let start = clock::now();
        self.endpoint.set(endpoint);
        self.marks.take();
        self.active.set(start);
        self.is_finite.set(self.limits.count.is_some());
        let (mut call, mut timer) = (pin!(call), pin!(tokio::time::sleep(Duration::ZERO)));
        let mut is_timer_set = false;
        poll_fn(|cx| {
            match call.as_mut().poll(cx) {
                _ if self.has_enough() => return Poll::Ready(Ok(Ending::ByClient)),
                Poll::Ready(outcome) => {
                    if outcome.is_ok() && self.marks.get().events > 0 {
                        self.observer.finite.borrow_mut().insert(endpoint);
                    }
                    return Poll::Ready(outcome.map(|()| Ending::ByServer));
                }
                Poll::Pending => {}
            }
            loop {
                if std::mem::replace(&mut is_timer_set, true) {
                    ready!(timer.as_mut().poll(cx));
                }
                match self.check(start) {
                    ControlFlow::Break(outcome) => return Poll::Ready(outcome),
                    ControlFlow::Continue(wait) => {
                        timer.as_mut().reset(tokio::time::Instant::now() + wait)
                    }
                }
            }
        })
        .await
    }

    /// How the stream that began at `start` ends now, or how long until it may.
    fn check(&self, start: Nanos) -> ControlFlow<Result<Ending, Failure>, Duration> {
        let (now, observer) = (clock::now(), &*self.observer);
        let after = |from: Nanos, limit: Option<Duration>| {
            from.saturating_add(limit.map_or(Nanos::MAX, clock::nanos))
        };
        let is_finite =
            self.is_finite.get() || observer.finite.borrow().contains(&self.endpoint.get());
        let closing = observer.closing.get();
        let closing = match self.marks.get().events {
            1.. if observer.closes_all.get() => closing,
            _ if self.limits.duration.is_some() => Nanos::MAX,
            _ if is_finite => closing.saturating_add(PATIENCE),
            0 => after(closing, self.limits.idle).min(closing.saturating_add(PATIENCE)),
            1.. => closing,
        };
        let (long_enough, idle) = (
            after(start, self.limits.duration),
            after(self.active.get(), self.limits.idle),
        );
        match long_enough.min(idle).min(closing) {
            next if next > now => ControlFlow::Continue(Duration::from_nanos(TICK.min(next - now))),
            next if next == idle => {
                let limit = culvert_results::go::duration(self.limits.idle.unwrap_or_default());
                let detail = format!(
                    "the stream was silent for {limit}; to wait longer, raise -stream-idle-timeout"
                );
                ControlFlow::Break(Err(Failure::new(Cause::Timeout, detail)))
            }
            next => {
                let (marks, endpoint) = (self.marks.get(), self.endpoint.get());
                // A stream that froze must not pass for one with short gaps.
                if marks.events > 0 && now - marks.last > marks.longest_gap {
                    (observer.report)(Observation::Silence {
                        endpoint,
                        gap: now - marks.last,
                    });
                }
                let is_cut = next != long_enough;
                self.marks.update(|marks| StreamMarks { is_cut, ..marks });
                ControlFlow::Break(Ok(Ending::ByClient))
            }
        }
    }
}
