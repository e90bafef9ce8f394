//! The buffer in which a batch is read, opened, framed and sealed, without being copied.

use std::ops::{Deref, DerefMut};

/// The most plaintext that a tunnel sends in one turn.
///
/// Larger batches cost less CPU for each byte, but every other connection on the thread waits for a turn
/// to end, and a blocked tunnel keeps what is left of its batch.
pub const BATCH: usize = 512 * 1024;

/// Room for a batch, its frame heads, and a partial record left from the turn before.
const CAPACITY: usize = BATCH + 32 * 1024;

/// Kept free in front, for [`Buffer::convert`]: one record, and all that a batch grows by in sealing.
const HEADROOM: usize = 24 * 1024;

/// A fixed run of initialised bytes, filled from the front.
pub struct Buffer<'a> {
    bytes: Bytes<'a>,
    start: usize,
    end: usize,
}

enum Bytes<'a> {
    Owned(Box<[u8]>),
    /// The part of another buffer that its contents have left.
    Vacated(&'a mut [u8]),
}

impl Buffer<'_> {
    /// Allocates an empty buffer, with room for a [`BATCH`].
    pub fn new() -> Self {
        Self {
            bytes: Bytes::Owned(vec![0; HEADROOM + CAPACITY].into_boxed_slice()),
            start: HEADROOM,
            end: HEADROOM,
        }
    }

    /// The contents.
    #[inline]
    pub fn filled(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    /// The room that is left.
    #[inline]
    pub fn spare(&mut self) -> &mut [u8] {
        &mut self.bytes[self.end..]
    }

    /// Counts `len` bytes of [`Self::spare`] as filled.
    #[inline]
    pub fn advance(&mut self, len: usize) {
        self.end += len;
    }

    /// Appends `bytes`, which must fit.
    #[inline]
    pub fn extend(&mut self, bytes: &[u8]) {
        self.spare()[..bytes.len()].copy_from_slice(bytes);
        self.advance(bytes.len());
    }

    /// The length of the contents.
    #[inline]
    pub fn len(&self) -> usize {
        self.end - self.start
    }

    /// Whether nothing is filled.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Empties it.
    #[inline]
    pub fn clear(&mut self) {
        (self.start, self.end) = (HEADROOM, HEADROOM);
    }

    /// Replaces the contents with what `step` makes of them, and returns the end that it left unused.
    ///
    /// `step` gets up to `window` bytes at a time, and returns how many it used. Its output goes
    /// where earlier input was, which is still in the cache. After an error, the buffer holds the
    /// output so far. Only a buffer that has been cleared since can be converted again.
    pub fn convert<E>(
        &mut self,
        window: usize,
        mut step: impl FnMut(&[u8], &mut Buffer) -> Result<usize, E>,
    ) -> Result<&[u8], E> {
        let mut input = self.start..self.end;
        (self.start, self.end) = (0, 0);
        while !input.is_empty() {
            let (vacated, rest) = self.bytes.split_at_mut(input.start);
            let mut output = Buffer {
                bytes: Bytes::Vacated(vacated),
                start: 0,
                end: self.end,
            };
            let used = step(&rest[..input.len().min(window)], &mut output);
            self.end = output.end;
            match used? {
                0 => break,
                used => input.start += used,
            }
        }
        Ok(&self.bytes[input])
    }
}

impl Default for Buffer<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl Deref for Bytes<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Owned(bytes) => bytes,
            Self::Vacated(bytes) => bytes,
        }
    }
}

impl DerefMut for Bytes<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Owned(bytes) => bytes,
            Self::Vacated(bytes) => bytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_buffer_can_grow_in_place_by_its_records_overhead() {
        // A record's header, type and tag, and a key update before every one.
        const OVERHEAD: [u8; 64] = [0xff; 64];
        let input = Vec::from_iter((0..CAPACITY).map(|n| (n % 251) as u8));
        let mut buffer = Buffer::new();
        buffer.extend(&input);
        let left = buffer.convert(1 << 14, |chunk, output| {
            output.extend(&OVERHEAD);
            output.extend(chunk);
            Ok::<_, ()>(chunk.len())
        });
        assert_eq!(left, Ok(&[][..]));
        let wanted = input
            .chunks(1 << 14)
            .flat_map(|chunk| [&OVERHEAD, chunk].concat());
        assert!(buffer.filled() == Vec::from_iter(wanted));
    }

    #[test]
    fn conversion_keeps_what_it_made_and_returns_what_it_left() {
        let pairs = |input: &[u8], output: &mut Buffer| match input {
            [b'!', ..] => Err(()),
            [first, _] => {
                output.extend(&[*first]);
                Ok(2)
            }
            _ => Ok(0),
        };
        for (input, left) in [("a-b-c", Ok(&b"c"[..])), ("a-b-!-", Err(()))] {
            let mut buffer = Buffer::new();
            buffer.extend(input.as_bytes());
            assert_eq!(buffer.convert(2, pairs), left);
            assert_eq!(buffer.filled(), b"ab");
        }
    }
}
