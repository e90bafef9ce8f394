//! One buffer for all runs on a thread, since making one costs more than most runs do.

use std::cell::RefCell;

use culvert_proto::buffer::Buffer;

/// Runs `f` with this thread's buffer, which is empty. Nothing in it outlives the call.
pub(crate) fn with_scratch<T>(f: impl FnOnce(&mut Buffer) -> T) -> T {
    thread_local! {
        static SCRATCH: RefCell<Buffer<'static>> = RefCell::new(Buffer::new());
    }
    SCRATCH.with_borrow_mut(|scratch| {
        scratch.clear();
        f(scratch)
    })
}
