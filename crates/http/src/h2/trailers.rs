//! Finds trailers that are too large.
//!
//! h2 drops the fields past its limit and does not say so. That limit is therefore set so high that
//! trailers which reach it are past ours either in what h2 keeps or in their bytes on the wire.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use culvert_proto::h2::{FrameScanner, flag, kind};
use h2::StreamId;
use http::HeaderMap;
use tokio::io::{AsyncRead, ReadBuf};

use super::header_size::list_size;
use crate::limits;

/// Huffman coding saves three eighths at most, and a field from the table is 4 KiB at most.
pub(super) const H2_LIST_BYTES: u32 = 3 * limits::HEAD_BYTES as u32;

/// The latest streams of a connection that ended with a header block past the limit.
#[derive(Default)]
pub(super) struct LargeBlocks(RefCell<VecDeque<u32>>);

impl LargeBlocks {
    pub(super) fn is_too_large(&self, stream: StreamId, trailers: &HeaderMap) -> bool {
        list_size(trailers) > limits::HEAD_BYTES || self.0.borrow().contains(&stream.as_u32())
    }

    fn note(&self, stream: u32) {
        let mut streams = self.0.borrow_mut();
        streams.truncate(limits::STREAMS as usize);
        streams.push_front(stream);
    }
}

/// Measures the header blocks that are read through it.
pub(super) struct BlockSizeReader<T> {
    io: T,
    frames: FrameScanner,
    /// The length so far of the current block, if that ends its stream.
    block_bytes: Option<usize>,
    large_blocks: Rc<LargeBlocks>,
}

impl<T> BlockSizeReader<T> {
    pub(super) fn new(io: T, frames: FrameScanner, large_blocks: Rc<LargeBlocks>) -> Self {
        Self {
            io,
            frames,
            block_bytes: None,
            large_blocks,
        }
    }

    fn follow(&mut self, mut bytes: &[u8]) {
        while let Some(part) = self.frames.next_part(&mut bytes) {
            let head = part.head;
            self.block_bytes = match head.kind {
                kind::HEADERS if part.is_last => head.has(flag::END_STREAM).then_some(head.len),
                kind::CONTINUATION if part.is_last => self.block_bytes.map(|it| it + head.len),
                _ => continue,
            };
            if self
                .block_bytes
                .take_if(|it| *it > limits::HEAD_BYTES)
                .is_some()
            {
                self.large_blocks.note(head.stream);
            }
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for BlockSizeReader<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buf.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(cx, buf))?;
        self.follow(&buf.filled()[start..]);
        Poll::Ready(Ok(()))
    }
}
