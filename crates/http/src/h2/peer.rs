//! One HTTP/2 connection, to the client or to the application, apart from its streams.

use std::collections::VecDeque;
use std::mem;
use std::time::Instant;

use culvert_codec::codec;
use culvert_proto::Role;
use culvert_proto::h2::{
    self, FrameReader, HeaderBlock, HpackDecoder, HpackEncoder, ListLimits, MAX_31_BITS, Malformed,
    PREFACE, Queue, Section, Settings, StreamId, Violation, flag, kind, setting,
};
use culvert_proto::head::Head;

use super::limits;
use crate::machine::{Outputs, Side};
use crate::pool;

/// The size of every window until SETTINGS or WINDOW_UPDATE says otherwise.
const DEFAULT_WINDOW: u32 = 65_535;

/// The payload of the ping with which we ask a silent side whether it lives.
const PROBE: [u8; 8] = *b"culvert?";

#[derive(Clone)]
pub(super) struct Peer {
    pub(super) side: Side,
    pub(super) reader: FrameReader,
    decoder: HpackDecoder,
    encoder: HpackEncoder,
    /// Our preface is sent with the first frame, so that it can say what the other side has by then.
    has_preface: bool,
    /// The acknowledgements of SETTINGS that wait for it.
    acks_owed: u8,
    /// What our SETTINGS offer. Only a client is told.
    offer: Offer,
    /// What each new stream may send to this peer.
    pub(super) initial_window: u32,
    /// What all of them together may.
    pub(super) send_window: i64,
    /// The data that has arrived since the connection's credit was last returned.
    received: u32,
    /// The client's ids of the streams that wait for `send_window`, or for the backlog to shrink.
    pub(super) blocked: VecDeque<StreamId>,
    /// When it last spoke, or the other side was last given data of its that had waited. gRPC follows
    /// data with a ping, which a server that sent that data long ago would count as abuse.
    pub(super) last_heard: Instant,
    /// Its pings that wait for a sign of life from the other side.
    pings: VecDeque<[u8; 8]>,
}

/// The application's settings that a client must know.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Offer {
    pub(super) max_streams: u32,
    pub(super) enables_connect: bool,
}

impl Offer {
    pub(super) const ASSUMED: Self = Self {
        max_streams: limits::ASSUMED_STREAMS,
        enables_connect: false,
    };

    fn settings(self) -> impl Iterator<Item = (u16, u32)> {
        let connect = (setting::ENABLE_CONNECT_PROTOCOL, 1);
        [(setting::MAX_CONCURRENT_STREAMS, self.max_streams)]
            .into_iter()
            .chain(self.enables_connect.then_some(connect))
    }
}

/// A decoded header block, and its `content-length` unless it is malformed.
pub(super) type Decoded = (Head, Result<Option<u64>, Malformed>);

impl Peer {
    pub(super) fn new(side: Side, now: Instant) -> Self {
        Self {
            side,
            reader: match side {
                Side::Client => FrameReader::new(Role::Server, limits::REQUEST_BLOCK_BYTES),
                Side::Upstream(_) => FrameReader::new(Role::Client, limits::RESPONSE_BLOCK_BYTES),
            },
            decoder: HpackDecoder::new(),
            encoder: HpackEncoder::new(),
            has_preface: false,
            acks_owed: 0,
            offer: Offer::ASSUMED,
            initial_window: DEFAULT_WINDOW,
            send_window: DEFAULT_WINDOW.into(),
            received: 0,
            blocked: VecDeque::new(),
            last_heard: now,
            pings: VecDeque::new(),
        }
    }

    /// Whether we have sent it anything.
    pub(super) fn has_preface(&self) -> bool {
        self.has_preface
    }

    pub(super) fn offer(&self) -> Offer {
        self.offer
    }

    /// Where frames for this peer are written.
    #[inline]
    pub(super) fn frames<'o>(&mut self, outputs: &'o mut Outputs) -> Queue<&'o mut Vec<u8>> {
        let mut frames = Queue(outputs.to(self.side));
        if !self.has_preface {
            self.write_preface(&mut frames);
        }
        frames
    }

    /// Sends a head or trailers, and returns the length of their frames.
    pub(super) fn send_head(
        &mut self,
        id: StreamId,
        head: &Head,
        end: bool,
        outputs: &mut Outputs,
    ) -> usize {
        let Queue(bytes) = self.frames(outputs);
        let start = bytes.len();
        h2::write_head(&mut self.encoder, id, head, end, bytes);
        bytes.len() - start
    }

    /// Tells the client what the application allows. RFC 8441 lets nobody withdraw extended CONNECT.
    pub(super) fn set_offer(&mut self, mut offer: Offer, outputs: &mut Outputs) {
        offer.enables_connect |= self.offer.enables_connect;
        offer.max_streams = offer.max_streams.min(limits::MAX_STREAMS);
        let is_news = mem::replace(&mut self.offer, offer) != offer && self.has_preface;
        let mut frames = self.frames(outputs);
        if is_news {
            frames.settings(&Vec::from_iter(offer.settings()));
        }
    }

    pub(super) fn decode(
        &mut self,
        block: &HeaderBlock<'_>,
        section: Section,
    ) -> Result<Decoded, Violation> {
        let (mut head, limits) = (pool::head(), list_limits(section));
        let outcome = h2::read_head(&mut self.decoder, &block.bytes, section, limits, &mut head)?;
        Ok((head, outcome))
    }

    /// Keeps the dynamic table in step with a block whose stream is gone.
    pub(super) fn skip(&mut self, block: &HeaderBlock<'_>) -> Result<(), Violation> {
        let limits = list_limits(match self.side {
            Side::Client => Section::Request,
            Side::Upstream(_) => Section::Response,
        });
        (self.decoder).decode(&block.bytes, limits.connection, |_, _| ())
    }

    /// Applies and acknowledges its settings. Returns how much every stream's window changes by.
    pub(super) fn on_settings(&mut self, settings: Settings, outputs: &mut Outputs) -> i64 {
        if let Some(size) = settings.header_table_size {
            self.encoder.set_max_table_size(size as usize);
        }
        match self.has_preface || self.acks_owed == u8::MAX {
            true => self
                .frames(outputs)
                .frame(kind::SETTINGS, flag::ACK, 0, &[]),
            false => self.acks_owed += 1,
        }
        let window = settings.initial_window.unwrap_or(self.initial_window);
        i64::from(window) - i64::from(mem::replace(&mut self.initial_window, window))
    }

    /// Counts a DATA frame against the connection's window, whatever becomes of its stream.
    pub(super) fn on_data(&mut self, len: usize, outputs: &mut Outputs) {
        self.received += len as u32;
        if self.received >= limits::CONNECTION_WINDOW / 4 {
            let increment = mem::take(&mut self.received);
            self.frames(outputs).window_update(0, increment);
        }
    }

    /// Takes more credit for the connection.
    pub(super) fn on_window_update(&mut self, increment: u32) -> Result<(), Violation> {
        self.send_window += i64::from(increment);
        match increment {
            0 => Err(Violation::ZeroIncrement),
            _ if self.send_window > MAX_31_BITS.into() => Err(Violation::FlowControl),
            _ => Ok(()),
        }
    }

    /// How much data the connection can take now, from whichever stream.
    #[inline]
    pub(super) fn room(&self, outputs: &Outputs) -> usize {
        match outputs.backlog(self.side) < limits::DATA_BACKLOG {
            true => self.send_window as usize,
            false => 0,
        }
    }

    /// Answers a ping, unless `other` is silent. It is then pinged in turn, so that this peer's
    /// keepalive finds a hung process as it would with no proxy between them.
    pub(super) fn on_ping(
        &mut self,
        payload: [u8; 8],
        other: Option<&mut Self>,
        now: Instant,
        outputs: &mut Outputs,
    ) {
        self.pings.push_back(payload);
        let is_silent =
            |other: &&mut Self| other.has_preface && now - other.last_heard >= limits::SILENCE_TIME;
        match (other.filter(is_silent), self.pings.len()) {
            (None, _) => self.answer_pings(outputs),
            (Some(other), 1) => other.frames(outputs).frame(kind::PING, 0, 0, &PROBE),
            (Some(_), ..=limits::WAITING_PINGS) => {}
            (Some(_), _) => self.answer_oldest_ping(outputs),
        }
    }

    /// Answers the pings that waited, since the other side has been heard from.
    #[inline]
    pub(super) fn answer_pings(&mut self, outputs: &mut Outputs) {
        while !self.pings.is_empty() {
            self.answer_oldest_ping(outputs);
        }
    }

    fn answer_oldest_ping(&mut self, outputs: &mut Outputs) {
        if let Some(payload) = self.pings.pop_front() {
            (self.frames(outputs)).frame(kind::PING, flag::ACK, 0, &payload);
        }
    }

    #[cold]
    fn write_preface(&mut self, frames: &mut Queue<&mut Vec<u8>>) {
        self.has_preface = true;
        let mut settings = vec![(setting::INITIAL_WINDOW_SIZE, limits::STREAM_WINDOW)];
        match self.side {
            Side::Client => settings.extend(self.offer.settings()),
            Side::Upstream(_) => {
                frames.0.extend_from_slice(PREFACE);
                settings.push((setting::ENABLE_PUSH, 0));
            }
        }
        frames.settings(&settings);
        frames.window_update(0, limits::CONNECTION_WINDOW - DEFAULT_WINDOW);
        for _ in 0..mem::take(&mut self.acks_owed) {
            frames.frame(kind::SETTINGS, flag::ACK, 0, &[]);
        }
    }
}

fn list_limits(section: Section) -> ListLimits {
    match section {
        Section::Request | Section::RequestTrailers => limits::REQUEST_LIST,
        Section::Response => limits::RESPONSE_LIST,
        Section::ResponseTrailers => limits::RESPONSE_TRAILER_LIST,
    }
}

codec! {
    struct Peer {
        side, reader, decoder, encoder, has_preface, acks_owed, offer, initial_window, send_window,
        received, blocked, last_heard, pings,
    } check |it| {
        it.initial_window <= MAX_31_BITS
            && (0..=MAX_31_BITS.into()).contains(&it.send_window)
            && it.received < limits::CONNECTION_WINDOW
            && it.pings.len() <= limits::WAITING_PINGS
    }
}

codec! { struct Offer { max_streams, enables_connect } }
