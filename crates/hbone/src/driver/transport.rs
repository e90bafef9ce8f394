//! Reads and writes the tunnel's own socket.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use culvert_net::Io;
use culvert_proto::buffer::Buffer;
use culvert_proto::h2;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::memory::MemoryAccount;
use super::write::{flush, write};
use crate::TunnelError;
use crate::state::{TransportState, WriteBuffer};

pub(super) struct Transport {
    pub(super) state: TransportState,
    pub(super) socket: Box<dyn Io>,
}

impl Transport {
    /// Reads and decrypts a batch into `scratch`. Returns whether more may be waiting.
    ///
    /// After an error, `scratch` holds what arrived before it.
    pub(super) fn receive(
        &mut self,
        cx: &mut Context<'_>,
        scratch: &mut Buffer,
    ) -> Result<bool, TunnelError> {
        scratch.extend(&self.state.unread);
        let more = self.fill(cx, scratch);
        self.state.open(scratch)?;
        more
    }

    /// Fits the windows to the link, after a turn in which `h2` was given `len` bytes.
    pub(super) fn tune_windows(
        &mut self,
        h2: &mut h2::Connection,
        len: usize,
        max_window: u32,
        now: Instant,
    ) {
        let is_cut = !self.state.unread.is_empty() || h2.announced() > 0;
        self.state.note_receive_wait(is_cut, now);
        if self.state.receive_rate.note_read(len, is_cut, now) {
            self.measure_round_trip(h2);
        }
        let window = self.state.receive_rate.window();
        h2.set_connection_window(window.min(max_window as usize) as u32);
    }

    pub(super) fn measure_round_trip(&mut self, h2: &mut h2::Connection) {
        if let Some(info) = self.socket.tcp_info() {
            self.state.set_round_trip(&info);
            h2.set_round_trip(info.min_rtt);
        }
    }

    /// Whether the socket is about to run out of bytes to send. If not, `cx` is woken when it is.
    pub(super) fn has_room(&mut self, cx: &mut Context<'_>) -> io::Result<bool> {
        let rate = &mut self.state.send_rate;
        if rate.is_backlogged {
            rate.is_backlogged = self.socket.poll_send_room(cx)?.is_pending();
            rate.has_waited |= rate.is_backlogged;
        }
        Ok(!rate.is_backlogged)
    }

    /// Sleeps until `announced` bytes of plaintext can have arrived, if that is many.
    pub(super) fn expect(&mut self, announced: usize) -> Result<(), TunnelError> {
        let low_water = self.state.low_water_for(announced);
        if low_water != self.state.low_water {
            self.socket.set_low_water(low_water)?;
            self.state.low_water = low_water;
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
    pub(super) fn flush(
        &mut self,
        cx: &mut Context<'_>,
        memory: &mut MemoryAccount,
    ) -> Result<bool, TunnelError> {
        if !self.state.is_refused {
            let written = memory.track(&mut self.state.unsent, |unsent| {
                flush(unsent, &mut *self.socket, cx)
            });
            self.check(written)?;
        }
        Ok(self.state.is_flushed())
    }

    /// Encrypts `scratch` and writes it. Returns whether the next batch may be sent.
    pub(super) fn send(
        &mut self,
        cx: &mut Context<'_>,
        scratch: &mut Buffer,
        memory: &mut MemoryAccount,
        now: Instant,
    ) -> Result<bool, TunnelError> {
        if !scratch.is_empty() {
            self.state.seal(scratch)?;
            let batch = &mut [IoSlice::new(scratch.filled())];
            let written = memory.track(&mut self.state.unsent, |unsent| {
                write(unsent, &mut *self.socket, cx, batch)
            });
            let written = self.check(written)?;
            if self.state.send_rate.is_sample_due(now) {
                let info = self.socket.tcp_info().unwrap_or_default();
                if let Some(bytes) = self.state.send_rate.sample(&info, written, now) {
                    self.socket.set_send_low_water(bytes);
                }
            }
        }
        Ok(self.state.is_flushed())
    }

    /// A server that refuses our certificate sends an alert and closes, and our first write may fail
    /// before the alert has been read. The alert is the error to report.
    fn check(&mut self, written: io::Result<usize>) -> io::Result<usize> {
        match written.as_ref().map_err(io::Error::kind) {
            Err(ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) if !self.state.is_accepted => {
                self.state.is_refused = true;
                Ok(0)
            }
            _ => written.inspect(|&len| self.state.send_rate.note_written(len)),
        }
    }

    /// Queues `scratch`, and then the alert that ends the connection.
    pub(super) fn start_close(&mut self, scratch: &mut Buffer, memory: &mut MemoryAccount) {
        self.state.seal_last(scratch);
        let last = [IoSlice::new(scratch.filled())];
        memory.track(&mut self.state.unsent, |unsent| unsent.push(&last));
    }

    /// Sends what is queued, then waits for the peer to close too.
    ///
    /// Closing a socket that the peer still writes to would reset it, and lose what the kernel has
    /// not sent yet.
    pub(super) fn poll_close(
        &mut self,
        cx: &mut Context<'_>,
        wire: &mut Buffer,
        memory: &mut MemoryAccount,
    ) -> Poll<()> {
        match self.flush(cx, memory) {
            Err(_) => return Poll::Ready(()),
            Ok(true) if !self.state.is_shut_down => {
                if ready!(Pin::new(&mut self.socket).poll_shutdown(cx)).is_err() {
                    return Poll::Ready(());
                }
                self.state.is_shut_down = true;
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

    /// Closes the socket, wipes the keys, and gives up on what was not sent.
    pub(super) fn close(mut self, memory: &mut MemoryAccount) {
        memory.track(&mut self.state.unsent, WriteBuffer::clear);
    }
}
