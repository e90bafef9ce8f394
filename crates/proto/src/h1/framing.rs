//! Finds where each HTTP/1 request ends, and refuses one that could be read in two ways.
//!
//! hyper accepts `Content-Length` beside `Transfer-Encoding` and drops the length before a service
//! can see it, so this check needs the raw bytes.

use std::mem::MaybeUninit;

use httparse::Status;

/// The largest head that is read.
pub const MAX_HEAD_BYTES: usize = 64 * 1024;

/// The most header lines in a request. This is Envoy's default.
pub const MAX_HEADERS: usize = 100;

/// Why a request cannot be passed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    /// The request line or a header line breaks the grammar.
    #[error("malformed request head")]
    Head,
    /// The head is past [`MAX_HEAD_BYTES`] or [`MAX_HEADERS`].
    #[error("request head too large")]
    HeadTooLarge,
    /// The body is framed in two ways.
    #[error("both Content-Length and Transfer-Encoding")]
    LengthAndChunks,
    /// The length is not one decimal number.
    #[error("invalid or conflicting Content-Length")]
    Length,
    /// Servers differ on how to read this transfer coding.
    #[error("a Transfer-Encoding other than one `chunked` on HTTP/1.1")]
    Encoding,
    /// The chunked body breaks the grammar.
    #[error("malformed chunk")]
    Chunk,
}

/// If `bytes` start with a whole head, writes it to `out` as hyper should see it, and returns its
/// length in `bytes` and the framing of its body.
pub fn read_head(bytes: &[u8], out: &mut Vec<u8>) -> Result<Option<(usize, Framing)>, Malformed> {
    let mut headers = [const { MaybeUninit::uninit() }; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut []);
    let bounded = &bytes[..bytes.len().min(MAX_HEAD_BYTES)];
    let length = match request.parse_with_uninit_headers(bounded, &mut headers) {
        Ok(Status::Complete(length)) => length,
        Ok(Status::Partial) if bounded.len() < MAX_HEAD_BYTES => return Ok(None),
        Ok(Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
            return Err(Malformed::HeadTooLarge);
        }
        Err(_) => return Err(Malformed::Head),
    };
    let framing = framing(&request)?;

    let head = bytes[..length].trim_ascii_start();
    let (method, rest) = head.split_at(request.method.map_or(0, str::len) + 1);
    let (target, rest) = rest.split_at(request.path.map_or(0, str::len));
    out.reserve(head.len());
    out.extend_from_slice(method);
    escape_target(target, out);
    out.extend_from_slice(rest);
    Ok(Some((length, framing)))
}

/// Escapes the characters that Envoy accepts in a target and hyper does not.
fn escape_target(target: &[u8], out: &mut Vec<u8>) {
    let mut in_query = false;
    for &byte in target {
        in_query |= byte == b'?';
        match byte {
            b'<' => out.extend_from_slice(b"%3C"),
            b'>' => out.extend_from_slice(b"%3E"),
            b'`' if !in_query => out.extend_from_slice(b"%60"),
            b'"' if in_query => out.extend_from_slice(b"%22"),
            _ => out.push(byte),
        }
    }
}

fn framing(request: &httparse::Request<'_, '_>) -> Result<Framing, Malformed> {
    let mut length = None;
    let mut chunked = false;
    for header in request.headers.iter() {
        if header.name.eq_ignore_ascii_case("content-length") {
            let value = decimal(header.value).ok_or(Malformed::Length)?;
            if length
                .replace(value)
                .is_some_and(|earlier| earlier != value)
            {
                return Err(Malformed::Length);
            }
        } else if header.name.eq_ignore_ascii_case("transfer-encoding") {
            let plain = header.value.eq_ignore_ascii_case(b"chunked");
            if chunked || !plain || request.version != Some(1) {
                return Err(Malformed::Encoding);
            }
            chunked = true;
        }
    }
    match (length, chunked) {
        (Some(_), true) => Err(Malformed::LengthAndChunks),
        (None, true) => Ok(Framing::SizeStart),
        (None | Some(0), false) => Ok(Framing::Done),
        (Some(length), false) => Ok(Framing::Length(length)),
    }
}

fn decimal(text: &[u8]) -> Option<u64> {
    text.first().filter(|first| first.is_ascii_digit())?;
    str::from_utf8(text).ok()?.parse().ok()
}

/// What a request body expects next. hyper decodes the body and bounds its extensions and trailers;
/// this only follows along, and allows no line ending but CRLF.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// This many more bytes of a body with a length.
    Length(u64),
    /// The first digit of a chunk's size.
    SizeStart,
    /// More digits of the size, or what follows them.
    Size(u64),
    /// White space after the size.
    AfterSize(u64),
    /// The rest of a chunk's extensions.
    Extension(u64),
    /// The LF that ends the line of the size.
    SizeLf(u64),
    /// This many more bytes of a chunk.
    Data(u64),
    /// The CR after a chunk.
    DataCr,
    /// The LF after a chunk.
    DataLf,
    /// A trailer line, or the empty line that ends the body.
    TrailerStart,
    /// The rest of a trailer line.
    Trailer,
    /// The LF that ends a trailer line.
    TrailerLf,
    /// The LF that ends the body.
    EndLf,
    /// Nothing: the body is over, or there is none.
    Done,
}

impl Framing {
    /// Moves past `bytes`, and returns how many of them belong to this body.
    pub fn advance(&mut self, bytes: &[u8]) -> Result<usize, Malformed> {
        let mut at = 0;
        while at < bytes.len() && *self != Self::Done {
            let available = (bytes.len() - at) as u64;
            let (next, used) = match *self {
                Self::Length(left) if left <= available => (Self::Done, left),
                Self::Length(left) => (Self::Length(left - available), available),
                Self::Data(left) if left <= available => (Self::DataCr, left),
                Self::Data(left) => (Self::Data(left - available), available),
                _ => (self.step(bytes[at]).ok_or(Malformed::Chunk)?, 1),
            };
            *self = next;
            at += used as usize;
        }
        Ok(at)
    }

    fn step(self, byte: u8) -> Option<Self> {
        let digit = char::from(byte).to_digit(16).map(u64::from);
        Some(match (self, byte) {
            (Self::SizeStart, _) => Self::Size(digit?),
            (Self::Size(size) | Self::AfterSize(size), b' ' | b'\t') => Self::AfterSize(size),
            (Self::Size(size) | Self::AfterSize(size), b';') => Self::Extension(size),
            (Self::Size(size) | Self::AfterSize(size) | Self::Extension(size), b'\r') => {
                Self::SizeLf(size)
            }
            (Self::Size(size), _) => Self::Size(size.checked_mul(16)? + digit?),
            (Self::SizeLf(0) | Self::TrailerLf, b'\n') => Self::TrailerStart,
            (Self::SizeLf(size), b'\n') => Self::Data(size),
            (Self::DataCr, b'\r') => Self::DataLf,
            (Self::DataLf, b'\n') => Self::SizeStart,
            (Self::TrailerStart, b'\r') => Self::EndLf,
            (Self::Trailer, b'\r') => Self::TrailerLf,
            (Self::EndLf, b'\n') => Self::Done,
            (_, b'\n') => return None,
            (Self::Extension(_), _) => self,
            (Self::TrailerStart | Self::Trailer, _) => Self::Trailer,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn framing_of(headers: &str) -> Result<Framing, Malformed> {
        let head = format!("POST / HTTP/1.1\r\n{headers}\r\n\r\n");
        read_head(head.as_bytes(), &mut Vec::new()).map(|head| head.unwrap().1)
    }

    #[test]
    fn framing_has_one_reading_or_is_refused() {
        use Malformed::*;
        for (headers, expected) in [
            ("Host: a", Ok(Framing::Done)),
            (
                "Content-Length: 5 \r\ncontent-length: 5",
                Ok(Framing::Length(5)),
            ),
            ("Transfer-Encoding: Chunked", Ok(Framing::SizeStart)),
            (
                "Content-Length: 5\r\nTransfer-Encoding: chunked",
                Err(LengthAndChunks),
            ),
            (
                "Transfer-Encoding: chunked\r\nContent-Length: 0",
                Err(LengthAndChunks),
            ),
            ("Content-Length: 5\r\nContent-Length: 6", Err(Length)),
            ("Content-Length: 5, 5", Err(Length)),
            ("Content-Length: +5", Err(Length)),
            ("Content-Length:", Err(Length)),
            ("Content-Length: 18446744073709551616", Err(Length)),
            ("Transfer-Encoding: gzip, chunked", Err(Encoding)),
            (
                "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
                Err(Encoding),
            ),
            ("Transfer-Encoding : chunked", Err(Head)),
            ("A: b\r\n Transfer-Encoding: chunked", Err(Head)),
        ] {
            assert_eq!(framing_of(headers), expected, "{headers:?}");
        }
    }

    #[test]
    fn the_head_is_prepared_for_hyper() {
        let bytes = b"\r\n\nGET /<`\">?<`\" HTTP/1.1\nHost: a\n\nnext";
        let mut out = Vec::new();
        assert_eq!(
            read_head(bytes, &mut out),
            Ok(Some((bytes.len() - 4, Framing::Done)))
        );
        assert_eq!(out, b"GET /%3C%60\"%3E?%3C`%22 HTTP/1.1\nHost: a\n\n");
    }

    #[test]
    fn an_endless_head_is_refused() {
        for filler in [b'\n', b'a'] {
            let bytes = vec![filler; MAX_HEAD_BYTES];
            assert_eq!(read_head(&bytes[1..], &mut Vec::new()), Ok(None));
            assert_eq!(
                read_head(&bytes, &mut Vec::new()),
                Err(Malformed::HeadTooLarge)
            );
        }
    }

    #[test]
    fn a_chunked_body_ends_in_the_same_place_however_it_is_split() {
        let body = b"5 ;a=b\r\n0\r\n\r\n\r\n00A\r\n0123456789\r\n0\r\nSum: 1\r\n\r\n";
        let bytes = [&body[..], b"GET / HTTP/1.1\r\n\r\n"].concat();
        for size in 1..=bytes.len() {
            let mut framing = Framing::SizeStart;
            let used: usize = bytes
                .chunks(size)
                .map(|part| framing.advance(part).unwrap())
                .sum();
            assert_eq!((used, framing), (body.len(), Framing::Done));
        }
    }

    #[test]
    fn malformed_chunks_are_refused() {
        for body in [
            "\r\n",
            "0x1\r\n",
            "-1\r\n",
            "1 1\r\n",
            "1\nx",
            "1;a\nx",
            "1\r\nxy",
            "1\r\nx\n",
            "0\r\n\n",
            "0\r\na: b\n\r\n",
            "10000000000000000\r\n",
        ] {
            let result = Framing::SizeStart.advance(body.as_bytes());
            assert_eq!(result, Err(Malformed::Chunk), "{body:?}");
        }
    }
}
