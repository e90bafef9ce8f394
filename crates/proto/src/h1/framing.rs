//! Finds where each HTTP/1 body ends, and refuses one that could be read in two ways (RFC 9112,
//! sections 6 and 7).

use culvert_codec::codec;
use http::Version;

use super::Malformed;
use crate::head::Head;

const CONTENT_LENGTH: &str = "content-length";
const TRANSFER_ENCODING: &str = "transfer-encoding";

/// What a body expects next. Within one, no line ending but CRLF is allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// This many more bytes of a body with a length.
    Length(u64),
    /// Whatever comes until the connection closes. Only a response can have such a body.
    UntilClose,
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
    /// The start of a request's body.
    pub fn of_request(head: &Head) -> Result<Self, Malformed> {
        let length = one_length(head.get_all(CONTENT_LENGTH))?;
        if !head.contains(TRANSFER_ENCODING) {
            return Ok(Self::of_length(length.unwrap_or(0)));
        }
        if !head.has_only(TRANSFER_ENCODING, "chunked") || head.version != Version::HTTP_11 {
            return Err(Malformed::Encoding);
        }
        length.map_or(Ok(Self::SizeStart), |_| Err(Malformed::LengthAndChunks))
    }

    /// The start of a response's body. `is_head` says whether the request's method was HEAD.
    ///
    /// As clients do, this ignores the coding `identity`, takes a repeated `chunked` for one, and
    /// lets chunks override a length.
    pub fn of_response(head: &Head, is_head: bool) -> Result<Self, Malformed> {
        if is_head || matches!(head.status, 100..200 | 204 | 304) {
            return Ok(Self::Done);
        }
        if head.contains(TRANSFER_ENCODING) {
            match codings(head).last() {
                None => {}
                Some(_) if head.version != Version::HTTP_11 => return Err(Malformed::Encoding),
                Some(_) if !(codings(head).skip_while(|it| !is_chunked(it))).all(is_chunked) => {
                    return Err(Malformed::Encoding);
                }
                Some(last) if is_chunked(last) => return Ok(Self::SizeStart),
                Some(_) if head.contains(CONTENT_LENGTH) => return Err(Malformed::LengthAndChunks),
                Some(_) => return Ok(Self::UntilClose),
            }
        }
        let values = head.get_all(CONTENT_LENGTH);
        let items = values.flat_map(|value| value.split(|&byte| byte == b','));
        let length = one_length(items.map(<[u8]>::trim_ascii))?;
        Ok(length.map_or(Self::UntilClose, Self::of_length))
    }

    /// Leaves `head` with at most one framing header, which says plainly that its body is sent in
    /// this way. A response without a body keeps the length that it would have had.
    pub fn declare(self, head: &mut Head) -> Result<(), Malformed> {
        if head.contains(TRANSFER_ENCODING) {
            let mut kept = Vec::new();
            // A recipient that knew only the usual spelling would take the chunks for a message.
            if self != Self::SizeStart || !head.get_all(TRANSFER_ENCODING).eq([b"chunked"]) {
                kept.extend(codings(head).filter(|coding| !is_chunked(coding)));
                kept.extend((self == Self::SizeStart).then_some(&b"chunked"[..]));
                match kept.join(&b", "[..]) {
                    value if value.is_empty() => _ = head.remove(TRANSFER_ENCODING),
                    value => (head.set(TRANSFER_ENCODING.as_bytes(), &value))
                        .map_err(|_| Malformed::Encoding)?,
                }
            }
        }
        let length = match self {
            Self::Length(length) => length,
            Self::Done => 0,
            _ => {
                head.remove(CONTENT_LENGTH);
                return Ok(());
            }
        };
        let is_plain = {
            let mut values = head.get_all(CONTENT_LENGTH);
            match (values.next(), values.next()) {
                (None | Some(b"0"), None) => true,
                (Some(value @ [b'1'..=b'9', ..]), None) => value.iter().all(u8::is_ascii_digit),
                _ => false,
            }
        };
        if is_plain {
            return Ok(());
        }
        head.set(CONTENT_LENGTH.as_bytes(), length.to_string().as_bytes())
            .map_err(|_| Malformed::Length)
    }

    /// Moves past `bytes`, and returns how many of them belong to this body.
    pub fn advance(&mut self, bytes: &[u8]) -> Result<usize, Malformed> {
        let mut rest = bytes;
        while !rest.is_empty() && *self != Self::Done {
            if self.take_data(&mut rest).is_empty() {
                self.take_byte(&mut rest)?;
            }
        }
        Ok(bytes.len() - rest.len())
    }

    /// Takes the next of the body's data from `input`, with the framing in front of it. It stops at
    /// [`Self::TrailerStart`], from where [`parse_trailers`](super::parse_trailers) can read on.
    pub fn decode<'b>(&mut self, input: &mut &'b [u8]) -> Result<&'b [u8], Malformed> {
        while !input.is_empty() && !matches!(self, Self::TrailerStart | Self::Done) {
            match self.take_data(input) {
                [] => self.take_byte(input)?,
                data => return Ok(data),
            }
        }
        Ok(&[])
    }

    fn of_length(length: u64) -> Self {
        match length {
            0 => Self::Done,
            _ => Self::Length(length),
        }
    }

    /// Takes nothing unless data comes next.
    fn take_data<'b>(&mut self, input: &mut &'b [u8]) -> &'b [u8] {
        let available = input.len() as u64;
        let (next, len) = match *self {
            Self::Length(left) if left <= available => (Self::Done, left),
            Self::Length(left) => (Self::Length(left - available), available),
            Self::Data(left) if left <= available => (Self::DataCr, left),
            Self::Data(left) => (Self::Data(left - available), available),
            Self::UntilClose => (Self::UntilClose, available),
            other => (other, 0),
        };
        *self = next;
        input.split_off(..len as usize).unwrap_or_default()
    }

    fn take_byte(&mut self, input: &mut &[u8]) -> Result<(), Malformed> {
        let next = input.split_off_first().and_then(|&byte| self.step(byte));
        *self = next.ok_or(Malformed::Chunk)?;
        Ok(())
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

/// The transfer codings that change a body.
fn codings(head: &Head) -> impl Iterator<Item = &[u8]> {
    (head.tokens(TRANSFER_ENCODING)).filter(|coding| !coding.eq_ignore_ascii_case(b"identity"))
}

fn is_chunked(coding: &[u8]) -> bool {
    coding.eq_ignore_ascii_case(b"chunked")
}

/// The number that all of `values` give.
fn one_length<'v>(mut values: impl Iterator<Item = &'v [u8]>) -> Result<Option<u64>, Malformed> {
    values.try_fold(None, |earlier, value| match decimal(value) {
        Some(length) if earlier.is_none_or(|earlier| earlier == length) => Ok(Some(length)),
        _ => Err(Malformed::Length),
    })
}

/// Many recipients keep a length in a signed number, so larger ones are refused.
fn decimal(text: &[u8]) -> Option<u64> {
    text.first()?;
    let number = text.iter().try_fold(0_i64, |number, &byte| {
        let digit = char::from(byte).to_digit(10)?;
        number.checked_mul(10)?.checked_add(digit.into())
    });
    number?.try_into().ok()
}

codec! {
    enum Framing {
        Length(left), UntilClose, SizeStart, Size(size), AfterSize(size), Extension(size),
        SizeLf(size), Data(left), DataCr, DataLf, TrailerStart, Trailer, TrailerLf, EndLf, Done,
    } check |it| !matches!(it, Self::Length(0) | Self::Data(0))
}
