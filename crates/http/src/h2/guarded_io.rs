//! The connection from an HTTP/2 client, as h2 sees it: behind the [`FloodGuard`], and with deadlines
//! on unfinished header blocks and on a client that stops reading.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use culvert_net::{BufferAccount, Charge, Limit};
use culvert_proto::h2::FloodGuard;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

use crate::limits;

pub(super) struct GuardedIo<T> {
    io: T,
    guard: Rc<RefCell<FloodGuard>>,
    block_charge: Charge,
    block_deadline: Deadline,
    write_deadline: Deadline,
}

impl<T> GuardedIo<T> {
    pub(super) fn new(io: T, guard: Rc<RefCell<FloodGuard>>, account: &Rc<BufferAccount>) -> Self {
        Self {
            io,
            guard,
            block_charge: account.charge(0),
            block_deadline: Deadline::new(limits::HEAD_TIME),
            write_deadline: Deadline::new(limits::WRITE_STALL_TIME),
        }
    }

    fn check(&mut self, bytes: &[u8]) -> io::Result<()> {
        let mut guard = self.guard.borrow_mut();
        let blocks = guard.blocks();
        if let Err(flood) = guard.receive(bytes, Instant::now) {
            self.block_charge.account.hit(Limit::FrameRate);
            return Err(io::Error::other(flood));
        }
        // Each block has a deadline of its own.
        if guard.blocks() != blocks {
            self.block_deadline.timer = None;
        }
        // h2 keeps a block both as it came and decoded.
        self.block_charge
            .set(2 * guard.unfinished_block().unwrap_or(0));
        Ok(())
    }

    fn written(
        &mut self,
        cx: &mut Context<'_>,
        poll: Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        if poll.is_pending() {
            let why = "the client stopped reading its connection";
            return self
                .write_deadline
                .poll(cx, why, &self.block_charge.account)
                .map(Err);
        }
        self.write_deadline.timer = None;
        poll
    }
}

/// A timer that starts only when something has to wait, which keeps it off the common path.
struct Deadline {
    limit: Duration,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Deadline {
    fn new(limit: Duration) -> Self {
        Self { limit, timer: None }
    }

    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        why: &str,
        account: &BufferAccount,
    ) -> Poll<io::Error> {
        ready!(
            self.timer
                .get_or_insert_with(|| Box::pin(sleep(self.limit)))
                .as_mut()
                .poll(cx)
        );
        account.hit(Limit::Deadline);
        Poll::Ready(io::Error::new(io::ErrorKind::TimedOut, why))
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for GuardedIo<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buf.filled().len();
        match Pin::new(&mut self.io).poll_read(cx, buf)? {
            Poll::Ready(()) => Poll::Ready(
                self.check(&buf.filled()[start..])
                    .inspect_err(|_| buf.set_filled(start)),
            ),
            Poll::Pending if self.guard.borrow().unfinished_block().is_some() => {
                let why = "a request head was left unfinished";
                let this = &mut *self;
                this.block_deadline
                    .poll(cx, why, &this.block_charge.account)
                    .map(Err)
            }
            Poll::Pending => Poll::Pending,
        }
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for GuardedIo<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut self.io).poll_write(cx, buf);
        self.written(cx, poll)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut self.io).poll_write_vectored(cx, bufs);
        self.written(cx, poll)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use culvert_proto::h2::flag::END_HEADERS;
    use culvert_proto::h2::kind::{CONTINUATION, DATA, HEADERS, PING, SETTINGS};
    use culvert_proto::h2::{PREFACE, TokenBucket};
    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
    use tokio::task::unconstrained;

    use super::*;

    fn frame(kind: u8, flags: u8, length: u8) -> Vec<u8> {
        [
            &[0, 0, length, kind, flags, 0, 0, 0, 1][..],
            &vec![0; length.into()],
        ]
        .concat()
    }

    async fn after(frames: &[u8]) -> (GuardedIo<DuplexStream>, DuplexStream) {
        let (near, mut far) = duplex(1 << 20);
        far.write_all(&[PREFACE, frames].concat()).await.unwrap();
        let mut io = GuardedIo::new(
            near,
            Rc::new(FloodGuard::new(Instant::now()).into()),
            &BufferAccount::new(Arc::default(), 0),
        );
        io.block_deadline.limit = Duration::ZERO;
        io.write_deadline.limit = Duration::ZERO;
        (io, far)
    }

    /// Reads all that was sent, and returns the error if that or a deadline causes one.
    async fn failure(io: &mut GuardedIo<DuplexStream>) -> Option<io::ErrorKind> {
        let mut bytes = Vec::new();
        let first_try = unconstrained(io.read_to_end(&mut bytes)).now_or_never();
        let result = match first_try {
            None if io.block_deadline.timer.is_none() => return None,
            None => io.read_to_end(&mut bytes).await,
            Some(result) => result,
        };
        Some(result.unwrap_err().kind())
    }

    #[tokio::test]
    async fn only_an_unfinished_block_has_a_deadline() {
        let (settings, open) = (frame(SETTINGS, 0, 6), frame(HEADERS, 0, 5));
        let close = frame(CONTINUATION, END_HEADERS, 5);
        for (frames, unfinished) in [
            (vec![], true),
            (settings[..10].to_vec(), true),
            (settings.clone(), false),
            ([&settings[..], &open].concat(), true),
            ([&settings[..], &open, &close[..12]].concat(), true),
            ([&settings[..], &open, &close].concat(), false),
            ([&settings[..], &frame(DATA, 0, 9)[..12]].concat(), false),
        ] {
            let (mut io, _far) = after(&frames).await;
            let expected = unfinished.then_some(io::ErrorKind::TimedOut);
            assert_eq!(failure(&mut io).await, expected, "{frames:?}");
        }
    }

    #[tokio::test]
    async fn a_flood_of_control_frames_fails_the_connection() {
        let burst = frame(PING, 0, 8).repeat(TokenBucket::BURST as usize);
        let (mut io, mut far) = after(&burst).await;
        assert_eq!(failure(&mut io).await, None);
        far.write_all(&burst.repeat(10)).await.unwrap();
        assert_eq!(failure(&mut io).await, Some(io::ErrorKind::Other));
    }

    #[tokio::test]
    async fn a_client_that_never_reads_is_dropped() {
        let (mut io, _far) = after(&[]).await;
        let error = io.write_all(&vec![0; 2 << 20]).await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
    }
}
