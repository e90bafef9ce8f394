//! A connection to the application.

use std::mem;
use std::time::Instant;

use culvert_codec::{Codec, DecodeError, Reader, Writer, codec};
use culvert_proto::h2::{ErrorCode, MAX_31_BITS, Settings, StreamId, Violation};
use foldhash::HashMap;

use super::peer::{Offer, Peer};
use crate::machine::{Outputs, Side, UpstreamId};

#[derive(Clone)]
pub(super) struct Upstream {
    pub(super) id: UpstreamId,
    pub(super) peer: Peer,
    /// The client's id for each stream that is open here.
    pub(super) streams: HashMap<StreamId, StreamId>,
    /// Each id stands for one of the client's, so they cannot run out before those do.
    next_stream: StreamId,
    pub(super) offer: Offer,
    /// Whether `offer` is its own, and no longer assumed.
    pub(super) has_offer: bool,
    /// Whether it has said GOAWAY, and so takes no new stream.
    pub(super) is_going_away: bool,
}

impl Upstream {
    pub(super) fn new(id: UpstreamId, now: Instant) -> Self {
        Self {
            id,
            peer: Peer::new(Side::Upstream(id), now),
            streams: HashMap::default(),
            next_stream: 1,
            offer: Offer::ASSUMED,
            has_offer: false,
            is_going_away: false,
        }
    }

    /// Notes the settings that the client must be told of.
    pub(super) fn on_settings(&mut self, settings: Settings) {
        // Unless its first SETTINGS name a limit, it has none.
        let known = mem::replace(&mut self.has_offer, true).then_some(self.offer.max_streams);
        self.offer.max_streams = settings.max_streams.or(known).unwrap_or(u32::MAX);
        self.offer.enables_connect |= settings.enables_connect;
    }

    /// Takes a new stream for this one of the client's.
    pub(super) fn open(&mut self, client_id: StreamId) -> StreamId {
        let id = self.next_stream;
        self.next_stream += 2;
        self.streams.insert(id, client_id);
        id
    }

    /// Whether it has never been given a stream.
    pub(super) fn is_unused(&self) -> bool {
        self.next_stream == 1
    }

    /// The client's id for the stream that a frame is on, or `None` if that has closed.
    pub(super) fn client_id(&self, id: StreamId) -> Result<Option<StreamId>, Violation> {
        if id.is_multiple_of(2) || id >= self.next_stream {
            return Err(Violation::WrongStream);
        }
        Ok(self.streams.get(&id).copied())
    }

    /// Says GOAWAY, unless we have never spoken, and closes the connection.
    pub(super) fn close(&mut self, code: ErrorCode, outputs: &mut Outputs) {
        if self.peer.has_preface() {
            self.peer.frames(outputs).go_away(0, code);
        }
        outputs.close_upstream(self.id);
    }
}

/// The connections to the application. Only the last may take new streams.
#[derive(Clone)]
pub(super) struct Upstreams(pub(super) Vec<Upstream>);

impl Upstreams {
    pub(super) fn get(&mut self, id: UpstreamId) -> Option<&mut Upstream> {
        self.0.iter_mut().find(|upstream| upstream.id == id)
    }

    pub(super) fn remove(&mut self, id: UpstreamId) -> Option<Upstream> {
        self.0.extract_if(.., |upstream| upstream.id == id).next()
    }

    /// The one that takes new streams, which is dialled if need be.
    pub(super) fn current(&mut self, now: Instant, outputs: &mut Outputs) -> &mut Upstream {
        if self.0.last().is_none_or(|last| last.is_going_away) {
            self.0.push(Upstream::new(outputs.connect(), now));
        }
        let last = self.0.len() - 1;
        &mut self.0[last]
    }
}

codec! {
    struct Upstream {
        id, peer, streams, next_stream, offer, has_offer, is_going_away,
    } check |it| {
        it.peer.side == Side::Upstream(it.id)
            && it.next_stream % 2 == 1
            && it.next_stream <= MAX_31_BITS + 2
            && it.streams.keys().all(|&id| it.client_id(id).is_ok())
    }
}

impl Codec for Upstreams {
    fn encode(&self, out: &mut Writer) {
        self.0.encode(out);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Codec::decode(input).map(Self)
    }
}
