//! Shows an [`Observer`] the bytes that have been read from a connection, or written to it. Every
//! call returns just what the connection itself did.

use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use culvert_net::Io;
use culvert_proto::Role;
use culvert_proto::observe::Parser;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::observer::Observer;

/// A connection whose bytes an [`Observer`] sees, for as long as it has one.
pub struct Observed<E> {
    io: E,
    /// Who is at its other end.
    peer: Role,
    observer: Option<Box<Observer>>,
}

impl<E> Observed<E> {
    /// Wraps the connection from the client.
    pub fn client(io: E, observer: Option<Box<Observer>>) -> Self {
        let peer = Role::Client;
        Self { io, peer, observer }
    }

    /// Wraps the connection to the server.
    pub fn server(io: E, observer: Option<Box<Observer>>) -> Self {
        let peer = Role::Server;
        Self { io, peer, observer }
    }

    /// The connection itself.
    pub fn io(&mut self) -> &mut E {
        &mut self.io
    }

    /// Copies what the observer knows, if there still is one.
    pub fn save(&self) -> Option<Parser> {
        Some(self.observer.as_ref()?.parser.clone())
    }

    /// Drops the observer, and leaves its open requests for another process to report.
    pub fn release(&mut self) {
        self.observer = None;
    }

    /// The time, if there is an observer to need it. For a write it is read first, since the server
    /// that the write wakes may take this core until it has answered.
    fn now(&self) -> Option<Instant> {
        self.observer.is_some().then(Instant::now)
    }

    fn observe(&mut self, from: Role, bytes: &[u8], now: Option<Instant>) {
        if let Some(now) = now.filter(|_| !bytes.is_empty()) {
            self.tell(|observer| observer.on_data(from, bytes, now));
        }
    }

    fn end(&mut self, from: Role) {
        self.tell(|observer| {
            observer.on_end(from);
            true
        });
    }

    /// A server that takes no more may still have answered, so only a client is gone by then.
    fn fail_write(&mut self) {
        if self.peer == Role::Client {
            self.close(Role::Client);
        }
    }

    fn close(&mut self, by: Role) {
        self.tell(|observer| {
            observer.on_close(by);
            false
        });
    }

    /// Keeps the observer only if `call` returns true. A panic in it must not reach the tunnel.
    fn tell(&mut self, call: impl FnOnce(&mut Observer) -> bool) {
        (self.observer).take_if(|it| !catch_unwind(AssertUnwindSafe(|| call(it))).unwrap_or(false));
    }
}

/// Had the wrapped side failed, that would have shown already.
impl<E> Drop for Observed<E> {
    fn drop(&mut self) {
        self.close(self.peer.peer());
    }
}

impl<E: Io> Io for Observed<E> {
    fn reset_on_drop(&mut self) {
        self.io.reset_on_drop();
    }

    fn close_on_drop(&mut self) {
        self.io.close_on_drop();
    }

    fn wake_if_readable(&mut self) {
        self.io.wake_if_readable();
    }

    fn take_error(&mut self) -> Option<io::Error> {
        let peer = self.peer;
        self.io.take_error().inspect(|_| self.close(peer))
    }

    fn delivered(&self) -> Option<u64> {
        self.io.delivered()
    }

    fn unread(&self) -> usize {
        self.io.unread()
    }

    fn spliceable(&self) -> Option<BorrowedFd<'_>> {
        self.io.spliceable().filter(|_| self.observer.is_none())
    }

    fn count_spliced(&mut self, read: usize, written: usize) {
        self.io.count_spliced(read, written);
    }
}

impl<E: Io> AsyncRead for Observed<E> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (peer, before) = (self.peer, buf.filled().len());
        let result = ready!(Pin::new(&mut self.io).poll_read(cx, buf));
        match (&result, &buf.filled()[before..]) {
            (Err(_), _) => self.close(peer),
            (Ok(()), []) if buf.remaining() > 0 => self.end(peer),
            (Ok(()), bytes) => {
                let now = self.now();
                self.observe(peer, bytes, now);
            }
        }
        Poll::Ready(result)
    }
}

impl<E: AsyncWrite + Unpin> AsyncWrite for Observed<E> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let (from, now) = (self.peer.peer(), self.now());
        let written = ready!(Pin::new(&mut self.io).poll_write(cx, buf))
            .inspect_err(|_| self.fail_write())?;
        self.observe(from, &buf[..written], now);
        Poll::Ready(Ok(written))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let now = self.now();
        let written = ready!(Pin::new(&mut self.io).poll_write_vectored(cx, bufs))
            .inspect_err(|_| self.fail_write())?;
        let (from, mut left) = (self.peer.peer(), written);
        for buf in bufs {
            let part = &buf[..left.min(buf.len())];
            self.observe(from, part, now);
            left -= part.len();
        }
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let from = self.peer.peer();
        self.end(from);
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::rc::Rc;
    use std::task::Waker;
    use std::time::Duration;

    use culvert_proto::stats::RequestStats;

    use super::*;
    use crate::reporter::{Names, RequestReporter};

    const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n";
    const SERVICE_TIME: Duration = Duration::from_millis(20);

    /// Has done all its work by the time that a write to it returns.
    struct PreemptingServer;

    impl AsyncWrite for PreemptingServer {
        fn poll_write(
            self: Pin<&mut Self>,
            _: &mut Context<'_>,
            buf: &[u8],
        ) -> Poll<io::Result<usize>> {
            std::thread::sleep(SERVICE_TIME);
            Poll::Ready(Ok(buf.len()))
        }

        fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
            Poll::Ready(Ok(()))
        }

        fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
            Poll::Ready(Ok(()))
        }
    }

    impl RequestReporter for Rc<Cell<Duration>> {
        fn count(&self, _: &RequestStats, duration: Duration) {
            self.set(duration);
        }

        fn counts_requests(&self) -> bool {
            true
        }

        fn logs_requests(&self) -> bool {
            false
        }

        fn names(&self) -> Names<'_> {
            Names::default()
        }
    }

    #[test]
    fn a_duration_includes_what_the_server_did_during_the_write() {
        let (mut info, duration) = (
            crate::filter::tests::info(),
            Rc::<Cell<Duration>>::default(),
        );
        info.reporter = Box::new(duration.clone());
        let observer = Observer::new(info, None, <_>::default());
        let mut observed = Observed::server(PreemptingServer, Some(observer));
        let cx = &mut Context::from_waker(Waker::noop());
        assert!(
            Pin::new(&mut observed)
                .poll_write_vectored(cx, &[IoSlice::new(REQUEST)])
                .is_ready()
        );
        observed.observe(
            Role::Server,
            b"HTTP/1.1 204 No Content\r\n\r\n",
            observed.now(),
        );
        assert!(duration.get() >= SERVICE_TIME);
    }

    #[test]
    fn a_panic_ends_only_the_observation() {
        let policy = Box::new(|| panic!("a fault in the observer"));
        let observer = Observer::new(crate::filter::tests::info(), Some(policy), <_>::default());
        let mut observed = Observed::client((), Some(observer));
        observed.observe(Role::Client, REQUEST, observed.now());
        assert!(observed.observer.is_none());
    }
}
