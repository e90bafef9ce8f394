//! Moves bytes between the manager and the application's sockets, and wakes whoever can go on.

use std::any::Any;
use std::io::{self, IoSlice};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use culvert_net::waker::{park, unpark};
use culvert_net::{BufferAccount, BufferedIo, Charge, Limit};
use culvert_policy::Engine;
use culvert_proto::stats::ResponseFlag;
use smallvec::SmallVec;
use tokio::io::ReadBuf;
use tokio::net::TcpStream;

use crate::connection::{Codec, ConnectionManager};
use crate::machine::{Event, Now, Outputs, Side, UpstreamId};
use crate::outputs::Then;
use crate::{Error, limits};

/// Reads that may give the client nothing before other connections get a turn.
const READS_PER_TURN: usize = 8;

/// What an [`HttpIo`](super::HttpIo) and the connection's task share.
pub(super) struct Driver {
    pub(super) manager: ConnectionManager,
    pub(super) upstreams: SmallVec<[Upstream; 1]>,
    /// Gives the policy in force, if it is not the one that the manager has.
    pub(super) new_policy: Box<dyn FnMut() -> Option<Engine>>,
    pub(super) charge: Charge,
    pub(super) client: Client,
    pub(super) task: Task,
    /// Since when a backlog has not shrunk, where there is a limit to that.
    pub(super) stalled_since: Option<Instant>,
    /// When a closing connection stops waiting for the client's FIN.
    pub(super) linger_until: Option<Instant>,
    /// Set once the connection is over. The task takes the error.
    pub(super) outcome: Option<Result<(), Option<Box<Error>>>>,
}

pub(super) struct Upstream {
    pub(super) id: UpstreamId,
    /// `None` while the task dials.
    pub(super) socket: Option<BufferedIo<TcpStream>>,
    /// Counts it against the limit on connections, unless it was counted with the client's.
    pub(super) permit: Option<Box<dyn Any>>,
    /// Whether the socket will wake the client's reader.
    pub(super) is_watched: bool,
}

/// The other end of the [`HttpIo`](super::HttpIo).
#[derive(Default)]
pub(super) struct Client {
    pub(super) reader: Option<Waker>,
    pub(super) writer: Option<Waker>,
    pub(super) has_sent_end: bool,
    pub(super) has_read_end: bool,
    /// Whether it has been dropped while the machine still has something for the application.
    pub(super) has_left: bool,
}

/// What the connection's task knows. It is woken when that is out of date.
pub(super) struct Task {
    pub(super) waker: Waker,
    pub(super) timer: Option<Instant>,
    pub(super) charged_units: usize,
    /// The same figure as it stands now.
    pub(super) units: usize,
}

/// What the client's side calls.
impl Driver {
    pub(super) fn poll_write(
        &mut self,
        cx: &Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut taken = 0;
        self.run(|this, now| {
            // An application that is slow to read leaves at most this much behind.
            let limit = this.batch_bytes();
            for part in parts {
                if taken == limit || (taken == 0 && !this.manager.wants_data(Side::Client)) {
                    break;
                }
                let part = &part[..part.len().min(limit - taken)];
                this.manager.handle_data(Side::Client, part, now)?;
                taken += part.len();
            }
            Ok(())
        });
        self.wake_reader();
        if self.outcome.is_some() {
            return Poll::Ready(Err(self.io_error()));
        }
        if taken == 0 && parts.iter().any(|part| !part.is_empty()) {
            // Writing out may have made room.
            match self.manager.wants_data(Side::Client) {
                true => cx.waker().wake_by_ref(),
                false => park(&mut self.client.writer, cx),
            }
            return Poll::Pending;
        }
        Poll::Ready(Ok(taken))
    }

    /// Ready once the application has been written all that is for it, since the client's side may
    /// be dropped from then on.
    pub(super) fn poll_shutdown(&mut self, cx: &Context<'_>) -> Poll<()> {
        if !std::mem::replace(&mut self.client.has_sent_end, true) {
            self.run(|this, now| this.manager.handle_end(Side::Client, now));
            self.wake_reader();
        }
        if self.outcome.is_none() && self.has_upstream_backlog() {
            park(&mut self.client.writer, cx);
            return Poll::Pending;
        }
        Poll::Ready(())
    }

    pub(super) fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // The caller is awake, and is told below whether to come back.
        self.client.reader = None;
        for _ in 0..READS_PER_TURN {
            if self.client.has_read_end {
                return Poll::Ready(Ok(()));
            }
            if self.outcome.is_some() {
                return Poll::Ready(Err(self.io_error()));
            }
            if self.outputs().backlog(Side::Client) > 0 {
                self.run(|this, now| this.give_to_client(buf, now));
                return Poll::Ready(Ok(()));
            }
            if self.is_end_due() {
                self.client.has_read_end = true;
                self.run(|_, _| Ok(()));
            } else if let Some(is_filled) = self.read_upstreams(cx, buf) {
                if is_filled {
                    return Poll::Ready(Ok(()));
                }
            } else {
                park(&mut self.client.reader, cx);
                return Poll::Pending;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Reports a failure to a client's side that neither reads nor writes.
    pub(super) fn take_error(&mut self) -> Option<io::Error> {
        if let Some(Err(_)) = self.outcome {
            return Some(self.io_error());
        }
        // HTTP knows whether a response is whole, so there what has arrived is still delivered.
        let is_opaque = matches!(self.manager.codec, Codec::Opaque(_));
        let upstream = self.upstreams.first().filter(|_| is_opaque)?;
        upstream.socket.as_ref()?.side().take_error()
    }

    /// Ends the connection, because the client's side is gone.
    pub(super) fn on_client_gone(&mut self, is_reset: bool) {
        if self.outcome.is_some() {
            return;
        }
        // An HTTP/2 upload that was answered early may still wait for the application's window.
        if !is_reset
            && self.client.has_sent_end
            && matches!(self.manager.codec, Codec::Http2(_))
            && !self.outputs().is_closing()
        {
            self.client.has_left = true;
            return self.task.waker.wake_by_ref();
        }
        if !is_reset && self.client.has_sent_end && !self.has_upstream_backlog() {
            let sockets = self.upstreams.iter().filter_map(|it| it.socket.as_ref());
            sockets.for_each(|socket| socket.side().close_on_drop());
        }
        self.end(Ok(()), ResponseFlag::DownstreamTermination);
    }

    /// Has the task read the application in the place of a client that has left.
    pub(super) fn read_for_absent_client(&mut self, cx: &mut Context<'_>) {
        if !self.client.has_left || self.outcome.is_some() {
            return;
        }
        if self.upstreams.is_empty() {
            return self.end(Ok(()), ResponseFlag::DownstreamTermination);
        }
        if (self.read_upstreams(cx, &mut ReadBuf::new(&mut [0; 4096]))).is_some() {
            cx.waker().wake_by_ref();
        }
    }

    /// Reads once from each upstream that has anything. Gives `None` if none had, and otherwise
    /// whether that has put something in `buf`.
    fn read_upstreams(&mut self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Option<bool> {
        let limit = self.batch_bytes();
        for index in 0..self.upstreams.len() {
            let upstream = &mut self.upstreams[index];
            let (id, side) = (upstream.id, Side::Upstream(upstream.id));
            upstream.is_watched = false;
            let socket = upstream.socket.as_ref();
            let Some(socket) =
                socket.filter(|it| !it.side().ended && self.manager.wants_data(side))
            else {
                continue;
            };
            // The caller's buffer serves as scratch space, so no more is read than it can take.
            let mut scratch = buf.take(limit);
            let Poll::Ready(read) = socket.side().poll_read_fresh(cx, &mut scratch) else {
                upstream.is_watched = true;
                continue;
            };
            // The others go first next time.
            self.upstreams[index..].rotate_left(1);
            let now = Now::read();
            self.guard(now, |this| match (read, scratch.filled()) {
                (Err(error), _) => this.on_upstream_failed(id, error.kind(), now),
                (Ok(()), []) => this.manager.handle_end(side, now),
                (Ok(()), bytes) => this.manager.handle_data(side, bytes, now),
            });
            let room = buf.remaining();
            self.guard(now, |this| {
                this.give_to_client(buf, now)?;
                this.settle(now)
            });
            return Some(buf.remaining() < room);
        }
        None
    }

    fn give_to_client(&mut self, buf: &mut ReadBuf<'_>, now: Now) -> Result<(), Error> {
        let output = &mut self.manager.shared.outputs.client;
        let count = output.backlog().len().min(buf.remaining());
        if count == 0 {
            return Ok(());
        }
        buf.put_slice(&output.backlog()[..count]);
        output.advance(count);
        self.stalled_since = None;
        self.manager.shared.effects.has_progressed |=
            self.charge.account.is_any_write_progress.get();
        self.manager.handle_event(Event::Written, now)
    }

    /// Whether the client is to read the end. Once it has sent its own too, its side may be dropped.
    fn is_end_due(&self) -> bool {
        self.outputs().client.then != Then::More
            && !(self.client.has_sent_end && self.has_upstream_backlog())
    }

    fn io_error(&self) -> io::Error {
        match self.outcome {
            Some(Ok(())) => io::ErrorKind::BrokenPipe.into(),
            _ => io::ErrorKind::ConnectionReset.into(),
        }
    }
}

/// What both the client's side and the task call.
impl Driver {
    pub(super) fn new(
        manager: ConnectionManager,
        new_policy: Box<dyn FnMut() -> Option<Engine>>,
        charge: Charge,
    ) -> Self {
        Self {
            manager,
            upstreams: SmallVec::new(),
            new_policy,
            charge,
            client: Client::default(),
            task: Task {
                waker: Waker::noop().clone(),
                timer: None,
                charged_units: 0,
                units: 0,
            },
            stalled_since: None,
            linger_until: None,
            outcome: None,
        }
    }

    /// Does `work`, and then all that follows from it.
    pub(super) fn run(&mut self, work: impl FnOnce(&mut Self, Now) -> Result<(), Error>) {
        let now = Now::read();
        self.guard(now, |this| {
            work(this, now)?;
            this.settle(now)
        });
    }

    /// Does `work` under the policy in force. An error or a panic ends this connection, and leaves
    /// the others of its tunnel alone.
    fn guard(&mut self, now: Now, work: impl FnOnce(&mut Self) -> Result<(), Error>) {
        if self.outcome.is_some() {
            return;
        }
        let guarded = AssertUnwindSafe(|| {
            // Connections are woken one by one, and a request may get here before this one's turn.
            if let Some(engine) = (self.new_policy)() {
                self.manager.set_policy(engine, now)?;
            }
            work(self)
        });
        if let Err(error) = catch_unwind(guarded).unwrap_or(Err(Error::Panicked)) {
            self.fail(error);
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, error: Error) {
        let flag = match error {
            Error::Shed(_) => ResponseFlag::Overload,
            Error::Stalled => ResponseFlag::StreamIdleTimeout,
            _ => ResponseFlag::LocalReset,
        };
        self.end(Err(Some(error.into())), flag);
    }

    /// Drops the application's sockets, which resets those that were not closed.
    pub(super) fn end(&mut self, outcome: Result<(), Option<Box<Error>>>, flag: ResponseFlag) {
        if self.outcome.is_some() {
            return;
        }
        self.outcome = Some(outcome);
        self.upstreams.clear();
        let _ = catch_unwind(AssertUnwindSafe(|| self.manager.abort(flag, Now::read())));
        unpark(&mut self.client.reader);
        unpark(&mut self.client.writer);
        self.task.waker.wake_by_ref();
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let stall = self
            .stalled_since
            .map(|since| since + limits::WRITE_STALL_TIME);
        [self.manager.deadline(), stall, self.linger_until]
            .into_iter()
            .flatten()
            .min()
    }

    pub(super) fn handle_timeout(&mut self, now: Now) -> Result<(), Error> {
        if self
            .stalled_since
            .is_some_and(|since| since + limits::WRITE_STALL_TIME <= now.instant)
        {
            self.charge.account.hit(Limit::Deadline);
            return Err(Error::Stalled);
        }
        if self.linger_until.is_some_and(|at| at <= now.instant) {
            self.end(Ok(()), ResponseFlag::DownstreamTermination);
            return Ok(());
        }
        self.manager.handle_event(Event::Timeout, now)
    }

    /// Wakes the client's reader if reading would now get it further.
    pub(super) fn wake_reader(&mut self) {
        let is_unwatched = |upstream: &Upstream| {
            !upstream.is_watched
                && upstream.socket.as_ref().is_some_and(|it| !it.side().ended)
                && self.manager.wants_data(Side::Upstream(upstream.id))
        };
        if self.outputs().backlog(Side::Client) > 0
            || self.is_end_due()
            || self.upstreams.iter().any(is_unwatched)
        {
            unpark(&mut self.client.reader);
        }
    }

    pub(super) fn outputs(&self) -> &Outputs {
        &self.manager.shared.outputs
    }

    /// Writes what the application will take, counts what is left, and wakes the client's writer and
    /// the task if they have work.
    fn settle(&mut self, now: Now) -> Result<(), Error> {
        while let Some(event) = self.write_upstreams() {
            self.manager.handle_event(event, now)?;
        }
        let held = self.manager.shrink();
        self.charge.set(held);
        self.task.units = held / BufferAccount::UNIT;

        let is_http2 = matches!(self.manager.codec, Codec::Http2(_));
        let (account, effects) = (&self.charge.account, &mut self.manager.shared.effects);
        account.is_any_write_progress.set(!is_http2);
        if std::mem::take(&mut effects.has_progressed) {
            account.note_progress();
        }
        let must_yield = effects.must_yield();
        if !must_yield {
            effects.heads = 0;
        }
        let has_calls = !effects.calls.is_empty();

        let (is_closing, backlog) = (
            self.outputs().is_closing(),
            self.outputs().backlog(Side::Client),
        );
        let can_stall =
            (is_closing && !self.upstreams.is_empty()) || ((is_closing || is_http2) && backlog > 0);
        self.stalled_since = can_stall.then(|| self.stalled_since.unwrap_or(now.instant));
        if is_closing && self.client.has_read_end && self.upstreams.is_empty() {
            self.linger_until
                .get_or_insert(now.instant + limits::LINGER_TIME);
        }

        if self.client.writer.is_some() && self.can_write() {
            unpark(&mut self.client.writer);
        }
        let is_sooner = |at| self.task.timer.is_none_or(|timer| at < timer);
        if must_yield
            || has_calls
            || self.task.units != self.task.charged_units
            || self.upstreams.len() < self.outputs().upstreams.len()
            || self.deadline().is_some_and(is_sooner)
        {
            self.task.waker.wake_by_ref();
        }
        Ok(())
    }

    /// Carries out the upstreams' outputs, up to the first thing that the machine must be told.
    ///
    /// A socket that is full wakes the task, since the client's side may have no reason to call.
    fn write_upstreams(&mut self) -> Option<Event> {
        let (cx, outputs) = (
            &mut Context::from_waker(&self.task.waker),
            &mut self.manager.shared.outputs,
        );
        let mut event = None;
        self.upstreams.retain(|upstream| {
            let Some(output) = outputs.get_mut(Side::Upstream(upstream.id)) else {
                return false;
            };
            let Some(socket) = upstream.socket.as_ref().filter(|_| event.is_none()) else {
                return true;
            };
            let mut socket = socket.side();
            if !output.backlog().is_empty() {
                if let Poll::Ready(count) = socket.poll_write(cx, output.backlog()) {
                    output.advance(count);
                    (self.stalled_since, event) = (None, Some(Event::Written));
                }
                return true;
            }
            match (output.then, socket.write_failure.filter(|_| socket.ended)) {
                (Then::Close, _) => socket.close_on_drop(),
                // It has said all that it had to say, and takes no more.
                (_, Some(kind)) => event = Some(Event::UpstreamFailed(upstream.id, kind)),
                (Then::Finish, None) => {
                    let _ = socket.poll_finish(cx);
                    return true;
                }
                (Then::More, None) => return true,
            }
            outputs.reset_upstream(upstream.id);
            false
        });
        event
    }

    fn on_upstream_failed(
        &mut self,
        id: UpstreamId,
        kind: io::ErrorKind,
        now: Now,
    ) -> Result<(), Error> {
        self.manager.shared.outputs.reset_upstream(id);
        self.manager
            .handle_event(Event::UpstreamFailed(id, kind), now)
    }

    fn can_write(&self) -> bool {
        match self.client.has_sent_end {
            true => !self.has_upstream_backlog(),
            false => self.manager.wants_data(Side::Client),
        }
    }

    fn has_upstream_backlog(&self) -> bool {
        let upstreams = &self.outputs().upstreams;
        upstreams
            .iter()
            .any(|(_, output)| !output.backlog().is_empty())
    }

    /// The most to take from one side at once, all of which may have to be held.
    fn batch_bytes(&self) -> usize {
        self.charge.account.limits.memory.window() / 4
    }
}
