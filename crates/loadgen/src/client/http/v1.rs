//! One HTTP/1 exchange: usually one write and one read.

use std::future::poll_fn;
use std::task::{Poll, ready};

use super::parser::Parser;
use super::receiver::Receiver;
use crate::client::dial::Stream;
use crate::client::transport::with_buffer;
use crate::client::{Cause, Failure};

/// Sends `request` and reads its reply. Returns whether the connection can carry another.
pub(super) async fn call(
    stream: &mut Stream,
    request: &[u8],
    half_close: bool,
    mut parser: Parser,
    receiver: &mut Receiver<'_>,
) -> Result<bool, Failure> {
    let (mut sent, mut sending) = (0, Poll::Pending);
    // A server may answer before it has read all of a large body, and may then close. So reading
    // goes on while writing, and a failed write matters only if no reply comes.
    poll_fn(|cx| {
        if sending.is_pending() {
            sending = stream.poll_send(cx, request, &mut sent);
            if half_close && matches!(sending, Poll::Ready(Ok(()))) {
                sending = stream.poll_shutdown(cx);
            }
        }
        with_buffer(|buffer| {
            while !parser.is_done() {
                let bytes = ready!(stream.poll_read(cx, buffer))?;
                if let (Poll::Ready(Err(error)), [], 0) = (&sending, bytes, parser.length) {
                    return Poll::Ready(Err(Failure::from(error)));
                }
                // Even a reply that ends with its connection is then incomplete: RFC 9112, 9.8.
                if stream.cut && parser.length > 0 {
                    let detail = "the reply was cut short, with no close_notify from TLS";
                    return Poll::Ready(Err(Failure::new(Cause::Truncated, detail)));
                }
                parser.push(bytes, receiver)?;
                if !parser.is_done() {
                    receiver.mark_first_byte();
                }
            }
            Poll::Ready(Ok(()))
        })
    })
    .await?;
    receiver.wire_size = parser.length;
    Ok(parser.keeps_alive() && matches!(sending, Poll::Ready(Ok(()))))
}
