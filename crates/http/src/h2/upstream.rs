//! The HTTP/2 connections to the application: one, and another if that one says GOAWAY while the
//! client's requests are on their way.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;
use culvert_net::BufferedIo;
use culvert_net::waker::poll_again;
use culvert_proto::h2::FrameScanner;
use h2::client::{Builder, Connection, SendRequest};
use tokio::io::{Join, join};
use tokio::net::TcpStream;
use tokio::sync::{Mutex, Notify};

use super::send_queue::SendQueue;
use super::trailers::{BlockSizeReader, H2_LIST_BYTES, LargeBlocks};
use crate::manager::ConnectionManager;
use crate::{Error, limits};

/// What RFC 9113 advises servers to allow, and so what we assume until the application says.
const ASSUMED_STREAMS: usize = 100;

pub(super) struct Upstream {
    /// The connection made before the client spoke, until a request is allowed to use it.
    unused: RefCell<Option<BufferedIo<TcpStream>>>,
    current: RefCell<Option<CurrentConnection>>,
    connections: RefCell<Vec<OpenConnection>>,
    connecting: Mutex<()>,
    /// Wakes the requests that wait for a [`StreamPermit`].
    room: Notify,
    going_away: Cell<bool>,
}

struct OpenConnection {
    connection:
        Connection<Join<BlockSizeReader<BufferedIo<TcpStream>>, BufferedIo<TcpStream>>, Bytes>,
    io: BufferedIo<TcpStream>,
    send_queue: Rc<SendQueue>,
    _permit: Option<Box<dyn Any>>,
}

/// The connection that takes new requests.
struct CurrentConnection {
    sender: SendRequest<Bytes>,
    io: BufferedIo<TcpStream>,
    send_queue: Rc<SendQueue>,
    large_blocks: Rc<LargeBlocks>,
    /// Each [`StreamPermit`] holds a reference.
    permits: Rc<()>,
}

impl CurrentConnection {
    fn has_room(&self) -> bool {
        let taken = Rc::strong_count(&self.permits) - 1;
        taken < self.sender.current_max_send_streams() && !self.io.side().blocked
    }
}

/// The right to open one stream now.
///
/// h2 would queue requests that cannot be sent yet, but it keeps those that are cancelled meanwhile
/// and sends them later. A client could grow that queue without bound, so requests wait here.
pub(super) struct StreamPermit<'a> {
    pub(super) sender: SendRequest<Bytes>,
    pub(super) send_queue: Rc<SendQueue>,
    pub(super) large_blocks: Rc<LargeBlocks>,
    room: &'a Notify,
    _taken: Rc<()>,
}

impl Drop for StreamPermit<'_> {
    fn drop(&mut self) {
        self.room.notify_one();
    }
}

impl Upstream {
    pub(super) fn new(io: BufferedIo<TcpStream>) -> Self {
        // HTTP/2 marks the end of every message, so a FIN cannot make a cut one look complete.
        io.side().close_on_drop();
        Self {
            unused: RefCell::new(Some(io)),
            current: RefCell::default(),
            connections: RefCell::default(),
            connecting: Mutex::new(()),
            room: Notify::new(),
            going_away: Cell::new(false),
        }
    }

    /// Whether the application has closed a connection, or asked us to.
    pub(super) fn is_going_away(&self) -> bool {
        self.going_away.get()
    }

    /// Moves bytes. Errors reach the streams that they affect.
    pub(super) fn drive(&self, cx: &mut Context<'_>) {
        let mut connections = self.connections.borrow_mut();
        connections.retain_mut(|open| {
            let is_open = Pin::new(&mut open.connection).poll(cx).is_pending();
            open.send_queue.update(is_open && open.io.side().blocked);
            is_open
        });
        let mut current = self.current.borrow_mut();
        let refusing =
            current.take_if(|current| matches!(current.sender.poll_ready(cx), Poll::Ready(Err(_))));
        let closed = self.unused.borrow_mut().take_if(|io| has_closed(io, cx));
        if refusing.is_some() || closed.is_some() {
            self.going_away.set(true);
            self.room.notify_waiters();
        } else if current.as_ref().is_some_and(CurrentConnection::has_room) {
            self.room.notify_one();
        }
    }

    pub(super) async fn acquire(
        &self,
        manager: &ConnectionManager,
    ) -> Result<StreamPermit<'_>, Error> {
        loop {
            let connected = match &*self.current.borrow() {
                Some(current) if current.has_room() => {
                    return Ok(StreamPermit {
                        sender: current.sender.clone(),
                        send_queue: current.send_queue.clone(),
                        large_blocks: current.large_blocks.clone(),
                        room: &self.room,
                        _taken: current.permits.clone(),
                    });
                }
                current => current.is_some(),
            };
            match connected {
                true => self.room.notified().await,
                false => Box::pin(self.connect(manager)).await?,
            }
        }
    }

    async fn connect(&self, manager: &ConnectionManager) -> Result<(), Error> {
        let _lock = self.connecting.lock().await;
        if self.current.borrow().is_some() {
            return Ok(());
        }
        // The caller's own permit covers only one connection.
        let is_second = !self.connections.borrow().is_empty();
        let _permit = is_second.then(|| manager.count_connection()).transpose()?;
        let io = match self.unused.take() {
            Some(io) => io,
            None => manager.dial().await?,
        };
        io.side().close_on_drop();
        let large_blocks = Rc::<LargeBlocks>::default();
        let reader =
            BlockSizeReader::new(io.clone(), FrameScanner::default(), large_blocks.clone());
        let (sender, connection) = Builder::new()
            .enable_push(false)
            .initial_max_send_streams(ASSUMED_STREAMS)
            .initial_window_size(limits::STREAM_WINDOW)
            .initial_connection_window_size(limits::CONNECTION_WINDOW)
            .max_header_list_size(H2_LIST_BYTES)
            .max_send_buffer_size(limits::STREAM_SEND_BYTES)
            .max_concurrent_reset_streams(limits::STREAMS as usize)
            .handshake(join(reader, io.clone()))
            .await?;
        let send_queue = SendQueue::new(&manager.account);
        self.connections.borrow_mut().push(OpenConnection {
            connection,
            io: io.clone(),
            send_queue: send_queue.clone(),
            _permit,
        });
        self.current.replace(Some(CurrentConnection {
            sender,
            io,
            send_queue,
            large_blocks,
            permits: Rc::default(),
        }));
        poll_again().await;
        Ok(())
    }

    /// Writes what is queued, resets included, and says GOAWAY. No stream may be left.
    pub(super) async fn close(&self) {
        self.current.take();
        self.unused.take();
        poll_fn(|cx| {
            self.drive(cx);
            match self.connections.borrow().is_empty() {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }
        })
        .await;
    }
}

/// Reads ahead, as far as a server's opening frames can reasonably go.
fn has_closed(io: &BufferedIo<TcpStream>, cx: &mut Context<'_>) -> bool {
    let mut side = io.side();
    while side.held.len() < limits::HEAD_BYTES {
        match side.poll_fill(cx) {
            Poll::Ready(Ok(true)) => {}
            Poll::Ready(_) => return true,
            Poll::Pending => break,
        }
    }
    false
}
