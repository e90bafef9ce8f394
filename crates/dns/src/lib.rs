//! The DNS proxy: answers for the mesh's services, and forwards the rest untouched.
//!
//! Only an A or AAAA question about a service is answered here. Any other message goes upstream as
//! the bytes that came, and its reply comes back the same way, so no record type, flag or extension
//! has to be understood in order to work.

mod datagram;
mod hosts;
mod lookup;
mod message;
mod resolver;
mod tcp;
mod udp;
mod upstream;

use std::io;

use culvert_mesh::View;
use socket2::{Domain, Socket, Type};

pub use hosts::{Hosts, Resolved};
pub use resolver::{Resolver, Stats, name_servers};
pub use tcp::serve_tcp;
pub use udp::serve_udp;

/// The pod whose queries are served.
pub trait Site: 'static {
    /// The mesh as the pod sees it. `None` while the pod is unknown.
    fn view(&self) -> Option<View>;

    /// A new socket inside the pod: non-blocking, and exempt from capture.
    fn socket(&self, domain: Domain, kind: Type) -> io::Result<Socket>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Transport {
    Udp,
    Tcp,
}
