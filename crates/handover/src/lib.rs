//! How one proxy finds its successor, proves it, and gives it sockets and secrets.
//!
//! A node proxy finds its successor in a [`Rendezvous`]. A proxy on a VM starts it, as a [`Child`].
//! Either way the two then open a channel for each workload, prove that workload's identity to each
//! other, and repeat this exchange:
//!
//! | | [`Sender`] | [`Receiver`] |
//! |--:|---|---|
//! | 1 | Offers some units: their state without secrets, and their sockets | |
//! | 2 | | Says which it is prepared to take. It touches no socket |
//! | 3 | Commits, by sending the secrets of those | |
//! | 4 | | Says that they are running |
//!
//! The commit point is the write of the commit's last byte. Before it the sender may withdraw, which
//! it does by closing the channel, and every failure closes the channel. After it the sender must
//! never use those sockets or secrets again, whatever else it hears.
//!
//! Every call blocks, with a deadline. This crate does not know what a unit's state means.

mod channel;
mod child;
mod error;
mod listeners;
mod messages;
mod receiver;
mod rendezvous;
mod sender;
mod socket;
mod systemd;

pub use child::{Child, PARENT_VARIABLE, Parent};
pub use error::Error;
pub use listeners::SharedListeners;
pub use messages::{Offered, Pod, VERSIONS};
pub use receiver::{Caller, Proved, Receiver};
pub use rendezvous::Rendezvous;
pub use sender::{Committed, Prepared, Sender, Successor};
pub use socket::Link;
pub use systemd::notify_systemd;
