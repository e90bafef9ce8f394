//! Parses heads and trailers (RFC 9112, sections 2 to 5).
//!
//! Each parser returns the length of what it has read, or `None` if it needs more bytes. Folded
//! lines are joined, and a bare LF ends a line. That is safe only because what is passed on is the
//! [`Head`], and never the bytes.

use http::Version;

use super::Malformed;
use crate::head::syntax::{target_len, token_len, value_len};
use crate::head::{Head, Span};

/// The largest request head, and the largest set of trailers.
pub const MAX_HEAD_BYTES: usize = 64 * 1024;

/// The most header lines in a request. This is Envoy's default.
pub const MAX_HEADERS: usize = 100;

/// The largest response head, in any number of lines. Chrome stops at 256 KiB, and curl at 300.
pub const MAX_RESPONSE_HEAD_BYTES: usize = 512 * 1024;

/// Up to here an unfinished head is parsed whenever it grows, so that nonsense is refused at once.
const EAGER_BYTES: usize = 1024;

/// Reads the request head that `bytes` start with into `head`.
pub fn parse_request(bytes: &[u8], head: &mut Head) -> Result<Option<usize>, Malformed> {
    parse(bytes, MAX_HEAD_BYTES, head, |parser, head| {
        parser.request_line(head)?;
        parser.fields(head, MAX_HEADERS, false)
    })
}

/// Reads the response head that `bytes` start with into `head`.
pub fn parse_response(bytes: &[u8], head: &mut Head) -> Result<Option<usize>, Malformed> {
    parse(bytes, MAX_RESPONSE_HEAD_BYTES, head, |parser, head| {
        parser.status_line(head)?;
        parser.fields(head, usize::MAX, true)
    })
}

/// Reads what follows the last chunk into `trailers`.
pub fn parse_trailers(bytes: &[u8], trailers: &mut Head) -> Result<Option<usize>, Malformed> {
    parse(bytes, MAX_HEAD_BYTES, trailers, |parser, trailers| {
        parser.fields(trailers, usize::MAX, false)
    })
}

/// Whether to parse `bytes` again, when the first `seen` of them were not enough. Parsing a long
/// head at each of its bytes would take quadratic time.
pub fn is_worth_parsing(bytes: &[u8], seen: usize) -> bool {
    let is_blank_line = |three: &[u8]| matches!(three, [_, b'\n', b'\n'] | [b'\n', b'\r', b'\n']);
    let passes = |limit| (seen + 1..=bytes.len()).contains(&limit);
    seen < EAGER_BYTES
        || passes(MAX_HEAD_BYTES)
        || passes(MAX_RESPONSE_HEAD_BYTES)
        || bytes[seen - 2..].windows(3).any(is_blank_line)
}

/// Why parsing stopped short.
enum Stop {
    Partial,
    Malformed(Malformed),
}

const INVALID: Stop = Stop::Malformed(Malformed::Head);

/// `head` is left empty unless it is whole.
#[inline]
fn parse(
    bytes: &[u8],
    limit: usize,
    head: &mut Head,
    read: impl FnOnce(&mut Parser<'_>, &mut Head) -> Result<(), Stop>,
) -> Result<Option<usize>, Malformed> {
    head.clear();
    let mut parser = Parser {
        bytes: &bytes[..bytes.len().min(limit)],
        at: 0,
        has_folds: false,
    };
    let Err(stop) = read(&mut parser, head).and_then(|()| parser.finish(head)) else {
        return Ok(Some(parser.at));
    };
    head.clear();
    match stop {
        Stop::Partial if bytes.len() < limit => Ok(None),
        Stop::Partial => Err(Malformed::HeadTooLarge),
        Stop::Malformed(malformed) => Err(malformed),
    }
}

/// Notes where each part is in `bytes`, which are copied only once the head is whole.
struct Parser<'a> {
    bytes: &'a [u8],
    at: usize,
    has_folds: bool,
}

impl Parser<'_> {
    fn request_line(&mut self, head: &mut Head) -> Result<(), Stop> {
        self.skip_blank_lines()?;
        head.start.method = self.word(token_len)?;
        self.expect(b" ")?;
        head.start.target = self.word(target_len)?;
        self.expect(b" ")?;
        head.version = self.version()?;
        self.line_end()
    }

    fn status_line(&mut self, head: &mut Head) -> Result<(), Stop> {
        self.skip_blank_lines()?;
        head.version = self.version()?;
        self.word(space_len)?;
        for _ in 0..3 {
            let digit = char::from(self.next()?).to_digit(10).ok_or(INVALID)?;
            head.status = head.status * 10 + digit as u16;
        }
        if head.status < 100 {
            return Err(INVALID);
        }
        if self.peek()? == b' ' {
            self.at += 1;
            head.start.reason = self.take(value_len);
        }
        self.line_end()
    }

    /// A proxy must refuse a space before the colon in a request, and remove it from a response.
    fn fields(
        &mut self,
        head: &mut Head,
        max_lines: usize,
        allows_space_before_colon: bool,
    ) -> Result<(), Stop> {
        let mut lines = 0;
        loop {
            let first = self.peek()?;
            if matches!(first, b'\r' | b'\n') {
                return self.line_end();
            }
            lines += 1;
            if lines > max_lines {
                return Err(Stop::Malformed(Malformed::HeadTooLarge));
            }
            if matches!(first, b' ' | b'\t') {
                head.entries.last_mut().ok_or(INVALID)?.value.end = self.value()?.end;
                self.has_folds = true;
                continue;
            }
            let name = self.word(token_len)?;
            if allows_space_before_colon {
                self.take(space_len);
            }
            self.expect(b":")?;
            head.push(name.read(self.bytes), name, self.value()?);
        }
    }

    /// The rest of the line, without the white space around it.
    #[inline]
    fn value(&mut self) -> Result<Span, Stop> {
        self.take(space_len);
        let mut value = self.take(value_len);
        value.end = value.start + value.read(self.bytes).trim_ascii_end().len() as u32;
        self.line_end()?;
        Ok(value)
    }

    fn finish(&self, head: &mut Head) -> Result<(), Stop> {
        head.bytes.extend_from_slice(&self.bytes[..self.at]);
        if self.has_folds {
            self.join_folds(head)?;
        }
        match head.target() {
            [] | [b'/', ..] => Ok(()),
            _ => self.split_absolute_form(head),
        }
    }

    #[cold]
    fn join_folds(&self, head: &mut Head) -> Result<(), Stop> {
        for index in 0..head.entries.len() {
            let value = head.entries[index].value.read(self.bytes);
            if value.contains(&b'\n') {
                let lines = value.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
                // A proxy in front of us may have taken such a line for a header of its own.
                if head.status == 0 && lines.clone().skip(1).any(is_framing_header) {
                    return Err(INVALID);
                }
                let joined = Vec::from_iter(lines.filter(|line| !line.is_empty())).join(&b' ');
                head.entries[index].value = head.store(&joined).map_err(|_| INVALID)?;
            }
        }
        Ok(())
    }

    /// Takes the scheme and the authority out of the target, if it has them.
    #[cold]
    fn split_absolute_form(&self, head: &mut Head) -> Result<(), Stop> {
        let target = head.start.target.read(self.bytes);
        let is_scheme = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
        let (scheme, rest) = target.split_at(target.iter().take_while(is_scheme).count());
        let Some(rest) = rest.strip_prefix(b"://") else {
            return Ok(());
        };
        let end = rest.iter().position(|byte| b"/?#".contains(byte));
        let (authority, rest) = rest.split_at(end.unwrap_or(rest.len()));
        if scheme.is_empty() || authority.is_empty() {
            return Err(INVALID);
        }
        let target = [b"/", rest.strip_prefix(b"/").unwrap_or(rest)].concat();
        head.set_scheme(scheme)
            .and_then(|()| head.set_authority(authority))
            .and_then(|()| head.set_target(&target))
            .map_err(|_| INVALID)
    }

    #[inline]
    fn version(&mut self) -> Result<Version, Stop> {
        self.expect(b"HTTP/1.")?;
        match self.next()? {
            b'0' => Ok(Version::HTTP_10),
            b'1' => Ok(Version::HTTP_11),
            _ => Err(INVALID),
        }
    }

    #[inline]
    fn skip_blank_lines(&mut self) -> Result<(), Stop> {
        while matches!(self.peek()?, b'\r' | b'\n') {
            self.line_end()?;
        }
        Ok(())
    }

    #[inline]
    fn line_end(&mut self) -> Result<(), Stop> {
        match self.next()? {
            b'\n' => Ok(()),
            b'\r' => self.expect(b"\n"),
            _ => Err(INVALID),
        }
    }

    /// As [`Self::take`], but it must find something.
    #[inline]
    fn word(&mut self, len: impl FnOnce(&[u8]) -> usize) -> Result<Span, Stop> {
        self.peek()?;
        Some(self.take(len))
            .filter(|word| word.start < word.end)
            .ok_or(INVALID)
    }

    #[inline]
    fn take(&mut self, len: impl FnOnce(&[u8]) -> usize) -> Span {
        let start = self.at as u32;
        self.at += len(&self.bytes[self.at..]);
        let end = self.at as u32;
        Span { start, end }
    }

    #[inline]
    fn expect(&mut self, text: &[u8]) -> Result<(), Stop> {
        for &byte in text {
            if self.next()? != byte {
                return Err(INVALID);
            }
        }
        Ok(())
    }

    #[inline]
    fn next(&mut self) -> Result<u8, Stop> {
        self.peek().inspect(|_| self.at += 1)
    }

    #[inline]
    fn peek(&self) -> Result<u8, Stop> {
        self.bytes.get(self.at).copied().ok_or(Stop::Partial)
    }
}

fn is_framing_header(line: &[u8]) -> bool {
    let name = &line[..token_len(line)];
    name.eq_ignore_ascii_case(b"content-length") || name.eq_ignore_ascii_case(b"transfer-encoding")
}

#[inline]
fn space_len(bytes: &[u8]) -> usize {
    let is_space = |byte: &&u8| matches!(byte, b' ' | b'\t');
    bytes.iter().take_while(is_space).count()
}
