//! A Unix socket that carries descriptors, and never waits past a deadline.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::process::{getegid, geteuid};

use crate::error::Error;

/// The kernel's limit for one `sendmsg`.
const MAX_RIGHTS: usize = 253;

/// The device and the inode of a file.
pub(crate) type FileId = (u64, u64);

/// A connection to another process, of which nothing is known yet.
pub struct Link {
    pub(crate) stream: UnixStream,
    /// The socket's file, as this end knows it. A socket pair has none.
    pub(crate) file: Option<FileId>,
}

impl Link {
    /// Two ends that are joined to each other.
    pub fn pair() -> io::Result<(Self, Self)> {
        let (near, far) = UnixStream::pair()?;
        let end = |stream| Self { stream, file: None };
        Ok((end(near), end(far)))
    }
}

pub(crate) struct Socket {
    stream: UnixStream,
    deadline: Instant,
    has_timed_out: bool,
    /// Sent with the next bytes.
    pub(crate) outgoing: Vec<OwnedFd>,
    /// Those that came with the bytes so far. While this is `None`, the kernel discards any.
    pub(crate) incoming: Option<Vec<OwnedFd>>,
}

impl Socket {
    /// Fails unless the other process has our user and group.
    pub(crate) fn new(stream: UnixStream, patience: Duration) -> Result<Self, Error> {
        let (user, group) = culvert_sys::peer_user_and_group(stream.as_fd())?;
        if (user, group) != (geteuid().as_raw(), getegid().as_raw()) {
            return Err(Error::OtherUser(user, group));
        }
        Ok(Self {
            stream,
            deadline: Instant::now() + patience,
            has_timed_out: false,
            outgoing: Vec::new(),
            incoming: None,
        })
    }

    /// Moves the deadline to `patience` from now.
    pub(crate) fn allow(&mut self, patience: Duration) {
        self.deadline = Instant::now() + patience;
    }

    /// False once the deadline has passed.
    fn wait(&self, flags: PollFlags) -> io::Result<bool> {
        let Some(left) = self.deadline.checked_duration_since(Instant::now()) else {
            return Ok(false);
        };
        let left = left.try_into().ok();
        match poll(&mut [PollFd::new(&self.stream, flags)], left.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(true),
            Err(errno) => Err(errno.into()),
        }
    }

    fn try_read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_RIGHTS))];
        let mut control = match self.incoming {
            Some(_) => RecvAncillaryBuffer::new(&mut space),
            None => RecvAncillaryBuffer::default(),
        };
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        let parts = &mut [IoSliceMut::new(buf)];
        let received = recvmsg(&self.stream, parts, &mut control, flags)?;
        for message in control.drain() {
            if let (RecvAncillaryMessage::ScmRights(rights), Some(all)) =
                (message, &mut self.incoming)
            {
                all.extend(rights);
            }
        }
        if received.flags.contains(ReturnFlags::CTRUNC) {
            let cause = "descriptors were lost, most likely to the limit on open files";
            return Err(io::Error::other(cause));
        }
        Ok(received.bytes)
    }

    fn try_write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.outgoing.len().min(MAX_RIGHTS);
        let rights = Vec::<BorrowedFd>::from_iter(self.outgoing[..count].iter().map(AsFd::as_fd));
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_RIGHTS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if count > 0 && !control.push(SendAncillaryMessage::ScmRights(&rights)) {
            return Err(ErrorKind::InvalidInput.into());
        }
        // Each lot of descriptors needs a byte to travel with.
        let len = match count < self.outgoing.len() {
            true => bytes.len().min(1),
            false => bytes.len(),
        };
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        let parts = &[IoSlice::new(&bytes[..len])];
        let sent = sendmsg(&self.stream, parts, &mut control, flags)?;
        if sent > 0 {
            self.outgoing.drain(..count);
        }
        Ok(sent)
    }
}

impl Read for Socket {
    /// At the deadline it makes the peer's later writes fail, and still reads the earlier ones. So
    /// a write that has succeeded is never lost to a timeout.
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.try_read(buf) {
                Ok(0) if self.has_timed_out => return Err(ErrorKind::TimedOut.into()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
            if self.has_timed_out {
                return Err(ErrorKind::TimedOut.into());
            }
            if !self.wait(PollFlags::IN)? {
                self.has_timed_out = true;
                self.stream.shutdown(Shutdown::Read)?;
            }
        }
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match self.try_write(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
            if !self.wait(PollFlags::OUT)? {
                return Err(ErrorKind::TimedOut.into());
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
