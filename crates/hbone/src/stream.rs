//! An open stream.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use crate::tunnel::Handle;
use crate::{Endpoint, FlowError};

/// A stream whose CONNECT has been answered with 200. Dropping it resets it.
#[must_use]
pub struct Stream(pub(crate) Handle);

impl Stream {
    /// Hands `endpoint` to the tunnel, which relays between the two from now on.
    ///
    /// To handle the bytes in this process, relay to one end of a [`Pipe`](crate::Pipe).
    pub fn relay(self, endpoint: impl Endpoint) -> Relay {
        self.0.attach(Box::new(endpoint));
        Relay(self.0)
    }

    /// Waits until the peer has sent more than `seen`, and appends a copy of that. It is still
    /// relayed later. False if no more will come.
    pub async fn peek(&self, seen: &mut Vec<u8>) -> bool {
        self.0.peek(seen).await
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").finish_non_exhaustive()
    }
}

/// Resolves when a relayed flow has ended. Dropping it before then resets both sides.
///
/// The tunnel's task moves the bytes, so the task that waits here wakes only once.
#[must_use]
pub struct Relay(Handle);

impl Future for Relay {
    type Output = Result<(), FlowError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll_outcome(cx)
    }
}
