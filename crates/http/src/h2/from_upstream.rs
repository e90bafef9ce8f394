//! What the application sends, and what its failures mean for the client.

use std::fmt::Display;

use culvert_net::Limit;
use culvert_proto::h2::{
    ErrorCode, Frame, HeaderBlock, Malformed, Section, Settings, StreamId, Violation,
};
use culvert_proto::stats::ResponseFlag;

use super::connection::Connection;
use super::flow::{Sink, StreamError};
use super::stream::Route;
use crate::local_reply::LocalReply;
use crate::machine::{Side, Turn, UpstreamId};
use crate::pool;

type Outcome = Result<(), Violation>;

impl Connection {
    /// Takes frames off `input`, until it is empty or the rest has to wait.
    pub(super) fn read_upstream(
        &mut self,
        from: UpstreamId,
        input: &mut &[u8],
        turn: &mut Turn<'_>,
    ) -> Outcome {
        while let Some(upstream) = self.upstreams.get(from) {
            upstream.peer.last_heard = turn.now.instant;
            let Some(frame) = upstream.peer.reader.read(input)? else {
                break;
            };
            let is_data = frame.is_data();
            self.on_upstream_frame(from, frame, turn)?;
            if !(is_data || self.may_read(Side::Upstream(from), turn)) {
                break;
            }
        }
        if self.has_client() {
            self.client.answer_pings(turn.outputs);
        }
        Ok(())
    }

    /// Ends the streams of a connection that is gone, and tells the client to go away too.
    pub(super) fn on_upstream_lost(
        &mut self,
        id: UpstreamId,
        flag: ResponseFlag,
        why: &dyn Display,
        turn: &mut Turn<'_>,
    ) {
        let Some(upstream) = self.upstreams.remove(id) else {
            return;
        };
        // Another dial would not help those that waited for this one in vain.
        let fails_queue = !upstream.has_offer || upstream.is_unused();
        for id in self.stream_ids(|stream| match stream.route {
            Route::Queued(_) => fails_queue,
            _ => stream.is_on(upstream.peer.side),
        }) {
            self.leave_upstream(id, None, turn);
            match self.streams[&id].download.has_source_ended {
                true => self.advance(id, turn),
                false => self.fail_response(id, flag, why, turn),
            }
        }
        if self.has_client() {
            self.client.answer_pings(turn.outputs);
        }
        self.warn_client(turn);
    }

    fn on_upstream_frame(
        &mut self,
        from: UpstreamId,
        frame: Frame<'_>,
        turn: &mut Turn<'_>,
    ) -> Outcome {
        let has_client = self.has_client();
        let Some(upstream) = self.upstreams.get(from) else {
            return Ok(());
        };
        match frame {
            Frame::Headers(block) => match upstream.client_id(block.id)? {
                Some(id) => self.on_response_block(from, id, &block, turn)?,
                None => upstream.peer.skip(&block)?,
            },
            Frame::DataStart {
                id,
                len,
                padding,
                end,
            } => {
                upstream.peer.on_data(len + padding, turn.outputs);
                if let Some(id) = upstream.client_id(id)?
                    && let Some(stream) = self.streams.get_mut(&id)
                    && let Err(error) = match stream.has_response {
                        true => stream.download.on_data_start(len, padding, end),
                        false => Err(Malformed::Order.into()),
                    }
                {
                    self.fail_upstream_stream(id, error, turn);
                }
            }
            Frame::Data { id, bytes, end } => {
                if let Some(id) = upstream.client_id(id)? {
                    self.on_download(id, bytes, end, turn);
                }
            }
            Frame::Reset(id, code) => {
                if let Some(id) = upstream.client_id(id)? {
                    self.on_upstream_reset(id, code, turn);
                }
            }
            Frame::WindowUpdate(0, increment) => upstream.peer.on_window_update(increment)?,
            Frame::WindowUpdate(id, increment) => {
                if let Some(id) = upstream.client_id(id)?
                    && let Some(stream) = self.streams.get_mut(&id)
                {
                    match stream.upload.on_window_update(increment) {
                        Ok(()) => self.advance(id, turn),
                        Err(error) => self.fail_upstream_stream(id, error, turn),
                    }
                }
            }
            Frame::Settings(settings) => self.on_upstream_settings(from, settings, turn)?,
            Frame::Ping(payload) => {
                let client = has_client.then_some(&mut self.client);
                (upstream.peer).on_ping(payload, client, turn.now.instant, turn.outputs);
                self.bucket.expect_replies(1);
            }
            Frame::GoAway { last, code, debug } => self.on_go_away(from, last, code, &debug, turn),
            Frame::PingAck(_) | Frame::Ignored => {}
        }
        Ok(())
    }

    fn on_response_block(
        &mut self,
        from: UpstreamId,
        id: StreamId,
        block: &HeaderBlock<'_>,
        turn: &mut Turn<'_>,
    ) -> Outcome {
        let (Some(upstream), Some(stream)) = (self.upstreams.get(from), self.streams.get_mut(&id))
        else {
            return Ok(());
        };
        let section = match stream.has_response {
            true => Section::ResponseTrailers,
            false => Section::Response,
        };
        let (mut head, length) = upstream.peer.decode(block, section)?;
        let outcome = match length {
            Err(malformed) => Err(malformed.into()),
            Ok(_) if stream.has_response => {
                turn.chain.on_response_trailers(&mut stream.request, &head);
                let outcome = stream.download.on_trailers(head, block.end);
                outcome.map(|()| self.advance(id, turn))
            }
            Ok(_) if head.status < 200 && block.end => Err(Malformed::Order.into()),
            Ok(_) if head.status < 200 => {
                let written = self.client.send_head(id, &head, false, turn.outputs);
                stream.note_sent(written, &mut self.bucket, turn);
                pool::recycle_head(head);
                Ok(())
            }
            Ok(length) => {
                let length = match (stream.request.head().method(), head.status) {
                    (b"HEAD", _) | (b"CONNECT", ..300) | (_, 204 | 304) => None,
                    _ => length,
                };
                let checked = stream.download.on_head(length, block.end);
                match checked.map(|()| turn.chain.on_response(&mut stream.request, &mut head)) {
                    Ok(Ok(())) => self.respond(id, head, turn),
                    Ok(Err(reply)) => {
                        self.leave_upstream(id, Some(ErrorCode::INTERNAL_ERROR), turn);
                        self.reply(id, reply, turn);
                    }
                    Err(malformed) => self.fail_upstream_stream(id, malformed.into(), turn),
                }
                Ok(())
            }
        };
        if let Err(error) = outcome {
            self.fail_upstream_stream(id, error, turn);
        }
        Ok(())
    }

    fn on_download(&mut self, id: StreamId, bytes: &[u8], end: bool, turn: &mut Turn<'_>) {
        if let Some(stream) = self.streams.get_mut(&id) {
            let sink = Sink {
                peer: &mut self.client,
                id,
                outputs: turn.outputs,
            };
            let written = stream.download.on_data(bytes, end, Some(sink));
            stream.note_sent(written, &mut self.bucket, turn);
            self.advance(id, turn);
        }
    }

    fn on_upstream_reset(&mut self, id: StreamId, code: ErrorCode, turn: &mut Turn<'_>) {
        self.leave_upstream(id, None, turn);
        match self.streams.get_mut(&id) {
            // An application may stop the upload and still have answered in full.
            Some(stream) if stream.download.has_source_ended => {
                stream.stop_code = code;
                self.advance(id, turn);
            }
            _ => self.cut(id, code, ResponseFlag::UpstreamReset, turn),
        }
    }

    fn on_upstream_settings(
        &mut self,
        from: UpstreamId,
        settings: Settings,
        turn: &mut Turn<'_>,
    ) -> Outcome {
        let has_client = self.has_client();
        let Some(upstream) = self.upstreams.get(from) else {
            return Ok(());
        };
        let change = upstream.peer.on_settings(settings, turn.outputs);
        upstream.on_settings(settings);
        if has_client && !upstream.is_going_away {
            self.client.set_offer(upstream.offer, turn.outputs);
            self.bucket.add(1);
        }
        self.change_windows(Side::Upstream(from), change, turn)
    }

    fn on_go_away(
        &mut self,
        from: UpstreamId,
        last: StreamId,
        code: ErrorCode,
        debug: &[u8],
        turn: &mut Turn<'_>,
    ) {
        let Some(upstream) = self.upstreams.get(from) else {
            return;
        };
        upstream.is_going_away = true;
        // Dialling again for what this connection never had room for could go on without end.
        let refuses_queue = upstream.is_unused();
        turn.count_pass(self.streams.len());
        // The application promises that it has not begun on these, so the client may retry them.
        for id in self.stream_ids(|stream| match stream.route {
            Route::Queued(_) => refuses_queue,
            Route::Open(on, id) => on == from && id > last,
            _ => false,
        }) {
            self.on_upstream_reset(id, ErrorCode::REFUSED_STREAM, turn);
        }
        match code {
            ErrorCode::NO_ERROR => self.warn_client(turn),
            _ => self.go_away(code, debug, turn),
        }
    }

    /// Resets a stream whose rules the application broke.
    fn fail_upstream_stream(&mut self, id: StreamId, error: StreamError, turn: &mut Turn<'_>) {
        if error == Malformed::TooLarge.into() {
            turn.hit(Limit::HeaderSize);
        }
        self.leave_upstream(id, Some(error.code()), turn);
        self.fail_response(id, ResponseFlag::UpstreamProtocolError, &error, turn);
    }

    /// Answers in place of an application that has failed, or cuts the answer that it began.
    fn fail_response(
        &mut self,
        id: StreamId,
        flag: ResponseFlag,
        why: &dyn Display,
        turn: &mut Turn<'_>,
    ) {
        let Some(stream) = self.streams.get_mut(&id) else {
            return;
        };
        if stream.has_response {
            return self.cut(id, ErrorCode::INTERNAL_ERROR, flag, turn);
        }
        stream.request.stats.set_flag(flag);
        turn.chain.on_upstream_error(&stream.request, why);
        let reply = match flag {
            ResponseFlag::UpstreamProtocolError => LocalReply::BAD_GATEWAY,
            _ => LocalReply::UNAVAILABLE,
        };
        self.reply(id, reply, turn);
    }
}
