//! The byte streams that are relayed, and that tunnels run on.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

/// A byte stream that, like TCP, can end in two ways: cleanly, or with a reset.
///
/// `poll_shutdown` ends the sending direction cleanly. A read error means that the other side
/// reset. Writes must take effect without a flush.
pub trait Io: AsyncRead + AsyncWrite + Unpin + 'static {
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

    /// Asks that a reader be woken only once `bytes` have arrived, or the stream has ended.
    fn set_low_water(&mut self, _bytes: usize) -> io::Result<()> {
        Ok(())
    }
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
        Self::take_error(self).unwrap_or_else(Some)
    }

    fn set_low_water(&mut self, bytes: usize) -> io::Result<()> {
        culvert_sys::set_receive_low_water(self.as_fd(), bytes)
    }
}
