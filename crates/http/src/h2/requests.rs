//! A request's way from the filters to the application, or to a reply in its place.

use std::mem;
use std::time::Instant;

use culvert_net::Limit;
use culvert_proto::h2::{ErrorCode, StreamId};
use culvert_proto::head::Head;
use culvert_proto::stats::ResponseFlag;

use super::connection::Connection;
use super::limits::QUEUE_TIME;
use super::stream::Route;
use crate::filter::{Answer, RequestId, Step};
use crate::local_reply::LocalReply;
use crate::machine::Turn;
use crate::pool;

impl Connection {
    /// Does what the filters have decided. `head` is as they left it.
    pub(super) fn follow(&mut self, id: StreamId, step: Step, head: Head, turn: &mut Turn<'_>) {
        match step {
            Step::Forward if self.queue.is_empty() && self.has_room(&head, turn) => {
                self.forward(id, &head, turn);
            }
            Step::Forward => {
                if let Some(stream) = self.streams.get_mut(&id) {
                    stream.route = Route::Queued(head.into());
                    self.queue.push_back((id, turn.now.instant));
                }
                return self.advance(id, turn);
            }
            Step::Reply(reply) => self.reply(id, reply, turn),
            Step::Wait(call) => {
                if let Some(stream) = self.streams.get(&id) {
                    turn.call(stream.request.id, call);
                }
                self.advance(id, turn);
            }
        }
        pool::recycle_head(head);
    }

    /// Goes on with the request that has waited for this answer, if it is still there.
    pub(super) fn resume(&mut self, request: RequestId, answer: Answer, turn: &mut Turn<'_>) {
        let mut streams = self.streams.iter_mut();
        if let Some((&id, stream)) = streams.find(|(_, stream)| stream.request.id == request)
            && matches!(stream.route, Route::Undecided)
        {
            let mut head = pool::head();
            let step = turn.chain.resume(&mut stream.request, answer, &mut head);
            self.follow(id, step, head, turn);
        }
    }

    /// Resets the streams that a new policy refuses.
    pub(super) fn recheck(&mut self, turn: &mut Turn<'_>) {
        for id in self.stream_ids(|it| !matches!(it.route, Route::Undecided | Route::Local)) {
            if turn.chain.recheck(&self.streams[&id].request).is_err() {
                let (code, flag) = (ErrorCode::INTERNAL_ERROR, ResponseFlag::LocalReset);
                self.cut(id, code, flag, turn);
            }
        }
    }

    /// Answers in the application's place. The stream must have no response yet, and no upstream.
    pub(super) fn reply(&mut self, id: StreamId, reply: LocalReply, turn: &mut Turn<'_>) {
        let Some(stream) = self.streams.get_mut(&id) else {
            return;
        };
        let mut head = pool::head();
        let body = (turn.chain).local_reply(&mut stream.request, reply, &mut head);
        stream.route = Route::Local;
        stream.upload.abandon();
        stream.download.replace(&body);
        self.respond(id, head, turn);
    }

    /// Sends the client the head of a final response.
    pub(super) fn respond(&mut self, id: StreamId, head: Head, turn: &mut Turn<'_>) {
        if let Some(stream) = self.streams.get_mut(&id) {
            let end = stream.download.has_only_end();
            (stream.has_response, stream.download.is_done) = (true, end);
            let written = self.client.send_head(id, &head, end, turn.outputs);
            stream.note_sent(written, &mut self.bucket, turn);
        }
        pool::recycle_head(head);
        self.advance(id, turn);
    }

    /// Forwards the queued requests that the application now has room for, and says if there were any.
    pub(super) fn advance_queue(&mut self, turn: &mut Turn<'_>) -> bool {
        let before = self.queue.len();
        while let Some((id, since)) = self.queue.pop_front() {
            let Some(stream) = self.streams.get_mut(&id) else {
                continue;
            };
            let Route::Queued(head) = mem::replace(&mut stream.route, Route::Closed) else {
                continue;
            };
            if self.has_room(&head, turn) {
                self.forward(id, &head, turn);
            } else if let Some(stream) = self.streams.get_mut(&id) {
                stream.route = Route::Queued(head);
                self.queue.push_front((id, since));
                break;
            }
        }
        self.queue.len() < before
    }

    /// When the first in the queue has waited long enough. Until the application has said what its
    /// limit is, requests wait for it as they would with no proxy.
    pub(super) fn queue_deadline(&self) -> Option<Instant> {
        let (_, since) = self.queue.front()?;
        let upstream = self.upstreams.0.last()?;
        upstream.has_offer.then(|| *since + QUEUE_TIME)
    }

    /// Refuses the streams that have waited too long, which tells the client that it may retry.
    pub(super) fn expire_queue(&mut self, turn: &mut Turn<'_>) {
        while (self.queue_deadline()).is_some_and(|deadline| deadline <= turn.now.instant)
            && let Some((id, _)) = self.queue.pop_front()
        {
            turn.hit(Limit::Streams);
            let flag = ResponseFlag::LocalReset;
            self.cut(id, ErrorCode::REFUSED_STREAM, flag, turn);
        }
    }

    /// Whether the application can take a stream that is not in the queue.
    ///
    /// A stream whose response is still on its way to the client counts, as it does for the client.
    fn has_room(&mut self, head: &Head, turn: &mut Turn<'_>) -> bool {
        let upstream = self.upstreams.current(turn.now.instant, turn.outputs);
        if head.protocol().is_some() && !upstream.has_offer {
            // Only its settings can say whether it knows extended CONNECT.
            upstream.peer.frames(turn.outputs);
            return false;
        }
        upstream.streams.len() < upstream.offer.max_streams as usize
            && self.streams.len() - self.queue.len() <= self.client.offer().max_streams as usize
    }

    fn forward(&mut self, id: StreamId, head: &Head, turn: &mut Turn<'_>) {
        let upstream = self.upstreams.current(turn.now.instant, turn.outputs);
        if head.protocol().is_some() && !upstream.offer.enables_connect {
            let flag = ResponseFlag::DownstreamProtocolError;
            return self.cut(id, ErrorCode::PROTOCOL_ERROR, flag, turn);
        }
        if let Some(stream) = self.streams.get_mut(&id) {
            let (upstream_id, end) = (upstream.open(id), stream.upload.has_only_end());
            stream.route = Route::Open(upstream.id, upstream_id);
            stream.upload.is_done = end;
            stream.upload.open(upstream.peer.initial_window);
            (upstream.peer).send_head(upstream_id, head, end, turn.outputs);
        }
        self.advance(id, turn);
    }
}
