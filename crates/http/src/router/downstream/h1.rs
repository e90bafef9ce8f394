//! A caller's HTTP/1 connection: one exchange at a time, and then the close.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use culvert_net::{Io, Limit};
use culvert_proto::h1::{self, Framing, Malformed};
use culvert_proto::head::Head;
use http::Version;
use tokio::task::coop;
use tokio::time::{Sleep, sleep, timeout};

use crate::Error;
use crate::h1::keeps_alive;
use crate::limits::{HALF_CLOSED_WAIT_TIME, HEAD_BYTES, HEAD_TIME, LINGER_TIME};
use crate::local_reply::LocalReply;
use crate::router::caller::Downstream;
use crate::router::codec::Codec;
use crate::router::connection::{Connection, Resolver};
use crate::router::failure::Failure;
use crate::router::frame::{Fault, Frame, Stream};
use crate::router::request::Request;
use crate::router::{exchange, limits};

/// The connection, during one exchange.
struct Exchange<'a> {
    codec: &'a mut Codec,
    is_draining: &'a Cell<bool>,
    version: Version,
    is_head: bool,
    /// Whether another exchange may follow.
    keeps_alive: bool,
    /// The caller has asked whether to send its body, has not been told, and has sent none of it.
    awaits_continue: bool,
    is_upgraded: bool,
    /// Whether the response can have no body, whatever frames come for it.
    is_bodiless: bool,
    /// Runs while a caller that has sent its FIN is sent nothing.
    silence: Option<Pin<Box<Sleep>>>,
}

pub(in crate::router) async fn serve<R: Resolver>(
    io: Box<dyn Io>,
    connection: &Connection<R>,
) -> Result<(), Error> {
    let codec = &mut Codec::new(io);
    loop {
        // Refusals need no endpoint, so a caller could otherwise keep the worker to itself.
        coop::consume_budget().await;
        let (head, framing) = match next_head(codec, connection).await? {
            None => break,
            Some(Err(malformed)) => (Head::default(), Err(malformed)),
            Some(Ok(head)) => {
                let framing = Framing::of_request(&head);
                (head, framing)
            }
        };
        let mut exchange = Exchange::new(codec, &connection.is_draining, &head, framing);
        // Boxed, so that an idle connection does not hold the memory of a request.
        match framing.map(|it| it != Framing::Done) {
            Ok(has_body) => {
                Box::pin(exchange::serve(connection, &mut exchange, head, has_body)).await?
            }
            Err(malformed) => Box::pin(refuse(connection, &mut exchange, head, malformed)).await?,
        }
        if !exchange.keeps_alive || !skip_body(codec).await {
            break;
        }
    }
    close(codec).await;
    Ok(())
}

/// `None` if the connection is to be closed.
async fn next_head<R>(
    codec: &mut Codec,
    connection: &Connection<R>,
) -> Result<Option<Result<Head, Malformed>>, Error> {
    let (mut unfinished, mut idle) = (None, None);
    poll_fn(|cx| {
        if let Poll::Ready(read) = codec.poll_head(cx, h1::parse_request) {
            return Poll::Ready(match read {
                Ok(head) => Ok(head.map(Ok)),
                Err(Fault::Malformed(malformed)) => Ok(Some(Err(malformed))),
                Err(_) if codec.has_peer_ended => Ok(Some(Err(Malformed::Head))),
                Err(fault) => Err(Failure::Downstream(fault).into()),
            });
        }
        if codec.unused() > 0 {
            ready!(poll_timer(&mut unfinished, HEAD_TIME, cx));
            connection.account.hit(Limit::Deadline);
            return Poll::Ready(Err(Error::HeadTimeout));
        }
        match connection.is_draining.get() {
            true => poll_timer(&mut idle, limits::DRAIN_IDLE_TIME, cx).map(|()| Ok(None)),
            false => Poll::Pending,
        }
    })
    .await
}

/// Ready once `time` has passed since the first call.
fn poll_timer(
    timer: &mut Option<Pin<Box<Sleep>>>,
    time: Duration,
    cx: &mut Context<'_>,
) -> Poll<()> {
    timer
        .get_or_insert_with(|| Box::pin(sleep(time)))
        .as_mut()
        .poll(cx)
}

async fn refuse<R: Resolver>(
    connection: &Connection<R>,
    exchange: &mut Exchange<'_>,
    head: Head,
    why: Malformed,
) -> Result<(), Failure> {
    let mut request = Request::new(connection, exchange, head, false);
    connection.chain.borrow().on_malformed(&request.state, &why);
    if why != Malformed::HeadTooLarge {
        return request.reply(LocalReply::BAD_REQUEST, &[]).await;
    }
    connection.account.hit(Limit::HeaderSize);
    request.reply(LocalReply::HEAD_TOO_LARGE, &[]).await
}

/// Drops what is left of a request that has had its response. False if that is slow to come.
async fn skip_body(codec: &mut Codec) -> bool {
    if !codec.is_reading_body() {
        return true;
    }
    let skip = poll_fn(|cx| {
        while let Frame::Data(_) = ready!(codec.poll_frame(cx))? {}
        Poll::Ready(Ok::<_, Fault>(()))
    });
    matches!(Box::pin(timeout(LINGER_TIME, skip)).await, Ok(Ok(())))
}

/// Closing with unread data would send a reset, which can overtake the last response.
async fn close(codec: &mut Codec) {
    codec.shut_down();
    let linger = poll_fn(|cx| {
        ready!(codec.poll_flush(cx))?;
        while !codec.has_peer_ended {
            codec.discard();
            ready!(codec.poll_fill(cx))?;
        }
        Poll::Ready(Ok::<_, Fault>(()))
    });
    drop(Box::pin(timeout(LINGER_TIME, linger)).await);
    codec.io.close_on_drop();
}

impl<'a> Exchange<'a> {
    fn new(
        codec: &'a mut Codec,
        is_draining: &'a Cell<bool>,
        head: &Head,
        framing: Result<Framing, Malformed>,
    ) -> Self {
        codec.expect_body(framing.unwrap_or(Framing::Done));
        Self {
            awaits_continue: codec.is_reading_body()
                && codec.unused() == 0
                && head.version == Version::HTTP_11
                && head.has_only("expect", "100-continue"),
            codec,
            is_draining,
            version: head.version,
            is_head: head.method() == b"HEAD",
            keeps_alive: framing.is_ok() && keeps_alive(head),
            is_upgraded: false,
            is_bodiless: false,
            silence: None,
        }
    }

    /// Makes `head` say how its body will be sent to this caller, and returns that.
    fn frame(&self, head: &mut Head, has_body: bool) -> Result<Framing, Malformed> {
        head.version = Version::HTTP_11;
        let declared = Framing::of_response(head, self.is_head)?;
        let mut add =
            |name: &[u8], value: &[u8]| head.append(name, value).map_err(|_| Malformed::Head);
        let leaving = match (declared, has_body, self.version) {
            _ if self.is_bodiless => return Ok(Framing::Done),
            (Framing::UntilClose, false, _) => {
                add(b"content-length", b"0").map(|()| Framing::Done)?
            }
            (Framing::UntilClose, true, Version::HTTP_11) => {
                add(b"transfer-encoding", b"chunked").map(|()| Framing::SizeStart)?
            }
            (Framing::SizeStart, true, Version::HTTP_10) => Framing::UntilClose,
            (Framing::Done, ..) | (_, true, _) => declared,
            (_, false, _) => return Err(Malformed::Length),
        };
        leaving.declare(head).map(|()| leaving)
    }

    /// Whether the caller has sent a FIN behind its last request. That is how callers give up, but a few
    /// do it and still read the response.
    fn has_given_up(&self) -> bool {
        let codec = &self.codec;
        codec.has_peer_ended && codec.unused() == 0 && !codec.is_reading_body() && !self.is_upgraded
    }
}

impl Downstream for Exchange<'_> {
    fn send_informational(&mut self, head: &mut Head) -> Result<(), Fault> {
        // An HTTP/1.0 caller would take it for the final response.
        if self.version == Version::HTTP_11 {
            head.version = Version::HTTP_11;
            head.remove("content-length");
            head.remove("transfer-encoding");
            h1::encode_response(head, self.codec.output());
            self.awaits_continue &= head.status != 100;
        }
        Ok(())
    }

    fn send_head(&mut self, head: &mut Head, has_body: bool) -> Result<(), Fault> {
        if head.status == 101 {
            (self.is_upgraded, self.keeps_alive) = (true, false);
            self.codec.expect_body(Framing::UntilClose);
            self.codec.leaving = Framing::UntilClose;
        } else {
            self.is_bodiless = self.is_head || matches!(head.status, 204 | 304);
            self.codec.leaving = self.frame(head, has_body)?;
            self.keeps_alive &= !self.is_draining.get()
                && !self.awaits_continue
                && self.codec.leaving != Framing::UntilClose;
            let _ = match (self.keeps_alive, self.version) {
                (false, _) => head.set(b"connection", b"close"),
                (true, Version::HTTP_10) => head.set(b"connection", b"keep-alive"),
                (true, _) => Ok(()),
            };
        }
        (head.version, self.silence) = (self.version, None);
        h1::encode_response(head, self.codec.output());
        Ok(())
    }

    fn withholds_body(&self) -> bool {
        self.awaits_continue
    }
}

impl Stream for Exchange<'_> {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Fault>> {
        let frame = ready!(self.codec.poll_frame(cx));
        self.awaits_continue = false;
        self.keeps_alive &= frame.is_ok();
        Poll::Ready(frame)
    }

    fn send(&mut self, frame: Frame) -> Result<(), Fault> {
        self.silence = None;
        match self.is_bodiless {
            true => Ok(()),
            false => self.codec.send(frame),
        }
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        let flushed = self.codec.poll_flush(cx);
        match flushed {
            Poll::Pending => self.silence = None,
            // What was just sent has stopped the timer.
            Poll::Ready(_) if self.has_given_up() => {
                _ = poll_timer(&mut self.silence, HALF_CLOSED_WAIT_TIME, cx)
            }
            Poll::Ready(_) => {}
        }
        flushed
    }

    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<Fault> {
        while !self.codec.has_peer_ended && self.codec.unused() < HEAD_BYTES {
            if let Err(fault) = ready!(self.codec.poll_fill(cx)) {
                return Poll::Ready(fault);
            }
        }
        match self.has_given_up() {
            true => poll_timer(&mut self.silence, HALF_CLOSED_WAIT_TIME, cx).map(|()| Fault::EOF),
            false => Poll::Pending,
        }
    }
}
