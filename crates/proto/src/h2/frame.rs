//! Frames on the wire (RFC 9113, sections 4 and 6): their names, and how they are written.

use std::borrow::BorrowMut;
use std::fmt;

use culvert_codec::{Codec, DecodeError, Reader, Writer, codec};

/// What a client sends before its first frame.
pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// The length of a frame's head.
pub const HEAD_LEN: usize = 9;

/// The frame size that every peer must accept.
pub const MIN_FRAME_SIZE: u32 = 1 << 14;
/// The largest that it may ask for.
pub(super) const MAX_FRAME_SIZE: u32 = (1 << 24) - 1;

/// The largest stream id and the largest window.
pub const MAX_31_BITS: u32 = (1 << 31) - 1;

/// The number of a stream. Zero is the connection itself.
pub type StreamId = u32;

/// The types of frame, by their names in the RFC.
#[expect(missing_docs)]
pub mod kind {
    pub const DATA: u8 = 0;
    pub const HEADERS: u8 = 1;
    pub const PRIORITY: u8 = 2;
    pub const RST_STREAM: u8 = 3;
    pub const SETTINGS: u8 = 4;
    pub const PUSH_PROMISE: u8 = 5;
    pub const PING: u8 = 6;
    pub const GOAWAY: u8 = 7;
    pub const WINDOW_UPDATE: u8 = 8;
    pub const CONTINUATION: u8 = 9;
}

/// The flags of frames, by their names in the RFC.
#[expect(missing_docs)]
pub mod flag {
    pub const END_STREAM: u8 = 0x1;
    pub const ACK: u8 = 0x1;
    pub const END_HEADERS: u8 = 0x4;
    pub const PADDED: u8 = 0x8;
    pub const PRIORITY: u8 = 0x20;
}

/// The settings, by their names in RFC 9113 and RFC 8441.
#[expect(missing_docs)]
pub mod setting {
    pub const HEADER_TABLE_SIZE: u16 = 1;
    pub const ENABLE_PUSH: u16 = 2;
    pub const MAX_CONCURRENT_STREAMS: u16 = 3;
    pub const INITIAL_WINDOW_SIZE: u16 = 4;
    pub const MAX_FRAME_SIZE: u16 = 5;
    pub const MAX_HEADER_LIST_SIZE: u16 = 6;
    pub const ENABLE_CONNECT_PROTOCOL: u16 = 8;
}

/// The nine bytes that start every frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    /// The length of the payload.
    pub len: usize,
    /// One of [`kind`], or a type that we do not know.
    pub kind: u8,
    /// Bits from [`flag`].
    pub flags: u8,
    /// The stream that the frame belongs to.
    pub stream: StreamId,
}

impl Head {
    pub(super) fn decode(bytes: [u8; HEAD_LEN]) -> Self {
        let [a, b, c, kind, flags, stream @ ..] = bytes;
        Self {
            len: u32::from_be_bytes([0, a, b, c]) as usize,
            kind,
            flags,
            stream: u32::from_be_bytes(stream) & MAX_31_BITS,
        }
    }

    pub(super) fn encode(self) -> [u8; HEAD_LEN] {
        let [_, a, b, c] = (self.len as u32).to_be_bytes();
        let [d, e, f, g] = self.stream.to_be_bytes();
        [a, b, c, self.kind, self.flags, d, e, f, g]
    }

    /// Whether the frame has this [`flag`].
    pub fn has(self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

/// Appends frames to a buffer: its own, or one that it borrows.
#[derive(Clone, Debug)]
pub struct Queue<B = Vec<u8>>(pub B);

impl Default for Queue {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<B: BorrowMut<Vec<u8>>> Queue<B> {
    /// Appends a frame of any kind.
    #[inline]
    pub fn frame(&mut self, kind: u8, flags: u8, stream: StreamId, payload: &[u8]) {
        let head = Head {
            len: payload.len(),
            kind,
            flags,
            stream,
        };
        let bytes = self.0.borrow_mut();
        bytes.extend_from_slice(&head.encode());
        bytes.extend_from_slice(payload);
    }

    /// Appends HEADERS, and as many CONTINUATION frames as `block` needs.
    pub fn headers(&mut self, stream: StreamId, mut flags: u8, block: &[u8]) {
        let mut kind = kind::HEADERS;
        let mut pieces = block.chunks(MIN_FRAME_SIZE as usize).peekable();
        while let Some(piece) = pieces.next() {
            if pieces.peek().is_none() {
                flags |= flag::END_HEADERS;
            }
            self.frame(kind, flags, stream, piece);
            (kind, flags) = (kind::CONTINUATION, 0);
        }
    }

    /// Appends SETTINGS, from pairs of a [`setting`] and its value.
    pub fn settings(&mut self, settings: &[(u16, u32)]) {
        let encode =
            |&(id, value): &(u16, u32)| id.to_be_bytes().into_iter().chain(value.to_be_bytes());
        let payload: Vec<u8> = settings.iter().flat_map(encode).collect();
        self.frame(kind::SETTINGS, 0, 0, &payload);
    }

    /// Appends RST_STREAM.
    pub fn reset(&mut self, stream: StreamId, code: ErrorCode) {
        self.frame(kind::RST_STREAM, 0, stream, &code.0.to_be_bytes());
    }

    /// Appends WINDOW_UPDATE.
    pub fn window_update(&mut self, stream: StreamId, increment: u32) {
        self.frame(kind::WINDOW_UPDATE, 0, stream, &increment.to_be_bytes());
    }

    /// Appends GOAWAY.
    pub fn go_away(&mut self, last_stream: StreamId, code: ErrorCode) {
        self.go_away_with(last_stream, code, &[]);
    }

    /// Appends GOAWAY with debug data.
    pub fn go_away_with(&mut self, last_stream: StreamId, code: ErrorCode, debug: &[u8]) {
        let payload = [&last_stream.to_be_bytes(), &code.0.to_be_bytes(), debug];
        self.frame(kind::GOAWAY, 0, 0, &payload.concat());
    }
}

/// The reason given with RST_STREAM or GOAWAY (RFC 9113, section 7).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ErrorCode(pub(super) u32);

macro_rules! error_codes {
    ($($name:ident = $value:literal,)*) => {
        impl ErrorCode {
            $(
                #[doc = concat!("The code `", stringify!($name), "`.")]
                pub const $name: Self = Self($value);
            )*
        }

        impl fmt::Display for ErrorCode {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.0 {
                    $($value => f.write_str(stringify!($name)),)*
                    unknown => write!(f, "code {unknown:#x}"),
                }
            }
        }
    };
}

error_codes! {
    NO_ERROR = 0x0,
    PROTOCOL_ERROR = 0x1,
    INTERNAL_ERROR = 0x2,
    FLOW_CONTROL_ERROR = 0x3,
    SETTINGS_TIMEOUT = 0x4,
    STREAM_CLOSED = 0x5,
    FRAME_SIZE_ERROR = 0x6,
    REFUSED_STREAM = 0x7,
    CANCEL = 0x8,
    COMPRESSION_ERROR = 0x9,
    CONNECT_ERROR = 0xa,
    ENHANCE_YOUR_CALM = 0xb,
    INADEQUATE_SECURITY = 0xc,
    HTTP_1_1_REQUIRED = 0xd,
}

codec! {
    struct Head { len, kind, flags, stream } check |it| {
        it.len <= MAX_FRAME_SIZE as usize && it.stream <= MAX_31_BITS
    }
}

impl Codec for Queue {
    fn encode(&self, out: &mut Writer) {
        self.0.encode(out);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Codec::decode(input).map(Self)
    }
}

impl Codec for ErrorCode {
    fn encode(&self, out: &mut Writer) {
        self.0.encode(out);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Codec::decode(input).map(Self)
    }
}
