//! Finds out what a connection carries by looking at its bytes, which are never changed.

mod boundary;
mod client_hello;
mod host;
mod line;
mod protocol;
mod smuggling_guard;

pub use client_hello::{ClientHello, ClientHelloReader, InvalidClientHello, TLS_HANDSHAKE};
pub use host::{InvalidHost, http_host};
pub use protocol::{Protocol, detect, is_greeting, starts_tls};
pub use smuggling_guard::SmugglingGuard;
