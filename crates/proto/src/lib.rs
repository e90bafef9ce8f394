//! Wire protocols as state machines.
//!
//! Nothing here touches a socket, a runtime, the clock or a counter that threads share. The caller
//! passes in bytes and the time, and gets bytes and events back.

pub mod buffer;
pub mod connect;
pub mod h1;
pub mod h2;
pub mod head;
pub mod observe;
pub mod proxy_protocol;
mod role;
pub mod sniff;
pub mod socks5;
pub mod stats;
pub mod tls;

pub use role::Role;
