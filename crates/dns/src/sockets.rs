//! Where the sockets for upstream queries come from.

use std::io;

use socket2::{Domain, Socket, Type};

/// Makes sockets in the network namespace of a pod.
pub trait SocketFactory {
    /// A new socket inside the pod: non-blocking, and exempt from capture.
    fn socket(&self, domain: Domain, kind: Type) -> io::Result<Socket>;
}
