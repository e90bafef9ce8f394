//! Bytes that an endpoint was not ready for.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use crate::{Endpoint, MemoryBudget};

/// Bytes are joined into chunks of this size, so many tiny frames cost no more than one large one.
const CHUNK: usize = 32 * 1024;

/// Chunks in one write.
const GATHER: usize = 32;

/// A queue of bytes in front of an endpoint. It holds no memory while it is empty.
pub(super) struct Backlog {
    chunks: VecDeque<Vec<u8>>,
    /// Bytes of the first chunk that have been written.
    written: usize,
    memory: Arc<MemoryBudget>,
}

impl Backlog {
    pub(super) fn new(memory: Arc<MemoryBudget>) -> Self {
        Self {
            chunks: VecDeque::new(),
            written: 0,
            memory,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    /// The memory held.
    pub(super) fn size(&self) -> usize {
        self.chunks.len() * CHUNK
    }

    /// Writes what `to` will take of `parts` now, and keeps the rest. Returns the bytes written.
    pub(super) fn write(
        &mut self,
        to: &mut dyn Endpoint,
        cx: &mut Context<'_>,
        mut parts: &mut [IoSlice<'_>],
    ) -> io::Result<usize> {
        let mut total = 0;
        while self.is_empty()
            && !parts.is_empty()
            && let Some(len) = try_write(to, cx, parts)?
        {
            IoSlice::advance_slices(&mut parts, len);
            total += len;
        }
        self.push(parts);
        Ok(total)
    }

    pub(super) fn push(&mut self, parts: &[IoSlice<'_>]) {
        for part in parts {
            let mut bytes = &part[..];
            while !bytes.is_empty() {
                match self.chunks.back_mut().filter(|chunk| chunk.len() < CHUNK) {
                    Some(chunk) => {
                        let (now, later) = bytes.split_at(bytes.len().min(CHUNK - chunk.len()));
                        chunk.extend_from_slice(now);
                        bytes = later;
                    }
                    None => {
                        self.memory.hold(CHUNK);
                        self.chunks.push_back(Vec::with_capacity(CHUNK));
                    }
                }
            }
        }
    }

    /// Extends `start`, which is how the queue begins, with the rest. Nothing may have been written.
    pub(super) fn copy_rest(&self, start: &mut Vec<u8>) {
        for chunk in self.chunks.iter().skip(start.len() / CHUNK) {
            start.extend_from_slice(chunk.get(start.len() % CHUNK..).unwrap_or_default());
        }
    }

    /// Writes what `to` will take now. Returns the bytes written.
    pub(super) fn flush(
        &mut self,
        to: &mut dyn Endpoint,
        cx: &mut Context<'_>,
    ) -> io::Result<usize> {
        let mut total = 0;
        while !self.is_empty() {
            let mut parts = [IoSlice::new(&[]); GATHER];
            for (part, chunk) in parts.iter_mut().zip(&self.chunks) {
                *part = IoSlice::new(chunk);
            }
            parts[0].advance(self.written);
            let Some(len) = try_write(to, cx, &parts[..self.chunks.len().min(GATHER)])? else {
                break;
            };

            total += len;
            self.written += len;
            while let Some(chunk) = self
                .chunks
                .pop_front_if(|chunk| chunk.len() <= self.written)
            {
                self.written -= chunk.len();
                self.memory.release(CHUNK);
            }
            if self.is_empty() {
                self.clear();
            }
        }
        Ok(total)
    }

    pub(super) fn clear(&mut self) {
        if !self.is_empty() {
            self.memory.release(self.size());
        }
        (self.chunks, self.written) = (VecDeque::new(), 0);
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.clear();
    }
}

/// One write. `None` means that `cx` will be woken when there is room.
fn try_write(
    to: &mut dyn Endpoint,
    cx: &mut Context<'_>,
    parts: &[IoSlice<'_>],
) -> io::Result<Option<usize>> {
    let result = match parts {
        // `send` takes a shorter path through the kernel than `writev`.
        [only] => Pin::new(to).poll_write(cx, only),
        _ => Pin::new(to).poll_write_vectored(cx, parts),
    };
    match result {
        Poll::Pending => Ok(None),
        Poll::Ready(Ok(0)) => Err(io::ErrorKind::WriteZero.into()),
        Poll::Ready(result) => result.map(Some),
    }
}
