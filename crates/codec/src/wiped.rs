//! Bytes that may hold a secret.

use std::ops::{Deref, DerefMut};

/// A buffer that is zeroed when it is dropped, as fast as memory can be. It may be megabytes long
/// while a connection waits, which is too long for writing each byte as volatile.
#[derive(Clone, Default)]
pub struct Wiped(pub(crate) Vec<u8>);

impl From<Vec<u8>> for Wiped {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }
}

impl Deref for Wiped {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Wiped {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Wiped {
    fn drop(&mut self) {
        self.0.fill(0);
        zeroize::optimization_barrier(self.0.as_slice());
    }
}
