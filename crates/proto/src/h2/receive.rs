//! What a peer sends on streams: header blocks, data and resets.

use std::time::Instant;

use super::connection::{Block, Stream};
use super::deframer::{Piece, exact};
use super::event::Outcome;
use super::frame::{Head, StreamId, flag, kind};
use super::reader::{check_priority, fragment};
use super::{Connection, ErrorCode, Event, Fields, Headers, Violation};
use crate::Role;

/// Queued bytes past which a peer is taken not to be reading. Its streams honestly need far less.
const MAX_QUEUED: usize = 1 << 20;

/// The largest block that we accept takes four frames of the smallest size limit.
pub(super) const MAX_CONTINUATIONS: u8 = 16;

impl Connection {
    /// Reads `input` up to the next event. `None` means that all of it has been read.
    ///
    /// After an error, only [`Self::go_away`] and [`Self::take_queued`] are of use.
    pub fn receive<'a>(
        &mut self,
        input: &mut &'a [u8],
        now: Instant,
    ) -> Result<Option<Event<'a>>, Violation> {
        if !input.is_empty() && now != self.keepalive.heard {
            self.note_heard(now);
        }
        while let Some(piece) = self.deframer.next(input)? {
            let event = match piece {
                Piece::Frame(head, payload) => {
                    self.check_order(head)?;
                    let event = self.receive_frame(head, &payload, now)?;
                    self.unfinished_since.take_if(|_| self.block.is_none());
                    event
                }
                Piece::DataStart { head, padding } => {
                    self.check_order(head)?;
                    self.receive_data_start(head, padding, now)?
                }
                Piece::Data {
                    head,
                    bytes,
                    is_last,
                } => self.receive_data(head, bytes, is_last),
            };
            if event.is_some() {
                return Ok(event);
            }
        }
        if self.block.is_some() || self.deframer.awaited().is_some() {
            self.unfinished_since.get_or_insert(now);
        }
        Ok(None)
    }

    /// Payload that the peer has announced, and so must send before anything else.
    pub fn announced(&self) -> usize {
        self.deframer.data_left()
    }

    /// Checks that a frame of this kind may come now.
    fn check_order(&self, head: Head) -> Result<(), Violation> {
        if self.preface_deadline.is_some() && (head.kind != kind::SETTINGS || head.has(flag::ACK)) {
            return Err(Violation::Preface);
        }
        let continued = (head.kind == kind::CONTINUATION).then_some(head.stream);
        if continued != self.block.as_ref().map(|block| block.head.stream) {
            return Err(Violation::Continuation);
        }
        if self.queue.0.len() > MAX_QUEUED {
            return Err(Violation::Unread);
        }
        Ok(())
    }

    fn receive_frame(&mut self, head: Head, payload: &[u8], now: Instant) -> Outcome<'static> {
        match (head.kind, head.stream) {
            (kind::SETTINGS, 0) => self.receive_settings(head, payload, now),
            (kind::PING, 0) => self.receive_ping(head, payload, now),
            (kind::GOAWAY, 0) => self.receive_go_away(payload, now),
            (kind::SETTINGS | kind::PING | kind::GOAWAY, _) | (kind::PRIORITY, 0) => {
                Err(Violation::WrongStream)
            }
            (kind::WINDOW_UPDATE, id) => self.receive_window_update(id, payload, now),
            (kind::HEADERS, _) => self.receive_headers(head, payload, now),
            (kind::CONTINUATION, _) => self.receive_continuation(head, payload, now),
            (kind::RST_STREAM, id) => self.receive_reset(id, payload, now),
            (kind::PUSH_PROMISE, _) => Err(Violation::Push),
            (kind::PRIORITY, id) => {
                check_priority(id, payload)?;
                self.take_token(now).map(|()| None)
            }
            _ => self.take_token(now).map(|()| None),
        }
    }

    fn receive_data_start(&mut self, head: Head, padding: usize, now: Instant) -> Outcome<'static> {
        let (id, len) = (head.stream, head.len as u32);
        if !self.receive_window.receive(len) {
            return Err(Violation::FlowControl);
        }
        if let Some(increment) = self.receive_window.take_update() {
            self.queue.window_update(0, increment);
        }

        let (role, is_empty) = (self.role, head.len == padding);
        let Some(stream) = self.open_stream(id)? else {
            if id > self.last_reset {
                self.reset(id, ErrorCode::STREAM_CLOSED);
                self.take_token(now)?;
            } else if is_empty {
                // It may have crossed our reset.
                self.take_reply_token(now)?;
            }
            return Ok(None);
        };
        if !stream.receiving {
            return self.fail_stream(id, ErrorCode::STREAM_CLOSED, now);
        }
        if role == Role::Client && !stream.answered {
            return self.fail_stream(id, ErrorCode::PROTOCOL_ERROR, now);
        }
        if !stream.window.receive(len) {
            return self.fail_stream(id, ErrorCode::FLOW_CONTROL_ERROR, now);
        }

        if is_empty && !head.has(flag::END_STREAM) {
            self.take_token(now)?;
        }
        if padding > 0 {
            // Padding earns no larger window.
            self.consume(id, padding, now, |_| false);
        }
        Ok(None)
    }

    fn receive_data<'a>(
        &mut self,
        head: Head,
        bytes: &'a [u8],
        is_last: bool,
    ) -> Option<Event<'a>> {
        let stream = self
            .streams
            .get_mut(&head.stream)
            .filter(|stream| stream.receiving)?;
        let end = is_last && head.has(flag::END_STREAM);
        stream.receiving = !end;
        (end || !bytes.is_empty()).then_some(Event::Data {
            id: head.stream,
            bytes,
            end,
        })
    }

    fn receive_reset(&mut self, id: StreamId, payload: &[u8], now: Instant) -> Outcome<'static> {
        let code = ErrorCode(u32::from_be_bytes(exact(payload)?));
        let role = self.role;
        let Some(stream) = self.open_stream(id)? else {
            return self.take_reply_token(now).map(|()| None);
        };
        (stream.sending, stream.receiving) = (false, false);
        if role == Role::Server && !stream.answered {
            self.take_token(now)?;
        }
        Ok(Some(Event::Reset { id, code }))
    }

    fn receive_headers(&mut self, head: Head, payload: &[u8], now: Instant) -> Outcome<'static> {
        let bytes = fragment(head, payload)?;
        if head.has(flag::END_HEADERS) {
            return self.receive_block(head, bytes, now);
        }
        self.block = Some(Block {
            head,
            bytes: bytes.to_vec(),
            continuations: 0,
        });
        Ok(None)
    }

    fn receive_continuation(
        &mut self,
        head: Head,
        payload: &[u8],
        now: Instant,
    ) -> Outcome<'static> {
        let mut block = self.block.take().ok_or(Violation::Continuation)?;
        block.continuations += 1;
        if block.continuations > MAX_CONTINUATIONS
            || block.bytes.len() + payload.len() > self.max_header_list
        {
            return Err(Violation::HeadersTooLarge);
        }
        block.bytes.extend_from_slice(payload);

        if head.has(flag::END_HEADERS) {
            return self.receive_block(block.head, &block.bytes, now);
        }
        self.block = Some(block);
        Ok(None)
    }

    fn receive_block(&mut self, head: Head, block: &[u8], now: Instant) -> Outcome<'static> {
        // Every block is decoded, whatever becomes of its stream, to keep the table in step.
        let mut fields = Fields::default();
        self.decoder
            .decode(block, self.max_header_list, |name, value| {
                fields.add(name, value)
            })?;

        let (id, end) = (head.stream, head.has(flag::END_STREAM));
        if self.role == Role::Server && id % 2 == 1 && id > self.last_id {
            return self.receive_request(id, fields, end, now);
        }

        // Trailers may have crossed our reset (RFC 9113, section 5.1).
        let is_late = end && id <= self.last_reset && !fields.is_request();
        let role = self.role;
        match (role, self.open_stream(id)?) {
            (Role::Server, None) if !is_late => Err(Violation::WrongStream),
            (_, None) => self.take_reply_token(now).map(|()| None),
            (Role::Client, Some(stream)) if !stream.answered => match fields.into_response() {
                Some(response) if !response.status.is_informational() => {
                    (stream.answered, stream.receiving) = (true, !end);
                    let headers = Headers::Response(response);
                    Ok(Some(Event::Headers { id, headers, end }))
                }
                Some(_) if !end => self.take_token(now).map(|()| None),
                _ => self.fail_stream(id, ErrorCode::PROTOCOL_ERROR, now),
            },
            (_, Some(stream)) if !stream.receiving => {
                self.fail_stream(id, ErrorCode::STREAM_CLOSED, now)
            }
            (_, Some(stream)) if end => {
                stream.receiving = false;
                let headers = Headers::Trailers;
                Ok(Some(Event::Headers { id, headers, end }))
            }
            // Only trailers may follow the head, and they end the stream.
            (_, Some(_)) => self.fail_stream(id, ErrorCode::PROTOCOL_ERROR, now),
        }
    }

    fn receive_request(
        &mut self,
        id: StreamId,
        fields: Fields,
        end: bool,
        now: Instant,
    ) -> Outcome<'static> {
        self.last_id = id;
        let refusal = if !self.is_admitting() {
            ErrorCode::REFUSED_STREAM
        } else if !self.has_room() {
            self.refusals = self.refusals.saturating_add(1);
            ErrorCode::REFUSED_STREAM
        } else if !fields.is_request() {
            ErrorCode::PROTOCOL_ERROR
        } else {
            self.last_accepted = id;
            self.add_stream(id, now).receiving = !end;
            let headers = Headers::Request(fields);
            return Ok(Some(Event::Headers { id, headers, end }));
        };
        self.reset(id, refusal);
        self.take_token(now).map(|()| None)
    }

    /// Whether a server may take another stream.
    ///
    /// A stream that is closed on the wire may still have a dial to cancel or bytes to deliver. The
    /// client cannot know that, so it gets as many again before such streams count against it.
    fn has_room(&self) -> bool {
        let (max, all) = (self.max_streams as usize, self.streams.len());
        let open = || {
            self.streams
                .values()
                .filter(|stream| stream.is_open())
                .count()
        };
        all < max || (all < 2 * max && open() < max)
    }

    /// The stream that a frame is on, or `None` if that has closed.
    pub(super) fn open_stream(&mut self, id: StreamId) -> Result<Option<&mut Stream>, Violation> {
        if id.is_multiple_of(2) || id > self.last_id {
            return Err(Violation::WrongStream);
        }
        Ok(self.streams.get_mut(&id).filter(|stream| stream.is_open()))
    }

    /// Resets a stream whose rules the peer broke, and charges the peer for it.
    pub fn stream_error(
        &mut self,
        id: StreamId,
        code: ErrorCode,
        now: Instant,
    ) -> Result<(), Violation> {
        if let Some(stream) = self.streams.get_mut(&id) {
            (stream.sending, stream.receiving) = (false, false);
        }
        self.reset(id, code);
        self.take_token(now)
    }

    /// Like [`Self::stream_error`], with the event that tells the stream's owner.
    pub(super) fn fail_stream(
        &mut self,
        id: StreamId,
        code: ErrorCode,
        now: Instant,
    ) -> Outcome<'static> {
        self.stream_error(id, code, now)?;
        Ok(Some(Event::Reset { id, code }))
    }
}
