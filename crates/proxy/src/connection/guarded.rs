//! Keeps HTTP requests out of a connection that was allowed as something else.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use culvert_net::Io;
use culvert_net::waker::{park, unpark};
use culvert_proto::sniff::SmugglingGuard;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

/// How long a line that is like a request waits for the server to show what it speaks.
const HOLD_TIME: Duration = Duration::from_secs(1);

/// A server. A write to it fails where the client's bytes could be read as a request.
pub(super) struct Guarded<S> {
    server: S,
    guard: SmugglingGuard,
    /// The bytes that the guard has let by, and the server has yet to take.
    admitted: usize,
    /// Present while a line is held back.
    hold: Option<Pin<Box<Sleep>>>,
    writer: Option<Waker>,
}

impl<S> Guarded<S> {
    pub(super) fn new(server: S) -> Self {
        Self {
            server,
            guard: SmugglingGuard::default(),
            admitted: 0,
            hold: None,
            writer: None,
        }
    }
}

impl<S: Io> Io for Guarded<S> {
    fn reset_on_drop(&mut self) {
        self.server.reset_on_drop();
    }

    fn close_on_drop(&mut self) {
        self.server.close_on_drop();
    }

    fn wake_if_readable(&mut self) {
        self.server.wake_if_readable();
    }

    fn take_error(&mut self) -> Option<io::Error> {
        self.server.take_error()
    }

    fn delivered(&self) -> Option<u64> {
        self.server.delivered()
    }

    fn unread(&self) -> usize {
        self.server.unread()
    }
}

impl<S: Io> AsyncRead for Guarded<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.server).poll_read(cx, buf))?;
        if buf.filled().len() > before {
            self.guard.on_server_data(&buf.filled()[before..]);
            unpark(&mut self.writer);
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: Io> AsyncWrite for Guarded<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let (this, refusal) = (self.get_mut(), || {
            io::Error::other(culvert_http::Error::HttpInOpaqueFlow)
        });
        if this.admitted == 0 && !buf.is_empty() {
            this.admitted = this.guard.admit(buf).ok_or_else(refusal)?;
            if this.admitted == 0 {
                park(&mut this.writer, cx);
                let hold = this.hold.get_or_insert_with(|| Box::pin(sleep(HOLD_TIME)));
                return hold.as_mut().poll(cx).map(|()| Err(refusal()));
            }
            this.hold = None;
        }
        let admitted = &buf[..buf.len().min(this.admitted)];
        let written = ready!(Pin::new(&mut this.server).poll_write(cx, admitted))?;
        this.admitted -= written;
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.server).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.server).poll_shutdown(cx)
    }
}
