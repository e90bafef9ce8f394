//! Sockets and threads: what every server stands on, whatever it speaks.

mod listener;
mod stream;
mod workers;

pub(crate) use listener::Port;
pub(super) use listener::{Listener, bind_udp};
pub(super) use stream::{Activity, Peer, Stream};
pub(super) use workers::Workers;
