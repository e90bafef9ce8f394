//! HTTP/1 replies, parsed as their bytes arrive and without keeping their bodies (RFC 9112).

use std::mem::MaybeUninit;

use httparse::{Header, Status};

use crate::client::{Cause, Failure};

/// For the head with any interim replies before it, and again for the trailers.
const MAX_HEAD: usize = 256 << 10;
const MAX_HEADERS: usize = 256;
/// For a chunk's size with its extensions.
const MAX_CHUNK_LINE: usize = 4096;

/// Takes the parts of the final reply.
pub trait Events {
    /// Takes the head, parsed and as it arrived.
    fn head(&mut self, status: u16, headers: &[Header<'_>], raw: &[u8]);
    /// Takes the next bytes of the body, without their framing.
    fn body(&mut self, bytes: &[u8]) -> Result<(), Failure>;
}

/// Parses one reply.
pub struct Parser {
    state: State,
    /// A head or a line that has not fully arrived.
    partial: Vec<u8>,
    /// Bytes of interim replies or trailers so far.
    skipped: usize,
    bodiless: bool,
    keep_alive: bool,
    /// All bytes taken.
    pub length: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Head,
    /// With the bytes still to come.
    Body(u64),
    UntilClose,
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailers,
    Done,
}

impl Parser {
    /// The reply to a HEAD request is `bodiless`, whatever its headers say.
    pub fn new(bodiless: bool) -> Self {
        Self {
            state: State::Head,
            partial: Vec::new(),
            skipped: 0,
            bodiless,
            keep_alive: false,
            length: 0,
        }
    }

    /// Whether the whole reply has arrived.
    pub fn is_done(&self) -> bool {
        self.state == State::Done
    }

    /// Whether the connection can carry another request.
    pub fn keeps_alive(&self) -> bool {
        self.keep_alive
    }

    /// Takes the next bytes of the connection. Nothing means that it has ended.
    pub fn push(&mut self, mut bytes: &[u8], events: &mut impl Events) -> Result<(), Failure> {
        if bytes.is_empty() {
            if self.state != State::UntilClose {
                return Err(Failure::ended(self.length > 0));
            }
            self.state = State::Done;
        }
        while !bytes.is_empty() {
            let taken = match self.state {
                State::Done => {
                    // The reply is whole, but what follows would be taken for the next one.
                    self.keep_alive = false;
                    break;
                }
                State::Head => self.take_head(bytes, events)?,
                State::UntilClose => events.body(bytes).map(|()| bytes.len())?,
                State::Body(left) | State::Chunk(left) => {
                    let taken = left.min(bytes.len() as u64);
                    events.body(&bytes[..taken as usize])?;
                    self.state = match (self.state, left - taken) {
                        (State::Body(_), 0) => State::Done,
                        (State::Body(_), left) => State::Body(left),
                        (_, 0) => State::ChunkEnd,
                        (_, left) => State::Chunk(left),
                    };
                    taken as usize
                }
                State::ChunkSize | State::ChunkEnd | State::Trailers => self.take_line(bytes)?,
            };
            self.length += taken as u64;
            bytes = &bytes[taken..];
        }
        Ok(())
    }

    fn take_head(&mut self, bytes: &[u8], events: &mut impl Events) -> Result<usize, Failure> {
        let mut partial = std::mem::take(&mut self.partial);
        let before = partial.len();
        let parsed = match before {
            0 => self.parse_head(bytes, events)?,
            _ => {
                partial.extend_from_slice(bytes);
                self.parse_head(&partial, events)?
            }
        };
        if self.skipped + parsed.map_or(before + bytes.len(), |_| 0) > MAX_HEAD {
            return Err(invalid("its headers are larger than 256 KiB"));
        }
        if let Some(length) = parsed {
            return Ok(length - before);
        }
        self.partial = if before == 0 { bytes.to_vec() } else { partial };
        Ok(bytes.len())
    }

    /// The head's length, if `bytes` holds all of it.
    fn parse_head(
        &mut self,
        bytes: &[u8],
        events: &mut impl Events,
    ) -> Result<Option<usize>, Failure> {
        let mut headers = [const { MaybeUninit::uninit() }; MAX_HEADERS];
        let mut response = httparse::Response::new(&mut []);
        let parsed = httparse::ParserConfig::default()
            .allow_multiple_spaces_in_response_status_delimiters(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .allow_spaces_after_header_name_in_responses(true)
            .parse_response_with_uninit_headers(&mut response, bytes, &mut headers);
        let Status::Complete(length) = parsed.map_err(invalid)? else {
            return Ok(None);
        };
        let status = response.code.unwrap_or(0);
        match status {
            0..100 => return Err(invalid("its status is below 100")),
            100 | 102..200 => {
                self.skipped += length;
                return Ok(Some(length));
            }
            _ => {}
        }
        let framing = Framing::of(response.headers)?;
        self.skipped = 0;
        self.state = match (framing.chunked, framing.length) {
            _ if self.bodiless || matches!(status, 101 | 204 | 304) => State::Done,
            (Some(true), _) => State::ChunkSize,
            (Some(false), _) | (None, None) => State::UntilClose,
            (None, Some(0)) => State::Done,
            (None, Some(length)) => State::Body(length),
        };
        self.keep_alive = (response.version == Some(1) || framing.keep_alive)
            && !framing.close
            && status != 101
            && self.state != State::UntilClose;
        events.head(status, response.headers, &bytes[..length]);
        Ok(Some(length))
    }

    fn take_line(&mut self, bytes: &[u8]) -> Result<usize, Failure> {
        let end = bytes.iter().position(|&byte| byte == b'\n');
        let taken = end.map_or(bytes.len(), |end| end + 1);
        let limit = match self.state {
            State::Trailers => MAX_HEAD - self.skipped,
            _ => MAX_CHUNK_LINE,
        };
        if self.partial.len() + taken > limit {
            return Err(invalid("a chunk's size line or the trailers are too long"));
        }
        let mut line = &bytes[..taken];
        if end.is_none() || !self.partial.is_empty() {
            self.partial.extend_from_slice(line);
            line = &self.partial;
        }
        if end.is_none() {
            return Ok(taken);
        }
        let blank = matches!(line, b"\r\n" | b"\n");
        self.state = match self.state {
            State::ChunkEnd if blank => State::ChunkSize,
            State::ChunkEnd => return Err(invalid("a chunk is longer than its size")),
            State::Trailers if blank => State::Done,
            State::Trailers => {
                self.skipped += line.len();
                State::Trailers
            }
            _ => {
                let size = line.split(|&byte| byte == b';').next().unwrap_or(line);
                match number(size, 16).ok_or_else(|| invalid("bad chunk size"))? {
                    0 => State::Trailers,
                    size => State::Chunk(size),
                }
            }
        };
        self.partial.clear();
        Ok(taken)
    }
}

/// What the headers say about the body's end and the connection's future.
#[derive(Default)]
struct Framing {
    length: Option<u64>,
    /// With a transfer encoding: whether the last one is `chunked`.
    chunked: Option<bool>,
    close: bool,
    keep_alive: bool,
}

impl Framing {
    fn of(headers: &[Header<'_>]) -> Result<Self, Failure> {
        let mut framing = Self::default();
        for Header { name, value } in headers {
            let items = || value.split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
            if name.eq_ignore_ascii_case("content-length") {
                for item in items() {
                    let length = number(item, 10).ok_or_else(|| invalid("bad Content-Length"))?;
                    if *framing.length.get_or_insert(length) != length {
                        return Err(invalid("its Content-Length headers disagree"));
                    }
                }
            } else if name.eq_ignore_ascii_case("transfer-encoding") {
                framing.chunked = items()
                    .next_back()
                    .map(|c| c.eq_ignore_ascii_case(b"chunked"));
            } else if name.eq_ignore_ascii_case("connection") {
                for item in items() {
                    framing.close |= item.eq_ignore_ascii_case(b"close");
                    framing.keep_alive |= item.eq_ignore_ascii_case(b"keep-alive");
                }
            }
        }
        Ok(framing)
    }
}

fn number(text: &[u8], radix: u32) -> Option<u64> {
    let digits = Some(text.trim_ascii()).filter(|digits| !digits.is_empty())?;
    digits.iter().try_fold(0u64, |number, &digit| {
        let digit = char::from(digit).to_digit(radix)?;
        number.checked_mul(radix.into())?.checked_add(digit.into())
    })
}

fn invalid(why: impl std::fmt::Display) -> Failure {
    Failure::new(
        Cause::Protocol,
        format!("the reply is not valid HTTP/1: {why}"),
    )
}

#[cfg(test)]
mod tests;
