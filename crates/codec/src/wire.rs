//! The trait, and what it writes to and reads from.

use std::any::type_name;
use std::time::Instant;

use crate::wiped::Wiped;

/// The newest version of the format.
pub const VERSION: u32 = 1;

/// A value that can be written, and read back by another process.
pub trait Codec: Sized {
    /// Appends the value.
    fn encode(&self, out: &mut Writer);

    /// Takes a value from the front of `input`.
    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError>;

    /// Appends each of `items`. Bytes do that in one copy.
    #[doc(hidden)]
    fn encode_all(items: &[Self], out: &mut Writer) {
        items.iter().for_each(|item| item.encode(out));
    }

    /// Takes `count` values. Room is made as they arrive, so a false count allocates nothing.
    #[doc(hidden)]
    fn decode_all(count: usize, input: &mut Reader<'_>) -> Result<Vec<Self>, DecodeError> {
        let mut items = Vec::new();
        for _ in 0..count {
            items.push(Self::decode(input)?);
        }
        items.shrink_to_fit();
        Ok(items)
    }
}

/// Encodes `value`, with its times counted from `now`.
pub fn encode(value: &impl Codec, now: Instant) -> Wiped {
    encode_version(value, now, VERSION)
}

/// Like [`encode`], for a reader of `version`.
pub fn encode_version(value: &impl Codec, now: Instant, version: u32) -> Wiped {
    let bytes = Wiped::default();
    let mut out = Writer {
        bytes,
        now,
        version,
    };
    value.encode(&mut out);
    out.bytes
}

/// Decodes a value that takes all of `bytes`, with its times counted from `now`.
pub fn decode<T: Codec>(bytes: &[u8], now: Instant) -> Result<T, DecodeError> {
    decode_version(bytes, now, VERSION)
}

/// Like [`decode`], for what was written in `version`.
pub fn decode_version<T: Codec>(
    bytes: &[u8],
    now: Instant,
    version: u32,
) -> Result<T, DecodeError> {
    let mut input = Reader {
        bytes,
        now,
        version,
    };
    let value = T::decode(&mut input)?;
    match input.bytes {
        [] => Ok(value),
        _ => Err(DecodeError::TrailingBytes),
    }
}

/// Why bytes are not a value. It names types, and never quotes the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    /// They end before the value does.
    #[error("the state is cut short")]
    Truncated,
    /// They go on after it.
    #[error("bytes follow the end of the state")]
    TrailingBytes,
    /// They have other fields or variants than this type.
    #[error("the state has an unknown kind of {0}")]
    Unknown(&'static str),
    /// They are no value that this type can have.
    #[error("the state has an invalid {0}")]
    Invalid(&'static str),
}

impl DecodeError {
    /// The error for an impossible value of `T`.
    pub fn invalid<T>() -> Self {
        Self::Invalid(type_name::<T>())
    }
}

/// Where values are encoded to. It leaves no copy of them in freed memory.
pub struct Writer {
    bytes: Wiped,
    pub(crate) now: Instant,
    version: u32,
}

impl Writer {
    /// The version to write, for a type whose layout has changed.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// Appends `bytes` as they are.
    pub fn put(&mut self, bytes: &[u8]) {
        let needed = self.bytes.len() + bytes.len();
        if needed > self.bytes.0.capacity() {
            let mut larger = Vec::with_capacity(needed.next_power_of_two().max(256));
            larger.extend_from_slice(&self.bytes);
            self.bytes = larger.into();
        }
        self.bytes.0.extend_from_slice(bytes);
    }

    /// Appends `bytes` as a `Vec<u8>` is.
    pub fn put_with_length(&mut self, bytes: &[u8]) {
        self.number(bytes.len() as u64);
        self.put(bytes);
    }

    pub(crate) fn number(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.put(&[value as u8 | 0x80]);
            value >>= 7;
        }
        self.put(&[value as u8]);
    }
}

/// What is left to decode.
pub struct Reader<'a> {
    bytes: &'a [u8],
    pub(crate) now: Instant,
    version: u32,
}

impl<'a> Reader<'a> {
    /// The version that was written.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// Takes what [`Writer::put_with_length`] appended.
    pub fn take_with_length(&mut self) -> Result<&'a [u8], DecodeError> {
        let len = self.count()?;
        self.take(len)
    }

    /// Takes `N` bytes as they are.
    pub fn take_array<const N: usize>(&mut self) -> Result<[u8; N], DecodeError> {
        self.take(N)?.try_into().map_err(|_| DecodeError::Truncated)
    }

    pub(crate) fn take(&mut self, len: usize) -> Result<&'a [u8], DecodeError> {
        self.bytes.split_off(..len).ok_or(DecodeError::Truncated)
    }

    /// The length of a sequence, whose items each take a byte at least.
    pub(crate) fn count(&mut self) -> Result<usize, DecodeError> {
        let count = usize::try_from(self.number()?).ok();
        (count.filter(|count| *count <= self.bytes.len())).ok_or(DecodeError::Truncated)
    }

    pub(crate) fn number(&mut self) -> Result<u64, DecodeError> {
        let mut value = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let [byte] = self.take_array()?;
            let bits = u64::from(byte & 0x7f);
            if bits << shift >> shift != bits {
                break;
            }
            value |= bits << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(DecodeError::invalid::<u64>())
    }
}
