//! The HTTP/1 connection to the application.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use culvert_net::BufferedIo;
use culvert_net::waker::poll_again;
use http::{Request, Response, Version};
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, Connection, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::io::{Join, join};
use tokio::net::TcpStream;

use super::body::RequestBody;
use super::writer::{ExtraWrites, Writer};
use crate::limits;
use crate::manager::ConnectionManager;

/// Why a request got no response.
#[derive(Debug, thiserror::Error)]
pub(super) enum UpstreamError {
    #[error("cannot connect to the application: {0}")]
    Connect(#[from] io::Error),
    #[error("the application did not answer: {0}")]
    Exchange(#[from] hyper::Error),
}

pub(super) struct Upstream {
    io: RefCell<BufferedIo<TcpStream>>,
    /// hyper's half of the connection, which exists only while requests keep coming.
    client: RefCell<Option<Box<Client>>>,
    /// The connection can carry no further request.
    closed: Cell<bool>,
    /// The version of the last response on the connection.
    last_version: Cell<Option<Version>>,
    pub(super) extra_writes: Rc<RefCell<ExtraWrites>>,
}

type UpstreamIo = Join<BufferedIo<TcpStream>, Writer<TcpStream>>;

struct Client {
    sender: SendRequest<RequestBody>,
    connection: Connection<TokioIo<UpstreamIo>, RequestBody>,
}

impl Upstream {
    pub(super) fn new(io: BufferedIo<TcpStream>) -> Self {
        Self {
            io: RefCell::new(io),
            client: RefCell::default(),
            closed: Cell::new(false),
            last_version: Cell::new(None),
            extra_writes: Rc::default(),
        }
    }

    pub(super) fn io(&self) -> BufferedIo<TcpStream> {
        self.io.borrow().clone()
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed.get()
    }

    pub(super) fn has_answered(&self) -> bool {
        self.last_version.get().is_some()
    }

    /// Whether hyper holds bytes of a request that the application has yet to take.
    pub(super) fn has_unwritten_bytes(&self) -> bool {
        !self.closed.get() && self.io.borrow().side().blocked
    }

    /// Moves bytes, and notices when the connection closes.
    pub(super) fn drive(&self, cx: &mut Context<'_>) {
        if self.closed.get() {
            return;
        }
        let mut client = self.client.borrow_mut();
        let closed = match &mut *client {
            // Its errors reach whoever waits for the response or reads its body.
            Some(client) => Pin::new(&mut client.connection).poll(cx).is_ready(),
            None => {
                let io = self.io.borrow();
                let mut side = io.side();
                !side.held.is_empty() || side.poll_fill(cx).is_ready()
            }
        };
        self.closed.set(closed);
        if closed && let Some(client) = client.take() {
            // What followed a 101 belongs to the new protocol.
            let unread = client.connection.into_parts().read_buf;
            self.io.borrow().side().hold(&unread);
        }
    }

    /// Gives up hyper's buffers. Call it only between requests.
    pub(super) fn release_buffers(&self) {
        // After a request that was cut short, the next one would be read as its body.
        if self.has_unwritten_bytes() {
            self.closed.set(true);
        }
        self.client.take();
    }

    /// Sends a request, on a new connection if the old one closed before any of it was written.
    pub(super) async fn send(
        &self,
        mut request: Request<RequestBody>,
        manager: &ConnectionManager,
    ) -> Result<Response<Incoming>, UpstreamError> {
        // hyper would go on in HTTP/1.0, and send a chunked request without its body.
        if self.last_version.get() == Some(Version::HTTP_10) {
            self.release_buffers();
        }
        let mut dialled = false;
        loop {
            if self.closed.get() && !dialled {
                let io = manager.dial().await?;
                self.io.replace(io).side().close_on_drop();
                self.last_version.set(None);
                self.closed.set(false);
                dialled = true;
            }
            if self.client.borrow().is_none() && !self.closed.get() {
                // What was meant for an earlier connection must not reach this one.
                self.extra_writes.take();
                let writer = Writer {
                    io: self.io(),
                    extra_writes: self.extra_writes.clone(),
                };
                let client = Box::pin(handshake(writer)).await?;
                self.client.replace(Some(client));
                poll_again().await;
            }
            poll_fn(|cx| match &mut *self.client.borrow_mut() {
                Some(client) => client.sender.poll_ready(cx).map(drop),
                None => Poll::Ready(()),
            })
            .await;
            let response = match &mut *self.client.borrow_mut() {
                Some(client) => client.sender.try_send_request(request),
                None if dialled => return Err(io::Error::from(io::ErrorKind::BrokenPipe).into()),
                None => continue,
            };
            match response.await {
                Ok(response) => {
                    self.last_version.set(Some(response.version()));
                    return Ok(response);
                }
                Err(mut error) => match error.take_message() {
                    Some(unsent) if !dialled => request = unsent,
                    _ => return Err(error.into_error().into()),
                },
            }
            self.release_buffers();
            self.closed.set(true);
        }
    }
}

async fn handshake(writer: Writer<TcpStream>) -> hyper::Result<Box<Client>> {
    let (sender, connection) = Builder::new()
        .preserve_header_case(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .max_header_size(limits::HEAD_BYTES)
        .max_buf_size(limits::HTTP1_BUFFER_BYTES)
        .handshake(TokioIo::new(join(writer.io.clone(), writer)))
        .await?;
    Ok(Box::new(Client { sender, connection }))
}
