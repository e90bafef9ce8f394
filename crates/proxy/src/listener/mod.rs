//! The sockets on which traffic arrives, and what becomes of a connection until it has a role.

mod accept;
mod balancer;
mod bind;
mod command;
mod dispatch;
mod hbone;

pub(crate) use self::accept::Acceptor;
pub(crate) use self::balancer::active_workers;
pub(crate) use self::bind::Listeners;
pub use self::bind::{BIND_PATIENCE, BIND_RETRY, cannot_listen};
pub(crate) use self::command::Command;
pub(crate) use self::hbone::serve_streams;
