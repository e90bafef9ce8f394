//! An open stream.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use culvert_net::Io;

use crate::StreamError;
use crate::driver::StreamHandle;

/// A stream whose CONNECT has been answered with 200. Dropping it resets it.
#[must_use]
pub struct Stream(pub(crate) StreamHandle);

impl Stream {
    /// Hands `socket` to the tunnel, which relays between the two from now on.
    ///
    /// To handle the bytes in this process, relay to one end of a [`Pipe`](culvert_net::Pipe).
    pub fn relay(self, socket: impl Io) -> Relay {
        self.0.attach(Box::new(socket));
        Relay(self.0)
    }

    /// Whether its payload stays in this process. See [`Settings::shortcut`](crate::Settings::shortcut).
    pub fn has_shortcut(&self) -> bool {
        self.0.tunnel.borrow().has_shortcut()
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

/// Resolves when a relayed stream has ended. Dropping it before then resets both sides.
///
/// The tunnel's task moves the bytes, so the task that waits here wakes only once.
#[must_use]
pub struct Relay(pub(crate) StreamHandle);

impl Future for Relay {
    type Output = Result<(), StreamError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll_outcome(cx)
    }
}
