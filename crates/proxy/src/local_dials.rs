//! Tells the worker that accepts a tunnel which worker has dialled it.
//!
//! A tunnel has a shortcut only if both its ends are on one worker. This only places them. The proof
//! that they belong together is the tunnel's own TLS session.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A connection's source and destination.
pub(crate) type Addresses = (SocketAddr, SocketAddr);

/// The tunnels that are being opened to pods of this node, each with its worker.
#[derive(Default)]
pub(crate) struct LocalDials(Mutex<HashMap<Addresses, usize>>);

impl LocalDials {
    /// Notes the dial that `connect` starts, until the result is dropped.
    pub(crate) fn note(
        &self,
        worker: usize,
        connect: impl FnOnce() -> io::Result<Addresses>,
    ) -> io::Result<LocalDial<'_>> {
        // Within a node, a connection can be accepted before `connect` has returned.
        let mut dials = self.dials();
        let addresses = connect()?;
        dials.insert(addresses, worker);
        Ok(LocalDial(self, addresses))
    }

    /// The worker that has dialled this connection, if one has.
    pub(crate) fn worker(&self, addresses: Addresses) -> Option<usize> {
        self.dials().get(&addresses).copied()
    }

    fn dials(&self) -> MutexGuard<'_, HashMap<Addresses, usize>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A place in [`LocalDials`].
pub(crate) struct LocalDial<'a>(&'a LocalDials, Addresses);

impl Drop for LocalDial<'_> {
    fn drop(&mut self) {
        self.0.dials().remove(&self.1);
    }
}
