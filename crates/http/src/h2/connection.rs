//! The state of a connection, and how its streams move on and end.

use std::collections::VecDeque;
use std::mem;
use std::time::Instant;

use culvert_proto::h2::{ErrorCode, StreamId, TokenBucket, Violation};
use culvert_proto::stats::ResponseFlag;
use foldhash::HashMap;

use super::flow::{Flow, Sink};
use super::limits::MAX_BACKLOG;
use super::peer::Peer;
use super::stream::{Route, Stream};
use super::upstream::{Upstream, Upstreams};
use crate::limits::HEAD_TIME;
use crate::machine::{FIRST_UPSTREAM, Outputs, Side, Turn};

/// A table of streams up to this size is kept while the connection is idle.
const IDLE_CAPACITY: usize = 7;

/// One client's connection, and those to the application that serve it.
#[derive(Clone)]
pub(crate) struct Connection {
    pub(super) client: Peer,
    pub(super) upstreams: Upstreams,
    /// By the client's ids.
    pub(super) streams: HashMap<StreamId, Box<Stream>>,
    /// The streams that are [`Route::Queued`], with the time since when.
    pub(super) queue: VecDeque<(StreamId, Instant)>,
    /// The highest id that the client has used.
    pub(super) last_stream: StreamId,
    /// The highest id that we have reset. Frames on closed streams up to it may have crossed that.
    pub(super) last_reset: StreamId,
    /// What the client may send in frames that do no useful work.
    pub(super) bucket: TokenBucket,
    /// When the client's unfinished preface or header block must have ended.
    pub(super) head_deadline: Option<Instant>,
    pub(super) phase: Phase,
    /// The sum of [`Stream::charged`].
    pub(super) charged: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Open,
    /// The client has been told to open no more streams. Those on their way are still served.
    Warned {
        deadline: Instant,
    },
    /// It has been told which stream is the last.
    GoingAway {
        last: StreamId,
    },
    /// It has left. Uploads that were answered early, and have arrived whole, are still passed on.
    ClientEnded {
        deadline: Instant,
    },
    /// All is said. A client sends window updates for as long as it reads, and one that found the
    /// socket closed would draw a reset that discards the rest.
    Lingering {
        deadline: Instant,
    },
}

impl Phase {
    pub(super) fn deadline(self) -> Option<Instant> {
        match self {
            Self::Open | Self::GoingAway { .. } => None,
            Self::Warned { deadline }
            | Self::ClientEnded { deadline }
            | Self::Lingering { deadline } => Some(deadline),
        }
    }
}

impl Connection {
    pub(crate) fn new(turn: &Turn<'_>) -> Self {
        let now = turn.now.instant;
        Self {
            client: Peer::new(Side::Client, now),
            upstreams: Upstreams(vec![Upstream::new(FIRST_UPSTREAM, now)]),
            streams: HashMap::default(),
            queue: VecDeque::new(),
            last_stream: 0,
            last_reset: 0,
            bucket: TokenBucket::new(now),
            head_deadline: Some(now + HEAD_TIME),
            phase: Phase::Open,
            charged: 0,
        }
    }

    /// Whether frames can still be sent to the client.
    pub(super) fn has_client(&self) -> bool {
        !matches!(
            self.phase,
            Phase::ClientEnded { .. } | Phase::Lingering { .. }
        )
    }

    /// Whether the backlogs have room for what that side's frames may add. Windows bound the data,
    /// so a side is read on even while the other takes nothing.
    pub(super) fn has_room_for(&self, from: Side, outputs: &Outputs) -> bool {
        let has_room = |side| outputs.backlog(side) < MAX_BACKLOG;
        has_room(Side::Client)
            && match from {
                Side::Client => self.upstreams.0.iter().all(|it| has_room(it.peer.side)),
                // The application's pings and settings are answered, so it must read too.
                Side::Upstream(_) => outputs.backlog(from) < 2 * MAX_BACKLOG,
            }
    }

    /// Whether to take another frame now. One read can hold thousands, each of which HPACK may
    /// expand to a whole head, or which may touch every stream.
    pub(super) fn may_read(&self, from: Side, turn: &Turn<'_>) -> bool {
        !turn.effects.must_yield() && self.has_room_for(from, turn.outputs)
    }

    /// The ids of the streams that `filter` takes, in the order in which they were opened.
    pub(super) fn stream_ids(&self, filter: impl Fn(&Stream) -> bool) -> Vec<StreamId> {
        let streams = self.streams.iter().filter(|(_, stream)| filter(stream));
        let mut ids = Vec::from_iter(streams.map(|(id, _)| *id));
        ids.sort_unstable();
        ids
    }

    /// Does whatever a change to a stream has made possible: sends what waits, returns credit, and
    /// closes either side of it.
    pub(super) fn advance(&mut self, id: StreamId, turn: &mut Turn<'_>) {
        let Some(stream) = self.streams.get_mut(&id) else {
            return;
        };
        if stream.has_response && !stream.download.is_done {
            let written = flush(&mut stream.download, id, &mut self.client, id, turn);
            stream.note_sent(written, &mut self.bucket, turn);
            if let (1.., Some(upstream)) = (written, self.upstreams.0.last_mut()) {
                upstream.peer.last_heard = turn.now.instant;
            }
        }
        if let Route::Open(upstream, upstream_id) = stream.route
            && let Some(Upstream { peer, streams, .. }) = self.upstreams.get(upstream)
        {
            if !stream.upload.is_done && flush(&mut stream.upload, id, peer, upstream_id, turn) > 0
            {
                turn.note_progress();
                self.client.last_heard = turn.now.instant;
            }
            if let Some(credit) = stream.download.take_credit() {
                peer.frames(turn.outputs).window_update(upstream_id, credit);
            }
            if stream.upload.is_done && stream.download.has_source_ended {
                streams.remove(&upstream_id);
                unblock(&mut stream.upload, id, peer);
                stream.route = Route::Closed;
            }
        }
        if let Some(credit) = stream.upload.take_credit() {
            self.client.frames(turn.outputs).window_update(id, credit);
        }

        if stream.upload.is_done && stream.download.is_done {
            if !stream.upload.has_source_ended {
                let code = stream.stop_code;
                self.reset_client(id, code, turn);
            }
            return self.remove(id, turn);
        }
        if stream.download.is_done {
            turn.chain.on_response_end(&mut stream.request, turn.now);
        }
        let held = stream.held_bytes();
        self.charged = self.charged - mem::replace(&mut stream.charged, held) + held;
    }

    /// Lets the streams that wait for `side` take turns, for as long as it has room.
    pub(super) fn advance_blocked(&mut self, side: Side, turn: &mut Turn<'_>) {
        while let Some(peer) = self.peer(side)
            && peer.room(turn.outputs) > 0
            && let Some(id) = peer.blocked.pop_front()
        {
            if peer.blocked.is_empty() {
                peer.blocked = VecDeque::new();
            }
            if let Some(stream) = self.streams.get_mut(&id) {
                stream.flow_to(side).is_blocked = false;
                self.advance(id, turn);
            }
        }
    }

    /// Follows a change of the window with which `side` starts each stream.
    pub(super) fn change_windows(
        &mut self,
        side: Side,
        change: i64,
        turn: &mut Turn<'_>,
    ) -> Result<(), Violation> {
        if change == 0 {
            return Ok(());
        }
        turn.count_pass(self.streams.len());
        for id in self.stream_ids(|stream| side == Side::Client || stream.is_on(side)) {
            if let Some(stream) = self.streams.get_mut(&id) {
                let changed = stream.flow_to(side).change_window(change);
                changed.map_err(|_| Violation::FlowControl)?;
                self.advance(id, turn);
            }
        }
        Ok(())
    }

    /// Resets both sides of a stream, as far as they are open, and ends its request.
    pub(super) fn cut(
        &mut self,
        id: StreamId,
        code: ErrorCode,
        flag: ResponseFlag,
        turn: &mut Turn<'_>,
    ) {
        let is_open = |stream: &Stream| !stream.is_closed_for_client();
        if self.streams.get(&id).is_some_and(|it| is_open(it)) {
            self.reset_client(id, code, turn);
        }
        self.cancel(id, code, flag, turn);
    }

    /// Like [`Self::cut`], for a client that need not be told.
    pub(super) fn cancel(
        &mut self,
        id: StreamId,
        code: ErrorCode,
        flag: ResponseFlag,
        turn: &mut Turn<'_>,
    ) {
        self.leave_upstream(id, Some(code), turn);
        if let Some(stream) = self.streams.get_mut(&id) {
            stream.request.stats.set_flag(flag);
        }
        self.remove(id, turn);
    }

    /// Gives up a stream's way to the application, with a reset if there is a `code`.
    pub(super) fn leave_upstream(
        &mut self,
        id: StreamId,
        code: Option<ErrorCode>,
        turn: &mut Turn<'_>,
    ) {
        let Some(stream) = self.streams.get_mut(&id) else {
            return;
        };
        stream.upload.abandon();
        match mem::replace(&mut stream.route, Route::Closed) {
            Route::Undecided => turn.cancel_call(stream.request.id),
            Route::Queued(_) => self.queue.retain(|(queued, _)| *queued != id),
            Route::Open(upstream, upstream_id) => {
                if let Some(Upstream { peer, streams, .. }) = self.upstreams.get(upstream) {
                    streams.remove(&upstream_id);
                    unblock(&mut stream.upload, id, peer);
                    if let Some(code) = code {
                        peer.frames(turn.outputs).reset(upstream_id, code);
                    }
                }
            }
            Route::Closed | Route::Local => {}
        }
    }

    pub(super) fn reset_client(&mut self, id: StreamId, code: ErrorCode, turn: &mut Turn<'_>) {
        self.last_reset = self.last_reset.max(id);
        if self.has_client() {
            self.client.frames(turn.outputs).reset(id, code);
        }
    }

    /// Gives back the tables that a busy connection has grown.
    pub(super) fn shrink(&mut self) {
        if self.streams.is_empty() && self.streams.capacity() > IDLE_CAPACITY {
            (self.streams, self.queue) = Default::default();
            for upstream in &mut self.upstreams.0 {
                upstream.streams = HashMap::default();
            }
        }
    }

    fn remove(&mut self, id: StreamId, turn: &mut Turn<'_>) {
        if let Some(mut stream) = self.streams.remove(&id) {
            unblock(&mut stream.download, id, &mut self.client);
            self.charged -= stream.charged;
            turn.chain.on_end(stream.request, turn.now);
        }
    }

    fn peer(&mut self, side: Side) -> Option<&mut Peer> {
        match side {
            Side::Client => Some(&mut self.client),
            Side::Upstream(id) => Some(&mut self.upstreams.get(id)?.peer),
        }
    }
}

/// Flushes a flow of the client's stream `id`. With more to send, it then waits its turn.
fn flush(
    flow: &mut Flow,
    id: StreamId,
    peer: &mut Peer,
    sink_id: StreamId,
    turn: &mut Turn<'_>,
) -> usize {
    if flow.is_blocked {
        return 0;
    }
    let written = flow.flush(Sink {
        peer,
        id: sink_id,
        outputs: turn.outputs,
    });
    if flow.is_ready() {
        flow.is_blocked = true;
        peer.blocked.push_back(id);
    }
    written
}

fn unblock(flow: &mut Flow, id: StreamId, peer: &mut Peer) {
    if mem::take(&mut flow.is_blocked) {
        peer.blocked.retain(|blocked| *blocked != id);
    }
}
