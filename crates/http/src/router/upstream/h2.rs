//! An HTTP/2 connection to an endpoint, and one request on it.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;

use bytes::Bytes;
use culvert_proto::h1::{MAX_RESPONSE_HEAD_BYTES, Malformed};
use culvert_proto::head::Head;
use h2::RecvStream;
use h2::client::{Builder, ResponseFuture, SendRequest};
use http::{Request, Response, Uri};
use percent_encoding::{AsciiSet, percent_encode};
use tokio::task::spawn_local;
use tracing::debug;

use super::host::Transport;
use crate::router::frame::{Fault, Frame, Stream};
use crate::router::h2_stream::{self, Sender};
use crate::router::limits;

/// HTTP/1 callers send these raw, and the `http` crate takes them only escaped.
const NOT_IN_URI: &AsciiSet = &AsciiSet::EMPTY.add(b'"').add(b'<').add(b'>').add(b'`');

/// It closes once this and all of its requests have been dropped.
pub(super) struct Connection {
    sender: RefCell<SendRequest<Bytes>>,
    open: Cell<usize>,
    /// When its last request ended.
    last_used: Cell<Instant>,
}

/// Dropping it cancels it.
pub(in crate::router) struct Exchange {
    connection: Rc<Connection>,
    sender: Sender,
    response: ResponseFuture,
    body: Option<RecvStream>,
}

impl Connection {
    pub(super) async fn new(Transport { mut io, permit }: Transport) -> Result<Self, h2::Error> {
        // Each stream says for itself whether it has ended.
        io.close_on_drop();
        let (sender, connection) = Builder::new()
            .enable_push(false)
            .initial_max_send_streams(limits::ASSUMED_STREAMS)
            .initial_window_size(limits::STREAM_WINDOW)
            .initial_connection_window_size(limits::CONNECTION_WINDOW)
            .data_frame_budget(limits::FRAME_OVERHEAD_BYTES)
            .max_send_buffer_size(limits::BATCH_BYTES)
            .max_header_list_size(MAX_RESPONSE_HEAD_BYTES as u32)
            .max_concurrent_reset_streams(limits::STREAMS as usize)
            .handshake(io)
            .await?;
        spawn_local(async move {
            if let Err(error) = connection.await {
                debug!(target: "http", %error, "a connection to an endpoint failed");
            }
            drop(permit);
        });
        Ok(Self {
            sender: sender.into(),
            open: Cell::new(0),
            last_used: Instant::now().into(),
        })
    }

    /// False once it has failed, or the endpoint has sent a GOAWAY.
    pub(super) fn is_usable(&self) -> bool {
        let mut probe = self.sender.borrow().clone();
        let ready = probe.poll_ready(&mut Context::from_waker(Waker::noop()));
        !matches!(ready, Poll::Ready(Err(_)))
    }

    pub(super) fn has_room(&self) -> bool {
        self.open.get() < self.sender.borrow().current_max_send_streams()
    }

    /// Since when it has had no request open.
    pub(super) fn idle_since(&self) -> Option<Instant> {
        (self.open.get() == 0).then(|| self.last_used.get())
    }

    pub(super) fn start(self: &Rc<Self>, head: &Head, has_body: bool) -> Result<Exchange, Fault> {
        let target = head.target();
        let target = match target.iter().any(|byte| b"\"<>`".contains(byte)) {
            true => Cow::Owned(percent_encode(target, NOT_IN_URI).to_string().into_bytes()),
            false => Cow::Borrowed(target),
        };
        let uri = Uri::builder()
            .scheme("http")
            .authority(head.get("host").unwrap_or_default())
            .path_and_query(&*target);
        let mut request = Request::new(());
        *request.uri_mut() = uri.build().map_err(|_| Malformed::Head)?;
        *request.method_mut() = head.method().try_into().map_err(|_| Malformed::Head)?;
        *request.headers_mut() = h2_stream::to_header_map(head)?;
        // A handle can have only one request that waits for its stream to open.
        let mut sender = self.sender.borrow().clone();
        let (response, stream) = sender.send_request(request, !has_body)?;
        self.open.update(|open| open + 1);
        Ok(Exchange {
            connection: self.clone(),
            sender: Sender::new(stream),
            response,
            body: None,
        })
    }
}

impl Exchange {
    pub(super) fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<(Head, bool), Fault>> {
        let response = match ready!(self.response.poll_informational(cx)).transpose()? {
            // HTTP/2 has no such status.
            Some(response) if response.status() == 101 => {
                return Poll::Ready(Err(Malformed::Head.into()));
            }
            Some(informational) => informational,
            None => {
                let (head, body) = ready!(Pin::new(&mut self.response).poll(cx))?.into_parts();
                self.body = Some(body);
                Response::from_parts(head, ())
            }
        };
        let mut head = h2_stream::to_head(response.headers())?;
        head.status = response.status().as_u16();
        let has_body = self.body.as_ref().is_some_and(|it| !it.is_end_stream());
        Poll::Ready(Ok((head, has_body)))
    }
}

impl Stream for Exchange {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Fault>> {
        h2_stream::poll_frame(self.body.as_mut().ok_or(Fault::EOF)?, cx)
    }

    fn send(&mut self, frame: Frame) -> Result<(), Fault> {
        self.sender.send(frame);
        Ok(())
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        self.sender.poll_flush(cx)
    }

    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<Fault> {
        self.sender.stream.poll_reset(cx).map(h2_stream::gone)
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.connection.open.update(|open| open - 1);
        self.connection.last_used.set(Instant::now());
    }
}
