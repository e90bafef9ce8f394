//! What the client sends, and what it pays for frames that do no useful work.

use culvert_net::Limit;
use culvert_proto::h2::{
    ErrorCode, Frame, HEAD_LEN, HeaderBlock, Malformed, Section, Settings, StreamId, Violation,
};
use culvert_proto::stats::ResponseFlag;

use super::connection::{Connection, Phase};
use super::flow::{Sink, StreamError};
use super::limits::{MIN_STREAMS, RAPID_RESET_TIME};
use super::stream::{Route, Stream};
use crate::limits::HEAD_TIME;
use crate::local_reply::LocalReply;
use crate::machine::{Side, Turn};
use crate::pool;

type Outcome = Result<(), Violation>;

impl Connection {
    /// Takes frames off `input`, until it is empty or the rest has to wait.
    pub(super) fn read_client(&mut self, input: &mut &[u8], turn: &mut Turn<'_>) -> Outcome {
        self.client.last_heard = turn.now.instant;
        for upstream in &mut self.upstreams.0 {
            upstream.peer.answer_pings(turn.outputs);
        }
        while let Some(frame) = self.client.reader.read(input)? {
            let (is_head, is_data) = (matches!(frame, Frame::Headers(_)), frame.is_data());
            // Each block has a deadline of its own.
            self.head_deadline = None;
            self.on_client_frame(frame, turn)?;
            if (is_head && !turn.take_head()) || !(is_data || self.may_read(Side::Client, turn)) {
                break;
            }
        }
        if self.client.reader.is_in_head() {
            (self.head_deadline).get_or_insert(turn.now.instant + HEAD_TIME);
        }
        Ok(())
    }

    fn on_client_frame(&mut self, frame: Frame<'_>, turn: &mut Turn<'_>) -> Outcome {
        match frame {
            Frame::Headers(block) if block.id > self.last_stream && block.id % 2 == 1 => {
                self.on_request(&block, turn)
            }
            Frame::Headers(block) => self.on_request_trailers(&block, turn),
            Frame::DataStart {
                id,
                len,
                padding,
                end,
            } => self.on_upload_start(id, len, padding, end, turn),
            Frame::Data { id, bytes, end } => {
                self.on_upload(id, bytes, end, turn);
                Ok(())
            }
            Frame::Reset(id, code) => self.on_client_reset(id, code, turn),
            Frame::WindowUpdate(id, increment) => self.on_client_credit(id, increment, turn),
            Frame::Settings(settings) => self.on_client_settings(settings, turn),
            Frame::Ping(payload) => {
                self.take_token(turn)?;
                let upstream = self.upstreams.0.last_mut().map(|it| &mut it.peer);
                (self.client).on_ping(payload, upstream, turn.now.instant, turn.outputs);
                Ok(())
            }
            Frame::PingAck(payload) => {
                self.on_ping_ack(payload, turn);
                self.take_reply_token(turn)
            }
            // A client's GOAWAY names the last stream that we opened, and we open none.
            Frame::GoAway { .. } | Frame::Ignored => self.take_token(turn),
        }
    }

    fn on_request(&mut self, block: &HeaderBlock<'_>, turn: &mut Turn<'_>) -> Outcome {
        let id = block.id;
        self.last_stream = id;
        let is_full =
            self.streams.len() >= MIN_STREAMS.max(self.client.offer().max_streams) as usize;
        if is_full || matches!(self.phase, Phase::GoingAway { .. }) {
            self.client.skip(block)?;
            if is_full {
                turn.hit(Limit::Streams);
            }
            self.reset_client(id, ErrorCode::REFUSED_STREAM, turn);
            return self.take_token(turn);
        }

        let (head, length) = self.client.decode(block, Section::Request)?;
        let request = turn.chain.start(head, !block.end, turn.now);
        let entry = self.streams.entry(id);
        let stream = entry.or_insert_with(|| Box::new(Stream::new(request)));
        stream.request.stats.request_bytes = block.wire_len as u64;
        // curl enlarges each stream's window as it opens it.
        self.bucket.expect_replies(1);
        stream.download.open(self.client.initial_window);
        let checked = (stream.upload).on_head(length.unwrap_or_default(), block.end);
        let Err(malformed) = length.and(checked) else {
            let mut head = pool::head();
            let step = turn.chain.on_request(&mut stream.request, &mut head);
            self.follow(id, step, head, turn);
            return Ok(());
        };

        turn.chain.on_malformed(&stream.request, &malformed);
        stream.route = Route::Local;
        if malformed == Malformed::TooLarge {
            self.reply(id, LocalReply::HEAD_TOO_LARGE, turn);
            return Ok(());
        }
        self.fail_client_stream(id, malformed.into(), turn)
    }

    fn on_request_trailers(&mut self, block: &HeaderBlock<'_>, turn: &mut Turn<'_>) -> Outcome {
        self.check_used(block.id)?;
        let Some(stream) = self.streams.get_mut(&block.id) else {
            if block.id > self.last_reset {
                return Err(Violation::WrongStream);
            }
            self.client.skip(block)?;
            return self.take_reply_token(turn);
        };
        stream.request.stats.request_bytes += block.wire_len as u64;
        let (mut trailers, decoded) = self.client.decode(block, Section::RequestTrailers)?;
        turn.chain
            .on_request_trailers(&stream.request, &mut trailers);
        let outcome = match decoded {
            Err(malformed) if !stream.upload.has_source_ended => Err(malformed.into()),
            _ => stream.upload.on_trailers(trailers, block.end),
        };
        self.finish_client_frame(block.id, outcome, turn)
    }

    fn on_upload_start(
        &mut self,
        id: StreamId,
        len: usize,
        padding: usize,
        end: bool,
        turn: &mut Turn<'_>,
    ) -> Outcome {
        self.check_used(id)?;
        self.client.on_data(len + padding, turn.outputs);
        let Some(stream) = self.streams.get_mut(&id) else {
            if id > self.last_reset {
                self.reset_client(id, ErrorCode::STREAM_CLOSED, turn);
                return self.take_token(turn);
            }
            return match len {
                0 => self.take_reply_token(turn),
                _ => Ok(()),
            };
        };
        stream.request.stats.request_bytes += (HEAD_LEN + len + padding) as u64;
        match stream.upload.on_data_start(len, padding, end) {
            Err(error) => self.fail_client_stream(id, error, turn),
            Ok(()) if len == 0 && !end => self.take_token(turn),
            Ok(()) => Ok(()),
        }
    }

    fn on_upload(&mut self, id: StreamId, bytes: &[u8], end: bool, turn: &mut Turn<'_>) {
        let Some(stream) = self.streams.get_mut(&id) else {
            return;
        };
        let sink = match stream.route {
            Route::Open(upstream, id) => self.upstreams.get(upstream).map(|upstream| Sink {
                peer: &mut upstream.peer,
                id,
                outputs: turn.outputs,
            }),
            _ => None,
        };
        if stream.upload.on_data(bytes, end, sink) > 0 {
            turn.note_progress();
        }
        self.advance(id, turn);
    }

    fn on_client_reset(&mut self, id: StreamId, code: ErrorCode, turn: &mut Turn<'_>) -> Outcome {
        self.check_used(id)?;
        let Some(stream) = (self.streams.get(&id)).filter(|it| !it.is_closed_for_client()) else {
            return self.take_reply_token(turn);
        };
        let age = turn.now.instant - stream.request.stats.started;
        let is_rapid = age < RAPID_RESET_TIME && !stream.has_response;
        self.cancel(id, code, ResponseFlag::DownstreamReset, turn);
        if is_rapid {
            return self.take_token(turn);
        }
        // Go's client follows a cancellation with a ping.
        self.bucket.add(1);
        Ok(())
    }

    fn on_client_credit(&mut self, id: StreamId, increment: u32, turn: &mut Turn<'_>) -> Outcome {
        if id == 0 {
            self.take_reply_token(turn)?;
            return self.client.on_window_update(increment);
        }
        self.check_used(id)?;
        self.take_reply_token(turn)?;
        let Some(stream) = self.streams.get_mut(&id) else {
            return Ok(());
        };
        let outcome = stream.download.on_window_update(increment);
        self.finish_client_frame(id, outcome, turn)
    }

    fn on_client_settings(&mut self, settings: Settings, turn: &mut Turn<'_>) -> Outcome {
        self.take_token(turn)?;
        let change = self.client.on_settings(settings, turn.outputs);
        self.change_windows(self.client.side, change, turn)
    }

    fn finish_client_frame(
        &mut self,
        id: StreamId,
        outcome: Result<(), StreamError>,
        turn: &mut Turn<'_>,
    ) -> Outcome {
        match outcome {
            Ok(()) => {
                self.advance(id, turn);
                Ok(())
            }
            Err(error) => self.fail_client_stream(id, error, turn),
        }
    }

    /// Resets a stream whose rules the client broke, and charges the client for it.
    fn fail_client_stream(
        &mut self,
        id: StreamId,
        error: StreamError,
        turn: &mut Turn<'_>,
    ) -> Outcome {
        if error == Malformed::TooLarge.into() {
            turn.hit(Limit::HeaderSize);
        }
        self.reset_client(id, error.code(), turn);
        let flag = ResponseFlag::DownstreamProtocolError;
        self.cancel(id, ErrorCode::INTERNAL_ERROR, flag, turn);
        self.take_token(turn)
    }

    /// Checks that a frame is on a stream that the client has opened.
    fn check_used(&self, id: StreamId) -> Outcome {
        match id % 2 == 1 && id <= self.last_stream {
            true => Ok(()),
            false => Err(Violation::WrongStream),
        }
    }

    fn take_token(&mut self, turn: &Turn<'_>) -> Outcome {
        match self.bucket.try_take(turn.now.instant) {
            true => Ok(()),
            false => Err(Violation::Flood),
        }
    }

    /// Pays for a frame that is free if our own traffic explains it.
    fn take_reply_token(&mut self, turn: &Turn<'_>) -> Outcome {
        match self.bucket.try_take_reply() {
            true => Ok(()),
            false => self.take_token(turn),
        }
    }
}
