//! HTTP/2: a connection that several workers share, and one exchange on it.

use std::cell::Cell;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use http::Response;
use tokio::io::AsyncReadExt;
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::parser::Events;
use super::receiver::Receiver;
use super::request::Prepared;
use crate::client::dial::Stream;
use crate::client::{Cause, Dialer, Failure};
use crate::mix::Row;

/// Bodies are dropped as they arrive, so wide windows cost nothing. These are Go's.
const STREAM_WINDOW: u32 = 4 << 20;
const CONNECTION_WINDOW: u32 = 1 << 30;
const MAX_HEADERS: u32 = 256 << 10;

/// One of `-c` connections, opened by whichever of its workers first needs it.
pub(crate) struct Channel {
    pub(super) dialer: Rc<Dialer>,
    current: Mutex<Option<Rc<Connection>>>,
}

/// Closed when its link and every exchange have let go of it.
struct Connection {
    sender: SendRequest<Bytes>,
    calls_left: Cell<u64>,
    /// Reply heads received.
    answers: Cell<u64>,
    _driver: AbortOnDropHandle<()>,
}

pub(super) enum Opened {
    H2(Exchange),
    /// The server chose another protocol in TLS.
    Refused(Stream),
}

impl Channel {
    pub(in crate::client) fn new(dialer: Rc<Dialer>) -> Self {
        Self {
            dialer,
            current: Mutex::new(None),
        }
    }

    /// Prepares a call, on a new connection that will serve `lifetime` calls if need be.
    pub(super) async fn open(&self, lifetime: u64) -> Result<Opened, Failure> {
        let mut current = self.current.lock().await;
        if let Some(connection) = current.take().filter(|c| c.calls_left.get() > 0) {
            *current = Some(connection.clone());
            // This fails after a GOAWAY or a close. Nothing has been sent, so it is not a retry.
            if let Ok(exchange) = Exchange::new(connection).await {
                return Ok(Opened::H2(exchange));
            }
            *current = None;
        }
        let stream = self.dialer.connect().await?;
        if stream.h2 == Some(false) {
            return Ok(Opened::Refused(stream));
        }
        let connection = Rc::new(Box::pin(Connection::new(stream, lifetime)).await?);
        *current = Some(connection.clone());
        Ok(Opened::H2(Exchange::new(connection).await?))
    }

    /// Prepares a call that only HTTP/2 can carry.
    pub(in crate::client) async fn exchange(&self) -> Result<Exchange, Failure> {
        match self.open(u64::MAX).await? {
            Opened::H2(exchange) => Ok(exchange),
            Opened::Refused(_) => Err(Failure::new(
                Cause::Tls,
                "the server did not choose h2 in TLS",
            )),
        }
    }
}

impl Connection {
    async fn new(stream: Stream, lifetime: u64) -> Result<Self, Failure> {
        let (sender, driver) = h2::client::Builder::new()
            .enable_push(false)
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_header_list_size(MAX_HEADERS)
            // Until the server states its limit. A stream beyond that would be refused.
            .initial_max_send_streams(1)
            .handshake(stream.io)
            .await?;
        // Each stream gets the connection's error.
        let driver = tokio::task::spawn_local(async move { drop(driver.await) });
        Ok(Self {
            sender,
            calls_left: Cell::new(lifetime),
            answers: Cell::new(0),
            _driver: AbortOnDropHandle::new(driver),
        })
    }
}

/// One stream's hold on its connection.
pub(in crate::client) struct Exchange {
    connection: Rc<Connection>,
    sender: SendRequest<Bytes>,
    answers_before: u64,
}

impl Exchange {
    async fn new(connection: Rc<Connection>) -> Result<Self, h2::Error> {
        let sender = connection.sender.clone().ready().await?;
        connection.calls_left.update(|left| left.saturating_sub(1));
        Ok(Self {
            answers_before: connection.answers.get(),
            connection,
            sender,
        })
    }

    /// Sends a whole request, and waits for the head of its reply.
    pub(in crate::client) async fn send(
        &mut self,
        head: http::Request<()>,
        body: Bytes,
    ) -> Result<Response<RecvStream>, Failure> {
        let response = self.request((head, body))?;
        self.answer(response).await
    }

    /// Queues a whole request.
    #[inline]
    fn request(
        &mut self,
        (head, body): (http::Request<()>, Bytes),
    ) -> Result<ResponseFuture, Failure> {
        let sent = self.sender.send_request(head, body.is_empty());
        let (response, mut stream) = sent.map_err(Failure::unanswered)?;
        if !body.is_empty() {
            stream.send_data(body, true)?;
        }
        Ok(response)
    }

    /// Sends the head of a request whose body follows bit by bit.
    pub(in crate::client) fn start(
        &mut self,
        head: http::Request<()>,
    ) -> Result<(ResponseFuture, SendStream<Bytes>), Failure> {
        self.sender
            .send_request(head, false)
            .map_err(Failure::unanswered)
    }

    pub(in crate::client) async fn answer(
        &self,
        response: ResponseFuture,
    ) -> Result<Response<RecvStream>, Failure> {
        let response = response.await;
        let stream_was_reset = |error: &h2::Error| error.is_reset() && error.is_remote();
        if response.as_ref().err().is_none_or(stream_was_reset) {
            self.connection.answers.update(|answers| answers + 1);
        }
        response.map_err(|error| match error.is_remote() {
            true => Failure::unanswered(error),
            false => self.explain(error, false),
        })
    }

    /// Passes a reply's body to `take`, piece by piece.
    pub(in crate::client) async fn read(
        &self,
        body: &mut RecvStream,
        mut take: impl FnMut(&[u8]) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        poll_fn(|cx| self.poll_read(cx, body, &mut take)).await
    }

    fn poll_read(
        &self,
        cx: &mut Context<'_>,
        body: &mut RecvStream,
        mut take: impl FnMut(&[u8]) -> Result<(), Failure>,
    ) -> Poll<Result<(), Failure>> {
        while let Some(piece) = ready!(body.poll_data(cx)) {
            let piece = piece.map_err(|error| self.explain(error, true))?;
            take(&piece)?;
            body.flow_control()
                .release_capacity(piece.len())
                .map_err(Failure::from)?;
        }
        Poll::Ready(Ok(()))
    }

    /// The cause of a stream's `error`; `begun` tells whether its reply had begun.
    fn explain(&self, error: h2::Error, begun: bool) -> Failure {
        // h2 itself resets a stream that ends short of its Content-Length.
        if begun && error.is_library() && error.is_reset() {
            return Failure::ended(true);
        }
        let Some(kind) = error.get_io().map(io::Error::kind) else {
            return error.into();
        };
        // A stream that a GOAWAY spared sees only the close that follows.
        let cx = &mut Context::from_waker(Waker::noop());
        match (self.connection.sender.clone().poll_ready(cx), kind) {
            (Poll::Ready(Err(cause)), _) if cause.is_go_away() => cause.into(),
            (_, ErrorKind::BrokenPipe | ErrorKind::UnexpectedEof) => Failure::ended(begun),
            _ => error.into(),
        }
    }
}

/// A call that ends with no answer on any stream since its start may have found a dead
/// connection, so no further call is sent there.
impl Drop for Exchange {
    fn drop(&mut self) {
        if self.connection.answers.get() == self.answers_before {
            self.connection.calls_left.set(0);
        }
    }
}

pub(super) async fn call(
    mut exchange: Exchange,
    prepared: &Prepared,
    row: Row<'_>,
    receiver: &mut Receiver<'_>,
) -> Result<(), Failure> {
    let response = exchange.request(prepared.for_h2(row)?)?;
    receive(&exchange, response, receiver).await
}

/// Sends standard input as the body, while the reply is read.
pub(super) async fn stream_stdin(
    mut exchange: Exchange,
    head: http::Request<()>,
    receiver: &mut Receiver<'_>,
) -> Result<(), Failure> {
    let (response, stream) = exchange.start(head)?;
    tokio::select! {
        received = receive(&exchange, response, receiver) => received,
        Err(error) = send_stdin(stream) => {
            Err(Failure::new(Cause::Resources, format!("cannot read standard input: {error}")))
        }
    }
}

/// The stream's own errors are left for the reply to report.
async fn send_stdin(mut stream: SendStream<Bytes>) -> io::Result<()> {
    let (mut stdin, mut buffer) = (tokio::io::stdin(), vec![0; 16 << 10]);
    loop {
        if !has_room(&mut stream, buffer.len()).await {
            return Ok(());
        }
        let length = stdin.read(&mut buffer).await?;
        let piece = Bytes::copy_from_slice(&buffer[..length]);
        if stream.send_data(piece, length == 0).is_err() || length == 0 {
            return Ok(());
        }
    }
}

/// Waits until some of `length` bytes can be sent, which bounds what is queued. False if none ever can.
pub(in crate::client) async fn has_room(stream: &mut SendStream<Bytes>, length: usize) -> bool {
    stream.reserve_capacity(length);
    while stream.capacity() == 0 {
        if !matches!(poll_fn(|cx| stream.poll_capacity(cx)).await, Some(Ok(_))) {
            return false;
        }
    }
    true
}

async fn receive(
    exchange: &Exchange,
    response: ResponseFuture,
    receiver: &mut Receiver<'_>,
) -> Result<(), Failure> {
    let mut body = {
        let response = exchange.answer(response).await?;
        let header = |name: &str| {
            response
                .headers()
                .get(name)
                .map(http::HeaderValue::as_bytes)
        };
        receiver.begin(response.status().as_u16(), header);
        response.into_body()
    };
    poll_fn(|cx| {
        let read = exchange.poll_read(cx, &mut body, |piece| receiver.body(piece));
        if read.is_pending() {
            receiver.mark_first_byte();
        }
        read
    })
    .await
}
