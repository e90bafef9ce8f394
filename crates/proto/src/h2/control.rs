//! What a peer sends about the connection: settings, pings, credit and GOAWAY.

use std::time::Instant;

use super::connection::Admission;
use super::deframer::exact;
use super::event::Outcome;
use super::frame::{Head, MAX_31_BITS, StreamId, flag, kind};
use super::settings::Settings;
use super::{Connection, ErrorCode, Event, Violation};
use crate::Role;

impl Connection {
    pub(super) fn receive_settings(
        &mut self,
        head: Head,
        payload: &[u8],
        now: Instant,
    ) -> Outcome<'static> {
        self.take_token(now)?;
        if head.has(flag::ACK) {
            // What we accept never falls below our first settings, so nothing waits for this.
            return exact::<0>(payload).map(|_| None);
        }
        let settings = Settings::parse(payload, self.role)?;
        let (old_window, peer) = (self.peer.initial_window, &mut self.peer);
        peer.max_streams = settings.max_streams.unwrap_or(peer.max_streams);
        peer.initial_window = settings.initial_window.unwrap_or(old_window);
        peer.max_frame_size = settings.max_frame_size.unwrap_or(peer.max_frame_size);

        let change = i64::from(self.peer.initial_window) - i64::from(old_window);
        if !self
            .streams
            .values_mut()
            .all(|stream| raise(&mut stream.send_window, change))
        {
            return Err(Violation::FlowControl);
        }
        self.preface_deadline = None;
        self.queue.frame(kind::SETTINGS, flag::ACK, 0, &[]);
        Ok((change > 0).then_some(Event::CreditAll))
    }

    pub(super) fn receive_ping(
        &mut self,
        head: Head,
        payload: &[u8],
        now: Instant,
    ) -> Outcome<'static> {
        let payload = exact(payload)?;
        if !head.has(flag::ACK) {
            self.keepalive.answer(payload, &mut self.queue);
        } else if self.keepalive.handle_ack(payload, now) {
            if self.admission == Admission::Warned {
                self.go_away(None);
            }
            return Ok(None);
        }
        self.take_token(now).map(|()| None)
    }

    pub(super) fn receive_go_away(&mut self, payload: &[u8], now: Instant) -> Outcome<'static> {
        let (&[a, b, c, d, code @ ..], _debug) = payload
            .split_first_chunk::<8>()
            .ok_or(Violation::FrameSize)?;
        self.take_token(now)?;
        let code = ErrorCode(u32::from_be_bytes(code));
        if code != ErrorCode::NO_ERROR {
            return Ok(Some(Event::Aborted { code }));
        }
        if self.role == Role::Server {
            // It names the last stream that we opened, and we open none.
            return Ok(None);
        }
        self.admission = Admission::Closed;
        Ok(Some(Event::GoAway {
            last: u32::from_be_bytes([a, b, c, d]) & MAX_31_BITS,
        }))
    }

    pub(super) fn receive_window_update(
        &mut self,
        id: StreamId,
        payload: &[u8],
        now: Instant,
    ) -> Outcome<'static> {
        let increment = i64::from(u32::from_be_bytes(exact(payload)?) & MAX_31_BITS);
        self.take_reply_token(now)?;

        if id == 0 {
            let was_spent = self.send_window <= 0;
            return match increment {
                0 => Err(Violation::ZeroIncrement),
                _ if !raise(&mut self.send_window, increment) => Err(Violation::FlowControl),
                _ => Ok(was_spent.then_some(Event::CreditAll)),
            };
        }

        let Some(stream) = self.open_stream(id)? else {
            return Ok(None);
        };
        let was_spent = stream.send_window <= 0;
        match increment {
            0 => self.fail_stream(id, ErrorCode::PROTOCOL_ERROR, now),
            _ if !raise(&mut stream.send_window, increment) => {
                self.fail_stream(id, ErrorCode::FLOW_CONTROL_ERROR, now)
            }
            _ => Ok(was_spent.then_some(Event::Credit { id })),
        }
    }
}

/// Changes a window, and returns whether it is still within the protocol's limit.
fn raise(window: &mut i64, change: i64) -> bool {
    *window += change;
    *window <= MAX_31_BITS.into()
}
