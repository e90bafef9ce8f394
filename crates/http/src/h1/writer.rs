//! Writes what hyper would drop: 1xx responses, and trailers that no `Trailer` header announced.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::mem;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use culvert_net::{BufferedIo, Io};
use http::{HeaderMap, HeaderName, StatusCode, header};
use tokio::io::AsyncWrite;

use crate::limits;

/// How hyper ends a chunked body.
const LAST_CHUNK: &[u8] = b"0\r\n\r\n";

/// The fields that frame, route or authorize a message, and so are not passed on in its trailers.
static HEAD_ONLY: [HeaderName; 12] = [
    header::AUTHORIZATION,
    header::CACHE_CONTROL,
    header::CONTENT_ENCODING,
    header::CONTENT_LENGTH,
    header::CONTENT_RANGE,
    header::CONTENT_TYPE,
    header::HOST,
    header::MAX_FORWARDS,
    header::SET_COOKIE,
    header::TE,
    header::TRAILER,
    header::TRANSFER_ENCODING,
];

/// Appends a 1xx response to `out`, unless too many wait there.
pub(super) fn encode_informational(status: StatusCode, headers: &HeaderMap, out: &mut Vec<u8>) {
    if out.len() < limits::HEAD_BYTES {
        let reason = status.canonical_reason().unwrap_or_default();
        out.extend_from_slice(format!("HTTP/1.1 {} {reason}\r\n", status.as_str()).as_bytes());
        let is_framing =
            |name: &HeaderName| name == header::CONTENT_LENGTH || name == header::TRANSFER_ENCODING;
        encode_fields(headers, is_framing, out);
    }
}

fn encode_fields(fields: &HeaderMap, is_left_out: fn(&HeaderName) -> bool, out: &mut Vec<u8>) {
    for (name, value) in fields.iter().filter(|(name, _)| !is_left_out(name)) {
        for part in [name.as_ref(), &b": "[..], value.as_bytes(), b"\r\n"] {
            out.extend_from_slice(part);
        }
    }
    out.extend_from_slice(b"\r\n");
}

/// What a [`Writer`] has to add to hyper's bytes.
#[derive(Default)]
pub(super) struct ExtraWrites {
    /// Written before anything else.
    queue: Vec<u8>,
    trailers: Trailers,
}

#[derive(Default)]
enum Trailers {
    #[default]
    None,
    /// hyper may still hold some of the body.
    Waiting(Vec<u8>),
    /// hyper holds nothing, so its next write is the last chunk if the body is chunked.
    Ready(Vec<u8>),
    /// They are in the queue, in place of that write.
    Queued,
}

impl ExtraWrites {
    /// Queues 1xx responses. They are dropped if the client has stopped reading, since hyper may
    /// be in the middle of a message.
    pub(super) fn add_informational(&mut self, responses: Vec<u8>, is_blocked: bool) {
        if !is_blocked {
            self.queue.extend(responses);
        }
    }

    /// Ends the current body with `trailers`. It must not end before [`Self::poll_end`] is ready.
    pub(super) fn add_trailers(&mut self, trailers: &HeaderMap) {
        let mut end = b"0\r\n".to_vec();
        encode_fields(trailers, |name| HEAD_ONLY.contains(name), &mut end);
        self.trailers = Trailers::Waiting(end);
    }

    /// The flush that makes this ready wakes the task.
    pub(super) fn poll_end(&self) -> Poll<()> {
        match self.trailers {
            Trailers::Waiting(_) => Poll::Pending,
            _ => Poll::Ready(()),
        }
    }

    fn poll_drain(&mut self, cx: &mut Context<'_>, io: &BufferedIo<impl Io>) -> Poll<()> {
        while !self.queue.is_empty() {
            let written = ready!(io.side().poll_write(cx, &self.queue));
            self.queue = self.queue.split_off(written);
        }
        Poll::Ready(())
    }
}

/// The writing half of a connection, as hyper sees it.
pub(super) struct Writer<E: Io> {
    pub(super) io: BufferedIo<E>,
    pub(super) extra_writes: Rc<RefCell<ExtraWrites>>,
}

impl<E: Io> AsyncWrite for Writer<E> {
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
        let Self { io, extra_writes } = self.get_mut();
        let extra_writes = &mut *extra_writes.borrow_mut();
        if let Trailers::Ready(end) = &mut extra_writes.trailers {
            let is_last_chunk = bufs.iter().flat_map(|buf| buf.iter()).eq(LAST_CHUNK);
            extra_writes.trailers = if is_last_chunk {
                extra_writes.queue.append(end);
                Trailers::Queued
            } else {
                Trailers::None
            };
        }
        ready!(extra_writes.poll_drain(cx, io));
        if matches!(extra_writes.trailers, Trailers::Queued) {
            extra_writes.trailers = Trailers::None;
            return Poll::Ready(Ok(LAST_CHUNK.len()));
        }
        Pin::new(io).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper calls this once it has written all that it holds.
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let extra_writes = &mut *self.extra_writes.borrow_mut();
        ready!(extra_writes.poll_drain(cx, &self.io));
        if let Trailers::Waiting(end) = &mut extra_writes.trailers {
            extra_writes.trailers = Trailers::Ready(mem::take(end));
            cx.waker().wake_by_ref();
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
