//! The application, as the client's side sees it.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use culvert_net::Io;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::state::Driver;

/// Stands in for the application's socket. What is written to it is judged before the application
/// gets it, and what is read from it is the application's responses and the proxy's own.
pub struct HttpIo {
    pub(super) driver: Rc<RefCell<Driver>>,
    pub(super) resets_on_drop: bool,
}

impl Io for HttpIo {
    fn reset_on_drop(&mut self) {
        self.resets_on_drop = true;
    }

    fn close_on_drop(&mut self) {
        self.resets_on_drop = false;
    }

    fn take_error(&mut self) -> Option<io::Error> {
        self.driver.borrow_mut().take_error()
    }

    fn delivered(&self) -> Option<u64> {
        let driver = self.driver.borrow();
        let sockets = driver.upstreams.iter().filter_map(|it| it.socket.as_ref());
        sockets.map(|socket| socket.side().delivered()).sum()
    }
}

impl Drop for HttpIo {
    fn drop(&mut self) {
        self.driver.borrow_mut().on_client_gone(self.resets_on_drop);
    }
}

impl AsyncRead for HttpIo {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.driver.borrow_mut().poll_read(cx, buf)
    }
}

impl AsyncWrite for HttpIo {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.driver.borrow_mut().poll_write(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.driver.borrow_mut().poll_shutdown(cx).map(Ok)
    }
}
