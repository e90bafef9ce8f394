//! One request and its response.

use culvert_codec::codec;
use culvert_net::Limit;
use culvert_proto::h1::{self, Framing, Malformed};
use culvert_proto::head::Head;
use culvert_proto::stats::ResponseFlag;
use http::Version;

use super::body::Body;
use super::reader::HeadReader;
use crate::filter::RequestState;
use crate::local_reply::LocalReply;
use crate::machine::{Side, Turn};
use crate::{Error, pool};

#[derive(Clone)]
pub(super) struct Exchange {
    pub(super) request: RequestState,
    pub(super) upload: Body,
    pub(super) stage: Stage,
    /// Whether another exchange may follow.
    pub(super) keeps_alive: bool,
    /// Only a FIN can tell the client where the response ends.
    is_close_delimited: bool,
    /// The client has asked whether to send its body, has not been told, and has sent none of it.
    pub(super) awaits_continue: bool,
}

/// How far the response has come. The upload goes on beside it.
#[derive(Clone)]
pub(super) enum Stage {
    /// The verdict waits for a call, and nothing has been forwarded.
    Waiting,
    /// The reply is written once it is known whether the body can be skipped.
    Refused(Box<LocalReply>),
    /// The application has the head, and has given no final response.
    Forwarded(HeadReader),
    Responding(Body),
    Answered,
    /// Both sides have switched to WebSocket, or another protocol that is allowed.
    Upgraded,
}

impl Exchange {
    pub(super) fn new(request: RequestState, framing: Framing) -> Self {
        let head = request.head();
        Self {
            upload: Body::new(framing, framing),
            stage: Stage::Waiting,
            keeps_alive: keeps_alive(head),
            is_close_delimited: false,
            awaits_continue: framing != Framing::Done
                && head.version == Version::HTTP_11
                && head.has_only("expect", "100-continue"),
            request,
        }
    }

    /// Whether the application has been sent the request.
    pub(super) fn is_forwarded(&self) -> bool {
        !matches!(self.stage, Stage::Waiting | Stage::Refused(_))
    }

    /// Whether the client's next bytes belong to this exchange, and are to be passed on.
    pub(super) fn is_uploading(&self) -> bool {
        matches!(self.stage, Stage::Upgraded) || (!self.upload.is_done() && self.is_forwarded())
    }

    /// Moves what it can of the request's body from `input` to the application.
    pub(super) fn relay_upload(
        &mut self,
        input: &mut &[u8],
        upstream: Side,
        turn: &mut Turn<'_>,
    ) -> Result<(), Malformed> {
        if input.is_empty() {
            return Ok(());
        }
        let (before, out) = (input.len(), turn.outputs.to(upstream));
        match self.stage {
            Stage::Upgraded => out.extend_from_slice(std::mem::take(input)),
            _ => (self.upload).relay(input, out, |it| {
                turn.chain.on_request_trailers(&self.request, it)
            })?,
        }
        self.request.stats.request_bytes += (before - input.len()) as u64;
        self.awaits_continue = false;
        Ok(())
    }

    /// Moves what it can of the response from `input` to the client.
    pub(super) fn relay_response(
        &mut self,
        input: &mut &[u8],
        is_draining: bool,
        turn: &mut Turn<'_>,
    ) -> Result<(), Failure> {
        let before = turn.outputs.backlog(Side::Client);
        let outcome = self.read_response(input, is_draining, turn);
        self.request.stats.response_bytes += (turn.outputs.backlog(Side::Client) - before) as u64;
        outcome
    }

    fn read_response(
        &mut self,
        input: &mut &[u8],
        is_draining: bool,
        turn: &mut Turn<'_>,
    ) -> Result<(), Failure> {
        while let Stage::Forwarded(reader) = &mut self.stage {
            reader.skip_blank_lines(input);
            let head = reader.read(h1::parse_response, input);
            let Some(mut head) = head.map_err(|error| self.bad_gateway(error, turn))? else {
                return Ok(());
            };
            match head.status {
                100 | 102..200 => self.relay_informational(&mut head, turn),
                _ => self.relay_final(&mut head, is_draining, turn)?,
            }
            pool::recycle_head(head);
        }
        let out = turn.outputs.to(Side::Client);
        match &mut self.stage {
            Stage::Upgraded => out.extend_from_slice(std::mem::take(input)),
            Stage::Responding(body) => {
                let request = &mut self.request;
                body.relay(input, out, |it| {
                    turn.chain.on_response_trailers(request, it)
                })
                .map_err(|error| Failure::Cut(Error::MalformedResponse(error)))?;
                match body.is_done() {
                    true if self.is_close_delimited => self.end_by_close(turn),
                    true => self.stage = Stage::Answered,
                    false => {}
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn relay_informational(&mut self, head: &mut Head, turn: &mut Turn<'_>) {
        // An HTTP/1.0 client would take it for the final response.
        if self.request.head().version == Version::HTTP_11 {
            head.remove("content-length");
            head.remove("transfer-encoding");
            h1::encode_response(head, turn.outputs.to(Side::Client));
            self.awaits_continue &= head.status != 100;
        }
    }

    fn relay_final(
        &mut self,
        head: &mut Head,
        is_draining: bool,
        turn: &mut Turn<'_>,
    ) -> Result<(), Failure> {
        let (arriving, leaving) = self
            .frame(head)
            .map_err(|error| self.bad_gateway(error, turn))?;
        (turn.chain.on_response(&mut self.request, head))
            .map_err(|reply| Failure::Reply(reply.into()))?;
        if head.status == 101 {
            self.stage = Stage::Upgraded;
        } else {
            // A client that was never told to continue may or may not send its body.
            let must_close = is_draining || self.awaits_continue || arriving != leaving;
            if must_close {
                let _ = head.set(b"connection", b"close");
            }
            self.keeps_alive &= keeps_alive(head);
            self.is_close_delimited = leaving == Framing::UntilClose;
            self.stage = Stage::Responding(Body::new(arriving, leaving));
        }
        h1::encode_response(head, turn.outputs.to(Side::Client));
        Ok(())
    }

    /// How a response's body arrives and how it is to leave, which `head` is made to say.
    fn frame(&self, head: &mut Head) -> Result<(Framing, Framing), Malformed> {
        let request = self.request.head();
        let is_head = request.method() == b"HEAD";
        let arriving = Framing::of_response(head, is_head)?;
        let leaving = match (arriving, request.version) {
            (Framing::SizeStart, Version::HTTP_10) => Framing::UntilClose,
            _ => arriving,
        };
        // These describe the body that a GET would have had.
        if !is_head && head.status != 304 {
            leaving.declare(head)?;
        }
        Ok((arriving, leaving))
    }

    fn bad_gateway(&self, error: Malformed, turn: &Turn<'_>) -> Failure {
        if error == Malformed::HeadTooLarge {
            turn.hit(Limit::HeaderSize);
        }
        (turn.chain).on_upstream_error(&self.request, &Error::MalformedResponse(error));
        Failure::Reply(LocalReply::BAD_GATEWAY.into())
    }

    /// Ends the response with a FIN. An upload may go on.
    pub(super) fn end_by_close(&mut self, turn: &mut Turn<'_>) {
        (self.stage, self.keeps_alive) = (Stage::Answered, false);
        turn.outputs.finish(Side::Client);
    }

    /// Answers in the application's place.
    pub(super) fn reply(&mut self, reply: LocalReply, turn: &mut Turn<'_>) {
        let mut head = pool::head();
        let body = turn.chain.local_reply(&mut self.request, reply, &mut head);
        head.version = self.request.head().version;
        let _ = match (self.keeps_alive, head.version) {
            (false, _) => head.set(b"connection", b"close"),
            (true, Version::HTTP_10) => head.set(b"connection", b"keep-alive"),
            (true, _) => Ok(()),
        };
        // gRPC's form has no length, which HTTP/1 would take for a body that ends at the close.
        if !head.contains("content-length") {
            let _ = head.append(b"content-length", body.len().to_string().as_bytes());
        }
        let out = turn.outputs.to(Side::Client);
        let before = out.len();
        h1::encode_response(&head, out);
        out.extend_from_slice(&body);
        self.request.stats.response_bytes += (out.len() - before) as u64;
        self.stage = Stage::Answered;
        pool::recycle_head(head);
    }

    pub(super) fn set_flag(&mut self, flag: ResponseFlag) {
        self.request.stats.set_flag(flag);
    }
}

/// Why a response cannot be passed on.
pub(super) enum Failure {
    /// The client has had none of it, and gets this.
    Reply(Box<LocalReply>),
    /// The client has had a part, so only a reset can tell it.
    Cut(Error),
}

/// Whether the sender of `head` will use the connection again (RFC 9112, section 9.3).
pub(crate) fn keeps_alive(head: &Head) -> bool {
    let says =
        |option: &[u8]| (head.tokens("connection")).any(|it| it.eq_ignore_ascii_case(option));
    !says(b"close") && (head.version == Version::HTTP_11 || says(b"keep-alive"))
}

codec! {
    struct Exchange { request, upload, stage, keeps_alive, is_close_delimited, awaits_continue }
}

codec! {
    enum Stage { Waiting, Refused(reply), Forwarded(reader), Responding(body), Answered, Upgraded }
}
