//! The two halves of an HTTP/2 stream, for either end of its connection.

use std::collections::VecDeque;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use culvert_proto::h1::Malformed;
use culvert_proto::head::Head;
use h2::{Reason, RecvStream, SendStream};
use http::{HeaderMap, HeaderName, HeaderValue, Version};

use super::frame::{Fault, Frame};
use crate::h1::remove_head_only;
use crate::pool;

/// What only HTTP/1 has. HTTP/2 names the host in `:authority`.
const NOT_IN_HTTP2: [&str; 6] = [
    "connection",
    "host",
    "keep-alive",
    "proxy-connection",
    "transfer-encoding",
    "upgrade",
];

/// A body that is being sent, and the frames that wait for flow control.
pub(super) struct Sender {
    pub(super) stream: SendStream<Bytes>,
    queue: VecDeque<Frame>,
}

impl Sender {
    pub(super) fn new(stream: SendStream<Bytes>) -> Self {
        let queue = VecDeque::new();
        Self { stream, queue }
    }

    pub(super) fn send(&mut self, frame: Frame) {
        if !matches!(&frame, Frame::Data(data) if data.is_empty()) {
            self.queue.push_back(frame);
        }
    }

    pub(super) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        loop {
            let is_last = matches!(self.queue.get(1), Some(Frame::End(None)));
            match self.queue.front_mut() {
                None => return Poll::Ready(Ok(())),
                Some(Frame::End(None)) => self.stream.send_data(Bytes::new(), true)?,
                Some(Frame::End(Some(it))) => self.stream.send_trailers(to_header_map(it)?)?,
                Some(Frame::Data(data)) => {
                    self.stream.reserve_capacity(data.len());
                    while self.stream.capacity() == 0 {
                        ready!(self.stream.poll_capacity(cx)).ok_or(Fault::EOF)??;
                    }
                    let part = data.split_to(self.stream.capacity().min(data.len()));
                    self.stream.send_data(part, is_last && data.is_empty())?;
                    match data.is_empty() {
                        false => continue,
                        true if is_last => self.queue.clear(),
                        true => {}
                    }
                }
            }
            self.queue.pop_front();
        }
    }
}

/// The fault of a stream whose `poll_reset` has given this.
pub(super) fn gone(reset: Result<Reason, h2::Error>) -> Fault {
    reset.map_or_else(Fault::Http2, |reason| Fault::Http2(reason.into()))
}

pub(super) fn poll_frame(
    body: &mut RecvStream,
    cx: &mut Context<'_>,
) -> Poll<Result<Frame, Fault>> {
    if let Some(data) = ready!(body.poll_data(cx)).transpose()? {
        // This fails only on a stream that has ended, and needs no more credit.
        let _ = body.flow_control().release_capacity(data.len());
        return Poll::Ready(Ok(Frame::Data(data)));
    }
    let trailers = ready!(body.poll_trailers(cx))?.as_ref().map(to_head);
    Poll::Ready(Ok(Frame::End(trailers.transpose()?.map(|mut trailers| {
        remove_head_only(&mut trailers);
        Box::new(trailers)
    }))))
}

pub(super) fn to_head(fields: &HeaderMap) -> Result<Head, Fault> {
    let mut head = pool::head();
    head.version = Version::HTTP_2;
    for (name, value) in fields {
        let appended = match value.is_sensitive() {
            true => head.append_sensitive(name.as_ref(), value.as_bytes()),
            false => head.append(name.as_ref(), value.as_bytes()),
        };
        appended.map_err(|_| Malformed::Head)?;
    }
    Ok(head)
}

pub(super) fn to_header_map(head: &Head) -> Result<HeaderMap, Fault> {
    // Without its header, a body in another transfer coding would pass for the content.
    let is_plain = |coding: &[u8]| coding.eq_ignore_ascii_case(b"chunked");
    if !head.tokens("transfer-encoding").all(is_plain) {
        return Err(Malformed::Encoding.into());
    }
    let mut fields =
        HeaderMap::try_with_capacity(head.len()).map_err(|_| Malformed::HeadTooLarge)?;
    for field in head.fields() {
        let is_kept = !NOT_IN_HTTP2.iter().any(|name| field.is(name))
            && (!field.is("te") || field.value == b"trailers");
        if is_kept {
            let name = HeaderName::from_bytes(field.name).map_err(|_| Malformed::Head)?;
            let mut value = HeaderValue::from_bytes(field.value).map_err(|_| Malformed::Head)?;
            value.set_sensitive(field.is_sensitive);
            fields.append(name, value);
        }
    }
    Ok(fields)
}
