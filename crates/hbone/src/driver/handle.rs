//! How the task that owns a connection reaches its stream inside the tunnel.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use culvert_net::Io;
use culvert_proto::h2::StreamId;

use super::SharedTunnel;
use super::stream_relay::StreamRelay;
use crate::{ErrorCode, Request, Response, StreamError, TunnelError};

/// How long a server that has sent GOAWAY is given to answer a CONNECT. A draining ztunnel counts
/// the last requests as received, yet never answers them. This is long enough for a server that
/// will, and leaves time to ask another within an application's usual timeout.
const GO_AWAY_GRACE: Duration = Duration::from_millis(500);

/// Owns one stream. Dropping it resets whatever of the stream is still open.
pub(crate) struct StreamHandle {
    pub(crate) tunnel: SharedTunnel,
    pub(crate) id: StreamId,
    /// What the peer is told if the stream is dropped before it has a socket.
    code: ErrorCode,
}

impl StreamHandle {
    pub(super) fn new(tunnel: SharedTunnel, id: StreamId) -> Self {
        Self {
            tunnel,
            id,
            code: ErrorCode::CANCEL,
        }
    }

    /// For a stream that another process has answered.
    pub(crate) fn restored(tunnel: SharedTunnel, id: StreamId) -> Self {
        let code = ErrorCode::CONNECT_ERROR;
        Self { tunnel, id, code }
    }

    /// Sends a CONNECT.
    pub(crate) fn open(shared: &SharedTunnel, request: &Request) -> Result<Self, StreamError> {
        let id = shared.borrow_mut().open(request, Instant::now())?;
        Ok(Self::new(shared.clone(), id))
    }

    /// Answers a CONNECT.
    pub(crate) fn respond(&mut self, response: &Response) {
        self.tunnel.borrow_mut().respond(self.id, response);
        // After a whole response, this only asks the client to stop (RFC 9113, section 8.1).
        self.code = match response.status {
            http::StatusCode::OK => ErrorCode::CONNECT_ERROR,
            _ => ErrorCode::NO_ERROR,
        };
    }

    pub(crate) fn attach(&self, socket: Box<dyn Io>) {
        if let Some(stream) = self.tunnel.borrow_mut().streams.get_mut(&self.id) {
            stream.attach(socket);
        }
    }

    /// Waits for the answer to our CONNECT.
    pub(crate) async fn response(&self) -> Result<Response, StreamError> {
        let before_go_away = poll_fn(|cx| match self.poll(cx, StreamRelay::poll_response) {
            Poll::Pending if self.tunnel.borrow().state.peer_is_leaving => Poll::Ready(None),
            answer => answer.map(Some),
        });
        if let Some(answer) = before_go_away.await {
            return answer;
        }
        let answer = poll_fn(|cx| self.poll(cx, StreamRelay::poll_response));
        let late = tokio::time::timeout(GO_AWAY_GRACE, answer).await;
        late.unwrap_or(Err(StreamError::Refused))
    }

    pub(crate) async fn cancelled(&self) -> StreamError {
        let poll_cancelled =
            |stream: &mut StreamRelay, cx: &Context<'_>| stream.poll_cancelled(cx).map(Ok);
        let (Ok(error) | Err(error)) = poll_fn(|cx| self.poll(cx, poll_cancelled)).await;
        error
    }

    pub(crate) async fn peek(&self, seen: &mut Vec<u8>) -> bool {
        let peeked = poll_fn(|cx| self.poll(cx, |stream, cx| stream.poll_peek(cx, seen).map(Ok)));
        peeked.await.unwrap_or(false)
    }

    pub(crate) fn poll_outcome(&self, cx: &Context<'_>) -> Poll<Result<(), StreamError>> {
        self.poll(cx, StreamRelay::poll_outcome)
    }

    fn poll<T>(
        &self,
        cx: &Context<'_>,
        poll: impl FnOnce(&mut StreamRelay, &Context<'_>) -> Poll<Result<T, StreamError>>,
    ) -> Poll<Result<T, StreamError>> {
        match self.tunnel.borrow_mut().streams.get_mut(&self.id) {
            Some(stream) => poll(stream, cx),
            None => Poll::Ready(Err(TunnelError::Closed.into())),
        }
    }
}

impl Drop for StreamHandle {
    fn drop(&mut self) {
        self.tunnel.borrow_mut().remove(self.id, self.code);
    }
}
