//! Follows the streams of an HTTP/2 connection. Every header block is decoded, since any can change
//! its direction's table.

use std::mem;

use culvert_codec::codec;
use http::Version;

use super::event::{Stop, Turn};
use super::exchange::Exchanges;
use crate::Role;
use crate::h1::{MAX_HEAD_BYTES, MAX_RESPONSE_HEAD_BYTES};
use crate::h2::{FrameHead, FramePart, FrameScanner, HEAD_LEN, HpackDecoder, StreamId, flag, kind};
use crate::head::Head;
use crate::stats::{self, ResponseFlag};

/// What browsers offer, and the most that is in common use. An encoder announces the size that it
/// takes, so SETTINGS need not be read.
const MAX_TABLE_BYTES: usize = 64 * 1024;

#[derive(Clone, Debug)]
pub(super) struct Http2 {
    client: Reader,
    server: Reader,
    last_stream: StreamId,
}

#[derive(Clone, Debug)]
struct Reader {
    frames: FrameScanner,
    decoder: HpackDecoder,
    /// The frame that began the unfinished header block.
    opening: Option<FrameHead>,
    block: Vec<u8>,
    /// What that block has taken so far, with its framing.
    wire_bytes: usize,
}

impl Http2 {
    /// `last_stream` is 1 after an upgrade, and otherwise 0.
    pub(super) fn new(last_stream: StreamId) -> Self {
        Self {
            client: Reader::new(FrameScanner::of_client()),
            server: Reader::new(FrameScanner::default()),
            last_stream,
        }
    }

    pub(super) fn held_bytes(&self) -> usize {
        let held = |reader: &Reader| reader.block.capacity() + reader.decoder.allocated();
        held(&self.client) + held(&self.server)
    }

    /// Takes at least one of `bytes`.
    pub(super) fn read(
        &mut self,
        from: Role,
        bytes: &mut &[u8],
        exchanges: &mut Exchanges,
        turn: &mut Turn<'_>,
    ) -> Result<(), Stop> {
        let (reader, limit) = match from {
            Role::Client => (&mut self.client, MAX_HEAD_BYTES),
            Role::Server => (&mut self.server, MAX_RESPONSE_HEAD_BYTES),
        };
        let Some(part) = reader.frames.next_part(bytes) else {
            return Ok(());
        };
        let mut frame = part.head;
        let mut wire_bytes = part.payload.len() + usize::from(part.is_first) * HEAD_LEN;
        let mut answer = Answer::default();
        match frame.kind {
            kind::DATA => {}
            kind::HEADERS | kind::PUSH_PROMISE | kind::CONTINUATION => {
                reader.wire_bytes += wire_bytes;
                turn.head.clear();
                let on_field = |name: &[u8], value: &[u8]| match from {
                    Role::Client => add_field(turn.head, name, value),
                    Role::Server => answer.add_field(name, value),
                };
                let Some(opening) = reader.read_block(&part, limit, on_field)? else {
                    return Ok(());
                };
                (frame, wire_bytes) = (opening, mem::take(&mut reader.wire_bytes));
                if frame.kind == kind::PUSH_PROMISE {
                    return Ok(());
                }
                if from == Role::Client && frame.stream > self.last_stream {
                    (self.last_stream, turn.head.version) = (frame.stream, Version::HTTP_2);
                    return exchanges.start(frame.stream, turn.now, wire_bytes, turn);
                }
            }
            kind::RST_STREAM if part.is_last => {
                let flag = match from {
                    Role::Client => ResponseFlag::DownstreamReset,
                    Role::Server => ResponseFlag::UpstreamReset,
                };
                if let Some((index, _)) = exchanges.find(frame.stream) {
                    exchanges.end(index, Some(flag), turn);
                }
                return Ok(());
            }
            _ => return Ok(()),
        }

        let Some((index, stats)) = exchanges.find(frame.stream) else {
            return Ok(());
        };
        if from == Role::Client {
            stats.request_bytes += wire_bytes as u64;
            return Ok(());
        }
        stats.response_bytes += wire_bytes as u64;
        if stats.status == 0 && (200..1000).contains(&answer.status) {
            stats.status = answer.status;
        }
        stats.grpc_status = answer.grpc_status.or(stats.grpc_status);
        if part.is_last && frame.has(flag::END_STREAM) {
            exchanges.end(index, None, turn);
        }
        Ok(())
    }
}

impl Reader {
    fn new(frames: FrameScanner) -> Self {
        Self {
            frames,
            decoder: HpackDecoder::with_max_table_size(MAX_TABLE_BYTES),
            opening: None,
            block: Vec::new(),
            wire_bytes: 0,
        }
    }

    /// Once `part` ends a block, decodes that and gives the frame that began it.
    fn read_block(
        &mut self,
        part: &FramePart<'_>,
        limit: usize,
        on_field: impl FnMut(&[u8], &[u8]),
    ) -> Result<Option<FrameHead>, Stop> {
        let (frame, is_opening) = (part.head, part.head.kind != kind::CONTINUATION);
        if part.is_first && is_opening == self.opening.is_some() {
            return Err(Stop::Malformed);
        }
        if self.block.len() + part.payload.len() > limit {
            return Err(Stop::HeadTooLarge);
        }
        self.opening.get_or_insert(frame);
        let is_end = part.is_last && frame.has(flag::END_HEADERS);
        let held;
        let block = if is_opening && part.is_first && is_end {
            fragment(frame, part.payload)?
        } else {
            self.block.extend_from_slice(part.payload);
            if is_opening && part.is_last {
                self.block = fragment(frame, &self.block)?.to_vec();
            }
            if !is_end {
                return Ok(None);
            }
            held = mem::take(&mut self.block);
            &held
        };
        (self.decoder).decode(block, limit, on_field)?;
        Ok(self.opening.take())
    }
}

/// The part of a HEADERS or PUSH_PROMISE frame's payload that belongs to its block.
fn fragment(frame: FrameHead, payload: &[u8]) -> Result<&[u8], Stop> {
    let (padding, payload) = match payload.split_first() {
        Some((&padding, rest)) if frame.has(flag::PADDED) => (padding.into(), rest),
        _ => (0, payload),
    };
    let start = match frame.kind {
        kind::PUSH_PROMISE => 4,
        _ if frame.has(flag::PRIORITY) => 5,
        _ => 0,
    };
    let end = payload.len().checked_sub(padding);
    (end.and_then(|end| payload.get(start..end))).ok_or(Stop::Malformed)
}

/// A field that no head may hold is left out. It is for the application to refuse the request.
fn add_field(head: &mut Head, name: &[u8], value: &[u8]) {
    let _ = match name {
        b":method" => head.set_method(value),
        b":path" => head.set_target(value),
        b":authority" => head.set_authority(value),
        b":scheme" => head.set_scheme(value),
        _ => head.append(name, value.trim_ascii()),
    };
}

/// What counts in a response's head or trailers.
#[derive(Default)]
struct Answer {
    status: u16,
    grpc_status: Option<u32>,
}

impl Answer {
    fn add_field(&mut self, name: &[u8], value: &[u8]) {
        match name {
            b":status" => {
                let status = str::from_utf8(value).ok().and_then(|it| it.parse().ok());
                self.status = status.unwrap_or(0);
            }
            b"grpc-status" => self.grpc_status = Some(stats::grpc_status(value)),
            _ => {}
        }
    }
}

codec! { struct Http2 { client, server, last_stream } }

codec! {
    struct Reader { frames, decoder, opening, block, wire_bytes } check |it| {
        it.block.len() <= MAX_RESPONSE_HEAD_BYTES && it.wire_bytes <= usize::MAX / 4
    }
}
