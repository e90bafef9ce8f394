//! The tunnel's own socket, and the TLS records on it.

use std::io::IoSlice;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::backlog::Backlog;
use crate::buffer::{BATCH, Buffer};
use crate::tls::{MAX_PLAINTEXT, MAX_RECORD, Records, TlsError};
use crate::{Endpoint, Settings, TunnelError};

/// Less than this usually arrives in one piece, and is not worth two system calls to wait for.
const WORTH_WAITING: usize = 64 * 1024;

pub(super) struct Transport {
    socket: Box<dyn Endpoint>,
    records: Box<dyn Records>,
    /// The start of a record whose end has not arrived.
    unread: Vec<u8>,
    /// What the socket did not take of the last batch. No other is made until this has gone.
    unsent: Backlog,
    /// The bytes that the socket gathers before it wakes us.
    low_water: usize,
    is_shut_down: bool,
}

impl Transport {
    pub(super) fn new(
        socket: Box<dyn Endpoint>,
        records: Box<dyn Records>,
        unread: Vec<u8>,
        settings: &Settings,
    ) -> Self {
        let unsent = Backlog::new(settings.memory.clone());
        Self {
            socket,
            records,
            unread,
            unsent,
            low_water: 1,
            is_shut_down: false,
        }
    }

    /// Reads and decrypts a batch into `scratch`. Returns whether more may be waiting.
    ///
    /// After an error, `scratch` holds what arrived before it.
    pub(super) fn receive(
        &mut self,
        cx: &mut Context<'_>,
        scratch: &mut Buffer,
    ) -> Result<bool, TunnelError> {
        scratch.extend(&self.unread);
        let more = self.fill(cx, scratch);
        let unread = scratch.convert(MAX_RECORD, |wire, plain| self.records.open(wire, plain))?;
        if unread != self.unread {
            self.unread = unread.to_vec();
        }
        more
    }

    /// Sleeps until `announced` bytes of plaintext can have arrived, if that is many.
    ///
    /// A large frame comes in many packets, and a turn for each costs a wake-up, a read and a
    /// write. Records are longer than their plaintext, so this never waits past the frame's end.
    pub(super) fn expect(&mut self, announced: usize) -> Result<(), TunnelError> {
        let low_water = match announced.saturating_sub(self.unread.len()) {
            ..=WORTH_WAITING => 1,
            bytes => bytes.min(BATCH),
        };
        if low_water != self.low_water {
            self.socket.set_low_water(low_water)?;
            self.low_water = low_water;
        }
        Ok(())
    }

    /// Reads until the socket is empty or `wire` is full, and returns true for the latter.
    fn fill(&mut self, cx: &mut Context<'_>, wire: &mut Buffer) -> Result<bool, TunnelError> {
        while !wire.spare().is_empty() {
            // After a short read, tokio knows that the socket is empty without asking again.
            let mut buf = ReadBuf::new(wire.spare());
            if Pin::new(&mut self.socket)
                .poll_read(cx, &mut buf)?
                .is_pending()
            {
                return Ok(false);
            }
            match buf.filled().len() {
                0 => return Err(TunnelError::Disconnected),
                len => wire.advance(len),
            }
        }
        Ok(true)
    }

    /// Writes what is left of the last batch, and returns whether the next may be sent.
    pub(super) fn flush(&mut self, cx: &mut Context<'_>) -> Result<bool, TunnelError> {
        self.unsent.flush(&mut *self.socket, cx)?;
        Ok(self.is_flushed())
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Encrypts `scratch` and writes it.
    pub(super) fn send(
        &mut self,
        cx: &mut Context<'_>,
        scratch: &mut Buffer,
    ) -> Result<(), TunnelError> {
        if scratch.len() > 0 {
            self.seal(scratch)?;
            self.unsent
                .write(&mut *self.socket, cx, &mut [IoSlice::new(scratch.filled())])?;
        }
        Ok(())
    }

    /// Queues `scratch`, and then the alert that ends the connection.
    pub(super) fn start_close(&mut self, scratch: &mut Buffer) {
        if self.seal(scratch).is_ok() {
            self.records.close(scratch);
        }
        self.unsent.push(&[IoSlice::new(scratch.filled())]);
        self.unread = Vec::new();
    }

    fn seal(&mut self, scratch: &mut Buffer) -> Result<(), TlsError> {
        let seal =
            |plain: &[u8], wire: &mut Buffer| self.records.seal(plain, wire).map(|()| plain.len());
        scratch.convert(MAX_PLAINTEXT, seal).map(drop)
    }

    /// Sends what is queued, then waits for the peer to close too.
    ///
    /// Closing a socket that the peer still writes to would reset it, and lose what the kernel has
    /// not sent yet.
    pub(super) fn poll_close(&mut self, cx: &mut Context<'_>, wire: &mut Buffer) -> Poll<()> {
        match self.flush(cx) {
            Err(_) => return Poll::Ready(()),
            Ok(true) if !self.is_shut_down => {
                if ready!(Pin::new(&mut self.socket).poll_shutdown(cx)).is_err() {
                    return Poll::Ready(());
                }
                self.is_shut_down = true;
            }
            Ok(_) => {}
        }
        match self.fill(cx, wire) {
            Err(_) => return Poll::Ready(()),
            Ok(true) => cx.waker().wake_by_ref(),
            Ok(false) => {}
        }
        Poll::Pending
    }
}
