//! A worker's spare heads and buffers. A request borrows them, so that it allocates nothing and an
//! idle connection holds nothing.

use std::cell::RefCell;

use culvert_proto::head::Head;

/// Enough for the requests that a busy worker has open, at a few hundred bytes each.
const HEADS: usize = 256;
const HEAD_BYTES: usize = 8 * 1024;

/// A buffer mostly comes back within the turn that took it.
const BUFFERS: usize = 4;
const BUFFER_BYTES: usize = 256 * 1024;

thread_local! {
    static SPARE_HEADS: RefCell<Vec<Head>> = const { RefCell::new(Vec::new()) };
    static SPARE_BUFFERS: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// An empty head.
pub(crate) fn head() -> Head {
    SPARE_HEADS.with_borrow_mut(Vec::pop).unwrap_or_default()
}

pub(crate) fn recycle_head(mut head: Head) {
    if (1..=HEAD_BYTES).contains(&head.capacity()) {
        head.clear();
        SPARE_HEADS.with_borrow_mut(|spares| keep(spares, head, HEADS));
    }
}

/// An empty buffer.
pub(crate) fn buffer() -> Vec<u8> {
    SPARE_BUFFERS.with_borrow_mut(Vec::pop).unwrap_or_default()
}

pub(crate) fn recycle_buffer(mut buffer: Vec<u8>) {
    if (1..=BUFFER_BYTES).contains(&buffer.capacity()) {
        buffer.clear();
        SPARE_BUFFERS.with_borrow_mut(|spares| keep(spares, buffer, BUFFERS));
    }
}

fn keep<T>(spares: &mut Vec<T>, spare: T, most: usize) {
    if spares.len() < most {
        spares.push(spare);
    }
}
