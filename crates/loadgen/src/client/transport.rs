//! The byte stream and the read buffer that all clients use.

use std::cell::RefCell;

use tokio::io::{AsyncRead, AsyncWrite};

/// Lends this thread's read buffer. Clients finish with the bytes before they wait, so one
/// buffer serves every connection and stays in the processor's cache.
pub(super) fn with_buffer<T>(read: impl FnOnce(&mut [u8]) -> T) -> T {
    thread_local!(static BUFFER: RefCell<Box<[u8]>> = RefCell::new(vec![0; 128 << 10].into()));
    BUFFER.with_borrow_mut(|buffer| read(buffer))
}

pub(super) trait Io: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Io for T {}
