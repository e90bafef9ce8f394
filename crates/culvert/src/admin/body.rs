//! Replies of any size, made no faster than their client reads.

use std::convert::Infallible;
use std::io::{self, BufWriter, Write};
use std::thread;

use bytes::Bytes;
use futures_util::stream::{self, Stream, StreamExt};
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use tokio::sync::mpsc;
use tokio::task::yield_now;

/// About how much of a reply is made at a time.
pub(super) const CHUNK: usize = 64 * 1024;

pub(super) type Body = UnsyncBoxBody<Bytes, io::Error>;

pub(super) fn full(bytes: impl Into<Bytes>) -> Body {
    let body = Full::new(bytes.into());
    body.map_err(|never: Infallible| match never {})
        .boxed_unsync()
}

/// A reply of one chunk gets a `Content-Length`. A longer one is chunked, and an error in it cuts
/// the connection, so that no client takes a part for the whole.
pub(super) async fn streamed(
    chunks: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
) -> io::Result<Body> {
    let mut chunks = Box::pin(chunks);
    let first = chunks.next().await.transpose()?.unwrap_or_default();
    let Some(second) = chunks.next().await.transpose()? else {
        return Ok(full(first));
    };
    let all = stream::iter([Ok(first), Ok(second)]).chain(chunks);
    Ok(StreamBody::new(all.map(|chunk| chunk.map(Frame::data))).boxed_unsync())
}

/// Makes each chunk on this thread, which probes and the CNI agent get back in between.
pub(super) fn from_iterator(
    chunks: impl Iterator<Item = String>,
) -> impl Stream<Item = io::Result<Bytes>> {
    stream::iter(chunks).then(|chunk| async {
        yield_now().await;
        Ok(chunk.into())
    })
}

/// Runs `write` on a thread of its own. Its writes wait for the client, and fail once that has gone.
pub(super) fn from_writer(
    write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
) -> io::Result<impl Stream<Item = io::Result<Bytes>>> {
    let (sender, mut receiver) = mpsc::channel(1);
    thread::Builder::new().name("admin".into()).spawn(move || {
        let mut out = BufWriter::with_capacity(CHUNK, Chunks(&sender));
        let end = write(&mut out).and_then(|()| out.flush());
        let _ = sender.blocking_send(end.map(|()| None));
    })?;
    let messages = stream::poll_fn(move |cx| {
        let cut_short = || Err(io::ErrorKind::UnexpectedEof.into());
        let next = receiver.poll_recv(cx);
        next.map(|message| message.unwrap_or_else(cut_short).transpose())
    });
    Ok(messages)
}

/// `None` is the end of a whole reply.
struct Chunks<'a>(&'a mpsc::Sender<io::Result<Option<Bytes>>>);

impl Write for Chunks<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = Bytes::copy_from_slice(bytes);
        let sent = self.0.blocking_send(Ok(Some(chunk)));
        sent.map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
