//! An in-memory [`Io`], for code on a tunnel's thread that handles a stream's bytes itself.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{Io, waker};

/// Bytes held in each direction before the writer has to wait.
const CAPACITY: usize = 64 * 1024;

/// One end of an in-memory connection that closes and resets as TCP does.
///
/// An empty pipe holds no buffer.
#[derive(Debug)]
pub struct Pipe {
    channels: Rc<RefCell<[Channel; 2]>>,
    /// The channel that this end writes to. It reads from the other.
    side: usize,
    resets_on_drop: bool,
}

impl Pipe {
    /// Makes two connected ends.
    pub fn pair() -> (Self, Self) {
        let channels = Rc::<RefCell<[Channel; 2]>>::default();
        let end = |side| Self {
            channels: channels.clone(),
            side,
            resets_on_drop: false,
        };
        (end(0), end(1))
    }
}

impl Io for Pipe {
    fn reset_on_drop(&mut self) {
        self.resets_on_drop = true;
    }

    fn close_on_drop(&mut self) {
        self.resets_on_drop = false;
    }

    fn take_error(&mut self) -> Option<io::Error> {
        let reset = self.channels.borrow()[1 - self.side].writer_gone == Some(Gone::Reset);
        reset.then(|| io::ErrorKind::ConnectionReset.into())
    }

    fn delivered(&self) -> Option<u64> {
        Some(self.channels.borrow()[self.side].read)
    }

    fn unread(&self) -> usize {
        self.channels.borrow()[1 - self.side].bytes.len()
    }
}

impl AsyncRead for Pipe {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let channel = &mut self.channels.borrow_mut()[1 - self.side];
        if channel.bytes.is_empty() {
            return match (channel.ended, channel.writer_gone) {
                (true, _) | (_, Some(Gone::Closed)) => Poll::Ready(Ok(())),
                (_, Some(Gone::Reset)) => Poll::Ready(Err(io::ErrorKind::ConnectionReset.into())),
                (false, None) => {
                    waker::park(&mut channel.reader, cx);
                    Poll::Pending
                }
            };
        }

        let front = channel.bytes.as_slices().0;
        let len = front.len().min(buf.remaining());
        buf.put_slice(&front[..len]);
        channel.read += len as u64;
        if len == channel.bytes.len() {
            channel.bytes = VecDeque::new();
        } else {
            channel.bytes.drain(..len);
        }
        waker::unpark(&mut channel.writer);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Pipe {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut channels = self.channels.borrow_mut();
        let reader_gone = channels[1 - self.side].writer_gone;
        let channel = &mut channels[self.side];
        if reader_gone == Some(Gone::Reset) {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        }
        if reader_gone.is_some() || channel.ended {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        if channel.bytes.len() == CAPACITY {
            waker::park(&mut channel.writer, cx);
            return Poll::Pending;
        }

        let offered: usize = bufs.iter().map(|buf| buf.len()).sum();
        let len = offered.min(CAPACITY - channel.bytes.len());
        channel.bytes.reserve(len);
        let mut left = len;
        for buf in bufs {
            let part = &buf[..buf.len().min(left)];
            channel.bytes.extend(part);
            left -= part.len();
        }
        waker::unpark(&mut channel.reader);
        Poll::Ready(Ok(len))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        let channel = &mut self.channels.borrow_mut()[self.side];
        channel.ended = true;
        waker::unpark(&mut channel.reader);
        Poll::Ready(Ok(()))
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        let mut channels = self.channels.borrow_mut();
        channels[self.side].writer_gone = Some(if self.resets_on_drop {
            Gone::Reset
        } else {
            Gone::Closed
        });
        waker::unpark(&mut channels[self.side].reader);
        channels[1 - self.side].bytes = VecDeque::new();
        waker::unpark(&mut channels[1 - self.side].writer);
    }
}

/// One direction of a pipe.
#[derive(Debug, Default)]
struct Channel {
    bytes: VecDeque<u8>,
    /// The bytes that have been read so far.
    read: u64,
    ended: bool,
    writer_gone: Option<Gone>,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Gone {
    Closed,
    Reset,
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn carries_more_than_it_holds_and_half_closes() {
        let (mut near, mut far) = Pipe::pair();
        let sent: Vec<u8> = (0..3 * CAPACITY + 7).map(|i| (i % 251) as u8).collect();
        let mut got = Vec::new();
        let write = async {
            near.write_all(&sent).await.unwrap();
            near.shutdown().await.unwrap();
        };
        let ((), read) = tokio::join!(write, far.read_to_end(&mut got));
        read.unwrap();
        assert_eq!(got, sent);

        far.write_all(b"still open").await.unwrap();
        assert_eq!(near.read(&mut [0; 32]).await.unwrap(), 10);
    }

    #[tokio::test]
    async fn a_reset_follows_the_bytes_written_before_it() {
        let (mut near, mut far) = Pipe::pair();
        near.write_all(b"part").await.unwrap();
        near.reset_on_drop();
        drop(near);

        let mut got = Vec::new();
        let error = far.read_to_end(&mut got).await.unwrap_err();
        assert_eq!(
            (error.kind(), &got[..]),
            (io::ErrorKind::ConnectionReset, &b"part"[..])
        );
        assert!(far.take_error().is_some());
    }

    #[tokio::test]
    async fn a_plain_drop_ends_the_data_and_fails_writes() {
        let (near, mut far) = Pipe::pair();
        drop(near);
        assert_eq!(far.read(&mut [0; 1]).await.unwrap(), 0);
        assert_eq!(
            far.write(b"x").await.unwrap_err().kind(),
            io::ErrorKind::BrokenPipe
        );
    }
}
