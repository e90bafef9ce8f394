//! Bulk transfer over TCP. A call writes one block, and does not wait for an answer.

use std::future::poll_fn;
use std::rc::Rc;
use std::sync::LazyLock;
use std::task::{Context, Poll, ready};

use bytes::Bytes;

use super::dial::Stream;
use super::transport::with_buffer;
use super::{Cause, Dialer, Failure, Outcome, Reply};

/// Random, and as long as iperf3's default block.
static BLOCK: LazyLock<Bytes> = LazyLock::new(|| {
    let mut block = vec![0; 128 << 10];
    rand::fill(&mut block[..]);
    block.into()
});

pub(crate) struct Client {
    dialer: Rc<Dialer>,
    block: Bytes,
    transfer: Option<Transfer>,
}

struct Transfer {
    stream: Stream,
    written: u64,
}

impl Client {
    pub(super) fn new(dialer: Rc<Dialer>, payload: &Bytes) -> Self {
        let block = if payload.is_empty() { &BLOCK } else { payload };
        Self {
            dialer,
            block: block.clone(),
            transfer: None,
        }
    }

    pub(super) async fn call(&mut self) -> Result<Reply, Failure> {
        let mut transfer = match self.transfer.take() {
            Some(transfer) => transfer,
            None => Transfer {
                stream: self.dialer.connect().await?,
                written: 0,
            },
        };
        let mut sent = 0;
        poll_fn(|cx| match self.poll_drain(&mut transfer.stream, cx)? {
            Poll::Ready(()) => {
                let detail = "the target closed the connection during the transfer";
                Poll::Ready(Err(Failure::new(Cause::Closed, detail)))
            }
            Poll::Pending => {
                let sending = transfer.stream.poll_send(cx, &self.block, &mut sent);
                sending.map_err(Failure::from)
            }
        })
        .await?;
        transfer.written += sent as u64;
        self.dialer.usage.borrow_mut().sent += sent as u64;
        self.transfer = Some(transfer);
        Ok(Outcome::Carried.into())
    }

    /// Closes the sending side and waits for the target to close in turn. Only then are the
    /// bytes known to have left the buffers along the way, and only then do they count.
    pub(super) async fn settle(&mut self) -> Result<(), Failure> {
        let Some(Transfer {
            mut stream,
            written,
        }) = self.transfer.take()
        else {
            return Ok(());
        };
        poll_fn(|cx| {
            let _ = self.poll_drain(&mut stream, cx)?;
            stream.poll_shutdown(cx).map_err(Failure::from)
        })
        .await?;
        poll_fn(|cx| self.poll_drain(&mut stream, cx)).await?;
        self.dialer.usage.borrow_mut().delivered += written;
        Ok(())
    }

    /// Throws away what an echo server sends back. Ready at the end of the stream.
    fn poll_drain(&self, stream: &mut Stream, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        with_buffer(|buffer| {
            loop {
                match ready!(stream.poll_read(cx, buffer))?.len() {
                    0 => return Poll::Ready(Ok(())),
                    length => self.dialer.usage.borrow_mut().received += length as u64,
                }
            }
        })
    }
}
