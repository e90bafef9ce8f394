//! Moves bytes from one socket to another inside the kernel.
//!
//! They pass through a pipe that all connections of a thread share. It is empty between calls, so no
//! connection holds a descriptor or a byte that a hand-over could not save.

use std::cell::RefCell;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with};

use crate::Io;

/// After a read of this size, the next is spliced. A smaller one costs less to copy.
pub const SPLICE_THRESHOLD: usize = 32 * 1024;

/// A pipe has room for one piece of a packet in each 4 KiB, however small the piece is.
const PIPE_BYTES: usize = 1 << 20;

thread_local! {
    static PIPE: RefCell<Option<(OwnedFd, OwnedFd)>> = const { RefCell::new(None) };
}

/// What [`splice`] took from one socket.
pub struct Spliced {
    /// The bytes that were read, at least 1.
    pub read: usize,
    /// How many of them the other socket took, or why it takes no more.
    pub written: io::Result<usize>,
    /// Those that it did not take.
    pub rest: Vec<u8>,
}

/// Moves up to `limit` bytes that have arrived at `from`. An error is that of reading.
///
/// `None` means that an ordinary read must be made, which also finds the end of the stream and asks
/// for a wake-up. A splice cannot tell the end from urgent data, and stops at both.
pub fn splice(from: &mut dyn Io, to: &mut dyn Io, limit: usize) -> io::Result<Option<Spliced>> {
    let (Some(source), Some(sink)) = (from.spliceable(), to.spliceable()) else {
        return Ok(None);
    };
    // It is put back only once it is empty, so that nobody is ever sent another's bytes.
    let Some(pipe) = PIPE.take().or_else(open_pipe) else {
        return Ok(None);
    };
    let spliced = through(&pipe, source, sink, limit)?;
    PIPE.set(Some(pipe));
    if let Some(Spliced { read, written, .. }) = &spliced {
        from.count_spliced(*read, 0);
        to.count_spliced(0, *written.as_ref().unwrap_or(&0));
    }
    Ok(spliced)
}

fn open_pipe() -> Option<(OwnedFd, OwnedFd)> {
    let pipe = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
    // Only speed depends on it.
    let _ = fcntl_setpipe_size(&pipe.1, PIPE_BYTES);
    Some(pipe)
}

fn through(
    (output, input): &(OwnedFd, OwnedFd),
    source: BorrowedFd<'_>,
    sink: BorrowedFd<'_>,
    limit: usize,
) -> io::Result<Option<Spliced>> {
    let flags = SpliceFlags::NONBLOCK;
    let read = match rustix::pipe::splice(source, None, input, None, limit, flags) {
        // The last three are from a sandbox that has no splice.
        Ok(0) | Err(Errno::AGAIN | Errno::INTR | Errno::INVAL | Errno::NOSYS | Errno::PERM) => {
            return Ok(None);
        }
        read => read?,
    };
    let mut left = read;
    let written = loop {
        match rustix::pipe::splice(output, None, sink, None, left, flags) {
            Ok(len) if len == left => left = 0,
            Ok(len @ 1..) => {
                left -= len;
                continue;
            }
            Ok(0) | Err(Errno::AGAIN | Errno::INTR | Errno::INVAL) => {}
            // A splice that has moved something drops the error that stopped it. A reset is
            // reported only once, and would then pass for a FIN.
            Err(Errno::PIPE) if left < read => break Err(Errno::CONNRESET),
            Err(error) => break Err(error),
        }
        break Ok(read - left);
    };
    let mut rest = Vec::with_capacity(left);
    while rest.len() < left {
        rustix::io::read(output, spare_capacity(&mut rest))?;
    }
    Ok(Some(Spliced {
        read,
        written: written.map_err(io::Error::from),
        rest,
    }))
}
