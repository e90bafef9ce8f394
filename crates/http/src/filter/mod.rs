//! The filters that every request passes, in HTTP/1 and HTTP/2 alike.
//!
//! The protocols' machines keep framing and flow control. They tell the [`FilterChain`] of each stage
//! of a request, and it answers with the next [`Step`]. The chain does no I/O, reads no clock and
//! holds no waker: all that it remembers of a request is in that request's [`RequestState`].
//!
//! A filter is a function in a file of its own. One that checks or edits a request is called from
//! `FilterChain::request_filters`, which runs again for each open request when policy changes. One
//! that checks a response is called from [`FilterChain::on_response`].

mod call;
mod chain;
mod state;
#[cfg(test)]
pub(crate) mod tests;
mod upgrade;
mod validate;

pub use self::call::{Answer, Call};
pub use self::chain::filter_before_policy;
pub(crate) use self::chain::{FilterChain, Step};
pub(crate) use self::state::{RequestId, RequestState};
