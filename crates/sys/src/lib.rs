//! System calls that neither rustix nor socket2 offers. The only `unsafe` in the workspace.

mod option;
mod peer;
mod sched;
mod tap;
mod tcp;
mod wipe;

use std::ffi::c_int;
use std::io;
use std::os::fd::BorrowedFd;

pub use peer::{network_namespace_of, peer_user_and_group};
pub use sched::{schedule_in_background, schedule_in_real_time};
pub use tap::open_tap;
pub use tcp::{TcpInfo, set_max_retransmission_timeout, tcp_info};
pub use wipe::WipingAllocator;

use option::set_option;

/// Sets `SO_RCVLOWAT`: `socket` polls as readable only once it holds `bytes`, or has ended.
///
/// Linux also reports it readable when its receive window is about to close, so no value can stall
/// a sender.
pub fn set_receive_low_water(socket: BorrowedFd<'_>, bytes: usize) -> io::Result<()> {
    let value = c_int::try_from(bytes).unwrap_or(c_int::MAX);
    // SAFETY: the option takes an `int`.
    unsafe { set_option(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, &value) }
}

/// Of two listeners that share a port by `SO_REUSEPORT`, gives the later every new connection.
///
/// `listener` must be listening. This lasts while the port has any listener, and one that is alone
/// gets everything as usual.
pub fn prefer_later_listener(listener: BorrowedFd<'_>) -> io::Result<()> {
    // Returns a position among the port's listeners. The kernel ignores one that is out of range.
    let mut return_one = libc::sock_filter {
        code: (libc::BPF_RET | libc::BPF_K) as u16,
        jt: 0,
        jf: 0,
        k: 1,
    };
    let program = libc::sock_fprog {
        len: 1,
        filter: &raw mut return_one,
    };
    let option = libc::SO_ATTACH_REUSEPORT_CBPF;
    // SAFETY: the option takes a `sock_fprog`, whose one instruction outlives the call.
    unsafe { set_option(listener, libc::SOL_SOCKET, option, &program) }
}

/// Returns the allocator's free pages to the system. It takes time in proportion to the heap.
///
/// glibc otherwise keeps them, in an arena that the next thread may not use.
pub fn release_free_memory() {
    // SAFETY: it has no preconditions, and takes the allocator's own locks.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

#[cfg(test)]
mod tests {
    use rustix::net;
    use std::io::Write;
    use std::net::{SocketAddr, TcpListener, TcpStream};
    use std::os::fd::AsFd;
    use std::time::Duration;

    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    use super::*;

    #[test]
    fn a_socket_is_readable_only_from_its_low_water() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (receiver, _) = listener.accept().unwrap();
        let is_readable_within = |tv_sec| {
            let polled = &mut [PollFd::new(&receiver, PollFlags::IN)];
            poll(polled, Some(&Timespec { tv_sec, tv_nsec: 0 })).unwrap() == 1
        };

        sender.write_all(&[0; 9]).unwrap();
        assert!(is_readable_within(30));
        set_receive_low_water(receiver.as_fd(), 10).unwrap();
        assert!(!is_readable_within(0));
        sender.write_all(&[0]).unwrap();
        assert!(is_readable_within(30));
    }

    #[test]
    fn the_later_listener_gets_every_connection_until_it_closes() {
        let listen = |address: SocketAddr| {
            let socket =
                net::socket(net::AddressFamily::INET, net::SocketType::STREAM, None).unwrap();
            net::sockopt::set_socket_reuseport(&socket, true).unwrap();
            net::bind(&socket, &address).unwrap();
            net::listen(&socket, 64).unwrap();
            prefer_later_listener(socket.as_fd()).unwrap();
            TcpListener::from(socket)
        };
        let earlier = listen(([127, 0, 0, 1], 0).into());
        let address = earlier.local_addr().unwrap();
        let takes_all = |listener: &TcpListener| {
            net::sockopt::set_socket_timeout(
                listener,
                net::sockopt::Timeout::Recv,
                Some(Duration::from_secs(30)),
            )
            .unwrap();
            (0..32)
                .all(|_| TcpStream::connect(address).is_ok_and(|_open| listener.accept().is_ok()))
        };
        assert!(takes_all(&listen(address)));
        assert!(takes_all(&earlier));
    }
}
