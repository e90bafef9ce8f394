//! Turns a peer's bytes into frames that are well formed and in order. It knows no streams.

use std::borrow::Cow;

use culvert_codec::codec;

use super::deframer::{Deframer, Piece, exact};
use super::frame::{
    ErrorCode, HEAD_LEN, Head, MAX_31_BITS, MAX_FRAME_SIZE, MIN_FRAME_SIZE, StreamId, flag, kind,
};
use super::settings::Settings;
use super::violation::Violation;
use crate::Role;

/// The average size below which the frames of the largest header block count as too many.
const MIN_FRAGMENT: usize = 2048;

/// A frame, or a part of a DATA frame.
#[derive(Debug, PartialEq)]
pub enum Frame<'a> {
    /// HEADERS, joined with its CONTINUATION frames.
    Headers(HeaderBlock<'a>),
    /// The start of DATA. One [`Self::Data`] or more follow it.
    DataStart {
        /// Its stream.
        id: StreamId,
        /// The length of its data.
        len: usize,
        /// What it takes of a window beyond that.
        padding: usize,
        /// Whether it ends the stream.
        end: bool,
    },
    /// As much of that frame's data as has arrived.
    Data {
        /// Its stream.
        id: StreamId,
        /// Empty only if the frame is.
        bytes: &'a [u8],
        /// Whether these are the stream's last bytes.
        end: bool,
    },
    /// RST_STREAM.
    Reset(StreamId, ErrorCode),
    /// WINDOW_UPDATE, with its increment, which may be zero.
    WindowUpdate(StreamId, u32),
    /// SETTINGS, which must be acknowledged.
    Settings(Settings),
    /// PING, which must be answered.
    Ping([u8; 8]),
    /// The answer to a PING.
    PingAck([u8; 8]),
    /// GOAWAY.
    GoAway {
        /// The last stream that the peer may have begun on.
        last: StreamId,
        /// Why it goes.
        code: ErrorCode,
        /// More about that, such as gRPC's `too_many_pings`.
        debug: Cow<'a, [u8]>,
    },
    /// PRIORITY, the acknowledgement of SETTINGS, or a frame of an unknown type.
    Ignored,
}

impl Frame<'_> {
    /// Whether it is a part of DATA. A reader must not pause after [`Self::DataStart`], since an
    /// empty frame's [`Self::Data`] comes with no further input.
    #[inline]
    pub fn is_data(&self) -> bool {
        matches!(self, Self::DataStart { .. } | Self::Data { .. })
    }
}

/// A whole header block. Each must be decoded, in order, to keep the dynamic table in step.
#[derive(Clone, Debug, PartialEq)]
pub struct HeaderBlock<'a> {
    /// Its stream.
    pub id: StreamId,
    /// Whether it ends the stream.
    pub end: bool,
    /// The length of its frames, with their heads.
    pub wire_len: usize,
    /// The coded fields.
    pub bytes: Cow<'a, [u8]>,
}

/// Reads one direction of a connection on which we have left the frame size at its default.
#[derive(Clone, Debug)]
pub struct FrameReader {
    role: Role,
    deframer: Deframer,
    has_settings: bool,
    /// A block that waits for CONTINUATION, and how many more of those it may take.
    unfinished: Option<(HeaderBlock<'static>, usize)>,
    max_block_len: usize,
}

impl FrameReader {
    /// Makes a reader for the end in this `role`, which takes header blocks up to `max_block_len`.
    pub fn new(role: Role, max_block_len: usize) -> Self {
        let frame_size = MIN_FRAME_SIZE as usize;
        Self {
            role,
            deframer: Deframer::new(role == Role::Server, frame_size, frame_size),
            has_settings: false,
            unfinished: None,
            max_block_len,
        }
    }

    /// Whether the peer's preface, which ends with SETTINGS, has arrived.
    #[inline]
    pub fn has_settings(&self) -> bool {
        self.has_settings
    }

    /// Whether the preface or a header block has yet to end.
    #[inline]
    pub fn is_in_head(&self) -> bool {
        !self.has_settings
            || self.unfinished.is_some()
            || self.deframer.awaited_kind() == Some(kind::HEADERS)
    }

    /// What has yet to come of a DATA frame on stream `id`.
    pub fn data_left(&self, id: StreamId) -> usize {
        match self.deframer.data_stream() == Some(id) {
            true => self.deframer.data_left(),
            false => 0,
        }
    }

    /// The memory that it holds for unfinished frames.
    #[inline]
    pub fn held_bytes(&self) -> usize {
        let block = match &self.unfinished {
            Some((block, _)) => block.bytes.len().next_power_of_two(),
            None => 0,
        };
        block + self.deframer.held_bytes()
    }

    /// Takes the next frame off `input`. `None` means that all of `input` has been taken.
    pub fn read<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Frame<'a>>, Violation> {
        while let Some(piece) = self.deframer.next(input)? {
            let frame = match piece {
                Piece::Frame(head, payload) => {
                    self.check_order(head)?;
                    self.parse(head, payload)?
                }
                Piece::DataStart { head, padding } => {
                    self.check_order(head)?;
                    Some(Frame::DataStart {
                        id: head.stream,
                        len: head.len - padding,
                        padding,
                        end: head.has(flag::END_STREAM),
                    })
                }
                Piece::Data {
                    head,
                    bytes,
                    is_last,
                } => Some(Frame::Data {
                    id: head.stream,
                    bytes,
                    end: is_last && head.has(flag::END_STREAM),
                }),
            };
            if frame.is_some() {
                return Ok(frame);
            }
        }
        Ok(None)
    }

    /// Checks that a frame of this kind may come now, and on this stream.
    fn check_order(&self, head: Head) -> Result<(), Violation> {
        if !self.has_settings && (head.kind != kind::SETTINGS || head.has(flag::ACK)) {
            return Err(Violation::Preface);
        }
        let continued = (head.kind == kind::CONTINUATION).then_some(head.stream);
        if continued != self.unfinished.as_ref().map(|(block, _)| block.id) {
            return Err(Violation::Continuation);
        }
        match (head.kind, head.stream) {
            (kind::SETTINGS | kind::PING | kind::GOAWAY, 1..)
            | (kind::DATA | kind::HEADERS | kind::PRIORITY | kind::RST_STREAM, 0) => {
                Err(Violation::WrongStream)
            }
            _ => Ok(()),
        }
    }

    fn parse<'a>(
        &mut self,
        head: Head,
        payload: Cow<'a, [u8]>,
    ) -> Result<Option<Frame<'a>>, Violation> {
        let number = |bytes| exact(bytes).map(u32::from_be_bytes);
        Ok(Some(match head.kind {
            kind::HEADERS => return self.start_block(head, payload),
            kind::CONTINUATION => return self.continue_block(head, &payload),
            kind::RST_STREAM => Frame::Reset(head.stream, ErrorCode(number(&payload)?)),
            kind::WINDOW_UPDATE => {
                Frame::WindowUpdate(head.stream, number(&payload)? & MAX_31_BITS)
            }
            kind::SETTINGS if head.has(flag::ACK) => {
                exact::<0>(&payload).map(|_| Frame::Ignored)?
            }
            kind::SETTINGS => {
                self.has_settings = true;
                Frame::Settings(Settings::parse(&payload, self.role)?)
            }
            kind::PING if head.has(flag::ACK) => Frame::PingAck(exact(&payload)?),
            kind::PING => Frame::Ping(exact(&payload)?),
            kind::GOAWAY if payload.len() < 8 => return Err(Violation::FrameSize),
            kind::GOAWAY => Frame::GoAway {
                last: number(&payload[..4])? & MAX_31_BITS,
                code: ErrorCode(number(&payload[4..8])?),
                debug: payload[8..].to_vec().into(),
            },
            kind::PRIORITY => check_priority(head.stream, &payload).map(|()| Frame::Ignored)?,
            kind::PUSH_PROMISE => return Err(Violation::Push),
            _ => Frame::Ignored,
        }))
    }

    fn start_block<'a>(
        &mut self,
        head: Head,
        payload: Cow<'a, [u8]>,
    ) -> Result<Option<Frame<'a>>, Violation> {
        let block = HeaderBlock {
            id: head.stream,
            end: head.has(flag::END_STREAM),
            wire_len: HEAD_LEN + head.len,
            bytes: match payload {
                Cow::Borrowed(payload) => fragment(head, payload)?.into(),
                Cow::Owned(payload) => fragment(head, &payload)?.to_vec().into(),
            },
        };
        if head.has(flag::END_HEADERS) {
            return Ok(Some(Frame::Headers(block)));
        }
        let bytes = block.bytes.into_owned().into();
        let frames_left = self.max_block_len / MIN_FRAGMENT;
        self.unfinished = Some((HeaderBlock { bytes, ..block }, frames_left));
        Ok(None)
    }

    fn continue_block(
        &mut self,
        head: Head,
        payload: &[u8],
    ) -> Result<Option<Frame<'static>>, Violation> {
        let (mut block, frames_left) = self.unfinished.take().ok_or(Violation::Continuation)?;
        let (bytes, len) = (block.bytes.to_mut(), payload.len());
        if frames_left == 0 || bytes.len() + len > self.max_block_len {
            return Err(Violation::HeadersTooLarge);
        }
        bytes.reserve_exact((bytes.len() + len).next_power_of_two() - bytes.len());
        bytes.extend_from_slice(payload);
        block.wire_len += HEAD_LEN + len;
        if head.has(flag::END_HEADERS) {
            return Ok(Some(Frame::Headers(block)));
        }
        self.unfinished = Some((block, frames_left - 1));
        Ok(None)
    }
}

/// The payload of HEADERS, without its padding and priority.
pub(super) fn fragment(head: Head, mut payload: &[u8]) -> Result<&[u8], Violation> {
    let mut padding = 0;
    if head.has(flag::PADDED) {
        padding = usize::from(*payload.split_off_first().ok_or(Violation::FrameSize)?);
    }
    if head.has(flag::PRIORITY) {
        let priority = payload.split_off(..5).ok_or(Violation::FrameSize)?;
        check_priority(head.stream, priority)?;
    }
    let len = payload.len().checked_sub(padding);
    Ok(&payload[..len.ok_or(Violation::Padding)?])
}

/// Priorities are not used, but a stream that depends on itself is an error (RFC 7540, section 5.3.1).
pub(super) fn check_priority(id: StreamId, payload: &[u8]) -> Result<(), Violation> {
    let [parent @ .., _weight] = exact::<5>(payload)?;
    match u32::from_be_bytes(parent) & MAX_31_BITS == id {
        true => Err(Violation::WrongStream),
        false => Ok(()),
    }
}

codec! {
    struct FrameReader { role, deframer, has_settings, unfinished, max_block_len } check |it| {
        let is_within = |(block, _): &(HeaderBlock<'_>, _)| block.bytes.len() <= it.max_block_len;
        it.max_block_len <= MAX_FRAME_SIZE as usize && it.unfinished.as_ref().is_none_or(is_within)
    }
}

codec! {
    struct HeaderBlock<'static> { id, end, wire_len, bytes } check |it| {
        it.id <= MAX_31_BITS && it.wire_len <= MAX_31_BITS as usize
    }
}
