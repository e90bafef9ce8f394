//! Pairs HTTP/1 requests with their responses, which come in the same order.

use std::time::Instant;

use culvert_codec::codec;

use super::event::{Stop, Turn};
use super::exchange::Exchanges;
use crate::h1::{self, Framing, Malformed};
use crate::h2::take;
use crate::head::Head;

/// How much is copied at a time in search of the end of a head.
const STEP_BYTES: usize = 4096;

#[derive(Clone, Debug, Default)]
pub(super) struct Http1 {
    request: Reader,
    response: Reader,
    /// When the first byte of an unfinished request head passed.
    started: Option<Instant>,
}

/// What follows a response that ends HTTP/1 on its connection.
pub(super) enum Upgrade {
    /// HTTP/2, in which the request is answered again on stream 1.
    H2c,
    /// Some other protocol, whose bytes count as the request's.
    Opaque,
}

#[derive(Clone, Debug)]
struct Reader {
    /// `Done` between messages.
    body: Framing,
    unfinished_head: Vec<u8>,
}

impl Http1 {
    pub(super) fn held_bytes(&self) -> usize {
        self.request.unfinished_head.capacity() + self.response.unfinished_head.capacity()
    }

    /// Whether the end of the connection is that of the response.
    pub(super) fn ends_at_close(&self) -> bool {
        self.response.body == Framing::UntilClose
    }

    /// Takes at least one of the client's `bytes`.
    pub(super) fn read_request(
        &mut self,
        bytes: &mut &[u8],
        exchanges: &mut Exchanges,
        turn: &mut Turn<'_>,
    ) -> Result<(), Stop> {
        if self.request.body != Framing::Done {
            let len = self.request.read_body(bytes)?;
            // There is none if the response has ended before the upload.
            if let Some(exchange) = exchanges.newest() {
                exchange.stats.request_bytes += len;
            }
        } else if !self.request.skip_blank(bytes) {
            let started = *self.started.get_or_insert(turn.now);
            if let Some(len) = (self.request).read_head(bytes, turn.head, h1::parse_request)? {
                (self.request.body, self.started) = (Framing::of_request(turn.head)?, None);
                exchanges.start(0, started, len, turn)?;
            }
        }
        Ok(())
    }

    /// Takes at least one of the server's `bytes`.
    pub(super) fn read_response(
        &mut self,
        bytes: &mut &[u8],
        exchanges: &mut Exchanges,
        turn: &mut Turn<'_>,
    ) -> Result<Option<Upgrade>, Stop> {
        let reader = &mut self.response;
        if reader.body == Framing::Done && reader.skip_blank(bytes) {
            return Ok(None);
        }
        let is_alone = exchanges.len() == 1 && self.started.is_none();
        let exchange = exchanges.oldest().ok_or(Stop::Malformed)?;
        let stats = &mut exchange.stats;
        if reader.body != Framing::Done {
            stats.response_bytes += reader.read_body(bytes)?;
        } else {
            let Some(len) = reader.read_head(bytes, turn.head, h1::parse_response)? else {
                return Ok(None);
            };
            let head = &*turn.head;
            stats.response_bytes += len as u64;
            match head.status {
                101 if head.has_only("upgrade", "h2c") => {
                    let is_clean = is_alone && self.request.body == Framing::Done;
                    return is_clean
                        .then_some(Some(Upgrade::H2c))
                        .ok_or(Stop::Malformed);
                }
                100 | 102..200 => return Ok(None),
                status => stats.status = status,
            }
            if head.status == 101 || (exchange.is_connect && head.status < 300) {
                return is_alone
                    .then_some(Some(Upgrade::Opaque))
                    .ok_or(Stop::Malformed);
            }
            if let Some(value) = head.get("grpc-status") {
                stats.set_grpc_status(value);
            }
            reader.body = Framing::of_response(head, exchange.is_head)?;
        }
        if reader.body == Framing::Done {
            exchanges.end(0, None, turn);
        }
        Ok(None)
    }
}

impl Default for Reader {
    fn default() -> Self {
        Self {
            body: Framing::Done,
            unfinished_head: Vec::new(),
        }
    }
}

impl Reader {
    /// Takes a line ending between messages. Some peers send one after a body, and the next
    /// message must not be timed from there.
    fn skip_blank(&self, bytes: &mut &[u8]) -> bool {
        let is_blank = self.unfinished_head.is_empty() && matches!(bytes, [b'\r' | b'\n', ..]);
        take(bytes, is_blank.into());
        is_blank
    }

    fn read_body(&mut self, bytes: &mut &[u8]) -> Result<u64, Malformed> {
        Ok(take(bytes, self.body.advance(bytes)?).len() as u64)
    }

    /// Gives the length of the head once it is whole. One that arrives at once is not held.
    fn read_head(
        &mut self,
        bytes: &mut &[u8],
        head: &mut Head,
        parse: fn(&[u8], &mut Head) -> Result<Option<usize>, Malformed>,
    ) -> Result<Option<usize>, Malformed> {
        let held = &mut self.unfinished_head;
        let seen = held.len();
        if seen == 0 {
            let len = parse(bytes, head)?;
            match len {
                Some(len) => _ = take(bytes, len),
                None => held.extend_from_slice(take(bytes, usize::MAX)),
            }
            return Ok(len);
        }
        held.extend_from_slice(take(&mut &**bytes, STEP_BYTES));
        let len = match h1::is_worth_parsing(held, seen) {
            true => parse(held, head)?,
            false => None,
        };
        take(bytes, len.unwrap_or(held.len()) - seen);
        if len.is_some() {
            *held = Vec::new();
        }
        Ok(len)
    }
}

codec! {
    struct Http1 { request, response, started } check |it| {
        let head = &mut Head::default();
        !matches!(h1::parse_request(&it.request.unfinished_head, head), Ok(Some(_)))
            && !matches!(h1::parse_response(&it.response.unfinished_head, head), Ok(Some(_)))
    }
}

codec! { struct Reader { body, unfinished_head } }
