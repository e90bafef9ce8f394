//! The policy engine's buffers and its cache of verified tokens.

use std::cell::RefCell;

use culvert_policy::Scratch;

thread_local! {
    /// Each worker has its own, so that a request takes no lock.
    pub(crate) static SCRATCH: RefCell<Scratch> = RefCell::new(Scratch::new());
}
