//! Whose a socket is.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

/// From `linux/sockios.h`.
const SIOCGSKNS: libc::Ioctl = 0x894c;

/// The user and the group of the process at the other end of a Unix socket.
///
/// rustix cannot report them for a process in another pid namespace, whose pid reads as zero.
pub fn peer_user_and_group(socket: BorrowedFd<'_>) -> io::Result<(u32, u32)> {
    let mut peer = libc::ucred {
        pid: 0,
        uid: libc::uid_t::MAX,
        gid: libc::gid_t::MAX,
    };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (fd, value) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the descriptor is open while it is borrowed, and the kernel writes at most `len` bytes.
    match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &raw mut len) }
    {
        0 => Ok((peer.uid, peer.gid)),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Opens the network namespace that `socket` was made in. It takes `CAP_NET_ADMIN`.
pub fn network_namespace_of(socket: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    // SAFETY: the request takes no argument, and returns a descriptor that nothing else owns.
    unsafe {
        match libc::ioctl(socket.as_raw_fd(), SIOCGSKNS) {
            ..0 => Err(io::Error::last_os_error()),
            namespace => Ok(OwnedFd::from_raw_fd(namespace)),
        }
    }
}
