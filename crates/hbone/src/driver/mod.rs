//! Runs a tunnel's [state](crate::state) on sockets.
//!
//! One task owns a tunnel and all of its streams. Each turn reads one batch from the peer and writes
//! it out to the local sockets, then reads from every socket that is ready and sends the lot in one
//! write. Merging writes across streams is what makes a tunnel cheaper than a connection each.

mod freeze;
mod handle;
mod liveness;
mod memory;
mod other_end;
mod pressure;
mod ready;
mod revocation;
mod scratch;
mod send;
mod shortcut;
mod stream_relay;
mod task;
#[cfg(test)]
mod tests;
mod transport;
mod tunnel;
mod write;

pub(crate) use freeze::FrozenTransport;
pub(crate) use handle::StreamHandle;
pub(crate) use revocation::cut_when;
pub(crate) use shortcut::{accept_shortcut, offer_shortcut};
pub(crate) use task::drive;
pub(crate) use tunnel::{SharedTunnel, Tunnel};
