//! An inspected connection as plain data, from its first bytes to the machine for its protocol.

mod input;
mod manager;
mod opaque;
mod sniffer;

pub(crate) use self::manager::{Codec, ConnectionManager, SavedManager};
