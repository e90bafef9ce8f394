//! Counts a connection's bytes as they flow.

use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use culvert_net::Io;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::metrics::ConnectionLog;

/// An endpoint whose bytes are added to a [`ConnectionLog`]. A socket must be one that
/// [resets on close](crate::sockets::reset_on_close), which a clean end undoes.
pub(crate) struct Metered<E: Io> {
    endpoint: E,
    log: Rc<ConnectionLog>,
    /// Whether the connection's client is at the other end, or its server.
    faces_client: bool,
    aborted: bool,
    /// Another process has the socket too, so its options must be left alone.
    is_released: bool,
    /// What was read from the endpoint before it had a flow. Boxed, since few have any.
    unread: Option<Box<Bytes>>,
}

impl<E: Io> Metered<E> {
    pub(crate) fn client(endpoint: E, log: &Rc<ConnectionLog>) -> Self {
        Self {
            endpoint,
            log: log.clone(),
            faces_client: true,
            aborted: false,
            is_released: false,
            unread: None,
        }
    }

    pub(crate) fn server(endpoint: E, log: &Rc<ConnectionLog>) -> Self {
        Self {
            endpoint,
            log: log.clone(),
            faces_client: false,
            aborted: false,
            is_released: false,
            unread: None,
        }
    }

    /// Has reads give `unread` first.
    pub(crate) fn starting_with(mut self, unread: Vec<u8>) -> Self {
        self.unread = (!unread.is_empty()).then(|| Box::new(unread.into()));
        self
    }

    pub(super) fn endpoint(&mut self) -> &mut E {
        &mut self.endpoint
    }

    /// What [`Self::starting_with`] was given, and has not been read.
    pub(super) fn unread_start(&self) -> Vec<u8> {
        (self.unread.as_ref()).map_or(Vec::new(), |unread| unread.to_vec())
    }

    /// Makes dropping it only close our copy of the endpoint.
    pub(super) fn release(&mut self) {
        self.is_released = true;
    }

    fn count(&self, from_client: bool, len: usize) -> usize {
        match from_client {
            true => self.log.add_received(len as u64),
            false => self.log.add_sent(len as u64),
        }
        len
    }
}

impl<E: Io> Drop for Metered<E> {
    fn drop(&mut self) {
        match self.aborted {
            _ if self.is_released => {}
            true => self.endpoint.reset_on_drop(),
            false => self.endpoint.close_on_drop(),
        }
    }
}

impl<E: Io> Io for Metered<E> {
    fn reset_on_drop(&mut self) {
        self.aborted = true;
    }

    fn close_on_drop(&mut self) {
        self.aborted = false;
    }

    fn wake_if_readable(&mut self) {
        self.endpoint.wake_if_readable();
    }

    fn take_error(&mut self) -> Option<io::Error> {
        self.endpoint.take_error()
    }

    fn delivered(&self) -> Option<u64> {
        self.endpoint.delivered()
    }

    fn unread(&self) -> usize {
        self.endpoint.unread()
    }

    fn spliceable(&self) -> Option<BorrowedFd<'_>> {
        self.endpoint.spliceable().filter(|_| self.unread.is_none())
    }

    fn count_spliced(&mut self, read: usize, written: usize) {
        self.count(self.faces_client, read);
        self.count(!self.faces_client, written);
    }
}

impl<E: Io> AsyncRead for Metered<E> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        match &mut self.unread {
            Some(unread) => {
                buf.put_slice(&unread.split_to(unread.len().min(buf.remaining())));
                self.unread.take_if(|unread| unread.is_empty());
            }
            None => ready!(Pin::new(&mut self.endpoint).poll_read(cx, buf))?,
        }
        self.count(self.faces_client, buf.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl<E: Io> AsyncWrite for Metered<E> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.endpoint).poll_write(cx, buf);
        written.map_ok(|len| self.count(!self.faces_client, len))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.endpoint).poll_write_vectored(cx, bufs);
        written.map_ok(|len| self.count(!self.faces_client, len))
    }

    fn is_write_vectored(&self) -> bool {
        self.endpoint.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.endpoint).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.endpoint).poll_shutdown(cx)
    }
}
