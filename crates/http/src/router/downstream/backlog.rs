//! The response bytes that h2 has taken, and has yet to write to a caller that is slow to read.
//!
//! An exchange is over once h2 has its whole response, so nothing else would count that memory.

use std::cell::Cell;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

#[derive(Default)]
pub(super) struct Backlog {
    bytes: Cell<usize>,
    /// Whether the last write had to wait.
    is_blocked: Cell<bool>,
}

/// A connection whose writes are taken off a backlog.
pub(super) struct Counted<'a, T>(pub(super) T, pub(super) &'a Backlog);

impl Backlog {
    pub(super) fn add(&self, bytes: usize) {
        self.bytes.update(|held| held + bytes);
    }

    /// To be asked once h2 has written what it can. It drops what a reset stream has left.
    pub(super) fn settle(&self) -> usize {
        if !self.is_blocked.get() {
            self.bytes.set(0);
        }
        self.bytes.get()
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Counted<'_, T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buf)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Counted<'_, T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.0).poll_write(cx, buf);
        self.1.is_blocked.set(written.is_pending());
        if let Poll::Ready(Ok(bytes)) = written {
            self.1.bytes.update(|held| held.saturating_sub(bytes));
        }
        written
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
