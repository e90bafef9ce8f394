//! How the task that owns a connection reaches its flow inside the tunnel.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::Shared;
use super::flow::Flow;
use crate::http2::StreamId;
use crate::{Endpoint, ErrorCode, FlowError, Request, Response, TunnelError};

/// How long a server that has sent GOAWAY is given to answer a CONNECT. A draining ztunnel counts
/// the last requests as received, yet never answers them. This is long enough for a server that
/// will, and leaves time to ask another within an application's usual timeout.
const AFTER_GO_AWAY: Duration = Duration::from_millis(500);

/// Owns one flow. Dropping it resets whatever of the flow is still open.
pub(crate) struct Handle {
    tunnel: Shared,
    id: StreamId,
    /// What the peer is told if the flow is dropped before it has an endpoint.
    code: ErrorCode,
}

impl Handle {
    pub(super) fn new(tunnel: Shared, id: StreamId) -> Self {
        Self {
            tunnel,
            id,
            code: ErrorCode::CANCEL,
        }
    }

    /// Sends a CONNECT.
    pub(crate) fn open(shared: &Shared, request: &Request) -> Result<Self, FlowError> {
        let mut tunnel = shared.borrow_mut();
        let id = tunnel
            .session
            .open(request, Instant::now())
            .ok_or_else(|| tunnel.refusal())?;
        tunnel.add_flow(id);
        tunnel.ready.wake_task();
        Ok(Self::new(shared.clone(), id))
    }

    /// Answers a CONNECT.
    pub(crate) fn respond(&mut self, response: &Response) {
        let mut tunnel = self.tunnel.borrow_mut();
        tunnel.session.respond(self.id, response);
        tunnel.ready.wake_task();
        // After a whole response, this only asks the client to stop (RFC 9113, section 8.1).
        self.code = match response.status {
            http::StatusCode::OK => ErrorCode::CONNECT_ERROR,
            _ => ErrorCode::NO_ERROR,
        };
    }

    pub(crate) fn attach(&self, endpoint: Box<dyn Endpoint>) {
        if let Some(flow) = self.tunnel.borrow_mut().flows.get_mut(&self.id) {
            flow.attach(endpoint);
        }
    }

    /// Waits for the answer to our CONNECT.
    pub(crate) async fn response(&self) -> Result<Response, FlowError> {
        let before_go_away = poll_fn(|cx| match self.poll(cx, Flow::poll_response) {
            Poll::Pending if self.tunnel.borrow().peer_is_leaving => Poll::Ready(None),
            answer => answer.map(Some),
        });
        if let Some(answer) = before_go_away.await {
            return answer;
        }
        let answer = poll_fn(|cx| self.poll(cx, Flow::poll_response));
        let late = tokio::time::timeout(AFTER_GO_AWAY, answer).await;
        late.unwrap_or(Err(FlowError::Refused))
    }

    pub(crate) async fn cut(&self) -> FlowError {
        let poll_cut = |flow: &mut Flow, cx: &Context<'_>| flow.poll_cut(cx).map(Ok);
        let (Ok(error) | Err(error)) = poll_fn(|cx| self.poll(cx, poll_cut)).await;
        error
    }

    pub(crate) async fn peek(&self, seen: &mut Vec<u8>) -> bool {
        let peeked = poll_fn(|cx| self.poll(cx, |flow, cx| flow.poll_peek(cx, seen).map(Ok)));
        peeked.await.unwrap_or(false)
    }

    pub(crate) fn poll_outcome(&self, cx: &Context<'_>) -> Poll<Result<(), FlowError>> {
        self.poll(cx, Flow::poll_outcome)
    }

    fn poll<T>(
        &self,
        cx: &Context<'_>,
        poll: impl FnOnce(&mut Flow, &Context<'_>) -> Poll<Result<T, FlowError>>,
    ) -> Poll<Result<T, FlowError>> {
        match self.tunnel.borrow_mut().flows.get_mut(&self.id) {
            Some(flow) => poll(flow, cx),
            None => Poll::Ready(Err(TunnelError::Closed.into())),
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let tunnel = &mut *self.tunnel.borrow_mut();
        if let Some(flow) = tunnel.flows.remove(&self.id) {
            flow.abandon(self.code, &mut tunnel.session);
        }
        if tunnel.session.has_queued() || tunnel.flows.is_empty() {
            tunnel.ready.wake_task();
        }
    }
}
