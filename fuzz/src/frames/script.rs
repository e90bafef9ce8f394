//! Cuts the input into the frames that both sides are given, and names what they may make of each.

use culvert_proto::head::Head;
use http::HeaderMap;

const DATA: u8 = 0;
pub(super) const HEADERS: u8 = 1;
pub(super) const RST_STREAM: u8 = 3;
pub(super) const SETTINGS: u8 = 4;
const PUSH_PROMISE: u8 = 5;
pub(super) const GOAWAY: u8 = 7;
pub(super) const WINDOW_UPDATE: u8 = 8;
const CONTINUATION: u8 = 9;
/// Not a real type. It stands for DATA with that many zeros, so that short input can fill a window.
const LONG_DATA: u8 = 0xff;

const END_HEADERS: u8 = 4;
pub(super) const ACK: u8 = 1;

/// The smallest that we offer.
pub(super) const WINDOW: u32 = 65_535;
pub(super) const MAX_STREAMS: u32 = 8;
/// The streams that a client has open at the start.
pub(super) const REQUESTS: [u32; 4] = [1, 3, 5, 7];

/// What one side made of a frame, or of a header block with all its frames.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Effect {
    /// The authority of a CONNECT or the status of a response, with the other fields.
    pub(super) head: Option<(String, HeaderMap)>,
    /// In place of that, for a peer of the relay: any head, or trailers.
    pub(super) message: Option<Head>,
    pub(super) data: Vec<u8>,
    pub(super) ends_stream: bool,
    /// The stream was reset by us, or its request turned down.
    pub(super) refuses_stream: bool,
    pub(super) closes_connection: bool,
}

/// A frame, with those that should finish its header block.
#[derive(Debug)]
pub(super) struct Unit {
    pub(super) kind: u8,
    pub(super) stream: u32,
    pub(super) bytes: Vec<u8>,
    pub(super) is_whole: bool,
}

pub(super) fn units(mut input: &[u8]) -> Vec<Unit> {
    let mut units = Vec::<Unit>::new();
    while let Some((&[a, b, c, kind, flags, stream @ ..], rest)) = input.split_first_chunk::<9>() {
        let len = u32::from_be_bytes([0, a, b, c]) as usize;
        let stream = u32::from_be_bytes(stream) & !(1 << 31);
        let (kind, bytes, is_cut) = if kind == LONG_DATA {
            input = rest;
            let zeros = vec![0; len % 20_000];
            (DATA, frame(DATA, flags, stream, &zeros), false)
        } else {
            let bytes = input.split_off(..input.len().min(9 + len)).unwrap();
            (kind, bytes.to_vec(), len > rest.len())
        };
        let is_block = matches!(kind, HEADERS | PUSH_PROMISE | CONTINUATION);
        let is_whole = !is_cut && (!is_block || flags & END_HEADERS != 0);
        match units.last_mut().filter(|last| !last.is_whole) {
            Some(last) => {
                last.bytes.extend(bytes);
                last.is_whole = is_whole;
            }
            None => units.push(Unit {
                kind,
                stream,
                bytes,
                is_whole,
            }),
        }
    }
    units
}

/// Blocks, each after a byte with its length, as HEADERS on one stream after another.
pub(super) fn blocks(mut input: &[u8]) -> Vec<Unit> {
    let units = (1..).step_by(2).map_while(|stream| {
        let len = usize::from(*input.split_off_first()?);
        let block = input.split_off(..len.min(input.len()))?;
        Some(Unit {
            kind: HEADERS,
            stream,
            bytes: frame(HEADERS, END_HEADERS, stream, block),
            is_whole: true,
        })
    });
    units.collect()
}

pub(super) fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let len = (payload.len() as u32).to_be_bytes();
    [&len[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// Notes what the frames that a side has sent say of the input.
pub(super) fn note_refusals(sent: &[u8], effect: &mut Effect) {
    for unit in units(sent) {
        assert!(unit.is_whole, "a frame was sent in part");
        effect.refuses_stream |= unit.kind == RST_STREAM;
        effect.closes_connection |= unit.kind == GOAWAY;
    }
}
