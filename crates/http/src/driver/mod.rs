//! Joins a [`ConnectionManager`](crate::connection::ConnectionManager) to its sockets, timers and
//! wakers.
//!
//! A request and its response are relayed within the calls that read and write an [`HttpIo`], so a
//! tunnel's turn does all of it. The connection's own task wakes only for what is rare: a deadline,
//! a new policy, a drain, a dial, a call, or an application that is slow to read.

mod io;
mod plaintext;
mod saved;
mod state;
mod task;
#[cfg(test)]
mod tests;

pub use self::io::HttpIo;
pub use self::plaintext::{Serve, serve};
pub use self::saved::SavedInspection;
pub use self::task::{Application, inspect};
