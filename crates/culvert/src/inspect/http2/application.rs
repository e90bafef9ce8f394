//! The HTTP/2 connections to the application: one, and another if that one says GOAWAY while the
//! client's requests are on their way.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use h2::client::{Builder, Connection, SendRequest};
use tokio::net::TcpStream;
use tokio::sync::Mutex;

use crate::inspect::link::{Link, poll_again};
use crate::inspect::session::Session;
use crate::inspect::{Error, limits};

/// What RFC 9113 advises servers to allow, and so what we assume until the application says.
const ASSUMED_STREAMS: usize = 100;

pub(super) struct Application {
    /// The connection made before the client spoke, until a request is allowed to use it.
    unused: RefCell<Option<Link<TcpStream>>>,
    sender: RefCell<Option<SendRequest<Bytes>>>,
    connections: RefCell<Vec<Connection<Link<TcpStream>, Bytes>>>,
    connecting: Mutex<()>,
    leaving: Cell<bool>,
}

impl Application {
    pub(super) fn new(link: Link<TcpStream>) -> Self {
        // HTTP/2 marks the end of every message, so a FIN cannot make a cut one look complete.
        link.side().settle();
        Self {
            unused: RefCell::new(Some(link)),
            sender: RefCell::default(),
            connections: RefCell::default(),
            connecting: Mutex::new(()),
            leaving: Cell::new(false),
        }
    }

    /// Whether the application has closed a connection, or asked us to.
    pub(super) fn is_leaving(&self) -> bool {
        self.leaving.get()
    }

    /// Moves bytes. Errors reach the streams that they affect.
    pub(super) fn drive(&self, cx: &mut Context<'_>) {
        self.connections
            .borrow_mut()
            .retain_mut(|connection| Pin::new(connection).poll(cx).is_pending());
        let closed = self
            .unused
            .borrow_mut()
            .take_if(|link| has_closed(link, cx));
        let refusing = self
            .sender
            .borrow_mut()
            .take_if(|sender| matches!(sender.poll_ready(cx), Poll::Ready(Err(_))));
        if closed.is_some() || refusing.is_some() {
            self.leaving.set(true);
        }
    }

    pub(super) async fn sender(&self, session: &Session) -> Result<SendRequest<Bytes>, Error> {
        let current = self.sender.borrow().clone();
        match current {
            Some(sender) => Ok(sender),
            None => Box::pin(self.connect(session)).await,
        }
    }

    async fn connect(&self, session: &Session) -> Result<SendRequest<Bytes>, Error> {
        let _turn = self.connecting.lock().await;
        if let Some(sender) = &*self.sender.borrow() {
            return Ok(sender.clone());
        }
        let link = match self.unused.take() {
            Some(link) => link,
            None => Link::new(session.dial().await?),
        };
        link.side().settle();
        let (sender, connection) = Builder::new()
            .enable_push(false)
            .initial_max_send_streams(ASSUMED_STREAMS)
            .initial_window_size(limits::STREAM_WINDOW)
            .initial_connection_window_size(limits::CONNECTION_WINDOW)
            .max_header_list_size(limits::HEAD_BYTES as u32)
            .max_send_buffer_size(limits::STREAM_SEND_BYTES)
            .max_concurrent_reset_streams(limits::STREAMS as usize)
            .handshake(link)
            .await?;
        self.connections.borrow_mut().push(connection);
        self.sender.replace(Some(sender.clone()));
        poll_again().await;
        Ok(sender)
    }

    /// Writes what is queued, resets included, and says GOAWAY. No stream may be left.
    pub(super) async fn close(&self) {
        self.sender.take();
        poll_fn(|cx| {
            self.drive(cx);
            if self.connections.borrow().is_empty() {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;
    }
}

/// Reads ahead, as far as a server's opening frames can reasonably go.
fn has_closed(link: &Link<TcpStream>, cx: &mut Context<'_>) -> bool {
    let mut side = link.side();
    while side.held.len() < limits::HEAD_BYTES {
        match side.poll_fill(cx) {
            Poll::Ready(Ok(true)) => {}
            Poll::Ready(_) => return true,
            Poll::Pending => break,
        }
    }
    false
}
