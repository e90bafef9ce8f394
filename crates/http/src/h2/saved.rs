//! A connection in the hand-over's format, and what must hold between its parts.

use culvert_codec::codec;
use culvert_proto::h2::{MAX_31_BITS, StreamId};

use super::connection::{Connection, Phase};
use super::stream::{Route, Stream};
use super::upstream::Upstream;
use crate::filter::{RequestId, RequestState};
use crate::machine::Side;

codec! {
    struct Connection {
        client, upstreams, streams, queue, last_stream, last_reset, bucket, head_deadline, phase,
    } skip { charged } then(|it: &mut Self| {
        it.charged = it.streams.values().map(|stream| stream.charged).sum();
    }) check Self::is_consistent
}

codec! {
    enum Phase {
        Open, Warned { deadline }, GoingAway { last }, ClientEnded { deadline }, Lingering { deadline },
    }
}

impl Connection {
    pub(crate) fn open_requests(&self) -> impl Iterator<Item = &RequestState> {
        self.streams.values().map(|stream| &stream.request)
    }

    /// The requests that wait for a call.
    pub(crate) fn waiting_requests(&self) -> Vec<RequestId> {
        let ids = self.stream_ids(|stream| matches!(stream.route, Route::Undecided));
        ids.iter().map(|id| self.streams[id].request.id).collect()
    }

    #[cold]
    fn is_consistent(&self) -> bool {
        let mut queued = Vec::from_iter(self.queue.iter().map(|(id, _)| *id));
        queued.sort_unstable();
        let is_routed_to = |upstream: &Upstream| {
            upstream.streams.iter().all(|(&id, client_id)| {
                let route = self.streams.get(client_id).map(|stream| &stream.route);
                matches!(route, Some(&Route::Open(to, on)) if (to, on) == (upstream.id, id))
            })
        };
        self.client.side == Side::Client
            && self.last_stream <= MAX_31_BITS
            && queued == self.stream_ids(|stream| matches!(stream.route, Route::Queued(_)))
            && self.upstreams.0.iter().all(is_routed_to)
            && (self.streams.iter()).all(|(&id, stream)| self.can_have(id, stream))
    }

    fn can_have(&self, id: StreamId, stream: &Stream) -> bool {
        let is_carried = |upstream: &Upstream, on| {
            upstream.streams.get(&on) == Some(&id)
                && (stream.download).has_credit_for(upstream.peer.reader.data_left(on))
        };
        id <= self.last_stream
            && (stream.upload).has_credit_for(self.client.reader.data_left(id))
            && match stream.route {
                Route::Open(to, on) => {
                    (self.upstreams.0.iter()).any(|it| it.id == to && is_carried(it, on))
                }
                _ => true,
            }
    }
}
