//! Stands between the client and hyper, and hands over one checked request at a time.

use std::cell::RefCell;
use std::io;
use std::mem;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use culvert_net::{BufferedIo, Io, Side};
use culvert_proto::h1::{self, Framing, MAX_HEAD_BYTES, Malformed};
use tokio::io::{AsyncRead, ReadBuf};

/// How far the client's bytes have been read, and how far hyper has been given them.
pub(super) struct ReadState {
    /// A checked head, of which hyper has read `head_read` bytes.
    head: Vec<u8>,
    head_read: usize,
    /// The last head that hyper has read whole, until its request takes it.
    last_head: Vec<u8>,
    body: Framing,
    /// How many held bytes are known not to finish a head.
    searched: usize,
    pub(super) malformed: Option<Malformed>,
}

impl ReadState {
    pub(super) fn new() -> Self {
        Self {
            head: Vec::new(),
            head_read: 0,
            last_head: Vec::new(),
            body: Framing::Done,
            searched: 0,
            malformed: None,
        }
    }

    /// Whether hyper has been given all of every request that was begun.
    pub(super) fn is_between_requests(&self) -> bool {
        self.head.is_empty() && self.body == Framing::Done
    }

    /// Waits for the next head. False means that there will be none: the client has finished, or
    /// has sent something `malformed`.
    pub(super) fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
        downstream: &mut Side<impl Io>,
    ) -> Poll<io::Result<bool>> {
        while self.head.is_empty() {
            if self.malformed.is_some() {
                return Poll::Ready(Ok(false));
            }
            // Parsing at every byte of a slow head would take quadratic time.
            let held = &downstream.held;
            if held[self.searched..].contains(&b'\n') || held.len() >= MAX_HEAD_BYTES {
                match h1::read_head(held, &mut self.head) {
                    Ok(Some((length, body))) => {
                        downstream.consume(length);
                        (self.body, self.searched) = (body, 0);
                        break;
                    }
                    Ok(None) => {}
                    Err(malformed) => {
                        self.malformed = Some(malformed);
                        continue;
                    }
                }
            }
            let blank = downstream
                .held
                .iter()
                .take_while(|byte| b"\r\n".contains(byte))
                .count();
            downstream.consume(blank);
            self.searched = downstream.held.len();
            if !ready!(downstream.poll_fill(cx))? {
                return Poll::Ready(Ok(false));
            }
        }
        Poll::Ready(Ok(true))
    }

    /// The bytes of the head that hyper has just parsed.
    pub(super) fn take_raw_head(&mut self) -> Vec<u8> {
        mem::take(&mut self.last_head)
    }

    fn read_head(&mut self, buf: &mut ReadBuf<'_>) {
        let unread = &self.head[self.head_read..];
        let count = unread.len().min(buf.remaining());
        buf.put_slice(&unread[..count]);
        self.head_read += count;
        if self.head_read == self.head.len() {
            self.last_head = mem::take(&mut self.head);
            self.head_read = 0;
        }
    }

    fn poll_body(
        &mut self,
        cx: &mut Context<'_>,
        downstream: &mut Side<impl Io>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !downstream.held.is_empty() {
            let count =
                self.advance(&downstream.held[..downstream.held.len().min(buf.remaining())])?;
            buf.put_slice(&downstream.held[..count]);
            downstream.consume(count);
            return Poll::Ready(Ok(()));
        }
        let start = buf.filled().len();
        ready!(downstream.poll_read_fresh(cx, buf))?;
        let end = start
            + self
                .advance(&buf.filled()[start..])
                .inspect_err(|_| buf.set_filled(start))?;
        downstream.hold(&buf.filled()[end..]);
        buf.set_filled(end);
        Poll::Ready(Ok(()))
    }

    fn advance(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.body.advance(bytes).map_err(|malformed| {
            self.malformed = Some(malformed);
            io::Error::new(io::ErrorKind::InvalidData, malformed)
        })
    }
}

/// The client's reading half, as hyper sees it.
///
/// Between requests it offers nothing, and registers no waker: the task that polls hyper calls
/// [`ReadState::poll_head`] once the last exchange is over. Bytes behind an upgrade request therefore
/// stay unread until the answer says what they are.
pub(super) struct RequestReader<D: Io> {
    pub(super) downstream: BufferedIo<D>,
    pub(super) state: Rc<RefCell<ReadState>>,
}

impl<D: Io> AsyncRead for RequestReader<D> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut state = self.state.borrow_mut();
        if state.is_between_requests() {
            return Poll::Pending;
        }
        if state.head.is_empty() {
            return state.poll_body(cx, &mut self.downstream.side(), buf);
        }
        state.read_head(buf);
        Poll::Ready(Ok(()))
    }
}
