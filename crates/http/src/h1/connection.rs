//! The exchanges of one connection, one at a time, and how the connection ends.

use std::io;
use std::time::Instant;

use culvert_codec::codec;
use culvert_net::Limit;
use culvert_proto::h1::{self, Framing, Malformed};
use culvert_proto::head::Head;
use culvert_proto::stats::ResponseFlag;

use super::exchange::{Exchange, Failure, Stage};
use super::reader::HeadReader;
use crate::filter::{RequestId, RequestState, Step};
use crate::local_reply::LocalReply;
use crate::machine::{Event, FIRST_UPSTREAM, Machine, Outputs, Side, Turn, UpstreamId};
use crate::{Error, limits, pool};

/// An HTTP/1 connection. What the client sends behind a request waits unparsed for its response.
#[derive(Clone)]
pub(crate) struct Connection {
    exchange: Option<Exchange>,
    reader: HeadReader,
    head_deadline: Option<Instant>,
    /// Whether the driver holds bytes of the client's that were left unused.
    has_unused: bool,
    has_client_ended: bool,
    is_draining: bool,
    upstream: UpstreamId,
    upstream_state: Upstream,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Upstream {
    New,
    /// It has answered a request.
    Used,
    /// It will answer no more.
    Ended,
}

impl Machine for Connection {
    fn handle_data(
        &mut self,
        from: Side,
        bytes: &[u8],
        turn: &mut Turn<'_>,
    ) -> Result<usize, Error> {
        let mut input = bytes;
        match from {
            Side::Client => self.read_client(&mut input, turn)?,
            Side::Upstream(_) => {
                self.read_upstream(&mut input, turn)?;
                self.go_on(turn)?;
            }
        }
        Ok(bytes.len() - input.len())
    }

    fn handle_event(&mut self, event: Event, turn: &mut Turn<'_>) -> Result<(), Error> {
        match event {
            Event::Written => return Ok(()),
            Event::Ended(Side::Client) => self.has_client_ended = true,
            Event::Ended(Side::Upstream(_)) => self.on_upstream_end(None, turn)?,
            Event::UpstreamFailed(_, kind) => self.on_upstream_end(Some(kind), turn)?,
            Event::ConnectFailed(_, error) => {
                let why = format_args!("cannot connect to the application: {error}");
                if let Some(exchange) = &mut self.exchange {
                    turn.chain.on_upstream_error(&exchange.request, &why);
                    exchange.set_flag(ResponseFlag::UpstreamConnectionFailure);
                }
                self.give_up(LocalReply::UNAVAILABLE, turn);
            }
            Event::Timeout if self.head_deadline.is_some_and(|at| at <= turn.now.instant) => {
                turn.hit(Limit::Deadline);
                return Err(Error::HeadTimeout);
            }
            Event::Timeout if (self.wait_deadline()).is_some_and(|at| at <= turn.now.instant) => {
                self.set_flag(ResponseFlag::DownstreamTermination);
                self.close_after_failure(turn);
            }
            Event::Timeout => {}
            Event::PolicyChanged => {
                if let Some(exchange) = self.exchange.as_ref().filter(|it| it.is_forwarded()) {
                    turn.chain
                        .recheck(&exchange.request)
                        .map_err(Error::Revoked)?;
                }
            }
            Event::Drain => self.is_draining = true,
            Event::Answered(_, answer) => {
                if let Some(exchange) = &mut self.exchange {
                    let mut head = pool::head();
                    let step = turn.chain.resume(&mut exchange.request, answer, &mut head);
                    self.take_step(step, head, turn);
                }
            }
        }
        self.go_on(turn)
    }

    fn wants_data(&self, from: Side, outputs: &Outputs) -> bool {
        let is_clear = |side| outputs.backlog(side) == 0;
        match (from, &self.exchange) {
            (Side::Upstream(_), _) => is_clear(Side::Client),
            (Side::Client, Some(exchange)) => exchange.is_uploading() && is_clear(self.side()),
            (Side::Client, None) => has_room_for_replies(outputs) && is_clear(self.side()),
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.head_deadline.or(self.wait_deadline())
    }

    fn held_bytes(&self) -> usize {
        self.exchange
            .as_ref()
            .map_or(0, |it| it.request.held_bytes())
    }

    fn abort(&mut self, flag: ResponseFlag, turn: &mut Turn<'_>) {
        self.set_flag(flag);
        self.end_exchange(turn);
    }
}

/// What the client sends.
impl Connection {
    pub(crate) fn new() -> Self {
        Self {
            exchange: None,
            reader: HeadReader::default(),
            head_deadline: None,
            // The sniffer has seen them.
            has_unused: true,
            has_client_ended: false,
            is_draining: false,
            upstream: FIRST_UPSTREAM,
            upstream_state: Upstream::New,
        }
    }

    /// When a request that waits for a call is dropped, since its client has most likely left.
    fn wait_deadline(&self) -> Option<Instant> {
        let exchange = self.exchange.as_ref()?;
        (self.has_client_ended && matches!(exchange.stage, Stage::Waiting))
            .then(|| exchange.request.stats.started + limits::HALF_CLOSED_WAIT_TIME)
    }

    /// Acts on a change of state. If bytes wait, that happens when the driver offers them again.
    fn go_on(&mut self, turn: &mut Turn<'_>) -> Result<(), Error> {
        match self.has_unused {
            true => Ok(()),
            false => self.read_client(&mut &[][..], turn),
        }
    }

    /// Goes as far as `input` and the state of the exchange allow.
    fn read_client(&mut self, input: &mut &[u8], turn: &mut Turn<'_>) -> Result<(), Error> {
        while !turn.outputs.is_closing() {
            let has_advanced = match self.exchange {
                None => self.start_exchange(input, turn),
                Some(_) => self.continue_exchange(input, turn)?,
            };
            if !has_advanced {
                break;
            }
        }
        self.has_unused = !input.is_empty();
        Ok(())
    }

    /// Returns whether a request has begun.
    fn start_exchange(&mut self, input: &mut &[u8], turn: &mut Turn<'_>) -> bool {
        if self.reader.skip_blank_lines(input) {
            self.head_deadline = None;
        }
        if input.is_empty() {
            // The client sees the application's close as it would without us.
            if self.has_client_ended || self.is_draining || self.upstream_state == Upstream::Ended {
                turn.outputs.close();
            }
            return false;
        }
        if !has_room_for_replies(turn.outputs) || !turn.take_head() {
            return false;
        }

        let before = input.len();
        let (head, framing) = match self.reader.read(h1::parse_request, input) {
            Ok(Some(head)) => {
                let framing = Framing::of_request(&head);
                (head, framing)
            }
            Ok(None) if self.has_client_ended => (Head::default(), Err(Malformed::Head)),
            Ok(None) => {
                (self.head_deadline).get_or_insert(turn.now.instant + limits::HEAD_TIME);
                return false;
            }
            Err(malformed) => (Head::default(), Err(malformed)),
        };
        self.head_deadline = None;
        let mut request = turn
            .chain
            .start(head, framing != Ok(Framing::Done), turn.now);
        request.stats.request_bytes = (before - input.len()) as u64;
        let exchange = Exchange::new(request, framing.unwrap_or(Framing::Done));
        let exchange = self.exchange.insert(exchange);
        match framing {
            Ok(_) => {
                let mut head = pool::head();
                let step = turn.chain.on_request(&mut exchange.request, &mut head);
                self.take_step(step, head, turn);
            }
            Err(malformed) => self.refuse_malformed(malformed, turn),
        }
        true
    }

    fn take_step(&mut self, step: Step, mut head: Head, turn: &mut Turn<'_>) {
        let Some(exchange) = &mut self.exchange else {
            return;
        };
        match step {
            Step::Wait(call) => turn.call(exchange.request.id, call),
            Step::Reply(reply) => exchange.stage = Stage::Refused(reply.into()),
            // Whatever the filters did, the head says how the body will be sent.
            Step::Forward if exchange.upload.declare(&mut head).is_err() => {
                exchange.stage = Stage::Refused(LocalReply::BAD_REQUEST.into());
            }
            Step::Forward => {
                exchange.stage = Stage::Forwarded(HeadReader::default());
                if self.upstream_state == Upstream::Ended {
                    turn.outputs.close_upstream(self.upstream);
                    (self.upstream, self.upstream_state) = (turn.outputs.connect(), Upstream::New);
                }
                h1::encode_request(&head, turn.outputs.to(self.side()));
            }
        }
        pool::recycle_head(head);
    }

    /// Returns whether the exchange is over.
    fn continue_exchange(&mut self, input: &mut &[u8], turn: &mut Turn<'_>) -> Result<bool, Error> {
        let upstream = self.side();
        let Some(exchange) = &mut self.exchange else {
            return Ok(true);
        };
        if let Stage::Refused(reply) = &exchange.stage {
            let (reply, before) = ((**reply).clone(), input.len());
            exchange.upload.skip(input);
            exchange.request.stats.request_bytes += (before - input.len()) as u64;
            exchange.keeps_alive &= exchange.upload.is_done() && !self.is_draining;
            exchange.reply(reply, turn);
            self.finish_exchange(turn);
            return Ok(true);
        }
        if matches!(exchange.stage, Stage::Answered) {
            turn.chain.on_response_end(&mut exchange.request, turn.now);
        }
        if exchange.is_uploading()
            && let Err(malformed) = exchange.relay_upload(input, upstream, turn)
        {
            self.cut_upload(malformed, turn)?;
            return Ok(true);
        }
        match exchange.stage {
            Stage::Waiting => return Ok(false),
            Stage::Answered if exchange.upload.is_done() => self.finish_exchange(turn),
            // The body is not coming, and the application may not expect it.
            Stage::Answered if exchange.awaits_continue => self.close_after_failure(turn),
            _ if !self.has_client_ended => return Ok(false),
            _ if !exchange.upload.is_done() => {
                exchange.set_flag(ResponseFlag::DownstreamTermination);
                self.cut_upload(Malformed::Unfinished, turn)?;
            }
            Stage::Upgraded if self.upstream_state == Upstream::Ended => {
                exchange.keeps_alive = false;
                self.finish_exchange(turn);
            }
            _ => {
                if input.is_empty() {
                    turn.outputs.finish(upstream);
                }
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Resets the application, which must not take a part of a body for the whole.
    fn cut_upload(&mut self, why: Malformed, turn: &mut Turn<'_>) -> Result<(), Error> {
        self.set_flag(ResponseFlag::DownstreamProtocolError);
        match self.exchange.as_ref().map(|exchange| &exchange.stage) {
            Some(Stage::Responding(_)) => return Err(Error::MalformedRequest(why)),
            Some(Stage::Answered) => self.close_after_failure(turn),
            _ if why == Malformed::Unfinished => self.give_up(LocalReply::BAD_REQUEST, turn),
            _ => self.refuse_malformed(why, turn),
        }
        Ok(())
    }

    fn refuse_malformed(&mut self, malformed: Malformed, turn: &mut Turn<'_>) {
        if let Some(exchange) = &self.exchange {
            turn.chain.on_malformed(&exchange.request, &malformed);
        }
        if malformed == Malformed::HeadTooLarge {
            turn.hit(Limit::HeaderSize);
            return self.give_up(LocalReply::HEAD_TOO_LARGE, turn);
        }
        self.give_up(LocalReply::BAD_REQUEST, turn);
    }
}

/// What the application sends.
impl Connection {
    fn read_upstream(&mut self, input: &mut &[u8], turn: &mut Turn<'_>) -> Result<(), Error> {
        if let Some(exchange) = self.exchange.as_mut().filter(|it| it.is_forwarded()) {
            match exchange.relay_response(input, self.is_draining, turn) {
                Ok(()) if matches!(exchange.stage, Stage::Answered) => {}
                Ok(()) => return Ok(()),
                Err(Failure::Reply(reply)) => {
                    self.give_up(*reply, turn);
                    return Ok(());
                }
                Err(Failure::Cut(error)) => {
                    exchange.set_flag(ResponseFlag::UpstreamProtocolError);
                    return Err(error);
                }
            }
            self.upstream_state = Upstream::Used;
        }
        // What nothing asked for must not be taken for the next response.
        if !std::mem::take(input).iter().all(|it| b"\r\n".contains(it)) {
            turn.outputs.reset_upstream(self.upstream);
            self.on_upstream_end(Some(io::ErrorKind::InvalidData), turn)?;
        }
        Ok(())
    }

    /// Handles the application's FIN, or else the failure of its connection.
    fn on_upstream_end(
        &mut self,
        failure: Option<io::ErrorKind>,
        turn: &mut Turn<'_>,
    ) -> Result<(), Error> {
        let was_used =
            std::mem::replace(&mut self.upstream_state, Upstream::Ended) == Upstream::Used;
        let Some(exchange) = self.exchange.as_mut().filter(|it| it.is_forwarded()) else {
            turn.outputs.close_upstream(self.upstream);
            return Ok(());
        };
        let kind = failure.unwrap_or(io::ErrorKind::UnexpectedEof);
        match (&exchange.stage, failure) {
            (Stage::Upgraded, None) => turn.outputs.finish(Side::Client),
            (Stage::Answered, _) if exchange.upload.is_done() => {}
            (Stage::Answered, Some(_)) => self.close_after_failure(turn),
            // It may still be reading the upload.
            (Stage::Answered, None) => exchange.end_by_close(turn),
            (Stage::Responding(body), None) if body.ends_at_close() => exchange.end_by_close(turn),
            // It has only followed a client that has left.
            (Stage::Forwarded(_), None) if self.has_client_ended && !self.has_unused => {
                exchange.set_flag(ResponseFlag::DownstreamTermination);
                exchange.keeps_alive = false;
                self.finish_exchange(turn);
            }
            // On a used connection its keep-alive timeout has most likely crossed the request.
            // Clients know to retry when such a connection dies on them, but not after a 503.
            (Stage::Forwarded(_), _) if !was_used => {
                turn.chain
                    .on_upstream_error(&exchange.request, &Error::UnfinishedResponse(kind));
                self.give_up(LocalReply::UNAVAILABLE, turn);
            }
            _ => {
                exchange.set_flag(ResponseFlag::UpstreamTermination);
                return Err(Error::UnfinishedResponse(kind));
            }
        }
        Ok(())
    }
}

/// The ways in which an exchange ends.
impl Connection {
    fn finish_exchange(&mut self, turn: &mut Turn<'_>) {
        if self.exchange.as_ref().is_some_and(|it| !it.keeps_alive) {
            turn.outputs.close();
        }
        self.end_exchange(turn);
    }

    /// Answers in the application's place, and closes.
    fn give_up(&mut self, reply: LocalReply, turn: &mut Turn<'_>) {
        if let Some(exchange) = &mut self.exchange {
            exchange.keeps_alive = false;
            exchange.reply(reply, turn);
        }
        self.close_after_failure(turn);
    }

    /// Closes the client's connection after what it is owed, and resets the application's.
    fn close_after_failure(&mut self, turn: &mut Turn<'_>) {
        turn.outputs.reset_upstream(self.upstream);
        turn.outputs.close();
        self.end_exchange(turn);
    }

    fn end_exchange(&mut self, turn: &mut Turn<'_>) {
        if let Some(exchange) = self.exchange.take() {
            turn.chain.on_end(exchange.request, turn.now);
        }
    }

    fn set_flag(&mut self, flag: ResponseFlag) {
        if let Some(exchange) = &mut self.exchange {
            exchange.set_flag(flag);
        }
    }

    fn side(&self) -> Side {
        Side::Upstream(self.upstream)
    }
}

/// Refusals need no application, so only this holds back a client that never reads them.
fn has_room_for_replies(outputs: &Outputs) -> bool {
    outputs.backlog(Side::Client) < limits::REPLY_BACKLOG_BYTES
}

impl Connection {
    pub(crate) fn open_request(&self) -> Option<&RequestState> {
        Some(&self.exchange.as_ref()?.request)
    }

    /// The request that waits for a call, if one does.
    pub(crate) fn waiting_request(&self) -> Option<RequestId> {
        let exchange = self.exchange.as_ref()?;
        matches!(exchange.stage, Stage::Waiting).then_some(exchange.request.id)
    }
}

codec! {
    struct Connection {
        exchange, reader, head_deadline, has_unused, has_client_ended, is_draining, upstream,
        upstream_state,
    }
}

codec! { enum Upstream { New, Used, Ended } }
