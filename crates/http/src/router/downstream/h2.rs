//! A caller's HTTP/2 connection, whose exchanges run side by side in its task.

use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll};

use bytes::Bytes;
use culvert_net::Io;
use culvert_proto::h1::Malformed;
use culvert_proto::head::Head;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use h2::RecvStream;
use h2::server::{Builder, SendResponse};
use http::Response;
use tokio::time::timeout;

use super::backlog::{Backlog, Counted};
use crate::Error;
use crate::limits::{HEAD_BYTES, HEAD_TIME};
use crate::router::caller::Downstream;
use crate::router::connection::{Connection, Resolver};
use crate::router::frame::{Fault, Frame, Stream, head_len};
use crate::router::h2_stream::{self, Sender};
use crate::router::{exchange, limits};

struct Exchange<'a> {
    backlog: &'a Backlog,
    body: RecvStream,
    respond: SendResponse<Bytes>,
    /// Present once the final head has been sent.
    sender: Option<Sender>,
    informational: u8,
}

/// h2 queues informational responses without limit, so any after this many are dropped.
const INFORMATIONAL: u8 = 16;

pub(in crate::router) async fn serve<R: Resolver>(
    io: impl Io,
    connection: &Connection<R>,
) -> Result<(), Error> {
    let (backlog, mut charge) = (&Backlog::default(), connection.account.charge(0));
    let handshake = Builder::new()
        .max_concurrent_streams(limits::STREAMS)
        .initial_window_size(limits::STREAM_WINDOW)
        .initial_connection_window_size(limits::CONNECTION_WINDOW)
        .data_frame_budget(limits::FRAME_OVERHEAD_BYTES)
        .max_send_buffer_size(limits::BATCH_BYTES)
        .max_header_list_size(HEAD_BYTES as u32)
        .max_pending_accept_reset_streams(limits::STREAMS as usize)
        .handshake(Counted(io, backlog));
    let server = timeout(HEAD_TIME, handshake).await;
    let mut server = server
        .map_err(|_| Error::HeadTimeout)?
        .map_err(io::Error::other)?;
    let (mut exchanges, mut has_gone_away) = (FuturesUnordered::new(), false);
    poll_fn(|cx| {
        if connection.is_draining.get() && !std::mem::replace(&mut has_gone_away, true) {
            server.graceful_shutdown();
        }
        // What the exchanges send is then written in this same turn.
        while let Poll::Ready(Some(())) = exchanges.poll_next_unpin(cx) {}
        let mut has_accepted = false;
        while let Poll::Ready(accepted) = server.poll_accept(cx) {
            match accepted {
                Some(Ok((request, respond))) => {
                    exchanges.push(serve_stream(connection, backlog, request, respond))
                }
                // Most callers close without a GOAWAY.
                Some(Err(error)) if !(error.is_io() && exchanges.is_empty()) => {
                    return Poll::Ready(Err(io::Error::other(error).into()));
                }
                _ => return Poll::Ready(Ok(())),
            }
            has_accepted = true;
        }
        charge.set(backlog.settle());
        while has_accepted && exchanges.poll_next_unpin(cx) == Poll::Ready(Some(())) {}
        Poll::Pending
    })
    .await
}

async fn serve_stream<R: Resolver>(
    connection: &Connection<R>,
    backlog: &Backlog,
    request: http::Request<RecvStream>,
    respond: SendResponse<Bytes>,
) {
    let (head, body) = request.into_parts();
    let (head, has_body) = (
        http::Request::from_parts(head, ()).into(),
        !body.is_end_stream(),
    );
    let mut exchange = Exchange {
        backlog,
        body,
        respond,
        sender: None,
        informational: 0,
    };
    if let Err(failure) = exchange::serve(connection, &mut exchange, head, has_body).await {
        exchange.respond.send_reset(failure.reset_reason());
    }
}

fn response(head: &Head) -> Result<Response<()>, Fault> {
    let mut response = Response::new(());
    *response.status_mut() = head.status.try_into().map_err(|_| Malformed::Head)?;
    *response.headers_mut() = h2_stream::to_header_map(head)?;
    Ok(response)
}

impl Downstream for Exchange<'_> {
    fn send_informational(&mut self, head: &mut Head) -> Result<(), Fault> {
        head.remove("content-length");
        if self.informational < INFORMATIONAL {
            self.informational += 1;
            // If the stream has been reset, that shows in the next turn.
            let _ = self.respond.send_informational(response(head)?);
        }
        Ok(())
    }

    fn send_head(&mut self, head: &mut Head, has_body: bool) -> Result<(), Fault> {
        self.backlog.add(head_len(head));
        let stream = self.respond.send_response(response(head)?, !has_body)?;
        self.sender = Some(Sender::new(stream));
        Ok(())
    }

    /// It can end its stream without sending the body.
    fn withholds_body(&self) -> bool {
        false
    }
}

impl Stream for Exchange<'_> {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Fault>> {
        h2_stream::poll_frame(&mut self.body, cx)
    }

    fn send(&mut self, frame: Frame) -> Result<(), Fault> {
        self.backlog.add(frame.len());
        self.sender.as_mut().ok_or(Fault::EOF)?.send(frame);
        Ok(())
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        (self.sender.as_mut()).map_or(Poll::Ready(Ok(())), |it| it.poll_flush(cx))
    }

    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<Fault> {
        match &mut self.sender {
            Some(sender) => sender.stream.poll_reset(cx).map(h2_stream::gone),
            None => self.respond.poll_reset(cx).map(h2_stream::gone),
        }
    }
}
