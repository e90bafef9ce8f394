//! Bytes that a socket was not ready for.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::mem;

use culvert_codec::{Codec, DecodeError, Reader, Writer};

/// Bytes are joined into chunks of this size, so many tiny frames cost no more than one large one.
/// It is the size of the smallest window.
const CHUNK: usize = 16 * 1024;

/// A queue of bytes in front of a socket. It holds no memory while it is empty.
#[derive(Clone, Default)]
pub(crate) struct WriteBuffer {
    chunks: VecDeque<Vec<u8>>,
    /// Bytes of the first chunk that have been written.
    written: usize,
}

impl WriteBuffer {
    pub(crate) fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    /// The bytes that wait.
    pub(crate) fn len(&self) -> usize {
        self.chunks.iter().map(Vec::len).sum::<usize>() - self.written
    }

    /// The memory held.
    pub(crate) fn size(&self) -> usize {
        self.chunks.len() * CHUNK
    }

    pub(crate) fn push(&mut self, parts: &[IoSlice<'_>]) {
        for part in parts {
            let mut bytes = &part[..];
            while !bytes.is_empty() {
                match self.chunks.back_mut().filter(|chunk| chunk.len() < CHUNK) {
                    Some(chunk) => {
                        let (now, later) = bytes.split_at(bytes.len().min(CHUNK - chunk.len()));
                        chunk.extend_from_slice(now);
                        bytes = later;
                    }
                    None => self.chunks.push_back(Vec::with_capacity(CHUNK)),
                }
            }
        }
    }

    /// Extends `start`, which is how the queue begins, with the rest. Nothing may have been written.
    pub(crate) fn copy_rest(&self, start: &mut Vec<u8>) {
        for chunk in self.chunks.iter().skip(start.len() / CHUNK) {
            start.extend_from_slice(chunk.get(start.len() % CHUNK..).unwrap_or_default());
        }
    }

    /// Points `slices` at the first bytes of the queue, and returns those that it used.
    pub(crate) fn front<'a, 'b>(&'a self, slices: &'b mut [IoSlice<'a>]) -> &'b [IoSlice<'a>] {
        let mut skipped = self.written;
        for (slice, chunk) in slices.iter_mut().zip(&self.chunks) {
            *slice = IoSlice::new(&chunk[mem::take(&mut skipped)..]);
        }
        &slices[..self.chunks.len().min(slices.len())]
    }

    /// Drops the first `len` bytes, which have been written.
    pub(crate) fn advance(&mut self, len: usize) {
        self.written += len;
        while let Some(chunk) = self
            .chunks
            .pop_front_if(|chunk| chunk.len() <= self.written)
        {
            self.written -= chunk.len();
        }
        if self.is_empty() {
            self.clear();
        }
    }

    pub(crate) fn clear(&mut self) {
        *self = Self::default();
    }
}

impl Codec for WriteBuffer {
    #[cold]
    fn encode(&self, out: &mut Writer) {
        self.len().encode(out);
        let mut skipped = self.written;
        (self.chunks.iter()).for_each(|chunk| out.put(&chunk[mem::take(&mut skipped)..]));
    }

    #[cold]
    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let mut buffer = Self::default();
        buffer.push(&[IoSlice::new(input.take_with_length()?)]);
        Ok(buffer)
    }
}
