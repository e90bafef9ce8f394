//! Reads a header block into a [`Head`], checked as RFC 9113 asks in section 8, and writes one back.

use http::Version;

use super::frame::{self, HEAD_LEN, MIN_FRAME_SIZE, Queue, StreamId, flag, kind};
use super::hpack::{Decoder, Encoder, Indexing, field_size};
use super::violation::Violation;
use crate::head::{Head, Invalid};

/// What a header block is expected to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Section {
    /// The head of a request.
    Request,
    /// The trailers of a request.
    RequestTrailers,
    /// The head of a response, final or not.
    Response,
    /// The trailers of a response.
    ResponseTrailers,
}

/// Why a message is refused. Only its own stream fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    /// Its fields pass the limit.
    #[error("an HTTP/2 head that is too large")]
    TooLarge,
    /// A field has bytes that no version of HTTP allows.
    #[error(transparent)]
    Invalid(#[from] Invalid),
    /// HTTP/2 wants names in lower case.
    #[error("a field name with capitals")]
    Capitals,
    /// The pseudo-headers are not those of this kind of message.
    #[error("a pseudo-header that is missing, repeated, unknown, invalid or out of place")]
    PseudoHeader,
    /// A request has `connection` or the like.
    #[error("a field that only HTTP/1 has")]
    ConnectionField,
    /// `content-length` cannot be read, or the data contradicts it.
    #[error("a content-length that is invalid, or is not the length of the content")]
    ContentLength,
    /// DATA came before the final head, or a header block has the wrong END_STREAM flag.
    #[error("frames that are out of order")]
    Order,
}

/// How large a list of fields may be, counted as RFC 9113 does.
#[derive(Clone, Copy, Debug)]
pub struct ListLimits {
    /// Past this, the message is [`Malformed::TooLarge`].
    pub message: usize,
    /// Past this, decoding stops and the connection fails.
    pub connection: usize,
}

/// Decodes `block` into an empty `head`. The inner result is the message's `content-length`.
///
/// A malformed message leaves in `head` those of its fields that were valid and had room.
pub fn read_head(
    decoder: &mut Decoder,
    block: &[u8],
    section: Section,
    limits: ListLimits,
    head: &mut Head,
) -> Result<Result<Option<u64>, Malformed>, Violation> {
    head.version = Version::HTTP_2;
    let mut reader = HeadReader {
        head,
        section,
        room: limits.message,
        pseudo_headers: 0,
        has_fields: false,
        content_length: None,
    };
    let mut outcome = Ok(());
    decoder.decode_with_indexing(block, limits.connection, |name, value, indexing| {
        if let Err(malformed) = reader.add(name, value, indexing) {
            outcome = outcome.and(Err(malformed));
        }
    })?;
    Ok(outcome.and_then(|()| reader.finish()))
}

const METHOD: u8 = 1;
const SCHEME: u8 = 2;
const AUTHORITY: u8 = 4;
const PATH: u8 = 8;
const PROTOCOL: u8 = 16;
const STATUS: u8 = 32;

struct HeadReader<'a> {
    head: &'a mut Head,
    section: Section,
    room: usize,
    /// A bit for each that has been seen.
    pseudo_headers: u8,
    has_fields: bool,
    content_length: Option<u64>,
}

impl HeadReader<'_> {
    fn add(&mut self, name: &[u8], value: &[u8], indexing: Indexing) -> Result<(), Malformed> {
        let room = self.room.checked_sub(field_size(name, value));
        self.room = room.ok_or(Malformed::TooLarge)?;
        if let [b':', name @ ..] = name {
            return self.add_pseudo_header(name, value);
        }
        self.has_fields = true;
        if name.iter().any(u8::is_ascii_uppercase) {
            return Err(Malformed::Capitals);
        }
        match name {
            b"te" if value.trim_ascii().eq_ignore_ascii_case(b"trailers") => {}
            b"te" | b"connection" | b"keep-alive" | b"proxy-connection" | b"transfer-encoding"
            | b"upgrade" => {
                // Some clients overlook these in a response, so it is passed on without them.
                return match self.section {
                    Section::Request | Section::RequestTrailers => Err(Malformed::ConnectionField),
                    Section::Response | Section::ResponseTrailers => Ok(()),
                };
            }
            b"content-length" => {
                let length = decimal(value.trim_ascii()).ok_or(Malformed::ContentLength)?;
                match self.content_length.replace(length) {
                    None => {}
                    Some(earlier) if earlier == length => return Ok(()),
                    Some(_) => return Err(Malformed::ContentLength),
                }
            }
            _ => {}
        }
        Ok(match indexing {
            Indexing::Allowed => self.head.append(name, value),
            Indexing::Never => self.head.append_sensitive(name, value),
        }?)
    }

    fn add_pseudo_header(&mut self, name: &[u8], value: &[u8]) -> Result<(), Malformed> {
        let (bit, stored) = match (self.section, name, value) {
            (Section::Request, b"method", _) => (METHOD, self.head.set_method(value)),
            (Section::Request, b"scheme", _) if is_scheme(value) => {
                (SCHEME, self.head.set_scheme(value))
            }
            (Section::Request, b"authority", _) => (AUTHORITY, self.head.set_authority(value)),
            (Section::Request, b"path", [b'/', ..] | b"*") => (PATH, self.head.set_target(value)),
            (Section::Request, b"protocol", _) => (PROTOCOL, self.head.set_protocol(value)),
            (Section::Response, b"status", [b'1'..=b'9', _, _]) if value != b"101" => {
                self.head.status = decimal(value).ok_or(Malformed::PseudoHeader)? as u16;
                (STATUS, Ok(()))
            }
            _ => return Err(Malformed::PseudoHeader),
        };
        let seen = self.pseudo_headers;
        self.pseudo_headers |= bit;
        if self.has_fields || seen & bit != 0 {
            return Err(Malformed::PseudoHeader);
        }
        Ok(stored?)
    }

    fn finish(self) -> Result<Option<u64>, Malformed> {
        let seen = self.pseudo_headers;
        let is_complete = match self.section {
            Section::Request if self.head.method() == b"CONNECT" => {
                seen == METHOD | AUTHORITY || seen == METHOD | SCHEME | AUTHORITY | PATH | PROTOCOL
            }
            Section::Request => seen & !AUTHORITY == METHOD | SCHEME | PATH,
            Section::Response => seen == STATUS,
            Section::RequestTrailers | Section::ResponseTrailers => true,
        };
        match is_complete {
            true => Ok(self.content_length),
            false => Err(Malformed::PseudoHeader),
        }
    }
}

/// RFC 3986, section 3.1. A server that joins the pseudo-headers could read anything more as a path.
fn is_scheme(text: &[u8]) -> bool {
    let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
    text.first().is_some_and(u8::is_ascii_alphabetic) && text.iter().all(is_allowed)
}

fn decimal(digits: &[u8]) -> Option<u64> {
    let digits = str::from_utf8(digits).ok();
    digits.filter(|it| !it.starts_with('+'))?.parse().ok()
}

/// Appends the frames of a request head, a response head or trailers, whichever `head` is.
pub fn write_head(encoder: &mut Encoder, id: StreamId, head: &Head, end: bool, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend_from_slice(&[0; HEAD_LEN]);
    encoder.start_block(out);

    let status = [100, 10, 1].map(|unit| b'0' + (head.status / unit % 10) as u8);
    let is_request = !head.method().is_empty();
    let pseudo_headers = [
        (":status", (head.status != 0).then_some(&status[..])),
        (":method", is_request.then(|| head.method())),
        (":scheme", head.scheme()),
        (":authority", head.authority()),
        (":path", is_request.then(|| head.target())),
        (":protocol", head.protocol()),
    ];
    for (name, value) in pseudo_headers {
        if let Some(value) = value {
            encoder.encode(name.as_bytes(), value, Indexing::Allowed, out);
        }
    }
    for field in head.fields() {
        let indexing = match field.is_sensitive {
            true => Indexing::Never,
            false => Indexing::Allowed,
        };
        // A filter may have added a name as someone else spelled it.
        match field.name.iter().any(u8::is_ascii_uppercase) {
            true => encoder.encode(&field.name.to_ascii_lowercase(), field.value, indexing, out),
            false => encoder.encode(field.name, field.value, indexing, out),
        }
    }

    let flags = if end { flag::END_STREAM } else { 0 };
    let len = out.len() - start - HEAD_LEN;
    if len > MIN_FRAME_SIZE as usize {
        let block = out.split_off(start + HEAD_LEN);
        out.truncate(start);
        return Queue(out).headers(id, flags, &block);
    }
    let frame_head = frame::Head {
        len,
        kind: kind::HEADERS,
        flags: flags | flag::END_HEADERS,
        stream: id,
    };
    out[start..][..HEAD_LEN].copy_from_slice(&frame_head.encode());
}
