//! The byte streams that are relayed, and that tunnels run on.

use std::any::Any;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use culvert_sys::TcpInfo;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest};
use tokio::net::TcpStream;

/// The longest pause between retransmissions to a silent peer. TCP's own back-off reaches two
/// minutes, for which a connection would stay stuck after the link is back.
const RETRANSMIT_EVERY: Duration = Duration::from_secs(5);

/// The largest `TCP_USER_TIMEOUT`.
const MAX_USER_TIMEOUT: Duration = Duration::from_millis(i32::MAX as u64);

/// A byte stream that, like TCP, can end in two ways: cleanly, or with a reset.
///
/// `poll_shutdown` ends the sending direction cleanly. A read error means that the other side
/// reset. Writes must take effect without a flush.
pub trait Io: AsyncRead + AsyncWrite + Unpin + Any {
    /// Makes dropping this stream a reset, so that a cut transfer cannot look complete.
    fn reset_on_drop(&mut self);

    /// Makes dropping it a clean close again.
    fn close_on_drop(&mut self);

    /// Reports a reset by the other side, without reading or writing.
    ///
    /// A connection that is waiting for its peer does neither, and would not otherwise notice.
    fn take_error(&mut self) -> Option<io::Error> {
        None
    }

    /// Wakes its reader again if bytes are waiting. A wrapper must pass it on.
    ///
    /// tokio takes a short read to have emptied a socket, but a read also stops at urgent data. In a
    /// large transfer the sender may then have no window left, and so cause no other wake-up.
    fn wake_if_readable(&mut self) {}

    /// Asks that a reader be woken only once `bytes` have arrived, or the stream has ended.
    fn set_low_water(&mut self, _bytes: usize) -> io::Result<()> {
        Ok(())
    }

    /// Asks that the stream take no more once `bytes` are unsent.
    fn set_send_low_water(&mut self, _bytes: usize) {}

    /// Ready once less than half of the [low-water mark](Self::set_send_low_water) is unsent.
    ///
    /// A write is no test of that, since Linux adds to its last segment whatever the mark is.
    fn poll_send_room(&mut self, _cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// What the kernel knows of the connection, if it is TCP.
    fn tcp_info(&self) -> Option<TcpInfo> {
        None
    }

    /// A count that rises as the other side takes bytes, if that can be known.
    ///
    /// A socket becomes writable only once much of its buffer is free, which for a slow reader may
    /// take minutes. This shows that it moves meanwhile. A wrapper must pass it on.
    fn delivered(&self) -> Option<u64> {
        None
    }

    /// The bytes that have arrived and not been read, whether or not they have woken a reader.
    fn unread(&self) -> usize {
        0
    }

    /// Asks that a silent peer be tried often, and not be given up within `patience`. This must be
    /// repeated every few seconds while the silence lasts, and undone with `None`.
    fn persist(&mut self, _patience: Option<Duration>) {}

    /// Its socket, if nothing needs to see the bytes, so that they may be [spliced](crate::splice).
    fn spliceable(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Tells it of bytes that were spliced from its socket, and to it.
    fn count_spliced(&mut self, _read: usize, _written: usize) {}
}

impl Io for TcpStream {
    fn reset_on_drop(&mut self) {
        // Fails only if the socket is already dead, which is the aim.
        let _ = SockRef::from(&*self).set_linger(Some(Duration::ZERO));
    }

    fn close_on_drop(&mut self) {
        // If this fails, a clean end shows as a reset: wrong, but safe.
        let _ = SockRef::from(&*self).set_linger(None);
    }

    fn take_error(&mut self) -> Option<io::Error> {
        // An ICMP error shows here too, though TCP goes on trying and the connection may recover.
        let error = Self::take_error(self).unwrap_or_else(Some);
        error.filter(|_| self.peer_addr().is_err())
    }

    fn wake_if_readable(&mut self) {
        // Setting the mark, even to what it is, has the kernel look again.
        let _ = self.set_low_water(1);
    }

    fn set_low_water(&mut self, bytes: usize) -> io::Result<()> {
        culvert_sys::set_receive_low_water(self.as_fd(), bytes)
    }

    fn set_send_low_water(&mut self, bytes: usize) {
        // Only latency depends on it.
        let _ = SockRef::from(&*self).set_tcp_notsent_lowat(bytes.try_into().unwrap_or(u32::MAX));
    }

    fn poll_send_room(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // Being polled in vain is also what makes the kernel report room later.
        let has_room = || {
            let socket = &mut [PollFd::new(&*self, PollFlags::OUT)];
            match rustix::io::retry_on_intr(|| poll(socket, Some(&Timespec::default())))? {
                0 => Err(io::ErrorKind::WouldBlock.into()),
                _ => Ok(()),
            }
        };
        loop {
            ready!(self.poll_write_ready(cx))?;
            match self.try_io(Interest::WRITABLE, has_room) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return Poll::Ready(result),
            }
        }
    }

    fn tcp_info(&self) -> Option<TcpInfo> {
        culvert_sys::tcp_info(self.as_fd()).ok()
    }

    fn delivered(&self) -> Option<u64> {
        Some(self.tcp_info()?.bytes_acked)
    }

    fn unread(&self) -> usize {
        rustix::io::ioctl_fionread(self).unwrap_or(0) as usize
    }

    fn persist(&mut self, patience: Option<Duration>) {
        // What an old kernel lacks only makes the recovery slower.
        let _ = persist(self, patience);
    }

    fn spliceable(&self) -> Option<BorrowedFd<'_>> {
        Some(self.as_fd())
    }
}

fn persist(socket: &TcpStream, patience: Option<Duration>) -> io::Result<()> {
    let Some(patience) = patience else {
        return culvert_sys::set_max_retransmission_timeout(socket.as_fd(), Duration::MAX);
    };
    // Without this the kernel gives up after a number of retransmissions, however quick they are.
    let options = SockRef::from(socket);
    if options.tcp_user_timeout()?.is_none() {
        options.set_tcp_user_timeout(Some(patience.min(MAX_USER_TIMEOUT)))?;
    }
    // This also tries again to send what could not leave the host, as for want of a route.
    socket.set_nodelay(true)?;

    // With nothing in flight, or no window, the kernel probes instead. It gives up on probes by
    // their number whatever the user timeout is, so those must stay slow.
    let info = culvert_sys::tcp_info(socket.as_fd())?;
    let pause = match info.unacked > 0 && info.send_window > 0 {
        true => RETRANSMIT_EVERY.max(3 * info.rtt),
        false => Duration::MAX,
    };
    culvert_sys::set_max_retransmission_timeout(socket.as_fd(), pause)
}
