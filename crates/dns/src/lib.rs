//! The DNS proxy: answers for the mesh's services, and forwards the rest untouched.
//!
//! Only an A or AAAA question about a service is answered here. Any other message goes upstream as
//! the bytes that came, and its reply comes back the same way, so no record type, flag or extension
//! has to be understood in order to work. A reply that is given again has only its id and TTLs changed.

mod cache;
mod context;
mod datagram;
mod framing;
mod history;
mod hosts;
mod lookup;
pub mod message;
pub mod metrics;
mod resolv_conf;
mod resolver;
mod reverse;
mod sockets;
mod tcp;
mod udp;
mod upstream;

pub use cache::Cache;
pub use context::PodContext;
pub use hosts::{Hosts, Resolved};
pub use resolv_conf::{SearchList, name_servers};
pub use resolver::Resolver;
pub use sockets::SocketFactory;
pub use tcp::serve_tcp;
pub use udp::serve_udp;
