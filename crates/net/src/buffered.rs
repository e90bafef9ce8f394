//! One side of a relayed connection, and what has been read from it but not yet passed on.

use std::cell::{RefCell, RefMut};
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use culvert_codec::codec;
use tokio::io::ReadBuf;
use tokio::time::{Sleep, sleep};

use crate::{
    BufferAccount, Charge, HalfClosedTimeout, Io, Limit, MemoryBudget, SPLICE_THRESHOLD, splice,
};

/// How often a side that is neither read nor written is asked whether it was reset.
const RESET_CHECK: Duration = Duration::from_secs(1);

/// A byte stream and what has been read ahead from it.
///
/// When it is dropped the stream is reset, unless [`Side::close_on_drop`] was called, so that
/// no way of giving up can make a cut transfer look complete. The reset is armed from the start, for
/// a proxy that is killed.
pub struct BufferedIo<E: Io>(Box<RefCell<Side<E>>>);

impl<E: Io> BufferedIo<E> {
    /// Wraps `io`, and charges its buffer to `account`.
    pub fn new(mut io: E, account: &Rc<BufferAccount>) -> Self {
        io.reset_on_drop();
        Self(Box::new(RefCell::new(Side {
            io,
            held: BytesMut::new(),
            ended: false,
            blocked: false,
            write_failure: None,
            finished: false,
            is_bulk: false,
            closes_cleanly: false,
            reset_check: None,
            idle_checks: 0,
            held_capacity: 0,
            delivered: (0, None),
            charge: account.charge(0),
        })))
    }

    /// Borrows its state.
    pub fn side(&self) -> RefMut<'_, Side<E>> {
        self.0.borrow_mut()
    }
}

/// The state of a [`BufferedIo`].
pub struct Side<E: Io> {
    io: E,
    /// Bytes read from the stream and not yet passed on.
    pub held: BytesMut,
    /// The peer's FIN follows `held`.
    pub ended: bool,
    /// The last write had to wait.
    pub blocked: bool,
    /// A write failed, and it and later ones were discarded. Failing them would lose what the peer
    /// sent before it left, such as an early answer to an upload. Reading reports the end.
    pub write_failure: Option<io::ErrorKind>,
    finished: bool,
    /// Whether the last read was large enough for the next to be spliced.
    pub(crate) is_bulk: bool,
    closes_cleanly: bool,
    reset_check: Option<Pin<Box<Sleep>>>,
    /// Checks for a reset since a byte last moved.
    idle_checks: u32,
    /// The size of the buffer under `held`, which does not shrink as that is consumed.
    held_capacity: usize,
    /// The account's check at which [`Io::delivered`] was last asked, and its answer.
    delivered: (u32, Option<u64>),
    charge: Charge,
}

impl<E: Io> Side<E> {
    /// Reads from the stream, passing over `held`.
    pub fn poll_read_fresh(
        &mut self,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buf.remaining();
        if !self.ended && room > 0 {
            ready!(Pin::new(&mut self.io).poll_read(cx, buf))?;
            let (ended, left) = (buf.remaining() == room, buf.remaining());
            if left > 0 && (self.is_bulk || room - left >= SPLICE_THRESHOLD) {
                self.io.wake_if_readable();
            }
            // A socket reports its reset once, and a write may have been told. Only EPIPE says that
            // a FIN came first.
            match self.write_failure {
                Some(kind) if ended && kind != io::ErrorKind::BrokenPipe => {
                    return Poll::Ready(Err(kind.into()));
                }
                _ => self.ended = ended,
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Keeps `bytes`, which were read from this side, until they can be passed on.
    pub fn hold(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.held.extend_from_slice(bytes);
            self.held_capacity = self.held_capacity.max(self.held.capacity());
            self.charge.set(self.held_capacity);
        }
    }

    /// Drops the first `count` held bytes, and the buffer with the last of them.
    pub fn consume(&mut self, count: usize) {
        self.held.advance(count);
        if self.held.is_empty() {
            (self.held, self.held_capacity) = (BytesMut::new(), 0);
            self.charge.set(0);
        }
        if count > 0 {
            self.idle_checks = 0;
        }
    }

    /// Writes what the stream takes. A failure goes to [`Self::write_failure`].
    pub fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<usize> {
        let written = Pin::new(&mut self.io).poll_write(cx, bytes);
        self.blocked = written.is_pending();
        if self.blocked {
            self.watch_reader();
        } else {
            self.note_written();
        }
        Poll::Ready(ready!(written).unwrap_or_else(|error| {
            self.write_failure.get_or_insert(error.kind());
            bytes.len()
        }))
    }

    /// Splices what has arrived to `to`, and holds what that does not take. Returns the bytes read,
    /// or `None` if it is time for [`Self::poll_read_fresh`].
    pub(crate) fn splice_to(&mut self, to: &mut Side<impl Io>) -> io::Result<Option<usize>> {
        let limit = match self.charge.account.limits.memory.window() {
            window @ MemoryBudget::FULL_WINDOW => window,
            _ => self.read_limit(),
        };
        let Some(spliced) = splice(&mut self.io, &mut to.io, limit)? else {
            return Ok(None);
        };
        match spliced.written {
            Ok(written) => {
                self.hold(&spliced.rest);
                if written > 0 {
                    to.note_written();
                }
            }
            Err(error) => _ = to.write_failure.get_or_insert(error.kind()),
        }
        Ok(Some(spliced.read))
    }

    fn note_written(&mut self) {
        self.idle_checks = 0;
        if self.charge.account.is_any_write_progress.get() {
            self.charge.account.note_progress();
        }
    }

    /// Counts it as progress if the reader has taken anything, although too little for a write.
    fn watch_reader(&mut self) {
        let account = &self.charge.account;
        if self.delivered.0 != account.checks() {
            let now = (account.checks(), self.io.delivered());
            if std::mem::replace(&mut self.delivered, now).1 != now.1 {
                account.note_progress();
            }
        }
    }

    /// The most to read at once, given that all of it may have to be held.
    pub fn read_limit(&self) -> usize {
        self.charge.account.limits.memory.window() / 4
    }

    /// Sends a FIN, unless one was sent. That fails only after a reset, which reading reports.
    pub fn poll_finish(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.finished {
            let _ = ready!(Pin::new(&mut self.io).poll_shutdown(cx));
            self.finished = true;
        }
        Poll::Ready(())
    }

    /// Notices a reset while nothing reads this side, and a long silence after its FIN.
    pub fn poll_reset(&mut self, cx: &mut Context<'_>) -> Poll<io::Error> {
        loop {
            let check = self
                .reset_check
                .get_or_insert_with(|| Box::pin(sleep(RESET_CHECK)));
            ready!(check.as_mut().poll(cx));
            self.reset_check = None;
            if let Some(error) = self.io.take_error() {
                return Poll::Ready(error);
            }
            // The first check may come at any time after the last byte.
            let (account, silence) = (&self.charge.account, RESET_CHECK * self.idle_checks);
            if self.ended && silence >= account.limits.half_closed_timeout {
                account.hit(Limit::Deadline);
                return Poll::Ready(io::Error::new(io::ErrorKind::TimedOut, HalfClosedTimeout));
            }
            self.idle_checks = if self.ended { self.idle_checks + 1 } else { 0 };
        }
    }

    /// See [`Io::take_error`].
    pub fn take_error(&mut self) -> Option<io::Error> {
        self.io.take_error()
    }

    /// See [`Io::delivered`].
    pub fn delivered(&self) -> Option<u64> {
        self.io.delivered()
    }

    /// See [`Io::unread`]. It leaves out `held`.
    pub fn unread(&self) -> usize {
        self.io.unread()
    }

    /// Declares that nothing is cut short, so the stream may close cleanly.
    pub fn close_on_drop(&mut self) {
        self.closes_cleanly = true;
    }
}

impl<E: Io> Drop for Side<E> {
    fn drop(&mut self) {
        if self.closes_cleanly {
            self.io.close_on_drop();
        }
    }
}

/// What another process needs of a [`Side`], besides its socket.
#[derive(Clone)]
pub struct SavedSide {
    held: Vec<u8>,
    ended: bool,
    write_failure: Option<io::ErrorKind>,
    finished: bool,
    idle_checks: u32,
}

codec! {
    struct SavedSide { held, ended, write_failure, finished, idle_checks } check |it| {
        it.idle_checks < u32::MAX / 2
    }
}

impl<E: Io> Side<E> {
    /// The stream itself.
    pub fn io(&mut self) -> &mut E {
        &mut self.io
    }

    /// Copies its state.
    #[cold]
    pub fn save(&self) -> SavedSide {
        let Self {
            ref held,
            ended,
            write_failure,
            finished,
            idle_checks,
            // Set only just before the side is dropped.
            closes_cleanly: _,
            // The next read or write finds these again.
            blocked: _,
            is_bulk: _,
            reset_check: _,
            delivered: _,
            io: _,
            held_capacity: _,
            charge: _,
        } = *self;
        SavedSide {
            held: held.to_vec(),
            ended,
            write_failure,
            finished,
            idle_checks,
        }
    }

    /// Has a side that is new go on from `saved`.
    #[cold]
    pub fn restore(&mut self, saved: SavedSide) {
        self.hold(&saved.held);
        (self.ended, self.finished) = (saved.ended, saved.finished);
        (self.write_failure, self.idle_checks) = (saved.write_failure, saved.idle_checks);
    }
}
