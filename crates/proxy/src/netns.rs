//! The network namespace in which a workload's sockets are made.

use std::fs::File;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use culvert_mesh::HBONE_PORT;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use socket2::{Domain, Socket, Type};

/// A network namespace.
#[derive(Clone)]
pub enum NetworkNamespace {
    /// The process's own.
    Own,
    /// That of a pod on the node.
    Pod {
        /// The namespace, as the CNI agent handed it over.
        inside: Arc<OwnedFd>,
        /// The process's own, to return to.
        home: Arc<File>,
    },
}

impl NetworkNamespace {
    /// Opens the process's own namespace.
    pub fn home() -> io::Result<Arc<File>> {
        File::open("/proc/thread-self/ns/net").map(Arc::new)
    }

    /// What tells one pod's namespace from another, whichever descriptor names it.
    pub fn id(&self) -> Option<(u64, u64)> {
        let Self::Pod { inside, .. } = self else {
            return None;
        };
        id_of(inside.as_fd())
    }

    /// The pod's namespace, as a descriptor.
    pub(crate) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Own => None,
            Self::Pod { inside, .. } => Some(inside.as_fd()),
        }
    }

    /// Whether `other` is a descriptor of this namespace. The process's own has none.
    pub(crate) fn is(&self, other: Option<&OwnedFd>) -> bool {
        self.id() == other.and_then(|it| id_of(it.as_fd()))
    }

    /// Whether `socket` was made in the pod. A proxy of one workload has no other namespace.
    pub(crate) fn has_socket(&self, socket: BorrowedFd<'_>) -> io::Result<bool> {
        Ok(matches!(self, Self::Own) || self.is(Some(&culvert_sys::network_namespace_of(socket)?)))
    }

    /// Whether `address` is that of one of the namespace's interfaces, other than loopback.
    pub(crate) fn has_address(&self, address: SocketAddr) -> bool {
        !address.ip().is_loopback() && !address.ip().is_unspecified() && self.bind(address).is_ok()
    }

    /// False only if the kernel says that `ip` is not one of the namespace's.
    pub fn may_have_address(&self, ip: IpAddr) -> bool {
        let bound = self.bind(SocketAddr::new(ip, 0));
        !bound.is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable)
    }

    /// Whether some process takes tunnels in the namespace. A socket that does not share its port
    /// cannot be bound beside a listener, and takes no connection from one.
    pub fn has_proxy(&self) -> bool {
        let bound = self.socket(Domain::IPV4, Type::STREAM).and_then(|socket| {
            socket.set_reuse_address(true)?;
            socket.bind(&SocketAddr::from(([0; 4], HBONE_PORT)).into())
        });
        bound.is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
    }

    fn bind(&self, mut address: SocketAddr) -> io::Result<()> {
        address.set_port(0);
        (self.socket(Domain::for_address(address), Type::DGRAM)?).bind(&address.into())
    }

    /// Makes a non-blocking socket. It stays in its namespace for life, so nothing else runs there.
    pub(crate) fn socket(&self, domain: Domain, kind: Type) -> io::Result<Socket> {
        let new = || Socket::new(domain, kind.nonblocking(), None);
        let Self::Pod { inside, home } = self else {
            return new();
        };
        let network = Some(LinkNameSpaceType::Network);
        move_into_link_name_space(inside.as_fd(), network).map_err(|errno| {
            let error = io::Error::from(errno);
            let cause = format!("cannot enter the pod's network (it takes CAP_SYS_ADMIN): {error}");
            io::Error::new(error.kind(), cause)
        })?;
        let socket = new();
        if let Err(error) = move_into_link_name_space(home.as_fd(), network) {
            // This thread would otherwise make the proxy's own connections as that pod.
            eprintln!("error: cannot leave a pod's network namespace: {error}");
            std::process::abort();
        }
        socket
    }
}

fn id_of(namespace: BorrowedFd<'_>) -> Option<(u64, u64)> {
    let stat = rustix::fs::fstat(namespace).ok()?;
    Some((stat.st_dev, stat.st_ino))
}
