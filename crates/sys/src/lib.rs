//! System calls that neither rustix nor socket2 offers. The only `unsafe` in the workspace.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

/// Sets `SO_RCVLOWAT`: `socket` polls as readable only once it holds `bytes`, or has ended.
///
/// Linux also reports it readable when its receive window is about to close, so no value can stall
/// a sender.
pub fn set_receive_low_water(socket: BorrowedFd<'_>, bytes: usize) -> io::Result<()> {
    let value = c_int::try_from(bytes).unwrap_or(c_int::MAX);
    // SAFETY: the descriptor is open while it is borrowed, and the kernel only reads `value`, whose
    // size is the one given.
    let result = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_RCVLOWAT,
            (&raw const value).cast(),
            size_of::<c_int>() as libc::socklen_t,
        )
    };
    match result {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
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
    use std::io::Write;
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;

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
}
