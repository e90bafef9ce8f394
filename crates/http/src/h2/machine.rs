//! Where bytes and events come in.

use std::io;
use std::time::Instant;

use culvert_net::Limit;
use culvert_policy::Traffic;
use culvert_proto::h2::ErrorCode;
use culvert_proto::stats::ResponseFlag;

use super::connection::{Connection, Phase};
use crate::Error;
use crate::filter::FilterChain;
use crate::limits::HEAD_TIME;
use crate::machine::{Event, Machine, Outputs, Side, Turn, UpstreamId};
use crate::scratch::SCRATCH;

impl Machine for Connection {
    fn handle_data(
        &mut self,
        from: Side,
        bytes: &[u8],
        turn: &mut Turn<'_>,
    ) -> Result<usize, Error> {
        let mut unused = bytes;
        match from {
            Side::Client if !self.has_client() => unused = &[],
            _ if !self.may_read(from, turn) => return Ok(0),
            Side::Client => {
                if let Err(violation) = self.read_client(&mut unused, turn) {
                    self.on_violation(violation, turn);
                    return Ok(bytes.len());
                }
                self.ask_for_settings(turn);
            }
            Side::Upstream(id) => {
                if let Err(violation) = self.read_upstream(id, &mut unused, turn) {
                    let flag = ResponseFlag::UpstreamProtocolError;
                    self.close_upstream(id, violation.code(), turn);
                    self.on_upstream_lost(id, flag, &violation, turn);
                }
            }
        }
        self.settle(turn);
        Ok(bytes.len() - unused.len())
    }

    fn handle_event(&mut self, event: Event, turn: &mut Turn<'_>) -> Result<(), Error> {
        let terminated = ResponseFlag::UpstreamTermination;
        match event {
            Event::Ended(Side::Client) => self.on_client_ended(turn),
            Event::Ended(Side::Upstream(id)) => {
                turn.outputs.close_upstream(id);
                self.on_upstream_lost(id, terminated, &"it closed the connection", turn);
            }
            Event::UpstreamFailed(id, kind) => {
                self.on_upstream_lost(id, terminated, &io::Error::from(kind), turn);
            }
            Event::ConnectFailed(id, error) => {
                self.on_upstream_lost(id, ResponseFlag::UpstreamConnectionFailure, &error, turn);
            }
            Event::Written => {}
            Event::Timeout => self.on_timeout(turn)?,
            Event::PolicyChanged => self.recheck(turn),
            Event::Drain => self.warn_client(turn),
            Event::Answered(request, answer) => self.resume(request, answer, turn),
        }
        self.settle(turn);
        Ok(())
    }

    fn wants_data(&self, from: Side, outputs: &Outputs) -> bool {
        self.has_room_for(from, outputs)
    }

    fn deadline(&self) -> Option<Instant> {
        let deadlines = [
            self.head_deadline,
            self.queue_deadline(),
            self.phase.deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    fn held_bytes(&self) -> usize {
        let upstreams = self
            .upstreams
            .0
            .iter()
            .map(|it| it.peer.reader.held_bytes());
        self.charged + self.client.reader.held_bytes() + upstreams.sum::<usize>()
    }

    fn abort(&mut self, flag: ResponseFlag, turn: &mut Turn<'_>) {
        self.end_requests(flag, turn);
    }
}

impl Connection {
    /// Does what the frames or the event just handled have made possible.
    fn settle(&mut self, turn: &mut Turn<'_>) {
        self.advance_blocked(Side::Client, turn);
        // An upload that ends makes room for a queued request, which may have an upload of its own.
        self.advance_uploads(turn);
        while self.advance_queue(turn) {
            self.advance_uploads(turn);
            self.advance_blocked(Side::Client, turn);
        }
        self.close_finished(turn);
        self.shrink();
    }

    fn advance_uploads(&mut self, turn: &mut Turn<'_>) {
        for index in 0..self.upstreams.0.len() {
            self.advance_blocked(self.upstreams.0[index].peer.side, turn);
        }
    }

    /// Sends the application our preface ahead of any request. The client may be waiting for
    /// SETTINGS, ours must say what the application's do, and some send those only in answer.
    fn ask_for_settings(&mut self, turn: &mut Turn<'_>) {
        if self.client.has_preface() || !self.client.reader.has_settings() {
            return;
        }
        match self.upstreams.0.first_mut() {
            Some(upstream) if upstream.peer.has_preface() => {}
            Some(upstream) if may_allow_requests(turn.chain) => {
                upstream.peer.frames(turn.outputs);
            }
            _ => _ = self.client.frames(turn.outputs),
        }
    }

    fn close_upstream(&mut self, id: UpstreamId, code: ErrorCode, turn: &mut Turn<'_>) {
        if let Some(upstream) = self.upstreams.get(id) {
            upstream.close(code, turn.outputs);
        }
    }

    fn on_timeout(&mut self, turn: &mut Turn<'_>) -> Result<(), Error> {
        let now = turn.now.instant;
        if self.head_deadline.is_some_and(|deadline| deadline <= now) {
            if self.wants_data(Side::Client, turn.outputs) {
                turn.hit(Limit::Deadline);
                return Err(Error::HeadTimeout);
            }
            // The rest of the head may be among what we are not reading.
            self.head_deadline = Some(now + HEAD_TIME);
        }
        self.expire_queue(turn);
        if self
            .phase
            .deadline()
            .is_some_and(|deadline| deadline <= now)
        {
            match self.phase {
                Phase::Warned { .. } => self.go_away(ErrorCode::NO_ERROR, &[], turn),
                _ => turn.outputs.close(),
            }
        }
        Ok(())
    }
}

/// False if policy refuses this caller whatever it asks.
fn may_allow_requests(FilterChain { info, engine, .. }: &FilterChain) -> bool {
    SCRATCH.with_borrow_mut(|it| engine.recheck(&info.connection, Traffic::Http, it).is_ok())
}
