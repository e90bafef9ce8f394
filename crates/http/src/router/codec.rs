//! Reads and writes HTTP/1 messages on one connection, for either end of it.

use std::mem::{self, MaybeUninit};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use culvert_net::Io;
use culvert_proto::h1::{self, Framing, Malformed};
use culvert_proto::head::Head;
use tokio::io::ReadBuf;

use super::frame::{Fault, Frame};
use super::limits::BATCH_BYTES;
use crate::h1::{Body, HeadReader, Parse};
use crate::pool;

/// Dropping it resets the connection, unless [`Self::io`] is told otherwise.
pub(super) struct Codec {
    pub(super) io: Box<dyn Io>,
    /// Read and not yet used. An idle connection holds neither buffer.
    input: Vec<u8>,
    pub(super) has_peer_ended: bool,
    reader: HeadReader,
    /// The body that is being read, until its end has been given out.
    body: Option<Body>,
    trailers: Option<Box<Head>>,
    output: Vec<u8>,
    written: usize,
    /// What is left of the body that is being written.
    pub(super) leaving: Framing,
    must_shut_down: bool,
}

impl Codec {
    pub(super) fn new(mut io: Box<dyn Io>) -> Self {
        io.reset_on_drop();
        Self {
            io,
            input: Vec::new(),
            has_peer_ended: false,
            reader: HeadReader::default(),
            body: None,
            trailers: None,
            output: Vec::new(),
            written: 0,
            leaving: Framing::Done,
            must_shut_down: false,
        }
    }

    /// How many bytes have been read and not used.
    pub(super) fn unused(&self) -> usize {
        self.input.len()
    }

    /// Drops them.
    pub(super) fn discard(&mut self) {
        self.input = Vec::new();
    }

    pub(super) fn is_reading_body(&self) -> bool {
        self.body.is_some()
    }

    /// Whether all of the last message has been written, and the connection can take another.
    pub(super) fn has_written_all(&self) -> bool {
        self.leaving == Framing::Done && self.output.is_empty()
    }

    /// Reads more, or finds that the peer has sent its FIN.
    pub(super) fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        let mut space = [MaybeUninit::uninit(); BATCH_BYTES];
        let mut buf = ReadBuf::uninit(&mut space);
        ready!(Pin::new(&mut *self.io).poll_read(cx, &mut buf))?;
        self.has_peer_ended |= buf.filled().is_empty();
        self.input.extend_from_slice(buf.filled());
        Poll::Ready(Ok(()))
    }

    /// Lets `read` take what it can of the input.
    fn consume<T>(&mut self, read: impl FnOnce(&mut Self, &mut &[u8]) -> T) -> T {
        let mut input = mem::take(&mut self.input);
        let mut rest = &input[..];
        let outcome = read(self, &mut rest);
        if !rest.is_empty() {
            input.drain(..input.len() - rest.len());
            self.input = input;
        }
        outcome
    }

    /// The next head. `None` if the peer ends the connection before it begins one.
    pub(super) fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
        parse: Parse,
    ) -> Poll<Result<Option<Head>, Fault>> {
        loop {
            let head = self.consume(|this, input| {
                this.reader.skip_blank_lines(input);
                this.reader.read(parse, input)
            })?;
            match (head, self.has_peer_ended) {
                (None, false) => ready!(self.poll_fill(cx))?,
                (None, true) if !self.input.is_empty() => return Poll::Ready(Err(Fault::EOF)),
                (head, _) => return Poll::Ready(Ok(head)),
            }
        }
    }

    /// Says how the body after the last head arrives.
    pub(super) fn expect_body(&mut self, framing: Framing) {
        self.body = (framing != Framing::Done).then(|| Body::new(framing, Framing::UntilClose));
    }

    pub(super) fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Fault>> {
        loop {
            let mut data = Vec::new();
            self.consume(|Self { body, trailers, .. }, input| match body {
                Some(body) => body.relay(input, &mut data, |it| {
                    *trailers = (!it.is_empty()).then(|| Box::new(mem::take(it)));
                }),
                None => Ok(()),
            })?;
            if !data.is_empty() {
                return Poll::Ready(Ok(Frame::Data(data.into())));
            }
            match (&self.body, self.has_peer_ended) {
                (Some(body), false) if !body.is_done() => ready!(self.poll_fill(cx))?,
                (Some(body), true) if !body.is_done() && !body.ends_at_close() => {
                    return Poll::Ready(Err(Fault::EOF));
                }
                _ => {
                    self.body = None;
                    return Poll::Ready(Ok(Frame::End(self.trailers.take())));
                }
            }
        }
    }

    /// Where a head is to be written.
    pub(super) fn output(&mut self) -> &mut Vec<u8> {
        if self.output.capacity() == 0 {
            self.output = pool::buffer();
        }
        &mut self.output
    }

    /// Fails on a body that is not as long as its head says, which would misplace the next message.
    pub(super) fn send(&mut self, frame: Frame) -> Result<(), Fault> {
        match (self.leaving, frame) {
            (_, Frame::Data(data)) if data.is_empty() => {}
            (Framing::SizeStart, Frame::Data(data)) => h1::encode_chunk(&data, self.output()),
            (Framing::SizeStart, Frame::End(trailers)) => {
                h1::encode_last_chunk(&trailers.unwrap_or_default(), self.output());
                self.leaving = Framing::Done;
            }
            (Framing::UntilClose, Frame::End(_)) => self.must_shut_down = true,
            (Framing::Done, Frame::End(_)) => {}
            (_, Frame::Data(data)) if self.leaving.advance(&data)? == data.len() => {
                self.output().extend_from_slice(&data);
            }
            _ => return Err(Malformed::Length.into()),
        }
        Ok(())
    }

    /// Has the next flush end with a FIN.
    pub(super) fn shut_down(&mut self) {
        self.must_shut_down = true;
    }

    pub(super) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        while self.written < self.output.len() {
            let unwritten = &self.output[self.written..];
            self.written += ready!(Pin::new(&mut *self.io).poll_write(cx, unwritten))?;
        }
        pool::recycle_buffer(mem::take(&mut self.output));
        self.written = 0;
        if self.must_shut_down {
            ready!(Pin::new(&mut *self.io).poll_shutdown(cx))?;
            self.must_shut_down = false;
        }
        Poll::Ready(Ok(()))
    }
}
