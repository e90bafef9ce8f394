//! What one side has sent and the machine has yet to use.

use std::mem;

use culvert_codec::codec;

use crate::machine::Side;

#[derive(Clone)]
pub(crate) struct Input {
    pub(crate) side: Side,
    bytes: Vec<u8>,
    used: usize,
    pub(crate) end: End,
}

/// Whether a FIN follows the bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum End {
    None,
    Arrived,
    /// The machine has been told.
    Reported,
}

impl Input {
    pub(crate) fn new(side: Side) -> Self {
        Self {
            side,
            bytes: Vec::new(),
            used: 0,
            end: End::None,
        }
    }

    pub(crate) fn unused(&self) -> &[u8] {
        &self.bytes[self.used..]
    }

    pub(crate) fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.bytes.drain(..mem::take(&mut self.used));
        self.bytes.extend_from_slice(bytes);
    }

    /// Drops the first `count` bytes, and the buffer with the last of them.
    pub(crate) fn advance(&mut self, count: usize) {
        self.used += count;
        if self.unused().is_empty() {
            (self.bytes, self.used) = (Vec::new(), 0);
        }
    }
}

codec! { struct Input { side, bytes, used, end } check |it| it.used <= it.bytes.len() }

codec! { enum End { None, Arrived, Reported } }
