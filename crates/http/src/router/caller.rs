//! The caller's side of one exchange.

use culvert_proto::head::Head;

use super::frame::{Fault, Stream};

/// An error from either way of sending a head means that the head cannot be sent in this version.
pub(super) trait Downstream: Stream {
    /// Queues a 1xx response other than 101, if the caller can take one.
    fn send_informational(&mut self, head: &mut Head) -> Result<(), Fault>;

    /// Queues the head of the final response.
    fn send_head(&mut self, head: &mut Head, has_body: bool) -> Result<(), Fault>;

    /// Whether it waits for a `100 Continue` that it has not been sent, so that no body may come.
    fn withholds_body(&self) -> bool;
}
