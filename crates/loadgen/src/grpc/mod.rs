//! gRPC as the client and the server both speak it: framing, statuses and messages.

mod framing;
pub(crate) mod health;
pub(crate) mod ping;
pub(crate) mod reflection;
mod status;

pub(crate) use framing::encode;
pub use framing::{Deframer, frame};
pub use status::Status;

/// The content type of every request and reply.
pub(crate) const CONTENT_TYPE: &str = "application/grpc";
