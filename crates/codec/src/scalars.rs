//! Numbers and times.

use std::time::{Duration, Instant, SystemTime};

use crate::wire::{Codec, DecodeError, Reader, Writer};

impl Codec for u8 {
    fn encode(&self, out: &mut Writer) {
        out.put(&[*self]);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        input.take_array().map(Self::from_be_bytes)
    }

    fn encode_all(items: &[Self], out: &mut Writer) {
        out.put(items);
    }

    fn decode_all(count: usize, input: &mut Reader<'_>) -> Result<Vec<Self>, DecodeError> {
        input.take(count).map(<[Self]>::to_vec)
    }
}

macro_rules! unsigned {
    ($($type:ty),*) => {$(
        impl Codec for $type {
            fn encode(&self, out: &mut Writer) {
                out.number(*self as u64);
            }

            fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
                Self::try_from(input.number()?).map_err(|_| DecodeError::invalid::<Self>())
            }
        }
    )*};
}

unsigned!(u16, u32, u64, usize);

impl Codec for i64 {
    fn encode(&self, out: &mut Writer) {
        out.number(((self << 1) ^ (self >> 63)) as u64);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let zigzag = input.number()?;
        Ok((zigzag >> 1) as Self ^ -((zigzag & 1) as Self))
    }
}

impl Codec for bool {
    fn encode(&self, out: &mut Writer) {
        out.put(&[u8::from(*self)]);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Self::try_from(u8::decode(input)?).map_err(|_| DecodeError::invalid::<Self>())
    }
}

/// In nanoseconds, up to 584 years. Any sum of a few times therefore has a value.
impl Codec for Duration {
    fn encode(&self, out: &mut Writer) {
        out.number(self.as_nanos().try_into().unwrap_or(u64::MAX));
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        input.number().map(Self::from_nanos)
    }
}

/// Two processes need not have the same monotonic clock.
impl Codec for Instant {
    fn encode(&self, out: &mut Writer) {
        let is_past = *self < out.now;
        is_past.encode(out);
        (*self.max(&out.now) - *self.min(&out.now)).encode(out);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let time = match Codec::decode(input)? {
            (true, distance) => input.now.checked_sub(distance),
            (false, distance) => input.now.checked_add(distance),
        };
        time.ok_or(DecodeError::invalid::<Self>())
    }
}

impl Codec for SystemTime {
    fn encode(&self, out: &mut Writer) {
        let since = self.duration_since(Self::UNIX_EPOCH);
        since.unwrap_or_default().encode(out);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let time = Self::UNIX_EPOCH.checked_add(Duration::decode(input)?);
        time.ok_or(DecodeError::invalid::<Self>())
    }
}
