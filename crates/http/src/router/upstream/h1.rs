//! An HTTP/1 connection to an endpoint, which carries one request at a time.

use std::any::Any;
use std::task::{Context, Poll, Waker, ready};

use culvert_proto::h1::{self, Framing};
use culvert_proto::head::Head;

use super::host::Transport;
use crate::h1::keeps_alive;
use crate::router::codec::Codec;
use crate::router::failure::Failure;
use crate::router::frame::{Fault, Frame, Stream};

/// Dropping it resets it, so that an endpoint cannot take a part of a request for the whole.
pub(in crate::router) struct Connection {
    codec: Codec,
    _permit: Box<dyn Any>,
    is_head: bool,
    /// Whether it has carried an earlier request, and no byte has come for this one.
    may_be_stale: bool,
    /// Whether this request's response has come, and lets another follow.
    keeps_alive: bool,
}

impl Connection {
    pub(super) fn new(transport: Transport) -> Self {
        Self {
            codec: Codec::new(transport.io),
            _permit: transport.permit,
            is_head: false,
            may_be_stale: false,
            keeps_alive: false,
        }
    }

    /// Queues the head of a request.
    pub(super) fn start(&mut self, head: &Head) -> Result<(), Fault> {
        self.may_be_stale = std::mem::take(&mut self.keeps_alive);
        self.is_head = head.method() == b"HEAD";
        self.codec.leaving = Framing::of_request(head)?;
        h1::encode_request(head, self.codec.output());
        Ok(())
    }

    pub(super) fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(Head, bool), Failure>> {
        let read = ready!(self.codec.poll_head(cx, h1::parse_response));
        let is_stale = std::mem::take(&mut self.may_be_stale) && self.codec.unused() == 0;
        Poll::Ready(match read.and_then(|head| head.ok_or(Fault::EOF)) {
            Ok(head) => self.on_response(head).map_err(Failure::Upstream),
            Err(fault) if is_stale => Err(Failure::Stale(fault)),
            Err(fault) => Err(Failure::Upstream(fault)),
        })
    }

    fn on_response(&mut self, mut head: Head) -> Result<(Head, bool), Fault> {
        if head.status == 101 {
            self.codec.expect_body(Framing::UntilClose);
            self.codec.leaving = Framing::UntilClose;
            return Ok((head, true));
        }
        let framing = Framing::of_response(&head, self.is_head)?;
        // These describe the body that a GET would have had.
        if !self.is_head && head.status != 304 {
            framing.declare(&mut head)?;
        }
        self.keeps_alive = head.status >= 200 && keeps_alive(&head);
        self.codec.expect_body(framing);
        remove_hop_by_hop(&mut head);
        Ok((head, framing != Framing::Done))
    }

    /// Whether its last exchange is whole, and the endpoint has neither closed it nor sent more.
    pub(super) fn is_reusable(&mut self) -> bool {
        let (codec, cx) = (&mut self.codec, &mut Context::from_waker(Waker::noop()));
        self.keeps_alive
            && codec.has_written_all()
            && !codec.is_reading_body()
            && !codec.has_peer_ended
            && codec.unused() == 0
            && codec.poll_fill(cx).is_pending()
    }

    /// Ends it with a FIN, unless it has an unfinished request.
    pub(super) fn close(mut self) {
        if matches!(self.codec.leaving, Framing::Done | Framing::UntilClose)
            && !self.codec.is_reading_body()
        {
            self.codec.io.close_on_drop();
        }
    }
}

/// Removes what speaks of this connection alone (RFC 9110, section 7.6.1).
fn remove_hop_by_hop(head: &mut Head) {
    let is_kept = |name: &&[u8]| {
        let names = ["close", "keep-alive", "content-length", "transfer-encoding"];
        names
            .iter()
            .any(|it| name.eq_ignore_ascii_case(it.as_bytes()))
    };
    let named = Vec::from_iter(
        head.tokens("connection")
            .filter(|it| !is_kept(it))
            .map(Vec::from),
    );
    if !named.is_empty() {
        head.retain(|field| !named.iter().any(|it| it.eq_ignore_ascii_case(field.name)));
    }
    for name in ["connection", "keep-alive", "proxy-connection"] {
        head.remove(name);
    }
}

impl Stream for Connection {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Fault>> {
        self.codec.poll_frame(cx)
    }

    fn send(&mut self, frame: Frame) -> Result<(), Fault> {
        self.codec.send(frame)
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        self.codec.poll_flush(cx)
    }

    /// Only for after its response. With a FIN it may still be reading, so only a failure counts.
    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<Fault> {
        while !self.codec.has_peer_ended {
            if let Err(fault) = ready!(self.codec.poll_fill(cx)) {
                return Poll::Ready(fault);
            }
            self.keeps_alive = false;
            self.codec.discard();
        }
        Poll::Pending
    }
}
