//! Writes to a socket, through the buffer that holds what it was not ready for.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use culvert_net::Io;

use crate::state::WriteBuffer;

/// The most slices in one write. A batch of the smallest frames fits.
pub(super) const MAX_SLICES: usize = 32;

/// Writes what `to` will take of `parts` now, and keeps the rest. Returns the bytes written.
pub(super) fn write(
    buffer: &mut WriteBuffer,
    to: &mut dyn Io,
    cx: &mut Context<'_>,
    mut parts: &mut [IoSlice<'_>],
) -> io::Result<usize> {
    let mut total = 0;
    while buffer.is_empty()
        && !parts.is_empty()
        && let Some(len) = try_write(to, cx, parts)?
    {
        IoSlice::advance_slices(&mut parts, len);
        total += len;
    }
    buffer.push(parts);
    Ok(total)
}

/// Writes what `to` will take of `buffer` now. Returns the bytes written.
pub(super) fn flush(
    buffer: &mut WriteBuffer,
    to: &mut dyn Io,
    cx: &mut Context<'_>,
) -> io::Result<usize> {
    let mut total = 0;
    while !buffer.is_empty() {
        let mut slices = [IoSlice::new(&[]); MAX_SLICES];
        let Some(len) = try_write(to, cx, buffer.front(&mut slices))? else {
            break;
        };
        buffer.advance(len);
        total += len;
    }
    Ok(total)
}

/// One write. `None` means that `cx` will be woken when there is room.
fn try_write(
    to: &mut dyn Io,
    cx: &mut Context<'_>,
    parts: &[IoSlice<'_>],
) -> io::Result<Option<usize>> {
    let result = match parts {
        // `send` takes a shorter path through the kernel than `writev`.
        [only] => Pin::new(to).poll_write(cx, only),
        _ => Pin::new(to).poll_write_vectored(cx, parts),
    };
    match result {
        Poll::Pending => Ok(None),
        Poll::Ready(Ok(0)) => Err(io::ErrorKind::WriteZero.into()),
        Poll::Ready(result) => result.map(Some),
    }
}
