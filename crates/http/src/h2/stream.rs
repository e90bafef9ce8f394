//! One HTTP/2 request: through the filters, and then to the application and back.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use culvert_proto::h2::FloodGuard;
use h2::client::ResponseFuture;
use h2::server::SendResponse;
use h2::{Reason, RecvStream};
use http::request::Parts;
use http::{HeaderValue, Request, Response};

use super::body::{BodyError, BodyRelay, RecvBody};
use super::header_size::{FIELD_OVERHEAD, head_size, memory_size};
use super::send_queue::SendQueue;
use super::trailers::LargeBlocks;
use super::upstream::Upstream;
use crate::limits;
use crate::local_reply::LocalReply;
use crate::manager::{ActiveRequest, ConnectionManager};

/// The most 1xx responses passed on for one request. Flow control does not hold them back.
const INFORMATIONAL_RESPONSES: u8 = 16;

/// About what this task and h2 keep for a stream, besides its head and its data.
const STREAM_OVERHEAD: usize = 2048;

pub(super) async fn serve(
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
    manager: &Rc<ConnectionManager>,
    upstream: &Upstream,
    flood_guard: &RefCell<FloodGuard>,
    send_queue: &Rc<SendQueue>,
    large_blocks: &Rc<LargeBlocks>,
) {
    let (mut head, body) = request.into_parts();
    trim_values(&mut head);
    let size = head_size(&head);
    let started = if size > limits::HEAD_BYTES {
        manager
            .filters()
            .on_malformed(&"an HTTP/2 head that is too large");
        Err(manager.refuse(&head, LocalReply::HEAD_TOO_LARGE))
    } else {
        manager.start_request(&mut head, true)
    };
    let active = match started {
        Ok(active) => active,
        Err(response) => {
            credit(flood_guard);
            return send_local_reply(&mut respond, response);
        }
    };

    // The head is kept for as long as the stream lasts, to be checked again.
    let _charge = manager
        .account
        .charge(STREAM_OVERHEAD + size + FIELD_OVERHEAD * head.headers.len());
    let mut body = RecvBody::new(body, large_blocks.clone(), &manager.account);
    let mut permit = pin!(upstream.acquire(manager));
    let permit = poll_fn(|cx| {
        if active.poll_revoked(cx).is_ready() || respond.poll_reset(cx).is_ready() {
            return Poll::Ready(None);
        }
        let permit = permit.as_mut().poll(cx);
        if permit.is_pending() {
            body.buffer_frames(cx);
        }
        permit.map(Some)
    });
    let Some(permit) = permit.await else {
        return respond.send_reset(Reason::INTERNAL_ERROR);
    };
    let ended = body.is_end_stream();
    let request = Request::from_parts(head, ());
    let sent =
        permit.and_then(|mut permit| Ok((permit.sender.send_request(request, ended)?, permit)));
    let ((response, upload), permit) = match sent {
        Ok(sent) => sent,
        Err(error) => {
            manager.filters().on_upstream_error(&error);
            return send_local_reply(&mut respond, active.local_reply(LocalReply::UNAVAILABLE));
        }
    };

    let mut exchange = Exchange {
        upload: BodyRelay::new(body, upload, permit.send_queue.clone()),
        download: None,
        response,
        respond,
        send_queue: send_queue.clone(),
        large_blocks: permit.large_blocks.clone(),
        informational: 0,
    };
    let result = poll_fn(|cx| match active.poll_revoked(cx) {
        Poll::Ready(()) => Poll::Ready(Err(Abort::Revoked)),
        Poll::Pending => exchange.poll(cx, manager, &active, flood_guard),
    })
    .await;
    let reason = match result {
        Ok(()) => return,
        Err(Abort::Revoked) => Reason::INTERNAL_ERROR,
        Err(Abort::Reply(reply)) => return exchange.reply(active.local_reply(reply)),
        Err(Abort::Downstream(reason)) => reason,
        Err(Abort::Upstream(error)) => match mirrored_reason(&error) {
            Some(reason) => reason,
            None if exchange.download.is_some() => Reason::INTERNAL_ERROR,
            None => {
                manager.filters().on_upstream_error(&error);
                return exchange.reply(active.local_reply(LocalReply::UNAVAILABLE));
            }
        },
    };
    exchange.respond.send_reset(reason);
    exchange.upload.to.send_reset(reason);
}

/// Lets the client send the frames that an honest one answers a part of a response with.
fn credit(flood_guard: &RefCell<FloodGuard>) {
    flood_guard
        .borrow_mut()
        .on_response_part(limits::STREAM_SEND_BYTES);
}

/// An application may ignore white space around a value, as it would in HTTP/1, so policy must too.
fn trim_values(head: &mut Parts) {
    for value in head.headers.values_mut() {
        let trimmed = value.as_bytes().trim_ascii();
        if trimmed.len() < value.len()
            && let Ok(trimmed) = HeaderValue::from_bytes(trimmed)
        {
            *value = trimmed;
        }
    }
}

fn send_local_reply(respond: &mut SendResponse<Bytes>, response: Response<Bytes>) {
    let (head, text) = response.into_parts();
    let response = Response::from_parts(head, ());
    // These fail only if the client has reset the stream.
    if let Ok(mut body) = respond.send_response(response, text.is_empty())
        && !text.is_empty()
    {
        let _ = body.send_data(text, true);
    }
}

/// The code to pass on, if the peer chose one or promised that it had not begun on the request.
fn mirrored_reason(error: &h2::Error) -> Option<Reason> {
    match error.reason().filter(|_| error.is_remote())? {
        reason if error.is_reset() => Some(reason),
        Reason::NO_ERROR => Some(Reason::REFUSED_STREAM),
        _ => None,
    }
}

/// Why an exchange ended early.
enum Abort {
    /// Policy no longer allows it.
    Revoked,
    /// A filter refused the response.
    Reply(LocalReply),
    Downstream(Reason),
    Upstream(h2::Error),
}

impl Abort {
    fn downstream(error: h2::Error) -> Self {
        Self::Downstream(
            error
                .reason()
                .filter(|_| !error.is_go_away())
                .unwrap_or(Reason::INTERNAL_ERROR),
        )
    }
}

struct Exchange {
    upload: BodyRelay,
    download: Option<BodyRelay>,
    response: ResponseFuture,
    respond: SendResponse<Bytes>,
    /// That of the client's connection.
    send_queue: Rc<SendQueue>,
    /// Those of the application's connection.
    large_blocks: Rc<LargeBlocks>,
    informational: u8,
}

impl Exchange {
    /// Gives up on the application, and answers in its place.
    fn reply(&mut self, response: Response<Bytes>) {
        self.upload.to.send_reset(Reason::INTERNAL_ERROR);
        send_local_reply(&mut self.respond, response);
    }

    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        manager: &ConnectionManager,
        active: &ActiveRequest,
        flood_guard: &RefCell<FloodGuard>,
    ) -> Poll<Result<(), Abort>> {
        match self
            .upload
            .poll(cx, |trailers| manager.on_request_trailers(trailers), || ())
        {
            Poll::Ready(Err(BodyError::Source(error))) => {
                return Poll::Ready(Err(Abort::downstream(error)));
            }
            // An application may stop the upload and still answer in full.
            Poll::Ready(Err(BodyError::Sink(_))) => self.upload.ended = true,
            Poll::Ready(Ok(())) | Poll::Pending => {}
        }
        if self.download.is_none() {
            self.download = Some(ready!(self.poll_response(cx, manager, active))?);
            credit(flood_guard);
        }
        if let Some(download) = &mut self.download {
            ready!(download.poll(cx, |_| (), || credit(flood_guard))).map_err(
                |error| match error {
                    BodyError::Source(error) => Abort::Upstream(error),
                    BodyError::Sink(error) => Abort::downstream(error),
                },
            )?;
        }
        if self.upload.ended {
            Poll::Ready(Ok(()))
        } else {
            Poll::Pending
        }
    }

    fn poll_response(
        &mut self,
        cx: &mut Context<'_>,
        manager: &ConnectionManager,
        active: &ActiveRequest,
    ) -> Poll<Result<BodyRelay, Abort>> {
        while let Poll::Ready(Some(response)) = self.response.poll_informational(cx) {
            let response = response.map_err(Abort::Upstream)?;
            if self.informational < INFORMATIONAL_RESPONSES {
                self.informational += 1;
                self.send_queue.note_frame(memory_size(response.headers()));
                self.respond
                    .send_informational(response)
                    .map_err(Abort::downstream)?;
            }
        }
        let Poll::Ready(response) = Pin::new(&mut self.response).poll(cx) else {
            return self
                .respond
                .poll_reset(cx)
                .map(|reset| Err(reset.map_or_else(Abort::downstream, Abort::Downstream)));
        };
        let (head, body) = response.map_err(Abort::Upstream)?.into_parts();
        if let Err(reply) = active.on_response(&head) {
            return Poll::Ready(Err(Abort::Reply(reply)));
        }
        let body = RecvBody::new(body, self.large_blocks.clone(), &manager.account);
        self.send_queue.note_frame(memory_size(&head.headers));
        manager.account.note_progress();
        let response = Response::from_parts(head, ());
        let to = self
            .respond
            .send_response(response, body.is_end_stream())
            .map_err(Abort::downstream)?;
        Poll::Ready(Ok(BodyRelay::new(body, to, self.send_queue.clone())))
    }
}
