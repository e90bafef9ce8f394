//! How a connection ends (RFC 9113, sections 5.4.1 and 6.8).

use culvert_net::Limit;
use culvert_proto::h2::{ErrorCode, MAX_31_BITS, Violation, kind};
use culvert_proto::stats::ResponseFlag;

use super::connection::{Connection, Phase};
use super::limits::GO_AWAY_TIME;
use super::upstream::Upstream;
use crate::Error;
use crate::limits::WRITE_STALL_TIME;
use crate::machine::{Side, Turn};

/// The payload of the ping whose answer shows that the client has read our first GOAWAY.
const SHUTDOWN_PING: [u8; 8] = *b"shutdown";

impl Connection {
    /// Tells the client to open no more streams, without refusing those on their way.
    pub(super) fn warn_client(&mut self, turn: &mut Turn<'_>) {
        if self.phase == Phase::Open {
            let mut frames = self.client.frames(turn.outputs);
            frames.go_away(MAX_31_BITS, ErrorCode::NO_ERROR);
            frames.frame(kind::PING, 0, 0, &SHUTDOWN_PING);
            let deadline = turn.now.instant + GO_AWAY_TIME;
            self.phase = Phase::Warned { deadline };
        }
    }

    pub(super) fn on_ping_ack(&mut self, payload: [u8; 8], turn: &mut Turn<'_>) {
        if payload == SHUTDOWN_PING && matches!(self.phase, Phase::Warned { .. }) {
            self.go_away(ErrorCode::NO_ERROR, &[], turn);
        }
    }

    /// Tells the client which stream is the last that will be served.
    pub(super) fn go_away(&mut self, code: ErrorCode, debug: &[u8], turn: &mut Turn<'_>) {
        let last = match self.phase {
            Phase::Open | Phase::Warned { .. } => self.last_stream,
            Phase::GoingAway { last } => last,
            Phase::ClientEnded { .. } | Phase::Lingering { .. } => return,
        };
        (self.client.frames(turn.outputs)).go_away_with(last, code, debug);
        self.phase = Phase::GoingAway { last };
    }

    /// Closes the connection of a client that has broken the protocol or our limits on it.
    pub(super) fn on_violation(&mut self, violation: Violation, turn: &mut Turn<'_>) {
        match violation {
            Violation::FrameSize => turn.hit(Limit::FrameSize),
            Violation::Flood | Violation::HeadersTooLarge => turn.hit(Limit::FrameRate),
            _ => {}
        }
        self.go_away(violation.code(), &[], turn);
        for upstream in self.upstreams.0.drain(..) {
            turn.outputs.reset_upstream(upstream.id);
        }
        self.end_requests(ResponseFlag::DownstreamProtocolError, turn);
        turn.outputs.close_with(Error::Http2(violation));
    }

    pub(super) fn on_client_ended(&mut self, turn: &mut Turn<'_>) {
        let deadline = turn.now.instant + WRITE_STALL_TIME;
        (self.phase, self.head_deadline) = (Phase::ClientEnded { deadline }, None);
        turn.outputs.finish(Side::Client);
        for id in self.stream_ids(|stream| !stream.is_closed_for_client()) {
            let flag = ResponseFlag::DownstreamTermination;
            self.cancel(id, ErrorCode::CANCEL, flag, turn);
        }
        for upstream in &mut self.upstreams.0 {
            upstream.peer.answer_pings(turn.outputs);
        }
    }

    /// Closes each connection that takes no new stream and has none left.
    pub(super) fn close_finished(&mut self, turn: &mut Turn<'_>) {
        let has_client = self.has_client();
        let is_over =
            self.streams.is_empty() && !matches!(self.phase, Phase::Open | Phase::Warned { .. });
        let is_finished =
            |it: &mut Upstream| is_over || (it.is_going_away && it.streams.is_empty());
        for mut upstream in self.upstreams.0.extract_if(.., is_finished) {
            upstream.close(ErrorCode::NO_ERROR, turn.outputs);
            if has_client {
                self.client.answer_pings(turn.outputs);
            }
        }
        match self.phase {
            Phase::ClientEnded { .. } if is_over => turn.outputs.close(),
            Phase::GoingAway { .. } if is_over => {
                turn.outputs.finish(Side::Client);
                let deadline = turn.now.instant + WRITE_STALL_TIME;
                (self.phase, self.head_deadline) = (Phase::Lingering { deadline }, None);
            }
            _ => {}
        }
    }

    /// Ends every request with no word to either side.
    pub(super) fn end_requests(&mut self, flag: ResponseFlag, turn: &mut Turn<'_>) {
        for (_, mut stream) in self.streams.drain() {
            stream.request.stats.set_flag(flag);
            turn.chain.on_end(stream.request, turn.now);
        }
        self.queue.clear();
        self.charged = 0;
    }
}
