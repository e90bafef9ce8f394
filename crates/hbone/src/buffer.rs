//! Fixed buffers that all tunnels of a thread share, one turn at a time.

use std::cell::RefCell;

/// The most plaintext that a tunnel sends in one turn.
///
/// Larger batches mean fewer system calls, until a batch and its ciphertext leave the L2 cache.
pub(crate) const BATCH: usize = 512 * 1024;

/// Room for a batch, its record overhead, and a partial record left from the turn before.
const SCRATCH: usize = BATCH + 32 * 1024;

/// Runs `f` with this thread's buffers, which are empty.
pub(crate) fn with_scratch<T>(f: impl FnOnce(&mut Scratch) -> T) -> T {
    thread_local! {
        static BUFFERS: RefCell<Scratch> = RefCell::new(Scratch {
            wire: Buffer::new(),
            plain: Buffer::new(),
        });
    }
    BUFFERS.with_borrow_mut(|scratch| {
        scratch.clear();
        f(scratch)
    })
}

/// Working space for one turn. Nothing in it outlives the turn.
pub(crate) struct Scratch {
    /// TLS records, as read from or written to the peer.
    pub(crate) wire: Buffer,
    /// The HTTP/2 frames inside those records.
    pub(crate) plain: Buffer,
}

impl Scratch {
    pub(crate) fn clear(&mut self) {
        self.wire.clear();
        self.plain.clear();
    }
}

/// A fixed run of initialised bytes, filled from the front.
pub(crate) struct Buffer {
    bytes: Box<[u8]>,
    len: usize,
}

impl Buffer {
    pub(crate) fn new() -> Self {
        Self {
            bytes: vec![0; SCRATCH].into_boxed_slice(),
            len: 0,
        }
    }

    pub(crate) fn filled(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    pub(crate) fn spare(&mut self) -> &mut [u8] {
        &mut self.bytes[self.len..]
    }

    /// Counts `len` bytes of [`Self::spare`] as filled.
    pub(crate) fn advance(&mut self, len: usize) {
        self.len += len;
    }

    pub(crate) fn extend(&mut self, bytes: &[u8]) {
        self.spare()[..bytes.len()].copy_from_slice(bytes);
        self.advance(bytes.len());
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn clear(&mut self) {
        self.len = 0;
    }
}
