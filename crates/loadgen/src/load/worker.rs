//! A worker: one call at a time, timed and recorded, and Fortio's two closed loops.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::Stop;
use super::recorder::{Recorder, Sample};
use super::schedule::Schedule;
use super::stop::Reason;
use crate::client::{CallId, Cause, Client, Failure, Marks, Outcome, Reply};
use crate::clock::{self, Alarm, Clock, Nanos, SECOND};
use crate::mix::Miss;

/// For each thread. All failures are counted; a log of every one would slow the run.
const LOGGED_PER_SECOND: u32 = 20;

/// What the workers of one thread share.
pub(super) struct Shared {
    pub(super) clock: Rc<Clock>,
    pub(super) recorder: Arc<Recorder>,
    pub(super) stop: Stop,
    pub(super) timeout: Duration,
    pub(super) is_http: bool,
    /// The names of the endpoints of `-targets`.
    pub(super) endpoints: Vec<String>,
    pub(super) abort_on: Option<i32>,
    pub(super) log_errors: bool,
    /// The current second, and the failures logged in it.
    pub(super) logged: Cell<(u64, u32)>,
}

pub(super) struct Worker {
    pub(super) id: usize,
    pub(super) shared: Rc<Shared>,
    client: Client,
}

/// What is known of a call when it starts. [`Sample`] explains the fields.
#[derive(Clone, Copy, Default)]
pub(super) struct Call {
    pub(super) index: u64,
    pub(super) start: Nanos,
    pub(super) wait: Nanos,
    pub(super) lateness: Nanos,
    pub(super) sleep: Option<i64>,
}

impl Worker {
    pub(super) fn new(id: usize, shared: Rc<Shared>, client: Client) -> Self {
        Self { id, shared, client }
    }

    /// Makes one call that is not recorded.
    pub(super) async fn warm_up(&mut self) -> (Result<Reply, Failure>, Marks) {
        let (start, alarm) = (clock::now(), &mut Alarm::default());
        let result = self
            .shared
            .timed(alarm, start, pin!(self.client.call()))
            .await;
        (
            result.map_err(|failure| self.client.explain(failure)),
            self.client.take_marks(),
        )
    }

    /// Calls back to back.
    pub(super) async fn run_unpaced(&mut self, schedule: &Schedule, start: Nanos) {
        let slots = schedule.slots(self.id, start);
        let (mut call, mut alarm) = (Call::default(), Alarm::default());
        self.shared.clock.sleep_until(start).await;
        call.start = clock::now();
        while call.index < slots.count && call.start <= slots.end && !self.shared.stop.is_stopped()
        {
            call.start = self.call(call, &mut alarm).await;
            call.index += 1;
        }
        let settled = self
            .shared
            .timed(&mut alarm, call.start, pin!(self.client.settle()))
            .await;
        if let Err(failure) = settled {
            self.note(call, Err(failure));
        }
    }

    /// Calls on the worker's own schedule.
    pub(super) async fn run_paced(&mut self, schedule: &Schedule, start: Nanos) {
        let slots = schedule.slots(self.id, start);
        let (mut index, mut alarm) = (0, Alarm::default());
        let mut now = clock::now();
        // When the previous call would have ended, had the generator been on time throughout.
        let mut ideally_free = 0;
        while index < slots.count {
            let mut due = slots.due(index);
            if schedule.pacing.jitter && index > 0 && due > now {
                let pause = (due - now) as f64 * rand::random_range(0.9..1.1);
                due = now.saturating_add(pause as Nanos);
            }
            let sleep = (index > 0).then(|| due.wrapping_sub(now) as i64);
            if due > now {
                self.shared.clock.sleep_until(due).await;
                // The stop, and not a backlog, has taken the call that it was waiting for.
                if self.shared.stop.is_stopped() {
                    return;
                }
                now = clock::now();
            }
            let ideal_start = due.max(ideally_free).min(now);
            let (wait, lateness) = (ideal_start.saturating_sub(due), now - ideal_start);
            if self.shared.stop.is_stopped() || slots.is_over(index, now) {
                let overdue = slots.due_before(now).saturating_sub(index);
                return self.shared.recorder.record_overdue(overdue, wait, lateness);
            }
            let call = Call {
                index,
                start: now,
                wait,
                lateness,
                sleep,
            };
            now = self.call(call, &mut alarm).await;
            ideally_free = now - call.lateness;
            index += 1;
            if !schedule.pacing.catch_up && slots.due_before(now) > index {
                self.shared
                    .recorder
                    .record_dropped(slots.due_before(now) - index);
                index = slots.due_before(now);
            }
        }
        if let Some(close) = slots.close {
            self.shared.clock.sleep_until(close).await;
        }
    }

    /// Makes and records one call, and returns when it ended.
    pub(super) async fn call(&mut self, call: Call, alarm: &mut Alarm) -> Nanos {
        let id = CallId {
            worker: self.id,
            index: call.index,
        };
        self.client
            .announce(id, call.start.saturating_sub(call.wait + call.lateness));
        let result = self
            .shared
            .timed(alarm, call.start, pin!(self.client.call()))
            .await;
        let failed = result.is_err();
        let end = self.note(call, result);
        if failed {
            // A failure can come without any wait, and would then starve the other workers.
            tokio::task::yield_now().await;
            return clock::now();
        }
        end
    }

    #[inline]
    fn note(&mut self, call: Call, result: Result<Reply, Failure>) -> Nanos {
        let (now, marks) = (clock::now(), self.client.take_marks());
        let end = marks.ended.unwrap_or(now);
        let result = result.map_err(|failure| self.client.explain(failure));
        let reply = match &result {
            Ok(reply) => *reply,
            Err(failure) => Outcome::Failed(failure.cause).into(),
        };
        self.shared.recorder.record(Sample {
            end,
            wait: call.wait,
            lateness: call.lateness,
            service: end - call.start,
            sleep: call.sleep,
            worker: self.id,
            index: call.index,
            reply,
            endpoint: marks.endpoint,
            first_byte: self.shared.is_http.then(|| marks.first_byte.unwrap_or(end)),
            stream: marks.stream,
        });
        if !reply.outcome.is_success() {
            self.log_failure(&result, marks.endpoint, end);
        }
        if let Some(code) = self.shared.abort_on
            && code == reply.outcome.http_code()
            && !self.shared.stop.is_stopped()
        {
            log!(Info, {"code": code}, "Aborted run because of http code");
            self.shared.stop.stop_for(Reason::AbortOn);
        }
        now
    }

    #[cold]
    fn log_failure(&self, result: &Result<Reply, Failure>, endpoint: u16, now: Nanos) {
        let (second, logged) = self.shared.logged.get();
        let logged = if second == now / SECOND { logged } else { 0 };
        if logged == LOGGED_PER_SECOND || !self.shared.log_errors {
            return;
        }
        self.shared.logged.set((now / SECOND, logged + 1));
        let name = self.shared.endpoints.get(usize::from(endpoint));
        let place = name.map_or(String::new(), |name| format!(" for {name}"));
        match result.as_ref().map(|reply| reply.outcome) {
            Err(failure) => {
                log!(Error, {"cause": failure.cause.name(), "thread": self.id}, "{failure}{place}");
            }
            Ok(Outcome::Http(code) | Outcome::Checked(code, Some(Miss::Status))) => {
                log!(Warning, {"code": code, "thread": self.id}, "Non ok http code{place}");
            }
            Ok(outcome @ Outcome::Checked(code, _)) => {
                let cause = outcome.cause();
                log!(Warning, {"cause": cause, "code": code, "thread": self.id}, "A reply missed a check{place}");
            }
            Ok(_) => {}
        }
    }
}

impl Shared {
    /// Runs `call`, which began at `start`, under the timeout. It comes pinned, since it is large
    /// and every move would copy it.
    #[inline]
    fn timed<T>(
        &self,
        alarm: &mut Alarm,
        start: Nanos,
        mut call: Pin<&mut impl Future<Output = Result<T, Failure>>>,
    ) -> impl Future<Output = Result<T, Failure>> {
        let deadline = start.saturating_add(clock::nanos(self.timeout));
        poll_fn(move |cx| match call.as_mut().poll(cx) {
            Poll::Pending => alarm.poll(&self.clock, deadline, cx).map(|()| {
                Err(match clock::now() < deadline {
                    true => Failure::new(Cause::Interrupted, "the run was stopped during the call"),
                    false => Failure::timeout(self.timeout),
                })
            }),
            ready => ready,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_holds_its_call_only_once() {
        fn size<A, F>(_: impl FnOnce(A) -> F) -> usize {
            size_of::<F>()
        }
        let call = size(|client: &'static mut Client| client.call());
        let timed = size(
            |(worker, alarm): (&'static mut Worker, &'static mut Alarm)| {
                worker.call(Call::default(), alarm)
            },
        );
        assert!(timed < call + 512, "{timed} bytes for a call of {call}");
    }
}
