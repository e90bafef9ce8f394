//! Finds the requests in a copy of a client's bytes. It gives up at anything that it cannot follow.

use std::mem;

use http::header::HOST;
use http::request::{Builder, Parts};
use http::{Request, Version};

use super::protocol::{self, Protocol};
use crate::h1::{self, Framing, MAX_HEAD_BYTES};
use crate::h2::{FramePart, FrameScanner, HpackDecoder, flag, kind, take};

/// How much is copied at a time in search of the end of a head.
const STEP_BYTES: usize = 1024;

/// What a [`RequestParser`] has found.
#[derive(Debug)]
pub enum Event {
    /// The head of a request.
    Request(Box<Parts>),
    /// The connection is not HTTP, and there is nothing more to see.
    Opaque(Protocol),
}

/// Follows what a client sends, in HTTP/1 or HTTP/2.
#[derive(Default)]
pub struct RequestParser {
    state: State,
    /// The first bytes, or an unfinished head.
    held: Vec<u8>,
}

#[derive(Default)]
enum State {
    #[default]
    Sniffing,
    /// In a body, or between requests when that is done.
    Http1(Framing),
    Http2(Box<Http2>),
    Done,
}

struct Http2 {
    frames: FrameScanner,
    decoder: HpackDecoder,
    last_stream: u32,
}

impl RequestParser {
    /// Whether it has given up, or has nothing more to find.
    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    /// The size of its buffer.
    pub fn held_bytes(&self) -> usize {
        self.held.capacity()
    }

    /// Whether the client has yet to show what it speaks, and has not begun a TLS handshake.
    pub fn is_undecided(&self) -> bool {
        matches!(self.state, State::Sniffing) && !protocol::starts_tls(&self.held)
    }

    /// Takes the client's next bytes.
    pub fn push(&mut self, mut bytes: &[u8], on_event: &mut dyn FnMut(Event)) {
        while !bytes.is_empty() && !self.is_done() {
            if self.step(&mut bytes, on_event).is_none() {
                (self.state, self.held) = (State::Done, Vec::new());
            }
        }
    }

    /// Takes at least one byte. `None` gives up.
    fn step(&mut self, bytes: &mut &[u8], on_event: &mut dyn FnMut(Event)) -> Option<()> {
        match &mut self.state {
            State::Sniffing => {
                self.held.extend_from_slice(take(bytes, STEP_BYTES));
                self.state = match protocol::detect(&self.held) {
                    None => return Some(()),
                    Some(Protocol::Http1) => State::Http1(Framing::Done),
                    Some(Protocol::Http2) => State::Http2(Box::new(Http2 {
                        frames: FrameScanner::of_client(),
                        decoder: HpackDecoder::default(),
                        last_stream: 0,
                    })),
                    Some(other) => {
                        on_event(Event::Opaque(other));
                        return None;
                    }
                };
                let first = mem::take(&mut self.held);
                self.push(&first, on_event);
            }
            State::Http1(body @ Framing::Done) => {
                if self.held.is_empty() {
                    let blank = bytes.iter().take_while(|byte| b"\r\n".contains(byte));
                    take(bytes, blank.count());
                }
                let (before, more) = (self.held.len(), take(&mut &**bytes, STEP_BYTES));
                self.held.extend_from_slice(more);
                // Parsing at every byte of a slow head would take quadratic time.
                let mut head = Vec::new();
                if (more.contains(&b'\n') || self.held.len() >= MAX_HEAD_BYTES)
                    && let Some((length, framing)) = h1::read_head(&self.held, &mut head).ok()?
                {
                    on_event(Event::Request(Box::new(h1::parse_head(&head)?)));
                    (*body, self.held) = (framing, Vec::new());
                    take(bytes, length - before);
                } else {
                    take(bytes, more.len());
                }
            }
            State::Http1(body) => _ = take(bytes, body.advance(bytes).ok()?),
            State::Http2(http2) => {
                if let Some(part) = http2.frames.next_part(bytes) {
                    http2.follow(&part, &mut self.held, on_event)?;
                }
            }
            State::Done => return None,
        }
        Some(())
    }
}

impl Http2 {
    fn follow(
        &mut self,
        part: &FramePart<'_>,
        block: &mut Vec<u8>,
        on_event: &mut dyn FnMut(Event),
    ) -> Option<()> {
        let head = part.head;
        if !matches!(head.kind, kind::HEADERS | kind::CONTINUATION) {
            return Some(());
        }
        if block.len() + part.payload.len() > MAX_HEAD_BYTES {
            return None;
        }
        block.extend_from_slice(part.payload);
        if !part.is_last {
            return Some(());
        }
        if head.kind == kind::HEADERS {
            let has = |flag| usize::from(head.has(flag));
            let padding = match has(flag::PADDED) {
                0 => 0,
                _ => usize::from(*block.first()?),
            };
            let start = has(flag::PADDED) + 5 * has(flag::PRIORITY);
            *block = block
                .get(start..block.len().checked_sub(padding)?)?
                .to_vec();
        }
        if !head.has(flag::END_HEADERS) {
            return Some(());
        }
        // Trailers are decoded too, since they can change the table.
        let request = self.decode(&mem::take(block))?;
        if head.stream > self.last_stream {
            self.last_stream = head.stream;
            finish(request)
                .map(Event::Request)
                .into_iter()
                .for_each(on_event);
        }
        Some(())
    }

    fn decode(&mut self, block: &[u8]) -> Option<Builder> {
        let mut request = Request::builder().version(Version::HTTP_2);
        let mut authority = None;
        let field = |name: &[u8], value: &[u8]| {
            let so_far = mem::take(&mut request);
            request = match name {
                b":method" => so_far.method(value),
                b":path" => so_far.uri(value),
                b":authority" | b"host" => {
                    authority.get_or_insert_with(|| value.to_vec());
                    so_far
                }
                [b':', ..] => so_far,
                _ => so_far.header(name, value.trim_ascii()),
            }
        };
        self.decoder.decode(block, MAX_HEAD_BYTES, field).ok()?;
        Some(
            authority
                .into_iter()
                .fold(request, |request, host| request.header(HOST, host)),
        )
    }
}

fn finish(request: Builder) -> Option<Box<Parts>> {
    Some(Box::new(request.body(()).ok()?.into_parts().0))
}
