//! What Linux knows about a TCP connection, and how it retransmits.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use crate::option::set_option;

/// From Linux 6.15. `libc` does not have it yet.
const TCP_RTO_MAX_MS: c_int = 44;

/// Part of `TCP_INFO`. What an old kernel does not report is zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct TcpInfo {
    /// The bytes that the peer has acknowledged so far.
    pub bytes_acked: u64,
    /// The segments that have been sent and not acknowledged.
    pub unacked: u32,
    /// The window that the peer last advertised.
    pub send_window: u32,
    /// The bytes that were written to the socket, and that it has not begun to send.
    pub unsent: usize,
    /// The smoothed round-trip time.
    pub rtt: Duration,
    /// The shortest round-trip time of the last few minutes.
    pub min_rtt: Duration,
}

/// Reads `TCP_INFO`.
pub fn tcp_info(socket: BorrowedFd<'_>) -> io::Result<TcpInfo> {
    // SAFETY: it holds only integers.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut len = size_of_val(&info) as libc::socklen_t;
    let (fd, value) = (socket.as_raw_fd(), (&raw mut info).cast());
    // SAFETY: the descriptor is open while it is borrowed, and the kernel writes at most `len` bytes.
    match unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, value, &raw mut len) } {
        0 => Ok(TcpInfo {
            bytes_acked: info.tcpi_bytes_acked,
            unacked: info.tcpi_unacked,
            send_window: info.tcpi_snd_wnd,
            unsent: info.tcpi_notsent_bytes as usize,
            rtt: Duration::from_micros(info.tcpi_rtt.into()),
            // It is `u32::MAX` until there is a sample.
            min_rtt: Duration::from_micros(info.tcpi_min_rtt.min(info.tcpi_rtt).into()),
        }),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Sets the longest pause between retransmissions, within the 1 s to 120 s that Linux allows.
///
/// It fails before Linux 6.15.
pub fn set_max_retransmission_timeout(socket: BorrowedFd<'_>, max: Duration) -> io::Result<()> {
    let millis = max.as_millis().clamp(1000, 120_000) as c_int;
    // SAFETY: the option takes an `int`.
    unsafe { set_option(socket, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, &millis) }
}
