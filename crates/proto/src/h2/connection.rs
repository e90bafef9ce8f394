//! The state of one HTTP/2 connection, and what its owner can do with it.
//!
//! What the peer can do with it is in `receive` and `control`, and how long it may take in
//! `deadlines`.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use http::HeaderMap;

use super::deframer::Deframer;
use super::frame::{
    HEAD_LEN, Head, MAX_31_BITS, MAX_FRAME_SIZE, MIN_FRAME_SIZE, PREFACE, Queue, StreamId, flag,
    kind, setting,
};
use super::keepalive::Keepalive;
use super::window::{
    ConnectionWindow, DEFAULT_WINDOW, FIRST_STREAM_WINDOW, StreamWindow, StreamWindowSizes,
};
use super::{Config, ErrorCode, Response, TokenBucket, Violation, fields, hpack};
use crate::Role;
use crate::buffer::Buffer;

/// While a request is unanswered, pings go this often, to tell a slow server from a lost one.
pub(super) const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// One end of an HTTP/2 connection. It is plain data: its owner passes in the bytes and the time,
/// and grants the memory that larger windows need.
#[derive(Clone)]
pub struct Connection {
    pub(super) role: Role,
    pub(super) deframer: Deframer,
    pub(super) decoder: hpack::Decoder,
    /// A header block that awaits CONTINUATION.
    pub(super) block: Option<Block>,
    pub(super) queue: Queue,

    pub(super) streams: HashMap<StreamId, Stream>,
    /// The highest id used so far. Only clients open streams.
    pub(super) last_id: StreamId,
    /// The highest id that a server has acted on.
    pub(super) last_accepted: StreamId,
    /// The highest id that we have reset. Nothing on a stream above it can have crossed a reset.
    pub(super) last_reset: StreamId,
    pub(super) max_streams: u32,
    pub(super) max_header_list: usize,

    pub(super) send_window: i64,
    pub(super) receive_window: ConnectionWindow,
    pub(super) window_sizes: StreamWindowSizes,
    /// The sum of what the streams' windows have grown by.
    pub(super) window_growth: usize,

    pub(super) peer: PeerSettings,
    /// When the peer's first SETTINGS is due, until it arrives.
    pub(super) preface_deadline: Option<Instant>,
    /// When the frame or header block that is held in part began.
    pub(super) unfinished_since: Option<Instant>,
    /// When a server's GOAWAY becomes final, even if its ping has not been answered.
    pub(super) go_away_at: Option<Instant>,
    /// When a client next looks for requests that are unanswered.
    pub(super) probe_at: Option<Instant>,
    pub(super) ping_timeout: Duration,
    pub(super) peer_timeout: Duration,
    pub(super) keepalive: Keepalive,
    pub(super) tokens: TokenBucket,
    pub(super) admission: Admission,
    pub(super) refusals: u32,
}

impl Connection {
    /// Starts a connection, with our preface queued.
    pub fn new(role: Role, config: &Config, now: Instant) -> Self {
        let max_window = config.stream_window.clamp(DEFAULT_WINDOW, MAX_31_BITS);
        let first = max_window.min(FIRST_STREAM_WINDOW);
        let window_sizes = StreamWindowSizes {
            first,
            cut: 0,
            max: max_window,
            round_trip: Duration::ZERO,
        };
        let connection_window = config.connection_window.clamp(DEFAULT_WINDOW, MAX_31_BITS);
        let max_frame_size = config.max_frame_size.clamp(MIN_FRAME_SIZE, MAX_FRAME_SIZE);

        let mut queue = Queue::default();
        // The header limits are ztunnel's.
        let (max_streams, max_header_list, first_setting) = match role {
            Role::Client => {
                queue.0.extend_from_slice(PREFACE);
                (
                    config.max_outbound_streams,
                    16 << 10,
                    (setting::ENABLE_PUSH, 0),
                )
            }
            Role::Server => {
                let max = config.max_inbound_streams;
                (max, 64 << 10, (setting::MAX_CONCURRENT_STREAMS, max))
            }
        };
        queue.settings(&[
            first_setting,
            (setting::INITIAL_WINDOW_SIZE, window_sizes.first),
            (setting::MAX_FRAME_SIZE, max_frame_size),
            (setting::MAX_HEADER_LIST_SIZE, max_header_list),
        ]);
        if connection_window > DEFAULT_WINDOW {
            queue.window_update(0, connection_window - DEFAULT_WINDOW);
        }

        let max_header_list = max_header_list as usize;
        Self {
            role,
            deframer: Deframer::new(
                role == Role::Server,
                max_frame_size as usize,
                max_header_list,
            ),
            decoder: hpack::Decoder::new(),
            block: None,
            queue,
            streams: HashMap::default(),
            last_id: 0,
            last_accepted: 0,
            last_reset: 0,
            max_streams,
            max_header_list,
            send_window: DEFAULT_WINDOW.into(),
            receive_window: ConnectionWindow::new(connection_window),
            window_sizes,
            window_growth: 0,
            peer: PeerSettings::default(),
            preface_deadline: Some(now + config.preface_timeout),
            unfinished_since: None,
            go_away_at: None,
            probe_at: None,
            ping_timeout: config.ping_timeout,
            peer_timeout: config.peer_timeout,
            keepalive: Keepalive::new(config.ping_interval, now),
            tokens: TokenBucket::new(now),
            admission: Admission::Open,
            refusals: 0,
        }
    }

    /// Whether a client may open another stream now.
    pub fn can_open(&self) -> bool {
        self.is_admitting()
            && self.streams.len() < self.max_streams.min(self.peer.max_streams) as usize
    }

    /// Whether new streams may still come.
    pub fn is_admitting(&self) -> bool {
        self.admission != Admission::Closed
    }

    /// How many requests the stream limit has turned away since the last call.
    pub fn take_refusals(&mut self) -> u32 {
        std::mem::take(&mut self.refusals)
    }

    /// Opens a stream with these pseudo-headers and fields, unless [`Self::can_open`] says no.
    pub fn send_request(
        &mut self,
        pseudo: &[(&str, &str)],
        headers: &HeaderMap,
        now: Instant,
    ) -> Option<StreamId> {
        if !self.can_open() {
            return None;
        }
        let id = (self.last_id + 1) | 1;
        self.last_id = id;
        self.add_stream(id, now);
        self.queue.headers(id, 0, &fields::encode(pseudo, headers));
        self.expect_replies(0);
        self.probe_at.get_or_insert(now + PROBE_INTERVAL);
        if id == MAX_31_BITS {
            self.drain(now);
        }
        Some(id)
    }

    /// Answers a request. With `end`, that ends our side of the stream.
    pub fn send_response(&mut self, id: StreamId, response: &Response, end: bool) {
        let Some(stream) = self.streams.get_mut(&id).filter(|stream| stream.sending) else {
            return;
        };
        stream.answered = true;
        stream.sending = !end;
        let flags = if end { flag::END_STREAM } else { 0 };
        let block = fields::encode(&[(":status", response.status.as_str())], &response.headers);
        self.queue.headers(id, flags, &block);
        self.expect_replies(0);
    }

    /// How many bytes flow control lets a stream send now.
    pub fn credit(&self, id: StreamId) -> usize {
        let window = self
            .streams
            .get(&id)
            .filter(|stream| stream.sending)
            .map(|s| s.send_window);
        window.unwrap_or(0).min(self.send_window).max(0) as usize
    }

    /// Whether the connection's own window lets any stream send.
    pub fn has_credit(&self) -> bool {
        self.send_window > 0
    }

    /// Where a stream's next payload should be put, for [`Self::send`] to frame it in place.
    ///
    /// The space is empty if `out` has reached `limit` or the stream has no credit.
    pub fn payload_space<'a>(
        &self,
        id: StreamId,
        out: &'a mut Buffer,
        limit: usize,
    ) -> &'a mut [u8] {
        let len = limit.saturating_sub(out.len()).min(self.credit(id));
        &mut out.spare()[HEAD_LEN..HEAD_LEN + len]
    }

    /// Makes DATA frames of the first `len` bytes of [`Self::payload_space`].
    pub fn send(&mut self, id: StreamId, len: usize, out: &mut Buffer) {
        let Some(stream) = self.streams.get_mut(&id) else {
            return;
        };
        stream.send_window -= len as i64;
        self.send_window -= len as i64;
        self.expect_replies(len);

        // For a peer that takes only small frames, each but the first moves up to make room for
        // the heads before it. That is cheaper than reading a frame at a time.
        let max = self.peer.max_frame_size as usize;
        let (frames, spare) = (len.div_ceil(max), out.spare());
        for frame in (0..frames).rev() {
            let (from, to) = (HEAD_LEN + frame * max, frame * (HEAD_LEN + max));
            let len = max.min(len - frame * max);
            if frame > 0 {
                spare.copy_within(from..from + len, to + HEAD_LEN);
            }
            let head = Head {
                len,
                kind: kind::DATA,
                flags: 0,
                stream: id,
            };
            spare[to..to + HEAD_LEN].copy_from_slice(&head.encode());
        }
        out.advance(frames * HEAD_LEN + len);
    }

    /// Ends our side of a stream cleanly.
    pub fn finish(&mut self, id: StreamId) {
        if let Some(stream) = self.streams.get_mut(&id).filter(|stream| stream.sending) {
            stream.sending = false;
            self.queue.frame(kind::DATA, flag::END_STREAM, id, &[]);
            self.keepalive.note_end();
        }
    }

    /// Notes that the application has taken `len` bytes of a stream's payload.
    ///
    /// If the stream has earned a larger window, `grant` is asked for the bytes that it would add.
    pub fn consume(
        &mut self,
        id: StreamId,
        len: usize,
        now: Instant,
        grant: impl FnOnce(usize) -> bool,
    ) {
        let Some(stream) = self.streams.get_mut(&id).filter(|stream| stream.receiving) else {
            return;
        };
        let window = &mut stream.window;
        self.window_growth -= window.growth();
        if let Some(increment) = window.consume(len as u32, self.window_sizes, now, grant) {
            self.queue.window_update(id, increment);
        }
        self.window_growth += window.growth();
    }

    /// Has streams start with a window of `size`, or with the usual one if that is smaller. The
    /// windows of open streams change by as much (RFC 9113, section 6.9.2).
    pub fn set_initial_window(&mut self, size: u32, now: Instant) {
        let sizes = &mut self.window_sizes;
        let cut = sizes.first.saturating_sub(size);
        if std::mem::replace(&mut sizes.cut, cut) == cut {
            return;
        }
        (self.queue).settings(&[(setting::INITIAL_WINDOW_SIZE, sizes.first - cut)]);
        // Credit that was too little to return may be all of a smaller window.
        for id in Vec::from_iter(self.streams.keys().copied()) {
            self.consume(id, 0, now, |_| false);
        }
    }

    /// Changes the connection's receive window. Credit that the peer already has stands.
    pub fn set_connection_window(&mut self, size: u32) {
        (self.receive_window).resize(size.clamp(DEFAULT_WINDOW, MAX_31_BITS));
        if let Some(increment) = self.receive_window.take_update() {
            self.queue.window_update(0, increment);
        }
    }

    /// Lets streams' windows grow to cover a path with this round trip.
    pub fn set_round_trip(&mut self, round_trip: Duration) {
        self.window_sizes.round_trip = round_trip;
    }

    /// How much of what [`Self::consume`] was granted is still in use. It falls as windows shrink
    /// and streams close.
    pub fn window_growth(&self) -> usize {
        self.window_growth
    }

    /// Forgets a stream. If either side of it is still open, it is reset with `code`.
    pub fn close(&mut self, id: StreamId, code: ErrorCode) {
        if let Some(stream) = self.streams.remove(&id) {
            if stream.is_open() {
                self.reset(id, code);
            }
            self.window_growth -= stream.window.growth();
        }
    }

    /// Stops new streams, and lets the open ones go on.
    ///
    /// A server first warns, and makes it final a round trip later (RFC 9113, section 6.8). A
    /// request that crosses the warning is then served, which matters as ztunnel never retries. A
    /// client that draws the round trip out gains [`Config::ping_timeout`] at most.
    pub fn drain(&mut self, now: Instant) {
        match (self.role, self.admission) {
            (Role::Client, _) => self.admission = Admission::Closed,
            (Role::Server, Admission::Open) => {
                self.admission = Admission::Warned;
                self.queue.go_away(MAX_31_BITS, ErrorCode::NO_ERROR);
                self.keepalive.ping(now, &mut self.queue);
                self.go_away_at = Some(now + self.ping_timeout);
            }
            (Role::Server, _) => {}
        }
    }

    /// Says why the connection is about to close, if that has not been said.
    pub fn go_away(&mut self, violation: Option<Violation>) {
        if violation.is_some() || self.role == Role::Client || self.is_admitting() {
            let code = violation.map_or(ErrorCode::NO_ERROR, Violation::code);
            self.queue.go_away(self.last_accepted, code);
        }
        (self.admission, self.go_away_at) = (Admission::Closed, None);
    }

    /// Whether [`Self::take_queued`] has anything to give.
    pub fn has_queued(&self) -> bool {
        !self.queue.0.is_empty()
    }

    /// Moves queued frames to `out`, until it has `limit` bytes. The last may be cut by that.
    pub fn take_queued(&mut self, out: &mut Buffer, limit: usize) {
        /// The capacity that an idle connection keeps.
        const KEEP: usize = 1024;

        let queue = &mut self.queue.0;
        if !queue.is_empty() {
            let len = queue.len().min(limit.saturating_sub(out.len()));
            out.extend(&queue[..len]);
            queue.drain(..len);
            queue.shrink_to(KEEP);
        }
    }

    /// Charges the peer for a frame that cost work and moved no data.
    pub fn take_token(&mut self, now: Instant) -> Result<(), Violation> {
        (self.tokens.try_take(now).then_some(())).ok_or(Violation::Flood)
    }

    /// Like [`Self::take_token`], but free if the frame can be a reply to one of ours.
    pub(super) fn take_reply_token(&mut self, now: Instant) -> Result<(), Violation> {
        match self.tokens.try_take_reply() {
            true => Ok(()),
            false => self.take_token(now),
        }
    }

    /// Notes a frame of ours, with `len` bytes of data, that the peer may reply to.
    fn expect_replies(&mut self, len: usize) {
        self.tokens.expect_replies(4 + (len / 512) as u32);
    }

    pub(super) fn reset(&mut self, id: StreamId, code: ErrorCode) {
        self.last_reset = self.last_reset.max(id);
        self.queue.reset(id, code);
    }

    pub(super) fn add_stream(&mut self, id: StreamId, now: Instant) -> &mut Stream {
        self.streams.entry(id).or_insert(Stream {
            send_window: self.peer.initial_window.into(),
            window: StreamWindow::new(self.window_sizes, now),
            answered: false,
            sending: true,
            receiving: true,
        })
    }
}

/// A header block that has begun.
#[derive(Clone)]
pub(super) struct Block {
    pub(super) head: Head,
    pub(super) bytes: Vec<u8>,
    pub(super) continuations: u8,
}

#[derive(Clone)]
pub(super) struct Stream {
    /// Negative after the peer lowers its initial window.
    pub(super) send_window: i64,
    pub(super) window: StreamWindow,
    /// The final response has been sent or received.
    pub(super) answered: bool,
    pub(super) sending: bool,
    pub(super) receiving: bool,
}

impl Stream {
    pub(super) fn is_open(&self) -> bool {
        self.sending || self.receiving
    }
}

#[derive(Clone)]
pub(super) struct PeerSettings {
    pub(super) max_streams: u32,
    pub(super) initial_window: u32,
    pub(super) max_frame_size: u32,
}

impl Default for PeerSettings {
    fn default() -> Self {
        Self {
            max_streams: u32::MAX,
            initial_window: DEFAULT_WINDOW,
            max_frame_size: MIN_FRAME_SIZE,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Admission {
    Open,
    /// The first of a server's two GOAWAY frames has been sent.
    Warned,
    Closed,
}
